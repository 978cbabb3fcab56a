"""Finding out whether some code looks at the values of certain tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from megapar.operators import SHAPE_ONLY
from megapar.trees import tensors_in


class Usage(TorchDispatchMode):
    """Collects the `names` of the tensors that an operator reads or writes, by any view."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.names: list[str] = []
        self._unused = {x.untyped_storage(): name for name, x in tensors.items() if _has_memory(x)}

    def note(self, tree: Any) -> None:
        for tensor in filter(_has_memory, tensors_in(tree)):
            if (name := self._unused.pop(tensor.untyped_storage(), None)) is not None:
                self.names.append(name)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and func.overloadpacket not in SHAPE_ONLY:
            self.note((args, kwargs))
        return func(*args, **(kwargs or {}))


def _has_memory(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided
