"""Runs a function on several CPU ranks, forked from a server that has already imported torch."""

import multiprocessing
import os
import pickle
import socket
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.support.preload"])


class RankError(Exception):
    """A rank raised, died or did not finish. The message has its traceback."""


def launch(world_size, function, *args, backend=None, timeout_s=120, prepare=None, **kwargs):
    """Return what the module-level `function(*args, **kwargs)` returns on each rank.

    The ranks get torchrun's variables. With `backend`, the default process group is ready too.
    Before that, each calls `prepare(rank)`.
    """
    port = free_port()
    processes, pending = [], {}
    try:
        for rank in range(world_size):
            ours, theirs = context.Pipe()
            setting = (rank, world_size, port, backend, timeout_s, prepare)
            process = context.Process(target=_main, args=(theirs, setting, function, args, kwargs))
            process.start()
            theirs.close()
            processes.append(process)
            pending[ours] = rank
        return collect(pending, time.monotonic() + timeout_s)
    finally:
        for process in processes:
            process.kill()
            process.join()


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def collect(pending, deadline):
    results = [None] * len(pending)
    finished = []  # Kept open: a rank stays alive, for its peers' sake, until its pipe closes.
    while pending:
        ready = wait(list(pending), max(0, deadline - time.monotonic()))
        if not ready:
            raise RankError(f"ranks {sorted(pending.values())} did not finish")
        for pipe in ready:
            rank = pending.pop(pipe)
            finished.append(pipe)
            try:
                succeeded, results[rank] = pickle.loads(pipe.recv_bytes())
            except EOFError:
                raise RankError(f"rank {rank} died") from None
            if not succeeded:
                raise RankError(f"rank {rank}:\n{results[rank]}")
    return results


def become(rank, world_size, port):
    """Give this process what torchrun gives a rank."""
    import torch

    os.environ.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        GROUP_RANK="0",
        WORLD_SIZE=str(world_size),
        LOCAL_WORLD_SIZE=str(world_size),
        TORCHELASTIC_RUN_ID="test",
        OMP_NUM_THREADS="1",  # Or Lightning's launcher would share out every core.
    )
    torch.set_num_threads(1)
    # As in a user's script. A loader's worker would otherwise import torch anew, in a new server.
    multiprocessing.set_start_method("fork", force=True)


def _main(pipe, setting, function, args, kwargs):
    import torch

    rank, world_size, port, backend, timeout_s, prepare = setting
    become(rank, world_size, port)
    try:
        if prepare:
            prepare(rank)
        if backend:
            torch.distributed.init_process_group(backend, timeout=timedelta(seconds=timeout_s))
        reply = pickle.dumps((True, function(*args, **kwargs)))
    except BaseException:
        reply = pickle.dumps((False, traceback.format_exc(limit=-6)))
    pipe.send_bytes(reply)
    pipe.poll(None)
