/* All that the core asks of the system beyond POSIX.
 *
 * linux.c gives the real thing, and posix.c what is left of it anywhere else. A caller is right
 * with either, since Linux may refuse too: on an old kernel, on NFS, or in a sandbox. */
#ifndef MP_SYSTEM_H
#define MP_SYSTEM_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>
#include <time.h>

/* Defining MP_POSIX_ONLY builds on Linux what other systems get. So does a lack of the kernel's
 * headers, or a glibc from before memfd_create. */
#if !defined(__linux__) || defined(MP_POSIX_ONLY)
#define MP_ON_LINUX 0
#elif !__has_include(<linux/futex.h>) || !__has_include(<sys/random.h>)
#define MP_ON_LINUX 0
#elif defined(__GLIBC__) && __GLIBC__ == 2 && __GLIBC_MINOR__ < 27
#define MP_ON_LINUX 0
#else
#define MP_ON_LINUX 1
#endif

/* ---- Shared memory ---- */

typedef struct {
    char text[32];
} mp_file_name;

/* Makes a file in memory, with a random `name` and no path. Returns its descriptor, or -1 and sets
 * errno. */
int mp_memory_file_new(mp_file_name *name);

/* Opens the memory file that another process holds at `place`, "<pid>/fd/<descriptor>". Returns -1
 * and sets errno, to ESRCH if no file called `name` can be seen there. */
int mp_memory_file_open(const mp_file_name *name, const char *place);

/* A hint to leave a mapping out of forked children and core dumps. */
void mp_keep_to_this_process(void *mapping, size_t nbytes);

/* Sleeps while `word` is `value`, for at most `limit` unless that is NULL. May return early. */
void mp_sleep_while(_Atomic uint32_t *word, uint32_t value, const struct timespec *limit);

/* Wakes whoever sleeps on `word`, in any process. */
void mp_wake_all(_Atomic uint32_t *word);

/* ---- Files ---- */

/* A hint to start writing these bytes to the disk. */
void mp_start_writeback(int descriptor, int64_t offset, int64_t nbytes);

/* Like preadv, which may also stop short. */
ssize_t mp_read_scattered(int descriptor, const struct iovec *places, int count, int64_t offset);

/* Swaps two paths in one step. Returns false and sets errno, to ENOSYS if the system cannot. */
bool mp_swap_paths(const char *first, const char *second);

/* Whether the file is known to be on this host, where a lease holds up every writer. */
bool mp_is_local(int descriptor);

/* Tries to hold up whoever would write to the file or truncate it, until the lease is ended. */
bool mp_lease_take(int descriptor);
void mp_lease_end(int descriptor);

/* Faults in whole pages of a mapped file, if they seem to be cached. Never raises SIGBUS. */
bool mp_fault_in_cached(void *pages, size_t nbytes);

/* ---- Threads and the processor ---- */

/* A hint for debuggers: at most 15 characters. */
void mp_name_thread(pthread_t thread, const char *name);

#if defined(__aarch64__)
bool mp_has_arm_crc32(void);
#endif

#endif
