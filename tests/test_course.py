"""A resumed run keeps the course that callbacks and plateau schedulers gave the unbroken one."""

import warnings

import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
)
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import default_collate

from tests.support.stopping import ACTS, BATCH, BATCHES, ROWS, At, Model, assert_unbroken
from tests.support.training import Layout, each

EPOCHS = 4
LENGTHS = {"epochs": {"max_epochs": EPOCHS}, "steps": {"max_epochs": -1, "max_steps": 16}}
MOMENTS = [
    ("on_train_batch_start", 6),
    ("on_train_batch_start", 8),
    ("on_train_batch_end", 8),
    ("on_validation_batch_end", 5),
    ("on_validation_batch_end", 8),
    ("on_train_epoch_end", 2),
]


class Stagnant(Model):
    def validation_step(self, batch, batch_idx):
        self.log("flat", 1.0)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return [optimizer], [{"scheduler": scheduler, "monitor": "flat"}]


def plain(epochs=EPOCHS):
    model = Stagnant()
    [optimizer], [config] = model.configure_optimizers()
    for _ in range(epochs):
        for start in range(0, len(ROWS), BATCH):
            model.loss(default_collate(ROWS[start : start + BATCH])).backward()
            optimizer.step()
            optimizer.zero_grad()
        config["scheduler"].step(1.0)
    return model.state_dict()


def fit(layout, model, callbacks, path=None, **arguments):
    trainer = layout.trainer(callbacks=callbacks, enable_checkpointing=True, **arguments)
    trainer.fit(model, ckpt_path=path)
    return trainer.strategy.full_state_dict()


def stopped_and_resumed(layout, folder, moment, make, callbacks=list, **arguments):
    with pytest.raises(SystemExit):
        sender = At(*moment, ACTS["term"])
        fit(layout, make(), [sender, *callbacks(), ModelCheckpoint(folder)], **arguments)
    return fit(layout, make(), [*callbacks(), ModelCheckpoint(folder)], "last", **arguments)


def after_sigterm(layout, case):
    folder, length, moment = case
    return stopped_and_resumed(
        layout, folder / f"{length}{moment}", moment, Stagnant, **LENGTHS[length]
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("course")


@pytest.mark.parametrize("moment", MOMENTS, ids=str)
@pytest.mark.parametrize("length", LENGTHS)
def test_a_plateau_scheduler_misses_no_epoch_for_a_sigterm(folder, length, moment):
    cases = [(folder, length, moment) for length in LENGTHS for moment in MOMENTS]
    [weights] = each(Layout(), after_sigterm, cases)[folder, length, moment]
    torch.testing.assert_close(weights, plain(), atol=1e-5, rtol=1e-5)


SAVERS = {
    "at the epoch's end": {"save_on_train_epoch_end": True},
    "after the validation": {"save_on_train_epoch_end": False},
    "by steps": {"every_n_train_steps": 2},
}


def from_each_checkpoint(layout, folder, length):
    found = {}
    for name, options in SAVERS.items():
        saver = ModelCheckpoint(folder / name, "{step}", save_top_k=-1, **options)
        fit(layout, Stagnant(), [saver], **length)
        for step in (6, 8) if name == "by steps" else (8,):
            with warnings.catch_warnings(record=True) as given:
                warnings.simplefilter("always")
                path, idle = folder / name / f"step={step}.ckpt", ModelCheckpoint(save_top_k=0)
                weights = fit(layout, Stagnant(), [idle], path, **length)
            found[name, step] = weights, any("misses that epoch" in str(w.message) for w in given)
    return found


@pytest.mark.parametrize("length", LENGTHS)
def test_nor_for_any_checkpoint_unless_it_warns(tmp_path, length):
    [found] = Layout().launch(from_each_checkpoint, tmp_path, LENGTHS[length])
    assert [case for case, (_, warns) in found.items() if warns] == [("by steps", 2 * BATCHES)]
    for case, (weights, warns) in found.items():
        if not warns:
            torch.testing.assert_close(weights, plain(), atol=1e-5, rtol=1e-5, msg=str(case))


def validating_off_the_epochs_end(layout, folder):
    """The metric of the epoch's step was logged before the save."""
    arguments = LENGTHS["epochs"] | {"val_check_interval": 3}
    saver, idle = ModelCheckpoint(folder, "{step}", save_top_k=-1), ModelCheckpoint(save_top_k=0)
    fit(layout, Stagnant(), [saver], **arguments)
    return fit(layout, Stagnant(), [idle], folder / "step=7.ckpt", **arguments)


def test_the_metric_of_an_earlier_validation_is_carried_over(tmp_path):
    [weights] = Layout().launch(validating_off_the_epochs_end, tmp_path)
    torch.testing.assert_close(weights, plain(), atol=1e-5, rtol=1e-5)


class StagnantInTraining(Stagnant):
    def training_step(self, batch, batch_idx):
        self.log("flat", 1.0, on_step=False, on_epoch=True)
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        warnings.simplefilter("always")  # The tests' Trainer hides Lightning's.


def losing_a_mean(layout, folder):
    with pytest.warns(RuntimeWarning, match="flat which is not available") as given:
        moment = "on_validation_batch_end", 5
        stopped_and_resumed(layout, folder, moment, StagnantInTraining, **LENGTHS["epochs"])
    return sum("not available" in str(warning.message) for warning in given)


def test_a_metric_that_is_lost_costs_a_warning_and_not_the_run(tmp_path):
    assert Layout().launch(losing_a_mean, tmp_path) == [1]


class Yielding(Model):
    def on_train_start(self):
        self.is_fresh = self.global_step == 0

    def on_train_batch_start(self, batch, batch_idx):  # As a handler of the signal might.
        self.trainer.should_stop = self.is_fresh and self.global_step == 5


def yielding(layout, folder):
    arguments = {"max_epochs": 3, "limit_val_batches": 0}
    return stopped_and_resumed(layout, folder, ("on_train_batch_start", 6), Yielding, **arguments)


def accumulating(layout, folder):
    def callbacks():
        return [GradientAccumulationScheduler({0: 2})]

    moment = "on_train_batch_start", 5
    return stopped_and_resumed(layout, folder, moment, Model, callbacks, max_epochs=3)


def test_a_resumed_epoch_accumulates_as_it_was_scheduled_to(tmp_path):
    assert_unbroken(Layout().launch(accumulating, tmp_path)[0], accumulate=2)


def test_a_wish_to_stop_for_the_signal_passes_with_it(tmp_path):
    assert_unbroken(Layout().launch(yielding, tmp_path)[0])


def stopping_early(layout, folder):
    def callbacks():
        return [EarlyStopping("flat", patience=1, check_on_train_epoch_end=True)]

    moment, length = ("on_validation_batch_end", 8), LENGTHS["epochs"]
    stopped = stopped_and_resumed(layout, folder / "a", moment, Stagnant, callbacks, **length)
    fit(layout, Stagnant(), [*callbacks(), saver := ModelCheckpoint(folder / "b")], **length)
    idle = ModelCheckpoint(save_top_k=0)
    return stopped, fit(layout, Stagnant(), [idle], saver.best_model_path, **length)


def test_early_stopping_outlasts_a_sigterm_but_not_the_wish_to_train_on(tmp_path):
    [(stopped, continued)] = Layout().launch(stopping_early, tmp_path)
    torch.testing.assert_close((stopped, continued), (plain(2), plain()), atol=1e-5, rtol=1e-5)
