"""Saving, replicating, finding and removing the node-local checkpoints of one job.

A checkpoint is complete if some rank can read an undamaged copy of every rank's part. The one
before it is removed only when every part of the new one has reached its whole clique.
"""

import os
import secrets
import shutil
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_warn

from megapar import checkpoint
from megapar.checkpoint._folder import local_path
from megapar.checkpoint._ranks import RankLostError
from megapar.claims import claim
from megapar.distributed.group import Group
from megapar.distributed.groups import Groups
from megapar.errors import CheckpointError, ConfigError
from megapar.lightning.checkpointing import io
from megapar.lightning.checkpointing.local import copies
from megapar.lightning.checkpointing.local.cliques import CliqueReplicationStrategy
from megapar.lightning.checkpointing.local.copies import Copy, Header
from megapar.lightning.checkpointing.local.ring import Swap
from megapar.lightning.checkpointing.local.tensors import LocalTensors, Part
from megapar.state.contents import Contents


class _Found(NamedTuple):
    server: int
    copy: Copy
    header: Header


class LocalCheckpointManager:
    """The checkpoints under `root_local_ckpt_dir/session_id`, which is on each host's own disk.

    All ranks must make each call.
    """

    def __init__(
        self,
        root_local_ckpt_dir: str | os.PathLike[str],
        session_id: str = "",
        repl_strategy: CliqueReplicationStrategy | None = None,
    ) -> None:
        if not isinstance(repl_strategy, CliqueReplicationStrategy | None):
            raise ConfigError(
                f"repl_strategy={repl_strategy!r} must be None or a CliqueReplicationStrategy."
            )
        if not isinstance(session_id, str) or os.sep in session_id or session_id == "..":
            raise ConfigError(f"session_id={session_id!r} must be the name of one folder, or ''.")
        try:
            self.root = local_path(root_local_ckpt_dir) / session_id
        except CheckpointError as error:
            raise ConfigError(f"root_local_ckpt_dir={root_local_ckpt_dir!r}: {error}.") from None
        self.repl_strategy = repl_strategy
        self._groups: Groups | None = None
        self._joined: tuple[Group, Group] | None = None
        self._writer: checkpoint.Saver | None = None  # Of this rank's part.
        self._queue: checkpoint.Saver | None = None  # Of what the ranks do together after that.
        self._found: dict[int, _Found] = {}
        self._iteration: int | None = None  # Of the latest save or load.
        self._previous: int | None = None  # Of the one before it.
        self._held = ExitStack()

    def connect(self, groups: Groups) -> None:
        """Use a strategy's groups from now on, in place of the default one."""
        if groups is not self._groups:
            self.teardown()
            self._groups, self._joined, self._queue = groups, None, None
            self._clique()

    def save(self, contents: dict[str, Any], iteration: int, is_async: bool = False) -> None:
        """Save this rank's main pieces of `contents`, and rank 0's plain values."""
        self.maybe_finalize(blocking=True)
        if type(iteration) is not int or iteration < 0:
            raise ConfigError(f"iteration={iteration!r} must be a whole number of at least 0.")
        if self._iteration is not None and iteration <= self._iteration:
            raise CheckpointError(
                f"Cannot save iteration {iteration} in {self.root} after {self._iteration}: "
                "iterations must increase."
            )
        ranks = self._ranks
        name = (ranks.broadcast_object(secrets.token_hex(8)), ranks.size)
        written = self._write(contents, name, self._copy(iteration, ranks.index), is_async)
        self._queue = self._queue or checkpoint.Saver(ranks.raw, timeout=self._timeout)
        self._queue.submit(partial(self._replicate, iteration, written), background=True)
        self._queue.submit(partial(self._keep_only, iteration))
        self._previous, self._iteration = self._iteration, iteration
        if not is_async:
            self.maybe_finalize(blocking=True)

    def maybe_finalize(self, blocking: bool = False) -> bool:
        """Return whether a save has finished. If one has failed, remove it and raise."""
        try:
            return io.finalize(self._queue, blocking)
        except CheckpointError as error:
            failed, self._iteration = self._iteration, self._previous
            self._drop_writer()
            # If a rank is lost, others may have seen this save succeed and removed the one before.
            if not isinstance(error, RankLostError):
                for copy in copies.find(self.root, str(self._ranks.index)):
                    if copy.iteration == failed:
                        shutil.rmtree(copy.path, ignore_errors=True)
            raise CheckpointError(f"Cannot save {self.describe(failed)}. {error}") from error

    def find_latest(self) -> int:
        """Return the highest iteration that is complete, or -1."""
        self.maybe_finalize(blocking=True)
        self._claim()
        offers: dict[int, dict[int, list[tuple[int, Copy]]]] = {}
        for rank, theirs in enumerate(self._ranks.all_gather_objects(self._visible())):
            for copy in theirs:
                by_owner = offers.setdefault(copy.iteration, {})
                by_owner.setdefault(copy.owner, []).append((rank, copy))
        self._found = {}
        for iteration in sorted(offers, reverse=True):
            self._found = self._choose(offers[iteration])
            if self._found:
                return iteration
            rank_zero_warn(f"{self.describe(iteration)} is not complete, and is passed over.")
        return -1

    def load(self) -> Contents:
        """Open the checkpoint that `find_latest` found."""
        if not self._found:
            raise CheckpointError(f"find_latest() has found no complete checkpoint in {self.root}.")
        found, ranks = self._found, self._ranks
        served = {owner: each.copy for owner, each in found.items() if each.server == ranks.index}
        sources = {owner: copies.opened(copy) for owner, copy in served.items()}
        plain = sources[0].common()["plain"] if 0 in sources else {}
        parts = {owner: Part(each.server, each.header.boxes) for owner, each in found.items()}
        self._iteration = found[0].copy.iteration
        tensors = LocalTensors(self.describe(self._iteration), parts, sources, ranks)
        return Contents(ranks.broadcast_object(plain, found[0].server), tensors)

    def describe(self, iteration: int | None) -> str:
        return f"the node-local checkpoint of step {iteration} in {self.root}"

    def teardown(self) -> None:
        """Wait for the save that is under way, and free its buffers."""
        self.maybe_finalize(blocking=True)
        if self._queue is not None:
            self._queue.close()
        self._drop_writer()
        self._iteration = None
        self._held.close()

    def abandon(self) -> None:
        """Like `teardown`, for a rank that cannot count on the others. It never raises."""
        queue, self._queue, self._iteration = self._queue, None, None
        io.abandon(queue)
        self._drop_writer()
        self._held.close()

    def _claim(self) -> None:
        """Two jobs in one folder would resume from each other's checkpoints, and remove them."""
        held = claim(self.root, self._ranks.index)
        if held is not None:
            self._held.enter_context(held)
        if self._ranks.any(held is None):
            self._held.close()
            raise CheckpointError(
                f"Another job that is still running keeps its node-local checkpoints in "
                f"{self.root}. Stop it, or give this one another folder or session_id."
            )

    def _write(
        self, contents: dict[str, Any], name: tuple[str, int], copy: Copy, is_async: bool
    ) -> Callable[[], object]:
        """Start to write, and return what waits. Only that raises, as peers expect this rank."""
        try:
            self._writer = self._writer or checkpoint.Saver(checkpoint.ALONE)
            state = copies.state_of(contents, name, keeps_plain=copy.owner == 0)
            return self._writer.save(state, copy.path, async_save=is_async).wait
        except CheckpointError as error:
            return partial(_raise, error)

    def _replicate(self, iteration: int, written: Callable[[], object]) -> None:
        assert self._joined is not None
        group, clique = self._joined[1], self._clique()
        place, failures = clique.index(group.index), list[Exception]()
        ours: Path | None = self._copy(iteration, group.index).path
        try:
            written()
        except CheckpointError as error:
            ours = None
            failures.append(error)
        for shift in range(1, len(clique)):
            to, source = clique[(place + shift) % len(clique)], clique[place - shift]
            try:
                theirs = self._copy(iteration, source).path
                copies.replicate(ours, theirs, Swap(group.raw, to, source))
            except OSError as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def _keep_only(self, iteration: int) -> None:
        # Every rank of a host tries them all: an earlier job may have had other ranks here.
        for copy in copies.find(self.root):
            if copy.iteration != iteration:
                shutil.rmtree(copy.path, ignore_errors=True)
        for leftover in self.root.glob(f"{self._ranks.index}/.*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)

    def _visible(self) -> list[Copy]:
        with suppress(OSError):
            return copies.find(self.root)
        return []

    def _choose(self, offers: dict[int, list[tuple[int, Copy]]]) -> dict[int, _Found]:
        """Return an undamaged copy of each part of one save, or {}. `offers` is by owner."""
        ranks, found = self._ranks, dict[int, _Found]()
        untried = {owner: _in_order(owner, theirs) for owner, theirs in offers.items()}
        while trying := {o: untried[o].pop(0) for o in untried if untried[o] and o not in found}:
            ours = {o: _header(copy) for o, (rank, copy) in trying.items() if rank == ranks.index}
            for headers in ranks.all_gather_objects(ours):
                found |= {o: _Found(*trying[o], header) for o, header in headers.items() if header}
            if 0 in found:  # Parts of another run's save of this iteration must not mix in.
                found = {o: f for o, f in found.items() if f.header.save == found[0].header.save}
        return found if 0 in found and len(found) == found[0].header.save[1] else {}

    def _copy(self, iteration: int, owner: int) -> Copy:
        return copies.named(self.root / str(self._ranks.index), iteration, owner)

    def _clique(self) -> list[int]:
        rank, size = self._ranks.index, self._ranks.size
        return self.repl_strategy.clique(rank, size) if self.repl_strategy else [rank]

    def _drop_writer(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.abandon()  # Its failure has gone through the queue.

    @property
    def _timeout(self) -> timedelta:
        return self._groups.timeout if self._groups else timedelta(minutes=30)

    @property
    def _ranks(self) -> Group:
        if self._joined is None:
            if not dist.is_initialized():
                raise ConfigError("Node-local checkpoints need a process group, and none exists.")
            # The queue's thread has a group to itself, so it needs no order with training.
            own = Group(range(dist.get_world_size()), "megapar", self._timeout)
            self._joined = (self._groups.host_world if self._groups else own, own)
        return self._joined[0]


def _in_order(owner: int, offers: list[tuple[int, Copy]]) -> list[tuple[int, Copy]]:
    """The owner reads its part if it can, and else the rank that holds the copy."""
    return sorted(offers, key=lambda o: (o[0] != owner, o[1].path.parent.name != str(o[0])))


def _header(copy: Copy) -> Header | None:
    try:
        return copies.verified_header(copy)
    except (CheckpointError, KeyError, OSError) as error:
        warnings.warn(f"Passing over a damaged node-local checkpoint. {error}", stacklevel=1)
        return None


def _raise(error: Exception) -> None:
    raise error
