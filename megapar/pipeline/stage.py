"""The stages of a model that was written for one device.

Every stage runs the model's own step from its first line, so masks and positions need no sending.
Blocks of earlier stages do no work, and the last of them returns what the previous stage sent.
The first block of a later stage ends the step.

A stage may have no blocks. Before all of them, it passes on what the first block would be given.

An encoder's list and a decoder's are one chain. Every stage of the decoder runs the lines between
the two, for which the encoder's last block returns its true output: each stage hands that to the
next beside its own, and the gradients that they all make for it add up on the way back.
"""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor, nn

from megapar import rng
from megapar.distributed.group import Group
from megapar.errors import ConfigError
from megapar.pipeline import hooks
from megapar.pipeline.chain import Chain
from megapar.pipeline.options import PipelineOptions
from megapar.pipeline.standins import junk
from megapar.trees import map_leaves, tensors_in

NO_PIPELINE = "or use pipeline_model_parallel_size=1."
_NO_ENCODER = "or do without encoder ranks and pipeline stages."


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
    def passed_over(self, index: int, args: Any, kwargs: Any, output: Any) -> None: ...
    def run(self, index: int, call: Callable[[], Any], arguments: Any) -> Any: ...
    def finish(self, passage: "Passage", output: Any) -> None: ...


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


class StageEnd(BaseException):
    """Leaves the step. Not an Exception, so that a model's own handlers let it through."""

    def __init__(self, output: Any) -> None:
        self.output = output


class _Instead(NamedTuple):
    """What a block of an earlier stage returns."""

    output: Any


class _Border(nn.Module):
    """Mixed into each block's class, to come before its hooks and any recomputation of its own.

    Where the whole model is compiled, `torch.compile` passes over the border and takes the block.
    """

    _megapar_place: tuple["Pipeline", int]

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        pipeline, index = self._megapar_place
        entry = pipeline.enter(index, args, kwargs)
        if isinstance(entry, _Instead):
            return entry.output
        passage, args, kwargs = entry
        if passage.watcher is None:
            output = super().__call__(*args, **kwargs)
        else:
            call = partial(super().__call__, *args, **kwargs)
            output = passage.watcher.run(index, call, (args, kwargs))
        if index == passage.stage.blocks.stop - 1:
            pipeline.keep(passage, output)
        return output


class Pipeline:
    """A model's stages, of which `own` are this rank's. Making it changes nothing; `cut` does."""

    def __init__(
        self,
        model: nn.Module,
        options: PipelineOptions,
        group: Group,
        device: torch.device,
        chain: Chain | None = None,
    ) -> None:
        self.chain = chain = chain or Chain(model, options)
        self.path, self.blocks, self._encoding = chain.paths[-1], chain.blocks, chain.encoding
        dealing = options.dealing
        self._bounds = bounds = chain.bounds()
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
        # Those that the stages of this rank's grid run between them.
        border = bounds[options.encoder_stages]
        is_encoder = group.index < options.encoder_stages
        self.grid_blocks = range(border) if is_encoder else range(border, len(self.blocks))
        self.way_out = _NO_ENCODER if options.encoder_stages else NO_PIPELINE
        self._arguments = "encoder_blocks and " * bool(options.encoder_stages) + "pipeline_blocks"
        self._device = device
        self._passage: Passage | None = None
        self._spares: dict[bool, Tensor] = {}  # By whether they are for the encoder's list.

    def name(self, index: int) -> str:
        return self.chain.names[index]

    def is_in_other_grid(self, name: str) -> bool:
        """Whether the module called `name` is part of a block that only the other grid runs."""
        index = self.chain.index_of(name)
        return index is not None and index not in self.grid_blocks

    def ends_of(self, passage: Passage, output: Any) -> tuple[Any, Any]:
        """Return what the stage received and its `output`, less what it only hands on."""
        received = self._stands_for(passage, passage.stage.blocks.start - 1)
        return received, output[0] if self._hands_on(passage.stage) else output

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

    def forward(self, passage: Passage, step: Callable[[], Any]) -> Any:
        """Run `step`. Return its result on the last stage, and what to send on the others."""
        stage = passage.stage
        if stage.number and not (stage.blocks or stage.is_last):
            return passage.received
        self._passage = passage
        try:
            result = step()
        except StageEnd:
            result = passage.output
            if self._hands_on(stage):
                result = result, self._stands_for(passage, self._encoding - 1)
        else:
            if passage.next_block != len(self.blocks):
                raise ConfigError(
                    f"The step ended without calling {self.name(passage.next_block or 0)}. A "
                    "pipeline needs each block called once, in order, as block(x) and not "
                    f"block.forward(x). Name the right list in {self._arguments}, {self.way_out}"
                )
        finally:
            self._passage = None
        passage.next_block = passage.placeholder = passage.output = None
        return result

    def backward(self, passage: Passage, run: Callable[[], object]) -> None:
        """Call `run`, in which the model's own checkpointing may call the blocks again."""
        self._passage = passage
        try:
            run()
        finally:
            self._passage = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter(
        self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Instead | tuple[Passage, tuple[Any, ...], dict[str, Any]]:
        """Return what to call a block of this stage with, or the output of an earlier one."""
        passage = self._admit(index)
        stage, own = passage.stage, passage.stage.blocks
        if index < own.start:
            return _Instead(self._pass_over(passage, index, args, kwargs))
        if index >= own.stop:
            self._leave(passage, index, args, kwargs)
        if index == 0 and stage.number:
            args, kwargs = _with_input(args, kwargs, self._arrive(passage, index))
        rng.branch(index, self._device)
        return passage, args, kwargs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def keep(self, passage: Passage, output: Any) -> None:
        """Take the output of the stage's last block."""
        if not passage.stage.is_last and passage.next_block is not None:
            passage.output, passage.versions = output, _versions(output)
            if passage.stage.blocks.stop in (self._encoding, len(self.blocks)):
                raise StageEnd(passage.output)  # What follows a list is for later stages to run.

    def amend(self, output: Any) -> None:
        """Send `output` in place of that of the block just called, if it ends this stage."""
        passage = self._passage
        if passage is not None and passage.next_block == passage.stage.blocks.stop:
            passage.output, passage.versions = output, _versions(output)

    def _hands_on(self, stage: Stage) -> bool:
        """Whether the stage sends a pair: its own output, and then the encoder's."""
        return 0 < self._encoding <= stage.blocks.start and not stage.is_last

    def _stands_for(self, passage: Passage, index: int) -> Any:
        """Return the received output of the list that has the earlier block `index`."""
        is_pair = 0 < self._encoding < passage.stage.blocks.start
        return passage.received[index < self._encoding] if is_pair else passage.received

    def _pass_over(self, passage: Passage, index: int, args: tuple[Any, ...], kwargs: Any) -> Any:
        if passage.watcher is not None:
            passage.watcher.passed_over(index, args, kwargs, self._stands_for(passage, index))
        is_received = index + 1 in (passage.stage.blocks.start, self._encoding)
        output = self._deliver(passage, index) if is_received else self._skip(passage, index)
        hooks.tell_transformers(self.blocks[index], args, output)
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
                    f"called once in a step, in order. Run the model once, name the right list "
                    f"in {self._arguments}, {self.way_out}"
                )
            passage.next_block += 1
        return passage

    def _skip(self, passage: Passage, index: int) -> Any:
        like = self._stands_for(passage, index)
        # Not the received tensors themselves: code between blocks may work on these in place.
        if passage.watcher is not None:  # It tells the blocks' outputs apart by their memory.
            output = map_leaves(Tensor, _junk_like, like)
            passage.watcher.skipped(index, output)
            return output
        if passage.placeholder is None:
            spare_like = partial(self._spare_like, index < self._encoding)
            make = spare_like if isinstance(like, Tensor) else _junk_like
            passage.placeholder = map_leaves(Tensor, make, like)
        return passage.placeholder

    def _spare_like(self, encodes: bool, x: Tensor) -> Tensor:
        """Return junk without filling it anew for each microbatch."""
        spare = self._spares.get(encodes)
        if spare is None or spare._version or (spare.shape, spare.dtype) != (x.shape, x.dtype):
            with torch.inference_mode(False):
                self._spares[encodes] = spare = _junk_like(x)
        return spare.detach()

    def _deliver(self, passage: Passage, index: int) -> Any:
        if passage.watcher is not None:
            passage.watcher.delivered(index)
        passage.placeholder = None  # The next list's outputs have other shapes.
        output = self._arrive(passage, index)
        if index < self._encoding and self._hands_on(passage.stage):
            return map_leaves(Tensor, Tensor.clone, output)  # The model may change it in place.
        return output

    def _arrive(self, passage: Passage, index: int) -> Any:
        received = self._stands_for(passage, index)
        if not torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(received)):
            raise ConfigError(
                f"{self.name(index)} is called under reentrant checkpointing, which would stop "
                "gradients at the edge of a stage. Pass use_reentrant=False to checkpoint()."
            )
        return map_leaves(Tensor, not_a_leaf, received)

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
        raise StageEnd(passage.output)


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


def _junk_like(x: Tensor) -> Tensor:
    return junk(x.shape, x.dtype, x.device)


def not_a_leaf(x: Tensor) -> Tensor:
    """Return the same memory, neither as a leaf nor as a view, for the model to change in place."""
    return torch.ops.aten._unsafe_view.default(x, x.shape) if x.requires_grad else x
