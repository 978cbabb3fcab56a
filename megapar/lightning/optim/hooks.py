"""The strategy's hooks for precision and the optimizer's step."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from megapar.errors import ConfigError
from megapar.fields import FLAG
from megapar.lightning.optim.config import OptimizerConfig
from megapar.lightning.optim.stepper import Stepper
from megapar.lightning.pipeline import PipelineHooks
from megapar.optim.rules import rule_of


class OptimizerHooks(PipelineHooks):
    def _configure(self, given: Mapping[str, Any]) -> None:
        super()._configure(given)
        self._sets_up_optimizers: bool = given["setup_optimizers"]
        FLAG.check("setup_optimizers", self._sets_up_optimizers)
        self._stepping: Stepper | None = None

    @property
    def optimizer_config(self) -> OptimizerConfig | None:
        """The config that a `MegatronOptimizerModule` built this fit's optimizer from."""
        return self._stepping.config if self._stepping else None

    def full_gradients(self) -> dict[str, Tensor]:
        """Like `full_state_dict`, for the gradients. For `on_before_optimizer_step`."""
        return self._stepper.reduced("full_gradients").full_gradients()

    def grad_norm(self) -> Tensor:
        """Return the 2-norm of the whole gradient. All ranks must call, as for `full_gradients`."""
        return self._stepper.reduced("grad_norm").norm().clone()

    def setup_optimizers(self, trainer: Trainer) -> None:
        """Whatever is refused is refused here, while the model is still whole."""
        if not self._sets_up_optimizers:
            raise ConfigError(
                "setup_optimizers=False is for validate and test, and fit needs an optimizer. "
                "Leave it out."
            )
        super().setup_optimizers(trainer)
        [optimizer] = self.optimizers
        rule_of(optimizer)
        optimizer.state.clear()  # Adagrad has made its own already, for whole weights.
        self._stepping = Stepper(trainer, optimizer)

    def setup(self, trainer: Trainer) -> None:
        self._stepping = None
        pipeline = self._options.cuts.pipeline
        if pipeline.dtype is None and self.pipeline_model_parallel_size > 1:
            dtype = getattr(self.precision_plugin, "pipeline_dtype", None)
            self._use_pipeline(replace(pipeline, dtype=dtype))
        super().setup(trainer)
        if trainer.state.fn == "fit":
            self._attached.enter_context(self._stepper.attached(self._run.engine))

    def on_train_end(self) -> None:
        super().on_train_end()
        self._stepper.review()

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
        if self._stepping is None:
            raise ConfigError("There are gradients only during fit, in on_before_optimizer_step.")
        return self._stepping
