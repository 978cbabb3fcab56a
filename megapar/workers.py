"""Loader workers that outlive a SIGTERM which their rank puts off.

Launchers signal a rank's whole process group, or every process of the job. A worker would die of
it, and torch would then raise in the middle of the step that the rank wants to finish.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from megapar._core import signals

_HELD = signal.SIGTERM, signal.SIGINT  # Until a worker is ready for them.
_WATCH_S = 0.5


def iterate(items: Iterable[Any]) -> Iterator[Any]:
    """Like `iter`, but only this process can end the workers with SIGTERM."""
    if not isinstance(items, DataLoader) or items.num_workers == 0:
        return iter(items)
    loader: Any = items
    own, loader.worker_init_fn = loader.worker_init_fn, partial(_start, loader.worker_init_fn)
    # A worker inherits the mask, which covers it until `_start`. So would a new fork server, whose
    # other children would never lift it.
    method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, () if method == "forkserver" else _HELD)
    try:
        return iter(loader)
    finally:
        loader.worker_init_fn = own
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start(own: Callable[[int], None] | None, worker_id: int) -> None:
    signals.heed_only_parent()
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _HELD)
    if own is not None:
        own(worker_id)


def _end_with(parent: int) -> None:
    """torch's own watch is blind while a worker writes to a pipe that nobody reads any more."""
    while os.getppid() == parent:
        time.sleep(_WATCH_S)
    os._exit(1)
