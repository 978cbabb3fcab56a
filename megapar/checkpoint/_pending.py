"""Work that is queued for a path, so that whoever opens that path in this process can wait for it.

This record is the process's and not a saver's, because `load` and `read` are given only a path.
"""

import atexit
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megapar.errors import CheckpointError

_log = logging.getLogger("megapar.checkpoint")


class Pending:
    """A save, link or removal that may still be under way. Its methods do not communicate."""

    def __init__(self, path: Path | None = None, creates: bool = True) -> None:
        self.path, self.creates = path and entry_of(path), creates
        self.error: CheckpointError | None = None
        self.was_raised = False
        self._finished = threading.Event()
        _queued[self] = None

    def done(self) -> bool:
        """Return whether it has been committed, or has failed."""
        return self._finished.is_set()

    def wait(self) -> None:
        """Return once it is committed. If it failed on any rank, raise `CheckpointError`."""
        self.join()
        self.acknowledge()
        if self.error:
            raise self.error

    def join(self) -> None:
        self._finished.wait()

    def finish(self, error: CheckpointError | None = None) -> None:
        self.error = error
        if error is None:
            _queued.pop(self, None)
        self._finished.set()

    def acknowledge(self) -> None:
        """Note that the caller is being told how it ended."""
        self.was_raised = True
        _queued.pop(self, None)


# In order: what has not finished, and failures that nobody has been told of.
_queued: dict[Pending, None] = {}
_thread = threading.local()


def become_queue_thread() -> None:
    """Let this thread open paths without waiting, since what it would wait for comes after it."""
    _thread.is_queue = True


def entry_of(path: Path) -> Path:
    """Return the one name of `path` in its folder, without following a link at its end."""
    return Path(os.path.realpath(path.parent), path.name)


def wait_for(path: Path, *, raising: bool) -> None:
    """Wait for what is queued for `path`, for what lies in or around it, and for where it links."""
    seen: set[Path] = set()
    while _queued and not hasattr(_thread, "is_queue") and (path := entry_of(path)) not in seen:
        seen.add(path)
        for each in list(_queued):
            if each.path and (each.path.is_relative_to(path) or path.is_relative_to(each.path)):
                each.join()
                if raising and each.error:
                    _queued.pop(each, None)
                    raise each.error
        if path.is_symlink():
            path = path.parent / path.readlink()


def will_exist(path: Path) -> bool:
    entry = entry_of(path)
    latest = [each for each in list(_queued) if each.path == entry and not each.done()]
    return latest[-1].creates if latest else os.path.lexists(path)


@contextmanager
def phase(name: str, path: object) -> Iterator[None]:
    start = time.perf_counter()
    yield
    _log.debug("%s: %s took %.4f s", path, name, time.perf_counter() - start)


@atexit.register
def _tell_of_failures() -> None:
    for each in list(_queued):
        if each.error:
            _log.error("A background save failed, and nothing waited for it. %s", each.error)


# A child has none of the threads that it would wait for.
os.register_at_fork(after_in_child=_queued.clear)
