/* A pipeline and its costs as lanes, and what no plan for them can beat. */
#include "schedule/search.h"

/* Sums of the same amounts in another order must not count as over the limit. */
static const double ROUNDING = 1e-12;

static void connect(problem *pr, int32_t from, int32_t to, int slot, double hop) {
    if (pr->lanes[from].rank == pr->lanes[to].rank) hop = 0;
    pr->lanes[to].inputs[ONWARD][slot] = (edge){from, hop};
    pr->lanes[from].inputs[REVERSED][slot] = (edge){to, hop};
}

static lane lane_for(const problem *pr, int phase, int64_t stage, const mp_cost *cost) {
    edge none = {(int32_t)pr->lane_count, 0};
    lane l = {(int32_t)rank_of(&pr->pipeline, stage),
              cost->time[phase],
              cost->memory[phase],
              {{none, none}, {none, none}}};
    if (phase == W) l.memory = -(cost->memory[F] + cost->memory[B]);
    if (phase == B && pr->pipeline.phases == MP_WHOLE_BACKWARD) {
        l.time += cost->time[W];
        l.memory = -cost->memory[F];
    }
    return l;
}

bool mp_problem_init(problem *pr, const mp_pipeline *p, const mp_cost *costs,
                     const double *limits) {
    int64_t stages = stage_count(p), count = stages * p->phases;
    *pr = (problem){*p, count, mp_new_array(count + 1, sizeof(lane)),
                    mp_new_array(p->ranks, sizeof(double))};
    if (!pr->lanes || !pr->limits) return false;
    for (int64_t rank = 0; rank < p->ranks; rank++)
        pr->limits[rank] = limits[rank] * (1 + ROUNDING);
    for (int64_t id = 0; id < count; id++)
        pr->lanes[id] = lane_for(pr, (int)(id / stages), id % stages, &costs[id % stages]);
    /* Slot 0 has the chain of forward and backward passes, so only it crosses ranks. */
    for (int64_t id = 1; id < count; id++) {
        task t = {(int)(id / stages), id % stages, 0}, input = input_of(p, t);
        connect(pr, lane_of(p, input.phase, input.stage), (int32_t)id, t.phase == W,
                costs[least(t.stage, input.stage)].hop);
    }
    return true;
}

void mp_problem_free(problem *pr) {
    free(pr->lanes);
    free(pr->limits);
}

double mp_work_of_one(const problem *pr, int64_t rank) {
    const mp_pipeline *p = &pr->pipeline;
    double work = 0;
    for (int64_t chunk = 0; chunk < p->chunks; chunk++)
        for (int phase = F; phase < (int)p->phases; phase++)
            work += pr->lanes[lane_of(p, phase, stage_of(p, rank, chunk))].time;
    return work;
}

/* A rank waits for the first microbatch to reach it, and then has all its work to do. */
double mp_least_makespan(const problem *pr) {
    double bound = 0, reached = 0;
    for (int64_t rank = 0; rank < pr->pipeline.ranks; rank++) {
        const lane *first = &pr->lanes[lane_of(&pr->pipeline, F, rank)];
        reached += first->inputs[ONWARD][0].hop;
        bound =
            larger(bound, reached + mp_work_of_one(pr, rank) * (double)pr->pipeline.microbatches);
        reached += first->time;
    }
    return bound * (1 + ROUNDING);
}
