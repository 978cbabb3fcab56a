/* What the files of this folder share: where stages lie, and which pass needs which. */
#ifndef MP_SCHEDULE_INTERNAL_H
#define MP_SCHEDULE_INTERNAL_H

#include <inttypes.h>
#include <stddef.h>
#include <stdlib.h>

#include "schedule/schedule.h"

/* Phases, which index an mp_cost. */
enum { F, B, W };

/* A pass by its place in the model. One with the stage NONE stands for no pass. */
typedef struct {
    int phase;
    int64_t stage, microbatch;
} task;

enum { NONE = -1 };

static inline int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t most(int64_t a, int64_t b) {
    return a > b ? a : b;
}

/* fmax and fmin, without their calls to deal with NaN. */
static inline double larger(double a, double b) {
    return a > b ? a : b;
}

static inline double smaller(double a, double b) {
    return a < b ? a : b;
}

/* Zeroed. Never asks for no bytes, so NULL always means failure. */
void *mp_new_array(int64_t count, size_t item_nbytes);

static inline mp_status no_memory(mp_error *err) {
    return mp_fail(err, MP_NO_MEMORY, "There is no memory for the schedule.");
}

static inline int64_t stage_count(const mp_pipeline *p) {
    return p->ranks * p->chunks;
}

static inline int64_t order_length(const mp_pipeline *p) {
    return p->chunks * p->microbatches * p->phases;
}

static inline int64_t stage_of(const mp_pipeline *p, int64_t rank, int64_t chunk) {
    return p->placement == MP_V && chunk ? 2 * p->ranks - 1 - rank : chunk * p->ranks + rank;
}

static inline int64_t rank_of(const mp_pipeline *p, int64_t stage) {
    if (stage < p->ranks) return stage;
    return p->placement == MP_V ? 2 * p->ranks - 1 - stage : stage % p->ranks;
}

static inline bool is_pass(int64_t kind) {
    return kind == MP_FORWARD || kind == MP_BACKWARD || kind == MP_WEIGHT;
}

static inline int phase_of(int64_t kind) {
    return kind == MP_WEIGHT ? W : (int)kind;
}

static inline int64_t kind_of(int phase) {
    return phase == W ? MP_WEIGHT : phase;
}

static inline task task_of(const mp_pipeline *p, int64_t rank, const mp_pass *pass) {
    return (task){phase_of(pass->kind), stage_of(p, rank, pass->chunk), pass->microbatch};
}

/* From 0 to mp_pipeline_passes(). */
static inline int64_t index_of(const mp_pipeline *p, task t) {
    return (t.phase * stage_count(p) + t.stage) * p->microbatches + t.microbatch;
}

/* A microbatch's forward and backward passes form a chain, and each weight pass hangs from it. So
 * a pass has one input, and whatever else it needs has come before that. */
static inline task input_of(const mp_pipeline *p, task t) {
    if (t.phase == F) return (task){F, t.stage - 1, t.microbatch};
    if (t.phase == W) return (task){B, t.stage, t.microbatch};
    if (t.stage == stage_count(p) - 1) return (task){F, t.stage, t.microbatch};
    return (task){B, t.stage + 1, t.microbatch};
}

/* The pass of another stage that takes this one's result. */
static inline task consumer_of(const mp_pipeline *p, task t) {
    int64_t stage = t.phase == W ? NONE : t.phase == F ? t.stage + 1 : t.stage - 1;
    return (task){t.phase, stage == stage_count(p) ? NONE : stage, t.microbatch};
}

/* Whether `other`, the input or consumer of a pass of `rank`, takes a transfer. */
static inline bool is_remote(const mp_pipeline *p, int64_t rank, task other) {
    return other.stage != NONE && rank_of(p, other.stage) != rank;
}

/* For messages, as users write a pass: "B1.3". */
#define PASS_FORMAT "%c%" PRId64 ".%" PRId64
#define PASS_VALUES(p, t) "FBW"[(t).phase], (t).stage / (p)->ranks, (t).microbatch

/* Adds to the message in `err`, and ends it with "..." once it is full. Accepts NULL. */
void mp_append(mp_error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));

mp_status mp_check_range(const char *name, int64_t value, int64_t low, int64_t high, mp_error *err);

/* Ranks that may be able to go on, each at most once. */
typedef struct {
    int32_t *ranks;
    bool *listed;
    int64_t count;
} worklist;

/* Starts with every rank. Call mp_worklist_free even if this returns false, for lack of memory. */
bool mp_worklist_init(worklist *list, int64_t ranks);
void mp_worklist_free(worklist *list);

static inline void worklist_add(worklist *list, int64_t rank) {
    if (!list->listed[rank]) list->ranks[list->count++] = (int32_t)rank;
    list->listed[rank] = true;
}

static inline int64_t worklist_take(worklist *list) {
    int32_t rank = list->ranks[--list->count];
    list->listed[rank] = false;
    return rank;
}

/* Verifies the orders, and writes their positions to sequence[mp_pipeline_passes()] so that each
 * pass comes after its input and after those before it on its rank. */
mp_status mp_orders_sequence(const mp_pipeline *p, const mp_pass *orders, int32_t *sequence,
                             mp_error *err);

mp_status mp_costs_check(const mp_pipeline *p, const mp_cost *costs, mp_error *err);

/* Writes times[i] for orders[i], given their sequence. */
mp_status mp_orders_time(const mp_pipeline *p, const mp_pass *orders, const int32_t *sequence,
                         const mp_cost *costs, mp_interval *times, mp_error *err);

#endif
