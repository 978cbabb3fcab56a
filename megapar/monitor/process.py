"""This process's one monitor, which lasts as long as its default process group.

Every function here does the plain thing in a process that has none.
"""

import multiprocessing.util
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import TracebackType

from megapar.monitor.links import Links
from megapar.monitor.monitor import Device, Monitor
from megapar.signals import handled

_monitor: Monitor | None = None


def start(links: Links, size: int) -> None:
    global _monitor
    _monitor = Monitor(links, size)
    # Unlike atexit's functions, this is also called in a process that multiprocessing has started.
    multiprocessing.util.Finalize(None, _monitor.leave, exitpriority=0)
    sys.excepthook = partial(_uncaught, _monitor, sys.excepthook)


def stop() -> None:
    global _monitor
    if _monitor:
        _monitor.close()
    _monitor = None


def enter(device: Device | None = None) -> None:
    """Start a run. It lasts to the end of `watched`, or of the process. All ranks must call."""
    if _monitor:
        _monitor.device = device
        _monitor.enter()


@contextmanager
def watched() -> Iterator[None]:
    """Around all of a run, which is entered somewhere inside."""
    try:
        yield
    except BaseException as error:
        if _monitor:
            _monitor.report(error)
        raise
    finally:
        if _monitor:
            _monitor.leave()


def is_on() -> bool:
    return _monitor is not None


def last_words(error: BaseException, show: Callable[[], object], waits: str = "") -> None:
    """For an error that ends this process. `show` is called unless another rank's is shown.

    One that was never raised, since a watchdog has found it, comes with what the rank `waits` in.
    """
    if _monitor:
        # Once a rank has ended, torchrun sends SIGTERM to the rest, of which one is to speak.
        with handled(signal.SIGTERM, signal.SIG_IGN):
            _monitor.last_words(error, show, waits)
    else:
        show()


def _uncaught(
    monitor: Monitor,
    show: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    ends_process = not (hasattr(sys, "ps1") or sys.flags.inspect)  # At a prompt it does not.
    if ends_process and monitor is _monitor:
        last_words(error, partial(show, kind, error, trace))
    else:
        show(kind, error, trace)


def _forget() -> None:
    global _monitor
    if _monitor:
        _monitor.forget_in_child()
    _monitor = None


os.register_at_fork(after_in_child=_forget)
