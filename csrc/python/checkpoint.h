/* What the files of megapar._core.checkpoint share. Each function that fails sets an exception. */
#ifndef MP_PYTHON_CHECKPOINT_H
#define MP_PYTHON_CHECKPOINT_H

#include "python/binding.h"

#include "checkpoint/checkpoint.h"

typedef struct {
    int ndim;
    int64_t at[MP_MAX_DIMS];
} mp_py_dims;

/* An "O&" converter from a tuple of ints to the mp_py_dims at `address`. */
int mp_py_to_dims(PyObject *tuple, void *address);

bool mp_py_make_box(int ndim, const mp_py_dims *offset, const mp_py_dims *shape, mp_range *box);

/* A `_Piece` of checkpoint.pyi. Its strings are borrowed from the tuple. */
typedef struct {
    mp_tensor tensor;
    mp_py_dims global_shape;
    mp_range room[MP_MAX_DIMS];
    const mp_range *box; /* NULL if the tensor is only declared. */
    long long number;
} mp_py_piece;

bool mp_py_to_piece(PyObject *tuple, mp_py_piece *piece);

/* Contiguous memory that may be filled with any bytes. The caller releases `out`. */
bool mp_py_borrow_target(PyObject *object, Py_buffer *out);

PyObject *mp_py_checkpoint_error(mp_status status, const mp_error *err);

/* Returns `bytes`, which it consumes, or raises for `status`. */
PyObject *mp_py_give_bytes(mp_status status, mp_bytes *bytes, const mp_error *err);

/* checkpoint_reader.c */
extern PyTypeObject mp_py_reader_type;

/* checkpoint_writer.c */
PyObject *mp_py_write(PyObject *module, PyObject *args);

#endif
