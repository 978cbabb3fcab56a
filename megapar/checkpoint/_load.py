"""Loading: each rank reads the boxes that it holds, from whichever chunks they were saved in.

No tensor changes until every rank has found all its keys, with the right shapes and dtypes.
"""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from megapar.checkpoint._chunks import slabs
from megapar.checkpoint._errors import explained
from megapar.checkpoint._exchange import ALGORITHMS, Exchange
from megapar.checkpoint._folder import AnyPath
from megapar.checkpoint._format import Source
from megapar.checkpoint._pending import phase
from megapar.checkpoint._ranks import AnyGroup, Ranks
from megapar.checkpoint._read import name_of, open_source
from megapar.checkpoint._sharded import Piece, Value, split
from megapar.checkpoint._tensors import TORCH_DTYPES, is_plain, memory_of
from megapar.errors import CheckpointError, suggestion


def load(
    state: Mapping[Any, Any],
    path: AnyPath | Source,
    *,
    group: AnyGroup = None,
    strict: bool = True,
    parallel_load: bool = False,
    share_within: dist.ProcessGroup | None = None,
    exchange_algo: str = "broadcast",
    load_directly_on_device: bool = True,
) -> dict[Any, Any]:
    """Fill each sharded leaf of `state` in place, and return the checkpoint's common part.

    Collective over `group`, like `save`; `path` is taken from its rank 0. The boxes need not be
    those that were saved, and one float dtype converts to another. A failure on any rank raises
    `CheckpointError` on all. Unless `strict`, a leaf that the checkpoint lacks is left as it is.

    With `parallel_load`, a box that several ranks of `share_within` (by default `group`) need is
    read once and exchanged by `exchange_algo`. With `load_directly_on_device`, bytes stream to a
    device through small pinned buffers; without, each piece is first put together on the host.
    """
    name = name_of(path)
    ranks = Ranks(group, f"Cannot load {name}")
    with phase("opening", name):
        job = _Load(open_source(path, group=group), load_directly_on_device)

    def check() -> None:
        _check_options(parallel_load, share_within, exchange_algo)
        job.check(state, strict)

    with closing(job.source):
        with phase("checking", name):
            ranks.together(
                check, {"parallel_load": bool(parallel_load), "exchange_algo": exchange_algo}
            )
        team = Ranks(share_within or group, "Cannot share the reading") if parallel_load else None
        # Inference mode may write to any tensor, whether made in that mode or requiring grad.
        with torch.inference_mode():
            exchange = ranks.together(lambda: job.fill(team))
            if parallel_load:
                with phase("the exchange", name):
                    ranks.together(lambda: exchange.run(exchange_algo) if exchange else None)
    return job.finish()


def compare(
    state: Mapping[Any, Any], path: AnyPath | Source, *, group: AnyGroup = None
) -> tuple[list[str], list[str]]:
    """Return the keys that no rank asks for, and those asked for that the checkpoint lacks.

    Collective, like `load`. Megatron calls the first missing and the second unexpected.
    """
    source = open_source(path, group=group)

    def asked() -> set[str]:
        leaves = split(state)
        return {each.key for each in leaves.pieces} | {each.name for each in leaves.values}

    def differences(reports: list[set[str]]) -> tuple[list[str], list[str]]:
        stored, wanted = {*source.tensors, *source.objects}, set[str]().union(*reports)
        return sorted(stored - wanted), sorted(wanted - stored)

    return Ranks(group, f"Cannot load {name_of(path)}").step(asked, differences)


def _check_options(parallel: bool, share_within: dist.ProcessGroup | None, algorithm: str) -> None:
    if algorithm not in ALGORITHMS:
        raise CheckpointError(f"exchange_algo={algorithm!r} must be one of {list(ALGORITHMS)}")
    if share_within is not None and not parallel:
        raise CheckpointError("share_within applies only with parallel_load=True")
    if share_within is not None and dist.get_rank(share_within) < 0:
        raise CheckpointError("this rank is not a member of share_within")


class _Load:
    """One rank's side of one load."""

    def __init__(self, source: Source, directly: bool) -> None:
        self.source, self._directly = source, directly

    def check(self, state: Mapping[Any, Any], strict: bool) -> None:
        source, leaves = self.source, split(state)
        if leaves.lazy:
            raise CheckpointError(f"{leaves.lazy[0].key!r} is a LazyTensor, which has no memory")
        self._asked = [each for each in leaves.pieces if strict or each.key in source.tensors]
        self._stored = [_stored_part(each, source) for each in self._asked]
        values = [each for each in leaves.values if strict or each.name in source.objects]
        self._values = [(each, _read_object(each, source)) for each in values]
        self._common = source.common()

    def fill(self, team: Ranks | None) -> Exchange | None:
        """Read this rank's share. Return the exchange that brings the rest, if it has a `team`."""
        exchange = None
        if team and team.size > 1:
            with phase("planning", self.source.path):
                exchange = Exchange(self._stored, team, self._directly)
        for asked, stored in zip(self._asked, self._stored, strict=True):
            if asked.shape != stored.shape:
                asked.data.zero_()
        with phase("reading", self.source.path):
            for piece in exchange.mine if exchange else self._stored:
                self._fill(piece)
        return exchange

    def finish(self) -> dict[Any, Any]:
        torch.autograd.graph.increment_version([each.data for each in self._asked])
        for value, data in self._values:
            value.leaf.data = data
            _put(self._common, value.place, data)
        return self._common

    def _fill(self, piece: Piece) -> None:
        data, dtype = piece.data, TORCH_DTYPES[self.source.tensors[piece.key].dtype]
        if not data.numel():
            return
        if not self._directly:
            self._stage(piece, dtype, pinned=False)
        elif data.is_cpu and is_plain(data) and data.dtype == dtype:
            self.source.read(piece.key, piece.offset, piece.shape, memory_of(data))
        else:
            for slab in slabs(piece.offset, piece.shape, dtype.itemsize):
                self._stage(piece.part(*slab), dtype, pinned=data.is_cuda)

    def _stage(self, piece: Piece, dtype: torch.dtype, *, pinned: bool) -> None:
        # torch hands out a pinned buffer again only once its copy is over, so reads overlap copies.
        staged = torch.empty(piece.shape, dtype=dtype, device="cpu", pin_memory=pinned)
        self.source.read(piece.key, piece.offset, piece.shape, memory_of(staged))
        with explained(repr(piece.key)):
            piece.data.copy_(staged, non_blocking=pinned)


def _stored_part(piece: Piece, source: Source) -> Piece:
    """Return what the checkpoint has of `piece`: all of it, unless it allows another shape."""
    key, wanted = piece.key, piece.data.dtype
    if key not in source.tensors:
        raise CheckpointError(f"it has no tensor {key!r}.{suggestion(key, source.tensors)}")
    name, shape = source.tensors[key]
    dtype = TORCH_DTYPES.get(name)
    if not (dtype and (dtype == wanted or (dtype.is_floating_point and wanted.is_floating_point))):
        raise CheckpointError(
            f"{key!r} was saved as {name}, but its data is {wanted}; "
            "only float dtypes are converted"
        )
    if shape == piece.global_shape:
        return piece
    if not piece.allow_shape_mismatch or len(shape) != len(piece.global_shape):
        raise CheckpointError(
            f"{key!r} was saved with shape {shape}, but has global_shape={piece.global_shape}"
        )
    sides = zip(piece.offset, piece.shape, shape, strict=True)
    extent = tuple(max(0, min(size, whole - start)) for start, size, whole in sides)
    return replace(piece.part(piece.offset, extent), global_shape=shape)


def _read_object(value: Value, source: Source) -> Any:
    if value.name not in source.objects:
        hint = suggestion(value.name, source.objects)
        raise CheckpointError(f"it has no object {value.name!r}.{hint}")
    return source.object(value.name)


def _put(common: Any, place: tuple[Any, ...] | None, value: Any) -> None:
    """Put `value` where its leaf is in the caller's state, unless something else is in the way."""
    if place is None:
        return
    for name in place[:-1]:
        common = common.setdefault(name, {})
        if not isinstance(common, dict):
            return
    common.setdefault(place[-1], value)
