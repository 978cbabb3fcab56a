"""The strategy's hooks for what decides a run's course, and Lightning does not carry over a resume.

It would lose the step of a `ReduceLROnPlateau` in the epoch that is resumed, and the accumulation
that a scheduler has set for it.
"""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.types import LRSchedulerConfig

from megapar import notices
from megapar.lightning import internals
from megapar.lightning.checkpointing.hooks import CheckpointHooks
from megapar.state.restorer import Restorer

# In a checkpoint's dict, where they apply.
_LATEST = "megapar_latest_metrics"  # That plateau schedulers watch.
_DUE = "megapar_due_metrics"  # With which the epoch that is over has yet to step schedulers.
_HAS_STOPPED_EARLY = "megapar_stopped_early"


class CourseHooks(CheckpointHooks):
    def _configure(self, given: Mapping[str, Any]) -> None:
        super()._configure(given)
        self._carried: dict[str, float] | None = None  # From a resume until the run goes on.
        self._lenient: list[tuple[int, LRSchedulerConfig]] = []  # Each only for that epoch.

    def teardown(self) -> None:
        self._carried, self._lenient = None, []
        super().teardown()

    def _is_involuntary(self, checkpoint: Mapping[str, Any]) -> bool:
        """Whether the resume stands in for an unbroken run, rather than asks for more training."""
        return False

    def _has_broken_off_validation(self) -> bool:
        return self._trainer.interrupted and self._trainer.validating

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if self._is_fitting and "loops" in checkpoint:
            trainer = self._trainer
            if trainer.should_stop and any(map(_has_stopped, internals.callbacks(trainer))):
                checkpoint = checkpoint | {_HAS_STOPPED_EARLY: True}
            if self._plateaus():
                checkpoint = checkpoint | {_LATEST: self._latest_metrics()}
            if self._plateaus() and internals.epoch_awaits_plateau_step(trainer):
                checkpoint = checkpoint | {_DUE: self._due_metrics()}
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def _latest_metrics(self) -> dict[str, float]:
        """But for a mean over training, which is the last epoch's."""
        trainer, names = self._trainer, [str(each.monitor) for each in self._plateaus()]
        own = (name for name in names if not internals.is_averaged_over_training(trainer, name))
        known = trainer.callback_metrics
        return (self._carried or {}) | {name: float(known[name]) for name in own if name in known}

    def _due_metrics(self) -> dict[str, float | None]:
        """None is for a metric that this epoch has not given yet."""
        trainer = self._trainer
        if self._has_broken_off_validation():  # It is done again, and the step follows it.
            return {}
        epochs = internals.epochs_started(trainer)
        names = [str(each.monitor) for each in self._plateaus() if epochs % each.frequency == 0]
        known = (name for name in names if internals.epoch_has_metric(trainer, name))
        return dict.fromkeys(names) | {n: float(trainer.callback_metrics[n]) for n in known}

    def _finish_resuming(self, restorer: Restorer) -> None:
        super()._finish_resuming(restorer)
        trainer, contents = self._trainer, restorer.contents
        if contents.get(_HAS_STOPPED_EARLY) and self._is_involuntary(contents):
            rank_zero_info("EarlyStopping had ended this run, so it trains no further.")
            trainer.should_stop = True
        self._carried = dict(contents.get(_LATEST, {}))
        due = contents.get(_DUE, {}) if contents["lr_schedulers"] else {}
        for config in (each for each in self._plateaus() if each.monitor in due):
            if (metric := due[config.monitor]) is not None:
                trainer.lightning_module.lr_scheduler_step(config.scheduler, metric)
            else:
                notices.warn(
                    f"{restorer.path} was saved after an epoch's last batch, before "
                    f"{config.monitor} was known, so ReduceLROnPlateau misses that epoch."
                )

    def on_train_start(self) -> None:
        super().on_train_start()
        trainer = self._trainer
        for each in internals.callbacks(trainer):  # An epoch that is resumed has no start.
            if isinstance(each, GradientAccumulationScheduler) and self._carried is not None:
                batches = each.get_accumulate_grad_batches(trainer.current_epoch)
                trainer.accumulate_grad_batches = batches

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        self._go_on()
        while self._lenient and self._lenient[-1][0] != self._trainer.current_epoch:
            self._lenient.pop()[1].strict = True

    def on_validation_start(self) -> None:
        super().on_validation_start()
        if self._is_fitting and not self._trainer.sanity_checking:
            self._go_on()

    def _go_on(self) -> None:
        """Have the epoch end as any other, but only warn of a metric that the resume has lost."""
        if self._carried is None:
            return
        trainer, carried, self._carried = self._trainer, self._carried, None
        internals.end_restarting(trainer)
        for name, value in carried.items():
            trainer.callback_metrics.setdefault(name, torch.tensor(value, dtype=torch.float64))
        self._lenient = [(trainer.current_epoch, each) for each in self._plateaus() if each.strict]
        for _, config in self._lenient:
            config.strict = False

    def _plateaus(self) -> list[LRSchedulerConfig]:
        configs = self.lr_scheduler_configs
        return [each for each in configs if each.reduce_on_plateau and each.interval == "epoch"]


def _has_stopped(callback: object) -> bool:
    """Others may set `should_stop` for a reason that passes, such as a signal or a deadline."""
    return isinstance(callback, EarlyStopping) and callback.stopping_reason.name != "NOT_STOPPED"
