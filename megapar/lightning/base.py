"""The hooks that start a run, feed it and step it, each handed to the part that does the work."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.distributed import ProcessGroup, Store

from megapar.distributed import world
from megapar.distributed.groups import Groups
from megapar.distributed.nccl import USUAL_NCCL
from megapar.errors import ConfigError
from megapar.facts import facts_of
from megapar.lightning import internals
from megapar.lightning.arguments import check_trainer, facts_of_arguments, facts_of_trainer
from megapar.lightning.cluster import check_shape, has_address, require_address
from megapar.lightning.feeder import Feeder
from megapar.lightning.relay import ALREADY_REDUCED
from megapar.lightning.run import Run, RunOptions
from megapar.model import deferring, following
from megapar.options.layout import NAMES, SIZES, Options, topology_of
from megapar.topology import Topology

T = TypeVar("T")


class BaseStrategy(DDPStrategy):
    """Subclasses add a subject each: they take their arguments in `_configure`."""

    tensor_model_parallel_size: int
    pipeline_model_parallel_size: int

    store: Store | None = None  # Set it to have the ranks meet there, and not at an address.
    _nccl = USUAL_NCCL
    _default_checkpoint: str | None = None  # To resume from, if a run names none.
    _broadcasts_buffers = True
    _saves_memory = False  # The arguments ask for less memory, at some cost in time.

    def _configure(self, given: Mapping[str, Any]) -> None:
        """Check and keep the constructor's arguments."""
        self._layout = layout = Options(**{name: given[name] for name in NAMES})
        for name in SIZES:
            setattr(self, name, given[name])
        self.lazy_init: bool = given["lazy_init"]
        self._options = RunOptions(layout.cuts, layout.micro_batch_size, layout.loss_weight)
        self._facts = layout.facts() | facts_of_arguments(given)
        self._fed_by: Feeder | None = None
        self._joined: Groups | None = None
        self._latest: Run | None = None
        self._fit: Run | None = None  # Outlives its `fit`, for checkpoints saved afterwards.
        self._attached = ExitStack()
        self._had_address = has_address()

    # What megapar adds.

    @property
    def coordinates(self) -> dict[str, int]:
        """This rank's index on each axis: "tp", "pp", "dp" and the others of `Topology`."""
        return self._topology().coordinates(self.global_rank)

    def group(self, name: str) -> ProcessGroup:
        """Return this rank's group of a `Topology` name, such as "tp", "pp" or "dp".

        Any other than those three is made when first asked for, so all ranks must ask.
        """
        return self._groups.for_the_user(name)

    def full_state_dict(self) -> dict[str, Tensor]:
        """Return whole CPU tensors under their single-process names on rank 0, and {} elsewhere.

        All ranks must call.
        """
        return self._run.engine.share.full_state_dict()

    # Starting and ending.

    def set_world_ranks(self) -> None:
        super().set_world_ranks()
        # The Trainer's constructor gets here, so a mistake is reported before any rank is launched.
        check_shape(self.cluster_environment, self.num_processes, self.num_nodes)
        self._topology()
        self._choose_backend()

    def setup_distributed(self) -> None:
        if self.store is None:
            require_address(self.cluster_environment, self.num_nodes, self._had_address)
        self.set_world_ranks()
        assert self.cluster_environment is not None and self.lightning_module is not None
        backend, trainer = self._choose_backend(), self.lightning_module.trainer
        self._process_group_backend = backend
        self._joined = world.join(
            self.cluster_environment,
            self._topology(),
            backend,
            self.root_device,
            self._layout.timeout,
            self._nccl,
            self.store,
            self._facts
            | facts_of({name: getattr(self, name) for name in SIZES})
            | facts_of_trainer(trainer),
        )
        seed = self.broadcast(torch.initial_seed())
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
        check_trainer(trainer, fitting)
        if self.lazy_init and not is_overridden("configure_model", trainer.lightning_module):
            rank_zero_warn("lazy_init=True has no effect: the module has no configure_model.")
        with self.model_sharded_context():
            self.precision_plugin.convert_module(trainer.lightning_module)
        if fitting:  # On the whole model, so that the user's code sees every name and shape.
            with following(trainer.lightning_module):
                self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        with torch.inference_mode(False):
            self._latest = self._start_run(trainer)
        if fitting:
            self._fit = self._latest
        self._attached.enter_context(self._latest.attached())

    def _start_run(self, trainer: Trainer) -> Run:
        return Run(trainer, self._groups, self._options, self._feeder)

    def model_to_device(self) -> None:
        self._run.engine.share.move_to(self.root_device)

    def teardown(self) -> None:
        # Not the inherited one: its `module.cpu()` would expand the stand-ins for other stages.
        self._attached.close()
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

    def _resume_data(self, checkpoint: Mapping[str, Any], seed: int) -> None:
        self._feeder.resume(seed)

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

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run.evaluate("predict", super().predict_step, *args)

    def on_validation_start(self) -> None:
        if self._broadcasts_buffers:
            self._run.engine.share.agree_on_buffers()

    on_test_start = on_predict_start = on_validation_start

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

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register("megatron", cls, "megapar's strategy", override=True)

    def _choose_backend(self) -> str:
        devices = self.parallel_devices or []
        return world.choose_backend(self._process_group_backend, self.root_device, devices)

    def _topology(self) -> Topology:
        return topology_of(self, self._layout.mode, self.world_size)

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
