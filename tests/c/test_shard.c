/* Results fit their stated capacity, and extreme sizes overflow nothing. */
#include "check.h"
#include "shard/shard.h"

enum { COUNT = 5 };

static void check_shards_own_everything(const int64_t *numels, int64_t shards, int64_t limit) {
    const int64_t kinds[COUNT] = {INT64_MAX, 0, INT64_MIN, 0, 0};
    int64_t offsets[COUNT], owned[COUNT] = {0}, count;
    mp_bucket buckets[COUNT];
    CHECK(mp_shard_layout(numels, kinds, COUNT, shards, limit, offsets, buckets, &count, NULL) ==
          MP_OK);
    mp_flat_layout layout = {numels, offsets, COUNT, buckets, count};
    for (int64_t index = 0; index < shards; index++) {
        mp_shard_segment segments[COUNT];
        CHECK(mp_shard_segments(&layout, shards, index, segments, &count, NULL) == MP_OK);
        for (int64_t i = 0; i < count; i++) {
            CHECK(segments[i].start == owned[segments[i].parameter]);
            owned[segments[i].parameter] = segments[i].stop;
        }
    }
    for (int i = 0; i < COUNT; i++)
        CHECK(owned[i] == numels[i]);
}

static void test_layouts(void) {
    const int64_t sizes[] = {0, 1, 1000, INT64_MAX / 6};
    for (int choice = 0; choice < 4 * 4 * 4 * 4 * 4; choice++) {
        int64_t numels[COUNT];
        for (int i = 0, digits = choice; i < COUNT; i++, digits /= 4)
            numels[i] = sizes[digits % 4];
        for (int64_t shards = 1; shards < 5; shards++)
            for (int64_t limit = 0; limit < 3; limit++)
                check_shards_own_everything(numels, shards, limit);
    }
}

static void test_overflow_is_refused(void) {
    const int64_t numels[] = {INT64_MAX, INT64_MAX}, kinds[] = {0, 0};
    int64_t offsets[] = {INT64_MIN, INT64_MAX}, count;
    mp_bucket buckets[2] = {{0, INT64_MAX, 0}};
    mp_shard_segment segments[2];
    mp_flat_layout layout = {numels, offsets, 2, buckets, 1};
    CHECK(mp_shard_segments(&layout, 1, 0, segments, &count, NULL) == MP_INVALID);
    CHECK(mp_shard_layout(numels, kinds, 2, 1, 0, offsets, buckets, &count, NULL) == MP_INVALID);
    CHECK(mp_flat_boxes(numels, 2, 0, 0, NULL, &count, NULL) == MP_INVALID);
}

static void test_boxes_reach_their_capacity_and_no_more(void) {
    const int64_t shape[] = {3, 3, 4};
    int64_t boxes[5][2][3], count, most = 0;
    for (int64_t start = 0; start <= 36; start++)
        for (int64_t stop = start; stop <= 36; stop++) {
            CHECK(mp_flat_boxes(shape, 3, start, stop, (int64_t *)boxes, &count, NULL) == MP_OK);
            if (count > most) most = count;
        }
    CHECK(most == mp_flat_boxes_capacity(3));
}

int main(void) {
    test_layouts();
    test_overflow_is_refused();
    test_boxes_reach_their_capacity_and_no_more();
    return 0;
}
