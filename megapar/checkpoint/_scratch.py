"""The hidden names under which checkpoints are filled and emptied, and which of them are litter."""

import hashlib
import os
import re
import secrets
import socket
import time
from pathlib import Path

from megapar import system

# No write stands still for this long, so what another host has left untouched since is given up.
_IDLE_S = 3600

_LAST = re.compile(r"last(-v\d{1,9})?(\.ckpt)?")
_PARTIAL = re.compile(r"\.megapar-[0-9a-f]{16}-(?:([0-9a-f]{16})-(\d{1,9})-)?[0-9a-f]+\.partial")


def previous(path: Path) -> Path:
    """Return where the checkpoint at `path` waits while it is replaced in two steps."""
    # A restarted job looks for this one by its name, and would start afresh if it were hidden.
    # Lightning takes names that begin with "last", and AutoResume those that end in it.
    if _LAST.fullmatch(path.name):
        return path.with_name(f"last-before-{path.name}")
    return path.parent / f"{_prefix(path)}previous"


def new_name(path: Path) -> Path:
    return path.parent / f"{_prefix(path)}{_host()}-{os.getpid()}-{secrets.token_hex(4)}.partial"


def abandoned(path: Path) -> list[Path]:
    """Return what earlier saves to `path` have left, and what dead ones to its neighbours have."""
    host, found = _host(), []
    for name in os.listdir(path.parent):
        if not (match := _PARTIAL.fullmatch(name)):
            continue
        has_died = match[1] == host and not _is_alive(int(match[2]))
        if name.startswith(_prefix(path)) or has_died or _is_idle(path.parent / name):
            found.append(path.parent / name)
    return found


def _prefix(path: Path) -> str:
    # A digest, because Lightning finds checkpoints to resume from by parts of their names.
    return f".megapar-{_digest(path.name)}-"


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _host() -> str:
    """Return a name for the processes whose ids mean the same as ours."""
    return _digest(socket.gethostname() + system.namespace("pid"))


def _is_alive(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _is_idle(scratch: Path) -> bool:
    try:
        inside = () if scratch.is_symlink() else scratch.rglob("*")
        recent = time.time() - _IDLE_S
        return scratch.lstat().st_mtime < recent and all(
            p.lstat().st_mtime < recent for p in inside
        )
    except OSError:
        return False
