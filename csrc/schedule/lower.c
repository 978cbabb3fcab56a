/* Adds the transfers to the orders.
 *
 * All passes are put in one line by the time they end, and each transfer follows the pass that made
 * its tensor. Every rank's list is its part of that line, so the first unfinished action of the
 * line is always next on each rank that it involves, and nothing can deadlock. */
#include "schedule/internal.h"

typedef struct {
    double end;
    int32_t turn; /* Its place in the sequence, which keeps passes that take no time in order. */
    int32_t position;
} finish;

static int by_end(const void *first, const void *second) {
    const finish *a = first, *b = second;
    if (a->end != b->end) return a->end < b->end ? -1 : 1;
    return (a->turn > b->turn) - (a->turn < b->turn);
}

static int64_t list_length(const mp_pipeline *p, int64_t rank) {
    int64_t links = 0;
    for (int64_t chunk = 0; chunk < p->chunks; chunk++) {
        task t = {F, stage_of(p, rank, chunk), 0};
        links += is_remote(p, rank, input_of(p, t)) + is_remote(p, rank, consumer_of(p, t));
    }
    return order_length(p) + links * p->microbatches * (p->phases == MP_EVALUATE ? 1 : 2);
}

int64_t mp_pipeline_actions(const mp_pipeline *p) {
    int64_t count = 0;
    for (int64_t rank = 0; rank < p->ranks; rank++)
        count += list_length(p, rank);
    return count;
}

static void write_lists(const mp_pipeline *p, const mp_pass *orders, const finish *line,
                        mp_action *actions, int64_t *starts) {
    /* Rank r writes at starts[r + 1], which thus ends up where the next rank's list starts. */
    int64_t *next = starts + 1;
    starts[0] = next[0] = 0;
    for (int64_t rank = 1; rank < p->ranks; rank++)
        next[rank] = next[rank - 1] + list_length(p, rank - 1);

    for (int64_t i = 0; i < mp_pipeline_passes(p); i++) {
        const mp_pass *pass = &orders[line[i].position];
        int64_t rank = line[i].position / order_length(p), microbatch = pass->microbatch;
        actions[next[rank]++] = (mp_action){pass->kind, pass->chunk, microbatch, MP_NO_PEER};
        task consumer = consumer_of(p, task_of(p, rank, pass));
        if (!is_remote(p, rank, consumer)) continue;
        int64_t peer = rank_of(p, consumer.stage);
        int64_t send = consumer.phase == F ? MP_SEND_FORWARD : MP_SEND_BACKWARD;
        int64_t receive = consumer.phase == F ? MP_RECV_FORWARD : MP_RECV_BACKWARD;
        actions[next[rank]++] = (mp_action){send, pass->chunk, microbatch, peer};
        actions[next[peer]++] = (mp_action){receive, consumer.stage / p->ranks, microbatch, rank};
    }
}

mp_status mp_orders_lower(const mp_pipeline *p, const mp_pass *orders, const mp_cost *costs,
                          mp_action *actions, int64_t *starts, mp_error *err) {
    int64_t passes = mp_pipeline_passes(p);
    int32_t *sequence = mp_new_array(passes, sizeof *sequence);
    mp_interval *times = mp_new_array(passes, sizeof *times);
    finish *line = mp_new_array(passes, sizeof *line);
    mp_status status = sequence && times && line ? mp_costs_check(p, costs, err) : no_memory(err);
    if (!status) status = mp_orders_sequence(p, orders, sequence, err);
    if (!status) status = mp_orders_time(p, orders, sequence, costs, times, err);
    if (!status) {
        for (int32_t turn = 0; turn < passes; turn++)
            line[turn] = (finish){times[sequence[turn]].end, turn, sequence[turn]};
        qsort(line, (size_t)passes, sizeof *line, by_end);
        write_lists(p, orders, line, actions, starts);
    }
    free(line);
    free(times);
    free(sequence);
    return status;
}
