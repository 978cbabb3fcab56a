"""Splitting the sequence before a model's blocks, and gathering it after them.

The code before and after the blocks sees the whole sequence on every rank, so it needs no change.
Each block has two borders. The outer one comes before its hooks, its recomputation and the
pipeline's own border, so that all of those see a share. The inner one lies inside them, and sets
up what the block needs whenever it runs: the attention, the regions' exchanges and dropout.

Where the model's own code uses what passes between its blocks, the inner border splits and gathers
around each block instead. All ranks of a replica must run the same passes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from megapar import positions, rng
from megapar.distributed.groups import Groups
from megapar.errors import ConfigError
from megapar.nn.parallelize import TensorParallel
from megapar.nn.sequence import Exchanges
from megapar.pipeline.blocks import find_blocks
from megapar.pipeline.stage import Pipeline
from megapar.placement import Placement, Table
from megapar.positions import Share
from megapar.sequence import arguments
from megapar.sequence.attention import Context
from megapar.sequence.companions import Companions
from megapar.sequence.entries import Entries, Entry, mix_in
from megapar.sequence.options import SequenceOptions

# From the outer border to the inner. As an argument, it is there again when a block is recomputed.
_SHARE = "_megapar_share"


@dataclass(frozen=True)
class Way:
    """How one kind of step is split, as the probe has proved it."""

    entry: Entry = Entry.MODULES
    cuts: Mapping[arguments.Key, arguments.Cut | None] = field(default_factory=dict)
    around_each: bool = False
    splits: bool = True  # Not in the probe's pass that the others are compared with.


class Watcher(Protocol):
    """Sees what passes the borders."""

    def given(self, path: arguments.Path, x: Tensor, hidden: Tensor, share: Share) -> None: ...
    def run(self, index: int, share: Share, call: Callable[..., Any], given: Any) -> Any: ...
    def passing(self, index: int, x: Tensor) -> None: ...
    def looking_away(self) -> AbstractContextManager[object]: ...


class Borders:
    """For the `blocks` of the list at `path`. Making it changes nothing; `apply` does.

    `parallel` is given for sequence parallelism, and `attention` for context parallelism.
    """

    def __init__(
        self,
        path: str,
        blocks: Sequence[nn.Module],
        table: Table,
        groups: Groups,
        dim: int,
        parallel: TensorParallel | None,
        attention: Context | None,
    ) -> None:
        self.path, self.blocks, self._groups, self._dim = path, blocks, groups, dim
        self._attention = attention
        self.by_context = attention is not None and not attention.is_built_in
        self.entries = Entries(parallel.region, parallel.owners, blocks) if parallel else None
        self.ways: dict[str, Way] = {}  # By kind of step.
        self.complaint: str | None = None  # Found within a pass, which cannot stop all ranks.
        self.records = self._records_inside(table) if parallel else []
        self.companions = Companions(self.by_context, groups.cp.size, self.settings, self._complain)
        self._way: Way | None = None
        self._watcher: Watcher | None = None
        self._shares: WeakKeyDictionary[Any, Share] = WeakKeyDictionary()  # By storage.
        self._splits = self._gathers = 0
        self._first = 0  # The place of `blocks` in their list.
        self._hand_over: Callable[[Any], None] | None = None  # To the decoder's ranks.

    @classmethod
    def of(
        cls,
        model: nn.Module,
        path: str | None,
        table: Table,
        groups: Groups,
        options: SequenceOptions,
        parallel: TensorParallel | None,
        attention: Context | None,
    ) -> "Borders | None":
        """Return None if nothing is split, or only by the model itself."""
        parallel = parallel if options.sequence_parallel else None
        if parallel is None and (attention is None or attention.is_built_in):
            return None
        path, blocks = find_blocks(model, path)
        return cls(path, blocks, table, groups, options.sequence_dim, parallel, attention)

    @property
    def settings(self) -> str:
        """The arguments that ask for the split, for messages."""
        asked = ["sequence_parallel=True"] * (self.entries is not None)
        asked += [f"context_parallel_size={self._groups.cp.size}"] * self.by_context
        return " and ".join(asked)

    def keep_to_grid(self, pipeline: Pipeline) -> None:
        """Where two grids divide one list, have each split and gather around its own blocks."""
        groups, own = self._groups, pipeline.grid_blocks
        if len(own) in (0, len(self.blocks)):
            raise ConfigError(
                f"With {self.settings}, the encoder's ranks and the decoder's each need at least "
                f"one block of {self.path!r}. Deal the layers in another way."
            )
        inside = {module for index in own for module in self.blocks[index].modules()}
        self.records = [record for record in self.records if not inside.isdisjoint(record.owners)]
        # A stage that receives a share must take those of all earlier blocks for shares.
        self._first = own.start if pipeline.own[0].blocks.start == own.start else 0
        self.blocks = self.blocks[self._first : own.stop]
        self._hand_over = pipeline.amend if groups.is_encoder else None
        if self.entries:
            self.entries.blocks = self.blocks

    def apply(self) -> None:
        """Call it after the pipeline's cut, and after all records have their cuts."""
        for record in self.records:
            if isinstance(record.tensor, nn.Parameter) and not (record.cuts or record.is_expert):
                record.partial_gradient = True
        if self.entries:
            self.entries.apply()
        for index, block in enumerate(self.blocks):
            mix_in(block, _Bordered)
            vars(block)["_megapar_borders"] = (self, index)

    @contextmanager
    def batch(self, kind: str) -> Iterator[None]:
        """Around all passes of a batch. All ranks must enter it."""
        try:
            with self.splitting(self.ways[kind]):
                yield
        except RuntimeError as error:  # A block may trip over what the complaint is about.
            if self.complaint is None:
                raise
            raise ConfigError(self.complaint) from error
        self._groups.refuse_together(self.complaint)

    @contextmanager
    def splitting(self, way: Way, watcher: Watcher | None = None) -> Iterator[None]:
        """Around forward and backward passes. Outside, blocks take the whole sequence."""
        if self.entries:
            self.entries.choose(way.entry)
        self._way, self._watcher, self.complaint = way, watcher, None
        try:
            yield
        finally:
            self._way = self._watcher = None

    @contextmanager
    def forwarding(self) -> Iterator[None]:
        self._splits = self._gathers = 0
        yield
        # The early stages of a pipeline end before the gather.
        if self._splits > (self._gathers if self._groups.pp.size == 1 else 1):
            self._complain(
                f"A sequence that was split for {self.path!r} did not pass from block to block up "
                "to the last, as it did in the first batch. Treat the blocks' outputs alike in all."
            )

    def name(self, index: int) -> str:
        return f"{self.path}.{self._first + index}"

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter(self, index: int, given: Any, is_outer: bool) -> "_Crossing | None":
        """Split what is whole of `given`, a block's (args, kwargs), if this border is to do so."""
        if self._way is None or (is_outer and self._way.around_each):
            return None
        hidden = arguments.hidden_state(given)
        if hidden is None:
            raise ConfigError(
                f"{self.name(index)} is given no floating-point hidden state, which "
                f"{self.settings} would split. Name the list of layers in pipeline_blocks."
            )
        share = self._shares.get(hidden.untyped_storage()) if is_outer else None
        is_split = share is not None
        if share is None:
            share = self._new_share(index, hidden)
            self._splits += is_outer
        run = hidden if is_split else share.split(hidden, share.dim)
        originals: dict[int, Tensor] = {}

        def cut(path: arguments.Path, x: Tensor) -> Tensor:
            if x is hidden:
                return run
            if is_split and x.layout == torch.strided and x.untyped_storage() in self._shares:
                return x
            part = self._cut(index, path, x, hidden, share)
            if part.shape != run.shape:
                originals[id(part)] = x
            return part

        return _Crossing(share, run, arguments.replaced(given, cut), originals)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def leave(self, index: int, crossing: "_Crossing", output: Any, is_outer: bool) -> Any:
        share, gathers = crossing.share, not is_outer or index == len(self.blocks) - 1
        self._gathers += gathers and is_outer

        def finish(_: arguments.Path, x: Tensor) -> Tensor:
            if id(x) in crossing.originals or not arguments.is_run(x, crossing.run, share):
                return crossing.originals.get(id(x), x)
            if gathers:
                with self._watcher.looking_away() if self._watcher else nullcontext():
                    # If it is split again, as by a loop, each context rank has another gradient.
                    return share.gather(x, alike=False)
            self._shares[x.untyped_storage()] = share
            if self._watcher:
                self._watcher.passing(index, x)
            return x

        output = arguments.replaced(output, finish)
        if gathers and is_outer and self._hand_over:
            self._hand_over(output)
        return output

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def run(self, index: int, share: Share, forward: Callable[..., Any], given: Any) -> Any:
        """Run a block's own `forward` on its share."""
        call = (
            partial(self.entries.call_block, forward) if self.entries else partial(_call, forward)
        )
        with self._running(index, share):
            return self._watcher.run(index, share, call, given) if self._watcher else call(*given)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _running(self, index: int, share: Share) -> ExitStack:
        with ExitStack() as stack:
            place = [group.index for group in share.groups]
            stack.enter_context(rng.apart(self._groups.device, *place))
            stack.enter_context(self._scope(index, share))
            return stack.pop_all()

    @contextmanager
    def _scope(self, index: int, share: Share) -> Iterator[None]:
        with ExitStack() as stack:
            if share.groups:
                stack.enter_context(positions.holding(share, partial(self._scope, index, share)))
            if self._attention and share.cp and self.by_context:
                stack.enter_context(self._attention.intercepting(self._first + index, share.length))
            if self.entries and share.tp:
                region = self.entries.region
                stack.callback(setattr, region, "sequence", region.sequence)
                region.sequence = exchanges = Exchanges(share, share.tp, self.companions.wholes)
                doubt = self.companions.take_doubt()
                yield
                if doubt and exchanges.may_have_mistaken:
                    self._complain(doubt)
            else:
                yield

    def _new_share(self, index: int, hidden: Tensor) -> Share:
        assert self._way is not None
        groups, dims, splits = self._groups, hidden.dim(), self._way.splits
        if not -dims <= self._dim < dims or (self.entries and self._dim % dims == dims - 1):
            raise ConfigError(
                f"sequence_dim={self._dim} must be the dimension that has the positions in the "
                f"input of {self.name(index)}, whose shape is {list(hidden.shape)}."
            )
        is_presplit = self._attention is not None and not self.by_context
        cp = groups.cp if is_presplit or (splits and self.by_context) else None
        tp = groups.tp if splits and self.entries and groups.tp.size > 1 else None
        return Share(self._dim % dims, hidden.size(self._dim), cp, tp, is_presplit)

    def _cut(
        self, index: int, path: arguments.Path, x: Tensor, hidden: Tensor, share: Share
    ) -> Tensor:
        assert self._way is not None
        if not self._way.splits:
            if self._watcher:
                self._watcher.given(path, x, hidden, share)
            return x
        return self.companions.cut(self.name(index), self._way.cuts, path, x, hidden, share)

    def _records_inside(self, table: Table) -> list[Placement]:
        inside = {module for block in self.blocks for module in block.modules()}
        return [record for record in table if not inside.isdisjoint(record.owners)]

    def _complain(self, complaint: str) -> None:
        self.complaint = self.complaint or complaint


@dataclass(frozen=True)
class _Crossing:
    share: Share
    run: Tensor  # The hidden state.
    given: Any  # What to call the block with.
    originals: dict[int, Tensor]  # Of the other arguments, for a block that passes them on.


class _Bordered(nn.Module):
    """Mixed into each block's class."""

    _megapar_borders: tuple[Borders, int]

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        borders, index = self._megapar_borders
        crossing = borders.enter(index, (args, kwargs), is_outer=True)
        if crossing is None:
            return super().__call__(*args, **kwargs)
        args, kwargs = crossing.given
        output = super().__call__(*args, **kwargs, **{_SHARE: crossing.share})
        return borders.leave(index, crossing, output, is_outer=True)

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        borders, index = self._megapar_borders
        if (share := kwargs.pop(_SHARE, None)) is not None:
            return borders.run(index, share, super().forward, (args, kwargs))
        crossing = borders.enter(index, (args, kwargs), is_outer=False)
        if crossing is None:
            return super().forward(*args, **kwargs)
        output = borders.run(index, crossing.share, super().forward, crossing.given)
        return borders.leave(index, crossing, output, is_outer=False)


def _call(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)
