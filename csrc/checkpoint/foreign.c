/* The chunks of other formats. A format lists their boxes, and locates each before it is read,
 * since to find where a chunk's elements begin it may have to parse that chunk's own framing. */
#include "checkpoint/internal.h"

mp_status mp_catalog_list_file(mp_catalog *catalog, const char *name, mp_error *err) {
    mp_file file = {.name = (char *)name, .block_nbytes = 1, .is_foreign = true};
    return mp_catalog_add_file(catalog, &file, err);
}

/* A location has room for strides, but until it is located it holds the chunk's shape there. */
static mp_status add_location(mp_entry *entry, const mp_range *box, mp_error *err) {
    int64_t *location = mp_bytes_grow(&entry->locations, mp_location_size(entry));
    if (!location) return mp_out_of_memory(err);
    location[0] = -1;
    for (int axis = 0; axis < entry->tensor.ndim; axis++)
        location[1 + axis] = box[axis].stop - box[axis].start;
    return MP_OK;
}

static int64_t location_count(const mp_entry *entry) {
    return (int64_t)(entry->locations.nbytes / mp_location_size(entry));
}

mp_status mp_catalog_list(mp_catalog *catalog, const mp_tensor *tensor, const mp_range *box,
                          int64_t file, mp_error *err) {
    mp_entry *entry = NULL;
    MP_TRY(mp_catalog_declare(catalog, tensor, &entry, err));
    if (!box) return MP_OK;
    if ((uint64_t)file >= mp_file_count(catalog) || !mp_file_at(catalog, (size_t)file)->is_foreign)
        return mp_fail(err, MP_INVALID, "a chunk of '%s' is in no listed file", tensor->key);
    MP_TRY(mp_box_check(tensor, box, err));
    mp_chunk chunk = {.file = file, .offset = location_count(entry)};
    MP_TRY(add_location(entry, box, err));
    return mp_box_nbytes(tensor, box) ? mp_entry_add(entry, &chunk, box, err) : MP_OK;
}

/* Adds `count` steps of `stride` to `*end`; false if that leaves what a file can hold. */
static bool reach(int64_t *end, int64_t count, int64_t stride) {
    int64_t nbytes = 0;
    if (__builtin_mul_overflow(count, stride, &nbytes) || nbytes < 0) return false;
    return !__builtin_add_overflow(*end, nbytes, end) && *end <= MP_MAX_NBYTES;
}

mp_status mp_catalog_locate(mp_catalog *catalog, const char *key, int64_t number, int64_t start,
                            int ndim, const int64_t *strides, mp_error *err) {
    const mp_entry *entry = mp_catalog_entry(catalog, key);
    if (!entry || entry->tensor.ndim != ndim || number < 0 || number >= location_count(entry))
        return mp_fail(err, MP_INVALID, "'%s' has no such chunk of %d dimensions", key, ndim);
    int64_t *location = mp_location_at(entry, number), itemsize = entry->tensor.itemsize;
    if (location[0] >= 0) return MP_OK;

    int64_t end = start, steps[MP_MAX_DIMS] = {0};
    bool fits = start >= 0 && reach(&end, 1, itemsize);
    for (int axis = 0; fits && axis < ndim; axis++)
        if (location[1 + axis] > 1)
            fits = reach(&steps[axis], strides[axis], itemsize) &&
                   reach(&end, location[1 + axis] - 1, steps[axis]);
    if (!fits)
        return mp_fail(err, MP_CORRUPT, "a chunk of '%s' has an impossible offset or strides", key);
    location[0] = start;
    for (int axis = 0; axis < ndim; axis++)
        location[1 + axis] = steps[axis];
    return MP_OK;
}
