/* Lists fit their stated capacity, and the loop runs them without Python. */
#include "check.h"
#include "schedule/schedule.h"

typedef struct {
    int64_t seen[MP_ACTION_KINDS];
    int64_t allowed; /* Actions to accept before stopping the run. */
} tally;

static bool count_action(void *context, const mp_action *action) {
    tally *t = context;
    CHECK(action->microbatch == t->seen[action->kind]++);
    return t->allowed-- > 0;
}

static void check_rank(const mp_schedule *schedule, int64_t rank) {
    int64_t capacity = mp_schedule_capacity(schedule), count;
    mp_action *actions = calloc((size_t)(capacity ? capacity : 1), sizeof *actions);
    CHECK(actions && mp_schedule_actions(schedule, rank, actions, &count, NULL) == MP_OK);

    tally t = {.allowed = count};
    CHECK(mp_schedule_run(actions, count, count_action, &t, NULL) == MP_OK);
    int64_t forwards = schedule->microbatches, backwards = schedule->kind == MP_1F1B ? forwards : 0;
    bool first = rank == 0, last = rank == schedule->ranks - 1;
    CHECK(t.seen[MP_FORWARD] == forwards && t.seen[MP_BACKWARD] == backwards);
    CHECK(t.seen[MP_RECV_FORWARD] == (first ? 0 : forwards));
    CHECK(t.seen[MP_SEND_FORWARD] == (last ? 0 : forwards));
    CHECK(t.seen[MP_RECV_BACKWARD] == (last ? 0 : backwards));
    CHECK(t.seen[MP_SEND_BACKWARD] == (first ? 0 : backwards));

    if (count) {
        t = (tally){.allowed = count / 2};
        CHECK(mp_schedule_run(actions, count, count_action, &t, NULL) == MP_ABORTED);
        CHECK(t.allowed == -1);
        actions[count - 1].kind = MP_ACTION_KINDS;
        CHECK(mp_schedule_run(actions, count, count_action, &t, NULL) == MP_INVALID);
        CHECK(t.allowed == -1);
    }
    free(actions);
}

int main(void) {
    mp_schedule schedule;
    for (int kind = 0; kind < MP_SCHEDULE_KINDS; kind++)
        for (int64_t ranks = 1; ranks < 10; ranks++)
            for (int64_t microbatches = 0; microbatches < 20; microbatches++) {
                const char *name = mp_schedule_name((mp_schedule_kind)kind);
                CHECK(mp_schedule_init(name, ranks, microbatches, 1, &schedule, NULL) == MP_OK);
                for (int64_t rank = 0; rank < ranks; rank++)
                    check_rank(&schedule, rank);
            }
    CHECK(mp_schedule_init("spiral", 2, 2, 1, &schedule, NULL) == MP_INVALID);
    CHECK(mp_schedule_init("1f1b", 2, INT64_MAX, 1, &schedule, NULL) == MP_INVALID);
    return 0;
}
