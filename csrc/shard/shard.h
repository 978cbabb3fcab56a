/* Where parameters lie in one flat buffer, and which part of it each rank owns.
 * Sizes and offsets count elements. The caller provides all results' memory. */
#ifndef MP_SHARD_H
#define MP_SHARD_H

#include <stdint.h>

#include "base/status.h"

/* Every parameter, and every shard of a bucket, starts at a multiple of this: whole cache lines
 * for any dtype, and the alignment that cuBLAS wants for its fastest kernels. */
enum { MP_SHARD_ALIGNMENT = 64 };

/* The range of the buffer that one collective moves. */
typedef struct {
    int64_t start, stop, kind;
} mp_bucket;

/* Places `count` parameters, writing offsets[count] and at most `count` buckets.
 *
 * Kinds are laid in ascending order and share no bucket. Within a kind the last parameter comes
 * first, as its gradient does. A bucket closes once its parameters have `bucket_size` elements
 * (0: no limit), and is padded to a multiple of MP_SHARD_ALIGNMENT * shards; none is empty.
 * What a kind's buckets hold, and where, does not depend on the other kinds. */
mp_status mp_shard_layout(const int64_t *numels, const int64_t *kinds, int64_t count,
                          int64_t shards, int64_t bucket_size, int64_t *offsets, mp_bucket *buckets,
                          int64_t *bucket_count, mp_error *err);

/* A layout, borrowed. */
typedef struct {
    const int64_t *numels, *offsets;
    int64_t count;
    const mp_bucket *buckets;
    int64_t bucket_count;
} mp_flat_layout;

/* Elements [start, stop) of a parameter, and where they begin in their owner's compact buffer. */
typedef struct {
    int64_t parameter, start, stop, compact;
} mp_shard_segment;

/* Shard `index` owns the index-th equal part of every bucket, and its compact buffer is those parts
 * end to end. Writes what they hold, padding aside, in buffer order: at most layout->count
 * segments, none empty. */
mp_status mp_shard_segments(const mp_flat_layout *layout, int64_t shards, int64_t index,
                            mp_shard_segment *segments, int64_t *segment_count, mp_error *err);

static inline int64_t mp_flat_boxes_capacity(int64_t ndim) {
    return ndim ? 2 * ndim - 1 : 1;
}

/* Tiles elements [start, stop) of a row-major tensor with boxes, in order, each contiguous in
 * memory. Writes boxes[mp_flat_boxes_capacity(ndim)][2][ndim]: each box's offset, then extent. */
mp_status mp_flat_boxes(const int64_t *shape, int64_t ndim, int64_t start, int64_t stop,
                        int64_t *boxes, int64_t *box_count, mp_error *err);

#endif
