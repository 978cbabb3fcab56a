"""Lightning's optimizer step, with its hooks and clipping, on sharded gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch import Tensor
from torch.optim import Optimizer

from megapar.engine import Engine
from megapar.errors import ConfigError
from megapar.lightning import internals
from megapar.optim.sharded import ShardedOptimizer
from megapar.optim.visible import VisibleGradients


class Stepper:
    def __init__(self, trainer: Trainer, engine: Engine) -> None:
        self._trainer, self.engine = trainer, engine
        self._visible: VisibleGradients | None = None
        self._is_reduced = False

    @contextmanager
    def attached(self, optimizer: Optimizer) -> Iterator[None]:
        self.engine.use_optimizer(partial(ShardedOptimizer, optimizer))
        try:
            yield
        finally:
            self._visible = None
            self.engine.release()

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

    def _gradients(self) -> VisibleGradients:
        if self._visible is None:
            self._visible = VisibleGradients(
                self.engine.optimizer, self.engine.groups.world.size == 1
            )
        return self._visible
