/* megapar._core.signals. A handler in Python is not told who sent its signal. */
#include "python/binding.h"

#include <signal.h>
#include <unistd.h>

static void end_if_from_parent(int Py_UNUSED(number), siginfo_t *info, void *Py_UNUSED(context)) {
    if (info->si_pid == getppid()) _exit(0);
}

static PyObject *heed_only_parent(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    struct sigaction action = {.sa_sigaction = end_if_from_parent,
                               .sa_flags = SA_SIGINFO | SA_RESTART};
    sigemptyset(&action.sa_mask);
    if (sigaction(SIGTERM, &action, NULL) < 0) return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"heed_only_parent", heed_only_parent, METH_NOARGS,
     "Have SIGTERM end this process if its parent sent it, and else do nothing."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "megapar._core.signals",
    .m_doc = "Signal handlers that Python cannot express.",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit_signals(void) {
    return PyModule_Create(&definition);
}
