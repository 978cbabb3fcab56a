"""Keeping a folder to one running job.

A claim is a lock of the kernel's, so it ends with its process, however that ends. Children do not
inherit it, and a process never stands in its own way.
"""

import errno
import fcntl
from contextlib import ExitStack
from pathlib import Path

__all__ = ["claim"]


def claim(folder: Path, place: int = 0) -> ExitStack | None:
    """Return what holds a numbered `place` in `folder` until closed, or None if another has it.

    Where the folder cannot be written or its filesystem has no locks, every claim is granted.
    """
    held = ExitStack()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = held.enter_context((folder / ".lock").open("ab"))
    except OSError:
        return held
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            held.close()
            return None
    return held
