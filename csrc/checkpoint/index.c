/* The index file, version 1: a catalog as bytes. Decoding checks every number before using it. */
#include <string.h>

#include "checkpoint/internal.h"

enum { VERSION = 1 };
static const char MAGIC[8] = "MEGAPAR";

/* ---- Encoding ---- */

static void put_file(mp_bytes *out, const mp_file *file) {
    mp_put_string(out, file->name);
    mp_put_number(out, file->nbytes);
    mp_put_number(out, file->head_nbytes);
    mp_put_number(out, file->block_nbytes);
    mp_put_number(out, file->head_checksum);
}

static void put_entry(mp_bytes *out, const mp_entry *entry) {
    mp_put_tensor(out, &entry->tensor);
    mp_put_number(out, (int64_t)mp_chunk_count(entry));
    mp_bytes_append(out, entry->chunks.data, entry->chunks.nbytes);
}

mp_status mp_catalog_encode(const mp_catalog *catalog, mp_bytes *out, mp_error *err) {
    size_t start = out->nbytes;
    mp_bytes_append(out, MAGIC, sizeof MAGIC);
    mp_put_number(out, VERSION);
    mp_put_number(out, (int64_t)mp_file_count(catalog));
    for (size_t i = 0; i < mp_file_count(catalog); i++)
        put_file(out, mp_file_at(catalog, i));
    mp_put_number(out, (int64_t)mp_entry_count(catalog));
    for (size_t i = 0; i < mp_entry_count(catalog); i++)
        put_entry(out, mp_entry_at(catalog, i));
    if (!out->failed) mp_put_number(out, mp_crc32c(out->data + start, out->nbytes - start));
    return out->failed ? mp_out_of_memory(err) : MP_OK;
}

/* ---- Decoding ---- */

static mp_status malformed(mp_error *err) {
    return mp_fail(err, MP_CORRUPT, "the index is malformed");
}

static mp_status take_file(mp_cursor *in, mp_catalog *catalog, mp_error *err) {
    mp_file file = {.name = (char *)mp_take_string(in)};
    file.nbytes = mp_take_number(in, MP_MAX_NBYTES);
    file.head_nbytes = mp_take_number(in, MP_MAX_NBYTES);
    file.block_nbytes = mp_take_number(in, MP_MAX_NBYTES);
    file.head_checksum = mp_take_number(in, UINT32_MAX);
    return in->failed ? malformed(err) : mp_catalog_add_file(catalog, &file, err);
}

/* Checks a chunk whose file number counts from `first_file`, and makes it count from 0. */
static mp_status adopt_chunk(const mp_catalog *catalog, size_t first_file, const mp_tensor *tensor,
                             mp_chunk *chunk, mp_error *err) {
    if ((uint64_t)chunk->file >= mp_file_count(catalog) - first_file) return malformed(err);
    chunk->file += (int64_t)first_file;
    MP_TRY(mp_box_check(tensor, chunk->box, err));
    const mp_file *file = mp_file_at(catalog, (size_t)chunk->file);
    int64_t nbytes = mp_box_nbytes(tensor, chunk->box);
    int64_t checksums_nbytes = 4 * mp_block_count(nbytes, file->block_nbytes);
    if (nbytes == 0 || chunk->offset < file->head_nbytes || chunk->offset > file->nbytes - nbytes ||
        chunk->checksums_offset < 0 ||
        chunk->checksums_offset > file->head_nbytes - checksums_nbytes)
        return mp_fail(err, MP_CORRUPT, "a chunk of '%s' is empty or lies outside %s", tensor->key,
                       file->name);
    return MP_OK;
}

static mp_status take_entry(mp_cursor *in, mp_catalog *catalog, size_t first_file, mp_error *err) {
    int64_t shape[MP_MAX_DIMS];
    mp_tensor tensor = mp_take_tensor(in, shape);
    if (in->failed) return malformed(err);

    mp_entry *entry = NULL;
    MP_TRY(mp_catalog_declare(catalog, &tensor, &entry, err));
    size_t first = mp_chunk_count(entry), size = mp_chunk_size(entry);
    size_t count = (size_t)mp_take_number(in, (int64_t)(in->left / size));
    const char *chunks = mp_take(in, count * size);
    if (!chunks) return malformed(err);
    mp_bytes_append(&entry->chunks, chunks, count * size);
    if (entry->chunks.failed) return mp_out_of_memory(err);
    for (size_t i = first; i < first + count; i++)
        MP_TRY(adopt_chunk(catalog, first_file, &tensor, mp_chunk_at(entry, i), err));
    return MP_OK;
}

/* Leaves `in` on what lies between the version and the checksum. */
static mp_status take_frame(mp_cursor *in, mp_error *err) {
    const char *magic = mp_take(in, sizeof MAGIC);
    if (!magic || memcmp(magic, MAGIC, sizeof MAGIC) != 0)
        return mp_fail(err, MP_CORRUPT, "the index is damaged: it does not begin with 'MEGAPAR'");
    /* The version comes first, since a later one may be checksummed differently. */
    int64_t version = mp_take_number(in, INT64_MAX), checksum = -1;
    if (version > VERSION)
        return mp_fail(err, MP_CORRUPT,
                       "the index has format version %" PRId64
                       ", and this megapar reads up to version %d. Upgrade megapar",
                       version, VERSION);
    if (version == VERSION && in->left >= sizeof checksum) {
        in->left -= sizeof checksum;
        memcpy(&checksum, in->at + in->left, sizeof checksum);
    }
    if (checksum != mp_crc32c(magic, (size_t)(in->at - magic) + in->left))
        return mp_fail(err, MP_CORRUPT, "the index is damaged or truncated: its checksum is wrong");
    return MP_OK;
}

mp_status mp_catalog_decode(mp_catalog *catalog, const void *data, size_t nbytes, mp_error *err) {
    mp_cursor in = {data, nbytes, false};
    size_t first_file = mp_file_count(catalog);
    MP_TRY(take_frame(&in, err));
    for (int64_t files = mp_take_number(&in, INT64_MAX); files > 0; files--)
        MP_TRY(take_file(&in, catalog, err));
    for (int64_t entries = mp_take_number(&in, INT64_MAX); entries > 0; entries--)
        MP_TRY(take_entry(&in, catalog, first_file, err));
    return in.failed || in.left ? malformed(err) : MP_OK;
}
