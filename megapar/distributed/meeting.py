"""How a job's ranks find each other, and agree, before they have any process group.

It all goes through the job's store, with a few requests from each rank however many there are.
"""

import json
import os
import secrets
import socket
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from megapar import launched, monitor, system
from megapar.errors import CommError, ConfigError
from megapar.facts import Facts, difference
from megapar.monitor.census import named
from megapar.monitor.links import Address, Links, neighbours

_LINK_PATIENCE_S = 60  # A host that is silent for this long is lost, whatever the time-out.
_LATEST = "megapar/latest"
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 5e-4, 0.25


def open_store(address: str, port: int, rank: int, timeout: timedelta) -> dist.Store:
    """Return the store of torchrun's agent, or else one in rank 0."""
    hosts = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    where = f"MASTER_ADDR={address}, MASTER_PORT={port}"
    if address.partition(".")[0] == socket.gethostname().partition(".")[0]:
        try:
            socket.getaddrinfo(address, port)
        except OSError:  # A host need not know the name by which the others call it.
            address = "localhost"

    def answers() -> bool:  # torch tries less and less often, and warns each time.
        with suppress(OSError), socket.create_connection((address, port), 5):
            return True
        return False

    if hosts:
        system.allow_most_open_files()  # The store has a socket for each rank.
    elif not _until(answers, timeout):
        raise CommError(
            f"Rank {rank} timed out after {timeout.total_seconds():g} s calling rank 0 at {where}. "
            "Check that it has started, and that this host can reach that address."
        )
    try:
        return dist.TCPStore(
            address, port, None, hosts, timeout, wait_for_workers=False, multi_tenant=True
        )
    except dist.DistError as error:
        advice = "If another job has that port, choose another." if hosts else ""
        raise CommError(f"Rank {rank} cannot use {where}: {error} {advice}".strip()) from error


class Meeting:
    """All ranks must make it, and call its methods, together.

    `store` is a part of the job's that nobody has used: torchrun's outlives a restart, with all
    that the last ranks left in it.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.timeout, self._rank, self._size = timeout, rank, size
        self._meetings = 0
        self.store = self._convene(store) if rank == 0 else self._attend(store)

    def agree(self, facts: Facts) -> None:
        """Raise ConfigError on every rank, unless all have the same `facts`."""
        self._meetings += 1
        store = dist.PrefixStore(f"meeting {self._meetings}", self.store)
        if self._rank == 0:
            store.set("facts", json.dumps(facts))
        else:
            self._await(lambda: store.check(["facts"]), lambda: [0])
            if found := difference("settings", json.loads(store.get("facts")), facts, self._rank):
                store.compare_set("complaint", "", f"{found} Give every rank the same.")
        store.set(f"came/{self._rank}", "")
        if store.add("count", 1) == self._size:
            store.set("verdict", store.compare_set("complaint", "", "none").decode())
        self._await(lambda: store.check(["verdict"]), lambda: self._absent(store))
        if (verdict := store.get("verdict").decode()) != "none":
            raise ConfigError(verdict)

    def link(self, main: str | None) -> Links | None:
        """Return this rank's links for its monitor, unless the user has turned that off."""
        wish = os.environ.get("MEGAPAR_MONITOR", "1")
        here = f"ranks on {socket.gethostname()}"
        self.store.add(here, 1)
        self.agree({"MEGAPAR_MONITOR": wish})
        if wish not in ("0", "1"):
            raise ConfigError(f"MEGAPAR_MONITOR={wish!r} must be 0 or 1.")
        if wish == "0":
            return None
        patience_s = min(self.timeout.total_seconds(), _LINK_PATIENCE_S)
        links = Links(self._rank, main, patience_s, self.store.add(here, 0) < self._size)
        self.store.set(f"address/{self._rank}", json.dumps(links.address))
        self.agree({})
        ranks = neighbours(self._rank, self._size)
        found = self.store.multi_get([f"address/{rank}" for rank in ranks])
        peers = {rank: Address(*json.loads(text)) for rank, text in zip(ranks, found, strict=True)}
        if problems := links.connect(peers):
            warnings.warn(
                f"Rank {self._rank} cannot reach {problems[0]}. A rank that fails may go unnoticed "
                "until the time-out. Let the hosts reach each other on any port.",
                stacklevel=1,
            )
        self.agree({})
        links.accept(peers)
        return links

    def _convene(self, job: dist.Store) -> dist.Store:
        name = f"{self._size} {secrets.token_hex(8)} {launched.job_name(self._size)}"
        store = dist.PrefixStore(f"megapar/{name}", job)
        store.set("came/0", "")
        job.set(_LATEST, name)

        def is_complete() -> bool:
            if store.check(["other size"]):
                raise ConfigError(store.get("other size").decode())
            return store.add("count", 0) >= self._size - 1

        self._await(is_complete, lambda: self._absent(store))
        store.set("open", "")
        return store

    def _attend(self, job: dist.Store) -> dist.Store:
        """An earlier meeting either has this rank already, or will never be opened."""
        name, store, is_admitted = "", job, False

        def is_open() -> bool:
            nonlocal name, store, is_admitted
            if job.check([_LATEST]) and (latest := job.get(_LATEST).decode()) != name:
                name, size = latest, int(latest.split()[0])
                _require_same_job(name.split(" ", 2)[2], launched.job_name(self._size), self._rank)
                store = dist.PrefixStore(f"megapar/{name}", job)
                if size != self._size:
                    store.set("other size", _other_size(size, self._rank, self._size))
                is_admitted = size == self._size and store.add(f"came/{self._rank}", 1) == 1
                store.add("count", is_admitted)
            return is_admitted and store.check(["open"])

        self._await(is_open, lambda: self._absent(store) if is_admitted else [0])
        return store

    def _absent(self, store: dist.Store, ranks: range | None = None) -> list[int]:
        """By halves, since all ranks that have come ask at once."""
        ranks = range(self._size) if ranks is None else ranks
        if store.check([f"came/{rank}" for rank in ranks]):
            return []
        if not (half := len(ranks) // 2):
            return list(ranks)
        return self._absent(store, ranks[:half]) + self._absent(store, ranks[half:])

    @monitor.waiting("the meeting at the start of a run")
    def _await(self, condition: Callable[[], bool], absent: Callable[[], Sequence[int]]) -> None:
        try:
            if _until(condition, self.timeout):
                return
            missing = named(absent() or [0])
        except dist.DistError as error:
            raise CommError(
                f"Rank {self._rank} has lost the job's store before all ranks had met: rank 0, or "
                "its launcher, has ended."
            ) from error
        raise CommError(
            f"Rank {self._rank} timed out after {self.timeout.total_seconds():g} s waiting for "
            f"{missing} of {self._size} to start the run. Check that the launcher starts that "
            "many, and that each makes the same calls."
        )


def _require_same_job(theirs: str, own: str, rank: int) -> None:
    if theirs and own and theirs != own:
        raise CommError(
            f"Rank {rank} of {own} has called rank 0, and reached that of {theirs}. Give each job "
            "a MASTER_PORT of its own."
        )


def _other_size(size: int, rank: int, own: int) -> str:
    return (
        f"The ranks disagree on their number: it is {size} on rank 0, but {own} on rank {rank}. "
        "Give every rank the same devices and num_nodes."
    )


def _until(condition: Callable[[], bool], timeout: timedelta) -> bool:
    """Poll, since a wait inside the store heeds no Ctrl-C, and blocks the store's other users."""
    deadline_s, pause_s = time.monotonic() + timeout.total_seconds(), _FIRST_PAUSE_S
    while not condition():
        if time.monotonic() > deadline_s:
            return False
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.2, _LONGEST_PAUSE_S)
    return True
