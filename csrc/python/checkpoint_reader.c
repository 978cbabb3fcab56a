/* megapar._core.checkpoint.Reader. */
#include "python/checkpoint.h"

typedef struct {
    PyObject_HEAD mp_catalog *catalog;
    mp_reader *reader;
    PyThread_type_lock lock; /* Of `reader` and of the locations. Taken only without the GIL. */
} Reader;

static void reader_dealloc(PyObject *object) {
    Reader *self = (Reader *)object;
    mp_reader_free(self->reader);
    mp_catalog_free(self->catalog);
    if (self->lock) PyThread_free_lock(self->lock);
    Py_TYPE(object)->tp_free(object);
}

static mp_status decode(mp_catalog *catalog, PyObject *index, mp_error *err) {
    PyThreadState *thread = PyEval_SaveThread();
    mp_status status =
        mp_catalog_decode(catalog, PyBytes_AS_STRING(index), (size_t)Py_SIZE(index), err);
    PyEval_RestoreThread(thread);
    return status;
}

static mp_status list(mp_catalog *catalog, PyObject *contents, mp_error *err) {
    PyObject *files, *pieces;
    if (!PyArg_ParseTuple(contents, "O!O!:Reader", &PyTuple_Type, &files, &PyTuple_Type, &pieces))
        return MP_ABORTED;
    mp_status status = MP_OK;
    for (Py_ssize_t i = 0; status == MP_OK && i < PyTuple_GET_SIZE(files); i++) {
        const char *name;
        if (!PyArg_Parse(PyTuple_GET_ITEM(files, i), "s:file", &name)) return MP_ABORTED;
        status = mp_catalog_list_file(catalog, name, err);
    }
    for (Py_ssize_t i = 0; status == MP_OK && i < PyTuple_GET_SIZE(pieces); i++) {
        mp_py_piece piece;
        if (!mp_py_to_piece(PyTuple_GET_ITEM(pieces, i), &piece)) return MP_ABORTED;
        status = mp_catalog_list(catalog, &piece.tensor, piece.box, piece.number, err);
    }
    return status;
}

static mp_status open_reader(Reader *self, const char *folder, PyObject *contents, mp_error *err) {
    self->catalog = mp_catalog_new();
    self->lock = PyThread_allocate_lock();
    if (!self->catalog || !self->lock) return MP_NO_MEMORY;
    if (!PyBytes_Check(contents) && !PyTuple_Check(contents))
        return mp_fail(err, MP_INVALID, "a reader takes an index, or files and pieces");
    mp_status status = (PyBytes_Check(contents) ? decode : list)(self->catalog, contents, err);
    PyThreadState *thread = PyEval_SaveThread();
    if (status == MP_OK) status = mp_catalog_arrange(self->catalog, err);
    if (status == MP_OK) self->reader = mp_reader_new(self->catalog, folder);
    PyEval_RestoreThread(thread);
    return status == MP_OK && !self->reader ? MP_NO_MEMORY : status;
}

static PyObject *reader_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"folder", "contents", NULL};
    PyObject *folder, *contents;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O&O:Reader", keywords, PyUnicode_FSConverter,
                                     &folder, &contents))
        return NULL;
    mp_error err;
    Reader *self = (Reader *)type->tp_alloc(type, 0);
    mp_status status =
        self ? open_reader(self, PyBytes_AS_STRING(folder), contents, &err) : MP_NO_MEMORY;
    Py_DECREF(folder);
    if (status == MP_OK) return (PyObject *)self;
    Py_XDECREF(self);
    return mp_py_checkpoint_error(status, &err);
}

static PyObject *tuple_of(int count, const int64_t *numbers) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *number = PyLong_FromLongLong(numbers[i]);
        if (number)
            PyTuple_SET_ITEM(tuple, i, number);
        else
            Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *reader_tensors(PyObject *self, PyObject *Py_UNUSED(unused)) {
    PyObject *tensors = PyDict_New();
    for (size_t i = 0; tensors; i++) {
        const mp_tensor *tensor = mp_catalog_tensor(((Reader *)self)->catalog, i);
        if (!tensor) break;
        PyObject *value = Py_BuildValue("sN", tensor->dtype, tuple_of(tensor->ndim, tensor->shape));
        if (!value || PyDict_SetItemString(tensors, tensor->key, value) < 0) Py_CLEAR(tensors);
        Py_XDECREF(value);
    }
    return tensors;
}

static PyObject *describe_found(int ndim, const mp_found *found) {
    int64_t offset[MP_MAX_DIMS], shape[MP_MAX_DIMS];
    for (int axis = 0; axis < ndim; axis++) {
        offset[axis] = found->box[axis].start;
        shape[axis] = found->box[axis].stop - found->box[axis].start;
    }
    return Py_BuildValue("NNL", tuple_of(ndim, offset), tuple_of(ndim, shape),
                         (long long)found->number);
}

static PyObject *reader_search(PyObject *self, PyObject *args) {
    const char *key;
    mp_py_dims offset, shape;
    mp_range box[MP_MAX_DIMS];
    if (!PyArg_ParseTuple(args, "sO&O&:search", &key, mp_py_to_dims, &offset, mp_py_to_dims,
                          &shape) ||
        !mp_py_make_box(shape.ndim, &offset, &shape, box))
        return NULL;
    mp_error err;
    mp_bytes found = {0};
    mp_status status =
        mp_catalog_search(((Reader *)self)->catalog, key, shape.ndim, box, &found, &err);
    Py_ssize_t count = (Py_ssize_t)(found.nbytes / sizeof(mp_found));
    PyObject *result = status == MP_OK ? PyList_New(count) : mp_py_checkpoint_error(status, &err);
    for (Py_ssize_t i = 0; result && i < count; i++) {
        PyObject *item = describe_found(shape.ndim, (const mp_found *)found.data + i);
        if (item)
            PyList_SET_ITEM(result, i, item);
        else
            Py_CLEAR(result);
    }
    free(found.data);
    return result;
}

static PyThreadState *enter(Reader *self) {
    PyThreadState *thread = PyEval_SaveThread();
    (void)PyThread_acquire_lock(self->lock, WAIT_LOCK);
    return thread;
}

static void leave(Reader *self, PyThreadState *thread) {
    PyThread_release_lock(self->lock);
    PyEval_RestoreThread(thread);
}

static PyObject *reader_locate(PyObject *object, PyObject *args) {
    Reader *self = (Reader *)object;
    const char *key;
    long long number, start;
    mp_py_dims strides;
    if (!PyArg_ParseTuple(args, "sLLO&:locate", &key, &number, &start, mp_py_to_dims, &strides))
        return NULL;
    mp_error err;
    PyThreadState *thread = enter(self);
    mp_status status =
        mp_catalog_locate(self->catalog, key, number, start, strides.ndim, strides.at, &err);
    leave(self, thread);
    return status == MP_OK ? Py_NewRef(Py_None) : mp_py_checkpoint_error(status, &err);
}

static PyObject *reader_read(PyObject *object, PyObject *args) {
    Reader *self = (Reader *)object;
    const char *key;
    mp_py_dims offset, shape;
    mp_range box[MP_MAX_DIMS];
    PyObject *target;
    Py_buffer out;
    if (!PyArg_ParseTuple(args, "sO&O&O:read", &key, mp_py_to_dims, &offset, mp_py_to_dims, &shape,
                          &target) ||
        !mp_py_make_box(shape.ndim, &offset, &shape, box) || !mp_py_borrow_target(target, &out))
        return NULL;
    mp_error err;
    PyThreadState *thread = enter(self);
    mp_status status =
        mp_reader_read(self->reader, key, shape.ndim, box, out.buf, (size_t)out.len, &err);
    leave(self, thread);
    PyBuffer_Release(&out);
    return status == MP_OK ? Py_NewRef(Py_None) : mp_py_checkpoint_error(status, &err);
}

static PyObject *reader_close(PyObject *object, PyObject *Py_UNUSED(unused)) {
    Reader *self = (Reader *)object;
    PyThreadState *thread = enter(self);
    mp_reader_close(self->reader);
    leave(self, thread);
    Py_RETURN_NONE;
}

static PyMethodDef reader_methods[] = {
    {"tensors", reader_tensors, METH_NOARGS, NULL}, {"search", reader_search, METH_VARARGS, NULL},
    {"locate", reader_locate, METH_VARARGS, NULL},  {"read", reader_read, METH_VARARGS, NULL},
    {"close", reader_close, METH_NOARGS, NULL},     {0},
};

PyTypeObject mp_py_reader_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "megapar._core.checkpoint.Reader",
    .tp_basicsize = sizeof(Reader),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = reader_new,
    .tp_dealloc = reader_dealloc,
    .tp_methods = reader_methods,
};
