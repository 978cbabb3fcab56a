"""Parallel load: a box that several ranks of a group need is read by one, and sent to the others.

Pieces travel as bytes, in slabs, so an exchange holds little beside the tensors that it fills.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from megapar._core import checkpoint as _core
from megapar.checkpoint import _chunks
from megapar.checkpoint._plan import Holdings, tasks_of
from megapar.checkpoint._ranks import Ranks, device_for
from megapar.checkpoint._sharded import Piece
from megapar.checkpoint._tensors import is_plain, memory_of


@dataclass(frozen=True)
class _Transfer:
    """One box, as this rank takes part in moving it."""

    root: int
    nbytes: int
    source: torch.Tensor | None  # On the root.
    targets: list[torch.Tensor]


class Exchange:
    """Making one is collective. Then each rank reads `mine`, and all call `run`."""

    def __init__(self, pieces: list[Piece], ranks: Ranks, on_device: bool) -> None:
        assert ranks.group is not None
        self._group, self._size = ranks.group, ranks.size
        self._device = device_for(ranks.group, on_device)
        parts = [
            piece.part(*slab)
            for piece in pieces
            for slab in _chunks.slabs(piece.offset, piece.shape, piece.data.itemsize)
        ]
        tasks = ranks.step(lambda: _holdings(parts), lambda all: tasks_of(all, must_tile=False))
        first = int(np.searchsorted(tasks["rank"], ranks.rank))
        sources: dict[int, Piece] = {}
        targets: defaultdict[int, list[torch.Tensor]] = defaultdict(list)
        for position, part in enumerate(parts, first):
            doer = int(tasks["doer"][position])
            if doer == position:
                sources[doer] = part
            else:
                targets[doer].append(part.data)
        self.mine = list(sources.values())
        shared = np.unique(tasks["doer"][tasks["rank"][tasks["doer"]] != tasks["rank"]]).tolist()
        self._transfers = [
            _Transfer(
                int(tasks["rank"][doer]),
                int(tasks["nbytes"][doer]),
                sources[doer].data if doer in sources else None,
                targets.pop(doer, []),
            )
            for doer in shared
        ]
        self._twins = [(sources[doer].data, twins) for doer, twins in targets.items()]

    def run(self, algorithm: str) -> None:
        ALGORITHMS[algorithm](self)
        for source, twins in self._twins:
            for twin in twins:
                twin.copy_(source)

    def _broadcast(self) -> None:
        for each in self._transfers:
            here = (t for t in each.targets if is_plain(t) and t.device == self._device)
            place = next(here, None) if each.source is None else each.source
            data = self._empty(each.nbytes) if place is None else _bytes_of(place, self._device)
            dist.broadcast(data, group=self._group, group_src=each.root)
            _deliver(data, [target for target in each.targets if target is not place])

    def _gather_rounds(self) -> None:
        for turn in itertools.zip_longest(*self._by_root()):
            width = max(each.nbytes for each in turn if each)
            mine = self._empty(width)
            for each in turn:
                if each and each.source is not None:
                    mine[: each.nbytes] = _bytes_of(each.source, self._device)
            gathered = [self._empty(width) for _ in turn]
            dist.all_gather(gathered, mine, group=self._group)
            for each, data in zip(turn, gathered, strict=True):
                if each:
                    _deliver(data[: each.nbytes], each.targets)

    def _gather_object(self) -> None:
        for turn in itertools.zip_longest(*map(_batches, self._by_root()), fillvalue=()):
            sources = [each.source for batch in turn for each in batch if each.source is not None]
            gathered: list[list[bytearray]] = [[] for _ in turn]
            mine = [bytearray(memory_of(_bytes_of(each, torch.device("cpu")))) for each in sources]
            dist.all_gather_object(gathered, mine, group=self._group)
            for each, data in zip(itertools.chain(*turn), itertools.chain(*gathered), strict=True):
                _deliver(torch.frombuffer(data, dtype=torch.uint8), each.targets)

    def _by_root(self) -> list[list[_Transfer]]:
        """Return each rank's transfers, the largest first, so that a round's are much alike."""
        lists: list[list[_Transfer]] = [[] for _ in range(self._size)]
        for each in sorted(self._transfers, key=lambda each: -each.nbytes):
            lists[each.root].append(each)
        return lists

    def _empty(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self._device)


ALGORITHMS: dict[str, Callable[[Exchange], None]] = {
    "broadcast": Exchange._broadcast,
    "gather_rounds": Exchange._gather_rounds,
    "gather_object": Exchange._gather_object,
}


def _holdings(parts: list[Piece]) -> Holdings:
    """Boxes are equal only if they are wanted in the same dtype."""
    records = tuple(
        (
            f"{p.key} {p.dtype}",
            p.dtype,
            p.data.itemsize,
            p.global_shape,
            p.offset,
            p.shape,
            _core.MAIN,
        )
        for p in parts
    )
    return Holdings(_core.holdings(records), team=0)


def _batches(transfers: list[_Transfer]) -> Iterator[list[_Transfer]]:
    batch: list[_Transfer] = []
    nbytes = 0
    for each in transfers:
        if batch and nbytes + each.nbytes > _chunks.SLAB_NBYTES:
            yield batch
            batch, nbytes = [], 0
        batch.append(each)
        nbytes += each.nbytes
    if batch:
        yield batch


def _bytes_of(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the bytes of `tensor` on `device`: its own memory, if that will do."""
    plain = tensor.resolve_conj().resolve_neg().contiguous().to(device)
    return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8)


def _deliver(data: torch.Tensor, targets: list[torch.Tensor]) -> None:
    for target in targets:
        target.copy_(data.view(target.dtype).view(target.shape))
