/* Numbers, strings and tensors as bytes. Taking one never reads past the end of the input. */
#include <string.h>

#include "checkpoint/internal.h"

void mp_put_number(mp_bytes *out, int64_t number) {
    mp_bytes_append(out, &number, sizeof number);
}

void mp_put_string(mp_bytes *out, const char *text) {
    mp_bytes_append(out, text, strlen(text) + 1);
}

void mp_put_tensor(mp_bytes *out, const mp_tensor *tensor) {
    mp_put_string(out, tensor->key);
    mp_put_string(out, tensor->dtype);
    mp_put_number(out, tensor->itemsize);
    mp_put_number(out, tensor->ndim);
    mp_bytes_append(out, tensor->shape, (size_t)tensor->ndim * sizeof *tensor->shape);
}

const char *mp_take(mp_cursor *in, size_t nbytes) {
    if (nbytes > in->left) in->failed = true;
    if (in->failed) return NULL;
    in->at += nbytes;
    in->left -= nbytes;
    return in->at - nbytes;
}

int64_t mp_take_number(mp_cursor *in, int64_t limit) {
    int64_t number = 0;
    const char *data = mp_take(in, sizeof number);
    if (data) memcpy(&number, data, sizeof number);
    if (number < 0 || number > limit) in->failed = true;
    return in->failed ? 0 : number;
}

const char *mp_take_string(mp_cursor *in) {
    const char *text = mp_take(in, strnlen(in->at, in->left) + 1);
    return text ? text : "";
}

mp_tensor mp_take_tensor(mp_cursor *in, int64_t *shape) {
    mp_tensor tensor = {.shape = shape};
    tensor.key = mp_take_string(in);
    tensor.dtype = mp_take_string(in);
    tensor.itemsize = mp_take_number(in, MP_MAX_NBYTES);
    tensor.ndim = (int)mp_take_number(in, MP_MAX_DIMS);
    for (int axis = 0; axis < tensor.ndim; axis++)
        shape[axis] = mp_take_number(in, MP_MAX_NBYTES);
    return tensor;
}
