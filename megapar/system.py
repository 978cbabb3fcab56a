"""All that the Python code asks of the system beyond POSIX, and what serves where that is lacking.

csrc/base/system.h is the same for the core. A build without Linux's primitives uses none here.
"""

import ctypes
import fcntl
import mmap
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from megapar._core import checkpoint as _core

ON_LINUX = bool(_core.ON_LINUX)

_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_MADV_HUGEPAGE, _MADV_WIPEONFORK = 14, 18


def usable_cores() -> set[int]:
    """Return the cores on which this process may run."""
    return os.sched_getaffinity(0) if ON_LINUX else set(range(os.cpu_count() or 1))


def memory_nbytes() -> int:
    """Return this host's memory, or a container's limit if that is lower."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = (_kernel_text(path).strip() for path in _MEMORY_LIMITS)
    return min([installed, *(int(limit) for limit in limits if limit.isdecimal())])


def allow_most_open_files() -> None:
    """Raise the soft limit, which is often 1,024, to the hard one."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # Some systems have a lower ceiling than they tell.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def peak_resident_nbytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def namespace(kind: str) -> str:
    """Return a name for the processes that share our "pid" or "net" space, or "" if unknown."""
    if boot := _kernel_text("/proc/sys/kernel/random/boot_id"):
        with suppress(OSError):
            return boot + os.readlink(f"/proc/self/ns/{kind}")
    return ""


def private_pages(nbytes: int) -> mmap.mmap:
    """Return fresh memory: if possible in huge pages, which a forked child does not share."""
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if ON_LINUX:
        for advice in _MADV_WIPEONFORK, _MADV_HUGEPAGE:
            with suppress(OSError):
                pages.madvise(advice)
    return pages


def trim_heap() -> None:
    """Return freed host memory to the system. glibc keeps it if anything newer lies above it."""
    if ON_LINUX and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def mapped_files() -> Iterator[tuple[str, range, int]]:
    """Yield the path, addresses and first byte of each private mapping of a file, if known.

    Only Linux tells, so whoever reads these files may use its calls too.
    """
    for line in _kernel_text("/proc/self/maps").splitlines():
        span, access, start, _, _, *path = line.split(maxsplit=5)
        if access.endswith("p") and path and path[0].startswith("/"):
            yield path[0], range(*(int(bound, 16) for bound in span.split("-"))), int(start, 16)


def sync_through(descriptor: int) -> None:
    """fsync, and then empty the drive's cache where that leaves the bytes in it, as on macOS.

    That also makes the files durable which were synced before.
    """
    os.fsync(descriptor)
    if command := getattr(fcntl, "F_FULLFSYNC", None):
        with suppress(OSError):  # Not every file system has it.
            fcntl.fcntl(descriptor, command)


def _kernel_text(path: str) -> str:
    if ON_LINUX:
        with suppress(OSError):
            return os.fsdecode(Path(path).read_bytes())
    return ""
