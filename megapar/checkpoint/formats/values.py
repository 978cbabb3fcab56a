"""Python values from the outline of a pickle. Only the types named here are ever built."""

import warnings
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megapar.checkpoint._chunks import DTYPES
from megapar.checkpoint._errors import explained
from megapar.checkpoint._tensors import TORCH_DTYPES
from megapar.checkpoint.formats import files, pickles
from megapar.checkpoint.formats.archive import StoredTensor
from megapar.checkpoint.formats.pickles import Instance, Name
from megapar.errors import CheckpointError

# Entries that say how a run was set up. It can go on without them, so an object of any class may
# be left out of these. Elsewhere such an object is an error, unless it is a bystander's.
_SETTINGS = frozenset(
    [
        *("hyper_parameters", "datamodule_hyper_parameters", "args", "config", "cfg"),
        *("hparams_type", "datamodule_hparams_type"),
    ]
)


def build(outline: Any, folder: Path, file: str) -> Any:
    """Return the value of `outline`, which `archive.load` read from `file`."""
    builder = _Builder(folder)
    with explained(file):
        if isinstance(outline, dict):
            value = builder.mapping(outline, lambda key: key in _SETTINGS)
        else:
            value = builder.optional(outline, is_setting=False)
    if builder.left_out:
        warnings.warn(
            f"Objects of {', '.join(sorted(builder.left_out))} in {folder / file} are left out, "
            "because no code is run from a checkpoint.",
            stacklevel=2,
        )
    return None if value is _LEFT_OUT else value


class _UnknownError(Exception):
    def __init__(self, name: Name) -> None:
        self.name = name


_LEFT_OUT = object()


class _Builder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._built: dict[int, Any] = {}
        self.left_out: set[str] = set()

    def optional(self, node: Any, is_setting: bool) -> Any:
        try:
            return self._value(node, is_setting)
        except _UnknownError as unknown:
            if not is_setting and not unknown.name.is_bystander:
                pickles.refuse(unknown.name)
            self.left_out.add(unknown.name.dotted)
            return _LEFT_OUT

    def mapping(self, node: dict[Any, Any], is_setting: Callable[[Any], bool]) -> dict[Any, Any]:
        pairs = (
            (self.optional(key, is_setting(key)), self.optional(item, is_setting(key)))
            for key, item in node.items()
        )
        return type(node)(pair for pair in pairs if not any(x is _LEFT_OUT for x in pair))

    def _value(self, node: Any, is_setting: bool) -> Any:
        if node is None or isinstance(node, bool | int | float | str | bytes):
            return node
        if id(node) not in self._built:
            # The node is kept, so that no later one has its id.
            self._built[id(node)] = node, self._new(node, is_setting)
        return self._built[id(node)][1]

    def _new(self, node: Any, is_setting: bool) -> Any:
        if isinstance(node, dict):
            return self.mapping(node, lambda _: is_setting)
        if isinstance(node, list | tuple | set | frozenset):
            return type(node)(self._value(item, is_setting) for item in node)
        if isinstance(node, StoredTensor):
            return self._tensor(node)
        if isinstance(node, Name):
            return _constant(node)
        if not isinstance(node, Instance):
            raise CheckpointError("its pickle has a storage or a function where a value belongs")
        kind = node.kind.dotted
        if kind == "collections.defaultdict" or kind.endswith(".AttributeDict"):
            return self.mapping(node.items, lambda _: is_setting)
        if kind not in _FROM_ARGS and kind not in _FROM_STATE:
            raise _UnknownError(node.kind)
        if kind in _FROM_ARGS:
            return _FROM_ARGS[kind](*self._value(node.args, is_setting))
        parts = (node.args, node.state, node.elements)
        return _FROM_STATE[kind](*(self._value(part, is_setting) for part in parts))

    def _tensor(self, stored: StoredTensor) -> torch.Tensor:
        dtype = TORCH_DTYPES[stored.dtype]
        if not all(stored.shape):
            return torch.empty(stored.shape, dtype=dtype, device="cpu")
        storage = torch.frombuffer(bytearray(files.read(self._folder, stored.storage)), dtype=dtype)
        return storage.as_strided(stored.shape, stored.strides, stored.skip).clone()


def _constant(name: Name) -> Any:
    module, _, last = name.dotted.rpartition(".")
    if module == "torch" and last in TORCH_DTYPES:
        return TORCH_DTYPES[last]
    if module == "ml_dtypes" and last in DTYPES:
        return DTYPES[last].type
    if name.dotted == "numpy.ndarray":
        return np.ndarray
    raise _UnknownError(name)


def _numpy_dtype(args: tuple[Any, ...], state: tuple[Any, ...], _: Any) -> np.dtype[Any]:
    dtype = np.dtype(args[0])
    if dtype.name in DTYPES or dtype.kind in "SU":
        return dtype.newbyteorder(state[1])
    raise _UnknownError(Name(f"numpy.dtype({dtype})"))


def _numpy_array(_: Any, state: tuple[Any, ...], __: Any) -> Any:
    _version, shape, dtype, is_fortran, data = state
    return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C").copy()


_FROM_ARGS: dict[str, Callable[..., Any]] = {
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.complex": complex,
    "builtins.range": range,
    "builtins.xrange": range,
    "builtins.slice": slice,
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda data=b"": bytearray(memoryview(data)),
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
    "collections.Counter": lambda counts=None: Counter(dict(counts or {})),
    "datetime.timedelta": timedelta,
    "pathlib.PosixPath": Path,
    "pathlib.PurePosixPath": Path,
    "numpy._core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype)[0],
    "torch.Size": torch.Size,
    "torch.device": torch.device,
}

# Each takes an instance's arguments, state and elements.
_FROM_STATE: dict[str, Callable[[Any, Any, Any], Any]] = {
    "argparse.Namespace": lambda _, state, __: Namespace(**(state or {})),
    "collections.deque": lambda args, _, elements: deque(elements, *args[1:]),
    "_io.BytesIO": lambda _, state, __: state[0],  # As bytes, which any format can hold.
    "numpy.dtype": _numpy_dtype,
    "numpy._core.multiarray._reconstruct": _numpy_array,
}
