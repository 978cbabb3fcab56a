"""The gradient sink: where every gradient goes, whether autograd or one of our layers made it.

A producer acquires a parameter's buffer, adds to it, and reports it ready. `parameter.grad` is
only a way station, so `zero_grad` loses nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from megapar.placement import Placement

_ATTRIBUTE = "_megapar_slot"


@dataclass(frozen=True)
class Slot:
    """One parameter's place in a sink."""

    sink: "Sink"
    index: int
    buffer: Tensor

    def acquire(self) -> Tensor | None:
        """Return the buffer, or None if this backward pass is the model's own business."""
        return self.buffer if self.sink.is_open else None

    def ready(self) -> None:
        self.sink.touched[self.index] = True

    def collect(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self.buffer.add_(parameter.grad)
            parameter.grad = None
            self.ready()


def slot_of(parameter: Tensor) -> Slot | None:
    return getattr(parameter, _ATTRIBUTE, None)


class Sink:
    """The gradient buffers of one optimizer."""

    def __init__(self, records: int) -> None:
        self.touched = np.zeros(records, np.uint8)  # By record: has it had a gradient this step?
        self.is_open = False
        self._attached: list[tuple[Tensor, RemovableHandle]] = []

    def attach(self, record: Placement, buffer: Tensor) -> None:
        parameter, slot = record.tensor, Slot(self, record.index, buffer)
        setattr(parameter, _ATTRIBUTE, slot)
        parameter.grad = None
        hook = parameter.register_post_accumulate_grad_hook(slot.collect)
        self._attached.append((parameter, hook))

    def detach(self) -> None:
        """Leave the parameters as plain PyTorch ones."""
        for parameter, hook in self._attached:
            hook.remove()
            delattr(parameter, _ATTRIBUTE)
        self._attached.clear()

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Mark the engine's backward pass, as opposed to a `torch.autograd.grad` in a step."""
        self.is_open = True
        try:
            yield
        finally:
            self.is_open = False
