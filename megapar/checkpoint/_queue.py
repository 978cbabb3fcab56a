"""One ordered queue for writes, commits, links and removals.

Every rank queues the same entries, and a thread of its own takes them in order, in step with the
other ranks' threads. So a checkpoint is committed as soon as it is written, whatever the training
loop is doing, and every rank learns the same outcome.
"""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

from megapar.checkpoint._errors import explain
from megapar.checkpoint._pending import Pending, become_queue_thread
from megapar.checkpoint._ranks import Backchannel, BackgroundRanks, RankLostError, Ranks
from megapar.errors import CheckpointError


@dataclass
class _Entry:
    pending: Pending
    callbacks: list[Callable[[], object]]


class Queue:
    """Entries stay `outstanding` until the ranks have agreed, in `settle`, that they are over."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._worker: tuple[ThreadPoolExecutor, Backchannel] | None = None

    @property
    def outstanding(self) -> int:
        return len(self._entries)

    def start(self, ranks: Ranks, timeout: timedelta) -> None:
        """Collective. An executor's thread is joined at exit, so a queued save is never dropped."""
        if self._worker is None:
            channel = Backchannel(ranks, timeout)
            self._worker = ThreadPoolExecutor(1, "megapar-save", become_queue_thread), channel

    def add(self, pending: Pending, action: str, job: Callable[[Ranks], object]) -> Pending:
        assert self._worker is not None
        thread, channel = self._worker
        thread.submit(_run, pending, job, BackgroundRanks(channel, action))
        self._entries.append(_Entry(pending, []))
        return pending

    def guard(self) -> Callable[[], None]:
        """Return a check that all queued so far has succeeded, or was known to have failed.

        Without it, a failed save would be followed by the removal of the one before it.
        """
        earlier = [each.pending for each in self._entries if not each.pending.was_raised]

        def check() -> None:
            if failure := next((each.error for each in earlier if each.error), None):
                raise CheckpointError(f"it was skipped after an earlier failure. {failure}")

        return check

    def then(self, callback: Callable[[], object]) -> None:
        if self._entries:
            self._entries[-1].callbacks.append(callback)
        else:
            callback()

    def settle(self, ranks: Ranks, *, blocking: bool) -> bool:
        """Collective: retire what has finished everywhere, and return whether anything had."""
        if not self._entries:
            return False
        if blocking:
            self._entries[-1].pending.join()
        count, failed = self._agree(ranks)
        if failed is not None:
            self._entries[-1].pending.join()
            count = len(self._entries)
        settled, self._entries = self._entries[:count], self._entries[count:]
        for entry in settled:
            entry.pending.acknowledge()
        for entry in settled:
            if entry.pending.error:
                break
            for callback in entry.callbacks:
                callback()
        if failed is not None:
            settled[failed].pending.wait()
        return count > 0

    def stop(self) -> None:
        """Let the thread finish what is queued, and end it."""
        if self._worker is not None:
            thread, channel = self._worker
            thread.shutdown()
            channel.close()
            self._worker = None

    def abandon(self) -> CheckpointError | None:
        """Stop and forget the entries. Return the first failure that has not been raised."""
        self.stop()
        entries, self._entries = [each.pending for each in self._entries], []
        failure = next((each.error for each in entries if each.error and not each.was_raised), None)
        for each in entries:
            each.acknowledge()
        return failure

    def _agree(self, ranks: Ranks) -> tuple[int, int | None]:
        """Return how many entries all ranks have finished, and the first failure still to raise."""
        done = list(itertools.takewhile(Pending.done, (each.pending for each in self._entries)))
        for position, each in enumerate(done):
            if isinstance(each.error, RankLostError):  # A collective would only wait for it again.
                self.stop()
                return len(done), position
        untold = [i for i, each in enumerate(done) if each.error and not each.was_raised]
        return ranks.step(
            lambda: (len(done), untold[:1]),
            lambda reports: (
                min(count for count, _ in reports),
                min((first[0] for _, first in reports if first), default=None),
            ),
        )


def _run(pending: Pending, job: Callable[[Ranks], object], ranks: Ranks) -> None:
    try:
        job(ranks)
    except CheckpointError as error:
        pending.finish(error)
    except BaseException as error:
        pending.finish(explain(ranks.action, error))
    else:
        pending.finish()
