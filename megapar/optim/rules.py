"""The update rules that run on shards, read from the user's own torch optimizer."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from megapar.errors import ConfigError


class Hyper(NamedTuple):
    """One parameter's settings for one step, in the order that the kernel takes them."""

    lr: float
    weight_decay: float
    beta1: float  # For SGD, the momentum.
    beta2: float  # For SGD, the dampening.
    eps: float
    step: int  # From 1.
    nesterov: bool
    maximize: bool


@dataclass(frozen=True)
class Rule:
    name: str
    states: tuple[str, ...]  # Under torch's names.

    def hyper(self, group: dict[str, Any], step: int) -> Hyper:
        if self is SGD:
            betas, eps = (group["momentum"], group["dampening"]), 0.0
        else:
            betas, eps = group["betas"], group["eps"]
        lr, decay, beta1, beta2 = map(float, (group["lr"], group["weight_decay"], *betas))
        nesterov, maximize = group.get("nesterov", False), group["maximize"]
        return Hyper(lr, decay, beta1, beta2, float(eps), step, nesterov, maximize)


ADAM = Rule("ADAM", ("exp_avg", "exp_avg_sq"))
ADAMW = Rule("ADAMW", ADAM.states)
SGD = Rule("SGD", ("momentum_buffer",))


def rule_of(optimizer: torch.optim.Optimizer) -> Rule:
    """Return the rule that `optimizer` follows, or refuse it."""
    kind, groups = type(optimizer), optimizer.param_groups
    if any(optimizer.state.values()):
        raise ConfigError(
            f"configure_optimizers returned {kind.__name__} with state, which would be lost when "
            "the state is sharded. Return a fresh optimizer, and resume through ckpt_path=."
        )
    # A subclass may change anything about the step, so only the classes themselves are known.
    if kind is torch.optim.SGD:
        return SGD
    if kind not in (torch.optim.Adam, torch.optim.AdamW):
        raise ConfigError(
            f"configure_optimizers returned {kind.__name__}, whose step cannot run on shards of "
            "the weights yet. Use torch.optim.AdamW, Adam or SGD."
        )
    if any(group["amsgrad"] for group in groups):
        raise ConfigError(f"{kind.__name__}(amsgrad=True) is not supported. Use amsgrad=False.")
    decoupled = {group["decoupled_weight_decay"] for group in groups}
    if len(decoupled) > 1:
        raise ConfigError(
            "decoupled_weight_decay differs between parameter groups. Give all the same value."
        )
    return ADAMW if True in decoupled else ADAM
