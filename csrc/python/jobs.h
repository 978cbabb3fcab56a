/* Arguments that the CPU's and the GPU's kernels take alike.
 * Each function returns 1, or 0 with an exception. */
#ifndef MP_PY_JOBS_H
#define MP_PY_JOBS_H

#include "python/binding.h"

#include "kernels/rotary.h"
#include "kernels/swiglu.h"

typedef int (*mp_py_converter)(PyObject *, void *);

/* Tensors are converted last, as binding.h asks. This "O&" converter only notes one in an
 * mp_buffer, which has no elements until MP_PY_FILL. None is a buffer that is absent. */
static inline int mp_py_note(PyObject *tensor, void *buffer) {
    *(mp_buffer *)buffer = (mp_buffer){tensor == Py_None ? NULL : tensor, 0, MP_FLOAT32};
    return 1;
}

/* `buffers` ends with NULL. */
static inline int mp_py_fill(mp_py_converter to_span, mp_buffer *const *buffers) {
    for (; *buffers; buffers++) {
        mp_py_span span;
        if (!(*buffers)->data) continue;
        if (!to_span((*buffers)->data, &span)) return 0;
        **buffers = (mp_buffer){span.data, (int64_t)span.count, span.dtype};
    }
    return 1;
}

#define MP_PY_FILL(to_span, ...) mp_py_fill(to_span, (mp_buffer *const[]){__VA_ARGS__, NULL})

static inline int mp_py_parse_swiglu(PyObject *args, mp_py_converter to_span, mp_swiglu *job) {
    long long width;
    if (!PyArg_ParseTuple(args, "O&O&O&L:swiglu", mp_py_note, &job->x, mp_py_note, &job->y,
                          mp_py_note, &job->grad_x, &width))
        return 0;
    job->width = width;
    return MP_PY_FILL(to_span, &job->x, &job->y, &job->grad_x);
}

static inline int mp_py_parse_rotary(PyObject *args, mp_py_converter to_span, mp_rotary *job) {
    long long groups, queries, head, channels;
    int is_backward;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&(LLLL)p:rotary", mp_py_note, &job->packed, mp_py_note,
                          &job->q, mp_py_note, &job->k, mp_py_note, &job->v, mp_py_note, &job->cos,
                          mp_py_note, &job->sin, &groups, &queries, &head, &channels, &is_backward))
        return 0;
    job->groups = groups;
    job->queries = queries;
    job->head = head;
    job->channels = channels;
    job->is_backward = is_backward;
    return MP_PY_FILL(to_span, &job->packed, &job->q, &job->k, &job->v, &job->cos, &job->sin);
}

#endif
