"""The parameters that one collective moves, end to end in one flat tensor.

A rank *keeps* its part of the bucket over the near group, which is all of it if that has one
member, and *owns* its part of that over the far group: it alone updates those elements. Parts
ignore the borders of parameters. While a bucket is not shown, its parameters are ghosts.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import Work

from megapar import monitor
from megapar._core import shard
from megapar.distributed.groups import Groups
from megapar.errors import ConfigError
from megapar.pipeline.standins import ghost
from megapar.placement import Piece, Placement
from megapar.sharding.memory import Lender, hollow
from megapar.sharding.settings import Sharding, Tiers

_ALIGNMENT = 64  # csrc/shard/shard.h pads a bucket to this many elements for each shard.


class Segment(NamedTuple):
    """The run of one parameter's elements that lies in one part of a bucket."""

    record: Placement
    start: int  # In the local parameter.
    span: slice  # In that part.


class Kind(NamedTuple):
    """What the parameters of a bucket have in common."""

    dtype: str
    stages: tuple[int, ...]  # These two say who else sums their gradients. Such ranks have the
    partial_gradient: bool  # same parameters in this kind, and so cut its buckets alike.
    is_trained: bool
    is_expert: bool
    is_mirrored: bool  # Each tensor-parallel rank has it whole, and they must not drift apart.


def kind_of(record: Placement, mirrors: bool) -> Kind:
    dtype, is_trained = str(record.tensor.dtype), record.tensor.requires_grad
    is_whole = not (record.cuts or record.partial_gradient or record.is_expert)
    sums = record.stages, record.partial_gradient
    return Kind(dtype, *sums, is_trained, record.is_expert, mirrors and is_whole)


def lay_out(
    records: list[Placement], tiers: Mapping[bool, Tiers], sharding: Sharding, groups: Groups
) -> Iterator["Bucket"]:
    """Yield buckets for `records`, without their values, in an order that all ranks share.

    `tiers` are by `is_expert`.
    """
    for is_expert, theirs in tiers.items():
        if alike := [record for record in records if record.is_expert == is_expert]:
            yield from _lay_out(alike, theirs, sharding, groups)


def _lay_out(
    records: list[Placement], tiers: Tiers, sharding: Sharding, groups: Groups
) -> Iterator["Bucket"]:
    mirrors = sharding.checks_replicas_every is not None and groups.tp.size > 1
    by_record = [kind_of(record, mirrors) for record in records]
    kinds = sorted(set(by_record))
    numels = np.array([record.numel for record in records], np.int64)
    numbers = np.array([kinds.index(kind) for kind in by_record], np.int64)
    padded = sharding.bucket_multiple // _ALIGNMENT or 1
    shards = math.lcm(tiers.near.size * tiers.far.size, padded)
    offsets, rows = shard.layout(numels, numbers, shards, sharding.bucket_elements)
    for start, stop, number in rows.tolist():
        inside = np.flatnonzero((offsets >= start) & (offsets < stop) & (numels > 0))
        places = {records[i]: int(offsets[i]) - start for i in inside}
        yield Bucket(places, stop - start, kinds[number], tiers, groups)


class Bucket:
    """The members of its tiers must make the same calls of `publish` and `fetch`."""

    def __init__(
        self, offsets: dict[Placement, int], length: int, kind: Kind, tiers: Tiers, groups: Groups
    ) -> None:
        self.records, self.length, self.kind, self.tiers = list(offsets), length, kind, tiers
        self.is_sharded = tiers.near.size > 1
        self.is_shown, self.may_hide = False, self.is_sharded
        self.is_fetched = not self.is_sharded  # Whole and up to date, once `wait` has returned.
        self._offsets = list(offsets.values())
        self._shapes = [record.local_shape for record in self.records]
        self._parameters = [record.tensor for record in self.records]
        self._versions = [parameter._version for parameter in self._parameters]
        self._pending: Work | None = None
        near, far, _ = tiers
        self._kept_segments = self._segments(near.size, near.index)
        self.owned_segments = self._segments(
            near.size * far.size, near.index * far.size + far.index
        )
        self.kept: Tensor
        self._views: list[Tensor]
        dtype = self._parameters[0].dtype
        self._place(torch.zeros(length // near.size, dtype=dtype, device=groups.device))

    def views_of(self, flat: Tensor) -> list[Tensor]:
        """Return each parameter's place in a tensor that is laid out like the bucket."""
        pairs = zip(self._offsets, self._shapes, strict=True)
        return [flat[at : at + math.prod(shape)].view(shape) for at, shape in pairs]

    def owned_part(self, flat: Tensor) -> Tensor:
        return self.tiers.far.share_of(self.tiers.near.share_of(flat))

    def fill(self, record: Placement, value: Tensor) -> None:
        """Keep this rank's part of `value`, the local tensor, and let the parameter go of it."""
        if segment := self._kept_segments.get(record):
            target = self.kept[segment.span]
            target.copy_(value.reshape(-1)[segment.start : segment.start + len(target)])
        self.is_shown = not self.is_sharded
        stand_ins = self._views if self.is_shown else self._ghosts
        record.tensor.data = stand_ins[self.records.index(record)]

    def pieces(self, record: Placement, only_owned: bool) -> list[Piece]:
        """Return views of what this rank keeps of `record`, or owns."""
        self._finish()
        flat = self.owned if only_owned else self.kept
        segment = (self.owned_segments if only_owned else self._kept_segments).get(record)
        if segment is None:
            return []
        return record.flat_pieces(flat[segment.span], segment.start)

    def move_to(self, device: torch.device) -> None:
        self._finish()
        if (kept := self.kept.to(device)) is not self.kept:
            self._place(kept)
            self._point_at(self._views if self.is_shown else self._ghosts)

    def publish(self, overlaps: bool = False, starts: bool = True) -> None:
        """Pass on the owned part after an update: now, or so that a later `fetch` completes it."""
        if overlaps and not self.is_sharded:
            self._point_at(self._ghosts)
            self.is_shown, self.is_fetched, self.may_hide = False, starts, True
        if starts or self.is_sharded:
            self._pending = self.tiers.far.all_gather(self.kept, asynchronous=overlaps)

    def complete(self) -> None:
        """Bring what this rank keeps up to date with the last `publish`."""
        self._finish()
        if not self.is_sharded:
            if not self.is_fetched:
                self.tiers.far.all_gather(self.kept)
            self.is_fetched = True
            self.wait()

    def fetch(self, lender: Lender, asynchronous: bool) -> None:
        """Start making the bucket whole."""
        if self.is_fetched:
            return
        self._finish()
        self.is_fetched = True
        if self.is_sharded:
            lender.lend(self._whole)
            self._pending = self.tiers.near.all_gather(self._whole, self.kept, asynchronous)
        else:
            self._pending = self.tiers.far.all_gather(self.kept, asynchronous=asynchronous)

    def wait(self) -> None:
        """Show the values of a fetched bucket in its parameters."""
        if self.is_shown:
            return
        self._finish()
        if changed := self._changed(self._ghosts):
            raise ConfigError(
                f"{changed[0].name!r} was changed while this rank did not have its values. Change "
                "it inside its own module's forward, or before the Trainer starts."
            )
        self._point_at(self._views)
        self.is_shown = True

    def free(self, lender: Lender) -> None:
        """Keep only this rank's part again, with what the model may have done to it."""
        if not (self.is_sharded and self.is_fetched):
            return
        self._finish()
        if self.is_shown:
            if self._changed(self._views):
                self.reclaim()
                self.kept.copy_(self.tiers.near.share_of(self._whole))
            self._point_at(self._ghosts)
        self.is_shown = self.is_fetched = False
        lender.take_back(self._whole)

    def reclaim(self) -> list[Placement]:
        """Take in the parameters that lie elsewhere, as after `p.data = ...`, and return them."""
        moved = []
        for record, view in zip(self.records, self._views, strict=True) if self.is_shown else ():
            if (tensor := record.tensor).data_ptr() == view.data_ptr():
                continue
            if (tensor.shape, tensor.dtype) != (view.shape, view.dtype):
                raise ConfigError(
                    f"{record.name!r} changed its shape or dtype during fit, after the optimizer's "
                    "shards were laid out. Change it before fit."
                )
            tensor.data = view.copy_(tensor.detach())
            moved.append(record)
        return moved

    def dissolve(self) -> None:
        """Give the parameters of a bucket that is not sharded their own memory back."""
        self.wait()
        for parameter in self._parameters:
            parameter.data = parameter.data.clone()
        self.kept = self.owned = self._whole = self.kept.new_empty(0)
        self._views = []

    def _place(self, kept: Tensor) -> None:
        self.kept, self.owned = kept, self.tiers.far.share_of(kept)
        self._whole = hollow(self.length, kept.dtype, kept.device) if self.is_sharded else kept
        self._views = self.views_of(self._whole)
        self._ghosts = [ghost(shape, kept.dtype, kept.device) for shape in self._shapes]
        if self.is_sharded:
            self._whole.untyped_storage().resize_(0)

    def _segments(self, parts: int, index: int) -> dict[Placement, Segment]:
        numels = [math.prod(shape) for shape in self._shapes]
        rows = shard.segments(numels, self._offsets, [(0, self.length, 0)], parts, index).tolist()
        found = (Segment(self.records[i], a, slice(at, at + b - a)) for i, a, b, at in rows)
        return {segment.record: segment for segment in found}

    def _point_at(self, tensors: list[Tensor]) -> None:
        for parameter, tensor in zip(self._parameters, tensors, strict=True):
            parameter.data = tensor
        self._versions = [parameter._version for parameter in self._parameters]

    def _changed(self, expected: list[Tensor]) -> list[Placement]:
        rows = zip(self.records, self._parameters, expected, self._versions, strict=True)
        return [r for r, p, x, v in rows if p._version != v or p.data_ptr() != x.data_ptr()]

    @monitor.waiting("all_gather of weights on group dp")
    def _finish(self) -> None:
        if self._pending is not None:
            pending, self._pending = self._pending, None
            pending.wait()
