/* A flat range of a tensor as boxes, which is how a checkpoint names what a rank holds. */
#include "shard/shard.h"

#include <inttypes.h>
#include <stdbool.h>

static mp_status count_elements(const int64_t *shape, int64_t ndim, int64_t *numel, mp_error *err) {
    *numel = 1;
    for (int64_t axis = 0; axis < ndim; axis++)
        if (shape[axis] < 0 || __builtin_mul_overflow(*numel, shape[axis], numel))
            return mp_fail(err, MP_INVALID,
                           "shape[%" PRId64 "]=%" PRId64 " must be at least 0, and leave the "
                           "tensor fewer than 2^63 elements.",
                           axis, shape[axis]);
    return MP_OK;
}

/* Writes the largest contiguous box that begins at `start` and has at most `room` elements, and
 * returns how many it has. From the innermost axis out, it takes whole axes for as long as it can,
 * then part of one, then a single index of the rest. */
static int64_t largest_box(const int64_t *shape, int64_t ndim, int64_t start, int64_t room,
                           int64_t *offset, int64_t *extent) {
    int64_t numel = 1;
    bool whole = true;
    for (int64_t axis = ndim - 1; axis >= 0; axis--) {
        offset[axis] = start % shape[axis];
        start /= shape[axis];
        int64_t left = shape[axis] - offset[axis], fitting = whole ? room / numel : 1;
        extent[axis] = left < fitting ? left : fitting;
        whole = whole && extent[axis] == shape[axis];
        numel *= extent[axis];
    }
    return numel;
}

mp_status mp_flat_boxes(const int64_t *shape, int64_t ndim, int64_t start, int64_t stop,
                        int64_t *boxes, int64_t *box_count, mp_error *err) {
    int64_t numel;
    mp_status status = count_elements(shape, ndim, &numel, err);
    if (status) return status;
    if (start < 0 || stop < start || stop > numel)
        return mp_fail(err, MP_INVALID,
                       "start=%" PRId64 " and stop=%" PRId64 " must be in order, from 0 to the "
                       "tensor's %" PRId64 " elements.",
                       start, stop, numel);
    for (*box_count = 0; start < stop; ++*box_count, boxes += 2 * ndim)
        start += largest_box(shape, ndim, start, stop - start, boxes, boxes + ndim);
    return MP_OK;
}
