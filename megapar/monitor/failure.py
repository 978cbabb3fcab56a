"""One rank's exception: whether it is a cause or an effect, and how it is shown."""

import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from megapar.errors import CommError
from megapar.monitor import whereabouts
from megapar.monitor.whereabouts import Whereabouts

_MOST_CHARACTERS = 2000
_FLUSH_S = 0.2


@dataclass
class Failure:
    error: BaseException
    where: Whereabouts
    show: Callable[[], object] | None = None  # The program's own way, once nothing has caught it.
    is_shown: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        where = whereabouts.of_error(error)
        # Every transport's own failure is a RuntimeError.
        return cls(error, where if isinstance(error, RuntimeError) else where._replace(waits=""))

    @property
    def is_effect(self) -> bool:
        """Whether it may only be how this rank has learnt of another's failure."""
        return bool(self.where.waits) or isinstance(self.error, CommError)

    def has_led_to(self, later: BaseException) -> bool:
        """Whether `later` is this exception, a wrapper of it, or a failure to clean up after it."""
        in_clean_up = later.__context__ is self.error and Failure.of(later).is_effect
        return later is self.error or later.__cause__ is self.error or in_clean_up

    def adds_to(self, rank: int, summary: str) -> bool:
        """Whether it is neither an effect of what `rank` has shown, nor of the same kind."""
        is_error = isinstance(self.error, Exception)  # Rather than a request to stop.
        return is_error and not self.is_effect and not summary.startswith(self._opening(rank))

    def summary(self, rank: int) -> str:
        words = "".join(traceback.format_exception_only(self.error)).partition(":")[2].strip()
        return f"{self._opening(rank)}{': ' * bool(words)}{words}"[:_MOST_CHARACTERS]

    def tell(self, rank: int) -> None:
        self.is_shown = True
        with suppress(Exception):  # Such as a closed pipe. The job must end all the same.
            if self.show:
                self.show()
            elif isinstance(self.error, Exception):
                say(f"{self._opening(rank)}:")
                traceback.print_exception(self.error)
            else:
                say(self.summary(rank))

    def _opening(self, rank: int) -> str:
        return f"Rank {rank} raised {type(self.error).__name__}"


def say(text: str) -> None:
    write(f"megapar: error: {text}")


def write(text: str) -> None:
    """Past `sys.stderr`, whose lock a stuck thread may hold."""
    with suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="replace"))


def exit_now() -> NoReturn:
    """End a process whose main thread cannot be reached."""
    for child in multiprocessing.active_children():  # A loader's workers.
        child.kill()
    flushing = threading.Thread(target=sys.stdout.flush, daemon=True)
    with suppress(RuntimeError):  # No thread can start while Python is ending.
        flushing.start()
        flushing.join(_FLUSH_S)
    os._exit(1)
