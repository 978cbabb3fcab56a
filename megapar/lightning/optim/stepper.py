"""Lightning's optimizer step, with its hooks and clipping, on sharded gradients."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import GradClipAlgorithmType, rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim import Optimizer

from megapar.engine import Engine
from megapar.errors import ConfigError
from megapar.lightning import internals
from megapar.lightning.optim import settings
from megapar.lightning.optim.module import config_of
from megapar.model import ModelShare
from megapar.optim.sharded import ShardedOptimizer
from megapar.optim.visible import VisibleGradients

# Alike on all ranks, and on the device until a logger wants them. None in a step that overflowed.
Measures = dict[str, Tensor | None]


class Stepper:
    """The steps of one `fit`. Its constructor checks the settings, before the model is divided."""

    def __init__(self, trainer: Trainer, optimizer: Optimizer) -> None:
        self._trainer, self._optimizer, self.config = trainer, optimizer, config_of(optimizer)
        self._scaling = settings.scaling_of(trainer.precision_plugin, self.config)
        self._clip_grad = settings.extra_clipping(trainer, self.config)
        self._engine: Engine | None = None
        self._visible: VisibleGradients | None = None
        self._is_reduced = False
        self._held_schedulers = ExitStack()
        self._steps = self._overflows = 0

    @contextmanager
    def attached(self, engine: Engine) -> Iterator[None]:
        self._engine = engine
        engine.use_optimizer(self._shard)
        try:
            yield
        finally:
            self._visible = None
            self._held_schedulers.close()
            engine.release()

    def backward_hooks(self, loss: Tensor) -> Tensor:
        plugin, module = self._trainer.precision_plugin, self._trainer.lightning_module
        loss = plugin.pre_backward(loss, module)
        with self._gradients.shown(is_reduced=False):
            return plugin.post_backward(loss, module)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        """Return the loss or, as in NeMo if there is a config, (loss, grad_norm, num_zeros)."""
        measures: Measures = {}

        def whole_step() -> Any:
            loss = closure()
            measures.update(self._step(optimizer))
            return loss

        self._held_schedulers.close()
        # The optimizer's own step finds no gradients and changes nothing. But it runs its hooks,
        # and tells schedulers that it has stepped.
        loss = optimizer.step(closure=whole_step, **kwargs)
        if self.config:
            return loss, measures["grad_norm"], measures.get("num_zeros_in_grad")
        return loss

    def reduced(self, caller: str) -> ShardedOptimizer:
        if not self._is_reduced:
            raise ConfigError(
                f"{caller}() was called while the gradients are not complete. Call it in "
                "on_before_optimizer_step or configure_gradient_clipping."
            )
        self._gradients.take_changes()
        return self._sharded

    def review(self) -> None:
        """At the end of training."""
        if self._steps:
            self._sharded.settle()
        if self._steps and self._overflows == self._steps:
            rank_zero_warn(
                f"All {self._steps} steps overflowed and were skipped, so nothing was trained. "
                "Train for longer, or start from a lower initial_loss_scale."
            )

    def _shard(self, share: ModelShare) -> ShardedOptimizer:
        sharded = ShardedOptimizer(self._optimizer, share, self._scaling)
        sharded.counts_zeros = bool(self.config and self.config.log_num_zeros_in_grad)
        settings.warn_of_idle_settings(self._trainer.precision_plugin, self.config, sharded)
        return sharded

    def _step(self, optimizer: Optimizer) -> Measures:
        sharded = self._sharded
        sharded.reduce()
        runs_ahead = self._may_run_ahead(sharded)
        overflowed = not runs_ahead and sharded.overflowed
        measures = self._measure(sharded, overflowed)
        if measures and not self._trainer.barebones:
            # Before the user's hooks, so that a value of theirs under the same name wins.
            internals.log_for_step(self._trainer.lightning_module, measures)
        with self._reduced_gradients():
            internals.before_optimizer_step(self._trainer, optimizer)
        if self._clip_grad:
            sharded.clip_by_norm(self._clip_grad)
        sharded.step(self._undoing() if runs_ahead else None)
        self._steps, self._overflows = self._steps + 1, self._overflows + overflowed
        if overflowed:
            self._hold_schedulers()
        if sharded.scaler and (theirs := getattr(self._trainer.precision_plugin, "scaler", None)):
            theirs.update(sharded.scaler.value)  # Only for those who look at it.
        return measures

    def _may_run_ahead(self, sharded: ShardedOptimizer) -> bool:
        """Whether a step may be taken before its overflow is known, as `_undoing` could undo it."""
        trainer, module = self._trainer, self._trainer.lightning_module
        kinds = {(each.interval, each.reduce_on_plateau) for each in trainer.lr_scheduler_configs}
        return bool(
            sharded.scaler
            and sharded.skips_on_device
            and not is_overridden("lr_scheduler_step", module, LightningModule)
            and (kinds == {("step", False)} or all(interval != "step" for interval, _ in kinds))
        )

    def _undoing(self) -> Callable[[], None]:
        """Return what takes the schedulers and their optimizer's settings back to this moment."""
        configs = self._trainer.lr_scheduler_configs
        schedulers = [config.scheduler for config in configs if config.interval == "step"]
        states = copy.deepcopy([scheduler.state_dict() for scheduler in schedulers])
        groups = self._optimizer.param_groups if schedulers else []
        kept = copy.deepcopy([{k: v for k, v in g.items() if k != "params"} for g in groups])

        def undo() -> None:
            self._overflows += 1
            for scheduler, state in zip(schedulers, states, strict=True):
                scheduler.load_state_dict(state)
            for group, values in zip(groups, kept, strict=False):
                group.update(values)

        return undo

    def _measure(self, sharded: ShardedOptimizer, overflowed: bool) -> Measures:
        measures: Measures = {}
        if self.config or sharded.scaler or self._trainer.gradient_clip_val:
            measures["grad_norm"] = None if overflowed else sharded.norm()
        if sharded.scaler:
            measures["loss_scale"] = sharded.scaler.on_device
        if self.config:
            rate = self._optimizer.param_groups[0]["lr"]
            measures["lr"] = torch.as_tensor(rate, dtype=torch.float64, device="cpu")
        if self.config and self.config.log_num_zeros_in_grad:
            zeros = None if overflowed else sharded.count_zeros().double()
            measures["num_zeros_in_grad"] = zeros
        return measures

    def _hold_schedulers(self) -> None:
        """Lightning steps a scheduler when its frequency divides the number of the batch."""
        for config in self._trainer.lr_scheduler_configs:
            if config.interval == "step":
                self._held_schedulers.callback(setattr, config, "frequency", config.frequency)
                config.frequency = sys.maxsize

    @contextmanager
    def _reduced_gradients(self) -> Iterator[None]:
        plugin = vars(self._trainer.precision_plugin)
        plugin["clip_gradients"], self._is_reduced = self._clip, True
        try:
            with self._gradients.shown(is_reduced=True) if self._is_watched() else nullcontext():
                yield
        finally:
            del plugin["clip_gradients"]
            self._is_reduced = False

    def _is_watched(self) -> bool:
        """In one process, gradients that code may write to cost several more passes over them."""
        module, hook = self._trainer.lightning_module, "on_before_optimizer_step"
        return (
            self._trainer.world_size > 1
            or is_overridden(hook, module, LightningModule)
            or is_overridden("configure_gradient_clipping", module, LightningModule)
            or any(is_overridden(hook, c, Callback) for c in internals.callbacks(self._trainer))
        )

    def _clip(
        self,
        optimizer: Optimizer,
        clip_val: float = 0.0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        if clip_val <= 0:
            return
        sharded = self.reduced("clip_gradients")
        if gradient_clip_algorithm == GradClipAlgorithmType.VALUE:
            sharded.clip_by_value(clip_val)
        else:
            sharded.clip_by_norm(clip_val)
        self._gradients.refresh()

    @property
    def _sharded(self) -> ShardedOptimizer:
        assert self._engine is not None
        return self._engine.optimizer

    @property
    def _gradients(self) -> VisibleGradients:
        if self._visible is None:
            assert self._engine is not None
            self._visible = VisibleGradients(self._sharded, self._engine.groups.host_world)
        return self._visible
