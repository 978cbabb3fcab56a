"""For tests of a Trainer's checkpoints: a tiny model, slow disks, and many cases in one job."""

import time
import warnings
from contextlib import contextmanager

import lightning as L
import torch
from torch.utils.data import DataLoader

from megapar import checkpoint
from megapar.checkpoint._native import FORMAT

POINTS = list(torch.arange(20 * 40.0).view(20, 40).sin())
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def scheduled(module):
    if module._trainer:  # This loads the data before any checkpoint, which must still place it.
        assert module.trainer.estimated_stepping_batches
    optimizer = torch.optim.AdamW(module.parameters(), lr=3e-3, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Line(L.LightningModule):
    """Also the model of tests/fixtures/trainer_v1.ckpt, which two replicas saved at step 2."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(40, 2)
        self.layer.weight.data = torch.linspace(-1, 1, 80).view(2, 40)
        self.layer.bias.data.zero_()

    def training_step(self, batch, batch_idx):
        loss = self.layer(batch).square().mean()
        self.log("reduced_train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.layer(batch).square().mean())

    def configure_optimizers(self):
        return scheduled(self)


def points(layout=None):
    """Five steps to an epoch."""
    return layout.loader(POINTS, 4) if layout else DataLoader(POINTS, 4)


class Disk(type(FORMAT)):
    """The native format, with something that happens on the writer's thread before each write."""

    def __init__(self, before_write=lambda: time.sleep(0.01)):
        self._before_write = before_write

    def write(self, *arguments):
        self._before_write()
        return super().write(*arguments)


class At(L.Callback):
    """Calls `action(trainer)` after the batch that ends `step`, before any ModelCheckpoint."""

    def __init__(self, step, action):
        self._step, self._action = step, action

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self._step:
            self._action(trainer)


def tensors_in(path):
    return {key: torch.from_numpy(a.astype("float32")) for key, a in checkpoint.read(path).items()}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@contextmanager
def warned():
    """Yield a function that returns the text of the warnings so far."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: "\n".join(str(each.message) for each in caught)


def in_one_job(layout, folder, cases):
    """Return {name: [each rank's `case(layout, folder / name)`]}."""
    ranks = layout.launch(_in_turn, folder, cases, timeout_s=300)
    return dict(zip(cases, zip(*ranks, strict=True), strict=True))


def _in_turn(layout, folder, cases):
    results = []
    for name, case in cases.items():
        try:
            results.append(case(layout, folder / name))
        except Exception as error:
            error.add_note(f"in the case {name!r}")
            raise
    return results


def by_name(*functions):
    return {function.__name__: function for function in functions}
