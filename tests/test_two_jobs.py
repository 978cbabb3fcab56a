"""Jobs that run on one machine at the same time do not meet, or the later one is refused."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, Subset

import megapar.lightning as nl
from megapar import CheckpointError, llm
from megapar.cli import main
from megapar.llm.data.indexed import IndexedWriter
from megapar.llm.data.tokenizers import NumberTokenizer
from tests.support import models, modes
from tests.support.parity import sgd
from tests.support.processes import Job
from tests.support.ranks import launch
from tests.support.saving import At, Line, names_in, points
from tests.support.training import Layout, fit, reference, refusal

STEPS, BATCH = 4, 4


def wait_for(path):
    deadline = time.monotonic() + 100
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} did not appear"
        time.sleep(0.005)


class InStep(L.Callback):
    """Holds each batch until the other job has come to it too."""

    def __init__(self, folder, job):
        self._folder, self._job = folder / "steps", job
        self._folder.mkdir(exist_ok=True)

    def on_train_batch_start(self, trainer, *_):
        (self._folder / f"{self._job}-{trainer.global_step}").touch()
        wait_for(self._folder / f"{1 - self._job}-{trainer.global_step}")


def samples(folder, job, cache=None):
    data = llm.PreTrainingDataModule(
        str(folder / "tokens"),
        models.LENGTH,
        NumberTokenizer(models.VOCABULARY, eod=None),
        seed=job,
        split="1",
        num_train_samples=STEPS * BATCH,
        index_mapping_dir=cache,
    )
    return Subset(data.train_dataloader().dataset, range(STEPS * BATCH))


def build(job):
    torch.manual_seed(job)
    return models.ours(True, sgd)


def stop_and_resume(layout, job, options, folder):
    """The jobs share their data, its cache, and the folders for checkpoints of either kind."""
    histories = []
    for path, steps in ((None, STEPS // 2), (folder / "saved" / f"job{job}-step=1.ckpt", STEPS)):
        saver = ModelCheckpoint(
            folder / "saved", f"job{job}-{{step}}", every_n_train_steps=1, save_top_k=-1
        )
        disk = nl.LocalCheckpointManager(folder / "local", session_id=f"job{job}")
        plugin = nl.HierarchicalCheckpointIO(nl.MegatronCheckpointIO(), disk, async_save=True)
        callbacks = [InStep(folder, job), saver, nl.LocalCheckpointCallback(2)]
        loader = layout.loader(samples(folder, job, folder / "cache"), BATCH)
        arguments = {"plugins": [plugin], "enable_checkpointing": True, "max_steps": steps}
        histories.append(fit(layout, build(job), loader, options, path, callbacks, **arguments))
    return histories


@pytest.mark.parametrize(
    "jobs",
    [
        # Their groups have the same names and sizes, and so have their messages.
        pytest.param([(Layout(tp=2), {})] * 2, id="alike"),
        pytest.param(
            [(Layout(pp=2, dp=2), modes.fsdp()), (Layout(cp=2), {"process_group_backend": "gloo"})],
            id="different",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_each_of_two_jobs_equals_its_own_reference(jobs, tmp_path):
    with (
        open(tmp_path / "tokens.bin", "wb") as tokens,
        open(tmp_path / "tokens.idx", "wb") as index,
    ):
        writer = IndexedWriter(tokens, models.VOCABULARY)
        for row in models.samples(40):
            writer.add(row["tokens"].tolist(), ends_document=True)
        writer.write_index(index)
    with ThreadPoolExecutor(2) as threads:
        running = [
            threads.submit(layout.launch, stop_and_resume, job, options, tmp_path)
            for job, (layout, options) in enumerate(jobs)
        ]
    for job, (first, resumed) in enumerate(each.result()[0] for each in running):
        batches = list(DataLoader(samples(tmp_path, job), BATCH))
        first.assert_equals(reference(build(job), batches[: STEPS // 2]))
        resumed.assert_equals(reference(build(job), batches).since(STEPS // 2))
    assert names_in(tmp_path / "saved") == [
        f"job{job}-step={step + 1}.ckpt" for job in range(2) for step in range(STEPS)
    ]


def with_local_checkpoints(layout, folder, callbacks=()):
    plugin = nl.HierarchicalCheckpointIO(
        nl.MegatronCheckpointIO(), nl.LocalCheckpointManager(folder / "local")
    )
    callbacks = [nl.LocalCheckpointCallback(1), *callbacks]
    arguments = {"callbacks": callbacks, "plugins": [plugin], "enable_checkpointing": True}
    return fit(layout, Line(), points(layout), **arguments)


def pausing(layout, folder):
    def pause(_):
        (folder / "paused").touch()
        wait_for(folder / "go on")

    return with_local_checkpoints(layout, folder, [At(2, pause)])


def intruding(layout, folder):
    return refusal(with_local_checkpoints, layout, folder, kind=CheckpointError)


def test_a_second_job_in_a_node_local_folder_is_refused_on_every_rank(tmp_path):
    with ThreadPoolExecutor(1) as threads:
        first = threads.submit(Layout().launch, pausing, tmp_path)
        try:
            wait_for(tmp_path / "paused")
            messages = Layout(dp=2).launch(intruding, tmp_path)
        finally:
            (tmp_path / "go on").touch()
    assert all("Another job that is still running" in message for message in messages)
    first.result()[0].assert_equals(reference(Line(), list(points())))


def test_a_second_command_with_the_same_out_is_refused_until_the_first_has_ended(tmp_path, capsys):
    (tmp_path / "gpt.yaml").write_text("{num_layers: 1, hidden_size: 8, num_attention_heads: 2}")
    out = tmp_path / "out"
    command = ["train", f"--config={tmp_path / 'gpt.yaml'}", "--seq-length=8", f"--out={out}"]
    command += ["--accelerator=cpu", "--batch-size=2"]
    with Job(tmp_path).fork(1, main, [*command, "--steps=1000000", "--save-every=999999"]) as first:
        first.until_printed("Starting a new run")
        began = (out / "run.json").read_text()
        assert main([*command, "--steps=1", "--lr=0.5"]) == 1
        assert f"--out {out} is in use by another `megapar train`" in capsys.readouterr().err
        assert (out / "run.json").read_text() == began and not names_in(out / "checkpoints")
        os.kill(first.pids[0], signal.SIGKILL)
        first.end()
    assert launch(1, main, [*command, "--steps=1"]) == [0]
