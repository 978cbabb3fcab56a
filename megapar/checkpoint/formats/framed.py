"""A foreign checkpoint as a chunk list, for the C engine to read.

Finding a chunk's bytes can mean parsing its own framing, and a checksum covers a whole chunk. So
both are put off until a read touches that chunk, and each is then done once.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from megapar.checkpoint._chunks import DTYPES, Chunk, ChunkSource
from megapar.checkpoint._errors import explained
from megapar.checkpoint._format import Dims
from megapar.checkpoint.formats import archive, files
from megapar.checkpoint.formats.files import Span
from megapar.errors import CheckpointError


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


class FramedSource(ChunkSource):
    """`anchor` is a file that every save writes anew. The chunks' files are beside it."""

    def __init__(self, format: str, path: Path, anchor: Path, entries: Mapping[str, Entry]) -> None:
        self.folder, self._anchor, self._stamp = anchor.parent, anchor, _stamp(anchor)
        self.unchecked: set[str] = set()  # The files read so far that have no checksums.
        self._verified: set[Span] = set()
        self._places = {
            (key, offset): place for key in entries for offset, _, place in entries[key].chunks
        }
        listed = {
            key: (dtype, shape, [Chunk(*place.span[:2], *box) for *box, place in chunks])
            for key, (dtype, shape, chunks) in entries.items()
        }
        super().__init__(format, path, listed, folder=self.folder)

    def read(self, key: str, offset: Dims, shape: Dims, out: NDArray[Any]) -> None:
        super().read(key, offset, shape, out)
        self._check_unchanged()

    def value_at(self, span: Span) -> Any:
        """Return the Python value that `torch.save` wrote there."""
        return self.built(archive.load(self.folder, span), span.file)

    def built(self, outline: Any, file: str) -> Any:
        from megapar.checkpoint.formats import values  # It needs torch.

        value = values.build(outline, self.folder, file)
        self._check_unchanged()
        return value

    def _check_unchanged(self) -> None:
        # The next save has the same names and offsets, so its bytes would pass for these.
        if _stamp(self._anchor) != self._stamp:
            raise CheckpointError("it was replaced while it was being read. Open it again")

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


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_ino, status.st_mtime_ns
