/* megapar._core.nccl. NCCL may wait for a peer in any call but `check`, so those free the GIL. */
#include "python/binding.h"

#include <string.h>

#include "nccl/nccl.h"

typedef struct {
    PyObject ob_base;
    mp_nccl_library library;
    mp_nccl comm; /* Its handle is NULL unless it is open. */
    int is_on_host;
} communicator;

static PyObject *outcome(mp_status status, const mp_error *err) {
    if (!status) Py_RETURN_NONE;
    return mp_py_raise(status, err, status == MP_INVALID ? "ConfigError" : "CommError");
}

static PyTypeObject communicator_type;

static int is_open(const communicator *self) {
    if (self->comm.handle) return 1;
    const mp_error err = {"The NCCL communicator is closed."};
    outcome(MP_REMOTE, &err);
    return 0;
}

static PyObject *version(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    mp_nccl_library library;
    mp_error err;
    mp_status status = mp_nccl_find(&library, &err);
    return status ? outcome(status, &err) : PyLong_FromLong(library.version);
}

static PyObject *unique_id(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    mp_nccl_library library;
    mp_nccl_id id;
    mp_error err;
    mp_status status = mp_nccl_find(&library, &err);
    if (!status)
        status = mp_nccl_check(&library, library.get_unique_id(&id), "ncclGetUniqueId", &err);
    return status ? outcome(status, &err) : PyBytes_FromStringAndSize(id.bytes, sizeof id.bytes);
}

/* `origin` is a unique id, or the communicator to split. */
static mp_status open_from(communicator *self, PyObject *origin, int color, mp_nccl_config *config,
                           mp_error *err) {
    void *parent = NULL, *handle = NULL;
    mp_nccl_id id;
    if (PyObject_TypeCheck(origin, &communicator_type))
        parent = ((communicator *)origin)->comm.handle;
    if (PyBytes_Check(origin) && PyBytes_GET_SIZE(origin) == sizeof id.bytes)
        memcpy(id.bytes, PyBytes_AS_STRING(origin), sizeof id.bytes);
    else if (!parent)
        return mp_fail(err, MP_INVALID, "origin must be a unique id or an open communicator.");
    const mp_nccl_library *nccl = &self->library;
    PyThreadState *thread = PyEval_SaveThread();
    const int result = parent
                           ? nccl->split(parent, color, self->comm.rank, &handle, config)
                           : nccl->init_rank(&handle, self->comm.size, id, self->comm.rank, config);
    PyEval_RestoreThread(thread);
    self->comm.handle = result ? NULL : handle;
    return mp_nccl_check(nccl, result, parent ? "ncclCommSplit" : "ncclCommInitRank", err);
}

static PyObject *communicator_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {
        "origin",           "rank",     "size",           "color",      "min_ctas", "max_ctas",
        "cga_cluster_size", "net_name", "collnet_enable", "is_on_host", NULL};
    communicator *self = (communicator *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    mp_nccl_config config = mp_nccl_usual_config();
    PyObject *origin;
    int color = 0;
    self->comm.library = &self->library;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "Oii|i$iiisip:Communicator", keywords, &origin,
                                     &self->comm.rank, &self->comm.size, &color, &config.min_ctas,
                                     &config.max_ctas, &config.cga_cluster_size, &config.net_name,
                                     &config.collnet_enable, &self->is_on_host)) {
        Py_DECREF(self);
        return NULL;
    }
    mp_error err;
    mp_status status = mp_nccl_find(&self->library, &err);
    if (!status && (self->comm.rank < 0 || self->comm.rank >= self->comm.size || color < 0))
        status = mp_fail(&err, MP_INVALID,
                         "rank must be below size, and neither it nor color negative.");
    if (!status) status = open_from(self, origin, color, &config, &err);
    if (!status) return (PyObject *)self;
    Py_DECREF(self);
    return outcome(status, &err);
}

/* Appends the tensors of a tuple at `*next`, and notes their common type. */
static int take_buffers(const communicator *self, PyObject *tensors, mp_buffer **next, int *dtype) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tensors); i++) {
        mp_py_span span;
        PyObject *tensor = PyTuple_GET_ITEM(tensors, i);
        if (!(self->is_on_host ? mp_py_to_span : mp_py_to_cuda_span)(tensor, &span)) return 0;
        if (*dtype >= 0 && *dtype != (int)span.dtype) {
            const mp_error err = {"The tensors of one operation must have one dtype."};
            outcome(MP_INVALID, &err);
            return 0;
        }
        *dtype = (int)span.dtype;
        *(*next)++ = (mp_buffer){span.data, span.nbytes};
    }
    return 1;
}

/* All but the tensors, which are converted last. */
static int take_operation(const communicator *self, PyObject *given, mp_operation *op) {
    int kind, reduction;
    PyObject *inputs, *outputs;
    if (!mp_py_is_tuple(given, "an operation") ||
        !PyArg_ParseTuple(given, "iO!O!ii:run", &kind, &PyTuple_Type, &inputs, &PyTuple_Type,
                          &outputs, &reduction, &op->peer))
        return 0;
    if (PyTuple_GET_SIZE(inputs) > self->comm.size || PyTuple_GET_SIZE(outputs) > self->comm.size) {
        PyErr_SetString(PyExc_ValueError, "expected at most one tensor for each rank");
        return 0;
    }
    op->kind = (mp_kind)kind;
    op->reduction = (mp_reduction)reduction;
    op->input_count = (int)PyTuple_GET_SIZE(inputs);
    op->output_count = (int)PyTuple_GET_SIZE(outputs);
    return 1;
}

/* Of an operation that has been taken. `buffers` has room for twice the communicator's size. */
static int take_tensors(const communicator *self, PyObject *given, mp_buffer *buffers,
                        mp_operation *op) {
    int dtype = -1;
    op->inputs = buffers;
    op->outputs = buffers + op->input_count;
    if (!take_buffers(self, PyTuple_GET_ITEM(given, 1), &buffers, &dtype) ||
        !take_buffers(self, PyTuple_GET_ITEM(given, 2), &buffers, &dtype))
        return 0;
    op->dtype = dtype < 0 ? MP_OPAQUE : (mp_dtype)dtype;
    return 1;
}

static PyObject *run(PyObject *object, PyObject *args) {
    communicator *self = (communicator *)object;
    PyObject *given, *address;
    if (!PyArg_ParseTuple(args, "O!O:run", &PyTuple_Type, &given, &address)) return NULL;
    void *stream = PyLong_AsVoidPtr(address);
    if (PyErr_Occurred()) return NULL;
    const size_t count = (size_t)PyTuple_GET_SIZE(given), room = 2 * (size_t)self->comm.size;
    mp_operation *operations = PyMem_Calloc(count + 1, sizeof *operations);
    mp_buffer *buffers = PyMem_Calloc(count + 1, room * sizeof *buffers);
    int is_good = operations && buffers;
    if (!is_good) PyErr_NoMemory();
    for (size_t i = 0; i < count && is_good; i++)
        is_good = take_operation(self, PyTuple_GET_ITEM(given, i), &operations[i]);
    for (size_t i = 0; i < count && is_good; i++)
        is_good =
            take_tensors(self, PyTuple_GET_ITEM(given, i), buffers + i * room, &operations[i]);
    PyObject *result = NULL;
    if (is_good && is_open(self)) {
        const mp_nccl comm = self->comm;
        mp_error err;
        PyThreadState *thread = PyEval_SaveThread();
        mp_status status = mp_nccl_run(&comm, operations, (int)count, stream, &err);
        PyEval_RestoreThread(thread);
        result = outcome(status, &err);
    }
    PyMem_Free(buffers);
    PyMem_Free(operations);
    return result;
}

static PyObject *check(PyObject *object, PyObject *Py_UNUSED(args)) {
    const communicator *self = (communicator *)object;
    mp_error err;
    return outcome(self->comm.handle ? mp_nccl_health(&self->comm, &err) : MP_OK, &err);
}

static PyObject *end(communicator *self, int (*ending)(void *), const char *call) {
    void *handle = self->comm.handle;
    if (!handle) Py_RETURN_NONE;
    self->comm.handle = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    const int result = ending(handle);
    PyEval_RestoreThread(thread);
    mp_error err;
    return outcome(mp_nccl_check(&self->library, result, call, &err), &err);
}

static PyObject *destroy(PyObject *self, PyObject *Py_UNUSED(args)) {
    return end((communicator *)self, ((communicator *)self)->library.destroy, "ncclCommDestroy");
}

static PyObject *abort_work(PyObject *self, PyObject *Py_UNUSED(args)) {
    return end((communicator *)self, ((communicator *)self)->library.abort, "ncclCommAbort");
}

static PyMethodDef communicator_methods[] = {
    {"run", run, METH_VARARGS, "Queue operations on a stream, as one group."},
    {"check", check, METH_NOARGS, "Raise what has gone wrong in the background."},
    {"destroy", destroy, METH_NOARGS, "Close once all work is done."},
    {"abort", abort_work, METH_NOARGS, "Close now, and end the kernels that still wait."},
    {NULL, NULL, 0, NULL},
};

static PyTypeObject communicator_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "megapar._core.nccl.Communicator",
    .tp_doc = "An NCCL communicator on the thread's current device.",
    .tp_basicsize = sizeof(communicator),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = communicator_new,
    .tp_methods = communicator_methods,
};

static PyMethodDef methods[] = {
    {"version", version, METH_NOARGS, "Of the NCCL that torch has loaded."},
    {"unique_id", unique_id, METH_NOARGS, "What all ranks of a new communicator must be given."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "megapar._core.nccl",
    .m_doc = "NCCL, called from C.",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit_nccl(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &communicator_type) < 0) Py_CLEAR(module);
    return module;
}
