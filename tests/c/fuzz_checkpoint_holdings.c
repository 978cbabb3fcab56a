/* Any bytes as what three ranks hold. A plan that comes of them must make sense. */
#include "checkpoint/internal.h"
#include "tests/c/check.h"

static void check_tasks(const mp_task *tasks, size_t count) {
    for (size_t i = 0; i < count; i++) {
        int64_t doer = tasks[i].doer;
        CHECK(doer >= -1 && doer < (int64_t)count);
        CHECK(doer < 0 || (tasks[doer].doer == doer && tasks[doer].nbytes == tasks[i].nbytes));
    }
}

/* The first byte has the options, and the second says where rank 0's holdings end. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t nbytes) {
    if (nbytes < 2 || nbytes - 2 < data[1]) return 0;
    const uint8_t *first = data + 2, *rest = first + data[1];
    mp_error err;
    mp_plan *plan = mp_plan_new(data[0] & 1);
    const mp_task *tasks = NULL;
    size_t count = 0;
    if (mp_plan_add_rank(plan, 0, first, data[1], &err) == MP_OK &&
        mp_plan_add_rank(plan, data[0] & 2, rest, nbytes - 2 - data[1], &err) == MP_OK &&
        mp_plan_add_rank(plan, data[0] & 4, first, data[0] & 8 ? data[1] : 0, &err) == MP_OK &&
        mp_plan_finish(plan, &tasks, &count, &err) == MP_OK)
        check_tasks(tasks, count);
    mp_plan_free(plan);
    return 0;
}
