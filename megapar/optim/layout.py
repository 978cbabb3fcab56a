"""Parameters and gradients in flat buffers, of which each data-parallel rank owns a shard.

A rank owns the same part of every bucket, whatever parameters that cuts through (Rajbhandari et
al. 2020, stage 1). Optimizer state is *compact*: just those parts, laid end to end.
"""

from collections.abc import Mapping
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from megapar._core import shard
from megapar.distributed.groups import Group, Groups
from megapar.errors import ConfigError
from megapar.gradients import Sink, slot_of
from megapar.model import ModelShare
from megapar.nn.fused import fused_layers
from megapar.optim.shard import Segment, Shard
from megapar.placement import Placement

# Bounds the temporary memory of a collective, and is far past the size at which links saturate.
_BUCKET_ELEMENTS = 40_000_000

Kind = tuple[tuple[int, ...], bool]


def kind_of(record: Placement) -> Kind:
    """Parameters of one kind have their gradients summed over the same ranks."""
    return record.stages, record.partial_gradient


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

        self.shards = []
        for bucket in buckets:
            span, share_of = slice(*bucket[:2].tolist()), self._dp.share_of
            inside = np.flatnonzero((offsets >= span.start) & (offsets < span.stop))
            where = numels[inside], offsets[inside], bucket[None]
            rows = shard.segments(*where, self._dp.size, self._dp.index).tolist()
            segments = [Segment(records[inside[i]], a, slice(c, c + b - a)) for i, a, b, c in rows]
            own = share_of(self.param[span]), share_of(self.grad[span])
            self.shards.append(Shard(*own, segments, self._tp_rank))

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


class Layout:
    """Where the weights and gradients of the trainable `records` lie, and how they travel.

    All ranks must make each call, in the order reduce, reclaim, publish.
    """

    def __init__(self, share: ModelShare, records: list[Placement]) -> None:
        self._share, self._groups, self._records = share, share.groups, records
        self.sink = Sink(len(share.table.records))
        self.owners = self._groups.dp  # Between them, they own each local element once.
        self.checks_finite = False  # A gradient that is not finite must end the run.
        self.has_fp16 = any(record.tensor.dtype == torch.float16 for record in records)
        self._reductions = 0
        sum_over = {}
        for stages, partial in sorted({kind_of(record) for record in records}):
            sharing = [self._groups.of_stages(stages)] if len(stages) > 1 else []
            sum_over[stages, partial] = sharing + [self._groups.tp] * partial
        held = [record for record in records if share.holds(record)]
        self._buffers = []
        for dtype in sorted({record.tensor.dtype for record in held}, key=str):
            alike = [record for record in held if record.tensor.dtype == dtype]
            self._buffers.append(FlatBuffers(alike, sum_over, self._groups, self.sink))
        self.shards = [shard for buffers in self._buffers for shard in buffers.shards]
        self._attached = ExitStack()
        self._attached.enter_context(fused_layers(share.module))

    def counts(self, record: Placement) -> bool:
        """Whether this rank's segment of `record` is the copy that counts in norms and files."""
        return self._share.is_original(record)

    def reduce(self) -> None:
        """Sum each gradient over all ranks that have a term of it, and agree on `sink.touched`."""
        self._reductions += 1
        if self._groups.tp.size > 1 and self._reductions.bit_count() == 1:
            self._check_replicas()  # At steps 1, 2, 4, ...: zero weights can hide a fault at first.
        self._groups.host_world.all_reduce(torch.from_numpy(self.sink.touched), ReduceOp.MAX)
        for buffers in self._buffers:
            buffers.reduce()

    def discard(self, record: Placement) -> None:
        """Forget this step's gradient of `record`, reduced or not."""
        self.sink.touched[record.index] = False
        if slot := slot_of(record.tensor):
            slot.buffer.zero_()

    def reclaim(self) -> list[Placement]:
        """Take in the parameters that were rebound, as by `p.data = ...`, and return them."""
        return [record for buffers in self._buffers for record in buffers.reclaim()]

    def publish(self) -> None:
        """End the step: have the other ranks' weights follow the shards."""
        self.sink.touched[:] = False
        for buffers in self._buffers:
            buffers.gather()

    def release(self) -> None:
        """Leave the model as plain PyTorch. The shards keep their segments but not their memory."""
        self._attached.close()
        self.sink.detach()
        for buffers in self._buffers:
            buffers.release()
        for part in self.shards:
            part.param, part.grad = part.param.new_empty(0), part.grad.new_empty(0)

    def _check_replicas(self) -> None:
        """Refuse a plan under which a weight that is not split gets only a term of its gradient."""
        tp = self._groups.tp
        names, errors, sizes = [], [], []
        for record in self._records:
            if (slot := slot_of(record.tensor)) and not (record.split or record.partial_gradient):
                names.append(record.name)
                sizes.append(slot.buffer.norm())
                errors.append(tp.broadcast(slot.buffer.clone()).sub_(slot.buffer).norm())
        complaint = None
        if names:
            error, size = torch.stack(errors), torch.stack(sizes)
            # Room for kernels that are not deterministic, also where the true gradient is zero.
            excess = error / (1e-2 * size + 1e-5 * size.norm())
            if (excess > 1).any():
                complaint = (
                    f"Under this tp_plan the gradient of {names[excess.nan_to_num().argmax()]!r} "
                    "differs between tensor-parallel ranks: something that is not split is used "
                    "between a colwise and a rowwise layer. Split it too, or give its module the "
                    "style 'replicated_with_grad_allreduce' if it works on each head alone."
                )
        self._groups.refuse_together(complaint)
