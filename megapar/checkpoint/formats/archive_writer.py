"""Writing what `torch.save` writes, as a stream of parts in which no tensor need ever be whole."""

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from megapar.checkpoint._chunks import DTYPES, row_major
from megapar.checkpoint._format import Dims
from megapar.checkpoint._tensors import DTYPE_NAMES, TORCH_DTYPES
from megapar.checkpoint.formats.archive import LOCAL_HEADER, STORAGE_CLASSES

_ALIGNMENT = 64  # Of each record's bytes, for torch.load(mmap=True).
_EXTRA_HEADER = struct.Struct("<2sH")
_ZIP64_EXTRA_NBYTES = 20


@dataclass(frozen=True, eq=False)
class Streamed:
    """A tensor whose row-major bytes `blocks` yields, as flat arrays, when they are due."""

    dtype: str
    shape: Dims
    blocks: Callable[[], Iterable[NDArray[np.uint8]]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


def dump(value: Any) -> Iterator[Any]:
    """Yield the bytes of `value`, in which a `Streamed` stands for a tensor."""
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(value)
    records: list[tuple[str, int, Iterable[Any]]] = [
        (name, len(data), [data])
        for name, data in {"data.pkl": pickled.getvalue(), "byteorder": b"little"}.items()
    ]
    records += [(f"data/{i}", t.nbytes, _blocks(t)) for i, t in enumerate(pickler.tensors)]
    records.append(("version", 2, [b"3\n"]))
    sink = _Sink()
    with zipfile.ZipFile(sink, "w") as zipped:  # type: ignore[call-overload]
        for name, nbytes, blocks in records:
            large = 2 * nbytes > zipfile.ZIP64_LIMIT
            with zipped.open(_aligned(name, sink.tell(), large), "w", force_zip64=large) as record:
                for block in blocks:
                    record.write(block)
                    yield from sink.take()
    yield from sink.take()


def _blocks(tensor: Streamed) -> Iterator[NDArray[np.uint8]]:
    yield from tensor.blocks()


def _aligned(name: str, position: int, large: bool) -> zipfile.ZipInfo:
    info = zipfile.ZipInfo(f"archive/{name}")
    start = position + LOCAL_HEADER.size + len(info.filename) + _EXTRA_HEADER.size
    padding = -(start + large * _ZIP64_EXTRA_NBYTES) % _ALIGNMENT
    info.extra = _EXTRA_HEADER.pack(b"FB", padding) + bytes(padding)
    return info


class _Sink:
    """A file that cannot seek, and keeps what is written without copying it."""

    def __init__(self) -> None:
        self._parts: list[Any] = []
        self._nbytes = 0

    def write(self, data: Any) -> int:
        self._parts.append(data)
        self._nbytes += len(data)
        return len(data)

    def tell(self) -> int:
        return self._nbytes

    def flush(self) -> None:
        return

    def take(self) -> Iterator[Any]:
        """Yield what was written since the last call, with the framing joined into few parts."""
        parts, self._parts = self._parts, []
        framing = bytearray()
        for part in parts:
            if isinstance(part, bytes):
                framing += part
            else:
                yield from (bytes(framing), part) if framing else (part,)
                framing.clear()
        if framing:
            yield bytes(framing)


@dataclass(frozen=True)
class _Storage:
    identity: tuple[Any, ...]


class _Pickler(pickle.Pickler):
    """Names torch's private functions because they are the file format."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.tensors: list[Streamed] = []

    def persistent_id(self, value: Any) -> Any:
        return value.identity if isinstance(value, _Storage) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            data = value.reshape(-1).view(torch.uint8).numpy() if value.numel() else b""
            value = Streamed(
                DTYPE_NAMES[value.dtype],
                tuple(value.shape),
                lambda: [np.frombuffer(data, np.uint8)],
            )
        if not isinstance(value, Streamed):
            return NotImplemented
        key = str(len(self.tensors))
        self.tensors.append(value)
        layout: tuple[Any, ...] = (0, value.shape, row_major(value.shape), False, OrderedDict())
        if value.dtype in STORAGE_CLASSES:
            kind = getattr(torch, STORAGE_CLASSES[value.dtype])
            storage = _Storage(("storage", kind, key, "cpu", math.prod(value.shape)))
            return torch._utils._rebuild_tensor_v2, (storage, *layout)
        storage = _Storage(("storage", torch.UntypedStorage, key, "cpu", value.nbytes))
        return torch._utils._rebuild_tensor_v3, (storage, *layout, TORCH_DTYPES[value.dtype])
