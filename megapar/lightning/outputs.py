"""Putting together what a step returned for each microbatch, as if it had had the whole batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

_Array = Tensor | np.ndarray


def joined(outputs: Sequence[Any], samples: Sequence[int]) -> Any:
    """Join arrays on dimension 0, and lists that have an item for each sample.

    Of anything else, each microbatch's value is kept, in a list.
    """
    if len(outputs) <= 1 or all(output is None for output in outputs):
        return outputs[0] if outputs else None
    first = outputs[0]
    if all(_has_rows(x) and type(x) is type(first) for x in outputs):
        if any(x.shape[1:] != first.shape[1:] for x in outputs):
            return list(outputs)
        return torch.cat(list(outputs)) if isinstance(first, Tensor) else np.concatenate(outputs)
    if all(map(_lists_samples, outputs, samples)):
        return [item for output in outputs for item in output]
    children, structures = zip(*map(_children, outputs), strict=True)
    if not structures[0].is_leaf() and all(each == structures[0] for each in structures):
        columns = zip(*children, strict=True)
        return tree_unflatten([joined(column, samples) for column in columns], structures[0])
    if all(isinstance(output, Mapping | None) for output in outputs):
        names = dict.fromkeys(name for output in outputs for name in output or {})
        return {name: [x[name] for x in outputs if name in (x or {})] for name in names}
    return list(outputs)


def emptied(output: Any, samples: int) -> Any:
    """Return what `output` would be for no samples, so that joining it to others adds nothing."""
    if _has_rows(output) or _lists_samples(output, samples):
        return output[:0]
    children, structure = _children(output)
    if structure.is_leaf():
        return None
    return tree_unflatten([emptied(child, samples) for child in children], structure)


def _has_rows(value: Any) -> bool:
    return isinstance(value, _Array) and value.ndim > 0


def _lists_samples(value: Any, samples: int) -> bool:
    """Whether `value` has an item for each sample, rather than being several batched arrays."""
    if not isinstance(value, list) or len(value) != samples:
        return False
    return not all(_has_rows(item) and len(item) == samples for item in value)


def _children(value: Any) -> tuple[list[Any], TreeSpec]:
    return tree_flatten(value, is_leaf=lambda node: node is not value)
