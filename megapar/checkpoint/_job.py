"""One rank's side of one save: plan, snapshot, write, commit.

The disk is not touched until the plan holds. Only rank 0 stages and commits.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from megapar._core import checkpoint as _core
from megapar.checkpoint import _context, _folder
from megapar.checkpoint._chunks import DTYPES
from megapar.checkpoint._format import Format, LazyTensor, Share, Stored, writable_format
from megapar.checkpoint._native import OBJECT
from megapar.checkpoint._pending import phase
from megapar.checkpoint._plan import Holdings, Plan, PlanCache
from megapar.checkpoint._ranks import Ranks, require_same
from megapar.checkpoint._sharded import Piece, Value, split
from megapar.checkpoint._snapshot import Buffer
from megapar.checkpoint._tensors import memory_of, on_host
from megapar.errors import CheckpointError

MAX_COUNT = 64  # Of writers, and of snapshots.


@dataclass(frozen=True)
class Options:
    format: str | Format
    writers: int
    parallel_save: bool
    share_within: dist.ProcessGroup | None
    assume_constant_structure: bool
    max_pending: int

    def check(self) -> None:
        for name in "writers", "max_pending":
            value = getattr(self, name)
            if type(value) is not int or not 1 <= value <= MAX_COUNT:
                raise CheckpointError(f"{name}={value!r} must be an integer from 1 to {MAX_COUNT}")
        if self.share_within is not None and not self.parallel_save:
            raise CheckpointError("share_within applies only with parallel_save=True")
        if self.share_within is not None and dist.get_rank(self.share_within) < 0:
            raise CheckpointError("this rank is not a member of share_within")

    @property
    def team(self) -> int:
        group = self.share_within
        return 0 if group is None else dist.get_global_rank(group, 0)


class Job:
    """Making one is collective. It then knows which of the caller's tensors this rank writes."""

    def __init__(
        self,
        state: Mapping[Any, Any],
        path: _folder.AnyPath,
        async_save: bool,
        ranks: Ranks,
        options: Options,
        cache: PlanCache,
        context: _context.Context | None = None,
    ) -> None:
        self._rank, self._writers = ranks.rank, options.writers
        self._pieces: list[Piece | LazyTensor] = []
        self._buffer: Buffer | None = None
        self._failure: Exception | None = None
        self._staging: Path | None = None
        self._context: dict[str, bytes] = {}
        if not options.assume_constant_structure:
            cache.forget()
            cache = PlanCache()

        def report() -> tuple[Holdings | None, dict[str, object]]:
            holdings = cache.report(self._describe(state, options))
            if context and self._rank == 0 and not self._format.single_file:
                self._context = _context.encode(context)
            return holdings, {"async_save": bool(async_save), "format": self._format.name}

        def decide(reports: list[Any]) -> tuple[Path, Plan | None]:
            require_same([settings for _, settings in reports])
            return _folder.local_path(path), cache.decide([holdings for holdings, _ in reports])

        try:
            with phase("planning", path):
                self.target, plan = ranks.step(report, decide)
        except BaseException:
            cache.forget()
            raise
        writes = cache.share_of(ranks.rank, plan)
        self._pieces = list(itertools.compress(self._pieces, writes))

    def _describe(self, state: Mapping[Any, Any], options: Options) -> Holdings:
        options.check()
        self._format, leaves = writable_format(options.format), split(state)
        self._pieces = [*leaves.pieces, *leaves.lazy]
        self._whole = {each.key: Stored(each.dtype, each.global_shape) for each in self._pieces}
        encode = self._format.encode
        self._objects = {v.name: encode(v.leaf.data, v.name) for v in leaves.values if v.is_main}
        self._common = encode(leaves.common, "state") if self._rank == 0 else None
        copy = _core.REPLICA if options.parallel_save else _core.BYSTANDER
        records = [*(_record(each, copy) for each in self._pieces), *map(_cell, leaves.values)]
        return Holdings(_core.holdings(tuple(records)), options.team)

    def borrow(self) -> None:
        """Write straight from the caller's tensors. A device's pass through the host one by one."""
        devices = {each.data.device for each in self._pieces if isinstance(each, Piece)}
        for device in devices - {torch.device("cpu")}:
            torch.accelerator.current_stream(device).synchronize()  # Writers have other streams.
        self._tensors = [
            _lazy(each, partial(_bytes_of, each.data)) if isinstance(each, Piece) else each
            for each in self._pieces
        ]

    def snapshot(self, buffer: Buffer) -> None:
        """Write from copies. A failure to make them is the save's, so that it reaches all ranks."""
        self._buffer, pieces, self._pieces = buffer, self._pieces, []
        try:
            with phase("the snapshot", self.target):
                parts = buffer.fill([_tensor_of(each) for each in pieces])
            self._tensors = [
                _lazy(each, part.view) for each, part in zip(pieces, parts, strict=True)
            ]
        except Exception as error:
            self._failure = error

    def run(self, ranks: Ranks) -> None:
        """Collective: write and commit."""
        try:
            with phase("staging", self.target):
                staging, plan = ranks.step(self._prepare, self._stage)
            ranks.step(lambda: self._write(staging, plan), self._commit)
        finally:
            if self._staging is not None:
                _folder.delete(self._staging)

    def _prepare(self) -> Any:
        if self._failure:
            raise self._failure
        if self._buffer:
            self._buffer.wait()
        in_memory = self._buffer is not None
        contents = self._tensors, self._objects, self._common, self._whole
        self._share = Share(self._rank, *contents, self._writers, in_memory)
        return self._format.describe(self._share)

    def _stage(self, descriptions: list[Any]) -> tuple[Path, Any]:
        self._staging = _folder.stage(self.target)
        return self._staging, self._format.plan(self._staging, descriptions)

    def _write(self, staging: Path, plan: Any) -> Any:
        if not staging.is_dir():
            raise CheckpointError(
                f"the folder {staging} that rank 0 made is not visible here. "
                "Save to a filesystem that all ranks share"
            )
        with phase("writing", self.target):
            return self._format.write(staging, self._share, plan)

    def _commit(self, reports: list[Any]) -> None:
        assert self._staging is not None
        with phase("the commit", self.target):
            self._format.finish(self._staging, reports)
            _context.write(self._staging, self._context)
            _folder.commit(self._staging, self.target, self._format.single_file)
        with phase("deleting what it replaced", self.target):
            _folder.delete(self._staging)


def _record(piece: Piece | LazyTensor, copy: int) -> "_core._Piece":
    role = _core.MAIN if isinstance(piece, LazyTensor) or piece.is_main else copy
    tensor = piece.key, piece.dtype, DTYPES[piece.dtype].itemsize, piece.global_shape
    return *tensor, piece.offset, piece.shape, role


def _cell(value: Value) -> "_core._Piece":
    """An object is an element of an array, for the proof. Its copies need not be equal."""
    role, shape = _core.MAIN if value.is_main else _core.BYSTANDER, value.global_shape
    return f"{value.leaf.key}/shard_*", OBJECT, 1, shape, value.offset, (1,) * len(shape), role


def _lazy(piece: Piece | LazyTensor, fetch: Callable[[], NDArray[Any]]) -> LazyTensor:
    return LazyTensor(piece.key, piece.dtype, piece.global_shape, piece.offset, piece.shape, fetch)


def _bytes_of(tensor: torch.Tensor) -> NDArray[np.uint8]:
    return memory_of(on_host(tensor))


def _tensor_of(piece: Piece | LazyTensor) -> torch.Tensor:
    if isinstance(piece, Piece):
        return piece.data
    return torch.tensor(piece.fetch().reshape(-1).view(np.uint8), device="cpu")
