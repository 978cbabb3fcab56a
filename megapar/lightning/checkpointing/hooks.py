"""The strategy's hooks for saving and resuming."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.optim import Optimizer

from megapar import checkpoint as store
from megapar.errors import ConfigError
from megapar.lightning.base import BaseStrategy
from megapar.lightning.checkpointing import state


class CheckpointHooks(BaseStrategy):
    _ARGUMENTS = ()

    def _configure(self, given: Mapping[str, Any]) -> None:
        super()._configure(given)
        self._restorer: state.Restorer | None = None

    def setup(self, trainer: Trainer) -> None:
        if type(self.checkpoint_io) is not TorchCheckpointIO:
            raise ConfigError(
                f"MegatronStrategy does not support the checkpoint plugin "
                f"{type(self.checkpoint_io).__name__} yet. Remove it: each rank writes its own "
                "part of a checkpoint."
            )
        super().setup(trainer)

    def teardown(self) -> None:
        self._restorer = None
        super().teardown()

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return state.sharded_state_dict(self._run.engine.share)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        assert self._fit is not None
        return state.optimizer_settings(self._fit.engine.optimizer, self._fit.engine.share)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise ConfigError(
                f"storage_options={storage_options!r} is not supported. Leave it out."
            )
        trained = self._fit.engine if self._fit else None
        state.save(checkpoint, filepath, self._run.engine, trained)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            store.remove(filepath)

    def load_checkpoint(
        self, checkpoint_path: Any, weights_only: bool | None = None
    ) -> dict[str, Any]:
        self._restorer = state.Restorer(checkpoint_path, self._run.engine)
        return self._restorer.contents

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self._restorer is not None
        self._restorer.load_weights(checkpoint["state_dict"], strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self._restorer is not None
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            self._restorer.load_optimizer(optimizer, saved)
        self._feeder.resume(self._run.engine.seed)
