"""Finding, on the first batch, the weights that a step reads outside the calls of their unit."""

import re
from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from megapar.sharding.units import Unit

_VALUE_ATTRIBUTES = frozenset(("data", "T", "mT", "H", "mH", "real", "imag"))
_SHAPE_METHOD = re.compile(
    r"size|n?dim(ension)?|numel|nelement|stride|element_size|is_\w+|new_\w+|untyped_storage"
    r"|data_ptr|requires_grad_|register_\w+|__(len|hash|set)__"
)


class Reads(TorchFunctionMode):
    """Calls `before` with the unit of each weight whose values are about to be read."""

    def __init__(self, units: list[Unit], before: Callable[[Unit], None]) -> None:
        super().__init__()
        self._before = before
        self._unit_of = {id(record.tensor): unit for unit in units for record in unit.records}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for argument in (*args, *kwargs.values()):
            for item in argument if isinstance(argument, list | tuple) else (argument,):
                if (unit := self._unit_of.get(id(item))) and _reads_values(func):
                    self._before(unit)
        return func(*args, **kwargs)


def _reads_values(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(func.__self__, "__name__", "") in _VALUE_ATTRIBUTES
    return not _SHAPE_METHOD.fullmatch(name)
