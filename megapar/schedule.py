"""The order in which each pipeline rank computes, sends and receives.

A rank's list is made without the others'. Together the lists cannot deadlock, even where each
transfer blocks until its peer reaches the other half of it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megapar._core import schedule as _core
from megapar.errors import ConfigError, suggestion
from megapar.topology import _integer

__all__ = ["Schedule"]

_LETTERS: dict[int, str] = {_core.FORWARD: "F", _core.BACKWARD: "B"}


@dataclass(frozen=True)
class Schedule:
    """One step of a pipeline of `ranks` ranks, over any number of microbatches.

    - "1f1b" trains. Rank r holds the activations of at most `ranks - r` microbatches.
    - "forward-only" evaluates.

    Both give each rank one stage, so `chunks` is 1 and `group_size` is None.
    """

    name: str
    ranks: int
    microbatches: int
    chunks: int = 1
    group_size: int | None = None

    def __post_init__(self) -> None:
        names = _core.names()
        if self.name not in names:
            raise ConfigError(
                f"There is no schedule {self.name!r}. Use one of {list(names)}."
                + suggestion(str(self.name).lower(), names)
            )
        for size in "ranks", "microbatches", "chunks":
            object.__setattr__(self, size, _integer(size, getattr(self, size)))
        _core.stage(self._plan, 0, 0)  # Raises unless the sizes suit the schedule.
        if self.group_size is not None:
            raise ConfigError(
                f"group_size={self.group_size!r} must be None, because the {self.name!r} schedule "
                "has no chunks to switch between after a group of microbatches."
            )

    def order(self, rank: int) -> list[str]:
        """Return the passes of `rank`: "B1.3" is the backward of its chunk 1 on microbatch 3."""
        return [
            f"{_LETTERS[kind]}{chunk}.{microbatch}"
            for kind, chunk, microbatch, _ in self._actions(rank).tolist()
            if kind in _LETTERS
        ]

    def stage(self, rank: int, chunk: int) -> int:
        """Return the position in the model of that chunk of `rank`."""
        return _core.stage(self._plan, _integer("rank", rank), _integer("chunk", chunk))

    def _actions(self, rank: int) -> NDArray[np.int64]:
        """Return the rank's passes and transfers, as rows of (kind, chunk, microbatch, peer)."""
        return _core.actions(self._plan, _integer("rank", rank))

    def _run(self, rank: int, handlers: Sequence[Callable[[int, int, int], object]]) -> None:
        """Call `handlers[kind](chunk, microbatch, peer)` for each action; a pass has peer -1."""
        _core.run(self._actions(rank), handlers)

    @property
    def _plan(self) -> "_core._Plan":
        return self.name, self.ranks, self.microbatches, self.chunks
