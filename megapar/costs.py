"""What a pipeline's passes cost, and what the simulator makes of a schedule at those costs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from megapar.errors import ConfigError

__all__ = ["Costs", "Simulation"]

_LARGEST = 1e100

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


def _amounts(name: str, value: object, *, signed: bool = False) -> float | tuple[float, ...]:
    """Return a number as a float, and a sequence of numbers as a tuple of floats."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    is_sequence = isinstance(plain, Sequence) and not isinstance(plain, str | bytes)
    numbers = []
    for item in plain if is_sequence else [plain]:  # type: ignore[union-attr]
        if isinstance(item, bool) or not isinstance(item, Real):
            raise ConfigError(f"{name}={value!r} must be a number or a sequence of numbers.")
        if not abs(item) <= _LARGEST:  # type: ignore[operator]
            raise ConfigError(f"{name}={value!r} must be finite, and at most {_LARGEST:g}.")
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
