/* megapar._core.plan. A job comes in as one dict, and each estimate goes out as one. */
#include "python/binding.h"

#include <stddef.h>

#include "plan/plan.h"

enum { MOST_ESTIMATES = 1000 };

typedef struct {
    const char *key;
    enum { WHOLE, REAL, FLAG } kind;
    size_t offset;
} field;

#define KIND(member) _Generic(((mp_job *)0)->member, int64_t: WHOLE, double: REAL, bool: FLAG)
/* NOLINTNEXTLINE(bugprone-macro-parentheses): these are names of members. */
#define FIELD(owner, member) {#member, KIND(owner member), offsetof(mp_job, owner member)}
#define MODEL(member) FIELD(model., member)
#define HARDWARE(member) FIELD(hardware., member)
#define FIXED(member) FIELD(fixed., member)

/* clang-format off */
static const field FIELDS[] = {
    FIELD(, gpus), FIELD(, global_batch),
    MODEL(num_layers), MODEL(hidden_size), MODEL(ffn_hidden_size), MODEL(seq_length),
    MODEL(vocab_size), MODEL(num_attention_heads), MODEL(num_query_groups), MODEL(kv_channels),
    MODEL(is_gated), MODEL(is_tied), MODEL(has_rotary), MODEL(has_hidden_dropout),
    MODEL(has_attention_dropout), MODEL(num_moe_experts), MODEL(moe_router_topk),
    MODEL(moe_ffn_hidden_size), MODEL(moe_shared_size), MODEL(dispatches_all_to_all),
    MODEL(cp_shares_heads), MODEL(cp_inner_size), MODEL(cp_size),
    HARDWARE(gpus_per_node), HARDWARE(memory_nbytes), HARDWARE(reserved_nbytes),
    HARDWARE(element_nbytes), HARDWARE(matmul_rate), HARDWARE(attention_rate),
    HARDWARE(matmul_half_size), HARDWARE(memory_rate), HARDWARE(layer_seconds),
    HARDWARE(node.rate), HARDWARE(node.latency), HARDWARE(network.rate), HARDWARE(network.latency),
    HARDWARE(dropout_seconds), HARDWARE(overlaps), HARDWARE(fuses_dropout),
    FIXED(tp), FIXED(pp), FIXED(cp), FIXED(ep), FIXED(etp), FIXED(sequence_parallel),
    FIXED(micro_batch), FIXED(recompute), FIXED(sharding), FIXED(schedule), FIXED(chunks),
};
/* clang-format on */

static bool read_field(PyObject *given, const field *f, mp_job *job) {
    PyObject *value = PyMapping_GetItemString(given, f->key);
    if (!value) return false;
    void *target = (char *)job + f->offset;
    int overflows = 0;
    if (f->kind == WHOLE) *(int64_t *)target = PyLong_AsLongLongAndOverflow(value, &overflows);
    if (f->kind == REAL) *(double *)target = PyFloat_AsDouble(value);
    if (f->kind == FLAG) *(bool *)target = PyObject_IsTrue(value) > 0;
    Py_DECREF(value);
    if (overflows) {
        mp_error err;
        mp_py_raise(
            mp_fail(&err, MP_INVALID, "%s is far too large: it has over 18 digits.", f->key), &err,
            "ConfigError");
    }
    return !PyErr_Occurred();
}

static PyObject *tuple_of(const double *values, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *value = PyFloat_FromDouble(values[i]);
        if (!value || PyTuple_SetItem(tuple, i, value) < 0) Py_CLEAR(tuple);
    }
    return tuple;
}

#define ITEM(owner, member) #member, (long long)(owner).member

static PyObject *dict_of(const mp_estimate *e) {
    const mp_layout l = e->layout;
    return Py_BuildValue("{sLsLsLsLsLsLsLsLsLsLsLsLsLsNsN}", ITEM(l, tp), ITEM(l, pp), ITEM(l, cp),
                         ITEM(l, ep), ITEM(l, etp), ITEM(l, sequence_parallel),
                         ITEM(l, micro_batch), ITEM(l, recompute), ITEM(l, sharding),
                         ITEM(l, schedule), ITEM(l, chunks), ITEM(*e, dp), ITEM(*e, zero3_size),
                         "seconds", tuple_of(e->seconds, MP_TIME_KINDS), "nbytes",
                         tuple_of(e->nbytes, MP_MEMORY_KINDS));
}

static PyObject *results_of(const mp_estimate *best, const mp_findings *found) {
    PyObject *list = PyList_New((Py_ssize_t)found->count);
    for (Py_ssize_t i = 0; list && i < found->count; i++) {
        PyObject *estimate = dict_of(&best[i]);
        if (!estimate || PyList_SetItem(list, i, estimate) < 0) Py_CLEAR(list);
    }
    return Py_BuildValue("NLdd", list, (long long)found->fewest_replicas, found->parameters,
                         found->flops_per_token);
}

/* Lets Ctrl-C through. `context` is where this thread's state is kept while it lacks the GIL. */
static bool has_no_signal(void *context) {
    PyThreadState **thread = context;
    PyEval_RestoreThread(*thread);
    const bool is_quiet = PyErr_CheckSignals() == 0;
    *thread = PyEval_SaveThread();
    return is_quiet;
}

static PyObject *search(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *given;
    const char *sparse;
    Py_ssize_t sparse_count, room;
    int goal;
    if (!PyArg_ParseTuple(args, "Oy#in:search", &given, &sparse, &sparse_count, &goal, &room))
        return NULL;
    mp_job job = {0};
    for (size_t i = 0; i < sizeof FIELDS / sizeof *FIELDS; i++)
        if (!read_field(given, &FIELDS[i], &job)) return NULL;
    for (Py_ssize_t i = 0; i < sparse_count && i < MP_PLAN_MOST_LAYERS; i++)
        job.model.is_sparse[i] = sparse[i];
    if (goal < MP_FASTEST || goal > MP_SMALLEST)
        return PyErr_Format(PyExc_ValueError, "there is no goal %d", goal);
    if (room < 1 || room > MOST_ESTIMATES)
        return PyErr_Format(PyExc_ValueError, "room must be from 1 to %d", MOST_ESTIMATES);
    mp_estimate *best = PyMem_Calloc((size_t)room, sizeof *best);
    if (!best) return PyErr_NoMemory();
    mp_findings found;
    mp_error err;
    PyThreadState *thread = PyEval_SaveThread();
    job.may_go_on = has_no_signal, job.context = (void *)&thread;
    const mp_status status = mp_plan_search(&job, (mp_goal)goal, best, room, &found, &err);
    PyEval_RestoreThread(thread);
    PyObject *results =
        status ? mp_py_raise(status, &err, "ConfigError") : results_of(best, &found);
    PyMem_Free(best);
    return results;
}

static PyMethodDef methods[] = {{"search", search, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "megapar._core.plan",
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit_plan(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntConstant(module, "OPEN", MP_OPEN) < 0 ||
                   PyModule_AddIntConstant(module, "FASTEST", MP_FASTEST) < 0 ||
                   PyModule_AddIntConstant(module, "ANY_FIT", MP_ANY_FIT) < 0 ||
                   PyModule_AddIntConstant(module, "SMALLEST", MP_SMALLEST) < 0 ||

                   PyModule_AddIntConstant(module, "MOST_LAYERS", MP_PLAN_MOST_LAYERS) < 0 ||
                   PyModule_AddIntConstant(module, "MOST_GPUS", MP_PLAN_MOST_GPUS) < 0 ||
                   PyModule_AddIntConstant(module, "MOST_ESTIMATES", MOST_ESTIMATES) < 0))
        Py_CLEAR(module);
    return module;
}
