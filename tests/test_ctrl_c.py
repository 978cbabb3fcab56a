"""Ctrl-C leaves no process, no shared memory, no half checkpoint and no traceback."""

import contextlib
import os
import random
import signal
import time

import pytest

from megapar import checkpoint
from tests.support import stopping
from tests.support.processes import TORCHRUN, Job

SAVER = {"dirpath": "run", "every_n_train_steps": 3, "filename": "{step}"}
WAIT = "on_after_backward", 5, "wait", [0]

# The script's arguments, and how many threads say that they have got to the moment.
MOMENTS = {
    "in a step": ({"at": WAIT, "model": {"workers": 1}}, 1),
    "in a save": ({"stalls_in_a_save": True, "strategy": {"ckpt_async_save": False}}, 1),
    "in a background save": ({"stalls_in_a_save": True, "at": WAIT}, 2),
}


def press(job, times):
    """As a terminal does, for a launcher's process group or for that of each forked rank."""
    for _ in range(times):
        for pid in job.pids:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGINT)
        time.sleep(0.15)
    (job.folder / "sent").touch()


def assert_nothing_is_left(job, segments, saved):
    """`Job.end` has seen all processes go."""
    assert set(os.listdir("/dev/shm")) <= segments
    assert not list(job.folder.rglob(".megapar*"))
    assert saved and all(dict(checkpoint.read(path)) for path in saved)


def interrupt(job, moment, times):
    segments = set(os.listdir("/dev/shm"))
    job.until_printed("waiting", MOMENTS[moment][1])
    press(job, times)
    statuses = job.end()
    assert os.listdir(job.folder / "run") == ["step=3.ckpt"], job.output
    assert_nothing_is_left(job, segments, [job.folder / "run/step=3.ckpt"])
    assert job.output.count("Detected KeyboardInterrupt") == 1, job.output
    return statuses


@pytest.mark.parametrize("times", [pytest.param(1, marks=pytest.mark.exhaustive), 2])
@pytest.mark.parametrize("moment", MOMENTS)
def test_on_all_ranks(tmp_path, moment, times):
    with Job(tmp_path).fork(2, stopping.run, MOMENTS[moment][0] | {"saver": SAVER}) as job:
        assert interrupt(job, moment, times) == [1, 1], job.output
    assert "Traceback" not in job.output


class Struck:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


def struck_in_a_finalizer():
    stopping.script(
        callbacks=[stopping.At("on_train_batch_end", 1, Struck)], devices=1, max_epochs=500
    )


def test_it_is_not_lost_in_a_finalizer(tmp_path):
    with Job(tmp_path).fork(1, struck_in_a_finalizer) as job:
        assert job.end() == [1], job.output
    assert "Detected KeyboardInterrupt" in job.output and "Traceback" not in job.output


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(20))
def test_at_a_random_moment_of_a_run_that_saves_every_step(tmp_path, seed):
    segments, saver = set(os.listdir("/dev/shm")), SAVER | {"every_n_train_steps": 1}
    strategy = {"ckpt_async_save": seed % 2 == 0, "pipeline_model_parallel_size": 1 + seed // 10}
    keywords = {"saver": saver, "strategy": strategy, "model": {"workers": 1}, "max_epochs": -1}
    with Job(tmp_path).fork(2, stopping.run, keywords | {"limit_val_batches": 1}) as job:
        job.until(lambda: list(tmp_path.glob("run/step=*")))
        time.sleep(random.Random(seed).uniform(0, 0.4))
        press(job, 1)
        assert job.end(20) == [1, 1], job.output
    assert_nothing_is_left(job, segments, list(tmp_path.glob("run/*")))
    assert "Traceback" not in job.output, job.output


@pytest.mark.exhaustive
@pytest.mark.parametrize("moment", MOMENTS)
def test_twice_under_lightnings_launcher(tmp_path, moment):
    with Job(tmp_path).python(*stopping.as_a_program(saver=SAVER, **MOMENTS[moment][0])) as job:
        assert interrupt(job, moment, 2) == [1], job.output
    assert "Traceback" not in job.output


@pytest.mark.exhaustive
@pytest.mark.parametrize(("moment", "times"), list(zip(MOMENTS, (1, 2, 2), strict=True)))
def test_under_torchrun(tmp_path, moment, times):
    program = stopping.as_a_program(saver=SAVER, **MOMENTS[moment][0])
    with Job(tmp_path).python(*TORCHRUN, "--nproc-per-node=2", *program) as job:
        assert interrupt(job, moment, times) == [1], job.output
    assert "stopping.py" not in job.output, job.output  # The only traceback is torchrun's own.


@pytest.mark.exhaustive
def test_twice_in_megapar_train_while_it_saves_every_step(tmp_path):
    segments = set(os.listdir("/dev/shm"))
    command = stopping.train_command(tmp_path, "--pp=2", "--save-every=1")
    with Job(tmp_path).python("-m", "megapar", *command) as job:
        job.until_printed("validation loss", 3)
        press(job, 2)
        assert job.end() == [128 + signal.SIGINT], job.output
    assert_nothing_is_left(job, segments, list(tmp_path.glob("out/checkpoints/*")))
    assert "Traceback" not in job.output
