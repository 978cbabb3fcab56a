/* megapar._core.cuda. Launching takes microseconds, so the GIL is kept. */
#include "python/arrays.h"

#include "kernels/cuda/blas.h"
#include "kernels/cuda/launches.h"
#include "python/jobs.h"

/* The tests build this module for an emulated GPU, whose tensors are in host memory. */
#ifndef MP_TO_SPAN
#define MP_TO_SPAN mp_py_to_cuda_span
#endif

enum { RANGE_COLUMNS = 2, SEGMENT_COLUMNS = 3, HYPER_COLUMNS = 8 };

typedef struct {
    PyObject ob_base;
    mp_stream stream;
} queue;

/* On a GPU a load that is not aligned is an error from which the process does not recover. */
static int to_span(PyObject *tensor, void *out) {
    const mp_py_span *span = out;
    if (!MP_TO_SPAN(tensor, out)) return 0;
    if ((uintptr_t)span->data % mp_dtype_size(span->dtype) == 0) return 1;
    PyErr_SetString(PyExc_ValueError, "expected a tensor whose elements are aligned");
    return 0;
}

static int to_pointer(PyObject *address, void *pointer) {
    *(void **)pointer = PyLong_AsVoidPtr(address);
    return !PyErr_Occurred();
}

static PyObject *outcome(mp_status status, const mp_error *err) {
    if (!status) Py_RETURN_NONE;
    if (status == MP_SYSTEM) return PyErr_Format(PyExc_RuntimeError, "%s", err->message);
    return mp_py_raise(status, err, "ConfigError");
}

static int queue_init(PyObject *self, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    mp_stream *stream = &((queue *)self)->stream;
    return PyArg_ParseTuple(args, "iO&:Queue", &stream->device, to_pointer, &stream->handle) ? 0
                                                                                             : -1;
}

static mp_stream stream_of(PyObject *self) {
    return ((queue *)self)->stream;
}

static PyObject *measure(PyObject *self, PyObject *args) {
    mp_buffer grad, scratch, totals;
    PyObject *given;
    if (!PyArg_ParseTuple(args, "O&OO&O&:measure", mp_py_note, &grad, &given, mp_py_note, &scratch,
                          mp_py_note, &totals))
        return NULL;
    PyArrayObject *ranges = mp_py_copy_table(given, "ranges", NPY_INT64, RANGE_COLUMNS);
    if (!ranges || !MP_PY_FILL(to_span, &grad, &scratch, &totals)) {
        Py_XDECREF(ranges);
        return NULL;
    }
    mp_error err;
    mp_status status = mp_cuda_measure(stream_of(self), &grad, PyArray_DATA(ranges),
                                       PyArray_DIM(ranges, 0), &scratch, &totals, &err);
    Py_DECREF(ranges);
    return outcome(status, &err);
}

static PyObject *step(PyObject *self, PyObject *args) {
    mp_step job = {.grad_scale = 1};
    mp_buffer factor, skip;
    int rule;
    PyObject *segments_given, *hyper_given;
    if (!PyArg_ParseTuple(args, "iO&O&O&O&O&OOO&O&:step", &rule, mp_py_note, &job.grad, mp_py_note,
                          &job.param, mp_py_note, &job.master, mp_py_note, &job.first, mp_py_note,
                          &job.second, &segments_given, &hyper_given, mp_py_note, &factor,
                          mp_py_note, &skip))
        return NULL;
    PyArrayObject *segments =
        mp_py_copy_table(segments_given, "segments", NPY_INT64, SEGMENT_COLUMNS);
    PyArrayObject *hyper =
        segments ? mp_py_copy_table(hyper_given, "hyper", NPY_FLOAT64, HYPER_COLUMNS) : NULL;
    PyObject *result = NULL;
    if (hyper && PyArray_DIM(hyper, 0) != PyArray_DIM(segments, 0)) {
        PyErr_SetString(PyExc_ValueError, "hyper must have a row for each segment");
    } else if (hyper && MP_PY_FILL(to_span, &job.grad, &job.param, &job.master, &job.first,
                                   &job.second, &factor, &skip)) {
        job.rule = (mp_rule)rule;
        job.segments = PyArray_DATA(segments);
        job.hyper = PyArray_DATA(hyper);
        job.segment_count = PyArray_DIM(segments, 0);
        mp_error err;
        result = outcome(mp_cuda_step(stream_of(self), &job, &factor, &skip, &err), &err);
    }
    Py_XDECREF(hyper);
    Py_XDECREF(segments);
    return result;
}

static PyObject *convert(PyObject *self, PyObject *args) {
    mp_buffer source, target;
    int adds;
    if (!PyArg_ParseTuple(args, "O&O&p:convert", mp_py_note, &source, mp_py_note, &target, &adds) ||
        !MP_PY_FILL(to_span, &source, &target))
        return NULL;
    mp_error err;
    return outcome(mp_cuda_convert(stream_of(self), &source, &target, adds, &err), &err);
}

static PyObject *softmax_terms(PyObject *self, PyObject *args) {
    mp_buffer logits, terms;
    if (!PyArg_ParseTuple(args, "O&O&:softmax_terms", mp_py_note, &logits, mp_py_note, &terms) ||
        !MP_PY_FILL(to_span, &logits, &terms))
        return NULL;
    mp_error err;
    return outcome(mp_cuda_softmax_terms(stream_of(self), &logits, &terms, &err), &err);
}

static PyObject *softmax_gradient(PyObject *self, PyObject *args) {
    mp_buffer logits, columns, terms, out;
    if (!PyArg_ParseTuple(args, "O&O&O&O&:softmax_gradient", mp_py_note, &logits, mp_py_note,
                          &columns, mp_py_note, &terms, mp_py_note, &out) ||
        !MP_PY_FILL(to_span, &logits, &columns, &terms, &out))
        return NULL;
    mp_error err;
    return outcome(mp_cuda_softmax_gradient(stream_of(self), &logits, &columns, &terms, &out, &err),
                   &err);
}

static PyObject *sort_by_expert(PyObject *self, PyObject *args) {
    mp_buffer choices, places, counts;
    if (!PyArg_ParseTuple(args, "O&O&O&:sort_by_expert", mp_py_note, &choices, mp_py_note, &places,
                          mp_py_note, &counts) ||
        !MP_PY_FILL(to_span, &choices, &places, &counts))
        return NULL;
    mp_error err;
    return outcome(mp_cuda_sort_by_expert(stream_of(self), &choices, &places, &counts, &err), &err);
}

static PyObject *permute(PyObject *self, PyObject *args,
                         mp_status (*kernel)(mp_stream, const mp_permutation *, mp_error *)) {
    mp_permutation p;
    long long width;
    if (!PyArg_ParseTuple(args, "O&O&O&O&L", mp_py_note, &p.tokens, mp_py_note, &p.rows, mp_py_note,
                          &p.places, mp_py_note, &p.weights, &width) ||
        !MP_PY_FILL(to_span, &p.tokens, &p.rows, &p.places, &p.weights))
        return NULL;
    p.width = width;
    mp_error err;
    return outcome(kernel(stream_of(self), &p, &err), &err);
}

static PyObject *spread(PyObject *self, PyObject *args) {
    return permute(self, args, mp_cuda_spread);
}

static PyObject *combine(PyObject *self, PyObject *args) {
    return permute(self, args, mp_cuda_combine);
}

static PyObject *pair_products(PyObject *self, PyObject *args) {
    return permute(self, args, mp_cuda_pair_products);
}

static PyObject *rms_norm(PyObject *self, PyObject *args) {
    mp_buffer x, weight, y;
    float eps;
    if (!PyArg_ParseTuple(args, "O&O&fO&:rms_norm", mp_py_note, &x, mp_py_note, &weight, &eps,
                          mp_py_note, &y) ||
        !MP_PY_FILL(to_span, &x, &weight, &y))
        return NULL;
    mp_error err;
    return outcome(mp_cuda_rms_norm(stream_of(self), &x, &weight, eps, &y, &err), &err);
}

static PyObject *rms_norm_backward(PyObject *self, PyObject *args) {
    mp_buffer x, weight, grad_y, grad_x, grad_weight, scratch;
    float eps;
    if (!PyArg_ParseTuple(args, "O&O&fO&O&O&O&:rms_norm_backward", mp_py_note, &x, mp_py_note,
                          &weight, &eps, mp_py_note, &grad_y, mp_py_note, &grad_x, mp_py_note,
                          &grad_weight, mp_py_note, &scratch) ||
        !MP_PY_FILL(to_span, &x, &weight, &grad_y, &grad_x, &grad_weight, &scratch))
        return NULL;
    mp_error err;
    return outcome(mp_cuda_rms_norm_backward(stream_of(self), &x, &weight, eps, &grad_y, &grad_x,
                                             &grad_weight, &scratch, &err),
                   &err);
}

static PyObject *swiglu(PyObject *self, PyObject *args) {
    mp_swiglu job;
    if (!mp_py_parse_swiglu(args, to_span, &job)) return NULL;
    mp_error err;
    return outcome(mp_cuda_swiglu(stream_of(self), &job, &err), &err);
}

static PyObject *rotary(PyObject *self, PyObject *args) {
    mp_rotary job;
    if (!mp_py_parse_rotary(args, to_span, &job)) return NULL;
    mp_error err;
    return outcome(mp_cuda_rotary(stream_of(self), &job, &err), &err);
}

static PyMethodDef queue_methods[] = {
    {"measure", measure, METH_VARARGS, "Add up a gradient's squares and zeros."},
    {"step", step, METH_VARARGS, "Clip, update, cast and zero in one pass over memory."},
    {"convert", convert, METH_VARARGS, "Cast, or add with a cast."},
    {"softmax_terms", softmax_terms, METH_VARARGS, "Reduce each token's logits to two numbers."},
    {"softmax_gradient", softmax_gradient, METH_VARARGS, "The gradient of a cross entropy."},
    {"sort_by_expert", sort_by_expert, METH_VARARGS, "Each choice's row, in order of experts."},
    {"spread", spread, METH_VARARGS, "Copy tokens to their rows."},
    {"combine", combine, METH_VARARGS, "Sum each token's rows."},
    {"pair_products", pair_products, METH_VARARGS, "Multiply each token with its rows."},
    {"rms_norm", rms_norm, METH_VARARGS, "Normalise rows."},
    {"rms_norm_backward", rms_norm_backward, METH_VARARGS, "The gradients of rms_norm."},
    {"swiglu", swiglu, METH_VARARGS, "A SwiGLU's gate, or its gradient."},
    {"rotary", rotary, METH_VARARGS, "Part and rotate heads, or join their gradients."},
    {NULL, NULL, 0, NULL},
};

static PyTypeObject queue_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "megapar._core.cuda.Queue",
    .tp_doc = "A stream of one device, on which to launch kernels.",
    .tp_basicsize = sizeof(queue),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = PyType_GenericNew,
    .tp_init = queue_init,
    .tp_methods = queue_methods,
};

static PyObject *versions(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    int runtime = 0, driver = 0;
    mp_cuda_versions(&runtime, &driver);
    return Py_BuildValue("ii", runtime, driver);
}

static PyObject *find_blas(PyObject *module, PyObject *args) {
    int major;
    if (!PyArg_ParseTuple(args, "i:find_blas", &major)) return NULL;
    mp_blas found;
    mp_error err;
    mp_status status = mp_blas_find(major, &found, &err);
    if (status) return outcome(status, &err);
    *(mp_blas *)PyModule_GetState(module) = found;
    return PyLong_FromLong(found.version);
}

static PyObject *product(PyObject *module, PyObject *args) {
    const mp_blas *blas = PyModule_GetState(module);
    void *handle;
    mp_buffer left, right, sums;
    long long rows;
    int adds;
    if (!PyArg_ParseTuple(args, "O&O&O&LO&p:product", to_pointer, &handle, mp_py_note, &left,
                          mp_py_note, &right, &rows, mp_py_note, &sums, &adds) ||
        !MP_PY_FILL(to_span, &left, &right, &sums))
        return NULL;
    if (!blas->gemm) return PyErr_Format(PyExc_RuntimeError, "find_blas has not succeeded");
    mp_error err;
    return outcome(mp_blas_product(blas, handle, &left, &right, rows, &sums, adds, &err), &err);
}

static PyMethodDef methods[] = {
    {"versions", versions, METH_NOARGS, "Of CUDA's runtime and driver."},
    {"find_blas", find_blas, METH_VARARGS, "Find torch's cuBLAS, and return its version."},
    {"product", product, METH_VARARGS, "Add a product of 16-bit matrices to an fp32 one."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,     .m_name = "megapar._core.cuda", .m_doc = "The GPU kernels.",
    .m_size = sizeof(mp_blas), .m_methods = methods,
};

PyMODINIT_FUNC PyInit_cuda(void) {
    import_array();
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &queue_type) < 0 ||
                   PyModule_AddIntConstant(module, "PARTIALS", MP_CUDA_PARTIALS) < 0 ||
                   PyModule_AddIntConstant(module, "WIDEST_NORM", MP_CUDA_WIDEST_NORM) < 0))
        Py_CLEAR(module);
    return module;
}
