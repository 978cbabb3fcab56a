"""`pipeline_schedule="auto"`: measure the first batches, then search for a schedule.

The first batch, which is slow anyway, shows what each pass does to memory, and the next few show
its time. All ranks then search with the same figures, so they find the same schedule.
"""

import math
import statistics
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.distributed import ReduceOp
from torch.utils._python_dispatch import TorchDispatchMode

from megapar.costs import Costs
from megapar.distributed.groups import Groups
from megapar.errors import ConfigError
from megapar.operators import uncompiled
from megapar.pipeline.link import Link, Shape
from megapar.pipeline.options import PipelineOptions
from megapar.schedule import Schedule
from megapar.trees import tensors_in

_TIMED_BATCHES = 3
_HOPS = 4


class Tuner:
    """All ranks must call `after_batch` together."""

    def __init__(self, options: PipelineOptions, groups: Groups, link: Link) -> None:
        self._options, self._groups, self._link = options, groups, link
        self._batches = self._microbatches = 0
        self._spans: defaultdict[tuple[str, int], list[_Span]] = defaultdict(list)
        self._allocations: defaultdict[int, _Allocations] = defaultdict(_Allocations)
        self._held: dict[tuple[str, int], int] = {}  # Bytes after a pass of the first microbatch.

    @contextmanager
    def measuring(self, kind: str, chunk: int, microbatch: int) -> Iterator[None]:
        if self._batches:
            with _Span(self._groups.device) as span:
                yield
            self._spans[kind, chunk].append(span)
        elif microbatch == 0 and kind != "W":
            with uncompiled(), self._allocations[chunk] as allocations:
                yield
            self._held[kind, chunk] = allocations.alive_nbytes()
        else:
            yield

    def after_batch(self, microbatches: int, largest_output: int) -> Schedule | None:
        """Once enough has been seen, return the schedule that was found."""
        self._batches += 1
        self._microbatches = max(self._microbatches, microbatches)
        if self._batches <= _TIMED_BATCHES:
            return None
        hop_s = self._time_hop(self._groups.host_pp.highest(largest_output))
        return self._search(self._agreed_costs(hop_s))

    def _agreed_costs(self, hop_s: float) -> Costs:
        """Return each stage's costs on its slowest replica."""
        dealing, rank = self._options.dealing, self._groups.pp.index
        table = np.zeros((self._groups.pp.size * dealing.chunks, 6))
        for chunk in range(dealing.chunks):
            times = [statistics.median(s.seconds() for s in self._spans[k, chunk]) for k in "FBW"]
            held = [self._held[kind, chunk] for kind in "FB"]
            table[dealing.stage(rank, chunk)] = *times, hop_s, *held
        self._groups.host_world.all_reduce(torch.from_numpy(table), ReduceOp.MAX)
        table[:, -1] -= table[:, -2]
        f, b, w, comm, kept, changed = table.T.tolist()
        return Costs(f=f, b=b, w=w, comm=max(comm), mem_f=kept, mem_b=changed)

    def _search(self, costs: Costs) -> Schedule:
        ranks, microbatches = self._groups.pp.size, self._microbatches
        chunks, multiple = self._options.dealing.chunks, self._options.memory_limit or 1.0
        by_rank = np.reshape(costs.mem_f, (ranks, chunks)).sum(axis=1).tolist()
        of_1f1b = Schedule("1f1b", ranks, microbatches).simulate(Costs(mem_f=by_rank)).peak_memory
        alone = Schedule("gpipe", ranks, 1, chunks, placement=self._options.dealing.placement)
        least = alone.simulate(costs).peak_memory
        if least > multiple * of_1f1b and self._options.memory_limit is not None:
            raise ConfigError(
                f"No schedule fits pipeline_memory_limit={multiple:g}, since one microbatch alone "
                f"holds {least:,.0f} bytes on a rank and 1F1B holds {of_1f1b:,.0f}. The least that "
                f"fits is {math.ceil(least / of_1f1b * 1000) / 1000:g}."
            )
        limit = max(least, multiple * of_1f1b)
        return Schedule.search(
            ranks=ranks, microbatches=microbatches, costs=costs, memory_limit=limit, chunks=chunks
        )

    def _time_hop(self, elements: int) -> float:
        """Bounce a tensor off the next rank, and return the seconds that one way takes."""
        link, device, rank = self._link, self._groups.device, self._groups.pp.index
        ball = torch.zeros(max(elements, 1), device=device)
        shapes, spans = [Shape(ball.shape, ball.dtype)], []
        for _ in range(_HOPS if rank else 0):
            link.send_tensors(link.collect_tensors(link.expect_tensors(shapes, rank - 1)), rank - 1)
        for _ in range(_HOPS if rank + 1 < self._groups.pp.size else 0):
            with _Span(device) as span:
                link.send_tensors([ball], rank + 1)
                link.collect_tensors(link.expect_tensors(shapes, rank + 1))
            spans.append(span)
        link.flush()
        return min((span.seconds() / 2 for span in spans), default=0.0)


class _Span:
    """The time that a device takes for the work in this context. Only `seconds` waits for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[Any] = []

    def __enter__(self) -> "_Span":
        self._mark()
        return self

    def __exit__(self, *_: object) -> None:
        self._mark()

    def seconds(self) -> float:
        start, end = self._marks
        if self._device.type == "cpu":
            return float(end - start)
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def _mark(self) -> None:
        if self._device.type == "cpu":
            self._marks.append(time.perf_counter())
        else:
            self._marks.append(torch.Event(self._device, enable_timing=True))
            self._marks[-1].record()


class _Allocations(TorchDispatchMode):
    """Follows the memory that operators allocate, on any device and whoever keeps it alive."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._storages |= _storages_in(result) - _storages_in((args, kwargs))
        return result

    def alive_nbytes(self) -> int:
        return sum(storage.nbytes() for storage in self._storages)


def _storages_in(tree: Any) -> set[torch.UntypedStorage]:
    return {x.untyped_storage() for x in tensors_in(tree) if x.layout == torch.strided}
