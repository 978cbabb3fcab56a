/* system.h on Linux. No other file of the core includes its headers or calls its extensions. */
#include "base/system.h"

#if MP_ON_LINUX
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/futex.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

enum {
    EXCHANGE = 2,       /* RENAME_EXCHANGE; glibc has it, and renameat2, only from 2.28. */
    POPULATE_READ = 22, /* MADV_POPULATE_READ; older kernels than 5.14 refuse it. */
};

int mp_memory_file_new(mp_file_name *name) {
    uint64_t token = 0;
    if (getrandom(&token, sizeof token, 0) < 0) return -1;
    (void)snprintf(name->text, sizeof name->text, "megapar-%016" PRIx64, token);
    return memfd_create(name->text, MFD_CLOEXEC);
}

/* On another host, or in another container, the same process number is a stranger's. So the file
 * is opened only once its link shows the random name. */
int mp_memory_file_open(const mp_file_name *name, const char *place) {
    char path[96], expected[96], target[96] = {0};
    (void)snprintf(path, sizeof path, "/proc/%s", place);
    (void)snprintf(expected, sizeof expected, "/memfd:%s", name->text);
    if (readlink(path, target, sizeof target - 1) >= 0 &&
        strncmp(target, expected, strlen(expected)) == 0)
        return open(path, O_RDWR | O_CLOEXEC);
    errno = ESRCH;
    return -1;
}

void mp_keep_to_this_process(void *mapping, size_t nbytes) {
    (void)madvise(mapping, nbytes, MADV_DONTFORK);
    (void)madvise(mapping, nbytes, MADV_DONTDUMP);
}

void mp_sleep_while(_Atomic uint32_t *word, uint32_t value, const struct timespec *limit) {
    (void)syscall(SYS_futex, word, FUTEX_WAIT, value, limit, NULL, 0);
}

void mp_wake_all(_Atomic uint32_t *word) {
    (void)syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void mp_start_writeback(int descriptor, int64_t offset, int64_t nbytes) {
    (void)sync_file_range(descriptor, offset, nbytes, SYNC_FILE_RANGE_WRITE);
}

ssize_t mp_read_scattered(int descriptor, const struct iovec *places, int count, int64_t offset) {
    return preadv(descriptor, places, count, offset);
}

bool mp_swap_paths(const char *first, const char *second) {
    return syscall(SYS_renameat2, AT_FDCWD, first, AT_FDCWD, second, EXCHANGE) == 0;
}

bool mp_is_local(int descriptor) {
    struct statfs about;
    if (fstatfs(descriptor, &about) != 0) return false;
    uint32_t kind = (uint32_t)about.f_type;
    return kind == EXT4_SUPER_MAGIC || kind == XFS_SUPER_MAGIC || kind == BTRFS_SUPER_MAGIC ||
           kind == TMPFS_MAGIC || kind == OVERLAYFS_SUPER_MAGIC;
}

/* A writer's arrival is signalled to the holder, so that must be a signal that is ignored. */
bool mp_lease_take(int descriptor) {
    return fcntl(descriptor, F_SETSIG, SIGURG) == 0 && fcntl(descriptor, F_SETLEASE, F_RDLCK) == 0;
}

void mp_lease_end(int descriptor) {
    (void)fcntl(descriptor, F_SETLEASE, F_UNLCK);
}

/* The last page tells of the rest well enough. */
bool mp_fault_in_cached(void *pages, size_t nbytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    unsigned char is_cached = 0;
    return mincore((char *)pages + (nbytes - 1) / page * page, 1, &is_cached) == 0 &&
           (is_cached & 1) && madvise(pages, nbytes, POPULATE_READ) == 0;
}

void mp_name_thread(pthread_t thread, const char *name) {
    (void)pthread_setname_np(thread, name);
}

#if defined(__aarch64__)
bool mp_has_arm_crc32(void) {
    return getauxval(AT_HWCAP) & HWCAP_CRC32;
}
#endif
#endif
