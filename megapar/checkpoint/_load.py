"""Loading: each rank reads the boxes that it holds, from whichever chunks they were saved in.

No tensor changes until every rank has found all its keys, with the right shapes and dtypes.
"""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megapar._core import checkpoint as _core
from megapar.checkpoint import _folder, _values
from megapar.checkpoint._errors import explained
from megapar.checkpoint._ranks import Ranks
from megapar.checkpoint._read import COMMON, OBJECT, open_reader
from megapar.checkpoint._sharded import TORCH_DTYPES, Piece, split
from megapar.errors import CheckpointError, suggestion

_Stored = Mapping[str, tuple[str, tuple[int, ...]]]


def load(
    state: Mapping[Any, Any], path: _folder.AnyPath, *, group: dist.ProcessGroup | None = None
) -> dict[Any, Any]:
    """Fill each `ShardedTensor` in `state` in place, and return the checkpoint's common part.

    Collective over `group`, like `save`; `path` is taken from its rank 0. The boxes need not be
    those that were saved, and one float dtype converts to another. A failure on any rank raises
    `CheckpointError` on all.
    """
    ranks = Ranks(group, f"Cannot load {path}")
    # Read once and sent, so that all ranks open the same checkpoint even while it is replaced.
    folder, index = ranks.step(lambda: None, lambda _: _folder.read_index(path))
    job = _Load(state, folder, index)
    ranks.step(job.check, lambda _: None)
    ranks.step(job.fill, lambda _: None)
    return job.common


class _Load:
    """One rank's side of one load."""

    def __init__(self, state: Mapping[Any, Any], folder: Path, index: bytes) -> None:
        self._state, self._folder, self._index = state, folder, index

    def check(self) -> None:
        pieces, _ = split(self._state)
        self._reader = open_reader(self._folder, self._index)
        stored = self._reader.tensors()
        self._wanted = [(piece, _stored_dtype(piece, stored)) for piece in pieces]
        with closing(self._reader):
            self.common = _read_common(self._reader, stored)

    def fill(self) -> None:
        # Inference mode may write to any tensor, whether made in that mode or requiring grad.
        with closing(self._reader), torch.inference_mode():
            for piece, dtype in self._wanted:
                _fill(self._reader, piece, dtype)


def _stored_dtype(piece: Piece, stored: _Stored) -> torch.dtype:
    key, wanted = piece.key, piece.data.dtype
    if key not in stored:
        raise CheckpointError(f"it has no tensor {key!r}.{suggestion(key, stored)}")
    name, shape = stored[key]
    if shape != piece.global_shape:
        raise CheckpointError(
            f"{key!r} was saved with shape {shape}, but has global_shape={piece.global_shape}"
        )
    dtype = TORCH_DTYPES.get(name)
    if dtype and (dtype == wanted or (dtype.is_floating_point and wanted.is_floating_point)):
        return dtype
    raise CheckpointError(
        f"{key!r} was saved as {name}, but its data is {wanted}; only float dtypes are converted"
    )


def _read_common(reader: _core.Reader, stored: _Stored) -> dict[Any, Any]:
    dtype, shape = stored.get(COMMON, (None, ()))
    if dtype == OBJECT and len(shape) == 1:
        encoded = bytearray(shape[0])
        reader.read(COMMON, (0,), shape, encoded)
        if isinstance(common := _values.decode(encoded), dict):
            return common
    raise CheckpointError(f"{_folder.INDEX} lacks the dict {COMMON!r}")


def _fill(reader: _core.Reader, piece: Piece, dtype: torch.dtype) -> None:
    data = piece.data
    is_plain = data.is_cpu and data.is_contiguous() and not (data.is_conj() or data.is_neg())
    if is_plain and data.dtype == dtype:
        reader.read(piece.key, piece.offset, tuple(data.shape), data)
        torch.autograd.graph.increment_version(data)
    else:
        staged = torch.empty(data.shape, dtype=dtype, device="cpu")
        reader.read(piece.key, piece.offset, tuple(data.shape), staged)
        with explained(repr(piece.key)):
            data.copy_(staged)
