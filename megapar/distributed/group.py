"""One process group, with the collectives that the rooms above need of it."""

import zlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from megapar.distributed.nccl_backend import NcclGroup
from megapar.facts import Facts, difference

T = TypeVar("T")

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Group:
    """A process group. Every member must make each call; in a group of one they cost nothing."""

    def __init__(
        self,
        ranks: Sequence[int],
        backend: str,
        timeout: timedelta,
        options: Any = None,
        name: str | None = None,
    ) -> None:
        self.ranks, self._backend = list(ranks), backend
        self.size = len(self.ranks)
        self.index = self.ranks.index(dist.get_rank())
        self.raw = cast(
            dist.ProcessGroup,
            dist.new_group(
                self.ranks,
                timeout,
                backend,
                options,
                use_local_synchronization=True,
                group_desc=name,
            ),
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "This model cannot be pickled, because it uses the job's process groups: it is divided "
            "among ranks, or has a metric or a gather that needs them while it trains. Save a "
            "checkpoint, or what strategy.full_state_dict() returns when all ranks call it."
        )

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """Reduce `tensor` in place, and return it."""
        if self.size > 1:
            dist.all_reduce(tensor, op, self.raw)
        return tensor

    def share_of(self, flat: Tensor) -> Tensor:
        """Return this member's part of `flat`, which has one equal part for each."""
        length = flat.numel() // self.size
        return flat[self.index * length : (self.index + 1) * length]

    def reduce(self, flat: Tensor, averages: bool, asynchronous: bool = False) -> dist.Work | None:
        """Like `all_reduce`, for gradients. Return the work to wait for, if there is any."""
        if self.size == 1:
            return None
        return dist.all_reduce(flat, self._sum_or_mean(flat, averages), self.raw, asynchronous)

    def reduce_scatter(
        self,
        flat: Tensor,
        averages: bool = False,
        asynchronous: bool = False,
        share: Tensor | None = None,
    ) -> dist.Work | None:
        """Leave the sum or mean in `share`, by default `share_of(flat)`, and junk in the rest."""
        if self.size == 1:
            assert share is None
            return None
        share = self.share_of(flat) if share is None else share
        op = self._sum_or_mean(flat, averages)
        return _reduce_scatter(share, flat, op, self.raw, asynchronous)

    def all_gather(
        self, flat: Tensor, share: Tensor | None = None, asynchronous: bool = False
    ) -> dist.Work | None:
        """Fill `flat` with every member's `share`, by default its `share_of(flat)`."""
        if self.size == 1:
            assert share is None
            return None
        share = self.share_of(flat) if share is None else share
        return _all_gather(flat, share, self.raw, asynchronous)

    def all_to_all(
        self,
        received: Tensor,
        sent: Tensor,
        received_rows: list[int] | None = None,
        sent_rows: list[int] | None = None,
        asynchronous: bool = False,
    ) -> dist.Work | None:
        """Trade a run of rows with each member: by default, runs of one length."""
        rows = received_rows, sent_rows
        return dist.all_to_all_single(received, sent, *rows, self.raw, asynchronous)

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """Fill `tensor` from the member with index `source`, and return it."""
        if self.size > 1:
            dist.broadcast(tensor, self.ranks[source], self.raw)
        return tensor

    def broadcast_object(self, value: T, source: int = 0) -> T:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, self.ranks[source], self.raw)
        return box[0]

    def all_gather_objects(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.raw)
        return values

    def gather_objects(self, value: T) -> list[T]:
        """Return every member's value on the first member, and [] on the others."""
        values = [value] * self.size if self.index == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None, self.ranks[0], self.raw)
        return values

    def highest(self, number: int) -> int:
        """Return the highest `number` of any member. For host groups."""
        if self.size == 1:
            return number
        return int(self.all_reduce(torch.tensor([number], device="cpu"), dist.ReduceOp.MAX))

    def any(self, flag: bool) -> bool:
        """Whether `flag` holds on some member. For host groups."""
        return bool(self.highest(int(flag)))

    def agrees_on(self, number: int) -> bool:
        """Whether all members have the same `number`. For host groups."""
        if self.size == 1:
            return True
        bounds = torch.tensor([number, -number], device="cpu")
        highest, lowest = self.all_reduce(bounds, dist.ReduceOp.MAX).tolist()
        return bool(highest == -lowest)

    def disagreement(self, subject: str, facts: Facts) -> str | None:
        """Return to every member how some member's `facts` differ, if they do. For host groups."""
        if self.agrees_on(zlib.crc32(repr(facts).encode())):
            return None
        first, rank = self.broadcast_object(facts), self.ranks[self.index]
        found = self.all_gather_objects(difference(subject, first, facts, rank, self.ranks[0]))
        return next(filter(None, found), f"The ranks disagree on the order of their {subject}.")

    def exchange(self, sent: Tensor, target: int, received: Tensor, source: int) -> list[dist.Work]:
        """Start a send and a receive as one: under NCCL, a send alone waits for its receive."""
        if isinstance(self.raw, NcclGroup):
            return [self.raw.exchange(sent, target, received, source)]
        send = dist.P2POp(dist.isend, sent, group=self.raw, group_peer=target)
        receive = dist.P2POp(dist.irecv, received, group=self.raw, group_peer=source)
        return dist.batch_isend_irecv([send, receive])

    def routes_to(self, peer: int) -> list[dist.ProcessGroup]:
        """Return the groups on which to send `peer` a message that it receives on `raw`."""
        return [self.raw]

    def _sum_or_mean(self, flat: Tensor, averages: bool) -> Any:
        if averages and self._backend == "gloo":  # It has no mean.
            flat.div_(self.size)
            return dist.ReduceOp.SUM
        return dist.ReduceOp.AVG if averages else dist.ReduceOp.SUM


class Forked(Group):
    """A group along pipelines that share their encoder ranks, which are the first `shared`.

    Those make each call in all their `branches`, and keep the result of the first. All branches
    hold the same activations, so each is sent the encoder's, and only one that `leads` answers.
    """

    def __init__(self, branches: list[Group], shared: int, leads: bool) -> None:
        vars(self).update(vars(branches[0]))
        self._others, self._shared, self._leads = branches[1:], shared, leads

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        for other in self._others:
            other.all_reduce(tensor.clone(), op)
        return super().all_reduce(tensor, op)

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        for other in self._others:
            other.broadcast(tensor, source)
        return super().broadcast(tensor, source)

    def broadcast_object(self, value: T, source: int = 0) -> T:
        for other in self._others:
            other.broadcast_object(value, source)
        return super().broadcast_object(value, source)

    def all_gather_objects(self, value: T) -> list[T]:
        for other in self._others:
            other.all_gather_objects(value)
        return super().all_gather_objects(value)

    def gather_objects(self, value: T) -> list[T]:
        for other in self._others:
            other.gather_objects(value)
        return super().gather_objects(value)

    def routes_to(self, peer: int) -> list[dist.ProcessGroup]:
        if peer < self._shared:
            return [self.raw] if self._leads else []
        return [self.raw, *(other.raw for other in self._others)]
