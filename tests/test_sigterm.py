"""On SIGTERM all ranks finish the step, save and exit, and the run goes on from there unbroken."""

import csv
import itertools
import os
import re
import signal
import time
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, IterableDataset

import megapar
from megapar import checkpoint
from megapar.cli import main
from tests.support import stopping
from tests.support.processes import TORCHRUN, Job
from tests.support.stopping import ACTS, BATCHES, EPOCHS, ROWS, At, Model, assert_unbroken
from tests.support.training import Layout, each

TWICE = {"val_check_interval": 2}
NEVER = {"limit_val_batches": 0}
BY_STEPS = {"max_epochs": -1, "max_steps": BATCHES * EPOCHS}
ACCUMULATING = {"accumulate_grad_batches": 2, "val_check_interval": 1}

# The Trainer's arguments, the call of a hook in which the signal comes, and the step that is saved.
MOMENTS = {
    "in a step": (TWICE, "on_after_backward", 5, 5),
    "in the first step": (TWICE, "on_train_start", 1, 1),
    "in the sanity check": (TWICE | {"num_sanity_val_steps": 2}, "on_validation_start", 1, 1),
    "before a validation": (TWICE, "on_train_batch_start", 2, 2),
    "in a validation": (TWICE, "on_validation_batch_end", 2, 2),
    "in an epoch's last validation": (TWICE, "on_validation_batch_end", BATCHES + 1, 4),
    "in the validation by steps": (TWICE | BY_STEPS, "on_validation_batch_end", BATCHES + 1, 4),
    "after a validation": (TWICE, "on_validation_end", 1, 3),
    "in a save": (TWICE, "on_save_checkpoint", 1, 4),
    "in an epoch's last step": (NEVER, "on_train_batch_start", 4, 4),
    "in an epoch's last by steps": (NEVER | BY_STEPS, "on_train_batch_start", 4, 4),
    "between epochs": (NEVER, "on_train_epoch_end", 1, 5),
    "while accumulating": (ACCUMULATING, "on_train_batch_start", 5, 3),
    "in a validation while accumulating": (ACCUMULATING, "on_validation_batch_end", 1, 1),
    "in the very last step": (NEVER, "on_train_batch_start", 12, 12),
    "at max_steps": (NEVER | {"max_steps": 6}, "on_train_batch_start", 6, 6),
    "after the last step": (NEVER | {"max_steps": 6}, "on_train_end", 1, 6),
}


class Course(L.Callback):
    def __init__(self):
        self.batches, self.validations = [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.batches.append((trainer.current_epoch, batch_idx))

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.validations.append(
                (trainer.global_step, trainer.callback_metrics["val_loss"].item())
            )


def stop_and_resume(layout, case):
    folder, name = case
    arguments, hook, count, _ = MOMENTS[name]
    folder, course = folder / name, Course()

    def trainer(*callbacks, **changes):
        saver = ModelCheckpoint(
            folder, every_n_train_steps=3 // arguments.get("accumulate_grad_batches", 1)
        )
        logger = CSVLogger(folder)
        usual = {"max_epochs": EPOCHS, "enable_checkpointing": True, "log_every_n_steps": 1}
        callbacks = [*callbacks, course, saver]
        return layout.trainer(callbacks=callbacks, logger=logger, **usual | arguments | changes)

    first = trainer(At(hook, count, ACTS["term"], [layout.ranks - 1]))
    with pytest.raises(SystemExit) as stop:
        first.fit(Model())
    saved = int(checkpoint.load({}, folder / "last.ckpt")["lightning"]["global_step"])
    second = trainer(**{"max_steps": -1} if arguments.get("max_steps") == 6 else {})
    second.fit(Model(), ckpt_path="last")
    return (
        stop.value.code,
        saved,
        course.batches,
        course.validations,
        second.strategy.full_state_dict(),
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("moments")


@pytest.mark.parametrize("name", MOMENTS)
@pytest.mark.parametrize(
    "layout",
    [
        Layout(dp=2),
        *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (Layout(), Layout(pp=2, dp=2))),
    ],
    ids=str,
)
def test_one_rank_gets_it_at_any_moment(layout, name, folder):
    arguments, *_, step = MOMENTS[name]
    accumulate, folder = arguments.get("accumulate_grad_batches", 1), folder / str(layout)
    ranks = each(layout, stop_and_resume, [(folder, name) for name in MOMENTS])[folder, name]
    assert [(status, saved) for status, saved, *_ in ranks] == [(143, step)] * layout.ranks
    *_, batches, validations, weights = ranks[0]
    assert_unbroken(weights, accumulate)
    assert batches == [(epoch, n) for epoch in range(EPOCHS) for n in range(BATCHES)]
    losses, every = stopping.unbroken(accumulate)[1], arguments.get("val_check_interval", 99)
    due = [n // accumulate for n in range(every, BATCHES * EPOCHS + 1, every)]
    assert [step for step, _ in validations] == due
    assert all(loss == pytest.approx(losses[n], abs=1e-5) for n, loss in validations if n)
    logs = (log.read_text().splitlines() for log in sorted((folder / name).rglob("metrics.csv")))
    logged = [int(row["step"]) for log in logs for row in csv.DictReader(log) if row.get("loss")]
    assert logged == list(range(len(losses) - 1))


def assert_stopped(job, step, path="run/last.ckpt"):
    assert job.output.count("Stopped by") == 1, job.output
    message = f"Stopped by SIGTERM after step {step}. The checkpoint is {job.folder / path}\n"
    assert message in job.output
    assert not list(job.folder.rglob("*.partial"))


def assert_resumes(folder, ranks=1, **keywords):
    with Job(folder).fork(ranks, stopping.run, keywords) as job:
        assert job.end() == [0] * ranks, job.output
    assert "Restored all states" in job.output
    assert_unbroken(torch.load(folder / "weights.pt"))


SAVER = {"saver": {"dirpath": "run"}}


def test_all_ranks_and_their_loader_workers_get_it(tmp_path):
    keywords = SAVER | {"model": {"workers": 1}, "at": ("on_train_batch_start", 5, "wait", [0])}
    with Job(tmp_path).fork(2, stopping.run, keywords) as job:
        job.until_printed("waiting")
        job.until(lambda: len(job.running()) == 4)
        for pid in job.running() * 2:
            os.kill(pid, signal.SIGTERM)
        (tmp_path / "sent").touch()
        assert job.end() == [143, 143], job.output
    assert_stopped(job, 5)
    assert "Traceback" not in job.output
    assert_resumes(tmp_path, resume="auto", **SAVER)


class Stream(IterableDataset):
    def __len__(self):
        return 400

    def __iter__(self):
        return itertools.islice(itertools.cycle(ROWS), 400)


class Estimating(Model):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # Which starts the workers.
        return super().configure_optimizers()

    def train_dataloader(self):
        return DataLoader(Stream(), 2, num_workers=1)


def with_early_workers():
    stopping.Model = Estimating
    stopping.script(at=("on_train_batch_start", 2, "wait", [0]), **SAVER)


@pytest.mark.exhaustive
def test_workers_that_start_before_the_run_survive_it_too(tmp_path):
    with Job(tmp_path).fork(2, with_early_workers) as job:
        job.until_printed("waiting")
        for pid in job.running():
            os.kill(pid, signal.SIGTERM)
        time.sleep(0.5)  # For a worker to die in.
        (tmp_path / "sent").touch()
        assert job.end() == [143, 143], job.output
    assert_stopped(job, 2)


def dying_with_a_full_pipe():
    parallel = megapar.Parallel(device="cpu")
    for _ in parallel.loader(DataLoader(["x" * 10**6] * 99, num_workers=1)):
        time.sleep(0.3)  # For the next batch to fill it.
        ACTS["kill"]()


def test_workers_do_not_outlive_their_rank(tmp_path):
    with Job(tmp_path).fork(1, dying_with_a_full_pipe) as job:
        assert job.end(30) == [-signal.SIGKILL], job.output


def test_without_checkpointing_it_says_that_nothing_is_saved(tmp_path):
    keywords = {"enable_checkpointing": False, "at": ("on_train_batch_start", 2, "term", [0])}
    with Job(tmp_path).fork(2, stopping.run, keywords) as job:
        assert job.end() == [143, 143], job.output
    assert job.output.count("after step 2. Nothing was saved: the Trainer has no ModelCheck") == 1
    assert not list(tmp_path.rglob("*.ckpt"))


def evaluate(layout, call):
    hook = f"on_{call.replace('validate', 'validation')}_batch_end"
    sender = At(hook, 2, ACTS["term"], [1])
    with pytest.raises(SystemExit) as stop:
        getattr(layout.trainer(callbacks=[sender]), call)(Model())
    return stop.value.code, sender.calls, signal.getsignal(signal.SIGTERM)


@pytest.mark.parametrize("call", calls := ("validate", "test", "predict"))
def test_an_evaluation_stops_after_the_batch(call):
    assert each(Layout(dp=2), evaluate, calls)[call] == ((143, 2, signal.SIG_DFL),) * 2


def as_a_slurm_task(rank):
    del os.environ["TORCHELASTIC_RUN_ID"]
    numbers = {"PROCID": rank, "LOCALID": rank, "NODEID": 0, "NTASKS": 2, "NTASKS_PER_NODE": 2}
    os.environ.update({f"SLURM_{name}": str(number) for name, number in numbers.items()})
    os.environ.update(SLURM_JOB_ID="77", PATH=f"{Path.cwd()}:{os.environ['PATH']}")


def until_requeued():
    sender = At("on_after_backward", 3, lambda: signal.raise_signal(signal.SIGUSR1), [1])
    stopping.script(callbacks=[sender], plugins=[SLURMEnvironment()], **SAVER)


def test_slurms_requeue_signal_waits_for_the_step(tmp_path):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "scontrol $* with" *.ckpt\n')
    (tmp_path / "scontrol").chmod(0o700)
    with Job(tmp_path).fork(2, until_requeued, prepare=as_a_slurm_task) as job:
        assert job.end() == [143, 143], job.output
    assert job.output.count("scontrol requeue 77 with hpc_ckpt_1.ckpt") == 1
    assert job.output.count("Stopped by SLURM's requeue signal after step 3. The checkpoint") == 1
    assert_resumes(tmp_path, resume="hpc")


def own_loop():
    parallel, model = megapar.Parallel(), Model()
    [optimizer], [scheduler] = model.configure_optimizers()
    parallel.setup(model, optimizer)
    loader = parallel.loader(DataLoader(ROWS, 2, num_workers=1))
    state = {"loader": loader, "scheduler": scheduler, "step": 0}
    if os.path.exists("saved"):
        parallel.load("saved", state)
    with parallel.deferring_sigterm() as is_asked:
        while state["step"] < BATCHES * EPOCHS:
            for batch in loader:
                if state["step"] == 5 and parallel.rank == 1:
                    ACTS["term group"]()
                parallel.forward_backward(model.loss, batch)
                optimizer.step()
                state["step"] += 1
                if is_asked():
                    parallel.save("saved", state)
                    return print(f"saved step {state['step']}", flush=True)
            scheduler.step()
    if weights := parallel.full_state_dict():
        torch.save(weights, "weights.pt")


def test_a_loop_of_ones_own_can_put_it_off(tmp_path):
    with Job(tmp_path).fork(2, own_loop) as job:
        assert job.end() == [143, 143], job.output
    assert job.output.count("saved step 6") == 2
    with Job(tmp_path).fork(2, own_loop) as job:
        assert job.end() == [0, 0], job.output
    assert_unbroken(torch.load(tmp_path / "weights.pt"))


def test_a_save_that_fails_is_not_taken_for_a_stop(tmp_path):
    (tmp_path / "run/last.ckpt").mkdir(parents=True)
    (tmp_path / "run/last.ckpt/notes").touch()
    saver = {"dirpath": "run", "enable_version_counter": False}
    keywords = {"saver": saver, "at": ("on_train_batch_start", 2, "term", [0])}
    with Job(tmp_path).fork(2, stopping.run, keywords) as job:
        assert job.end() == [1, 1], job.output
    assert "CheckpointError: Cannot save" in job.output
    assert "Stopped by" not in job.output


@pytest.mark.exhaustive
@pytest.mark.parametrize("launcher", ["popen", "spawn", "fork", "torchrun"])
def test_the_launcher_gets_it(tmp_path, launcher):
    at = "on_train_batch_start", 5, "wait", [1]
    strategy = {} if launcher == "torchrun" else {"start_method": launcher}
    program = stopping.as_a_program(
        at=at, strategy=strategy, model={"workers": launcher != "spawn"}, **SAVER
    )
    before = [*TORCHRUN, "--nproc-per-node", 2] if launcher == "torchrun" else []
    with Job(tmp_path).python(*before, *program) as job:
        job.until_printed("waiting")
        os.kill(job.pids[0], signal.SIGTERM)
        job.until_printed("closing signal SIGTERM", 2 * bool(before))
        (tmp_path / "sent").touch()
        assert job.end() == [1 if before else 143], job.output
    step = int(re.search(r"after step (\d+)", job.output)[1])  # The signal takes a while to arrive.
    assert_stopped(job, step)
    assert step >= 5
    assert ("Traceback" in job.output) == bool(before)  # torchrun's own.
    assert_resumes(tmp_path, resume="last", **SAVER)


def test_megapar_train_saves_under_its_step_and_resumes(tmp_path):
    command = stopping.train_command(tmp_path, "--pp=2")
    with Job(tmp_path).fork(2, main, command) as job:
        job.until_printed("step   1/")
        os.kill(job.pids[1], signal.SIGTERM)
        assert job.end() == [143, 143], job.output
    step = int(re.search(r"after step (\d+)", job.output)[1])
    assert_stopped(job, step, f"out/checkpoints/step={step}.ckpt")
    with Job(tmp_path).fork(
        1, main, stopping.train_command(tmp_path, f"--steps={step + 7}")
    ) as job:
        assert job.end() == [0], job.output
    assert f"Resuming out from step {step}\n" in job.output
    stopping.assert_command_unbroken(tmp_path, step + 7)
