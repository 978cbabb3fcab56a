"""The optimizer's two passes over memory: in C for the CPU, and in torch's operations elsewhere.

This is the only part of the optimizer that knows the device. Neither path waits for a GPU.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from megapar._core import kernels
from megapar.optim.rules import ADAMW, SGD, Hyper, Rule
from megapar.optim.shard import Segment, Shard

MASTER = "fp32_param"


def _runs_in_c(shard: Shard) -> bool:
    return shard.grad.is_cpu and shard.grad.dtype == torch.float32


def sum_squares(shard: Shard, segments: list[Segment]) -> Tensor:
    """Return the sum of the squared gradients in `segments`, as a float64 scalar."""
    if _runs_in_c(shard) or not segments:
        spans = np.array([(s.span.start, s.span.stop) for s in segments], np.int64).reshape(-1, 2)
        total = kernels.sum_squares(shard.grad, spans, torch.get_num_threads()) if segments else 0
        return torch.full((), total, dtype=torch.float64, device=shard.grad.device)
    norms = torch._foreach_norm([shard.grad[segment.span] for segment in segments])
    return torch.stack(norms).double().square().sum()


def step(
    rule: Rule,
    shard: Shard,
    state: Mapping[str, Tensor],
    work: list[tuple[Segment, Hyper]],
    grad_scale: Tensor | None,
) -> None:
    """Scale the gradient of each segment, update its weights and state, and zero the gradient."""
    if not work:
        return
    if not _runs_in_c(shard):
        for segment, hyper in work:
            own = {name: values[segment.span] for name, values in state.items()}
            grad, param = shard.grad[segment.span], shard.param[segment.span]
            _step_with_torch(rule, grad, param, own, hyper, grad_scale)
        return
    first, second, *_ = [state.get(name) for name in rule.states] + [None]
    kernels.step(
        getattr(kernels, rule.name),
        shard.grad,
        shard.param,
        state.get(MASTER),
        first,
        second,
        np.array([(s.span.start, s.span.start, s.span.stop - s.span.start) for s, _ in work]),
        np.array([hyper for _, hyper in work], np.float64),
        1.0 if grad_scale is None else float(grad_scale),
        torch.get_num_threads(),
    )


def _step_with_torch(
    rule: Rule,
    grad: Tensor,
    param: Tensor,
    state: Mapping[str, Tensor],
    hyper: Hyper,
    grad_scale: Tensor | None,
) -> None:
    weight = state.get(MASTER, param)
    if grad_scale is not None:
        grad.mul_(grad_scale)
    if hyper.maximize:
        grad.neg_()
    if rule is ADAMW:
        weight.mul_(1 - hyper.lr * hyper.weight_decay)
    elif hyper.weight_decay:
        grad.add_(weight, alpha=hyper.weight_decay)
    (_sgd if rule is SGD else _adam)(weight, grad, state, hyper)
    if weight is not param:
        param.copy_(weight)
    grad.zero_()


def _sgd(weight: Tensor, grad: Tensor, state: Mapping[str, Tensor], hyper: Hyper) -> None:
    direction, momentum, dampening = grad, hyper.beta1, hyper.beta2
    if momentum:
        velocity = state["momentum_buffer"]
        velocity.mul_(momentum).add_(grad, alpha=1 if hyper.step == 1 else 1 - dampening)
        direction = grad.add_(velocity, alpha=momentum) if hyper.nesterov else velocity
    weight.add_(direction, alpha=-hyper.lr)


def _adam(weight: Tensor, grad: Tensor, state: Mapping[str, Tensor], hyper: Hyper) -> None:
    """Kingma and Ba 2015, algorithm 1. The gradient's memory holds the denominator."""
    mean = state["exp_avg"].lerp_(grad, 1 - hyper.beta1)
    square = state["exp_avg_sq"].mul_(hyper.beta2).addcmul_(grad, grad, value=1 - hyper.beta2)
    torch.sqrt(square, out=grad).div_((1 - hyper.beta2**hyper.step) ** 0.5).add_(hyper.eps)
    weight.addcdiv_(mean, grad, value=-hyper.lr / (1 - hyper.beta1**hyper.step))
