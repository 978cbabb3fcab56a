/* What every extension module shares: statuses become exceptions, and tensors become spans. */
#ifndef MP_BINDING_H
#define MP_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "base/dtype.h"
#include "base/status.h"

/* Sets the exception for a failed `status` and returns NULL. MP_NO_MEMORY gives MemoryError,
 * MP_ABORTED keeps the exception already set, and the rest give megapar.errors.<error_class>. */
PyObject *mp_py_raise(mp_status status, const mp_error *err, const char *error_class);

/* The memory of a tensor. Borrowed: valid while the caller keeps the tensor alive. */
typedef struct {
    void *data;
    size_t nbytes;
    size_t count; /* Elements; bytes if dtype is MP_OPAQUE. */
    mp_dtype dtype;
} mp_py_span;

/* An "O&" converter from a contiguous CPU torch.Tensor to the mp_py_span at `span`. It asks the
 * tensor through Python, so nothing links libtorch. Returns 1, or 0 with an exception set.
 *
 * It runs no code of the argument's, and checks that the span lies within the tensor's storage.
 * Convert tensors last: any other argument may run code (__index__, __array__) that frees them. */
int mp_py_to_span(PyObject *tensor, void *span);

/* The same from a CUDA tensor, whose memory the host must not touch. */
int mp_py_to_cuda_span(PyObject *tensor, void *span);

/* Returns 1, or 0 with an exception. PyArg_Parse's "(...)" takes any sequence, and what it borrows
 * from one may be gone already. So items are borrowed only from a tuple, with PyArg_ParseTuple. */
int mp_py_is_tuple(PyObject *object, const char *name);

#endif
