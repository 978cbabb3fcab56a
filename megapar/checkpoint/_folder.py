"""Where a checkpoint lies, and how it appears, is replaced and goes away in one step.

A folder is only ever filled or emptied under a hidden scratch name, so whatever has a checkpoint's
name is whole. Each function is for one process.
"""

import errno
import os
import re
import shutil
import stat
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from megapar import system
from megapar._core import checkpoint as _core
from megapar.checkpoint import _scratch
from megapar.checkpoint._errors import CheckpointNotFoundError, explained
from megapar.checkpoint._format import Format, detect
from megapar.checkpoint._native import INDEX
from megapar.checkpoint._pending import entry_of, wait_for
from megapar.errors import CheckpointError

AnyPath: TypeAlias = str | os.PathLike[str]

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
    absolute = Path(os.path.expanduser(text)).absolute()
    return absolute.resolve() if absolute.name == ".." else absolute


def is_checkpoint(path: AnyPath) -> bool:
    """Return whether a checkpoint was committed at `path`. Its contents are not checked."""
    try:
        named = local_path(path)
        wait_for(named, raising=False)
        found = _follow(named)
        return found.exists() and detect(found) is not None
    except (CheckpointError, OSError):
        return False


def find(path: AnyPath) -> tuple[Path, Format]:
    """Return where the checkpoint at `path` really is, and its format."""
    named = local_path(path)
    wait_for(named, raising=True)
    found = _follow(named)
    if not found.exists():
        raise CheckpointNotFoundError("no such file or folder")
    format = detect(found)
    if format is None:
        raise CheckpointError(
            f"it is not a megapar checkpoint, which is a folder with {INDEX}, "
            "nor a file of torch.save or safetensors, nor a folder with metadata.json, .metadata, "
            "model.safetensors or model.safetensors.index.json"
        )
    if not named.exists():
        message = f"A save over {path} was cut short. Using the checkpoint before it, {found}."
        warnings.warn(message, stacklevel=2)
    return found, format


def stage(path: Path) -> Path:
    """Return a new, empty folder to be committed to `path`, and clear away killed saves."""
    _check_disposable(path)
    _make_folder(path.parent)
    for leftover in _scratch.abandoned(path):
        with suppress(OSError):
            # Renamed first: if its writer is alive after all, it cannot commit half a folder.
            _discard(leftover, path)
    staging = _scratch.new_name(path)
    staging.mkdir()
    return staging


def commit(staging: Path, path: Path, single_file: str | None = None) -> None:
    """Durably put `staging`, whose files are synced, or its `single_file`, at `path`.

    What was at `path` may be left at `staging`, for the caller to `delete`.
    """
    for folder, _, _ in os.walk(staging, topdown=False, onerror=_reraise):
        _sync(Path(folder))
    _put(staging / single_file if single_file else staging, path)


def link(target: Path, path: Path) -> None:
    """Make `path` a relative link to `target`, in place of whatever checkpoint or link is there."""
    entry = entry_of(path)
    if not target.exists():
        raise CheckpointNotFoundError(f"{target} does not exist")
    if entry == entry_of(target) or target.resolve().is_relative_to(entry):
        raise CheckpointError("the link would replace its own target")
    _make_folder(path.parent)
    scratch = _scratch.new_name(path)
    try:
        scratch.symlink_to(os.path.relpath(entry_of(target), entry.parent))
        _put(scratch, path)
    finally:
        delete(scratch)


def remove(path: AnyPath) -> None:
    """Remove the checkpoint, plain file or link at `path`, if any. A link's target stays."""
    with explained(f"Cannot remove {path}"):
        target = local_path(path)
        wait_for(target, raising=False)
        unlink(target)


def unlink(path: Path) -> None:
    _check_disposable(path)
    _discard(_scratch.previous(path), path)
    _discard(path, path)


def delete(scratch: Path) -> None:
    """Delete what has a scratch name. Whatever resists is left for the next save."""
    with suppress(OSError):
        if scratch.is_symlink() or scratch.is_file():
            scratch.unlink()
        else:
            shutil.rmtree(scratch, ignore_errors=True)


def _put(new: Path, path: Path) -> None:
    _check_disposable(path)
    if not _is_taken(path):
        new.rename(path)
    elif _is_folder(new) or _is_folder(path):
        _replace(new, path)
    else:
        new.replace(path)
    _sync(path.parent)
    with suppress(OSError):
        _discard(_scratch.previous(path), path)


def _is_taken(path: Path) -> bool:
    """Unlike `os.path.lexists`, this does not take a failing disk for an absent file."""
    try:
        path.lstat()
    except FileNotFoundError:
        return False
    return True


def _is_folder(path: Path) -> bool:
    return stat.S_ISDIR(path.lstat().st_mode)


def _reraise(error: OSError) -> None:
    raise error


def _replace(staging: Path, path: Path) -> None:
    try:
        _core.exchange(os.fsencode(staging), os.fsencode(path))
        return
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    # NFS and Lustre cannot exchange. If we die between the two renames, readers find the old
    # checkpoint under its other name.
    previous = _scratch.previous(path)
    _discard(previous, path)
    path.rename(previous)
    try:
        staging.rename(path)
    except BaseException:
        previous.rename(path)
        raise


def _follow(path: Path) -> Path:
    target = Path(os.path.realpath(path))
    return target if target.exists() else Path(os.path.realpath(_scratch.previous(target)))


def _discard(victim: Path, path: Path) -> None:
    """Make `victim` vanish at once, under a scratch name of `path`, and then delete it."""
    if _is_taken(victim):
        scratch = victim.rename(_scratch.new_name(path))
        _sync(path.parent)
        delete(scratch)


def _check_disposable(path: Path) -> None:
    if path.is_symlink() or path.is_file() or not path.exists():
        return
    format = detect(path) if path.is_dir() else None
    if not (format and format.is_disposable(path)) and (not path.is_dir() or any(path.iterdir())):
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
        system.sync_through(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)
