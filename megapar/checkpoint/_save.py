"""Saving: plan and prove the layout, then write each rank's file, then commit.

Only descriptions and checksums travel between ranks. The disk is not touched until the plan holds.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megapar._core import checkpoint as _core
from megapar.checkpoint import _folder, _values
from megapar.checkpoint._ranks import Ranks
from megapar.checkpoint._read import COMMON, OBJECT
from megapar.checkpoint._sharded import DTYPE_NAMES, Piece, on_host, split
from megapar.errors import CheckpointError


class Saved:
    """The handle of a save that was committed before `save` returned."""

    def wait(self) -> None:
        """Return once the checkpoint is committed, which it already is."""


def save(
    state: Mapping[Any, Any],
    path: _folder.AnyPath,
    async_save: bool = False,
    *,
    group: dist.ProcessGroup | None = None,
) -> Saved:
    """Save `state` as a folder at `path`, atomically replacing any checkpoint there.

    Collective over `group`: by default the world, or this process if there is no process group.
    Each rank writes its own `ShardedTensor` leaves. All other leaves, and `path`, are taken from
    the group's rank 0. A failure on any rank raises `CheckpointError` on all.
    """
    ranks = Ranks(group, f"Cannot save {path}")
    job = _Save(state, path, ranks.rank, async_save)
    try:
        staging = ranks.step(job.describe, job.plan)
        ranks.step(lambda: job.write(staging), job.commit)
    finally:
        job.clean_up()
    return Saved()


class _Save:
    """One rank's side of one save. Only rank 0 plans and commits."""

    def __init__(
        self, state: Mapping[Any, Any], path: _folder.AnyPath, rank: int, async_save: bool
    ) -> None:
        self._state, self._path, self._rank, self._async_save = state, path, rank, async_save
        self._staging: Path | None = None

    def describe(self) -> bytes:
        if self._async_save:
            raise CheckpointError(
                "async_save=True is not supported yet: every save blocks until it is committed. "
                "Pass async_save=False"
            )
        self._target = _folder.local_path(self._path)
        pieces, common = split(self._state)
        # Widest elements first, so that each is aligned for tools that map the file.
        pieces.sort(key=lambda piece: -piece.data.itemsize)
        records = [_record(piece) for piece in pieces]
        self._sources: list[torch.Tensor | bytearray] = [piece.data for piece in pieces]
        if self._rank == 0:
            encoded = _values.encode(common, "state")
            records.append((COMMON, OBJECT, 1, (len(encoded),), (0,), (len(encoded),), True))
            self._sources.append(encoded)
        self._shard = _core.Shard(f"rank-{self._rank:05d}.safetensors", tuple(records))
        return self._shard.describe()

    def plan(self, descriptions: list[bytes]) -> Path:
        self._draft = _core.merge(tuple(descriptions))
        self._staging = _folder.stage(self._target)
        return self._staging

    def write(self, staging: Path) -> int | None:
        if not staging.is_dir():
            raise CheckpointError(
                f"the folder {staging} that rank 0 made is not visible here. "
                "Save to a filesystem that all ranks share"
            )
        return self._shard.write(staging, self._fetch)

    def commit(self, checksums: list[int | None]) -> None:
        assert self._staging is not None
        index = _core.seal(self._draft, tuple(each for each in checksums if each is not None))
        _folder.commit(self._staging, index, self._target)

    def clean_up(self) -> None:
        """Delete the failed attempt, or the checkpoint that was replaced."""
        if self._staging is not None:
            _folder.delete(self._staging)

    def _fetch(self, position: int) -> torch.Tensor | bytearray:
        source = self._sources[position]
        return on_host(source) if isinstance(source, torch.Tensor) else source


def _record(piece: Piece) -> "_core._Piece":
    data = piece.data
    dtype, shape = DTYPE_NAMES[data.dtype], tuple(data.shape)
    return piece.key, dtype, data.itemsize, piece.global_shape, piece.offset, shape, piece.is_main
