"""The strategy's hooks by which a job that torchrun has restarted goes on where it was."""

import functools
import hashlib
import itertools
import logging
import os
import re
import secrets
import sys
import time
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from megapar import checkpoint as store
from megapar import notices
from megapar.checkpoint._folder import local_path
from megapar.facts import facts_of
from megapar.lightning import internals
from megapar.lightning.checkpointing.journal import Fit, Journal, Past, Save
from megapar.lightning.checkpointing.stopping import StopHooks

_STAMP = "megapar_stamp"  # In a checkpoint's dict.
_VERSION = re.compile(r"version_\d+")  # A logger's folder, which is new in each attempt.

_log = logging.getLogger("megapar")
_fits = itertools.count()  # A restart runs the whole script again, with all its trainers.


@functools.cache
def _attempt() -> str:
    return secrets.token_hex(8)


class RestartHooks(StopHooks):
    def _configure(self, given: Mapping[str, Any]) -> None:
        super()._configure(given)
        self._noted: Fit | None = None  # During a fit of a job that has journals.
        self._journal: Journal | None = None
        self._restarts_from: Save | None = None

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        if not self._is_fitting:
            return
        journal = Journal.of_agent()
        if not self.reduce_boolean_decision(journal is not None):
            if os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0":
                notices.warn(
                    "A restart will resume only from what ckpt_path names: torchrun has no log "
                    "folder in which to note this job's checkpoints. Give it another --log-dir."
                )
            return
        self._journal = journal = journal if self.local_rank == 0 else None
        module = type(trainer.lightning_module).__name__
        self._noted = fit = self.broadcast(Fit(_attempt(), next(_fits), module, self._setting()))
        ranks = self._groups.host_world
        by_rank = ranks.gather_objects(journal.read() if journal else Past())
        past = ranks.broadcast_object(Past.merged(by_rank))
        self._restarts_from = save = self._newest_save(past, fit)
        if journal:  # With the past, for a host that has just joined.
            journal.add(begun=[*past.begun, fit], ended=past.ended, saves=[save] if save else [])
        if save:
            self._return_to(save.folders)

    def teardown(self) -> None:
        self._noted = self._journal = self._restarts_from = None
        super().teardown()

    # Taking notes.

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        is_full = self.ckpt_save_optimizer and "optimizer_states" in checkpoint
        if self._noted and filepath and is_full and self._can_save():
            path, stamp, at_s = self.broadcast((filepath, secrets.token_hex(8), time.time()))
            place = os.fspath(local_path(path)), stamp, at_s, self._trainer.global_step
            setting = self._folders(), self._groups.dp.size, self._global_batch()
            if self._journal:
                self._journal.add(saves=[Save(self._noted, *place, *setting)])
            checkpoint = checkpoint | {_STAMP: stamp}
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def on_train_end(self) -> None:
        super().on_train_end()
        if self._journal and self._noted:
            self._journal.add(ended=[self._noted])

    def _setting(self) -> str:
        trainer, module = self._trainer, self._trainer.lightning_module
        rates = [group.get("lr") for each in self.optimizers for group in each.param_groups]
        parts = type(module).__name__, trainer.max_steps, trainer.max_epochs, rates, sys.argv
        words = facts_of({"parts": parts, "hparams": module.hparams, "folders": self._folders()})
        return hashlib.sha256(_VERSION.sub("", repr(words)).encode()).hexdigest()[:16]

    def _folders(self) -> tuple[str | None, ...]:
        folders = (getattr(each, "dirpath", None) for each in self._trainer.checkpoint_callbacks)
        return tuple(folder and os.fspath(folder) for folder in folders)

    def _global_batch(self) -> int | None:
        if sampler := getattr(self, "data_sampler", None):
            return sampler.global_batch_size
        size = getattr(self._trainer.train_dataloader, "batch_size", None)
        return size and size * self._groups.dp.size * self._trainer.accumulate_grad_batches

    # Resuming.

    def load_checkpoint(
        self,
        checkpoint_path: Any,
        weights_only: bool | None = None,
        selective_restore: bool = False,
    ) -> dict[str, Any]:
        own = self._restarts_from
        if own and self._is_starting and checkpoint_path == self._trainer.ckpt_path:
            checkpoint_path = own.path  # What the script names is where the job began, or older.
        return super().load_checkpoint(checkpoint_path, weights_only, selective_restore)

    def should_restore_optimizer_states(self, selective_restore: bool = False) -> bool:
        is_restart = self._restarts_from is not None
        return is_restart or super().should_restore_optimizer_states(selective_restore)

    def _after_restoring(self) -> None:
        if self._restarts_from and self._is_starting and self._restorer is None:
            internals.restore(self._trainer, self._restarts_from.path)
        else:
            super()._after_restoring()

    def on_train_start(self) -> None:
        super().on_train_start()
        if (before := self._restarts_from) is None:
            return
        replicas, batch = self._groups.dp.size, self._global_batch()
        if before.replicas != replicas and (batch is None or batch != before.global_batch):
            change = f"has changed from {before.global_batch} samples to {batch}"
            notices.warn(
                f"The job had {before.replicas} replicas and has {replicas} now, so its global "
                f"batch {change if batch else 'may have changed'}. To keep it, divide it by "
                'trainer.distributed_sampler_kwargs["num_replicas"] to get the batch_size.'
            )

    def _is_involuntary(self, checkpoint: Mapping[str, Any]) -> bool:
        return self._restarts_from is not None or super()._is_involuntary(checkpoint)

    def _newest_save(self, past: Past, fit: Fit) -> Save | None:
        """Return the newest whole one of this fit's earlier attempts. All ranks must call."""
        own = past.saves_of(fit)
        others = [s for s in past.saves if s.fit.number == fit.number and s.fit != fit]
        others = [s for s in others if s.fit not in past.ended or s.fit.setting == fit.setting]
        if others and not own:
            notices.warn(
                "The job was restarted, but this fit does not resume from "
                f"{max(others, key=lambda save: save.step).path}, which may be another fit's. Pass "
                "it as ckpt_path, or give each fit a dirpath that is its own and stays the same."
            )
        whole = [save for save in own if self.is_global_zero and store.is_checkpoint(save.path)]
        for save in self._groups.host_world.broadcast_object(whole):
            if self._shared_io().load_checkpoint(save.path).get(_STAMP) == save.stamp:
                if self.is_global_zero:
                    _log.warning("Restarted: resuming after step %d, from %s", save.step, save.path)
                _warn_of_doubt(save.fit, fit, past)
                return save
        return None

    def _return_to(self, folders: tuple[str | None, ...]) -> None:
        """In a logger's new folder, a callback would forget which checkpoints are the best."""
        callbacks = self._trainer.checkpoint_callbacks
        for callback, now, before in zip(callbacks, self._folders(), folders, strict=False):
            is_alike = now and before and _VERSION.sub("", now) == _VERSION.sub("", before)
            if is_alike and isinstance(callback, ModelCheckpoint):
                callback.dirpath = before


def _warn_of_doubt(saved: Fit, fit: Fit, past: Past) -> None:
    if saved in past.ended:
        notices.warn(
            "That fit had ended before the restart, so this one trains no further. If it is meant "
            "to be another, give each fit a dirpath of its own."
        )
    elif saved.setting != fit.setting:
        notices.warn(
            "That checkpoint was saved with other hparams, length, learning rates, folders or "
            "arguments. If this is meant to be another fit, start a new torchrun job for it."
        )
