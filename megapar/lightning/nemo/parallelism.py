"""`ParallelismConfig`, and the arguments and attributes of the strategy that only NeMo has."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any

import torch

from megapar import notices
from megapar.errors import ConfigError
from megapar.fields import FLAG
from megapar.lightning import internals
from megapar.lightning.base import BaseStrategy
from megapar.lightning.nemo.events import parameters_of
from megapar.lightning.nemo.protocol import uses_step_protocol
from megapar.options.layout import Options

__all__ = ["ParallelismConfig"]

_HEARTBEAT = "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"


@dataclass
class ParallelismConfig:
    """The strategy's arguments about the layout. `MegatronStrategy(**vars(config))` takes them."""

    tensor_model_parallel_size: int
    pipeline_model_parallel_size: int
    virtual_pipeline_model_parallel_size: int | None
    microbatch_group_size_per_vp_stage: int | None
    context_parallel_size: int
    sequence_parallel: bool
    expert_model_parallel_size: int
    moe_extended_tp: bool
    pipeline_dtype: torch.dtype | None
    encoder_tensor_model_parallel_size: int = 0
    encoder_pipeline_model_parallel_size: int = 0
    pipeline_model_parallel_comm_backend: str | None = None
    num_layers_in_first_pipeline_stage: int | None = None
    num_layers_in_last_pipeline_stage: int | None = None
    account_for_embedding_in_pipeline_split: bool = False
    account_for_loss_in_pipeline_split: bool = False
    use_te_rng_tracker: bool = False
    expert_tensor_parallel_size: int | None = None
    use_tp_pp_dp_mapping: bool = False
    num_distributed_optimizer_instances: int = 1
    nccl_communicator_config_path: str | None = None
    use_sharp: bool = False
    pipeline_model_parallel_layout: Any = None
    use_gloo_process_groups: bool = True


_FIELDS = [each.name for each in fields(ParallelismConfig)]


class ParallelismHooks(BaseStrategy):
    use_te_rng_tracker: bool

    def _configure(self, given: Mapping[str, Any]) -> None:
        if given["timeout"] == Options.timeout and _HEARTBEAT in os.environ:
            given = {**given, "timeout": _heartbeat()}
        super()._configure(given)
        FLAG.check("use_te_rng_tracker", given["use_te_rng_tracker"])
        self._nccl = self._layout.nccl
        for name in (*_FIELDS, "ddp", "find_unused_parameters"):
            if not hasattr(type(self), name) and name not in vars(self):
                setattr(self, name, given[name])

    @property
    def parallelism(self) -> ParallelismConfig:
        return ParallelismConfig(**{name: getattr(self, name) for name in _FIELDS})

    @property
    def pipeline_dtype(self) -> torch.dtype | None:
        """The one that was given, or else the precision plugin's. None changes no dtype."""
        plugin = self._precision_plugin
        return self._layout.pipeline_dtype or getattr(plugin, "pipeline_dtype", None)

    @property
    def current_epoch_step(self) -> int:
        """The optimizer's steps so far in this epoch."""
        module = self.lightning_module
        return 0 if module is None else internals.steps_in_epoch(module.trainer)

    def setup_distributed(self) -> None:
        super().setup_distributed()
        self._say_what_is_idle()
        module = self.lightning_module
        assert module is not None
        config = getattr(module, "config", None)
        # Stages that are built by hand read their layout there, before they show what they are.
        takes_stage = "vp_stage" in (parameters_of(type(module).configure_model).names or ())
        if takes_stage or uses_step_protocol(module):
            for name, value in vars(self.parallelism).items():
                with suppress(AttributeError):  # As from a frozen dataclass.
                    if hasattr(config, name):
                        setattr(config, name, value)

    def _say_what_is_idle(self) -> None:
        if self.use_te_rng_tracker:
            notices.warn(
                "use_te_rng_tracker=True does not apply: on any device, each dropout stream is "
                "seeded from its step, microbatch and layer, so there is no state to track."
            )
        self._layout.say_if_nccl_is_idle(self._groups)


def _heartbeat() -> timedelta:
    value = os.environ[_HEARTBEAT].strip()
    if not (value.isdecimal() and 0 < int(value) < 2**31):
        raise ConfigError(
            f"The environment has {_HEARTBEAT}={value!r}, which must be a positive whole number "
            "of seconds."
        )
    return timedelta(seconds=int(value))
