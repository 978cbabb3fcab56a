/* Checks the parallel sizes against each other, and lays out the two grids. */
#include "topology/topology.h"

#include <inttypes.h>
#include <stdio.h>

static const char TP[] = "tensor_model_parallel_size";
static const char PP[] = "pipeline_model_parallel_size";
static const char CP[] = "context_parallel_size";
static const char EP[] = "expert_model_parallel_size";
static const char ETP[] = "expert_tensor_parallel_size";
static const char INSTANCES[] = "num_distributed_optimizer_instances";

typedef struct {
    const char *name;
    int64_t value;
} argument;

typedef struct {
    char text[160];
} choices;

/* The divisors of n as "1, 2, 4", cut short after the first few. */
static choices divisors_of(int64_t n) {
    enum { MOST = 12 };
    int64_t found[2 * (MOST + 1)];
    int count = 0;
    for (int64_t divisor = 1; divisor * divisor <= n && count <= MOST; divisor++)
        if (n % divisor == 0) found[count++] = divisor;
    for (int i = count - 1; i >= 0; i--)
        if (found[i] * found[i] != n) found[count++] = n / found[i];

    choices out = {"1"};
    size_t used = 1;
    for (int i = 1; i < count && i < MOST; i++)
        used += (size_t)snprintf(out.text + used, sizeof out.text - used, ", %" PRId64, found[i]);
    if (count > MOST) (void)snprintf(out.text + used, sizeof out.text - used, ", ...");
    return out;
}

static int64_t gcd(int64_t a, int64_t b) {
    while (b) {
        int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* torch.distributed keeps a rank in 32 bits, and the same limit keeps our products in 64. */
static mp_status check_ranges(const mp_parallel_sizes *s, mp_error *err) {
    const argument all[] = {{"world_size", s->world},
                            {TP, s->tp},
                            {PP, s->pp},
                            {CP, s->cp},
                            {EP, s->ep},
                            {ETP, s->etp},
                            {INSTANCES, s->optimizer_instances}};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++)
        if (all[i].value < 1 || all[i].value > INT32_MAX)
            return mp_fail(err, MP_INVALID, "%s=%" PRId64 " must be from 1 to %d.", all[i].name,
                           all[i].value, INT32_MAX);
    return MP_OK;
}

/* Takes a grid's three given axes out of the world in turn, and blames the first that does not
 * fit. What remains is the grid's data-parallel size. */
static mp_status divide_world(int64_t world, const argument axes[3], int64_t *replicas,
                              mp_error *err) {
    char divided[160] = "";
    size_t used = 0;
    int64_t left = world;
    for (int i = 0; i < 3; i++) {
        const argument *axis = &axes[i];
        if (left % axis->value) {
            if (used) (void)snprintf(divided + used, sizeof divided - used, " = %" PRId64, left);
            return mp_fail(err, MP_INVALID,
                           "%s=%" PRId64 " must divide world_size=%" PRId64 "%s, because every "
                           "rank belongs to one whole group. Use one of [%s], or a world_size "
                           "that is a multiple of %.0f.",
                           axis->name, axis->value, world, divided, divisors_of(left).text,
                           (double)axes[0].value * (double)axes[1].value * (double)axes[2].value);
        }
        left /= axis->value;
        if (i < 2 && axis->value > 1)
            used += (size_t)snprintf(divided + used, sizeof divided - used, " / %s=%" PRId64,
                                     axis->name, axis->value);
    }
    *replicas = left;
    return MP_OK;
}

static bool has_experts(const mp_parallel_sizes *s) {
    return s->ep > 1 || s->etp != s->tp;
}

static mp_status check_pipelines_agree(const mp_parallel_sizes *s, mp_error *err) {
    if (!s->pp_before_dp || s->pp == 1 || !has_experts(s) || s->etp * s->ep == s->tp * s->cp)
        return MP_OK;
    return mp_fail(err, MP_INVALID,
                   "use_tp_pp_dp_mapping=True needs %s=%" PRId64 " * %s=%" PRId64
                   " to equal %s=%" PRId64 " * %s=%" PRId64 ", or a rank's experts and dense "
                   "layers would be in different pipelines. Use False, or %s=%" PRId64
                   " with %s=%" PRId64 ".",
                   ETP, s->etp, EP, s->ep, TP, s->tp, CP, s->cp, ETP, s->tp, EP, s->cp);
}

static mp_status check_instances(int64_t instances, int64_t dense, int64_t expert, mp_error *err) {
    if (dense % instances == 0 && expert % instances == 0) return MP_OK;
    return mp_fail(err, MP_INVALID,
                   "%s=%" PRId64 " must divide the number of ranks that share a dense weight "
                   "(dp-cp, %" PRId64 ") and an expert (edp, %" PRId64 "), because each instance "
                   "takes an equal part of them. Use one of [%s].",
                   INSTANCES, instances, dense, expert, divisors_of(gcd(dense, expert)).text);
}

static mp_grid grid_of(const mp_parallel_sizes *s, mp_digit first, mp_digit second, mp_digit data) {
    mp_digit pp = {MP_PP, s->pp};
    return s->pp_before_dp ? (mp_grid){{first, second, pp, data}}
                           : (mp_grid){{first, second, data, pp}};
}

mp_status mp_topology_init(const mp_parallel_sizes *sizes, mp_topology *out, mp_error *err) {
    const mp_parallel_sizes *s = sizes;
    const argument dense[] = {{TP, s->tp}, {PP, s->pp}, {CP, s->cp}};
    const argument expert[] = {{PP, s->pp}, {ETP, s->etp}, {EP, s->ep}};
    int64_t dp = 0, edp = 0;
    mp_status status = check_ranges(s, err);
    if (!status) status = divide_world(s->world, dense, &dp, err);
    if (!status) status = divide_world(s->world, expert, &edp, err);
    if (!status) status = check_pipelines_agree(s, err);
    if (!status) status = check_instances(s->optimizer_instances, dp * s->cp, edp, err);
    if (status) return status;

    out->sizes = *s;
    out->dense =
        grid_of(s, (mp_digit){MP_TP, s->tp}, (mp_digit){MP_CP, s->cp}, (mp_digit){MP_DP, dp});
    /* Where experts are split just as dense layers are, edp is dp-cp. It then has two digits, so
     * that the pipelines of both grids agree even when pp lies between them. */
    mp_digit second = has_experts(s) ? (mp_digit){MP_EP, s->ep} : (mp_digit){MP_EDP, s->cp};
    mp_digit data = {MP_EDP, has_experts(s) ? edp : dp};
    out->expert = grid_of(s, (mp_digit){MP_ETP, s->etp}, second, data);
    return MP_OK;
}
