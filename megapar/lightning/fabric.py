"""`FabricMegatronStrategy`: Fabric's calls, handed to a `Parallel`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from lightning.fabric import plugins
from lightning.fabric.accelerators import Accelerator
from lightning.fabric.strategies import DDPStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from megapar.distributed import world
from megapar.distributed.groups import Groups
from megapar.errors import ConfigError
from megapar.lightning import internals
from megapar.lightning.cluster import check_shape, has_address, require_address
from megapar.lightning.optim.settings import scaling_of
from megapar.loop.piecemeal import Piecemeal
from megapar.loop.precision import Precision
from megapar.options.layout import Options, topology_of

__all__ = ["FabricMegatronStrategy"]

T = TypeVar("T")

_PLUGINS = (
    plugins.Precision,
    plugins.MixedPrecision,
    plugins.HalfPrecision,
    plugins.DoublePrecision,
)


class FabricMegatronStrategy(DDPStrategy):
    """Tensor, pipeline and sharded data parallelism for a loop under Lightning Fabric.

    `layout` has the arguments of `MegatronStrategy` that say how to divide the work. The others are
    those of Fabric's `DDPStrategy`.
    """

    def __init__(
        self,
        *,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: plugins.ClusterEnvironment | None = None,
        precision: plugins.Precision | None = None,
        start_method: Any = "popen",
        **layout: Any,
    ) -> None:
        self._layout = Options.of(layout, "FabricMegatronStrategy")
        if start_method not in (methods := ("popen", "spawn", "fork", "forkserver")):
            raise ConfigError(f"start_method={start_method!r} must be one of {list(methods)}.")
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            precision=precision,
            process_group_backend=self._layout.process_group_backend,
            start_method=start_method,
        )
        self._backward_sync_control = self._sync = _SyncControl()  # type: ignore[assignment]
        self._joined: tuple[Piecemeal, Groups] | None = None
        self._may_deal = False

    # What megapar adds.

    @property
    def parallel(self) -> Piecemeal:
        """The `megapar.Parallel` that does the work, for its groups, weights and gradients."""
        return self._launched[0]

    def forward_backward(
        self, step: Callable[[Any], Any], batch: Any, *, accumulate: int = 1
    ) -> Any:
        """In place of the model's call and `fabric.backward`, on any layout. See `Parallel`."""
        with internals.as_in_fabric_backward():
            return self.parallel.forward_backward(step, batch, accumulate=accumulate)

    def evaluate(self, step: Callable[[Any], Any], batch: Any) -> Any:
        """Like `forward_backward`, with no gradient."""
        return self.parallel.evaluate(step, batch)

    # Starting.

    def _configure_launcher(self) -> None:
        # Fabric's constructor gets here, so a mistake is reported before any rank is launched.
        check_shape(self.cluster_environment, self.num_processes, self.num_nodes)
        require_address(self.cluster_environment, self.num_nodes, has_address())
        topology_of(self._layout, self._layout.mode, self.world_size)
        self._choose_backend()
        if type(self.precision) not in _PLUGINS or self._checkpoint_io is not None:
            raise ConfigError(
                "FabricMegatronStrategy keeps the fp32 weights and writes its checkpoints itself, "
                "so it takes no plugin for either. Pass Fabric(precision=), and no checkpoint "
                "plugin."
            )
        super()._configure_launcher()

    def _choose_backend(self) -> str:
        devices = self.parallel_devices or []
        return world.choose_backend(self._layout.process_group_backend, self.root_device, devices)

    def _setup_distributed(self) -> None:
        self._set_world_ranks()
        assert self.cluster_environment is not None
        layout, device = self._layout, self.root_device
        topology = topology_of(layout, layout.mode, self.world_size)
        backend = self._choose_backend()
        cluster = self.cluster_environment
        groups = world.join(
            cluster, topology, backend, device, layout.timeout, layout.nccl, None, layout.facts()
        )
        precision = Precision(self.precision.precision)
        precision.scaling = scaling_of(self.precision, None)  # type: ignore[arg-type]
        self._process_group_backend = backend
        self._joined = Piecemeal(layout, precision, groups), groups

    @contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        # On the host: the whole model need not fit a GPU, and starts the same with or without one.
        lazily = self.parallel.lazy_init() if empty_init else nullcontext()
        with self.precision.module_init_context(), lazily:
            yield

    def module_to_device(self, module: nn.Module) -> None:
        """One that trains is on its way to `setup_module`, which moves only this rank's share."""
        if not any(parameter.requires_grad for parameter in module.parameters()):
            super().module_to_device(module)

    def setup_module(self, module: nn.Module) -> Any:
        self.parallel.setup(module)
        return _Divided(module, self.parallel)

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self.parallel.setup_optimizer(optimizer)
        return optimizer

    # Data.

    @property
    def distributed_sampler_kwargs(self) -> Any:
        """None: Fabric's sampler pads. That Fabric asks shows `use_distributed_sampler=True`."""
        self._may_deal = True
        return None

    def process_dataloader(self, dataloader: Any) -> Any:
        deal, self._may_deal = self._may_deal, False
        internals.seed_workers_by(dataloader, self.parallel.coordinates["dp"])
        loader = self.parallel.loader(dataloader, deal=deal)
        # Fabric's wrapper shows what is in this dict.
        vars(loader).update({k: v for k, v in vars(dataloader).items() if not k.startswith("_")})
        return loader

    # A step.

    def backward(self, tensor: Tensor, module: Any, *args: Any, **kwargs: Any) -> None:
        if args or kwargs.keys() - {"retain_graph"}:
            raise ConfigError(
                "fabric.backward takes a loss and retain_graph: the gradient goes straight into "
                "its buckets. For anything else, use torch.autograd.grad."
            )
        self.parallel.backward(tensor, closes=not self._sync.is_skipped, **kwargs)

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        if norm_type != 2:
            raise ConfigError(f"norm_type={norm_type!r} must be 2, the norm that ranks sum up.")
        norm = self.parallel.clip_grad_norm(max_norm)
        if error_if_nonfinite and not self.parallel.overflowed and not norm.isfinite():
            raise RuntimeError(
                f"The gradient has the norm {norm.item()}, so it cannot be clipped. To go on, pass "
                "error_if_nonfinite=False."
            )
        return norm

    def clip_gradients_value(
        self, module: nn.Module, optimizer: Optimizer, clip_val: float
    ) -> None:
        self.parallel.clip_grad_value(clip_val)

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        return optimizer.step(**kwargs)  # Not through the plugin: the loss scale is ours.

    # Checkpoints.

    def save_checkpoint(
        self,
        path: Any,
        state: dict[str, Any],
        storage_options: Any = None,
        filter: Mapping[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        self.parallel.save_state(path, _undivided(state), filter or {})

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """No code from the files is run, whatever `weights_only` says."""
        is_dict = isinstance(state, dict)
        wanted = _undivided(state if is_dict else {} if state is None else {"raw": state})
        before = dict(wanted)
        rest = self.parallel.load_state(path, wanted, strict)
        if is_dict:
            state.update({name: x for name, x in wanted.items() if x is not before[name]})
        return rest

    # Agreement between ranks. Values are combined over replicas, and decisions over all ranks.

    def all_reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        return super().all_reduce(tensor, self._or_replicas(group), reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._or_replicas(group) is not group:
            self._launched[1].require_alike(tensor, "all_gather")
        return super().all_gather(tensor, self._or_replicas(group), sync_grads)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        ranks = self._launched[1].host_world
        return not ranks.any(not decision) if all else ranks.any(bool(decision))

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self.reduce_boolean_decision(True)

    def broadcast(self, obj: T, src: int = 0) -> T:
        return self._launched[1].host_world.broadcast_object(obj, src)

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register("megatron", cls, "megapar's strategy", override=True)

    def _or_replicas(self, group: Any) -> Any:
        # Fabric turns "no group" into the world before it gets here.
        is_default = group in (None, torch.distributed.group.WORLD)
        return self._launched[1].dp.raw if is_default else group

    @property
    def _launched(self) -> tuple[Piecemeal, Groups]:
        if self._joined is None:
            raise ConfigError("There are no ranks yet. Call fabric.launch() first.")
        return self._joined


class _Divided(nn.Module):
    """Stands where DDP's wrapper would, so that a call from outside a step reaches the engine."""

    def __init__(self, module: nn.Module, parallel: Piecemeal) -> None:
        super().__init__()
        self.module, self._parallel = module, parallel

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Fabric reaches other methods by a `forward` that lasts for one call. Probes repeat it.
        redirection = vars(self.module).get("forward")

        def call() -> Any:
            if redirection is not None:
                vars(self.module)["forward"] = redirection
            return self.module(*args, **kwargs)

        return self._parallel.forward(call, (args, kwargs))


class _SyncControl:
    is_skipped = False

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return self._skipping() if enabled else nullcontext()

    @contextmanager
    def _skipping(self) -> Iterator[None]:
        was, self.is_skipped = self.is_skipped, True
        try:
            yield
        finally:
            self.is_skipped = was


def _undivided(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x.module if isinstance(x, _Divided) else x for name, x in state.items()}
