/* What the files of megapar._core.kernels share.
 * Each function returns 1, or 0 with an exception. */
#ifndef MP_PY_KERNELS_H
#define MP_PY_KERNELS_H

#include "python/jobs.h"

/* mp_py_note, for a tensor that must not be None. */
int mp_py_note_required(PyObject *tensor, void *buffer);

/* NULL asks for the best. */
int mp_py_find_isa(const char *name, mp_isa *out);

extern PyTypeObject mp_py_cpu_type;

#endif
