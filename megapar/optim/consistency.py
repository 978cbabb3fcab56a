"""The check that all copies of each weight are the same, to the last bit.

A fingerprint is the sum, modulo 2^64, of a tensor's words, each times an odd number that follows
from its place in the whole tensor. One changed bit always changes it, and the fingerprints of parts
add up to that of the whole, however it is cut. So if n copies agree, the sum over all ranks is n
times the first copy's, and one small all-reduce checks every weight on any layout.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from megapar import notices
from megapar.errors import CommError
from megapar.model import ModelShare
from megapar.placement import Piece, Placement

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_ELEMENTS_AT_ONCE = 1 << 22  # Each needs 16 bytes meanwhile.
_MIXERS = 0x5851F42D4C957F2D, 0x2545F4914F6CDD1D  # Odd, with their bits well spread.
_RANKS_NAMED = 8

_Cell = tuple[tuple[int, int], ...]  # Its start and stop, in each dimension of the whole tensor.


class ReplicaCheck:
    def __init__(self, share: ModelShare) -> None:
        self._share, self._ranks = share, share.groups.host_world
        self._records = [record for record in share.table.parameters() if 0 not in record.shape]
        self._period = share.weights.sharding.checks_replicas_every
        if self._period and share.weights.sharding.diverges:
            self._give_up("post-local SGD lets replicas drift apart")

    def before_update(self, step: int) -> None:
        """If it is due, raise CommError on all ranks unless copies agree. All ranks must call.

        An update may hide a difference, since the owner of a shard hands it to all replicas.
        """
        if self._period and step % self._period == 0:
            self.compare(f"In step {step}")

    def before_save(self) -> None:
        """All replicas would load the one copy that is saved, and no later check could tell."""
        if self._period:
            self._share.weights.synchronise()  # A gather may have been left to the next pass.
            self.compare("Before a save")

    def compare(self, moment: str) -> None:
        elements, everyones, firsts = self._sums()
        copies = elements // np.array([np.prod(r.shape) for r in self._records], np.uint64)
        if not (copies > 1).any():
            self._give_up("this layout has only one copy of each weight")
        suspects = [self._records[i] for i in np.flatnonzero(everyones != copies * firsts)]
        for record in suspects:
            if finding := self._examine(record):
                others = f" So do those of {len(suspects) - 1} more." if len(suspects) > 1 else ""
                raise CommError(
                    f"{moment}, the copies of the weight {record.name!r} differ: {finding}."
                    f"{others} A device or its memory is faulty, or code changes weights on some "
                    "ranks only. Resume from an earlier checkpoint."
                )

    def _give_up(self, reason: str) -> None:
        self._period = None
        notices.warn(f"check_replicas_every_n_steps does not apply: {reason}.")

    def _sums(self) -> np.ndarray:
        """By weight: the elements of all ranks, their fingerprint, and that of the first copy."""
        zero = torch.zeros((), dtype=torch.int64, device=self._share.groups.device)
        pieces = [self._pieces(record) for record in self._records]
        elements = [sum(piece.data.numel() for piece in own) for own in pieces]
        marks = torch.stack([sum(map(fingerprint, own), zero) for own in pieces]).cpu().numpy()
        is_first = [
            bool(own) and self._is_first(r) for r, own in zip(self._records, pieces, strict=True)
        ]
        rows = np.stack([elements, marks, marks * is_first]).astype(np.uint64)
        # In halves, since a backend need not wrap around.
        halves = np.stack(np.divmod(rows, np.uint64(1 << 32))).astype(np.int64)
        high, low = self._ranks.all_reduce(torch.from_numpy(halves)).numpy().astype(np.uint64)
        return (high << np.uint64(32)) + low

    def _pieces(self, record: Placement) -> list[Piece]:
        kept = self._share.pieces_to_load(record) if self._share.holds(record) else []
        return [piece for piece in kept if piece.data.numel()]

    def _is_first(self, record: Placement) -> bool:
        share = self._share
        if bucket := share.weights.bucket_of.get(record):
            replica = bucket.tiers.far.index + bucket.tiers.copies.index
        else:
            replica = share.groups.replicas(record.is_expert).index
        return replica == 0 and share.is_original(record)

    def _examine(self, record: Placement) -> str | None:
        """Name the ranks that differ, by a vote on each box that no rank's borders cross."""
        pieces = self._pieces(record)
        boxes = self._ranks.all_gather_objects([_cell_of(piece) for piece in pieces])
        sides = zip(*itertools.chain(*boxes), strict=True)
        borders = [sorted(set(itertools.chain(*side))) for side in sides]
        parts = (part for piece in pieces for part in _divided(piece, borders))
        ours = {_cell_of(part): int(fingerprint(part)) for part in parts}
        votes: dict[_Cell, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for rank, theirs in enumerate(self._ranks.all_gather_objects(ours)):
            for cell, mark in theirs.items():
                votes[cell][mark].append(rank)
        for camps in votes.values():
            largest, *rest = sorted(camps.values(), key=len, reverse=True)
            if not (dissent := sorted(itertools.chain(*rest))):
                continue
            if len(largest) > len(dissent):
                return f"{_named(dissent)} against the majority, {_named(largest)}"
            return f"{_named(largest)} against {_named(dissent)}, with no majority"
        return None


def fingerprint(piece: Piece) -> Tensor:
    """Return one int64, on the piece's device."""
    data, offset = piece
    if data.numel() > _ELEMENTS_AT_ONCE:
        dim = data.shape.index(max(data.shape))
        middle = offset[dim] + data.shape[dim] // 2
        first, second = _divided(piece, [[middle] * (d == dim) for d in range(data.ndim)])
        return fingerprint(first) + fingerprint(second)
    if data.element_size() not in _WORDS:  # A word's top bit must not fall off the product.
        data, offset = data.unsqueeze(-1), (*offset, 0)
    total = data.view(_WORDS.get(data.element_size(), torch.int32)).long()
    for dim in reversed(range(total.ndim)):
        total = (total * _odd_numbers(dim, offset[dim], total.shape[-1], total.device)).sum(-1)
    return total


def _odd_numbers(dim: int, start: int, count: int, device: torch.device) -> Tensor:
    start += (dim + 1) << 48
    numbers = torch.arange(start, start + count, device=device)
    for mixer in _MIXERS:
        numbers *= mixer
        numbers ^= numbers >> 31
    return numbers | 1


def _cell_of(piece: Piece) -> _Cell:
    return tuple((at, at + n) for at, n in zip(piece.offset, piece.data.shape, strict=True))


def _divided(piece: Piece, borders: list[list[int]]) -> Iterator[Piece]:
    """Cut `piece` at the whole tensor's `borders`: a sorted list for each dimension."""
    spans = [
        itertools.pairwise([start, *(at for at in side if start < at < stop), stop])
        for (start, stop), side in zip(_cell_of(piece), borders, strict=True)
    ]
    for cell in itertools.product(*spans):
        where = (slice(a - at, b - at) for (a, b), at in zip(cell, piece.offset, strict=True))
        yield Piece(piece.data[tuple(where)], tuple(start for start, _ in cell))


def _named(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    more = f" and {len(ranks) - _RANKS_NAMED} more" if len(ranks) > _RANKS_NAMED else ""
    return f"ranks {', '.join(map(str, ranks[:_RANKS_NAMED]))}{more}"
