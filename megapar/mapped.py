"""Tensors that lie in a mapped file of weights, as `from_pretrained` makes them.

Reading one through its mapping would leave its pages in the process until the whole file is
unmapped. Knowing its place in the file, a replay reads it into memory that it can give back.
"""

import ctypes
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from megapar import system
from megapar.errors import CheckpointError

_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"


@contextmanager
def loading_on_this_thread() -> Iterator[None]:
    """Keep transformers from casting weights on other threads, where no dispatch mode sees it."""
    before = os.environ.get(_NO_THREADS)
    os.environ[_NO_THREADS] = "1"
    try:
        yield
    finally:
        os.environ.pop(_NO_THREADS, None)
        if before is not None:
            os.environ[_NO_THREADS] = before


class _Mapping:
    """A file that is mapped at `addresses`, from its byte `start` on."""

    def __init__(self, path: str, addresses: range, start: int) -> None:
        self.path, self.addresses, self.start = path, addresses, start
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    def holds_weights(self) -> bool:
        head = os.pread(self.descriptor, 9, 0)
        return head.startswith(b"PK") or head.endswith(b"\0\0\0\0{")  # torch.save or safetensors


class Reader:
    """Fills a tensor of bytes with what a mapped storage has. It acts as an in-place operator."""

    tags = ()

    def __init__(self, mapping: _Mapping, storage: torch.UntypedStorage) -> None:
        self._mapping, self._address = mapping, storage.data_ptr()

    def __call__(self, target: Tensor) -> None:
        mapping = self._mapping
        room = memoryview((ctypes.c_char * target.nbytes).from_address(target.data_ptr()))
        position = mapping.start + self._address - mapping.addresses.start
        while room:
            count = os.preadv(mapping.descriptor, [room], position)
            if not count:
                raise CheckpointError(f"{mapping.path} was cut short while it was being loaded.")
            room, position = room[count:], position + count


class MappedFiles:
    def __init__(self) -> None:
        # A mapping is sure to be at its addresses only while one of its storages is alive.
        self._known: weakref.WeakKeyDictionary[torch.UntypedStorage, _Mapping]
        self._known = weakref.WeakKeyDictionary()

    def reader_of(self, storage: torch.UntypedStorage) -> Reader | None:
        """Return None unless `storage` is a private mapping of a part of a file of weights."""
        if storage.resizable() or not storage.nbytes():
            return None
        address = storage.data_ptr()
        known = (each for each in self._known.values() if address in each.addresses)
        mapping = next(known, None) or _mapping_at(address)
        if mapping is None or address + storage.nbytes() > mapping.addresses.stop:
            return None
        self._known[storage] = mapping
        return Reader(mapping, storage)


def _mapping_at(address: int) -> _Mapping | None:
    with suppress(OSError):  # Such a tensor is then an ordinary one, and costs its memory.
        for path, addresses, start in system.mapped_files():
            if address in addresses:
                mapping = _Mapping(path, addresses, start)
                return mapping if mapping.holds_weights() else None
    return None
