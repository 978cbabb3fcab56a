/* megapar._core.kernels.Cpu: the layers' kernels, with the signatures of a GPU's Queue. */
#include "python/kernels.h"

#include "kernels/cross_entropy.h"
#include "kernels/rms_norm.h"
#include "kernels/rotary.h"
#include "kernels/swiglu.h"

typedef struct {
    PyObject ob_base;
    mp_cpu cpu;
} cpu_object;

static PyObject *cpu_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *keywords[] = {"threads", "isa", NULL};
    mp_cpu cpu;
    const char *isa = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "i|z:Cpu", keywords, &cpu.threads, &isa) ||
        !mp_py_find_isa(isa, &cpu.isa))
        return NULL;
    PyObject *self = type->tp_alloc(type, 0);
    if (self) ((cpu_object *)self)->cpu = cpu;
    return self;
}

static mp_cpu cpu_of(PyObject *self) {
    return ((cpu_object *)self)->cpu;
}

/* Takes the GIL back. */
static PyObject *outcome(PyThreadState *thread, mp_status status, const mp_error *err) {
    PyEval_RestoreThread(thread);
    return status ? mp_py_raise(status, err, "ConfigError") : Py_NewRef(Py_None);
}

static PyObject *rms_norm(PyObject *self, PyObject *args) {
    mp_buffer x, weight, y;
    float eps;
    if (!PyArg_ParseTuple(args, "O&O&fO&:rms_norm", mp_py_note_required, &x, mp_py_note_required,
                          &weight, &eps, mp_py_note_required, &y) ||
        !MP_PY_FILL(mp_py_to_span, &x, &weight, &y))
        return NULL;
    mp_error err;
    PyThreadState *thread = PyEval_SaveThread();
    return outcome(thread, mp_cpu_rms_norm(cpu_of(self), &x, &weight, eps, &y, &err), &err);
}

static PyObject *rms_norm_backward(PyObject *self, PyObject *args) {
    mp_buffer x, weight, grad_y, grad_x, grad_weight;
    float eps;
    if (!PyArg_ParseTuple(args, "O&O&fO&O&O&:rms_norm_backward", mp_py_note_required, &x,
                          mp_py_note_required, &weight, &eps, mp_py_note_required, &grad_y,
                          mp_py_note_required, &grad_x, mp_py_note_required, &grad_weight) ||
        !MP_PY_FILL(mp_py_to_span, &x, &weight, &grad_y, &grad_x, &grad_weight))
        return NULL;
    mp_error err;
    PyThreadState *thread = PyEval_SaveThread();
    mp_status status = mp_cpu_rms_norm_backward(cpu_of(self), &x, &weight, eps, &grad_y, &grad_x,
                                                &grad_weight, &err);
    return outcome(thread, status, &err);
}

static PyObject *swiglu(PyObject *self, PyObject *args) {
    mp_swiglu job;
    if (!mp_py_parse_swiglu(args, mp_py_to_span, &job)) return NULL;
    mp_error err;
    PyThreadState *thread = PyEval_SaveThread();
    return outcome(thread, mp_cpu_swiglu(cpu_of(self), &job, &err), &err);
}

static PyObject *rotary(PyObject *self, PyObject *args) {
    mp_rotary job;
    if (!mp_py_parse_rotary(args, mp_py_to_span, &job)) return NULL;
    mp_error err;
    PyThreadState *thread = PyEval_SaveThread();
    return outcome(thread, mp_cpu_rotary(cpu_of(self), &job, &err), &err);
}

static PyObject *softmax_terms(PyObject *self, PyObject *args) {
    mp_buffer logits, terms;
    if (!PyArg_ParseTuple(args, "O&O&:softmax_terms", mp_py_note_required, &logits,
                          mp_py_note_required, &terms) ||
        !MP_PY_FILL(mp_py_to_span, &logits, &terms))
        return NULL;
    mp_error err;
    PyThreadState *thread = PyEval_SaveThread();
    return outcome(thread, mp_cpu_softmax_terms(cpu_of(self), &logits, &terms, &err), &err);
}

static PyObject *softmax_gradient(PyObject *self, PyObject *args) {
    mp_buffer logits, columns, terms, out;
    if (!PyArg_ParseTuple(args, "O&O&O&O&:softmax_gradient", mp_py_note_required, &logits,
                          mp_py_note_required, &columns, mp_py_note_required, &terms,
                          mp_py_note_required, &out) ||
        !MP_PY_FILL(mp_py_to_span, &logits, &columns, &terms, &out))
        return NULL;
    mp_error err;
    PyThreadState *thread = PyEval_SaveThread();
    mp_status status = mp_cpu_softmax_gradient(cpu_of(self), &logits, &columns, &terms, &out, &err);
    return outcome(thread, status, &err);
}

static PyMethodDef methods[] = {
    {"rms_norm", rms_norm, METH_VARARGS, "Normalise rows."},
    {"rms_norm_backward", rms_norm_backward, METH_VARARGS, "The gradients of rms_norm."},
    {"swiglu", swiglu, METH_VARARGS, "A SwiGLU's gate, or its gradient."},
    {"rotary", rotary, METH_VARARGS, "Part and rotate heads, or join their gradients."},
    {"softmax_terms", softmax_terms, METH_VARARGS, "Reduce each token's logits to two numbers."},
    {"softmax_gradient", softmax_gradient, METH_VARARGS, "The gradient of a cross entropy."},
    {NULL, NULL, 0, NULL},
};

PyTypeObject mp_py_cpu_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "megapar._core.kernels.Cpu",
    .tp_doc = "Some threads and an instruction set, with which to run kernels.",
    .tp_basicsize = sizeof(cpu_object),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = cpu_new,
    .tp_methods = methods,
};
