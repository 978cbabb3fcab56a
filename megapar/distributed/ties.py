"""Copying and pickling a module that belongs to the ranks of a job.

A deep copy shares its process group, which torch cannot copy. A pickle is refused with the group's
reason, before it can trip over something that says less, such as a class made at run time.
"""

from dataclasses import dataclass
from typing import Any

from torch import nn

from megapar.distributed.group import Group

_ATTRIBUTE = "_megapar_tie"


@dataclass(frozen=True)
class _Tie:
    group: Group

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Tie":
        memo.setdefault(id(self.group.raw), self.group.raw)
        return self


def tie(module: nn.Module, group: Group) -> None:
    """The tie goes first among the attributes, which are copied and pickled in their order."""
    attributes = vars(module)
    tied = {_ATTRIBUTE: _Tie(group)} | attributes
    attributes.clear()
    attributes.update(tied)


def untie(module: nn.Module) -> None:
    vars(module).pop(_ATTRIBUTE, None)
