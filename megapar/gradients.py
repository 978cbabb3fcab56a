"""The gradient sink: where every gradient goes, whether autograd or one of our layers made it.

A producer acquires a parameter's buffer, adds to it, and reports it ready. `parameter.grad` is
set only while microbatches run, so the `zero_grad` that Lightning calls after them loses nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from megapar.placement import Placement

_ATTRIBUTE = "_megapar_slot"


class Pass(NamedTuple):
    """One microbatch's way back through one of this rank's chunks."""

    chunk: int
    microbatch: int


@dataclass(frozen=True)
class Slot:
    """One parameter's place in a sink."""

    sink: "Sink"
    index: int
    buffer: Tensor

    def acquire(self) -> Tensor | None:
        """Return the buffer, or None if this backward pass is the model's own business."""
        return self.buffer if self.sink.in_backward else None

    def ready(self) -> None:
        self.sink.touched[self.index] = True

    def add_product(self, left: Tensor, right: Tensor) -> None:
        """Add `left @ right` to the buffer: now, in a weight pass, or when `collecting` ends."""
        self.ready()
        nbytes = left.nbytes + right.nbytes
        if self.sink.splits:
            self.sink.put_off.append((self.buffer, left, right))
        elif nbytes <= self.sink.spare_nbytes:
            self.sink.spare_nbytes -= nbytes
            self.sink.put_off.append((self.buffer, left, right))
        else:
            self.buffer.addmm_(left, right)

    def collect(self, parameter: Tensor) -> None:
        """Take a gradient that autograd could not add to the buffer itself."""
        if parameter.grad is not None and parameter.grad is not self.buffer:
            self.buffer.add_(parameter.grad)
            self.ready()
        parameter.grad = None


def slot_of(parameter: Tensor) -> Slot | None:
    return getattr(parameter, _ATTRIBUTE, None)


def fusable_slot(weight: Tensor) -> Slot | None:
    """Return the slot of `weight` if a layer of ours may fill it without autograd's help."""
    slot = slot_of(weight)
    may = (
        slot is not None
        and weight.requires_grad
        and torch.is_grad_enabled()
        and weight.dtype == slot.buffer.dtype
        and not torch.is_autocast_enabled(weight.device.type)
        and not weight._backward_hooks  # They expect to see the gradient.
        and not torch.compiler.is_compiling()
    )
    return slot if may else None


class Sink:
    """The gradient buffers of one optimizer."""

    def __init__(self, records: int) -> None:
        self.touched = np.zeros(records, np.uint8)  # By record: has it had a gradient this step?
        self.in_backward = False
        self.splits = False
        self.spare_nbytes = 0
        self.put_off: list[tuple[Tensor, Tensor, Tensor]] = []
        self._waiting: dict[Pass, list[tuple[Tensor, Tensor, Tensor]]] = {}
        self._direct: list[tuple[Tensor, Slot]] = []
        self._hooked: list[tuple[Tensor, RemovableHandle]] = []

    def attach(self, record: Placement, buffer: Tensor) -> None:
        # `data` has a version counter of its own, which tells when autograd has added to it.
        parameter, slot = record.tensor, Slot(self, record.index, buffer.data)
        setattr(parameter, _ATTRIBUTE, slot)
        parameter.grad = None
        if parameter.dtype == buffer.dtype:
            self._direct.append((parameter, slot))
        else:
            hook = parameter.register_post_accumulate_grad_hook(slot.collect)
            self._hooked.append((parameter, hook))

    def detach(self) -> None:
        """Leave the parameters as plain PyTorch ones."""
        for _, hook in self._hooked:
            hook.remove()
        for parameter, _ in (*self._direct, *self._hooked):
            delattr(parameter, _ATTRIBUTE)
        self._direct, self._hooked = [], []

    @contextmanager
    def collecting(
        self, order: Sequence[Pass], closes: bool, splits: bool, spare_nbytes: int = 0
    ) -> Iterator[None]:
        """Have autograd add straight into the buffers, with no call into Python.

        The passes of one batch will finish in `order`, and the optimizer steps next if it `closes`.
        If the schedule `splits` them, each is a `backward` and later its `weights`. Otherwise,
        weight gradients whose operands fit in `spare_nbytes` are computed at the end.
        """
        self.splits, self.spare_nbytes = splits, spare_nbytes
        versions = [slot.buffer._version for _, slot in self._direct]
        for parameter, slot in self._direct:
            parameter.grad = slot.buffer
        try:
            yield
            _add_products(self.put_off)
        finally:
            self.put_off.clear()
            self._waiting.clear()
            for (parameter, slot), version in zip(self._direct, versions, strict=True):
                if slot.buffer._version != version:
                    slot.ready()
                slot.collect(parameter)

    @contextmanager
    def backward(self, which: Pass) -> Iterator[None]:
        """Mark the engine's backward pass, as opposed to a `torch.autograd.grad` in a step."""
        self.in_backward = True
        try:
            yield
        finally:
            self.in_backward = False
        if self.splits:
            self._waiting[which], self.put_off = self.put_off, []

    def weights(self, which: Pass) -> None:
        """Compute the weight gradients that the backward pass `which` has put off."""
        _add_products(self._waiting.pop(which))


@torch.no_grad()
def _add_products(products: list[tuple[Tensor, Tensor, Tensor]]) -> None:
    for buffer, left, right in products:
        buffer.addmm_(left, right)
