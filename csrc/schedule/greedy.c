/* Plans a step by playing it: whenever a rank is free, a policy chooses among the passes whose
 * inputs are there.
 *
 * Memory cannot deadlock it. On each rank, call the oldest microbatch that has yet to allocate the
 * *pivot*. Those before it only free memory, and those after it must leave room for all that the
 * pivot needs. So the oldest microbatch of all can always go on. */
#include "schedule/search.h"

typedef struct {
    const problem *problem;
    const policy *how;
    timeline *time;
    int32_t rank;
} turn;

double mp_memory_of_one(const problem *pr, int64_t rank) {
    const mp_pipeline *p = &pr->pipeline;
    double held = 0, peak = 0;
    for (int64_t chunk = 0; chunk < p->chunks; chunk++) {
        int64_t stage = stage_of(p, rank, chunk);
        held += pr->lanes[lane_of(p, F, stage)].memory;
        peak = larger(peak, held + larger(pr->lanes[lane_of(p, B, stage)].memory, 0));
    }
    return peak;
}

/* The memory that a rank holds for microbatch `first` and those after it. It is counted afresh,
 * because a running sum's rounding could cost the pivot its room. */
static double held_from(const turn *at, int64_t first) {
    const mp_pipeline *p = &at->problem->pipeline;
    const int32_t *done = at->time->done;
    double held = 0;
    for (int64_t chunk = 0; chunk < p->chunks; chunk++) {
        int64_t stage = stage_of(p, at->rank, chunk);
        double each = 0;
        for (int phase = F; phase + 1 < (int)p->phases; phase++) {
            int32_t id = lane_of(p, phase, stage), next = lane_of(p, phase + 1, stage);
            each += at->problem->lanes[id].memory;
            held += each * (double)most(done[id] - most(done[next], first), 0);
        }
    }
    return held;
}

static int64_t pivot_of(const turn *at) {
    const mp_pipeline *p = &at->problem->pipeline;
    for (int64_t chunk = 0; chunk < p->chunks; chunk++) {
        int32_t id = lane_of(p, B, stage_of(p, at->rank, chunk));
        if (at->problem->lanes[id].memory > 0) return at->time->done[id];
    }
    return at->time->done[lane_of(p, F, stage_of(p, at->rank, p->chunks - 1))];
}

static bool leaves_room_for_pivot(const turn *at, int32_t id) {
    const problem *pr = at->problem;
    int64_t pivot = pivot_of(at);
    if (at->time->done[id] <= pivot) return true;
    double reserved = mp_memory_of_one(pr, at->rank);
    return held_from(at, pivot + 1) + pr->lanes[id].memory + reserved <= pr->limits[at->rank];
}

/* The weight pass that has waited longest, or NONE. */
static int32_t waiting_weights(const turn *at) {
    const mp_pipeline *p = &at->problem->pipeline;
    const int32_t *done = at->time->done;
    int32_t oldest = NONE;
    for (int64_t chunk = 0; p->phases == MP_SPLIT_BACKWARD && chunk < p->chunks; chunk++) {
        int64_t stage = stage_of(p, at->rank, chunk);
        int32_t id = lane_of(p, W, stage);
        if (done[id] < done[lane_of(p, B, stage)] && (oldest == NONE || done[id] <= done[oldest]))
            oldest = id;
    }
    return oldest;
}

/* What could run of one phase. */
typedef struct {
    int32_t ready;   /* The lane with the oldest microbatch that can start now, or NONE. */
    bool needs_room; /* Whether one could, once weight passes have freed some memory. */
    double soonest;  /* When the next input that is on its way arrives. */
} options;

static options options_of(const turn *at, int phase, double now) {
    const problem *pr = at->problem;
    const mp_pipeline *p = &pr->pipeline;
    const int32_t *done = at->time->done;
    options found = {NONE, false, INFINITY};
    for (int64_t i = 0; i < p->chunks && found.ready == NONE; i++) {
        int64_t stage = stage_of(p, at->rank, phase == F ? p->chunks - 1 - i : i);
        int32_t id = lane_of(p, phase, stage);
        if (phase == F && done[id] - done[lane_of(p, B, stage)] >= at->how->windows[stage])
            continue;
        double arrived = arrival(at->time, pr, ONWARD, id), memory = pr->lanes[id].memory;
        if (arrived == INFINITY || (memory > 0 && !leaves_room_for_pivot(at, id))) continue;
        if (memory > 0 && held_from(at, 0) + memory > pr->limits[at->rank])
            found.needs_room = true;
        else if (arrived <= now)
            found.ready = id;
        else
            found.soonest = smaller(found.soonest, arrived);
    }
    return found;
}

/* Returns the lane to run now, or NONE and the time to look again. */
static int32_t choose(const turn *at, int last_phase, double now, double *later) {
    preference prefers = at->how->prefers;
    int first = prefers == FORWARD_FIRST || (prefers == TAKE_TURNS && last_phase == B) ? F : B;
    int32_t weights = waiting_weights(at);
    *later = INFINITY;
    for (int i = 0; i < 2; i++) {
        options found = options_of(at, i ? F + B - first : first, now);
        if (found.ready != NONE) return found.ready;
        if (found.needs_room && weights != NONE) return weights;
        *later = smaller(*later, found.soonest);
    }
    if (weights == NONE) return NONE;
    return *later - now >= at->how->fill * at->problem->lanes[weights].time ? weights : NONE;
}

/* The phase of the last pass, other than a weight pass, of an order of `length` passes. */
static int last_phase_of(const mp_pipeline *p, const int32_t *order, int64_t length) {
    while (length > 0 && order[length - 1] >= lane_of(p, W, 0))
        length--;
    return length > 0 && order[length - 1] < lane_of(p, B, 0) ? F : B;
}

/* Brings forward the turn of the rank that the lane's latest result goes to. */
static void wake_consumer(const problem *pr, timeline *t, int32_t id) {
    const edge *out = &pr->lanes[id].inputs[REVERSED][0];
    if (out->lane == pr->lane_count) return;
    int32_t peer = pr->lanes[out->lane].rank;
    double due = larger(t->clock[peer], t->clock[pr->lanes[id].rank] + out->hop);
    if (due < t->due[peer]) set_due(t, pr, peer, due);
}

double mp_plan_greedily(const problem *pr, const policy *how, timeline *t, int32_t *plan) {
    const mp_pipeline *p = &pr->pipeline;
    mp_timeline_clear(t, pr);
    set_due(t, pr, 0, 0);
    for (int32_t rank = 0; rank != NONE; rank = first_due(t)) {
        turn at = {pr, how, t, rank};
        int32_t *order = plan + rank * order_length(p);
        double later = INFINITY;
        int32_t id = choose(&at, last_phase_of(p, order, t->length[rank]), t->due[rank], &later);
        if (id != NONE) {
            order[t->length[rank]] = id;
            run_pass(t, pr, ONWARD, id, arrival(t, pr, ONWARD, id));
        }
        set_due(t, pr, rank, id == NONE ? later : t->clock[rank]);
        if (id != NONE) wake_consumer(pr, t, id);
    }
    return mp_timeline_makespan(t, pr);
}
