/* The state of a plan as it runs. */
#include <string.h>

#include "schedule/search.h"

bool mp_timeline_init(timeline *t, const problem *pr) {
    int64_t ranks = pr->pipeline.ranks, lanes = pr->lane_count + 1;
    *t = (timeline){.done = mp_new_array(lanes, sizeof *t->done),
                    .ends = mp_new_array(lanes * pr->pipeline.microbatches, sizeof *t->ends),
                    .length = mp_new_array(ranks, sizeof *t->length),
                    .clock = mp_new_array(ranks, sizeof *t->clock),
                    .held = mp_new_array(ranks, sizeof *t->held),
                    .due = mp_new_array(ranks, sizeof *t->due),
                    .earliest = mp_new_array(2 * ranks, sizeof *t->earliest)};
    return t->done && t->ends && t->length && t->clock && t->held && t->due && t->earliest;
}

void mp_timeline_free(timeline *t) {
    free(t->done);
    free(t->ends);
    free(t->length);
    free(t->clock);
    free(t->held);
    free(t->due);
    free(t->earliest);
}

void mp_timeline_clear(timeline *t, const problem *pr) {
    int64_t ranks = pr->pipeline.ranks;
    memset(t->done, 0, (size_t)pr->lane_count * sizeof *t->done);
    t->done[pr->lane_count] = (int32_t)pr->pipeline.microbatches;
    for (int32_t rank = 0; rank < ranks; rank++) {
        t->length[rank] = 0;
        t->clock[rank] = t->held[rank] = 0;
        t->due[rank] = INFINITY;
        t->earliest[ranks + rank] = rank;
    }
    for (int64_t node = ranks - 1; node > 0; node--)
        t->earliest[node] = t->earliest[2 * node];
}

double mp_timeline_makespan(const timeline *t, const problem *pr) {
    double makespan = 0;
    for (int64_t rank = 0; rank < pr->pipeline.ranks; rank++) {
        if (t->length[rank] < order_length(&pr->pipeline)) return INFINITY;
        makespan = larger(makespan, t->clock[rank]);
    }
    return makespan;
}
