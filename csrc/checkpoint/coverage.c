/* Whether chunks tile their tensor, in time linear in their number, however they are arranged.
 *
 * Give each coordinate x of each axis an unknown h(x), and weigh a box by the product over its axes
 * of h(stop) - h(start). The differences telescope, so a box weighs the sum of its elements, and
 * the elements' weights are linearly independent. Hence the chunks' weights add up to the tensor's
 * if and only if each element occurs once. We test that identity at a pseudo-random point modulo a
 * 61-bit prime: a true tiling always passes, and a false one with probability at most ndim / 2^61
 * (Schwartz, "Fast probabilistic algorithms for verification of polynomial identities", 1980). */
#include "checkpoint/internal.h"

#define PRIME (((uint64_t)1 << 61) - 1)

static uint64_t multiply(uint64_t a, uint64_t b) {
    __uint128_t product = (__uint128_t)a * b;
    return ((uint64_t)(product & PRIME) + (uint64_t)(product >> 61)) % PRIME;
}

static uint64_t unknown(int axis, int64_t coordinate) {
    return mp_scatter(mp_scatter((uint64_t)coordinate) + (uint64_t)axis) % PRIME;
}

static uint64_t weigh(int ndim, const mp_range *box) {
    uint64_t weight = 1;
    for (int axis = 0; axis < ndim; axis++) {
        uint64_t side = PRIME + unknown(axis, box[axis].stop) - unknown(axis, box[axis].start);
        weight = multiply(weight, side);
    }
    return weight;
}

static bool is_tiled(const mp_entry *entry, const mp_range *region) {
    int ndim = entry->tensor.ndim;
    uint64_t total = 0;
    mp_range overlap[MP_MAX_DIMS];
    for (size_t i = 0, count = mp_chunk_count(entry); i < count; i++)
        if (mp_intersect(ndim, mp_chunk_at(entry, i)->box, region, overlap))
            total = (total + weigh(ndim, overlap)) % PRIME;
    return total == weigh(ndim, region);
}

/* Halves a `region` that is not tiled until it is the first element at fault. */
static void narrow(const mp_entry *entry, mp_range *region) {
    for (int axis = 0; axis < entry->tensor.ndim; axis++) {
        while (region[axis].stop - region[axis].start > 1) {
            mp_range whole = region[axis];
            int64_t middle = whole.start + (whole.stop - whole.start) / 2;
            region[axis].stop = middle;
            if (is_tiled(entry, region)) region[axis] = (mp_range){middle, whole.stop};
        }
    }
}

static mp_status blame(const mp_catalog *catalog, const mp_entry *entry, const mp_range *element,
                       mp_error *err) {
    const mp_tensor *tensor = &entry->tensor;
    int64_t position[MP_MAX_DIMS] = {0};
    for (int axis = 0; axis < tensor->ndim; axis++)
        position[axis] = element[axis].start;
    const char *holder = NULL;
    mp_range overlap[MP_MAX_DIMS];
    for (size_t i = 0; i < mp_chunk_count(entry); i++) {
        const mp_chunk *chunk = mp_chunk_at(entry, i);
        if (!mp_intersect(tensor->ndim, chunk->box, element, overlap)) continue;
        const char *name = mp_file_at(catalog, (size_t)chunk->file)->name;
        if (holder)
            return mp_fail(err, MP_INVALID,
                           "the pieces of '%s' overlap: element %s is in both %s and %s. "
                           "Only one copy may have replica_id 0",
                           tensor->key, mp_tuple(tensor->ndim, position).text, holder, name);
        holder = name;
    }
    return mp_fail(err, MP_INVALID,
                   "the pieces of '%s' leave a gap: none with replica_id 0 holds element %s of the "
                   "global shape %s",
                   tensor->key, mp_tuple(tensor->ndim, position).text,
                   mp_tuple(tensor->ndim, tensor->shape).text);
}

mp_status mp_catalog_prove(const mp_catalog *catalog, mp_error *err) {
    mp_range region[MP_MAX_DIMS] = {{0}};
    for (size_t i = 0; i < mp_entry_count(catalog); i++) {
        const mp_entry *entry = mp_entry_at(catalog, i);
        for (int axis = 0; axis < entry->tensor.ndim; axis++)
            region[axis] = (mp_range){0, entry->tensor.shape[axis]};
        if (is_tiled(entry, region)) continue;
        narrow(entry, region);
        return blame(catalog, entry, region, err);
    }
    return MP_OK;
}
