/* Fills a box from the chunks that meet it. No byte is accepted without its block's checksum.
 *
 * Whole blocks go from the file straight into place. A block that is needed only in part passes
 * through a window, which is kept, since the next run of bytes is usually in the same block. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "checkpoint/internal.h"

enum { MAX_OPEN = 64, MAX_BLOCKS = MP_IO_NBYTES / MP_BLOCK_NBYTES };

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
    const mp_chunk *window_chunk; /* NULL, or the chunk that `window` is a verified block of, */
    int64_t window_at;            /* and where in it. */
};

/* One call of mp_reader_read, and the chunk that it has come to. */
typedef struct {
    mp_reader *reader;
    const mp_tensor *tensor;
    const mp_range *box;
    uint8_t *out;
    mp_error *err;
    const mp_chunk *chunk;
    int64_t chunk_nbytes;
    const mp_file *file;
    int descriptor;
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
        if (got == 0) return mp_fail(r->err, MP_CORRUPT, "%s is truncated", r->file->name);
        done += got;
    }
    return MP_OK;
}

static mp_status check_size(const request *r) {
    struct stat about;
    if (fstat(r->descriptor, &about) != 0) return unreadable(r);
    if (about.st_size == r->file->nbytes) return MP_OK;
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
    r->chunk_nbytes = mp_box_nbytes(r->tensor, chunk->box);
    r->file = mp_file_at(r->reader->catalog, (size_t)chunk->file);
    r->descriptor = slot->descriptor;
    if (slot->file == r->file) return MP_OK;

    release(slot);
    /* Without O_NONBLOCK, a named pipe in the file's place would hang us. */
    r->descriptor = mp_open_in(r->reader->folder, r->file->name, O_RDONLY | O_NONBLOCK);
    if (r->descriptor < 0) return unreadable(r);
    *slot = (handle){r->file, r->descriptor};
    mp_status status = check_size(r);
    if (status == MP_OK && !*head) status = read_head(r, head);
    if (status != MP_OK) release(slot);
    return status;
}

/* ---- Blocks: positions count from the start of the chunk ---- */

/* Reads and verifies up to MAX_BLOCKS whole blocks. */
static mp_status read_blocks(const request *r, uint8_t *to, int64_t nbytes, int64_t at) {
    int64_t block = r->file->block_nbytes;
    const uint8_t *expected = r->reader->heads[r->chunk->file] + r->chunk->checksums_offset;
    uint32_t found[MAX_BLOCKS];
    MP_TRY(read_at(r, to, nbytes, r->chunk->offset + at));
    mp_crc32c_blocks(to, (size_t)nbytes, (size_t)block, found);
    if (memcmp(found, expected + 4 * (at / block), 4 * (size_t)mp_block_count(nbytes, block)) == 0)
        return MP_OK;
    return mp_fail(r->err, MP_CORRUPT,
                   "%s is damaged: the checksum of '%s' is wrong in bytes %" PRId64 " to %" PRId64,
                   r->file->name, r->tensor->key, r->chunk->offset + at,
                   r->chunk->offset + at + nbytes);
}

static mp_status move_window(const request *r, int64_t at) {
    mp_reader *reader = r->reader;
    int64_t start = at - at % r->file->block_nbytes;
    int64_t nbytes = mp_min(r->file->block_nbytes, r->chunk_nbytes - start);
    reader->window_chunk = NULL;
    reader->window.nbytes = 0;
    if (!mp_bytes_grow(&reader->window, (size_t)nbytes)) return mp_out_of_memory(r->err);
    MP_TRY(read_blocks(r, reader->window.data, nbytes, start));
    reader->window_chunk = r->chunk;
    reader->window_at = start;
    return MP_OK;
}

static mp_status read_run(const request *r, uint8_t *to, int64_t nbytes, int64_t at) {
    const mp_reader *reader = r->reader;
    int64_t block = r->file->block_nbytes;
    for (int64_t end = at + nbytes; at < end;) {
        int64_t length = 0, into = at - reader->window_at, held = (int64_t)reader->window.nbytes;
        if (reader->window_chunk == r->chunk && into >= 0 && into < held) {
            length = mp_min(end - at, held - into);
            memcpy(to, reader->window.data + into, (size_t)length);
        } else if (at % block == 0 && (end - at >= block || end == r->chunk_nbytes)) {
            int64_t whole = end == r->chunk_nbytes ? end : end - end % block;
            length = mp_min(whole - at, MAX_BLOCKS * block);
            MP_TRY(read_blocks(r, to, length, at));
        } else {
            MP_TRY(move_window(r, at));
        }
        at += length;
        to += length;
    }
    return MP_OK;
}

/* ---- Boxes ---- */

typedef struct {
    int64_t index, count, from_stride, to_stride;
} loop;

static int64_t length_of(mp_range range) {
    return range.stop - range.start;
}

/* Copies `overlap` as runs of bytes that are contiguous in both the chunk and the box. */
static mp_status read_overlap(void *context, const mp_chunk *chunk, const mp_range *overlap) {
    request *r = context;
    MP_TRY(open_chunk(r, chunk));
    loop loops[MP_MAX_DIMS]; /* The axes that lie outside a run, innermost first. */
    int nloops = 0;
    int64_t run = r->tensor->itemsize, from = 0, to = 0, from_stride = run, to_stride = run;
    for (int axis = r->tensor->ndim - 1; axis >= 0; axis--) {
        int64_t count = length_of(overlap[axis]);
        from += (overlap[axis].start - chunk->box[axis].start) * from_stride;
        to += (overlap[axis].start - r->box[axis].start) * to_stride;
        if (run == from_stride && run == to_stride)
            run *= count;
        else
            loops[nloops++] = (loop){0, count, from_stride, to_stride};
        from_stride *= length_of(chunk->box[axis]);
        to_stride *= length_of(r->box[axis]);
    }
    for (;;) {
        MP_TRY(read_run(r, r->out + to, run, from));
        loop *next = loops;
        for (; next < loops + nloops && ++next->index == next->count; next++) {
            next->index = 0;
            from -= (next->count - 1) * next->from_stride;
            to -= (next->count - 1) * next->to_stride;
        }
        if (next == loops + nloops) return MP_OK;
        from += next->from_stride;
        to += next->to_stride;
    }
}

mp_status mp_reader_read(mp_reader *reader, const char *key, int ndim, const mp_range *box,
                         void *out, size_t nbytes, mp_error *err) {
    const mp_entry *entry = mp_catalog_entry(reader->catalog, key);
    if (!entry || entry->tensor.ndim != ndim)
        return mp_fail(err, MP_INVALID, "there is no tensor '%s' of %d dimensions", key, ndim);
    MP_TRY(mp_box_check(&entry->tensor, box, err));
    if ((size_t)mp_box_nbytes(&entry->tensor, box) != nbytes)
        return mp_fail(err, MP_INVALID, "that piece of '%s' has %" PRId64 " bytes, not %zu", key,
                       mp_box_nbytes(&entry->tensor, box), nbytes);
    request r = {.reader = reader, .tensor = &entry->tensor, .box = box, .out = out, .err = err};
    return mp_entry_search(entry, box, read_overlap, &r);
}
