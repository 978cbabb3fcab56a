"""Facts about ATen operators, for the dispatch modes that watch a model run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from megapar.trees import tensors_in

_aten = torch.ops.aten

# These look at their tensor argument's shape and type, and not at its values.
SHAPE_ONLY = {
    _aten.empty_like,
    _aten.full_like,
    _aten.new_empty,
    _aten.new_empty_strided,
    _aten.new_full,
    _aten.new_ones,
    _aten.new_zeros,
    _aten.ones_like,
    _aten.rand_like,
    _aten.randint_like,
    _aten.randn_like,
    _aten.zeros_like,
}

# These replace every value of their first argument, whatever it was.
OVERWRITING = {_aten.copy_, _aten.fill_, _aten.normal_, _aten.uniform_, _aten.zero_}


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled code as it was written. What it meets under a mode, it never compiles again."""
    with torch.compiler.set_stance("force_eager"):
        yield


def written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the arguments that `operator` changes in place."""
    values = [
        args[position] if position < len(args) else kwargs.get(formal.name)
        for position, formal in enumerate(operator._schema.arguments)
        if formal.alias_info is not None and formal.alias_info.is_write
    ]
    return tensors_in(values)
