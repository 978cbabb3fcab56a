/* Pipeline schedules as data. No I/O and no globals.
 *
 * A schedule starts as *orders*: each rank's passes in the order that it runs them, written by a
 * generator, the search or a user. Lowering adds the transfers, which gives each rank its list of
 * *actions*, and one loop runs any list. A list that the verifier accepts cannot deadlock under
 * NCCL's rules, even without grouped calls: a rank's transfers may run strictly in list order, and
 * each may block until its other half is the peer's next action.
 *
 * The caller provides every array. */
#ifndef MP_SCHEDULE_H
#define MP_SCHEDULE_H

#include <stdbool.h>
#include <stdint.h>

#include "base/status.h"

/* The passes are those of all ranks together. Under these limits no index overflows 32 bits. */
enum { MP_MAX_RANKS = 1024, MP_MAX_CHUNKS = 256, MP_MAX_PASSES = 1 << 23 };

typedef enum {
    MP_FORWARD,
    MP_BACKWARD,     /* Only the input's gradient, where there are weight passes. */
    MP_SEND_FORWARD, /* An activation, to the next stage. */
    MP_RECV_FORWARD,
    MP_SEND_BACKWARD, /* Its gradient, to the stage before. */
    MP_RECV_BACKWARD,
    MP_WEIGHT, /* The weights' gradients, which no other stage waits for. */
    MP_ACTION_KINDS,
} mp_action_kind;

typedef enum {
    MP_LOOP, /* Each chunk visits the ranks in order. */
    MP_V,    /* Two chunks, out and back: rank 0 has the first stage and the last. */
} mp_placement;

/* How many passes a stage makes over a microbatch. */
typedef enum { MP_EVALUATE = 1, MP_WHOLE_BACKWARD, MP_SPLIT_BACKWARD } mp_phases;

/* Every function that takes a pipeline expects one that mp_pipeline_check accepts. */
typedef struct {
    int64_t ranks, microbatches;
    int64_t chunks; /* Stages on each rank. */
    mp_placement placement;
    mp_phases phases;
} mp_pipeline;

mp_status mp_pipeline_check(const mp_pipeline *pipeline, mp_error *err);

/* The position in the model of a rank's chunk. */
mp_status mp_pipeline_stage(const mp_pipeline *pipeline, int64_t rank, int64_t chunk,
                            int64_t *stage, mp_error *err);

/* The length of the orders. Each rank has an equal part, and rank 0 the first. */
int64_t mp_pipeline_passes(const mp_pipeline *pipeline);

typedef struct {
    int64_t kind; /* MP_FORWARD, MP_BACKWARD or MP_WEIGHT. */
    int64_t chunk, microbatch;
} mp_pass;

/* Generators. */

typedef struct {
    const char *name;
    mp_phases phases;
    int64_t chunks;         /* What it needs, or 0 for any number. */
    mp_placement placement; /* What it needs, unless... */
    bool any_placement;
    bool grouped; /* Whether it takes a group size. */
} mp_generator;

/* The generator at `index`, in static storage, or NULL past the last. */
const mp_generator *mp_generator_at(int index);

/* Writes orders[mp_pipeline_passes()]. A chunk runs `group_size` microbatches before the next
 * chunk's turn, where the generator is `grouped`. */
mp_status mp_orders_generate(const char *name, const mp_pipeline *pipeline, int64_t group_size,
                             mp_pass *orders, mp_error *err);

/* The verifier's first half. Rank r's order is orders[starts[r]] up to orders[starts[r + 1]].
 * MP_INVALID names a pass that is out of range, repeated or missing, or a cycle of passes that wait
 * for each other. */
mp_status mp_orders_verify(const mp_pipeline *pipeline, const mp_pass *orders,
                           const int64_t *starts, mp_error *err);

/* The simulator. */

/* What one microbatch costs one stage, in any units. Arrays of these go by stage. */
typedef struct {
    double time[3];   /* Of the forward, input-gradient and weight-gradient pass. */
    double hop;       /* Of a transfer to or from the next stage, if that is on another rank. */
    double memory[3]; /* What each pass adds to the memory in use. */
} mp_cost;

typedef struct {
    double start, end;
} mp_interval;

/* Starts each pass as soon as its rank is free and its input has arrived. Writes times[i] for
 * orders[i], and each rank's peak memory. Refuses what mp_orders_verify does. */
mp_status mp_orders_simulate(const mp_pipeline *pipeline, const mp_pass *orders,
                             const mp_cost *costs, mp_interval *times, double *peaks,
                             mp_error *err);

/* Writes the fastest orders that it finds in which no rank r needs more memory than limits[r], and
 * their makespan, which is INFINITY if nothing fits. They are never slower than a named schedule
 * that fits, and always the same for the same arguments. It takes each weight pass to free whatever
 * the other two have left. */
mp_status mp_orders_search(const mp_pipeline *pipeline, const mp_cost *costs, const double *limits,
                           mp_pass *orders, double *makespan, mp_error *err);

/* Actions. Rank r's list is actions[starts[r]] up to actions[starts[r + 1]]. */

enum { MP_NO_PEER = -1 };

typedef struct {
    int64_t kind;  /* An mp_action_kind. */
    int64_t chunk; /* For a transfer, this rank's chunk that made the tensor or will use it. */
    int64_t microbatch;
    int64_t peer; /* The pipeline rank at the other end of a transfer, or MP_NO_PEER. */
} mp_action;

/* The length of all ranks' lists together. */
int64_t mp_pipeline_actions(const mp_pipeline *pipeline);

/* Writes actions[mp_pipeline_actions()] and starts[ranks + 1]. A send follows its pass at once, and
 * its receive is posted before the pass that the peer is running then, were the costs these. Other
 * costs may make the lists slower, but never wrong. */
mp_status mp_orders_lower(const mp_pipeline *pipeline, const mp_pass *orders, const mp_cost *costs,
                          mp_action *actions, int64_t *starts, mp_error *err);

/* The verifier's second half, which assumes nothing of how the lists were made: each pass and
 * transfer once and after its input, and no deadlock. MP_INVALID names the fault or the cycle. */
mp_status mp_actions_verify(const mp_pipeline *pipeline, const mp_action *actions,
                            const int64_t *starts, mp_error *err);

/* Performs one action. Returns false to stop the run. */
typedef bool (*mp_action_handler)(void *context, const mp_action *action);

/* Hands each action to `handler` in turn. MP_ABORTED if that stops the run; MP_INVALID, before
 * anything has run, if an action is of no known kind. */
mp_status mp_actions_run(const mp_action *actions, int64_t count, mp_action_handler handler,
                         void *context, mp_error *err);

#endif
