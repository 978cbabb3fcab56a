/* megapar._core.checkpoint: the binding of csrc/checkpoint. checkpoint.pyi documents it. */
#include "python/checkpoint.h"

#include "base/system.h"

/* ---- Values ---- */

PyObject *mp_py_checkpoint_error(mp_status status, const mp_error *err) {
    return mp_py_raise(status, err, "CheckpointError");
}

PyObject *mp_py_give_bytes(mp_status status, mp_bytes *bytes, const mp_error *err) {
    PyObject *result =
        status == MP_OK ? PyBytes_FromStringAndSize((char *)bytes->data, (Py_ssize_t)bytes->nbytes)
                        : mp_py_checkpoint_error(status, err);
    free(bytes->data);
    return result;
}

int mp_py_to_dims(PyObject *tuple, void *address) {
    mp_py_dims *out = address;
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

bool mp_py_make_box(int ndim, const mp_py_dims *offset, const mp_py_dims *shape, mp_range *box) {
    bool valid = offset->ndim == ndim && shape->ndim == ndim;
    for (int axis = 0; valid && axis < ndim; axis++) {
        box[axis].start = offset->at[axis];
        valid = !__builtin_add_overflow(offset->at[axis], shape->at[axis], &box[axis].stop);
    }
    if (!valid) PyErr_SetString(PyExc_ValueError, "the offset and shape do not describe a box");
    return valid;
}

bool mp_py_to_piece(PyObject *tuple, mp_py_piece *piece) {
    mp_tensor *tensor = &piece->tensor;
    mp_py_dims offset = {.ndim = -1}, shape = {.ndim = -1};
    long long itemsize;
    piece->number = 0;
    if (!mp_py_is_tuple(tuple, "a piece")) return false;
    if (!PyArg_ParseTuple(tuple, "ssLO&|O&O&L:piece", &tensor->key, &tensor->dtype, &itemsize,
                          mp_py_to_dims, &piece->global_shape, mp_py_to_dims, &offset,
                          mp_py_to_dims, &shape, &piece->number))
        return false;
    tensor->itemsize = itemsize;
    tensor->ndim = piece->global_shape.ndim;
    tensor->shape = piece->global_shape.at;
    piece->box = offset.ndim < 0 ? NULL : piece->room;
    return !piece->box || mp_py_make_box(tensor->ndim, &offset, &shape, piece->room);
}

bool mp_py_borrow_target(PyObject *object, Py_buffer *out) {
    if (PyObject_GetBuffer(object, out, PyBUF_WRITABLE | PyBUF_FORMAT) < 0) return false;
    if (!out->format || !strchr(out->format, 'O')) return true;
    PyBuffer_Release(out);
    PyErr_SetString(PyExc_TypeError, "expected a buffer of numbers, not of objects");
    return false;
}

/* Tuples and bytes never change, so after this check they can be read without the GIL. */
static bool are_bytes(PyObject *tuple) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); i++) {
        if (PyBytes_Check(PyTuple_GET_ITEM(tuple, i))) continue;
        PyErr_Format(PyExc_TypeError, "item %zd is not bytes", i);
        return false;
    }
    return true;
}

/* ---- Functions ---- */

static PyObject *holdings(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *pieces;
    if (!PyArg_ParseTuple(args, "O!:holdings", &PyTuple_Type, &pieces)) return NULL;
    mp_error err;
    mp_bytes out = {0};
    mp_status status = MP_OK;
    for (Py_ssize_t i = 0; status == MP_OK && i < PyTuple_GET_SIZE(pieces); i++) {
        mp_py_piece piece;
        if (!mp_py_to_piece(PyTuple_GET_ITEM(pieces, i), &piece))
            status = MP_ABORTED;
        else if (!piece.box || piece.number < MP_MAIN || piece.number > MP_BYSTANDER)
            status = mp_fail(&err, MP_INVALID, "a piece that is held needs a box and a role");
        else
            mp_holdings_add(&out, &piece.tensor, piece.box, (mp_role)piece.number);
    }
    return mp_py_give_bytes(out.failed ? MP_NO_MEMORY : status, &out, &err);
}

static mp_status add_ranks(mp_plan *made, PyObject *lists, const char *teams, mp_error *err) {
    mp_status status = made ? MP_OK : MP_NO_MEMORY;
    for (Py_ssize_t i = 0; status == MP_OK && i < PyTuple_GET_SIZE(lists); i++) {
        PyObject *list = PyTuple_GET_ITEM(lists, i);
        int64_t team;
        memcpy(&team, teams + (size_t)i * sizeof team, sizeof team);
        status = mp_plan_add_rank(made, team, PyBytes_AS_STRING(list), (size_t)Py_SIZE(list), err);
    }
    return status;
}

static PyObject *plan(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *lists;
    const char *teams;
    Py_ssize_t nbytes;
    int must_tile;
    if (!PyArg_ParseTuple(args, "O!y#p:plan", &PyTuple_Type, &lists, &teams, &nbytes, &must_tile) ||
        !are_bytes(lists))
        return NULL;
    if (nbytes != PyTuple_GET_SIZE(lists) * (Py_ssize_t)sizeof(int64_t))
        return PyErr_Format(PyExc_ValueError, "there must be one team for each rank");
    mp_error err;
    const mp_task *tasks = NULL;
    size_t count = 0;
    PyThreadState *thread = PyEval_SaveThread();
    mp_plan *made = mp_plan_new(must_tile);
    mp_status status = add_ranks(made, lists, teams, &err);
    if (status == MP_OK) status = mp_plan_finish(made, &tasks, &count, &err);
    PyEval_RestoreThread(thread);
    PyObject *result =
        status == MP_OK
            ? PyBytes_FromStringAndSize((const char *)tasks, (Py_ssize_t)(count * sizeof *tasks))
            : mp_py_checkpoint_error(status, &err);
    mp_plan_free(made);
    return result;
}

static PyObject *merge(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *parts;
    if (!PyArg_ParseTuple(args, "O!:merge", &PyTuple_Type, &parts) || !are_bytes(parts))
        return NULL;
    mp_error err;
    mp_bytes index = {0};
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
    return mp_py_give_bytes(status, &index, &err);
}

static PyObject *copy(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer to;
    mp_py_span from;
    Py_ssize_t threads;
    PyObject *target, *tensor;
    if (!PyArg_ParseTuple(args, "OOn:copy", &target, &tensor, &threads) ||
        !mp_py_borrow_target(target, &to))
        return NULL;
    if (!mp_py_to_span(tensor, &from)) {
        PyBuffer_Release(&to);
        return NULL;
    }
    bool fits = (size_t)to.len == from.nbytes;
    PyThreadState *thread = PyEval_SaveThread();
    if (fits) mp_copy(to.buf, from.data, from.nbytes, (size_t)threads);
    PyEval_RestoreThread(thread);
    PyBuffer_Release(&to);
    return fits ? Py_NewRef(Py_None) : PyErr_Format(PyExc_ValueError, "the sizes differ");
}

static PyObject *exchange(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *first, *second;
    if (!PyArg_ParseTuple(args, "yy:exchange", &first, &second)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool is_swapped = mp_swap_paths(first, second);
    PyEval_RestoreThread(thread);
    return is_swapped ? Py_NewRef(Py_None) : PyErr_SetFromErrno(PyExc_OSError);
}

static PyMethodDef functions[] = {
    {"holdings", holdings, METH_VARARGS, NULL},
    {"plan", plan, METH_VARARGS, NULL},
    {"write", mp_py_write, METH_VARARGS, NULL},
    {"merge", merge, METH_VARARGS, NULL},
    {"copy", copy, METH_VARARGS, NULL},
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
    if (module && (PyModule_AddType(module, &mp_py_reader_type) < 0 ||
                   PyModule_AddIntConstant(module, "ON_LINUX", MP_ON_LINUX) < 0 ||
                   PyModule_AddIntConstant(module, "MAIN", MP_MAIN) < 0 ||
                   PyModule_AddIntConstant(module, "REPLICA", MP_REPLICA) < 0 ||
                   PyModule_AddIntConstant(module, "BYSTANDER", MP_BYSTANDER) < 0))
        Py_CLEAR(module);
    return module;
}
