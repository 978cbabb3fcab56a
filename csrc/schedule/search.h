/* What the parts of the search share.
 *
 * The search only considers orders in which each stage takes the microbatches in turn. All passes
 * of one phase on one stage then form a *lane*, and a *plan*, which is the orders in short, need
 * only say which lane goes next. */
#ifndef MP_SCHEDULE_SEARCH_H
#define MP_SCHEDULE_SEARCH_H

#include <math.h>

#include "schedule/internal.h"

/* A plan is also a plan for the step played backwards, with every dependency turned round. */
enum { ONWARD, REVERSED };

typedef struct {
    int32_t lane; /* `lane_count` for none: a lane that has run everything, in no time. */
    double hop;
} edge;

typedef struct {
    int32_t rank;
    double time, memory;
    edge inputs[2][2]; /* By direction. One direction's inputs are the other's consumers. */
} lane;

typedef struct {
    mp_pipeline pipeline;
    int64_t lane_count;
    lane *lanes;
    double *limits; /* Of memory, by rank. */
} problem;

/* Call mp_problem_free even if this returns false, for lack of memory. */
bool mp_problem_init(problem *pr, const mp_pipeline *p, const mp_cost *costs, const double *limits);
void mp_problem_free(problem *pr);

/* The time that a rank spends on one microbatch. */
double mp_work_of_one(const problem *pr, int64_t rank);

/* A plan that takes no longer than this is optimal. */
double mp_least_makespan(const problem *pr);

static inline int32_t lane_of(const mp_pipeline *p, int phase, int64_t stage) {
    return (int32_t)(phase * stage_count(p) + stage);
}

/* A plan as it is being run, in either direction. */
typedef struct {
    int32_t *done;   /* By lane: how many passes it has run. */
    double *ends;    /* By lane, then by turn. */
    int32_t *length; /* By rank: how many passes it has run, */
    double *clock;   /* when the last of them ended, */
    double *held;    /* and the memory that they hold. */
    /* When each rank is due, with a tournament over them: node i has the earlier of 2i and 2i+1. */
    double *due;
    int32_t *earliest;
} timeline;

/* Call mp_timeline_free even if this returns false, for lack of memory. */
bool mp_timeline_init(timeline *t, const problem *pr);
void mp_timeline_free(timeline *t);

/* Nothing has run, and no rank is due. */
void mp_timeline_clear(timeline *t, const problem *pr);

/* INFINITY unless every pass has run. */
double mp_timeline_makespan(const timeline *t, const problem *pr);

static inline void set_due(timeline *t, const problem *pr, int32_t rank, double due) {
    t->due[rank] = due;
    int32_t winner = rank;
    for (int64_t node = pr->pipeline.ranks + rank; node > 1; node /= 2) {
        int32_t rival = t->earliest[node ^ 1];
        double its = t->due[rival];
        winner = its < due ? rival : winner;
        due = smaller(its, due);
        t->earliest[node / 2] = winner;
    }
}

/* The rank that is due first, or NONE. */
static inline int32_t first_due(const timeline *t) {
    return t->due[t->earliest[1]] < INFINITY ? t->earliest[1] : NONE;
}

/* When the inputs of the lane's next pass are there; INFINITY if one has not been run yet. */
static inline double arrival(const timeline *t, const problem *pr, int direction, int32_t id) {
    int64_t turn = t->done[id], turns = pr->pipeline.microbatches;
    const edge *in = pr->lanes[id].inputs[direction];
    if (t->done[in[0].lane] <= turn || t->done[in[1].lane] <= turn) return INFINITY;
    return larger(t->ends[in[0].lane * turns + turn] + in[0].hop,
                  t->ends[in[1].lane * turns + turn] + in[1].hop);
}

/* Runs the lane's next pass, whose inputs are there at `arrived`. */
static inline void run_pass(timeline *t, const problem *pr, int direction, int32_t id,
                            double arrived) {
    const lane *l = &pr->lanes[id];
    t->clock[l->rank] = larger(t->clock[l->rank], arrived) + l->time;
    t->ends[id * pr->pipeline.microbatches + t->done[id]++] = t->clock[l->rank];
    t->held[l->rank] += direction == ONWARD ? l->memory : -l->memory;
    t->length[l->rank]++;
}

/* SplitMix64, as a number from 0 to 1. The search has a fixed seed. */
static inline double draw(uint64_t *state) {
    uint64_t z = *state += 0x9E3779B97F4A7C15U;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9U;
    z = (z ^ z >> 27) * 0x94D049BB133111EBU;
    return (double)(int64_t)((z ^ z >> 31) >> 11) * 0x1p-53;
}

/* The memory that one microbatch needs on a rank, were it alone. */
double mp_memory_of_one(const problem *pr, int64_t rank);

typedef enum { FORWARD_FIRST, BACKWARD_FIRST, TAKE_TURNS, PREFERENCES } preference;

/* How the greedy planner chooses. */
typedef struct {
    const int32_t *windows; /* By stage: the most microbatches that may await its backward pass. */
    preference prefers;
    double fill; /* A weight pass goes into a gap of at least this share of its time. */
} policy;

/* Writes a plan within the limits, which one microbatch must fit, and returns its makespan. */
double mp_plan_greedily(const problem *pr, const policy *how, timeline *t, int32_t *plan);

/* How far a sweep may make a plan worse, to get out of a local optimum. */
typedef struct {
    double noise;   /* An exchange may lengthen the paths through its passes by up to this... */
    double ceiling; /* ...as long as none gets longer than this. */
    uint64_t *random;
} tolerance;

/* Runs `plan` in a direction, and returns its makespan. With `tails`, the ends of a run in the
 * other direction, it exchanges neighbours in the plan where that shortens the paths through them.
 */
double mp_plan_sweep(const problem *pr, int direction, const double *tails, const tolerance *leeway,
                     timeline *t, int32_t *plan);

#endif
