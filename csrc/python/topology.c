/* megapar._core.topology. A topology is cheap to build, so each call takes its sizes. */
#include "topology/topology.h"
#include "python/arrays.h"

static PyObject *refuse(mp_status status, const mp_error *err) {
    return mp_py_raise(status, err, "ConfigError");
}

/* An "O&" converter from the arguments of megapar.Topology, as a tuple, to an mp_topology. */
static int to_topology(PyObject *sizes, void *topology) {
    long long world, tp, pp, cp, ep, etp, instances;
    int pp_before_dp;
    if (!PyArg_Parse(sizes, "(LLLLLLpL)", &world, &tp, &pp, &cp, &ep, &etp, &pp_before_dp,
                     &instances))
        return 0;
    mp_parallel_sizes given = {world, tp, pp, cp, ep, etp, instances, pp_before_dp};
    mp_error err;
    mp_status status = mp_topology_init(&given, topology, &err);
    if (status) refuse(status, &err);
    return !status;
}

static int find_family(const mp_topology *topology, const char *name, mp_family *family) {
    mp_error err;
    mp_status status = mp_topology_family(topology, name, family, &err);
    if (status) refuse(status, &err);
    return !status;
}

static PyObject *size(PyObject *Py_UNUSED(module), PyObject *args) {
    mp_topology topology;
    mp_family family;
    const char *name;
    if (!PyArg_ParseTuple(args, "O&s:size", to_topology, &topology, &name) ||
        !find_family(&topology, name, &family))
        return NULL;
    return PyLong_FromLongLong(family.size);
}

static PyObject *group(PyObject *Py_UNUSED(module), PyObject *args) {
    mp_topology topology;
    mp_family family;
    const char *name;
    long long rank;
    if (!PyArg_ParseTuple(args, "O&sL:group", to_topology, &topology, &name, &rank) ||
        !find_family(&topology, name, &family))
        return NULL;
    PyArrayObject *members = mp_py_new_table(family.size, MP_PY_VECTOR);
    if (!members) return NULL;
    int64_t count = 0;
    mp_error err;
    mp_status status = mp_family_group(&family, rank, PyArray_DATA(members), &count, &err);
    if (!status) return mp_py_first_rows(members, count);
    Py_DECREF(members);
    return refuse(status, &err);
}

static PyObject *groups(PyObject *Py_UNUSED(module), PyObject *args) {
    mp_topology topology;
    mp_family family;
    const char *name;
    if (!PyArg_ParseTuple(args, "O&s:groups", to_topology, &topology, &name) ||
        !find_family(&topology, name, &family))
        return NULL;
    PyArrayObject *members = mp_py_new_table(family.count, family.size);
    if (!members) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    mp_family_groups(&family, PyArray_DATA(members));
    PyEval_RestoreThread(thread);
    return (PyObject *)members;
}

static PyObject *coordinates(PyObject *Py_UNUSED(module), PyObject *args) {
    mp_topology topology;
    long long rank;
    if (!PyArg_ParseTuple(args, "O&L:coordinates", to_topology, &topology, &rank)) return NULL;
    int64_t found[MP_AXIS_COUNT];
    mp_error err;
    mp_status status = mp_topology_coordinates(&topology, rank, found, &err);
    if (status) return refuse(status, &err);
    PyObject *by_name = PyDict_New();
    for (int axis = 0; by_name && axis < MP_AXIS_COUNT; axis++) {
        PyObject *value = PyLong_FromLongLong(found[axis]);
        if (!value || PyDict_SetItemString(by_name, mp_axis_name((mp_axis)axis), value) < 0)
            Py_CLEAR(by_name);
        Py_XDECREF(value);
    }
    return by_name;
}

static PyObject *stage_bounds(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"num_layers", "stages", NULL};
    long long layers, stages;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "LL:stage_bounds", keywords, &layers, &stages))
        return NULL;
    mp_error err;
    mp_status status = mp_stage_bounds(layers, stages, NULL, &err);
    if (status) return refuse(status, &err);
    PyArrayObject *bounds = mp_py_new_table(stages + 1, MP_PY_VECTOR);
    if (bounds) (void)mp_stage_bounds(layers, stages, PyArray_DATA(bounds), NULL);
    return (PyObject *)bounds;
}

static PyMethodDef methods[] = {
    {"size", size, METH_VARARGS, "The number of ranks in each group of a name."},
    {"group", group, METH_VARARGS, "One rank's group of a name."},
    {"groups", groups, METH_VARARGS, "Every group of a name, one to a row."},
    {"coordinates", coordinates, METH_VARARGS, "A rank's position on each axis."},
    {"stage_bounds", (PyCFunction)(void (*)(void))stage_bounds, METH_VARARGS | METH_KEYWORDS,
     "Where each pipeline stage's layers begin, and where the last one's end."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "megapar._core.topology",
    .m_doc = "Rank grids, groups and layer placement.",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit_topology(void) {
    import_array();
    return PyModule_Create(&definition);
}
