"""Where a checkpoint lies, and how it appears, is replaced and goes away in one step.

A folder is only ever filled or emptied under a hidden scratch name, so whatever has a checkpoint's
name is whole. Each function is for one process.
"""

import errno
import hashlib
import os
import re
import secrets
import shutil
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from megapar._core import checkpoint as _core
from megapar.checkpoint._errors import CheckpointNotFoundError, explained
from megapar.errors import CheckpointError

AnyPath: TypeAlias = str | os.PathLike[str]

INDEX = "megapar.index"

_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP}


def local_path(path: AnyPath) -> Path:
    """Return `path` as an absolute one, without following a link at its end."""
    text = os.fspath(path)
    if not text:
        raise CheckpointError("the path is empty")
    text = text.removeprefix("file://")
    # One slash counts too, since pathlib turns "s3://bucket" into "s3:/bucket".
    if re.match(r"[A-Za-z][\w+.:-]+:/", text):
        raise CheckpointError("remote URLs are not supported. Use a local or mounted folder")
    absolute = Path(text).absolute()
    return absolute.resolve() if absolute.name == ".." else absolute


def is_checkpoint(path: AnyPath) -> bool:
    """Return whether a checkpoint was committed at `path`. Its contents are not checked."""
    try:
        return (_follow(local_path(path)) / INDEX).is_file()
    except (CheckpointError, OSError):
        return False


def read_index(path: AnyPath) -> tuple[Path, bytes]:
    """Return the folder that holds the checkpoint at `path`, and its index."""
    named = local_path(path)
    folder = _follow(named)
    if not folder.exists():
        raise CheckpointNotFoundError("no such file or folder")
    if not (folder / INDEX).is_file():
        raise CheckpointError(f"it is not a megapar checkpoint, which is a folder with {INDEX}")
    if not named.exists():
        message = f"A save over {path} was cut short. Using the checkpoint before it, {folder}."
        warnings.warn(message, stacklevel=2)
    return folder, (folder / INDEX).read_bytes()


def stage(path: Path) -> Path:
    """Return a new, empty folder to be committed to `path`, and clear away killed saves."""
    _check_disposable(path)
    _make_folder(path.parent)
    for leftover in list(path.parent.glob(f"{_scratch_prefix(path)}*.partial")):
        with suppress(OSError):
            # Renamed first: if its writer is alive after all, it cannot commit half a folder.
            _discard(leftover, path)
    staging = _scratch(path)
    staging.mkdir()
    return staging


def commit(staging: Path, index: bytes, path: Path) -> None:
    """Add `index` to the synced shards in `staging`, and durably put that folder at `path`.

    What was at `path` may be left at `staging`, for the caller to `delete`.
    """
    with open(staging / INDEX, "xb") as file:
        file.write(index)
        file.flush()
        os.fsync(file.fileno())
    _sync(staging)
    _check_disposable(path)
    if os.path.lexists(path):
        _replace(staging, path)
    else:
        staging.rename(path)
    _sync(path.parent)
    with suppress(OSError):
        _discard(_previous(path), path)


def remove(path: AnyPath) -> None:
    """Remove the checkpoint, plain file or link at `path`, if any. A link's target stays."""
    with explained(f"Cannot remove {path}"):
        target = local_path(path)
        _check_disposable(target)
        _discard(_previous(target), target)
        _discard(target, target)


def delete(scratch: Path) -> None:
    """Delete what has a scratch name. Whatever resists is left for the next save."""
    if scratch.is_symlink() or scratch.is_file():
        with suppress(OSError):
            scratch.unlink()
    else:
        shutil.rmtree(scratch, ignore_errors=True)


def _replace(staging: Path, path: Path) -> None:
    try:
        _core.exchange(os.fsencode(staging), os.fsencode(path))
        return
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    # NFS and Lustre cannot exchange. If we die between the two renames, readers find the old
    # checkpoint under its other name.
    previous = _previous(path)
    _discard(previous, path)
    path.rename(previous)
    try:
        staging.rename(path)
    except BaseException:
        previous.rename(path)
        raise


def _follow(path: Path) -> Path:
    target = Path(os.path.realpath(path))
    return target if target.exists() else Path(os.path.realpath(_previous(target)))


def _previous(path: Path) -> Path:
    return path.parent / f"{_scratch_prefix(path)}previous"


def _scratch_prefix(path: Path) -> str:
    # A digest, because Lightning finds checkpoints to resume from by parts of their names.
    return f".megapar-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}-"


def _scratch(path: Path) -> Path:
    return path.parent / f"{_scratch_prefix(path)}{secrets.token_hex(8)}.partial"


def _discard(victim: Path, path: Path) -> None:
    """Make `victim` vanish at once, under a scratch name of `path`, and then delete it."""
    if os.path.lexists(victim):
        scratch = victim.rename(_scratch(path))
        _sync(path.parent)
        delete(scratch)


def _check_disposable(path: Path) -> None:
    if path.is_symlink() or path.is_file() or not path.exists():
        return
    if not path.is_dir() or (not (path / INDEX).is_file() and any(path.iterdir())):
        raise CheckpointError(
            "what is there is neither a checkpoint nor an empty folder, so it is left alone. "
            "Choose another path, or delete it yourself"
        )


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)
