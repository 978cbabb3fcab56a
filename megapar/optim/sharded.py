"""The step of a user's optimizer, with its state divided among the data-parallel ranks.

The user's object keeps its parameter groups, so schedulers and monitors work on it; they are read
anew at each step. All ranks must make every call here, in the order reduce, clip, step.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megapar.cuda import Flags
from megapar.distributed.groups import Groups
from megapar.errors import ConfigError
from megapar.export import assemble
from megapar.facts import facts_of
from megapar.model import ModelShare
from megapar.optim import kernels
from megapar.optim.consistency import ReplicaCheck
from megapar.optim.kernels import MASTER
from megapar.optim.layout import Layout
from megapar.optim.loss_scale import LossScale, Scaling
from megapar.optim.own_step import Owned, OwnStep, StepOnShards, StepOnTensors
from megapar.optim.replicas import Comparison
from megapar.optim.rules import SGD, rule_of
from megapar.optim.shard import Segment, Shard
from megapar.optim.verdict import Unsettled, not_finite
from megapar.placement import Piece, Placement
from megapar.signals import Stop

_ONLY_FOR_FP16 = Scaling()


class ShardedOptimizer:
    def __init__(
        self, optimizer: torch.optim.Optimizer, share: ModelShare, scaling: Scaling = _ONLY_FOR_FP16
    ) -> None:
        self.optimizer, self.rule = optimizer, rule_of(optimizer)
        self._share, self._groups = share, share.groups
        _require_same_settings(optimizer, share.groups)
        self._group_of = self._trainable()
        self.records = [record for record in share.table if record in self._group_of]
        self.layout = Layout(share, self.records)
        self.sink = self.layout.sink
        self.steps = np.zeros(len(share.table.records), np.int64)  # By record, alike on all ranks.
        is_scaled = scaling.always or self.layout.has_fp16
        self.scaler = LossScale(scaling, self._groups.device) if is_scaled else None
        self.counts_zeros = False  # In the same pass as the norm.
        self.stop = Stop()  # The ranks agree on it in `reduce`.
        self.replica_check = ReplicaCheck(share)
        self._overflow: Flags | None = None  # Of the step that was reduced last.
        self._unsettled: Unsettled | None = None
        self._reductions = 0
        self._comparison: Comparison | None = None  # Whose result is yet to be read.
        # The gradient is what the shards hold times this, which the step applies on its way.
        self._factor: Tensor | None = None
        self._norm: Tensor | None = None
        self._zeros: Tensor | None = None  # Measured with that norm, if at all.
        self._count: Tensor | None = None  # This rank's term of what the gradient is a sum over.

        self._shards: list[tuple[Shard, dict[str, Tensor]]] = [
            (shard, {} if shard.param.dtype == shard.grad.dtype else {MASTER: shard.new_state()})
            for shard in self.layout.shards
        ]
        self.refresh_masters()
        self._allocate_state()
        self._own_step: OwnStep | None = None
        if self.rule.granularity == "element":
            self._own_step = StepOnShards(optimizer, self._owned(), self._groups.device)
        elif self.rule.granularity == "tensor":
            held = [record for record in self.records if share.holds(record)]
            self._own_step = StepOnTensors(optimizer, held, self.layout.tiers, self._groups)

    @property
    def loss_scale(self) -> Tensor | None:
        """What the engine multiplies losses by, on the device."""
        return self.scaler.on_device if self.scaler else None

    @property
    def overflowed(self) -> bool:
        """In the step that was reduced last, and alike on all ranks. It waits for the device."""
        return self._overflow is not None and self._overflow.read()

    @property
    def skips_on_device(self) -> bool:
        """Whether `step` can do without `overflowed`."""
        shards = self.layout.shards
        return bool(shards) and not self._own_step and all(map(kernels.can_skip, shards))

    def release(self) -> None:
        """Leave the model as plain PyTorch. The state stays, for a last checkpoint."""
        self.layout.release()

    # The gradient.

    def divide_by(self, count: Tensor) -> None:
        """Have the next step's gradient divided by the sum of all ranks' counts until then."""
        self._count = count if self._count is None else self._count + count

    def reduce(self) -> None:
        """Sum the gradients over all the ranks that have a term of them, and unscale them."""
        self.settle()
        self._check_parameters()
        self.layout.reduce(self.stop)
        self.replica_check.before_update(int(self.steps.max(initial=0)) + 1)
        self._compare_replicas()
        self.layout.mirror()
        self._factor = self._norm = None
        divisor = self.loss_scale
        if self._count is not None:
            total, self._count = self._groups.world.all_reduce(self._count), None
            divisor = torch.where(total > 0, total, 1) * (1 if divisor is None else divisor)
        if divisor is not None:
            self._factor = divisor.reciprocal().float()
        if self.scaler:
            self._overflow = Flags(~self.norm().isfinite())

    def _compare_replicas(self) -> None:
        """At steps 1, 2, 4, ..., since zero weights can hide a fault at first."""
        self._reductions += 1
        is_split = self._groups.topology.tensor_model_parallel_size > 1
        if is_split and self.records and self._reductions.bit_count() == 1:
            self._comparison = self.layout.compare_replicas()
            if self._reductions == 1 or not self.skips_on_device:
                self.settle()

    def norm(self) -> Tensor:
        """Return the 2-norm of the whole model's gradient, counting each element once."""
        if self._norm is None:
            self._norm, self._zeros = self._measure(self.counts_zeros)
        return self._norm

    def forget_norm(self) -> None:
        """For those who write to the gradient."""
        self._norm = None

    def count_zeros(self) -> Tensor:
        """Return how many elements are zero, among the parameters that got a gradient."""
        if self._norm is None or self._zeros is None:
            self._norm, self._zeros = self._measure(counts_zeros=True)
        assert self._zeros is not None
        return self._zeros

    def _measure(self, counts_zeros: bool) -> tuple[Tensor, Tensor | None]:
        totals, of_copies = torch.zeros(2, 2, dtype=torch.float64, device=self._groups.device)
        for shard, _ in self._shards:
            touched = [s for s in shard.segments if self.sink.touched[s.record.index]]
            counted = [s for s in touched if self.layout.measures(s.record)]
            kernels.measure(shard, counted, totals, counts_zeros)
            if self.scaler:
                copies = [s for s in touched if not self.layout.measures(s.record)]
                kernels.measure(shard, copies, of_copies, counts_zeros=False)
        if self.scaler:  # A copy adds nothing, unless it alone has overflowed.
            totals += 0 * of_copies
        squares, zeros = self.layout.sum_measures(totals)
        norm = squares.sqrt() if self._factor is None else squares.sqrt() * self._factor
        return norm.float(), zeros.long() if counts_zeros else None

    def clip_by_norm(self, limit: float) -> None:
        norm = self.norm()
        factor = (limit / (norm + 1e-6)).clamp(max=1.0)
        self._factor = factor if self._factor is None else factor * self._factor
        self._norm = norm * factor

    def clip_by_value(self, limit: float) -> None:
        self.apply_factor()
        for gradient in self._gradients():
            gradient.clamp_(-limit, limit)
        self._norm = None

    def apply_factor(self) -> None:
        """Unscale and clip the shards now, at the cost of a pass over them."""
        if self._factor is not None:
            for gradient in self._gradients():
                gradient.mul_(self._factor)
            self._factor = None

    def discard(self, record: Placement) -> None:
        """Forget this step's gradient of `record`, so that it is not updated."""
        self.layout.discard(record)
        self._norm = None

    def full_gradients(self) -> dict[str, Tensor]:
        self.apply_factor()
        pieces: dict[Placement, list[Piece]] = {record: [] for record in self.records}
        for shard, segment in self._segments():
            if self.layout.counts(segment.record):
                pieces[segment.record] += shard.pieces(segment, shard.grad[segment.span])
        touched = {record: own for record, own in pieces.items() if self.sink.touched[record.index]}
        wholes = assemble(touched, self._groups.host_world, at_least_fp32=True)
        return {record.name: whole for record, whole in wholes.items()}

    # The step.

    def step(self, undo: Callable[[], None] | None = None) -> None:
        """Update the parameters that got a gradient. As in torch, the others do not even decay.

        Under loss scaling, a caller that `skips_on_device` may leave `overflowed` unread and pass
        `undo`, which `settle` calls if the step turns out to have been skipped.
        """
        flag = self._overflow
        if self.layout.checks_finite and not self.scaler:
            flag = Flags(~self.norm().isfinite())
        if flag and (undo or not self.scaler) and self.skips_on_device:
            self._unsettled = Unsettled(flag, self.norm(), self.sink.touched.copy(), undo)
        is_skipped = bool(flag and not self._unsettled and flag.read())
        if is_skipped and not self.scaler:
            raise not_finite(self.steps.max(initial=0) + 1, self.norm())
        self.refresh_masters(self.layout.reclaim())
        if is_skipped:
            for gradient in self._gradients():
                gradient.zero_()
        else:
            self.steps += self.sink.touched
            if self._own_step:
                self._run_own_step(self._own_step)
            else:
                self._run_kernel()
        self.layout.publish()
        self._share.experts.end_step(
            self._unsettled.skipped.on_device if self._unsettled else is_skipped
        )
        self._factor = self._norm = None
        if self.scaler and self._unsettled:
            self.scaler.anticipate(self._unsettled.skipped.on_device)
        elif self.scaler:
            self.scaler.update(is_skipped)

    def settle(self) -> None:
        """Learn what the device found in the last step, and bring the host in line with it."""
        if comparison := self._comparison:
            self._comparison = None
            comparison.refuse()
        if (step := self._unsettled) is None:
            return
        self._unsettled = None
        if is_skipped := step.skipped.read():
            self.steps -= step.counted
            if step.undo:
                step.undo()
        if self.scaler:
            self.scaler.update(is_skipped)
        elif is_skipped:
            raise not_finite(self.steps.max(initial=0) + 1, step.norm)

    def _run_kernel(self) -> None:
        touched, settings = self.sink.touched, self.optimizer.param_groups
        steps = self.steps.tolist()
        skip = self._unsettled.skipped.on_device if self._unsettled else None
        self._allocate_state()
        for shard, state in self._shards:
            work = [
                (s, self.rule.hyper(settings[self._group_of[s.record]], steps[s.record.index]))
                for s in shard.segments
                if touched[s.record.index]
            ]
            kernels.step(self.rule, shard, state, work, self._factor, skip)

    @torch.no_grad()
    def _run_own_step(self, own_step: OwnStep) -> None:
        self.apply_factor()
        stepping = {r: group for r, group in self._group_of.items() if self.sink.touched[r.index]}
        work = {record: owned for record, owned in self._owned().items() if record in stepping}
        own_step.run(work, stepping)
        for shard, segment, weights in work.values():
            if shard.param.dtype != weights.dtype:
                shard.param[segment.span] = weights
            shard.grad[segment.span].zero_()

    def average_weights(self) -> None:
        """Give replicas whose weights have drifted apart the mean of them."""
        for shard, state in self._shards:
            weights = state.get(MASTER, shard.param)
            self._groups.dp.reduce(weights, averages=True)
            shard.param.copy_(weights)

    # The state.

    def refresh_masters(self, records: list[Placement] | None = None) -> None:
        """Set the fp32 copies of 16-bit `records`, or of all, from their weights."""
        wanted = set(self.records if records is None else records)
        for shard, state in self._shards:
            if wanted and MASTER in state:
                for span in (s.span for s in shard.segments if s.record in wanted):
                    state[MASTER][span] = shard.param[span]

    def drop_stale_masters(self, saved_as: Mapping[Placement, torch.dtype]) -> None:
        """Where a loaded fp32 copy does not round to its weight, that was set later, and wins.

        `saved_as` has the dtype in which each weight was stored.
        """
        for record, (shard, segment, master) in self._owned().items():
            weights = shard.param[segment.span]
            if record in saved_as and master.dtype != weights.dtype:
                is_current = master.to(saved_as[record]).to(weights.dtype) == weights
                torch.where(is_current, master, weights, out=master)

    def state_pieces(self) -> Iterator[tuple[str, Placement, Piece]]:
        """Yield (name of the state, parameter, piece) for all the state on this rank.

        Other ranks may have the same pieces: save those for which `layout.counts`.
        """
        for shard, state in self._shards:
            for name, values in state.items():
                for segment in shard.segments:
                    for piece in shard.pieces(segment, values[segment.span]):
                        yield name, segment.record, piece
        if self._own_step:
            yield from self._own_step.pieces()

    def state_dict(self) -> dict[str, Any]:
        """Return the state that `state_pieces` lacks, as plain data that is alike on all ranks."""
        self.settle()
        saved: dict[str, Any] = {"steps": {r.name: int(self.steps[r.index]) for r in self.records}}
        if self.scaler:
            saved["loss_scale"] = self.scaler.state_dict()
        if self._own_step:
            mine = {r.name: s for r, s in self._own_step.outlines() if self.layout.counts(r)}
            ranks = self._groups.host_world.all_gather_objects(mine)
            saved["state"] = {name: outline for theirs in ranks for name, outline in theirs.items()}
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restore a `state_dict`, and make room for the `state_pieces` that were saved with it."""
        self.settle()
        for record in self.records:
            self.steps[record.index] = saved["steps"].get(record.name, 0)
        if self.scaler and "loss_scale" in saved:
            self.scaler.load_state_dict(saved["loss_scale"])
        if self._own_step:
            for record, group in self._group_of.items():
                self._own_step.restore(record, saved.get("state", {}).get(record.name, {}), group)

    def _segments(self) -> Iterator[tuple[Shard, Segment]]:
        return ((shard, segment) for shard, _ in self._shards for segment in shard.segments)

    def _gradients(self) -> Iterator[Tensor]:
        return (shard.grad[segment.span] for shard, segment in self._segments())

    def _owned(self) -> dict[Placement, Owned]:
        return {
            segment.record: Owned(shard, segment, state.get(MASTER, shard.param)[segment.span])
            for shard, state in self._shards
            for segment in shard.segments
        }

    def _allocate_state(self) -> None:
        """Make the kernel's state. A scheduler may give SGD its momentum at any step."""
        if self.rule is SGD and not any(group["momentum"] for group in self.optimizer.param_groups):
            return
        for shard, state in self._shards:
            state |= {name: shard.new_state() for name in self.rule.states if name not in state}

    def _trainable(self) -> dict[Placement, int]:
        """Return each parameter that the optimizer would train, with the number of its group."""
        found = {}
        for number, group in enumerate(self.optimizer.param_groups):
            for parameter in group["params"]:
                record = self._share.table.of(parameter)
                if record is None or parameter.is_complex():
                    raise ConfigError(
                        f"The optimizer has a {parameter.dtype} tensor of shape "
                        f"{tuple(parameter.shape)} that is not a real-valued parameter of the "
                        "model. Register it as an nn.Parameter before training starts."
                    )
                if parameter.requires_grad:
                    found[record] = number
        return found

    def _check_parameters(self) -> None:
        trainable = self._trainable()
        if late := next((record for record in trainable if record not in self._group_of), None):
            raise ConfigError(
                f"{late.name!r} became trainable after the first step, when the optimizer's shards "
                "were laid out. Start a new fit, or train it from the start with lr=0."
            )
        self._group_of |= trainable


def _require_same_settings(optimizer: torch.optim.Optimizer, groups: Groups) -> None:
    """Each rank steps its own shard, so a learning rate that differs would go unnoticed."""
    settings = {"the class": type(optimizer).__name__} | facts_of(
        {
            f"param_groups[{index}][{name!r}]": group[name]
            for index, group in enumerate(optimizer.param_groups)
            for name in sorted(optimizer.defaults.keys() & group.keys())
        }
    )
    if found := groups.host_world.disagreement("optimizers", settings):
        raise ConfigError(f"{found} Make the same optimizer on every rank.")
