"""The communicator of a group that spans hosts: its threads, its time-outs and its failure.

Collectives run in order on one thread, and each direction to a rank on another host has its own.
The first rank to meet a failure tells the others why and hangs up, so all raise the same cause.
"""

import atexit
import os
import threading
import time
from collections.abc import Hashable
from datetime import timedelta

import torch
import torch.distributed as dist

from megapar._core import comm
from megapar.distributed.gloo import COLLECTIVES, MESSAGES, Network
from megapar.distributed.interface import Tensors
from megapar.distributed.operation import Operation
from megapar.distributed.rendezvous import Hosts
from megapar.distributed.route import LostError, Route
from megapar.distributed.two_level import perform
from megapar.distributed.work import Lane
from megapar.errors import CommError, ConfigError

__all__ = ["SpanningCommunicator"]

# How long a rank that knows less about a failure leaves one that knows more to speak first.
_GRACE_S = 0.5
_LISTEN_S = 0.01


class SpanningCommunicator:
    """Stands in for `comm.Communicator`. Every rank of the group makes one at the same time."""

    def __init__(self, store: dist.Store, hosts: Hosts, timeout: timedelta) -> None:
        self.hosts = hosts
        self._network = Network(store, hosts.rank, len(hosts.names), timeout)
        self._lanes: dict[Hashable, tuple[Lane, Route]] = {}
        self._cause: str | None = None
        self._lock, self._pid = threading.Lock(), os.getpid()
        atexit.register(self.close)  # A thread that is inside torch at exit aborts the process.

    def run(
        self,
        kind: int,
        inputs: Tensors,
        outputs: Tensors,
        reduction: int,
        peer: int,
        tag: int,
        timeout_s: float,
    ) -> None:
        request = self._queue(self._checked(kind, inputs, outputs, reduction, peer, tag))
        try:
            request.wait(timeout_s)
        except CommError:
            raise
        except BaseException:  # The others are left half way.
            request.give_up("was interrupted")
            raise

    def start(
        self, kind: int, inputs: Tensors, outputs: Tensors, reduction: int, peer: int, tag: int
    ) -> "_Queued | _Near | None":
        near, memory = self.hosts.near, self.hosts.message_memory
        if kind not in (comm.SEND, comm.RECV) or peer not in near:
            return self._queue(self._checked(kind, inputs, outputs, reduction, peer, tag))
        if memory is None:
            raise ConfigError("Without shared memory, a rank cannot send a message to itself.")
        try:
            request = memory.start(kind, inputs, outputs, reduction, near.index(peer), tag)
        except CommError as error:
            raise self.fail(str(error)) from None
        return request and _Near(self, request)

    def fail(self, cause: str, patience_s: float = 0, tells: bool = True) -> CommError:
        """Break the group, and return the error for its first cause, which may not be this one."""
        self.require_owner()
        deadline_s = time.monotonic() + patience_s
        while time.monotonic() < deadline_s and not (self._cause or self._network.last_words()):
            time.sleep(_LISTEN_S)
        with self._lock:
            if self._cause is None:
                self._cause = self._network.last_words() or cause
                self._network.hang_up(self._cause if tells else "")
                self.hosts.close()
            return CommError(self._cause)

    def close(self) -> None:
        if os.getpid() != self._pid:  # The connections are the parent's.
            return
        self.fail("The process group has been destroyed.", tells=False)
        atexit.unregister(self.close)
        for lane, _ in self._lanes.values():
            lane.close()
        self._network.release()

    def require_owner(self) -> None:
        if os.getpid() != self._pid:
            raise CommError("A forked process cannot use its parent's process group.")

    def _checked(
        self, kind: int, inputs: Tensors, outputs: Tensors, reduction: int, peer: int, tag: int
    ) -> Operation:
        self.require_owner()
        rank, size = self.hosts.rank, len(self.hosts.names)
        return Operation(kind, inputs, outputs, reduction, peer, tag, rank, size)

    def _queue(self, op: Operation) -> "_Queued":
        key = (op.kind, op.peer) if op.kind in (comm.SEND, comm.RECV) else None
        with self._lock:
            if self._cause is not None:
                raise CommError(self._cause)
            if key not in self._lanes:
                tag = MESSAGES if key else COLLECTIVES
                route = Route(self.hosts, self.hosts.collective_memory, self._network, tag)
                self._lanes[key] = Lane("megapar-hosts"), route
            lane, route = self._lanes[key]
            request = _Queued(self, route, op.name)
            lane.put(lambda: request.perform(op))
        return request


class _Queued:
    """An operation on a lane's thread."""

    def __init__(self, group: SpanningCommunicator, route: Route, name: str) -> None:
        self._group, self._route, self._name = group, route, name
        self._finished = threading.Event()
        self._cause: str | None = None

    def perform(self, op: Operation) -> None:
        try:
            with torch.inference_mode():  # The tensors may have been made in it.
                perform(self._route, op)
        except CommError as error:
            patience_s = _GRACE_S if isinstance(error, LostError) else 0
            self._cause = str(self._group.fail(str(error), patience_s))
        except Exception as error:  # Such as a lack of memory.
            self._cause = str(self._group.fail(f"{self._who} failed in {op.name}: {error!r}"))
        finally:
            self._finished.set()

    def wait(self, timeout_s: float) -> None:
        self._group.require_owner()
        finished = self._finished
        if not finished.wait(min(timeout_s, threading.TIMEOUT_MAX)):
            _, distance = self._route.suspects()
            if not finished.wait(distance * _GRACE_S):
                self.give_up(f"timed out after {timeout_s:g} s")
        if self._cause is not None:
            raise CommError(self._cause)

    def poll(self) -> bool:
        return self._finished.is_set()

    def give_up(self, reason: str) -> None:
        """Break the group, and return once the tensors are left alone."""
        awaited = self._group.hosts.named(self._route.suspects()[0])
        waiting = f", waiting for {awaited}" if awaited else ""
        self._group.fail(f"{self._who} {reason} in {self._name}{waiting}.")
        self._finished.wait()

    @property
    def _who(self) -> str:
        return f"Rank {self._group.hosts.names[self._group.hosts.rank]}"


class _Near:
    """A message within the host. Its failure is the whole group's."""

    def __init__(self, group: SpanningCommunicator, request: comm.Request) -> None:
        self._group, self._request, self.poll = group, request, request.poll

    def wait(self, timeout_s: float) -> None:
        try:
            self._request.wait(timeout_s)
        except CommError as error:
            raise self._group.fail(str(error)) from None
