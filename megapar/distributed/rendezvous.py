"""How the ranks of a new group find out which of them can share memory."""

import os
import socket
from collections.abc import Iterable
from datetime import timedelta

import torch.distributed as dist

from megapar import launched, system
from megapar._core import comm
from megapar.errors import CommError

__all__ = ["Hosts", "connect", "fresh_store", "meet"]

# Waking from sleep costs tens of microseconds, so a rank with a core of its own polls through the
# usual lag between ranks. One that shares its core soon makes way.
_SPIN_S = 1e-3
_CROWDED_SPIN_S = 2e-5

_MOST_NAMED = 8


class Hosts:
    """Which ranks of a group share memory. The first of each such "host" is its leader.

    Those `near` this `rank` share two communicators, so that the steps of a collective never meet
    a user's messages. Both are None where there is no shared memory, and each rank is then alone.
    """

    def __init__(
        self,
        rank: int,
        names: tuple[int, ...],
        leaders: list[int],
        hostnames: list[str],
        memory: list[comm.Communicator],
    ) -> None:
        self.rank, self.names, self._hostnames, self._memory = rank, names, hostnames, memory
        self.message_memory = memory[0] if memory else None
        self.collective_memory = memory[1] if memory else None
        self.by_leader: dict[int, list[int]] = {}
        for member, leader in enumerate(leaders):
            self.by_leader.setdefault(leader, []).append(member)
        self.near, self.leads = self.by_leader[leaders[rank]], leaders[rank] == rank
        self.order = [member for ranks in self.by_leader.values() for member in ranks]
        self.are_in_order = self.order == sorted(self.order)

    def named(self, ranks: Iterable[int]) -> str:
        """Such as "rank 2 on node1, rank 3 on node1"."""
        named = [f"rank {self.names[rank]} on {self._hostnames[rank]}" for rank in ranks]
        more = len(named) - _MOST_NAMED
        return ", ".join(named[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")

    def close(self) -> None:
        for communicator in self._memory:
            communicator.close()


def fresh_store(store: dist.Store, size: int) -> dist.Store:
    """Return a part of `store` that no earlier group has used. Every rank of the group calls it.

    torch reuses the names of destroyed groups, and a launcher's store remembers their keys.
    """
    generation = (store.add(f"arrivals/{size}", 1) - 1) // size
    return dist.PrefixStore(f"{size}/{generation}", store)


def meet(
    store: dist.Store, rank: int, names: tuple[int, ...], timeout: timedelta
) -> comm.Communicator | Hosts:
    """Return this rank's communicator if all ranks can share memory, and else which of them can.

    Every rank of the group calls it, with a fresh store. `names` are their global ranks.
    """
    own_place = f"{socket.gethostname()}\n{os.geteuid()} {system.namespace('pid')}"
    store.set(f"place/{names[rank]}", own_place)
    places = _collect(store, "place", names, timeout)
    alike = [other for other, place in enumerate(places) if place == own_place]
    turn, index = divmod(alike.index(rank), comm.MAX_RANKS)
    near = alike[turn * comm.MAX_RANKS :][: comm.MAX_RANKS]

    def share(purpose: str) -> "comm.Communicator | None":
        own = dist.PrefixStore(f"{purpose}/{near[0]}", store)
        return connect(own, index, tuple(names[other] for other in near), timeout)

    first = share("messages")
    if first and len(near) == len(names):
        return first
    memory = [first, second] if first and (second := share("collectives")) else []
    store.set(f"leader/{names[rank]}", str(near[0] if memory else rank))
    leaders = list(map(int, _collect(store, "leader", names, timeout)))
    return Hosts(rank, names, leaders, [place.partition("\n")[0] for place in places], memory)


def connect(
    store: dist.Store, rank: int, names: tuple[int, ...], timeout: timedelta
) -> comm.Communicator | None:
    """Return this rank's communicator, or None on every rank if any of them cannot join.

    Every rank of the group calls it, with a fresh store. `names` are their global ranks.
    """
    if len(names) > comm.MAX_RANKS:
        return None
    store.set(f"cores/{names[rank]}", f"{sum(1 << core for core in system.usable_cores()):x}")
    masks = [int(mask, 16) for mask in _collect(store, "cores", names, timeout)]
    world_size = dist.get_world_size() if dist.is_initialized() else len(names)
    local_ranks = launched.local_size() or world_size
    spin_s = _CROWDED_SPIN_S if is_crowded(masks, rank, local_ranks) else _SPIN_S
    if rank == 0:
        communicator = _join(rank, names, None, spin_s)
    else:
        (address,) = _collect(store, "address", names[:1], timeout)
        communicator = _join(rank, names, address, spin_s) if address else None
    # An empty address says that this rank could not join.
    store.set(f"address/{names[rank]}", communicator.address() if communicator else "")
    if not all(_collect(store, "address", names, timeout)) or communicator is None:
        return None
    # The store may live in a rank's process, which must not end while others still read it.
    communicator.run(comm.BARRIER, (), (), comm.SUM, 0, 0, timeout.total_seconds())
    return communicator


def is_crowded(masks: list[int], rank: int, local_ranks: int) -> bool:
    """Whether more ranks compete for this one's cores than there are of them.

    `masks` have a bit for each core on which a member may run. Where they differ, a launcher has
    bound the ranks, and not all `local_ranks` of the host compete.
    """
    own = masks[rank]
    rivals = local_ranks if set(masks) == {own} else sum(bool(own & mask) for mask in masks)
    return rivals > own.bit_count()


def _join(
    rank: int, names: tuple[int, ...], address: str | None, spin_s: float
) -> comm.Communicator | None:
    try:
        return comm.Communicator(rank, names, address, spin_s)
    except CommError:
        return None


def _collect(
    store: dist.Store, topic: str, names: tuple[int, ...], timeout: timedelta
) -> list[str]:
    """Wait for what each of these ranks has stored under `topic`."""
    keys = [f"{topic}/{name}" for name in names]
    try:
        store.wait(keys, timeout)
    except RuntimeError as error:
        absent = [name for name, key in zip(names, keys, strict=True) if not store.check([key])]
        if absent:
            raise CommError(
                f"Timed out after {timeout.total_seconds():g} s making a process group, waiting "
                f"for {', '.join(f'rank {name}' for name in absent)}. Its ranks must all make "
                "the same groups in the same order."
            ) from error
    return [value.decode() for value in store.multi_get(keys)]
