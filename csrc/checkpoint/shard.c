/* Lays out and writes one shard: a safetensors file whose first tensor holds the checksums.
 *
 * Keeping the checksums here lets the index grow with the chunks and not with their bytes. */
#include <stdlib.h>
#include <string.h>

#include "checkpoint/internal.h"

typedef struct {
    size_t entry, chunk;
} stored_piece;

struct mp_shard {
    mp_catalog *catalog;
    mp_file file;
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

mp_status mp_shard_add(mp_shard *shard, const mp_tensor *tensor, const mp_range *box,
                       mp_error *err) {
    int64_t block = shard->file.block_nbytes;
    if (block < 1 || block > MP_MAX_BLOCK_NBYTES)
        return mp_fail(err, MP_INVALID, "a block cannot have %" PRId64 " bytes", block);
    mp_entry *entry = NULL;
    MP_TRY(mp_catalog_declare(shard->catalog, tensor, &entry, err));
    if (!box) return MP_OK;
    MP_TRY(mp_box_check(tensor, box, err));
    int64_t nbytes = mp_box_nbytes(tensor, box);
    if (nbytes == 0) return MP_OK;
    if (nbytes > MP_MAX_NBYTES - shard->data_nbytes)
        return mp_fail(err, MP_INVALID, "'%s' is too large for a file", tensor->key);

    stored_piece place = {(size_t)(entry - mp_entry_at(shard->catalog, 0)), mp_chunk_count(entry)};
    /* Both offsets count from the start of their own section until `lay_out`. */
    mp_chunk chunk = {.offset = shard->data_nbytes, .checksums_offset = shard->checksums_nbytes};
    MP_TRY(mp_entry_add(entry, &chunk, box, err));
    mp_bytes_append(&shard->stored, &place, sizeof place);
    shard->data_nbytes += nbytes;
    shard->checksums_nbytes += 4 * mp_block_count(nbytes, block);
    return shard->stored.failed ? mp_out_of_memory(err) : MP_OK;
}

static mp_status lay_out(mp_shard *shard, mp_error *err) {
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
    return MP_OK;
}

/* A huge page of the file at a time, so that the bytes are still in a cache for the copy. */
static mp_status write_chunk(mp_output *out, uint8_t *checksums, int64_t block, mp_part part) {
    const uint8_t *data = part.data;
    int64_t nbytes = (int64_t)part.nbytes;
    for (int64_t at = 0, summed = 0, end = 0; at < nbytes; at = end) {
        end = mp_min(at + MP_HUGE_NBYTES - (part.seek + at) % MP_HUGE_NBYTES, nbytes);
        int64_t length = mp_min(mp_block_count(end, block) * block, nbytes) - summed;
        mp_crc32c_blocks(data + summed, (size_t)length, (size_t)block,
                         checksums + 4 * (summed / block));
        summed += length;
        MP_TRY(mp_output_write(out, data + at, end - at, part.seek + at));
    }
    return MP_OK;
}

static mp_status write_contents(const mp_shard *shard, mp_output *out, uint8_t *head, mp_next next,
                                void *context) {
    for (size_t i = 0; i < stored_count(shard); i++) {
        const mp_entry *entry = mp_entry_at(shard->catalog, stored_at(shard, i)->entry);
        const mp_chunk *chunk = mp_chunk_at(entry, stored_at(shard, i)->chunk);
        int64_t nbytes = mp_box_nbytes(&entry->tensor, chunk->box);
        mp_part part = {.seek = -1};
        MP_TRY(next(context, &part));
        if (part.nbytes != (size_t)nbytes)
            return mp_fail(out->err, MP_INVALID, "a piece of '%s' has %zu bytes, not %" PRId64,
                           entry->tensor.key, part.nbytes, nbytes);
        part.seek = chunk->offset;
        MP_TRY(write_chunk(out, head + chunk->checksums_offset, shard->file.block_nbytes, part));
    }
    memcpy(head, shard->header.data, shard->header.nbytes);
    return mp_output_write(out, head, shard->file.head_nbytes, 0);
}

static mp_status write_file(mp_shard *shard, const char *folder, mp_next next, void *context,
                            mp_error *err) {
    size_t head_nbytes = (size_t)shard->file.head_nbytes;
    uint8_t *head = calloc(head_nbytes, 1);
    if (!head) return mp_out_of_memory(err);
    mp_output out;
    mp_status status = mp_output_open(&out, folder, shard->file.name, false, err);
    if (status == MP_OK)
        status = mp_output_close(&out, write_contents(shard, &out, head, next, context));
    shard->file.head_checksum = mp_crc32c(head, head_nbytes);
    free(head);
    return status;
}

mp_status mp_shard_write(mp_shard *shard, const char *folder, mp_next next, void *context,
                         mp_bytes *description, mp_error *err) {
    if (stored_count(shard) > 0) {
        MP_TRY(lay_out(shard, err));
        MP_TRY(write_file(shard, folder, next, context, err));
        MP_TRY(mp_catalog_add_file(shard->catalog, &shard->file, err));
    }
    return mp_catalog_encode(shard->catalog, description, err);
}
