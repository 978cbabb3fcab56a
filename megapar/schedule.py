"""The order in which each pipeline rank computes, sends and receives.

No schedule runs before the verifier has proved that it cannot deadlock, even where each transfer
blocks until its peer reaches the other half of it. Nothing here communicates: every rank works out
the same schedule by itself.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megapar._core import schedule as _core
from megapar.costs import _MEM_B, Costs, Simulation, _memory_limits
from megapar.errors import ConfigError, suggestion
from megapar.topology import _integer

__all__ = ["Costs", "Schedule", "Simulation"]

_GENERATORS = _core.generators()
_KINDS = {"F": _core.FORWARD, "B": _core.BACKWARD, "W": _core.WEIGHT}
_LETTERS = {kind: letter for letter, kind in _KINDS.items()}
_WHOLE, _SPLIT = 2, 3  # The passes of a stage over a microbatch, by what becomes of its backward.
_PASS = re.compile(r"([FBW])([0-9]{1,9})\.([0-9]{1,9})")
_RECORD = np.dtype({
    "names": ["rank", "kind", "chunk", "microbatch", "start", "end"],
    "formats": [np.int64, "U1", np.int64, np.int64, np.float64, np.float64],
})  # fmt: skip

# What transfers are ordered for where nothing is measured. With equal passes and free transfers,
# ends that are far apart in practice would tie, and a send could queue behind a late receive.
_TYPICAL = Costs(f=1, b=1, w=0.75, comm=1 / 32)

_Table = NDArray[np.int64]


@dataclass(frozen=True, init=False)
class Schedule:
    """One step of a pipeline of `ranks` ranks, over any number of microbatches.

    `name` is "gpipe", "1f1b", "interleaved", "zero-bubble", "zbv", "dualpipev" or "forward-only".
    Each rank holds `chunks` stages: by default 2 for "zbv" and "dualpipev", and otherwise 1. With
    `placement="loop"` each chunk visits the ranks in order; with "v" the second of two comes back,
    so that rank 0 has the last stage. In "interleaved" and "zero-bubble", a chunk runs `group_size`
    microbatches, by default `ranks`, before the next chunk's turn.
    """

    name: str
    ranks: int
    microbatches: int
    chunks: int
    group_size: int | None
    placement: str
    _phases: int = field(init=False, repr=False)  # How many of F, B and W there are.
    _passes: bytes = field(init=False, repr=False)  # `_orders`, in a form that compares and hashes.
    _costs: Costs = field(init=False, repr=False)  # What the transfers are timed for.
    _limits: tuple[float, ...] | None = field(init=False, repr=False)  # If searched.

    def __init__(
        self,
        name: str,
        ranks: int,
        microbatches: int,
        chunks: int | None = None,
        group_size: int | None = None,
        *,
        placement: str | None = None,
    ) -> None:
        if not isinstance(name, str) or name not in _GENERATORS:
            raise ConfigError(
                f"There is no schedule {name!r}. Use one of {list(_GENERATORS)}."
                + suggestion(str(name).lower(), _GENERATORS)
            )
        chunks, placement = _layout(name, chunks, placement)
        phases, _, _, grouped = _GENERATORS[name]
        if group_size is not None and not grouped:
            raise ConfigError(
                f"group_size={group_size!r} must be None, because the {name!r} schedule does not "
                "switch chunks after a group of microbatches. 'interleaved' does."
            )
        if group_size is not None:
            group_size = _integer("group_size", group_size)
        pipeline = _pipeline(ranks, microbatches, chunks, placement, phases)
        orders = _core.generate(name, pipeline, pipeline[0] if group_size is None else group_size)
        self._fill(name, pipeline, orders, group_size=group_size)

    @classmethod
    def from_orders(cls, orders: Iterable[Iterable[str]], placement: str = "loop") -> "Schedule":
        """Return the schedule, named "custom", in which each rank runs its list of `orders`.

        The lists are as `order` gives them. Either every backward pass has a weight pass or none
        has. The error names a pass that is missing or repeated, or passes that wait in a cycle.
        """
        lists = [_parse(order, rank) for rank, order in enumerate(_items("orders", orders))]
        table = np.array([each for order in lists for each in order], dtype=np.int64)
        if not len(table):
            raise ConfigError("orders has no passes. Give each rank a list like ['F0.0', 'B0.0'].")
        kind, chunk, microbatch = table.max(axis=0).tolist()
        phases = list(_LETTERS).index(kind) + 1
        pipeline = _pipeline(len(lists), microbatch + 1, chunk + 1, placement, phases)
        _core.verify_orders(pipeline, table, np.cumsum([0, *map(len, lists)]))
        return cls.__new__(cls)._fill("custom", pipeline, table)

    @classmethod
    def search(
        cls,
        ranks: int,
        microbatches: int,
        costs: Costs | None = None,
        memory_limit: float | Sequence[float] | None = None,
        chunks: int = 1,
        *,
        placement: str | None = None,
    ) -> "Schedule":
        """Return the fastest schedule found, named "searched", that keeps within `memory_limit`.

        The limit is one for all ranks or one for each, and by default the most that 1F1B needs on
        any rank. Two chunks lie in a V unless `placement` is "loop". The result is never slower
        than a named schedule that fits, and is the same wherever the arguments are.
        """
        if placement is None:
            placement = "v" if _integer("chunks", chunks) == 2 else "loop"
        split = _pipeline(ranks, microbatches, chunks, placement, _SPLIT)
        ranks, microbatches, chunks, is_v, _ = split
        costs = _checked(costs)
        table = costs._table(ranks, chunks)
        stages = [[_core.stage(split, r, chunk) for chunk in range(chunks)] for r in range(ranks)]
        limits = _memory_limits(memory_limit, table, stages, microbatches)
        pipelines = [split]
        if table[:, _MEM_B].max() > 0:  # Splitting takes memory that could hold microbatches.
            pipelines.append((ranks, microbatches, chunks, is_v, _WHOLE))
        found = {each: _core.search(each, table, limits) for each in pipelines}
        best = min(found, key=lambda each: found[each][0])
        makespan, orders = found[best]
        assert np.isfinite(makespan), "one microbatch at a time fits these limits"
        return cls.__new__(cls)._fill("searched", best, orders, _costs=costs, _limits=limits)

    @property
    def splits_backward(self) -> bool:
        """Whether the weights' gradients have passes of their own."""
        return self._phases == _SPLIT

    def order(self, rank: int) -> list[str]:
        """Return the passes of `rank`: "B1.3" is the backward of its chunk 1 on microbatch 3."""
        self.stage(rank, 0)  # Raises unless there is such a rank.
        return [
            f"{_LETTERS[kind]}{chunk}.{microbatch}"
            for kind, chunk, microbatch in self._orders_by_rank[rank].tolist()
        ]

    def stage(self, rank: int, chunk: int) -> int:
        """Return the position in the model of that chunk of `rank`."""
        return _core.stage(self._pipeline, _integer("rank", rank), _integer("chunk", chunk))

    def simulate(self, costs: Costs | None = None) -> Simulation:
        """Time a step in which each pass starts once its rank is free and its input is there."""
        table = _checked(costs)._table(self.ranks, self.chunks)
        times, peaks = _core.simulate(self._pipeline, self._orders, table)
        passes = np.empty(len(times), _RECORD)
        passes["rank"] = np.arange(self.ranks).repeat(len(times) // self.ranks)
        kinds, passes["chunk"], passes["microbatch"] = self._orders.T
        passes["kind"] = np.array(list(_KINDS))[np.searchsorted(list(_LETTERS), kinds)]
        passes["start"], passes["end"] = times.T
        makespan = float(times.max(initial=0.0))
        busy = float(np.diff(times).sum()) / self.ranks
        bubble = max(1 - busy / makespan, 0.0) if makespan else 0.0
        return Simulation(makespan, bubble, float(peaks.max()), tuple(peaks.tolist()), passes)

    def _resized(self, microbatches: int) -> "Schedule":
        """Return the same kind of schedule for another number of microbatches."""
        if microbatches == self.microbatches:
            return self
        if self.name in _GENERATORS:
            sizes = self.ranks, microbatches, self.chunks, self.group_size
            return Schedule(self.name, *sizes, placement=self.placement)
        if self._limits is not None:
            problem = self.ranks, microbatches, self._costs, self._limits, self.chunks
            return Schedule.search(*problem, placement=self.placement)
        pipeline = _pipeline(self.ranks, microbatches, self.chunks, self.placement, self._phases)
        firsts = np.arange(0, microbatches, self.microbatches)
        orders = np.repeat(self._orders_by_rank[:, None], len(firsts), axis=1)
        orders[..., 2] += firsts[:, None]
        kept = orders[orders[..., 2] < microbatches]
        return Schedule.__new__(Schedule)._fill(self.name, pipeline, kept)

    def _actions(self, rank: int) -> _Table:
        """Return the rank's passes and transfers, as rows of (kind, chunk, microbatch, peer)."""
        self.stage(rank, 0)
        return self._lists[rank]

    def _run(self, rank: int, handlers: Sequence[Callable[[int, int, int], object]]) -> None:
        """Call `handlers[kind](chunk, microbatch, peer)` for each action; a pass has peer -1."""
        _core.run(self._actions(rank), handlers)

    @cached_property
    def _lists(self) -> list[_Table]:
        """Every rank's actions, verified. Made on first use, since most schedules never run."""
        costs = self._costs._table(self.ranks, self.chunks)
        actions, starts = _core.lower(self._pipeline, self._orders, costs)
        _core.verify_actions(self._pipeline, actions, starts)
        actions.flags.writeable = False
        return np.split(actions, starts[1:-1])

    @property
    def _orders(self) -> _Table:
        """Rows of (kind, chunk, microbatch), one rank's after another's."""
        return np.frombuffer(self._passes, np.int64).reshape(-1, 3)

    @property
    def _orders_by_rank(self) -> _Table:
        return self._orders.reshape(self.ranks, len(self._orders) // self.ranks, 3)

    @property
    def _pipeline(self) -> "_core._Pipeline":
        return self.ranks, self.microbatches, self.chunks, self.placement == "v", self._phases

    def _fill(
        self, name: str, pipeline: "_core._Pipeline", orders: _Table, **others: object
    ) -> "Schedule":
        ranks, microbatches, chunks, is_v, phases = pipeline
        vars(self).update(
            name=name,
            ranks=ranks,
            microbatches=microbatches,
            chunks=chunks,
            group_size=None,
            placement="v" if is_v else "loop",
            _phases=phases,
            _passes=orders.tobytes(),
            _costs=_TYPICAL,
            _limits=None,
        )
        vars(self).update(others)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the actions, so that whoever runs a copy verifies it."""
        return {key: value for key, value in vars(self).items() if key != "_lists"}


def _layout(name: str, chunks: int | None, placement: str | None) -> tuple[int, str]:
    """Return the chunks and placement of a named schedule, with its own in place of None."""
    _, own_chunks, own_placement, _ = _GENERATORS[name]
    placement = (own_placement or "loop") if placement is None else placement
    if own_placement and placement != own_placement:
        raise ConfigError(
            f"placement={placement!r} must be {own_placement!r} or None, because that is where the "
            f"{name!r} schedule has its stages."
        )
    if chunks is None:
        return (2 if placement == "v" else 1), placement
    if own_chunks and _integer("chunks", chunks) != own_chunks:
        raise ConfigError(
            f"chunks={chunks} must be {own_chunks}, because the {name!r} schedule gives each rank "
            "that many stages. 'interleaved', 'zero-bubble' and 'gpipe' take any number."
        )
    return chunks, placement


def _pipeline(
    ranks: int, microbatches: int, chunks: int, placement: str, phases: int
) -> "_core._Pipeline":
    if placement not in ("loop", "v"):
        raise ConfigError(f"placement={placement!r} must be 'loop' or 'v'.")
    pipeline = (
        _integer("ranks", ranks),
        _integer("microbatches", microbatches),
        _integer("chunks", chunks),
        placement == "v",
        phases,
    )
    _core.stage(pipeline, 0, 0)  # Raises unless the sizes are within the limits.
    return pipeline


def _checked(costs: Costs | None) -> Costs:
    if not isinstance(costs, Costs | None):
        raise ConfigError(f"costs={costs!r} must be a megapar.Costs, such as Costs(f=1, b=1, w=1).")
    return costs or Costs()


def _items(name: str, value: object) -> list[Any]:
    if isinstance(value, str | bytes | dict | set) or not isinstance(value, Iterable):
        raise ConfigError(
            f"{name} must be a list, not {type(value).__name__}. Give each rank a list of passes, "
            "as in [['F0.0', 'B0.0'], ['F0.0', 'B0.0']]."
        )
    return list(value)


def _parse(order: object, rank: int) -> list[tuple[int, int, int]]:
    passes = []
    for index, text in enumerate(_items(f"orders[{rank}]", order)):
        if not (isinstance(text, str) and (match := _PASS.fullmatch(text))):
            raise ConfigError(
                f"orders[{rank}][{index}]={text!r} must be F, B or W, a chunk, a dot and a "
                "microbatch, such as 'B1.3'."
            )
        passes.append((_KINDS[match[1]], int(match[2]), int(match[3])))
    return passes
