"""A job with a fault at a chosen place of one rank, and the checks of how it ends."""

import ctypes
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.support import models
from tests.support.processes import Job
from tests.support.training import Layout

GRID, PAIR = Layout(pp=2, dp=2), Layout(dp=2)
BOOM = "the injected fault"


def boom():
    raise ArithmeticError(BOOM)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def crash():
    ctypes.string_at(0)


def leave():
    sys.exit(0)


def sleep():
    time.sleep(600)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hold_the_lock():
    ctypes.PyDLL(None).sleep(600)


class Fault:
    """`deed` is done by `rank` in `place`, once two steps have gone well."""

    def __init__(self, deed, place, rank, *others):
        self.deed, self.place, self.rank, self.others = deed, place, rank, others

    def strike(self, place, is_time=True):
        if is_time and (place, int(os.environ["RANK"])) == (self.place, self.rank):
            Path("struck").touch()
            self.deed()
        for other in self.others:
            other.strike(place, is_time)


class Faulty(models.Lit):
    def __init__(self, fault):
        super().__init__(models.Net())
        self.fault = fault

    def setup(self, stage):
        self.fault.strike("setup")

    def training_step(self, batch, batch_idx):
        self.fault.strike("step", batch_idx == 2)
        return super().training_step(batch, batch_idx)

    def on_save_checkpoint(self, checkpoint):
        self.fault.strike("save", self.global_step == 3)


class Calling(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        module.fault.strike("callback", batch_idx == 2)

    def on_exception(self, trainer, module, error):
        module.fault.strike("clean-up")


class Rows(list):
    def __getitem__(self, index):
        self.fault.strike("loader", index >= 24)
        return super().__getitem__(index)


def train(layout, fault, timeout_s=60, backend=None, workers=0, samples=48, **saving):
    rows = Rows(models.samples(samples))
    rows.fault = fault
    options = {"timeout": timedelta(seconds=timeout_s), "process_group_backend": backend}
    callbacks = [
        Calling(),
        ModelCheckpoint("saves", every_n_train_steps=1, save_top_k=-1, **saving),
    ]
    nodes = layout.ranks // int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = layout.trainer(
        models.PLAIN_OPTIONS | options | {"ckpt_async_save": False},
        callbacks=callbacks,
        enable_checkpointing=True,
        devices=layout.ranks // nodes,
        num_nodes=nodes,
    )
    trainer.fit(Faulty(fault), layout.loader(rows, 8, num_workers=workers))


def ending(job, after_s=0):
    """Return the output of a job that must end, with failure, within 10 s of its fault."""
    with job:
        statuses = job.end()
        assert time.time() - (job.folder / "struck").stat().st_mtime < after_s + 10, job.output
    print(job.output)
    assert statuses.count(0) <= 1, job.output  # One may have exited by choice.
    return job.output


def failing(folder, layout, fault, *args):
    return ending(Job(folder).fork(layout.ranks, train, layout, fault, *args))


def assert_one_traceback(output, rank):
    assert output.count(f"ArithmeticError: {BOOM}") == 1
    assert output.count("Traceback") == 1
    assert f"[rank{rank}]" in output or f"Rank {rank} raised" in output
