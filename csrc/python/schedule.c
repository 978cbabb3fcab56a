/* megapar._core.schedule. A list of actions crosses as an int64 array, one action to a row. */
#include "schedule/schedule.h"
#include "python/arrays.h"

enum { ACTION_COLUMNS = 4 };
_Static_assert(sizeof(mp_action) == ACTION_COLUMNS * sizeof(int64_t), "an action is a row");

static PyObject *refuse(mp_status status, const mp_error *err) {
    return mp_py_raise(status, err, "ConfigError");
}

/* An "O&" converter from (name, ranks, microbatches, chunks) to an mp_schedule. */
static int to_schedule(PyObject *plan, void *schedule) {
    const char *name;
    long long ranks, microbatches, chunks;
    if (!PyTuple_Check(plan)) {
        PyErr_SetString(PyExc_TypeError, "expected (name, ranks, microbatches, chunks)");
        return 0;
    }
    if (!PyArg_ParseTuple(plan, "sLLL", &name, &ranks, &microbatches, &chunks)) return 0;
    mp_error err;
    mp_status status = mp_schedule_init(name, ranks, microbatches, chunks, schedule, &err);
    if (status) refuse(status, &err);
    return !status;
}

static PyObject *names(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *all = PyTuple_New(MP_SCHEDULE_KINDS);
    for (int kind = 0; all && kind < MP_SCHEDULE_KINDS; kind++) {
        PyObject *name = PyUnicode_FromString(mp_schedule_name((mp_schedule_kind)kind));
        if (!name || PyTuple_SetItem(all, kind, name) < 0) Py_CLEAR(all);
    }
    return all;
}

static PyObject *stage(PyObject *Py_UNUSED(module), PyObject *args) {
    mp_schedule schedule;
    long long rank, chunk;
    if (!PyArg_ParseTuple(args, "O&LL:stage", to_schedule, &schedule, &rank, &chunk)) return NULL;
    int64_t found = 0;
    mp_error err;
    mp_status status = mp_schedule_stage(&schedule, rank, chunk, &found, &err);
    return status ? refuse(status, &err) : PyLong_FromLongLong(found);
}

static PyObject *actions(PyObject *Py_UNUSED(module), PyObject *args) {
    mp_schedule schedule;
    long long rank;
    if (!PyArg_ParseTuple(args, "O&L:actions", to_schedule, &schedule, &rank)) return NULL;
    PyArrayObject *list = mp_py_new_table(mp_schedule_capacity(&schedule), ACTION_COLUMNS);
    if (!list) return NULL;
    int64_t count = 0;
    mp_error err;
    mp_status status = mp_schedule_actions(&schedule, rank, PyArray_DATA(list), &count, &err);
    if (!status) return mp_py_first_rows(list, count);
    Py_DECREF(list);
    return refuse(status, &err);
}

/* All handlers are checked first: a rank that stops half way leaves its peers waiting. */
static PyObject *handlers_by_kind(PyObject *sequence) {
    PyObject *handlers = PySequence_Tuple(sequence);
    if (!handlers) return NULL;
    bool usable = PyTuple_Size(handlers) == MP_ACTION_KINDS;
    for (int kind = 0; usable && kind < MP_ACTION_KINDS; kind++)
        usable = PyCallable_Check(PyTuple_GetItem(handlers, kind));
    if (usable) return handlers;
    Py_DECREF(handlers);
    return PyErr_Format(PyExc_TypeError,
                        "handlers must be %d callables, one for each kind of action",
                        MP_ACTION_KINDS);
}

static bool call_handler(void *handlers, const mp_action *action) {
    PyObject *result = PyObject_CallFunction(
        PyTuple_GetItem(handlers, (Py_ssize_t)action->kind), "LLL", (long long)action->chunk,
        (long long)action->microbatch, (long long)action->peer);
    Py_XDECREF(result);
    return result != NULL;
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *rows, *sequence, *result = NULL;
    if (!PyArg_ParseTuple(args, "OO:run", &rows, &sequence)) return NULL;
    PyArrayObject *list = mp_py_copy_table(rows, "actions", NPY_INT64, ACTION_COLUMNS);
    PyObject *handlers = list ? handlers_by_kind(sequence) : NULL;
    if (handlers) {
        mp_error err;
        mp_status status =
            mp_schedule_run(PyArray_DATA(list), PyArray_DIM(list, 0), call_handler, handlers, &err);
        result = status ? refuse(status, &err) : Py_NewRef(Py_None);
    }
    Py_XDECREF(handlers);
    Py_XDECREF(list);
    return result;
}

static PyMethodDef methods[] = {
    {"names", names, METH_NOARGS, "The names of the schedules."},
    {"stage", stage, METH_VARARGS, "The position in the model of a rank's chunk."},
    {"actions", actions, METH_VARARGS, "A rank's rows of (kind, chunk, microbatch, peer)."},
    {"run", run, METH_VARARGS, "Call handlers[kind](chunk, microbatch, peer) for each row."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "megapar._core.schedule",
    .m_doc = "Pipeline schedules as lists of actions, and the loop that runs them.",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit_schedule(void) {
    static const char *const KINDS[MP_ACTION_KINDS] = {
        [MP_FORWARD] = "FORWARD",
        [MP_BACKWARD] = "BACKWARD",
        [MP_SEND_FORWARD] = "SEND_FORWARD",
        [MP_RECV_FORWARD] = "RECV_FORWARD",
        [MP_SEND_BACKWARD] = "SEND_BACKWARD",
        [MP_RECV_BACKWARD] = "RECV_BACKWARD",
    };
    import_array();
    PyObject *module = PyModule_Create(&definition);
    for (int kind = 0; module && kind < MP_ACTION_KINDS; kind++)
        if (PyModule_AddIntConstant(module, KINDS[kind], kind) < 0) Py_CLEAR(module);
    return module;
}
