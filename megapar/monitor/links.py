"""TCP links between ranks, which carry a few lines of JSON when a run starts, ends or fails.

A rank is linked to those a power of two away, so news reaches all in log2(ranks) hops and goes
around any that is dead. It is the kernel that closes the link of a killed process and answers
keep-alives, so a rank that is merely busy is never taken for lost.
"""

import json
import os
import secrets
import selectors
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from megapar import system
from megapar.network import address_toward

_CONNECT_S = 10
_SEND_S = 1
_HERE = ("localhost", "127.0.0.1", "::1")
_KEEP_ALIVES = 4

Message = dict[str, Any]


class Address(NamedTuple):
    host: str
    ip: str  # Empty if only the host's name is known to lead there.
    port: int
    token: str  # Which only those who can read the job's store know.
    network: str  # Equal where the loopback interface is shared,
    processes: str  # and where process ids are. Either is empty if unknown.
    pid: int


@dataclass(eq=False)
class Link:
    rank: int
    address: Address
    socket: socket.socket
    unread: bytes = b""
    is_mute: bool = False  # A message was cut short, so no other may follow.


def neighbours(rank: int, size: int) -> list[int]:
    steps = [1 << power for power in range((size - 1).bit_length())]
    return sorted({(rank + sign * step) % size for step in steps for sign in (1, -1)})


class Links:
    """Every rank publishes `address`, then all `connect`, and then all `accept`.

    `main` is the host at which the job meets. A link is lost after `patience_s` without an answer.
    """

    def __init__(
        self, rank: int, main: str | None, patience_s: float, spans_hosts: bool = False
    ) -> None:
        self.rank, self.patience_s = rank, patience_s
        self.open: dict[int, Link] = {}
        self._main, self._selector = main, selectors.DefaultSelector()
        self._listener = _listen(only_here=main in _HERE and not spans_hosts)
        self.address = Address(
            host=socket.gethostname(),
            ip=(main and address_toward(main)) or "",
            port=self._listener.getsockname()[1],
            token=secrets.token_hex(16),
            network=system.namespace("net"),
            processes=system.namespace("pid"),
            pid=os.getpid(),
        )

    def connect(self, peers: dict[int, Address]) -> list[str]:
        """Call the lower ranks among `peers`. Return what went wrong, if anything did."""
        problems = []
        for rank, address in peers.items():
            if rank < self.rank:
                where = self._route_to(address), address.port
                try:
                    connection = socket.create_connection(where, _CONNECT_S)
                    connection.sendall(f"{address.token}{self.rank:8}".encode())
                    self._add(Link(rank, address, connection))
                except OSError as error:
                    problems.append(f"rank {rank} at {where[0]}, port {where[1]}: {error}")
        return problems

    def accept(self, peers: dict[int, Address]) -> None:
        """Take the calls of the higher ranks, which have been made, and stop listening."""
        token = self.address.token
        awaited = {f"{token}{rank:8}".encode(): rank for rank in peers if rank > self.rank}
        self._listener.settimeout(_SEND_S)
        with self._listener, suppress(TimeoutError):
            while awaited:
                connection, _ = self._listener.accept()
                connection.settimeout(_SEND_S)
                rank = None
                with suppress(OSError):
                    rank = awaited.pop(connection.recv(len(token) + 8), None)
                if rank is None:
                    connection.close()
                else:
                    self._add(Link(rank, peers[rank], connection))

    def send(self, message: Message, link: Link | None = None) -> None:
        """Send on one link, or on all. That a link is broken is for `receive` to find."""
        line = json.dumps(message).encode() + b"\n"
        for each in [link] if link else list(self.open.values()):
            try:
                if not each.is_mute:
                    each.socket.sendall(line)
            except OSError:
                each.is_mute = True

    def wait(self, timeout_s: float) -> list[Link]:
        """Return the links that have news. This alone may run beside another method."""
        return [key.data for key, _ in self._selector.select(timeout_s)]

    def receive(self, link: Link) -> Iterator[Message]:
        """Yield what has come. Raise ConnectionError if the peer has ended, or another OSError."""
        try:
            if not (data := link.socket.recv(1 << 16)):
                raise ConnectionResetError
        except OSError:
            self._selector.unregister(link.socket)
            self.open.pop(link.rank).socket.close()
            raise
        *lines, link.unread = (link.unread + data).split(b"\n")
        yield from map(json.loads, lines)

    def close(self) -> None:
        """Safe in a forked child too, whose copies would hide its parent's death."""
        links, self.open = self.open.values(), {}
        self._selector.close()
        for each in (self._listener, *(link.socket for link in links)):
            each.close()

    def _route_to(self, address: Address) -> str:
        if (address.network, address.host) == (self.address.network, self.address.host):
            return "127.0.0.1"
        # A host whose own name leads to its loopback interface cannot tell its way out.
        is_main = self._main is not None and address.ip.startswith(("127.", "::1"))
        return str(self._main) if is_main else address.ip or address.host

    def _add(self, link: Link) -> None:
        interval_s = max(1, round(self.patience_s / (_KEEP_ALIVES + 1)))
        options = {
            "TCP_NODELAY": 1,
            "TCP_KEEPIDLE": interval_s,
            "TCP_KEEPINTVL": interval_s,
            "TCP_KEEPCNT": _KEEP_ALIVES,
            "TCP_USER_TIMEOUT": round(self.patience_s * 1000),
        }
        link.socket.settimeout(_SEND_S)
        link.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in options.items():
            with suppress(AttributeError, OSError):  # Not every system has them all.
                link.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self.open[link.rank] = link
        self._selector.register(link.socket, selectors.EVENT_READ, link)


def _listen(only_here: bool) -> socket.socket:
    if only_here:
        return socket.create_server(("127.0.0.1", 0))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", 0))
