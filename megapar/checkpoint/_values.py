"""Python values as bytes, without pickle: decoding builds only the types named here.

A value is JSON followed by raw bytes. JSON's scalars stand for themselves; any other value is an
array of a tag and its fields. The tags are part of the checkpoint format.
"""

import json
import math
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megapar.checkpoint._chunks import DTYPES
from megapar.checkpoint._tensors import DTYPE_NAMES, on_host, why_unstorable
from megapar.errors import CheckpointError

_MAX_DEPTH = 64

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_ALL_TORCH_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
# Values that are rebuilt by a call with their fields.
_BUILDERS: dict[str, Callable[..., object]] = {
    "int": lambda digits: int(digits, 16),
    "float": float,
    "range": range,
    "path": Path,
    "timedelta": timedelta,
    "dtype": _ALL_TORCH_DTYPES.__getitem__,
    "device": torch.device,
}


def storable(value: object) -> bool:
    """Return whether `value` can be in the common part of a checkpoint."""
    try:
        _encode(value, "value", bytearray(), 0)
    except CheckpointError:
        return False
    return True


def encode(value: object, name: str) -> bytearray:
    """Return the bytes of `value`. An error calls it `name`."""
    raw = bytearray()
    text = json.dumps(_encode(value, name, raw, 0), separators=(",", ":")).encode()
    raw[:0] = len(text).to_bytes(8, "little") + text
    return raw


def decode(data: bytes | bytearray) -> Any:
    end = 8 + int.from_bytes(data[:8], "little")
    try:
        return _decode(json.loads(data[8:end]), memoryview(data)[end:])
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise CheckpointError(f"a stored value is malformed: {error!r}") from error


def _encode(value: Any, where: str, raw: bytearray, depth: int) -> Any:
    """Types match exactly, since a subclass would come back without what makes it one."""
    kind = type(value)
    if depth > _MAX_DEPTH:
        raise CheckpointError(f"{where} is nested too deeply, or contains itself")
    if value is None or kind is bool or kind is str:
        return value
    if kind is int:
        return value if abs(value) <= 2**53 else ["int", hex(value)]
    if kind is float:
        return value if math.isfinite(value) else ["float", str(value)]
    if isinstance(value, Mapping | Namespace):
        node = [_TAGS.get(kind, "dict")]
        for key, item in (vars(value) if isinstance(value, Namespace) else value).items():
            node.append(_encode(key, f"a key of {where}", raw, depth + 1))
            node.append(_encode(item, f"{where}[{key!r}]", raw, depth + 1))
        return node
    if kind in _TAGS:
        items = (_encode(item, f"{where}[{i}]", raw, depth + 1) for i, item in enumerate(value))
        return [_TAGS[kind], *items]
    return _encode_leaf(value, where, raw)


def _encode_leaf(value: Any, where: str, raw: bytearray) -> list[Any]:
    kind = type(value)
    if kind is bytes:
        return ["bytes", *_append(raw, value)]
    if kind is range:
        return [
            "range",
            *(_encode(n, where, raw, 0) for n in (value.start, value.stop, value.step)),
        ]
    if kind is timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if kind is torch.dtype:
        return ["dtype", str(value).removeprefix("torch.")]
    if kind is torch.device:
        return ["device", str(value)]
    if isinstance(value, Path):
        return ["path", str(value)]
    if isinstance(value, torch.Tensor):
        if reason := why_unstorable(value):
            raise CheckpointError(f"{where} is a tensor that {reason}")
        # A copy, since handing a tensor to NumPy makes its storage unresizable for good.
        flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
        data = flat.copy_(on_host(value).view(-1)).view(torch.uint8).numpy().data
        return ["tensor", DTYPE_NAMES[value.dtype], list(value.shape), *_append(raw, data)]
    if kind is np.ndarray or isinstance(value, np.generic):
        tag, array = "ndarray" if kind is np.ndarray else "scalar", np.asarray(value)
        name = _numpy_name(array.dtype, where)
        return [tag, name, list(array.shape), *_append(raw, array.tobytes())]
    raise CheckpointError(
        f"{where} has type {kind.__module__}.{kind.__qualname__}, which a checkpoint cannot hold, "
        "because loading runs no code from the files. Use numbers, strings, lists, dicts or tensors"
    )


def _numpy_name(dtype: np.dtype[Any], where: str) -> str:
    if dtype.name in DTYPES and dtype.isnative:
        return dtype.name
    if dtype.kind in "iufcmMSU" and dtype.type.__module__ == "numpy":
        return dtype.str
    raise CheckpointError(f"{where} has the unsupported NumPy dtype {dtype}")


def _append(raw: bytearray, data: bytes | memoryview) -> tuple[int, int]:
    start = len(raw)
    raw += data
    return start, len(raw)


def _decode(node: Any, raw: memoryview) -> Any:
    if not isinstance(node, list):
        return node
    tag, *fields = node
    if tag == "bytes":
        return bytes(_slice(raw, *fields))
    if tag in ("tensor", "ndarray", "scalar"):
        return _decode_array(tag, fields[0], fields[1], _slice(raw, *fields[2:]))
    items = [_decode(field, raw) for field in fields]
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(zip(items[::2], items[1::2], strict=True)))
    return _SEQUENCES[tag](items) if tag in _SEQUENCES else _BUILDERS[tag](*items)


def _decode_array(tag: str, name: str, shape: list[int], data: memoryview) -> Any:
    dtype = DTYPES[name] if name in DTYPES else np.dtype(name)
    array = np.frombuffer(data, dtype).reshape(shape)
    if tag != "tensor":
        return array.copy() if tag == "ndarray" else array.copy()[()]
    tensor = torch.empty(array.shape, dtype=_ALL_TORCH_DTYPES[name], device="cpu")
    if data:
        tensor.view(-1).view(torch.uint8).copy_(
            torch.frombuffer(bytearray(data), dtype=torch.uint8)
        )
    return tensor


def _slice(raw: memoryview, start: int, stop: int) -> memoryview:
    if not 0 <= start <= stop <= len(raw):
        raise ValueError(f"bytes {start} to {stop} lie outside the {len(raw)} stored")
    return raw[start:stop]
