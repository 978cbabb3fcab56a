"""Writing any boxes into zarr's regular grid, with no exchange between ranks.

Where a rank's pieces do not fill a cell, as with sharded optimizer state, several ranks write
their own bytes of one file.
"""

import errno
import fcntl
import itertools
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megapar.checkpoint._chunks import DTYPES, row_major, write_files
from megapar.checkpoint._errors import explained
from megapar.checkpoint._format import Dims, LazyTensor, Share

_NO_LOCKS = {errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK}


def file_name(key: str, index: Dims, separator: str = ".") -> str:
    return f"{key}/{separator.join(map(str, index)) or 0}"


def box(index: Dims, cell: Dims, shape: Dims) -> tuple[Dims, Dims]:
    """Return a cell's offset and extent. At an edge, its file is padded beyond that."""
    offset = tuple(i * size for i, size in zip(index, cell, strict=True))
    return offset, tuple(min(c, n - at) for c, n, at in zip(cell, shape, offset, strict=True))


@dataclass
class _Cell:
    """This rank's part of one file."""

    offset: Dims
    extent: Dims
    shape: Dims
    pieces: list[LazyTensor] = field(default_factory=list)

    def overlap(self, piece: LazyTensor, origin: Dims) -> tuple[slice, ...]:
        """Return what the cell has of `piece`, counted from `origin`."""
        axes = zip(self.offset, self.extent, piece.offset, piece.shape, origin, strict=True)
        return tuple(slice(max(a, b) - o, min(a + m, b + n) - o) for a, m, b, n, o in axes)

    @property
    def is_mine(self) -> bool:
        held = (math.prod(_extents(self.overlap(piece, self.offset))) for piece in self.pieces)
        return sum(held) == math.prod(self.extent)

    def assembled(self) -> NDArray[np.uint8]:
        """Return the file's bytes, with zeros for those of other ranks."""
        first = self.pieces[0]
        if (first.offset, first.shape) == (self.offset, self.shape):
            return first.fetch()
        whole = np.zeros((*self.shape, DTYPES[first.dtype].itemsize), np.uint8)
        for piece in self.pieces:
            data = piece.fetch().reshape(*piece.shape, -1)
            whole[self.overlap(piece, self.offset)] = data[self.overlap(piece, piece.offset)]
        return whole.reshape(-1)


def write(folder: Path, share: Share, cell_shapes: Mapping[str, Dims]) -> list[tuple[str, int]]:
    """Return a number for each file. Those of all ranks XOR to the file's CRC-32."""
    cells: dict[str, _Cell] = {}
    for piece in share.tensors:
        shape = cell_shapes[piece.key]
        axes = zip(piece.offset, piece.shape, shape, strict=True)
        for index in itertools.product(*(range(at // c, -(-(at + n) // c)) for at, n, c in axes)):
            cell = _Cell(*box(index, shape, piece.global_shape), shape)
            cells.setdefault(file_name(piece.key, index), cell).pieces.append(piece)
    checksums: dict[str, int] = {}

    def whole(name: str) -> Iterator[Any]:
        data = cells[name].assembled()
        checksums[name] = zlib.crc32(data.data)
        yield data

    mine = {name: whole(name) for name, cell in cells.items() if cell.is_mine}
    write_files(folder, mine, threads=share.writers)
    for name, cell in cells.items():
        if name not in mine:
            checksums[name] = _write_shared(folder, name, cell)
    return list(checksums.items())


def _write_shared(folder: Path, name: str, cell: _Cell) -> int:
    data = cell.assembled()
    with explained(name), _locked(folder / name, len(data)):
        write_files(folder, {name: _runs(cell, data)}, shared=True)
    # crc(a ^ b) = crc(a) ^ crc(b) ^ crc(zeros). The rank with the first element keeps that term.
    boxes = (cell.overlap(piece, cell.offset) for piece in cell.pieces)
    is_first = any(all(axis.start == 0 for axis in each) for each in boxes)
    return zlib.crc32(data.data) ^ (0 if is_first else zlib.crc32(bytes(len(data))))


def _runs(cell: _Cell, data: NDArray[np.uint8]) -> Iterator[Any]:
    """Yield the position, then the bytes, of each run that this rank has in the file."""
    itemsize = DTYPES[cell.pieces[0].dtype].itemsize
    strides = [stride * itemsize for stride in row_major(cell.shape)]
    for piece in cell.pieces:
        overlap = cell.overlap(piece, cell.offset)
        extents = _extents(overlap)
        cut = max(axis for axis, n in enumerate(extents) if n < cell.shape[axis])
        outer = [range(axis.start, axis.stop) for axis in overlap[:cut]]
        for index in itertools.product(*outer, [overlap[cut].start]):
            start = sum(i * stride for i, stride in zip(index, strides, strict=False))
            yield start
            yield data[start : start + extents[cut] * strides[cut]]


def _extents(overlap: tuple[slice, ...]) -> list[int]:
    return [axis.stop - axis.start for axis in overlap]


@contextmanager
def _locked(path: Path, nbytes: int) -> Iterator[None]:
    """An NFS client may write back whole pages, and with them zeros for another host's bytes.

    A lock makes it read them first. Filesystems that are mounted without locks are coherent.
    """
    path.parent.mkdir(exist_ok=True)
    with open(path, "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        os.ftruncate(file.fileno(), nbytes)
        yield
