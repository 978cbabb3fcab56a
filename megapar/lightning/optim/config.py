"""Megatron-Core's `OptimizerConfig`, and the settings of loss scaling that it shares."""

from dataclasses import dataclass

import torch

from megapar.errors import ConfigError
from megapar.fields import (
    NON_NEGATIVE,
    POSITIVE,
    check_values,
    flags_of,
    number,
    one_of,
    whole_number,
)

WEIGHT_DTYPE = one_of(torch.float32, torch.bfloat16, torch.float16)
SCALING_RULES = {
    "loss_scale": POSITIVE.or_none(),
    "initial_loss_scale": POSITIVE,
    "min_loss_scale": POSITIVE,
    "loss_scale_window": whole_number(1),
    "hysteresis": whole_number(1),
}
_FRACTION = number(lambda value: 0 <= value < 1, "from 0 to below 1")


@dataclass
class OptimizerConfig:
    """The optimizer that a `MegatronOptimizerModule` builds.

    Args:
        optimizer: "adam", which decays weights as AdamW does, or "sgd".
        min_lr: Must agree with the scheduler's, which is the one that counts.
        clip_grad: The largest norm of the gradient, or 0 for no clipping.
        log_num_zeros_in_grad: Log `num_zeros_in_grad`, which costs a pass over the gradient.
        use_distributed_optimizer: Shard the state. This overrides the strategy's `ddp`.
        fp16: Scale the loss. As with `bf16` and `params_dtype`, the dtype of the weights is the
            Trainer's to choose, and a warning tells if it chose another.
        loss_scale: A constant scale. None lets it move, as the four fields after it say.
        loss_scale_window: Steps in a row without overflow, after which the scale doubles.
        hysteresis: The overflow, counted since the scale last doubled, from which on each one
            halves it.
    """

    optimizer: str = "adam"
    lr: float | None = None
    min_lr: float | None = None
    weight_decay: float = 0.01
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_eps: float = 1e-8
    sgd_momentum: float = 0.9
    clip_grad: float = 1.0
    log_num_zeros_in_grad: bool = False
    use_distributed_optimizer: bool = False
    fp16: bool = False
    bf16: bool = False
    params_dtype: torch.dtype = torch.float32
    loss_scale: float | None = None
    initial_loss_scale: float = 2.0**32
    min_loss_scale: float = 1.0
    loss_scale_window: int = 1000
    hysteresis: int = 2

    def __post_init__(self) -> None:
        rules = {
            "optimizer": one_of("adam", "sgd"),
            "params_dtype": WEIGHT_DTYPE,
            **dict.fromkeys(("lr", "min_lr"), NON_NEGATIVE.or_none()),
            **dict.fromkeys(("weight_decay", "adam_eps", "clip_grad"), NON_NEGATIVE),
            **dict.fromkeys(("adam_beta1", "adam_beta2", "sgd_momentum"), _FRACTION),
        }
        check_values(self, flags_of(self) | rules | SCALING_RULES)
        if self.fp16 and self.bf16:
            raise ConfigError("OptimizerConfig has both fp16=True and bf16=True. Choose one.")
