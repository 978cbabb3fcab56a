/* The sizes of a pipeline, and their limits. */
#include "schedule/internal.h"

mp_status mp_check_range(const char *name, int64_t value, int64_t low, int64_t high,
                         mp_error *err) {
    if (value >= low && value <= high) return MP_OK;
    return mp_fail(err, MP_INVALID, "%s=%" PRId64 " must be from %" PRId64 " to %" PRId64 ".", name,
                   value, low, high);
}

mp_status mp_pipeline_check(const mp_pipeline *p, mp_error *err) {
    mp_status status = mp_check_range("ranks", p->ranks, 1, MP_MAX_RANKS, err);
    if (!status) status = mp_check_range("microbatches", p->microbatches, 0, MP_MAX_PASSES, err);
    if (!status) status = mp_check_range("chunks", p->chunks, 1, MP_MAX_CHUNKS, err);
    if (!status) status = mp_check_range("placement", p->placement, MP_LOOP, MP_V, err);
    if (!status) status = mp_check_range("phases", p->phases, MP_EVALUATE, MP_SPLIT_BACKWARD, err);
    if (status) return status;
    if (p->placement == MP_V && p->chunks != 2)
        return mp_fail(err, MP_INVALID,
                       "chunks=%" PRId64 " must be 2 with placement='v', which gives each rank one "
                       "stage on the way out and one on the way back.",
                       p->chunks);
    if (stage_count(p) > MP_MAX_PASSES / (most(p->microbatches, 1) * p->phases))
        return mp_fail(err, MP_INVALID,
                       "ranks=%" PRId64 ", chunks=%" PRId64 " and microbatches=%" PRId64
                       " make more than the limit of %d passes in a step. Use fewer, larger "
                       "microbatches.",
                       p->ranks, p->chunks, p->microbatches, MP_MAX_PASSES);
    return MP_OK;
}

mp_status mp_pipeline_stage(const mp_pipeline *p, int64_t rank, int64_t chunk, int64_t *stage,
                            mp_error *err) {
    mp_status status = mp_check_range("rank", rank, 0, p->ranks - 1, err);
    if (!status) status = mp_check_range("chunk", chunk, 0, p->chunks - 1, err);
    if (!status) *stage = stage_of(p, rank, chunk);
    return status;
}

int64_t mp_pipeline_passes(const mp_pipeline *p) {
    return p->ranks * order_length(p);
}
