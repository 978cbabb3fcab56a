#include "python/binding.h"

PyObject *mp_py_raise(mp_status status, const mp_error *err, const char *error_class) {
    if (status == MP_ABORTED && PyErr_Occurred()) return NULL;
    if (status == MP_NO_MEMORY) return PyErr_NoMemory();
    PyObject *errors = PyImport_ImportModule("megapar.errors");
    PyObject *type = errors ? PyObject_GetAttrString(errors, error_class) : NULL;
    if (type) PyErr_Format(type, "%s", err->message);
    Py_XDECREF(type);
    Py_XDECREF(errors);
    return NULL;
}

/* The members of torch's C classes, which an object cannot replace as it can its attributes. They
 * are looked up once, because collectives convert tensors on every call. Guarded by the GIL. */
enum {
    TENSOR,
    PARAMETER,
    NO_OVERRIDES,
    NO_DISPATCH,
    IS_CPU,
    IS_CUDA,
    IS_CONTIGUOUS,
    DATA_PTR,
    NBYTES,
    DTYPE,
    STORAGE,
    STORAGE_DATA_PTR,
    STORAGE_NBYTES,
    FIRST_DTYPE,
};
enum { MEMBER_COUNT = FIRST_DTYPE + MP_OPAQUE };
static PyObject *members[MEMBER_COUNT];

static int find_members(void) {
    static const char *const PATHS[FIRST_DTYPE][3] = {
        [TENSOR] = {"Tensor"},
        [PARAMETER] = {"nn", "Parameter"},
        [NO_OVERRIDES] = {"_C", "DisableTorchFunctionSubclass"},
        [NO_DISPATCH] = {"Tensor", "__torch_dispatch__"},
        [IS_CPU] = {"_C", "TensorBase", "is_cpu"},
        [IS_CUDA] = {"_C", "TensorBase", "is_cuda"},
        [IS_CONTIGUOUS] = {"_C", "TensorBase", "is_contiguous"},
        [DATA_PTR] = {"_C", "TensorBase", "data_ptr"},
        [NBYTES] = {"_C", "TensorBase", "nbytes"},
        [DTYPE] = {"_C", "TensorBase", "dtype"},
        [STORAGE] = {"_C", "TensorBase", "untyped_storage"},
        [STORAGE_DATA_PTR] = {"_C", "StorageBase", "data_ptr"},
        [STORAGE_NBYTES] = {"_C", "StorageBase", "nbytes"},
    };
    for (int i = 0; i < MEMBER_COUNT; i++) {
        const char *const dtype[3] = {i < FIRST_DTYPE ? NULL : mp_dtype_name(i - FIRST_DTYPE)};
        const char *const *path = i < FIRST_DTYPE ? PATHS[i] : dtype;
        PyObject *found = PyImport_ImportModule("torch");
        for (int step = 0; found && step < 3 && path[step]; step++)
            Py_SETREF(found, PyObject_GetAttrString(found, path[step]));
        if (!found) return 0;
        Py_XSETREF(members[i], found);
    }
    return 1;
}

/* Reads a property of `object`, or calls a method of it. */
static PyObject *ask(PyObject *object, int member) {
    PyObject *found = members[member];
    if (!Py_IS_TYPE(found, &PyGetSetDescr_Type)) return PyObject_CallOneArg(found, object);
    return Py_TYPE(found)->tp_descr_get(found, object, NULL);
}

static int require(int holds, const char *otherwise) {
    if (!holds) PyErr_SetString(PyExc_ValueError, otherwise);
    return holds;
}

/* The next four consume `value`, which is NULL after a failed lookup. */
static int take_true(PyObject *value, const char *otherwise) {
    if (!value) return 0;
    int holds = value == Py_True;
    Py_DECREF(value);
    return require(holds, otherwise);
}

static int take_size(PyObject *value, size_t *out) {
    if (!value) return 0;
    *out = PyLong_AsSize_t(value);
    Py_DECREF(value);
    return !PyErr_Occurred();
}

static int take_dtype(PyObject *value, mp_dtype *out) {
    if (!value) return 0;
    int dtype = 0;
    while (dtype < MP_OPAQUE && value != members[FIRST_DTYPE + dtype])
        dtype++;
    Py_DECREF(value);
    *out = (mp_dtype)dtype;
    return 1;
}

/* A view keeps its size and offset when its storage shrinks, as those of sharded weights do. */
static int take_storage(PyObject *value, size_t address, size_t nbytes) {
    if (!value) return 0;
    size_t start = 0, room = 0;
    int is_known = take_size(ask(value, STORAGE_DATA_PTR), &start) &&
                   take_size(ask(value, STORAGE_NBYTES), &room);
    Py_DECREF(value);
    return is_known &&
           require(start && address >= start && nbytes <= room && address - start <= room - nbytes,
                   "expected a tensor that has memory");
}

static int measure(PyObject *tensor, int place, mp_py_span *out) {
    size_t address = 0;
    if (!take_true(ask(tensor, place),
                   place == IS_CPU ? "expected a tensor on the CPU" : "expected a CUDA tensor") ||
        !take_true(ask(tensor, IS_CONTIGUOUS), "expected a contiguous tensor") ||
        !take_size(ask(tensor, DATA_PTR), &address) ||
        !take_size(ask(tensor, NBYTES), &out->nbytes) ||
        !take_dtype(ask(tensor, DTYPE), &out->dtype) ||
        (out->nbytes && !take_storage(ask(tensor, STORAGE), address, out->nbytes)))
        return 0;
    out->data = (void *)address; /* NOLINT(performance-no-int-to-ptr) */
    out->count = out->nbytes / mp_dtype_size(out->dtype);
    return 1;
}

/* With its __torch_function__ off, so that no code of the subclass answers. */
static int measure_subclass(PyObject *tensor, int place, mp_py_span *out) {
    PyObject *dispatch = PyObject_GetAttrString((PyObject *)Py_TYPE(tensor), "__torch_dispatch__");
    if (!dispatch) return 0;
    int is_plain = dispatch == members[NO_DISPATCH];
    Py_DECREF(dispatch);
    if (!require(is_plain, "expected a tensor that has memory, and no __torch_dispatch__"))
        return 0;
    PyObject *guard = PyObject_CallNoArgs(members[NO_OVERRIDES]);
    PyObject *entered = guard ? PyObject_CallMethod(guard, "__enter__", NULL) : NULL;
    int is_good = entered && measure(tensor, place, out);
    if (entered) {
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        Py_XDECREF(PyObject_CallMethod(guard, "__exit__", "OOO", Py_None, Py_None, Py_None));
        PyErr_Restore(type, value, traceback);
    }
    Py_XDECREF(entered);
    Py_XDECREF(guard);
    return is_good;
}

static int to_span(PyObject *tensor, int place, mp_py_span *out) {
    if (!members[MEMBER_COUNT - 1] && !find_members()) return 0;
    const PyObject *type = (PyObject *)Py_TYPE(tensor);
    if (type == members[TENSOR] || type == members[PARAMETER]) return measure(tensor, place, out);
    if (PyObject_TypeCheck(tensor, (PyTypeObject *)members[TENSOR]))
        return measure_subclass(tensor, place, out);
    PyErr_Format(PyExc_TypeError, "expected a tensor, got %s", Py_TYPE(tensor)->tp_name);
    return 0;
}

int mp_py_to_span(PyObject *tensor, void *span) {
    return to_span(tensor, IS_CPU, span);
}

int mp_py_to_cuda_span(PyObject *tensor, void *span) {
    return to_span(tensor, IS_CUDA, span);
}

int mp_py_is_tuple(PyObject *object, const char *name) {
    if (PyTuple_Check(object)) return 1;
    PyErr_Format(PyExc_TypeError, "%s must be a tuple, not %s", name, Py_TYPE(object)->tp_name);
    return 0;
}
