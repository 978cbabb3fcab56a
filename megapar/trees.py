"""Trees of tensors, as blocks take and return them. Quick for the usual tree of one tensor."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


def tensors_in(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def map_leaves(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    return function(tree) if isinstance(tree, kind) else tree_map_only(kind, function, tree)


def nodes_behind(tensors: list[Tensor], seen: set[Any]) -> list[Any]:
    """Return the autograd nodes behind `tensors` that are not yet `seen`, and add them to it."""
    found: list[Any] = []
    pending: list[Any] = [x.grad_fn for x in tensors]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            found.append(node)
            pending += [parent for parent, _ in node.next_functions]
    return found
