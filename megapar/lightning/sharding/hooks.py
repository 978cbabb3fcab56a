"""The strategy's arguments and hooks for data parallelism."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from megapar.errors import ConfigError
from megapar.fields import FLAG
from megapar.lightning.base import BaseStrategy
from megapar.options import layerzero
from megapar.sharding.settings import Sharding

_FLAGS = ("find_unused_parameters", "use_gloo_process_groups")  # Unused ones are always found.


class ShardingHooks(BaseStrategy):
    def _configure(self, given: Mapping[str, Any]) -> None:
        super()._configure(given)
        for name in _FLAGS:
            FLAG.check(name, given[name])
        self._mode = self._layout.mode
        self.ddp_config, self.layerzero = self._mode.ddp, self._mode.layerzero
        self.fsdp = "megatron" if self.ddp_config.use_megatron_fsdp else None
        self.use_gloo_process_groups: bool = given["use_gloo_process_groups"]
        self._saves_memory = self.fsdp is not None or self.layerzero is not None
        if self.layerzero is not None and self.layerzero.ckpt_load_path is not None:
            if given["restore_config"] is not None:
                raise ConfigError(
                    "LayerZeRO's ckpt_load_path and restore_config both name a checkpoint to start "
                    "from. Pass one of them."
                )
            self._default_checkpoint = os.fspath(self.layerzero.ckpt_load_path)

    def force_param_sync(self) -> None:
        """Under `overlap_param_gather`, complete the last update's gathers. All ranks must call."""
        self._run.engine.share.weights.synchronise()

    def setup(self, trainer: Trainer) -> None:
        if not self.use_gloo_process_groups and self.num_nodes > 1 and not self._is_on_cpu:
            rank_zero_warn(
                "use_gloo_process_groups=False does not apply between hosts: no tensor travels by "
                "gloo, but shapes and flags do, so that learning them never waits for a GPU."
            )
        super().setup(trainer)
        weights, module = self._run.engine.share.weights, trainer.lightning_module
        if self.layerzero is not None:
            self._attached.enter_context(
                layerzero.casting(module, self.layerzero, weights.sharding)
            )
        if weights.sharding.has_units and not self._groups.host_world.any(bool(weights.units)):
            rank_zero_warn(
                "No weights or gradients are sharded, only the optimizer's state: no layer of this "
                "model has weights to itself (under a pipeline, no layer in its blocks)."
            )

    def setup_precision_plugin(self) -> None:
        """The last hook before the model is divided, and the first after the optimizer is made."""
        super().setup_precision_plugin()
        cuts = replace(self._options.cuts, sharding=self._sharding())
        self._options = replace(self._options, cuts=cuts)

    def on_train_end(self) -> None:
        self.force_param_sync()
        super().on_train_end()

    def _sharding(self) -> Sharding:
        config = getattr(self, "optimizer_config", None)
        distributed_optimizer = None if config is None else config.use_distributed_optimizer
        assert self.lightning_module is not None
        if self.lightning_module.trainer.state.fn != "fit":
            distributed_optimizer = None if self._mode.is_torch_ddp else True
        sharding = self._mode.sharding(self._topology(), self._is_on_cpu, distributed_optimizer)
        in_fp32 = getattr(self.precision_plugin, "grad_reduce_in_fp32", None)
        if self.layerzero is None:
            return sharding if in_fp32 is None else replace(sharding, reduces_in_fp32=in_fp32)
        layerzero.check_precision(self.layerzero, self.precision_plugin.precision)
        if layerzero.is_prepared(self.lightning_module):  # What it has learnt since must stay.
            self._default_checkpoint = None
        with self.model_sharded_context():
            return layerzero.prepare(self.lightning_module, self.layerzero, sharding)

    @property
    def _is_on_cpu(self) -> bool:
        return self.root_device.type == "cpu"
