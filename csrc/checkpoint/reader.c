/* Fills a box from the chunks that meet it. No native byte is accepted without its checksum.
 *
 * Runs of whole blocks go from the file straight into place, many to a system call. Other runs pass
 * through a window, which reaches as far as they lie close together. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/system.h"
#include "checkpoint/internal.h"

enum {
    MAX_OPEN = 64,
    CHECKED_AT_ONCE = 128, /* Blocks. */
    SHORT_GAP = 1 << 13,   /* Between runs: it is cheaper to read than a system call to skip. */
    MIN_MAPPED = 1 << 19,  /* Less does not repay a mapping. */
    SCATTERED_RUNS = 64,
    MIN_SCATTERED = 1 << 10, /* The kernel takes longer over a shorter run than we do. */
    LONG_RUN = 1 << 16,      /* A longer run is worth a system call to save a copy. */
};

typedef struct {
    const mp_file *file; /* NULL if closed. */
    int descriptor;
} handle;

struct mp_reader {
    const mp_catalog *catalog;
    char *folder;
    uint8_t **heads;          /* For each file: its verified head, or NULL. */
    handle handles[MAX_OPEN]; /* File n uses slot n % MAX_OPEN. */
    mp_bytes window;
    const mp_chunk *window_chunk; /* NULL, or the chunk that `window` has verified blocks of, */
    int64_t window_at;            /* and where in it. */
};

/* One call of mp_reader_read, and the chunk that it has come to. */
typedef struct {
    mp_reader *reader;
    const mp_entry *entry;
    const mp_tensor *tensor;
    const mp_range *box;
    uint8_t *out;
    mp_error *err;
    const mp_chunk *chunk;
    int64_t start, chunk_nbytes; /* Where it lies in its file. */
    int64_t strides[MP_MAX_DIMS];
    int64_t horizon; /* The end of the runs that lie close to this one. */
    const mp_file *file;
    int descriptor;
    bool may_map; /* Until it has been tried in vain. */
} request;

mp_reader *mp_reader_new(const mp_catalog *catalog, const char *folder) {
    mp_reader *reader = calloc(1, sizeof *reader);
    if (!reader) return NULL;
    reader->catalog = catalog;
    reader->folder = strdup(folder);
    reader->heads = (uint8_t **)calloc(mp_file_count(catalog) + 1, sizeof *reader->heads);
    if (reader->folder && reader->heads) return reader;
    mp_reader_free(reader);
    return NULL;
}

static void release(handle *slot) {
    if (slot->file) (void)close(slot->descriptor);
    slot->file = NULL;
}

void mp_reader_close(mp_reader *reader) {
    for (int i = 0; i < MAX_OPEN; i++)
        release(&reader->handles[i]);
}

void mp_reader_free(mp_reader *reader) {
    if (!reader) return;
    mp_reader_close(reader);
    for (size_t i = 0; reader->heads && i < mp_file_count(reader->catalog); i++)
        free(reader->heads[i]);
    free((void *)reader->heads);
    free(reader->folder);
    free(reader->window.data);
    free(reader);
}

/* ---- Files ---- */

static mp_status unreadable(const request *r) {
    return mp_fail(r->err, MP_SYSTEM, "cannot read '%s' from %s: %s", r->tensor->key, r->file->name,
                   strerror(errno));
}

static mp_status read_at(const request *r, uint8_t *to, int64_t nbytes, int64_t offset) {
    for (int64_t done = 0; done < nbytes;) {
        ssize_t got = pread(r->descriptor, to + done, (size_t)(nbytes - done), offset + done);
        if (got < 0 && errno == EINTR) continue;
        if (got < 0) return unreadable(r);
        if (got == 0)
            return mp_fail(r->err, MP_CORRUPT, "%s is truncated: it ends within '%s'",
                           r->file->name, r->tensor->key);
        done += got;
    }
    return MP_OK;
}

static mp_status check_size(const request *r) {
    struct stat about;
    if (fstat(r->descriptor, &about) != 0) return unreadable(r);
    if (!S_ISREG(about.st_mode))
        return mp_fail(r->err, MP_CORRUPT, "%s is not a regular file", r->file->name);
    if (r->file->is_foreign || about.st_size == r->file->nbytes) return MP_OK;
    return mp_fail(r->err, MP_CORRUPT,
                   "%s is truncated or replaced: it has %" PRId64 " bytes, not %" PRId64,
                   r->file->name, (int64_t)about.st_size, r->file->nbytes);
}

static mp_status read_head(const request *r, uint8_t **out) {
    size_t nbytes = (size_t)r->file->head_nbytes;
    uint8_t *head = malloc(nbytes);
    mp_status status = head ? read_at(r, head, r->file->head_nbytes, 0) : mp_out_of_memory(r->err);
    if (status == MP_OK && mp_crc32c(head, nbytes) != r->file->head_checksum)
        status = mp_fail(r->err, MP_CORRUPT,
                         "%s is damaged, or from another checkpoint: its head's checksum is wrong",
                         r->file->name);
    if (status == MP_OK)
        *out = head;
    else
        free(head);
    return status;
}

static mp_status open_chunk(request *r, const mp_chunk *chunk) {
    handle *slot = &r->reader->handles[chunk->file % MAX_OPEN];
    uint8_t **head = &r->reader->heads[chunk->file];
    r->chunk = chunk;
    r->file = mp_file_at(r->reader->catalog, (size_t)chunk->file);
    r->descriptor = slot->descriptor;
    if (slot->file == r->file) return MP_OK;

    release(slot);
    /* Without O_NONBLOCK, a named pipe in the file's place would hang us. */
    r->descriptor = mp_open_in(r->reader->folder, r->file->name, O_RDONLY | O_NONBLOCK);
    if (r->descriptor < 0) return unreadable(r);
    *slot = (handle){r->file, r->descriptor};
    mp_status status = check_size(r);
    if (status == MP_OK && !*head && !r->file->is_foreign) status = read_head(r, head);
    if (status != MP_OK) release(slot);
    return status;
}

/* ---- Blocks: positions count from the start of the chunk ---- */

static mp_status verify_batch(const request *r, const uint8_t *data, int64_t nbytes, int64_t at) {
    int64_t block = r->file->block_nbytes;
    const uint8_t *expected = r->reader->heads[r->chunk->file] + r->chunk->checksums_offset;
    uint32_t found[CHECKED_AT_ONCE];
    mp_crc32c_blocks(data, (size_t)nbytes, (size_t)block, found);
    if (memcmp(found, expected + 4 * (at / block), 4 * (size_t)mp_block_count(nbytes, block)) == 0)
        return MP_OK;
    return mp_fail(r->err, MP_CORRUPT,
                   "%s is damaged: the checksum of '%s' is wrong in bytes %" PRId64 " to %" PRId64,
                   r->file->name, r->tensor->key, r->start + at, r->start + at + nbytes);
}

static mp_status verify(const request *r, const uint8_t *data, int64_t nbytes, int64_t at) {
    int64_t step = CHECKED_AT_ONCE * r->file->block_nbytes;
    for (int64_t done = 0; !r->file->is_foreign && done < nbytes; done += step)
        MP_TRY(verify_batch(r, data + done, mp_min(step, nbytes - done), at + done));
    return MP_OK;
}

static mp_status read_blocks(const request *r, uint8_t *to, int64_t nbytes, int64_t at) {
    MP_TRY(read_at(r, to, nbytes, r->start + at));
    return verify(r, to, nbytes, at);
}

/* The end of the block that ends at or after `position`. */
static int64_t block_end(const request *r, int64_t position) {
    int64_t block = r->file->block_nbytes;
    return mp_min(mp_block_count(position, block) * block, r->chunk_nbytes);
}

static mp_status move_window(const request *r, int64_t at, int64_t end) {
    mp_reader *reader = r->reader;
    int64_t start = at - at % r->file->block_nbytes;
    int64_t reach = end - at > LONG_RUN ? at + 1 : mp_min(r->horizon, at + MP_IO_NBYTES / 2);
    int64_t nbytes = block_end(r, reach) - start;
    reader->window_chunk = NULL;
    reader->window = (mp_bytes){reader->window.data, 0, reader->window.capacity, false};
    if (!mp_bytes_grow(&reader->window, (size_t)nbytes)) return mp_out_of_memory(r->err);
    MP_TRY(read_blocks(r, reader->window.data, nbytes, start));
    reader->window_chunk = r->chunk;
    reader->window_at = start;
    return MP_OK;
}

/* How much of the run from `at` to `end` to read straight into place. Perhaps nothing. */
static int64_t direct_nbytes(const request *r, int64_t at, int64_t end) {
    int64_t block = r->file->block_nbytes;
    int64_t whole = end == r->chunk_nbytes ? end : end - end % block;
    bool is_worth_it = whole - at >= LONG_RUN || whole == r->horizon;
    if (at % block != 0 || !is_worth_it) return 0;
    return mp_min(whole, block_end(r, at + MP_IO_NBYTES)) - at;
}

static mp_status read_run(const request *r, uint8_t *to, int64_t nbytes, int64_t at) {
    const mp_reader *reader = r->reader;
    for (int64_t end = at + nbytes, length = 0; at < end; at += length, to += length) {
        int64_t into = at - reader->window_at, held = (int64_t)reader->window.nbytes;
        if (reader->window_chunk == r->chunk && into >= 0 && into < held) {
            length = mp_min(end - at, held - into);
            memcpy(to, reader->window.data + into, (size_t)length);
        } else {
            length = direct_nbytes(r, at, end);
            MP_TRY(length ? read_blocks(r, to, length, at) : move_window(r, at, end));
        }
    }
    return MP_OK;
}

/* ---- Boxes ---- */

static mp_status locate_chunk(request *r) {
    const int64_t *location = NULL;
    if (r->file->is_foreign) location = mp_location_at(r->entry, r->chunk->offset);
    r->start = location ? location[0] : r->chunk->offset;
    if (r->start < 0)
        return mp_fail(r->err, MP_INVALID, "a chunk of '%s' was not located", r->tensor->key);
    r->chunk_nbytes = r->tensor->itemsize;
    for (int axis = r->tensor->ndim - 1; axis >= 0; axis--) {
        r->strides[axis] = location ? location[1 + axis] : r->chunk_nbytes;
        r->chunk_nbytes +=
            (r->chunk->box[axis].stop - r->chunk->box[axis].start - 1) * r->strides[axis];
    }
    return MP_OK;
}

/* Whether there is a loop, and every run is whole blocks. */
static bool is_aligned(const request *r, const mp_walk *w) {
    int64_t block = r->file->block_nbytes;
    bool are_whole = w->nloops > 0 && w->from % block == 0 && w->run % block == 0;
    for (int i = 0; i < w->nloops; i++)
        are_whole = are_whole && w->loops[i].from_stride % block == 0;
    return are_whole;
}

/* `runs` of whole blocks, from `at`. Mapping a page costs too, so the gaps must not be large. */
static bool read_mapped(request *r, uint8_t *to, int64_t run, int64_t at, mp_loop runs) {
    if (!r->may_map || run * runs.count < MIN_MAPPED || runs.from_stride > 8 * run) return false;
    int64_t block = r->file->block_nbytes;
    const uint8_t *checksums = r->reader->heads[r->chunk->file] + r->chunk->checksums_offset;
    mp_rows rows = {r->start + at,    block,          run, runs.count,
                    runs.from_stride, runs.to_stride, to,  checksums + 4 * (at / block)};
    r->may_map = mp_mapped_read(r->descriptor, &rows);
    return r->may_map;
}

static mp_status read_long_run(request *r, uint8_t *to, int64_t nbytes, int64_t at) {
    if (nbytes < MIN_MAPPED) return read_run(r, to, nbytes, at);
    int64_t block = r->file->block_nbytes, before = mp_min(block_end(r, at) - at, nbytes);
    int64_t whole = (nbytes - before) / block * block, done = before + whole;
    if (!read_mapped(r, to + before, whole, at + before, (mp_loop){.count = 1}))
        return read_run(r, to, nbytes, at);
    int64_t horizon = r->horizon;
    r->horizon = at + before;
    MP_TRY(read_run(r, to, before, at));
    r->horizon = horizon;
    return read_run(r, to + done, nbytes - done, at + done);
}

/* Reads `count` runs of the innermost loop with one system call, and drops the gaps unverified. */
static mp_status scatter_runs(const request *r, const mp_walk *w, int64_t first, int64_t count) {
    const mp_loop *inner = w->loops;
    uint8_t *to = r->out + w->to + first * inner->to_stride, dropped[SHORT_GAP];
    int64_t at = w->from + first * inner->from_stride;
    struct iovec places[2 * SCATTERED_RUNS];
    for (int64_t i = 0; i < count; i++) {
        places[2 * i] = (struct iovec){to + i * inner->to_stride, (size_t)w->run};
        places[2 * i + 1] = (struct iovec){dropped, (size_t)(inner->from_stride - w->run)};
    }
    ssize_t got = mp_read_scattered(r->descriptor, places, (int)(2 * count - 1), r->start + at);
    if (got < 0 && errno != EINTR) return unreadable(r);
    for (int64_t i = 0; i < count; i++, to += inner->to_stride, at += inner->from_stride) {
        if (got < i * inner->from_stride + w->run) MP_TRY(read_at(r, to, w->run, r->start + at));
        MP_TRY(verify(r, to, w->run, at));
    }
    return MP_OK;
}

/* Whether the innermost loop is best read by scatter_runs. */
static bool can_scatter(const request *r, const mp_walk *w) {
    int64_t gap = w->loops[0].from_stride - w->run;
    return is_aligned(r, w) && w->run >= MIN_SCATTERED && w->run < LONG_RUN && gap >= 0 &&
           gap <= SHORT_GAP;
}

/* Reads all the runs of the innermost loop if there is a quick way, and says so in `*is_read`. */
static mp_status read_inner_loop(request *r, const mp_walk *w, bool *is_read) {
    *is_read = is_aligned(r, w) && read_mapped(r, r->out + w->to, w->run, w->from, w->loops[0]);
    if (*is_read || !can_scatter(r, w)) return MP_OK;
    for (int64_t first = 0, count = w->loops[0].count; first < count; first += SCATTERED_RUNS)
        MP_TRY(scatter_runs(r, w, first, mp_min(SCATTERED_RUNS, count - first)));
    *is_read = true;
    return MP_OK;
}

static mp_status read_overlap(void *context, const mp_chunk *chunk, const mp_range *overlap) {
    (void)overlap;
    request *r = context;
    MP_TRY(open_chunk(r, chunk));
    MP_TRY(locate_chunk(r));
    mp_walk w;
    int64_t short_gap = mp_max(r->file->block_nbytes - 1, SHORT_GAP);
    mp_walk_start(&w, r->tensor, chunk->box, r->strides, r->box, short_gap);
    r->may_map = !r->file->is_foreign;
    int advanced = w.nclose;
    do {
        if (advanced >= w.nclose) r->horizon = w.from + w.span;
        bool is_read = false;
        if (w.loops[0].index == 0) MP_TRY(read_inner_loop(r, &w, &is_read));
        if (!is_read) MP_TRY(read_long_run(r, r->out + w.to, w.run, w.from));
        advanced = mp_walk_advance(&w, is_read ? 1 : 0);
    } while (advanced < w.nloops);
    return MP_OK;
}

mp_status mp_reader_read(mp_reader *reader, const char *key, int ndim, const mp_range *box,
                         void *out, size_t nbytes, mp_error *err) {
    request r = {.reader = reader, .box = box, .out = out, .err = err};
    MP_TRY(mp_catalog_require(reader->catalog, key, ndim, box, &r.entry, err));
    r.tensor = &r.entry->tensor;
    if ((size_t)mp_box_nbytes(r.tensor, box) != nbytes)
        return mp_fail(err, MP_INVALID, "that piece of '%s' has %" PRId64 " bytes, not %zu", key,
                       mp_box_nbytes(r.tensor, box), nbytes);
    return mp_entry_search(r.entry, box, read_overlap, &r);
}
