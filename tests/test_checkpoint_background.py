"""Background saves: one moment in time, one order, and a failure that reaches every rank."""

import logging
import os
import resource
import threading
import time
from contextlib import contextmanager
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megapar import CheckpointError, checkpoint
from megapar._core import checkpoint as core
from megapar.checkpoint import LazyTensor, Saver, ShardedTensor, _native, _scratch, _snapshot
from tests.support import faults
from tests.support.ranks import launch


def state_of(value, size=4):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    piece = ShardedTensor.from_rank_offsets("w", torch.full((size,), value), (0, rank, ranks))
    return {"w": piece, "value": [value]}


def value_at(path):
    (value,) = checkpoint.open_source(path).common()["value"]
    assert (checkpoint.read(path)["w"] == value).all()
    return value


@contextmanager
def held(saver):
    """Keep the saver's thread from doing anything."""
    gate = threading.Event()
    saver.submit(gate.wait, background=True)
    try:
        yield gate
    finally:
        gate.set()


@contextmanager
def full_disk(is_full=True):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]) if is_full else limits)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def saver():
    saver = Saver()
    yield saver
    saver.close()


def test_a_background_save_is_of_the_moment_it_was_asked_for(saver, tmp_path):
    state = state_of(1) | {"o": checkpoint.ShardedObject("o", [1])}
    checkpoint.save(state, tmp_path / "blocking")
    with held(saver):
        pending = saver.save(state, tmp_path / "background", async_save=True)
        state["w"].data.fill_(2)
        state["value"][0] = state["o"].data[0] = 2
        assert not pending.done() and os.listdir(tmp_path) == ["blocking"]
    pending.wait()
    for file in (tmp_path / "blocking").iterdir():
        assert (tmp_path / "background" / file.name).read_bytes() == file.read_bytes()


def test_links_removals_and_callbacks_keep_their_turn(saver, tmp_path):
    old, new, last = (tmp_path / name for name in ("old", "new", "last"))
    saver.save(state_of(1), old)
    saver.save(state_of(1), last)
    seen = []
    with held(saver):
        saver.save(state_of(2), new, async_save=True)
        saver.submit(lambda: seen.append(sorted(os.listdir(tmp_path))))
        saver.link(new, last)
        saver.remove(old)
        saver.then(lambda: seen.append(threading.current_thread()))
        assert list(map(saver.will_exist, (old, new, last))) == [False, True, True]
        assert not saver.poll() and saver.outstanding == 5 and old.exists() and not seen
    assert saver.wait() and not saver.outstanding
    assert seen == [["last", "new", "old"], threading.current_thread()]
    assert sorted(os.listdir(tmp_path)) == ["last", "new"] and os.readlink(last) == "new"


def test_a_link_never_replaces_its_target_or_leads_nowhere(saver, tmp_path):
    saver.save(state_of(1), tmp_path / "a")
    saver.link(tmp_path / "a", tmp_path / "b")
    for target, message in ("a", "its own target"), ("b", "its own target"), ("c", "not exist"):
        with pytest.raises(CheckpointError, match=message):
            saver.link(tmp_path / target, tmp_path / "a")
    assert value_at(tmp_path / "b") == 1


@pytest.mark.parametrize("name", ["a", "link"])
def test_opening_a_path_waits_for_its_save(saver, tmp_path, name):
    saver.save(state_of(1), tmp_path / "a")
    saver.link(tmp_path / "a", tmp_path / "link")
    with held(saver) as gate:
        saver.save(state_of(2), tmp_path / "a", async_save=True)
        threading.Timer(0.05, gate.set).start()
        assert checkpoint.load({}, tmp_path / name) == {"value": [2]}


def test_buffers_are_reused_and_a_third_save_waits_for_one(saver, tmp_path, monkeypatch):
    made, pages = [], _snapshot.system.private_pages
    monkeypatch.setattr(_snapshot.system, "private_pages", lambda n: made.append(n) or pages(n))
    for value in range(3):
        saver.save(state_of(value), tmp_path / "a", async_save=True).wait()
    assert len(made) == 1
    with held(saver) as gate:
        first, _ = (saver.save(state_of(i), tmp_path / str(i), async_save=True) for i in range(2))
        threading.Timer(0.05, gate.set).start()
        saver.save(state_of(2), tmp_path / "2", async_save=True)
        assert first.done() and len(made) == 2
    assert [value_at(tmp_path / str(i)) for i in range(3)] == [0, 1, 2]


def test_each_writer_has_a_thread_and_a_file_of_about_the_same_size(tmp_path, monkeypatch):
    monkeypatch.setattr(_native, "_MIN_FILE_NBYTES", 1000)
    together = threading.Barrier(3, timeout=30)

    def lazy(i):
        def fetch():
            together.wait()
            return np.full(5000, i, np.uint8)

        return LazyTensor(f"w{i}", "uint8", (5000,), (0,), (5000,), fetch)

    checkpoint.save({"w": list(map(lazy, range(6)))}, tmp_path / "a", writers=3)
    sizes = [file.stat().st_size // 1000 for file in (tmp_path / "a").glob("*.safetensors")]
    assert sizes == [10] * 3
    assert [set(array) for _, array in sorted(checkpoint.read(tmp_path / "a").items())] == [
        {i} for i in range(6)
    ]


@pytest.mark.parametrize("background", [False, True])
def test_a_source_that_fails_fails_the_save(tmp_path, background):
    broken = LazyTensor("w", "uint8", (4,), (0,), (4,), lambda: 1 / 0)
    with pytest.raises(CheckpointError, match="ZeroDivisionError"):
        checkpoint.save({"w": broken}, tmp_path / "a", background).wait()
    assert not os.listdir(tmp_path)


def test_a_save_leaves_tensors_resizable(tmp_path):
    state = state_of(1)
    checkpoint.save(state, tmp_path / "a")
    checkpoint.load(state, tmp_path / "a")
    assert state["w"].data.untyped_storage().resize_(0).nbytes() == 0


def test_each_phase_is_timed_at_debug_level(tmp_path, caplog):
    with caplog.at_level(logging.DEBUG, "megapar.checkpoint"):
        checkpoint.save(state_of(1), tmp_path / "a", async_save=True).wait()
        checkpoint.load(state_of(0), tmp_path / "a")
    for name in "planning", "the snapshot", "writing", "the commit", "opening", "reading":
        assert f"{name} took" in caplog.text
    assert {record.levelno for record in caplog.records} == {logging.DEBUG}


def test_a_save_clears_away_what_dead_saves_left_and_nothing_else(tmp_path, monkeypatch):
    def litter(name, **patches):
        with monkeypatch.context() as patch:
            for attribute, value in patches.items():
                patch.setattr(os if attribute == "getpid" else _scratch, attribute, value)
            path = _scratch.new_name(tmp_path / name)
        path.mkdir()
        (path / "shard").touch()
        return path

    elsewhere = {"_host": lambda: "0" * 16, "getpid": lambda: 2**22 + 1}
    litter("same")
    litter("dead", getpid=elsewhere["getpid"])
    idle, slow = litter("idle", **elsewhere), litter("slow", **elsewhere)
    for path in idle, idle / "shard", slow:
        os.utime(path, (0, time.time() - 7200))
    kept = {litter("alive"), litter("busy", **elsewhere), slow, tmp_path / "same"}
    checkpoint.save({}, tmp_path / "same")
    assert set(tmp_path.iterdir()) == kept


# On two ranks


def a_writers_failure_reaches_all_and_spares_the_older_checkpoint(folder):
    saver, called = Saver(), []
    saver.save(state_of(1), folder / "old")
    with full_disk(dist.get_rank() == 1):
        with held(saver):
            saver.save(state_of(2), folder / "new", async_save=True)
            saver.link(folder / "new", folder / "last")
            removal = saver.remove(folder / "old")
            saver.then(lambda: called.append(1))
        with pytest.raises(CheckpointError, match="new on rank 1: cannot write rank-00001"):
            while not saver.poll() or saver.outstanding:
                pass
    with pytest.raises(CheckpointError, match="skipped after an earlier failure"):
        removal.wait()
    dist.barrier()
    assert os.listdir(folder) == ["old"] and value_at(folder / "old") == 1 and not called
    dist.barrier()
    saver.save(state_of(3), folder / "new", async_save=True)
    saver.remove(folder / "old")
    saver.close()
    assert os.listdir(folder) == ["new"]


def a_failure_that_nobody_waited_for_is_raised_by_a_load_and_the_next_save(folder):
    checkpoint.save(state_of(1), folder / "a")
    with full_disk(dist.get_rank() == 0):
        pending = checkpoint.save(state_of(2), folder / "a", async_save=True)
        with pytest.raises(CheckpointError, match="cannot write"):
            checkpoint.load({}, folder / "a")
    if dist.get_rank() == 0:
        with pytest.raises(CheckpointError, match="cannot write"):
            pending.wait()
    with pytest.raises(CheckpointError, match="cannot write"):
        checkpoint.save(state_of(3), folder / "a")
    assert checkpoint.load({}, folder / "a") == {"value": [1]}


def the_commit_needs_no_help_from_the_training_loop(folder):
    pending = checkpoint.save(state_of(1), folder / "a", async_save=True)
    if dist.get_rank() == 1:
        pending.wait()
        assert value_at(folder / "a") == 1
    dist.barrier()


def a_plan_is_reused_until_a_rank_changes(folder):
    saver, plans, plan = Saver(assume_constant_structure=True), [], core.plan
    core.plan = lambda *args: plans.append(1) or plan(*args)
    for value in range(3):
        saver.save(state_of(value) | {"text": "x" * value}, folder / "a", async_save=True)
    assert value_at(folder / "a") == 2 and len(plans) == (dist.get_rank() == 0)
    extra = {"v": ShardedTensor("v", torch.ones(2), (2,), (0,))} if dist.get_rank() else {}
    saver.save(state_of(3) | extra, folder / "a")
    assert checkpoint.read(folder / "a")["v"].tolist() == [1, 1]
    for _ in range(2):
        with pytest.raises(CheckpointError, match="'w' leave a gap"):
            saver.save(extra or state_of(4), folder / "a")
    saver.close()
    core.plan = plan


def ranks_that_disagree_are_refused(folder):
    is_first = dist.get_rank() == 0
    with pytest.raises(CheckpointError, match="async_save must be the same on all ranks"):
        checkpoint.save(state_of(1), folder / "a", async_save=is_first)
    checkpoint.save(state_of(1), folder / "a")
    with pytest.raises(CheckpointError, match="parallel_load must be the same on all ranks"):
        checkpoint.load(state_of(1), folder / "a", parallel_load=is_first)


def a_forked_loader_does_not_disturb_the_queue(folder):
    for value in range(2):
        checkpoint.save(state_of(value), folder / "a", async_save=True)
        assert len(list(torch.utils.data.DataLoader(range(2), num_workers=1))) == 2
        assert value_at(folder / "a") == value
        dist.barrier()


def a_silent_rank_is_named(folder):
    saver = Saver(timeout=timedelta(seconds=1))
    with held(saver) as gate:
        if dist.get_rank() == 0:
            gate.set()
            with pytest.raises(CheckpointError, match="rank 1 died, or was silent for 1 s"):
                saver.wait()
        dist.barrier()
    assert (saver.abandon() is None) == (dist.get_rank() == 0)
    saver.save(state_of(1), folder / "a")


def a_read_only_folder_is_refused(folder):
    checkpoint.save(state_of(1), folder / "a")
    folder.chmod(0o555)
    user = os.geteuid()
    os.seteuid(user or 65534)  # root may write anywhere.
    try:
        for background in False, True:
            with pytest.raises(CheckpointError, match=f"Cannot save {folder}/a.*Permission denied"):
                checkpoint.save(state_of(2), folder / "a", background).wait()
    finally:
        os.seteuid(user)
        dist.barrier()
        folder.chmod(0o755)
    assert value_at(folder / "a") == 1


def run_cases(root, cases):
    for case in cases:
        case(root / case.__name__)
        dist.barrier()


@pytest.mark.parametrize("backend", [pytest.param("gloo", marks=pytest.mark.exhaustive), "strict"])
def test_on_two_ranks(tmp_path, backend):
    cases = [
        a_writers_failure_reaches_all_and_spares_the_older_checkpoint,
        a_failure_that_nobody_waited_for_is_raised_by_a_load_and_the_next_save,
        the_commit_needs_no_help_from_the_training_loop,
        a_plan_is_reused_until_a_rank_changes,
        a_read_only_folder_is_refused,
        ranks_that_disagree_are_refused,
        a_forked_loader_does_not_disturb_the_queue,
        *[a_silent_rank_is_named] * (backend == "gloo"),
    ]
    launch(2, run_cases, tmp_path, cases, backend=backend)


def save_and_leave(path):
    write = core.write
    core.write = lambda *args: time.sleep(0.2) or write(*args)
    checkpoint.save(state_of(1), path, async_save=True)
    dist.destroy_process_group()


def exit_codes(folder):
    ranks = faults.start_ranks(folder / "store", save_and_leave, folder / "a")
    return [process.join() or process.exitcode for process in ranks]


def test_a_program_that_ends_without_waiting_still_commits(tmp_path):
    assert launch(1, exit_codes, tmp_path) == [[0, 0]]
    assert value_at(tmp_path / "a") == 1
