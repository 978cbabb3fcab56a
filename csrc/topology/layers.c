/* Which layers each pipeline stage holds. */
#include "topology/topology.h"

#include <inttypes.h>

mp_status mp_stage_bounds(int64_t layers, int64_t stages, int64_t *bounds, mp_error *err) {
    if (stages < 1 || stages > INT32_MAX)
        return mp_fail(err, MP_INVALID,
                       "pipeline_model_parallel_size=%" PRId64 " must be from 1 to %d.", stages,
                       INT32_MAX);
    if (layers < stages)
        return mp_fail(err, MP_INVALID,
                       "pipeline_model_parallel_size=%" PRId64 " is more than the model's %" PRId64
                       " layers, and each stage needs at least one. Use at most %" PRId64
                       ", or a deeper model.",
                       stages, layers, layers);
    int64_t share = layers / stages, remainder = layers % stages;
    for (int64_t stage = 0; bounds && stage <= stages; stage++)
        bounds[stage] = stage * share + (stage < remainder ? stage : remainder);
    return MP_OK;
}
