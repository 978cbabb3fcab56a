"""gloo as a network between the ranks of a group, on an interface that the others can reach.

Left to itself, gloo listens at whatever the host's name resolves to. On many machines that is
127.0.1.1, or nothing.
"""

import ipaddress
import os
import socket
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megapar import system
from megapar.errors import CommError
from megapar.network import address_toward

__all__ = ["COLLECTIVES", "MESSAGES", "Network", "open_gloo"]

COLLECTIVES, MESSAGES, _LAST_WORDS, _NOTHING = range(4)  # gloo's tags.

_LAST_WORDS_NBYTES = 1024
_OWN_FILES = 8  # For each interface: gloo's listener and loop, and a few to spare.
_MOMENT = timedelta(milliseconds=1)


class Network:
    """Bytes between any two ranks, in order for each tag. Every rank of the group makes one.

    A send and its receive must have one size: gloo aborts the process if more arrives.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._gloo = open_gloo(store, rank, size, timeout)
        self._others = [other for other in range(size) if other != rank]
        # gloo's own thread fills these, whatever this rank is doing by then.
        self._words = torch.zeros(size, _LAST_WORDS_NBYTES, dtype=torch.uint8, device="cpu")
        self._listening = []
        for peer in self._others:
            with suppress(RuntimeError):  # It has gone, which a later operation will report.
                self._listening.append(self.recv(self._words[peer], peer, _LAST_WORDS))

    def send(self, tensor: Tensor, peer: int, tag: int) -> Any:
        return self._gloo.send([tensor], peer, tag)

    def recv(self, tensor: Tensor, peer: int, tag: int) -> Any:
        return self._gloo.recv([tensor], peer, tag)

    def last_words(self) -> str | None:
        """Return what some other rank said as it hung up."""
        spoken = (row.tobytes() for row in self._words.numpy() if row[0])
        return next((text.rstrip(b"\0").decode(errors="replace") for text in spoken), None)

    def hang_up(self, words: str = "") -> None:
        """Close every connection, so that all waits on them fail, here and at the other end."""
        text = bytearray(words.encode()[:_LAST_WORDS_NBYTES].ljust(_LAST_WORDS_NBYTES, b"\0"))
        tensor, sends = torch.frombuffer(text, dtype=torch.uint8), []
        for peer in self._others if words else ():
            with suppress(RuntimeError):
                sends.append(self.send(tensor, peer, _LAST_WORDS))
        with suppress(RuntimeError):  # gloo has no call for it, but does it when a wait times out.
            self._gloo.recv_anysource([tensor], _NOTHING).wait(_MOMENT)

    def release(self) -> None:
        """End gloo's threads, once nothing uses this."""
        self._listening, self._gloo = [], None


def open_gloo(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Return a gloo backend that torch does not know of. Every rank of the group calls it."""
    gloo: Any = dist.ProcessGroupGloo
    asked, address = os.environ.get("GLOO_SOCKET_IFNAME"), None
    try:
        _require_room(store, rank, size, timeout)
        address = _own_address(store, rank, size, timeout)
        if asked or not address:
            options: Any = timeout
        else:
            options = gloo._Options()  # There is no public way to give gloo an address.
            options._devices = [gloo.create_device(hostname=address)]
            options._timeout, options._threads = timeout, 1
        backend = gloo(store, rank, size, options)
        # The store may live in a rank's process, which must not end while others still read it.
        backend.barrier().wait()
    except CommError:
        raise
    except RuntimeError as error:
        where = f"GLOO_SOCKET_IFNAME={asked}" if asked else address or "its name's address"
        raise CommError(
            f"{socket.gethostname()} cannot connect to the other ranks from {where}: {error}\n"
            "Set GLOO_SOCKET_IFNAME to an interface on which the hosts reach each other."
        ) from error
    return backend


def _require_room(store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
    """Raise on every rank if one lacks descriptors. gloo would abort as it accepts a connection."""
    interfaces = 1 + os.environ.get("GLOO_SOCKET_IFNAME", "").count(",")
    files, complaint = interfaces * (size + _OWN_FILES), ""
    system.allow_most_open_files()
    try:
        with ExitStack() as trial:
            for _ in range(files):
                trial.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        complaint = (
            f"Process {os.getpid()} on {socket.gethostname()} cannot open the {files} files that "
            f"it takes to connect to the other ranks: {error.strerror}. Raise the hard limit on "
            "open files (ulimit -Hn) to 8 times the ranks, or further if the program has many of "
            "its own."
        )
    store.set(f"room/{rank}", complaint)
    if first := _first_said(store, "room", size, timeout):
        raise CommError(first)


def _own_address(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str | None:
    """Return the address from which this host reaches the store, if that is on a network."""
    root = store
    while isinstance(root, dist.PrefixStore):
        root = root.underlying_store
    own = address_toward(root.host) if isinstance(root, dist.TCPStore) else None
    store.set(f"route/{rank}", "" if own is None or _is_loopback(own) else own)
    if own is None or not _is_loopback(own):
        return own
    # This is the store's own host, so the way to any other host tells which interface to use.
    far = _first_said(store, "route", size, timeout)
    return address_toward(far) if far else own


def _first_said(store: dist.Store, topic: str, size: int, timeout: timedelta) -> str:
    """Wait for what every rank has stored under `topic`, and return the first that is not empty."""
    keys = [f"{topic}/{rank}" for rank in range(size)]
    store.wait(keys, timeout)
    return next(filter(None, store.multi_get(keys)), b"").decode()


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
