"""Finding a way to split the sequence under which the blocks compute what they do whole.

Of the ways that fail, the one that got furthest is varied next, and its objection is reported if
none passes. All ranks must call, and all reach the same verdict.
"""

import heapq
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megapar import notices
from megapar.distributed.groups import Groups
from megapar.errors import ConfigError, first_step_complaint
from megapar.sequence.arguments import Key, Outline
from megapar.sequence.borders import Borders, Way
from megapar.sequence.entries import Entry
from megapar.sequence.watch import Watch

_MOST_WAYS = 64  # Most that are wrong fail within the first block, and cost little.
_TIPPED = 0.02  # The most positions of a block that rounding might send another way.
_WHOLE = Way(around_each=True, splits=False)

# Runs the step under a watch, with gradients or without, and returns this rank's exception.
Attempt = Callable[[Watch, bool], Exception | None]


class _Objection(NamedTuple):
    progress: tuple[int, float]  # The block at which the way went wrong, and operators into it.
    text: str


class Proof:
    def __init__(
        self,
        borders: Borders,
        groups: Groups,
        attempt: Attempt,
        steady: AbstractContextManager[Any],
    ) -> None:
        self._borders, self._groups, self._attempt, self._steady = borders, groups, attempt, steady
        self._wholes: dict[int | None, Watch] = {}  # By seed.
        self._seeds: list[int | None] = [0, 1]

    def find(self, trains: bool) -> Way:
        """Return the way, or refuse the model."""
        borders, outlines = self._borders, self._outlines()
        kinds = list(dict.fromkeys(outlines.values()))
        anywhere = self._groups.host_world.any
        entries = borders.entries.choices(anywhere) if borders.entries else [Entry.MODULES]
        entries.sort(key=lambda entry: all(entry is not w.entry for w in borders.ways.values()))
        cuts = [kind.cuts(borders.by_context, borders.entries is not None) for kind in kinds]
        counts, first = [len(entries), *map(len, cuts)], (0,) * (1 + len(kinds))
        queue: list[tuple[int, float, int, tuple[int, ...]]] = [(0, 0, 0, first)]
        objections: dict[tuple[int, ...], _Objection] = {}
        while queue and len(objections) < _MOST_WAYS:
            if (pick := heapq.heappop(queue)[-1]) in objections:
                continue
            chosen = {kind: own[i] for kind, own, i in zip(kinds, cuts, pick[1:], strict=True)}
            way = Way(entries[pick[0]], {key: chosen[kind] for key, kind in outlines.items()})
            if isinstance(verdict := self._judge(way, trains), Way):
                return verdict
            objections[pick], (block, operators) = verdict, verdict.progress
            for at, count in enumerate(counts):
                for other in ((*pick[:at], i, *pick[at + 1 :]) for i in range(count)):
                    heapq.heappush(queue, (-block, -operators, sum(other), other))
        raise ConfigError(max(objections.values(), key=lambda each: each.progress).text)

    def _outlines(self) -> dict[Key, Outline]:
        """Run the blocks whole, and return what their arguments look like on any rank."""
        groups, borders = self._groups, self._borders
        whole, error = self._run(_WHOLE, self._seeds[0])
        is_finite = all(sketch.isfinite().all() for _, sketch in whole.sketches)
        if groups.host_world.any(error is not None or not is_finite):
            self._seeds = [None]  # These blocks need their own weights, or their own precision.
            whole, error = self._run(_WHOLE, None)
        self._refuse(whole, error)
        if not groups.host_world.any(bool(whole.sketches)):
            raise ConfigError(
                f"The step calls no block of {borders.path!r}, so {borders.settings} has nothing "
                "to split. Name the list of layers in pipeline_blocks."
            )
        self._wholes[self._seeds[0]] = whole
        outlines: dict[Key, Outline] = {}
        for theirs in groups.host_world.all_gather_objects(whole.outlines):
            for key, outline in theirs.items():  # Where lengths differ, fewer are so by chance.
                outlines[key] = min(outlines.get(key, outline), outline, key=lambda o: len(o.dims))
        return outlines

    def _judge(self, way: Way, trains: bool) -> Way | _Objection:
        """Gather after every block if need be, and refuse what even that leaves split."""
        leak, objection = self._try(way, trains)
        if leak is None:
            return objection or way
        way, settings = replace(way, around_each=True), self._borders.settings
        inner_leak, objection = self._try(way, trains)
        if objection is not None:
            return objection
        if inner_leak is not None:
            raise ConfigError(
                f"{inner_leak} computes a value besides its output (an auxiliary loss, say), which "
                f"the step goes on to use. With {settings}, it would be that of one rank's "
                "positions. Return it for each position, with as many dimensions as the hidden "
                f"state, and reduce it after the blocks, or do without {settings}."
            )
        notices.warn(
            f"The step uses or keeps the output of {leak} outside the blocks, so with {settings} "
            "the sequence is gathered after every block. That takes more time and memory."
        )
        return way

    def _try(self, way: Way, trains: bool) -> tuple[str | None, _Objection | None]:
        """Return a block whose share reaches code outside the blocks, and what else is wrong."""
        watch, objection = self._compare(way)
        leak = self._groups.first_complaint(watch.leak)
        if trains and leak is None and objection is None:  # Once more, just as training will be.
            watch, error = self._run(way, None, differentiates=True)
            if (leak := self._groups.first_complaint(watch.leak)) is None:
                self._refuse(watch, error)
        return leak, objection

    def _compare(self, way: Way) -> tuple[Watch, _Objection | None]:
        """Rounding may tip a choice, such as an expert's. A mistake shows under both seeds."""
        wrong: list[Tensor] | None = None
        for seed in self._seeds:
            if seed not in self._wholes:
                self._wholes[seed] = self._run(_WHOLE, seed)[0]
            whole, (split, error) = self._wholes[seed], self._run(way, seed)
            if objection := self._first(self._objection_to(split, error, whole)):
                return split, objection
            found = _wrong_positions(whole, split)
            wrong = [a & b for a, b in zip(wrong, found, strict=False)] if wrong else found
            call = next((call for call, flags in enumerate(wrong) if flags.any()), None)
            if call is not None:
                objection = self._other_values(whole.sketches[call][0], whole)
            objection = self._first(objection)
            is_plain = any(flags.float().mean() > _TIPPED for flags in wrong)
            if objection is None or self._groups.host_world.any(is_plain):
                break
        return split, objection

    def _objection_to(
        self, split: Watch, error: Exception | None, whole: Watch
    ) -> _Objection | None:
        text = self._borders.complaint or split.complaint
        if text is None and error is not None:  # A block before may have gone wrong without one.
            for (index, _), flags in zip(
                split.sketches, _wrong_positions(whole, split), strict=False
            ):
                if flags.float().mean() > _TIPPED:
                    return self._other_values(index, whole)
        if text is None and isinstance(error, ConfigError):
            text = str(error)
        elif text is None and error is not None and split.leak is None:  # A leak explains it.
            text = self._mixes(split.progress[0], whole, f"fails with {error!r}")
        return None if text is None else _Objection(split.progress, text)

    def _run(
        self, way: Way, seed: int | None, differentiates: bool = False
    ) -> tuple[Watch, Exception | None]:
        watch = Watch(self._borders, self._steady, seed)
        with self._borders.splitting(way, watch):
            return watch, self._attempt(watch, differentiates)

    def _refuse(self, watch: Watch, error: Exception | None) -> None:
        complaint = self._borders.complaint or watch.complaint
        complaint = complaint or first_step_complaint(error, self._groups.rank)
        self._groups.refuse_together(complaint, error)

    def _first(self, objection: _Objection | None) -> _Objection | None:
        world = self._groups.host_world
        if not world.any(objection is not None):
            return None
        return next(each for each in world.all_gather_objects(objection) if each)

    def _other_values(self, index: int, whole: Watch) -> _Objection:
        return _Objection((index, math.inf), self._mixes(index, whole, "computes other values"))

    def _mixes(self, index: int, whole: Watch, outcome: str) -> str:
        borders = self._borders
        suspects = whole.suspects.get(index)
        clue = f" It has {' and '.join(suspects)}." if suspects else ""
        where = "between the colwise and rowwise layers of tp_plan"
        if borders.by_context:
            where = "in F.scaled_dot_product_attention"
        return (
            f"With {borders.settings}, {borders.name(index)} {outcome} on a share of the "
            f"positions, unlike on the whole sequence.{clue} Positions may meet only {where}, and "
            "whatever depends on them, such as a rotary table, must be an argument of the block. "
            f"Check sequence_dim, change the block, or do without {borders.settings}."
        )


def _wrong_positions(whole: Watch, split: Watch) -> list[Tensor]:
    """By call of a block. There are fewer if an earlier stage failed, and that stage complains."""
    flags = []
    for (_, expected), (_, found) in zip(whole.sketches, split.sketches, strict=False):
        exact = expected.is_cpu or torch.get_float32_matmul_precision() == "highest"
        tolerance = 1e-1 if whole.saw_16_bits else 2e-4 if exact else 2e-2
        if expected.shape != found.shape:
            found = torch.full_like(expected, torch.inf)
        expected, found = expected.double().nan_to_num(), found.double().nan_to_num()
        sizes = expected.norm(dim=1)
        flags.append((expected - found).norm(dim=1) > tolerance * (sizes + sizes.median()))
    return flags
