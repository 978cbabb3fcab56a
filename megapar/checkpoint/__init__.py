"""Checkpoints that are whole or absent, and belong to no layout.

Each rank saves the boxes that it holds, and loads whichever boxes it holds then. `read` works
without torch, so the names that need torch are loaded when they are first used.
"""

import importlib
from typing import TYPE_CHECKING

from megapar.checkpoint._folder import is_checkpoint, remove
from megapar.checkpoint._format import ALONE, LazyTensor, Source
from megapar.checkpoint._pending import Pending
from megapar.checkpoint._read import open_source, read, verify

if TYPE_CHECKING:
    from megapar.checkpoint._load import compare, load
    from megapar.checkpoint._save import Saver, save
    from megapar.checkpoint._sharded import ShardedObject, ShardedTensor
    from megapar.checkpoint._values import storable

__all__ = [
    "ALONE",
    "LazyTensor",
    "Pending",
    "Saver",
    "ShardedObject",
    "ShardedTensor",
    "Source",
    "compare",
    "is_checkpoint",
    "load",
    "open_source",
    "read",
    "remove",
    "save",
    "storable",
    "verify",
]

_HOMES = {
    "Saver": "_save",
    "ShardedObject": "_sharded",
    "ShardedTensor": "_sharded",
    "compare": "_load",
    "load": "_load",
    "save": "_save",
    "storable": "_values",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]
