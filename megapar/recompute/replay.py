"""One call whose activations are dropped, and made again when its backward pass first wants one.

The autograd graph is the first call's, so hooks and the gradient sink see what they always do. The
second call only supplies the tensors that the graph saved, which then live as long as they would
have: a weight gradient that is put off, or a second backward pass, needs no third call.

torch.utils.checkpoint works the same way. It cannot start from another call's recomputed output,
and it repeats a call's side effects.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.backends import cuda

from megapar import positions, rng
from megapar.errors import ConfigError
from megapar.recompute.snapshot import Kept, Snapshot, version_of
from megapar.trees import tensors_in

_call: ContextVar[Literal["first", "second"] | None] = ContextVar("recomputed call", default=None)

# They choose the kernel of scaled_dot_product_attention, on the CPU too, and so what it saves.
_KERNEL_SWITCHES = (
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
)


def is_replaying() -> bool:
    """Whether the running code has run before, and so must not log or count anything."""
    return _call.get() == "second"


def is_recomputed() -> bool:
    """Whether the running code is inside a call that is recomputed as a whole."""
    return _call.get() is not None


@dataclass(frozen=True)
class Site:
    """What all calls of one function in one block have in common."""

    name: str
    module: nn.Module | None  # Whose attributes the function may use.
    overwritten: set[int] = field(default_factory=set)


class _Output(NamedTuple):
    """One of a call's outputs, in some shape."""

    position: int
    shape: torch.Size

    def among(self, outputs: list[Tensor]) -> Tensor:
        return outputs[self.position].detach().reshape(self.shape)


class Saved:
    """A tensor that the graph has saved: at hand, or to be had from `replay`."""

    __slots__ = ("__weakref__", "replay", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.hold(tensor)

    def hold(self, tensor: Tensor) -> None:
        self.replay: Replay | None = None
        self.tensor: Tensor | None = tensor.detach()
        self.version = tensor._version

    def unpack(self) -> Tensor:
        if self.replay is not None:
            self.replay.run()
        assert self.tensor is not None
        if self.tensor._version != self.version:  # Autograd leaves this check to the hooks.
            raise RuntimeError(
                f"A tensor of shape {list(self.tensor.shape)} that the backward pass needs has "
                "been modified by an inplace operation."
            )
        return self.tensor


class _Enough(Exception):
    """Ends a second call that has made all that is needed, usually before its last exchange."""


class Replay:
    """A call to `function`. Inputs that are outputs of `previous` are not kept either."""

    def __init__(
        self, site: Site, function: Callable[..., Any], previous: "Replay | None" = None
    ) -> None:
        self.previous = previous  # After `record`, only if something comes from it.
        self.offers_gradient = False  # Some output on offer requires one.
        self._site, self._function = site, function
        self._saved: list[tuple[weakref.ref[Saved], tuple[Any, ...]]] = []
        self._inherited: list[tuple[Kept, _Output]] = []
        self._lent: list[tuple[weakref.ref[Saved], _Output]] = []
        self._offered: list[tuple[Tensor, int]] = []

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any], offers: bool = False) -> Any:
        """Make the first call. If it `offers` its outputs, they are held until `withdraw`."""
        self._snapshot = snapshot = Snapshot(
            self._site.module, args, kwargs, self._site.overwritten
        )
        for original, kept in zip(snapshot.originals, snapshot.kept, strict=True):
            if self.previous and (output := self.previous._find(original)):
                self._inherited.append((kept, output))
        if not self._inherited:
            self.previous = None
        devices = (x.device for x in snapshot.originals if not (x.is_cpu or x.is_meta))
        self._surroundings = _Surroundings(next(devices, torch.device("cpu")))
        with _calling("first"), saved_tensors_hooks(self._pack, Saved.unpack), snapshot.watching():
            result = self._function(*args, **kwargs)
        outputs = tensors_in(result)
        if snapshot.close(outputs):  # Otherwise this one call keeps its activations.
            for kept, _ in self._inherited:
                kept.drop()
            for reference, _ in self._saved:
                if saved := reference():
                    saved.tensor, saved.replay = None, self
            self._offered = [(x.detach(), version_of(x)) for x in outputs if offers]
            self.offers_gradient = offers and any(x.requires_grad for x in outputs)
        return result

    def lend(self, tensor: Tensor) -> Saved:
        """Save `tensor` for a later operation, at no cost if it is an output on offer."""
        saved = Saved(tensor)
        if output := self._find(tensor):
            saved.tensor, saved.replay = None, self
            self._lent.append((weakref.ref(saved), output))
        return saved

    def withdraw(self) -> None:
        self._offered = []

    def run(self) -> None:
        """Make the second call, after those that its inputs come from."""
        chain = [self]
        while previous := chain[-1].previous:
            chain.append(previous)
        outputs: list[Tensor] = []
        for replay in reversed(chain):
            outputs = replay._repeat(outputs, whole=replay is not self or bool(self._lent))

    def _pack(self, tensor: Tensor) -> Saved:
        # Held until the call ends, which raises no peak: its backward pass needs as much at once.
        saved = Saved(tensor)
        self._saved.append((weakref.ref(saved), _kind(tensor)))
        return saved

    def _find(self, x: Tensor) -> _Output | None:
        """By memory, not identity, because hooks and linear layers take views."""
        if type(x) is not Tensor or not x.requires_grad or x.layout != torch.strided:
            return None
        for position, (output, version) in enumerate(self._offered):
            if _is_same(x, output) and x._version == version_of(output) == version:
                return _Output(position, x.shape)
        return None

    def _repeat(self, inherited: list[Tensor], whole: bool) -> list[Tensor]:
        waiting = self._saved[::-1]

        def pack(tensor: Tensor) -> Tensor:
            if not waiting or waiting[-1][1] != _kind(tensor):
                raise self._differs()
            if (saved := waiting.pop()[0]()) and saved.replay:
                saved.hold(tensor)
            if not waiting and not whole:
                raise _Enough
            return tensor.detach()

        for kept, output in self._inherited:
            kept.hold(output.among(inherited))
        outputs: list[Tensor] = []
        with (
            self._surroundings.restored(),
            self._snapshot.restored(self._site.name) as (args, kwargs),
            _calling("second"),
            saved_tensors_hooks(pack, lambda tensor: tensor),
            suppress(_Enough),
        ):
            outputs = tensors_in(self._function(*args, **kwargs))
        if waiting:
            raise self._differs()
        for kept, _ in self._inherited:
            kept.drop()
        for reference, output in self._lent:
            if (saved := reference()) and saved.replay:
                saved.hold(output.among(outputs))
        return outputs

    def _differs(self) -> ConfigError:
        return ConfigError(
            f"{self._site.name} did other work when it was recomputed than the first time. It may "
            "depend only on its arguments, its own attributes and random numbers. Pass it what it "
            "needs, or recompute other parts with recompute_granularity='selective'."
        )


class _Surroundings:
    """The state of the thread and the process that decides what an operation does."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._rewind = device, rng.bookmark(device)
        self._scope = positions.current_scope()  # For a part of a block that has a share.
        self._kernels = [is_on() for is_on, _ in _KERNEL_SWITCHES]
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", device.type}
        ]

    @contextmanager
    def restored(self) -> Iterator[None]:
        with rng.preserved(self._device), torch.enable_grad(), ExitStack() as stack:
            self._rewind()
            for (is_on, switch), was_on in zip(_KERNEL_SWITCHES, self._kernels, strict=True):
                stack.callback(switch, is_on())
                switch(was_on)
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            stack.enter_context(self._scope())
            yield


@contextmanager
def _calling(which: Literal["first", "second"]) -> Iterator[None]:
    token = _call.set(which)
    try:
        yield
    finally:
        _call.reset(token)


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _is_same(x: Tensor, y: Tensor) -> bool:
    """Whether `x` is `y` or a plain reshaping of it."""
    if type(y) is not Tensor or (x.dtype, x.layout) != (y.dtype, y.layout):
        return False
    if x.untyped_storage() is not y.untyped_storage() or x.storage_offset() != y.storage_offset():
        return False
    if x.is_contiguous() and y.is_contiguous():
        return x.numel() == y.numel()
    return (x.shape, x.stride()) == (y.shape, y.stride())
