"""Replicas share the writing and the reading, and a load takes no more than it needs."""

import math
import os
import random
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megapar import CheckpointError, checkpoint
from megapar._core import checkpoint as core
from megapar.checkpoint import ShardedObject, ShardedTensor, _chunks
from megapar.checkpoint._chunks import Chunk, ChunkSource
from megapar.checkpoint._plan import Holdings, plan_save
from tests.support.ranks import launch
from tests.test_checkpoint import load_other_tilings, random_tiling, save_tilings, whole

ALGORITHMS = ["broadcast", "gather_rounds", "gather_object"]
ROWS = [40, 36, 30, 22, 20, 18, 14, 10, 8, 6, 6, 4, 2, 2, 2]


def model(tp, replica_id, fill=1):
    """Half the rows of some tensors."""
    halves = (torch.arange(rows * 512.0).view(rows, 512).chunk(2)[tp] * fill for rows in ROWS)
    return {
        i: ShardedTensor.from_rank_offsets(f"w{i}", half, (0, tp, 2), replica_id=replica_id)
        for i, half in enumerate(halves)
    }


def written(path):
    return [file.stat().st_size for file in sorted(path.glob("*.safetensors"))]


def nbytes_asked(path, state, **options):
    """Load, and return how many bytes of tensors each rank asked of the files."""
    source, counts = checkpoint.open_source(path), []
    read = source.read
    source.read = lambda *args: counts.append(args[-1].nbytes) or read(*args)
    checkpoint.load(state, source, **options)
    every = [None] * dist.get_world_size()
    dist.all_gather_object(every, sum(counts))
    return every


def share(folder):
    _chunks.SLAB_NBYTES = 5000
    rank, total = dist.get_rank(), sum(ROWS) * 512 * 4
    dp, tp = divmod(rank, 2)
    across, beside = (
        dist.new_subgroups_by_enumeration(g)[0] for g in ([[0, 2], [1, 3]], [[0, 1], [2, 3]])
    )
    for name, options, files in (
        ("main", {}, 2),
        ("world", {"parallel_save": True}, 4),
        ("dp", {"parallel_save": True, "share_within": across}, 4),
        ("tp", {"parallel_save": True, "share_within": beside}, 2),
    ):
        checkpoint.save(model(tp, (0, dp)), folder / name, True, **options).wait()
        assert written(folder / name) == pytest.approx([total / files] * files, rel=0.03), name

    assert sum(nbytes_asked(folder / "world", model(tp, dp))) == 2 * total
    for algorithm in ALGORITHMS:
        for group in None, across:
            state, options = model(tp, dp, fill=0), {"exchange_algo": algorithm}
            asked = nbytes_asked(
                folder / "dp", state, parallel_load=True, share_within=group, **options
            )
            assert sum(asked) == total and asked == pytest.approx([total / 4] * 4, rel=0.03)
            assert all(state[i].data.equal(each.data) for i, each in model(tp, dp).items())

    save_tilings(folder, range(3))
    for seed, algorithm in enumerate(ALGORITHMS):
        load_other_tilings(folder, [seed], parallel_load=True, exchange_algo=algorithm)

    dist.barrier()
    if rank == 0:
        os.truncate(folder / "dp" / "rank-00003.safetensors", 100)
    with pytest.raises(CheckpointError, match=r"rank-00003\S* is truncated"):
        checkpoint.load(model(tp, dp), folder / "dp", parallel_load=True, share_within=across)
    use_objects(folder / "objects", rank)


def use_objects(path, rank):
    def state(value, offset=rank):
        return {
            "rng": {"mine": ShardedObject("rng", value, (2, 2), divmod(offset, 2))},
            "copies": [ShardedObject("copy", value, replica_id=rank)],
        }

    checkpoint.save(state(torch.tensor(rank)), path, parallel_save=True)
    asked = state(None, 3 - rank)
    assert checkpoint.load(asked, path) == {"rng": {"mine": 3 - rank}, "copies": []}
    assert (asked["rng"]["mine"].data, asked["copies"][0].data) == (3 - rank, 0)
    with pytest.raises(CheckpointError, match=r"'rng/shard_\*' overlap"):
        checkpoint.save(state(0, 0), path)
    with pytest.raises(CheckpointError, match="no object 'copy/shard_1_2'"):
        checkpoint.load({"o": ShardedObject("copy", None, (2,), (1,))}, path)
    asked = {"o": state(None)["rng"], "w": whole(f"w{rank % 2}", torch.ones(1))}
    assert checkpoint.compare(asked, path) == (["copy/shard_0_1"], ["w0", "w1"])
    assert checkpoint.load(asked, path, strict=False)["o"] == {"mine": rank}


def test_replicas_share_the_writing_and_the_reading(tmp_path):
    launch(4, share, tmp_path, backend="strict")


@pytest.mark.parametrize("seed", range(10))
def test_a_plan_writes_each_box_once_and_follows_the_greedy_rule(seed):
    rng, ranks = random.Random(seed), 6
    held, teams = [[] for _ in range(ranks)], [rng.randrange(2) for _ in range(ranks)]
    items = []
    for key in "abc":
        for box in random_tiling((30, 30), rng):
            offset, shape = tuple(s.start for s in box), tuple(s.stop - s.start for s in box)
            main, *copies = rng.sample(range(ranks), rng.randint(1, ranks))
            for rank in main, *copies:
                role = core.MAIN if rank == main else core.REPLICA
                held[rank].append((key, "int8", 1, (30, 30), offset, shape, role))
            holders = sorted(rank for rank in (main, *copies) if teams[rank] == teams[main])
            items += [(holders, math.prod(shape), held[main][-1][:6])] * (0 not in shape)
    loads, expected = Counter(), [set() for _ in range(ranks)]
    for holders, nbytes, piece in sorted(items, key=lambda i: (len(i[0]), -i[1], i[0][0])):
        writer = min(holders, key=loads.__getitem__)
        loads[writer] += nbytes
        expected[writer].add(piece)
    plan = plan_save(
        [Holdings(core.holdings(tuple(h)), t) for h, t in zip(held, teams, strict=True)]
    )
    for rank, pieces in enumerate(held):
        chosen = [p[:6] for p, writes in zip(pieces, plan.share_of(rank), strict=True) if writes]
        assert sorted(chosen) == sorted(expected[rank])


def nbytes_read():
    return int(Path("/proc/thread-self/io").read_text().split()[1])


@pytest.mark.skipif(not Path("/proc/thread-self/io").exists(), reason="reads are not counted")
@pytest.mark.parametrize("box", [np.s_[64:96, :], np.s_[:, 2048:3072], np.s_[5:7, 10:20]])
def test_a_load_reads_little_more_than_its_box(tmp_path, box):
    w = torch.arange(256 * 8192.0).view(256, 8192)
    checkpoint.save({"w": whole("w", w)}, tmp_path / "a")
    checkpoint.load({}, tmp_path / "a")  # Its imports read files too.
    piece = ShardedTensor("w", torch.zeros(w[box].shape), w.shape, [s.start or 0 for s in box])
    before = nbytes_read()
    with open(tmp_path / "a" / "rank-00000.safetensors", "r+b"):  # So that it is not mapped.
        checkpoint.load({"w": piece}, tmp_path / "a")
    assert nbytes_read() - before < piece.data.nbytes + 30_000
    assert piece.data.equal(w[box])


@pytest.mark.parametrize("mapped", [True, False])
@pytest.mark.parametrize("saved_parts", [1, 3])
@pytest.mark.parametrize("box", [np.s_[:, :, 1024:2048], np.s_[:, 1:198, 1024:], np.s_[:, :, :]])
def test_rows_of_whole_blocks_go_into_place_and_are_verified(tmp_path, saved_parts, box, mapped):
    w = torch.arange(2 * 201 * 3072.0).view(2, 201, 3072)
    cells = enumerate(w.chunk(saved_parts, 2))
    saved = [ShardedTensor.from_rank_offsets("w", c, (2, i, saved_parts)) for i, c in cells]
    checkpoint.save({"w": saved}, tmp_path / "a")
    piece = ShardedTensor("w", torch.zeros(w[box].shape), w.shape, [s.start or 0 for s in box])
    file = tmp_path / "a" / "rank-00000.safetensors"
    with file.open("rb" if mapped else "r+b"):  # A file that may be truncated is not mapped.
        checkpoint.load({"w": piece}, tmp_path / "a")
    assert piece.data.equal(w[box])
    file.write_bytes(file.read_bytes().replace(w[1, 66, 1500:1502].numpy().tobytes(), bytes(8)))
    with pytest.raises(CheckpointError, match="checksum of 'w'"):
        checkpoint.load({"w": piece}, tmp_path / "a")


@pytest.mark.parametrize("seed", range(4))
def test_long_runs_may_start_and_end_anywhere(tmp_path, seed):
    rng, w = random.Random(seed), np.random.default_rng(seed).bytes(19_000_001)
    w = torch.frombuffer(bytearray(w), dtype=torch.uint8)
    cut = rng.randrange(1_000_000)
    saved = [
        ShardedTensor("w", w[:cut], w.shape, (0,)),
        ShardedTensor("w", w[cut:], w.shape, (cut,)),
    ]
    checkpoint.save({"w": saved}, tmp_path / "a", async_save=seed % 2 == 1).wait()
    start, stop = rng.randrange(1_000_000), len(w) - rng.choice([0, 1, 5000])
    data = torch.zeros_like(w)
    checkpoint.load({"w": ShardedTensor("w", data[start:stop], w.shape, (start,))}, tmp_path / "a")
    assert data[start:stop].equal(w[start:stop]) and not (data[:start].any() or data[stop:].any())


def truncate_while_loading(path):
    w = torch.arange(4e6)
    for delay_s in 0.001, 0.002, 0.003, 0.005, 0.008:
        checkpoint.save({"w": whole("w", w)}, path)
        source, data = checkpoint.open_source(path), torch.zeros_like(w)
        cutter = threading.Timer(delay_s, os.truncate, (path / "rank-00000.safetensors", 50_000))
        cutter.start()
        with pytest.raises(CheckpointError, match="truncated"):
            while True:
                checkpoint.load({"w": whole("w", data)}, source)
        cutter.join()


def test_a_file_that_is_truncated_during_a_load_does_not_kill_the_process(tmp_path):
    launch(1, truncate_while_loading, tmp_path / "a")


@pytest.mark.parametrize("directly", [True, False])
def test_a_converted_piece_passes_through_slabs_unless_it_is_staged(
    tmp_path, monkeypatch, directly
):
    monkeypatch.setattr(_chunks, "SLAB_NBYTES", 100)
    w, sizes = torch.arange(360.0).view(3, 4, 30), []
    checkpoint.save({"w": whole("w", w)}, tmp_path / "a")
    source, data = (
        checkpoint.open_source(tmp_path / "a"),
        torch.zeros(30, 4, 3).double().permute(2, 1, 0),
    )
    read = source.read
    source.read = lambda *args: sizes.append(args[-1].nbytes) or read(*args)
    checkpoint.load({"w": whole("w", data)}, source, load_directly_on_device=directly)
    assert data.equal(w.double()) and max(sizes) == (100 if directly else w.nbytes)


def test_prepended_axes_and_a_vocabulary_of_another_size(tmp_path):
    w = torch.arange(1.0, 25).view(2, 4, 3)

    def layer(i, data, *cells, **options):
        cells = (0, i, 2), *cells
        return ShardedTensor.from_rank_offsets("w", data, *cells, prepend_axis_num=1, **options)

    checkpoint.save({"w": [layer(i, w[i]) for i in range(2)]}, tmp_path / "a")
    assert np.array_equal(checkpoint.read(tmp_path / "a")["w"], w)
    padded = torch.ones(9, 3)
    thirds = [
        layer(1, p, (1, i, 3), allow_shape_mismatch=True) for i, p in enumerate(padded.chunk(3))
    ]
    checkpoint.load({"w": thirds}, tmp_path / "a")
    assert padded.equal(torch.cat([w[1], torch.zeros(5, 3)]))


@pytest.mark.parametrize("seed", range(8))
def test_foreign_chunks_may_have_any_strides(tmp_path, seed):
    rng, array = random.Random(seed), np.arange(9 * 50 * 70, dtype=np.int32).reshape(9, 50, 70)
    contents, chunks = bytearray(b"odd"), []
    for box in random_tiling(array.shape, rng):
        order = rng.sample(range(3), 3)
        stored = np.pad(array[box].transpose(order), (0, rng.choice([0, 1, 20])))
        stored = np.ascontiguousarray(stored)
        strides = tuple(stored.strides[order.index(axis)] // 4 for axis in range(3))
        offset = tuple(side.start for side in box)
        chunks.append(Chunk("data", len(contents), offset, array[box].shape, strides))
        contents += stored.tobytes()
    (tmp_path / "data").write_bytes(contents)
    source = ChunkSource("other", tmp_path, {"w": ("int32", array.shape, chunks)})
    for box in random_tiling(array.shape, rng):
        data = torch.zeros(array[box].shape, dtype=torch.int32)
        checkpoint.load(
            {"w": ShardedTensor("w", data, array.shape, [s.start for s in box])}, source
        )
        assert np.array_equal(data, array[box])
    os.truncate(tmp_path / "data", 5)
    with pytest.raises(CheckpointError, match="data is truncated: it ends within 'w'"):
        checkpoint.verify(source)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("format='zip' must be one of", lambda p: checkpoint.save({}, p, format="zip")),
        ("writers=0", lambda p: checkpoint.save({}, p, writers=0)),
        ("exchange_algo='ring'", lambda p: checkpoint.load({}, p, exchange_algo="ring")),
        ("remote URLs", lambda _: checkpoint.save({}, "s3://bucket/a", async_save=True)),
        ("remote URLs", lambda _: checkpoint.Saver().remove("gs://bucket/a")),
    ],
)
def test_a_bad_option_is_refused(tmp_path, message, call):
    checkpoint.save({}, tmp_path / "a")
    with pytest.raises(CheckpointError, match=message):
        call(tmp_path / "a")
