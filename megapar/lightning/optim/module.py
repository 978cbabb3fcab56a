"""NeMo's way to configure an optimizer. What it builds is a plain torch optimizer."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn
from torch.optim import Optimizer

from megapar.errors import ConfigError
from megapar.fields import NON_NEGATIVE, Rule, check_values
from megapar.lightning import internals
from megapar.lightning.base import BaseStrategy
from megapar.lightning.optim.config import OptimizerConfig
from megapar.lightning.optim.schedulers import LRSchedulerModule

Condition = Callable[[str, nn.Parameter], bool]

_CONDITION = Rule(callable, "a function of a parameter's name and the parameter").or_none()
_RULES = {
    "config": Rule(lambda value: isinstance(value, OptimizerConfig), "an OptimizerConfig"),
    "lr_scheduler": Rule(
        lambda value: isinstance(value, LRSchedulerModule),
        "one of megapar.lightning's schedulers, such as CosineAnnealingScheduler()",
    ).or_none(),
    "no_weight_decay_cond": _CONDITION,
    "scale_lr_cond": _CONDITION,
    "lr_mult": NON_NEGATIVE,
}


class MegatronOptimizerModule(Callback):
    """Gives a model its optimizer and scheduler. Pass it to `GPTModel`, or call `connect`.

    Args:
        config: The optimizer, its clipping and its loss scale.
        lr_scheduler: None keeps the rate constant.
        no_weight_decay_cond: Given a name and a parameter, whether it is spared weight decay. By
            default biases and other vectors are.
        scale_lr_cond: Likewise, whether its rate is multiplied by `lr_mult`.
    """

    def __init__(
        self,
        config: OptimizerConfig,
        lr_scheduler: LRSchedulerModule | None = None,
        no_weight_decay_cond: Condition | None = None,
        scale_lr_cond: Condition | None = None,
        lr_mult: float = 1.0,
    ) -> None:
        self.config, self.lr_scheduler = config, lr_scheduler
        self.no_weight_decay_cond, self.scale_lr_cond = no_weight_decay_cond, scale_lr_cond
        self.lr_mult = lr_mult
        check_values(self, _RULES)
        if lr_mult != 1 and scale_lr_cond is None:
            raise ConfigError(
                f"lr_mult={lr_mult} applies only where scale_lr_cond holds, and there is none. "
                "Pass one, or change the config's lr."
            )

    def connect(self, model: LightningModule) -> None:
        """Make this `model.optim`, and what `model.configure_optimizers` calls."""
        vars(model).update(optim=self, configure_optimizers=partial(self.__call__, model))

    def __call__(self, model: LightningModule) -> Any:
        """Return what `configure_optimizers` should."""
        [optimizer] = self.optimizers(model)
        trainer = _trainer_of(model)
        if trainer is not None and not isinstance(trainer.strategy, BaseStrategy):
            self._join(trainer)
        scheduler, min_lr = self.lr_scheduler, self.config.min_lr
        if min_lr is not None and min_lr != getattr(scheduler, "min_lr", None):
            rank_zero_warn(
                f"OptimizerConfig's min_lr={min_lr} has no effect. Give it to the lr_scheduler."
            )
        if scheduler is None:
            return optimizer
        if trainer is not None and trainer.max_steps > 0 and hasattr(scheduler, "max_steps"):
            scheduler.max_steps = trainer.max_steps
        return scheduler.scheduler(model, optimizer)

    def optimizers(self, model: nn.Module) -> list[Optimizer]:
        """Return the optimizer, which carries a copy of the config as its `config`."""
        config = dataclasses.replace(self.config)  # Checks what has been assigned since.
        if config.lr is None:
            raise ConfigError("OptimizerConfig has no lr. Give it one, such as lr=1e-4.")
        groups = self._groups(model, config.lr)
        optimizer: Optimizer
        if config.optimizer == "sgd":
            optimizer = torch.optim.SGD(groups, config.lr, momentum=config.sgd_momentum)
        else:
            betas = config.adam_beta1, config.adam_beta2
            optimizer = torch.optim.AdamW(groups, config.lr, betas, config.adam_eps)
        vars(optimizer)["config"] = config
        return [optimizer]

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        """Clip, unless the strategy is ours, which reads the config itself."""
        if (config := config_of(optimizer)) and not isinstance(trainer.strategy, BaseStrategy):
            trainer.precision_plugin.clip_gradients(optimizer, config.clip_grad)

    def _join(self, trainer: Trainer) -> None:
        if self not in (callbacks := internals.callbacks(trainer)):
            callbacks.append(self)
        if self.config.log_num_zeros_in_grad or self.config.loss_scale or self.config.fp16:
            rank_zero_warn(
                "OptimizerConfig's log_num_zeros_in_grad and loss scaling need MegatronStrategy, "
                f"and have no effect under {type(trainer.strategy).__name__}."
            )

    def _groups(self, model: nn.Module, lr: float) -> list[dict[str, Any]]:
        is_spared = self.no_weight_decay_cond or _is_vector
        alike = defaultdict(list)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                is_scaled = self.scale_lr_cond is not None and self.scale_lr_cond(name, parameter)
                alike[bool(is_scaled), bool(is_spared(name, parameter))].append(parameter)
        return [
            {
                "params": parameters,
                "lr": lr * (self.lr_mult if scaled else 1.0),
                "lr_mult": self.lr_mult if scaled else 1.0,
                "max_lr": lr,
                "weight_decay": 0.0 if spared else self.config.weight_decay,
                "wd_mult": 0.0 if spared else 1.0,
            }
            for (scaled, spared), parameters in sorted(alike.items())
        ]


def config_of(optimizer: Optimizer) -> OptimizerConfig | None:
    """Return the config that `optimizer` was built from, if it was."""
    config = getattr(optimizer, "config", None)
    return config if isinstance(config, OptimizerConfig) else None


def _is_vector(name: str, parameter: nn.Parameter) -> bool:
    return name.endswith(".bias") or parameter.dim() == 1


def _trainer_of(model: LightningModule) -> Trainer | None:
    try:
        trainer = model.trainer
    except RuntimeError:
        return None
    return trainer if isinstance(trainer, Trainer) else None
