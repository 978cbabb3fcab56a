"""The C engine as formats see it: a list of chunks to read boxes from, and files to write."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from megapar._core import checkpoint as _core
from megapar.checkpoint._format import Dims, Source, Stored
from megapar.errors import CheckpointError

# The dtypes of sharded tensors, under the names that torch, NumPy and the index share.
DTYPES: dict[str, np.dtype[Any]] = {
    dtype.name: dtype
    for dtype in map(
        np.dtype,
        (
            *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
            *("float16", "float32", "float64", "complex64", "complex128", ml_dtypes.bfloat16),
            *(ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e8m0fnu),
            *(ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz),
        ),
    )
}

# The most that is held beside a tensor, on its way between file and place.
SLAB_NBYTES = 16 << 20


class Chunk(NamedTuple):
    """The box at `offset` of a tensor, whose first element is at the byte `start` of `file`."""

    file: str
    start: int
    offset: Dims
    shape: Dims
    strides: Dims | None = None  # In elements. None: row-major.


class ChunkSource(Source):
    """A checkpoint of another format, given as the dtype, shape and chunks of each key.

    The chunks must tile their tensors. File names are relative to `folder`, by default `path`.
    """

    def __init__(
        self,
        format: str,
        path: Path,
        tensors: Mapping[str, tuple[str, Dims, Sequence[Chunk]]],
        folder: Path | None = None,
    ) -> None:
        self.format, self.path = format, path
        self.tensors = {key: Stored(each[0], tuple(each[1])) for key, each in tensors.items()}
        self._unlocated = {key: dict(enumerate(each[2])) for key, each in tensors.items()}
        files: dict[str, int] = {}
        pieces: list[_core._Piece] = []
        for key, (dtype, shape) in self.tensors.items():
            tensor = (key, dtype, itemsize_of(key, dtype), shape)
            pieces.append(tensor)
            for chunk in self._unlocated[key].values():
                if not len(chunk.offset) == len(chunk.shape) == len(shape):
                    raise CheckpointError(f"a chunk of {key!r} is not a box within {shape}")
                file = files.setdefault(chunk.file, len(files))
                pieces.append((*tensor, tuple(chunk.offset), tuple(chunk.shape), file))
        self._reader = _core.Reader(folder or path, (tuple(files), tuple(pieces)))

    def locate(self, key: str, chunk: Chunk) -> Chunk:
        """Return `chunk` with its true `start` and `strides`. Called before it is first read."""
        return chunk

    def read(self, key: str, offset: Dims, shape: Dims, out: NDArray[Any]) -> None:
        unlocated = self._unlocated.get(key)
        for _, _, number in self._reader.search(key, offset, shape) if unlocated else ():
            if unlocated and (listed := unlocated.get(number)):
                chunk = self.locate(key, listed)
                strides = row_major(chunk.shape) if chunk.strides is None else chunk.strides
                self._reader.locate(key, number, chunk.start, tuple(strides))
                unlocated.pop(number, None)
        self._reader.read(key, offset, shape, out)

    def boxes(self, key: str) -> list[tuple[Dims, Dims]]:
        return chunk_boxes(self._reader, key, self.tensors[key].shape)

    def close(self) -> None:
        self._reader.close()


def chunk_boxes(reader: _core.Reader, key: str, shape: Dims) -> list[tuple[Dims, Dims]]:
    return sorted(found[:2] for found in reader.search(key, (0,) * len(shape), shape))


def itemsize_of(key: str, dtype: str) -> int:
    if dtype not in DTYPES:
        raise CheckpointError(f"{key!r} has the unknown dtype {dtype!r}")
    return DTYPES[dtype].itemsize


def slabs(
    offset: Dims, shape: Dims, itemsize: int, limit_nbytes: int | None = None
) -> Iterator[tuple[Dims, Dims]]:
    """Cut a box into boxes of at most `limit_nbytes`, which follow one another row-major."""
    if 0 in shape:
        return
    room = max(1, (limit_nbytes or SLAB_NBYTES) // itemsize)
    if math.prod(shape) <= room:
        yield offset, shape
        return
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= room)
    step, stop = room // math.prod(shape[axis + 1 :]), offset[axis] + shape[axis]
    outer = (range(offset[i], offset[i] + shape[i]) for i in range(axis))
    for *index, start in itertools.product(*outer, range(offset[axis], stop, step)):
        extent = (*[1] * axis, min(step, stop - start), *shape[axis + 1 :])
        yield (*index, start, *offset[axis + 1 :]), extent


def write_files(
    folder: Path, files: Mapping[str, Iterable[Any]], threads: int = 1, *, shared: bool = False
) -> None:
    """Write and sync `files`, each on one of the C threads. Subfolders are made as needed.

    A file is given as its parts: contiguous buffers, or an int to seek to that byte. They are
    pulled one at a time. If `shared`, other ranks may write other bytes of the same files.
    """
    for parent in {Path(name).parent for name in files} - {Path()}:
        if parent.is_absolute() or ".." in parent.parts:
            raise CheckpointError(f"the name {str(parent)!r} leads out of the folder")
        # One by one, so that a folder that was cleared away meanwhile is not made again.
        for part in (*reversed(parent.parents[:-1]), parent):
            (folder / part).mkdir(exist_ok=True)
    _core.write(folder, tuple(files.items()), threads, shared)


def row_major(shape: Dims) -> Dims:
    return tuple(math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))
