"""Other programs read what we write, and we read what they write."""

import io
import json
import pickle
import random
import shutil
import subprocess
import sys
import warnings
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import timedelta
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from megapar import checkpoint
from megapar._core.shard import flat_boxes
from megapar.checkpoint import ShardedObject, ShardedTensor
from tests.support.formats import MEGATRON, SHARDED, assert_same, assorted, by_torch, save
from tests.support.ranks import launch
from tests.support.shared import vector

VALUES = {
    "numbers": [1, 2**70, -0.5, True, None, float("inf")],
    "text": ("é", b"\xff\0", b""),
    "containers": [{1, 2}, OrderedDict(a=1), Counter(a=2), range(1, 9, 2), torch.Size([2, 3])],
    "others": [Path("a/b"), timedelta(1, 2, 3), torch.bfloat16, torch.device("cpu")],
    7: {"tensor": torch.arange(6.0).view(2, 3), "scalar": np.float32(2), "empty": torch.zeros(0)},
    "arrays": [np.arange(4, dtype=np.uint32).reshape(2, 2), np.ones(2, ml_dtypes.bfloat16)],
}


@pytest.mark.parametrize("name", MEGATRON)
def test_megatrons_checkpoints_read_exactly(name):
    found = checkpoint.read(vector(name) / "checkpoint")
    assert_same(found, load_file(vector(name) / "expected.safetensors"))
    state = ShardedObject("decoder.layers.mlp.linear_fc1._extra_state", "unread", (2,), (1,))
    assert checkpoint.load({"state": state}, vector(name) / "checkpoint") == {"state": None}
    assert state.data is None


def test_nemos_folder_is_found_by_its_name(tmp_path):
    shutil.copytree(vector("ckpt_zarr") / "checkpoint", tmp_path / "weights")
    assert_same(checkpoint.read(tmp_path), load_file(vector("ckpt_zarr") / "expected.safetensors"))


def test_reading_needs_no_torch(tmp_path):
    paths = [save({"w": torch.ones(3)}, tmp_path / format, format) for format in SHARDED]
    torch.save({"w": torch.ones(3)}, tmp_path / "plain")
    save_file({"w": torch.ones(3)}, tmp_path / "safe")
    code = (
        "import sys; sys.modules['torch'] = None; from megapar.checkpoint import read\n"
        "print(sum(read(path)['w'].sum() for path in sys.argv[1:]))"
    )
    command = [sys.executable, "-c", code, *paths, tmp_path / "plain", tmp_path / "safe"]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[1]) == b"15.0\n"


def strided():
    base = torch.arange(240.0)
    return {
        "transposed": base[:24].clone().view(4, 6).T,
        "channels_last": base.view(2, 3, 5, 8).contiguous(memory_format=torch.channels_last),
        "slice": base.view(12, 20)[2:9:2, 3::3],
        "expanded": base[5:9].expand(3, 4),
        "parameter": torch.nn.Parameter(base.view(-1, 8)),
    }


def assert_boxes_load(path, expected):
    rng = random.Random(0)
    for key, tensor in expected.items():
        for _ in range(5):
            box = [slice(*sorted(rng.sample(range(n + 1), 2))) for n in tensor.shape]
            wanted = tensor.detach()[tuple(box)]
            piece = ShardedTensor(
                key, torch.empty_like(wanted), tensor.shape, [a.start for a in box]
            )
            checkpoint.load({"piece": piece}, path)
            assert torch.equal(piece.data, wanted), key


def test_torchs_checkpoint_reads(tmp_path):
    tensors = assorted() | strided()
    settings = {"groups": [{"lr": 0.1, "betas": (0.9, 0.99)}, {"lr": 0.2}], "step": 7}
    by_torch("save", tensors | {"nested": {"w": torch.ones(2), **settings}}, tmp_path)
    assert_same(checkpoint.read(tmp_path), tensors | {"nested.w": torch.ones(2)})
    assert checkpoint.load({}, tmp_path) == {"nested": settings}
    assert_boxes_load(tmp_path, strided())


@pytest.mark.parametrize("checksums", [True, False])
def test_a_plain_state_dict_reads(tmp_path, checksums):
    tensors = assorted() | strided()
    torch.serialization.set_crc32_options(checksums)
    try:
        torch.save(tensors | {"more": {"w": torch.ones(2), "n": 3}}, tmp_path / "model.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(checkpoint.read(tmp_path / "model.pt"), tensors | {"more.w": torch.ones(2)})
    assert checkpoint.load({}, tmp_path / "model.pt") == {"more": {"n": 3}}
    assert_boxes_load(tmp_path / "model.pt", strided())


def test_a_lightning_file_keeps_its_values_in_the_common_part(tmp_path):
    model = torch.nn.BatchNorm1d(3)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 3)).square().sum().backward()
    optimizer.step()
    rare = [Namespace(a=1), deque([1], 3), frozenset([2]), 1j, slice(1, 2), bytearray(b"a")]
    extra = {"_extra_state": {"scale": torch.ones(1)}}
    saved = {"state_dict": model.state_dict() | extra, "optimizer_states": [optimizer.state_dict()]}
    more = {"rare": rare, "plainer": [defaultdict(list, a=[1]), io.BytesIO(b"fp8")]}
    torch.save(saved | more | {"values": VALUES}, tmp_path / "last.ckpt")
    moments = {
        f"optimizer_states.0.state.{i}.{name}": state[name]
        for i, state in optimizer.state_dict()["state"].items()
        for name in ("exp_avg", "exp_avg_sq")
    }
    assert_same(checkpoint.read(tmp_path / "last.ckpt"), model.state_dict() | moments)
    common = checkpoint.load({}, tmp_path / "last.ckpt")
    assert common["optimizer_states"][0]["state"] == {0: {"step": 1}, 1: {"step": 1}}
    assert repr((common["values"], common["rare"])) == repr((VALUES, rare))
    assert common["state_dict"] == extra
    assert common["plainer"] == [{"a": [1]}, b"fp8"]


@pytest.mark.parametrize("format", SHARDED)
def test_values_and_objects_come_back(tmp_path, format):
    note = ShardedObject("note", {"rng": np.arange(3)}, (2,), (1,))
    other = ShardedObject("note", None, (2,), (0,))
    save(assorted(), tmp_path / "a", format, values=VALUES, note=note, other=other)
    note.data = None
    assert repr(checkpoint.load({"note": note}, tmp_path / "a")["values"]) == repr(VALUES)
    assert note.data["rng"].tolist() == [0, 1, 2]
    assert_same(checkpoint.read(tmp_path / "a"), assorted())
    assert checkpoint.read(tmp_path / "a").source.format == format
    by_torch_itself = torch.load(tmp_path / "a/common.pt", weights_only=False)
    assert repr(by_torch_itself) == repr({"values": VALUES})


def ragged(tensors, rank, size, seed):
    """Return a rank's pieces of seeded tilings: flat ranges, as an optimizer has, or slices."""
    rng, pieces = random.Random(seed), []
    for key, tensor in tensors.items():
        shape = tuple(tensor.shape)
        axis = rng.randrange(-1, len(shape))
        length = tensor.numel() if axis < 0 else shape[axis]
        start, stop = [0, *sorted(rng.choices(range(length + 1), k=size - 1)), length][rank:][:2]
        if not tensor.numel():
            boxes = [((0,) * len(shape), shape)]
        elif axis < 0:
            boxes = flat_boxes(shape, start, stop).tolist()
        else:
            extent = [stop - start if a == axis else n for a, n in enumerate(shape)]
            boxes = [([start * (a == axis) for a in range(len(shape))], extent)]
        for offset, extent in boxes:
            box = tuple(slice(at, at + n) for at, n in zip(offset, extent, strict=True))
            pieces.append(ShardedTensor(key, tensor[box].clone(), shape, offset))
    return pieces


SEEDS = range(4)


def save_and_load_tilings(folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    rank, size = dist.get_rank(), dist.get_world_size()
    for format in SHARDED:
        for seed in SEEDS:
            path, pieces = folder / f"{format}-{seed}", ragged(assorted(), rank, size, seed)
            checkpoint.save({"pieces": pieces}, path, seed % 2 == 1, format=format).wait()
            wanted, loaded = (ragged(assorted(), rank, size, seed + 100) for _ in range(2))
            for piece in loaded:
                piece.data.copy_(torch.ones(piece.data.shape))
            checkpoint.load({"pieces": loaded}, path)
            assert_same(*({i: p.data for i, p in enumerate(each)} for each in (loaded, wanted)))
    mesh, weight = init_device_mesh("cpu", (size,)), assorted()["net.weight"]
    split = {f"axis{a}": distribute_tensor(weight, mesh, [Shard(a)]) for a in (0, 1)}
    dcp.save(split, checkpoint_id=folder / "dtensors")


@pytest.fixture(scope="module")
def tilings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tilings")
    launch(3, save_and_load_tilings, folder, backend="gloo")
    return folder


def test_torchs_dtensors_read(tilings):
    expected = dict.fromkeys(["axis0", "axis1"], assorted()["net.weight"])
    assert_same(checkpoint.read(tilings / "dtensors"), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_torch_loads_ours(tilings, seed):
    blank = {key: torch.ones(t.shape).to(t.dtype) for key, t in assorted().items()}
    assert_same(by_torch("load", blank, tilings / f"torch_dist-{seed}"), assorted())


def test_fsdp_dtensor_is_nested_as_nemos(tilings, tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with warnings.catch_warnings(action="ignore"):
        dcp_to_torch_save(tilings / "fsdp_dtensor-0", tmp_path / "whole.pt")
    found, expected = torch.load(tmp_path / "whole.pt"), assorted()
    moment = expected.pop("optimizer.state.exp_avg.net.weight")
    assert_same(found["model"], expected)
    assert_same(found["optimizer_states"]["state"]["net.weight"], {"exp_avg": moment})
    assert not (tilings / "fsdp_dtensor-0/metadata.json").exists()


@pytest.mark.parametrize("seed", SEEDS)
def test_zarr_reads_ours(tilings, seed):
    import zarr

    # The library knows only NumPy's own dtypes.
    expected = {k: t for k, t in assorted().items() if k not in ("net.cube", "eight")}
    group = zarr.open_group(tilings / f"zarr-{seed}", mode="r")
    assert_same({key: group[key][...] for key in expected}, expected)
    checkpoint.verify(tilings / f"zarr-{seed}")


def test_our_zarr_is_megatrons_byte_for_byte(tmp_path):
    key, theirs = "output_layer.weight", vector("ckpt_zarr")
    halves = load_file(theirs / "expected.safetensors")[key].chunk(2)
    pieces = [ShardedTensor(key, half, (48, 16), (24 * i, 0)) for i, half in enumerate(halves)]
    checkpoint.save({"pieces": pieces}, tmp_path / "ours", format="zarr").wait()
    for name in ("metadata.json", f"{key}/.zarray", f"{key}/0.0", f"{key}/1.0"):
        pair = [
            (folder / name).read_bytes() for folder in (tmp_path / "ours", theirs / "checkpoint")
        ]
        first, second = pair if name[-1] == "0" else map(json.loads, pair)
        assert first == second


@pytest.mark.parametrize(("order", "separator"), [("C", "."), ("F", "/")])
def test_zarrs_arrays_read(tmp_path, order, separator):
    import zarr

    path, tensor = save({}, tmp_path / "a", "zarr"), strided()["channels_last"] + 1
    array = zarr.create_array(
        path / "w",
        shape=tuple(tensor.shape),
        chunks=(1, 2, 3, 5),
        dtype="float32",
        order=order,
        compressors=None,
        zarr_format=2,
        chunk_key_encoding={"name": "v2", "separator": separator},
    )
    array[...] = tensor.numpy()
    assert_same(checkpoint.read(path), {"w": tensor})
    assert_boxes_load(path, {"w": tensor})


def save_flattened(folder):
    """As Megatron's optimizer does: a 4 by 6 tensor in two 4 by 3 cells, each cut in two runs."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed._shard import sharded_tensor as st

    cells = [cell.flatten() for cell in torch.arange(24.0).view(4, 6).chunk(2, dim=1)]
    shards = [
        st.Shard.from_tensor_and_offsets(cells[i][a:b].view(1, 1, -1).clone(), [0, i, a], 0)
        for i, cut in enumerate([5, 10])
        for a, b in [(0, cut), (cut, 12)]
    ]
    dcp.save({"m": st.init_from_local_shards(shards, 1, 2, 12)}, checkpoint_id=folder)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.mcore_data = {"m": {"nd_reformulated_orig_global_shape": (4, 6)}}
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_flattened_state_gets_its_true_shape(tmp_path):
    launch(1, save_flattened, tmp_path, backend="gloo")
    assert_same(checkpoint.read(tmp_path), {"m": torch.arange(24.0).view(4, 6)})
    assert_boxes_load(tmp_path, {"m": torch.arange(24.0).view(4, 6)})


def test_safetensors_read_as_a_file_or_a_folder(tmp_path):
    save_file(assorted(), tmp_path / "model.safetensors")
    assert_same(checkpoint.read(tmp_path / "model.safetensors"), assorted())
    assert_same(checkpoint.read(tmp_path), assorted())


def test_a_load_opens_only_the_files_that_it_needs(tmp_path):
    halves = [ShardedTensor("w", torch.ones(2), (4,), (2 * i,)) for i in range(2)]
    checkpoint.save({"halves": halves}, tmp_path / "a", format="zarr").wait()
    (tmp_path / "a/w/1").write_bytes(bytes(8))
    halves[0].data.zero_()
    checkpoint.load({"half": halves[0]}, tmp_path / "a")
    assert halves[0].data.tolist() == [1, 1]
