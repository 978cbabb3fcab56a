/* kernels/update.h on eight elements at once, operation for operation. Only these functions are
 * compiled for AVX2, so one build runs on any x86-64. FMA is left out: it would round differently,
 * and memory sets the pace. */
#include "kernels/cpu/loops.h"

#if MP_HAS_AVX2
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,f16c")))
#define AVX2_INLINE AVX2 __attribute__((always_inline)) static inline

AVX2_INLINE __m256d add_squares(__m256d sum, const float *values) {
    __m256d wide = _mm256_cvtps_pd(_mm_loadu_ps(values));
    return sum + wide * wide;
}

AVX2 int64_t mp_avx2_squares(const float *values, int64_t count, double *lanes) {
    enum { SUMS = MP_SUM_LANES / 4 };
    __m256d sums[SUMS];
    for (int j = 0; j < SUMS; j++)
        sums[j] = _mm256_loadu_pd(lanes + 4 * j);
    int64_t i = 0;
    for (; i + MP_SUM_LANES <= count; i += MP_SUM_LANES)
        for (int j = 0; j < SUMS; j++)
            sums[j] = add_squares(sums[j], values + i + 4 * j);
    for (int j = 0; j < SUMS; j++)
        _mm256_storeu_pd(lanes + 4 * j, sums[j]);
    return i;
}

AVX2_INLINE __m256 flushed(const mp_update *u, __m256 moment) {
    __m256 magnitude = _mm256_andnot_ps(_mm256_set1_ps(-0.0F), moment);
    __m256 tiny = _mm256_cmp_ps(magnitude, _mm256_set1_ps(u->smallest), _CMP_LT_OQ);
    return _mm256_andnot_ps(tiny, moment);
}

AVX2_INLINE __m256 effective_grad(const mp_update *u, __m256 param, __m256 grad) {
    grad *= u->grad_scale;
    if (u->l2 != 0) grad += u->l2 * param;
    return grad;
}

AVX2_INLINE __m256 adam(const mp_update *u, __m256 param, __m256 grad, __m256 *first,
                        __m256 *second) {
    grad = effective_grad(u, param, grad);
    __m256 from = u->adam.lerp_from_grad ? grad : *first;
    *first = flushed(u, from + u->adam.lerp_weight * (grad - *first));
    *second = flushed(u, *second * u->adam.beta2 + u->adam.grad_weight2 * grad * grad);
    __m256 denominator = _mm256_sqrt_ps(*second) * u->adam.debias2 + u->adam.eps;
    return param * u->adam.keep - u->adam.step_size * *first / denominator;
}

AVX2_INLINE __m256 sgd(const mp_update *u, __m256 param, __m256 grad, __m256 *velocity) {
    grad = effective_grad(u, param, grad);
    if (u->sgd.has_momentum) {
        __m256 next = grad;
        if (!u->sgd.first_step) next = *velocity * u->sgd.momentum + u->sgd.grad_weight * grad;
        *velocity = next = flushed(u, next);
        if (u->sgd.nesterov) next = grad + u->sgd.momentum * next;
        grad = next;
    }
    return param - u->sgd.lr * grad;
}

AVX2_INLINE __m128i to_bfloat16(__m256 value) {
    __m256i bits = _mm256_castps_si256(value);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    __m256i bias = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
    __m256i rounded = _mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16);
    __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(value, value, _CMP_UNORD_Q));
    rounded = _mm256_blendv_epi8(rounded, _mm256_set1_epi32(0x7fc0), is_nan);
    return _mm_packus_epi32(_mm256_castsi256_si128(rounded), _mm256_extracti128_si256(rounded, 1));
}

/* The loop reads or writes whole cache lines of one buffer before it turns to the next. Buffers
 * that lie a large power of two apart evict each other's lines, and then pay once for each line
 * rather than once for each vector. */
enum { WIDTH = 8, VECTORS = 2, TILE = VECTORS * WIDTH };
typedef struct {
    __m256 vectors[VECTORS];
} tile;

AVX2_INLINE tile load(const float *from) {
    tile t;
    for (int j = 0; j < VECTORS; j++)
        t.vectors[j] = _mm256_loadu_ps(from + j * WIDTH);
    return t;
}

AVX2_INLINE void store(float *to, tile t) {
    for (int j = 0; j < VECTORS; j++)
        _mm256_storeu_ps(to + j * WIDTH, t.vectors[j]);
}

AVX2_INLINE void store_half(uint16_t *to, mp_dtype dtype, tile t) {
    for (int j = 0; j < VECTORS; j++)
        _mm_storeu_si128((__m128i_u *)(to + j * WIDTH),
                         dtype == MP_BFLOAT16
                             ? to_bfloat16(t.vectors[j])
                             : _mm256_cvtps_ph(t.vectors[j], _MM_FROUND_TO_NEAREST_INT));
}

/* `is_adam` is a constant at each call, which so gets a loop of its own. */
AVX2_INLINE int64_t step(mp_stretch s, mp_update u, bool is_adam) {
    const tile zero = {0};
    bool has_first = is_adam || u.sgd.has_momentum;
    int64_t i = 0;
    for (; i + TILE <= s.count; i += TILE) {
        tile grad = load(s.grad + i);
        store(s.grad + i, zero);
        tile weight = load(s.weight + i);
        tile first = has_first ? load(s.first + i) : zero;
        tile second = is_adam ? load(s.second + i) : zero;
        for (int j = 0; j < VECTORS; j++) {
            __m256 w = weight.vectors[j], g = grad.vectors[j];
            weight.vectors[j] = is_adam ? adam(&u, w, g, &first.vectors[j], &second.vectors[j])
                                        : sgd(&u, w, g, &first.vectors[j]);
        }
        if (is_adam) store(s.second + i, second);
        if (has_first) store(s.first + i, first);
        store(s.weight + i, weight);
        if (s.half) store_half(s.half + i, s.dtype, weight);
    }
    return i;
}

AVX2 int64_t mp_avx2_step(const mp_stretch *stretch, const mp_update *update) {
    return stretch->rule == MP_SGD ? step(*stretch, *update, false) : step(*stretch, *update, true);
}

#endif
