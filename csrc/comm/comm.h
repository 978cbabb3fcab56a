/* Collectives, sends and receives among the processes of one host, over shared memory.
 *
 * Collectives run in the order they are started, which must be the same on every rank. Messages
 * from one rank to another are matched in order, and wait for nothing else. Reductions combine the
 * ranks in rank order, so a result is the same on every rank and at every position of a buffer.
 *
 * A rank that dies, stalls or disagrees breaks the communicator for good: on every rank, what is
 * unfinished and what comes later fails with MP_REMOTE and the first cause.
 *
 * Threads may share a communicator. A forked child can only free it. */
#ifndef MP_COMM_H
#define MP_COMM_H

#include <stdbool.h>
#include <stddef.h>

#include "base/dtype.h"
#include "base/status.h"
#include "comm/reduce.h"

enum { MP_COMM_MAX_RANKS = 128 };

typedef struct mp_comm mp_comm;
typedef struct mp_request mp_request;

/* "Parts" are one buffer for each rank, or one buffer that is cut into equal parts. */
typedef enum {
    MP_BARRIER,        /* Neither inputs nor outputs. */
    MP_BROADCAST,      /* One input at the root; one output. */
    MP_ALL_REDUCE,     /* One input, one output. */
    MP_REDUCE,         /* One input; one output at the root. */
    MP_REDUCE_SCATTER, /* Parts in, one output. */
    MP_ALL_GATHER,     /* One input, parts out. */
    MP_GATHER,         /* One input; parts out at the root. */
    MP_SCATTER,        /* Parts in at the root; one output. */
    MP_ALL_TO_ALL,     /* Parts in, parts out. */
    MP_SEND,           /* One input. */
    MP_RECV,           /* One output. */
    MP_KIND_COUNT,
} mp_kind;

/* Such as "all_reduce". Static storage. */
const char *mp_kind_name(mp_kind kind);

typedef struct {
    char *data;
    size_t nbytes;
} mp_buffer;

/* An input and an output, or their parts, may overlap only if they begin at the same address. */
typedef struct {
    mp_kind kind;
    mp_dtype dtype;
    mp_reduction reduction; /* MP_SUM for the kinds that do not reduce. */
    int peer;               /* The root, or the other end of a message; otherwise 0. */
    int tag;                /* Of a message. The ends must agree on it; it selects nothing. */
    const mp_buffer *inputs, *outputs;
    int input_count, output_count;
} mp_operation;

typedef struct {
    int rank, size;
    const int *names;    /* What messages call each rank; copied. NULL: 0 to size - 1. */
    const char *address; /* Rank 0's mp_comm_address. Rank 0 itself passes NULL. */
    double spin_s;       /* How long a wait polls before it sleeps. */
} mp_comm_options;

typedef struct {
    double timeout_s;
    bool (*interrupted)(void *context); /* Asked many times a second, with no lock held; or NULL. */
    void *context;
} mp_patience;

/* On MP_OK the caller owns *out. MP_SYSTEM means that this process cannot share rank 0's memory.
 * Every rank must have joined before any of them starts an operation. */
mp_status mp_comm_new(const mp_comm_options *options, mp_comm **out, mp_error *err);

/* Text that lets processes of this user and host join while rank 0 is open. Borrowed. */
const char *mp_comm_address(const mp_comm *comm);

/* Runs an operation on the calling thread. An interruption gives MP_ABORTED and, since the other
 * ranks are left half way, breaks the communicator. */
mp_status mp_comm_run(mp_comm *comm, const mp_operation *operation, const mp_patience *patience,
                      mp_error *err);

/* Starts an operation, which then advances without the caller. On MP_OK the caller owns *out, and
 * keeps it and the buffers' memory until it is finished. */
mp_status mp_comm_start(mp_comm *comm, const mp_operation *operation, mp_request **out,
                        mp_error *err);

/* Returns once the request is finished, with its outcome; or with MP_ABORTED, while it goes on. */
mp_status mp_comm_wait(mp_comm *comm, mp_request *request, const mp_patience *patience,
                       mp_error *err);

/* Whether the request is finished, after looking for dead ranks. Does not wait for other ranks. */
bool mp_comm_poll(mp_comm *comm, mp_request *request);

/* Whether the request has succeeded or failed, so that its buffers are free. Costs one load. */
bool mp_request_finished(const mp_request *request);

/* Only for a finished request, or once its communicator is freed. Accepts NULL. */
void mp_request_free(mp_request *request);

/* Fails whatever is unfinished here and releases the memory. What this rank has finished sending
 * can still be received. May be repeated, and called while other threads wait. */
void mp_comm_close(mp_comm *comm);

/* Closes, then frees. Accepts NULL. */
void mp_comm_free(mp_comm *comm);

#endif
