/* An operation in progress: what it exchanges with each rank, and how far it has come.
 *
 * A step does a bounded amount of work and never waits, so any thread can drive any request. */
#ifndef MP_REQUEST_H
#define MP_REQUEST_H

#include "comm/segment.h"

typedef struct {
    mp_buffer sent, received;
} mp_exchange;

struct mp_request {
    mp_request *next; /* In its queue. */
    _Atomic bool finished;
    bool failed;

    mp_kind kind;
    mp_dtype dtype;
    mp_reduction reduction;
    int peer, tag;

    bool opened;       /* The current round's slot, or the message's envelope, is dealt with. */
    uint64_t position; /* Rounds of a collective, or bytes of a message, that are behind it. */
    uint64_t rounds;
    mp_exchange with[]; /* One for each rank; a message has one in all. */
};

typedef enum {
    MP_BLOCKED, /* Nothing can be done until another rank acts. */
    MP_MOVED,
    MP_COMPLETED,
    MP_DISAGREED, /* The ranks ask for different things; `err` says how. */
} mp_step;

static inline bool mp_is_message(mp_kind kind) {
    return kind == MP_SEND || kind == MP_RECV;
}

static inline bool mp_is_reduction(mp_kind kind) {
    return kind == MP_ALL_REDUCE || kind == MP_REDUCE || kind == MP_REDUCE_SCATTER;
}

static inline size_t mp_smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

/* Checks an operation as far as one rank can. On MP_OK the caller owns *out. */
mp_status mp_request_new(const mp_operation *operation, int rank, int size, mp_request **out,
                         mp_error *err);

/* `round` numbers the rounds of all the communicator's collectives, from 1. */
mp_step mp_collective_step(mp_request *request, const mp_segment *segment, uint64_t *round,
                           mp_error *err);

bool mp_collective_arrived(const mp_segment *segment, int rank, uint64_t round);

mp_step mp_send_step(mp_request *request, const mp_segment *segment);

mp_step mp_recv_step(mp_request *request, const mp_segment *segment, mp_error *err);

#endif
