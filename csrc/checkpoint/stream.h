/* Copies that are too large to stay in a cache. Other threads and devices may read what
 * mp_copy_line has written only after mp_copies_done. */
#ifndef MP_CHECKPOINT_STREAM_H
#define MP_CHECKPOINT_STREAM_H

#include <string.h>

#include "checkpoint/internal.h"

#if defined(__x86_64__)
#include <emmintrin.h>

/* Past the cache, which saves reading the line that is about to be overwritten. */
static inline void mp_copy_line(uint8_t *to, const uint8_t *from) {
    if ((uintptr_t)to % sizeof(__m128i) != 0) {
        memcpy(to, from, MP_LINE_NBYTES);
        return;
    }
    for (size_t i = 0; i < MP_LINE_NBYTES / sizeof(__m128i); i++)
        _mm_stream_si128((__m128i *)to + i, _mm_loadu_si128((const __m128i_u *)from + i));
}

static inline void mp_copies_done(void) {
    _mm_sfence();
}
#else
static inline void mp_copy_line(uint8_t *to, const uint8_t *from) {
    memcpy(to, from, MP_LINE_NBYTES);
}

static inline void mp_copies_done(void) {}
#endif

#endif
