"""The gradient sink: where every gradient goes, whether autograd or one of our layers made it.

A producer acquires a parameter's buffer, adds to it, and reports it ready. `parameter.grad` is
ours only during the engine's backward passes. So a `zero_grad` loses nothing, and what a step's own
`backward()` leaves there is dropped, as Lightning drops it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.hooks import RemovableHandle

from megapar import cuda
from megapar.placement import Placement

_ATTRIBUTE = "_megapar_slot"


class Pass(NamedTuple):
    """One microbatch's way back through one of this rank's chunks."""

    chunk: int
    microbatch: int


class Term(NamedTuple):
    """One microbatch's gradient of one parameter: `left @ right`, or `left` itself.

    With `sizes`, the parameter is a stack of matrices, each with its run of the inner dimension.
    """

    slot: "Slot"
    left: Tensor
    right: Tensor | None = None
    sizes: list[int] | None = None

    def add(self) -> None:
        slot, left, right, sizes = self
        is_blank, slot.is_blank = slot.is_blank, False
        if right is None or sizes is None:
            self._add_to(slot.buffer, left, right, is_blank)
            return
        runs = zip(slot.buffer, left.split(sizes, 1), right.split(sizes), strict=True)
        for matrix, run_left, run_right in runs:
            if len(run_right) or is_blank:
                self._add_to(matrix, run_left, run_right, is_blank)

    def _add_to(self, buffer: Tensor, left: Tensor, right: Tensor | None, is_blank: bool) -> None:
        rounding = self.slot.rounding
        if right is not None and rounding is None:
            if left.dtype == buffer.dtype:
                buffer.addmm_(left, right, beta=0 if is_blank else 1)
                return
            if cuda.add_product(left, right, buffer, adds=not is_blank):
                return
        value = left if right is None else left @ right
        if rounding is not None:
            value = value.to(rounding)
        cuda.copy(value, buffer, adds=not is_blank)


@dataclass(eq=False, slots=True, repr=False)  # Printing a buffer with no memory would crash.
class Slot:
    """One parameter's place in a sink."""

    sink: "Sink"
    index: int
    parameter: Tensor
    buffer: Tensor
    rounding: torch.dtype | None  # What each term is rounded to before it is added.
    is_transient: bool  # The buffer has memory only for a part of each backward pass.
    is_open: bool  # It has memory now.
    is_fleeting: bool = False  # The weight too is freed between passes.
    is_blank: bool = False  # That memory holds junk, which the first term replaces.

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A pickled parameter is in no sink."""
        return type(None), ()

    @property
    def is_exact(self) -> bool:
        """Whether autograd's gradient can be added to the buffer as it is."""
        return self.parameter.dtype == self.buffer.dtype and self.rounding is None

    @property
    def is_watched(self) -> bool:
        """Whether a user's hook expects to see the gradient. An inexact slot has one of ours."""
        parameter = self.parameter
        after = len(parameter._post_accumulate_grad_hooks or ())
        return bool(parameter._backward_hooks) or after > (not self.is_exact)

    @property
    def takes_terms(self) -> bool:
        """Whether a layer's backward pass that is running may add here. If not, autograd decides.

        The model may differentiate a layer itself: in its step or, as implicit layers do, from a
        hook within the engine's pass. And it may have frozen or hooked the weight since its use.
        """
        return (
            self.sink.in_backward
            and torch.autograd._is_checkpoint_valid()  # False under `torch.autograd.grad`.
            and self.parameter.requires_grad
            and not self.is_watched
        )

    def acquire(self) -> Tensor | None:
        """Return what to add to, or None if the slot does not take terms now."""
        if not self.takes_terms:
            return None
        if not self.is_open:
            self.sink.put_off.append(Term(self, self.buffer.new_zeros(self.buffer.shape)))
            return self.sink.put_off[-1].left
        self.settle()
        return self.buffer

    def settle(self) -> None:
        if self.is_blank:
            self.is_blank = False
            self.buffer.zero_()

    def ready(self) -> None:
        self.sink.touched[self.index] = True

    def add_product(self, left: Tensor, right: Tensor, sizes: list[int] | None = None) -> None:
        """Add `left @ right` to the buffer: now, in a weight pass, or when `collecting` ends."""
        self.ready()
        sink, term = self.sink, Term(self, left, right, sizes)
        if sink.splits or not self.is_open:
            sink.put_off.append(term)
        elif (nbytes := left.nbytes + right.nbytes) <= sink.spare_nbytes and not self.is_transient:
            sink.spare_nbytes -= nbytes
            sink.put_off.append(term)
        else:
            term.add()

    def collect(self, parameter: Tensor) -> None:
        """Take a gradient that autograd could not add to the buffer itself."""
        gradient = parameter.grad
        if gradient is None or not self.sink.in_backward:
            return
        parameter.grad = None
        if gradient is not self.buffer:
            self.ready()
            if self.is_open:
                Term(self, gradient).add()
            else:
                self.sink.put_off.append(Term(self, gradient))


def slot_of(parameter: Tensor) -> Slot | None:
    return getattr(parameter, _ATTRIBUTE, None)


def fusable_slot(weight: Tensor) -> Slot | None:
    """Return the slot of `weight` if a layer of ours may fill it without autograd's help."""
    slot = slot_of(weight)
    may = (
        slot is not None
        and weight.requires_grad
        and torch.is_grad_enabled()
        and not torch.compiler.is_compiling()
        and not torch._C._is_tracing()
        and not slot.is_watched
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )
    return slot if may else None


class Sink:
    """The gradient buffers of one optimizer."""

    def __init__(self, records: int) -> None:
        self.touched = np.zeros(records, np.uint8)  # By record: has it had a gradient this step?
        self.in_backward = False
        self.splits = False
        self.spare_nbytes = 0
        self.put_off: list[Term] = []
        self._waiting: dict[Pass, list[Term]] = {}
        self._slots: list[Slot] = []
        self._direct: list[Slot] = []  # Those to whose buffers autograd adds, in this batch.
        self._hooks: list[RemovableHandle] = []

    def attach(
        self,
        record: Placement,
        buffer: Tensor,
        rounding: torch.dtype | None = None,
        is_transient: bool = False,
    ) -> Slot:
        """Whoever opens a transient slot during a backward pass must also have it `collect`."""
        parameter = record.tensor
        if rounding in (parameter.dtype, buffer.dtype):
            rounding = None
        # `data` has a version counter of its own, which tells when autograd has added to it.
        is_open = not is_transient
        slot = Slot(self, record.index, parameter, buffer.data, rounding, is_transient, is_open)
        setattr(parameter, _ATTRIBUTE, slot)
        parameter.grad = None
        self._slots.append(slot)
        if not slot.is_exact:
            self._hooks.append(parameter.register_post_accumulate_grad_hook(slot.collect))
        return slot

    def detach(self) -> None:
        """Leave the parameters as plain PyTorch ones."""
        for hook in self._hooks:
            hook.remove()
        for slot in self._slots:
            delattr(slot.parameter, _ATTRIBUTE)
        self._slots, self._direct, self._hooks = [], [], []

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
        self._direct = [slot for slot in self._slots if slot.is_open and slot.is_exact]
        for slot in self._direct:
            slot.settle()
        versions = [slot.buffer._version for slot in self._direct]
        try:
            yield
            add_terms(self.put_off)
        finally:
            self.splits = False
            self.put_off.clear()
            self._waiting.clear()
            for slot, version in zip(self._direct, versions, strict=True):
                if slot.buffer._version != version:
                    slot.ready()

    @contextmanager
    def backward(self, which: Pass) -> Iterator[None]:
        """Mark the engine's backward pass, as opposed to a `torch.autograd.grad` in a step."""
        for slot in self._slots:
            slot.parameter.grad = slot.buffer if slot.is_open and slot.is_exact else None
        self.in_backward = True
        try:
            yield
        finally:
            for slot in self._direct:
                slot.collect(slot.parameter)
            self.in_backward = False
        if self.splits:
            self._waiting[which], self.put_off = self.put_off, []

    def weights(self, which: Pass) -> None:
        """Compute the weight gradients that the backward pass `which` has put off."""
        add_terms(self._waiting.pop(which))


@torch.no_grad()
def add_terms(terms: list[Term]) -> None:
    """Empty `terms` into their buffers, letting go of each one's operands in turn."""
    while terms:
        assert terms[-1].slot.is_open
        terms.pop().add()
