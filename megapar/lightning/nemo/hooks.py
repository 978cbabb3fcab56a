"""The strategy's hooks for `MegatronParallel`: building it, transforming it and dividing it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from megapar.errors import ConfigError
from megapar.fields import FLAG
from megapar.lightning import internals
from megapar.lightning.checkpointing.restarts import RestartHooks
from megapar.lightning.nemo import protocol, transform
from megapar.lightning.nemo.events import CallbackConnector, parameters_of
from megapar.lightning.nemo.parallel import MegatronParallel
from megapar.lightning.nemo.run import NemoRun
from megapar.lightning.nemo.stages import building
from megapar.lightning.nemo.stages.assembly import Assembly
from megapar.lightning.nemo.stages.building import PipelineStage, chunks_of
from megapar.lightning.optim.hooks import OptimizerHooks
from megapar.lightning.sharding import ShardingHooks
from megapar.placement import Table
from megapar.state.exclusion import exclusion_of

# These need the strategy to know the model's blocks, which stages that are built by hand hide.
_NOT_BY_HAND = {
    "context_parallel_size": 1,
    "sequence_parallel": False,
    "encoder_pipeline_model_parallel_size": 0,
    "pipeline_blocks": None,
    "recompute_granularity": None,
    "layerzero": None,
    "start_method": "popen",
}


class StepHooks(RestartHooks, OptimizerHooks, ShardingHooks):
    def _configure(self, given: Mapping[str, Any]) -> None:
        super()._configure(given)
        self._init_model_parallel: bool = given["init_model_parallel"]
        FLAG.check("init_model_parallel", self._init_model_parallel)
        self._needing_blocks = [
            f"{name}={given[name]!r}" for name, off in _NOT_BY_HAND.items() if given[name] != off
        ]
        self._parallel: MegatronParallel | None = None
        self._postponed: Trainer | None = None  # Whose model is still to be divided.

    # NeMo's members.

    @property
    def megatron_parallel(self) -> MegatronParallel:
        """This rank's chunks. For a module that follows NeMo's protocol, also `trainer.model`."""
        if self._parallel is None:
            raise ConfigError("There is no MegatronParallel yet. Ask in on_fit_start, or later.")
        return self._parallel

    def pipeline_stage(self, vp_stage: int | None = None) -> PipelineStage:
        """Return the place of this rank's chunk `vp_stage`, for `configure_model` to build it."""
        dealing = self._options.cuts.pipeline.dealing
        if vp_stage not in (None, *range(dealing.chunks)):
            raise ConfigError(f"vp_stage={vp_stage!r} must be None or below {dealing.chunks}.")
        number = dealing.stage(self.coordinates["pp"], vp_stage or 0)
        return PipelineStage(number, dealing.pipeline_model_parallel_size * dealing.chunks, dealing)

    def setup_megatron_parallel(self, trainer: Trainer) -> None:
        """Make `megatron_parallel`, and connect those who listen to its events."""
        module = trainer.lightning_module
        chunks = chunks_of(module).modules
        for chunk in chunks[1:]:
            chunk.trainer = trainer
        sampler, data = getattr(self, "data_sampler", None), getattr(trainer, "datamodule", None)
        self._parallel = MegatronParallel(
            chunks,
            self.precision_plugin,
            CallbackConnector([*internals.callbacks(trainer), sampler, data]),
            vp_size=self._layout.virtual_pipeline_model_parallel_size,
            ddp_config=self.ddp_config,
            fsdp=self.fsdp,
            cpu=self.root_device.type == "cpu",
            convert_module_fn=self.precision_plugin.convert_module,
        )
        self._parallel._strategy = self
        if protocol.uses_step_protocol(module):
            self.model = self._parallel

    def init_model_parallel(self) -> None:
        """Cast, divide and move the model, if that is still to do. All ranks must call."""
        trainer, self._postponed = self._postponed, None
        if trainer is not None:
            with torch.inference_mode(False), self._joining_stages(trainer.lightning_module):
                super().setup(trainer)

    def no_sync(self) -> AbstractContextManager[None]:
        return self.megatron_parallel.no_sync()

    def enable_forward_pre_hook(self) -> None:
        self.megatron_parallel.enable_forward_pre_hook()

    def disable_forward_pre_hook(self, param_sync: bool = True) -> None:
        self.megatron_parallel.disable_forward_pre_hook(param_sync)

    # Lightning's hooks.

    def setup_distributed(self) -> None:
        super().setup_distributed()
        module = self.lightning_module
        assert module is not None
        self._attached.enter_context(protocol.with_usual_steps(module))
        chunks = self._options.cuts.pipeline.dealing.chunks
        self._attached.enter_context(building.building(module, chunks))

    def setup(self, trainer: Trainer) -> None:
        self.setup_megatron_parallel(trainer)
        module = trainer.lightning_module
        self._check_stages(module)
        if transform.is_due(module):
            callback = transform.callback_of(trainer)
            with transform.noting(module, partial(self._own_weights, module), self._groups.host_pp):
                self._transform(partial(callback.apply_transform, trainer))
        self._postponed = trainer
        if self._init_model_parallel:
            self.init_model_parallel()

    def setup_optimizers(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        with ExitStack() as stack:
            if "megatron_parallel" in (parameters_of(module.configure_optimizers).names or ()):
                own: Any = module.configure_optimizers
                given = partial(own, megatron_parallel=self.megatron_parallel)
                stack.enter_context(protocol.shadowing(module, configure_optimizers=given))
            if (assembly := chunks_of(module).assembly) is not None:
                stack.enter_context(building.optimizing(assembly, self._groups, self))
            super().setup_optimizers(trainer)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        output = super().optimizer_step(optimizer, closure, model, **kwargs)
        if self._run.gathers_at_once:
            self.force_param_sync()
        return output

    def load_checkpoint(
        self,
        checkpoint_path: Any,
        weights_only: bool | None = None,
        selective_restore: bool = False,
    ) -> dict[str, Any]:
        self.init_model_parallel()
        contents = super().load_checkpoint(checkpoint_path, weights_only, selective_restore)
        if change := transform.change_of(self._trainer.lightning_module):
            self._opened.adapt = partial(change.adapt, is_start=selective_restore)
        return contents

    def barrier(self, name: str | None = None, *args: Any, **kwargs: Any) -> None:
        if self._postponed is not None and internals.is_end_of_restoring(name):
            has_weights_to_load = self.restore_config or self._default_checkpoint
            if has_weights_to_load or self._postponed.state.fn == "fit":
                self.init_model_parallel()
            else:
                name = None
        super().barrier(name, *args, **kwargs)

    def teardown(self) -> None:
        self._postponed = None
        super().teardown()

    @property
    def _run(self) -> NemoRun:
        self.init_model_parallel()
        run = super()._run
        assert isinstance(run, NemoRun)
        return run

    def _start_run(self, trainer: Trainer) -> NemoRun:
        return NemoRun(trainer, self._groups, self._options, self._feeder, self.megatron_parallel)

    # Stages that are built by hand.

    def _has_stages(self, module: LightningModule) -> bool:
        return self._groups.pp.size > 1 and building.is_built_by_hand(module)

    def _check_stages(self, module: LightningModule) -> None:
        groups, name = self._groups, type(module).__name__
        if groups.pp.size == 1 or not groups.host_world.any(self._has_stages(module)):
            return
        chunks, complaint = chunks_of(module).modules, None
        count = self._options.cuts.pipeline.dealing.chunks
        if not all(map(building.is_built_by_hand, chunks)):
            complaint = (
                f"{name} has set_input_tensor on some stages, but not on rank {groups.rank}. "
                "Define it on all of them: the first stage is given None."
            )
        elif len(chunks) != count:
            complaint = (
                f"Each rank runs {count} stages, but {name} built {len(chunks)}. Build each in "
                "configure_model(self, vp_stage=None), and use a new module for a new layout."
            )
        elif self._needing_blocks:
            complaint = (
                f"{self._needing_blocks[0]} works on a model that the strategy cuts, but {name} "
                "has set_input_tensor, so it builds its stages by hand. Leave out one of them."
            )
        groups.refuse_together(complaint)

    def _assemble(self, module: LightningModule) -> Assembly:
        dealing = self._options.cuts.pipeline.dealing
        return Assembly(chunks_of(module).modules, dealing, self._groups)

    def _joining_stages(self, module: LightningModule) -> AbstractContextManager[None]:
        """What checkpoints leave out is checked on the whole model, and not on one stage."""
        chunks = chunks_of(module)
        if chunks.assembly is None and self._has_stages(module):
            for chunk in chunks.modules:
                self._transform(partial(self.precision_plugin.convert_module, chunk))
            chunks.assembly = self._assemble(module)
            chunks.keep()
        if chunks.assembly is None:
            return nullcontext()
        exclusion_of(chunks.assembly)
        return protocol.shadowing(module, exclude_from_checkpoints=())

    def _own_weights(self, module: LightningModule) -> dict[str, Tensor]:
        if self._has_stages(module):
            return self._assemble(module).own_weights()
        return {name: record.tensor for name, record in Table(module, 1).named.items()}

    def _transform(self, change: Callable[[], object]) -> None:
        """Change the model as `configure_model` would: under `lazy_init`, without values."""
        with self.tensor_init_context(), self.model_sharded_context():
            change()
