"""NeMo's `Trainer` and `ModelCheckpoint`: Lightning's with other defaults. Nothing needs them."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal

import lightning.pytorch as pl
from lightning.pytorch.strategies import Strategy

from megapar.fields import FLAG
from megapar.lightning import internals
from megapar.lightning.strategy import MegatronStrategy

__all__ = ["ModelCheckpoint", "Trainer"]


class Trainer(pl.Trainer):
    """Lightning's, but `strategy` is by default a `MegatronStrategy`."""

    def __init__(self, *, strategy: str | Strategy | None = None, **arguments: Any) -> None:
        super().__init__(strategy=MegatronStrategy() if strategy is None else strategy, **arguments)


class ModelCheckpoint(internals.ModelCheckpointWithLast):
    """Keeps the three best checkpoints by `val_loss`, and a last one that is never behind.

    That one is saved after each validation, and when training ends. The other arguments are
    Lightning's.

    Args:
        save_optim_on_train_end: Save the optimizer's state at `max_steps` too, so that the run can
            be resumed with more steps.
        always_save_context: Give every checkpoint a `context/`.
        save_context_on_train_end: Give one to the last checkpoint, whatever the others get.
    """

    def __init__(
        self,
        monitor: str | None = "val_loss",
        verbose: bool = True,
        save_last: bool | Literal["link"] | None = True,
        save_top_k: int = 3,
        save_weights_only: bool = False,
        mode: str = "min",
        every_n_epochs: int | None = None,
        every_n_train_steps: int | None = None,
        train_time_interval: timedelta | None = None,
        save_on_train_epoch_end: bool | None = False,
        save_optim_on_train_end: bool = False,
        always_save_context: bool = True,
        save_context_on_train_end: bool = True,
        **arguments: Any,
    ) -> None:
        self.save_optim_on_train_end = save_optim_on_train_end
        self.always_save_context = always_save_context
        self.save_context_on_train_end = save_context_on_train_end
        for name, value in vars(self).items():
            FLAG.check(name, value)
        super().__init__(
            monitor=monitor,
            verbose=verbose,
            save_last=save_last,
            save_top_k=save_top_k,
            save_weights_only=save_weights_only,
            mode=mode,
            every_n_epochs=every_n_epochs,
            every_n_train_steps=every_n_train_steps,
            train_time_interval=train_time_interval,
            save_on_train_epoch_end=save_on_train_epoch_end,
            **arguments,
        )

    def on_train_batch_end(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        with self._contents(trainer):
            super().on_train_batch_end(trainer, *args, **kwargs)
            if self.is_due_by_steps(trainer):
                self.bring_last_up_to_date(trainer)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        with self._contents(trainer):
            super().on_train_epoch_end(trainer, pl_module)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        with self._contents(trainer):
            super().on_validation_end(trainer, pl_module)
            self.bring_last_up_to_date(trainer)

    def on_exception(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        with self._contents(trainer):
            super().on_exception(trainer, *args, **kwargs)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        lacks_context = self._has_context(trainer, True) and not self._has_context(trainer)
        is_trial = getattr(trainer, "fast_dev_run", False)
        with self._contents(trainer, is_over=True):
            self.bring_last_up_to_date(trainer, anew=lacks_context and not is_trial)

    def _has_context(self, trainer: pl.Trainer, is_over: bool = False) -> bool:
        is_over = is_over or trainer.global_step == trainer.max_steps
        return self.always_save_context or (is_over and self.save_context_on_train_end)

    @contextmanager
    def _contents(self, trainer: pl.Trainer, is_over: bool = False) -> Iterator[None]:
        """Tell the strategy what to leave out of this callback's saves."""
        strategy = trainer.strategy
        if not isinstance(strategy, MegatronStrategy):
            yield
            return
        before = strategy.ckpt_save_optimizer, strategy.ckpt_save_context
        if trainer.global_step == trainer.max_steps and not self.save_optim_on_train_end:
            strategy.ckpt_save_optimizer = False
        strategy.ckpt_save_context &= self._has_context(trainer, is_over)
        try:
            yield
        finally:
            strategy.ckpt_save_optimizer, strategy.ckpt_save_context = before
