"""Breaks checkpoints on two ranks, and checks that the old one or the new one is left, whole.

    python -m tests.support.faults kills [--count 200] [--seed 0]    SIGKILL at random moments
    python -m tests.support.faults calls                             fail each system call in turn

Both print what they found as JSON, and fail at the first checkpoint that is harmed.
"""

import argparse
import ctypes
import errno
import itertools
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from megapar import CheckpointError, checkpoint
from megapar._core import checkpoint as core

RANKS = 2
_context = multiprocessing.get_context("fork")


def state_of(value, size):
    rank = dist.get_rank()
    half = torch.full((size,), value, dtype=torch.int32)
    return {
        "w": checkpoint.ShardedTensor.from_rank_offsets("w", half, (0, rank, RANKS)),
        "own": checkpoint.ShardedObject("own", value, (RANKS,), (rank,)),
        "value": value,
    }


def value_at(path):
    """The one value that all parts of the checkpoint must have."""
    source = checkpoint.open_source(path)
    value = source.common()["value"]
    assert (checkpoint.read(source)["w"] == value).all()
    assert list(map(source.object, source.objects)) == [value] * RANKS
    return value


def refuse_exchange(*_):
    raise OSError(errno.EINVAL, "as on NFS")


def start_ranks(store, function, *args):
    def main(rank):
        options = {"rank": rank, "world_size": RANKS, "timeout": timedelta(seconds=60)}
        dist.init_process_group("gloo", f"file://{store}", **options)
        function(*args)

    ranks = [_context.Process(target=main, args=(rank,)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    return ranks


# SIGKILL


def save_for_ever(folder, committed, started, background, can_exchange):
    """Save as a Trainer does: over one path, and to a new one that replaces the one before."""
    if not can_exchange:
        core.exchange = refuse_exchange
    saver, first = checkpoint.Saver(), committed.value + 1
    try:
        for value in itertools.count(first):
            state = state_of(value, 1 << 20)
            saver.save(state, folder / "same", background)
            saver.save(state, folder / f"step{value}", background)
            saver.link(folder / f"step{value}", folder / "last")
            saver.remove(folder / f"step{value - 1}")
            saver.wait()
            if dist.get_rank() == 0:
                committed.value = value
                started.send(time.monotonic())
    except (CheckpointError, RuntimeError):
        os._exit(0)  # It has noticed that the other rank died.


def kill_once(root, trial, committed, rng):
    folder, (rounds, started) = root / "run", _context.Pipe(duplex=False)
    options = rng.random() < 0.7, rng.random() < 0.7
    ranks = start_ranks(root / f"store{trial}", save_for_ever, folder, committed, started, *options)
    try:
        began, ended = (rounds.poll(60) and rounds.recv() for _ in range(2))
        assert ended, "the ranks do not save"
        time.sleep(rng.uniform(0, 1.2 * (ended - began)))
        victims = rng.choice([[0], [1], [0, 1]])
        for victim in victims:
            os.kill(ranks[victim].pid, signal.SIGKILL)
        for rank, process in enumerate(ranks):
            process.join(30)
            assert rank in victims or process.exitcode == 0, "the survivor hung or crashed"
    finally:
        for process in ranks:
            process.kill()
            process.join()


def kills(root, count, seed):
    rng, folder, committed, found = (
        random.Random(seed),
        root / "run",
        _context.RawValue("i"),
        Counter(),
    )
    warnings.filterwarnings("ignore", "A save over .* was cut short")
    for trial in range(count):
        kill_once(root, trial, committed, rng)
        for name in "same", "last":
            ahead = value_at(folder / name) - committed.value
            assert ahead in (0, 1)
            found[f"{name}: {'new' if ahead else 'old'}"] += 1
        steps = list(folder.glob("step*"))
        assert all(each.name == f"step{value_at(each)}" for each in steps) and len(steps) <= 2
        litter = len(list(folder.glob(".*.partial")))
        assert litter <= 1, "an earlier kill's litter is still there"
        found["left litter"] += litter
    return found


# Failing system calls


def break_each_call(folder, victim, code, action, check):
    """Break the victim's first, second, ... call of `action`, until it has no more."""
    shim = ctypes.CDLL(None)
    shim.faults_arm.restype = ctypes.c_char_p
    for nth in itertools.count():
        dist.barrier()
        shim.faults_arm(
            bytes(folder), ctypes.c_long(nth if dist.get_rank() == victim else -1), code
        )
        try:
            action()
            error = None
        except CheckpointError as caught:
            error = str(caught)
        dist.barrier()
        reports = [None] * RANKS
        dist.all_gather_object(reports, (shim.faults_arm(b"", ctypes.c_long(-1), 0), error))
        assert reports[0][1] == reports[1][1], reports
        assert error is None or str(folder) in error, error
        check(error)
        if reports[victim][0] is None:
            assert error is None
            return
        yield reports[victim][0].decode().removesuffix("64")


def fail_calls(folder, results):
    saver, values, seen = checkpoint.Saver(), itertools.count(1), {}
    path, expected = folder / "same", {"old": 0, "new": 0}
    saver.save(state_of(0, 8), path)

    def save(background):
        expected["new"] = next(values)
        saver.save(state_of(expected["new"], 8), path, background)
        saver.wait()

    def check_saved(error):
        value = value_at(path)
        assert value == expected["new"] or (error and value == expected["old"]), error
        # Saving works again, and leaves the same start for the next round, so no call is missed.
        dist.barrier()
        save(False)
        expected["old"] = expected["new"]
        assert os.listdir(folder) == ["same"]

    def load():
        state = state_of(-1, 8)
        assert checkpoint.load(state, path)["value"] == state["own"].data == expected["old"]
        assert state["w"].data.eq(expected["old"]).all()

    def check_linked(_):
        assert value_at(folder / "last") == value_at(path) == expected["old"]

    def run(name, victim, code, action, check):
        seen[name] = Counter(break_each_call(folder, victim, code, action, check))

    for victim in range(RANKS):
        run(
            f"background save, rank {victim}", victim, errno.ENOSPC, lambda: save(True), check_saved
        )
        run(f"load, rank {victim}", victim, errno.EIO, load, lambda _: None)
    core.exchange = refuse_exchange
    run("save without exchange", 0, errno.EIO, lambda: save(False), check_saved)
    saver.link(path, folder / "last")
    run("link", 0, errno.EIO, lambda: saver.link(path, folder / "last"), check_linked)
    saver.close()
    if dist.get_rank() == 0:
        results.send(seen)


def calls(root):
    results, sender = _context.Pipe(duplex=False)
    ranks = start_ranks(root / "store", fail_calls, root / "run", sender)
    for process in ranks:
        process.join()
    assert not any(process.exitcode for process in ranks)
    return results.recv()


def preloading(folder):
    """The environment in which `calls` can break system calls."""
    source, library = Path(__file__).parents[1] / "c" / "faults.c", Path(folder) / "faults.so"
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", source, "-o", library], check=True)
    return os.environ | {"LD_PRELOAD": str(library)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["kills", "calls"], nargs="+")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if "calls" in args.what and not hasattr(ctypes.CDLL(None), "faults_arm"):
        with tempfile.TemporaryDirectory() as folder:
            sys.exit(subprocess.call(sys.orig_argv, env=preloading(folder)))
    torch.set_num_threads(1)
    found = {}
    for what in args.what:
        with tempfile.TemporaryDirectory() as name:
            root = Path(name).resolve()
            found[what] = calls(root) if what == "calls" else kills(root, args.count, args.seed)
    print(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
