/* Element types. The numbers are internal: files and Python use the names. */
#ifndef MP_DTYPE_H
#define MP_DTYPE_H

#include <stddef.h>

typedef enum {
    MP_BOOL,
    MP_UINT8,
    MP_INT8,
    MP_INT16,
    MP_INT32,
    MP_INT64,
    MP_FLOAT16,
    MP_BFLOAT16,
    MP_FLOAT32,
    MP_FLOAT64,
    MP_OPAQUE, /* Any other type: it can be moved as bytes, but not computed with. */
} mp_dtype;

/* Bytes per element; 1 for MP_OPAQUE. */
size_t mp_dtype_size(mp_dtype dtype);

/* The name that torch and NumPy share, such as "float32". Static storage. */
const char *mp_dtype_name(mp_dtype dtype);

#endif
