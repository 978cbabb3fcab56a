"""Reading the files that a checkpoint names, trusting neither the names nor the lengths."""

import json
import os
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from megapar.checkpoint._errors import explained
from megapar.checkpoint._format import Dims
from megapar.errors import CheckpointError

_BLOCK_NBYTES = 1 << 20
_MAX_DIMS = 32


class Span(NamedTuple):
    """A run of a file's bytes, and their CRC-32 (zlib's) if one was stored."""

    file: str
    start: int
    nbytes: int
    checksum: int | None = None


def size_of(folder: Path, name: str) -> int:
    """Return the size of `name`, which must be a regular file under `folder`, or a link to one."""
    if not isinstance(name, str) or "\0" in name or {"", ".", ".."} & set(name.split("/")):
        raise CheckpointError(f"the file name {name!r} leads out of the checkpoint's folder")
    try:
        status = (folder / name).stat()
    except FileNotFoundError:
        raise CheckpointError(f"{name} is missing") from None
    if not stat.S_ISREG(status.st_mode):
        raise CheckpointError(f"{name} is not a regular file")
    return status.st_size


def whole_file(folder: Path, name: str, checksum: int | None = None) -> Span:
    return Span(name, 0, size_of(folder, name), checksum)


def require(folder: Path, span: Span) -> None:
    size, end = size_of(folder, span.file), span.start + span.nbytes
    if size < end:
        raise CheckpointError(f"{span.file} is truncated: it has {size} bytes, but needs {end}")


@contextmanager
def opened(folder: Path, span: Span) -> Iterator[BinaryIO]:
    """Open the file at the span's start. Any error within is made to name the file."""
    require(folder, span)
    with explained(span.file), open(folder / span.file, "rb") as file:
        file.seek(span.start, os.SEEK_SET)
        yield file


def read(folder: Path, span: Span) -> bytes:
    with opened(folder, span) as file:
        data = file.read(span.nbytes)
        compare(span, zlib.crc32(data))
    return data


def verify(folder: Path, span: Span) -> None:
    with opened(folder, span) as file:
        checksum = 0
        for done in range(0, span.nbytes, _BLOCK_NBYTES):
            checksum = zlib.crc32(file.read(min(_BLOCK_NBYTES, span.nbytes - done)), checksum)
        compare(span, checksum)


def compare(span: Span, checksum: int) -> None:
    if span.checksum not in (None, checksum):
        raise CheckpointError(
            f"bytes {span.start} to {span.start + span.nbytes} do not match their checksum, "
            "so the file is damaged"
        )


def read_json(folder: Path, name: str, checksum: int | None = None) -> dict[str, Any]:
    data = read(folder, whole_file(folder, name, checksum))
    with explained(name):
        if not isinstance(fields := json.loads(data), dict):
            raise CheckpointError("it is not a JSON object")
    return fields


def json_bytes(fields: object) -> bytes:
    return json.dumps(fields, indent=2).encode() + b"\n"


def count(value: object) -> int:
    """Return `value`, a size or offset from a file, if it is one."""
    if type(value) is not int or not 0 <= value < 2**60:
        raise CheckpointError(f"{value!r:.40} is not a size or an offset")
    return value


def dims(values: object) -> Dims:
    if not isinstance(values, list | tuple) or len(values) > _MAX_DIMS:
        raise CheckpointError(f"{values!r:.40} is not a shape")
    return tuple(map(count, values))
