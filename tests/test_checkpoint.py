"""What is saved comes back: any tiling as any other, in one process and on several ranks."""

import io
import math
import os
import random
import struct
import subprocess
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict
from datetime import timedelta
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist

from megapar import CheckpointError, checkpoint
from megapar.checkpoint import ShardedTensor
from tests.support.ranks import launch

FIXTURE = Path(__file__).parent / "fixtures" / "checkpoint_v1"
DTYPES = ["float32", "bfloat16", "float16", "float64", "int64", "int8", "bool", "complex128"]


def as_tensor(array):
    if array.dtype == ml_dtypes.bfloat16:
        return torch.tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(array)


def random_arrays(seed):
    rng = np.random.default_rng(seed)
    shapes = [tuple(rng.integers(0, 9, ndim)) for ndim in (0, 1, 2, 2, 3, 3, 4, 5)]
    shapes.append((301, 517))  # Many blocks, and rows that straddle them.
    return {
        f"t{i}": np.array(rng.normal(size=shape) * 20).round().astype(rng.choice(DTYPES))
        for i, shape in enumerate(shapes)
    }


def random_tiling(shape, rng):
    boxes = [tuple(slice(0, size) for size in shape)]
    for _ in range(rng.choice([0, 1, 3, 40]) if shape else 0):
        box, axis = boxes.pop(rng.randrange(len(boxes))), rng.randrange(len(shape))
        cut = rng.randint(box[axis].start, box[axis].stop)
        for side in slice(box[axis].start, cut), slice(cut, box[axis].stop):
            boxes.append((*box[:axis], side, *box[axis + 1 :]))
    return boxes


def random_pieces(arrays, seed):
    """This rank's share of a random tiling. Some pieces are strided, and some have replicas."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    rng, pieces = random.Random(seed), []
    for key, array in arrays.items():
        for box in random_tiling(array.shape, rng):
            for replica_id in rng.choice([[0], [(0, 0)], [0, 1], [(0, 1), (0, 0)]]):
                data = as_tensor(array[(*box, ...)])
                if rng.random() < 0.3:
                    data = torch.stack([data, data], -1)[..., 0]
                if rng.randrange(size) == rank:
                    offset = [side.start for side in box]
                    pieces.append(ShardedTensor(key, data, array.shape, offset, replica_id))
    return pieces


def save_tilings(folder, seeds):
    for seed in seeds:
        pieces = random_pieces(random_arrays(seed), seed)
        for piece in pieces:
            if piece.replica_id in (1, (0, 1)):
                piece.data.zero_()
        common = {"rank": dist.get_rank() if dist.is_initialized() else 0}
        path, background = folder / f"{seed}.ckpt", seed % 2 == 1
        checkpoint.save({"pieces": pieces, **common}, path, background).wait()


def load_other_tilings(folder, seeds, **options):
    for seed in seeds:
        expected, pieces = (random_pieces(random_arrays(seed), seed + 1000) for _ in range(2))
        for piece in pieces:
            piece.data.fill_(1)
        common = checkpoint.load({"elsewhere": pieces}, folder / f"{seed}.ckpt", **options)
        assert common == {"pieces": [], "rank": 0}
        for piece, wanted in zip(pieces, expected, strict=True):
            assert torch.equal(piece.data, wanted.data), (seed, piece.key)


def whole(key, data):
    return ShardedTensor(key, data, data.shape, (0,) * data.ndim)


@pytest.mark.parametrize("seed", range(20))
def test_any_tiling_loads_as_any_other_and_reads_whole(tmp_path, seed):
    save_tilings(tmp_path, [seed])
    load_other_tilings(tmp_path, [seed])
    arrays, stored = random_arrays(seed), checkpoint.read(tmp_path / f"{seed}.ckpt")
    assert set(stored) == set(arrays)
    for key, array in arrays.items():
        assert (stored.shape(key), stored.dtype(key)) == (array.shape, array.dtype)
        np.testing.assert_array_equal(stored[key], array, strict=True)


def test_three_ranks_save_and_two_or_one_load(tmp_path):
    launch(3, save_tilings, tmp_path, range(4), backend="gloo")
    assert len(list((tmp_path / "0.ckpt").glob("*.safetensors"))) == 3
    launch(2, load_other_tilings, tmp_path, range(4), backend="gloo")
    load_other_tilings(tmp_path, range(4))


def use_subgroup(path):
    rank, group = dist.get_rank(), dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(CheckpointError, match="not a member"):
            checkpoint.save({}, path, group=group)
        return None
    state = {"w": whole("w", torch.ones(2))} if rank == 2 else {}
    checkpoint.save({**state, "rank": rank}, path, group=group)
    data = torch.zeros(2)
    return checkpoint.load({"w": whole("w", data)}, path, group=group), data.tolist()


def test_a_subgroup_saves_and_loads_alone(tmp_path):
    expected = ({"rank": 1}, [1, 1])
    assert launch(3, use_subgroup, tmp_path / "a", backend="gloo") == [None, expected, expected]


def test_the_safetensors_library_reads_the_shards(tmp_path):
    w = torch.arange(12.0).view(3, 4)
    tensors = {name: w[0, :3].to(getattr(torch, name)) for name in DTYPES}
    tensors |= {'q"\\é': w[1, 1], "w[0:1,0:4]": w[2], "__metadata__": w[1]}
    halves = [ShardedTensor("w", w[:1], (3, 4), (0, 0)), ShardedTensor("w", w[1:], (3, 4), (1, 0))]
    checkpoint.save({"a": halves, "b": [whole(*item) for item in tensors.items()]}, tmp_path / "a")
    found = safetensors.torch.load_file(tmp_path / "a" / "rank-00000.safetensors")
    del found["__checksums__"], found["__common__"]
    tensors["complex128"] = tensors["complex128"].view(torch.uint8)
    for key, suffix in ("w[0:1,0:4]", "[0:4]"), ("__metadata__", "[0:4]"):
        tensors[key + suffix] = tensors.pop(key)
    expected = tensors | {"w[0:1,0:4]": w[:1], "w[1:3,0:4]": w[1:]}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("background", [False, True])
def test_every_dtype_keeps_every_bit(tmp_path, background):
    noise = torch.randint(256, (6, 32), generator=torch.Generator().manual_seed(0)).byte()
    noise[0] = 255  # A NaN with a payload, at every width.
    names = [name for name in checkpoint._chunks.DTYPES if name != "bool"]
    saved = {name: whole(name, noise.view(getattr(torch, name)).T) for name in names}
    checkpoint.save(saved, tmp_path / "a", background).wait()
    found = {name: torch.zeros_like(noise) for name in names}
    asked = {name: whole(name, each.view(getattr(torch, name)).T) for name, each in found.items()}
    checkpoint.load(asked, tmp_path / "a")
    assert [name for name, each in found.items() if not each.equal(noise)] == []


def test_load_converts_floats_and_fills_parameters(tmp_path):
    w = torch.randn(5, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    checkpoint.save({"w": whole("w", w)}, tmp_path / "a")
    dtypes = torch.float32, torch.bfloat16, torch.float64
    targets = [torch.nn.Parameter(torch.zeros(5, 3, dtype=dtype)) for dtype in dtypes]
    stale = targets[0].square().sum()
    checkpoint.load({"w": [whole("w", target) for target in targets]}, tmp_path / "a")
    assert all(torch.equal(target, w.to(target.dtype)) for target in targets)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_lazily_conjugated_views_are_saved_and_filled_by_value(tmp_path):
    z = torch.tensor([1 + 2j, 3 - 4j])
    checkpoint.save({"z": whole("z", z.conj())}, tmp_path / "a")
    assert checkpoint.read(tmp_path / "a")["z"].tolist() == [1 - 2j, 3 + 4j]
    target = torch.zeros_like(z)
    checkpoint.load({"z": whole("z", target.conj())}, tmp_path / "a")
    assert torch.equal(target, z)


def common_values():
    """One of each tag. The fixture holds these, so add to them elsewhere."""
    return {
        "scalars": [None, True, 3, -(7**99), 0.1, -0.0, math.inf, math.nan, "é\0", b"\0\xff"],
        "containers": ((), {1}, range(1, 9, 2), ["list"], OrderedDict(b=1, a=2), Counter([3, 3])),
        (1, None): {2.5: Path("a/b"), b"k": timedelta(days=-1, microseconds=7)},
        "torch": [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3])],
        "tensors": [torch.tensor(1.5), torch.arange(6).view(2, 3).T, torch.ones(0, 2).bfloat16()],
        "numpy": [np.float64(2), np.bool_(True), np.str_("s"), np.arange(6, dtype=">i2")[::2]],
        "more numpy": [np.array(1, ml_dtypes.bfloat16), np.zeros((0, 2)), np.datetime64("2020")],
    }


def test_common_values_keep_their_types(tmp_path):
    assert checkpoint.storable(common_values())
    checkpoint.save(common_values(), tmp_path / "a")
    assert repr(checkpoint.load({}, tmp_path / "a")) == repr(common_values())


def test_other_mappings_come_back_as_dicts_without_their_sharded_leaves(tmp_path):
    inner = defaultdict(list, w=whole("w", torch.ones(1)), step=3)
    checkpoint.save({"args": Namespace(lr=0.1), "nested": (inner, defaultdict())}, tmp_path / "a")
    expected = {"args": {"lr": 0.1}, "nested": ({"step": 3}, {})}
    assert repr(checkpoint.load({}, tmp_path / "a")) == repr(expected)
    assert "w" in inner


def fixture_arrays():
    return {
        "weight": np.arange(30, dtype=np.float32).reshape(5, 6),
        "bias": np.arange(7).astype(ml_dtypes.bfloat16),
        "mask": np.arange(24).reshape(2, 3, 4) % 3 == 0,
        "step": np.array(12),
        "empty": np.zeros((0, 3), np.float16),
        "two_blocks": (np.arange(66_000) % 251).astype(np.uint8),
    }


def test_version_1_still_opens():
    """The fixture was written by two ranks. It stands for users' files: never regenerate it."""
    arrays, stored = fixture_arrays(), checkpoint.read(FIXTURE)
    assert set(stored) == set(arrays)
    for key, array in arrays.items():
        np.testing.assert_array_equal(stored[key], array, strict=True)
    data = torch.zeros(2, 4)
    common = checkpoint.load({"w": ShardedTensor("weight", data, (5, 6), (2, 1))}, FIXTURE)
    assert data.tolist() == arrays["weight"][2:4, 1:5].tolist()
    assert repr(common) == repr(common_values())


def read_as_documented(folder):
    """A reader that follows docs/checkpoint-format.md and shares no code with megapar's."""
    index = io.BytesIO((folder / "megapar.index").read_bytes())

    def numbers(count):
        return struct.unpack(f"<{count}q", index.read(8 * count))

    def string():
        return b"".join(iter(lambda: index.read(1), b"\0")).decode()

    assert (string(), *numbers(1)) == ("MEGAPAR", 1)
    files = [((folder / string()).read_bytes(), numbers(4))[0] for _ in range(*numbers(1))]
    for _ in range(*numbers(1)):
        key, dtype, (_, ndim) = string(), string(), numbers(2)
        array = np.zeros(numbers(ndim), "uint8" if dtype == "object" else dtype)
        for _ in range(*numbers(1)):
            file, offset, _ = numbers(3)
            box = array[(*(slice(*numbers(2)) for _ in range(ndim)), ...)]
            box.flat = np.frombuffer(files[file], array.dtype, box.size, offset)
        yield key, array
    assert len(index.read()) == 8


def test_what_is_written_is_what_the_docs_specify(tmp_path):
    save_tilings(tmp_path, [0])
    found = dict(read_as_documented(tmp_path / "0.ckpt"))
    assert found.pop("__common__")[8:].tobytes() == b'["dict","pieces",["list"],"rank",0]'
    np.testing.assert_equal(found, random_arrays(0))


def test_read_needs_no_torch_and_keeps_no_file_open():
    script = f"""if True:
        import os, sys
        from megapar import checkpoint
        before, stored = os.listdir("/proc/self/fd"), checkpoint.read({os.fspath(FIXTURE)!r})
        assert stored["bias"].sum() == 21
        assert "torch" not in sys.modules and os.listdir("/proc/self/fd") == before"""
    subprocess.run([sys.executable, "-c", script], check=True)
