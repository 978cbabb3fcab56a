"""Dealing a loader's batches to the replicas, in one global order whatever the layout.

A step takes the next `dp` batches of the order that one process would see, and replica r gets the
r-th. Nothing is padded into the loss: a replica for which the data has run out gets some batch,
so that hooks and collectives run, with a ticket that says not to count it. The position in the
order is a count of samples, so it carries over to any layout.
"""

import copy
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from megapar import batches, notices, rng, workers
from megapar.distributed.groups import Groups
from megapar.errors import ConfigError

_CPU = torch.device("cpu")
_INDICES_AT_ONCE = 4096


class Ticket(NamedTuple):
    samples: int  # In this step, over all replicas.
    padding: bool
    own: int | None = None  # The samples of this replica, where a sampler has counted them.


@dataclass(frozen=True)
class Setting:
    groups: Groups
    seed: int
    may_deal: bool  # False if the user said that each replica's loader has its own data already.
    first_pass: int | None  # None for evaluation, which always starts over.
    epoch_is_over: Callable[[], bool]
    batch_is_unfinished: Callable[[], bool]
    # Gives the user's batch sampler for a loader's, and a list to note this replica's indices in.
    untrack: Callable[[Any], tuple[Any, list[list[int]] | None]]
    may_stop_early: bool = True  # Before the end of a pass.


def feed(loader: Any, setting: Setting) -> "Feed":
    if isinstance(loader, Feed):  # Lightning rewrites a CombinedLoader in place, run after run.
        loader = loader.source
    indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    return (IndexedFeed if indexed else _StreamFeed)(loader, setting)


class Feed(ABC):
    """One replica's view of a loader, whose other attributes it passes through."""

    def __init__(self, source: Any, setting: Setting) -> None:
        self.source, self._setting, self._dp = source, setting, setting.groups.host_dp
        self._pass, self._consumed = setting.first_pass or 0, 0
        self._latest = 0  # The samples of the last step that were counted as consumed.
        self._resumed_from: dict[str, Any] | None = None
        self._tickets: deque[Ticket] = deque()

    def __getattr__(self, name: str) -> Any:
        if name == "source":
            raise AttributeError(name)
        return getattr(self.source, name)

    def __iter__(self) -> Iterator[Any]:
        self._tickets.clear()
        return self._run()  # Lazy, because Lightning asks for iterators that it never uses.

    def redeem(self) -> Ticket:
        """Count the oldest batch as consumed, and return its ticket."""
        ticket = self._tickets.popleft() if self._tickets else Ticket(0, padding=True)
        self._consumed, self._latest = self._consumed + ticket.samples, ticket.samples
        return ticket

    def state_dict(self) -> dict[str, Any]:
        repeats = self._setting.batch_is_unfinished()  # As when saving after an exception.
        over = self._consumed > 0 and self._setting.epoch_is_over() and not repeats
        return {
            "pass": self._pass + over,
            "consumed_samples": 0 if over else self._consumed - repeats * self._latest,
            "replicas": self._dp.size,
            "global_order": self._has_global_order(),
            "batches": self._length(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._pass, self._consumed = state["pass"], state["consumed_samples"]
        self._resumed_from = state

    def _warn_if_inexact(self, state: dict[str, Any]) -> None:
        portable = state["global_order"] and self._has_global_order()
        if state["replicas"] != self._dp.size and not portable:
            notices.warn(
                f"The checkpoint's place in the data cannot be carried from {state['replicas']} "
                f"replicas to {self._dp.size}, because each replica's loader picks its own "
                "samples. Some may be repeated or skipped until this epoch ends."
            )
        elif state["batches"] != self._length():
            notices.warn(
                f"An epoch had {state['batches']} steps when the checkpoint was saved, and has "
                f"{self._length()} now. The data resumes at the right sample, but Lightning counts "
                "batches and may end this epoch early. Keep batch_size times the data-parallel "
                "size the same to avoid that."
            )

    def _run(self) -> Iterator[Any]:
        resumed_from, self._resumed_from = self._resumed_from, None
        if self._setting.first_pass is None:
            self._consumed = 0
        elif self._consumed and resumed_from is None:
            self._pass, self._consumed = self._pass + 1, 0
        remaining = self._batches(skip=self._consumed)
        if resumed_from and self._consumed:
            self._warn_if_inexact(resumed_from)
        yield from remaining

    def _seeded(self, items: Iterable[Any], *key: int | str, start: int = 0) -> Iterator[Any]:
        """Iterate with a seed for each item, so that the ranks of a replica all draw the same."""
        iterator = None
        for number in itertools.count(start):
            with rng.seeded(rng.derive(self._setting.seed, self._pass, *key, number), _CPU):
                iterator = workers.iterate(items) if iterator is None else iterator
                try:
                    item = next(iterator)
                except StopIteration:
                    return
            yield item

    def _length(self) -> int | None:
        try:
            return len(self)
        except TypeError:
            return None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _has_global_order(self) -> bool: ...

    @abstractmethod
    def _batches(self, skip: int) -> Iterator[Any]:
        """Return this replica's batches after `skip` samples, with a ticket queued for each."""


class IndexedFeed(Feed):
    """Deals indices, so that a replica loads only its own samples."""

    def __init__(self, source: DataLoader[Any], setting: Setting) -> None:
        super().__init__(source, setting)
        inner, self._tracked = setting.untrack(source.batch_sampler)
        self._batch_sampler = inner
        self._is_batched, self._is_standard = inner is not None, type(inner) is BatchSampler
        self._sampler: Any = getattr(inner, "sampler", None) or source.sampler
        self._is_distributed = isinstance(self._sampler, DistributedSampler)
        if self._is_distributed:
            self._check_distributed_sampler()
        self._deals = setting.may_deal and not self._is_distributed
        self._hands = self._dp.size if self._deals else 1
        self._skip = 0
        self._loader = copy.copy(source)
        own = {"batch_sampler" if self._is_batched else "sampler": _Indices(self._indices)}
        vars(self._loader).update(own, _iterator=None, in_order=True)
        self._longest: int | None = None
        self._shortfall: tuple[int, str] | None = None  # The steps that all ranks have, and why.
        self._compare_lengths()

    @property
    def _iterator(self) -> Any:
        """Where Lightning looks for persistent workers, to shut them down."""
        return self._loader._iterator

    @_iterator.setter
    def _iterator(self, iterator: Any) -> None:
        self._loader._iterator = iterator

    def __len__(self) -> int:
        if self._longest is not None:
            return self._longest
        whole, rest = divmod(len(self.source), self._hands)
        return whole + (rest > 0 and not self._drops_last())

    def _has_global_order(self) -> bool:
        return self._deals or self._is_distributed

    def _drops_last(self) -> bool:
        return bool(getattr(self._batch_sampler, "drop_last", False))

    def _batches(self, skip: int) -> Iterator[Any]:
        self._skip = skip * self._hands // self._dp.size
        done = skip // ((self.source.batch_size or 1) * self._dp.size)
        loaded = self._seeded(self._loader, "load", self._dp.index, start=done)
        if self._shortfall is None:
            return loaded
        steps, reason = self._shortfall
        return _refusing_after(steps - done, loaded, reason)

    def _compare_lengths(self) -> None:
        """A rank that ran out first would go on to validate or save while the others train."""
        world, length = self._setting.groups.host_world, self._length()
        facts = {"the number of batches": str(length)}
        if self._deals:
            facts["batch_size"] = str(self.source.batch_size)
        if not (found := world.disagreement("loaders", facts)):
            return
        reason = (
            f"{found} Give every rank the same loader, which the strategy deals out, or give "
            "each replica as many batches of its own."
        )
        lengths = [each for each in world.all_gather_objects(length) if each is not None]
        if self._deals or len(lengths) < world.size or not self._setting.may_stop_early:
            raise ConfigError(reason)
        self._longest, self._shortfall = max(lengths), (min(lengths), reason)

    def _indices(self) -> Iterator[Any]:
        order, index = self._order(), self._dp.index % self._hands
        while hands := list(itertools.islice(order, self._hands)):
            if len(hands) < self._hands and self._drops_last():
                return
            samples = sum(map(self._count, hands)) * self._dp.size // self._hands
            hand = hands[index if index < len(hands) else 0]
            own = len(hand) if self._is_batched else None
            self._tickets.append(Ticket(samples, index >= len(hands), own))
            if self._tracked is not None:
                self._tracked.append(hand if index < len(hands) else [])
            yield hand

    def _count(self, hand: Any) -> int:
        return len(hand) if self._is_batched else 1

    def _order(self) -> Iterator[Any]:
        """Return the batches of indices that one process would load in the rest of this pass."""
        inner = self._batch_sampler
        for sampler in (inner, self._sampler):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self._pass)
        if not self._is_standard:
            hands = self._draw(inner if self._is_batched else self._sampler)
            return _after(self._skip, hands, self._count)
        indices = itertools.islice(self._draw(self._sampler), self._skip, None)
        return iter(BatchSampler(indices, inner.batch_size, inner.drop_last))

    def _draw(self, sampler: Any) -> Iterator[Any]:
        """Run `sampler` under seeds that depend on the pass, and on no rank's random state."""
        if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
            sampler = copy.copy(sampler)
            seed = rng.derive(generator.initial_seed(), self._pass)
            sampler.generator = torch.Generator().manual_seed(seed)
        replica = 0 if self._deals else self._dp.index
        for number, chunk in enumerate(self._seeded(_chunks(sampler), "order", replica)):
            if number == 0 and self._deals:
                self._check_same_order(chunk)
            yield from chunk

    def _check_same_order(self, chunk: list[Any]) -> None:
        if not self._setting.groups.host_world.agrees_on(rng.derive(repr(chunk))):
            raise ConfigError(
                f"The loader's {type(self._sampler).__name__} gives each rank another order, but "
                "the strategy deals one order to the replicas. Seed it alike on all ranks or, if "
                "it picks each replica's samples itself, pass "
                "use_distributed_sampler=False."
            )

    def _check_distributed_sampler(self) -> None:
        given, complaint = (self._sampler.num_replicas, self._sampler.rank), None
        if given != (self._dp.size, self._dp.index):
            complaint = (
                f"The loader has DistributedSampler(num_replicas={given[0]}, rank={given[1]}), but "
                f"this rank is in replica {self._dp.index} of {self._dp.size}, all of whose ranks "
                "need the same data. Remove the sampler, or build it with those two numbers: a "
                "Trainer has them in distributed_sampler_kwargs."
            )
        self._setting.groups.refuse_together(complaint)


class _StreamFeed(Feed):
    """For iterables. One that all ranks read alike is dealt; any other is the replica's own."""

    def __init__(self, source: Any, setting: Setting) -> None:
        super().__init__(source, setting)
        self._deals: bool | None = None if setting.may_deal and self._dp.size > 1 else False
        self._sized: int | None = None
        self._peeked: dict[int, Iterator[Any]] = {}  # By pass. It may be readable only once.

    def __len__(self) -> int:
        if self._sized is None:
            length = len(self.source)
            if self._deals is None:
                self._peeked = {self._pass: self._stream()}
            longest = max(self._dp.all_gather_objects(length))
            self._sized = -(-length // self._dp.size) if self._deals else longest
        return self._sized

    def _has_global_order(self) -> bool:
        return bool(self._deals) or self._dp.size == 1

    def _stream(self) -> Iterator[Any]:
        replica = 0 if self._setting.may_deal else self._dp.index
        stream = self._peeked.pop(self._pass, None) or self._seeded(self.source, "stream", replica)
        if self._deals is not None:
            return stream
        first = list(itertools.islice(stream, 1))
        mark = batches.fingerprint(first[0], may_wait=True) if first else 0
        self._deals = self._setting.groups.host_world.agrees_on(mark)
        if self._deals and first and not mark:
            raise ConfigError(
                f"A batch of type {type(first[0]).__name__} shows no tensors, so there is no "
                "telling whether each replica has its own stream. Yield tensors in tuples or "
                "dicts, or divide the data yourself and pass use_distributed_sampler=False."
            )
        return itertools.chain(first, stream)

    def _batches(self, skip: int) -> Iterator[Any]:
        stream = self._stream()
        count = self._dp.size if self._deals else 1
        return self._deal(
            _after(skip * count // self._dp.size, stream, batches.count_samples), count
        )

    def _deal(self, stream: Iterator[Any], count: int) -> Iterator[Any]:
        index, spare = self._dp.index % count, None
        while True:
            hands = list(itertools.islice(stream, count))
            if not (hands if self._deals else self._dp.any(bool(hands))):
                return
            spare = hands[0] if hands else spare
            if spare is None:
                raise ConfigError(
                    f"The loader of replica {self._dp.index} has no batch at all, and others have. "
                    "Give every replica some data, or give all of them the same stream."
                )
            samples = sum(map(batches.count_samples, hands)) * self._dp.size // count
            self._tickets.append(Ticket(samples, padding=index >= len(hands)))
            yield hands[index] if index < len(hands) else spare


class _Indices:
    """A sampler that starts anew each time that a DataLoader iterates over it."""

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[Any]:
        return self._start()


def _refusing_after(count: int, items: Iterator[Any], reason: str) -> Iterator[Any]:
    yield from itertools.islice(items, max(0, count))
    raise ConfigError(reason)


def _chunks(items: Iterable[Any]) -> Iterator[list[Any]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, _INDICES_AT_ONCE)):
        yield chunk


def _after(samples: int, hands: Iterator[Any], count: Callable[[Any], int]) -> Iterator[Any]:
    """Skip whole batches until `samples` have gone by."""
    while samples > 0 and (hand := next(hands, None)) is not None:
        samples -= count(hand)
    if samples < 0:
        notices.warn(
            "The checkpoint's place in the data falls inside one of this loader's batches, so "
            f"{-samples} samples are skipped. Keep the batch size to resume exactly."
        )
    return hands
