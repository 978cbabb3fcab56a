"""What a checkpoint format provides. Formats differ only in framing.

Planning, snapshots, the queue, the commit and the reading of boxes are the same for all. Nothing
here needs torch, and no method of a format communicates.
"""

import enum
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from megapar.errors import CheckpointError

Dims: TypeAlias = tuple[int, ...]


class Alone(enum.Enum):
    """As a `group`: this process alone, whether or not it belongs to a process group."""

    ALONE = enum.auto()


ALONE = Alone.ALONE

NATIVE = "megapar"

# The module whose `FORMAT` each name stands for, in the order of detection.
_MODULES = {
    NATIVE: "megapar.checkpoint._native",
    "zarr": "megapar.checkpoint.formats.zarr",
    "fsdp_dtensor": "megapar.checkpoint.formats.fsdp_dtensor",
    "torch_dist": "megapar.checkpoint.formats.torch_dist",
    "ckpt": "megapar.checkpoint.formats.plain",
    "hf": "megapar.checkpoint.formats.safetensors",
}


class Stored(NamedTuple):
    """A whole tensor of a checkpoint. `dtype` is a key of `DTYPES`, unless it is unknown here."""

    dtype: str
    shape: Dims


class Source(ABC):
    """An open checkpoint. It keeps files open only until `close`, and can be read again after."""

    format: str
    path: Path
    tensors: Mapping[str, Stored]
    objects: Collection[str] = ()  # As `ShardedObject.unique_key` names them.

    @abstractmethod
    def read(self, key: str, offset: Dims, shape: Dims, out: NDArray[Any]) -> None:
        """Fill `out`, a flat array of bytes, with a box of `key`: row-major, in its dtype."""

    def boxes(self, key: str) -> list[tuple[Dims, Dims]]:
        """Return the offset and shape of each box in which `key` is stored."""
        shape = self.tensors[key].shape
        return [((0,) * len(shape), shape)]

    def common(self) -> dict[Any, Any]:
        """Return, newly built, all that is neither a sharded tensor nor a sharded object."""
        return {}

    def object(self, name: str) -> Any:
        raise CheckpointError(f"it has no object {name!r}")

    def close(self) -> None:
        return


@dataclass(frozen=True, slots=True)
class LazyTensor:
    """A box of the tensor `key`, whose bytes are made only when they are about to be written.

    `fetch` returns them as a contiguous array, row-major. It may be called on any thread.
    """

    key: str
    dtype: str
    global_shape: Dims
    offset: Dims
    shape: Dims
    fetch: Callable[[], NDArray[Any]]


@dataclass(frozen=True)
class Share:
    """What one rank writes. The shares of all ranks are proved to tile every tensor."""

    rank: int
    tensors: Sequence[LazyTensor]  # Without the empty ones.
    objects: Mapping[str, bytes]  # As `Format.encode` gave them.
    common: bytes | None  # Likewise; on rank 0.
    whole: Mapping[str, Stored]  # The tensors that this rank has any piece of, even an empty one.
    writers: int  # The threads to write with.
    in_memory: bool = False  # Whether fetching costs nothing, so that all may be fetched at once.


class Format(ABC):
    """One format. A save calls `describe`, `plan`, `write` and `finish`, perhaps on a thread.

    `folder` is hidden until the commit. What these methods return is pickled between ranks.
    """

    name: str
    # If set, the checkpoint is not the folder, but the one file of this name in it.
    single_file: str | None = None

    @abstractmethod
    def detect(self, path: Path) -> bool:
        """Return whether `path`, which exists, claims to be in this format."""

    def is_disposable(self, path: Path) -> bool:
        """Return whether the folder `path` holds nothing else of value, and so may be deleted."""
        return True

    def manifest(self, path: Path) -> Any:
        """Return what `open` needs of the metadata. One rank reads it, for all."""
        return None

    @abstractmethod
    def open(self, path: Path, manifest: Any) -> Source: ...

    def encode(self, value: Any, name: str) -> bytes:
        """Return the bytes of an object or of the common part, which an error calls `name`."""
        raise NotImplementedError

    def describe(self, share: Share) -> Any:
        """On every rank: return what `plan` must know of it."""
        return None

    def plan(self, folder: Path, descriptions: list[Any]) -> Any:
        """On rank 0, before any rank writes: return what `write` must know."""
        return None

    def write(self, folder: Path, share: Share, plan: Any) -> Any:
        """On every rank: write its files with `write_files`; return what `finish` must know."""
        raise NotImplementedError

    def finish(self, folder: Path, reports: list[Any]) -> None:
        """On rank 0, once all have written: write the metadata with `write_files`."""
        raise NotImplementedError


def format_named(name: str | Format) -> Format:
    if isinstance(name, Format):
        return name
    if not isinstance(name, str) or name not in _MODULES:
        raise CheckpointError(f"format={name!r} must be one of {list(_MODULES)}")
    found: Format = importlib.import_module(_MODULES[name]).FORMAT
    return found


def writable_format(name: str | Format) -> Format:
    found = format_named(name)
    if type(found).write is Format.write:
        raise CheckpointError(
            f"format={found.name!r} can be read, but not written by a save. Save as {NATIVE!r}, "
            f"then run `megapar checkpoint convert --to {found.name}`"
        )
    return found


def formats() -> Iterator[Format]:
    """Yield every format, importing each only when it is reached."""
    return map(format_named, _MODULES)


def detect(path: Path) -> Format | None:
    """Return the format of what is at `path`, which exists."""
    return next((each for each in formats() if each.detect(path)), None)
