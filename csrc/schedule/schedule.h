/* Pipeline schedules as data: each rank gets a list of actions, and one loop runs any list.
 *
 * The lists cannot deadlock under NCCL's rules, even without grouped calls: a rank's transfers may
 * run strictly in list order, and a send may block until its receive is the peer's next transfer.
 */
#ifndef MP_SCHEDULE_H
#define MP_SCHEDULE_H

#include <stdbool.h>
#include <stdint.h>

#include "base/status.h"

typedef enum {
    MP_FORWARD,
    MP_BACKWARD,
    MP_SEND_FORWARD, /* An activation, to the next stage. */
    MP_RECV_FORWARD,
    MP_SEND_BACKWARD, /* Its gradient, to the stage before. */
    MP_RECV_BACKWARD,
    MP_ACTION_KINDS,
} mp_action_kind;

enum { MP_NO_PEER = -1 };

typedef struct {
    int64_t kind; /* An mp_action_kind. */
    int64_t chunk, microbatch;
    int64_t peer; /* The pipeline rank at the other end of a transfer, or MP_NO_PEER. */
} mp_action;

typedef enum { MP_1F1B, MP_FORWARD_ONLY, MP_SCHEDULE_KINDS } mp_schedule_kind;

/* Such as "1f1b". Static storage. */
const char *mp_schedule_name(mp_schedule_kind kind);

typedef struct {
    mp_schedule_kind kind;
    int64_t ranks, microbatches;
    int64_t chunks; /* Stages on each rank. */
} mp_schedule;

mp_status mp_schedule_init(const char *name, int64_t ranks, int64_t microbatches, int64_t chunks,
                           mp_schedule *out, mp_error *err);

/* The position in the model of a rank's chunk. */
mp_status mp_schedule_stage(const mp_schedule *schedule, int64_t rank, int64_t chunk,
                            int64_t *stage, mp_error *err);

/* No rank's list is longer than this. */
int64_t mp_schedule_capacity(const mp_schedule *schedule);

/* Writes the list of `rank` to actions[mp_schedule_capacity()], without making the others'. */
mp_status mp_schedule_actions(const mp_schedule *schedule, int64_t rank, mp_action *actions,
                              int64_t *count, mp_error *err);

/* Performs one action. Returns false to stop the run. */
typedef bool (*mp_action_handler)(void *context, const mp_action *action);

/* Hands each action to `handler` in turn. MP_ABORTED if that stops the run; MP_INVALID, before
 * anything has run, if an action is of no known kind. */
mp_status mp_schedule_run(const mp_action *actions, int64_t count, mp_action_handler handler,
                          void *context, mp_error *err);

#endif
