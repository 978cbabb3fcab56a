/* The inner loops, once for each instruction set. Their arguments have been checked. */
#ifndef MP_LOOPS_H
#define MP_LOOPS_H

#include "kernels/kernels.h"

#if defined(__x86_64__)
#define MP_HAS_AVX2 1
#else
#define MP_HAS_AVX2 0
#endif

/* The same stretch of every buffer of a step. Pointers that the step has no use for are NULL. */
typedef struct {
    mp_rule rule;
    mp_dtype dtype; /* Of the parameters that the model sees. */
    int64_t count;
    float *grad, *weight; /* `weight` is the master, or the parameter itself if that is fp32. */
    float *first, *second;
    uint16_t *half; /* The 16-bit parameter. */
} mp_stretch;

/* Element i is added to lanes[i % MP_SUM_LANES]: that fixes the order of the additions, yet leaves
 * enough of them independent to fill a vector unit. */
enum { MP_SUM_LANES = 16 };

/* Each does elements [done, count), so that it can finish what a vector loop has left. */
void mp_scalar_squares(const float *values, int64_t done, int64_t count, double *lanes);
void mp_scalar_step(const mp_stretch *stretch, const mp_update *update, int64_t done);

#if MP_HAS_AVX2
/* Each leaves a few elements at the end, and returns how many it has done. */
int64_t mp_avx2_squares(const float *values, int64_t count, double *lanes);
int64_t mp_avx2_step(const mp_stretch *stretch, const mp_update *update);
#endif

#endif
