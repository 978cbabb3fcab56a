"""A foreign checkpoint as a chunk list, for the C engine to read.

Finding a chunk's bytes can mean parsing its own framing, and a checksum covers a whole chunk. So
both are put off until a read touches that chunk, and each is then done once.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from megapar.checkpoint._chunks import DTYPES, Chunk, ChunkSource
from megapar.checkpoint._errors import explained
from megapar.checkpoint._format import Dims
from megapar.checkpoint.formats import files
from megapar.checkpoint.formats.files import Span


class Located(NamedTuple):
    """Where a chunk's elements lie in `span`. `skip` and `strides` count elements."""

    span: Span
    skip: int
    strides: Dims


class Entry(NamedTuple):
    """A tensor. Each chunk is an offset, a shape, and a place: what `find` takes."""

    dtype: str
    shape: Dims
    chunks: list[tuple[Dims, Dims, Any]]


def one_chunk(dtype: str, shape: Dims, located: Located) -> Entry:
    return Entry(dtype, shape, [((0,) * len(shape), shape, located)] if all(shape) else [])


def row_major(shape: Dims) -> Dims:
    return tuple(math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))


class FramedSource(ChunkSource):
    def __init__(self, format: str, path: Path, folder: Path, entries: Mapping[str, Entry]) -> None:
        self.folder = folder
        self.unchecked: set[str] = set()  # The files read so far that have no checksums.
        self._verified: set[Span] = set()
        self._places = {
            (key, offset): place for key in entries for offset, _, place in entries[key].chunks
        }
        listed = {
            key: (dtype, shape, [Chunk(*place.span[:2], *box) for *box, place in chunks])
            for key, (dtype, shape, chunks) in entries.items()
        }
        super().__init__(format, path, listed, folder=folder)

    def find(self, place: Any, dtype: str, shape: Dims) -> Located:
        """Return where the chunk of that dtype and shape lies."""
        return place

    def locate(self, key: str, chunk: Chunk) -> Chunk:
        dtype = self.tensors[key].dtype
        with explained(repr(key)):
            span, skip, strides = self.find(self._places[key, chunk.offset], dtype, chunk.shape)
            if span.checksum is None:
                self.unchecked.add(span.file)
            elif span not in self._verified:
                files.verify(self.folder, span)
                self._verified.add(span)
        return chunk._replace(start=span.start + skip * DTYPES[dtype].itemsize, strides=strides)
