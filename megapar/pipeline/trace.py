"""Following values through one forward pass, to learn what a stage needs and whether it can be cut.

Each storage is labelled with the weights and blocks that its values come from. Unlike the autograd
graph, this sees through `detach`, `no_grad`, frozen weights and integers. A stage *needs* whatever
reaches one of its blocks or, on the last stage, anything after them.
"""

import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from megapar.operators import SHAPE_ONLY, written_by
from megapar.pipeline import hooks
from megapar.pipeline.stage import Passage, Pipeline
from megapar.placement import Placement, Table
from megapar.trees import map_leaves, nodes_behind, tensors_in


class _Skipped(NamedTuple):
    """The output of a block on an earlier stage, other than the one that is received."""

    skipped: int


class _Inside(NamedTuple):
    """Made inside a block from its input, and not returned by it."""

    block: int
    inside: bool = True  # Tuples compare by value: this tells it from a _Skipped.


_ACTIVATION = "activation"
_Labels = frozenset[Placement | _Skipped | _Inside | str]


class Trace(TorchDispatchMode):
    """Active during the forward passes of a rank's stages, and given to them as their watcher."""

    def __init__(self, model: nn.Module, pipeline: Pipeline, table: Table) -> None:
        super().__init__()
        self.needed: set[Placement] = set()
        self.complaint: str | None = None
        self.warning: str | None = None
        self._pipeline, self._table = pipeline, table
        self._outside = [
            each for each in model.named_modules() if pipeline.chain.index_of(each[0]) is None
        ]
        self._labels: WeakKeyDictionary[Any, _Labels] = WeakKeyDictionary()
        self._block: int | None = None
        self._made: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # By that block.
        self._cloned = (0, 0)  # The ids of a tensor and its clone, if that was the latest operator.
        self._graph: set[Any] = set()  # The autograd nodes behind the outputs of a stage's blocks.
        self._in_epilogue = self._in_hook = False
        for record in table:
            self._add([record.tensor], frozenset([record]))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func.overloadpacket in SHAPE_ONLY or func.is_view:
            return result
        labels = self._of(tensors_in((args, kwargs)))
        # A value that reaches Python, as by `item`, can go anywhere.
        escapes = isinstance(result, int | float) and not self._in_hook
        if self._block is not None or self._in_epilogue or escapes:
            self._consume(labels)
        if self._block is not None:
            from_input = any(not isinstance(label, Placement) for label in labels)
            labels = frozenset([_Inside(self._block)] if from_input else [])
            self._note_made(func, args, kwargs, result)
        self._add(tensors_in(result) + written_by(func, args, kwargs), labels)
        return result

    def skipped(self, index: int, output: Any) -> None:
        self._add(tensors_in(output), frozenset([_Skipped(index)]))

    def delivered(self, index: int) -> None:
        self._in_epilogue = index == len(self._pipeline.blocks) - 1

    def passed_over(self, index: int, args: Any, kwargs: Any, output: Any) -> None:
        made_up = map_leaves(Tensor, torch.zeros_like, (args, kwargs, output))
        self.skipped(index, made_up)
        self._in_hook = True
        hooks.tell_the_users(self._pipeline.blocks[index], *made_up)
        self._in_hook = False

    def run(self, index: int, call: Callable[[], Any], arguments: Any) -> Any:
        given = tensors_in(arguments)
        self._add(given, frozenset([_ACTIVATION]))
        self._block = index
        output = call()
        self._consume(self._of(tensors_in(output)))
        for tensor in _with_storage(tensors_in(output)):
            self._labels[tensor.untyped_storage()] = frozenset([_ACTIVATION])
        self._block = None
        added = [x for x in tensors_in(arguments) if not any(x is old for old in given)]
        self._check_nothing_kept(index, added)
        if index not in self._pipeline.stages[-1].blocks:
            self._check_no_dead_end(index, [output, _cached_in(arguments)])
        self._made.clear()
        self.delivered(index)
        return output

    def finish(self, passage: Passage, output: Any) -> None:
        """Note what the stage sends on, or what the step returned."""
        received, output = self._pipeline.ends_of(passage, output)
        tensors = tensors_in(output)
        self._consume(self._of(tensors))
        # Kernels that work on raw pointers are invisible above, but not to autograd.
        leaves = tensors_in(
            [getattr(node, "variable", None) for node in nodes_behind(tensors, set())]
        )
        self.needed.update(filter(None, map(self._table.of, leaves)))
        self._in_epilogue = False
        self._graph.clear()
        waiting = {id(x) for x in tensors_in(received) if x.requires_grad}
        if waiting and waiting.isdisjoint(map(id, leaves + tensors)):
            self.warning = (
                f"No gradient passes back through stage {passage.stage.number}, as after detach(), "
                "but earlier weights require one. They get zeros where one process gives None, so "
                "weight decay will shrink them. Freeze them with requires_grad_(False)."
            )

    def _note_made(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        # For the backward pass of `x /= y`, autograd first makes a clone that it alone keeps.
        if any(id(x) == self._cloned[0] for x in written_by(func, args, kwargs)):
            self._made.pop(self._cloned[1], None)
        self._cloned = (id(args[0]), id(result)) if func is torch.ops.aten.clone.default else (0, 0)
        self._made.update({id(x): x for x in tensors_in(result)})

    def _of(self, tensors: Iterable[Tensor]) -> _Labels:
        found = (self._labels.get(x.untyped_storage(), ()) for x in _with_storage(tensors))
        return frozenset().union(*found)

    def _add(self, tensors: Iterable[Tensor], labels: _Labels) -> None:
        for tensor in _with_storage(tensors):
            self._labels[tensor.untyped_storage()] = labels | self._of([tensor])

    def _consume(self, labels: _Labels) -> None:
        name = self._pipeline.name
        user = "the code after the blocks" if self._block is None else name(self._block)
        for label in labels:
            if isinstance(label, Placement):
                self.needed.add(label)
            elif isinstance(label, _Skipped):
                self._complain(
                    f"The output of {name(label.skipped)} reaches {user} without passing through "
                    "the blocks in between, as in `x = x + block(x)`, a long skip or a list of "
                    "hidden states, but stages pass on one block's output only. Carry the value "
                    "through the blocks,"
                )
            elif isinstance(label, _Inside) and label.block != self._block:
                self._complain_of_side_channel(label.block, f"which reaches {user}")

    def _check_nothing_kept(self, index: int, added: list[Tensor]) -> None:
        """Refuse what a later stage might collect, which no trace of that stage could see."""
        places = {"its arguments": added}
        places |= _attributes("its", self._pipeline.blocks[index].named_modules())
        places |= _attributes("the model's", self._outside)
        for place, value in places.items():
            if _Inside(index) in self._of(x for x in tensors_in(value) if x.grad_fn is not None):
                self._complain_of_side_channel(index, f"and leaves it in {place}")

    def _check_no_dead_end(self, index: int, output: Any) -> None:
        """Refuse a differentiable value that outlives the block without leading to its output.

        Autograd has no use for one, so something else holds it, such as a global list of losses.
        """
        nodes_behind(tensors_in(output), self._graph)

        def found() -> bool:
            # An empty one has no value to lose. torch 2.11's `checkpoint` keeps its inputs by one.
            made = (x for x in self._made.values() if x.numel())
            return any(x.grad_fn and x.grad_fn not in self._graph for x in made)

        if found():
            gc.collect()  # A cycle of garbage may be all that holds it.
            if found():
                self._complain_of_side_channel(index, "and keeps it with its gradient")

    def _complain_of_side_channel(self, index: int, detail: str) -> None:
        self._complain(
            f"{self._pipeline.name(index)} computes a value besides its output (an auxiliary loss, "
            f"say), {detail}. Stages pass on outputs only, so other stages' would be lost. Return "
            "it and hand it to the next block, detach it if it is only for display,"
        )

    def _complain(self, problem: str) -> None:
        self.complaint = self.complaint or f"{problem} {self._pipeline.way_out}"


def _with_storage(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    return (x for x in tensors if x.layout == torch.strided)


def _cached_in(arguments: Any) -> list[Any]:
    """Return what transformers keeps for generation, which is for no loss."""
    args, kwargs = arguments
    given = (*args, *kwargs.values())
    caches = [each for each in given if type(each).__module__ == "transformers.cache_utils"]
    return [vars(layer) for cache in caches for layer in getattr(cache, "layers", ())]


def _attributes(owner: str, modules: Iterable[tuple[str, nn.Module]]) -> dict[str, Any]:
    return {
        f"{owner} attribute {f'{path}.{name}'.lstrip('.')!r}": value
        for path, module in modules
        for name, value in vars(module).items()
    }
