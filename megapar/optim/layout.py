"""Where the weights and gradients that an optimizer trains lie, and how they travel in a step."""

from collections import defaultdict
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from megapar.model import ModelShare
from megapar.nn.fused import fused_layers
from megapar.optim import replicas
from megapar.optim.bridge import Bridge, crossing
from megapar.optim.reducer import Reducer
from megapar.optim.reduction import GradientBucket
from megapar.optim.shard import Shard
from megapar.placement import Placement
from megapar.sharding.bucket import Bucket
from megapar.sharding.units import Unit
from megapar.signals import Stop


class Layout:
    """The trainable `records` in buckets, of which `shards` are this rank's parts.

    All ranks must make each call, in the order reduce, mirror, reclaim, publish.
    """

    def __init__(self, share: ModelShare, records: list[Placement]) -> None:
        self._share, self._groups, self._weights = share, share.groups, share.weights
        self._sharding = sharding = share.weights.sharding
        self.sink = Reducer(share.table, share.weights)
        self.tiers = share.weights.whole_tiers  # By `is_expert`. `far` has each element once.
        self.checks_finite = sharding.checks_finite  # If a gradient is not, the run must end.
        self.has_fp16 = torch.float16 in {sharding.rounding, *(r.tensor.dtype for r in records)}
        # A mean over the replicas divides again by what the microbatches' weights already have.
        self.loss_factor = self._groups.dp_cp.size if sharding.averages else 1
        self._sharing = {
            stages: self._groups.of_stages(stages)
            for stages in sorted({record.stages for record in records if len(record.stages) > 1})
        }
        self._records = records
        self._held = [record for record in records if share.holds(record)]
        self._gradients_of: dict[Placement, GradientBucket] = {}
        self.shards: list[Shard] = []
        self._lay_out()
        both = crossing(records, self._groups)
        self._bridge = Bridge(both, self.shards, self.tiers, self._groups) if both else None
        self._attached = ExitStack()
        self._attached.enter_context(fused_layers(share.module))
        self._attached.enter_context(share.recomputing())

    def counts(self, record: Placement) -> bool:
        """Whether this rank's segment of `record` is the copy that counts in norms and files."""
        return self.tiers[record.is_expert].copies.index == 0 and self._share.is_original(record)

    def measures(self, record: Placement) -> bool:
        """Like `counts`, but replicas that have gradients of their own each measure theirs."""
        return self._share.is_original(record) if self._sharding.diverges else self.counts(record)

    def sum_measures(self, totals: Tensor) -> Tensor:
        """Add up what the ranks have measured of this rank's gradient."""
        if not self._sharding.diverges:
            return self._groups.world.all_reduce(totals)
        dp = self._groups.dp
        rows = totals.new_zeros(dp.size, *totals.shape)
        rows[dp.index] = totals
        self._groups.world.all_reduce(rows)
        return rows[dp.index] + 0 * rows.sum(0)  # If one is not finite, all must know.

    def reduce(self, stop: Stop) -> None:
        """Sum each gradient over the ranks that have a term; agree on `sink.touched` and `stop`."""
        groups = self._groups
        stop.agree(self._agree_on_touched)
        self._weights.synchronise()  # Of units that no pass has come to.
        self.sink.finish()
        if self._sharding.comm_hook is not None:
            self._groups.refuse_together(self._sharding.comm_hook.complaint)
        for gradients in sorted(self.sink.buckets, key=lambda each: each.bucket.kind):
            kind = gradients.bucket.kind
            if kind.stages in self._sharing:
                self._sharing[kind.stages].all_reduce(gradients.owned)
            if kind.partial_gradient:
                (groups.etp if kind.is_expert else groups.tp).all_reduce(gradients.owned)
            if kind.is_expert and self._sharding.averages:  # Their mean was over other replicas.
                gradients.owned.mul_(groups.edp.size / groups.dp_cp.size)
        if self._bridge:
            self._bridge.exchange()

    def mirror(self) -> None:
        """Give the ranks that each compute a whole gradient the first one's rounding of it."""
        mirrored = (each for each in self.sink.buckets if each.bucket.kind.is_mirrored)
        for gradients in sorted(mirrored, key=lambda each: each.bucket.kind):
            self._groups.tp.broadcast(gradients.owned)

    def compare_replicas(self) -> replicas.Comparison:
        """Start comparing the reduced gradients of what tensor parallelism does not split."""
        whole = [r for r in self._held if not (r.cuts or r.partial_gradient or r.is_expert)]
        sketches = {record: self._sketch(record) for record in whole}
        return replicas.compare(self._records, sketches, self.tiers[False].far, self._groups)

    def discard(self, record: Placement) -> None:
        """Forget this step's gradient of `record`, reduced or not."""
        self.sink.touched[record.index] = False
        if gradients := self._gradients_of.get(record):
            gradients.discard(record)

    def reclaim(self) -> list[Placement]:
        """Take in the parameters that were rebound, as by `p.data = ...`, and return them."""
        return [record for each in self.sink.buckets for record in each.bucket.reclaim()]

    def publish(self) -> None:
        """End the step: have the other ranks' weights follow the shards."""
        self.sink.end_step()
        for bucket in self._at_once:
            bucket.publish()
        for bucket in self._overlapped:
            bucket.publish(overlaps=True, starts=self._sharding.aligns_gather)

    def release(self) -> None:
        """Leave whole weights as plain PyTorch. The shards keep segments, but no memory."""
        self._attached.close()
        self.sink.detach()
        self._gradients_of, self._bridge = {}, None
        for shard in self.shards:
            shard.param, shard.grad = shard.param.new_empty(0), shard.grad.new_empty(0)
        self._weights.dissolve()

    def _agree_on_touched(self, rider: int) -> int:
        """Return the highest `rider` of any rank, which so needs no exchange of its own."""
        flags = np.append(self.sink.touched, np.uint8(rider))
        self._groups.host_world.all_reduce(torch.from_numpy(flags), ReduceOp.MAX)
        self.sink.touched[:] = flags[:-1]
        return int(flags[-1])

    def _lay_out(self) -> None:
        weights, trained = self._weights, set(self._held)
        weights.flatten_units(trained)
        places: list[tuple[Bucket, int | None, Unit | None]] = [
            (bucket, unit.chunk, unit)
            for unit in weights.units
            for bucket in unit.buckets
            if not trained.isdisjoint(bucket.records)
        ]
        rest: dict[int | None, list[Placement]] = defaultdict(list)
        for record in self._held:
            if record not in weights.bucket_of:
                rest[self._share.last_chunk_of(record)].append(record)
        for chunk, records in rest.items():
            places += [(bucket, chunk, None) for bucket in weights.flatten(records)]
        overlaps = self._sharding.overlaps_gather
        self._overlapped = [bucket for bucket, _, unit in places if unit and overlaps]
        self._at_once = [bucket for bucket, _, unit in places if not (unit and overlaps)]
        for bucket, chunk, unit in sorted(places, key=lambda place: -place[0].records[0].index):
            self._add(bucket, chunk, unit, trained)

    def _add(
        self, bucket: Bucket, chunk: int | None, unit: Unit | None, trained: set[Placement]
    ) -> None:
        sharding = self._sharding
        is_divided = sharding.gradients > 1 and bucket.tiers.near.size * bucket.tiers.far.size > 1
        is_transient = unit is not None and (is_divided or sharding.offloads)
        gradients = GradientBucket(bucket, trained, chunk, is_transient, sharding, self.sink)
        self.sink.add(gradients, unit)
        self._gradients_of |= dict.fromkeys(gradients.slots, gradients)
        segments = [s for s in bucket.owned_segments.values() if s.record in trained]
        self.shards.append(Shard(bucket.owned, gradients.owned, segments))

    def _sketch(self, record: Placement) -> Tensor:
        gradients = self._gradients_of.get(record)
        if not (gradients and (segment := gradients.bucket.owned_segments.get(record))):
            return torch.zeros(replicas.SKETCH_LENGTH, device=self._groups.device)
        return replicas.sketch(gradients.owned[segment.span], segment.start)
