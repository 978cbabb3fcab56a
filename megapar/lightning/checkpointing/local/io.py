"""Node-local checkpoints in a Trainer: the plugin that takes them, and the callback that asks."""

import os
import socket
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_warn

from megapar.distributed.groups import Groups
from megapar.errors import ConfigError
from megapar.lightning import internals
from megapar.lightning.checkpointing.io import handling_of, options_of
from megapar.lightning.checkpointing.local.cliques import CliqueReplicationStrategy
from megapar.lightning.checkpointing.local.manager import LocalCheckpointManager
from megapar.lightning.checkpointing.wrappers import (
    ShardedIO,
    WrappingIO,
    layers,
    saves_in_background,
)

_LOCAL = "local_checkpoint_options"


class HierarchicalCheckpointIO(WrappingIO):
    """Sends the saves of `LocalCheckpointCallback` to the manager, and others to what it wraps.

    A load takes the newest complete local checkpoint, unless the one that is named is newer.
    `get_global_ckpt_iteration_fn` gives the step of a named one; by default it is read from there.
    """

    def __init__(
        self,
        wrapped_checkpoint_io: ShardedIO,
        local_ckpt_manager: LocalCheckpointManager,
        get_global_ckpt_iteration_fn: Callable[[Any], int] | None = None,
        async_save: bool = False,
    ) -> None:
        super().__init__(wrapped_checkpoint_io)
        if not isinstance(local_ckpt_manager, LocalCheckpointManager):
            raise ConfigError(
                f"local_ckpt_manager={local_ckpt_manager!r} must be a LocalCheckpointManager."
            )
        self.local_ckpt_manager, self.async_save = local_ckpt_manager, async_save
        self.get_global_ckpt_iteration_fn = get_global_ckpt_iteration_fn
        self._has_chosen = False  # The local checkpoint, for the next load.

    def connect(self, groups: Groups) -> None:
        super().connect(groups)
        self.local_ckpt_manager.connect(groups)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        options = options_of(storage_options)
        if _LOCAL not in options:
            return super().save_checkpoint(checkpoint, path, storage_options)
        if path is not None:
            raise ConfigError(f"A node-local save has no path of its own, and got {path!r}.")
        iteration = options[_LOCAL].get("iteration")
        self.local_ckpt_manager.save(
            checkpoint, iteration, options.get("async_save", self.async_save)
        )

    def load_checkpoint(  # type: ignore[override]
        self,
        path: Any,
        sharded_state_dict: Mapping[str, Any] | None = None,
        map_location: object = None,
        strict: object = None,
        weights_only: bool | None = None,
    ) -> Any:
        handling = handling_of(map_location, strict)
        manager, has_chosen, self._has_chosen = self.local_ckpt_manager, self._has_chosen, False
        if not has_chosen:
            local = manager.find_latest()
            if local < 0 or local < self._iteration_of(path):
                return super().load_checkpoint(path, sharded_state_dict, strict=strict)
            rank_zero_warn(f"Resuming from {manager.describe(local)}, in place of {path}.")
        contents = manager.load()
        if sharded_state_dict is None:
            return contents
        return contents.loaded(sharded_state_dict, handling)

    def choose_local(self, after_step: int) -> str | None:
        """If a local checkpoint is past `after_step`, name it, and have the next load take it."""
        local = self.local_ckpt_manager.find_latest()
        if local <= after_step:
            return None
        name, self._has_chosen = self.local_ckpt_manager.describe(local), True
        rank_zero_warn(
            f"Resuming from {name}, though no ckpt_path was given. To start afresh, delete that "
            "folder on every host, or give the manager another session_id."
        )
        return name

    def maybe_finalize_save_checkpoint(self, blocking: bool = False) -> bool:
        shared = super().maybe_finalize_save_checkpoint(blocking)
        return self.local_ckpt_manager.maybe_finalize(blocking) or shared

    def teardown(self) -> None:
        try:
            super().teardown()
        finally:
            self.local_ckpt_manager.teardown()

    def abandon(self) -> None:
        super().abandon()
        self.local_ckpt_manager.abandon()

    def _iteration_of(self, path: Any) -> int:
        if self.get_global_ckpt_iteration_fn is not None:
            return self.get_global_ckpt_iteration_fn(path)
        try:
            return self.checkpoint_io.load_checkpoint(path).get("global_step", -1)
        except FileNotFoundError:  # The job stopped before its first shared checkpoint.
            return -1


class LocalCheckpointCallback(Checkpoint):
    """Saves a node-local checkpoint every so many steps, or after so much time."""

    def __init__(
        self, every_n_train_steps: int | None = None, train_time_interval: timedelta | None = None
    ) -> None:
        by_steps = type(every_n_train_steps) is int and every_n_train_steps >= 1
        by_time = isinstance(train_time_interval, timedelta)
        if not (by_steps or by_time) or None not in (every_n_train_steps, train_time_interval):
            raise ConfigError(
                "LocalCheckpointCallback takes either every_n_train_steps, a whole number of at "
                "least 1, or train_time_interval, a datetime.timedelta. It got "
                f"{every_n_train_steps!r} and {train_time_interval!r}."
            )
        self.every_n_train_steps, self.train_time_interval = (
            every_n_train_steps,
            train_time_interval,
        )
        self._seen_step, self._saved_at = 0, 0.0

    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        plugins = layers(trainer.strategy.checkpoint_io)
        if not any(isinstance(io, HierarchicalCheckpointIO) for io in plugins):
            raise ConfigError(
                "LocalCheckpointCallback needs a HierarchicalCheckpointIO, which knows the local "
                "disk. Call update_trainer_local_checkpoint_io(trainer, folder) before fit."
            )

    def on_train_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._seen_step, self._saved_at = trainer.global_step, time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        step, has_stepped = trainer.global_step, trainer.global_step != self._seen_step
        self._seen_step = step
        if has_stepped and not trainer.fast_dev_run and self._is_due(trainer):  # type: ignore[attr-defined]
            self._saved_at = time.monotonic()
            options = {_LOCAL: {"ckpt_type": "local", "iteration": step}}
            trainer.save_checkpoint(None, False, options)  # type: ignore[arg-type]

    def _is_due(self, trainer: Trainer) -> bool:
        if self.train_time_interval is None:
            return trainer.global_step % (self.every_n_train_steps or 1) == 0
        waited = timedelta(seconds=time.monotonic() - self._saved_at)
        # Clocks differ, so one that says so decides for all.
        return trainer.strategy.reduce_boolean_decision(waited >= self.train_time_interval, False)


def update_trainer_local_checkpoint_io(
    trainer: Trainer,
    local_checkpoint_base_dir: str | os.PathLike[str],
    get_global_ckpt_iteration_fn: Callable[[Any], int] | None = None,
    *,
    replication_jump: int | None = None,
    replication_factor: int | None = None,
) -> None:
    """Have a trainer's `LocalCheckpointCallback` save under `<folder>/local_ckpt/<hostname>`.

    Without that callback, do nothing. On several nodes, two keep each rank's part by default.
    """
    if not any(isinstance(each, LocalCheckpointCallback) for each in internals.callbacks(trainer)):
        return
    replication = CliqueReplicationStrategy(
        trainer.num_devices if replication_jump is None else replication_jump,
        min(2, trainer.num_nodes) if replication_factor is None else replication_factor,
    )
    replication.clique(0, trainer.num_devices * trainer.num_nodes)
    root = os.path.join(local_checkpoint_base_dir, "local_ckpt", socket.gethostname())
    io: Any = trainer.strategy.checkpoint_io
    if any(isinstance(layer, HierarchicalCheckpointIO) for layer in layers(io)):
        raise ConfigError("This trainer has a HierarchicalCheckpointIO already. Install only one.")
    manager = LocalCheckpointManager(root, repl_strategy=replication)
    trainer.strategy.checkpoint_io = HierarchicalCheckpointIO(
        io, manager, get_global_ckpt_iteration_fn, saves_in_background(io)
    )
