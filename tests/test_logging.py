"""What a step logs, returns and leaves behind reaches every rank as it would in one process."""

import csv
from collections import Counter, deque
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

import megapar
from tests.support import models
from tests.support.models import Lit, Net
from tests.support.training import Layout, batches_of, refusal

TRAIN, VALIDATION = models.samples(16), models.samples(19, seed=1)
OPTIONS = models.PLAIN_OPTIONS | {"micro_batch_size": 2}


class Talkative(Lit):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(Net(), lambda module: torch.optim.SGD(module.parameters(), lr=0.5))
        self.tokens, self.losses, self.seen = SumMetric(), [], 0

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("loss", loss, prog_bar=True, on_epoch=True, sync_dist=True)
        self.log_dict({"samples": len(batch["tokens"]) * 1.0}, reduce_fx="sum")
        self.log("highest", batch["tokens"].sum(1).max().float(), reduce_fx=torch.max)
        self.log("lowest", batch["tokens"].sum(1).min().float(), reduce_fx="min")
        return {"loss": loss, "tokens": batch["tokens"]}

    def validation_step(self, batch, batch_idx):
        loss, count = self.loss(batch), models.counted_labels(batch)
        self.log("val_loss", loss, batch_size=int(count))
        self.tokens.update(count)
        self.log("tokens", self.tokens)
        self.losses.append(loss * count)
        self.seen += len(batch["tokens"])

    def on_validation_epoch_end(self):
        self.log("listed", sum(self.losses, torch.zeros(())), sync_dist=True, reduce_fx="sum")
        self.log("seen", float(self.seen), sync_dist=True, reduce_fx="sum")
        self.losses.clear()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert torch.equal(outputs["tokens"], batch["tokens"])
        torch.testing.assert_close(outputs["loss"], self.trainer.callback_metrics["loss_step"])


class CountsHooks(L.Callback):
    def __init__(self):
        self.calls = Counter()
        for name in dir(L.Callback):
            if name.startswith("on_") and "checkpoint" not in name:
                setattr(self, name, lambda *_, name=name, **__: self.calls.update([name]))


def run(layout, folder, limit):
    """With no layout, under stock Lightning."""
    hooks, best = CountsHooks(), ModelCheckpoint(folder, monitor="val_loss", save_last="link")
    arguments = {
        "callbacks": [hooks, best, EarlyStopping("val_loss", patience=1), LearningRateMonitor()],
        "logger": CSVLogger(folder, name="", version=""),
        "log_every_n_steps": 1,
        "enable_checkpointing": True,
        "enable_progress_bar": True,
        "num_sanity_val_steps": 1,
        "limit_val_batches": limit,
        "max_epochs": 6,
    }
    trainer = (
        layout.trainer(OPTIONS, **arguments)
        if layout
        else L.Trainer(accelerator="cpu", **arguments)
    )
    size = 8 // layout.dp if layout else 8
    trainer.fit(Talkative(), DataLoader(TRAIN, size), DataLoader(VALIDATION, size))
    return {
        "metrics": {name: float(value) for name, value in trainer.callback_metrics.items()},
        "bar": trainer.progress_bar_metrics,
        "best": Path(best.best_model_path).name,
        "epochs": trainer.current_epoch,
        "hooks": hooks.calls,
    }


def stock(_, folder, limit):
    return run(None, folder, limit)


def rows_of(folder):
    with open(folder / "metrics.csv") as file:
        return [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]


@pytest.mark.parametrize(
    ("layout", "limit"),
    [(Layout(pp=2, dp=2), 1.0), (Layout(tp=2, pp=2), 2), (Layout(tp=2, dp=2), 0.7)],
    ids=str,
)
def test_loggers_bars_and_callbacks_see_what_stock_lightning_shows(layout, limit, tmp_path):
    [expected] = Layout().launch(stock, tmp_path / "stock", limit)
    assert expected["epochs"] < 6  # So it stopped early.
    for found in layout.launch(run, tmp_path / "ours", limit):
        for part in ("metrics", "bar"):
            assert found[part] == pytest.approx(expected[part], rel=1e-4)
        for part in ("best", "epochs", "hooks"):
            assert found[part] == expected[part]
    ours, theirs = rows_of(tmp_path / "ours"), rows_of(tmp_path / "stock")
    assert ours == [pytest.approx(row, rel=1e-4) for row in theirs]
    names = {path.name for path in (tmp_path / "ours").glob("*.ckpt")}
    assert names == {"last.ckpt", expected["best"]}


class Disagrees(Lit):
    """One replica's validation loss falls while the other's rises faster."""

    def validation_step(self, batch, batch_idx):
        slope = (-1, 3)[self.trainer.strategy.coordinates["dp"]]
        self.log("val_loss", 0 * self.loss(batch) + slope * self.current_epoch)


def choose_best(layout, folder):
    best = ModelCheckpoint(folder, "{epoch}-{val_loss}", monitor="val_loss")
    trainer = layout.trainer(callbacks=[best], enable_checkpointing=True, max_epochs=3)
    trainer.fit(Disagrees(Net()), layout.loader(TRAIN, 8), layout.loader(TRAIN, 8))
    return Path(best.best_model_path).name


def test_ranks_that_disagree_reach_one_decision(tmp_path):
    assert set(Layout(pp=2, dp=2).launch(choose_best, tmp_path)) == {"epoch=0-val_loss=0.0.ckpt"}


class Gathers(Lit):
    """Uses its own collectives, a deque, and a mean by tokens that only `batch_size` tells of."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(Net())
        self.recent = deque(maxlen=100)

    def validation_step(self, batch, batch_idx):
        loss = self.loss(batch)
        assert self.all_gather(loss).shape == (2,)
        self.log("val_loss", loss, batch_size=int(models.counted_labels(batch)))
        self.recent.append(len(batch["tokens"]))
        return {"tokens": batch["tokens"]}

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        assert len(outputs["tokens"])
        self.trainer.strategy.batch_to_device(batch)


def validate_unevenly(layout):
    model, trainer = Gathers(), layout.trainer({"micro_batch_size": 2})
    [found] = trainer.validate(model, layout.loader(VALIDATION, 8), verbose=False)
    uneven = refusal(model.all_gather, torch.ones(sum(model.recent)), kind=megapar.CommError)
    return found["val_loss"], sum(model.recent), uneven


def test_a_replica_whose_data_has_run_out_joins_collectives_and_counts_for_nothing():
    losses, seen, messages = zip(*Layout(pp=2, dp=2).launch(validate_unevenly), strict=True)
    expected = Gathers().loss(batches_of(VALIDATION, 19)[0]).item()
    assert losses == pytest.approx([expected] * 4, abs=1e-5)
    assert seen == (11, 8, 11, 8)
    assert all("same shape on every replica" in message for message in messages)


def validate_with_batch_norm(layout):
    model = Lit(Net())
    model.net.norm = torch.nn.BatchNorm1d(models.LENGTH)
    layout.trainer().fit(model, layout.loader(TRAIN, 8), layout.loader(TRAIN, 8))
    return model.net.norm.running_mean


def test_replicas_validate_with_the_buffers_that_are_saved():
    first, second = Layout(dp=2).launch(validate_with_batch_norm)
    assert first.any() and torch.equal(first, second)
