/* Looks for the shortest step within a memory limit.
 *
 * It starts from the best of the named schedules and of a range of greedy policies, and anneals
 * that by sweeps. Effort is counted in passes, never in seconds, so every rank finds the same. */
#include <string.h>

#include "schedule/search.h"

/* The passes to spend on one search, and the most and fewest runs of a plan that this may mean. */
enum { EFFORT = 4000000, MOST_RUNS = 2000, FEWEST_RUNS = 16 };

/* Annealing cools over this many sweeps, from a tolerance of so many average passes. */
enum { COOLING_RUNS = 100, NOISE_PASSES = 3, CEILING_PASSES = 2 };

typedef struct {
    problem problem;
    timeline times[2]; /* By direction. */
    int32_t *plan, *best, *windows;
    double makespan; /* Of `best`. */
    double bound;
    uint64_t random;
} search;

static size_t plan_nbytes(const search *s) {
    return (size_t)mp_pipeline_passes(&s->problem.pipeline) * sizeof *s->plan;
}

static void offer(search *s, double makespan) {
    if (makespan >= s->makespan) return;
    s->makespan = makespan;
    memcpy(s->best, s->plan, plan_nbytes(s));
}

static bool is_optimal(const search *s) {
    return s->makespan <= s->bound;
}

static bool plan_fits(const search *s) {
    const mp_pipeline *p = &s->problem.pipeline;
    for (int64_t rank = 0; rank < p->ranks; rank++) {
        double held = 0;
        for (int64_t i = 0; i < order_length(p); i++) {
            held += s->problem.lanes[s->plan[rank * order_length(p) + i]].memory;
            if (held > s->problem.limits[rank]) return false;
        }
    }
    return true;
}

/* Makes a plan of the orders of `source`. Where only the plan has weight passes, each follows its
 * backward pass at once. */
static void adopt(search *s, const mp_pipeline *source, const mp_pass *orders) {
    const mp_pipeline *p = &s->problem.pipeline;
    int32_t *next = s->plan;
    for (int64_t i = 0; i < mp_pipeline_passes(source); i++) {
        task t = task_of(p, i / order_length(source), &orders[i]);
        *next++ = lane_of(p, t.phase, t.stage);
        if (t.phase == B && source->phases < p->phases) *next++ = lane_of(p, W, t.stage);
    }
}

static void try_named(search *s, mp_pass *scratch) {
    for (int i = 0; mp_generator_at(i); i++) {
        const mp_generator *g = mp_generator_at(i);
        mp_pipeline source = s->problem.pipeline;
        if (g->phases == MP_EVALUATE || g->phases > source.phases) continue;
        source.phases = g->phases;
        if (mp_orders_generate(g->name, &source, source.ranks, scratch, NULL)) continue;
        adopt(s, &source, scratch);
        if (plan_fits(s))
            offer(s, mp_plan_sweep(&s->problem, ONWARD, NULL, NULL, &s->times[ONWARD], s->plan));
    }
}

/* By Little's law, a stage keeps the busiest rank busy with as many microbatches under way as that
 * rank gets through during one round trip from the stage. Its window is `depth` times that. */
static void set_windows(search *s, double depth, double extra) {
    const problem *pr = &s->problem;
    const mp_pipeline *p = &pr->pipeline;
    double period = 0, trip = 0;
    for (int64_t rank = 0; rank < p->ranks; rank++)
        period = larger(period, mp_work_of_one(pr, rank));
    for (int64_t stage = stage_count(p) - 1; stage >= 0; stage--) {
        double window = 1 + extra + (period > 0 ? depth * trip / period : 0);
        s->windows[stage] = (int32_t)smaller(window, (double)p->microbatches);
        for (int phase = F; phase < (int)p->phases; phase++)
            trip += pr->lanes[lane_of(p, phase, stage)].time;
        trip += 2 * pr->lanes[lane_of(p, F, stage)].inputs[ONWARD][0].hop;
    }
}

/* The greatest depth at which full windows fit every rank's memory, up to one that never binds. */
static double deepest(search *s) {
    const problem *pr = &s->problem;
    const mp_pipeline *p = &pr->pipeline;
    double low = 0, high = 3 * (double)p->chunks;
    for (int i = 0; i < 30; i++) {
        double depth = (low + high) / 2;
        set_windows(s, depth, 0);
        bool fits = true;
        for (int64_t rank = 0; rank < p->ranks; rank++) {
            double held = 0;
            for (int64_t chunk = 0; chunk < p->chunks; chunk++) {
                int64_t stage = stage_of(p, rank, chunk);
                held += s->windows[stage] * pr->lanes[lane_of(p, F, stage)].memory;
            }
            fits = fits && held <= pr->limits[rank];
        }
        *(fits ? &low : &high) = depth;
    }
    return low;
}

static void try_greedy(search *s, int64_t runs) {
    double full = deepest(s);
    for (int64_t i = 0; i < runs && !is_optimal(s); i++) {
        policy how = {s->windows, (preference)(i % PREFERENCES), 1};
        double depth = full, extra = 0;
        if (i >= PREFERENCES) {
            depth *= 0.5 + draw(&s->random);
            extra = 3 * draw(&s->random);
            how.fill = draw(&s->random);
        }
        set_windows(s, depth, extra);
        offer(s, mp_plan_greedily(&s->problem, &how, &s->times[ONWARD], s->plan));
    }
}

static void anneal(search *s, int64_t runs) {
    const problem *pr = &s->problem;
    double average = 0;
    for (int64_t id = 0; id < pr->lane_count; id++)
        average += pr->lanes[id].time / (double)pr->lane_count;
    memcpy(s->plan, s->best, plan_nbytes(s));
    mp_plan_sweep(pr, ONWARD, NULL, NULL, &s->times[ONWARD], s->plan);
    int64_t cooling = least(runs, COOLING_RUNS);
    for (int64_t i = 0; i < runs && !is_optimal(s); i++) {
        int direction = i % 2 ? ONWARD : REVERSED;
        double heat = average * (double)((runs - 1 - i) % cooling) / (double)cooling;
        tolerance leeway = {NOISE_PASSES * heat, s->makespan + CEILING_PASSES * heat, &s->random};
        const double *tails = s->times[!direction].ends;
        offer(s, mp_plan_sweep(pr, direction, tails, &leeway, &s->times[direction], s->plan));
    }
}

static void write_orders(search *s, mp_pass *orders) {
    const mp_pipeline *p = &s->problem.pipeline;
    timeline *t = &s->times[ONWARD];
    mp_timeline_clear(t, &s->problem);
    for (int64_t i = 0; i < mp_pipeline_passes(p); i++) {
        int32_t id = s->best[i];
        int phase = (int)(id / stage_count(p));
        orders[i] = (mp_pass){kind_of(phase), id % stage_count(p) / p->ranks, t->done[id]++};
    }
}

static bool one_fits(const problem *pr) {
    for (int64_t rank = 0; rank < pr->pipeline.ranks; rank++)
        if (!(mp_memory_of_one(pr, rank) <= pr->limits[rank])) return false;
    return true;
}

static bool search_init(search *s, const mp_pipeline *p, const mp_cost *costs,
                        const double *limits) {
    *s = (search){.plan = mp_new_array(mp_pipeline_passes(p), sizeof *s->plan),
                  .best = mp_new_array(mp_pipeline_passes(p), sizeof *s->best),
                  .windows = mp_new_array(stage_count(p), sizeof *s->windows),
                  .makespan = INFINITY};
    return s->plan && s->best && s->windows && mp_problem_init(&s->problem, p, costs, limits) &&
           mp_timeline_init(&s->times[ONWARD], &s->problem) &&
           mp_timeline_init(&s->times[REVERSED], &s->problem);
}

static void search_free(search *s) {
    mp_timeline_free(&s->times[REVERSED]);
    mp_timeline_free(&s->times[ONWARD]);
    mp_problem_free(&s->problem);
    free(s->windows);
    free(s->best);
    free(s->plan);
}

static void improve(search *s, mp_pass *orders) {
    const mp_pipeline *p = &s->problem.pipeline;
    /* Without weight passes there is far less to choose. */
    int64_t effort = p->phases == MP_SPLIT_BACKWARD ? EFFORT : EFFORT / 4;
    int64_t runs = most(least(effort / mp_pipeline_passes(p), MOST_RUNS), FEWEST_RUNS);
    s->bound = mp_least_makespan(&s->problem);
    try_named(s, orders);
    try_greedy(s, runs / 4);
    if (s->makespan == INFINITY) return;
    anneal(s, runs - runs / 4);
    write_orders(s, orders);
}

mp_status mp_orders_search(const mp_pipeline *p, const mp_cost *costs, const double *limits,
                           mp_pass *orders, double *makespan, mp_error *err) {
    *makespan = 0;
    mp_status status =
        mp_check_range("phases", p->phases, MP_WHOLE_BACKWARD, MP_SPLIT_BACKWARD, err);
    if (!status) status = mp_costs_check(p, costs, err);
    if (status || !p->microbatches) return status;
    search s;
    if (!search_init(&s, p, costs, limits))
        status = no_memory(err);
    else if (one_fits(&s.problem))
        improve(&s, orders);
    *makespan = s.makespan;
    search_free(&s);
    return status;
}
