"""One call of `fit`, `validate` or `test`: Lightning's steps in the engine's terms."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import GradClipAlgorithmType, rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from megapar import rng
from megapar.distributed.groups import Groups
from megapar.engine import Batch, Engine, LossWeight
from megapar.errors import ConfigError
from megapar.lightning import internals
from megapar.lightning.feeder import Feeder
from megapar.lightning.relay import Relay
from megapar.lightning.summary import summary
from megapar.model import Cuts, ModelShare
from megapar.optim.rules import rule_of
from megapar.optim.sharded import ShardedOptimizer
from megapar.optim.visible import VisibleGradients


@dataclass(frozen=True)
class RunOptions:
    cuts: Cuts
    micro_batch_size: int | None
    loss_weight: LossWeight | None


class Run:
    def __init__(
        self,
        trainer: Trainer,
        groups: Groups,
        options: RunOptions,
        feeder: Feeder,
    ) -> None:
        module = trainer.lightning_module
        for optimizer in trainer.optimizers if trainer.state.fn == "fit" else ():
            rule_of(optimizer)  # Refused while the model is still whole.
        share = ModelShare.of(module, groups, options.cuts)
        self.engine = Engine(share, feeder.seed, options.micro_batch_size, options.loss_weight)
        self._trainer, self._groups, self._feeder = trainer, groups, feeder
        self._relay = Relay(module, groups)
        self._visible: VisibleGradients | None = None
        self._is_reduced = self._is_announced = False
        if share.stage and module.example_input_array is not None:
            module.example_input_array = None
            rank_zero_warn("example_input_array is not used: no rank can run the whole model.")

    @contextmanager
    def attached(self, optimizer: Optimizer | None) -> Iterator[None]:
        """Put the model on its device and join the trainer; on leaving, undo both."""
        with ExitStack() as stack:
            self._move(self._groups.device)
            stack.callback(self._move, torch.device("cpu"))
            if optimizer is not None:
                self.engine.use_optimizer(optimizer)
                stack.callback(self.engine.release)
            stack.enter_context(self._relay.metrics_by_replica(self._trainer))
            yield
        self._visible = None

    def train(self, step: Callable[..., Any], batch: Any, *rest: Any) -> Any:
        number = internals.training_batch_number(self._trainer)
        accumulation = self._trainer.accumulate_grad_batches
        output = self._relay.around(
            lambda microbatch: step(microbatch, *rest),
            lambda merged: self.engine.train(merged, self._batch(batch, number), accumulation),
        )
        self._announce()
        return output

    def evaluate(self, kind: str, step: Callable[..., Any], batch: Any, *rest: Any) -> Any:
        number = rng.derive(self._trainer.global_step, *rest)
        output = self._relay.around(
            lambda microbatch: step(microbatch, *rest),
            lambda merged: self.engine.evaluate(kind, merged, self._batch(batch, number)),
        )
        if self._trainer.state.fn != "fit":
            self._announce()
        return output

    def backward_hooks(self, loss: Tensor) -> Tensor:
        plugin, module = self._trainer.precision_plugin, self._trainer.lightning_module
        loss = plugin.pre_backward(loss, module)
        with self._gradients().shown():
            return plugin.post_backward(loss, module)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        def whole_step() -> Any:
            result = closure()
            self.engine.optimizer.reduce()
            with self._gradients().shown(), self._reduced_gradients():
                internals.before_optimizer_step(self._trainer, optimizer)
            self.engine.optimizer.step()
            return result

        # The optimizer's own step finds no gradients and changes nothing. But it runs its hooks,
        # and tells schedulers that it has stepped.
        return optimizer.step(closure=whole_step, **kwargs)

    def reduced(self, caller: str) -> ShardedOptimizer:
        if not self._is_reduced:
            raise ConfigError(
                f"{caller}() was called while the gradients are not complete. Call it in "
                "on_before_optimizer_step or configure_gradient_clipping."
            )
        return self.engine.optimizer

    @contextmanager
    def _reduced_gradients(self) -> Iterator[None]:
        plugin = vars(self._trainer.precision_plugin)
        plugin["clip_gradients"], self._is_reduced = self._clip, True
        try:
            yield
        finally:
            del plugin["clip_gradients"]
            self._is_reduced = False

    def _clip(
        self,
        optimizer: Optimizer,
        clip_val: float = 0.0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        if clip_val > 0 and gradient_clip_algorithm == GradClipAlgorithmType.VALUE:
            self.engine.optimizer.clip_by_value(clip_val)
        elif clip_val > 0:
            self.engine.optimizer.clip_by_norm(clip_val)

    def _batch(self, data: Any, number: int) -> Batch:
        return Batch(data, number, self._feeder.is_padding, self._feeder.samples)

    def _gradients(self) -> VisibleGradients:
        if self._visible is None:
            self._visible = VisibleGradients(self.engine.optimizer, self._groups.world.size == 1)
        return self._visible

    def _move(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.engine.share.move_to(device)

    def _announce(self) -> None:
        """After the first step, which shows where the weights outside the blocks belong."""
        if not self._is_announced:
            self._is_announced = True
            self._trainer.lightning_module.print(summary(self.engine.share))
