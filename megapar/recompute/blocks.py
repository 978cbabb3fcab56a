"""Making a model's blocks, or parts of them, recompute their activations.

Only `forward` is replaced. A module's own hooks, and the borders of pipeline stages, stay outside
and run once.
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from megapar.recompute.config import CORE_ATTENTION, NORM, Recompute, named
from megapar.recompute.replay import Replay, Saved, Site, is_recomputed

_Forward = Callable[..., Any]
_Handler = Callable[[nn.Module, _Forward, tuple[Any, ...], dict[str, Any]], Any]

# The second calls the first, but a mode does not see inside a function that it has been given.
_ATTENTION = (F.scaled_dot_product_attention, F.multi_head_attention_forward)


@contextmanager
def recomputing(
    stages: Sequence[Sequence[nn.Module]],
    config: Recompute,
    among: Iterable[nn.Module] | None = None,
) -> Iterator[None]:
    """Have this rank's blocks, given by chunk, recompute what `config` says.

    `among` is all the model's blocks, so that all ranks accept or refuse a name together.
    """
    blocks = [block for stage in stages for block in stage]
    config.check(blocks if among is None else among)
    notes = _Notes()
    with ExitStack() as stack:
        for run in (run for stage in stages for run in config.runs(list(stage))):
            _Run(run, notes).install(stack)
        for block in blocks if config.names else ():
            _Selection(block, config.names, notes).install(stack)
        yield


class _Notes:
    """Warnings, each given once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warnings.warn(message, stacklevel=2)


class _Run:
    """Consecutive blocks, of which only the first keeps its input."""

    def __init__(self, blocks: Sequence[nn.Module], notes: _Notes) -> None:
        self._blocks, self._notes = blocks, notes
        self._sites = {block: Site(type(block).__name__, block) for block in blocks}
        self._last: Replay | None = None

    def install(self, stack: ExitStack) -> None:
        for block in self._blocks:
            stack.enter_context(_intercepted(block, self._call))

    def _call(self, block: nn.Module, forward: _Forward, args: Any, kwargs: Any) -> Any:
        previous = None if block is self._blocks[0] else self._last
        replay = Replay(self._sites[block], forward, previous)
        offers = block is not self._blocks[-1]
        self._last = None
        result = replay.record(args, kwargs, offers)
        self._last = replay if offers else None
        if previous is not None:
            if previous.offers_gradient and replay.previous is None:
                self._notes.warn(
                    f"The model changes a {type(block).__name__}'s output before the next gets "
                    "it, so each such block keeps its input, as with recompute_num_layers=1."
                )
            previous.withdraw()
        return result


class _Selection(TorchFunctionMode):
    """The parts of one block that are recomputed. As a mode, it finds the attention."""

    def __init__(self, block: nn.Module, names: Sequence[str], notes: _Notes) -> None:
        super().__init__()
        self._block, self._notes = block, notes
        self._parts = {p for name in names if name != CORE_ATTENTION for p in named(block, name)}
        self._norms = set(named(block, NORM) if NORM in names else ())
        self._seeks_attention, self._found_attention = CORE_ATTENTION in names, False
        self._attention_modules = named(block, CORE_ATTENTION) if self._seeks_attention else []
        self._attention = Site("Attention", None)
        self._sites = {
            p: Site(type(p).__name__, p) for p in (*self._parts, *self._attention_modules)
        }
        self._norm: Replay | None = None  # The latest. Its output is recomputed for its users too.

    def install(self, stack: ExitStack) -> None:
        stack.enter_context(_intercepted(self._block, self._call_block, whole=False))
        for part in self._sites:
            stack.enter_context(_intercepted(part, self._call_part))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ATTENTION:
            self._found_attention = True
            if torch.is_grad_enabled() and not is_recomputed():
                return Replay(self._attention, func, self._norm).record(args, kwargs or {})
        return func(*args, **kwargs or {})

    def _call_block(self, block: nn.Module, forward: _Forward, args: Any, kwargs: Any) -> Any:
        with ExitStack() as stack:
            stack.callback(self._set_norm, None)
            if self._seeks_attention:
                stack.enter_context(self)
            if self._norms:
                stack.enter_context(saved_tensors_hooks(self._pack, Saved.unpack))
            result = forward(*args, **kwargs)
        if self._seeks_attention and not self._found_attention:
            self._take_attention_modules()
        return result

    def _call_part(self, part: nn.Module, forward: _Forward, args: Any, kwargs: Any) -> Any:
        if part not in self._parts:
            return forward(*args, **kwargs)
        replay = Replay(self._sites[part], forward, self._norm)
        result = replay.record(args, kwargs, offers=part in self._norms)
        if part in self._norms:
            self._set_norm(replay)
        return result

    def _take_attention_modules(self) -> None:
        """Attention that is written out has no border but its module's."""
        self._seeks_attention = False
        self._parts.update(self._attention_modules)
        if not self._attention_modules:
            self._notes.warn(
                f"A {type(self._block).__name__} calls no scaled_dot_product_attention and has no "
                "attention module, so 'core_attn' recomputes nothing in it. Name its parts in "
                "recompute_modules, or use recompute_granularity='full'."
            )

    def _set_norm(self, replay: Replay | None) -> None:
        if self._norm is not None:
            self._norm.withdraw()
        self._norm = replay

    def _pack(self, tensor: Tensor) -> Saved:
        return Saved(tensor) if self._norm is None else self._norm.lend(tensor)


@contextmanager
def _intercepted(module: nn.Module, handler: _Handler, whole: bool = True) -> Iterator[None]:
    """Give `handler` the calls that will have a backward pass. It may recompute them `whole`."""
    own = vars(module).get("forward")
    if isinstance(own, MethodType) and own.__self__ is module:
        plain = own.__func__
    else:
        plain = type(module).forward if own is None else lambda _, /, *a, **k: own(*a, **k)

    # A method, so that a deep copy of the model, such as an average, runs its own weights.
    @functools.wraps(type(module).forward)
    def forward(instance: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        trains = instance.training and torch.is_grad_enabled()
        if torch.compiler.is_compiling():  # It cannot trace our hooks, but knows `checkpoint`.
            if trains and whole:
                call = functools.partial(plain, instance, **kwargs)
                return checkpoint(call, *args, use_reentrant=False)
        elif trains and instance is module and not is_recomputed():
            return handler(module, functools.partial(plain, module), args, kwargs)
        return plain(instance, *args, **kwargs)

    vars(module)["forward"] = MethodType(forward, module)
    try:
        yield
    finally:
        if own is None:
            del vars(module)["forward"]
        else:
            vars(module)["forward"] = own
