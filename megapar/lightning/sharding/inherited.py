"""The arguments of `DDPStrategy`, and those that it hands to torch's DDP."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import TorchSyncBatchNorm
from lightning.pytorch.utilities import rank_zero_warn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState

from megapar.errors import ConfigError
from megapar.fields import FLAG, POSITIVE, Rule, one_of, whole_number
from megapar.lightning.launcher import HandingBack, Watching
from megapar.lightning.sharding.hooks import ShardingHooks
from megapar.optim.comm_hook import CommHook
from megapar.sharding.settings import Sharding

_FUNCTION = Rule(callable, "a function").or_none()
_RULES = {
    "ddp_comm_hook": _FUNCTION,
    "ddp_comm_wrapper": _FUNCTION,
    "model_averaging_period": whole_number(1).or_none(),
    "bucket_cap_mb": POSITIVE.or_none(),
    "start_method": one_of("popen", "spawn", "fork", "forkserver"),
    **dict.fromkeys(("broadcast_buffers", "static_graph", "gradient_as_bucket_view"), FLAG),
}
_FOR_TORCH_DDP = (
    "ddp_comm_state",
    "ddp_comm_hook",
    "ddp_comm_wrapper",
    "model_averaging_period",
    "bucket_cap_mb",
)
# The rest of `DistributedDataParallel`'s keywords, with the reason why each has no place.
_REFUSED = {
    **dict.fromkeys(("device_ids", "output_device", "dim"), "each rank has one device"),
    **dict.fromkeys(("process_group", "device_mesh"), "the groups follow from the layout's sizes"),
    **dict.fromkeys(
        ("delay_all_reduce_named_params", "param_to_hook_all_reduce", "bucket_cap_mb_list"),
        "buckets follow the order of the layers, and bucket_cap_mb sets their size",
    ),
    **dict.fromkeys(
        ("skip_all_reduce_unused_params", "check_reduction", "batched_grad_copy"),
        "gradients are made in their buckets, and every bucket is reduced",
    ),
    "mixed_precision": "the Trainer's precision decides",
    "init_sync": "all ranks start from the weights of rank 0",
    "forward_sync_buffers": "broadcast_buffers decides, for the start of each evaluation",
}


def refuse_torch_keywords(unknown: Mapping[str, Any]) -> None:
    for name in unknown.keys() & _REFUSED.keys():
        raise ConfigError(
            f"{name}={unknown[name]!r} is for torch's DistributedDataParallel and has no place "
            f"here: {_REFUSED[name]}. Leave it out."
        )


class InheritedHooks(ShardingHooks):
    def _configure(self, given: Mapping[str, Any]) -> None:
        super()._configure(given)
        _check(given, self._mode.is_torch_ddp)
        self._ddp_comm_state, self._start_method = given["ddp_comm_state"], given["start_method"]
        hook, wrapper = given["ddp_comm_hook"], given["ddp_comm_wrapper"]
        self._ddp_comm_hook, self._ddp_comm_wrapper = hook, wrapper
        self._model_averaging_period = given["model_averaging_period"]
        self._broadcasts_buffers = given["broadcast_buffers"]
        if given["bucket_cap_mb"] is not None:
            self.ddp_config.bucket_size = max(1, int(given["bucket_cap_mb"] * 2**20) // 4)
        if given["static_graph"]:
            rank_zero_warn(
                "static_graph=True does not apply: no graph is searched for unused parameters, and "
                "a weight may be used any number of times without it."
            )
        if not given["gradient_as_bucket_view"]:
            rank_zero_warn(
                "gradient_as_bucket_view=False does not apply: gradients are made in their buckets."
            )

    def _configure_launcher(self) -> None:
        if self._start_method == "popen":
            assert self.cluster_environment is not None
            self._launcher = Watching(self.cluster_environment, self.num_processes, self.num_nodes)
        elif self.num_nodes > 1:
            raise ConfigError(
                f"start_method={self._start_method!r} hands the weights back on one host, and "
                f"num_nodes={self.num_nodes}. Leave start_method out."
            )
        else:
            self._launcher = HandingBack(self, self._start_method)

    def setup(self, trainer: Trainer) -> None:
        if not isinstance(self._layer_sync, TorchSyncBatchNorm | None):
            raise ConfigError(
                f"The plugin {type(self._layer_sync).__name__} would synchronise layers over all "
                "ranks, which hold different parts of the model. Use sync_batchnorm=True."
            )
        super().setup(trainer)
        if trainer.state.fn != "fit":
            return
        if self._layer_sync is not None:
            self._run.engine.synchronise_batch_norms()
        if self._options.cuts.sharding.diverges:
            self._attached.enter_context(self.optimizers[0].register_step_post_hook(self._average))

    def _sharding(self) -> Sharding:
        sharding, hook = super()._sharding(), self._ddp_comm_hook
        state: Any = self._ddp_comm_state
        assert self.lightning_module is not None
        if hook is None or self.lightning_module.trainer.state.fn != "fit":
            return sharding
        replicas = self._groups.dp_cp
        if replicas.size == 1:
            rank_zero_warn("ddp_comm_hook does not apply: there is only one replica.")
            return sharding
        if state is None:
            state = replicas.raw
        elif getattr(state, "process_group", replicas) is None:
            state.process_group = replicas.raw
        if isinstance(state, PostLocalSGDState):
            self._prepare_local_steps(state)
        if self._ddp_comm_wrapper is not None:
            hook = self._ddp_comm_wrapper(hook)
        return replace(
            sharding,
            averages=True,
            comm_hook=CommHook(hook, state, replicas),
            diverges=isinstance(state, PostLocalSGDState),
        )

    def _prepare_local_steps(self, state: PostLocalSGDState) -> None:
        groups, topology = self._groups, self._groups.topology
        if topology.size("cp") > 1 or topology.size("edp") != topology.size("dp"):
            raise ConfigError(
                "Post-local SGD lets replicas drift apart, but under context or expert parallelism "
                "several of them compute one loss together. Leave out model_averaging_period."
            )
        if not state.post_local_gradient_allreduce:
            return
        if state.subgroup is None:  # As in torch, those on one host.
            near = sum(rank // self.num_processes == self.node_rank for rank in groups.dp.ranks)
            is_even = groups.host_world.agrees_on(near)
            state.subgroup = groups.of_replicas(near if is_even else 1, 1).raw
        members = dist.get_process_group_ranks(state.subgroup)
        groups.refuse_together(
            None
            if set(members) <= set(groups.dp.ranks)
            else f"ddp_comm_state.subgroup has the ranks {members}, but only {groups.dp.ranks} "
            "hold the same part of the model. Choose among those, or pass subgroup=None."
        )

    def _average(self, *_: Any) -> None:
        """After a step, at the times of torch's `PeriodicModelAverager`."""
        state, period = self._ddp_comm_state, self._model_averaging_period
        assert self.lightning_module and isinstance(state, PostLocalSGDState) and period
        local_steps = self.lightning_module.trainer.global_step - state.start_localSGD_iter
        if local_steps >= 0 and local_steps % period == 0:
            self._run.engine.optimizer.average_weights()


def _check(given: Mapping[str, Any], is_torch_ddp: bool) -> None:
    for name, rule in _RULES.items():
        rule.check(name, given[name])
    passed = [name for name in _FOR_TORCH_DDP if given[name] is not None]
    if passed and not is_torch_ddp:
        raise ConfigError(
            f"{passed[0]} is for torch's way of reducing whole gradients on every replica, and "
            f'this strategy has ddp={given["ddp"]!r}. Pass ddp="pytorch".'
        )
    is_local = isinstance(given["ddp_comm_state"], PostLocalSGDState)
    if is_local != ("model_averaging_period" in passed):
        raise ConfigError(
            "Post-local SGD needs model_averaging_period, ddp_comm_state=PostLocalSGDState(...) "
            "and ddp_comm_hook=post_localSGD_hook. Pass all three, or none."
        )
    for name in ("ddp_comm_state", "ddp_comm_wrapper"):
        if name in passed and "ddp_comm_hook" not in passed:
            raise ConfigError(f"{name} has no use without ddp_comm_hook. Pass both, or neither.")
