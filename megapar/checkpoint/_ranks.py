"""Steps that the ranks of a group take together, so that all succeed or all raise."""

import pickle
import secrets
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist

from megapar import monitor
from megapar.checkpoint._errors import explain
from megapar.checkpoint._format import Alone
from megapar.distributed.gloo import open_gloo
from megapar.errors import CheckpointError

AnyGroup: TypeAlias = "dist.ProcessGroup | Alone | None"

_Report = TypeVar("_Report")
_Decision = TypeVar("_Decision")


class RankLostError(CheckpointError):
    """A rank died or stalled, so the others cannot agree on anything with it."""


def group_of(group: AnyGroup) -> dist.ProcessGroup | None:
    """Return the process group meant, or None for this process alone."""
    if isinstance(group, Alone):
        return None
    return dist.group.WORLD if group is None else group


def device_for(group: dist.ProcessGroup, on_device: bool) -> torch.device:
    """Return where the group exchanges. It is of one kind on all ranks, whatever they hold."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or backends.get(accelerator.type, "gloo") == "gloo":
        return torch.device("cpu")
    if "cpu" in backends and not on_device:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def require_same(settings: Sequence[Mapping[str, object]]) -> None:
    """Refuse settings that would lead the ranks, which gave them in order, to different steps."""
    for rank, each in enumerate(settings):
        for name, value in each.items():
            if value != settings[0][name]:
                raise CheckpointError(
                    f"{name} must be the same on all ranks, but is {settings[0][name]!r} on the "
                    f"group's rank 0 and {value!r} on its rank {rank}"
                )


class Ranks:
    """A process group, or this process alone. `action` opens the message of every error."""

    def __init__(self, group: AnyGroup, action: str) -> None:
        self.group, self.action = group_of(group), action
        self.rank = 0 if self.group is None else dist.get_rank(self.group)
        if self.rank < 0:
            raise CheckpointError(f"{action}: this rank is not a member of the given group")
        self.size = 1 if self.group is None else dist.get_world_size(self.group)
        self.world_rank = 0 if self.group is None else dist.get_rank()

    def step(
        self, work: Callable[[], _Report], decide: Callable[[list[_Report]], _Decision]
    ) -> _Decision:
        """Collective: run `work` everywhere, and return what rank 0 decides from the results.

        If either fails, every rank raises the error of the lowest rank that failed.
        """
        return self._conclude(*self._attempt(work, name_rank=self.size > 1), decide)

    def together(
        self, work: Callable[[], _Report], settings: Mapping[str, object] | None = None
    ) -> _Report:
        """Collective: return this rank's result of `work`, if it succeeds on every rank.

        They must also have the same `settings`. Unless something is wrong, this is one all-reduce.
        """
        result, cause = self._attempt(work, name_rank=self.size > 1)
        error = result if isinstance(result, CheckpointError) else None
        digest = zlib.crc32(repr(settings).encode())
        failed, highest, lowest = self._maxima([error is not None, digest, -digest])
        if failed or highest != -lowest:
            self._conclude(error or settings or {}, cause, require_same)
        return result

    def announce(self, decide: Callable[[], _Decision]) -> _Decision:
        """Collective: return what rank 0 decides once all have come, or raise its failure."""
        self._maxima([0])
        decision, cause = self._attempt(decide, name_rank=False) if self.rank == 0 else (None, None)
        return self._spread(decision, cause)

    def _conclude(
        self, report: object, cause: Exception | None, decide: Callable[[list[Any]], _Decision]
    ) -> _Decision:
        reports = self._gather(report)
        decision: Any = None
        if self.rank == 0:
            decision = next((each for each in reports if isinstance(each, CheckpointError)), None)
            if decision is None:
                decision, cause = self._attempt(lambda: decide(reports), name_rank=False)
        return self._spread(decision, cause)

    def _spread(self, decision: object, cause: Exception | None) -> Any:
        decision = self._broadcast(decision)
        if isinstance(decision, CheckpointError):
            raise decision from cause
        return decision

    def _maxima(self, numbers: list[int]) -> list[int]:
        if self.group is None or self.size == 1:
            return numbers
        tensor = torch.tensor(numbers, dtype=torch.int64, device=device_for(self.group, False))
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
        return tensor.tolist()

    def _attempt(self, work: Callable[[], Any], *, name_rank: bool) -> tuple[Any, Exception | None]:
        try:
            return work(), None
        except Exception as error:
            where = f" on rank {self.world_rank}" if name_rank else ""
            cause = None if isinstance(error, CheckpointError) else error
            return explain(self.action + where, error), cause

    def _gather(self, report: object) -> list[Any]:
        if self.size == 1:
            return [report]
        reports = [None] * self.size if self.rank == 0 else None
        dist.gather_object(report, reports, group=self.group, group_dst=0)
        return reports or []

    def _broadcast(self, decision: object) -> Any:
        carrier = [decision]
        if self.size > 1:
            dist.broadcast_object_list(carrier, group=self.group, group_src=0)
        return carrier[0]


class Backchannel:
    """The ranks of a group, connected a second time so that a background thread can take steps.

    Training's collectives are issued in an order that the thread cannot know, so it cannot use
    their group. torch is not told of this one, which may therefore outlive it. Making it is
    collective.
    """

    def __init__(self, ranks: Ranks, timeout: timedelta) -> None:
        self.rank, self.size, self.world_rank = ranks.rank, ranks.size, ranks.world_rank
        self._timeout = timeout
        self._gloo: Any = None
        if ranks.group is None or ranks.size == 1:
            return
        self._names = dist.get_process_group_ranks(ranks.group)
        token = ranks.announce(lambda: secrets.token_hex(8))
        store = dist.PrefixStore(f"megapar-checkpoint/{token}", ranks.group.get_group_store())
        self._gloo = open_gloo(store, self.rank, self.size, timeout)

    def close(self) -> None:
        """Hang up, which releases any rank that still waits for this one."""
        self._gloo = None

    def send(self, value: object, peer: int) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        self._move("send", torch.tensor([len(data)], device="cpu"), peer)
        self._move("send", data, peer)

    def receive(self, peer: int) -> Any:
        nbytes = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._move("recv", nbytes, peer)
        data = bytearray(int(nbytes))
        self._move("recv", torch.frombuffer(data, dtype=torch.uint8), peer)
        return pickle.loads(data)

    @monitor.waiting("{direction} for a checkpoint in the background")
    def _move(self, direction: str, tensor: torch.Tensor, peer: int) -> None:
        try:
            getattr(self._gloo, direction)([tensor], peer, 0).wait(self._timeout)
        except RuntimeError as error:
            raise RankLostError(
                f"rank {self._names[peer]} died, or was silent for "
                f"{self._timeout.total_seconds():g} s"
            ) from error


class BackgroundRanks(Ranks):
    """Only `step`, over a `Backchannel`. Rank 0 tells the others of a rank that is lost."""

    def __init__(self, channel: Backchannel, action: str) -> None:
        self.group, self.action, self._channel = None, action, channel
        self.rank, self.size, self.world_rank = channel.rank, channel.size, channel.world_rank

    def _gather(self, report: object) -> list[Any]:
        if self.rank == 0:
            return [report, *map(self._receive, range(1, self.size))]
        with suppress(RankLostError):  # The answer will then fail too.
            self._channel.send(report, 0)
        return []

    def _broadcast(self, decision: object) -> Any:
        if self.rank:
            return self._receive(0)
        for peer in range(1, self.size):
            with suppress(RankLostError):
                self._channel.send(decision, peer)
        return decision

    def _receive(self, peer: int) -> Any:
        try:
            return self._channel.receive(peer)
        except RankLostError as error:
            return explain(self.action, error)
