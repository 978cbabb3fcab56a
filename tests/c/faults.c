/* A library to preload, which breaks the nth system call that concerns some folder.
 * tests/support/faults.py drives it. */
#undef _FORTIFY_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static char folder[PATH_MAX];
static atomic_long countdown = -1;
static int code;
static const char *_Atomic broken;

/* With `nth` negative, breaks nothing. Returns the name of the call broken since, or NULL. */
const char *faults_arm(const char *watched, long nth, int error) {
    countdown = -1;
    const char *last = atomic_exchange(&broken, NULL);
    (void)snprintf(folder, sizeof folder, "%s", watched);
    code = error;
    countdown = nth;
    return last;
}

static bool breaks(const char *name, int descriptor, const char *path) {
    if (countdown < 0) return false;
    char link[32], target[PATH_MAX] = "";
    if (!path || path[0] != '/') {
        (void)snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
        if (readlink(link, target, sizeof target - 1) < 0) return false;
        path = target;
    }
    if (strncmp(path, folder, strlen(folder)) != 0 || countdown-- != 0) return false;
    broken = name;
    errno = code;
    return true;
}

/* NOLINTBEGIN(bugprone-macro-parentheses, clang-analyzer-valist.Uninitialized) */
#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))
#define WRAP(type, name, parameters, arguments, descriptor, path)                                  \
    type name parameters {                                                                         \
        return breaks(#name, descriptor, path) ? -1 : REAL(name) arguments;                        \
    }
#define WRAP_OPEN(name)                                                                            \
    int name(const char *path, int flags, ...) {                                                   \
        va_list rest;                                                                              \
        va_start(rest, flags);                                                                     \
        mode_t mode = flags & (O_CREAT | __O_TMPFILE) ? va_arg(rest, mode_t) : 0;                  \
        va_end(rest);                                                                              \
        return breaks(#name, -1, path) ? -1 : REAL(name)(path, flags, mode);                       \
    }

/* clang-format off */
WRAP_OPEN(open)
WRAP_OPEN(open64)
WRAP(ssize_t, read, (int fd, void *to, size_t n), (fd, to, n), fd, NULL)
WRAP(ssize_t, pread, (int fd, void *to, size_t n, off_t at), (fd, to, n, at), fd, NULL)
WRAP(ssize_t, pread64, (int fd, void *to, size_t n, off64_t at), (fd, to, n, at), fd, NULL)
WRAP(ssize_t, write, (int fd, const void *from, size_t n), (fd, from, n), fd, NULL)
WRAP(ssize_t, pwrite, (int fd, const void *from, size_t n, off_t at), (fd, from, n, at), fd, NULL)
WRAP(ssize_t, pwrite64, (int fd, const void *p, size_t n, off64_t at), (fd, p, n, at), fd, NULL)
WRAP(int, fsync, (int fd), (fd), fd, NULL)
WRAP(int, close, (int fd), (fd), fd, NULL)
WRAP(int, fstat, (int fd, struct stat *about), (fd, about), fd, NULL)
WRAP(int, fstat64, (int fd, struct stat64 *about), (fd, about), fd, NULL)
WRAP(int, stat64, (const char *path, struct stat64 *about), (path, about), -1, path)
WRAP(int, lstat64, (const char *path, struct stat64 *about), (path, about), -1, path)
WRAP(int, mkdir, (const char *path, mode_t mode), (path, mode), -1, path)
WRAP(int, rename, (const char *from, const char *to), (from, to), -1, to)
WRAP(int, symlink, (const char *target, const char *path), (target, path), -1, path)
WRAP(int, rmdir, (const char *path), (path), -1, path)
WRAP(int, unlink, (const char *path), (path), -1, path)
WRAP(int, unlinkat, (int fd, const char *path, int flags), (fd, path, flags), fd, path)
/* clang-format on */

DIR *opendir(const char *path) {
    return breaks("opendir", -1, path) ? NULL : REAL(opendir)(path);
}

long syscall(long number, ...) {
    va_list rest;
    va_start(rest, number);
    void *a[6];
    for (int i = 0; i < 6; i++)
        a[i] = va_arg(rest, void *);
    va_end(rest);
    if (number == SYS_renameat2 && breaks("renameat2", -1, a[3])) return -1;
    return REAL(syscall)(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}
/* NOLINTEND(bugprone-macro-parentheses, clang-analyzer-valist.Uninitialized) */
