"""The gradients of one bucket, and their way from every replica to the rank that owns them.

A *resident* bucket has whole gradients, which add up over a step and are reduced once. A
*transient* one has memory only for its unit's part of a backward pass. It is then reduced into the
owned part at once, or parked in host memory until the step's last pass.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import Work

from megapar import cuda, monitor
from megapar.gradients import Sink
from megapar.placement import Placement
from megapar.sharding.bucket import Bucket
from megapar.sharding.memory import Lender, hollow
from megapar.sharding.settings import Sharding


class GradientBucket:
    def __init__(
        self,
        bucket: Bucket,
        trained: set[Placement],
        chunk: int | None,
        is_transient: bool,
        sharding: Sharding,
        sink: Sink,
    ) -> None:
        self.bucket, self.chunk, self.is_transient = bucket, chunk, is_transient
        self.is_parked = False
        self.is_reduced = False  # For a resident one: in this step, or on its way.
        self.is_empty = is_transient  # For a transient one: `owned` has no term of this step yet.
        self._sharding = sharding
        dtype, device = torch.promote_types(bucket.kept.dtype, torch.float32), bucket.kept.device
        self._wire = dtype if sharding.reduces_in_fp32 else bucket.kept.dtype
        self._whole = hollow(bucket.length, dtype, device)
        self._host: Tensor | None = None
        self._hook = None if bucket.records[0].is_expert else sharding.comm_hook
        if self._hook is not None:
            self._hook.add(bucket)
        self.slots = {
            record: sink.attach(record, view, sharding.rounding, is_transient)
            for record, view in zip(bucket.records, bucket.views_of(self._whole), strict=True)
            if record in trained
        }
        for slot in self.slots.values():
            slot.is_fleeting = bucket.is_sharded
        self.owned = bucket.owned_part(self._whole)
        if is_transient:
            self.owned = torch.zeros_like(self.owned)
            self._whole.untyped_storage().resize_(0)
        else:
            self._whole.zero_()

    @property
    def is_urgent(self) -> bool:
        """Whether something besides the step waits for the first collective of its reduction."""
        return self.is_transient or sum(group.size > 1 for group in self.bucket.tiers) > 1

    def open(self, lender: Lender) -> None:
        lender.lend(self._whole)
        if self.is_parked:
            assert self._host is not None
            self._whole.copy_(self._host, non_blocking=True)
        for slot in self.slots.values():
            slot.is_open, slot.is_blank = True, not self.is_parked
        self.is_parked = False

    def collect(self) -> None:
        for slot in self.slots.values():
            slot.collect(slot.parameter)

    def close(self) -> None:
        for slot in self.slots.values():
            slot.settle()
            slot.is_open = False

    def park(self, lender: Lender) -> None:
        if self._host is None:
            pinned = not self._whole.is_cpu
            self._host = torch.empty_like(self._whole, device="cpu", pin_memory=pinned)
        self._host.copy_(self._whole, non_blocking=True)
        self.is_parked = True
        lender.take_back(self._whole)

    def reduction(self, lender: Lender, asynchronous: bool) -> Iterator[Work | None]:
        """Start one collective at a time. The caller waits for each before it asks for the next."""
        near, far, copies = self.bucket.tiers
        averages, self.is_reduced = self._sharding.averages, True
        flat = self._whole
        if flat.dtype != self._wire:
            flat = cuda.copy(flat, torch.empty_like(flat, dtype=self._wire))
        is_first, self.is_empty = self.is_empty and flat.dtype == self.owned.dtype, False
        for group in (near, far):
            if group.size > 1:
                share = group.share_of(flat)
                if is_first and len(share) == len(self.owned):
                    share = self.owned  # Which saves adding it to zeros.
                yield group.reduce_scatter(flat, averages, asynchronous, share)
                flat = share
        if self.is_transient:
            if flat is not self.owned:
                cuda.copy(flat, self.owned, adds=True)
            lender.take_back(self._whole)
            return
        if self._hook is not None:
            yield self._hook.start(self.bucket, flat, asynchronous)
        elif copies.size > 1:
            yield copies.reduce(flat, averages, asynchronous)
        if flat.dtype != self.owned.dtype:
            cuda.copy(flat, self.owned)
        start = int(self.owned.storage_offset())
        self._whole[:start].zero_()
        self._whole[start + len(self.owned) :].zero_()

    def reopen(self) -> None:
        """Turn a resident bucket's reduced gradient back into a term that more can be added to."""
        near, far, copies = self.bucket.tiers
        self.owned.mul_(near.size * far.size if self._sharding.averages else 1 / copies.size)
        self.is_reduced = False

    def discard(self, record: Placement) -> None:
        if segment := self.bucket.owned_segments.get(record):
            self.owned[segment.span].zero_()
        buffer = self.slots[record].buffer
        if not self.is_transient:
            buffer.zero_()
        elif self._host is not None and self.is_parked:
            if not buffer.is_cpu:
                torch.accelerator.synchronize(buffer.device)  # It may still be on its way there.
            self._host.narrow(0, buffer.storage_offset(), buffer.numel()).zero_()


class _Flight(NamedTuple):
    gradients: GradientBucket
    rest: Iterator[Work | None]
    work: Work


class Reductions:
    """Those in flight. They move on only when told to, so all replicas keep one order."""

    def __init__(self, lender: Lender) -> None:
        self._lender = lender
        self._flights: list[_Flight] = []

    def start(self, gradients: GradientBucket, asynchronous: bool) -> None:
        self._advance(only_urgent=True)
        self._continue(gradients, gradients.reduction(self._lender, asynchronous))

    def finish(self, gradients: GradientBucket | None = None) -> None:
        """Complete the reduction of `gradients`, or all."""
        while any(gradients in (None, flight.gradients) for flight in self._flights):
            self._advance(only_urgent=gradients is not None)

    @monitor.waiting("the reduction of gradients on group dp")
    def _advance(self, only_urgent: bool) -> None:
        flights, self._flights = self._flights, []
        for flight in flights:
            if only_urgent and not flight.gradients.is_urgent:
                self._flights.append(flight)
            else:
                flight.work.wait()
                self._continue(flight.gradients, flight.rest)

    def _continue(self, gradients: GradientBucket, rest: Iterator[Work | None]) -> None:
        if (work := next((work for work in rest if work is not None), None)) is not None:
            self._flights.append(_Flight(gradients, rest, work))
