"""Turns whatever goes wrong into a CheckpointError that says what was being done."""

from collections.abc import Iterator
from contextlib import contextmanager

from megapar.errors import CheckpointError


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """Nothing is at the path."""


def explain(action: str, error: BaseException) -> CheckpointError:
    """Return the error to raise when `error` stopped `action`, such as "Cannot save x"."""
    if isinstance(error, CheckpointError):
        return type(error)(f"{action}: {error}")
    return CheckpointError(f"{action}: {type(error).__name__}: {error}")


@contextmanager
def explained(action: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise explain(action, error) from error.__cause__
    except Exception as error:
        raise explain(action, error) from error
