"""A region's exchanges under sequence parallelism (Korthikanti et al. 2022, section 4.2.2).

Outside the region each rank has a run of the positions. They are gathered on the way in, and the
terms of the output are summed and dealt out again on the way out. The backward pass of each
exchange is its exact adjoint, so whatever all ranks hold inside a block has a term of its gradient
on each. All ranks of the tensor-parallel group must make every call here.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megapar import monitor, positions
from megapar.distributed.group import Group


class Gathering:
    """One run's way to the whole sequence. The layers that read it gather it again only once."""

    def __init__(self, dim: int, length: int, group: Group) -> None:
        self.dim, self.length, self.group = dim, length, group
        self.readers = 0  # Those whose backward pass is still to come.
        self._whole: Tensor | None = None

    def again(self, run: Tensor) -> Callable[[], Tensor]:
        """Start gathering for one reader's weight gradient. Return what waits for the result."""
        runs = work = None
        if self._whole is None or self._whole.dtype != run.dtype:
            runs = run.new_empty(self.group.size, *run.shape)
            runs[self.group.index] = run.detach()
            work = self.group.all_gather(runs.view(-1), asynchronous=True)

        @monitor.waiting("all_gather on group tp")
        def wait() -> Tensor:
            whole = self._whole
            if runs is not None and work is not None:
                work.wait()
                whole = positions.joined(runs, self.dim, self.length).contiguous()
            self.readers -= 1
            self._whole = whole if self.readers > 0 else None
            assert whole is not None
            return whole

        return wait


class Source(NamedTuple):
    """What a layer keeps for its backward pass in place of its gathered input."""

    run: Tensor
    gathering: Gathering


class _Entry(NamedTuple):
    source: Source
    whole: Tensor
    versions: tuple[int, int]


class Exchanges:
    """The state of one call of a block. `wholes` are storages that only look like a run's."""

    def __init__(self, share: positions.Share, group: Group, wholes: Collection[Any]) -> None:
        self._wholes = wholes or None
        self.share, self.is_open = share, False  # Open: its module has gathered for the layers.
        self._group, self._is_flat = group, False
        self._entry: _Entry | None = None
        self._has_guessed = self._has_met_whole = False

    @property
    def may_have_mistaken(self) -> bool:
        """Whether layers took inputs for runs by their length, and none got one of `wholes`."""
        return self._has_guessed and not self._has_met_whole

    def for_layer(self, x: Tensor) -> Tensor:
        self._has_met_whole |= self._wholes is not None and x.untyped_storage() in self._wholes
        self._has_guessed |= not self.is_open
        return self.gather(x)

    def gather(self, x: Tensor) -> Tensor:
        """Return all positions of `x`, or `x` itself if it is no run, as an encoder's output."""
        share, entry = self.share, self._entry
        if self.is_open or (self._wholes is not None and x.untyped_storage() in self._wholes):
            return x
        if entry and entry.source.run is x and entry.versions == _versions(x, entry.whole):
            return entry.whole
        # Rows of tokens have lost their order, and whatever takes them so needs none.
        self._is_flat = x.dim() == 2 and not _has(x, share.dim, share.local_length)
        if self._is_flat:
            gathering = Gathering(0, len(x) * self._group.size, self._group)
        elif _has(x, share.dim, share.local_length):
            gathering = Gathering(share.dim, share.context_length, self._group)
        else:
            return x
        whole = _Gather.apply(x, gathering)
        self._entry = _Entry(Source(x, gathering), whole, _versions(x, whole))
        return whole

    def source_of(self, x: Tensor) -> Source | None:
        entry = self._entry
        if entry and entry.whole is x and entry.versions == _versions(entry.source.run, x):
            return entry.source
        return None

    def scatter_sum(self, term: Tensor) -> Tensor:
        """Return this rank's run of the sum of every rank's `term`, or all of one without runs."""
        self._entry, self.is_open = None, False
        if self._is_flat and term.dim() == 2:
            return _ScatterSum.apply(term, 0, self._group)
        if _has(term, self.share.dim, self.share.context_length):
            return _ScatterSum.apply(term, self.share.dim, self._group)
        return _SumBothWays.apply(term, self._group)


def _has(x: Tensor, dim: int, length: int) -> bool:
    return dim < x.dim() - 1 and x.size(dim) == length


def _versions(run: Tensor, whole: Tensor) -> tuple[int, int]:
    return 0 if run.is_inference() else run._version, 0 if whole.is_inference() else whole._version


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Tensor, gathering: Gathering) -> Tensor:
        ctx.dim, ctx.group = dim, group = gathering.dim, gathering.group
        whole = positions.joined(positions.stacked(run, group), dim, gathering.length)
        # Detached, since autograd forbids changing in place a view that was made in here.
        return whole.contiguous().detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return positions.summed_run(grad, ctx.dim, ctx.group), None


class _ScatterSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, dim: int, group: Group) -> Tensor:
        ctx.dim, ctx.length, ctx.group = dim, term.size(dim), group
        return positions.summed_run(term, dim, group)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        whole = positions.joined(positions.stacked(grad, ctx.group), ctx.dim, ctx.length)
        return whole, None, None


class _SumBothWays(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return group.all_reduce(term.clone(memory_format=torch.contiguous_format))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.group.all_reduce(grad.clone(memory_format=torch.contiguous_format)), None
