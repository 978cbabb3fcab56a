/* megapar._core.checkpoint: the binding of csrc/checkpoint. checkpoint.pyi documents it. */
#include "python/binding.h"

#include <fcntl.h>
#include <sys/syscall.h>

#include "checkpoint/checkpoint.h"

static PyObject *raise_status(mp_status status, const mp_error *err) {
    return mp_py_raise(status, err, "CheckpointError");
}

/* Consumes `bytes`. */
static PyObject *give_bytes(mp_status status, mp_bytes *bytes, const mp_error *err) {
    PyObject *result =
        status == MP_OK ? PyBytes_FromStringAndSize((char *)bytes->data, (Py_ssize_t)bytes->nbytes)
                        : raise_status(status, err);
    free(bytes->data);
    return result;
}

/* ---- Arguments ---- */

typedef struct {
    int ndim;
    int64_t at[MP_MAX_DIMS];
} dims;

/* An "O&" converter from a tuple of ints. */
static int to_dims(PyObject *tuple, void *address) {
    dims *out = address;
    if (!PyTuple_Check(tuple) || PyTuple_GET_SIZE(tuple) > MP_MAX_DIMS) {
        PyErr_Format(PyExc_TypeError, "expected a tuple of at most %d ints", MP_MAX_DIMS);
        return 0;
    }
    out->ndim = (int)PyTuple_GET_SIZE(tuple);
    for (int axis = 0; axis < out->ndim; axis++) {
        out->at[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple, axis));
        if (out->at[axis] == -1 && PyErr_Occurred()) return 0;
    }
    return 1;
}

static bool make_box(int ndim, const dims *offset, const dims *shape, mp_range *box) {
    bool valid = offset->ndim == ndim && shape->ndim == ndim;
    for (int axis = 0; valid && axis < ndim; axis++) {
        box[axis].start = offset->at[axis];
        valid = !__builtin_add_overflow(offset->at[axis], shape->at[axis], &box[axis].stop);
    }
    if (!valid) PyErr_SetString(PyExc_ValueError, "the offset and shape do not describe a box");
    return valid;
}

/* Borrows a contiguous buffer or CPU tensor until PyBuffer_Release. */
static bool borrow(PyObject *object, int flags, Py_buffer *view) {
    if (PyObject_CheckBuffer(object)) return PyObject_GetBuffer(object, view, flags) == 0;
    mp_py_span span;
    return mp_py_to_span(object, &span) &&
           PyBuffer_FillInfo(view, object, span.data, (Py_ssize_t)span.nbytes, 0, flags) == 0;
}

/* ---- Shard ---- */

typedef struct {
    PyObject_HEAD mp_shard *shard;
    PyObject *description;
} Shard;

static void shard_dealloc(PyObject *object) {
    Shard *self = (Shard *)object;
    mp_shard_free(self->shard);
    Py_XDECREF(self->description);
    Py_TYPE(object)->tp_free(object);
}

static mp_status add_piece(mp_shard *shard, PyObject *piece, mp_error *err) {
    mp_tensor tensor;
    dims global_shape, offset, shape;
    mp_range box[MP_MAX_DIMS];
    long long itemsize;
    int stored;
    if (!PyTuple_Check(piece)) return mp_fail(err, MP_INVALID, "a piece must be a tuple");
    if (!PyArg_ParseTuple(piece, "ssLO&O&O&p:Shard", &tensor.key, &tensor.dtype, &itemsize, to_dims,
                          &global_shape, to_dims, &offset, to_dims, &shape, &stored) ||
        !make_box(global_shape.ndim, &offset, &shape, box))
        return MP_ABORTED;
    tensor.itemsize = itemsize;
    tensor.ndim = global_shape.ndim;
    tensor.shape = global_shape.at;
    return mp_shard_add(shard, &tensor, box, stored, err);
}

static PyObject *shard_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"name", "pieces", NULL};
    const char *name;
    PyObject *pieces;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "sO!:Shard", keywords, &name, &PyTuple_Type,
                                     &pieces))
        return NULL;
    Shard *self = (Shard *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    mp_error err;
    mp_bytes description = {0};
    self->shard = mp_shard_new(name, MP_BLOCK_NBYTES);
    mp_status status = self->shard ? MP_OK : MP_NO_MEMORY;
    for (Py_ssize_t i = 0; status == MP_OK && i < PyTuple_GET_SIZE(pieces); i++)
        status = add_piece(self->shard, PyTuple_GET_ITEM(pieces, i), &err);
    PyThreadState *thread = PyEval_SaveThread();
    if (status == MP_OK) status = mp_shard_finish(self->shard, &description, &err);
    PyEval_RestoreThread(thread);
    self->description = give_bytes(status, &description, &err);
    if (!self->description) Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *shard_describe(PyObject *self, PyObject *Py_UNUSED(unused)) {
    return Py_NewRef(((Shard *)self)->description);
}

typedef struct {
    PyObject *fetch;
    PyThreadState *thread;
    Py_buffer lent;
} lender;

static mp_status lend(void *context, size_t piece, size_t nbytes, const void **data) {
    lender *from = context;
    PyEval_RestoreThread(from->thread);
    PyBuffer_Release(&from->lent); /* First, so that one staged copy is alive at a time. */
    PyObject *object = PyObject_CallFunction(from->fetch, "n", (Py_ssize_t)piece);
    if (object && borrow(object, PyBUF_SIMPLE, &from->lent) && (size_t)from->lent.len != nbytes)
        PyErr_Format(PyExc_ValueError, "piece %zu has %zd bytes, not %zu", piece, from->lent.len,
                     nbytes);
    Py_XDECREF(object);
    mp_status status = PyErr_Occurred() ? MP_ABORTED : MP_OK;
    *data = from->lent.buf;
    from->thread = PyEval_SaveThread();
    return status;
}

static PyObject *shard_write(PyObject *self, PyObject *args) {
    PyObject *folder;
    lender from = {0};
    if (!PyArg_ParseTuple(args, "O&O:write", PyUnicode_FSConverter, &folder, &from.fetch))
        return NULL;
    mp_error err;
    int64_t checksum;
    const char *path = PyBytes_AS_STRING(folder);
    from.thread = PyEval_SaveThread();
    mp_status status = mp_shard_write(((Shard *)self)->shard, path, lend, &from, &checksum, &err);
    PyEval_RestoreThread(from.thread);
    PyBuffer_Release(&from.lent);
    Py_DECREF(folder);
    if (status != MP_OK) return raise_status(status, &err);
    return checksum < 0 ? Py_NewRef(Py_None) : PyLong_FromLongLong(checksum);
}

static PyMethodDef shard_methods[] = {
    {"describe", shard_describe, METH_NOARGS, NULL},
    {"write", shard_write, METH_VARARGS, NULL},
    {0},
};

static PyTypeObject ShardType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "megapar._core.checkpoint.Shard",
    .tp_basicsize = sizeof(Shard),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = shard_new,
    .tp_dealloc = shard_dealloc,
    .tp_methods = shard_methods,
};

/* ---- Reader ---- */

typedef struct {
    PyObject_HEAD mp_catalog *catalog;
    mp_reader *reader;
    PyThread_type_lock lock; /* Of `reader`. Taken only without the GIL. */
} Reader;

static void reader_dealloc(PyObject *object) {
    Reader *self = (Reader *)object;
    mp_reader_free(self->reader);
    mp_catalog_free(self->catalog);
    if (self->lock) PyThread_free_lock(self->lock);
    Py_TYPE(object)->tp_free(object);
}

static mp_status open_reader(Reader *self, const char *folder, const Py_buffer *index,
                             mp_error *err) {
    self->catalog = mp_catalog_new();
    self->lock = PyThread_allocate_lock();
    if (!self->catalog || !self->lock) return MP_NO_MEMORY;
    PyThreadState *thread = PyEval_SaveThread();
    mp_status status = mp_catalog_decode(self->catalog, index->buf, (size_t)index->len, err);
    if (status == MP_OK) status = mp_catalog_arrange(self->catalog, err);
    if (status == MP_OK) self->reader = mp_reader_new(self->catalog, folder);
    PyEval_RestoreThread(thread);
    return status == MP_OK && !self->reader ? MP_NO_MEMORY : status;
}

static PyObject *reader_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"folder", "index", NULL};
    PyObject *folder;
    Py_buffer index;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O&y*:Reader", keywords, PyUnicode_FSConverter,
                                     &folder, &index))
        return NULL;
    mp_error err;
    Reader *self = (Reader *)type->tp_alloc(type, 0);
    mp_status status =
        self ? open_reader(self, PyBytes_AS_STRING(folder), &index, &err) : MP_NO_MEMORY;
    PyBuffer_Release(&index);
    Py_DECREF(folder);
    if (status == MP_OK) return (PyObject *)self;
    Py_XDECREF(self);
    return raise_status(status, &err);
}

static PyObject *describe_tensor(const mp_tensor *tensor) {
    PyObject *shape = PyTuple_New(tensor->ndim);
    for (int axis = 0; shape && axis < tensor->ndim; axis++) {
        PyObject *size = PyLong_FromLongLong(tensor->shape[axis]);
        if (size)
            PyTuple_SET_ITEM(shape, axis, size);
        else
            Py_CLEAR(shape);
    }
    return Py_BuildValue("sN", tensor->dtype, shape);
}

static PyObject *reader_tensors(PyObject *self, PyObject *Py_UNUSED(unused)) {
    PyObject *tensors = PyDict_New();
    for (size_t i = 0; tensors; i++) {
        const mp_tensor *tensor = mp_catalog_tensor(((Reader *)self)->catalog, i);
        if (!tensor) break;
        PyObject *value = describe_tensor(tensor);
        if (!value || PyDict_SetItemString(tensors, tensor->key, value) < 0) Py_CLEAR(tensors);
        Py_XDECREF(value);
    }
    return tensors;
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

static PyObject *reader_read(PyObject *object, PyObject *args) {
    Reader *self = (Reader *)object;
    const char *key;
    dims offset, shape;
    mp_range box[MP_MAX_DIMS];
    PyObject *target;
    Py_buffer out;
    if (!PyArg_ParseTuple(args, "sO&O&O:read", &key, to_dims, &offset, to_dims, &shape, &target) ||
        !make_box(shape.ndim, &offset, &shape, box) || !borrow(target, PyBUF_WRITABLE, &out))
        return NULL;
    mp_error err;
    PyThreadState *thread = enter(self);
    mp_status status =
        mp_reader_read(self->reader, key, shape.ndim, box, out.buf, (size_t)out.len, &err);
    leave(self, thread);
    PyBuffer_Release(&out);
    return status == MP_OK ? Py_NewRef(Py_None) : raise_status(status, &err);
}

static PyObject *reader_close(PyObject *object, PyObject *Py_UNUSED(unused)) {
    Reader *self = (Reader *)object;
    PyThreadState *thread = enter(self);
    mp_reader_close(self->reader);
    leave(self, thread);
    Py_RETURN_NONE;
}

static PyMethodDef reader_methods[] = {
    {"tensors", reader_tensors, METH_NOARGS, NULL},
    {"read", reader_read, METH_VARARGS, NULL},
    {"close", reader_close, METH_NOARGS, NULL},
    {0},
};

static PyTypeObject ReaderType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "megapar._core.checkpoint.Reader",
    .tp_basicsize = sizeof(Reader),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = reader_new,
    .tp_dealloc = reader_dealloc,
    .tp_methods = reader_methods,
};

/* ---- Functions ---- */

static PyObject *merge(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *parts;
    if (!PyArg_ParseTuple(args, "O!:merge", &PyTuple_Type, &parts)) return NULL;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(parts); i++)
        if (!PyBytes_Check(PyTuple_GET_ITEM(parts, i)))
            return PyErr_Format(PyExc_TypeError, "description %zd is not bytes", i);
    mp_error err;
    mp_bytes index = {0};
    /* Tuples and bytes never change, so they can be read without the GIL. */
    PyThreadState *thread = PyEval_SaveThread();
    mp_catalog *catalog = mp_catalog_new();
    mp_status status = catalog ? MP_OK : MP_NO_MEMORY;
    for (Py_ssize_t i = 0; status == MP_OK && i < PyTuple_GET_SIZE(parts); i++) {
        PyObject *part = PyTuple_GET_ITEM(parts, i);
        status = mp_catalog_decode(catalog, PyBytes_AS_STRING(part), (size_t)Py_SIZE(part), &err);
    }
    if (status == MP_OK) status = mp_catalog_prove(catalog, &err);
    if (status == MP_OK) status = mp_catalog_encode(catalog, &index, &err);
    mp_catalog_free(catalog);
    PyEval_RestoreThread(thread);
    return give_bytes(status, &index, &err);
}

static PyObject *seal(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *draft;
    Py_ssize_t nbytes;
    PyObject *numbers;
    if (!PyArg_ParseTuple(args, "y#O!:seal", &draft, &nbytes, &PyTuple_Type, &numbers)) return NULL;
    size_t count = (size_t)PyTuple_GET_SIZE(numbers);
    uint32_t *checksums = calloc(count + 1, sizeof *checksums);
    for (size_t i = 0; checksums && i < count && !PyErr_Occurred(); i++)
        checksums[i] = (uint32_t)PyLong_AsUnsignedLong(PyTuple_GET_ITEM(numbers, i));
    mp_error err;
    mp_bytes index = {0};
    mp_catalog *catalog = mp_catalog_new();
    mp_status status = catalog && checksums ? MP_OK : MP_NO_MEMORY;
    if (PyErr_Occurred()) status = MP_ABORTED;
    PyThreadState *thread = PyEval_SaveThread();
    if (status == MP_OK) status = mp_catalog_decode(catalog, draft, (size_t)nbytes, &err);
    if (status == MP_OK) status = mp_catalog_seal(catalog, checksums, count, &err);
    if (status == MP_OK) status = mp_catalog_encode(catalog, &index, &err);
    mp_catalog_free(catalog);
    free(checksums);
    PyEval_RestoreThread(thread);
    return give_bytes(status, &index, &err);
}

static PyObject *exchange(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { EXCHANGE = 2 }; /* RENAME_EXCHANGE; glibc has it, and renameat2, only from 2.28. */
    const char *first, *second;
    if (!PyArg_ParseTuple(args, "yy:exchange", &first, &second)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    long result = syscall(SYS_renameat2, AT_FDCWD, first, AT_FDCWD, second, EXCHANGE);
    PyEval_RestoreThread(thread);
    return result == 0 ? Py_NewRef(Py_None) : PyErr_SetFromErrno(PyExc_OSError);
}

static PyMethodDef functions[] = {
    {"merge", merge, METH_VARARGS, NULL},
    {"seal", seal, METH_VARARGS, NULL},
    {"exchange", exchange, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "megapar._core.checkpoint",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit_checkpoint(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        (PyModule_AddType(module, &ShardType) < 0 || PyModule_AddType(module, &ReaderType) < 0))
        Py_CLEAR(module);
    return module;
}
