from collections.abc import Callable
from os import PathLike
from typing import TypeAlias, final

_Dims: TypeAlias = tuple[int, ...]
# key, dtype, itemsize, global shape, offset, shape, whether this rank stores it
_Piece: TypeAlias = tuple[str, str, int, _Dims, _Dims, _Dims, bool]

@final
class Shard:
    """The layout of one rank's file."""

    def __new__(cls, name: str, pieces: tuple[_Piece, ...]) -> Shard: ...
    def describe(self) -> bytes:
        """Return this shard's part of the index."""

    def write(self, folder: str | PathLike[str], fetch: Callable[[int], object], /) -> int | None:
        """Write and sync the file; return its head's checksum, or None if there is no file.

        `fetch(i)` gives piece `i` as a contiguous buffer or CPU tensor. One is held at a time.
        """

@final
class Reader:
    """A parsed and proved index, and the files that it names. Threads may share it."""

    def __new__(cls, folder: str | PathLike[str], index: bytes) -> Reader: ...
    def tensors(self) -> dict[str, tuple[str, _Dims]]:
        """Return the dtype and shape of each key."""

    def read(self, key: str, offset: _Dims, shape: _Dims, out: object, /) -> None:
        """Fill `out`, a contiguous buffer or CPU tensor, with a box of `key`."""

    def close(self) -> None:
        """Close the open files. A later read opens them again."""

def merge(descriptions: tuple[bytes, ...], /) -> bytes:
    """Return the draft index of these shards, if their pieces tile every tensor."""

def seal(draft: bytes, head_checksums: tuple[int, ...], /) -> bytes:
    """Return the final index, given what `Shard.write` returned for each file."""

def exchange(first: bytes, second: bytes, /) -> None:
    """Swap two paths atomically, or raise OSError."""
