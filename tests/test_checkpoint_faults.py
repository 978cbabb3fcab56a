"""Bad states, damaged files and interrupted saves: a clear error, and no checkpoint harmed."""

import errno
import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import megapar.distributed  # noqa: F401  (registers its backend)
import tests.support.strict  # noqa: F401  (likewise)
from megapar import CheckpointError, checkpoint
from megapar._core import checkpoint as core
from megapar.checkpoint import ShardedTensor
from tests.support import faults
from tests.support.faults import refuse_exchange
from tests.support.ranks import launch

INDEX, SHARD = "megapar.index", "rank-00000.safetensors"


def rows(start, stop, value=0.0, *, key="w", dtype=torch.float32, shape=(4, 2), replica_id=0):
    data = torch.full((stop - start, 2), value, dtype=dtype)
    return ShardedTensor(key, data, shape, (start, 0), replica_id)


def save(path, value):
    checkpoint.save({"w": rows(0, 4, value), "value": value}, path)


def value_at(path):
    piece = rows(0, 4, -1)
    value = checkpoint.load({"w": piece}, path)["value"]
    assert piece.data.eq(value).all()
    return value


def flip(file, position):
    with open(file, "r+b") as opened:
        byte = os.pread(opened.fileno(), 1, position)[0]
        os.pwrite(opened.fileno(), bytes([byte ^ 1 << position % 8]), position)


@pytest.fixture
def path(tmp_path):
    save(tmp_path / "last.ckpt", 1)
    return tmp_path / "last.ckpt"


@pytest.fixture(params=["exchange", "no exchange"])
def can_exchange(request):
    return request.param == "exchange"


def cyclic():
    value = []
    value.append(value)
    return value


BAD_STATES = {
    r"'w' leave a gap.*element \(1, 0\)": [rows(0, 1), rows(2, 4)],
    r"'w' leave a gap.*element \(0, 0\)": [rows(0, 4, replica_id=(0, 1))],
    r"'w' overlap: element \(1, 0\)": [rows(0, 2), rows(1, 3)],
    r"'w' disagree.*float32.*float16": [rows(0, 2), rows(2, 4, dtype=torch.float16)],
    r"'w' disagree.*\(4, 2\).*\(5, 2\)": [rows(0, 2), rows(2, 4, shape=(5, 2))],
    r"'w'.*not a box within global_shape=\(4, 2\)": rows(2, 5),
    r"'w'.*not a box within global_shape=\(8,\)": rows(0, 4, shape=(8,)),
    r"'w' has global_offset=\(-1, 0\)": rows(-1, 3),
    r"'w' has a .*large global shape": rows(0, 4, shape=(2**40, 2**40)),
    "key='__common__'": rows(0, 4, key="__common__"),
    "'w' must be a tensor, not list": ShardedTensor("w", [1], (1,), (0,)),
    "'w' has no memory": ShardedTensor("w", torch.ones(1, device="meta"), (1,), (0,)),
    "'w' is not dense": ShardedTensor("w", torch.ones(1).to_sparse(), (1,), (0,)),
    r"state\['x'\]\[1\]\['f'\] has type builtins.function": [0, {"f": cyclic}],
    "contains itself": cyclic(),
}


@pytest.mark.parametrize("message", BAD_STATES)
def test_a_bad_state_is_refused_before_anything_is_written(tmp_path, message):
    with pytest.raises(CheckpointError, match=message):
        checkpoint.save({"x": BAD_STATES[message]}, tmp_path / "new" / "a.ckpt")
    assert not os.listdir(tmp_path)


def test_what_is_not_supported_is_refused(path):
    assert not any(map(checkpoint.storable, [cyclic, cyclic(), {1: [object()]}, torch.nn.ReLU()]))
    for url in "s3://bucket/a.ckpt", Path("s3://bucket/a.ckpt"):
        for function in checkpoint.save, checkpoint.load:
            with pytest.raises(CheckpointError, match="remote URLs"):
                function({}, url)
    for format in "ckpt", "hf":
        with pytest.raises(CheckpointError, match=f"convert --to {format}"):
            checkpoint.save({}, path, format=format)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    save("~/a.ckpt", 1)
    assert value_at("~/a.ckpt") == value_at(tmp_path / "home" / "a.ckpt") == 1


@pytest.mark.parametrize(
    ("message", "piece"),
    [
        ("no tensor 'ww'. Did you mean 'w'", rows(0, 4, key="ww")),
        (r"'w' was saved with shape \(4, 2\)", rows(0, 4, shape=(5, 2))),
        ("'w' was saved as float32", rows(0, 4, dtype=torch.int32)),
    ],
)
def test_a_bad_request_changes_no_tensor(path, message, piece):
    good = rows(0, 4)
    with pytest.raises(CheckpointError, match=message):
        checkpoint.load({"good": good, "bad": piece}, path)
    assert not good.data.any()


@pytest.mark.parametrize("name", [INDEX, SHARD])
def test_every_flipped_bit_truncation_and_missing_file_is_noticed(path, name):
    file, size = path / name, (path / name).stat().st_size
    for position in range(size):
        flip(file, position)
        with pytest.raises(CheckpointError, match=name):
            checkpoint.verify(path) if position % 2 else value_at(path)
        flip(file, position)
    assert value_at(path) == 1
    for damage in lambda: os.truncate(file, size - 1), lambda: os.truncate(file, 0), file.unlink:
        damage()
        with pytest.raises(CheckpointError, match=name):
            value_at(path)


def test_a_shard_from_another_save_is_noticed(path, tmp_path):
    save(tmp_path / "other", 2)
    shutil.copy(tmp_path / "other" / SHARD, path)
    with pytest.raises(CheckpointError, match="from another checkpoint"):
        checkpoint.read(path)["w"]


def test_a_partial_read_verifies_only_what_it_touches(path):
    w = torch.arange(100_000.0)
    checkpoint.save({"w": ShardedTensor("w", w, w.shape, (0,))}, path)
    flip(path / SHARD, (path / SHARD).stat().st_size - 10_000)
    data = torch.zeros(80_000)
    checkpoint.load({"w": ShardedTensor("w", data, w.shape, (5,))}, path)
    assert torch.equal(data, w[5:80_005])
    with pytest.raises(CheckpointError, match="checksum of 'w'"):
        checkpoint.load({"w": ShardedTensor("w", data, w.shape, (20_000,))}, path)


def rewrite_index(path, old, new):
    body, crc = (path / INDEX).read_bytes()[:-8].replace(old, new), 0xFFFFFFFF
    for byte in body:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    (path / INDEX).write_bytes(body + (crc ^ 0xFFFFFFFF).to_bytes(8, "little"))


@pytest.mark.parametrize("name", ["../last.ckpt/{}", "{1}/{0}", "a/../../last.ckpt/{}"])
def test_a_file_name_may_not_lead_out_of_the_folder(path, name):
    rewrite_index(path, SHARD.encode(), name.format(SHARD, path).encode())
    with pytest.raises(CheckpointError, match="leads out of the folder"):
        value_at(path)


def test_a_future_version_asks_for_an_upgrade(path):
    rewrite_index(path, b"MEGAPAR\0\1", b"MEGAPAR\0\2")
    with pytest.raises(CheckpointError, match=r"format version 2.*Upgrade"):
        checkpoint.read(path)


def fail_on_one_rank(path, backend):
    dist.init_process_group(backend)
    rank = dist.get_rank()
    mine = {"w": rows(2 * rank, 2 * rank + 2, 2), "value": 2}
    with pytest.raises(CheckpointError, match=r"both rank 0 and rank 1"):
        checkpoint.save({"w": rows(0, 4)}, path)
    with pytest.raises(CheckpointError, match="on rank 1: key=7"):
        checkpoint.save({"w": rows(0, 4, key=7 if rank else "w")}, path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if rank == 1:  # As good as a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    with pytest.raises(CheckpointError, match="on rank 1: cannot write rank-00001"):
        checkpoint.save(mine, path)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert value_at(path) == 1
    assert os.listdir(path.parent) == [path.name]

    checkpoint.save(mine, path)
    with pytest.raises(FileNotFoundError, match=r"Cannot load .*absent") as caught:
        checkpoint.load(mine, path.parent / "absent")
    assert isinstance(caught.value, CheckpointError)
    with pytest.raises(CheckpointError, match="on rank 1: it has no tensor 'v'"):
        checkpoint.load({"w": rows(0, 4, key="wv"[rank])}, path)
    if rank == 1:
        os.truncate(path / "rank-00001.safetensors", 9)
    with pytest.raises(CheckpointError, match=r"on rank 1: rank-00001.* is truncated"):
        checkpoint.load(mine, path)


@pytest.mark.parametrize("backend", ["gloo", "megapar", "strict"])
def test_a_failure_on_one_rank_raises_on_all(path, backend):
    launch(2, fail_on_one_rank, path, backend)


def test_save_replaces_checkpoints_links_files_and_empty_folders(path, can_exchange, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(core, "exchange", refuse_exchange)
    others = [path.with_name(name) for name in ("link", "dangling", "file", "empty", "n" * 255)]
    others[0].symlink_to(path.name)
    others[1].symlink_to("absent")
    others[2].write_text("a plain checkpoint")
    others[3].mkdir()
    for other in others:
        for value in 2, 3:
            save(other, value)
            assert value_at(other) == value and not other.is_symlink()
    assert value_at(path) == 1
    assert set(path.parent.iterdir()) == {path, *others}


def test_a_folder_that_is_no_checkpoint_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    assert not checkpoint.is_checkpoint(tmp_path)
    for action in lambda path: save(path, 1), checkpoint.remove, value_at:
        with pytest.raises(CheckpointError, match=r"left alone|not a megapar checkpoint"):
            action(tmp_path)
    assert os.listdir(tmp_path) == ["thesis.tex"]


def test_remove_takes_a_link_but_not_its_target(path):
    link = path.with_name("link")
    link.symlink_to(path)
    assert checkpoint.is_checkpoint(link)
    checkpoint.remove(link)
    assert os.listdir(path.parent) == [path.name] and value_at(path) == 1
    for _ in range(2):
        checkpoint.remove(path)
        assert not os.listdir(path.parent) and not checkpoint.is_checkpoint(path)


def break_save(path, can_exchange, nth, kill):
    """Save 2 in a child that is killed, or fails, at its nth step. Return whether it got there."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] != 0
    steps = itertools.count()

    def breaking(function):
        def step(*args, **kwargs):
            if next(steps) != nth:
                return function(*args, **kwargs)
            if kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.EIO, "as from a failing disk")

        return step

    try:
        core.exchange = breaking(core.exchange if can_exchange else refuse_exchange)
        torch.Tensor.cpu = breaking(torch.Tensor.cpu)  # In the midst of writing the shard.
        for name in "mkdir", "fsync", "rename", "unlink", "rmdir":
            setattr(os, name, breaking(getattr(os, name)))
        checkpoint.save({"w": [rows(0, 2, 2), rows(2, 4, 2)], "value": 2}, path)
    finally:
        os._exit(next(steps) > nth)


def break_each_step(path, can_exchange, kill):
    warnings.filterwarnings("ignore", "A save over .* was cut short")
    values = []
    while break_save(path, can_exchange, len(values), kill):
        # A restart finds a checkpoint, whatever it finds is whole, and the spare is the old one.
        found = {each.name: value_at(each) for each in path.parent.glob("*.ckpt")}
        assert found and found.keys() <= {path.name, "last-before-last.ckpt"}
        assert found.get("last-before-last.ckpt", 1) == 1
        assert path.exists() or (kill and not can_exchange)
        values.append(value_at(path))
        save(path, 1)
        assert os.listdir(path.parent) == [path.name]
    return values


@pytest.mark.parametrize("kill", [True, False], ids=["killed", "failing"])
def test_a_broken_save_leaves_the_old_checkpoint_or_the_new(path, can_exchange, kill):
    [values] = launch(1, break_each_step, path, can_exchange, kill)
    assert values == sorted(values) and values.count(1) >= 5 and values.count(2) >= 3


def test_each_failing_system_call_and_random_kills_leave_a_whole_checkpoint(tmp_path):
    command = [sys.executable, "-m", faults.__name__, "calls", "kills", "--count", "6"]
    options = {"env": faults.preloading(tmp_path), "cwd": Path(__file__).parents[1]}
    found = json.loads(subprocess.check_output(command, timeout=300, **options))
    broken = found["calls"]
    writes = {"open", "pwrite", "fsync", "close"}
    assert writes <= set(broken["background save, rank 1"])
    assert writes | {"mkdir", "renameat2", "unlinkat"} <= set(broken["background save, rank 0"])
    assert broken["save without exchange"]["rename"] >= 3 and broken["load, rank 1"]["pread"] >= 3
    assert sum(n for name, n in found["kills"].items() if name.startswith("same")) == 6


def test_the_binding_checks_its_arguments(path):
    reader = core.Reader(path, (path / INDEX).read_bytes())
    piece = ("w", "uint8", 1, (4,), (0,), (4,))
    for call in (
        lambda: reader.read("w", (0, 0), (4, 2), bytearray(31)),
        lambda: reader.read("w", (0, 0), (4, 2), bytes(32)),
        lambda: reader.read("w", (1, 0), (4, 2), bytearray(32)),
        lambda: reader.read("w", (2**62, 0), (2**62, 2), bytearray(32)),
        lambda: reader.read("w", (0,), (8,), bytearray(32)),
        lambda: reader.read("w", (0,) * 99, (1,) * 99, None),
        lambda: reader.locate("w", 0, 0, (2, 1)),
        lambda: core.write(path, (("short", [b"abc"], (piece,), 4096),), 1, False),
        lambda: core.write(path, (("none", (), (piece,), 4096),), 1, False),
        lambda: core.write(path, (("blocks", [b"abcd"], (piece,), 0),), 1, False),
        lambda: core.write(path, (("../outside", [b""]),), 1, False),
        lambda: core.write(path, (("seek", [-1]), ("text", ["a"]), None), 2, False),
        lambda: core.Reader(path, (("a",), ((*piece, 1),))),
        lambda: core.Reader(path, None),
        lambda: core.holdings(((*piece, 7),)),
        lambda: core.holdings((None,)),
        lambda: core.plan((b"",), b"", True),
        lambda: core.plan((b"junk",), bytes(8), True),
        lambda: core.merge((None,)),
        lambda: core.copy(bytearray(3), torch.ones(1), 1),
    ):
        with pytest.raises((CheckpointError, BufferError, TypeError, ValueError)):
            call()
