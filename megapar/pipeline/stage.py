"""The stages of a model that was written for one device.

Every stage runs the model's own step from its first line, so masks and positions need no sending.
Blocks of earlier stages do no work, and the last of them returns what the previous stage sent.
The first block of a later stage ends the step.

A stage may have no blocks. Before all of them, it passes on what the first block would be given.
"""

import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor, nn

from megapar import rng
from megapar.distributed.groups import Group
from megapar.errors import ConfigError
from megapar.pipeline.blocks import costs_around, find_blocks
from megapar.pipeline.options import PipelineOptions
from megapar.pipeline.standins import junk
from megapar.pipeline.trees import map_leaves, tensors_in

NO_PIPELINE = "or use pipeline_model_parallel_size=1."


class Stage(NamedTuple):
    number: int  # Its position in the model.
    rank: int
    chunk: int
    blocks: range
    is_last: bool


WHOLE = Stage(0, 0, 0, range(0), True)  # A model that is not cut.


class Watcher(Protocol):
    """Sees what passes the borders of blocks."""

    def skipped(self, index: int, output: Any) -> None: ...
    def delivered(self, index: int) -> None: ...
    def run(self, index: int, call: Callable[[], Any], arguments: Any) -> Any: ...
    def finish(self, output: Any) -> None: ...


@dataclass
class Passage:
    """One microbatch on its way through a stage."""

    stage: Stage
    microbatch: int
    received: Any = None  # The output of the stage before.
    watcher: Watcher | None = None
    output: Any = None  # Of this stage's last block.
    next_block: int | None = 0  # None once the forward pass is over: calls are recomputation.
    placeholder: Any = None
    versions: list[int] | None = None


class _Done(BaseException):
    """Leaves the step. Not an Exception, so that a model's own handlers let it through."""


class _Border(nn.Module):
    """Mixed into each block's class, to come before its hooks and any recomputation of its own."""

    _megapar_place: tuple["Pipeline", int]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stage, index = self._megapar_place
        return stage.call(index, super().__call__, args, kwargs)


class Pipeline:
    """A model's stages, of which `own` are this rank's. Making it changes nothing; `cut` does."""

    def __init__(
        self, model: nn.Module, options: PipelineOptions, group: Group, device: torch.device
    ) -> None:
        self.path, self.blocks = find_blocks(model, options.blocks)
        dealing = options.dealing
        self._bounds = bounds = dealing.bounds(len(self.blocks), *costs_around(model, self.path))
        places = sorted(
            (dealing.stage(rank, chunk), rank, chunk)
            for rank in range(group.size)
            for chunk in range(dealing.chunks)
        )
        self.stages = [
            Stage(n, rank, chunk, range(bounds[n], bounds[n + 1]), n == len(places) - 1)
            for n, rank, chunk in places
        ]
        self.own = [stage for stage in self.stages if stage.rank == group.index]
        self.chunks = [stage.blocks for stage in self.own]
        self.last_rank = self.stages[-1].rank
        self._device = device
        self._passage: Passage | None = None

    def name(self, index: int) -> str:
        return f"{self.path}.{index}"

    def rank_of(self, index: int) -> int:
        return self.stages[bisect.bisect_right(self._bounds, index) - 1].rank

    def cut(self) -> None:
        classes: dict[type, type] = {}
        for index, block in enumerate(self.blocks):
            plain = type(block)
            if plain not in classes:
                classes[plain] = type(plain.__name__, (_Border, plain), {})
            block.__class__ = classes[plain]
            vars(block)["_megapar_place"] = (self, index)

    @contextmanager
    def holding(self, passage: Passage) -> Iterator[None]:
        """Let blocks be called for `passage`: in its forward pass, or again in its backward."""
        self._passage = passage
        try:
            yield
        finally:
            self._passage = None

    def forward(self, passage: Passage, step: Callable[[], Any]) -> Any:
        """Run `step`. Return its result on the last stage, and what to send on the others."""
        stage = passage.stage
        if stage.number and not (stage.blocks or stage.is_last):
            return passage.received
        with self.holding(passage):
            try:
                result = step()
            except _Done:
                result = passage.output
            else:
                if passage.next_block != len(self.blocks):
                    raise ConfigError(
                        f"The step ended without calling {self.name(passage.next_block or 0)}. A "
                        "pipeline needs each block called once, in order, as block(x) and not "
                        f"block.forward(x). Name the right list in pipeline_blocks, {NO_PIPELINE}"
                    )
        passage.next_block = passage.placeholder = passage.output = None
        return result

    def call(
        self, index: int, block: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        passage = self._admit(index)
        stage, own = passage.stage, passage.stage.blocks
        if index < own.start - 1:
            return self._skip(passage, index)
        if index < own.start:
            return self._deliver(passage, index)
        if index >= own.stop:
            self._leave(passage, index, args, kwargs)
        if index == 0 and stage.number:
            args, kwargs = _with_input(args, kwargs, self._arrive(passage, index))
        rng.branch(index, self._device)
        if passage.watcher is None:
            output = block(*args, **kwargs)
        else:
            output = passage.watcher.run(index, lambda: block(*args, **kwargs), (args, kwargs))
        if index == own.stop - 1 and not stage.is_last and passage.next_block is not None:
            passage.output, passage.versions = output, _versions(output)
            if own.stop == len(self.blocks):  # No later block would end the step.
                raise _Done
        return output

    def _admit(self, index: int) -> Passage:
        passage = self._passage
        if passage is None:
            raise ConfigError(
                f"{self.name(index)} was called outside a training or evaluation step, but this "
                "rank holds only one stage of the model. To use the whole model, load "
                "strategy.full_state_dict() into a new one."
            )
        if passage.next_block is not None:
            if index != passage.next_block:
                after = self.name(passage.next_block - 1) if passage.next_block else "no other"
                raise ConfigError(
                    f"{self.name(index)} was called after {after}. A pipeline needs each block "
                    f"called once in a step, in order. Run the model once, {NO_PIPELINE}"
                )
            passage.next_block += 1
        return passage

    def _skip(self, passage: Passage, index: int) -> Any:
        # Not the received tensors themselves: code between blocks may work on these in place.
        if passage.placeholder is None or passage.watcher is not None:
            passage.placeholder = map_leaves(
                Tensor, lambda x: junk(x.shape, x.dtype, x.device), passage.received
            )
        if passage.watcher is not None:
            passage.watcher.skipped(index, passage.placeholder)
        return passage.placeholder

    def _deliver(self, passage: Passage, index: int) -> Any:
        if passage.watcher is not None:
            passage.watcher.delivered(index)
        return self._arrive(passage, index)

    def _arrive(self, passage: Passage, index: int) -> Any:
        if not torch.is_grad_enabled() and any(
            x.requires_grad for x in tensors_in(passage.received)
        ):
            raise ConfigError(
                f"{self.name(index)} is called under reentrant checkpointing, which would stop "
                "gradients at the edge of a stage. Pass use_reentrant=False to checkpoint()."
            )
        return map_leaves(Tensor, _Arrival.apply, passage.received)

    def _leave(
        self, passage: Passage, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> NoReturn:
        if index == 0:
            passage.output = _arguments(args, kwargs).get(_input_key(args, kwargs))
        elif passage.next_block is not None and _versions(passage.output) != passage.versions:
            raise ConfigError(
                f"The output of {self.name(index - 1)} is changed in place before the next block, "
                "where a stage ends. Use an operation that returns a new tensor."
            )
        raise _Done


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
    return dict(enumerate(args)) | kwargs


def _input_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | str | None:
    """Find a block's hidden state: the first argument that has floating-point tensors."""
    given = _arguments(args, kwargs).items()
    return next((k for k, v in given if any(x.is_floating_point() for x in tensors_in(v))), None)


def _with_input(
    args: tuple[Any, ...], kwargs: dict[str, Any], value: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    key = _input_key(args, kwargs)
    if isinstance(key, int):
        return (*args[:key], value, *args[key + 1 :]), kwargs
    return args, kwargs if key is None else kwargs | {key: value}


def _versions(output: Any) -> list[int]:
    return [x._version for x in tensors_in(output) if not x.is_inference()]


class _Arrival(torch.autograd.Function):
    """The same memory, but not a leaf, so that the model may work on it in place."""

    @staticmethod
    def forward(ctx: Any, received: Tensor) -> Tensor:
        return received.data

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
