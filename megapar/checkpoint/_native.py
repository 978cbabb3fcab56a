"""megapar's own format: safetensors shards and an index, as docs/checkpoint-format.md has it."""

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megapar._core import checkpoint as _core
from megapar.checkpoint._chunks import DTYPES, chunk_boxes, write_files
from megapar.checkpoint._errors import explained
from megapar.checkpoint._format import NATIVE, Dims, Format, LazyTensor, Share, Source, Stored
from megapar.errors import CheckpointError

INDEX = "megapar.index"

# The index's dtype for the bytes of an encoded Python value, and the key of the common part.
OBJECT = "object"
COMMON = "__common__"

# Less is written too quickly for another file and thread to pay.
_MIN_FILE_NBYTES = 32 << 20

# Small blocks let a reader skip more. But it reads all of a file's checksums, so they stay few.
_MIN_BLOCK_NBYTES, _MAX_BLOCK_NBYTES, _MAX_BLOCKS = 1 << 12, 1 << 20, 1 << 18


class NativeSource(Source):
    format = NATIVE

    def __init__(self, path: Path, index: bytes) -> None:
        self.path = path
        with explained(INDEX):
            self._reader = _core.Reader(path, index)
            stored = {key: Stored(*about) for key, about in self._reader.tensors().items()}
        self.tensors = {key: each for key, each in stored.items() if each.dtype != OBJECT}
        self._encoded = {key: each.shape for key, each in stored.items() if each.dtype == OBJECT}
        self.objects = self._encoded.keys() - {COMMON}

    def read(self, key: str, offset: Dims, shape: Dims, out: NDArray[Any]) -> None:
        self._reader.read(key, offset, shape, out)

    def boxes(self, key: str) -> list[tuple[Dims, Dims]]:
        return chunk_boxes(self._reader, key, self.tensors[key].shape)

    def common(self) -> dict[Any, Any]:
        if COMMON in self._encoded and isinstance(common := self.object(COMMON), dict):
            return common
        raise CheckpointError(f"{INDEX} lacks the dict {COMMON!r}")

    def object(self, name: str) -> Any:
        from megapar.checkpoint._values import decode  # It needs torch.

        shape = self._encoded.get(name, ())
        if len(shape) != 1:
            raise CheckpointError(f"it has no object {name!r}")
        encoded = np.empty(shape, np.uint8)
        self._reader.read(name, (0,), shape, encoded)
        with explained(repr(name)):
            return decode(encoded.tobytes())

    def close(self) -> None:
        self._reader.close()


class Native(Format):
    name = NATIVE

    def detect(self, path: Path) -> bool:
        return (path / INDEX).is_file()

    def manifest(self, path: Path) -> bytes:
        return (path / INDEX).read_bytes()

    def open(self, path: Path, manifest: bytes) -> Source:
        return NativeSource(path, manifest)

    def encode(self, value: Any, name: str) -> bytes:
        from megapar.checkpoint._values import encode  # It needs torch.

        return bytes(encode(value, name))

    def write(self, folder: Path, share: Share, plan: None) -> list[bytes]:
        encoded = {**share.objects, **({} if share.common is None else {COMMON: share.common})}
        pieces = [*share.tensors, *itertools.starmap(_as_piece, encoded.items())]
        # A tensor without elements has no piece, but the index must still name it.
        empty = [
            (key, dtype, DTYPES[dtype].itemsize, shape)
            for key, (dtype, shape) in share.whole.items()
            if 0 in shape
        ]
        count = max(1, min(share.writers, sum(map(_nbytes, pieces)) // _MIN_FILE_NBYTES))
        files = tuple(
            _file(f"rank-{share.rank:05d}{f'-{i}' if i else ''}.safetensors", part, empty, share)
            for i, part in enumerate(deal(pieces, count))
        )
        return _core.write(folder, files, share.writers, False)

    def finish(self, folder: Path, reports: list[list[bytes]]) -> None:
        write_files(folder, {INDEX: [_core.merge(tuple(itertools.chain(*reports)))]})


FORMAT = Native()


def _as_piece(name: str, encoded: bytes) -> LazyTensor:
    shape = (len(encoded),)
    return LazyTensor(name, OBJECT, shape, (0,), shape, partial(np.frombuffer, encoded, np.uint8))


def _itemsize(piece: LazyTensor) -> int:
    return 1 if piece.dtype == OBJECT else DTYPES[piece.dtype].itemsize


def _nbytes(piece: LazyTensor) -> int:
    return _itemsize(piece) * math.prod(piece.shape)


def deal(pieces: Sequence[LazyTensor], count: int) -> list[list[LazyTensor]]:
    """Divide the pieces evenly between `count` files. Within a file they keep their order."""
    sizes, loads = list(map(_nbytes, pieces)), [0] * count
    hands: list[list[int]] = [[] for _ in loads]
    for position in sorted(range(len(pieces)), key=lambda i: -sizes[i]):
        lightest = loads.index(min(loads))
        hands[lightest].append(position)
        loads[lightest] += sizes[position]
    return [[pieces[position] for position in sorted(hand)] for hand in hands]


def _file(
    name: str, pieces: list[LazyTensor], empty: Iterable["_core._Piece"], share: Share
) -> "_core._File":
    # Widest elements first, so that each is aligned for tools that map the file.
    pieces = sorted(pieces, key=lambda piece: -_itemsize(piece))
    records = [(p.key, p.dtype, _itemsize(p), p.global_shape, p.offset, p.shape) for p in pieces]
    block_nbytes = 1 << (sum(map(_nbytes, pieces)) // _MAX_BLOCKS).bit_length()
    block_nbytes = min(max(block_nbytes, _MIN_BLOCK_NBYTES), _MAX_BLOCK_NBYTES)
    parts = (piece.fetch() for piece in pieces)
    return name, tuple(parts) if share.in_memory else parts, (*records, *empty), block_nbytes
