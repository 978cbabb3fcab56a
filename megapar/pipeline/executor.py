"""What each action of a schedule does. The loop over the actions is in C."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megapar import rng
from megapar.gradients import Pass, Sink
from megapar.model import ModelShare
from megapar.pipeline.link import EarlierStageFailed, Link
from megapar.pipeline.stage import Passage, Watcher, tensors_in
from megapar.schedule import Schedule

# A stage idles while those before it run their last backward passes. Weight gradients, for which
# nobody waits, are put off until then, as far as this much memory holds their operands.
_PUT_OFF_NBYTES = 32 << 20

_schedule = lru_cache(maxsize=16)(Schedule)


class Result(NamedTuple):
    """What a model's step makes of one microbatch."""

    loss: Tensor | None
    extras: Any = None  # Whatever else the caller keeps, detached.


class Backward(NamedTuple):
    """How to run the backward passes. The last two go by microbatch."""

    sink: Sink
    scales: Sequence[Tensor]  # What the last stage multiplies the loss by.
    is_skipped: Callable[[int], bool]
    closes: bool  # The optimizer steps next.


Step = Callable[[Any], Result]


class Executor:
    """Runs microbatches through this rank's stage; `stage` is None if there is no pipeline.

    All ranks of one replica must make each call, with the same microbatches and seeds.
    """

    def __init__(self, share: ModelShare) -> None:
        groups, self._share = share.groups, share
        self.stage, self.groups, self.link = share.pipeline, groups, Link(groups)
        self.wanted_microbatches = 4 * groups.pp.size
        self.is_first = groups.pp.index == 0
        self.is_last = groups.pp.index == groups.pp.size - 1

    def run(
        self,
        step: Step,
        microbatches: Sequence[Any],
        seeds: Sequence[int],
        backward: Backward | None = None,
    ) -> list[Result]:
        """Return each microbatch's result on the last stage, and [] on the others."""
        name = "forward-only" if backward is None else "1f1b"
        run = _Run(self, step, microbatches, seeds, backward)
        spare_nbytes = 0 if self.is_first else _PUT_OFF_NBYTES
        order = [Pass(0, i) for i in range(len(microbatches))]
        collecting = (
            backward.sink.collecting(order, backward.closes, False, spare_nbytes)
            if backward
            else nullcontext()
        )
        with rng.preserved(self.groups.device), collecting:
            schedule = _schedule(name, self.groups.pp.size, len(microbatches))
            schedule._run(self.groups.pp.index, run.handlers())
        self.link.flush()
        return run.results

    def attempt(
        self, step: Step, microbatch: Any, seed: int, watcher: Watcher | None = None
    ) -> tuple[Any, Exception | None]:
        """Run one forward pass that may fail on any stage without leaving the others waiting.

        Return what `forward` does and None, or None and the exception.
        """
        here = self.groups.pp.index
        try:
            received = None if self.is_first else self.link.receive(here - 1)
            output = self.forward(Passage(received, watcher), step, microbatch, seed)
            if not self.is_last:
                self.link.send(output, tensors_in(output), here + 1)
        except Exception as error:
            if not self.is_last:
                self.link.send_failure(here + 1)
            return None, None if isinstance(error, EarlierStageFailed) else error
        finally:
            self.link.flush()
        return output, None

    def forward(self, passage: Passage, step: Step, microbatch: Any, seed: int) -> Any:
        """Return the step's `Result` on the last stage, and what to send on the others."""
        rng.reseed(seed, self.groups.device)
        with self._share.forwarding(0):
            if self.stage is None:
                return step(microbatch)
            return self.stage.forward(passage, partial(step, microbatch))


class _Run:
    """The state of one pass over a schedule, by microbatch."""

    def __init__(
        self,
        executor: Executor,
        step: Step,
        microbatches: Sequence[Any],
        seeds: Sequence[int],
        backward: Backward | None,
    ) -> None:
        self.results: list[Result] = []
        self._executor, self._link = executor, executor.link
        self._step, self._microbatches, self._seeds = step, microbatches, seeds
        self._backward = backward
        self._passages: dict[int, Passage] = {}
        self._roots: dict[int, list[Tensor]] = {}  # Where a backward pass starts.
        self._gradients: dict[int, list[Tensor]] = {}
        self._outgoing: dict[int, Any] = {}

    def handlers(self) -> list[Callable[[int, int, int], None]]:
        """In the order of the kinds of action. Each takes (chunk, microbatch, peer)."""
        return [
            self.forward,
            self.backward,
            self.send_forward,
            self.receive_forward,
            self.send_backward,
            self.receive_backward,
        ]

    def receive_forward(self, chunk: int, index: int, peer: int) -> None:
        self._passages[index] = Passage(self._link.receive(peer))

    def forward(self, chunk: int, index: int, peer: int) -> None:
        passage = self._passages.pop(index, None) or Passage()
        microbatch, seed = self._microbatches[index], self._seeds[index]
        output = self._executor.forward(passage, self._step, microbatch, seed)
        if self._executor.is_last:
            loss, extras = output
            self.results.append(Result(None if loss is None else loss.detach(), extras))
            output = loss * self._backward.scales[index] if self._backward else None
        else:
            self._outgoing[index] = output
        if self._backward:
            self._passages[index], self._roots[index] = passage, _differentiable(output)

    def send_forward(self, chunk: int, index: int, peer: int) -> None:
        output = self._outgoing.pop(index)
        self._link.release()
        self._link.send(output, tensors_in(output), peer)

    def receive_backward(self, chunk: int, index: int, peer: int) -> None:
        roots = self._roots[index]
        self._gradients[index] = [self._link.receive_tensor(x.shape, x.dtype, peer) for x in roots]

    def backward(self, chunk: int, index: int, peer: int) -> None:
        assert self._backward is not None
        passage, stage = self._passages.pop(index), self._executor.stage
        roots, gradients = self._roots.pop(index), self._gradients.pop(index, None)
        # A stage that is frozen, as is all before it, has no roots.
        with (
            self._backward.sink.backward(Pass(chunk, index)),
            stage.holding(passage) if stage else nullcontext(),
        ):
            if roots and not self._backward.is_skipped(index):
                torch.autograd.backward(roots, gradients)
        if not self._executor.is_first:
            self._outgoing[index] = [
                torch.zeros_like(x) if x.grad is None else x.grad
                for x in _differentiable(passage.received)
            ]

    def send_backward(self, chunk: int, index: int, peer: int) -> None:
        self._link.release()
        self._link.send_tensors(self._outgoing.pop(index), peer)


def _differentiable(tree: Any) -> list[Tensor]:
    return [x for x in tensors_in(tree) if x.requires_grad]
