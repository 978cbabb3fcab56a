"""Opening a checkpoint of any format, and reading it in one process without torch."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from megapar.checkpoint._chunks import DTYPES as DTYPES
from megapar.checkpoint._chunks import SLAB_NBYTES, itemsize_of, slabs
from megapar.checkpoint._errors import explained
from megapar.checkpoint._folder import AnyPath, find
from megapar.checkpoint._format import ALONE, Format, Source
from megapar.errors import CheckpointError

if TYPE_CHECKING:
    from pathlib import Path

    from megapar.checkpoint._ranks import AnyGroup


def open_source(path: AnyPath | Source, *, group: "AnyGroup" = ALONE) -> Source:
    """Open the checkpoint at `path`, whatever its format, once what is queued for it is done.

    With a `group`, or None for the world, this is collective and `path` is taken from its rank 0.
    """
    if isinstance(path, Source):
        return path
    if group is ALONE:
        with explained(f"Cannot read {path}"):
            found, format, manifest = _manifest(path)
            return format.open(found, manifest)
    from megapar.checkpoint._ranks import Ranks  # It needs torch.

    ranks = Ranks(group, f"Cannot load {path}")
    # Read once and sent, so that all ranks open the same checkpoint even while it is replaced.
    found, format, manifest = ranks.announce(lambda: _manifest(path))
    return ranks.together(lambda: format.open(found, manifest))


def _manifest(path: AnyPath) -> tuple["Path", Format, Any]:
    found, format = find(path)
    return found, format, format.manifest(found)


def name_of(path: AnyPath | Source) -> AnyPath:
    return path.path if isinstance(path, Source) else path


class Tensors(Mapping[str, NDArray[Any]]):
    """The tensors of a checkpoint. Each lookup reads and verifies one, into a new array."""

    def __init__(self, path: AnyPath | Source) -> None:
        self._action = f"Cannot read {name_of(path)}"
        self.source = open_source(path)
        self._tensors = self.source.tensors

    def shape(self, key: str) -> tuple[int, ...]:
        """Return the shape of `key`, without reading its data."""
        return self._tensors[key][1]

    def dtype(self, key: str) -> np.dtype[Any]:
        """Return the dtype of `key`, without reading its data."""
        name = self._tensors[key][0]
        if name not in DTYPES:
            raise CheckpointError(f"{self._action}: {key!r} has the unknown dtype {name!r}")
        return DTYPES[name]

    def __getitem__(self, key: str) -> NDArray[Any]:
        shape, dtype = self.shape(key), self.dtype(key)
        with explained(self._action), closing(self.source):
            array = np.zeros(shape, dtype)
            self.source.read(key, (0,) * len(shape), shape, array.reshape(-1).view(np.uint8))
        return array

    def __contains__(self, key: object) -> bool:
        return key in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def read(path: AnyPath | Source) -> Tensors:
    """Open a checkpoint in one process, as a lazy mapping from key to whole NumPy array.

    bf16 comes as `ml_dtypes.bfloat16`. `.shape(key)` and `.dtype(key)` read no data.
    """
    return Tensors(path)


def verify(path: AnyPath | Source, progress: Callable[[int, int], object] | None = None) -> None:
    """Read all of a checkpoint in one process and little memory. Raise at the first damage.

    `progress` is called with the bytes of tensors read so far, and their total.
    """
    source = open_source(path)
    with explained(f"Cannot read {name_of(path)}"), closing(source):
        itemsizes = {key: itemsize_of(key, each.dtype) for key, each in source.tensors.items()}
        total = sum(itemsizes[key] * math.prod(each.shape) for key, each in source.tensors.items())
        scratch, done = np.empty(min(total, SLAB_NBYTES), np.uint8), 0
        for key, itemsize in itemsizes.items():
            for box in source.boxes(key):
                for offset, shape in slabs(*box, itemsize):
                    nbytes = itemsize * math.prod(shape)
                    source.read(key, offset, shape, scratch[:nbytes])
                    done += nbytes
                    if progress:
                        progress(done, total)
        source.common()
        for name in source.objects:
            source.object(name)
