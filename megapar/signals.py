"""Putting off signals until all ranks can act on them.

A handler runs between any two bytecodes, and on each rank at another point. So it only takes note.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

# A shell's status for death by SIGTERM. With 0, launchers would take the job for finished.
STOPPED_STATUS = 128 + signal.SIGTERM

_RETRY_S = 0.02


class Request(IntEnum):
    """Where ranks have different ones, the highest holds."""

    NONE = 0
    STOP = 1
    REQUEUE = 2


@dataclass
class Stop:
    """Whether the job has been asked to stop. Each optimizer step brings `agreed` up to date."""

    own: Request = Request.NONE
    agreed: Request = Request.NONE  # Alike on all ranks.

    def handler(self, request: Request) -> Callable[..., None]:
        def note(*_: Any) -> None:
            self.own = max(self.own, request)

        return note

    def agree(self, highest: Callable[[int], int]) -> Request:
        """Update `agreed` between steps. All ranks must call; `highest` is over all of them."""
        self.agreed = Request(highest(int(self.own)))
        return self.agreed


@contextmanager
def handled(
    number: signal.Signals, handler: Callable[..., None] | signal.Handlers
) -> Iterator[None]:
    """In any other than the main thread, which alone may set handlers, this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if before is None else before)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C until the end of this context."""
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual):
        yield
        return
    pressed: list[Any] = []
    try:
        with handled(signal.SIGINT, lambda *arguments: pressed.append(arguments)):
            yield
    finally:
        if pressed:
            usual(*pressed[0])


@contextmanager
def insisting() -> Iterator[None]:
    """Repeat a Ctrl-C that Python drops because it struck a finalizer, such as a loader's."""
    usual = sys.unraisablehook

    def dropped(report: "sys.UnraisableHookArgs") -> None:
        if report.exc_type is KeyboardInterrupt:
            threading.Timer(_RETRY_S, os.kill, (os.getpid(), signal.SIGINT)).start()
        else:
            usual(report)

    sys.unraisablehook = dropped
    try:
        yield
    finally:
        sys.unraisablehook = usual
