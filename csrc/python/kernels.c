/* megapar._core.kernels. Tensors cross as spans, and tables as arrays with a struct to a row. */
#include "python/arrays.h"

#include <string.h>

#include "kernels/kernels.h"
#include "kernels/permute.h"
#include "python/kernels.h"

enum { RANGE_COLUMNS = 2, SEGMENT_COLUMNS = 3, HYPER_COLUMNS = 8 };
_Static_assert(sizeof(mp_range) == RANGE_COLUMNS * sizeof(int64_t), "a range is a row");
_Static_assert(sizeof(mp_step_segment) == SEGMENT_COLUMNS * sizeof(int64_t), "a segment is a row");
_Static_assert(sizeof(mp_hyper) == HYPER_COLUMNS * sizeof(double),
               "a segment's settings are a row");

int mp_py_note_required(PyObject *tensor, void *buffer) {
    if (tensor != Py_None) return mp_py_note(tensor, buffer);
    PyErr_SetString(PyExc_TypeError, "expected a tensor, got None");
    return 0;
}

int mp_py_find_isa(const char *name, mp_isa *out) {
    for (int isa = 0; isa < MP_ISA_COUNT; isa++) {
        *out = (mp_isa)isa;
        if (mp_isa_usable(*out) && (!name || strcmp(name, mp_isa_name(*out)) == 0)) return 1;
    }
    mp_error err;
    mp_describe(&err, "isa='%.80s' must be None or one of isas(), which this CPU can run.", name);
    mp_py_raise(MP_INVALID, &err, "ConfigError");
    return 0;
}

static PyObject *isas(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *names = PyList_New(0);
    for (int isa = 0; names && isa < MP_ISA_COUNT; isa++) {
        if (!mp_isa_usable((mp_isa)isa)) continue;
        PyObject *name = PyUnicode_FromString(mp_isa_name((mp_isa)isa));
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    if (names) Py_SETREF(names, PyList_AsTuple(names));
    return names;
}

static PyObject *sum_squares(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"grad", "ranges", "threads", "isa", NULL};
    mp_buffer grad;
    mp_cpu cpu;
    PyObject *ranges_given;
    const char *isa = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O&Oi|z:sum_squares", keywords,
                                     mp_py_note_required, &grad, &ranges_given, &cpu.threads,
                                     &isa) ||
        !mp_py_find_isa(isa, &cpu.isa))
        return NULL;
    PyArrayObject *ranges = mp_py_copy_table(ranges_given, "ranges", NPY_INT64, RANGE_COLUMNS);
    if (!ranges || !MP_PY_FILL(mp_py_to_span, &grad)) {
        Py_XDECREF(ranges);
        return NULL;
    }
    double sum = 0;
    mp_error err;
    PyThreadState *thread = PyEval_SaveThread();
    mp_status status =
        mp_cpu_sum_squares(cpu, &grad, PyArray_DATA(ranges), PyArray_DIM(ranges, 0), &sum, &err);
    PyEval_RestoreThread(thread);
    Py_DECREF(ranges);
    return status ? mp_py_raise(status, &err, "ConfigError") : PyFloat_FromDouble(sum);
}

static PyObject *run_step(mp_cpu cpu, mp_step *job, PyArrayObject *segments, PyArrayObject *hyper) {
    if (PyArray_DIM(hyper, 0) != PyArray_DIM(segments, 0))
        return PyErr_Format(PyExc_ValueError, "hyper has %zd rows, but segments has %zd",
                            PyArray_DIM(hyper, 0), PyArray_DIM(segments, 0));
    job->segments = PyArray_DATA(segments);
    job->hyper = PyArray_DATA(hyper);
    job->segment_count = PyArray_DIM(segments, 0);
    mp_error err;
    PyThreadState *thread = PyEval_SaveThread();
    mp_status status = mp_cpu_step(cpu, job, &err);
    PyEval_RestoreThread(thread);
    return status ? mp_py_raise(status, &err, "ConfigError") : Py_NewRef(Py_None);
}

static PyObject *step(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"rule",     "grad",  "param",      "master",  "first", "second",
                               "segments", "hyper", "grad_scale", "threads", "isa",   NULL};
    mp_step job;
    mp_cpu cpu;
    int rule;
    PyObject *segments_given, *hyper_given;
    const char *isa = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "iO&O&O&O&O&OOdi|z:step", keywords, &rule,
                                     mp_py_note_required, &job.grad, mp_py_note_required,
                                     &job.param, mp_py_note, &job.master, mp_py_note, &job.first,
                                     mp_py_note, &job.second, &segments_given, &hyper_given,
                                     &job.grad_scale, &cpu.threads, &isa) ||
        !mp_py_find_isa(isa, &cpu.isa))
        return NULL;
    job.rule = (mp_rule)rule;
    PyArrayObject *segments =
        mp_py_copy_table(segments_given, "segments", NPY_INT64, SEGMENT_COLUMNS);
    PyArrayObject *hyper =
        segments ? mp_py_copy_table(hyper_given, "hyper", NPY_FLOAT64, HYPER_COLUMNS) : NULL;
    int is_good = hyper && MP_PY_FILL(mp_py_to_span, &job.grad, &job.param, &job.master, &job.first,
                                      &job.second);
    PyObject *result = is_good ? run_step(cpu, &job, segments, hyper) : NULL;
    Py_XDECREF(hyper);
    Py_XDECREF(segments);
    return result;
}

static PyObject *sort_by_expert(PyObject *Py_UNUSED(module), PyObject *args) {
    mp_buffer choices, places, counts;
    if (!PyArg_ParseTuple(args, "O&O&O&:sort_by_expert", mp_py_note_required, &choices,
                          mp_py_note_required, &places, mp_py_note_required, &counts) ||
        !MP_PY_FILL(mp_py_to_span, &choices, &places, &counts))
        return NULL;
    mp_error err;
    mp_status status = mp_cpu_sort_by_expert(&choices, &places, &counts, &err);
    return status ? mp_py_raise(status, &err, "ConfigError") : Py_NewRef(Py_None);
}

static PyObject *permute(PyObject *args,
                         mp_status (*kernel)(const mp_permutation *, int, mp_error *)) {
    mp_permutation p;
    long long width;
    int threads;
    if (!PyArg_ParseTuple(args, "O&O&O&O&Li", mp_py_note_required, &p.tokens, mp_py_note_required,
                          &p.rows, mp_py_note_required, &p.places, mp_py_note, &p.weights, &width,
                          &threads) ||
        !MP_PY_FILL(mp_py_to_span, &p.tokens, &p.rows, &p.places, &p.weights))
        return NULL;
    p.width = width;
    mp_error err;
    PyThreadState *thread = PyEval_SaveThread();
    mp_status status = kernel(&p, threads, &err);
    PyEval_RestoreThread(thread);
    return status ? mp_py_raise(status, &err, "ConfigError") : Py_NewRef(Py_None);
}

static PyObject *spread(PyObject *Py_UNUSED(module), PyObject *args) {
    return permute(args, mp_cpu_spread);
}

static PyObject *combine(PyObject *Py_UNUSED(module), PyObject *args) {
    return permute(args, mp_cpu_combine);
}

static PyObject *pair_products(PyObject *Py_UNUSED(module), PyObject *args) {
    return permute(args, mp_cpu_pair_products);
}

static PyMethodDef methods[] = {
    {"sort_by_expert", sort_by_expert, METH_VARARGS, "Each choice's row, in order of experts."},
    {"spread", spread, METH_VARARGS, "Copy tokens to their rows."},
    {"combine", combine, METH_VARARGS, "Sum each token's rows."},
    {"pair_products", pair_products, METH_VARARGS, "Multiply each token with its rows."},
    {"isas", isas, METH_NOARGS, "The instruction sets that this CPU can run, the best first."},
    {"sum_squares", (PyCFunction)(void (*)(void))sum_squares, METH_VARARGS | METH_KEYWORDS,
     "The sum of the squares of some ranges of a tensor."},
    {"step", (PyCFunction)(void (*)(void))step, METH_VARARGS | METH_KEYWORDS,
     "Clip, update, cast and zero in one pass over memory."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "megapar._core.kernels",
    .m_doc = "The CPU kernels.",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit_kernels(void) {
    import_array();
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &mp_py_cpu_type) < 0 ||
                   PyModule_AddIntConstant(module, "ADAM", MP_ADAM) < 0 ||
                   PyModule_AddIntConstant(module, "ADAMW", MP_ADAMW) < 0 ||
                   PyModule_AddIntConstant(module, "SGD", MP_SGD) < 0))
        Py_CLEAR(module);
    return module;
}
