"""What `ddp=`, `fsdp=` and `layerzero=` ask for, and the one set of settings that follows."""

import os
from dataclasses import dataclass, replace
from typing import Any, Self

from megapar import notices
from megapar.errors import ConfigError, suggestion
from megapar.optim.configs import DistributedDataParallelConfig
from megapar.optim.layerzero_config import LayerZeROConfig
from megapar.sharding.settings import Sharding
from megapar.topology import Topology

_TORCH_BUCKET_ELEMENTS = (25 << 20) // 4
_BUCKET_ELEMENTS_PER_REPLICA = 1_000_000  # Keeps each rank's part of a ring large enough.
_NCCL_PADDING = 1 << 16
# Freeing this little between passes would save 32 MiB at most, for collectives bound by latency.
_HELD_ELEMENTS = 1 << 22


class _NotOffered(ConfigError, NotImplementedError):
    """Code that was written for NeMo catches the second."""


@dataclass(frozen=True)
class Mode:
    ddp: DistributedDataParallelConfig
    is_torch_ddp: bool
    layerzero: LayerZeROConfig | None
    checks_replicas_every: int | None = None

    @classmethod
    def of(cls, ddp: Any, fsdp: Any, layerzero: Any, instances: Any) -> Self:
        """Check the strategy's arguments, alone and together."""
        _check_fsdp(fsdp)
        config = _ddp_config(ddp, fsdp)
        if instances != 1 or isinstance(instances, bool):
            config = replace(config, num_distributed_optimizer_instances=instances)
        mode = cls(config, ddp == "pytorch", _layerzero_config(layerzero))
        chosen = {
            'ddp="pytorch"': mode.is_torch_ddp,
            'fsdp="megatron"': config.use_megatron_fsdp,
            "layerzero": layerzero is not None,
        }
        if len(names := [name for name, is_chosen in chosen.items() if is_chosen]) > 1:
            raise ConfigError(
                f"{' and '.join(names)} are different ways to divide weights among replicas. "
                "Pass one of them."
            )
        mode._say_what_is_idle()
        return mode

    def sharding(
        self, topology: Topology, on_cpu: bool, distributed_optimizer: bool | None = None
    ) -> Sharding:
        """An `OptimizerConfig`, if there is one, has the last word on `distributed_optimizer`."""
        ddp, replicas = self.ddp, topology.size("dp-cp")
        instances = self._instances(distributed_optimizer)
        state = replicas // instances if instances else 1
        usual = max(Sharding.bucket_elements, _BUCKET_ELEMENTS_PER_REPLICA * replicas)
        gathers = ddp.overlap_param_gather and state > 1
        sharding = Sharding(
            state=state,
            expert_state=topology.size("edp") // instances if instances else 1,
            bucket_elements=ddp.bucket_size or usual,
            bucket_multiple=_NCCL_PADDING if ddp.pad_buckets_for_high_nccl_busbw else 1,
            reduces_in_fp32=ddp.grad_reduce_in_fp32,
            averages=ddp.average_in_collective,
            checks_finite=ddp.check_for_nan_in_grad,
            checks_replicas_every=self.checks_replicas_every,
            overlaps_reduce=ddp.overlap_grad_reduce and replicas > 1,
            overlaps_gather=gathers,
            aligns_gather=ddp.align_param_gather,
            forward_prefetch=gathers,
        )
        if self.layerzero is not None:
            return _for_layerzero(sharding, self.layerzero, topology, on_cpu)
        if self._level not in ("optim_grads", "optim_grads_params") or state == 1:
            return sharding
        # A GPU would idle through every unit's collectives. A CPU has to do their copying itself.
        sharding = replace(
            sharding,
            held_elements=min(_HELD_ELEMENTS, sharding.bucket_elements),
            gradients=state,
            overlaps_reduce=sharding.overlaps_reduce or not on_cpu,
        )
        if self._level == "optim_grads":
            return sharding
        ahead = gathers or not on_cpu
        return replace(
            sharding,
            weights=state,
            overlaps_gather=False,
            forward_prefetch=ahead,
            backward_prefetch=ahead,
        )

    @property
    def _level(self) -> str:
        ddp = self.ddp
        return ddp.data_parallel_sharding_strategy if ddp.use_megatron_fsdp else "no_shard"

    def _instances(self, distributed_optimizer: bool | None) -> int | None:
        """Return the number of copies of the sharded state, or None if it is not sharded."""
        if self.is_torch_ddp and distributed_optimizer is not None:
            raise ConfigError(
                'ddp="pytorch" is for a plain torch optimizer, and this one is made from an '
                'OptimizerConfig. Use ddp="megatron".'
            )
        if distributed_optimizer is None:
            distributed_optimizer = self.ddp.use_distributed_optimizer
        instances = self.ddp.num_distributed_optimizer_instances
        if distributed_optimizer or self._level != "no_shard" or self.layerzero is not None:
            return instances
        if instances > 1:
            raise ConfigError(
                f"num_distributed_optimizer_instances={instances} counts copies of sharded "
                "optimizer state, and this state is not sharded. Set "
                "use_distributed_optimizer=True, in the OptimizerConfig if there is one."
            )
        if self.ddp.overlap_param_gather:
            notices.warn(
                "overlap_param_gather=True does not apply: without use_distributed_optimizer, "
                "every replica updates all weights and nothing is gathered."
            )
        return None

    def _say_what_is_idle(self) -> None:
        ddp, level = self.ddp, self.ddp.data_parallel_sharding_strategy
        if level != self._level:
            notices.warn(
                f'data_parallel_sharding_strategy={level!r} does not apply without fsdp="megatron".'
            )
        if ddp.use_megatron_fsdp and level == "no_shard":
            notices.warn(
                'fsdp="megatron" shards nothing with data_parallel_sharding_strategy="no_shard", '
                'the default of the config. For full sharding, set "optim_grads_params".'
            )
        keeps_weights = self.layerzero is None and self._level != "optim_grads_params"
        if ddp.align_param_gather and not (ddp.overlap_param_gather and keeps_weights):
            notices.warn(
                "align_param_gather=True does not apply: it needs overlap_param_gather=True, and "
                "weights that are not sharded."
            )


def _for_layerzero(
    sharding: Sharding, config: LayerZeROConfig, topology: Topology, on_cpu: bool
) -> Sharding:
    state, replicas = sharding.state or 1, topology.size("dp-cp")
    weights = config.replicas_per_copy(state, topology.tensor_model_parallel_size)
    if config.offload_grads and (on_cpu or replicas == 1):
        why = "gradients are in host memory already" if on_cpu else "there is only one replica"
        notices.warn(f"offload_grads=True does not apply: {why}.")
    return replace(
        sharding,
        weights=weights,
        reduces_in_fp32=True,
        rounding=config.dtypes.reduce,
        offloads=config.offload_grads and not on_cpu and replicas > 1,
        overlaps_reduce=replicas > 1,
        reduce_yields=config.backward_reduce_scatter == "BACKWARD_PRE",
        overlaps_gather=sharding.overlaps_gather or 1 < weights < state,
        forward_prefetch=config.forward_prefetch,
        backward_prefetch=config.backward_prefetch == "BACKWARD_PRE",
        limits_gathers=config.limit_all_gathers,
    )


def _check_fsdp(fsdp: Any) -> None:
    if fsdp == "pytorch":
        raise _NotOffered(
            'fsdp="pytorch" is not offered, as in NeMo. Use fsdp="megatron", which shards weights, '
            "gradients and optimizer state, and combines with tensor and pipeline parallelism."
        )
    if fsdp not in (None, "megatron"):
        hint = suggestion(str(fsdp).lower(), ["megatron"])
        raise ConfigError(f'fsdp={fsdp!r} must be None or "megatron".{hint}')


def _ddp_config(ddp: Any, fsdp: str | None) -> DistributedDataParallelConfig:
    if isinstance(ddp, DistributedDataParallelConfig):
        config = ddp
    elif ddp == "megatron":
        config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=True,
            check_for_nan_in_grad=True,
            data_parallel_sharding_strategy="optim_grads_params" if fsdp else "no_shard",
        )
    elif ddp == "pytorch":
        config = DistributedDataParallelConfig(
            overlap_grad_reduce=True, bucket_size=_TORCH_BUCKET_ELEMENTS
        )
    else:
        raise ConfigError(
            f'ddp={ddp!r} must be "megatron", "pytorch" or a DistributedDataParallelConfig from '
            f"megapar.lightning.{suggestion(str(ddp).lower(), ['megatron', 'pytorch'])}"
        )
    # A copy, which also checks what was assigned after the config was made.
    return replace(config, use_megatron_fsdp=config.use_megatron_fsdp or fsdp is not None)


def _layerzero_config(layerzero: Any) -> LayerZeROConfig | None:
    if layerzero is None:
        return None
    if isinstance(layerzero, LayerZeROConfig):
        return replace(layerzero)
    if isinstance(layerzero, str | os.PathLike):
        return LayerZeROConfig.from_yaml(layerzero)
    raise ConfigError(
        f"layerzero={layerzero!r} must be the path of a YAML file, or a LayerZeROConfig."
    )
