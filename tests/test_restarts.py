"""A job that torchrun restarts goes on from its own newest checkpoint, also on fewer ranks."""

import functools
import os
import signal
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from megapar.lightning.checkpointing.journal import Fit, Past, Save
from tests.support import stopping
from tests.support.processes import TORCHRUN, Job
from tests.support.ranks import free_port
from tests.support.stopping import BATCHES, EPOCHS, Model, assert_unbroken
from tests.support.training import Layout

KILL = "on_train_batch_end", 7, "kill", [1]
SAVING = {"saver": {"every_n_train_steps": 3}, "strategy": {"ckpt_async_save": False}}


def under_an_agent(name, rank):
    """As under torchrun, whose restart count is no help."""
    file = Path.cwd() / name / "attempt_0" / str(rank) / "error.json"
    os.environ.update(TORCHELASTIC_ERROR_FILE=str(file), TORCHELASTIC_RESTART_COUNT="0")


def attempt(folder, ranks, agent="agent", function=stopping.run, **keywords):
    prepare = functools.partial(under_an_agent, agent)
    with Job(folder).fork(ranks, function, keywords, prepare=prepare) as job:
        statuses = job.end()
    assert set(statuses) == {0} or -signal.SIGKILL in statuses, job.output
    return job.output


def assert_restarted(folder, output, step):
    assert output.count("Restarted") == output.count(f"resuming after step {step}, from") == 1
    assert_unbroken(torch.load(folder / "weights.pt"))


def test_a_plain_script_resumes_on_fewer_ranks_though_its_logger_takes_a_new_folder(tmp_path):
    assert "Restarted" not in attempt(tmp_path, 2, at=KILL, **SAVING)
    output = attempt(tmp_path, 1, at=KILL, **SAVING)
    assert_restarted(tmp_path, output, 6)
    assert "version_0/checkpoints/epoch=1-step=6.ckpt" in output
    assert "global batch" not in output


def test_a_global_batch_that_changes_is_told(tmp_path):
    keywords = SAVING | {"at": KILL, "model": {"follows_replicas": False}}
    attempt(tmp_path, 2, **keywords)
    message = "had 2 replicas and has 1 now, so its global batch has changed from 4 samples to 2."
    assert attempt(tmp_path, 1, **keywords).count(message) == 1


def test_it_never_resumes_from_another_job(tmp_path):
    saver = {"dirpath": "run", "filename": "one", "enable_version_counter": False}
    keywords = SAVING | {"saver": saver | SAVING["saver"], "at": (*KILL[:3], [0])}
    attempt(tmp_path, 1, **keywords)
    assert "Restor" not in attempt(tmp_path, 1, "another agent", **keywords)
    assert "Restor" not in attempt(tmp_path, 1, **keywords)  # That job has saved over ours.


def test_its_own_checkpoint_goes_before_the_one_that_it_began_from(tmp_path):
    attempt(tmp_path, 1, saver={"dirpath": "start", "save_last": True}, max_epochs=1)
    keywords = SAVING | {"resume": "start/last.ckpt", "at": ("on_train_batch_end", 3, "kill", [0])}
    attempt(tmp_path, 1, "another agent", **keywords)
    keywords["strategy"] = {"ckpt_load_optimizer": False}  # Which is meant for the start.
    assert_restarted(tmp_path, attempt(tmp_path, 1, "another agent", **keywords), 6)


def test_a_journal_that_cannot_be_written_costs_no_checkpoint(tmp_path):
    (tmp_path / "agent").touch()
    assert "A restart may not find this job's checkpoints" in attempt(tmp_path, 1, **SAVING)
    assert list(tmp_path.rglob("*step=12.ckpt"))


def two_fits(keywords):
    if not (keywords.pop("skips") and os.path.exists("first")):
        stopping.script(saver={"dirpath": "first"}, max_epochs=1)
    stopping.script(**keywords)


@pytest.mark.parametrize("skips", [False, True])
def test_a_fit_resumes_only_from_what_it_saved_itself(tmp_path, skips):
    keywords = SAVING | {"at": (*KILL[:3], [0]), "skips": skips}
    attempt(tmp_path, 1, function=two_fits, **keywords)
    output = attempt(tmp_path, 1, function=two_fits, **keywords)
    assert ("after step 4, from" in output) == ("That fit had ended" in output) == (not skips)
    assert "after step 6, from" in output
    assert_unbroken(torch.load(tmp_path / "weights.pt"))


def two_folds(keywords):
    if not os.path.exists("weights.pt"):
        stopping.script(logger=CSVLogger("logs", version=0), model={"follows_replicas": False})
    stopping.script(logger=CSVLogger("logs", version=1), **keywords)


def test_fits_that_cannot_be_told_apart_start_afresh(tmp_path):
    keywords = {"at": ("on_train_batch_end", 2, "kill", [0])}
    attempt(tmp_path, 1, function=two_folds, **keywords)
    output = attempt(tmp_path, 1, function=two_folds, **keywords)
    assert "this fit does not resume from" in output and "Restarted:" not in output
    assert_unbroken(torch.load(tmp_path / "weights.pt"))


def test_of_two_saves_of_one_step_the_later_is_taken():
    fit = Fit("before", 0, "Model", "")
    saves = [Save(fit, f"{at_s}", f"{-at_s % 3}", at_s, 4, (), 1, 4) for at_s in range(5)]
    past = Past(frozenset([fit]), frozenset(), frozenset(saves))
    assert past.saves_of(fit._replace(attempt="now")) == saves[::-1]
    assert past.saves_of(fit._replace(attempt="now", module="Another")) == []


class Worsening(L.Callback):
    def on_validation_epoch_end(self, trainer, module):
        module.log("score", float(trainer.current_epoch))

    def teardown(self, trainer, module, stage):
        print("best:", trainer.checkpoint_callback.best_model_path, "step", trainer.global_step)


def test_the_best_checkpoint_is_remembered_though_the_logger_takes_a_new_folder(tmp_path):
    best = {"callbacks": [Worsening(), ModelCheckpoint(monitor="score")], "limit_val_batches": 1}
    for _ in range(2):
        output = attempt(tmp_path, 1, at=(*KILL[:3], [0]), **SAVING | best)
    assert "version_0/checkpoints/epoch=0-step=4.ckpt step 12" in output


def test_a_fit_that_had_stopped_early_stays_stopped(tmp_path):
    keywords = {"callbacks": [Worsening(), EarlyStopping("score", patience=1)], "saver": {}}
    for _ in range(2):
        output = attempt(tmp_path, 1, limit_val_batches=1, **keywords)
        assert "step=8.ckpt step 8" in output


def from_each_checkpoint(layout, folder, arguments):
    def fit(path=None):
        steps = 3 // arguments.get("accumulate_grad_batches", 1)
        options = {"dirpath": folder / f"after {path and path.name}", "save_top_k": -1}
        by_steps = ModelCheckpoint(filename="{step}", every_n_train_steps=steps + 1, **options)
        callbacks = [by_steps, ModelCheckpoint(**options)]
        trainer = layout.trainer(callbacks=callbacks, enable_checkpointing=True, **arguments)
        trainer.fit(Model(), ckpt_path=path)
        return trainer.strategy.full_state_dict(), os.path.exists(
            options["dirpath"] / getattr(path, "name", "")
        )

    fit()
    return {path.name: fit(path) for path in sorted((folder / "after None").iterdir())}


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(
            length | validation | {"accumulate_grad_batches": accumulate},
            marks=[pytest.mark.exhaustive]
            * bool(
                accumulate > 1 or "val_check_interval" in validation or "max_steps" not in length
            ),
        )
        for accumulate in (1, 2)
        for length in (
            {"max_epochs": EPOCHS},
            {"max_epochs": -1, "max_steps": EPOCHS * BATCHES // accumulate},
        )
        for validation in ({"limit_val_batches": 0}, {}, {"val_check_interval": 2})
    ],
    ids=str,
)
def test_whichever_checkpoint_is_the_newest_the_run_ends_the_same(tmp_path, arguments):
    [ends] = Layout().launch(from_each_checkpoint, tmp_path, arguments)
    assert len(ends) >= 2 * EPOCHS
    for name, (weights, is_saved_again) in ends.items():
        assert not is_saved_again, name
        assert_unbroken(weights, arguments["accumulate_grad_batches"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("resume", [None, "auto"])
def test_under_torchrun(tmp_path, resume):
    saver = SAVING["saver"] | ({"dirpath": "run", "save_last": True} if resume else {})
    program = stopping.as_a_program(at=KILL, resume=resume, **SAVING | {"saver": saver})
    with Job(tmp_path).python(*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", *program) as job:
        assert job.end() == [0], job.output
    assert_restarted(tmp_path, job.output, 6)


def on_two_hosts(job, *program):
    """Start two agents. The first has the store, so torchrun can do without only the second."""
    meeting = f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-backend=c10d", "--rdzv-id=job"
    sizes = "--nnodes=1:2", "--nproc-per-node=1", "--max-restarts=2"
    torchrun = "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *meeting, *sizes
    for is_host in True, False:
        settings = f"--rdzv-conf=is_host={is_host},keep_alive_interval=1,last_call_timeout=8"
        job.python(*torchrun, settings, *program)


def lose_the_second_host(job):
    [rank] = Path(f"/proc/{job.pids[1]}/task/{job.pids[1]}/children").read_text().split()
    for pid in job.pids[1], int(rank):
        os.kill(pid, signal.SIGKILL)


@pytest.mark.exhaustive
def test_under_torchrun_when_one_of_two_hosts_dies(tmp_path):
    at = "on_train_batch_end", 7, "wait", [0]
    with Job(tmp_path) as job:
        on_two_hosts(job, *stopping.as_a_program(at=at, **SAVING))
        job.until_printed("waiting")
        lose_the_second_host(job)
        (tmp_path / "sent").touch()
        assert job.end() == [0, -signal.SIGKILL], job.output
    assert "data 2 on 2 cpu ranks" in job.output and "data 1 on 1 cpu rank" in job.output
    assert_restarted(tmp_path, job.output, 6)


@pytest.mark.exhaustive
def test_megapar_train_when_one_of_two_hosts_dies(tmp_path):
    command = stopping.train_command(tmp_path, "--steps=80", "--save-every=4")
    with Job(tmp_path) as job:
        on_two_hosts(job, "-m", "megapar", *command)
        job.until(lambda: list(tmp_path.glob("out/checkpoints/step=*")))
        lose_the_second_host(job)
        assert job.end() == [0, -signal.SIGKILL], job.output
    assert "data 2 on 2 cpu ranks" in job.output and "data 1 on 1 cpu rank" in job.output
    assert job.output.count("Resuming out from step") == 1
    stopping.assert_command_unbroken(tmp_path, 80)
