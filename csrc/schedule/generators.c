/* Writes each schedule's list of actions for one rank.
 *
 * Why no list deadlocks: the two ends of a link name its transfers in the same order, so two
 * neighbours never wait for each other, and a line of ranks has no longer cycle to wait in. */
#include "schedule/schedule.h"

#include <inttypes.h>
#include <string.h>

typedef struct {
    const mp_schedule *schedule;
    int64_t rank;
    mp_action *actions;
    int64_t count;
} writer;

static void compute(writer *w, mp_action_kind kind, int64_t microbatch) {
    w->actions[w->count++] = (mp_action){kind, 0, microbatch, MP_NO_PEER};
}

/* Writes nothing past either end of the pipeline, or past the last microbatch. */
static void transfer(writer *w, mp_action_kind kind, int64_t microbatch) {
    int64_t peer = w->rank + (kind == MP_SEND_FORWARD || kind == MP_RECV_BACKWARD ? 1 : -1);
    if (peer >= 0 && peer < w->schedule->ranks && microbatch < w->schedule->microbatches)
        w->actions[w->count++] = (mp_action){kind, 0, microbatch, peer};
}

static void forwards(writer *w, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        transfer(w, MP_RECV_FORWARD, i);
        compute(w, MP_FORWARD, i);
        transfer(w, MP_SEND_FORWARD, i);
    }
}

static void forward_only(writer *w) {
    forwards(w, w->schedule->microbatches);
}

/* PipeDream-Flush (Narayanan et al. 2021, arXiv:2006.09503): fill the stages ahead, alternate
 * forward and backward, then drain. */
static void one_forward_one_backward(writer *w) {
    int64_t microbatches = w->schedule->microbatches;
    int64_t ahead = w->schedule->ranks - 1 - w->rank;
    int64_t warmup = ahead < microbatches ? ahead : microbatches;

    forwards(w, warmup);
    transfer(w, MP_RECV_FORWARD, warmup);
    for (int64_t oldest = 0; oldest < microbatches; oldest++) {
        int64_t newest = oldest + warmup;
        if (newest < microbatches) {
            compute(w, MP_FORWARD, newest);
            transfer(w, MP_SEND_FORWARD, newest);
        }
        transfer(w, MP_RECV_BACKWARD, oldest);
        compute(w, MP_BACKWARD, oldest);
        /* The rank before takes this gradient only once it has sent that activation. */
        transfer(w, MP_RECV_FORWARD, newest + 1);
        transfer(w, MP_SEND_BACKWARD, oldest);
    }
}

static const struct {
    const char *name;
    void (*write)(writer *w);
} GENERATORS[MP_SCHEDULE_KINDS] = {
    [MP_1F1B] = {"1f1b", one_forward_one_backward},
    [MP_FORWARD_ONLY] = {"forward-only", forward_only},
};

const char *mp_schedule_name(mp_schedule_kind kind) {
    return GENERATORS[kind].name;
}

static mp_status check_range(const char *name, int64_t value, int64_t least, int64_t most,
                             mp_error *err) {
    if (value >= least && value <= most) return MP_OK;
    return mp_fail(err, MP_INVALID, "%s=%" PRId64 " must be from %" PRId64 " to %" PRId64 ".", name,
                   value, least, most);
}

mp_status mp_schedule_init(const char *name, int64_t ranks, int64_t microbatches, int64_t chunks,
                           mp_schedule *out, mp_error *err) {
    int kind = 0;
    while (kind < MP_SCHEDULE_KINDS && strcmp(name, GENERATORS[kind].name) != 0)
        kind++;
    if (kind == MP_SCHEDULE_KINDS)
        return mp_fail(err, MP_INVALID, "There is no schedule '%.80s'.", name);
    if (chunks != 1)
        return mp_fail(err, MP_INVALID,
                       "chunks=%" PRId64 " must be 1, because the '%s' schedule gives each rank "
                       "one stage.",
                       chunks, name);
    mp_status status = check_range("ranks", ranks, 1, INT32_MAX, err);
    if (!status) status = check_range("microbatches", microbatches, 0, INT32_MAX, err);
    if (!status) *out = (mp_schedule){(mp_schedule_kind)kind, ranks, microbatches, chunks};
    return status;
}

mp_status mp_schedule_stage(const mp_schedule *schedule, int64_t rank, int64_t chunk,
                            int64_t *stage, mp_error *err) {
    mp_status status = check_range("rank", rank, 0, schedule->ranks - 1, err);
    if (!status) status = check_range("chunk", chunk, 0, schedule->chunks - 1, err);
    if (!status) *stage = chunk * schedule->ranks + rank;
    return status;
}

int64_t mp_schedule_capacity(const mp_schedule *schedule) {
    return MP_ACTION_KINDS * schedule->chunks * schedule->microbatches;
}

mp_status mp_schedule_actions(const mp_schedule *schedule, int64_t rank, mp_action *actions,
                              int64_t *count, mp_error *err) {
    mp_status status = check_range("rank", rank, 0, schedule->ranks - 1, err);
    if (status) return status;
    writer w = {schedule, rank, actions, 0};
    GENERATORS[schedule->kind].write(&w);
    *count = w.count;
    return MP_OK;
}
