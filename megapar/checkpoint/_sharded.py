"""A rank's state: boxes of global tensors, nested among common values."""

import operator
import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from megapar.checkpoint._chunks import itemsize_of
from megapar.checkpoint._format import Dims, LazyTensor
from megapar.checkpoint._native import COMMON
from megapar.checkpoint._tensors import DTYPE_NAMES, why_unstorable
from megapar.errors import CheckpointError

_MAX_DIMS = 32


@dataclass(eq=False)
class ShardedTensor:
    """`data` is the box at `global_offset` of the tensor `key`, whose shape is `global_shape`.

    Where ranks hold copies, the one with `replica_id` 0 (or all zeros) is saved; a load fills all.
    The first `prepend_axis_num` axes exist only globally, as the layer does in a stack of layers.
    With `allow_shape_mismatch`, a load takes what the saved tensor has of the box, and zeros for
    the rest. `save` and `load` check the fields, so that one rank's mistake raises on every rank.
    """

    key: str
    data: torch.Tensor
    global_shape: Sequence[int]
    global_offset: Sequence[int]
    replica_id: int | tuple[int, ...] = 0
    prepend_axis_num: int = 0
    allow_shape_mismatch: bool = False

    @classmethod
    def from_rank_offsets(
        cls,
        key: str,
        data: torch.Tensor,
        *rank_offsets: tuple[int, int, int],
        replica_id: int | tuple[int, ...] = 0,
        prepend_axis_num: int = 0,
        allow_shape_mismatch: bool = False,
    ) -> Self:
        """Return a cell of a regular grid. Each `(axis, index, count)` divides a global axis."""
        cell = [1] * prepend_axis_num + list(data.shape)
        shape, offset = cell.copy(), [0] * len(cell)
        for axis, index, count in rank_offsets:
            if not (0 <= axis < len(cell) and 0 <= index < count):
                raise CheckpointError(
                    f"{key!r} has the rank offset {(axis, index, count)}, which must be "
                    f"(axis, index, count) with 0 <= axis < {len(cell)} and 0 <= index < count"
                )
            shape[axis], offset[axis] = count * cell[axis], index * cell[axis]
        return cls(
            key,
            data,
            tuple(shape),
            tuple(offset),
            replica_id,
            prepend_axis_num,
            allow_shape_mismatch,
        )


@dataclass(eq=False)
class ShardedObject:
    """`data` is the value at `global_offset` in an array of values, such as one for each rank.

    It may be whatever the common part may. Only `replica_id` 0 is saved. A load sets `data`.
    """

    key: str
    data: Any
    global_shape: Sequence[int] = (1,)
    global_offset: Sequence[int] = (0,)
    replica_id: int | tuple[int, ...] = 0

    @property
    def unique_key(self) -> str:
        """Its name in a checkpoint."""
        offset, shape = (".".join(map(str, n)) for n in (self.global_offset, self.global_shape))
        return f"{self.key}/shard_{offset}_{shape}"

    @classmethod
    def from_unique_key(cls, name: str, data: Any = None) -> Self:
        match = re.fullmatch(r"(.+)/shard_((?:\d+\.)*\d+|)_((?:\d+\.)*\d+|)", name)
        if not match:
            raise CheckpointError(f"{name!r} is not of the form 'key/shard_OFFSET_SHAPE'")
        offset, shape = (tuple(int(n) for n in match[i].split(".") if n) for i in (2, 3))
        return cls(match[1], data, shape, offset)


@dataclass(frozen=True, slots=True)
class Piece:
    """A ShardedTensor that has been checked. `data` has every global axis."""

    key: str
    data: torch.Tensor
    global_shape: Dims
    offset: Dims
    is_main: bool
    allow_shape_mismatch: bool = False

    @property
    def dtype(self) -> str:
        return DTYPE_NAMES[self.data.dtype]

    @property
    def shape(self) -> Dims:
        return tuple(self.data.shape)

    def part(self, offset: Dims, shape: Dims) -> "Piece":
        """Return a view of the box at the global `offset`."""
        if shape == self.shape:
            return self
        sides = zip(offset, self.offset, shape, strict=True)
        data = self.data[tuple(slice(at - first, at - first + size) for at, first, size in sides)]
        return Piece(self.key, data, self.global_shape, offset, self.is_main)


@dataclass(frozen=True, slots=True)
class Value:
    """A ShardedObject that has been checked, and the keys that lead to it through dicts alone."""

    leaf: ShardedObject
    name: str
    global_shape: Dims
    offset: Dims
    is_main: bool
    place: tuple[Any, ...] | None


@dataclass
class Leaves:
    """A state taken apart."""

    pieces: list[Piece] = field(default_factory=list)
    lazy: list[LazyTensor] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    common: Mapping[Any, Any] = field(default_factory=dict)


def split(state: Mapping[Any, Any]) -> Leaves:
    """Return the sharded leaves of `state`, and the rest of it. `state` is not changed."""
    if not isinstance(state, Mapping):
        raise CheckpointError(f"state must be a dict, not {type(state).__name__}")
    leaves = Leaves()
    try:
        leaves.common = _without_sharded(state, (), leaves)
    except RecursionError:
        raise CheckpointError("state is nested too deeply, or contains itself") from None
    return leaves


def _without_sharded(value: Any, place: tuple[Any, ...] | None, leaves: Leaves) -> Any:
    if not isinstance(value, Mapping | list | tuple):
        return value
    kept, is_changed = {}, False
    for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        within = (*place, name) if place is not None and isinstance(value, Mapping) else None
        if isinstance(item, ShardedTensor):
            leaves.pieces.append(_checked(item))
        elif isinstance(item, ShardedObject):
            leaves.values.append(_checked_object(item, within))
        elif isinstance(item, LazyTensor):
            leaves.lazy.append(_checked_lazy(item))
        else:
            kept[name] = _without_sharded(item, within, leaves)
        is_changed = is_changed or name not in kept or kept[name] is not item
    if not is_changed:
        return value
    if isinstance(value, Mapping):
        return OrderedDict(kept) if isinstance(value, OrderedDict) else kept
    return list(kept.values()) if isinstance(value, list) else tuple(kept.values())


def _checked(leaf: ShardedTensor) -> Piece:
    key, data = _key(leaf.key), leaf.data
    if not isinstance(data, torch.Tensor):
        raise CheckpointError(f"the data of {key!r} must be a tensor, not {type(data).__name__}")
    if reason := why_unstorable(data):
        raise CheckpointError(f"the data of {key!r} {reason}")
    data = data.detach()
    if leaf.prepend_axis_num != 0:
        (count,) = _counts(key, "prepend_axis_num", (leaf.prepend_axis_num,))
        data = data[(None,) * min(count, _MAX_DIMS + 1)]
    shape, offset = _box(key, leaf.global_shape, leaf.global_offset, data.shape)
    return Piece(key, data, shape, offset, _is_main(leaf), leaf.allow_shape_mismatch)


def _checked_object(leaf: ShardedObject, place: tuple[Any, ...] | None) -> Value:
    key = _key(leaf.key)
    cell = (1,) * len(_counts(key, "global_shape", leaf.global_shape))
    shape, offset = _box(key, leaf.global_shape, leaf.global_offset, cell)
    name = ShardedObject(key, None, shape, offset).unique_key
    return Value(leaf, name, shape, offset, _is_main(leaf), place)


def _checked_lazy(leaf: LazyTensor) -> LazyTensor:
    itemsize_of(_key(leaf.key), leaf.dtype)
    extent = _counts(leaf.key, "shape", leaf.shape)
    shape, offset = _box(leaf.key, leaf.global_shape, leaf.offset, extent)
    return LazyTensor(leaf.key, leaf.dtype, shape, offset, extent, leaf.fetch)


def _key(key: str) -> str:
    if not isinstance(key, str) or not key or not key.isprintable() or key == COMMON:
        raise CheckpointError(f"key={key!r} must be a printable string, and not '' or {COMMON!r}")
    return key


def _box(
    key: str, global_shape: Sequence[int], global_offset: Sequence[int], extent: Sequence[int]
) -> tuple[Dims, Dims]:
    shape = _counts(key, "global_shape", global_shape)
    offset = _counts(key, "global_offset", global_offset)
    stops = map(operator.add, offset, extent)
    if not len(shape) == len(offset) == len(extent) or any(map(operator.gt, stops, shape)):
        raise CheckpointError(
            f"{key!r} has data of shape {tuple(extent)} at global_offset={offset}, "
            f"which is not a box within global_shape={shape}"
        )
    return shape, offset


def _is_main(leaf: ShardedTensor | ShardedObject) -> bool:
    replica = leaf.replica_id if isinstance(leaf.replica_id, Sequence) else (leaf.replica_id,)
    return not any(_counts(leaf.key, "replica_id", replica))


def _counts(key: str, name: str, value: Sequence[int]) -> tuple[int, ...]:
    try:
        counts = tuple(map(operator.index, value))
        if not counts or (len(counts) <= _MAX_DIMS and min(counts) >= 0 and max(counts) < 2**60):
            return counts
    except TypeError:
        pass
    raise CheckpointError(
        f"{key!r} has {name}={value!r}, which must be up to {_MAX_DIMS} non-negative integers"
    )
