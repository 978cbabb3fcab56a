"""How the ranks of a new group find out whether they can all share memory."""

import os
from datetime import timedelta

import torch.distributed as dist

from megapar._core import comm
from megapar.errors import CommError

__all__ = ["connect", "fresh_store"]

# Waking from sleep costs tens of microseconds, so a rank with a core of its own polls through the
# usual lag between ranks. One that shares its core soon makes way.
_SPIN_S = 1e-3
_CROWDED_SPIN_S = 2e-5


def fresh_store(store: dist.Store, size: int) -> dist.Store:
    """Return a part of `store` that no earlier group has used. Every rank of the group calls it.

    torch reuses the names of destroyed groups, and a launcher's store remembers their keys.
    """
    generation = (store.add(f"arrivals/{size}", 1) - 1) // size
    return dist.PrefixStore(f"{size}/{generation}", store)


def connect(
    store: dist.Store, rank: int, names: tuple[int, ...], timeout: timedelta
) -> comm.Communicator | None:
    """Return this rank's communicator, or None on every rank if any of them cannot join.

    Every rank of the group calls it, with a fresh store. `names` are their global ranks.
    """
    if len(names) > comm.MAX_RANKS:
        return None
    if rank == 0:
        communicator = _join(rank, names, None)
    else:
        (address,) = _addresses(store, names[:1], timeout)
        communicator = _join(rank, names, address) if address else None
    store.set(f"address/{names[rank]}", communicator.address() if communicator else "")
    if not all(_addresses(store, names, timeout)) or communicator is None:
        return None
    # The store may live in a rank's process, which must not end while others still read it.
    communicator.run(comm.BARRIER, (), (), comm.SUM, 0, 0, timeout.total_seconds())
    return communicator


def _join(rank: int, names: tuple[int, ...], address: str | None) -> comm.Communicator | None:
    world_size = dist.get_world_size() if dist.is_initialized() else len(names)
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    crowded = local_ranks > len(os.sched_getaffinity(0))
    try:
        return comm.Communicator(rank, names, address, _CROWDED_SPIN_S if crowded else _SPIN_S)
    except CommError:
        return None


def _addresses(store: dist.Store, names: tuple[int, ...], timeout: timedelta) -> list[str]:
    """Wait for the address that each of these ranks has joined: "" if it could not."""
    keys = [f"address/{name}" for name in names]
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
    return [address.decode() for address in store.multi_get(keys)]
