"""The ways in which a rank's queries get to meet every rank's keys and values.

All ranks of a group must make each call. A transfer is started before the work that hides it, and
its tensors are left alone until it has been waited for.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import Work

from megapar import monitor
from megapar.distributed.group import Group
from megapar.positions import in_order, pieces_of
from megapar.sequence.attention.kernels import precise

# Given a rank and its keys and values, adds the gradient that is due to them to the third.
Differentiate = Callable[[int, Tensor, Tensor], None]


class Exchange:
    """This base is for a rank that holds the whole sequence."""

    size, index = 1, 0

    def visit(self, own: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield each rank with its keys and values, which are one contiguous tensor, ours first."""
        yield self.index, own

    def differentiate(self, own: Tensor, add: Differentiate) -> Tensor:
        """Call `add` for each rank, and return the sum of what all ranks have added for `own`."""
        grad = _zeros_for(own)
        add(self.index, own, grad)
        return grad


class _OverGroup(Exchange):
    def __init__(self, group: Group) -> None:
        self.group, self.size, self.index = group, group.size, group.index


class Ring(_OverGroup):
    """Keys and values go from each rank to the next (Liu et al. 2023), and gradients follow."""

    def visit(self, own: Tensor) -> Iterator[tuple[int, Tensor]]:
        current = own
        for step in range(self.size - 1):
            arrive = self._pass_on(current)
            yield (self.index - step) % self.size, current
            current = arrive()
        yield (self.index + 1) % self.size, current

    def differentiate(self, own: Tensor, add: Differentiate) -> Tensor:
        visits = self.visit(own)
        total = _zeros_for(own)
        add(*next(visits), total)
        arrive = None
        for rank, theirs in visits:
            grad = _zeros_for(own)
            add(rank, theirs, grad)
            arrive = self._pass_on(grad if arrive is None else grad.add_(arrive()))
        return total if arrive is None else total.add_(arrive())

    def _pass_on(self, sent: Tensor) -> Callable[[], Tensor]:
        """Start sending, and return a function that waits for what the rank before has sent."""
        received = torch.empty_like(sent)
        after, before = (self.index + 1) % self.size, (self.index - 1) % self.size
        works = self.group.exchange(sent, after, received, before)

        def arrive(in_flight: Tensor = sent) -> Tensor:  # Its memory must last until then.
            for work in works:
                _wait(work, "send and recv")
            return received

        return arrive


class AllGather(_OverGroup):
    """All keys and values at once. They are gathered again for the backward pass, not kept."""

    def visit(self, own: Tensor) -> Iterator[tuple[int, Tensor]]:
        every = own.new_empty(self.size, *own.shape)
        work = self.group.all_gather(every.view(-1), own.view(-1), asynchronous=True)
        yield self.index, own
        _wait(work, "all_gather")
        yield from ((rank, every[rank]) for rank in range(self.size) if rank != self.index)

    def differentiate(self, own: Tensor, add: Differentiate) -> Tensor:
        grads = _zeros_for(own.expand(self.size, *own.shape))
        for rank, theirs in self.visit(own):
            add(rank, theirs, grads[rank])
        self.group.reduce_scatter(grads.view(-1))
        return grads[self.index]


def _zeros_for(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(tensor.shape, dtype=precise(tensor.dtype))


def split_heads(group: Group, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Trade positions for heads (Jacobs et al. 2023): [b, h, s, c] to [b, h / n, s * n, c].

    Neighbouring ranks hold neighbouring pieces, so the result is again an early and a late piece.
    """
    return _Trade.apply(group, _to_heads, _to_positions, *tensors)


def join_heads(group: Group, tensor: Tensor) -> Tensor:
    """The inverse of `split_heads`."""
    return _Trade.apply(group, _to_positions, _to_heads, tensor)[0]


class _Trade(torch.autograd.Function):
    """A permutation of elements among ranks, whose gradient is its inverse."""

    @staticmethod
    def forward(ctx: Any, group: Group, there: Any, back: Any, *tensors: Tensor) -> Any:
        ctx.group, ctx.back = group, back
        return tuple(there(group, tensors))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.back(ctx.group, grads)


def _to_heads(group: Group, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    by_rank = (x.unflatten(1, (group.size, -1)).movedim(1, 0).contiguous() for x in tensors)
    for received in _all_to_all(group, by_rank):
        yield in_order(received, 2)


def _to_positions(group: Group, tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    def by_rank(x: Tensor) -> Tensor:
        pieces = x.chunk(2 * group.size, dim=2)
        order = (i for rank in range(group.size) for i in pieces_of(rank, group.size))
        return torch.stack([pieces[i] for i in order]).contiguous()

    for received in _all_to_all(group, map(by_rank, tensors)):
        # [rank, piece, b, h, s, c] to [b, piece, s, rank, h, c], as an output projection reads it.
        ordered = received.unflatten(0, (-1, 2)).permute(2, 1, 4, 0, 3, 5).contiguous()
        yield ordered.flatten(3, 4).flatten(1, 2).transpose(1, 2)


def _all_to_all(group: Group, tensors: Iterator[Tensor]) -> Iterator[Tensor]:
    """Start each exchange as soon as its tensor is made, then yield the results."""
    started = []
    for sent in tensors:
        received = sent.new_empty(sent.shape)
        work = group.all_to_all(received, sent, asynchronous=True)
        started.append((work, received, sent))
    for work, received, _ in started:
        _wait(work, "all_to_all")
        yield received


@monitor.waiting("{operation} on group cp")
def _wait(work: Work | None, operation: str) -> None:
    assert work is not None
    work.wait()
