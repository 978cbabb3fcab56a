"""What a step does to its module besides computing: appending to lists, counting, updating buffers.

A probe's effects are undone. The last stage's are copied to the others, which never get to the
end of the step, so that `on_validation_epoch_end` finds the same list on every rank.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from megapar import rng

_LARGE_DICT = 256  # A table such as a vocabulary, too costly to look through at every step.
_LARGE_TENSOR = 1 << 16
_CHANGEABLE = (list, deque, set, dict, Tensor)
_TORCH_OWN = frozenset(vars(nn.Module())) - {"_buffers"}


def is_plain(value: Any) -> bool:
    """Whether `value` is only tensors, numbers and text, which mean the same on any rank."""
    plain = Tensor | np.ndarray | np.generic | int | float | str | bytes | None
    return all(
        is_plain(list(leaf)) if isinstance(leaf, set) else isinstance(leaf, plain)
        for leaf in tree_leaves(value)
    )


def undone(module: nn.Module) -> AbstractContextManager[None]:
    """Restore the attributes and buffers of `module` and all inside it."""
    return _restoring(map(vars, module.modules()), is_thorough=True)


@contextmanager
def muted(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Like `undone`, and cheap enough for every pass: for a model, then some modules inside it.

    It never waits for a device, and passes over large tensors and dicts: counters and statistics
    are small, and a table of masks, positions or words is only read.
    """
    first_hook = RemovableHandle.next_id
    with _restoring(map(vars, modules), is_thorough=False):
        yield
    # A model that adds hooks at its first call has just forgotten doing so, and would add more.
    for module in modules[0].modules() if RemovableHandle.next_id > first_hook else ():
        for hooks in module._forward_pre_hooks, module._forward_hooks:
            for key in [key for key in hooks if key >= first_hook]:
                del hooks[key]


@contextmanager
def _restoring(namespaces: Iterable[dict[str, Any]], is_thorough: bool) -> Iterator[None]:
    undo: list[Callable[[], object]] = []
    seen: set[int] = set()
    for namespace in namespaces:
        _remember(namespace, undo, seen, is_thorough)
    try:
        yield
    finally:
        with torch.no_grad():
            for action in undo:
                action()


def _remember(
    value: Any, undo: list[Callable[[], object]], seen: set[int], is_thorough: bool
) -> None:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, list):
        items = value[:]
        undo.append(lambda: value.__setitem__(slice(None), items))
    elif isinstance(value, deque | set):
        members, add = list(value), value.extend if isinstance(value, deque) else value.update
        undo += [value.clear, lambda: add(members)]
    elif isinstance(value, dict) and (is_thorough or len(value) <= _LARGE_DICT):
        entries = dict(value)
        undo.append(lambda: _refill(value, entries))
        for key, entry in entries.items():
            if is_thorough and _is_locked(entry):
                value[key] = entry.clone()
            elif is_thorough and rng.is_generator(entry):
                undo.append(partial(rng.set_state, entry, rng.state_of(entry)))
            elif isinstance(entry, _CHANGEABLE) and (is_thorough or key not in _TORCH_OWN):
                _remember(entry, undo, seen, is_thorough)
    elif _is_writable(value) and (is_thorough or value.numel() <= _LARGE_TENSOR):
        # By value, not by version: batch norm does not count its changes.
        undo.append(partial(_put_back, value, value.detach().clone(), is_thorough))


def _is_locked(value: Any) -> bool:
    """Whether `value` was made in inference mode, and so cannot be added to outside it."""
    is_inference = type(value) is Tensor and value.is_inference()
    return is_inference and not torch.is_inference_mode_enabled()


def _is_writable(value: Any) -> bool:
    is_state = isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
    return is_state and value.layout == torch.strided and 0 not in value.stride()


def _put_back(tensor: Tensor, copy: Tensor, may_wait: bool) -> None:
    if tensor.shape == copy.shape and not ((may_wait or tensor.is_cpu) and tensor.equal(copy)):
        tensor.data.copy_(copy)


def _refill(target: dict[Any, Any], entries: dict[Any, Any]) -> None:
    for key in target.keys() - entries.keys():
        del target[key]
    for key, entry in entries.items():
        if key not in target or target[key] is not entry:
            target[key] = entry


class Change(NamedTuple):
    path: tuple[Any, ...]  # The number of a watched namespace, then keys.
    value: Any
    keep: int | None = None  # For a list: its first `keep` items stay, and `value` follows them.


class Watch:
    """Finds the plain values that were set, changed or appended in `namespaces` since it began."""

    def __init__(self, namespaces: list[dict[str, Any]], ignored: Iterable[str]) -> None:
        self._namespaces, self._ignored = namespaces, frozenset(ignored)
        self._marks = [self._mark_entries(namespace) for namespace in namespaces]

    def changes(self) -> list[Change]:
        pairs = enumerate(zip(self._namespaces, self._marks, strict=True))
        found = (c for i, (now, then) in pairs for c in self._compare((i,), now, then))
        return [change for change in found if is_plain(change.value)]

    def apply(self, changes: list[Change]) -> None:
        """Make here the changes that another rank's watch found."""
        for (*parents, key), value, keep in changes:
            target: Any = self._namespaces
            for parent in parents:
                target = target[parent]
            if keep is None:
                target[key] = value
            else:
                target[key][keep:] = value

    def _mark_entries(self, entries: dict[Any, Any]) -> dict[Any, tuple[Any, Any]]:
        return {k: (v, self._mark(v)) for k, v in entries.items() if k not in self._ignored}

    def _mark(self, value: Any) -> Any:
        if isinstance(value, list):
            return len(value), value[-1:]
        if isinstance(value, dict) and len(value) <= _LARGE_DICT:
            return self._mark_entries(value)
        if isinstance(value, deque):
            return len(value), [id(value[end]) for end in (0, -1) if value]
        if isinstance(value, set):
            return len(value)
        if isinstance(value, Tensor):
            return object() if value.is_inference() else value._version  # It may have none.
        return None

    def _compare(
        self, path: tuple[Any, ...], entries: dict[Any, Any], marks: dict[Any, tuple[Any, Any]]
    ) -> Iterator[Change]:
        for key, value in entries.items():
            if key in self._ignored:
                continue
            here = (*path, key)
            if key not in marks or marks[key][0] is not value:
                yield Change(here, value)
            elif isinstance(value, list):
                length, last = marks[key][1]
                intact = len(value) >= length and all(item is value[length - 1] for item in last)
                if not intact or len(value) > length:
                    yield Change(here, value[length * intact :], length * intact)
            elif isinstance(marks[key][1], dict):
                yield from self._compare(here, value, marks[key][1])
            elif self._mark(value) != marks[key][1]:
                yield Change(here, value)
