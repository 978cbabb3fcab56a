/* Deals parameters into buckets, and buckets into shards. */
#include "shard/shard.h"

#include <inttypes.h>
#include <stdbool.h>
#include <stdlib.h>

typedef struct {
    int64_t key, parameter;
} entry;

static int by_key_then_last_first(const void *left, const void *right) {
    const entry *a = left, *b = right;
    if (a->key != b->key) return a->key < b->key ? -1 : 1;
    return (a->parameter < b->parameter) - (a->parameter > b->parameter);
}

/* The caller frees the result, which is NULL if memory ran out. */
static entry *sorted_by(const int64_t *keys, int64_t count) {
    entry *entries = calloc((size_t)count + 1, sizeof *entries);
    if (!entries) return NULL;
    for (int64_t i = 0; i < count; i++)
        entries[i] = (entry){keys[i], i};
    qsort(entries, (size_t)count, sizeof *entries, by_key_then_last_first);
    return entries;
}

static mp_status check_sizes(const int64_t *numels, int64_t count, int64_t shards, mp_error *err) {
    if (shards < 1 || shards > INT32_MAX)
        return mp_fail(err, MP_INVALID, "shards=%" PRId64 " must be from 1 to %d.", shards,
                       INT32_MAX);
    for (int64_t i = 0; i < count; i++)
        if (numels[i] < 0)
            return mp_fail(err, MP_INVALID, "numels[%" PRId64 "]=%" PRId64 " must be at least 0.",
                           i, numels[i]);
    return MP_OK;
}

/* Moves *cursor on by `count`, then up to a multiple of `unit`. False if that overflows. */
static bool advance(int64_t *cursor, int64_t count, int64_t unit) {
    return !__builtin_add_overflow(*cursor, count, cursor) &&
           !__builtin_add_overflow(*cursor, (unit - *cursor % unit) % unit, cursor);
}

mp_status mp_shard_layout(const int64_t *numels, const int64_t *kinds, int64_t count,
                          int64_t shards, int64_t bucket_size, int64_t *offsets, mp_bucket *buckets,
                          int64_t *bucket_count, mp_error *err) {
    mp_status status = check_sizes(numels, count, shards, err);
    if (status) return status;
    if (bucket_size < 0)
        return mp_fail(err, MP_INVALID,
                       "bucket_size=%" PRId64 " must be a number of elements, or 0 for no limit.",
                       bucket_size);
    entry *order = sorted_by(kinds, count);
    if (!order) return mp_fail(err, MP_NO_MEMORY, "Out of memory.");

    int64_t start = 0, cursor = 0, held = 0;
    bool fits = true;
    *bucket_count = 0;
    for (int64_t i = 0; i < count; i++) {
        int64_t parameter = order[i].parameter, kind = order[i].key;
        offsets[parameter] = cursor;
        fits = advance(&cursor, numels[parameter], MP_SHARD_ALIGNMENT);
        if (!fits) break;
        held += numels[parameter];
        bool kind_ends = i + 1 == count || order[i + 1].key != kind;
        bool full = bucket_size && held >= bucket_size;
        if (!held || !(kind_ends || full)) continue;
        fits = advance(&cursor, 0, MP_SHARD_ALIGNMENT * shards);
        if (!fits) break;
        buckets[(*bucket_count)++] = (mp_bucket){start, cursor, kind};
        start = cursor;
        held = 0;
    }
    free(order);
    return fits ? MP_OK : mp_fail(err, MP_INVALID, "The buffer would have 2^63 elements or more.");
}

static mp_status check_buckets(const mp_flat_layout *layout, int64_t shards, mp_error *err) {
    int64_t previous_stop = 0;
    for (int64_t i = 0; i < layout->bucket_count; i++) {
        mp_bucket bucket = layout->buckets[i];
        if (bucket.start < previous_stop || bucket.stop < bucket.start ||
            (bucket.stop - bucket.start) % shards)
            return mp_fail(err, MP_INVALID,
                           "Bucket %" PRId64 ", from %" PRId64 " to %" PRId64 ", must follow the "
                           "one before and divide into shards=%" PRId64 " equal parts.",
                           i, bucket.start, bucket.stop, shards);
        previous_stop = bucket.stop;
    }
    return MP_OK;
}

/* Walks the parameters, in `order` of offset, and the buckets side by side. */
static mp_status cut_segments(const mp_flat_layout *layout, const entry *order, int64_t shards,
                              int64_t index, mp_shard_segment *segments, int64_t *segment_count,
                              mp_error *err) {
    const mp_bucket *buckets = layout->buckets;
    int64_t b = 0, compact = 0, previous_stop = 0;
    *segment_count = 0;
    for (int64_t i = 0; i < layout->count; i++) {
        int64_t parameter = order[i].parameter, offset = order[i].key;
        int64_t numel = layout->numels[parameter];
        if (!numel) continue;
        for (; b < layout->bucket_count && buckets[b].stop <= offset; b++)
            compact += (buckets[b].stop - buckets[b].start) / shards;
        if (b == layout->bucket_count || offset < previous_stop || offset < buckets[b].start ||
            numel > buckets[b].stop - offset)
            return mp_fail(err, MP_INVALID,
                           "Parameter %" PRId64 ", of %" PRId64 " elements at %" PRId64
                           ", must lie within one bucket and overlap no other parameter.",
                           parameter, numel, offset);
        previous_stop = offset + numel;

        /* The owned part, counted from the start of the parameter. */
        int64_t part = (buckets[b].stop - buckets[b].start) / shards;
        int64_t owned = buckets[b].start + index * part - offset;
        int64_t start = owned > 0 ? owned : 0, stop = owned + part < numel ? owned + part : numel;
        if (start < stop)
            segments[(*segment_count)++] =
                (mp_shard_segment){parameter, start, stop, compact + (start - owned)};
    }
    return MP_OK;
}

mp_status mp_shard_segments(const mp_flat_layout *layout, int64_t shards, int64_t index,
                            mp_shard_segment *segments, int64_t *segment_count, mp_error *err) {
    mp_status status = check_sizes(layout->numels, layout->count, shards, err);
    if (!status) status = check_buckets(layout, shards, err);
    if (status) return status;
    if (index < 0 || index >= shards)
        return mp_fail(err, MP_INVALID, "index=%" PRId64 " must be from 0 to %" PRId64 ".", index,
                       shards - 1);
    entry *order = sorted_by(layout->offsets, layout->count);
    if (!order) return mp_fail(err, MP_NO_MEMORY, "Out of memory.");
    status = cut_segments(layout, order, shards, index, segments, segment_count, err);
    free(order);
    return status;
}
