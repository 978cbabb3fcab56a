/* megapar._core.topology. A topology is cheap to build, so each call takes its sizes. */
#include "topology/topology.h"
#include "python/arrays.h"

static PyObject *refuse(mp_status status, const mp_error *err) {
    return mp_py_raise(status, err, "ConfigError");
}

/* An "O&" converter from the arguments of megapar.Topology, as a tuple, to an mp_topology. */
static int to_topology(PyObject *sizes, void *topology) {
    long long world, tp, pp, cp, ep, etp, instances, encoder_tp, encoder_pp;
    int pp_before_dp;
    if (!PyArg_Parse(sizes, "(LLLLLLpLLL)", &world, &tp, &pp, &cp, &ep, &etp, &pp_before_dp,
                     &instances, &encoder_tp, &encoder_pp))
        return 0;
    mp_parallel_sizes given = {world, tp,        pp,           cp,         ep,
                               etp,   instances, pp_before_dp, encoder_tp, encoder_pp};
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
    return PyLong_FromLongLong(family.rest.size);
}

static PyObject *groups_of(PyObject *Py_UNUSED(module), PyObject *args) {
    mp_topology topology;
    mp_family family;
    const char *name;
    long long rank;
    if (!PyArg_ParseTuple(args, "O&sL:groups_of", to_topology, &topology, &name, &rank) ||
        !find_family(&topology, name, &family))
        return NULL;
    mp_group_table table;
    mp_error err;
    mp_status status = mp_family_table_of(&family, rank, &table, &err);
    if (status) return refuse(status, &err);
    PyArrayObject *members = mp_py_new_table(table.count, table.size);
    if (members) mp_family_groups_of(&family, rank, PyArray_DATA(members));
    return (PyObject *)members;
}

static PyObject *groups(PyObject *Py_UNUSED(module), PyObject *args) {
    mp_topology topology;
    mp_family family;
    const char *name;
    if (!PyArg_ParseTuple(args, "O&s:groups", to_topology, &topology, &name) ||
        !find_family(&topology, name, &family))
        return NULL;
    PyArrayObject *apart = mp_py_new_table(family.apart.count, family.apart.size);
    PyArrayObject *rest = apart ? mp_py_new_table(family.rest.count, family.rest.size) : NULL;
    if (!rest) {
        Py_XDECREF(apart);
        return NULL;
    }
    PyThreadState *thread = PyEval_SaveThread();
    mp_family_groups(&family, PyArray_DATA(apart), PyArray_DATA(rest));
    PyEval_RestoreThread(thread);
    return Py_BuildValue("NN", apart, rest);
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

static PyObject *read_layout(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *text;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "y#:read_layout", &text, &length)) return NULL;
    PyArrayObject *layers = mp_py_new_table(MP_MOST_STAGES, MP_PY_VECTOR);
    if (!layers) return NULL;
    mp_stage_layout layout = {.layers = PyArray_DATA(layers)};
    size_t at = 0;
    mp_error err;
    mp_status status = mp_stage_layout_read(text, (size_t)length, &layout, &at, &err);
    if (!status)
        return Py_BuildValue("NL", mp_py_first_rows(layers, layout.stages),
                             (long long)layout.mtp_layers);
    Py_DECREF(layers);
    if (status != MP_INVALID) return refuse(status, &err);
    PyObject *fault = Py_BuildValue("sn", err.message, (Py_ssize_t)at);
    if (fault) PyErr_SetObject(PyExc_ValueError, fault);
    Py_XDECREF(fault);
    return NULL;
}

typedef struct {
    mp_dealing dealing;
    mp_stage_layout layout;
    PyArrayObject *layers; /* Owned: the memory of `layout`, or NULL. */
    int64_t chunks;
} checked_dealing;

/* Fills `out` from a tuple. The caller releases out->layers, whatever the result. */
static int check_dealing(PyObject *given, checked_dealing *out) {
    long long ranks, chunks, first, last;
    int embedding, loss, v;
    PyObject *layers;
    if (!mp_py_is_tuple(given, "a dealing") ||
        !PyArg_ParseTuple(given, "LLLLpppO", &ranks, &chunks, &first, &last, &embedding, &loss, &v,
                          &layers))
        return 0;
    out->dealing = (mp_dealing){ranks, chunks, first, last, embedding, loss, v, NULL};
    if (layers != Py_None) {
        out->layers = mp_py_copy_table(layers, "layout", NPY_INT64, MP_PY_VECTOR);
        if (!out->layers) return 0;
        out->layout = (mp_stage_layout){PyArray_SIZE(out->layers), PyArray_DATA(out->layers), 0};
        out->dealing.layout = &out->layout;
    }
    mp_error err;
    mp_status status = mp_dealing_chunks(&out->dealing, &out->chunks, &err);
    if (status) refuse(status, &err);
    return !status;
}

static PyObject *chunks(PyObject *Py_UNUSED(module), PyObject *given) {
    checked_dealing checked = {0};
    int valid = check_dealing(given, &checked);
    Py_XDECREF(checked.layers);
    return valid ? PyLong_FromLongLong(checked.chunks) : NULL;
}

static PyObject *deal(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *given;
    long long layers;
    double embedding_cost, head_cost;
    if (!PyArg_ParseTuple(args, "OLdd:deal", &given, &layers, &embedding_cost, &head_cost))
        return NULL;
    checked_dealing checked = {0};
    PyArrayObject *bounds = NULL;
    if (check_dealing(given, &checked))
        bounds = mp_py_new_table(checked.dealing.ranks * checked.chunks + 1, MP_PY_VECTOR);
    mp_layer_stack stack = {layers, embedding_cost, head_cost};
    mp_error err;
    mp_status status =
        bounds ? mp_deal_layers(&checked.dealing, &stack, PyArray_DATA(bounds), &err) : MP_OK;
    Py_XDECREF(checked.layers);
    if (!status) return (PyObject *)bounds;
    Py_DECREF(bounds);
    return refuse(status, &err);
}

static PyMethodDef methods[] = {
    {"size", size, METH_VARARGS, "The number of ranks in each group of a name."},
    {"groups_of", groups_of, METH_VARARGS, "One rank's groups of a name, one to a row."},
    {"groups", groups, METH_VARARGS,
     "Every group of a name: those of encoder ranks alone, and the rest."},
    {"coordinates", coordinates, METH_VARARGS, "A rank's position on each axis."},
    {"read_layout", read_layout, METH_VARARGS,
     "Each stage's decoder layers, and the MTP layers. Raises ValueError(reason, offset)."},
    {"chunks", chunks, METH_O, "Checks a dealing, and returns the chunks on each rank."},
    {"deal", deal, METH_VARARGS, "Where each stage's layers begin, and where the last one's end."},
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
