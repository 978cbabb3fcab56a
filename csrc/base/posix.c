/* system.h with POSIX alone. Hints do nothing and the rest says that it cannot, so ranks talk
 * through gloo, checkpoints are read with pread, and one is replaced in two renames. */
#include "base/system.h"

#if !MP_ON_LINUX
#include <errno.h>
#include <unistd.h>

int mp_memory_file_new(mp_file_name *name) {
    (void)name;
    errno = ENOSYS;
    return -1;
}

int mp_memory_file_open(const mp_file_name *name, const char *place) {
    (void)name, (void)place;
    errno = ENOSYS;
    return -1;
}

void mp_keep_to_this_process(void *mapping, size_t nbytes) {
    (void)mapping, (void)nbytes;
}

/* A nap so short that nobody needs to end it. */
void mp_sleep_while(_Atomic uint32_t *word, uint32_t value, const struct timespec *limit) {
    (void)limit;
    if (atomic_load(word) == value) (void)nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
}

void mp_wake_all(_Atomic uint32_t *word) {
    (void)word;
}

void mp_start_writeback(int descriptor, int64_t offset, int64_t nbytes) {
    (void)descriptor, (void)offset, (void)nbytes;
}

ssize_t mp_read_scattered(int descriptor, const struct iovec *places, int count, int64_t offset) {
    return count ? pread(descriptor, places->iov_base, places->iov_len, offset) : 0;
}

bool mp_swap_paths(const char *first, const char *second) {
    (void)first, (void)second;
    errno = ENOSYS;
    return false;
}

bool mp_is_local(int descriptor) {
    (void)descriptor;
    return false;
}

bool mp_lease_take(int descriptor) {
    (void)descriptor;
    return false;
}

void mp_lease_end(int descriptor) {
    (void)descriptor;
}

bool mp_fault_in_cached(void *pages, size_t nbytes) {
    (void)pages, (void)nbytes;
    return false;
}

void mp_name_thread(pthread_t thread, const char *name) {
    (void)thread, (void)name;
}

#if defined(__aarch64__)
/* Only if the compiler may count on it, as on every Mac. */
bool mp_has_arm_crc32(void) {
#if defined(__ARM_FEATURE_CRC32)
    return true;
#else
    return false;
#endif
}
#endif
#endif
