/* Writing files durably, and the threads that do it.
 *
 * Bytes go to the kernel in whole, aligned huge pages, whatever parts they come in. It then caches
 * them as such, which makes both the write and a later read cheaper. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/system.h"
#include "checkpoint/internal.h"

enum { WRITEBACK_NBYTES = 8 << 20, MAX_THREADS = 64 };

int mp_open_in(const char *folder, const char *name, int flags) {
    char path[PATH_MAX];
    if ((size_t)snprintf(path, sizeof path, "%s/%s", folder, name) < sizeof path)
        return open(path, flags | O_CLOEXEC, 0666);
    errno = ENAMETOOLONG;
    return -1;
}

static mp_status failed(const mp_output *out, const char *action) {
    return mp_fail(out->err, MP_SYSTEM, "cannot %s %s: %s", action, out->name, strerror(errno));
}

mp_status mp_output_open(mp_output *out, const char *folder, const char *name, bool shared,
                         mp_error *err) {
    *out = (mp_output){.name = name, .err = err};
    MP_TRY(mp_name_check(name, err));
    out->descriptor = mp_open_in(folder, name, O_WRONLY | O_CREAT | (shared ? 0 : O_EXCL));
    return out->descriptor < 0 ? failed(out, "create") : MP_OK;
}

/* Only a hint, so that the disk works while we copy; fsync reports any failure. */
static void start_writeback(mp_output *out, int64_t end) {
    int64_t ready = end - end % WRITEBACK_NBYTES;
    if (ready > out->flushed)
        mp_start_writeback(out->descriptor, out->flushed, ready - out->flushed);
    out->flushed = ready;
}

static mp_status write_at(mp_output *out, const void *data, int64_t nbytes, int64_t offset) {
    for (int64_t done = 0; done < nbytes;) {
        size_t length = (size_t)(nbytes - done);
        ssize_t put = pwrite(out->descriptor, (const char *)data + done, length, offset + done);
        if (put < 0 && errno == EINTR) continue;
        if (put == 0) errno = ENOSPC;
        if (put <= 0) return failed(out, "write");
        done += put;
        start_writeback(out, offset + done);
    }
    return MP_OK;
}

static mp_status write_held(mp_output *out) {
    int64_t nbytes = (int64_t)out->held.nbytes;
    out->held.nbytes = 0;
    return write_at(out, out->held.data, nbytes, out->held_at);
}

mp_status mp_output_write(mp_output *out, const void *data, int64_t nbytes, int64_t offset) {
    if (offset != out->held_at + (int64_t)out->held.nbytes) MP_TRY(write_held(out));
    for (int64_t done = 0, length = 0; done < nbytes; done += length) {
        const char *from = (const char *)data + done;
        int64_t at = offset + done, room = MP_HUGE_NBYTES - at % MP_HUGE_NBYTES;
        length = mp_min(nbytes - done, room);
        if (length == MP_HUGE_NBYTES) {
            MP_TRY(write_at(out, from, length, at));
            continue;
        }
        if (out->held.nbytes == 0) out->held_at = at;
        mp_bytes_append(&out->held, from, (size_t)length);
        if (out->held.failed) return mp_out_of_memory(out->err);
        if (length == room) MP_TRY(write_held(out));
    }
    return MP_OK;
}

mp_status mp_output_close(mp_output *out, mp_status status) {
    if (status == MP_OK) status = write_held(out);
    free(out->held.data);
    if (status == MP_OK && fsync(out->descriptor) != 0) status = failed(out, "sync");
    if (close(out->descriptor) != 0 && status == MP_OK) status = failed(out, "close");
    return status;
}

static mp_status write_parts(mp_output *out, mp_next next, void *context) {
    for (int64_t offset = 0;;) {
        mp_part part = {.seek = -1};
        MP_TRY(next(context, &part));
        if (part.is_end) return MP_OK;
        if (part.seek > MP_MAX_NBYTES)
            return mp_fail(out->err, MP_INVALID, "%s would be too large", out->name);
        if (part.seek >= 0) offset = part.seek;
        MP_TRY(mp_output_write(out, part.data, (int64_t)part.nbytes, offset));
        offset += (int64_t)part.nbytes;
    }
}

mp_status mp_file_write(const char *folder, const char *name, bool shared, mp_next next,
                        void *context, mp_error *err) {
    mp_output out;
    MP_TRY(mp_output_open(&out, folder, name, shared, err));
    return mp_output_close(&out, write_parts(&out, next, context));
}

/* ---- Threads ---- */

typedef struct {
    mp_job job;
    void *context;
    size_t count;
    atomic_size_t next;
    atomic_bool failed; /* Whoever sets it owns the next two until the threads are joined. */
    mp_status status;
    mp_error *err;
} crew;

static void *work(void *argument) {
    crew *all = argument;
    while (!atomic_load(&all->failed)) {
        size_t number = atomic_fetch_add(&all->next, 1);
        if (number >= all->count) break;
        mp_error err = {""};
        mp_status status = all->job(all->context, number, &err);
        if (status != MP_OK && !atomic_exchange(&all->failed, true))
            all->status = mp_fail(all->err, status, "%s", err.message);
    }
    return NULL;
}

mp_status mp_run_jobs(mp_job job, void *context, size_t count, size_t threads, mp_error *err) {
    crew all = {.job = job, .context = context, .count = count, .err = err};
    pthread_t helpers[MAX_THREADS];
    size_t started = 0;
    /* A thread that cannot be started only leaves more to the others. */
    while (started + 1 < threads && started + 1 < count && started < MAX_THREADS &&
           pthread_create(&helpers[started], NULL, work, &all) == 0)
        started++;
    work(&all);
    while (started > 0)
        (void)pthread_join(helpers[--started], NULL);
    return all.status;
}
