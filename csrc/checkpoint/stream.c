/* The copy that a background save makes training wait for. */
#include "checkpoint/stream.h"

enum { AHEAD_NBYTES = 1 << 11, MIN_STREAMED = 1 << 18, JOB_NBYTES = 1 << 22 };

typedef struct {
    uint8_t *to;
    const uint8_t *from;
    size_t nbytes;
} copy;

static mp_status copy_part(void *context, size_t number, mp_error *err) {
    (void)err;
    const copy *all = context;
    size_t at = number * JOB_NBYTES;
    size_t end = all->nbytes - at < JOB_NBYTES ? all->nbytes : at + JOB_NBYTES;
    uint8_t *to = all->to;
    const uint8_t *from = all->from;
    bool streams = all->nbytes >= MIN_STREAMED;
    for (; streams && end - at >= MP_LINE_NBYTES; at += MP_LINE_NBYTES) {
        __builtin_prefetch(from + at + AHEAD_NBYTES, 0, 2);
        mp_copy_line(to + at, from + at);
    }
    mp_copies_done();
    memcpy(to + at, from + at, end - at);
    return MP_OK;
}

void mp_copy(void *to, const void *from, size_t nbytes, size_t threads) {
    copy all = {to, from, nbytes};
    (void)mp_run_jobs(copy_part, &all, (nbytes + JOB_NBYTES - 1) / JOB_NBYTES, threads, NULL);
}
