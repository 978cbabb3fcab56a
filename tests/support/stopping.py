"""A user's script, in whose course a signal is sent, and the unbroken run that it must equal.

As a program, it takes the keywords of `script` as JSON.
"""

import json
import os
import signal
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, default_collate

import megapar.lightning as nl
from megapar import checkpoint
from megapar.checkpoint._job import Job as Save
from megapar.cli import main
from tests.support.processes import Job

BATCH, BATCHES, EPOCHS = 4, 4, 3
_POINTS = torch.randn(BATCH * BATCHES, 2, 8, generator=torch.Generator().manual_seed(0))
ROWS = [(x, y) for x, y in _POINTS]


class Model(L.LightningModule):
    def __init__(self, workers=0, follows_replicas=True):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
        self.workers, self.follows_replicas = workers, follows_replicas

    def loss(self, batch):
        x, y = batch
        for block in self.blocks:
            x = block(x)
        return F.mse_loss(x, y)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self.loss(batch)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def train_dataloader(self):
        replicas = self.trainer.distributed_sampler_kwargs["num_replicas"]
        size = BATCH // (replicas if self.follows_replicas else 2)
        return DataLoader(ROWS, batch_size=size, num_workers=self.workers)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


def unbroken(accumulate=1):
    """Return the weights after all epochs in plain PyTorch, and each step's validation loss."""
    model, losses = Model(), [None]
    [optimizer], [scheduler] = model.configure_optimizers()
    for _ in range(EPOCHS):
        for start in range(0, len(ROWS), BATCH * accumulate):
            model.loss(default_collate(ROWS[start : start + BATCH * accumulate])).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(model.loss(default_collate(ROWS)).item())
        scheduler.step()
    return model.state_dict(), losses


def assert_unbroken(weights, accumulate=1):
    torch.testing.assert_close(weights, unbroken(accumulate)[0], atol=1e-5, rtol=1e-5)


class At(L.Callback):
    """Has `ranks` call `act` when the callback's `hook` is called for the `count`th time."""

    def __init__(self, hook, count, act, ranks=(0,)):
        self.calls, self._count, self._act, self._ranks = 0, count, act, ranks
        setattr(self, hook, self._called)

    def _called(self, trainer, *_, **__):
        self.calls += 1
        if self.calls == self._count and trainer.global_rank in self._ranks:
            self._act()


def in_the_first_attempt(act):
    if not os.path.exists("struck"):
        Path("struck").touch()
        ACTS[act]()


def wait_for_a_signal():
    print("waiting", flush=True)
    while not os.path.exists("sent"):
        time.sleep(0.01)


ACTS = {
    "wait": wait_for_a_signal,
    "term": lambda: signal.raise_signal(signal.SIGTERM),
    "term group": lambda: os.killpg(0, signal.SIGTERM),
    "kill": lambda: signal.raise_signal(signal.SIGKILL),
}
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


def script(at=None, saver=None, strategy=None, model=None, resume=None, callbacks=(), **arguments):
    """Train, and leave the weights in the working folder. `at` has the arguments of `At`."""
    warnings.filterwarnings("ignore", module="lightning")
    callbacks = [*callbacks, *([] if saver is None else [ModelCheckpoint(**saver)])]
    if at:
        hook, count, act, ranks = at
        callbacks.append(At(hook, count, partial(in_the_first_attempt, act), ranks))
    defaults = {
        "devices": int(os.environ.get("LOCAL_WORLD_SIZE", 2)),
        "num_nodes": int(os.environ.get("GROUP_WORLD_SIZE", 1)),
        "max_epochs": EPOCHS,
        "limit_val_batches": 0,
    }
    strategy = nl.MegatronStrategy(**strategy or {})
    arguments = QUIET | defaults | arguments
    trainer = L.Trainer(accelerator="cpu", strategy=strategy, callbacks=callbacks, **arguments)
    if resume == "auto":
        nl.AutoResume(resume_if_exists=True, resume_ignore_no_checkpoint=True).setup(trainer)
    module = Model(**model or {})
    trainer.fit(module, ckpt_path=None if resume == "auto" else resume)
    weights = (
        module.state_dict() if strategy._start_method != "popen" else strategy.full_state_dict()
    )
    if trainer.is_global_zero:
        torch.save(weights, "weights.pt")


def run(keywords):
    if keywords.pop("stalls_in_a_save", False):
        Save._write = _stalling(Save._write)
    script(**keywords)


def _stalling(write):
    def stalled(save, *arguments):
        if save._rank == 1:
            wait_for_a_signal()
        return write(save, *arguments)

    return stalled


def as_a_program(**keywords):
    """Return Python's arguments."""
    return "-m", __name__, json.dumps(keywords)


def train_command(folder, *flags):
    """Return the arguments of a tiny `megapar train` in `folder`, which would go on for long."""
    shape = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 4, "seq_length": 16}
    (folder / "gpt.json").write_text(
        json.dumps(shape | {"hidden_dropout": 0, "attention_dropout": 0})
    )
    (folder / "text").write_text("".join(f"{n} squared is {n * n}. " for n in range(45)))
    files = "--config=gpt.json", "--data=text", "--out=out"
    return ["train", *files, "--accelerator=cpu", "--batch-size=8", "--steps=999", *flags]


def assert_command_unbroken(folder, steps):
    """Compare with the command in one process, which tests/test_parity.py holds to PyTorch."""
    with Job(folder).fork(1, main, train_command(folder, f"--steps={steps}", "--out=one")) as job:
        assert job.end() == [0], job.output
    ours, theirs = (
        checkpoint.read(folder / x / f"checkpoints/step={steps}.ckpt") for x in ("out", "one")
    )
    # Attention ignores a key's bias, so Adam steps on the rounding errors in its gradient.
    names = [name for name in theirs if name.startswith("module.") and name.endswith("weight")]
    assert names
    torch.testing.assert_close(
        {n: ours[n] for n in names}, {n: theirs[n] for n in names}, atol=1e-4, rtol=1e-4
    )


if __name__ == "__main__":
    run(json.loads(sys.argv[1]))
