"""Reading what `torch.save` writes: a zip file of one pickle and the raw bytes of each storage.

Only the pickle is read. A tensor in it becomes a `StoredTensor`, which says where its bytes are.
"""

import io
import struct
import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from megapar.checkpoint._chunks import DTYPES
from megapar.checkpoint._format import Dims
from megapar.checkpoint.formats import files, pickles
from megapar.checkpoint.formats.files import Span
from megapar.checkpoint.formats.pickles import Name
from megapar.errors import CheckpointError

MAGIC = b"PK\x03\x04"

# Newer dtypes have no class of their own: they are views of an UntypedStorage.
STORAGE_CLASSES = {
    "bool": "BoolStorage",
    "uint8": "ByteStorage",
    "int8": "CharStorage",
    "int16": "ShortStorage",
    "int32": "IntStorage",
    "int64": "LongStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}
_STORAGE_DTYPES = {Name(f"torch.{kind}"): dtype for dtype, kind in STORAGE_CLASSES.items()}
_STORAGE_DTYPES[Name("torch.storage.UntypedStorage")] = "uint8"

# A zip record's local header: its magic, and the lengths of the name and the extra field.
LOCAL_HEADER = struct.Struct("<4s22xHH")


@dataclass(frozen=True)
class StoredTensor:
    """A view of `storage`. `skip` and `strides` count elements."""

    storage: Span
    dtype: str
    skip: int
    shape: Dims
    strides: Dims


@dataclass(frozen=True)
class _Storage:
    span: Span
    dtype: str


def load(folder: Path, span: Span) -> Any:
    """Return the outline of the value that is saved in `span`, as `pickles.load` gives it."""
    with files.opened(folder, span) as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise CheckpointError(
                f"what starts at byte {span.start} is damaged, or not what torch.save has written "
                "since torch 1.6"
            )
        try:
            archive = _Archive(file, span)
        except zipfile.BadZipFile as error:
            raise CheckpointError(f"it is truncated or damaged ({error})") from None
        if "byteorder" in archive and archive.read("byteorder") != b"little":
            raise CheckpointError("it is big-endian, which is not supported")
        return pickles.load(archive.read("data.pkl"), _STAND_INS, archive.storage)


class _Archive:
    def __init__(self, file: BinaryIO, span: Span) -> None:
        self._file, self._span = file, span
        with zipfile.ZipFile(_Window(file, span)) as zipped:
            # Each name starts with the archive's own, which is arbitrary.
            self._records = {info.filename.partition("/")[2]: info for info in zipped.infolist()}

    def __contains__(self, name: str) -> bool:
        return name in self._records

    def read(self, name: str) -> bytes:
        span = self._find(name)
        self._file.seek(span.start)
        data = self._file.read(span.nbytes)
        files.compare(span, zlib.crc32(data))
        return data

    def storage(self, identity: Any) -> _Storage:
        _, kind, key, _device, _numel = identity
        if kind not in _STORAGE_DTYPES:
            pickles.refuse(kind)
        return _Storage(self._find(f"data/{key}"), _STORAGE_DTYPES[kind])

    def _find(self, name: str) -> Span:
        if name not in self._records:
            raise CheckpointError(f"it lacks the record {name!r}")
        info, whole = self._records[name], self._span
        if info.compress_type != zipfile.ZIP_STORED:
            raise CheckpointError(f"its record {name!r} is compressed, which torch.save never does")
        self._file.seek(whole.start + info.header_offset)
        magic, name_nbytes, extra_nbytes = LOCAL_HEADER.unpack(self._file.read(LOCAL_HEADER.size))
        start = self._file.tell() + name_nbytes + extra_nbytes
        if magic != MAGIC or start + info.file_size > whole.start + whole.nbytes:
            raise CheckpointError(f"its record {name!r} is damaged")
        # torch.serialization.set_crc32_options(False) leaves a checksum of 0.
        return Span(whole.file, start, info.file_size, info.CRC or None)


class _Window(io.RawIOBase):
    """A span of a file, as a file of its own."""

    def __init__(self, file: BinaryIO, span: Span) -> None:
        self._file, self._span, self._position = file, span, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._span.nbytes)[whence]
        if position < 0:
            raise OSError("a seek before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._span.nbytes - self._position)
        self._file.seek(self._span.start + self._position)
        data = self._file.read(left if size < 0 else min(size, left))
        self._position += len(data)
        return data


def _tensor(
    storage: _Storage, skip: int, shape: Any, strides: Any, _: Any, __: Any, flags: Any = None
) -> StoredTensor:
    if flags and any(flags.values()):
        raise CheckpointError("it has a lazily conjugated or negated tensor, which is unsupported")
    shape, strides = files.dims(shape), files.dims(strides)
    last = files.count(skip) + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    if all(shape) and (last + 1) * DTYPES[storage.dtype].itemsize > storage.span.nbytes:
        raise CheckpointError(f"it has a tensor of shape {shape} that overruns its storage")
    return StoredTensor(storage.span, storage.dtype, skip, shape, strides)


def _tensor_with_dtype(storage: _Storage, *args: Any) -> StoredTensor:
    *layout, dtype = args[:6]
    return _tensor(replace(storage, dtype=dtype_named(dtype)), *layout, *args[6:])


def _parameter(data: Any, *_: Any) -> Any:
    return data


def _with_attributes(rebuild: Any, kind: Name, args: tuple[Any, ...], _: Any) -> Any:
    if kind not in (Name("torch.Tensor"), Name("torch.nn.parameter.Parameter")):
        pickles.refuse(kind)
    return rebuild(*args)


def dtype_named(name: Name) -> str:
    dtype = name.dotted.removeprefix("torch.")
    if dtype not in DTYPES:
        raise CheckpointError(f"the dtype {name.dotted!r:.60} is not supported")
    return dtype


_STAND_INS: dict[str, Any] = {
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type_v2": _with_attributes,
}
