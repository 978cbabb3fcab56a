"""Which checks a batch gets: all on the first of its kind, and some again if sequences grow."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megapar import batches, effects, monitor, rng
from megapar.distributed.groups import Groups
from megapar.model import ModelShare
from megapar.pipeline.executor import Executor, Step
from megapar.probe.checks import Probe


class Prober:
    """All ranks must make each call."""

    def __init__(
        self, share: ModelShare, executor: Executor, weigh: Callable[[Any], Tensor]
    ) -> None:
        self._share, self._executor, self._weigh = share, executor, weigh
        self._probed: dict[str, _Sizes] = {}  # By kind of step.
        self._needs: list[set[int]] = [set() for _ in range(share.groups.pp.size)]

    def is_due(self, kind: str, microbatch: Any, may_repeat: bool) -> bool:
        """Whether the kind is new, or the split of the sequence must be proved again."""
        if kind not in self._probed:
            return True
        if self._share.borders is None or not may_repeat:
            return False
        return self._probed[kind].are_outgrown_by(microbatch)

    @monitor.landmark("the checks on the first batch")
    def run(self, kind: str, step: Step, microbatch: Any, batch: Any, is_mean: bool) -> None:
        """`is_mean`: the loss of `batch` should be the weighted mean of its microbatches'."""
        share = self._share
        # Inference mode would hide from the trace the operators that others are made of.
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(kind == "train"),
            share.weights.batch(kind, is_probe=True),
            share.experts.running(is_probe=True),
        ):
            self._check(kind, step, microbatch, batch, is_mean)
        sizes = self._probed.setdefault(kind, _Sizes(share.groups))
        if share.borders:
            sizes.add(microbatch)

    def _check(self, kind: str, step: Step, microbatch: Any, batch: Any, is_mean: bool) -> None:
        share, probe = self._share, Probe(self._share, self._executor, step)
        if share.borders and kind in self._probed:
            probe.check_sequence(share.borders, kind, microbatch)
            return
        if share.tensor_parallel:
            probe.check_plan(share.tensor_parallel, microbatch)
        if share.borders:
            probe.check_sequence(share.borders, kind, microbatch)
        with share.splitting(kind):
            if share.pipeline:
                needs = probe.trace(share.pipeline, microbatch)
                self._needs = [old | new for old, new in zip(self._needs, needs, strict=True)]
                if kind == "train" and not share.is_settled:
                    share.settle(self._needs)
            if share.weights.sharding.has_units:  # The walker notes what is used out of turn.
                with effects.undone(share.module), rng.preserved(share.groups.device):
                    self._executor.attempt(step, microbatch, 0)
            if kind == "train" and is_mean:
                probe.check_microbatches(batch, batches.count_samples(microbatch), self._weigh)


class _Sizes:
    """The largest that any replica's probed microbatches had. All ranks must make each call.

    A short sequence proves little: one position meets no other, and a few fit in any window.
    """

    def __init__(self, groups: Groups) -> None:
        self._world = groups.host_world
        self._largest: Counter[tuple[str, int, int]] = Counter()

    def add(self, microbatch: Any) -> None:
        for theirs in self._world.all_gather_objects(self._of(microbatch)):
            self._largest |= theirs

    def are_outgrown_by(self, microbatch: Any) -> bool:
        """Whether some size has doubled, which can happen only a few times in a run."""
        sizes = self._of(microbatch).items()
        return self._world.any(any(size >= 2 * self._largest[key] for key, size in sizes))

    @staticmethod
    def _of(microbatch: Any) -> Counter[tuple[str, int, int]]:
        sizes: Counter[tuple[str, int, int]] = Counter()
        for x in batches.tensors(microbatch):
            sizes |= Counter({(str(x.dtype), x.dim(), dim): n for dim, n in enumerate(x.shape)})
        return sizes
