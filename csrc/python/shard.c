/* megapar._core.shard. Buckets and segments cross as int64 arrays, one to a row. */
#include "shard/shard.h"
#include "python/arrays.h"

enum { BUCKET_COLUMNS = 3, SEGMENT_COLUMNS = 4 };
_Static_assert(sizeof(mp_bucket) == BUCKET_COLUMNS * sizeof(int64_t), "a bucket is a row");
_Static_assert(sizeof(mp_shard_segment) == SEGMENT_COLUMNS * sizeof(int64_t), "a segment is a row");

/* Consumes `table`: the rows that were written, or the exception for `status`. */
static PyObject *rows_or_raise(PyArrayObject *table, int64_t rows, mp_status status,
                               const mp_error *err) {
    if (!status) return mp_py_first_rows(table, rows);
    Py_DECREF(table);
    return mp_py_raise(status, err, "ConfigError");
}

/* A vector with one value for each of `numels`. */
static PyArrayObject *per_parameter(PyObject *object, const char *name, PyArrayObject *numels) {
    PyArrayObject *values = mp_py_copy_table(object, name, NPY_INT64, MP_PY_VECTOR);
    if (!values || PyArray_DIM(values, 0) == PyArray_DIM(numels, 0)) return values;
    PyErr_Format(PyExc_ValueError, "%s has %zd values, but numels has %zd", name,
                 PyArray_DIM(values, 0), PyArray_DIM(numels, 0));
    Py_DECREF(values);
    return NULL;
}

static PyObject *layout(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"numels", "kinds", "shards", "bucket_size", NULL};
    PyObject *numels_given, *kinds_given, *result = NULL;
    long long shards, bucket_size;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOLL:layout", keywords, &numels_given,
                                     &kinds_given, &shards, &bucket_size))
        return NULL;
    PyArrayObject *numels = mp_py_copy_table(numels_given, "numels", NPY_INT64, MP_PY_VECTOR);
    if (!numels) return NULL;
    int64_t count = PyArray_DIM(numels, 0), bucket_count = 0;
    PyArrayObject *kinds = per_parameter(kinds_given, "kinds", numels);
    PyArrayObject *offsets = kinds ? mp_py_new_table(count, MP_PY_VECTOR) : NULL;
    PyArrayObject *buckets = offsets ? mp_py_new_table(count, BUCKET_COLUMNS) : NULL;
    if (buckets) {
        mp_error err;
        mp_status status =
            mp_shard_layout(PyArray_DATA(numels), PyArray_DATA(kinds), count, shards, bucket_size,
                            PyArray_DATA(offsets), PyArray_DATA(buckets), &bucket_count, &err);
        PyObject *used = rows_or_raise(buckets, bucket_count, status, &err);
        if (used) result = Py_BuildValue("ON", offsets, used);
    }
    Py_XDECREF(offsets);
    Py_XDECREF(kinds);
    Py_DECREF(numels);
    return result;
}

static PyObject *segments(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"numels", "offsets", "buckets", "shards", "index", NULL};
    PyObject *numels_given, *offsets_given, *buckets_given, *result = NULL;
    long long shards, index;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOOLL:segments", keywords, &numels_given,
                                     &offsets_given, &buckets_given, &shards, &index))
        return NULL;
    PyArrayObject *numels = mp_py_copy_table(numels_given, "numels", NPY_INT64, MP_PY_VECTOR);
    if (!numels) return NULL;
    int64_t count = PyArray_DIM(numels, 0), row_count = 0;
    PyArrayObject *offsets = per_parameter(offsets_given, "offsets", numels);
    PyArrayObject *buckets =
        offsets ? mp_py_copy_table(buckets_given, "buckets", NPY_INT64, BUCKET_COLUMNS) : NULL;
    PyArrayObject *rows = buckets ? mp_py_new_table(count, SEGMENT_COLUMNS) : NULL;
    if (rows) {
        mp_flat_layout flat = {PyArray_DATA(numels), PyArray_DATA(offsets), count,
                               PyArray_DATA(buckets), PyArray_DIM(buckets, 0)};
        mp_error err;
        mp_status status =
            mp_shard_segments(&flat, shards, index, PyArray_DATA(rows), &row_count, &err);
        result = rows_or_raise(rows, row_count, status, &err);
    }
    Py_XDECREF(buckets);
    Py_XDECREF(offsets);
    Py_DECREF(numels);
    return result;
}

static PyObject *flat_boxes(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"shape", "start", "stop", NULL};
    PyObject *shape_given, *result = NULL;
    long long start, stop;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OLL:flat_boxes", keywords, &shape_given, &start,
                                     &stop))
        return NULL;
    PyArrayObject *shape = mp_py_copy_table(shape_given, "shape", NPY_INT64, MP_PY_VECTOR);
    if (!shape) return NULL;
    int64_t ndim = PyArray_DIM(shape, 0), count = 0;
    npy_intp room[] = {(npy_intp)mp_flat_boxes_capacity(ndim), 2, (npy_intp)ndim};
    PyArrayObject *boxes = (PyArrayObject *)PyArray_SimpleNew(3, room, NPY_INT64);
    if (boxes) {
        mp_error err;
        mp_status status = mp_flat_boxes(PyArray_DATA(shape), ndim, start, stop,
                                         PyArray_DATA(boxes), &count, &err);
        result = rows_or_raise(boxes, count, status, &err);
    }
    Py_DECREF(shape);
    return result;
}

static PyMethodDef methods[] = {
    {"layout", (PyCFunction)(void (*)(void))layout, METH_VARARGS | METH_KEYWORDS,
     "Each parameter's offset in one flat buffer, and its buckets."},
    {"segments", (PyCFunction)(void (*)(void))segments, METH_VARARGS | METH_KEYWORDS,
     "The parts of parameters that one shard owns."},
    {"flat_boxes", (PyCFunction)(void (*)(void))flat_boxes, METH_VARARGS | METH_KEYWORDS,
     "The boxes that tile a flat range of a row-major tensor."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "megapar._core.shard",
    .m_doc = "Flat buffers: buckets, shards and boxes.",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit_shard(void) {
    import_array();
    return PyModule_Create(&definition);
}
