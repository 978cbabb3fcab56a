#include "kernels/permute.h"

#include <inttypes.h>

static bool overlap(const mp_buffer *a, const mp_buffer *b) {
    const uintptr_t first = (uintptr_t)a->data, second = (uintptr_t)b->data;
    return a->count && b->count && first < second + (size_t)b->count * mp_dtype_size(b->dtype) &&
           second < first + (size_t)a->count * mp_dtype_size(a->dtype);
}

mp_status mp_check_permutation(const mp_permutation *p, mp_error *err) {
    mp_dtype dtype = p->tokens.dtype;
    if ((dtype != MP_FLOAT32 && dtype != MP_BFLOAT16 && dtype != MP_FLOAT16) ||
        p->rows.dtype != dtype)
        return mp_fail(err, MP_INVALID,
                       "tokens and rows must both be float32, bfloat16 or float16, not %s and %s.",
                       mp_dtype_name(dtype), mp_dtype_name(p->rows.dtype));
    if (p->width < 1 || p->tokens.count % p->width || p->rows.count % p->width)
        return mp_fail(err, MP_INVALID, "width=%" PRId64 " must divide tokens and rows.", p->width);
    int64_t tokens = p->tokens.count / p->width;
    if (p->places.dtype != MP_INT64 || (tokens ? p->places.count % tokens : p->places.count))
        return mp_fail(err, MP_INVALID, "places must be int64, and as many for each token.");
    if (p->weights.count && (p->weights.dtype != MP_FLOAT32 || p->weights.count != p->places.count))
        return mp_fail(err, MP_INVALID, "weights must be float32, and as many as places.");
    /* Or a place could be overwritten between its check and its use. */
    if (overlap(&p->places, &p->tokens) || overlap(&p->places, &p->rows) ||
        overlap(&p->places, &p->weights))
        return mp_fail(err, MP_INVALID, "places must not share memory with another tensor.");
    return MP_OK;
}
