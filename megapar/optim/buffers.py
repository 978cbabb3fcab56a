"""Parameters and gradients in flat buffers, of which each data-parallel rank owns a shard.

A rank owns the same part of every bucket, whatever parameters that cuts through (Rajbhandari et
al. 2020, stage 1). Optimizer state is *compact*: just those parts, laid end to end.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megapar._core import shard
from megapar.distributed.groups import Group, Groups
from megapar.errors import ConfigError
from megapar.gradients import Sink
from megapar.placement import Piece, Placement

# Bounds the temporary memory of a collective, and is far past the size at which links saturate.
_BUCKET_ELEMENTS = 40_000_000

Kind = tuple[tuple[int, ...], bool]


def kind_of(record: Placement) -> Kind:
    """Parameters of one kind have their gradients summed over the same ranks."""
    return record.stages, record.partial_gradient


class Segment(NamedTuple):
    """The run of one parameter's elements that this rank owns."""

    record: Placement
    start: int  # In the local parameter.
    flat: slice  # In the flat buffers.
    compact: slice  # In the optimizer state.


class FlatBuffers:
    """The trainable parameters of one dtype on this rank. They become views of `self.param`.

    `sum_over` names, for each kind, the groups besides the data-parallel one that sum it.
    """

    def __init__(
        self,
        records: list[Placement],
        sum_over: Mapping[Kind, list[Group]],
        groups: Groups,
        sink: Sink,
    ) -> None:
        self._dp, self._tp_rank = groups.dp, groups.tp.index
        kinds = sorted({kind_of(record) for record in records})
        numels = np.array([record.tensor.numel() for record in records], np.int64)
        kind_numbers = np.array([kinds.index(kind_of(record)) for record in records], np.int64)
        offsets, buckets = shard.layout(numels, kind_numbers, self._dp.size, _BUCKET_ELEMENTS)
        self._buckets = [(slice(a, b), sum_over[kinds[k]]) for a, b, k in buckets.tolist()]

        length = self._buckets[-1][0].stop if self._buckets else 0
        dtype = records[0].tensor.dtype
        self.state_dtype = torch.promote_types(dtype, torch.float32)
        self.param = torch.zeros(length, dtype=dtype, device=groups.device)
        self.grad = torch.zeros(length, dtype=self.state_dtype, device=groups.device)
        self._views: dict[Placement, Tensor] = {}
        for record, offset in zip(records, offsets.tolist(), strict=True):
            tensor, span = record.tensor, slice(offset, offset + record.tensor.numel())
            self._views[record] = self.param[span].view(tensor.shape)
            sink.attach(record, self.grad[span].view(tensor.shape))
        self.reclaim()

        self._compact_length = length // self._dp.size
        self.segments: list[Segment] = []
        rows = shard.segments(numels, offsets, buckets, self._dp.size, self._dp.index)
        for i, start, stop, compact in rows.tolist():
            flat = slice(int(offsets[i]) + start, int(offsets[i]) + stop)
            self.segments.append(
                Segment(records[i], start, flat, slice(compact, compact + stop - start))
            )

    def reclaim(self) -> list[Placement]:
        """Take in the parameters that lie elsewhere, as after `p.data = ...`, and return them."""
        moved = [r for r, view in self._views.items() if r.tensor.data_ptr() != view.data_ptr()]
        for record in moved:
            tensor, view = record.tensor, self._views[record]
            if (tensor.shape, tensor.dtype) != (view.shape, view.dtype):
                raise ConfigError(
                    f"{record.name!r} changed its shape or dtype during fit, after the optimizer's "
                    "shards were laid out. Change it before fit."
                )
            tensor.data = view.copy_(tensor.detach())
        return moved

    def new_state(self) -> Tensor:
        return torch.zeros(self._compact_length, dtype=self.state_dtype, device=self.param.device)

    def pieces(self, segment: Segment, values: Tensor) -> list[Piece]:
        """Return `values`, which has one for each element of `segment`, as boxes of the whole."""
        return segment.record.flat_pieces(values, segment.start, self._tp_rank)

    def reduce(self) -> None:
        """Leave the summed gradient in this rank's shard, and zeros in the rest."""
        for span, others in self._buckets:
            bucket = self.grad[span]
            self._dp.reduce_scatter(bucket)
            for group in others:  # A kind has its own buckets, so their ranks shard it alike.
                group.all_reduce(self._dp.share_of(bucket))
            if self._dp.size > 1:
                shards = bucket.view(self._dp.size, -1)
                shards[: self._dp.index].zero_()
                shards[self._dp.index + 1 :].zero_()

    def gather(self) -> None:
        """Bring every rank's updated shard into the parameters."""
        for span, _ in self._buckets:
            self._dp.all_gather(self.param[span])

    def release(self) -> None:
        """Give the parameters their own memory back."""
        for record in self._views:
            record.tensor.data = record.tensor.data.clone()
        self._views = {}
        self.param = self.grad = self.param.new_empty(0)
