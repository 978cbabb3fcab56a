"""What each action of a schedule does. The loop over the actions is in C."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import _engine_run_backward, get_gradient_edge

from megapar import effects, monitor, rng
from megapar.gradients import Pass, Sink
from megapar.pipeline.link import Arrival, Link, Shape
from megapar.pipeline.stage import WHOLE, Passage, Pipeline, Stage
from megapar.trees import map_leaves, tensors_in


class Result(NamedTuple):
    """What a model's step makes of one microbatch."""

    loss: Tensor | None
    extras: Any = None  # Whatever else the caller keeps, detached.


class Backward(NamedTuple):
    """How to run the backward passes."""

    sink: Sink
    scales: Sequence[Tensor]  # What the last stage multiplies each microbatch's loss by.
    is_skipped: Callable[[int], bool]  # By microbatch.
    closes: bool  # The optimizer steps next.
    # Around the pass of a microbatch from its roots.
    within: Callable[[int, list[Any]], AbstractContextManager[None]] = lambda *_: nullcontext()


class Meter(Protocol):
    def measuring(self, kind: str, chunk: int, microbatch: int) -> AbstractContextManager[Any]:
        """Around the work of each pass, "F", "B" or "W", once its input is there."""


Step = Callable[[Any], Result]


class Worker:
    """Runs the user's step as one of this rank's stages, within `forwarding(chunk, microbatch)`."""

    def __init__(
        self,
        model: nn.Module,
        pipeline: Pipeline | None,
        device: torch.device,
        forwarding: Callable[[int, int], AbstractContextManager[None]],
    ) -> None:
        self._pipeline, self._device, self._forwarding = pipeline, device, forwarding
        self.stages = pipeline.stages if pipeline else [WHOLE]
        self.own = pipeline.own if pipeline else [WHOLE]
        # Each stage runs the lines before the blocks again. Only one on a rank may leave a mark.
        self._marking = self.own[-1] if self.own[-1].is_last else self.own[0]
        blocks = pipeline.blocks if pipeline else []
        inside = {module for block in blocks for module in block.modules()}
        self._outside = [module for module in model.modules() if module not in inside]

    def forward(self, passage: Passage, step: Step, microbatch: Any, seed: int) -> Any:
        """Return the step's `Result` on the last stage, and what to send on the others."""
        rng.reseed(seed, self._device)
        muted = nullcontext() if passage.stage is self._marking else effects.muted(self._outside)
        with muted, self._forwarding(passage.stage.chunk, passage.microbatch):
            if self._pipeline is None:
                return step(microbatch)
            return self._pipeline.forward(passage, partial(step, microbatch))

    def sit_out(self, stage: Stage) -> None:
        """Do without a forward pass, but for what other replicas wait for in theirs."""
        with self._forwarding(stage.chunk, 0):
            pass

    def backward(self, passage: Passage, roots: list[Any], gradients: list[Tensor]) -> None:
        def run() -> None:
            # What `torch.autograd.backward` calls, after checks that the engine repeats in C++.
            _engine_run_backward(
                tuple(roots),
                tuple(gradients),
                False,
                False,
                (),
                allow_unreachable=True,
                accumulate_grad=True,
            )

        if self._pipeline is None:
            run()
        else:
            self._pipeline.backward(passage, run)


def handed_over(output: Any) -> Any:
    """Return `output` as another rank would get it: apart from its graph, and free to change."""
    return map_leaves(Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), output)


@dataclass(slots=True)
class _Return:
    """What a forward pass leaves for its backward pass."""

    passage: Passage
    # Edges of the graph rather than the outputs, whose memory is thus free once they are sent.
    roots: list[Any]
    shapes: list[Shape] = field(default_factory=list)


class Actions:
    """The state of one run of a schedule, by chunk and microbatch."""

    def __init__(
        self,
        worker: Worker,
        link: Link,
        step: Step,
        microbatches: Sequence[Any],
        seeds: Sequence[int],
        shapes: Sequence[int],
        backward: Backward | None,
    ) -> None:
        self.largest_output = 0  # In elements, of those with a gradient.
        self._worker, self._own, self._link = worker, worker.own, link
        self._step, self._microbatches, self._seeds = step, microbatches, seeds
        self._shapes, self._backward = shapes, backward
        self._measuring: Callable[..., AbstractContextManager[Any]] = _unmeasured
        self._results: dict[int, Result] = {}
        self._returns: dict[tuple[int, int], _Return] = {}
        # For a pass to come: on its way from another rank, or from this rank's other chunk.
        self._inputs: dict[tuple[int, int], Any] = {}
        self._gradients: dict[tuple[int, int], Arrival | list[Tensor]] = {}
        self._outgoing: Any = None  # A send comes straight after its pass.

    def handlers(self, meter: Meter | None) -> list[Callable[[int, int, int], None]]:
        """In the order of the kinds of action. Each takes (chunk, microbatch, peer)."""
        self._measuring = meter.measuring if meter else _unmeasured
        return [
            self.forward,
            self.backward,
            self.send_forward,
            self.receive_forward,
            self.send_backward,
            self.receive_backward,
            self.weights,
        ]

    def results(self) -> list[Result]:
        return [self._results[index] for index in range(len(self._results))]

    @monitor.landmark("the receive for F{chunk}.{index}")
    def receive_forward(self, chunk: int, index: int, peer: int) -> None:
        key = self._own[chunk].number - 1, self._shapes[index]
        self._inputs[chunk, index] = self._link.expect(key, peer)

    @monitor.landmark("action F{chunk}.{index}")
    def forward(self, chunk: int, index: int, peer: int) -> None:
        stage, received = self._own[chunk], self._inputs.pop((chunk, index), None)
        if type(received) is Arrival:
            received = self._link.collect(received)
        self._link.release()
        passage, microbatch = Passage(stage, index, received), self._microbatches[index]
        with self._measuring("F", chunk, index):
            output = self._worker.forward(passage, self._step, microbatch, self._seeds[index])
        if stage.is_last:
            self._keep_result(passage, output)
            return
        if self._backward:
            roots = _differentiable(output)
            shapes = [Shape(x.shape, x.dtype) for x in roots]
            self._returns[chunk, index] = _Return(passage, [*map(get_gradient_edge, roots)], shapes)
            self.largest_output = max(self.largest_output, sum(map(Tensor.numel, roots)))
        if self._is_local(stage.number + 1):
            self._inputs[chunk + 1, index] = handed_over(output)
        else:
            self._outgoing = output

    @monitor.landmark("the send after F{chunk}.{index}")
    def send_forward(self, chunk: int, index: int, peer: int) -> None:
        output, self._outgoing = self._outgoing, None
        self._link.send(output, (self._own[chunk].number, self._shapes[index]), peer)

    @monitor.landmark("the receive for B{chunk}.{index}")
    def receive_backward(self, chunk: int, index: int, peer: int) -> None:
        shapes = self._returns[chunk, index].shapes
        self._gradients[chunk, index] = self._link.expect_tensors(shapes, peer)

    @monitor.landmark("action B{chunk}.{index}")
    def backward(self, chunk: int, index: int, peer: int) -> None:
        assert self._backward is not None
        kept, gradients = (
            self._returns.pop((chunk, index)),
            self._gradients.pop((chunk, index)),
        )
        if isinstance(gradients, Arrival):
            gradients = self._link.collect_tensors(gradients)
        self._link.release()
        with self._measuring("B", chunk, index), self._backward.sink.backward(Pass(chunk, index)):
            # A stage that is frozen, as is all before it, has no roots.
            if kept.roots and not self._backward.is_skipped(index):
                with self._backward.within(index, kept.roots):
                    self._worker.backward(kept.passage, kept.roots, gradients)
        if number := self._own[chunk].number:
            inputs = _differentiable(kept.passage.received)
            gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs]
            if self._is_local(number - 1):
                self._gradients[chunk - 1, index] = gradients
            else:
                self._outgoing = gradients

    @monitor.landmark("the send after B{chunk}.{index}")
    def send_backward(self, chunk: int, index: int, peer: int) -> None:
        gradients, self._outgoing = self._outgoing, None
        self._link.send_tensors(gradients, peer)

    @monitor.landmark("action W{chunk}.{index}")
    def weights(self, chunk: int, index: int, peer: int) -> None:
        assert self._backward is not None
        with self._measuring("W", chunk, index):
            self._backward.sink.weights(Pass(chunk, index))

    def _keep_result(self, passage: Passage, result: Result) -> None:
        (loss, extras), index = result, passage.microbatch
        self._results[index] = Result(None if loss is None else loss.detach(), extras)
        if self._backward:
            assert loss is not None
            key = passage.stage.chunk, index
            self._returns[key] = _Return(passage, _differentiable(loss))
            self._gradients[key] = [self._backward.scales[index]]

    def _is_local(self, number: int) -> bool:
        return self._worker.stages[number].rank == self._own[0].rank


_NOTHING = nullcontext()


def _unmeasured(kind: str, chunk: int, microbatch: int) -> AbstractContextManager[None]:
    return _NOTHING


def _differentiable(tree: Any) -> list[Tensor]:
    return [x for x in tensors_in(tree) if x.requires_grad]
