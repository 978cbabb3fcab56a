"""Steps that the ranks of a group take together, so that all succeed or all raise."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from megapar.checkpoint._errors import explain
from megapar.errors import CheckpointError

_Report = TypeVar("_Report")
_Decision = TypeVar("_Decision")


class Ranks:
    """A process group, or this process alone. `action` opens the message of every error."""

    def __init__(self, group: dist.ProcessGroup | None, action: str) -> None:
        self._group, self._action = group, action
        alone = group is None and not dist.is_initialized()
        self.rank = 0 if alone else dist.get_rank(group)
        self.size = 1 if alone else dist.get_world_size(group)
        if self.rank < 0:
            raise CheckpointError(f"{action}: this rank is not a member of the given group")

    def step(
        self, work: Callable[[], _Report], decide: Callable[[list[_Report]], _Decision]
    ) -> _Decision:
        """Collective: run `work` everywhere, and return what rank 0 decides from the results.

        If either fails, every rank raises the error of the lowest rank that failed.
        """
        report, cause = self._attempt(work, name_rank=self.size > 1)
        reports = self._gather(report)
        decision: Any = None
        if self.rank == 0:
            decision = next((each for each in reports if isinstance(each, CheckpointError)), None)
            if decision is None:
                decision, cause = self._attempt(lambda: decide(reports), name_rank=False)
        decision = self._broadcast(decision)
        if isinstance(decision, CheckpointError):
            raise decision from cause
        return decision

    def _attempt(self, work: Callable[[], Any], *, name_rank: bool) -> tuple[Any, Exception | None]:
        try:
            return work(), None
        except Exception as error:
            where = f" on rank {dist.get_rank()}" if name_rank else ""
            cause = None if isinstance(error, CheckpointError) else error
            return explain(self._action + where, error), cause

    def _gather(self, report: object) -> list[Any]:
        if self.size == 1:
            return [report]
        reports = [None] * self.size if self.rank == 0 else None
        dist.gather_object(report, reports, group=self._group, group_dst=0)
        return reports or []

    def _broadcast(self, decision: object) -> Any:
        carrier = [decision]
        if self.size > 1:
            dist.broadcast_object_list(carrier, group=self._group, group_src=0)
        return carrier[0]
