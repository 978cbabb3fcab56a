"""The exceptions that megapar raises for a caller to catch."""

import difflib
from collections.abc import Iterable

__all__ = ["CheckpointError", "CommError", "ConfigError"]


class ConfigError(ValueError):
    """An argument, model or data set that cannot be trained as asked. The message has the fix."""


class CheckpointError(RuntimeError):
    """A checkpoint that cannot be written or read. The message names the file or key."""


class CommError(RuntimeError):
    """A rank died, stalled or disagreed with the others. The message names it."""


def suggestion(typed: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the known name closest to `typed`, or "" if none is close."""
    close = difflib.get_close_matches(typed, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def first_step_complaint(error: Exception | None, rank: int) -> str | None:
    """Return what to tell all ranks of the `error` that a probe has met on `rank`, if any."""
    if error is None:
        return None
    is_ours = isinstance(error, ConfigError)
    return str(error) if is_ours else f"The first step failed on rank {rank} with {error!r}"
