/* The verifier's first half: every pass is there once, and some sequence runs them all. */
#include "schedule/internal.h"

/* Marks the passes of one rank in `seen`, which goes by index_of. */
static mp_status check_passes(const mp_pipeline *p, int64_t rank, const mp_pass *order,
                              int64_t count, bool *seen, mp_error *err) {
    for (const mp_pass *pass = order; pass < order + count; pass++) {
        if (!is_pass(pass->kind) || phase_of(pass->kind) >= (int)p->phases || pass->chunk < 0 ||
            pass->chunk >= p->chunks || pass->microbatch < 0 || pass->microbatch >= p->microbatches)
            return mp_fail(err, MP_INVALID,
                           "Entry %td of rank %" PRId64 " is no pass of this pipeline.",
                           pass - order, rank);
        task t = task_of(p, rank, pass);
        if (seen[index_of(p, t)])
            return mp_fail(err, MP_INVALID,
                           "Rank %" PRId64 " runs " PASS_FORMAT " twice. Each pass runs once.",
                           rank, PASS_VALUES(p, t));
        seen[index_of(p, t)] = true;
    }
    for (int64_t i = 0; count < order_length(p) && i < order_length(p); i++) {
        int64_t chunk = i / p->microbatches % p->chunks, phase = i / p->microbatches / p->chunks;
        task t = {(int)phase, stage_of(p, rank, chunk), i % p->microbatches};
        if (!seen[index_of(p, t)])
            return mp_fail(err, MP_INVALID,
                           "Rank %" PRId64 " never runs " PASS_FORMAT ". Each chunk of each rank "
                           "needs the same passes, on microbatches 0 to %" PRId64 ".",
                           rank, PASS_VALUES(p, t), p->microbatches - 1);
    }
    return MP_OK;
}

/* With `starts` NULL, every order has the right length. */
static mp_status check_orders(const mp_pipeline *p, const mp_pass *orders, const int64_t *starts,
                              mp_error *err) {
    bool *seen = mp_new_array(mp_pipeline_passes(p), sizeof *seen);
    mp_status status = seen ? MP_OK : no_memory(err);
    for (int64_t rank = 0; !status && rank < p->ranks; rank++) {
        int64_t start = starts ? starts[rank] : rank * order_length(p);
        int64_t count = starts ? starts[rank + 1] - start : order_length(p);
        status = check_passes(p, rank, orders + start, count, seen, err);
    }
    free(seen);
    return status;
}

typedef struct {
    const mp_pipeline *pipeline;
    const mp_pass *orders;
    bool *done;        /* By index_of. */
    int64_t *progress; /* How many passes each rank has run. */
    worklist ready;
} walk;

static int64_t position(const walk *w, int64_t rank) {
    return rank * order_length(w->pipeline) + w->progress[rank];
}

static task next_task(const walk *w, int64_t rank) {
    return task_of(w->pipeline, rank, &w->orders[position(w, rank)]);
}

/* Returns how many passes could run. */
static int64_t run_all(walk *w, int32_t *sequence) {
    const mp_pipeline *p = w->pipeline;
    int64_t count = 0;
    while (w->ready.count) {
        int64_t rank = worklist_take(&w->ready);
        for (; w->progress[rank] < order_length(p); w->progress[rank]++) {
            task t = next_task(w, rank), input = input_of(p, t), consumer = consumer_of(p, t);
            if (input.stage != NONE && !w->done[index_of(p, input)]) break;
            w->done[index_of(p, t)] = true;
            sequence[count++] = (int32_t)position(w, rank);
            if (is_remote(p, rank, consumer)) worklist_add(&w->ready, rank_of(p, consumer.stage));
        }
    }
    return count;
}

/* The pass that holds up a stuck rank: the nearest among its next pass's inputs, and theirs, that
 * is not itself next on its rank. Skipping the others keeps the message short. */
static task awaited(const walk *w, int64_t rank) {
    const mp_pipeline *p = w->pipeline;
    task t = input_of(p, next_task(w, rank));
    while (index_of(p, t) == index_of(p, next_task(w, rank_of(p, t.stage))))
        t = input_of(p, t);
    return t;
}

static mp_status name_cycle(const walk *w, mp_error *err) {
    const mp_pipeline *p = w->pipeline;
    int64_t first = 0;
    while (w->progress[first] == order_length(p))
        first++;
    for (int64_t i = 0; i < p->ranks; i++) /* That many steps lead into the cycle. */
        first = rank_of(p, awaited(w, first).stage);

    mp_describe(err, "The passes wait for each other in a cycle: " PASS_FORMAT " on rank %" PRId64,
                PASS_VALUES(p, next_task(w, first)), first);
    int64_t rank = first;
    do {
        task needed = awaited(w, rank);
        bool opening = rank == first;
        rank = rank_of(p, needed.stage);
        mp_append(err,
                  "%s needs " PASS_FORMAT " on rank %" PRId64 ", which comes after " PASS_FORMAT,
                  opening ? "" : ", which", PASS_VALUES(p, needed), rank,
                  PASS_VALUES(p, next_task(w, rank)));
    } while (rank != first);
    mp_append(err, ". Move one of the needed passes earlier.");
    return MP_INVALID;
}

/* For orders that check_orders accepts. */
static mp_status find_sequence(const mp_pipeline *p, const mp_pass *orders, int32_t *sequence,
                               mp_error *err) {
    int64_t passes = mp_pipeline_passes(p);
    walk w = {.pipeline = p,
              .orders = orders,
              .done = mp_new_array(passes, sizeof *w.done),
              .progress = mp_new_array(p->ranks, sizeof *w.progress)};
    mp_status status = MP_OK;
    if (!mp_worklist_init(&w.ready, p->ranks) || !w.done || !w.progress)
        status = no_memory(err);
    else if (run_all(&w, sequence) < passes)
        status = name_cycle(&w, err);
    mp_worklist_free(&w.ready);
    free(w.progress);
    free(w.done);
    return status;
}

mp_status mp_orders_sequence(const mp_pipeline *p, const mp_pass *orders, int32_t *sequence,
                             mp_error *err) {
    mp_status status = check_orders(p, orders, NULL, err);
    return status ? status : find_sequence(p, orders, sequence, err);
}

mp_status mp_orders_verify(const mp_pipeline *p, const mp_pass *orders, const int64_t *starts,
                           mp_error *err) {
    int32_t *sequence = mp_new_array(mp_pipeline_passes(p), sizeof *sequence);
    mp_status status = sequence ? check_orders(p, orders, starts, err) : no_memory(err);
    if (!status) status = find_sequence(p, orders + starts[0], sequence, err);
    free(sequence);
    return status;
}
