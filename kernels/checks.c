/* What must hold before a kernel runs, so that its loops need check nothing. */
#include "kernels/kernels.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct {
    const char *name;
    const mp_buffer *buffer;
} named_buffer;

static mp_status check_type(named_buffer b, bool may_be_half, mp_error *err) {
    mp_dtype dtype = b.buffer->dtype;
    bool half = dtype == MP_BFLOAT16 || dtype == MP_FLOAT16;
    if (dtype != MP_FLOAT32 && !(half && may_be_half) && b.buffer->count)
        return mp_fail(err, MP_INVALID, "%s must be %s, not %s.", b.name,
                       may_be_half ? "float32, bfloat16 or float16" : "float32",
                       mp_dtype_name(dtype));
    if ((uintptr_t)b.buffer->data % mp_dtype_size(dtype))
        return mp_fail(err, MP_INVALID, "%s must start at a multiple of its element size.", b.name);
    return MP_OK;
}

static bool share_memory(const mp_buffer *a, const mp_buffer *b) {
    uintptr_t a_start = (uintptr_t)a->data, b_start = (uintptr_t)b->data;
    return a->count && b->count && a_start < b_start + (size_t)b->count * mp_dtype_size(b->dtype) &&
           b_start < a_start + (size_t)a->count * mp_dtype_size(a->dtype);
}

mp_status mp_check_ranges(const mp_buffer *grad, const mp_range *ranges, int64_t count,
                          mp_error *err) {
    for (int64_t i = 0; i < count; i++)
        if (ranges[i].start < 0 || ranges[i].stop < ranges[i].start || ranges[i].stop > grad->count)
            return mp_fail(err, MP_INVALID,
                           "Range %" PRId64 ", from %" PRId64 " to %" PRId64
                           ", must lie within the %" PRId64 " elements of grad.",
                           i, ranges[i].start, ranges[i].stop, grad->count);
    return check_type((named_buffer){"grad", grad}, false, err);
}

static mp_status check_buffers(const mp_step *step, mp_error *err) {
    const named_buffer all[] = {{"grad", &step->grad},
                                {"param", &step->param},
                                {"master", &step->master},
                                {"first", &step->first},
                                {"second", &step->second}};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) {
        mp_status status = check_type(all[i], all[i].buffer == &step->param, err);
        if (status) return status;
        for (size_t j = 0; j < i; j++)
            if (share_memory(all[j].buffer, all[i].buffer))
                return mp_fail(err, MP_INVALID, "%s and %s must not share memory.", all[j].name,
                               all[i].name);
    }
    if (step->param.dtype == MP_FLOAT32 && step->master.count)
        return mp_fail(err, MP_INVALID, "master must be absent: a float32 param is its own.");
    if (step->rule == MP_SGD && step->second.count)
        return mp_fail(err, MP_INVALID, "second must be absent: SGD has no second moment.");
    return MP_OK;
}

/* A negative lr passes, as it does in torch once a scheduler has set it. */
static mp_status check_hyper(const mp_step *step, int64_t i, mp_error *err) {
    const mp_hyper *h = &step->hyper[i];
    bool sgd = step->rule == MP_SGD;
    const char *beta_rule = sgd ? "finite" : "at least 0 and below 1";
    const struct {
        const char *name;
        double value;
        bool holds;
        const char *rule;
    } all[] = {
        {"lr", h->lr, true, "finite"},
        {"weight_decay", h->weight_decay, true, "finite"},
        {sgd ? "momentum" : "beta1", h->beta1, sgd || (h->beta1 >= 0 && h->beta1 < 1), beta_rule},
        {sgd ? "dampening" : "beta2", h->beta2, sgd || (h->beta2 >= 0 && h->beta2 < 1), beta_rule},
        {"eps", h->eps, h->eps >= 0, "finite and at least 0"},
        {"step", h->step, h->step >= 1, "finite and at least 1"},
        {"nesterov", h->nesterov, h->nesterov == 0 || (sgd && h->nesterov == 1), "0, or 1 for SGD"},
        {"maximize", h->maximize, h->maximize == 0 || h->maximize == 1, "0 or 1"},
    };
    for (size_t j = 0; j < sizeof all / sizeof *all; j++)
        if (!all[j].holds || !isfinite(all[j].value))
            return mp_fail(err, MP_INVALID, "%s=%g must be %s (segment %" PRId64 ").", all[j].name,
                           all[j].value, all[j].rule, i);
    return MP_OK;
}

static mp_status check_segment(const mp_step *step, int64_t i, mp_error *err) {
    mp_step_segment segment = step->segments[i];
    bool adam = step->rule != MP_SGD;
    const struct {
        const char *name;
        int64_t size, offset;
        bool used;
    } all[] = {
        {"grad", step->grad.count, segment.flat, true},
        {"param", step->param.count, segment.flat, true},
        {"master", step->master.count, segment.compact, step->param.dtype != MP_FLOAT32},
        {"first", step->first.count, segment.compact, adam || step->hyper[i].beta1 != 0},
        {"second", step->second.count, segment.compact, adam},
    };
    for (size_t j = 0; j < sizeof all / sizeof *all; j++)
        if (all[j].used &&
            (segment.count < 0 || all[j].offset < 0 || segment.count > all[j].size - all[j].offset))
            return mp_fail(err, MP_INVALID,
                           "Segment %" PRId64 ", of %" PRId64 " elements at %" PRId64
                           ", must lie within the %" PRId64 " elements of %s.",
                           i, segment.count, all[j].offset, all[j].size, all[j].name);
    return MP_OK;
}

static int by_start(const void *left, const void *right) {
    const mp_range *a = left, *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

/* Overlapping segments would be updated twice, in an order that the threads decide. */
static mp_status check_disjoint(const mp_step *step, bool compact, mp_error *err) {
    mp_range *ranges = calloc((size_t)step->segment_count + 1, sizeof *ranges);
    if (!ranges) return mp_fail(err, MP_NO_MEMORY, "Out of memory.");
    size_t count = 0;
    for (int64_t i = 0; i < step->segment_count; i++) {
        mp_step_segment segment = step->segments[i];
        bool has_state = step->rule != MP_SGD || step->hyper[i].beta1 != 0 || step->master.count;
        int64_t start = compact ? segment.compact : segment.flat;
        if (segment.count && (!compact || has_state))
            ranges[count++] = (mp_range){start, start + segment.count};
    }
    qsort(ranges, count, sizeof *ranges, by_start);
    mp_status status = MP_OK;
    for (size_t i = 1; i < count && !status; i++)
        if (ranges[i].start < ranges[i - 1].stop)
            status = mp_fail(err, MP_INVALID, "Two segments overlap at %s offset %" PRId64 ".",
                             compact ? "compact" : "flat", ranges[i].start);
    free(ranges);
    return status;
}

mp_status mp_check_step(const mp_step *step, mp_error *err) {
    if ((unsigned)step->rule >= MP_RULE_COUNT)
        return mp_fail(err, MP_INVALID, "rule=%d must be ADAM, ADAMW or SGD.", (int)step->rule);
    mp_status status = check_buffers(step, err);
    for (int64_t i = 0; i < step->segment_count && !status; i++) {
        status = check_hyper(step, i, err);
        if (!status) status = check_segment(step, i, err);
    }
    if (!status) status = check_disjoint(step, false, err);
    if (!status) status = check_disjoint(step, true, err);
    return status;
}
