/* The plain loops: for any CPU, for the ends of vector loops, and to test those against. */
#include "kernels/cpu/loops.h"

#include "base/half.h"

void mp_scalar_squares(const float *values, int64_t done, int64_t count, double *lanes) {
    for (int64_t i = done; i < count; i++)
        lanes[i % MP_SUM_LANES] += (double)values[i] * (double)values[i];
}

void mp_scalar_step(const mp_stretch *stretch, const mp_update *update, int64_t done) {
    /* Copies, which the compiler knows that no store in the loop can change. */
    const mp_stretch s = *stretch;
    const mp_update u = *update;
    for (int64_t i = done; i < s.count; i++) {
        float weight = s.weight[i];
        if (s.rule == MP_SGD)
            weight = mp_sgd_element(&u, weight, s.grad[i], u.sgd.has_momentum ? &s.first[i] : NULL);
        else
            weight = mp_adam_element(&u, weight, s.grad[i], &s.first[i], &s.second[i]);
        s.weight[i] = weight;
        s.grad[i] = 0;
        if (s.dtype == MP_BFLOAT16) s.half[i] = mp_to_bfloat16(weight);
        if (s.dtype == MP_FLOAT16) s.half[i] = mp_to_float16(weight);
    }
}
