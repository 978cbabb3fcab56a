import itertools
import math

import numpy as np
import pytest
import torch

from megapar import ConfigError
from megapar._core import shard


def random_cases(count=200):
    rng = np.random.default_rng(0)
    for _ in range(count):
        n = rng.integers(12)
        numels = rng.choice([0, 1, 63, 64, 65, 200, 1000], n)
        yield numels, rng.integers(-1, 3, n), int(rng.integers(1, 6)), rng.choice([0, 1, 64, 500])


def test_a_small_layout():
    offsets, buckets = shard.layout([100, 10, 300, 5, 70], [1, 1, 0, 1, 1], 2, bucket_size=75)
    assert offsets.tolist() == [704, 640, 0, 512, 384]
    assert buckets.tolist() == [[0, 384, 0], [384, 640, 1], [640, 896, 1]]
    rows = shard.segments([100, 10, 300, 5, 70], offsets, buckets, shards=2, index=1)
    assert rows.tolist() == [[2, 192, 300, 0], [3, 0, 5, 192], [0, 64, 100, 320]]


def test_layouts_keep_their_rules():
    for numels, kinds, shards, bucket_size in random_cases():
        offsets, buckets = shard.layout(numels, kinds, shards, bucket_size)
        edges = [0, *buckets[:, 1]]
        assert buckets[:, 0].tolist() == edges[:-1]
        assert all(edge % (64 * shards) == 0 for edge in edges)
        assert (offsets % 64 == 0).all() and (offsets + numels <= edges[-1]).all()

        waiting = sorted(np.flatnonzero(numels), key=lambda i: (kinds[i], -i))
        for start, stop, kind in buckets:
            held, cursor = 0, start
            while waiting and kinds[waiting[0]] == kind and held < (bucket_size or math.inf):
                i = waiting.pop(0)
                assert cursor <= offsets[i] < cursor + 64
                held, cursor = held + numels[i], offsets[i] + numels[i]
            assert held and cursor <= stop < cursor + 64 * shards
        assert not waiting


def test_a_kind_is_laid_out_alike_whatever_is_beside_it():
    for numels, kinds, shards, bucket_size in random_cases():
        offsets, buckets = shard.layout(numels, kinds, shards, bucket_size)
        for kind in set(buckets[:, 2]):
            chosen, ours = kinds == kind, buckets[buckets[:, 2] == kind, :2]
            alone = shard.layout(numels[chosen], kinds[chosen], shards, bucket_size)
            assert (offsets[chosen] - ours[0, 0]).tolist() == alone[0].tolist()
            assert (ours - ours[0, 0]).tolist() == alone[1][:, :2].tolist()


def test_segments_name_exactly_what_a_reduce_scatter_delivers():
    for numels, kinds, shards, bucket_size in random_cases():
        offsets, buckets = shard.layout(numels, kinds, shards, bucket_size)
        labels = [1 + 10_000 * i + np.arange(numel) for i, numel in enumerate(numels)]
        flat = np.zeros(buckets[:, 1].max(initial=0), dtype=np.int64)
        for offset, label in zip(offsets, labels, strict=True):
            flat[offset : offset + len(label)] = label
        for index in range(shards):
            parts = [np.split(flat[start:stop], shards)[index] for start, stop, _ in buckets]
            expected = np.concatenate([flat[:0], *parts])
            rows = shard.segments(numels, offsets, buckets, shards, index)
            compact = np.zeros_like(expected)
            for parameter, start, stop, at in rows:
                assert 0 <= start < stop <= numels[parameter]
                compact[at : at + stop - start] += labels[parameter][start:stop]
            assert np.array_equal(compact, expected)
            assert (np.diff(rows[:, 3]) > 0).all()


def test_nothing_to_lay_out():
    for numels in [], [0, 0]:
        offsets, buckets = shard.layout(numels, numels, 3, 10)
        assert (offsets.tolist(), buckets.shape) == (numels, (0, 3))
        assert shard.segments(numels, offsets, buckets, 3, 2).shape == (0, 4)


def test_sizes_beyond_32_bits():
    offsets, buckets = shard.layout([2**40, 2**40], [0, 0], 4, 0)
    assert shard.segments([2**40] * 2, offsets, buckets, 4, 3).tolist() == [[0, 2**39, 2**40, 0]]


def test_tables_may_have_any_strides_and_integer_type():
    numels = np.array([100, 9, 300, 9, 70], dtype=np.int32)[::2]
    offsets, buckets = shard.layout(numels, [0, 1, 2], 2, 0)
    rows = shard.segments(numels, offsets, np.asfortranarray(buckets), 2, 0)
    assert rows.tolist() == [[0, 0, 64, 0], [1, 0, 192, 64], [2, 0, 64, 256]]


@pytest.mark.parametrize("shape", [(), (1,), (5,), (3, 4), (2, 1, 3), (3, 3, 3), (2, 3, 1, 4)])
def test_boxes_tile_every_range_in_order(shape):
    tensor = np.arange(math.prod(shape)).reshape(shape)
    for start, stop in itertools.combinations_with_replacement(range(tensor.size + 1), 2):
        boxes = shard.flat_boxes(torch.Size(shape), start, stop)
        assert boxes.shape[1:] == (2, len(shape))
        assert len(boxes) <= max(1, 2 * len(shape) - 1)
        covered = []
        for offset, extent in boxes:
            box = tensor[tuple(map(slice, offset, offset + extent))]
            assert box.size and box.shape == tuple(extent)
            covered += box.ravel().tolist()
        assert covered == list(range(start, stop))


def test_a_whole_tensor_is_one_box_and_an_empty_one_none():
    assert shard.flat_boxes((2**20, 2**30), 0, 2**50).tolist() == [[[0, 0], [2**20, 2**30]]]
    assert shard.flat_boxes((3, 0), 0, 0).shape == (0, 2, 2)


@pytest.mark.parametrize(
    ("function", "args", "error", "message"),
    [
        (shard.layout, ([-1], [0], 1, 0), ConfigError, r"numels\[0\]=-1"),
        (shard.layout, ([1], [0], 0, 0), ConfigError, "shards=0"),
        (shard.layout, ([1], [0], 2**60, 0), ConfigError, "shards="),
        (shard.layout, ([1], [0], 1, -1), ConfigError, "bucket_size=-1"),
        (shard.layout, ([2**62] * 2, [0, 0], 1, 0), ConfigError, r"2\^63"),
        (shard.layout, ([2**63 - 1], [0], 1, 0), ConfigError, r"2\^63"),
        (shard.layout, ([2**63 - 64], [0], 2, 0), ConfigError, r"2\^63"),
        (shard.layout, ([1, 2], [0], 1, 0), ValueError, "kinds has 1"),
        (shard.layout, ([[1]], [0], 1, 0), ValueError, "numels must have one dimension"),
        (shard.layout, ([1.5], [0], 1, 0), TypeError, "numels must hold int64"),
        (shard.segments, ([1], [0], [[0, 64, 0]], 2, 2), ConfigError, "index=2"),
        (shard.segments, ([1], [0], [[0, 64, 0]], 3, 0), ConfigError, "Bucket 0"),
        (shard.segments, ([1], [0], [[64, 128, 0], [0, 64, 0]], 1, 0), ConfigError, "Bucket 1"),
        (shard.segments, ([65], [0], [[0, 64, 0]], 1, 0), ConfigError, "Parameter 0"),
        (shard.segments, ([1], [-1], [[0, 64, 0]], 1, 0), ConfigError, "Parameter 0"),
        (shard.segments, ([1], [0], [], 1, 0), ConfigError, "Parameter 0"),
        (shard.segments, ([9, 9], [0, 8], [[0, 64, 0]], 1, 0), ConfigError, "Parameter 1"),
        (shard.segments, ([1], [0], [[0, 64]], 1, 0), ValueError, r"\(rows, 3\)"),
        (shard.flat_boxes, ((2, 3), 0, 7), ConfigError, "stop=7"),
        (shard.flat_boxes, ((2, 3), 4, 3), ConfigError, "start=4"),
        (shard.flat_boxes, ((2, 3), -1, 3), ConfigError, "start=-1"),
        (shard.flat_boxes, ((-2, -3), 0, 1), ConfigError, r"shape\[0\]=-2"),
        (shard.flat_boxes, ((2**40, 2**40), 0, 1), ConfigError, r"shape\[1\]"),
        (shard.flat_boxes, (None, 0, 1), ValueError, "shape"),
    ],
)
def test_bad_arguments_are_refused(function, args, error, message):
    with pytest.raises(error, match=message):
        function(*args)
