"""The strategy's hooks for saving and removing checkpoints. All ranks must make each call."""

import os
import secrets
import warnings
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.optim import Optimizer

from megapar import checkpoint as store
from megapar.checkpoint import ShardedTensor
from megapar.huggingface import export
from megapar.huggingface.folder import SHARD_NBYTES
from megapar.lightning import internals
from megapar.lightning.checkpointing import interruption, stock
from megapar.lightning.checkpointing.io import options_of
from megapar.lightning.checkpointing.loading import LoadingHooks
from megapar.lightning.checkpointing.local.io import LocalCheckpointCallback
from megapar.lightning.checkpointing.wrappers import AsyncFinalizerCallback, saves_in_background
from megapar.lightning.nemo.protocol import uses_step_protocol
from megapar.state import optimizer as optimizer_state
from megapar.state import pieces, saving
from megapar.state.exclusion import exclusion_of


class CheckpointHooks(LoadingHooks):
    def _configure(self, given: Mapping[str, Any]) -> None:
        super()._configure(given)
        self._run_name: str | None = None  # The same on all ranks, from `setup` to `teardown`.
        self._all_came: bool | None = None  # To save after an exception, once that was tried.

    def setup(self, trainer: Trainer) -> None:
        self._io.connect(self._groups)
        self._warn_of_overruled_arguments()
        if trainer.state.fn == "fit":
            saving.warn_of_unsaved_state(trainer.lightning_module)
            exclusion_of(trainer.lightning_module)  # To refuse a mistake before the first save.
        super().setup(trainer)
        self._run_name, self._all_came = self.broadcast(secrets.token_hex(8)), None
        if trainer.state.fn != "fit":
            return
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                io = self.unwrapped_checkpoint_io
                self._attached.enter_context(stock.queued(callback, io, self._can_save))
                if uses_step_protocol(trainer.lightning_module):
                    self._attached.enter_context(stock.without_suffix(callback))
        callbacks = internals.callbacks(trainer)
        # Last, so that what it saves knows of a shared checkpoint of the same step.
        callbacks.sort(key=lambda each: isinstance(each, LocalCheckpointCallback))
        has_finalizer = any(isinstance(each, AsyncFinalizerCallback) for each in callbacks)
        if saves_in_background(self._io) and not has_finalizer:
            callbacks.append(AsyncFinalizerCallback())

    def teardown(self) -> None:
        was_running, self._run_name = self._run_name is not None, None
        try:
            if was_running and self._trainer.interrupted:
                self._io.abandon()
            elif was_running:
                self._io.teardown()
        finally:
            super().teardown()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if not self._can_save():
            return {}
        share = self._run.engine.share
        weights = pieces.weights(share, self.unwrapped_checkpoint_io.parallel_save)
        return {**weights, **share.extra_state()}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if not self.ckpt_save_optimizer or not self._can_save():
            return {}
        assert self._fit is not None
        return optimizer_state.settings(self._fit.engine.optimizer, self._fit.engine.share)

    def optimizer_sharded_state_dict(
        self, is_loading: bool = False, metadata: Mapping[str, Any] | None = None
    ) -> list[ShardedTensor]:
        """Return views of this rank's optimizer state. One layout serves to save and to load."""
        if self._fit is None:
            return []
        are_alike = not self._fit.engine.share.weights.sharding.diverges
        with_copies = is_loading or (self.parallel_save_optim and are_alike)
        return optimizer_state.pieces(self._fit.engine.optimizer, with_copies)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """Save in the background if the plugin does and the run goes on; else return when done."""
        if not self._can_save():
            return
        options: dict[str, Any] = {"content_metadata": self.sharded_state_dict_metadata}
        if self.ckpt_save_context:
            options["context"] = getattr(self.lightning_module, "checkpoint_context", None)
        if self._is_last_act(filepath):
            options["async_save"] = False
        if not self.ckpt_save_optimizer and "optimizer_states" in checkpoint:
            checkpoint = checkpoint | {"optimizer_states": []}
        if "loops" in checkpoint and internals.batch_is_unfinished(self._trainer):
            internals.take_back_batch(checkpoint)
        state = self.optimizer_sharded_state_dict() if checkpoint.get("optimizer_states") else []
        io = self._io
        io.connect(self._groups)
        io.save_checkpoint(
            saving.packed(checkpoint, self._run.engine, state),
            # File names may hold a metric that was logged without sync_dist, so rank 0's counts.
            self.broadcast(filepath),
            {**options, **options_of(storage_options)},
        )
        if self._run_name is None:
            io.teardown()

    def save_pretrained(
        self,
        path: str | os.PathLike[str],
        tokenizer: Any = None,
        max_shard_size: int = SHARD_NBYTES,
    ) -> None:
        """Write the module's transformers model, or its LoRA adapters, for `from_pretrained`.

        All ranks must call. `max_shard_size` is in bytes. Other files in the folder are kept.
        """
        export.save_pretrained(self._run.engine.share, path, tokenizer, max_shard_size)

    def remove_checkpoint(self, filepath: Any) -> None:
        """During a run, all ranks must call: a removal waits its turn behind the saves."""
        if self._run_name is None:
            if self.is_global_zero:
                store.remove(filepath)
        elif self._can_save():
            self._io.remove_checkpoint(filepath)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._run_name is not None and self._all_came is False:
            return decision  # What is left of a save that was given up must not wait for anyone.
        return super().reduce_boolean_decision(decision, all)

    def _is_last_act(self, filepath: Any) -> bool:
        """Whether the process may end, or be requeued by SLURM, as soon as this save returns."""
        for_requeue = internals.is_requeue_checkpoint(os.fspath(filepath or ""))
        return self._run_name is None or self._trainer.interrupted or for_requeue

    def _can_save(self) -> bool:
        if self._run_name is None or not self._trainer.interrupted:
            return True
        if self._all_came is None:
            batch = internals.training_batch_number(self._trainer)
            name = f"megapar/{self._run_name}/{self._trainer.global_step}/{batch}"
            # What was not yet restored must not be saved over the checkpoint that has it.
            is_restored = not self._is_starting and self._restorer is None
            self._all_came = is_restored and interruption.all_can_save(name, self.world_size)
            if not self._all_came:
                warnings.warn(  # On every rank that is here: rank 0 may not be.
                    "No checkpoint is saved for this exception: it did not strike all ranks at the "
                    "same batch, or it struck while the model was being loaded, updated or "
                    "checked.",
                    stacklevel=1,
                )
        return self._all_came
