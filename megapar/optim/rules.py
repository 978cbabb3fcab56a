"""How the user's optimizer can run when no rank has all the weights, or why it cannot."""

import inspect
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch.optim import Optimizer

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
    states: tuple[str, ...] = ()  # Those of our kernel, under torch's names.
    # What the optimizer's own step is given, if our kernel does not replace it.
    granularity: Literal["element", "tensor"] | None = None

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

# The least that each class must see at once.
_GRANULARITY: dict[type, Any] = {
    torch.optim.Adadelta: "element",
    torch.optim.Adagrad: "element",
    torch.optim.Adam: "element",
    torch.optim.Adamax: "element",
    torch.optim.AdamW: "element",
    torch.optim.ASGD: "element",
    torch.optim.NAdam: "element",
    torch.optim.RAdam: "element",
    torch.optim.RMSprop: "element",
    torch.optim.Rprop: "element",
    torch.optim.SGD: "element",
    torch.optim.Adafactor: "tensor",
    torch.optim.Muon: "tensor",
}
_IMPOSSIBLE = {
    torch.optim.LBFGS: "searches along a direction in all the weights at once",
    torch.optim.SparseAdam: "needs sparse gradients, and those in a buffer are dense",
}


def rule_of(optimizer: Optimizer) -> Rule:
    """Return the rule that `optimizer` follows, or refuse it."""
    kind, groups = _behaves_as(type(optimizer)), optimizer.param_groups
    if any(state and state.get("step", 1) != 0 for state in optimizer.state.values()):
        raise ConfigError(
            f"configure_optimizers returned {kind.__name__} with state, which would be lost when "
            "the state is sharded. Return a fresh optimizer, and resume through ckpt_path=."
        )
    if kind is torch.optim.SGD:
        return SGD
    if kind in (torch.optim.Adam, torch.optim.AdamW):
        variants = {(group["amsgrad"], group["decoupled_weight_decay"]) for group in groups}
        if len(variants) == 1 and not groups[0]["amsgrad"]:
            return ADAMW if groups[0]["decoupled_weight_decay"] else ADAM
        return Rule(f"a variant of {kind.__name__}", granularity="element")
    return Rule(kind.__name__, granularity=_GRANULARITY.get(kind) or _declared(optimizer))


def _behaves_as(kind: type) -> type:
    """Return torch's class for a subclass that changes only how it is constructed."""
    base = next((known for known in kind.__mro__ if known in _GRANULARITY), kind)
    for name in dir(base):
        ours, theirs = (inspect.getattr_static(k, name, None) for k in (kind, base))
        if not name.startswith("__") and inspect.unwrap(ours) is not inspect.unwrap(theirs):
            return kind
    return base


def _declared(optimizer: Optimizer) -> Any:
    """No test could prove what unknown code does with a shard, so its user has to say."""
    name, granularity = type(optimizer).__name__, getattr(optimizer, "step_granularity", None)
    for kind, reason in _IMPOSSIBLE.items():
        if isinstance(optimizer, kind):
            raise ConfigError(
                f"configure_optimizers returned {name}, which {reason}. Use another optimizer, "
                "such as torch.optim.AdamW."
            )
    if granularity not in ("element", "tensor"):
        raise ConfigError(
            f"configure_optimizers returned {name}, whose step megapar does not know, and no rank "
            "has all the weights. If it updates each element on its own, as Lion does, set "
            "optimizer.step_granularity = 'element'. If it needs whole tensors but treats each on "
            "its own, as LAMB does, set it to 'tensor'. Otherwise use one from torch.optim."
        )
    return granularity
