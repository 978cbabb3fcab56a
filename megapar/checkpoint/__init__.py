"""Checkpoints that are whole or absent, and belong to no layout.

Each rank saves the boxes that it holds, and loads whichever boxes it holds then. `read` works
without torch, so the names that need torch are loaded when they are first used.
"""

import importlib
from typing import TYPE_CHECKING

from megapar.checkpoint._folder import is_checkpoint as is_checkpoint
from megapar.checkpoint._folder import remove as remove
from megapar.checkpoint._read import read

if TYPE_CHECKING:
    from megapar.checkpoint._load import load
    from megapar.checkpoint._save import save
    from megapar.checkpoint._sharded import ShardedTensor
    from megapar.checkpoint._values import storable as storable

__all__ = ["ShardedTensor", "load", "read", "save"]

_HOMES = {"ShardedTensor": "_sharded", "load": "_load", "save": "_save", "storable": "_values"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]
