"""How to divide a model: the arguments that the Trainer, Fabric and a plain loop have in common.

They are checked here, once, and turned into a `Topology` and `Cuts`. Nothing communicates.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist

from megapar import notices
from megapar.distributed.groups import Groups
from megapar.distributed.nccl import BACKENDS, NcclSettings
from megapar.errors import ConfigError, suggestion
from megapar.facts import Facts, facts_of
from megapar.fields import FLAG, Rule
from megapar.layers import Dealing
from megapar.loss_weights import LossWeight
from megapar.model import Cuts
from megapar.nn.plan import check_styles
from megapar.options.modes import Mode
from megapar.pipeline.options import PipelineOptions, lies_in_a_v, reconcile
from megapar.recompute import Recompute
from megapar.schedule import Schedule
from megapar.sequence.attention import CommTypes
from megapar.sequence.options import SequenceOptions
from megapar.topology import Topology

# What `topology_of` reads. A strategy has these as attributes too.
SIZES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
    "moe_extended_tp",
    "use_tp_pp_dp_mapping",
    "encoder_tensor_model_parallel_size",
    "encoder_pipeline_model_parallel_size",
)
_BACKEND = "pipeline_model_parallel_comm_backend"
_DEALING = (
    "virtual_pipeline_model_parallel_size",
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
    "pipeline_model_parallel_layout",
)
_RUNNING = (
    "pipeline_schedule",
    "microbatch_group_size_per_vp_stage",
    "pipeline_memory_limit",
    "pipeline_dtype",
    _BACKEND,
)

_COUNT = Rule(lambda value: type(value) is int and value >= 1, "a whole number of at least 1")
_COUNT_OR_0 = Rule(lambda value: type(value) is int and value >= 0, "a whole number of at least 0")
_RULES = {
    "tensor_model_parallel_size": _COUNT,
    "pipeline_model_parallel_size": _COUNT,
    "context_parallel_size": _COUNT,
    "expert_model_parallel_size": _COUNT,
    "expert_tensor_parallel_size": _COUNT.or_none(),
    "moe_extended_tp": FLAG,
    "use_tp_pp_dp_mapping": FLAG,
    "encoder_tensor_model_parallel_size": _COUNT_OR_0,
    "encoder_pipeline_model_parallel_size": _COUNT_OR_0,
    "encoder_blocks": Rule(lambda value: isinstance(value, str | None), "a path like 'net.tower'"),
    "micro_batch_size": _COUNT.or_none(),
    "pipeline_blocks": Rule(
        lambda value: isinstance(value, str | None), "a path like 'net.blocks'"
    ),
    "loss_weight": Rule(
        lambda value: value is None or callable(value), "a function from a batch to a number"
    ),
    "check_replicas_every_n_steps": _COUNT.or_none(),
    "use_sharp": FLAG,
    "trace": Rule(
        lambda value: isinstance(value, str | os.PathLike | None), "a path like 'trace.json'"
    ),
    "trace_steps": Rule(
        lambda value: type(value) is range and value.step == 1 and 0 < value.start < value.stop,
        "a range like range(5, 8), without step 0, in which the model is checked",
    ).or_none(),
    "timeout": Rule(
        lambda value: isinstance(value, timedelta) and value > timedelta(0),
        "a positive datetime.timedelta",
    ),
}


@dataclass(kw_only=True)
class Options:
    """The fields are arguments of `MegatronStrategy`, with the same defaults.

    `cuts`, `mode` and `nccl` follow from them. The cuts lack their sharding, which the job decides.
    """

    tensor_model_parallel_size: int = 1
    pipeline_model_parallel_size: int = 1
    context_parallel_size: int = 1
    expert_model_parallel_size: int = 1
    expert_tensor_parallel_size: int | None = None
    moe_extended_tp: bool = False
    use_tp_pp_dp_mapping: bool = False
    encoder_tensor_model_parallel_size: int = 0
    encoder_pipeline_model_parallel_size: int = 0

    tp_plan: Mapping[str, str] | None = None
    micro_batch_size: int | None = None
    loss_weight: LossWeight | None = None

    pipeline_blocks: str | None = None
    encoder_blocks: str | None = None
    virtual_pipeline_model_parallel_size: int | None = None
    num_layers_in_first_pipeline_stage: int | None = None
    num_layers_in_last_pipeline_stage: int | None = None
    account_for_embedding_in_pipeline_split: bool = False
    account_for_loss_in_pipeline_split: bool = False
    pipeline_model_parallel_layout: Any = None
    pipeline_schedule: str | Schedule | None = None
    microbatch_group_size_per_vp_stage: int | None = None
    pipeline_memory_limit: float | None = None
    pipeline_dtype: torch.dtype | None = None
    pipeline_model_parallel_comm_backend: str | None = None

    sequence_parallel: bool = False
    sequence_dim: int = 1
    cp_comm_type: str | Sequence[str] | None = None
    hierarchical_context_parallel_sizes: Sequence[int] | None = None

    recompute_granularity: str | None = None
    recompute_method: str | None = None
    recompute_num_layers: int | None = None
    recompute_modules: Sequence[str] | None = None

    ddp: object = "megatron"
    fsdp: str | None = None
    layerzero: object = None
    num_distributed_optimizer_instances: int = 1
    check_replicas_every_n_steps: int | None = None

    process_group_backend: str | None = None
    timeout: timedelta = timedelta(minutes=30)
    nccl_communicator_config_path: str | os.PathLike[str] | None = None
    use_sharp: bool = False

    trace: str | os.PathLike[str] | None = None
    trace_steps: range | None = None

    def __post_init__(self) -> None:
        self._check()
        recompute = Recompute(**{each.name: getattr(self, each.name) for each in fields(Recompute)})
        comm_types = CommTypes(self.cp_comm_type, self.hierarchical_context_parallel_sizes)
        if self.cp_comm_type and self.hierarchical_context_parallel_sizes:  # Or the model has one.
            comm_types.check_ranks(self.context_parallel_size)
        sequence = SequenceOptions(self.sequence_parallel, self.sequence_dim)
        sequence.check(self.tensor_model_parallel_size, self.context_parallel_size)
        self.cuts = Cuts(
            self.tp_plan,
            self._pipeline(),
            comm_types=comm_types,
            sequence=sequence,
            recompute=recompute,
        )
        instances = self.num_distributed_optimizer_instances
        mode = Mode.of(self.ddp, self.fsdp, self.layerzero, instances)
        self.mode = replace(mode, checks_replicas_every=self.check_replicas_every_n_steps)
        self.nccl = NcclSettings.read(self.nccl_communicator_config_path, self.use_sharp)

    @classmethod
    def of(cls, given: Mapping[str, Any], owner: str) -> Self:
        """Take keyword arguments that were passed to the class called `owner`."""
        for name in given:
            if name not in NAMES:
                raise ConfigError(f"{owner} has no argument {name!r}.{suggestion(name, NAMES)}")
        return cls(**given)

    def facts(self) -> Facts:
        """What all ranks must have alike. A path, or a rank's patience, may differ by host."""
        given = {name: getattr(self, name) for name in NAMES}
        del given["timeout"], given["nccl_communicator_config_path"]
        return facts_of(given | {"layerzero": self.mode.layerzero, "trace": bool(self.trace)})

    def say_if_nccl_is_idle(self, groups: Groups) -> None:
        if {groups.backend, self.cuts.pipeline.backend}.isdisjoint(BACKENDS):
            where = f"on {groups.device.type} devices with the {groups.backend!r} backend"
            for name in ("use_sharp", "nccl_communicator_config_path"):
                if getattr(self, name):
                    notices.warn(f"{name} is for NCCL, and does not apply {where}.")
        elif idle := self.nccl.idle_groups:
            notices.warn(f"NCCL's settings for {', '.join(idle)} do not apply: no group has them.")

    def _check(self) -> None:
        for name, rule in _RULES.items():
            rule.check(name, getattr(self, name))
        if self.moe_extended_tp and self.expert_tensor_parallel_size is not None:
            raise ConfigError(
                "moe_extended_tp=True is the old way to ask for expert_tensor_parallel_size="
                f"{self.tensor_model_parallel_size * self.expert_model_parallel_size} with "
                "expert_model_parallel_size=1. Pass one or the other."
            )
        if self.tp_plan is not None:
            check_styles(self.tp_plan)
        if self.trace_steps is not None and self.trace is None:
            notices.warn("trace_steps does not apply without a file, such as trace='trace.json'.")

    def _pipeline(self) -> PipelineOptions:
        given = vars(self)
        ranks = self.pipeline_model_parallel_size + self.encoder_pipeline_model_parallel_size
        # The counts of the first and last stage are checked here, and mean less in a V.
        is_v = ranks > 1 and lies_in_a_v(
            given["pipeline_schedule"], given["virtual_pipeline_model_parallel_size"]
        )
        sizes = {name: given[name] for name in _DEALING}
        dealing = Dealing(ranks, **sizes, placement="v" if is_v else "loop")
        schedule, dealing = reconcile(given["pipeline_schedule"], dealing)
        options = PipelineOptions(
            blocks=given["pipeline_blocks"],
            dealing=dealing,
            schedule=schedule,
            group_size=given["microbatch_group_size_per_vp_stage"],
            memory_limit=given["pipeline_memory_limit"],
            dtype=given["pipeline_dtype"],
            backend=_known_backend(given[_BACKEND]),
            encoder_stages=self.encoder_pipeline_model_parallel_size,
            encoder_blocks=given["encoder_blocks"],
        )
        if options.encoder_blocks is not None and not options.encoder_stages:
            notices.warn(
                "encoder_blocks does not apply: with encoder_pipeline_model_parallel_size=0 the "
                "encoder has no ranks of its own."
            )
        if ranks > 1:
            return options
        usual = (None, False, "1f1b")
        if idle := [name for name in (*_DEALING[1:], *_RUNNING) if given[name] not in usual]:
            notices.warn(
                "With pipeline_model_parallel_size=1 there is no pipeline, so these do not apply: "
                f"{', '.join(idle)}."
            )
        return PipelineOptions(options.blocks)


NAMES = tuple(each.name for each in fields(Options))


def topology_of(sizes: Any, mode: Mode, world_size: int) -> Topology:
    """`sizes` has the attributes in `SIZES`."""
    given = {name: getattr(sizes, name) for name in SIZES}
    if given.pop("moe_extended_tp"):
        ranks = sizes.tensor_model_parallel_size * sizes.expert_model_parallel_size
        given |= {"expert_model_parallel_size": 1, "expert_tensor_parallel_size": ranks}
    instances = mode.ddp.num_distributed_optimizer_instances
    topology = Topology(world_size, num_distributed_optimizer_instances=instances, **given)
    if mode.layerzero is not None:
        replicas = topology.size("dp-intra")
        mode.layerzero.replicas_per_copy(replicas, topology.tensor_model_parallel_size)
    return topology


def for_device(options: PipelineOptions, device: torch.device, usual: str) -> PipelineOptions:
    """Drop a backend that cannot send between stages on `device`, in favour of the `usual` one."""
    if (backend := options.backend) is None:
        return options
    # gloo has collectives for GPU tensors, but no sends.
    devices = ["cpu"] if backend == "gloo" else dist.Backend.backend_capability[backend]
    is_built = dist.is_backend_available(backend)
    if device.type not in devices or (device.type == "cpu" and not is_built):
        notices.warn(
            f"{_BACKEND}={backend!r} does not apply on {device.type} devices. Stages exchange "
            f"tensors through {usual!r}."
        )
        return replace(options, backend=None)
    if not is_built:
        raise ConfigError(
            f"{_BACKEND}={backend!r} is not part of this build of torch. Leave it out, and "
            f"stages use {usual!r}."
        )
    return options


def _known_backend(backend: object) -> str | None:
    known = [name for name in dist.Backend.backend_list if name not in ("undefined", "fake")]
    if backend is None or (isinstance(backend, str) and backend in known):
        return backend
    raise ConfigError(
        f"{_BACKEND}={backend!r} must be None or one of {known}.{suggestion(str(backend), known)}"
    )
