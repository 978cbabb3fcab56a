"""Ends the process when NCCL fails or waits for too long.

By then the host has run ahead of the failed operation, and once that is aborted, whatever was
queued behind it runs on garbage. So raising an exception would come too late to be safe.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from megapar import monitor
from megapar.errors import CommError

_POLL_S = 0.1
_ABORT_S = 5  # Aborting can hang too.


class Communicator(Protocol):
    def check(self) -> None: ...
    def abort(self) -> None: ...


@dataclass(eq=False, slots=True)
class Watched:
    what: str
    timeout_s: float
    since: float
    is_done: Callable[[], bool] = lambda: False
    kept: object = None  # What must not be freed until then.


class Watchdog:
    """One for a process, since the failure of one communicator dooms them all."""

    def __init__(self) -> None:
        self.communicators: set[Communicator] = set()
        self._watched: set[Watched] = set()
        threading.Thread(target=self._serve, name="megapar-watchdog", daemon=True).start()

    @contextmanager
    def watching(self, what: str, timeout_s: float) -> Iterator[Watched]:
        """Time the body, and after it whatever `is_done` that it has set."""
        watched = Watched(what, timeout_s, time.monotonic())
        unset = watched.is_done
        self._watched.add(watched)
        try:
            yield watched
        finally:
            if watched.is_done is unset:
                self._watched.discard(watched)

    def _serve(self) -> None:
        while True:
            time.sleep(_POLL_S)
            try:
                self._look()
            except RuntimeError as error:  # From a CUDA event, after a fault of any kernel.
                self._end(str(error))

    def _look(self) -> None:
        for communicator in self.communicators.copy():
            try:
                communicator.check()
            except CommError as error:
                self._end(str(error))
        for watched in sorted(self._watched.copy(), key=lambda each: each.since):
            if watched.is_done():
                self._watched.discard(watched)
            elif time.monotonic() - watched.since > watched.timeout_s:
                self._end(
                    f"{watched.what} has not finished after timeout={watched.timeout_s:g} s. One "
                    "of those ranks has died, is stuck, or makes other calls than this one.",
                    watched.what,
                )

    def _end(self, reason: str, waits: str = "") -> None:
        say = partial(print, f"megapar: error: {reason}", file=sys.stderr, flush=True)
        monitor.last_words(CommError(reason), say, waits)
        with suppress(RuntimeError):  # No thread can start while Python is ending.
            aborting = threading.Thread(target=self._abort, daemon=True)
            aborting.start()
            aborting.join(_ABORT_S)
        os._exit(1)

    def _abort(self) -> None:
        for communicator in self.communicators.copy():
            with suppress(CommError):
                communicator.abort()
