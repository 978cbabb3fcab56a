/* Element-wise reduction of several arrays into one, always from the first source to the last. */
#ifndef MP_REDUCE_H
#define MP_REDUCE_H

#include <stdbool.h>
#include <stddef.h>

#include "base/dtype.h"

typedef enum {
    MP_SUM,
    MP_AVG,
    MP_PRODUCT,
    MP_MIN,
    MP_MAX,
    MP_BAND,
    MP_BOR,
    MP_BXOR,
    MP_REDUCTION_COUNT,
} mp_reduction;

/* The name in torch.distributed.ReduceOp, such as "SUM". Static storage. */
const char *mp_reduction_name(mp_reduction reduction);

/* Floats have no bitwise reductions, bool has no average, and MP_OPAQUE has none at all. */
bool mp_can_reduce(mp_dtype dtype, mp_reduction reduction);

/* Reduces `count` elements of 2 to 255 sources into `out`, which may be one of them.
 *
 * 16-bit floats accumulate in float32 and round once. MIN and MAX keep NaN. Integers wrap, and
 * their AVG is that sum divided toward zero. For bool, SUM is "or" and PRODUCT is "and". */
void mp_reduce(void *out, const void *const *sources, int source_count, size_t count,
               mp_dtype dtype, mp_reduction reduction);

#endif
