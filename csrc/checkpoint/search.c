/* Which chunks meet a box, without looking at them all.
 *
 * A tensor's chunks are ordered as the leaves of a balanced tree of bounding boxes. Node 1 has them
 * all; node n gives its first half to node 2n and the rest to node 2n + 1. */
#include <stdlib.h>

#include "checkpoint/internal.h"

enum { LEAF_CHUNKS = 16 };

typedef struct {
    size_t id, first, count;
} node;

static node child(node parent, size_t side) {
    size_t half = parent.count / 2;
    return (node){2 * parent.id + side, parent.first + side * half,
                  side ? parent.count - half : half};
}

static mp_range *bounds_of(const mp_entry *entry, node at) {
    return entry->bounds + at.id * (size_t)entry->tensor.ndim;
}

/* Stores the bounds of a node, and returns the axis along which most chunks lie end to end. */
static int measure(const mp_entry *entry, node at) {
    int best_axis = 0;
    double best = 0;
    for (int axis = 0; axis < entry->tensor.ndim; axis++) {
        mp_range bound = {INT64_MAX, 0};
        double lengths = 0;
        for (size_t i = 0; i < at.count; i++) {
            mp_range range = mp_chunk_at(entry, at.first + i)->box[axis];
            bound = (mp_range){mp_min(bound.start, range.start), mp_max(bound.stop, range.stop)};
            lengths += (double)(range.stop - range.start);
        }
        bounds_of(entry, at)[axis] = bound;
        double score = (double)(bound.stop - bound.start) / lengths;
        if (score > best) {
            best = score;
            best_axis = axis;
        }
    }
    return best_axis;
}

static int64_t start_of(const mp_entry *entry, ptrdiff_t position, int axis) {
    return mp_chunk_at(entry, (size_t)position)->box[axis].start;
}

static void swap(const mp_entry *entry, ptrdiff_t i, ptrdiff_t j) {
    int64_t *a = (int64_t *)mp_chunk_at(entry, (size_t)i);
    int64_t *b = (int64_t *)mp_chunk_at(entry, (size_t)j);
    for (size_t word = 0, count = mp_chunk_size(entry) / sizeof *a; word < count; word++) {
        int64_t kept = a[word];
        a[word] = b[word];
        b[word] = kept;
    }
}

/* Moves the half of a node's chunks that start first to its front: Hoare's selection. */
static void halve(const mp_entry *entry, node at, int axis) {
    ptrdiff_t low = (ptrdiff_t)at.first, high = low + (ptrdiff_t)at.count - 1;
    ptrdiff_t middle = (ptrdiff_t)child(at, 1).first;
    for (uint64_t round = at.id; low < high; round++) {
        ptrdiff_t pick = low + (ptrdiff_t)(mp_scatter(round) % (uint64_t)(high - low + 1));
        int64_t pivot = start_of(entry, pick, axis);
        ptrdiff_t i = low, j = high;
        while (i <= j) {
            while (start_of(entry, i, axis) < pivot)
                i++;
            while (start_of(entry, j, axis) > pivot)
                j--;
            if (i <= j) swap(entry, i++, j--);
        }
        if (j < middle) low = i;
        if (middle < i) high = j;
    }
}

static void build(const mp_entry *entry, node at) {
    if (at.count <= LEAF_CHUNKS) return;
    halve(entry, at, measure(entry, at));
    build(entry, child(at, 0));
    build(entry, child(at, 1));
}

mp_status mp_catalog_arrange(mp_catalog *catalog, mp_error *err) {
    /* This also leaves a 0-d tensor with one chunk, so every tree has an axis to split. */
    MP_TRY(mp_catalog_prove(catalog, err));
    for (size_t i = 0; i < mp_entry_count(catalog); i++) {
        mp_entry *entry = mp_entry_at(catalog, i);
        size_t count = mp_chunk_count(entry);
        if (count <= LEAF_CHUNKS || entry->bounds) continue;
        /* Only nodes above the leaves have bounds, and their ids are below 2 * count / leaf. */
        size_t nodes = 2 * (count / LEAF_CHUNKS + 1);
        entry->bounds = calloc(nodes, (size_t)entry->tensor.ndim * sizeof(mp_range));
        if (!entry->bounds) return mp_out_of_memory(err);
        build(entry, (node){1, 0, count});
    }
    return MP_OK;
}

static mp_status search(const mp_entry *entry, node at, const mp_range *box, mp_visit visit,
                        void *context) {
    mp_range overlap[MP_MAX_DIMS];
    if (at.count > LEAF_CHUNKS) {
        if (!mp_intersect(entry->tensor.ndim, bounds_of(entry, at), box, overlap)) return MP_OK;
        MP_TRY(search(entry, child(at, 0), box, visit, context));
        return search(entry, child(at, 1), box, visit, context);
    }
    for (size_t i = 0; i < at.count; i++) {
        const mp_chunk *chunk = mp_chunk_at(entry, at.first + i);
        if (mp_intersect(entry->tensor.ndim, chunk->box, box, overlap))
            MP_TRY(visit(context, chunk, overlap));
    }
    return MP_OK;
}

mp_status mp_entry_search(const mp_entry *entry, const mp_range *box, mp_visit visit,
                          void *context) {
    return search(entry, (node){1, 0, mp_chunk_count(entry)}, box, visit, context);
}

static mp_status collect(void *context, const mp_chunk *chunk, const mp_range *overlap) {
    (void)overlap;
    mp_bytes_append(context, &(mp_found){chunk->box, chunk->offset}, sizeof(mp_found));
    return MP_OK;
}

mp_status mp_catalog_search(const mp_catalog *catalog, const char *key, int ndim,
                            const mp_range *box, mp_bytes *out, mp_error *err) {
    const mp_entry *entry = NULL;
    MP_TRY(mp_catalog_require(catalog, key, ndim, box, &entry, err));
    MP_TRY(mp_entry_search(entry, box, collect, out));
    return out->failed ? mp_out_of_memory(err) : MP_OK;
}
