/* The two 16-bit float types. Narrowing rounds to nearest, ties to even, as torch does. */
#ifndef MP_HALF_H
#define MP_HALF_H

#include <stdint.h>
#include <string.h>

static inline uint32_t mp_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float mp_bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float mp_from_bfloat16(uint16_t half) {
    return mp_bits_float((uint32_t)half << 16);
}

static inline uint16_t mp_to_bfloat16(float value) {
    uint32_t bits = mp_float_bits(value);
    uint32_t rounded = (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
    return (uint16_t)((bits & 0x7fffffffU) > 0x7f800000U ? 0x7fc0U : rounded);
}

static inline float mp_from_float16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000U) << 16;
    uint32_t magnitude = half & 0x7fffU;
    if (magnitude >= 0x7c00U) return mp_bits_float(sign | 0x7f800000U | (magnitude << 13));
    if (magnitude < 0x0400U)
        return mp_bits_float(sign | mp_float_bits((float)magnitude * 0x1p-24F));
    return mp_bits_float(sign | ((magnitude << 13) + ((127U - 15U) << 23)));
}

static inline uint16_t mp_to_float16(float value) {
    uint32_t sign = (mp_float_bits(value) >> 16) & 0x8000U;
    uint32_t magnitude = mp_float_bits(value) & 0x7fffffffU;
    if (magnitude > 0x7f800000U) return (uint16_t)(sign | 0x7e00U);
    if (magnitude >= 0x477ff000U) return (uint16_t)(sign | 0x7c00U); /* 65520 and up */
    if (magnitude < 0x38800000U) /* Subnormal: adding 0.5 makes the FPU round at 2^-24. */
        return (uint16_t)(sign | (mp_float_bits(mp_bits_float(magnitude) + 0.5F) - 0x3f000000U));
    magnitude += 0xfffU + ((magnitude >> 13) & 1U);
    return (uint16_t)(sign | ((magnitude - ((127U - 15U) << 23)) >> 13));
}

#endif
