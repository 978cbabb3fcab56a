/* One rank's unfinished requests: stepping them in order, and failing them with a named cause.
 * Nothing here waits or locks; comm.c decides which thread calls, and when. */
#ifndef MP_PROGRESS_H
#define MP_PROGRESS_H

#include "comm/request.h"

typedef struct {
    mp_request *first, *last;
} mp_queue;

typedef struct {
    mp_segment segment;
    uint64_t round;
    size_t unfinished;
    bool broken;
    mp_error cause;
    /* The collectives, then for each rank the sends to it and the receives from it. */
    mp_queue queues[1 + 2 * MP_COMM_MAX_RANKS];
} mp_progress;

/* Borrows the request until it is finished: at once, and failed, if the communicator is broken. */
void mp_progress_add(mp_progress *progress, mp_request *request);

/* Steps the first request of the queue that `request` is in. Returns whether anything changed. */
bool mp_progress_step_toward(mp_progress *progress, const mp_request *request);

/* Steps the first request of every queue. Returns whether anything changed. */
bool mp_progress_step(mp_progress *progress);

/* Breaks the communicator if `request` needs a rank that has left. Makes system calls. */
void mp_progress_check_ranks(mp_progress *progress, const mp_request *request);

/* Breaks the communicator on every rank, since this one no longer waits for `request`.
 * `reason` continues "Rank 3 ...", such as "was interrupted". */
void mp_progress_give_up(mp_progress *progress, const mp_request *request, const char *reason);

/* Fails this rank's requests, present and future. The first cause stands. */
void mp_progress_fail(mp_progress *progress, const mp_error *cause);

#endif
