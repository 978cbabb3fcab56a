"""Reading whole tensors in one process, without torch."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from megapar._core import checkpoint as _core
from megapar.checkpoint._errors import explained
from megapar.checkpoint._folder import INDEX, AnyPath, read_index
from megapar.errors import CheckpointError

# The index's dtype for the bytes of an encoded Python value, and the key of the common part.
OBJECT = "object"
COMMON = "__common__"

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


class Tensors(Mapping[str, NDArray[Any]]):
    """The tensors of a checkpoint. Each lookup reads and verifies one, into a new array."""

    def __init__(self, path: AnyPath) -> None:
        self._action = f"Cannot read {path}"
        with explained(self._action):
            self._reader = open_reader(*read_index(path))
            stored = self._reader.tensors()
        self._tensors = {key: about for key, about in stored.items() if about[0] != OBJECT}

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
        with explained(self._action), closing(self._reader):
            array = np.zeros(shape, dtype)
            self._reader.read(key, (0,) * len(shape), shape, array.reshape(-1).view(np.uint8))
        return array

    def __contains__(self, key: object) -> bool:
        return key in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def read(path: AnyPath) -> Tensors:
    """Open a checkpoint in one process, as a lazy mapping from key to whole NumPy array.

    bf16 comes as `ml_dtypes.bfloat16`. `.shape(key)` and `.dtype(key)` read no data.
    """
    return Tensors(path)


def open_reader(folder: AnyPath, index: bytes) -> _core.Reader:
    with explained(INDEX):
        return _core.Reader(folder, index)
