#include "comm/reduce.h"

#include <stdint.h>

#include "base/half.h"

#define INLINE static inline __attribute__((always_inline))

/* Elements reduced at a time: few enough for their accumulators to stay in vector registers. */
enum { TILE = 32 };

const char *mp_reduction_name(mp_reduction reduction) {
    static const char *const NAMES[] = {"SUM", "AVG",  "PRODUCT", "MIN",
                                        "MAX", "BAND", "BOR",     "BXOR"};
    return NAMES[reduction];
}

bool mp_can_reduce(mp_dtype dtype, mp_reduction reduction) {
    switch (dtype) {
    case MP_OPAQUE:
        return false;
    case MP_BOOL:
        return reduction != MP_AVG;
    case MP_FLOAT16:
    case MP_BFLOAT16:
    case MP_FLOAT32:
    case MP_FLOAT64:
        return reduction <= MP_MAX;
    default:
        return true;
    }
}

typedef struct {
    void *out;
    const void *const *sources;
    int source_count;
    size_t count;
} job;

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments include types. */

/* Defines name(job). COMBINE is an expression in the accumulator `a` and the next value `b`;
 * FINISH is one in `a` and the number of sources `n`. A tile is read whole before it is written,
 * which is what lets `out` be a source. */
#define KERNEL(name, Stored, Wide, widen, narrow, COMBINE, FINISH)                                 \
    INLINE void name##_tile(job work, size_t start, size_t length) {                               \
        const int n = work.source_count;                                                           \
        Wide tile[TILE];                                                                           \
        const Stored *first = (const Stored *)work.sources[0] + start;                             \
        for (size_t i = 0; i < length; i++)                                                        \
            tile[i] = widen(first[i]);                                                             \
        for (int source = 1; source < n; source++) {                                               \
            const Stored *next = (const Stored *)work.sources[source] + start;                     \
            for (size_t i = 0; i < length; i++) {                                                  \
                Wide a = tile[i], b = widen(next[i]);                                              \
                tile[i] = (Wide)(COMBINE);                                                         \
            }                                                                                      \
        }                                                                                          \
        for (size_t i = 0; i < length; i++) {                                                      \
            Wide a = tile[i];                                                                      \
            ((Stored *)work.out)[start + i] = narrow(FINISH);                                      \
        }                                                                                          \
    }                                                                                              \
    INLINE void name(job work) {                                                                   \
        size_t start = 0;                                                                          \
        for (; work.count - start >= TILE; start += TILE)                                          \
            name##_tile(work, start, TILE);                                                        \
        name##_tile(work, start, work.count - start);                                              \
    }

#define FLOAT_KERNELS(name, Stored, Wide, widen, narrow)                                           \
    KERNEL(name##_sum, Stored, Wide, widen, narrow, a + b, a)                                      \
    KERNEL(name##_avg, Stored, Wide, widen, narrow, a + b, a / (Wide)n)                            \
    KERNEL(name##_product, Stored, Wide, widen, narrow, (a * b), a)                                \
    KERNEL(name##_min, Stored, Wide, widen, narrow, (b < a) | (b != b) ? b : a, a)                 \
    KERNEL(name##_max, Stored, Wide, widen, narrow, (b > a) | (b != b) ? b : a, a)                 \
    INLINE void name(job work, mp_reduction reduction) {                                           \
        if (reduction == MP_SUM) name##_sum(work);                                                 \
        if (reduction == MP_AVG) name##_avg(work);                                                 \
        if (reduction == MP_PRODUCT) name##_product(work);                                         \
        if (reduction == MP_MIN) name##_min(work);                                                 \
        if (reduction == MP_MAX) name##_max(work);                                                 \
    }

/* Sums and products are unsigned, because only unsigned overflow is defined. */
#define INTEGER_KERNELS(name, T, Unsigned)                                                         \
    KERNEL(name##_sum, T, Unsigned, (Unsigned), (T), a + b, a)                                     \
    KERNEL(name##_avg, T, uint64_t, (uint64_t), (T), a + b, (int64_t)a / n)                        \
    KERNEL(name##_product, T, Unsigned, (Unsigned), (T), (1U * a * b), a)                          \
    KERNEL(name##_min, T, T, (T), (T), b < a ? b : a, a)                                           \
    KERNEL(name##_max, T, T, (T), (T), b > a ? b : a, a)                                           \
    INLINE void name(job work, mp_reduction reduction) {                                           \
        if (reduction == MP_SUM) name##_sum(work);                                                 \
        if (reduction == MP_AVG) name##_avg(work);                                                 \
        if (reduction == MP_PRODUCT) name##_product(work);                                         \
        if (reduction == MP_MIN) name##_min(work);                                                 \
        if (reduction == MP_MAX) name##_max(work);                                                 \
    }

/* NOLINTEND(bugprone-macro-parentheses) */

/* NOLINTBEGIN(misc-redundant-expression,bugprone-signed-char-misuse,cert-str34-c) */
FLOAT_KERNELS(float16, uint16_t, float, mp_from_float16, mp_to_float16)
FLOAT_KERNELS(bfloat16, uint16_t, float, mp_from_bfloat16, mp_to_bfloat16)
FLOAT_KERNELS(float32, float, float, (float), (float))
FLOAT_KERNELS(float64, double, double, (double), (double))
INTEGER_KERNELS(uint8, uint8_t, uint8_t)
INTEGER_KERNELS(int8, int8_t, uint8_t)
INTEGER_KERNELS(int16, int16_t, uint16_t)
INTEGER_KERNELS(int32, int32_t, uint32_t)
INTEGER_KERNELS(int64, int64_t, uint64_t)
KERNEL(bytes_and, uint8_t, uint8_t, (uint8_t), (uint8_t), (a & b), a)
KERNEL(bytes_or, uint8_t, uint8_t, (uint8_t), (uint8_t), a | b, a)
KERNEL(bytes_xor, uint8_t, uint8_t, (uint8_t), (uint8_t), a ^ b, a)
/* NOLINTEND(misc-redundant-expression,bugprone-signed-char-misuse,cert-str34-c) */

INLINE void dispatch(job work, mp_dtype dtype, mp_reduction reduction) {
    if (dtype == MP_BOOL && reduction < MP_BAND)
        reduction = reduction == MP_SUM || reduction == MP_MAX ? MP_BOR : MP_BAND;
    if (reduction >= MP_BAND) {
        work.count *= mp_dtype_size(dtype);
        if (reduction == MP_BAND) bytes_and(work);
        if (reduction == MP_BOR) bytes_or(work);
        if (reduction == MP_BXOR) bytes_xor(work);
        return;
    }
    if (dtype == MP_UINT8) uint8(work, reduction);
    if (dtype == MP_INT8) int8(work, reduction);
    if (dtype == MP_INT16) int16(work, reduction);
    if (dtype == MP_INT32) int32(work, reduction);
    if (dtype == MP_INT64) int64(work, reduction);
    if (dtype == MP_FLOAT16) float16(work, reduction);
    if (dtype == MP_BFLOAT16) bfloat16(work, reduction);
    if (dtype == MP_FLOAT32) float32(work, reduction);
    if (dtype == MP_FLOAT64) float64(work, reduction);
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void dispatch_avx2(job work, mp_dtype dtype,
                                                          mp_reduction reduction) {
    dispatch(work, dtype, reduction);
}
#endif

void mp_reduce(void *out, const void *const *sources, int source_count, size_t count,
               mp_dtype dtype, mp_reduction reduction) {
    job work = {out, sources, source_count, count};
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        dispatch_avx2(work, dtype, reduction);
        return;
    }
#endif
    dispatch(work, dtype, reduction);
}
