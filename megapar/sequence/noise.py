"""Random weights and inputs, on which a block shows the mistakes that fresh weights would hide.

A branch that starts at zero hides all of its own, and small weights give an attention that hardly
looks at positions. Every rank draws the same whole values, and takes its share.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from megapar.positions import Share
from megapar.sequence import arguments


@contextmanager
def random_weights(block: nn.Module, noise: torch.Generator) -> Iterator[None]:
    """Matrices that keep the size of what they multiply, and gains and biases of about a half."""
    own = [
        (module._parameters, name, weight)
        for module in block.modules()
        for name, weight in module._parameters.items()
        if weight is not None and weight.is_floating_point()
    ]
    try:
        for parameters, name, weight in own:
            value = torch.empty(weight.shape, dtype=_precise(weight), device=noise.device)
            if weight.dim() > 1:
                value.normal_(std=max(1, weight.shape[-1]) ** -0.5, generator=noise)
            else:
                value.uniform_(0.25, 0.75, generator=noise)
            parameters[name] = nn.Parameter(value, requires_grad=False)
        yield
    finally:
        for parameters, name, weight in own:
            parameters[name] = weight


def _is_among(x: Tensor, storages: WeakSet[Any]) -> bool:
    return has_storage(x) and x.untyped_storage() in storages


def is_like(x: Tensor, hidden: Tensor, wholes: WeakSet[Any]) -> bool:
    """Whether `x` has the positions of `hidden`, and not just as many."""
    return x is hidden or (x.shape == hidden.shape and not _is_among(x, wholes))


def random_inputs(
    given: Any, hidden: Tensor, share: Share, noise: torch.Generator, wholes: WeakSet[Any]
) -> Any:
    shape = list(hidden.shape)
    shape[share.dim] = share.length

    def change(_: arguments.Path, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        is_run = is_like(x, hidden, wholes)
        if is_run or x.shape == tuple(shape):
            whole = torch.randn(shape, generator=noise, dtype=_precise(x), device=x.device)
        else:
            whole = x.to(_precise(x))
        if _is_among(x, wholes):
            wholes.add(whole.untyped_storage())
        return share.split(whole, share.dim) if is_run else whole

    return arguments.replaced(given, change)


def _precise(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def has_storage(x: Tensor) -> bool:
    return x.layout == torch.strided
