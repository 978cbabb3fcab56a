"""What `parameter.grad` shows to user code that runs between the backward pass and the step.

In one process it is the gradient. On several, no rank has the gradient of a whole parameter, and
None would make `clip_grad_norm_` and the like do nothing in silence. So any use of it is an error.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from megapar.errors import ConfigError
from megapar.gradients import slot_of
from megapar.optim.sharded import ShardedOptimizer


def _refuse() -> NoReturn:
    raise ConfigError(
        "parameter.grad is not available, because gradients are divided among the ranks. To clip, "
        "use Trainer(gradient_clip_val=) or self.clip_gradients(). To look at them, call "
        "trainer.strategy.grad_norm() or .full_gradients() in on_before_optimizer_step."
    )


class _Elsewhere(Tensor):
    """A gradient with no memory that refuses every operation."""

    @staticmethod
    def __new__(cls, like: Tensor) -> "_Elsewhere":
        return Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that is divided among ranks>"

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        _refuse()

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


class VisibleGradients:
    def __init__(self, optimizer: ShardedOptimizer, alone: bool) -> None:
        self._optimizer = optimizer
        self._shown = []
        for record in optimizer.records:
            parameter, slot = record.tensor, slot_of(record.tensor)
            whole = slot.buffer if alone and slot and slot.buffer.dtype == parameter.dtype else None
            self._shown.append(
                (record, parameter, _Elsewhere(parameter) if whole is None else whole)
            )

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Set `.grad` for a while, and honour what the user does with it."""
        touched = self._optimizer.sink.touched
        shown = [
            entry
            for entry in self._shown
            if touched[entry[0].index] or type(entry[2]) is _Elsewhere
        ]
        for _, parameter, gradient in shown:
            parameter.grad = gradient
        try:
            yield
            for record, parameter, gradient in shown:
                if parameter.grad is None:  # As by zero_grad, the usual way to skip a step.
                    self._optimizer.discard(record)
                elif parameter.grad is not gradient:
                    gradient.copy_(parameter.grad)
        finally:
            for _, parameter, _ in shown:
                parameter.grad = None
