"""Ranks that serve one job after another. A process's first job costs several times its next."""

import os
import pickle
import time
import traceback

import torch.distributed as dist

from tests.support import ranks


class Pool:
    """Each job has a new default process group. One that fails takes the processes with it."""

    def __init__(self):
        self._workers = []

    def launch(self, world_size, function, *args, timeout_s=100):
        """As `ranks.launch`."""
        while len(self._workers) < world_size:
            ours, theirs = ranks.context.Pipe()
            process = ranks.context.Process(target=_serve, args=(theirs,))
            process.start()
            theirs.close()
            self._workers.append((ours, process))
        # As torchrun's agent does. A rank that came before rank 0's store would sleep and retry.
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        port, pipes = store.port, [pipe for pipe, _ in self._workers[:world_size]]
        try:
            for rank, pipe in enumerate(pipes):
                pipe.send(((rank, world_size, port), function, args))
            pending = {pipe: rank for rank, pipe in enumerate(pipes)}
            results = ranks.collect(pending, time.monotonic() + timeout_s)
        except BaseException:
            self.close()
            raise
        for pipe in pipes:
            pipe.send("leave")
        for pipe in pipes:
            pipe.recv()
        return results

    def close(self):
        while self._workers:
            _, process = self._workers.pop()
            process.kill()
            process.join()


def _serve(pipe):
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT="0")
    while True:
        place, function, args = pipe.recv()
        ranks.become(*place)
        try:
            reply = pickle.dumps((True, function(*args)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc(limit=-6)))
        pipe.send_bytes(reply)
        pipe.recv()  # Until then, a peer may need this rank.
        if dist.is_initialized():
            dist.destroy_process_group()
        pipe.send("left")
