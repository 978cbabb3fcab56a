/* megapar._core.checkpoint.write: files on C threads.
 *
 * A tuple of parts is borrowed before the threads start, so they never compete with training for
 * the GIL. Any other iterable is pulled one part at a time, with the GIL. */
#include "python/checkpoint.h"

typedef struct {
    Py_buffer view;
    int64_t seek;
} loan;

typedef struct {
    const char *name;
    mp_shard *shard; /* NULL for a plain file. */
    mp_bytes description;
    PyObject *iterator; /* NULL if all parts are borrowed. Otherwise `loans` has one. */
    loan *loans;
    Py_ssize_t count, next;
    PyObject *error[3]; /* What the iterator raised. */
} file;

typedef struct {
    const char *folder;
    int shared;
    file *files;
} batch;

static bool borrow(PyObject *part, loan *out) {
    out->seek = -1;
    if (!PyLong_Check(part)) return PyObject_GetBuffer(part, &out->view, PyBUF_SIMPLE) == 0;
    out->seek = PyLong_AsLongLong(part);
    if (out->seek < 0 && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "negative offset");
    return out->seek >= 0;
}

static void give_back(loan *each) {
    PyBuffer_Release(&each->view);
    *each = (loan){0};
}

/* Replaces the one loan by the iterator's next part. At its end there is no loan. */
static mp_status pull(file *from) {
    PyGILState_STATE state = PyGILState_Ensure();
    give_back(from->loans); /* First, so that one staged copy is alive at a time. */
    PyObject *part = PyIter_Next(from->iterator);
    from->next = part && borrow(part, from->loans) ? 0 : 1;
    Py_XDECREF(part);
    PyErr_Fetch(&from->error[0], &from->error[1], &from->error[2]);
    PyGILState_Release(state);
    return from->error[0] ? MP_ABORTED : MP_OK;
}

static mp_status next_part(void *context, mp_part *part) {
    file *from = context;
    mp_status status = from->iterator ? pull(from) : MP_OK;
    part->is_end = from->next == from->count;
    if (part->is_end) return status;
    const loan *next = &from->loans[from->next++];
    *part = (mp_part){next->view.buf, (size_t)next->view.len, next->seek, false};
    return status;
}

static mp_status write_one(void *context, size_t number, mp_error *err) {
    const batch *all = context;
    file *each = &all->files[number];
    if (each->shard)
        return mp_shard_write(each->shard, all->folder, next_part, each, &each->description, err);
    return mp_file_write(all->folder, each->name, all->shared, next_part, each, err);
}

static mp_status take_parts(file *out, PyObject *parts) {
    Py_ssize_t count = PyTuple_Check(parts) ? PyTuple_GET_SIZE(parts) : 1;
    out->loans = calloc((size_t)count + 1, sizeof *out->loans);
    if (!out->loans) return MP_NO_MEMORY;
    out->count = count;
    if (!PyTuple_Check(parts)) {
        out->iterator = PyObject_GetIter(parts);
        return out->iterator ? MP_OK : MP_ABORTED;
    }
    for (Py_ssize_t i = 0; i < count; i++)
        if (!borrow(PyTuple_GET_ITEM(parts, i), &out->loans[i])) return MP_ABORTED;
    return MP_OK;
}

static mp_status take_file(file *out, PyObject *tuple, mp_error *err) {
    PyObject *parts, *pieces = NULL;
    long long block_nbytes = 0;
    if (!PyTuple_Check(tuple)) return mp_fail(err, MP_INVALID, "a file must be a tuple");
    if (!PyArg_ParseTuple(tuple, "sO|O!L:write", &out->name, &parts, &PyTuple_Type, &pieces,
                          &block_nbytes))
        return MP_ABORTED;
    mp_status status = take_parts(out, parts);
    if (status != MP_OK || !pieces) return status;
    out->shard = mp_shard_new(out->name, block_nbytes);
    if (!out->shard) return MP_NO_MEMORY;
    for (Py_ssize_t i = 0; status == MP_OK && i < PyTuple_GET_SIZE(pieces); i++) {
        mp_py_piece piece;
        if (!mp_py_to_piece(PyTuple_GET_ITEM(pieces, i), &piece)) return MP_ABORTED;
        status = mp_shard_add(out->shard, &piece.tensor, piece.box, err);
    }
    return status;
}

static void free_file(file *each) {
    for (Py_ssize_t i = 0; i < each->count; i++)
        give_back(&each->loans[i]);
    for (int i = 0; i < 3; i++)
        Py_XDECREF(each->error[i]);
    Py_XDECREF(each->iterator);
    free(each->loans);
    free(each->description.data);
    mp_shard_free(each->shard);
}

static PyObject *outcome(file *files, Py_ssize_t count, mp_status status, const mp_error *err) {
    for (Py_ssize_t i = 0; status == MP_ABORTED && i < count && !PyErr_Occurred(); i++) {
        PyObject **error = files[i].error;
        PyErr_Restore(Py_XNewRef(error[0]), Py_XNewRef(error[1]), Py_XNewRef(error[2]));
    }
    PyObject *list = status == MP_OK ? PyList_New(count) : mp_py_checkpoint_error(status, err);
    for (Py_ssize_t i = 0; list && i < count; i++) {
        const mp_bytes *text = &files[i].description;
        PyObject *item = PyBytes_FromStringAndSize((char *)text->data, (Py_ssize_t)text->nbytes);
        if (item)
            PyList_SET_ITEM(list, i, item);
        else
            Py_CLEAR(list);
    }
    return list;
}

PyObject *mp_py_write(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *folder, *files;
    Py_ssize_t threads;
    batch all;
    if (!PyArg_ParseTuple(args, "O&O!np:write", PyUnicode_FSConverter, &folder, &PyTuple_Type,
                          &files, &threads, &all.shared))
        return NULL;
    mp_error err;
    all.folder = PyBytes_AS_STRING(folder);
    all.files = calloc((size_t)PyTuple_GET_SIZE(files) + 1, sizeof *all.files);
    Py_ssize_t count = all.files ? PyTuple_GET_SIZE(files) : 0;
    mp_status status = all.files ? MP_OK : MP_NO_MEMORY;
    for (Py_ssize_t i = 0; status == MP_OK && i < count; i++)
        status = take_file(&all.files[i], PyTuple_GET_ITEM(files, i), &err);
    if (status == MP_OK) {
        PyThreadState *thread = PyEval_SaveThread();
        status = mp_run_jobs(write_one, &all, (size_t)count, (size_t)threads, &err);
        PyEval_RestoreThread(thread);
    }
    PyObject *result = outcome(all.files, count, status, &err);
    for (Py_ssize_t i = 0; i < count; i++)
        free_file(&all.files[i]);
    free(all.files);
    Py_DECREF(folder);
    return result;
}
