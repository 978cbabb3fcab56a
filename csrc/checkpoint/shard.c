/* Lays out and writes one shard: a safetensors file whose first tensor holds the checksums.
 *
 * The layout depends on shapes alone, so the index is known, and proved, before a byte is written.
 * Keeping the checksums here lets the index grow with the chunks and not with their bytes. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "checkpoint/internal.h"

enum { WRITEBACK_NBYTES = 8 << 20 };

typedef struct {
    size_t piece, entry, chunk;
} stored_piece;

struct mp_shard {
    mp_catalog *catalog;
    mp_file file;
    size_t npieces;
    mp_bytes stored; /* Array of stored_piece. */
    mp_bytes header; /* Safetensors' length and JSON. */
    int64_t data_nbytes, checksums_nbytes;
};

mp_shard *mp_shard_new(const char *name, int64_t block_nbytes) {
    mp_shard *shard = calloc(1, sizeof *shard);
    if (!shard) return NULL;
    shard->catalog = mp_catalog_new();
    shard->file = (mp_file){.name = strdup(name), .block_nbytes = block_nbytes};
    if (shard->catalog && shard->file.name) return shard;
    mp_shard_free(shard);
    return NULL;
}

void mp_shard_free(mp_shard *shard) {
    if (!shard) return;
    mp_catalog_free(shard->catalog);
    free(shard->file.name);
    free(shard->stored.data);
    free(shard->header.data);
    free(shard);
}

static size_t stored_count(const mp_shard *shard) {
    return shard->stored.nbytes / sizeof(stored_piece);
}

static const stored_piece *stored_at(const mp_shard *shard, size_t position) {
    return (const stored_piece *)shard->stored.data + position;
}

mp_status mp_shard_add(mp_shard *shard, const mp_tensor *tensor, const mp_range *box, bool stored,
                       mp_error *err) {
    mp_entry *entry = NULL;
    MP_TRY(mp_catalog_declare(shard->catalog, tensor, &entry, err));
    MP_TRY(mp_box_check(tensor, box, err));
    int64_t nbytes = mp_box_nbytes(tensor, box);
    stored_piece place = {shard->npieces++, (size_t)(entry - mp_entry_at(shard->catalog, 0)),
                          mp_chunk_count(entry)};
    if (!stored || nbytes == 0) return MP_OK;
    if (nbytes > MP_MAX_NBYTES - shard->data_nbytes)
        return mp_fail(err, MP_INVALID, "'%s' is too large for a file", tensor->key);

    /* Both offsets count from the start of their own section until mp_shard_finish. */
    mp_chunk chunk = {.offset = shard->data_nbytes, .checksums_offset = shard->checksums_nbytes};
    mp_bytes_append(&entry->chunks, &chunk, sizeof chunk);
    mp_bytes_append(&entry->chunks, box, (size_t)tensor->ndim * sizeof *box);
    mp_bytes_append(&shard->stored, &place, sizeof place);
    shard->data_nbytes += nbytes;
    shard->checksums_nbytes += 4 * mp_block_count(nbytes, shard->file.block_nbytes);
    return entry->chunks.failed || shard->stored.failed ? mp_out_of_memory(err) : MP_OK;
}

mp_status mp_shard_finish(mp_shard *shard, mp_bytes *out, mp_error *err) {
    if (stored_count(shard) == 0) return mp_catalog_encode(shard->catalog, out, err);
    shard->checksums_nbytes += shard->checksums_nbytes % 8; /* So that the chunks start aligned. */
    mp_header_begin(&shard->header, shard->checksums_nbytes);
    for (size_t i = 0; i < stored_count(shard); i++) {
        const mp_entry *entry = mp_entry_at(shard->catalog, stored_at(shard, i)->entry);
        const mp_chunk *chunk = mp_chunk_at(entry, stored_at(shard, i)->chunk);
        mp_header_add(&shard->header, &entry->tensor, chunk->box,
                      shard->checksums_nbytes + chunk->offset);
    }
    mp_header_end(&shard->header);
    if (shard->header.failed) return mp_out_of_memory(err);

    shard->file.head_nbytes = (int64_t)shard->header.nbytes + shard->checksums_nbytes;
    shard->file.nbytes = shard->file.head_nbytes + shard->data_nbytes;
    for (size_t i = 0; i < stored_count(shard); i++) {
        const mp_entry *entry = mp_entry_at(shard->catalog, stored_at(shard, i)->entry);
        mp_chunk *chunk = mp_chunk_at(entry, stored_at(shard, i)->chunk);
        chunk->offset += shard->file.head_nbytes;
        chunk->checksums_offset += (int64_t)shard->header.nbytes;
    }
    MP_TRY(mp_catalog_add_file(shard->catalog, &shard->file, err));
    return mp_catalog_encode(shard->catalog, out, err);
}

/* ---- Writing ---- */

typedef struct {
    const mp_file *file;
    int descriptor;
    uint8_t *head;
    int64_t flushed; /* The disk has been asked to write all before this offset. */
    mp_error *err;
} output;

static mp_status failed(const output *out, const char *action) {
    return mp_fail(out->err, MP_SYSTEM, "cannot %s %s: %s", action, out->file->name,
                   strerror(errno));
}

static mp_status write_at(const output *out, const uint8_t *data, int64_t nbytes, int64_t offset) {
    for (int64_t done = 0; done < nbytes;) {
        ssize_t put = pwrite(out->descriptor, data + done, (size_t)(nbytes - done), offset + done);
        if (put < 0 && errno == EINTR) continue;
        if (put == 0) errno = ENOSPC;
        if (put <= 0) return failed(out, "write");
        done += put;
    }
    return MP_OK;
}

static mp_status write_chunk(output *out, const mp_chunk *chunk, const uint8_t *data,
                             int64_t nbytes) {
    int64_t block = out->file->block_nbytes, step = mp_block_count(MP_IO_NBYTES, block) * block;
    for (int64_t at = 0; at < nbytes; at += step) {
        int64_t length = mp_min(step, nbytes - at), end = chunk->offset + at + length;
        mp_crc32c_blocks(data + at, (size_t)length, (size_t)block,
                         out->head + chunk->checksums_offset + 4 * (at / block));
        MP_TRY(write_at(out, data + at, length, chunk->offset + at));
        /* Only a hint, so that the disk works while we copy; fsync reports any failure. */
        int64_t ready = end - end % WRITEBACK_NBYTES;
        if (ready > out->flushed)
            (void)sync_file_range(out->descriptor, out->flushed, ready - out->flushed,
                                  SYNC_FILE_RANGE_WRITE);
        out->flushed = ready;
    }
    return MP_OK;
}

static mp_status write_file(const mp_shard *shard, output *out, mp_fetch fetch, void *context) {
    for (size_t i = 0; i < stored_count(shard); i++) {
        const stored_piece *place = stored_at(shard, i);
        const mp_entry *entry = mp_entry_at(shard->catalog, place->entry);
        const mp_chunk *chunk = mp_chunk_at(entry, place->chunk);
        int64_t nbytes = mp_box_nbytes(&entry->tensor, chunk->box);
        const void *data = NULL;
        MP_TRY(fetch(context, place->piece, (size_t)nbytes, &data));
        MP_TRY(write_chunk(out, chunk, data, nbytes));
    }
    memcpy(out->head, shard->header.data, shard->header.nbytes);
    MP_TRY(write_at(out, out->head, shard->file.head_nbytes, 0));
    return fsync(out->descriptor) == 0 ? MP_OK : failed(out, "sync");
}

mp_status mp_shard_write(const mp_shard *shard, const char *folder, mp_fetch fetch, void *context,
                         int64_t *head_checksum, mp_error *err) {
    *head_checksum = -1;
    if (stored_count(shard) == 0) return MP_OK;
    size_t head_nbytes = (size_t)shard->file.head_nbytes;
    output out = {.file = &shard->file, .head = calloc(head_nbytes, 1), .err = err};
    if (!out.head) return mp_out_of_memory(err);
    out.descriptor = mp_open_in(folder, shard->file.name, O_WRONLY | O_CREAT | O_EXCL);
    mp_status status =
        out.descriptor < 0 ? failed(&out, "create") : write_file(shard, &out, fetch, context);
    if (out.descriptor >= 0 && close(out.descriptor) != 0 && status == MP_OK)
        status = failed(&out, "close");
    if (status == MP_OK) *head_checksum = mp_crc32c(out.head, head_nbytes);
    free(out.head);
    return status;
}

int mp_open_in(const char *folder, const char *name, int flags) {
    char path[PATH_MAX];
    if ((size_t)snprintf(path, sizeof path, "%s/%s", folder, name) < sizeof path)
        return open(path, flags | O_CLOEXEC, 0666);
    errno = ENAMETOOLONG;
    return -1;
}
