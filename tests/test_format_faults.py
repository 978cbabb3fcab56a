"""Bad checkpoints of other formats: each is refused by name, and none runs code."""

import enum
import json
import os
import pickle
import random
import resource
import shutil
import sys
import types
import zipfile
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file

from megapar import CheckpointError, checkpoint
from megapar.checkpoint import ShardedObject, ShardedTensor
from megapar.cli import main
from tests.support.formats import SHARDED, assert_same, bits, by_torch, save, whole
from tests.support.ranks import launch
from tests.support.training import refusal

TENSORS = {"w": torch.arange(24.0).view(4, 6), "b": torch.arange(5)}


def written(folder, format):
    """Return the path of a small checkpoint, and its files."""
    halves = [ShardedTensor("w", TENSORS["w"][2 * i :][:2], (4, 6), (2 * i, 0)) for i in range(2)]
    state = {"w": halves, "b": whole("b", TENSORS["b"]), "note": ShardedObject("note", "hi")}
    path = folder / "saved"
    if format in SHARDED:
        checkpoint.save(state | {"step": 7}, path, format=format).wait()
    else:
        more = ["--max-shard-size=50"] if format == "hf" else []
        source = save(TENSORS, folder / "source", "megapar")
        assert main(["checkpoint", "convert", str(source), str(path), f"--to={format}", *more]) == 0
    return path, sorted(file for file in [path, *path.rglob("*")] if file.is_file())


def everything(path):
    stored = checkpoint.read(path)
    objects = {name: stored.source.object(name) for name in stored.source.objects}
    return {key: bits(stored[key]) for key in stored}, stored.source.common(), objects


def outcome(path):
    try:
        return everything(path)
    except CheckpointError as error:
        return str(error)


# Files that no reader needs.
OPTIONAL = {".zgroup", ".zattrs"}


@pytest.mark.parametrize("format", [*SHARDED, "hf", "ckpt"])
def test_a_flipped_bit_is_refused_or_changes_nothing(tmp_path, format):
    path, files = written(tmp_path, format)
    good, rng, refused = everything(path), random.Random(0), 0
    for file in files:
        original = file.read_bytes()
        for position in rng.choices(range(len(original)), k=int(os.environ.get("FLIPS", "25"))):
            damaged = bytearray(original)
            damaged[position] ^= 1 << rng.randrange(8)
            file.write_bytes(damaged)
            found = outcome(path)
            refused += isinstance(found, str)
            assert isinstance(found, str) or found == good, (file, position)
        file.write_bytes(original)
    assert refused


@pytest.mark.parametrize("format", [*SHARDED, "hf", "ckpt"])
def test_a_changed_value_names_its_file_and_key(tmp_path, format):
    path, files = written(tmp_path, format)
    needle = TENSORS["w"][3].numpy().tobytes()
    (file,) = [file for file in files if needle in file.read_bytes()]
    file.write_bytes(file.read_bytes().replace(needle, bytes([needle[0] ^ 1]) + needle[1:]))
    assert file.name in outcome(path) and "'w'" in outcome(path) and "checksum" in outcome(path)


@pytest.mark.parametrize("format", [*SHARDED, "hf", "ckpt"])
def test_a_truncated_or_missing_file_is_named(tmp_path, format):
    path, files = written(tmp_path, format)
    good = everything(path)
    for file in files:
        original = file.read_bytes()
        for length in (len(original) // 2, 0, None):
            file.unlink() if length is None else file.write_bytes(original[:length])
            found = outcome(path)
            harmless = file.name in OPTIONAL or (file.name, length) == ("metadata.json", None)
            assert (harmless and found == good) or file.name in found, (file, length, found)
        file.write_bytes(original)


def edited_metadata(folder, edit):
    by_torch("save", {"w": TENSORS["w"]}, folder)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    (place,) = metadata.storage_data.values()
    edit(metadata, metadata.state_dict_metadata["w"], place)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    return folder


def reshaped(_, tensor, __):
    tensor.size = tensor.chunks[0].sizes = torch.Size([6, 4])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m, t, p: setattr(t, "size", torch.Size([5, 6])), "'w'"),
        (lambda m, t, p: t.chunks.append(t.chunks[0]), "'w'"),
        (lambda m, t, p: m.storage_data.clear(), "'w': no file is listed"),
        (reshaped, r"'w': __0_0.distcp does not have the float32 tensor of shape \(6, 4\)"),
        (lambda m, t, p: setattr(t.properties, "dtype", torch.int32), "not have the int32 tensor"),
        (lambda m, t, p: setattr(m, "version", "2.0.0"), ".metadata: its version is '2.0.0'"),
        (lambda m, t, p: setattr(p, "relative_path", "../x"), "'../x' leads out"),
        (lambda m, t, p: setattr(p, "relative_path", "/x"), "'/x' leads out"),
        (lambda m, t, p: setattr(p, "offset", -1), "-1 is not a size"),
        (lambda m, t, p: setattr(p, "transform_descriptors", ["stream.zstd/1"]), "stream.zstd"),
    ],
)
def test_bad_torch_metadata_is_refused(tmp_path, edit, message):
    with pytest.raises(CheckpointError, match=message):
        everything(edited_metadata(tmp_path, edit))


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("metadata.json", {"sharded_backend_version": 2}, "metadata.json has sharded_backend_v"),
        ("w/.zarray", {"zarr_format": 3}, "w/.zarray: zarr_format=3"),
        ("w/.zarray", {"compressor": {"id": "zlib"}}, "w/.zarray: compressor="),
        ("w/.zarray", {"dtype": "|O"}, "w/.zarray: dtype="),
        ("w/.zarray", {"shape": [2**50, 6]}, "w/2.0 is missing"),
        ("w/.zarray", {"chunks": [0, 6]}, "w/.zarray"),
        ("w/.zarray", {"chunks": [2, 3]}, "w/0.0 has 48 bytes"),
        ("w/.zarray", {"dimension_separator": "/../"}, "leads out"),
    ],
)
def test_bad_zarr_metadata_is_refused(tmp_path, name, fields, message):
    path, _ = written(tmp_path, "zarr")
    (path / ".zattrs").unlink()
    (path / name).write_text(json.dumps(json.loads((path / name).read_text()) | fields))
    with pytest.raises(CheckpointError, match=message):
        everything(path)


@pytest.mark.parametrize("key", ["../w", "a/b", ".zattrs", "common.pt"])
def test_a_key_that_is_no_folder_name_is_refused_by_zarr(tmp_path, key):
    path = save(TENSORS, tmp_path / "a", "zarr")
    with pytest.raises(CheckpointError, match="cannot be a folder's name"):
        save({key: torch.ones(1)}, path, "zarr")
    assert_same(checkpoint.read(path), TENSORS)
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"data_offsets": [5, 9]}, "'b': there is a gap or an overlap"),
        ({"data_offsets": [3, 7]}, "'b': there is a gap or an overlap"),
        ({"shape": [5]}, "'b': 4 bytes are not"),
        ({"shape": [-2, -2]}, "'b': -2 is not a size"),
        ({"dtype": "F4"}, "'b': the dtype 'F4'"),
        ({"shape": [3], "data_offsets": [4, 7]}, "1 bytes after its last tensor"),
    ],
)
def test_a_bad_safetensors_header_is_refused(tmp_path, second, message):
    first = {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}
    header = json.dumps({"a": first, "b": first | {"data_offsets": [4, 8]} | second}).encode()
    (tmp_path / "x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(CheckpointError, match=f"x.safetensors.*{message}"):
        everything(tmp_path / "x.safetensors")


def test_an_index_cannot_lead_out_of_its_folder(tmp_path):
    save_file(TENSORS, tmp_path / "outside.safetensors")
    (tmp_path / "model").mkdir()
    index = {"weight_map": {"w": "../outside.safetensors"}}
    (tmp_path / "model/model.safetensors.index.json").write_text(json.dumps(index))
    assert "'../outside.safetensors' leads out" in outcome(tmp_path / "model")


def test_weights_that_another_tool_changed_are_not_called_damaged(tmp_path):
    path, _ = written(tmp_path, "hf")
    file = path / json.loads((path / "model.safetensors.index.json").read_text())["weight_map"]["w"]
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    save_file({"w": -TENSORS["w"]}, file, metadata)
    assert_same(checkpoint.read(path), TENSORS | {"w": -TENSORS["w"]})


@pytest.mark.parametrize("name", ["model.safetensors", "weights"])
def test_a_folder_with_more_than_weights_is_never_replaced(tmp_path, name):
    (tmp_path / "tokenizer.json").touch()
    save(TENSORS, tmp_path / name, "zarr") if name == "weights" else save_file(
        TENSORS, tmp_path / name
    )
    with pytest.raises(CheckpointError, match="left alone"):
        save(TENSORS, tmp_path, "megapar")
    assert_same(checkpoint.read(tmp_path), TENSORS)


@pytest.mark.parametrize("format", SHARDED)
def test_a_save_replaces_any_format(tmp_path, format):
    save({"old": torch.ones(1)}, tmp_path / "a", format)
    assert_same(checkpoint.read(save(TENSORS, tmp_path / "a", "megapar")), TENSORS)


@pytest.mark.parametrize("format", SHARDED)
def test_two_saves_are_never_mixed(tmp_path, format):
    opened = checkpoint.read(save(TENSORS, tmp_path / "a", format))
    save({key: -tensor for key, tensor in TENSORS.items()}, tmp_path / "a", format)
    for read in (lambda: opened["w"], opened.source.common):
        with pytest.raises(CheckpointError, match=r"replaced while|checksum"):
            read()


@pytest.mark.parametrize("format", [*SHARDED, "hf", "ckpt"])
def test_a_full_disk_leaves_the_checkpoint_before(tmp_path, format, capsys):
    source = save({"w": torch.ones(1 << 19)}, tmp_path / "source", "megapar")
    path, limits = save(TENSORS, tmp_path / "a", "zarr"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        status = main(
            ["checkpoint", "convert", str(source), str(path), "--to", format, "--overwrite"]
        )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "File too large" in capsys.readouterr().err
    assert_same(checkpoint.read(path), TENSORS)
    assert sorted(os.listdir(tmp_path)) == ["a", "source"]


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", [".metadata", "common.pt", "note/shard_0_1.pt", "plain"])
def test_a_pickle_runs_no_code(tmp_path, name):
    path, _ = written(tmp_path, "torch_dist" if name == ".metadata" else "zarr")
    payload = {"hyper_parameters": MakesFolder(tmp_path / "ran")}
    if name == ".metadata":
        (path / name).write_bytes(pickle.dumps(payload))
    else:
        torch.save(payload, path / name)
    found = outcome(path / name if name == "plain" else path)
    assert name in found and "'posix.mkdir', which is not on the allow-list" in found
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "program",
    [
        b"(Vran\niposix\nmkdir\n.",  # INST
        b"(cposix\nmkdir\nVran\no.",  # OBJ
        b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\nN}X\x01\0\0\0aK\x01s\x86b.",  # BUILD
        b"\x80\x02ctorch._tensor\n_rebuild_from_type_v2\n"
        b"(cposix\nmkdir\nctorch\nTensor\nVran\n\x85NtR.",
        b"\x80\x04cmegatron\nos.mkdir\nVran\n\x85RVran\n\x85R.",
        b"\x80\x02\x82\x01.",  # An extension code.
        b"\x80\x02Nr\xff\xff\xff\x7f.",  # A huge memo index.
    ],
)
def test_unusual_opcodes_run_no_code_either(tmp_path, monkeypatch, program):
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile("x.pt", "w") as archive:
        archive.writestr("x/data.pkl", program)
    assert "x.pt" in outcome("x.pt")
    assert os.listdir() == ["x.pt"]


@dataclass
class Config:
    width: int


def test_objects_are_left_out_of_settings_and_refused_elsewhere(tmp_path, monkeypatch):
    library = types.ModuleType("megatron")
    library.Backend = enum.Enum("Backend", ["auto"], module="megatron")
    monkeypatch.setitem(sys.modules, "megatron", library)
    settings = {"lr": 0.1, "config": Config(3)}
    state = {"hyper_parameters": settings, "run": {"backend": library.Backend.auto, "n": 1}}
    torch.save(state, tmp_path / "a.pt")
    with pytest.warns(UserWarning, match=r"megatron.Backend, tests.test_format_faults.Config in"):
        common = checkpoint.load({}, tmp_path / "a.pt")
    assert common == {"hyper_parameters": {"lr": 0.1}, "run": {"n": 1}}
    torch.save({"callbacks": settings}, tmp_path / "a.pt")
    assert "'tests.test_format_faults.Config', which is not on" in outcome(tmp_path / "a.pt")


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (torch.nn.Linear(1, 1), {}, "not the model itself"),
        (TENSORS, {"_use_new_zipfile_serialization": False}, "since torch 1.6"),
        ({"w": torch.ones(2).to_sparse()}, {}, "_rebuild_sparse_tensor"),
        ({"w": torch.ones(2, dtype=torch.cfloat).conj()}, {}, "conjugated"),
        ({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, {}, "have the key 'a.b'"),
    ],
)
def test_what_a_plain_file_cannot_hold_is_explained(tmp_path, value, options, message):
    torch.save(value, tmp_path / "a.pt", **options)
    assert message in outcome(tmp_path / "a.pt")


def load_own_half(path):
    half = ShardedTensor("w", torch.empty(2, 6), (4, 6), (2 * dist.get_rank(), 0))
    return refusal(checkpoint.load, {"w": half}, path, kind=CheckpointError)


def test_damage_that_one_rank_meets_is_raised_on_all(tmp_path):
    path, _ = written(tmp_path, "zarr")
    shutil.copy(path / "w/0.0", path / "w/1.0")
    first, second = launch(2, load_own_half, path, backend="gloo")
    assert first == second and "w/1.0" in first
