"""Agreeing on who writes, or reads, which piece. Only descriptions travel; C decides."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megapar._core import checkpoint as _core

_TASK = np.dtype([("rank", "i8"), ("nbytes", "i8"), ("doer", "i8")])


class Holdings(NamedTuple):
    """What one rank holds. Ranks of the same `team` share the work for equal boxes."""

    encoded: bytes
    team: int


class Plan(NamedTuple):
    """What every rank is sent: one bit for each piece of each rank, and where its own begin."""

    writes: NDArray[np.uint8]
    firsts: NDArray[np.intp]

    def share_of(self, rank: int) -> list[bool]:
        first, stop = self.firsts[rank : rank + 2]
        bits = np.unpackbits(self.writes[first // 8 : (stop + 7) // 8])
        return list(map(bool, bits[first % 8 :][: stop - first]))


def tasks_of(holdings: Sequence[Holdings], *, must_tile: bool) -> NDArray[Any]:
    """Return the `rank`, `nbytes` and `doer` of every rank's pieces, in order.

    A piece's doer is the position of the equal piece that is written or read, or -1.
    """
    teams = np.array([each.team for each in holdings], np.int64).tobytes()
    return np.frombuffer(
        _core.plan(tuple(each.encoded for each in holdings), teams, must_tile), _TASK
    )


def plan_save(holdings: Sequence[Holdings]) -> Plan:
    tasks = tasks_of(holdings, must_tile=True)
    firsts = np.searchsorted(tasks["rank"], np.arange(len(holdings) + 1))
    return Plan(np.packbits(tasks["doer"] == np.arange(len(tasks))), firsts)


class PlanCache:
    """The last plan. A rank whose pieces have not changed sends nothing, so none can be stale."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._mine: Holdings | None = None
        self._all: list[Holdings] = []  # On rank 0.
        self._share: list[bool] = []

    def report(self, holdings: Holdings) -> Holdings | None:
        is_same, self._mine = holdings == self._mine, holdings
        return None if is_same else holdings

    def decide(self, reports: list[Holdings | None]) -> Plan | None:
        if not any(reports):
            return None
        self._all = [each or self._all[rank] for rank, each in enumerate(reports)]
        return plan_save(self._all)

    def share_of(self, rank: int, plan: Plan | None) -> list[bool]:
        if plan is not None:
            self._share = plan.share_of(rank)
        return self._share
