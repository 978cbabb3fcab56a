/* megapar._core.schedule. Passes, actions and costs cross as arrays with one struct to a row. */
#include "schedule/schedule.h"
#include "python/arrays.h"

enum { PASS_COLUMNS = 3, ACTION_COLUMNS = 4, COST_COLUMNS = 7, INTERVAL_COLUMNS = 2 };
_Static_assert(sizeof(mp_pass) == PASS_COLUMNS * sizeof(int64_t), "a pass is a row");
_Static_assert(sizeof(mp_action) == ACTION_COLUMNS * sizeof(int64_t), "an action is a row");
_Static_assert(sizeof(mp_cost) == COST_COLUMNS * sizeof(double), "a stage's costs are a row");
_Static_assert(sizeof(mp_interval) == INTERVAL_COLUMNS * sizeof(double), "an interval is a row");

static PyObject *refuse(mp_status status, const mp_error *err) {
    return mp_py_raise(status, err, "ConfigError");
}

/* An "O&" converter from (ranks, microbatches, chunks, is_v, phases) to an mp_pipeline. */
static int to_pipeline(PyObject *sizes, void *pipeline) {
    long long ranks, microbatches, chunks;
    int is_v, phases;
    if (!mp_py_is_tuple(sizes, "a pipeline")) return 0;
    if (!PyArg_ParseTuple(sizes, "LLLpi", &ranks, &microbatches, &chunks, &is_v, &phases)) return 0;
    *(mp_pipeline *)pipeline =
        (mp_pipeline){ranks, microbatches, chunks, is_v ? MP_V : MP_LOOP, (mp_phases)phases};
    mp_error err;
    mp_status status = mp_pipeline_check(pipeline, &err);
    if (status) refuse(status, &err);
    return !status;
}

static PyArrayObject *copy_rows(PyObject *object, const char *name, int type, int64_t rows,
                                int columns) {
    PyArrayObject *table = mp_py_copy_table(object, name, type, columns);
    if (!table || PyArray_DIM(table, 0) == rows) return table;
    Py_DECREF(table);
    PyErr_Format(PyExc_ValueError, "%s must have %lld rows", name, (long long)rows);
    return NULL;
}

static PyArrayObject *copy_orders(PyObject *orders, const mp_pipeline *p) {
    return copy_rows(orders, "orders", NPY_INT64, mp_pipeline_passes(p), PASS_COLUMNS);
}

static PyArrayObject *copy_costs(PyObject *costs, const mp_pipeline *p) {
    return copy_rows(costs, "costs", NPY_FLOAT64, p->ranks * p->chunks, COST_COLUMNS);
}

/* Where each rank's part of a table of `rows` rows starts, and where the last ends. */
static PyArrayObject *copy_starts(PyObject *object, const mp_pipeline *p, int64_t rows) {
    PyArrayObject *table = copy_rows(object, "starts", NPY_INT64, p->ranks + 1, MP_PY_VECTOR);
    if (!table) return NULL;
    const int64_t *starts = PyArray_DATA(table);
    bool sound = starts[0] == 0 && starts[p->ranks] == rows;
    for (int64_t rank = 0; rank < p->ranks; rank++)
        sound = sound && starts[rank] <= starts[rank + 1];
    if (sound) return table;
    Py_DECREF(table);
    PyErr_SetString(PyExc_ValueError, "starts must rise from 0 to the number of rows");
    return NULL;
}

static PyArrayObject *new_floats(int64_t rows, int64_t columns) {
    npy_intp shape[] = {(npy_intp)rows, (npy_intp)columns};
    return (PyArrayObject *)PyArray_SimpleNew(columns == MP_PY_VECTOR ? 1 : 2, shape, NPY_FLOAT64);
}

static PyObject *generators(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *all = PyDict_New();
    for (int i = 0; all && mp_generator_at(i); i++) {
        const mp_generator *g = mp_generator_at(i);
        const char *placement = g->any_placement ? NULL : g->placement == MP_V ? "v" : "loop";
        PyObject *facts = Py_BuildValue("iLzO", (int)g->phases, (long long)g->chunks, placement,
                                        g->grouped ? Py_True : Py_False);
        if (!facts || PyDict_SetItemString(all, g->name, facts) < 0) Py_CLEAR(all);
        Py_XDECREF(facts);
    }
    return all;
}

static PyObject *stage(PyObject *Py_UNUSED(module), PyObject *args) {
    mp_pipeline p;
    long long rank, chunk;
    if (!PyArg_ParseTuple(args, "O&LL:stage", to_pipeline, &p, &rank, &chunk)) return NULL;
    int64_t found = 0;
    mp_error err;
    mp_status status = mp_pipeline_stage(&p, rank, chunk, &found, &err);
    return status ? refuse(status, &err) : PyLong_FromLongLong(found);
}

static PyObject *generate(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    mp_pipeline p;
    long long group_size;
    if (!PyArg_ParseTuple(args, "sO&L:generate", &name, to_pipeline, &p, &group_size)) return NULL;
    PyArrayObject *orders = mp_py_new_table(mp_pipeline_passes(&p), PASS_COLUMNS);
    if (!orders) return NULL;
    mp_error err;
    mp_status status = mp_orders_generate(name, &p, group_size, PyArray_DATA(orders), &err);
    if (!status) return (PyObject *)orders;
    Py_DECREF(orders);
    return refuse(status, &err);
}

/* Either half of the verifier, by the width of a row. */
static PyObject *verify(PyObject *args, int columns) {
    mp_pipeline p;
    PyObject *given_rows, *given_starts, *result = NULL;
    if (!PyArg_ParseTuple(args, "O&OO:verify", to_pipeline, &p, &given_rows, &given_starts))
        return NULL;
    PyArrayObject *rows = mp_py_copy_table(given_rows, "rows", NPY_INT64, columns);
    PyArrayObject *starts = rows ? copy_starts(given_starts, &p, PyArray_DIM(rows, 0)) : NULL;
    if (starts) {
        mp_error err;
        PyThreadState *thread = PyEval_SaveThread();
        mp_status status =
            columns == PASS_COLUMNS
                ? mp_orders_verify(&p, PyArray_DATA(rows), PyArray_DATA(starts), &err)
                : mp_actions_verify(&p, PyArray_DATA(rows), PyArray_DATA(starts), &err);
        PyEval_RestoreThread(thread);
        result = status ? refuse(status, &err) : Py_NewRef(Py_None);
    }
    Py_XDECREF(starts);
    Py_XDECREF(rows);
    return result;
}

static PyObject *verify_orders(PyObject *Py_UNUSED(module), PyObject *args) {
    return verify(args, PASS_COLUMNS);
}

static PyObject *verify_actions(PyObject *Py_UNUSED(module), PyObject *args) {
    return verify(args, ACTION_COLUMNS);
}

static PyObject *simulate(PyObject *Py_UNUSED(module), PyObject *args) {
    mp_pipeline p;
    PyObject *given_orders, *given_costs, *result = NULL;
    if (!PyArg_ParseTuple(args, "O&OO:simulate", to_pipeline, &p, &given_orders, &given_costs))
        return NULL;
    PyArrayObject *orders = copy_orders(given_orders, &p);
    PyArrayObject *costs = orders ? copy_costs(given_costs, &p) : NULL;
    PyArrayObject *times = costs ? new_floats(mp_pipeline_passes(&p), INTERVAL_COLUMNS) : NULL;
    PyArrayObject *peaks = times ? new_floats(p.ranks, MP_PY_VECTOR) : NULL;
    if (peaks) {
        mp_error err;
        PyThreadState *thread = PyEval_SaveThread();
        mp_status status = mp_orders_simulate(&p, PyArray_DATA(orders), PyArray_DATA(costs),
                                              PyArray_DATA(times), PyArray_DATA(peaks), &err);
        PyEval_RestoreThread(thread);
        result = status ? refuse(status, &err) : PyTuple_Pack(2, times, peaks);
    }
    Py_XDECREF(peaks);
    Py_XDECREF(times);
    Py_XDECREF(costs);
    Py_XDECREF(orders);
    return result;
}

static PyObject *search(PyObject *Py_UNUSED(module), PyObject *args) {
    mp_pipeline p;
    PyObject *given_costs, *given_limits, *result = NULL;
    if (!PyArg_ParseTuple(args, "O&OO:search", to_pipeline, &p, &given_costs, &given_limits))
        return NULL;
    PyArrayObject *costs = copy_costs(given_costs, &p);
    PyArrayObject *limits =
        costs ? copy_rows(given_limits, "limits", NPY_FLOAT64, p.ranks, MP_PY_VECTOR) : NULL;
    PyArrayObject *orders = limits ? mp_py_new_table(mp_pipeline_passes(&p), PASS_COLUMNS) : NULL;
    if (orders) {
        double makespan = 0;
        mp_error err;
        PyThreadState *thread = PyEval_SaveThread();
        mp_status status = mp_orders_search(&p, PyArray_DATA(costs), PyArray_DATA(limits),
                                            PyArray_DATA(orders), &makespan, &err);
        PyEval_RestoreThread(thread);
        result = status ? refuse(status, &err) : Py_BuildValue("dO", makespan, orders);
    }
    Py_XDECREF(orders);
    Py_XDECREF(limits);
    Py_XDECREF(costs);
    return result;
}

static PyObject *lower(PyObject *Py_UNUSED(module), PyObject *args) {
    mp_pipeline p;
    PyObject *given_orders, *given_costs, *result = NULL;
    if (!PyArg_ParseTuple(args, "O&OO:lower", to_pipeline, &p, &given_orders, &given_costs))
        return NULL;
    PyArrayObject *orders = copy_orders(given_orders, &p);
    PyArrayObject *costs = orders ? copy_costs(given_costs, &p) : NULL;
    PyArrayObject *actions =
        costs ? mp_py_new_table(mp_pipeline_actions(&p), ACTION_COLUMNS) : NULL;
    PyArrayObject *starts = actions ? mp_py_new_table(p.ranks + 1, MP_PY_VECTOR) : NULL;
    if (starts) {
        mp_error err;
        PyThreadState *thread = PyEval_SaveThread();
        mp_status status = mp_orders_lower(&p, PyArray_DATA(orders), PyArray_DATA(costs),
                                           PyArray_DATA(actions), PyArray_DATA(starts), &err);
        PyEval_RestoreThread(thread);
        result = status ? refuse(status, &err) : PyTuple_Pack(2, actions, starts);
    }
    Py_XDECREF(starts);
    Py_XDECREF(actions);
    Py_XDECREF(costs);
    Py_XDECREF(orders);
    return result;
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
            mp_actions_run(PyArray_DATA(list), PyArray_DIM(list, 0), call_handler, handlers, &err);
        result = status ? refuse(status, &err) : Py_NewRef(Py_None);
    }
    Py_XDECREF(handlers);
    Py_XDECREF(list);
    return result;
}

static PyMethodDef methods[] = {
    {"generators", generators, METH_NOARGS, "What each named schedule needs."},
    {"stage", stage, METH_VARARGS, "The position in the model of a rank's chunk."},
    {"generate", generate, METH_VARARGS, "All ranks' rows of (kind, chunk, microbatch)."},
    {"verify_orders", verify_orders, METH_VARARGS, "Raise unless the passes can all run."},
    {"simulate", simulate, METH_VARARGS, "Each pass's start and end, and each rank's peak memory."},
    {"search", search, METH_VARARGS, "The fastest orders found within each rank's memory limit."},
    {"lower", lower, METH_VARARGS, "Rows of (kind, chunk, microbatch, peer), and ranks' starts."},
    {"verify_actions", verify_actions, METH_VARARGS, "Raise unless the actions can all run."},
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
        [MP_WEIGHT] = "WEIGHT",
    };
    import_array();
    PyObject *module = PyModule_Create(&definition);
    for (int kind = 0; module && kind < MP_ACTION_KINDS; kind++)
        if (PyModule_AddIntConstant(module, KINDS[kind], kind) < 0) Py_CLEAR(module);
    return module;
}
