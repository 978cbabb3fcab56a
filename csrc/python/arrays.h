/* Tables of numbers to and from NumPy. All inline, because NumPy's API table belongs to the file
 * that calls import_array(). Each function returns a new reference, or NULL with an exception. */
#ifndef MP_ARRAYS_H
#define MP_ARRAYS_H

#include "python/binding.h"

#include <numpy/arrayobject.h>
#include <stdint.h>

/* In place of a number of columns: the array has one dimension. */
enum { MP_PY_VECTOR = 0 };

/* An uninitialised int64 array. */
static inline PyArrayObject *mp_py_new_table(int64_t rows, int64_t columns) {
    npy_intp shape[] = {(npy_intp)rows, (npy_intp)columns};
    return (PyArrayObject *)PyArray_SimpleNew(columns == MP_PY_VECTOR ? 1 : 2, shape, NPY_INT64);
}

/* Consumes `table`, and returns its first rows. */
static inline PyObject *mp_py_first_rows(PyArrayObject *table, int64_t rows) {
    PyObject *first = PySequence_GetSlice((PyObject *)table, 0, (Py_ssize_t)rows);
    Py_DECREF(table);
    return first;
}

/* A contiguous copy of `object` as NumPy type `type`, which no other thread or callback can change
 * once it has been checked. No value is truncated, and [] is a table of no rows. */
static inline PyArrayObject *mp_py_copy_table(PyObject *object, const char *name, int type,
                                              int columns) {
    PyArrayObject *given = (PyArrayObject *)PyArray_FROM_O(object);
    if (!given) return NULL;
    int ndim = PyArray_NDIM(given);
    int empty = ndim == 1 && PyArray_DIM(given, 0) == 0;
    int fits = columns == MP_PY_VECTOR ? ndim == 1 : ndim == 2 && PyArray_DIM(given, 1) == columns;
    PyObject *copy = NULL;
    if (!fits && !empty && columns == MP_PY_VECTOR)
        PyErr_Format(PyExc_ValueError, "%s must have one dimension, not %d", name, ndim);
    else if (!fits && !empty)
        PyErr_Format(PyExc_ValueError, "%s must have the shape (rows, %d)", name, columns);
    else if (PyArray_SIZE(given) && !PyArray_CanCastSafely(PyArray_TYPE(given), type))
        PyErr_Format(PyExc_TypeError, "%s must hold %s, not %S", name,
                     type == NPY_INT64 ? "int64" : "float64", PyArray_DESCR(given));
    else
        copy = PyArray_FROM_OTF((PyObject *)given, type,
                                NPY_ARRAY_ENSURECOPY | NPY_ARRAY_ENSUREARRAY | NPY_ARRAY_FORCECAST);
    Py_DECREF(given);
    return (PyArrayObject *)copy;
}

#endif
