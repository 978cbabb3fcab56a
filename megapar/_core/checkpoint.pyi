from collections.abc import Iterable
from os import PathLike
from typing import Any, Final, TypeAlias, final

_Dims: TypeAlias = tuple[int, ...]
# key, dtype, itemsize, global shape; then a box as offset and shape, and perhaps a number
_Piece: TypeAlias = (
    tuple[str, str, int, _Dims]
    | tuple[str, str, int, _Dims, _Dims, _Dims]
    | tuple[str, str, int, _Dims, _Dims, _Dims, int]
)
# name, parts; then for a native shard its pieces, and the bytes that one checksum covers
_File: TypeAlias = tuple[str, Iterable[Any]] | tuple[str, Iterable[Any], tuple[_Piece, ...], int]

ON_LINUX: Final[int]  # 0 if the core was built with POSIX alone: see csrc/base/system.h.

MAIN: Final[int]
REPLICA: Final[int]
BYSTANDER: Final[int]

@final
class Reader:
    """A proved chunk list, and the files that it names. Threads may share it.

    `contents` is an index, or the files and pieces of another format; a piece's number is its file.
    """

    def __new__(
        cls,
        folder: str | PathLike[str],
        contents: bytes | tuple[tuple[str, ...], tuple[_Piece, ...]],
    ) -> Reader: ...
    def tensors(self) -> dict[str, tuple[str, _Dims]]:
        """Return the dtype and shape of each key."""

    def search(self, key: str, offset: _Dims, shape: _Dims, /) -> list[tuple[_Dims, _Dims, int]]:
        """Return the offset, shape and, if it is foreign, number of each chunk that meets a box."""

    def locate(self, key: str, number: int, start: int, strides: _Dims, /) -> None:
        """Say where in its file a foreign chunk lies. `strides` count elements."""

    def read(self, key: str, offset: _Dims, shape: _Dims, out: object, /) -> None:
        """Fill `out`, a contiguous buffer, with a box of `key`."""

    def close(self) -> None:
        """Close the open files. A later read opens them again."""

def holdings(pieces: tuple[_Piece, ...], /) -> bytes:
    """Encode what a rank holds. A piece's number is its role."""

def plan(holdings: tuple[bytes, ...], teams: bytes, must_tile: bool, /) -> bytes:
    """Return an `mp_task`, three int64, for each piece. `teams` is one int64 for each rank."""

def write(
    folder: str | PathLike[str], files: tuple[_File, ...], threads: int, shared: bool, /
) -> list[bytes]:
    """Write and sync the files, and return the description of each native shard.

    A part is a contiguous buffer, or an int to seek to. Those of a shard are its pieces.
    """

def merge(descriptions: tuple[bytes, ...], /) -> bytes:
    """Return the index of these shards, if their pieces tile every tensor."""

def copy(to: object, tensor: object, threads: int, /) -> None:
    """Fill the buffer `to` with the bytes of a contiguous CPU tensor."""

def exchange(first: bytes, second: bytes, /) -> None:
    """Swap two paths atomically, or raise OSError."""
