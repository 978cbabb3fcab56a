/* Every generator's orders verify, lower and run without Python, in arrays of their exact size. */
#include "check.h"
#include "schedule/schedule.h"

static void *exactly(int64_t count, size_t item_nbytes) {
    void *array = calloc(count ? (size_t)count : 1, count ? item_nbytes : 1);
    CHECK(array);
    return array;
}

static bool count_down(void *allowed, const mp_action *action) {
    CHECK(action->kind >= 0 && action->kind < MP_ACTION_KINDS);
    return (*(int64_t *)allowed)-- > 0;
}

static void check_run(mp_action *actions, int64_t count) {
    int64_t allowed = count;
    CHECK(mp_actions_run(actions, count, count_down, &allowed, NULL) == MP_OK && allowed == 0);
    if (!count) return;
    allowed = count / 2;
    CHECK(mp_actions_run(actions, count, count_down, &allowed, NULL) == MP_ABORTED);
    actions[count - 1].kind = MP_ACTION_KINDS;
    CHECK(mp_actions_run(actions, count, count_down, &allowed, NULL) == MP_INVALID);
    CHECK(allowed == -1);
}

static void check_schedule(const char *name, const mp_pipeline *p, int64_t group_size) {
    CHECK(mp_pipeline_check(p, NULL) == MP_OK);
    mp_pass *orders = exactly(mp_pipeline_passes(p), sizeof *orders);
    mp_cost *costs = exactly(p->ranks * p->chunks, sizeof *costs);
    mp_action *actions = exactly(mp_pipeline_actions(p), sizeof *actions);
    int64_t *starts = exactly(p->ranks + 1, sizeof *starts);
    CHECK(mp_orders_generate(name, p, group_size, orders, NULL) == MP_OK);
    CHECK(mp_orders_lower(p, orders, costs, actions, starts, NULL) == MP_OK);
    CHECK(starts[p->ranks] == mp_pipeline_actions(p));
    CHECK(mp_actions_verify(p, actions, starts, NULL) == MP_OK);
    check_run(actions, starts[1]);
    free(starts);
    free(actions);
    free(costs);
    free(orders);
}

static void check_generator(const mp_generator *g, int64_t ranks, int64_t microbatches) {
    for (int64_t chunks = 1; chunks <= 3; chunks++) {
        if (g->chunks && chunks != g->chunks) continue;
        mp_pipeline p = {ranks, microbatches, chunks, g->placement, g->phases};
        for (int64_t group_size = 1; group_size <= (g->grouped ? ranks + 2 : 1); group_size++)
            check_schedule(g->name, &p, group_size);
        p.placement = MP_V;
        if (g->any_placement && chunks == 2) check_schedule(g->name, &p, 1);
    }
}

int main(void) {
    for (int i = 0; mp_generator_at(i); i++)
        for (int64_t ranks = 1; ranks < 8; ranks++)
            for (int64_t microbatches = 0; microbatches < 17; microbatches++)
                check_generator(mp_generator_at(i), ranks, microbatches);
    mp_pipeline p = {2, 2, 1, MP_LOOP, MP_WHOLE_BACKWARD};
    CHECK(mp_orders_generate("spiral", &p, 1, NULL, NULL) == MP_INVALID);
    CHECK(mp_orders_generate("zbv", &p, 1, NULL, NULL) == MP_INVALID);
    p.microbatches = INT64_MAX;
    CHECK(mp_pipeline_check(&p, NULL) == MP_INVALID);
    return 0;
}
