"""Everything that a call starts from, kept so that it can be made again with no side effect.

That is more than its tensors. A Hugging Face block appends to a cache among its arguments, and a
block may count its calls or update its buffers. The second call gets copies of all these as they
were before the first, and the copies are then thrown away.
"""

import copy
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from megapar.errors import ConfigError

# Parameters, children and hooks are taken as they are at the second call.
_MACHINERY = frozenset(vars(nn.Module())) - {"training", "_buffers"} | {"forward"}
_CONSTANTS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})
_DEEPEST = 8  # An argument may lead to anything, such as the trainer.
_LONGEST = 1024  # A longer container is a table or a history, and is not looked into.


@dataclass(eq=False, slots=True)
class Kept:
    """One tensor that the call could see."""

    tensor: Tensor  # Without its graph, so that a cache cannot make a cycle through autograd.
    version: int
    requires_grad: bool
    is_copy: bool
    is_buffer: bool = False

    def drop(self) -> None:
        """Let go of the values."""
        self.hold(torch.empty(0, device="meta"))

    def hold(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor, version_of(tensor)

    def thaw(self) -> Tensor:
        tensor = self.tensor
        if self.requires_grad and tensor.is_floating_point() | tensor.is_complex():
            tensor = tensor.detach().requires_grad_()
        # Every buffer, because batch norm changes its own without counting a version.
        is_written = self.is_copy or (self.is_buffer and tensor.is_contiguous())
        return tensor.clone() if is_written else tensor


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Snapshot:
    """The arguments of a call, and the attributes of `module` and all inside it.

    `overwritten` has the positions of the tensors that such calls are known to change in place.
    Those are copied beforehand, and `close` adds to them.
    """

    def __init__(
        self,
        module: nn.Module | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        overwritten: set[int],
    ) -> None:
        self.kept: list[Kept] = []
        self.originals: list[Tensor] = []  # Of `kept`, until `close`.
        self._overwritten = overwritten
        parts = list(module.modules()) if module is not None else []
        attributes = [{k: v for k, v in vars(p).items() if k not in _MACHINERY} for p in parts]
        copier = _Copier(Tensor, self._keep)
        self._arguments = copier.copy((args, kwargs), objects=True)
        self._attributes = [
            (part, copier.copy(own, objects=False))
            for part, own in zip(parts, attributes, strict=True)
        ]
        for _, own in self._attributes:
            for buffer in own["_buffers"].values():
                if isinstance(buffer, Kept):
                    buffer.is_buffer = True
        passed = {id(x) for x in _shallow([*args, *kwargs.values()])}
        pairs = zip(self.originals, self.kept, strict=True)
        self._unread = {id(x): kept for x, kept in pairs if x.requires_grad and id(x) not in passed}

    def watching(self) -> AbstractContextManager[Any]:
        """Note which activations the call reads, of those that it can only reach indirectly.

        A cache has the keys and values of every earlier block, which must not all be kept.
        """
        return _Reads(self._unread) if self._unread else nullcontext()

    def close(self, outputs: list[Tensor]) -> bool:
        """Follow the first call. Return False if it overwrote a tensor that was not copied."""
        spoiled = [i for i, kept in enumerate(self.kept) if _has_changed(kept)]
        self._overwritten.update(spoiled)
        for output in outputs:
            self._unread.pop(id(output), None)
        for kept in self._unread.values():
            kept.drop()
        self._unread, self.originals = {}, []
        return not spoiled

    @contextmanager
    def restored(self, name: str) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        """Give the modules their old attributes for a while, and yield the old arguments."""
        if any(map(_has_changed, self.kept)):
            raise ConfigError(
                f"An input or buffer of {name} was changed in place after it ran, so it cannot be "
                "recomputed. Use an operation that returns a new tensor, as in x = x + y."
            )
        copier = _Copier(Kept, Kept.thaw)
        arguments = copier.copy(self._arguments, objects=True)
        namespaces = [(part, vars(part)) for part, _ in self._attributes]
        try:
            for part, own in self._attributes:
                machinery = {k: v for k, v in vars(part).items() if k in _MACHINERY}
                object.__setattr__(part, "__dict__", machinery | copier.copy(own, objects=False))
            yield arguments
        finally:
            for part, namespace in namespaces:
                object.__setattr__(part, "__dict__", namespace)

    def _keep(self, tensor: Tensor) -> Kept | Tensor:
        if isinstance(tensor, nn.Parameter):
            return tensor
        is_copy = len(self.kept) in self._overwritten
        values = tensor.detach() if tensor.requires_grad else tensor
        values = values.clone() if is_copy else values
        self.kept.append(Kept(values, version_of(values), tensor.requires_grad, is_copy))
        self.originals.append(tensor)
        return self.kept[-1]


def _has_changed(kept: Kept) -> bool:
    return version_of(kept.tensor) != kept.version


def _shallow(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, tuple | list) else (value,)


class _Reads(TorchFunctionMode):
    def __init__(self, unread: dict[int, Kept]) -> None:
        super().__init__()
        self._unread = unread

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in _shallow([*args, *kwargs.values()] if kwargs else args):
            self._unread.pop(id(value), None)
        return func(*args, **kwargs or {})


class _Copier:
    """Copies containers, with `convert(leaf)` for each leaf of one kind. Sharing is kept."""

    def __init__(self, kind: type, convert: Callable[[Any], Any]) -> None:
        self._kind, self._convert = kind, convert
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any, objects: bool, depth: int = 0) -> Any:
        """With `objects`, also copy instances of other classes, unless they are callable."""
        if type(value) in _CONSTANTS:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = self._new(value, objects, depth + 1)
        return self._copies[id(value)]

    def _new(self, value: Any, objects: bool, depth: int) -> Any:
        if isinstance(value, self._kind):
            return self._convert(value)
        if isinstance(value, torch.Generator):
            return torch.Generator(value.device).set_state(value.get_state())
        if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            return copy.deepcopy(value)
        if depth > _DEEPEST:
            return value
        if isinstance(value, tuple):
            items = [self.copy(item, objects, depth) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return getattr(type(value), "_make", type(value))(items)
        is_container = isinstance(value, dict | list | deque | set)
        if not (is_container or (objects and _is_plain_object(value))):
            return value
        try:
            self._copies[id(value)] = twin = copy.copy(value)  # Its items may lead back to it.
        except Exception:  # Its class says how to copy it. A process group, for one, refuses.
            return value
        source, target = (value, twin) if is_container else (vars(value), vars(twin))
        if target is not source and len(source) <= _LONGEST and not isinstance(source, set):
            for key, item in source.items() if isinstance(source, dict) else enumerate(source):
                if (new := self.copy(item, objects, depth)) is not item:
                    target[key] = new
        return twin


def _is_plain_object(value: Any) -> bool:
    is_data = hasattr(value, "__dict__") and not isinstance(value, Tensor | np.ndarray)
    return is_data and not callable(value) and not hasattr(type(value), "__del__")
