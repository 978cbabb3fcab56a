"""`MegatronStrategy`: its arguments. Each base class has one subject's share of the hooks."""

import os
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
from lightning.fabric.plugins import CheckpointIO, ClusterEnvironment
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import Precision

from megapar.lightning.arguments import check_arguments
from megapar.lightning.checkpointing.resume import RestoreConfig
from megapar.lightning.nemo.hooks import StepHooks
from megapar.lightning.nemo.parallelism import ParallelismHooks
from megapar.lightning.nemo.progress import ProgressHooks
from megapar.lightning.nemo.sampler import MegatronDataSampler
from megapar.lightning.nemo.sampling import SamplerHooks
from megapar.lightning.nemo.timing import TimerHooks
from megapar.lightning.sharding import InheritedHooks, refuse_torch_keywords
from megapar.lightning.tracing import TraceHooks
from megapar.loss_weights import LossWeight
from megapar.schedule import Schedule

__all__ = ["MegatronStrategy"]


class MegatronStrategy(
    TraceHooks, SamplerHooks, ProgressHooks, ParallelismHooks, TimerHooks, StepHooks, InheritedHooks
):
    """Tensor, pipeline and sharded data parallelism for an unmodified LightningModule.

    The ranks that the sizes leave over are data-parallel replicas. Positional arguments are
    NeMo's, in NeMo's order. docs/strategy.md has a table of all arguments.

    Args:
        tensor_model_parallel_size: Ranks that share each layer named in `tp_plan`.
        pipeline_model_parallel_size: Stages into which the model's list of blocks is cut.
        sequence_parallel: Have the tensor-parallel ranks share the positions too, wherever a block
            would hold the same activations on all of them.
        encoder_pipeline_model_parallel_size: Stages before those, on ranks of their own. They run
            the encoder's list of blocks or, if the model has one list, its first blocks.
        encoder_tensor_model_parallel_size: The tensor size of those ranks. 0 is the decoder's.
        ckpt_async_save: Write checkpoints in the background. docs/checkpoints.md has the other
            `ckpt_*` arguments, `save_ckpt_format` and `restore_config`.
        ddp: "megatron", "pytorch" or a `DistributedDataParallelConfig`.
        fsdp: "megatron" shards gradients and weights too, as far as `ddp` says.
        lazy_init: Build `configure_model` without weights, and make only this rank's.
        use_tp_pp_dp_mapping: Number ranks with pipeline stages, not replicas, next to each other.
        tp_plan: Styles by module path from the LightningModule, with * for any one name. By
            default the model's own `tp_plan`, or the one for its Hugging Face architecture.
        pipeline_blocks: The path of the list to cut. By default the one with the most weights.
        encoder_blocks: The path of the encoder's list. By default it is found.
        micro_batch_size: A loader's batch is one replica's, and is cut on dimension 0 into
            microbatches of this size. By default it is cut only for a pipeline.
        loss_weight: Given a microbatch, returns its weight in the step's loss. By default the
            module's own `loss_weight`, the labels that a Hugging Face head counts, or its samples.
        sequence_dim: The dimension that has the positions, in the activations between blocks.
        cp_comm_type: How attention spans the `context_parallel_size` ranks that share a sequence:
            "p2p" (the default), "all_gather", "a2a" or "a2a+p2p", or a list of them by layer.
        hierarchical_context_parallel_sizes: The sizes of the all-to-all and the ring in "a2a+p2p".
        pipeline_schedule: "1f1b", "gpipe", "interleaved", "zero-bubble", "zbv", "dualpipev", "auto"
            or a `Schedule`. By default 1F1B, interleaved if there are virtual stages.
        pipeline_memory_limit: The activations that "auto" may hold, as a multiple of 1F1B's.
        recompute_granularity: "full" or "selective", to make activations again in the backward pass
            and not keep them. The other `recompute_` arguments say which, as in Megatron.
        layerzero: A `LayerZeROConfig`, or the path of its YAML file.
        check_replicas_every_n_steps: Steps between checks that all copies of each weight agree to
            the last bit. By default there are none.
        trace: A file for a timeline of all ranks. Rank 0 also prints where their time goes.
        trace_steps: The optimizer steps of each `fit` to trace. By default `range(5, 8)`.
        process_group_backend: By default "megapar" on CPUs and "nccl" on GPUs.
        timeout: How long a rank waits for the others before it gives up.
        start_method: This and those after it are `DDPStrategy`'s; docs/lightning.md has them.
    """

    def __init__(
        self,
        tensor_model_parallel_size: int = 1,
        pipeline_model_parallel_size: int = 1,
        pipeline_model_parallel_comm_backend: str | None = None,
        num_layers_in_first_pipeline_stage: int | None = None,
        num_layers_in_last_pipeline_stage: int | None = None,
        virtual_pipeline_model_parallel_size: int | None = None,
        microbatch_group_size_per_vp_stage: int | None = None,
        context_parallel_size: int = 1,
        sequence_parallel: bool = False,
        expert_model_parallel_size: int = 1,
        moe_extended_tp: bool = False,
        expert_tensor_parallel_size: int | None = None,
        encoder_tensor_model_parallel_size: int = 0,
        encoder_pipeline_model_parallel_size: int = 0,
        account_for_embedding_in_pipeline_split: bool = False,
        account_for_loss_in_pipeline_split: bool = False,
        data_sampler: MegatronDataSampler | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        find_unused_parameters: bool = False,
        ckpt_load_optimizer: bool = True,
        ckpt_save_optimizer: bool = True,
        ckpt_load_main_params: bool = False,
        ddp: object = "megatron",
        fsdp: str | None = None,
        lazy_init: bool = False,
        pipeline_dtype: torch.dtype | None = None,
        use_te_rng_tracker: bool = False,
        use_sharp: bool = False,
        save_ckpt_format: str = "megapar",
        ckpt_async_save: bool | None = None,
        ckpt_torch_dist_multiproc: int | None = None,
        ckpt_assume_constant_structure: bool = False,
        ckpt_parallel_save: bool = True,
        ckpt_parallel_save_within_dp: bool = False,
        ckpt_parallel_load: bool | None = True,
        ckpt_parallel_save_optim: bool = True,
        ckpt_load_directly_on_device: bool | None = True,
        ckpt_load_strictness: object = None,
        setup_optimizers: bool = True,
        init_model_parallel: bool = True,
        replace_progress_bar: bool | None = None,
        progress_interval: int = 1,
        restore_config: RestoreConfig | None = None,
        megatron_log_level: int = 0,
        use_tp_pp_dp_mapping: bool = False,
        num_distributed_optimizer_instances: int = 1,
        nccl_communicator_config_path: str | None = None,
        pipeline_model_parallel_layout: object = None,
        use_gloo_process_groups: bool = True,
        *,
        tp_plan: Mapping[str, str] | None = None,
        pipeline_blocks: str | None = None,
        encoder_blocks: str | None = None,
        micro_batch_size: int | None = None,
        loss_weight: LossWeight | None = None,
        sequence_dim: int = 1,
        cp_comm_type: str | Sequence[str] | None = None,
        hierarchical_context_parallel_sizes: Sequence[int] | None = None,
        pipeline_schedule: str | Schedule | None = None,
        pipeline_memory_limit: float | None = None,
        recompute_granularity: str | None = None,
        recompute_method: str | None = None,
        recompute_num_layers: int | None = None,
        recompute_modules: Sequence[str] | None = None,
        layerzero: object = None,
        check_replicas_every_n_steps: int | None = None,
        trace: str | os.PathLike[str] | None = None,
        trace_steps: range | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta = timedelta(minutes=30),
        start_method: str = "popen",
        ddp_comm_state: object = None,
        ddp_comm_hook: Callable[..., Any] | None = None,
        ddp_comm_wrapper: Callable[..., Any] | None = None,
        model_averaging_period: int | None = None,
        bucket_cap_mb: float | None = None,
        broadcast_buffers: bool = True,
        static_graph: bool = False,
        gradient_as_bucket_view: bool = True,
        accelerator: Accelerator | None = None,
        precision_plugin: Precision | None = None,
        **unknown: Any,
    ) -> None:
        given = dict(locals())
        refuse_torch_keywords(unknown)
        check_arguments(MegatronStrategy, given, unknown)
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            precision_plugin=precision_plugin,
            process_group_backend=process_group_backend,
        )
        self._configure(given)
