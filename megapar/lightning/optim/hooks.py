"""The strategy's hooks for precision and the optimizer's step."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from megapar.errors import ConfigError
from megapar.lightning.base import BaseStrategy
from megapar.lightning.optim.stepper import Stepper
from megapar.optim.rules import rule_of


class OptimizerHooks(BaseStrategy):
    _ARGUMENTS = ()

    def _configure(self, given: Mapping[str, Any]) -> None:
        super()._configure(given)
        self._stepping: Stepper | None = None

    def full_gradients(self) -> dict[str, Tensor]:
        """Like `full_state_dict`, for the gradients. For `on_before_optimizer_step`."""
        return self._stepper.reduced("full_gradients").full_gradients()

    def grad_norm(self) -> Tensor:
        """Return the 2-norm of the whole gradient. All ranks must call, as for `full_gradients`."""
        return self._stepper.reduced("grad_norm").norm()

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            rule_of(optimizer)  # Refused while the model is still whole.

    def setup(self, trainer: Trainer) -> None:
        fitting = trainer.state.fn == "fit"
        if fitting and trainer.precision in ("16-mixed", "16-true"):
            raise ConfigError(
                f"MegatronStrategy does not support precision={trainer.precision!r}, which needs "
                "loss scaling, yet. Use 'bf16-mixed', 'bf16-true' or '32-true'."
            )
        super().setup(trainer)
        self._stepping = Stepper(trainer, self._run.engine)
        if fitting:
            self._attached.enter_context(self._stepping.attached(self.optimizers[0]))

    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        """The schedule has run the backward passes already, so only the hooks are left."""
        return self._stepper.backward_hooks(closure_loss)

    def optimizer_step(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Any],
        model: LightningModule | torch.nn.Module | None = None,
        **kwargs: Any,
    ) -> Any:
        return self._stepper.optimizer_step(optimizer, closure, **kwargs)

    @property
    def _stepper(self) -> Stepper:
        _ = self._run
        assert self._stepping is not None
        return self._stepping
