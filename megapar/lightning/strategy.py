"""`MegatronStrategy`: Lightning's hooks, each handed to the part of megapar that does the work."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
from lightning.fabric.plugins import CheckpointIO, ClusterEnvironment
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from megapar import checkpoint as store
from megapar.distributed.groups import Groups
from megapar.engine import LossWeight
from megapar.errors import ConfigError
from megapar.lightning import checkpoints, internals, world
from megapar.lightning.arguments import check_arguments, check_trainer
from megapar.lightning.feeder import Feeder
from megapar.lightning.relay import ALREADY_REDUCED
from megapar.lightning.run import Run, RunOptions
from megapar.model import Cuts, deferring
from megapar.topology import Topology

__all__ = ["MegatronStrategy"]

T = TypeVar("T")


class MegatronStrategy(DDPStrategy):
    """Tensor, pipeline and sharded data parallelism for an unmodified LightningModule.

    The ranks that the two sizes leave over are data-parallel replicas. Positional arguments are
    NeMo's, in NeMo's order; one that is not supported yet is refused, never ignored.

    Args:
        tensor_model_parallel_size: Ranks that share each layer named in `tp_plan`.
        pipeline_model_parallel_size: Stages into which the model's list of blocks is cut.
        lazy_init: Build `configure_model` without weights, and make only this rank's.
        use_tp_pp_dp_mapping: Number ranks with pipeline stages, not replicas, next to each other.
        tp_plan: Styles by module path from the LightningModule, with * for any one name. By
            default the model's own `tp_plan`, or the one for its Hugging Face architecture.
        pipeline_blocks: The path of the list to cut. By default the one with the most weights.
        micro_batch_size: A loader's batch is one replica's, and is cut on dimension 0 into
            microbatches of this size. By default it is cut only for a pipeline.
        loss_weight: Given a microbatch, returns its weight in the step's loss. By default the
            module's own `loss_weight`, the labels that a Hugging Face head counts, or its samples.
        process_group_backend: By default "megapar" on CPUs and "nccl" on GPUs.
        timeout: How long a rank waits for the others before it gives up.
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
        data_sampler: object = None,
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
        ckpt_parallel_load: bool | None = None,
        ckpt_parallel_save_optim: bool = True,
        ckpt_load_directly_on_device: bool | None = None,
        ckpt_load_strictness: object = None,
        setup_optimizers: bool = True,
        init_model_parallel: bool = True,
        replace_progress_bar: bool | None = None,
        progress_interval: int = 1,
        restore_config: object = None,
        megatron_log_level: int = 0,
        use_tp_pp_dp_mapping: bool = False,
        num_distributed_optimizer_instances: int = 1,
        nccl_communicator_config_path: str | None = None,
        pipeline_model_parallel_layout: object = None,
        use_gloo_process_groups: bool = True,
        *,
        tp_plan: Mapping[str, str] | None = None,
        pipeline_blocks: str | None = None,
        micro_batch_size: int | None = None,
        loss_weight: LossWeight | None = None,
        sequence_dim: int = 1,
        pipeline_schedule: object = None,
        layerzero: object = None,
        process_group_backend: str | None = None,
        timeout: timedelta = timedelta(minutes=30),
        accelerator: Accelerator | None = None,
        precision_plugin: Precision | None = None,
        **unknown: Any,
    ) -> None:
        check_arguments(MegatronStrategy.__init__, locals(), unknown)
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            precision_plugin=precision_plugin,
            process_group_backend=process_group_backend,
        )
        self.tensor_model_parallel_size = tensor_model_parallel_size
        self.pipeline_model_parallel_size = pipeline_model_parallel_size
        self.use_tp_pp_dp_mapping = use_tp_pp_dp_mapping
        self.lazy_init = lazy_init
        self._options = RunOptions(Cuts(tp_plan, pipeline_blocks), micro_batch_size, loss_weight)
        self._group_timeout = timeout
        self._fed_by: Feeder | None = None
        self._joined: Groups | None = None
        self._latest: Run | None = None
        self._fit: Run | None = None  # Outlives its `fit`, for checkpoints saved afterwards.
        self._restorer: checkpoints.Restorer | None = None
        self._attached = ExitStack()

    # What megapar adds.

    @property
    def coordinates(self) -> dict[str, int]:
        """This rank's index on each axis: "tp", "pp", "dp" and the others of `Topology`."""
        return self._topology().coordinates(self.global_rank)

    def group(self, name: str) -> ProcessGroup:
        """Return this rank's group of a `Topology` name, such as "tp", "pp" or "dp".

        Any other than those three is made when first asked for, so all ranks must ask.
        """
        return self._groups.named(name).raw

    def full_state_dict(self) -> dict[str, Tensor]:
        """Return whole CPU tensors under their single-process names on rank 0, and {} elsewhere.

        All ranks must call.
        """
        return self._run.engine.share.full_state_dict()

    def full_gradients(self) -> dict[str, Tensor]:
        """Like `full_state_dict`, for the gradients. For `on_before_optimizer_step`."""
        return self._run.reduced("full_gradients").full_gradients()

    def grad_norm(self) -> Tensor:
        """Return the 2-norm of the whole gradient. All ranks must call, as for `full_gradients`."""
        return self._run.reduced("grad_norm").norm()

    # Starting and ending.

    def set_world_ranks(self) -> None:
        super().set_world_ranks()
        # The Trainer's constructor gets here, so a mistake is reported before any rank is launched.
        self._topology()
        world.choose_backend(self._process_group_backend, self.root_device)

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        assert self.cluster_environment is not None
        backend = world.choose_backend(self._process_group_backend, self.root_device)
        self._process_group_backend = backend
        self._joined = world.join(
            self.cluster_environment,
            self._topology(),
            backend,
            self.root_device,
            self._group_timeout,
        )
        assert self.lightning_module is not None
        trainer, seed = self.lightning_module.trainer, self.broadcast(torch.initial_seed())
        self._fed_by = Feeder(trainer, self._joined, seed, self._options.micro_batch_size)
        self._attached.enter_context(self._fed_by.attached())

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        # On the host: the whole model need not fit a GPU, and starts the same with or without one.
        with self.precision_plugin.tensor_init_context():
            yield

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        module = self.lightning_module
        assert module is not None
        with deferring(module, self._feeder.seed) if self.lazy_init else nullcontext():
            yield

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        fitting = trainer.state.fn == "fit"
        check_trainer(trainer, fitting, synchronises_batch_norm=self._layer_sync is not None)
        if self.lazy_init and not is_overridden("configure_model", trainer.lightning_module):
            rank_zero_warn("lazy_init=True has no effect: the module has no configure_model.")
        with self.model_sharded_context():
            self.precision_plugin.convert_module(trainer.lightning_module)
        if fitting:  # On the whole model, so that the user's code sees every name and shape.
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        with torch.inference_mode(False):
            self._latest = Run(trainer, self._groups, self._options, self._feeder)
        if fitting:
            self._fit = self._latest
        self._attached.enter_context(self._latest.attached(self.optimizers[0] if fitting else None))

    def model_to_device(self) -> None:
        self._run.engine.share.move_to(self.root_device)

    def teardown(self) -> None:
        # Not the inherited one: its `module.cpu()` would expand the stand-ins for other stages.
        self._attached.close()
        self._restorer = None
        assert self.cluster_environment is not None and self.accelerator is not None
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()

    # Data.

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self._topology().data_parallel_size, "rank": self.coordinates["dp"]}

    def process_dataloader(self, dataloader: object) -> object:
        return self._feeder.feed(dataloader)

    def batch_to_device(
        self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> Any:
        from_loop = internals.is_in_strategy_hook(self.lightning_module, "batch_to_device")
        with self._feeder.receiving(batch, dataloader_idx) if from_loop else nullcontext():
            return super().batch_to_device(batch, device, dataloader_idx)

    # Steps.

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run.train(super().training_step, *args)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run.evaluate("validation", super().validation_step, *args)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run.evaluate("test", super().test_step, *args)

    def on_validation_start(self) -> None:
        self._run.engine.share.agree_on_buffers()

    on_test_start = on_validation_start

    def backward(
        self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        """The schedule has run the backward passes already, so only the hooks are left."""
        return self._run.backward_hooks(closure_loss)

    def optimizer_step(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Any],
        model: LightningModule | torch.nn.Module | None = None,
        **kwargs: Any,
    ) -> Any:
        return self._run.optimizer_step(optimizer, closure, **kwargs)

    # Agreement between ranks. Values are combined over replicas, and decisions over all ranks.

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if group == ALREADY_REDUCED:
            return tensor
        if self._joined and group is None:
            group = self._joined.dp.raw
        return super().reduce(tensor, group, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        # `LightningModule.all_gather` turns "no group" into the world before it gets here.
        if self._joined and group in (None, torch.distributed.group.WORLD):
            self._joined.require_alike(tensor, "all_gather")
            group = self._joined.dp.raw
        return super().all_gather(tensor, group, sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._joined is None:
            return decision
        ranks = self._joined.host_world
        return not ranks.any(not decision) if all else ranks.any(bool(decision))

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self.reduce_boolean_decision(True)

    def broadcast(self, obj: T, src: int = 0) -> T:
        return obj if self._joined is None else self._joined.host_world.broadcast_object(obj, src)

    # Checkpoints.

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return checkpoints.sharded_state_dict(self._run.engine.share)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        assert self._fit is not None
        return checkpoints.optimizer_settings(self._fit.engine.optimizer, self._fit.engine.share)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise ConfigError(
                f"storage_options={storage_options!r} is not supported. Leave it out."
            )
        trained = self._fit.engine if self._fit else None
        checkpoints.save(checkpoint, filepath, self._run.engine, trained)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero:
            store.remove(filepath)

    def load_checkpoint(
        self, checkpoint_path: Any, weights_only: bool | None = None
    ) -> dict[str, Any]:
        self._restorer = checkpoints.Restorer(checkpoint_path, self._run.engine)
        return self._restorer.contents

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self._restorer is not None
        self._restorer.load_weights(checkpoint["state_dict"], strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self._restorer is not None
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            self._restorer.load_optimizer(optimizer, saved)
        self._feeder.resume(self._run.engine.seed)

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        """Claim none of the names of `DDPStrategy`."""

    def _topology(self) -> Topology:
        return Topology(
            world_size=self.world_size,
            tensor_model_parallel_size=self.tensor_model_parallel_size,
            pipeline_model_parallel_size=self.pipeline_model_parallel_size,
            use_tp_pp_dp_mapping=self.use_tp_pp_dp_mapping,
        )

    @property
    def _groups(self) -> Groups:
        if self._joined is None:
            raise ConfigError("There are no groups yet. Ask in the module's setup hook, or later.")
        return self._joined

    @property
    def _feeder(self) -> Feeder:
        assert self._fed_by is not None
        return self._fed_by

    @property
    def _run(self) -> Run:
        if self._latest is None:
            raise ConfigError("No model has been divided yet. Ask in on_fit_start, or later.")
        return self._latest
