"""One training or evaluation step of a divided model, for any trainer.

A step takes one replica's batch, cuts it into microbatches and runs them through the pipeline.
Its loss is the mean of theirs over all replicas, by their `loss_weight`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megapar import batches, effects, loss_weights, monitor, rng
from megapar.cuda import Flags
from megapar.gradients import Pass
from megapar.loss_weights import LossWeight
from megapar.model import ModelShare
from megapar.nn.batch_norm import BatchNorms, severed_at_zero
from megapar.optim.sharded import ShardedOptimizer
from megapar.pipeline.actions import Meter
from megapar.pipeline.executor import Backward, Executor, Result, Step
from megapar.probe import Prober
from megapar.schedule import Schedule
from megapar.signals import Stop


@dataclass(frozen=True)
class Batch:
    """One replica's batch."""

    data: Any
    number: int  # In the run. It seeds the microbatches.
    is_padding: bool = False  # The replica's data has run out, so this must count for nothing.
    loaded: int | None = None  # Its samples, if the loader has counted them.
    pieces: list[Any] | None = None  # Its microbatches, if the caller has cut them.
    defines_microbatches: bool = False  # Its loss is defined on them, and need not be the whole's.
    is_summed: bool = False  # Its losses are sums, whose count goes to `optimizer.divide_by`.


@dataclass(frozen=True)
class Outcome:
    """What this rank's microbatches gave. The lists are empty except on the last stage."""

    results: list[Result]
    weights: list[Tensor]
    samples: list[int]
    weighs_samples: bool  # Nothing better than their number is known.
    spare: list[Result]  # Of fillers.


class _Filler(NamedTuple):
    """A microbatch that runs for nothing, so that a step's own collectives find every replica."""

    data: Any


class _Work(NamedTuple):
    microbatches: list[Any]  # Those that count, then fillers.
    seeds: list[int]
    weights: list[Tensor]  # Of those that count, as is the next.
    samples: list[int]


class Engine:
    """All ranks must make each call."""

    def __init__(
        self,
        share: ModelShare,
        seed: int,
        micro_batch_size: int | None = None,
        loss_weight: LossWeight | None = None,
    ) -> None:
        self.share, self.groups, self.seed = share, share.groups, seed
        self._micro_batch_size = micro_batch_size
        self._loss_weight = loss_weight or loss_weights.default_for(share.module)
        self._weighs_samples = self._loss_weight is batches.count_samples
        self._norms = BatchNorms(share.module, self.groups.dp, every=False)
        self._executor = share.make_executor()
        self._prober = Prober(share, self._executor, self._weigh)
        self.is_counting = False  # Whether the step that is running is no probe and no filler.
        self.auxiliary_losses: dict[str, Tensor] = {}  # Of the latest training batch.
        self.stop = Stop()
        self._make_optimizer: Callable[[ModelShare], ShardedOptimizer] | None = None
        self._sharded: ShardedOptimizer | None = None
        self._restore: Callable[[ShardedOptimizer], None] | None = None

    def use_optimizer(self, make: Callable[[ModelShare], ShardedOptimizer]) -> None:
        """Train with what `make` returns. It is called when the optimizer is first needed."""
        self._make_optimizer, self._sharded, self._restore = make, None, None

    @property
    def optimizer(self) -> ShardedOptimizer:
        """Laid out at first use, since only the first batch shows which stage holds what."""
        if self._sharded is None:
            assert self._make_optimizer is not None
            self.share.is_settled = True
            self._sharded = self._make_optimizer(self.share)
            self._sharded.stop = self.stop
        if self._restore is not None:
            restore, self._restore = self._restore, None
            restore(self._sharded)
        return self._sharded

    @property
    def schedule(self) -> Schedule | None:
        """The schedule of the latest training batch."""
        return self._executor.schedule

    @property
    def executor(self) -> Executor:
        return self._executor

    def measure_with(self, meter: Meter | None) -> None:
        """Have `meter` around each pass, except while "auto" is timing them."""
        self._executor.meter = meter

    def synchronise_batch_norms(self) -> None:
        """Have every batch norm take its statistics over the replicas."""
        self._norms = BatchNorms(self.share.module, self.groups.dp, every=True)

    def micro_batch_size_of(self, data: Any) -> int:
        """Return the size of the microbatches that a replica's batch is cut into."""
        size = self._micro_batch_size or batches.count_samples(data)
        if self._micro_batch_size is None and self.groups.pp.size > 1:
            size = max(1, size // self._executor.wanted_microbatches)
        return size

    def check_before_saving(self) -> None:
        """All ranks must call."""
        if self._sharded is not None:
            self._sharded.replica_check.before_save()

    def restore_optimizer(self, restore: Callable[[ShardedOptimizer], None]) -> None:
        """Call `restore` as soon as the optimizer is laid out."""
        self._restore = restore
        if self.share.is_settled:
            _ = self.optimizer

    def refresh_masters(self) -> None:
        """Call after writing to the weights, or their fp32 copies would undo it."""
        if self._sharded is not None:
            self._sharded.refresh_masters()

    def release(self) -> None:
        if self._sharded is not None:
            self._sharded.release()

    @monitor.landmark("training batch {batch.number}")
    def train(
        self, step: Step, batch: Batch, accumulation: int = 1, closes: bool = True
    ) -> Outcome:
        """Add the gradients of `batch`: one of `accumulation`, the last if it `closes`."""
        work = self._prepare("train", step, batch)
        fillers = len(work.microbatches) - len(work.weights)
        scales: list[Tensor] = []
        if self._executor.is_last or self.share.experts.exist:
            # Context-parallel ranks all have the whole loss, and their gradients are summed.
            factor = self.optimizer.layout.loss_factor / self.groups.cp.size
            if batch.is_summed:
                divisor = self._scalar(1 / factor)
            else:
                total = self.groups.dp.all_reduce(sum(work.weights, self._scalar(0)))
                divisor = torch.where(total > 0, total, 1) * (accumulation / factor)
            if self.optimizer.loss_scale is not None:
                divisor = divisor / self.optimizer.loss_scale
            scales = [weight / divisor for weight in work.weights] + [self._scalar(0)] * fillers
        # A mean over nothing has the gradient 0/0, which no factor would turn into zero.
        copied = [self._weight_of_filler(work, batch)] * fillers if fillers else []
        is_empty = torch.stack([*work.weights, *copied]) == 0
        backward = Backward(self.optimizer.sink, scales, Flags(is_empty).read, closes)
        if not self.share.experts.exist:
            return self._run("train", step, work, backward)
        with self.share.experts.running():
            backward = self._with_experts(backward, is_empty, work, batch.is_summed)
            outcome = self._run("train", step, work, backward)
        self.auxiliary_losses = self.share.experts.losses()
        return outcome

    def backward(
        self, loss: Tensor, batch: Batch, closes: bool, retain_graph: bool | None = None
    ) -> None:
        """Add the gradient of a loss on the outputs of `evaluate`, for a model of one stage.

        Replicas weigh alike where `batch.data` is None.
        """
        optimizer, which = self.optimizer, Pass(0, 0)
        is_weighed = batch.data is not None and not batch.is_padding
        weight = self._weigh(batch.data) if is_weighed else self._scalar(not batch.is_padding)
        total = self.groups.dp.all_reduce(weight.clone())
        scale = weight / torch.where(total > 0, total, 1) * optimizer.layout.loss_factor
        if optimizer.loss_scale is not None:
            scale = scale * optimizer.loss_scale
        with (
            self._norms.attached(batch.is_padding),
            optimizer.sink.collecting([which], closes, splits=False),
            optimizer.sink.backward(which),
        ):
            self._spared_of_nan(loss.reshape(())).backward(scale.to(loss.dtype), retain_graph)

    @monitor.landmark("a {kind} batch")
    def evaluate(self, kind: str, step: Step, batch: Batch) -> Outcome:
        """Run forward passes only. Each `kind` of step is probed once."""
        return self._run(kind, step, self._prepare(kind, step, batch), None)

    def _with_experts(
        self, backward: Backward, is_empty: Tensor, work: _Work, is_summed: bool
    ) -> Backward:
        """Give auxiliary losses their microbatch's weight, and keep shared experts at work."""
        experts, scales = self.share.experts, list(backward.scales)
        per_token = is_summed and self._weighs_samples
        if is_summed and not per_token:  # They are means, and the gradient will be divided.
            for index, microbatch in enumerate(work.microbatches[: len(work.weights)]):
                scales[index] = scales[index] * self._weigh(microbatch)
        return backward._replace(
            is_skipped=Flags(experts.idle(is_empty)).read,
            within=lambda index, roots: experts.backward(
                roots, scales[index], backward.is_skipped(index), per_token
            ),
        )

    def _prepare(self, kind: str, step: Step, batch: Batch) -> _Work:
        pieces = batch.pieces or batches.split(batch.data, self.micro_batch_size_of(batch.data))
        may_hold_a_cache = kind == "predict" and batch.pieces is not None  # A probe would fill it.
        if self._prober.is_due(kind, pieces[0], may_repeat=not may_hold_a_cache):
            with self._norms.attached():
                self._prober.run(kind, step, pieces[0], batch.data, not batch.defines_microbatches)
        counted = [] if batch.is_padding else pieces
        loaded = batch.loaded if len(pieces) == 1 else None
        samples = [batches.count_samples(piece, loaded) for piece in counted]
        by_samples = self._weighs_samples or kind == "predict"  # Whose batches may have no labels.
        weights = map(self._scalar, samples) if by_samples else map(self._weigh, counted)
        if batch.is_summed:
            weights = map(self._scalar, [1] * len(counted))
        count = max(1, self.groups.host_dp.highest(len(counted)))
        key = (self.seed, kind, batch.number, self.groups.dp.index)
        return _Work(
            microbatches=counted + [_Filler(pieces[0])] * (count - len(counted)),
            seeds=[rng.derive(*key, i) for i in range(count)],
            weights=list(weights),
            samples=samples,
        )

    def _run(self, kind: str, step: Step, work: _Work, backward: Backward | None) -> Outcome:
        if not self._norms:
            return self._execute(kind, step, work, backward)

        # Every backward pass must run, for the other replicas' sake.
        def never_skipped(index: int) -> bool:
            self._norms.is_filler = index >= len(work.weights)  # For recomputation.
            return False

        def severed(microbatch: Any) -> Result:
            loss, extras = step(microbatch)
            return Result(None if loss is None else self._spared_of_nan(loss), extras)

        with self._norms.attached():
            backward = backward and backward._replace(is_skipped=never_skipped)
            return self._execute(kind, severed, work, backward)

    def _execute(self, kind: str, step: Step, work: _Work, backward: Backward | None) -> Outcome:
        def step_or_fill(microbatch: Any) -> Result:
            self._norms.is_filler = isinstance(microbatch, _Filler)
            if isinstance(microbatch, _Filler):
                with self._norms.keeping_statistics(), effects.undone(self.share.module):
                    return step(microbatch.data)
            self.is_counting = True
            try:
                return step(microbatch)
            finally:
                self.is_counting = False

        with self.share.splitting(kind), self.share.weights.batch(kind):
            results = self._executor.run(step_or_fill, work.microbatches, work.seeds, backward)
        count = len(work.weights) if results else 0
        counted = results[:count], work.weights[:count], work.samples[:count]
        return Outcome(*counted, self._weighs_samples, results[count:])

    def _weight_of_filler(self, work: _Work, batch: Batch) -> Tensor:
        """What the microbatch that it repeats would weigh."""
        if self._weighs_samples or batch.is_summed:
            return self._scalar(1)
        return self._weigh(work.microbatches[-1].data)

    def _spared_of_nan(self, loss: Tensor) -> Tensor:
        """For a backward pass that is never skipped. Only a `loss_weight` can be 0."""
        return loss if self._weighs_samples else severed_at_zero(loss)

    def _weigh(self, microbatch: Any) -> Tensor:
        return loss_weights.weigh(self._loss_weight, microbatch, self.groups.device)

    def _scalar(self, value: float) -> Tensor:
        return torch.full((), value, dtype=torch.float64, device=self.groups.device)
