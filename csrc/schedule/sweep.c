/* Improves a plan by exchanging neighbours, all over the plan in one run of it.
 *
 * The run so far gives the time at which two neighbours can start. A run in the other direction has
 * given their *tails*: how long the step goes on from the start of each later pass. So the longest
 * path through the two is known in either order, as in job-shop scheduling (Taillard 1994). An
 * exchange only takes a pass out of what is left to run, so the tails stay upper bounds and any
 * number of exchanges are safe together. The ends of this run are the tails of the next. */
#include "schedule/search.h"

typedef struct {
    const problem *problem;
    int direction;
    const double *tails;
    const tolerance *leeway;
    timeline *time;
    int32_t *plan;
} sweep;

/* The place in the plan of the pass that is `ahead` after the rank's next. */
static int32_t *upcoming(const sweep *s, int32_t rank, int64_t ahead) {
    int64_t length = order_length(&s->problem->pipeline), i = s->time->length[rank] + ahead;
    return &s->plan[rank * length + (s->direction == ONWARD ? i : length - 1 - i)];
}

static double tail(const sweep *s, int32_t id, int64_t turn) {
    return s->tails[(id + 1) * s->problem->pipeline.microbatches - 1 - turn];
}

/* How long the step goes on after the lane's next pass, by way of the passes that need it. */
static double consumers_tail(const sweep *s, int32_t id) {
    const edge *out = s->problem->lanes[id].inputs[!s->direction];
    int64_t turn = s->time->done[id];
    return larger(out[0].hop + tail(s, out[0].lane, turn), out[1].hop + tail(s, out[1].lane, turn));
}

typedef struct {
    double arrived, time, tail;
} step;

static double longest_path(double clock, step first, step second, double rest) {
    double middle = larger(clock, first.arrived) + first.time;
    double end = larger(middle, second.arrived) + second.time;
    return larger(middle + first.tail, end + larger(second.tail, rest));
}

static bool should_exchange(const sweep *s, int32_t rank) {
    const problem *pr = s->problem;
    const timeline *t = s->time;
    int64_t left = order_length(&pr->pipeline) - t->length[rank];
    if (left < 2) return false;
    int32_t a = *upcoming(s, rank, 0), b = *upcoming(s, rank, 1);
    double memory = s->direction == ONWARD ? pr->lanes[b].memory : -pr->lanes[b].memory;
    if (a == b || t->held[rank] + memory > pr->limits[rank]) return false;
    /* A pass whose inputs have run cannot be waiting for the first, so no cycle can form. */
    step second = {arrival(t, pr, s->direction, b), pr->lanes[b].time, consumers_tail(s, b)};
    if (second.arrived == INFINITY) return false;
    step first = {arrival(t, pr, s->direction, a), pr->lanes[a].time, consumers_tail(s, a)};

    double rest = 0;
    if (left > 2) {
        int32_t c = *upcoming(s, rank, 2);
        rest = tail(s, c, t->done[c] + (c == a || c == b));
    }
    double kept = longest_path(t->clock[rank], first, second, rest);
    double exchanged = longest_path(t->clock[rank], second, first, rest);
    if (exchanged < kept) return true;
    return exchanged <= s->leeway->ceiling &&
           exchanged - kept <= draw(s->leeway->random) * s->leeway->noise;
}

/* A rank is due when its next pass would end. By then every input that could go first is known. */
static void update_due(const sweep *s, int32_t rank) {
    const problem *pr = s->problem;
    double due = INFINITY;
    if (s->time->length[rank] < order_length(&pr->pipeline)) {
        int32_t id = *upcoming(s, rank, 0);
        double start = larger(s->time->clock[rank], arrival(s->time, pr, s->direction, id));
        due = start + pr->lanes[id].time;
    }
    if (due != s->time->due[rank]) set_due(s->time, pr, rank, due);
}

double mp_plan_sweep(const problem *pr, int direction, const double *tails, const tolerance *leeway,
                     timeline *t, int32_t *plan) {
    sweep s = {pr, direction, tails, leeway, t, plan};
    mp_timeline_clear(t, pr);
    for (int32_t rank = 0; rank < pr->pipeline.ranks; rank++)
        update_due(&s, rank);
    for (int32_t rank = first_due(t); rank != NONE; rank = first_due(t)) {
        int32_t id = *upcoming(&s, rank, 0);
        if (tails && should_exchange(&s, rank)) {
            int32_t first = *upcoming(&s, rank, 1);
            *upcoming(&s, rank, 1) = id;
            *upcoming(&s, rank, 0) = id = first;
        }
        run_pass(t, pr, direction, id, arrival(t, pr, direction, id));
        update_due(&s, rank);
        int32_t peer = pr->lanes[pr->lanes[id].inputs[!direction][0].lane].rank;
        if (t->due[peer] == INFINITY) update_due(&s, peer);
    }
    return mp_timeline_makespan(t, pr);
}
