"""The strategy's hooks for resuming, and for starting from another run's weights."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any
from weakref import WeakSet

import lightning
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from megapar.checkpoint import _context
from megapar.checkpoint._ranks import Ranks
from megapar.checkpoint.formats.trainer import SECTION
from megapar.errors import CheckpointError, ConfigError
from megapar.huggingface.loading import fetched
from megapar.lightning import internals
from megapar.lightning.checkpointing.local.io import HierarchicalCheckpointIO
from megapar.lightning.checkpointing.options import CheckpointOptions
from megapar.lightning.checkpointing.wrappers import ShardedIO, layers
from megapar.state import strictness
from megapar.state.contents import Contents
from megapar.state.restorer import VERSION, Restorer
from megapar.state.strictness import Mismatch, StrictHandling


class LoadingHooks(CheckpointOptions):
    """All ranks must make each call."""

    def _configure(self, given: Mapping[str, Any]) -> None:
        super()._configure(given)
        self.ckpt_mismatch = Mismatch([], [])  # What the latest load of weights left out.
        self._restorer: Restorer | None = None
        self._set_up_by: Trainer | None = None
        self._is_starting = False

    def setup(self, trainer: Trainer) -> None:
        self._set_up_by, self._restorer, self._is_starting = trainer, None, True
        super().setup(trainer)

    def teardown(self) -> None:
        self._restorer, self._is_starting = None, False
        super().teardown()

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    @property
    def lightning_restore_optimizer(self) -> bool:
        has_progress = self._restorer is None or self._restorer.has_progress
        return has_progress and self.should_restore_optimizer_states()

    def should_restore_optimizer_states(self, selective_restore: bool = False) -> bool:
        if not self._is_fitting:
            return False
        if selective_restore:
            return self.restore_config is not None and self.restore_config.load_optim_state
        return self.ckpt_load_optimizer

    def load_checkpoint(
        self,
        checkpoint_path: Any,
        weights_only: bool | None = None,
        selective_restore: bool = False,
    ) -> dict[str, Any]:
        resumes = self._is_fitting and not selective_restore
        # Only a resumed fit may take a newer, node-local checkpoint for the one that was named.
        io = self._io if resumes else self._shared_io()
        contents = io.load_checkpoint(self.broadcast(checkpoint_path))
        if not isinstance(contents, Contents):
            raise ConfigError(
                f"{type(io).__name__}.load_checkpoint must return the dict that it got from "
                "MegatronCheckpointIO, which knows where the tensors are. Change it in place."
            )
        self._restorer = Restorer(contents, self._run.engine)
        self._restorer.contents.setdefault(VERSION, lightning.__version__)
        if resumes:
            self._prepare_to_resume(self._restorer)
        return self._restorer.contents

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        restorer, module = self._opened, self._trainer.lightning_module
        if self.ckpt_load_strictness is None:  # As in Lightning: both ways, or neither.
            handling = StrictHandling.RAISE_ALL if strict else StrictHandling.LOG_ALL
        else:
            handling = strictness.parse(self.ckpt_load_strictness, "ckpt_load_strictness")
        self.ckpt_mismatch = restorer.load_weights(
            checkpoint["state_dict"], handling, "ckpt_load_strictness=False"
        )
        if self.ckpt_load_main_params and self._is_fitting:
            restorer.load_optimizer(None)
        self._restored.add(module)

    def load_optimizer_state_dict(
        self, checkpoint: Mapping[str, Any], selective_restore: bool = False
    ) -> None:
        if not self.should_restore_optimizer_states(selective_restore):
            return
        restorer, optimizer = self._opened, self.optimizers[0]
        saved = restorer.find_optimizer(optimizer)
        if saved is None:
            fix = "load_optim_state=False" if selective_restore else "ckpt_load_optimizer=False"
            raise CheckpointError(
                f"{restorer.path} has no state for this optimizer, as after save_weights_only=True "
                "or ckpt_save_optimizer=False, or at the last step without "
                f"save_optim_on_train_end=True. To go on with a new optimizer, pass {fix}."
            )
        if saved.groups is not None and not selective_restore:
            for group, settings in zip(optimizer.param_groups, saved.groups, strict=True):
                group.update(settings, params=group["params"])
            restorer.has_settings = True
        restorer.load_optimizer(saved)

    def selective_restore(self) -> None:
        """Load what `restore_config` names. A run that resumes from no checkpoint does so once."""
        config, module = self.restore_config, self._trainer.lightning_module
        if config is None:
            return
        ranks = Ranks(self._groups.host_world.raw, f"Cannot load {config.path}")
        path = ranks.together(lambda: fetched(config.path))  # Each host has its own cache.
        contents = self.load_checkpoint(path, selective_restore=True)
        if config.load_model_state:
            self.load_model_state_dict(contents, module.strict_loading)
        self.load_optimizer_state_dict(contents, selective_restore=True)
        if config.load_artifacts and (load := getattr(module, "load_artifacts", None)):
            ranks.together(lambda: load(_context.read(path)))
        self._restored.add(module)
        rank_zero_info(f"Started from {config.path}")

    def barrier(self, name: str | None = None, *args: Any, **kwargs: Any) -> None:
        if internals.is_end_of_restoring(name):
            self._after_restoring()
        super().barrier(name, *args, **kwargs)

    def _after_restoring(self) -> None:
        """The first moment at which a strategy can tell that no checkpoint was named."""
        trainer, restorer = self._trainer, self._restorer
        is_starting, self._is_starting = self._is_starting, False
        if restorer is not None and self._is_fitting and restorer.has_progress:
            self._finish_resuming(restorer)
        elif restorer is None and is_starting:
            if self._is_fitting and (local := self._newer_local_checkpoint()):
                internals.restore(trainer, local)
            elif trainer.lightning_module not in self._restored:
                self._start_from_arguments()
        self._restorer = None

    def _start_from_arguments(self) -> None:
        if self._default_checkpoint is None:
            self.selective_restore()
        else:
            internals.restore(self._trainer, self._default_checkpoint)

    def _prepare_to_resume(self, restorer: Restorer) -> None:
        contents = restorer.contents
        if not restorer.has_progress:
            rank_zero_warn(
                f"{restorer.path} was not saved by a Trainer, so only its weights are loaded, and "
                "training starts at step 0. RestoreConfig does the same without this warning."
            )
        elif "lr_schedulers" not in contents and not self.ckpt_load_optimizer:
            if self.lr_scheduler_configs:
                rank_zero_warn(f"{restorer.path} has only weights, so schedulers start afresh.")
        elif not restorer.is_ours and internals.is_mid_epoch(contents):
            rank_zero_warn(
                f"{restorer.path} was saved in the middle of an epoch by another strategy, without "
                "its place in the data. The rest of this epoch reads the data from the start."
            )
        contents.setdefault("optimizer_states", [])
        contents.setdefault("lr_schedulers", [])

    def _finish_resuming(self, restorer: Restorer) -> None:
        engine = self._run.engine
        if restorer.is_ours:
            engine.seed = restorer.contents[SECTION]["seed"]
        internals.mend_resumed_counts(self._trainer)
        self._resume_data(restorer.contents, engine.seed)
        # Without the optimizer's own settings, the rate is known only to the schedulers.
        if restorer.contents["lr_schedulers"] and not restorer.has_settings:
            for config in self.lr_scheduler_configs:
                rates = config.scheduler.get_last_lr()
                for group, rate in zip(self.optimizers[0].param_groups, rates, strict=False):
                    group["lr"] = rate

    def _newer_local_checkpoint(self) -> str | None:
        for io in layers(self._io):
            if isinstance(io, HierarchicalCheckpointIO):
                return io.choose_local(after_step=self._trainer.global_step)
        return None

    def _shared_io(self) -> ShardedIO:
        local = (io for io in layers(self._io) if isinstance(io, HierarchicalCheckpointIO))
        return next((io.checkpoint_io for io in local), self._io)

    @cached_property
    def _restored(self) -> WeakSet[LightningModule]:
        """The modules that were loaded into. Made late, so that a new strategy can be pickled."""
        return WeakSet()

    @property
    def _opened(self) -> Restorer:
        if self._restorer is None:
            raise ConfigError(
                "A divided model is loaded from files, not from a dict. Pass the checkpoint as "
                "ckpt_path=, or in restore_config."
            )
        return self._restorer

    @property
    def _trainer(self) -> Trainer:
        """Not the module's, which a later trainer may have taken over."""
        if self._set_up_by is None:
            raise ConfigError("No model has been divided yet. Ask in on_fit_start, or later.")
        return self._set_up_by

    @property
    def _is_fitting(self) -> bool:
        return self._set_up_by is not None and self._set_up_by.state.fn == "fit"
