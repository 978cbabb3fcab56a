"""RMSNorm on the CPU in one pass each way, with its weight gradient added in the sink."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megapar._core import kernels
from megapar.gradients import Slot, fusable_slot

# The kernel has one thread. Up to here torch gains nothing from more.
_SERIAL_ELEMENTS = 1 << 17


def rms_norm(x: Tensor, weight: Tensor, eps: float | None) -> Tensor:
    """`F.rms_norm` over the last dimension."""
    suits = (
        x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and x.shape[-1:] == weight.shape
        and x.is_contiguous()
        and (x.numel() <= _SERIAL_ELEMENTS or torch.get_num_threads() == 1)
    )
    suits = suits and type(x) is Tensor and not torch.is_autocast_enabled("cpu")
    if suits and (slot := fusable_slot(weight)) and slot.is_exact:
        return _RMSNorm.apply(x, weight, torch.finfo(x.dtype).eps if eps is None else eps, slot)
    return F.rms_norm(x, weight.shape, weight, eps)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, slot: Slot) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps, ctx.slot = eps, slot
        y = torch.empty_like(x)
        kernels.rms_norm(x, weight, eps, y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        buffer = ctx.slot.acquire()
        if buffer is None:  # The model may differentiate this again, so torch must do it.
            _, pull_back, *_ = torch.func.vjp(
                lambda x, weight: F.rms_norm(x, weight.shape, weight, ctx.eps), x, weight
            )
            return *pull_back(grad), None, None
        grad_x = torch.empty_like(x)
        kernels.rms_norm_backward(x, weight, ctx.eps, grad.contiguous(), grad_x, buffer)
        ctx.slot.ready()
        return grad_x, None, None, None
