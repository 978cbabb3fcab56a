"""One training or evaluation step of a divided model, for any trainer.

A step takes one replica's batch, cuts it into microbatches and runs them through the pipeline.
Its loss is the mean of theirs over all replicas, by their `loss_weight`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megapar import batches, rng
from megapar.errors import ConfigError
from megapar.model import ModelShare
from megapar.optim.sharded import ShardedOptimizer
from megapar.pipeline.executor import Executor, Result, Step
from megapar.probe import Probe

LossWeight = Callable[[Any], Tensor | float]

# With this many microbatches for each stage, 1F1B idles for under a fifth of the step.
_MICROBATCHES_PER_STAGE = 4


@dataclass(frozen=True)
class Outcome:
    """What this rank's microbatches gave. All three are empty except on the last stage."""

    results: list[Result]
    weights: list[Tensor]
    samples: list[int]


class Engine:
    """All ranks must make each call. A replica with nothing to do passes `padding=True`."""

    def __init__(
        self,
        share: ModelShare,
        seed: int,
        micro_batch_size: int | None = None,
        loss_weight: LossWeight | None = None,
    ) -> None:
        self.share, self.groups, self.seed = share, share.groups, seed
        self._micro_batch_size = micro_batch_size
        self._loss_weight = loss_weight or _default_loss_weight(share.module)
        self._executor = Executor(share.stage, share.groups)
        self._probed: set[str] = set()
        self._needs: list[set[int]] = [set() for _ in range(self.groups.pp.size)]
        self._optimizer: torch.optim.Optimizer | None = None
        self._sharded: ShardedOptimizer | None = None
        self._restore: Callable[[ShardedOptimizer], None] | None = None

    def use_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer, self._sharded, self._restore = optimizer, None, None

    @property
    def optimizer(self) -> ShardedOptimizer:
        """Laid out at first use, since only the first batch shows which stage holds what."""
        if self._sharded is None:
            assert self._optimizer is not None
            self.share.is_settled = True
            self._sharded = ShardedOptimizer(self._optimizer, self.share)
        if self._restore is not None:
            restore, self._restore = self._restore, None
            restore(self._sharded)
        return self._sharded

    def restore_optimizer(self, restore: Callable[[ShardedOptimizer], None]) -> None:
        """Call `restore` as soon as the optimizer is laid out."""
        self._restore = restore
        if self.share.is_settled:
            _ = self.optimizer

    def release(self) -> None:
        if self._sharded is not None:
            self._sharded.release()

    def train(
        self, step: Step, batch: Any, number: int, accumulation: int = 1, padding: bool = False
    ) -> Outcome:
        """Add the gradients of batch `number` of the run, one of `accumulation` in its step."""
        microbatches, weights = self._prepare("train", step, batch, padding)
        scales: list[Tensor] = []
        if self._executor.is_last:
            total = self.groups.dp.all_reduce(sum(weights, self._scalar(0)))
            divisor = total.clamp(min=torch.finfo(total.dtype).tiny) * accumulation
            scales = [weight / divisor for weight in weights]
        seeds = self._seeds("train", number, len(microbatches))
        results = self._executor.run(step, microbatches, seeds, (self.optimizer.sink, scales))
        return _outcome(results, weights, microbatches)

    def evaluate(
        self, kind: str, step: Step, batch: Any, number: int, padding: bool = False
    ) -> Outcome:
        """Run forward passes only. Each `kind` of step is probed once."""
        microbatches, weights = self._prepare(kind, step, batch, padding)
        seeds = self._seeds(kind, number, len(microbatches))
        return _outcome(self._executor.run(step, microbatches, seeds), weights, microbatches)

    def _prepare(
        self, kind: str, step: Step, batch: Any, padding: bool
    ) -> tuple[list[Any], list[Tensor]]:
        size = self._micro_batch_size or batches.count_samples(batch)
        if self._micro_batch_size is None and self.groups.pp.size > 1:
            size = max(1, size // (_MICROBATCHES_PER_STAGE * self.groups.pp.size))
        microbatches = batches.split(batch, size)
        if kind not in self._probed:
            # Inference mode would hide from the trace the operators that others are made of.
            with torch.inference_mode(False), torch.set_grad_enabled(kind == "train"):
                self._probe(kind, step, batch, size)
            self._probed.add(kind)
        if padding:
            return [], []
        return microbatches, [self._weigh(m) for m in microbatches if self._executor.is_last]

    def _probe(self, kind: str, step: Step, batch: Any, size: int) -> None:
        share, probe = self.share, Probe(self.share, self._executor, step)
        microbatch = batches.split(batch, size)[0]
        if share.tensor_parallel and not share.plan_is_checked:
            probe.check_plan(share.tensor_parallel, microbatch)
            share.plan_is_checked = True
        if share.stage:
            needs = probe.trace(share.stage, microbatch)
            self._needs = [old | new for old, new in zip(self._needs, needs, strict=True)]
            if kind == "train" and not share.is_settled:
                share.settle(self._needs)
        if kind == "train":
            probe.check_microbatches(batch, size, self._weigh)

    def _weigh(self, microbatch: Any) -> Tensor:
        weight = self._loss_weight(microbatch)
        if isinstance(weight, Tensor) and weight.numel() == 1:
            return weight.detach().reshape(()).to(self.groups.device, torch.float64)
        if isinstance(weight, Tensor) or not hasattr(weight, "__float__") or not weight >= 0:
            raise ConfigError(
                f"loss_weight returned {weight!r}, but a weight is one number of at least 0, such "
                "as the count of tokens that the loss is a mean over."
            )
        return self._scalar(float(weight))

    def _scalar(self, value: float) -> Tensor:
        return torch.full((), value, dtype=torch.float64, device=self.groups.device)

    def _seeds(self, kind: str, number: int, count: int) -> list[int]:
        return [rng.derive(self.seed, kind, number, self.groups.dp.index, i) for i in range(count)]


def _outcome(results: list[Result], weights: list[Tensor], microbatches: list[Any]) -> Outcome:
    return Outcome(results, weights, [batches.count_samples(m) for m in microbatches if results])


def _default_loss_weight(model: nn.Module) -> LossWeight:
    """The model's own `loss_weight`, the labels that a Hugging Face head counts, or samples."""
    if callable(own := getattr(model, "loss_weight", None)) and not isinstance(own, nn.Module):
        return own
    heads = [type(module).__name__ for module in model.modules() if hasattr(module, "_tp_plan")]
    if not heads:
        return batches.count_samples
    # Nothing predicts the first token, so a causal head drops its label.
    first = int(any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in heads))

    def counted_labels(batch: Any) -> Tensor | int:
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            return batches.count_samples(batch)
        return (labels[..., first:] != -100).sum()

    return counted_labels
