"""A linear layer whose weight gradient goes straight into the sink, in the GEMM that makes it.

Autograd would allocate that gradient, write it, and read it again to add it up.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megapar.gradients import Slot, fusable_slot

# For smaller weights, a call into Python in each pass costs more than the add that it saves.
FUSE_FROM_ELEMENTS = 1 << 17


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False) -> Tensor:
    """`F.linear`. With `transposed`, the weight is [in, out], as in transformers' Conv1D."""
    if weight.numel() >= FUSE_FROM_ELEMENTS and (slot := fusable_slot(weight)):
        return _Linear.apply(x, weight, bias, transposed, slot)
    return F.linear(x, weight.t() if transposed else weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, slot: Slot
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.transposed, ctx.slot = transposed, slot
        # Detached, since autograd forbids changing in place a view that was made in here.
        return F.linear(x, weight.t() if transposed else weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, _, wants_bias = ctx.needs_input_grad[:3]
        grad_x = grad @ (weight.t() if ctx.transposed else weight) if wants_x else None
        grad, x = grad.reshape(-1, grad.shape[-1]), x.reshape(-1, x.shape[-1])
        grad_bias = grad.sum(0) if wants_bias else None
        left, right = (x.t(), grad) if ctx.transposed else (grad.t(), x)
        if ctx.slot.acquire() is None:
            return grad_x, left @ right, grad_bias, None, None
        ctx.slot.add_product(left, right)
        return grad_x, None, grad_bias, None, None
