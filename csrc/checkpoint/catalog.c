/* The chunk list in memory. Whatever enters it is checked here, so its users need not check. */
#include <stdlib.h>
#include <string.h>

#include "checkpoint/internal.h"

mp_catalog *mp_catalog_new(void) {
    return calloc(1, sizeof(mp_catalog));
}

void mp_catalog_free(mp_catalog *catalog) {
    if (!catalog) return;
    for (size_t i = 0; i < mp_file_count(catalog); i++)
        free(mp_file_at(catalog, i)->name);
    for (size_t i = 0; i < mp_entry_count(catalog); i++) {
        mp_entry *entry = mp_entry_at(catalog, i);
        free(entry->storage);
        free(entry->chunks.data);
        free(entry->locations.data);
        free(entry->bounds);
    }
    free(catalog->files.data);
    free(catalog->entries.data);
    free(catalog->slots);
    free(catalog);
}

/* ---- Files ---- */

mp_status mp_name_check(const char *name, mp_error *err) {
    for (const char *part = name;; part += strcspn(part, "/") + 1) {
        size_t length = strcspn(part, "/");
        if (length <= 2 && strspn(part, ".") == length) /* "", "." or ".." */
            return mp_fail(err, MP_CORRUPT, "the file name '%s' leads out of the folder", name);
        if (!part[length]) return MP_OK;
    }
}

mp_status mp_catalog_add_file(mp_catalog *catalog, const mp_file *file, mp_error *err) {
    MP_TRY(mp_name_check(file->name, err));
    if (file->head_nbytes < 0 || file->head_nbytes > file->nbytes || file->nbytes > MP_MAX_NBYTES ||
        file->block_nbytes < 1 || file->block_nbytes > MP_MAX_BLOCK_NBYTES)
        return mp_fail(err, MP_CORRUPT, "the sizes of the file '%s' are impossible", file->name);
    char *name = strdup(file->name);
    mp_file *copy = name ? mp_bytes_grow(&catalog->files, sizeof *copy) : NULL;
    if (!copy) {
        free(name);
        return mp_out_of_memory(err);
    }
    *copy = *file;
    copy->name = name;
    return MP_OK;
}

/* ---- Tensors ---- */

/* The slot that holds `key`, or the free one where it belongs. */
static size_t *slot_of(const mp_catalog *catalog, const char *key) {
    for (size_t probe = mp_scatter(mp_crc32c(key, strlen(key)));; probe++) {
        size_t *slot = &catalog->slots[probe & (catalog->nslots - 1)];
        if (!*slot || strcmp(mp_entry_at(catalog, *slot - 1)->tensor.key, key) == 0) return slot;
    }
}

/* Keeps the table at most half full with one more key. */
static bool reserve_slot(mp_catalog *catalog) {
    size_t count = mp_entry_count(catalog);
    if (2 * count < catalog->nslots) return true;
    size_t nslots = count ? 4 * count : 16;
    size_t *slots = calloc(nslots, sizeof *slots);
    if (!slots) return false;
    free(catalog->slots);
    catalog->slots = slots;
    catalog->nslots = nslots;
    for (size_t i = 0; i < count; i++)
        *slot_of(catalog, mp_entry_at(catalog, i)->tensor.key) = i + 1;
    return true;
}

mp_entry *mp_catalog_entry(const mp_catalog *catalog, const char *key) {
    size_t slot = catalog->nslots ? *slot_of(catalog, key) : 0;
    return slot ? mp_entry_at(catalog, slot - 1) : NULL;
}

const mp_tensor *mp_catalog_tensor(const mp_catalog *catalog, size_t position) {
    return position < mp_entry_count(catalog) ? &mp_entry_at(catalog, position)->tensor : NULL;
}

static bool is_possible(const mp_tensor *tensor) {
    int64_t nbytes = tensor->itemsize;
    if (nbytes < 1 || tensor->ndim < 0 || tensor->ndim > MP_MAX_DIMS) return false;
    for (int axis = 0; axis < tensor->ndim; axis++) {
        int64_t size = tensor->shape[axis];
        if (size < 0 || __builtin_mul_overflow(nbytes, mp_max(size, 1), &nbytes)) return false;
    }
    return nbytes <= MP_MAX_NBYTES;
}

static bool agree(const mp_tensor *a, const mp_tensor *b) {
    if (a->ndim != b->ndim || a->itemsize != b->itemsize) return false;
    for (int axis = 0; axis < a->ndim; axis++)
        if (a->shape[axis] != b->shape[axis]) return false;
    return strcmp(a->dtype, b->dtype) == 0;
}

static mp_entry *add_entry(mp_catalog *catalog, const mp_tensor *tensor) {
    size_t key_nbytes = strlen(tensor->key) + 1, dtype_nbytes = strlen(tensor->dtype) + 1;
    int64_t *shape = malloc((size_t)tensor->ndim * sizeof *shape + key_nbytes + dtype_nbytes);
    bool has_room = shape && reserve_slot(catalog);
    mp_entry *entry = has_room ? mp_bytes_grow(&catalog->entries, sizeof *entry) : NULL;
    if (!entry) {
        free(shape);
        return NULL;
    }
    for (int axis = 0; axis < tensor->ndim; axis++)
        shape[axis] = tensor->shape[axis];
    char *key = memcpy(shape + tensor->ndim, tensor->key, key_nbytes);
    char *dtype = memcpy(key + key_nbytes, tensor->dtype, dtype_nbytes);
    *entry = (mp_entry){{key, dtype, tensor->itemsize, tensor->ndim, shape}, .storage = shape};
    *slot_of(catalog, key) = mp_entry_count(catalog);
    return entry;
}

mp_status mp_catalog_declare(mp_catalog *catalog, const mp_tensor *tensor, mp_entry **entry,
                             mp_error *err) {
    if (!is_possible(tensor))
        return mp_fail(err, MP_INVALID, "'%s' has a negative or impossibly large global shape",
                       tensor->key);
    *entry = mp_catalog_entry(catalog, tensor->key);
    if (!*entry) *entry = add_entry(catalog, tensor);
    if (!*entry) return mp_out_of_memory(err);
    const mp_tensor *first = &(*entry)->tensor;
    if (agree(first, tensor)) return MP_OK;
    return mp_fail(err, MP_INVALID,
                   "the pieces of '%s' disagree on its dtype or global shape: %s %s and %s %s",
                   tensor->key, first->dtype, mp_tuple(first->ndim, first->shape).text,
                   tensor->dtype, mp_tuple(tensor->ndim, tensor->shape).text);
}

/* ---- Boxes ---- */

mp_status mp_catalog_require(const mp_catalog *catalog, const char *key, int ndim,
                             const mp_range *box, const mp_entry **entry, mp_error *err) {
    *entry = mp_catalog_entry(catalog, key);
    if (!*entry || (*entry)->tensor.ndim != ndim)
        return mp_fail(err, MP_INVALID, "there is no tensor '%s' of %d dimensions", key, ndim);
    return mp_box_check(&(*entry)->tensor, box, err);
}

mp_status mp_entry_add(mp_entry *entry, const mp_chunk *chunk, const mp_range *box, mp_error *err) {
    mp_bytes_append(&entry->chunks, chunk, sizeof *chunk);
    mp_bytes_append(&entry->chunks, box, (size_t)entry->tensor.ndim * sizeof *box);
    return entry->chunks.failed ? mp_out_of_memory(err) : MP_OK;
}

mp_status mp_box_check(const mp_tensor *tensor, const mp_range *box, mp_error *err) {
    for (int axis = 0; axis < tensor->ndim; axis++) {
        mp_range range = box[axis];
        if (range.start < 0 || range.start > range.stop || range.stop > tensor->shape[axis])
            return mp_fail(err, MP_INVALID,
                           "a piece of '%s' spans %" PRId64 ":%" PRId64
                           " on axis %d, outside the global shape %s",
                           tensor->key, range.start, range.stop, axis,
                           mp_tuple(tensor->ndim, tensor->shape).text);
    }
    return MP_OK;
}

int64_t mp_box_nbytes(const mp_tensor *tensor, const mp_range *box) {
    int64_t nbytes = tensor->itemsize;
    for (int axis = 0; axis < tensor->ndim; axis++)
        nbytes *= box[axis].stop - box[axis].start;
    return nbytes;
}
