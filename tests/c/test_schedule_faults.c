/* Each allocation fails in turn, and tables are damaged at random. Nothing may leak, overrun or
 * hang. Linked with --wrap=calloc, through which the library allocates everything. */
#include <math.h>
#include <string.h>

#include "check.h"
#include "schedule/schedule.h"

enum { MAX_RANKS = 4, MAX_STAGES = 12, MAX_PASSES = 3 * MAX_STAGES * 5 };

static int64_t allocations_left = -1;

void *__real_calloc(size_t count, size_t nbytes);

void *__wrap_calloc(size_t count, size_t nbytes) {
    return allocations_left-- == 0 ? NULL : __real_calloc(count, nbytes);
}

typedef struct {
    mp_pipeline pipeline;
    mp_cost costs[MAX_STAGES];
    double limits[MAX_RANKS], peaks[MAX_RANKS], makespan;
    mp_pass orders[MAX_PASSES];
    mp_interval times[MAX_PASSES];
    mp_action actions[3 * MAX_PASSES];
    int64_t order_starts[MAX_RANKS + 1], list_starts[MAX_RANKS + 1];
} job;

static int64_t below(int64_t bound) {
    static uint64_t state;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (int64_t)(state >> 33) % bound;
}

static void invent(job *j) {
    mp_pipeline p = {1 + below(MAX_RANKS), 1 + below(5), 1 + below(3), MP_LOOP,
                     below(3) ? MP_SPLIT_BACKWARD : MP_WHOLE_BACKWARD};
    if (p.chunks == 2 && below(2)) p.placement = MP_V;
    j->pipeline = p;
    for (int64_t stage = 0; stage < p.ranks * p.chunks; stage++) {
        double kept = (double)below(3), change = (double)below(3) - kept;
        j->costs[stage] = (mp_cost){{(double)below(4), (double)below(4), (double)below(4)},
                                    (double)below(2),
                                    {kept, change, -kept - change}};
    }
    for (int64_t rank = 0; rank <= p.ranks; rank++)
        j->order_starts[rank] = rank * mp_pipeline_passes(&p) / p.ranks;
    for (int64_t rank = 0; rank < p.ranks; rank++)
        j->limits[rank] = (double)(2 * p.chunks + below(3));
}

static mp_status search_and_prove(job *j) {
    const mp_pipeline *p = &j->pipeline;
    mp_status status = mp_orders_search(p, j->costs, j->limits, j->orders, &j->makespan, NULL);
    if (!status) status = mp_orders_verify(p, j->orders, j->order_starts, NULL);
    if (!status) status = mp_orders_simulate(p, j->orders, j->costs, j->times, j->peaks, NULL);
    if (!status) status = mp_orders_lower(p, j->orders, j->costs, j->actions, j->list_starts, NULL);
    return status ? status : mp_actions_verify(p, j->actions, j->list_starts, NULL);
}

static void check_result(const job *j) {
    double makespan = 0;
    for (int64_t i = 0; i < mp_pipeline_passes(&j->pipeline); i++)
        makespan = fmax(makespan, j->times[i].end);
    CHECK(makespan == j->makespan);
    for (int64_t rank = 0; rank < j->pipeline.ranks; rank++)
        CHECK(j->peaks[rank] <= j->limits[rank]);
}

static void fail_each_allocation(job *j) {
    for (int64_t allowed = 0;; allowed++) {
        allocations_left = allowed;
        mp_status status = search_and_prove(j);
        bool failed = allocations_left < 0;
        allocations_left = -1;
        CHECK(status == (failed ? MP_NO_MEMORY : MP_OK));
        CHECK(failed || allowed > 30);
        if (!failed) return;
    }
}

/* Exchanges two rows, or overwrites one number. */
static void damage(void *table, int64_t rows, size_t row_nbytes) {
    const int64_t values[] = {-1, 0, 1, 2, 3, MP_WEIGHT, MP_ACTION_KINDS, INT64_MIN, INT64_MAX};
    char *a = (char *)table + (size_t)below(rows) * row_nbytes, spare[sizeof(mp_action)];
    char *b = (char *)table + (size_t)below(rows) * row_nbytes;
    if (below(3)) {
        memcpy(spare, a, row_nbytes);
        memmove(a, b, row_nbytes);
        memcpy(b, spare, row_nbytes);
    } else {
        memcpy(a + 8 * below((int64_t)row_nbytes / 8), &values[below(9)], 8);
    }
}

/* Returns how many of the two verifiers refused. Whatever orders one accepts must lower well. */
static int verify_damaged(job j) {
    const mp_pipeline *p = &j.pipeline;
    mp_error err;
    damage(j.actions, mp_pipeline_actions(p), sizeof(mp_action));
    mp_status lists = mp_actions_verify(p, j.actions, j.list_starts, &err);
    damage(j.orders, mp_pipeline_passes(p), sizeof(mp_pass));
    mp_status orders = mp_orders_verify(p, j.orders, j.order_starts, &err);
    CHECK(orders == mp_orders_lower(p, j.orders, j.costs, j.actions, j.list_starts, &err));
    CHECK(orders || mp_actions_verify(p, j.actions, j.list_starts, &err) == MP_OK);
    return (lists == MP_INVALID) + (orders == MP_INVALID);
}

int main(void) {
    job j;
    int refused = 0;
    for (int round = 0; round < 30; round++) {
        invent(&j);
        if (round < 2) fail_each_allocation(&j);
        CHECK(search_and_prove(&j) == MP_OK);
        check_result(&j);
        for (int i = 0; i < 100; i++)
            refused += verify_damaged(j);
    }
    CHECK(refused > 3000);

    j.limits[0] = -1;
    CHECK(mp_orders_search(&j.pipeline, j.costs, j.limits, j.orders, &j.makespan, NULL) == MP_OK);
    CHECK(j.makespan == INFINITY);
    j.costs[0].hop = NAN;
    CHECK(search_and_prove(&j) == MP_INVALID);
    return 0;
}
