"""A rank's buckets and units: all that a model's share needs to know of data parallelism."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from megapar.distributed.groups import Groups
from megapar.placement import Placement, Table
from megapar.sharding.bucket import Bucket, lay_out
from megapar.sharding.settings import Sharding, Tiers
from megapar.sharding.units import find_units
from megapar.sharding.walker import Walker
from megapar.sharding.window import guard
from megapar.system import trim_heap

_WORTH_TRIMMING_NBYTES = 4 << 20


class Weights:
    """Sharded buckets last as long as the model; the others, as long as an optimizer trains it.

    All ranks must make it, and call its methods, together.
    """

    def __init__(
        self,
        model: nn.Module,
        table: Table,
        groups: Groups,
        sharding: Sharding,
        chunk_of: Callable[[str], int | None],
    ) -> None:
        self._groups = groups
        self._grids = sorted({False, *(record.is_expert for record in table)})
        self.units = find_units(model, table, sharding, chunk_of) if sharding.has_units else []
        self.tune(sharding)
        self.bucket_of: dict[Placement, Bucket] = {}
        self.are_sharded = sharding.weights > 1
        self._buckets: list[Bucket] = []
        self._guards: list[RemovableHandle] = []
        tiers = self._tiers(is_whole=False)
        for unit in self.units if self.are_sharded else ():
            unit.buckets = [self._add(b) for b in lay_out(unit.records, tiers, sharding, groups)]
            guard(unit)

    def tune(self, sharding: Sharding) -> None:
        """Take settings that divide the model as the present ones do."""
        self.sharding = sharding
        self.whole_tiers = self._tiers(is_whole=True)
        self.walker = Walker(self.units, sharding, self._groups)
        elements = sum(record.most_numel for unit in self.units for record in unit.records)
        for unit in self.units if elements <= sharding.held_elements else ():
            unit.is_held = True

    def batch(self, kind: str, is_probe: bool = False) -> AbstractContextManager[None]:
        return self.walker.batch(kind, is_probe) if self.units else nullcontext()

    def forwarding(self, chunk: int, microbatch: int) -> AbstractContextManager[None]:
        return self.walker.forwarding(chunk, microbatch) if self.units else nullcontext()

    def recompute_together(self, runs: Iterable[Iterable[nn.Module]]) -> None:
        """Note the runs of blocks of which the last one's backward pass recomputes them all."""
        run_of = {m: run for run in map(list, runs) for block in run for m in block.modules()}
        for unit in self.units:
            unit.run = run_of.get(unit.module)

    def flatten(self, records: list[Placement]) -> list[Bucket]:
        """Move whole parameters into new buckets."""
        buckets = []
        for bucket in lay_out(records, self.whole_tiers, self.sharding, self._groups):
            for record in bucket.records:
                bucket.fill(record, record.tensor.detach())
            buckets.append(self._add(bucket))
            if bucket.kept.is_cpu and bucket.kept.nbytes >= _WORTH_TRIMMING_NBYTES:
                trim_heap()  # The parameters' old memory is too scattered for the state to use.
        return buckets

    def flatten_units(self, wanted: set[Placement]) -> None:
        for unit in () if self.are_sharded else self.units:
            unit.buckets = self.flatten([record for record in unit.records if record in wanted])
            self._guards += guard(unit) if self.sharding.overlaps_gather else []

    def synchronise(self) -> None:
        """Complete the gathers of updated weights."""
        for bucket in self._buckets if self.sharding.overlaps_gather else ():
            bucket.complete()

    def dissolve(self) -> None:
        """Undo `flatten`. This does not communicate, as it also runs after one rank has failed."""
        self.walker.window.lender.clear()
        # Experts that have one replica are whole even in a sharded unit, and stay in it.
        lasting = [b for unit in self.units for b in unit.buckets] if self.are_sharded else []
        whole = [bucket for bucket in self._buckets if bucket not in lasting]
        if not all(bucket.is_fetched for bucket in whole):
            return
        for bucket in whole:
            bucket.dissolve()
        self._buckets = lasting
        self.bucket_of = {record: bucket for bucket in lasting for record in bucket.records}
        while self._guards:
            self._guards.pop().remove()
        for unit in () if self.are_sharded else self.units:
            unit.buckets = []

    def move_to(self, device: torch.device) -> None:
        for bucket in self._buckets:
            bucket.move_to(device)

    def _tiers(self, is_whole: bool) -> dict[bool, Tiers]:
        """By `is_expert`."""
        tiers = {each: self.sharding.tiers(self._groups, is_whole, each) for each in self._grids}
        self._groups.level()
        return tiers

    def _add(self, bucket: Bucket) -> Bucket:
        self._buckets.append(bucket)
        self.bucket_of |= dict.fromkeys(bucket.records, bucket)
        return bucket
