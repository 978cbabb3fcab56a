"""What a pipeline's passes cost, and what the simulator makes of a schedule at those costs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from megapar.errors import ConfigError

__all__ = ["Costs", "Simulation"]

_LARGEST = 1e100
_ROUNDING = 1e-13  # Less than the search allows, so that it finds whatever is accepted here.
_MEM_F, _MEM_B, _MEM_W = 4, 5, 6  # Columns of `Costs._table`.

_Cost = float | Sequence[float]


@dataclass(frozen=True)
class Costs:
    """What one microbatch costs, in any unit of time and any unit of memory.

    A number is the cost of a rank's whole share of the model, which its chunks divide evenly, so
    one `Costs` compares schedules of any number of chunks. A sequence has the cost of each of the
    `ranks * chunks` stages, in the model's order, and is not divided.
    """

    f: _Cost = 1.0
    """The time of a forward pass."""
    b: _Cost = 1.0
    """The time to find the input's gradient. A backward pass that is not split takes `b + w`."""
    w: _Cost = 1.0
    """The time to find the weights' gradients."""
    comm: _Cost = 0.0
    """The time of a transfer between ranks, which occupies neither, and is never divided. In a
    sequence, entry s is between stages s and s + 1, and the last stage's may be left out."""
    mem_f: _Cost = 1.0
    """The memory that a forward pass keeps."""
    mem_b: _Cost | None = None
    """The change in memory over the input's pass. None: what `mem_w` leaves to free, or else 0."""
    mem_w: _Cost | None = None
    """The change in memory over the weights' pass. None: it frees all that is left."""

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self)):
            value = getattr(self, name)
            if value is not None or name not in ("mem_b", "mem_w"):
                signed = name in ("mem_b", "mem_w")
                object.__setattr__(self, name, _amounts(name, value, signed=signed))

    def _table(self, ranks: int, chunks: int) -> NDArray[np.float64]:
        """Return a row of (f, b, w, comm, mem_f, mem_b, mem_w) for each stage."""
        columns = {
            each.name: _by_stage(each.name, value, ranks, chunks)
            for each in fields(self)
            if (value := getattr(self, each.name)) is not None
        }
        kept = columns["mem_f"]
        columns.setdefault("mem_b", -kept - columns.get("mem_w", -kept))
        columns.setdefault("mem_w", -kept - columns["mem_b"])
        return np.column_stack([columns[each.name] for each in fields(self)])


@dataclass(frozen=True, eq=False)
class Simulation:
    """One step of a schedule, in the units of its `Costs`."""

    makespan: float
    """The time from the start of the first pass to the end of the last."""
    bubble: float
    """The share of that time that the ranks are idle, on average."""
    peak_memory: float
    """The largest of `peak_memory_by_rank`."""
    peak_memory_by_rank: tuple[float, ...]
    passes: NDArray[np.void] = field(repr=False)
    """A record for each pass, by rank and then by time, with the fields `rank`, `kind` ("F", "B"
    or "W"), `chunk`, `microbatch`, `start` and `end`."""


def _memory_limits(
    memory_limit: _Cost | None,
    table: NDArray[np.float64],
    stages: list[list[int]],
    microbatches: int,
) -> tuple[float, ...]:
    """Return the limit of each rank, which holds `stages[rank]`. Raise if nothing can fit."""
    _check_balance(table)
    ranks, kept = len(stages), table[:, _MEM_F]
    least = kept[stages].sum(axis=1)  # One microbatch at a time, with whole backward passes.
    if memory_limit is None:
        under_1f1b = kept.reshape(ranks, -1).sum(axis=1) * np.arange(ranks, 0, -1).clip(
            0, microbatches
        )
        return (float(max(under_1f1b.max(), least.max())),) * ranks
    given = _amounts("memory_limit", memory_limit, signed=True, largest=np.inf)
    limits = given if isinstance(given, tuple) else (given,) * ranks
    if len(limits) != ranks:
        raise ConfigError(
            f"memory_limit has {len(limits)} values, but ranks={ranks}. Give one value for each "
            "rank, or one number for all."
        )
    if (least * (1 - _ROUNDING) > limits).any():
        enough = [int(x) if x.is_integer() else x for x in least.tolist()]
        raise ConfigError(
            f"No schedule fits memory_limit={memory_limit!r}, because a rank must hold at least "
            f"one microbatch. The least that fits is {enough if limits is given else max(enough)}."
        )
    return limits


def _check_balance(table: NDArray[np.float64]) -> None:
    memory = table[:, _MEM_F:]
    slack = 1e-9 * np.abs(memory).max(axis=1)
    for stage in np.flatnonzero((np.abs(memory.sum(axis=1)) > slack) | (table[:, _MEM_W] > slack)):
        kept, changed, freed = memory[stage].tolist()
        raise ConfigError(
            f"Stage {stage} has mem_f={kept}, mem_b={changed} and mem_w={freed}. To search, these "
            "must add up to 0 and mem_w must not be positive, because a microbatch ends by freeing "
            "all that it took. Leave mem_w out to have it worked out."
        )


def _amounts(
    name: str, value: object, *, signed: bool = False, largest: float = _LARGEST
) -> float | tuple[float, ...]:
    """Return a number as a float, and a sequence of numbers as a tuple of floats."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    is_sequence = isinstance(plain, Sequence) and not isinstance(plain, str | bytes)
    numbers = []
    for item in plain if is_sequence else [plain]:  # type: ignore[union-attr]
        if isinstance(item, bool) or not isinstance(item, Real):
            raise ConfigError(f"{name}={value!r} must be a number or a sequence of numbers.")
        if not abs(item) <= largest:  # type: ignore[operator]
            raise ConfigError(f"{name}={value!r} must be a number no larger than {largest:g}.")
        if item < 0 and not signed:
            raise ConfigError(f"{name}={value!r} must not be negative.")
        numbers.append(float(item))
    return tuple(numbers) if is_sequence else numbers[0]


def _by_stage(name: str, value: _Cost, ranks: int, chunks: int) -> NDArray[np.float64]:
    stages = ranks * chunks
    if not isinstance(value, Sequence):
        return np.full(stages, value if name == "comm" else value / chunks)
    if name == "comm" and len(value) == stages - 1:
        value = [*value, 0.0]
    if len(value) != stages:
        raise ConfigError(
            f"{name} has {len(value)} values, but ranks={ranks} with chunks={chunks} make {stages} "
            "stages. Give one value for each stage, or one number for all."
        )
    return np.array(value, dtype=np.float64)
