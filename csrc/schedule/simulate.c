/* When each pass runs, and how much memory each rank needs, for given costs. A transfer delays its
 * consumer and occupies neither rank. */
#include <math.h>

#include "schedule/internal.h"

/* Far enough from the largest double that no sum of costs reaches it. */
static const double MAX_COST = 1e100;

mp_status mp_costs_check(const mp_pipeline *p, const mp_cost *costs, mp_error *err) {
    for (int64_t stage = 0; stage < stage_count(p); stage++) {
        const mp_cost *cost = &costs[stage];
        bool sound = cost->hop >= 0 && cost->hop <= MAX_COST;
        for (int phase = F; phase <= W; phase++)
            sound = sound && cost->time[phase] >= 0 && cost->time[phase] <= MAX_COST &&
                    fabs(cost->memory[phase]) <= MAX_COST;
        if (!sound)
            return mp_fail(err, MP_INVALID,
                           "The costs of stage %" PRId64 " must be numbers no larger than %g, and "
                           "its times must not be negative.",
                           stage, MAX_COST);
    }
    return MP_OK;
}

mp_status mp_orders_time(const mp_pipeline *p, const mp_pass *orders, const int32_t *sequence,
                         const mp_cost *costs, mp_interval *times, mp_error *err) {
    int64_t passes = mp_pipeline_passes(p), length = order_length(p);
    double *ends = mp_new_array(passes, sizeof *ends); /* By index_of. */
    if (!ends) return no_memory(err);
    for (int64_t i = 0; i < passes; i++) {
        int64_t at = sequence[i], rank = at / length;
        task t = task_of(p, rank, &orders[at]), input = input_of(p, t);
        double start = at > rank * length ? times[at - 1].end : 0;
        if (is_remote(p, rank, input))
            start =
                larger(start, ends[index_of(p, input)] + costs[least(t.stage, input.stage)].hop);
        double time = costs[t.stage].time[t.phase];
        if (t.phase == B && p->phases == MP_WHOLE_BACKWARD) time += costs[t.stage].time[W];
        times[at] = (mp_interval){start, start + time};
        ends[index_of(p, t)] = start + time;
    }
    free(ends);
    return MP_OK;
}

/* A sum that keeps what rounding drops (Knuth's TwoSum), or a long step's peak would drift. */
typedef struct {
    double value, dropped;
} exact_sum;

static void add(exact_sum *sum, double term) {
    double total = sum->value + term, taken = total - sum->value;
    sum->dropped += (sum->value - (total - taken)) + (term - taken);
    sum->value = total;
}

static double peak_memory(const mp_pipeline *p, int64_t rank, const mp_pass *order,
                          const mp_cost *costs) {
    exact_sum held = {0};
    double peak = 0;
    for (int64_t i = 0; i < order_length(p); i++) {
        task t = task_of(p, rank, &order[i]);
        const double *change = costs[t.stage].memory;
        if (p->phases == MP_EVALUATE) held = (exact_sum){0}; /* Nothing is kept. */
        add(&held, change[t.phase]);
        if (t.phase == B && p->phases == MP_WHOLE_BACKWARD) add(&held, change[W]);
        peak = larger(peak, held.value + held.dropped);
    }
    return peak;
}

mp_status mp_orders_simulate(const mp_pipeline *p, const mp_pass *orders, const mp_cost *costs,
                             mp_interval *times, double *peaks, mp_error *err) {
    int32_t *sequence = mp_new_array(mp_pipeline_passes(p), sizeof *sequence);
    mp_status status = sequence ? mp_costs_check(p, costs, err) : no_memory(err);
    if (!status) status = mp_orders_sequence(p, orders, sequence, err);
    if (!status) status = mp_orders_time(p, orders, sequence, costs, times, err);
    for (int64_t rank = 0; !status && rank < p->ranks; rank++)
        peaks[rank] = peak_memory(p, rank, orders + rank * order_length(p), costs);
    free(sequence);
    return status;
}
