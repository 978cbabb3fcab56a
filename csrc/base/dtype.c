#include "base/dtype.h"

static const struct {
    const char *name;
    size_t nbytes;
} DTYPES[] = {
    [MP_BOOL] = {"bool", 1},       [MP_UINT8] = {"uint8", 1},       [MP_INT8] = {"int8", 1},
    [MP_INT16] = {"int16", 2},     [MP_INT32] = {"int32", 4},       [MP_INT64] = {"int64", 8},
    [MP_FLOAT16] = {"float16", 2}, [MP_BFLOAT16] = {"bfloat16", 2}, [MP_FLOAT32] = {"float32", 4},
    [MP_FLOAT64] = {"float64", 8}, [MP_OPAQUE] = {"opaque", 1},
};

size_t mp_dtype_size(mp_dtype dtype) {
    return DTYPES[dtype].nbytes;
}

const char *mp_dtype_name(mp_dtype dtype) {
    return DTYPES[dtype].name;
}
