"""Saving, at once or in the background, and the links and removals that must keep their turn."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from megapar.checkpoint import _folder
from megapar.checkpoint._context import Context
from megapar.checkpoint._folder import AnyPath
from megapar.checkpoint._format import ALONE, NATIVE, Format
from megapar.checkpoint._job import Job, Options
from megapar.checkpoint._pending import Pending, phase, wait_for, will_exist
from megapar.checkpoint._plan import PlanCache
from megapar.checkpoint._queue import Queue
from megapar.checkpoint._ranks import AnyGroup, Ranks
from megapar.checkpoint._snapshot import Buffers
from megapar.errors import CheckpointError
from megapar.signals import uninterrupted


@dataclass
class _Kept:
    """What lasts from save to save. It does not keep its process group alive."""

    queue: Queue = field(default_factory=Queue)
    buffers: Buffers = field(default_factory=Buffers)
    plan: PlanCache = field(default_factory=PlanCache)


class Saver:
    """Saves, links and removals that happen in the order asked for.

    Every rank of `group` makes the same calls in the same order; paths are taken from its rank 0.
    `group` is by default the world, or this process if there is no process group.

    `writers` threads on each rank write one file each. With `parallel_save`, the ranks that hold
    copies of a piece share the writing evenly, within the group `share_within` if one is given.
    With `assume_constant_structure`, a plan is kept until some rank's pieces change. Up to
    `max_pending` snapshots are in memory; a further save waits for the oldest. A rank that is
    silent for `timeout` fails a background save.
    """

    def __init__(
        self,
        group: AnyGroup = None,
        *,
        format: str | Format = NATIVE,
        writers: int = 2,
        parallel_save: bool = False,
        share_within: dist.ProcessGroup | None = None,
        assume_constant_structure: bool = False,
        max_pending: int = 2,
        timeout: timedelta = timedelta(minutes=30),
    ) -> None:
        self._group, self._timeout, self._kept = group, timeout, _Kept()
        self._options = Options(
            format, writers, parallel_save, share_within, assume_constant_structure, max_pending
        )

    @property
    def outstanding(self) -> int:
        """How many entries `poll` or `wait` has yet to see finished. The same on all ranks."""
        return self._kept.queue.outstanding

    def save(
        self,
        state: Mapping[Any, Any],
        path: AnyPath,
        async_save: bool = False,
        *,
        context: Context | None = None,
    ) -> Pending:
        """Save `state` at `path`, atomically replacing any checkpoint there.

        With `async_save`, return as soon as `state` may change. A bad `state`, or the failure of
        an earlier entry, raises here on all ranks, and then nothing is saved. Rank 0 calls
        `context` for dicts by name, and each becomes the file `context/<name>.json`.
        """
        ranks, kept = Ranks(self._group, f"Cannot save {path}"), self._kept
        with phase("waiting for earlier saves", path):
            kept.queue.settle(ranks, blocking=not async_save)
        job = Job(state, path, async_save, ranks, self._options, kept.plan, context)
        if not kept.queue.outstanding:
            wait_for(job.target, raising=False)  # Another saver's.
        if not async_save:
            job.borrow()
            with uninterrupted():  # Or one rank would clear away a folder that others still fill.
                job.run(ranks)
            return _finished()
        kept.queue.start(ranks, self._timeout)
        with phase("waiting for a buffer", path):
            buffer = kept.buffers.take(self._options.max_pending)
        job.snapshot(buffer)
        buffer.user = kept.queue.add(Pending(job.target), ranks.action, job.run)
        return buffer.user

    def link(self, target: AnyPath, path: AnyPath) -> Pending:
        """Make `path` a link to `target` in its turn, in place of any checkpoint or link there."""
        ranks = Ranks(self._group, f"Cannot link {path} to {target}")
        source, link = _agreed(ranks, target, path)
        return self._in_turn(ranks, lambda: None, lambda: _folder.link(source, link), link)

    def remove(self, path: AnyPath) -> Pending:
        """Remove the checkpoint, plain file or link at `path` in its turn."""
        ranks = Ranks(self._group, f"Cannot remove {path}")
        (victim,) = _agreed(ranks, path)
        return self._in_turn(
            ranks, lambda: None, lambda: _folder.unlink(victim), victim, creates=False
        )

    def submit(self, work: Callable[[], object], *, background: bool = False) -> Pending:
        """Run `work` on every rank in its turn. It must not use a group that other threads use.

        If nothing is outstanding it runs here and now, unless `background`.
        """
        ranks = Ranks(self._group, "Cannot finish a save")
        _agreed(ranks)
        if background:
            self._kept.queue.start(ranks, self._timeout)
        return self._in_turn(ranks, work, lambda: None, background=background)

    def then(self, callback: Callable[[], object]) -> None:
        """Run `callback` on this thread once all that is queued has succeeded, or else never.

        That is now, or within the same `poll`, `wait` or `save` on all ranks.
        """
        self._kept.queue.then(callback)

    def poll(self) -> bool:
        """Return whether any entry has finished since. If one failed, raise on all ranks."""
        return self._settle(blocking=False)

    def wait(self) -> bool:
        """Like `poll`, once every entry has finished."""
        return self._settle(blocking=True)

    def close(self) -> None:
        """Wait, and give back the buffers and the thread. A later save takes new ones."""
        try:
            self.wait()
        finally:
            if not self.outstanding:
                self.abandon()

    def abandon(self) -> CheckpointError | None:
        """Like `close`, for when other ranks may be stuck: not collective, and it does not raise.

        What is queued is still done, but no callback. Returns a failure that was yet to be raised.
        """
        failure = self._kept.queue.abandon()
        self._kept.buffers.release()
        self._kept.plan.forget()
        return failure

    def will_exist(self, path: AnyPath) -> bool:
        """Return whether anything will be at `path` once the queue is done. Not collective."""
        return will_exist(_folder.local_path(path))

    def _settle(self, *, blocking: bool) -> bool:
        if not self.outstanding:
            return False
        return self._kept.queue.settle(Ranks(self._group, "Cannot save"), blocking=blocking)

    def _in_turn(
        self,
        ranks: Ranks,
        on_all: Callable[[], object],
        on_first: Callable[[], object],
        path: Path | None = None,
        *,
        creates: bool = True,
        background: bool = False,
    ) -> Pending:
        queue = self._kept.queue
        check = queue.guard()

        def work() -> None:
            check()
            on_all()

        def job(ranks: Ranks) -> None:
            ranks.step(work, lambda _: on_first())

        if background or queue.outstanding:
            return queue.add(Pending(path, creates), ranks.action, job)
        if path:
            wait_for(path, raising=False)  # Another saver's.
        with uninterrupted():
            job(ranks)
        return _finished()


def _agreed(ranks: Ranks, *paths: AnyPath) -> list[Path]:
    """Return rank 0's paths. After this step no rank's thread can wait for an entry in vain."""
    return ranks.announce(lambda: list(map(_folder.local_path, paths)))


def _finished() -> Pending:
    pending = Pending()
    pending.finish()
    return pending


# So that the function `save`, too, has one queue and one set of buffers for each group. By process
# id: a forked child can neither use its parent's thread and connections nor safely free them.
_kept_for: WeakKeyDictionary[object, dict[int, _Kept]] = WeakKeyDictionary()


def save(
    state: Mapping[Any, Any],
    path: AnyPath,
    async_save: bool = False,
    *,
    group: AnyGroup = None,
    **options: Any,
) -> Pending:
    """Save `state` as a folder at `path`, atomically replacing any checkpoint there.

    Collective over `group`. Each rank writes its own sharded leaves. All other leaves, and `path`,
    are taken from the group's rank 0. A failure on any rank raises `CheckpointError` on all: here,
    or with `async_save` from the result's `wait`. `group` and `options` are those of `Saver`.
    """
    saver = Saver(group, **options)
    owner = Ranks(group, f"Cannot save {path}").group or ALONE
    saver._kept = _kept_for.setdefault(owner, {}).setdefault(os.getpid(), saver._kept)
    return saver.save(state, path, async_save)
