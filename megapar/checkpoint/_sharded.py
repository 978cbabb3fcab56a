"""A rank's state: boxes of global tensors, nested among common values."""

import operator
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from megapar.checkpoint._read import COMMON, DTYPES
from megapar.errors import CheckpointError

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}

_MAX_DIMS = 32


@dataclass(eq=False)
class ShardedTensor:
    """`data` is the box at `global_offset` of the tensor `key`, whose shape is `global_shape`.

    Where ranks hold copies, the one with `replica_id` 0 (or all zeros) is saved; a load fills all.
    `save` and `load` check the fields, so that one rank's mistake raises on every rank.
    """

    key: str
    data: torch.Tensor
    global_shape: Sequence[int]
    global_offset: Sequence[int]
    replica_id: int | tuple[int, ...] = 0


@dataclass(frozen=True, slots=True)
class Piece:
    """A ShardedTensor that has been checked."""

    key: str
    data: torch.Tensor
    global_shape: tuple[int, ...]
    offset: tuple[int, ...]
    is_main: bool


def split(state: Mapping[Any, Any]) -> tuple[list[Piece], Mapping[Any, Any]]:
    """Return the sharded leaves of `state`, and the rest of it. `state` is not changed."""
    if not isinstance(state, Mapping):
        raise CheckpointError(f"state must be a dict, not {type(state).__name__}")
    leaves: list[ShardedTensor] = []
    try:
        common = _without_sharded(state, leaves)
    except RecursionError:
        raise CheckpointError("state is nested too deeply, or contains itself") from None
    return [_checked(leaf) for leaf in leaves], common


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` as plain, contiguous CPU memory, copying only if it is not."""
    return tensor.detach().resolve_conj().resolve_neg().contiguous().cpu()


def why_unstorable(tensor: torch.Tensor) -> str | None:
    """Return what is wrong with `tensor`, as in "a tensor that ...", or None."""
    if tensor.dtype not in DTYPE_NAMES:
        return f"has the unsupported dtype {tensor.dtype}"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is not dense"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, not plain memory"
    if tensor.numel() and (tensor.is_meta or not tensor.untyped_storage().nbytes()):
        return "has no memory (it is on the meta device, or was freed)"
    return None


def _without_sharded(value: Any, leaves: list[ShardedTensor]) -> Any:
    if not isinstance(value, Mapping | list | tuple):
        return value
    before, kept = len(leaves), {}
    for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        if isinstance(item, ShardedTensor):
            leaves.append(item)
        else:
            kept[name] = _without_sharded(item, leaves)
    if len(leaves) == before:
        return value
    if isinstance(value, Mapping):
        return OrderedDict(kept) if isinstance(value, OrderedDict) else kept
    return list(kept.values()) if isinstance(value, list) else tuple(kept.values())


def _checked(leaf: ShardedTensor) -> Piece:
    key, data = leaf.key, leaf.data
    if not isinstance(key, str) or not key or not key.isprintable() or key == COMMON:
        raise CheckpointError(f"key={key!r} must be a printable string, and not '' or {COMMON!r}")
    if not isinstance(data, torch.Tensor):
        raise CheckpointError(f"the data of {key!r} must be a tensor, not {type(data).__name__}")
    if reason := why_unstorable(data):
        raise CheckpointError(f"the data of {key!r} {reason}")
    shape = _counts(key, "global_shape", leaf.global_shape)
    offset = _counts(key, "global_offset", leaf.global_offset)
    if not len(shape) == len(offset) == data.ndim or any(
        start + size > whole for start, size, whole in zip(offset, data.shape, shape, strict=True)
    ):
        raise CheckpointError(
            f"{key!r} has data of shape {tuple(data.shape)} at global_offset={offset}, "
            f"which is not a box within global_shape={shape}"
        )
    replica = leaf.replica_id if isinstance(leaf.replica_id, Sequence) else (leaf.replica_id,)
    return Piece(key, data, shape, offset, not any(_counts(key, "replica_id", replica)))


def _counts(key: str, field: str, value: Sequence[int]) -> tuple[int, ...]:
    try:
        counts = tuple(map(operator.index, value))
        if len(counts) <= _MAX_DIMS and all(0 <= count < 2**60 for count in counts):
            return counts
    except TypeError:
        pass
    raise CheckpointError(
        f"{key!r} has {field}={value!r}, which must be up to {_MAX_DIMS} non-negative integers"
    )
