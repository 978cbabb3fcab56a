"""`megapar.Parallel`: what the strategy does for a Trainer, as calls for a loop of one's own."""

import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from megapar import batches, merging, notices, rng
from megapar.checkpoint import Pending
from megapar.distributed.groups import Groups
from megapar.engine import Batch, Engine, Outcome
from megapar.errors import ConfigError
from megapar.fields import NON_NEGATIVE, whole_number
from megapar.huggingface import export
from megapar.huggingface.folder import SHARD_NBYTES
from megapar.lazy import Recorder
from megapar.loop import files, job
from megapar.loop.loader import Loader, Tickets, require_one_batch
from megapar.loop.precision import Precision
from megapar.loop.update import Update
from megapar.model import Cuts, ModelShare, deferring
from megapar.optim.rules import rule_of
from megapar.options import layerzero
from megapar.options.layout import Options, for_device, topology_of
from megapar.signals import STOPPED_STATUS, Request, handled
from megapar.state import saving
from megapar.tracing import Tracer

Step = Callable[[Any], Any]


class Parallel:
    """Trains one model on the ranks of a job. All ranks must make it, and call it, together.

    Args:
        device: By default this rank's GPU if there is one, and else the CPU.
        precision: "32-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true" or "64-true".
        layout: How to divide the work, in the arguments of `MegatronStrategy`:
            `tensor_model_parallel_size`, `tp_plan`, `micro_batch_size`, `fsdp` and so on.
    """

    _SAVES: tuple[str, ...] = ("save", "save_pretrained")  # The methods that a trace shows as such.

    def __init__(
        self, *, device: torch.device | str | None = None, precision: str = "32-true", **layout: Any
    ) -> None:
        options, chosen = Options.of(layout, "Parallel"), Precision(precision)
        topology = topology_of(options, options.mode, job.Launched().world_size())
        groups = job.join(topology, options, device)
        self._start(options, chosen, groups)

    def _start(self, options: Options, precision: Precision, groups: Groups) -> None:
        self._options, self._precision, self._groups = options, precision, groups
        options.say_if_nccl_is_idle(groups)
        self._tickets = Tickets()
        self._recorder: Recorder | None = None
        self._following = ExitStack()  # From the first `lazy_init` to `setup`.
        self._running: Engine | None = None
        self._updating: Update | None = None
        self._weight: Tensor | None = None
        self._attached = ExitStack()
        self._trained = self._evaluated = 0  # Batches: in the run, and since it last trained.

    # This rank.

    @property
    def rank(self) -> int:
        return self._groups.rank

    @property
    def device(self) -> torch.device:
        return self._groups.device

    @property
    def coordinates(self) -> dict[str, int]:
        """This rank's index on each axis: "tp", "pp", "dp" and the others of `Topology`."""
        return dict(self._groups.coordinates)

    def group(self, name: str) -> ProcessGroup:
        """Return this rank's group of a `Topology` name, such as "tp", "pp" or "dp"."""
        return self._groups.for_the_user(name)

    # Setting up.

    def lazy_init(self) -> AbstractContextManager[None]:
        """Leave the weights that are made in this context for `setup` to fill: only this rank's."""
        if self._running is not None:
            notices.warn(
                "Lazy initialisation does not apply after setup: weights are made at once."
            )
            return nullcontext()
        if self._recorder is None:
            self._recorder = Recorder(self._seed)
            self._following.enter_context(self._recorder.following())
        return self._recorder.recording()

    def setup(self, model: nn.Module, optimizer: Optimizer | None = None) -> None:
        """Divide `model` in place, from rank 0's weights. `optimizer` then steps on all ranks."""
        if self._running is not None:
            raise ConfigError(
                "A model has been set up already. Make the models that train together children of "
                "one nn.Module, with one optimizer. One that is frozen needs no setting up."
            )
        if not isinstance(model, nn.Module):
            raise ConfigError(f"setup needs an nn.Module, and got a {type(model).__name__}.")
        if optimizer is not None:
            rule_of(optimizer)  # Whatever is refused is refused while the model is whole.
        self._following.close()
        saving.warn_of_unsaved_state(model)
        with deferring(model, self._seed, self._recorder) if self._recorder else nullcontext():
            self._precision.cast_model(model)
            cuts = self._cuts(model)
        share, options = ModelShare.of(model, self._groups, cuts), self._options
        share.move_to(self.device)
        if config := options.mode.layerzero:
            self._attached.enter_context(layerzero.casting(model, config, cuts.sharding))
        engine = Engine(share, self._seed, options.micro_batch_size, options.loss_weight)
        model.register_load_state_dict_post_hook(_RefreshMasters(engine))
        self._running, self._recorder = engine, None
        self._merger = merging.Merger(self._groups, share.last_rank)
        if optimizer is not None:
            self._use(optimizer)

    def loader(self, loader: Iterable[Any], *, deal: bool = True) -> Loader:
        """Return this replica's batches of `loader`, on the device.

        Pass `deal=False` if `loader` has only this replica's data already.
        """
        return Loader(loader, self._groups, self._seed, self._tickets, deal)

    # Steps. `step` takes a microbatch and calls the model, as it would in one process.

    def forward_backward(self, step: Step, batch: Any, *, accumulate: int = 1) -> Any:
        """Add the gradient of this replica's `batch`, divided by `accumulate`.

        `step` returns the loss, or a dict with it under "loss". So does this, on every rank, with
        scalars averaged over all microbatches and replicas, and other tensors joined.
        """
        whole_number(1).check("accumulate", accumulate)
        update, run = self._update, self._computing(step)
        with update.adding(), torch.enable_grad():
            outcome = self._engine.train(
                lambda microbatch: merging.result_of(run(microbatch), [], trains=True),
                self._batch(batch, self._trained),
                accumulate,
                closes=update.batches + 1 >= accumulate,
            )
        self._trained, self._evaluated = self._trained + 1, 0
        return self._merged(outcome)

    @torch.no_grad()
    def evaluate(self, step: Step, batch: Any) -> Any:
        """Like `forward_backward`, with no gradient and no need of a loss."""
        run = self._computing(step)
        outcome = self._engine.evaluate(
            f"evaluate {_name_of(step)}",  # Each step is checked at first use.
            lambda microbatch: merging.result_of(run(microbatch), [], trains=False),
            self._batch(batch, self._evaluation_number()),
        )
        return self._merged(outcome)

    @torch.no_grad()
    def predict(self, step: Step, batch: Any) -> Any:
        """Return the outputs of `step` for this replica's batch, joined. Nothing is averaged."""
        run = self._computing(step)
        outcome = self._engine.evaluate(
            "predict",
            lambda microbatch: merging.prediction_of(run(microbatch), microbatch),
            self._batch(batch, self._evaluation_number()),
        )
        return self._merger.join(outcome)

    @property
    def batch_weight(self) -> Tensor:
        """What the latest step's means are over: the sum of `loss_weight` over all replicas."""
        if self._weight is None:
            raise ConfigError("batch_weight needs a step that has returned a scalar.")
        return self._weight

    @property
    def auxiliary_losses(self) -> dict[str, Tensor]:
        """The losses that expert layers added to the latest `forward_backward`, by name."""
        return dict(self._engine.auxiliary_losses)

    # Between the last `forward_backward` and `optimizer.step()`.

    def clip_grad_norm(self, max_norm: float) -> Tensor:
        """Scale the whole gradient to a 2-norm of at most `max_norm`. Return the norm it had."""
        if max_norm != torch.inf:
            NON_NEGATIVE.check("max_norm", max_norm)
        with self._update.reduced() as sharded:
            norm = sharded.norm().clone()
            if max_norm != torch.inf:
                sharded.clip_by_norm(max_norm)
        return norm

    def clip_grad_value(self, clip_value: float) -> None:
        NON_NEGATIVE.check("clip_value", clip_value)
        with self._update.reduced() as sharded:
            sharded.clip_by_value(clip_value)

    def full_gradients(self) -> dict[str, Tensor]:
        """Like `full_state_dict`, for the gradients."""
        with self._update.reduced() as sharded:
            return sharded.full_gradients()

    @property
    def overflowed(self) -> bool:
        """Whether the latest gradient overflowed fp16, so that all ranks skip its update."""
        return self._update.overflowed

    # Stopping.

    @contextmanager
    def deferring_sigterm(self) -> Iterator[Callable[[], bool]]:
        """Put off SIGTERM: if any rank gets one, all exit when they leave this context.

        It gives a function that tells if one has, to ask after `optimizer.step()`. All ranks get
        the same answer, and asking costs nothing.
        """
        stop, ranks = self._engine.stop, self._groups.host_world
        with handled(signal.SIGTERM, stop.handler(Request.STOP)):
            yield lambda: bool(stop.agreed)
            if stop.agree(ranks.highest):
                raise SystemExit(STOPPED_STATUS)

    # Weights and checkpoints.

    def full_state_dict(self) -> dict[str, Tensor]:
        """Return whole CPU tensors under their single-process names on rank 0, and {} elsewhere."""
        return self._engine.share.full_state_dict()

    def save(
        self, path: files.Path, state: Mapping[str, Any] | None = None, *, async_save: bool = False
    ) -> Pending:
        """Save the model, the optimizer and rank 0's `state`.

        The values of `state` are plain data, or have a `state_dict`, like a scheduler or a loader.
        """
        return files.save(
            path,
            self._engine,
            self._sorted(state or {})[2],
            self._trained,
            has_optimizer=self._updating is not None,
            async_save=async_save,
        )

    def load(
        self,
        path: files.Path,
        state: dict[str, Any] | None = None,
        *,
        optimizer: bool = True,
        strict: bool = True,
    ) -> dict[str, Any]:
        """Load the model, the optimizer and `state`, from any layout. Return the rest of the state.

        Values of `state` that have a `load_state_dict` are filled, and the others replaced.
        """
        state = {} if state is None else state
        return self._load(path, state, True, optimizer and self._updating is not None, strict)

    def save_pretrained(
        self, path: files.Path, tokenizer: Any = None, max_shard_size: int = SHARD_NBYTES
    ) -> None:
        """Write a transformers model, or its LoRA adapters, for `from_pretrained`."""
        export.save_pretrained(self._engine.share, path, tokenizer, max_shard_size)

    def _load(
        self, path: files.Path, state: dict[str, Any], model: bool, optimizer: bool, strict: bool
    ) -> dict[str, Any]:
        opened, rest = files.Opened(path, self._engine), self._sorted(state)[2]
        if strict:
            opened.require(rest)
        if model:
            opened.load_weights(strict)
        if optimizer:
            opened.load_optimizer(self._update.optimizer)
            self._engine.seed, self._trained, self._evaluated = opened.seed, opened.batches, 0
        others = opened.load_state(rest)
        state.update(rest)
        return others

    def _sorted(self, state: Mapping[str, Any]) -> tuple[str | None, str | None, dict[str, Any]]:
        """Return the names of the model and the optimizer, and the other entries."""
        ours = self._engine.share.module, self._updating.optimizer if self._updating else object()
        model, optimizer = (next((n for n, x in state.items() if x is y), None) for y in ours)
        return model, optimizer, {n: x for n, x in state.items() if n not in (model, optimizer)}

    def _cuts(self, model: nn.Module) -> Cuts:
        groups, cuts, mode = self._groups, self._options.cuts, self._options.mode
        sharding = mode.sharding(groups.topology, self.device.type == "cpu")
        if mode.layerzero is not None:
            if mode.layerzero.ckpt_load_path is not None:
                raise ConfigError("LayerZeRO's ckpt_load_path is for a Trainer. Call load instead.")
            layerzero.check_precision(mode.layerzero, self._precision.name)
            sharding = layerzero.prepare(model, mode.layerzero, sharding)
        pipeline = for_device(cuts.pipeline, self.device, groups.backend)
        return replace(cuts, pipeline=pipeline, sharding=sharding)

    def _use(self, optimizer: Optimizer) -> None:
        if self._options.trace is not None:
            tracer = Tracer(self._engine, self._options.trace, self._options.trace_steps)
            tracer.time_saves(self, self._SAVES)
            tracer.warn_at_exit()  # A loop does not say when it has ended.
        self._updating = Update(self._engine, optimizer, self._precision.scaling)

    def _computing(self, step: Step) -> Step:
        if not callable(step):
            raise ConfigError(
                f"step must be a function from a microbatch to its loss, and is a "
                f"{type(step).__name__}. The batch is the second argument."
            )

        def run(microbatch: Any) -> Any:
            with self._precision.computing(self.device):
                return step(self._precision.cast_batch(microbatch))

        return run

    def _batch(self, data: Any, number: int) -> Batch:
        require_one_batch(data, self._groups)
        ticket, latest = self._tickets.of(data), self._tickets.latest
        loaded = latest.ticket.own if latest and latest.batch is data else None
        is_padding = ticket is not None and ticket.padding
        return Batch(batches.to_device(data, self.device), number, is_padding, loaded)

    def _evaluation_number(self) -> int:
        if not self._evaluated:
            self._engine.share.agree_on_buffers()
        self._evaluated += 1
        return rng.derive(self._trained, self._evaluated)

    def _merged(self, outcome: Outcome) -> Any:
        totals, output = self._merger.merge(outcome)
        self._weight = next((total.weight for total in totals.values()), None)
        return output

    @cached_property
    def _seed(self) -> int:
        """Rank 0's, taken as late as can be."""
        return self._groups.host_world.broadcast_object(torch.initial_seed())

    @property
    def _engine(self) -> Engine:
        if self._running is None:
            raise ConfigError("No model has been set up. Call setup(model, optimizer) first.")
        return self._running

    @property
    def _update(self) -> Update:
        if self._updating is None:
            raise ConfigError("Training needs an optimizer. Call setup(model, optimizer) first.")
        return self._updating


class _RefreshMasters:
    """A model's hook, after `load_state_dict`. Copies of the model have no masters."""

    def __init__(self, engine: Engine | None = None) -> None:
        self._engine = engine

    def __call__(self, *_: Any) -> None:
        if self._engine is not None:
            self._engine.refresh_masters()

    def __reduce__(self) -> tuple[Any, ...]:
        return _RefreshMasters, ()


def _name_of(step: Step) -> str:
    """One for each place in the code, as a loop may make a new lambda or partial each time."""
    function = getattr(step, "func", step)
    line = getattr(getattr(function, "__code__", None), "co_firstlineno", "")
    return f"{getattr(function, '__qualname__', type(function).__name__)}:{line}"
