"""One answer from the Trainer, its precision plugin and an `OptimizerConfig`.

All three have a say in clipping and loss scaling. A value that was given beats a default, and two
that contradict each other are refused.
"""

import dataclasses
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import GradClipAlgorithmType, rank_zero_warn

from megapar.errors import ConfigError
from megapar.lightning.optim.config import SCALING_RULES, OptimizerConfig
from megapar.lightning.optim.precision import MegatronMixedPrecision
from megapar.optim.loss_scale import Scaling
from megapar.optim.sharded import ShardedOptimizer

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_MEGATRON_DEFAULTS: dict[str, Any] = {
    name: getattr(OptimizerConfig, name) for name in SCALING_RULES
}


def scaling_of(plugin: Precision, config: OptimizerConfig | None) -> Scaling:
    given = _given(config, "")
    if isinstance(plugin, MegatronMixedPrecision):
        for name, value in _given(plugin, "fp16_").items():
            if given.setdefault(name, value) != value:
                raise ConfigError(
                    f"OptimizerConfig has {name}={given[name]}, but MegatronMixedPrecision has "
                    f"fp16_{name}={value}. Give it in one place."
                )
    scaling = dataclasses.replace(_default_scaling(plugin, config), **given)
    if scaling.loss_scale is not None:
        return dataclasses.replace(scaling, always=True)
    if scaling.initial_loss_scale < scaling.min_loss_scale:
        raise ConfigError(
            f"initial_loss_scale={scaling.initial_loss_scale:g} must be at least "
            f"min_loss_scale={scaling.min_loss_scale:g}."
        )
    return scaling


def extra_clipping(trainer: Trainer, config: OptimizerConfig | None) -> float:
    """Return the norm that `config` clips to, or 0 if the Trainer does all the clipping."""
    if config is None or not trainer.gradient_clip_val:
        return config.clip_grad if config else 0.0
    by_value = trainer.gradient_clip_algorithm == GradClipAlgorithmType.VALUE
    if config.clip_grad and (by_value or config.clip_grad != trainer.gradient_clip_val):
        raise ConfigError(
            f"The Trainer has gradient_clip_val={trainer.gradient_clip_val}{' by value' * by_value}"
            f", but OptimizerConfig has clip_grad={config.clip_grad}. Leave out the first, or "
            "pass clip_grad=0."
        )
    return 0.0


def warn_of_idle_settings(
    plugin: Precision, config: OptimizerConfig | None, sharded: ShardedOptimizer
) -> None:
    """Say what has no effect, once the dtypes of the weights are final."""
    ours = plugin if isinstance(plugin, MegatronMixedPrecision) else None
    if not sharded.scaler and (given := [*_given(config, ""), *_given(ours, "fp16_")]):
        rank_zero_warn(f"{', '.join(given)} has no effect: only fp16 needs a loss scale.")
    if config is None:
        return
    asked = torch.float16 if config.fp16 else torch.bfloat16 if config.bf16 else config.params_dtype
    used = {_AUTOCAST.get(plugin.precision), *(record.tensor.dtype for record in sharded.records)}
    if asked != torch.float32 and asked not in used:
        rank_zero_warn(
            f"OptimizerConfig asks for {asked}, but the Trainer's precision={plugin.precision!r} "
            "decides. To train in 16 bits, pass plugins=MegatronMixedPrecision(...)."
        )


def _default_scaling(plugin: Precision, config: OptimizerConfig | None) -> Scaling:
    if (scaler := getattr(plugin, "scaler", None)) is not None and scaler.is_enabled():
        return Scaling(
            always=True,
            initial_loss_scale=max(scaler.get_scale(), Scaling.min_loss_scale),
            loss_scale_window=scaler.get_growth_interval(),
            growth_factor=scaler.get_growth_factor(),
            backoff_factor=scaler.get_backoff_factor(),
        )
    always = config is not None and config.fp16
    if isinstance(plugin, MegatronMixedPrecision):
        always |= plugin.autocast_enabled and plugin.autocast_dtype == torch.float16
    elif config is None:
        return Scaling()
    return Scaling(always, **_MEGATRON_DEFAULTS)


def _given(source: object, prefix: str) -> dict[str, Any]:
    values = {name: getattr(source, prefix + name) for name in SCALING_RULES if source is not None}
    return {name: value for name, value in values.items() if value != _MEGATRON_DEFAULTS[name]}
