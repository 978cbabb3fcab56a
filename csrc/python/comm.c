/* megapar._core.comm: a communicator over tensors. The stub documents the interface. */
#include "python/binding.h"

#include "comm/comm.h"

/* A started request, and the tensors whose memory it uses. */
typedef struct flight {
    mp_request *request;
    PyObject *tensors;
    struct flight *next;
} flight;

typedef struct {
    PyObject ob_base;
    mp_comm *comm;
    flight *orphans; /* Unfinished when their Request was dropped. Guarded by the GIL. */
} Communicator;

typedef struct {
    PyObject ob_base;
    Communicator *owner;
    flight *flight;
} Request;

static PyObject *raise_status(mp_status status, const mp_error *err) {
    return mp_py_raise(status, err, status == MP_INVALID ? "ConfigError" : "CommError");
}

/* Runs the signal handlers, for a thread that has released the GIL. */
static bool handler_raised(void *thread) {
    PyEval_RestoreThread(thread);
    bool raised = PyErr_CheckSignals() < 0;
    (void)PyEval_SaveThread();
    return raised;
}

static mp_patience release_gil(double timeout_s) {
    return (mp_patience){timeout_s, handler_raised, PyEval_SaveThread()};
}

static void free_flight(flight *ended) {
    mp_request_free(ended->request);
    Py_DECREF(ended->tensors);
    PyMem_Free(ended);
}

/* Dropping a tensor can run any Python code, so the list is detached while it is walked. */
static void free_orphans(Communicator *self, bool unfinished_too) {
    flight *next = self->orphans;
    self->orphans = NULL;
    while (next) {
        flight *orphan = next;
        next = orphan->next;
        if (unfinished_too || mp_request_finished(orphan->request)) {
            free_flight(orphan);
        } else {
            orphan->next = self->orphans;
            self->orphans = orphan;
        }
    }
}

static void request_dealloc(PyObject *object) {
    Request *self = (Request *)object;
    if (mp_request_finished(self->flight->request)) {
        free_flight(self->flight);
    } else {
        self->flight->next = self->owner->orphans;
        self->owner->orphans = self->flight;
    }
    Py_DECREF(self->owner);
    PyObject_Free(self);
}

static PyObject *request_wait(PyObject *object, PyObject *timeout) {
    Request *self = (Request *)object;
    double timeout_s = PyFloat_AsDouble(timeout);
    if (PyErr_Occurred()) return NULL;
    mp_error err;
    mp_patience patience = release_gil(timeout_s);
    mp_status status = mp_comm_wait(self->owner->comm, self->flight->request, &patience, &err);
    PyEval_RestoreThread(patience.context);
    return status == MP_OK ? Py_NewRef(Py_None) : raise_status(status, &err);
}

static PyObject *request_poll(PyObject *object, PyObject *Py_UNUSED(unused)) {
    Request *self = (Request *)object;
    PyThreadState *thread = PyEval_SaveThread();
    bool finished = mp_comm_poll(self->owner->comm, self->flight->request);
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(finished);
}

static PyMethodDef request_methods[] = {
    {"wait", request_wait, METH_O, NULL},
    {"poll", request_poll, METH_NOARGS, NULL},
    {0},
};

static PyTypeObject RequestType = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "megapar._core.comm.Request",
    .tp_basicsize = sizeof(Request),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_dealloc = request_dealloc,
    .tp_methods = request_methods,
};

typedef struct {
    mp_operation operation;
    bool has_dtype;
    mp_buffer inputs[MP_COMM_MAX_RANKS], outputs[MP_COMM_MAX_RANKS];
} call;

/* Returns the number of tensors in the tuple, or -1 with an exception set. */
static int to_buffers(PyObject *tensors, call *parsed, mp_buffer *buffers) {
    Py_ssize_t count = PyTuple_GET_SIZE(tensors);
    if (count > MP_COMM_MAX_RANKS) {
        PyErr_Format(PyExc_ValueError, "expected at most one tensor for each rank, got %zd", count);
        return -1;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        mp_py_span span;
        if (!mp_py_to_span(PyTuple_GET_ITEM(tensors, i), &span)) return -1;
        if (parsed->has_dtype && span.dtype != parsed->operation.dtype) {
            mp_error err;
            mp_describe(&err, "The tensors of one operation must have one dtype, not %s and %s.",
                        mp_dtype_name(parsed->operation.dtype), mp_dtype_name(span.dtype));
            raise_status(MP_INVALID, &err);
            return -1;
        }
        parsed->has_dtype = true;
        parsed->operation.dtype = span.dtype;
        buffers[i] = (mp_buffer){span.data, span.nbytes};
    }
    return (int)count;
}

/* The tensors come in tuples, so that holding `args` keeps each of them alive. */
static bool parse_call(PyObject *args, call *parsed, double *timeout_s) {
    int kind, reduction, peer, tag;
    PyObject *inputs, *outputs;
    if (!PyArg_ParseTuple(args, timeout_s ? "iO!O!iiid" : "iO!O!iii", &kind, &PyTuple_Type, &inputs,
                          &PyTuple_Type, &outputs, &reduction, &peer, &tag, timeout_s))
        return false;
    mp_operation *operation = &parsed->operation;
    *operation = (mp_operation){.kind = (mp_kind)kind,
                                .dtype = MP_OPAQUE,
                                .reduction = (mp_reduction)reduction,
                                .peer = peer,
                                .tag = tag,
                                .inputs = parsed->inputs,
                                .outputs = outputs == inputs ? parsed->inputs : parsed->outputs};
    parsed->has_dtype = false;
    operation->input_count = to_buffers(inputs, parsed, parsed->inputs);
    if (operation->input_count < 0) return false;
    operation->output_count =
        outputs == inputs ? operation->input_count : to_buffers(outputs, parsed, parsed->outputs);
    return operation->output_count >= 0;
}

static PyObject *communicator_run(PyObject *object, PyObject *args) {
    Communicator *self = (Communicator *)object;
    call parsed;
    double timeout_s;
    mp_error err;
    free_orphans(self, false);
    if (!parse_call(args, &parsed, &timeout_s)) return NULL;
    mp_patience patience = release_gil(timeout_s);
    mp_status status = mp_comm_run(self->comm, &parsed.operation, &patience, &err);
    PyEval_RestoreThread(patience.context);
    return status == MP_OK ? Py_NewRef(Py_None) : raise_status(status, &err);
}

static PyObject *communicator_start(PyObject *object, PyObject *args) {
    Communicator *self = (Communicator *)object;
    call parsed;
    mp_error err;
    free_orphans(self, false);
    if (!parse_call(args, &parsed, NULL)) return NULL;
    flight *started = PyMem_Malloc(sizeof *started);
    if (!started) return PyErr_NoMemory();
    *started = (flight){.tensors = Py_NewRef(args)};

    PyThreadState *thread = PyEval_SaveThread();
    mp_status status = mp_comm_start(self->comm, &parsed.operation, &started->request, &err);
    bool finished = status != MP_OK || mp_request_finished(started->request);
    if (finished && status == MP_OK)
        status = mp_comm_wait(self->comm, started->request, &(mp_patience){0}, &err);
    PyEval_RestoreThread(thread);
    if (finished) {
        free_flight(started);
        return status == MP_OK ? Py_NewRef(Py_None) : raise_status(status, &err);
    }

    Request *request = PyObject_New(Request, &RequestType);
    if (!request) {
        started->next = self->orphans;
        self->orphans = started;
        return NULL;
    }
    request->owner = (Communicator *)Py_NewRef(object);
    request->flight = started;
    return (PyObject *)request;
}

static PyObject *communicator_close(PyObject *object, PyObject *Py_UNUSED(unused)) {
    Communicator *self = (Communicator *)object;
    PyThreadState *thread = PyEval_SaveThread();
    mp_comm_close(self->comm);
    PyEval_RestoreThread(thread);
    free_orphans(self, false);
    Py_RETURN_NONE;
}

static PyObject *communicator_address(PyObject *object, PyObject *Py_UNUSED(unused)) {
    return PyUnicode_FromString(mp_comm_address(((Communicator *)object)->comm));
}

static PyObject *communicator_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"rank", "names", "address", "spin_s", NULL};
    int names[MP_COMM_MAX_RANKS];
    mp_comm_options options = {.names = names};
    PyObject *given;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "iO!zd", keywords, &options.rank, &PyTuple_Type,
                                     &given, &options.address, &options.spin_s))
        return NULL;
    options.size = (int)Py_MIN(PyTuple_GET_SIZE(given), INT_MAX);
    for (int i = 0; i < Py_MIN(options.size, MP_COMM_MAX_RANKS); i++)
        if (!PyArg_Parse(PyTuple_GET_ITEM(given, i), "i", &names[i])) return NULL;

    Communicator *self = (Communicator *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    mp_error err;
    mp_status status = mp_comm_new(&options, &self->comm, &err);
    if (status == MP_OK) return (PyObject *)self;
    Py_DECREF(self);
    return raise_status(status, &err);
}

static void communicator_dealloc(PyObject *object) {
    Communicator *self = (Communicator *)object;
    mp_comm_free(self->comm);
    free_orphans(self, true);
    Py_TYPE(object)->tp_free(object);
}

static PyMethodDef communicator_methods[] = {
    {"run", communicator_run, METH_VARARGS, NULL},
    {"start", communicator_start, METH_VARARGS, NULL},
    {"address", communicator_address, METH_NOARGS, NULL},
    {"close", communicator_close, METH_NOARGS, NULL},
    {0},
};

static PyTypeObject CommunicatorType = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "megapar._core.comm.Communicator",
    .tp_basicsize = sizeof(Communicator),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = communicator_new,
    .tp_dealloc = communicator_dealloc,
    .tp_methods = communicator_methods,
};

static int add_constants(PyObject *module) {
    for (int kind = 0; kind < MP_KIND_COUNT; kind++) {
        char name[32] = {0};
        const char *lower = mp_kind_name((mp_kind)kind);
        for (size_t i = 0; lower[i]; i++)
            name[i] = (char)Py_TOUPPER(lower[i]);
        if (PyModule_AddIntConstant(module, name, kind) < 0) return -1;
    }
    for (int reduction = 0; reduction < MP_REDUCTION_COUNT; reduction++) {
        const char *name = mp_reduction_name((mp_reduction)reduction);
        if (PyModule_AddIntConstant(module, name, reduction) < 0) return -1;
    }
    return PyModule_AddIntConstant(module, "MAX_RANKS", MP_COMM_MAX_RANKS);
}

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "megapar._core.comm",
                                 .m_size = -1};

PyMODINIT_FUNC PyInit_comm(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &CommunicatorType) < 0 ||
                   PyModule_AddType(module, &RequestType) < 0 || add_constants(module) < 0))
        Py_CLEAR(module);
    return module;
}
