"""A run whose steps go through a `MegatronParallel`, on the engine that runs any other."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from megapar import batches, loss_weights, notices
from megapar.distributed.groups import Groups
from megapar.engine import Batch, Outcome
from megapar.errors import ConfigError
from megapar.lightning import internals
from megapar.lightning.feeder import Feeder
from megapar.lightning.nemo import protocol
from megapar.lightning.nemo.metrics import Metrics
from megapar.lightning.nemo.parallel import MegatronParallel
from megapar.lightning.nemo.passes import Passes, Place, loss_in
from megapar.lightning.nemo.stages.building import chunks_of
from megapar.lightning.nemo.stages.share import BuiltPipeline, BuiltShare
from megapar.lightning.run import Run, RunOptions
from megapar.model import Cuts, ModelShare
from megapar.pipeline.executor import Result


class NemoRun(Run):
    """An ordinary module that nobody listens to takes the shorter way of `Run`."""

    def __init__(
        self,
        trainer: Trainer,
        groups: Groups,
        options: RunOptions,
        feeder: Feeder,
        parallel: MegatronParallel,
    ) -> None:
        module = trainer.lightning_module
        self._follows_protocol = protocol.uses_step_protocol(module)
        if self._follows_protocol:
            options = _with_loss_weight(options, module)
        super().__init__(trainer, groups, options, feeder)
        self.device, self.replicas = groups.device, groups.dp.raw if groups.dp.size > 1 else None
        self.gathers_at_once = False  # The optimizer's step waits for the gathers that it starts.
        self._parallel, self._given_size = parallel, options.micro_batch_size
        pipeline = self.engine.share.pipeline
        self._built = pipeline if isinstance(pipeline, BuiltPipeline) else None
        self._relay.copies_attributes = self._built is None
        self._is_last = groups.pp.index == self.engine.share.last_rank
        self._metrics = Metrics(module, groups.device, self._follows_protocol)
        self._holds_reductions = False
        self._has_reduced: set[str] = set()  # By kind of step, as is the next.
        self._names: dict[str, str | None] = {}

    def train(self, step: Callable[..., Any], batch: Any, *rest: Any) -> Any:
        if self._is_plain(batch):
            output = super().train(step, batch, *rest)
        else:
            output = self._parallel.training_step(batch, indices=rest)
        self._metrics.log_training_step()
        return output

    def evaluate(self, kind: str, step: Callable[..., Any], batch: Any, *rest: Any) -> Any:
        if self._is_plain(batch):
            return super().evaluate(kind, step, batch, *rest)
        return getattr(self._parallel, f"{kind}_step")(batch, indices=rest)

    @contextmanager
    def not_reducing(self) -> Iterator[None]:
        was, self._holds_reductions = self._holds_reductions, True
        try:
            yield
        finally:
            self._holds_reductions = was

    # What a `Runner` has.

    @property
    def is_counting(self) -> bool:
        return self.engine.is_counting

    def micro_batch_size_of(self, data: Any, is_reduced: bool) -> int | None:
        """A reduction's loss may depend on the microbatches, so no layout chooses them for it."""
        if self._given_size or not is_reduced:
            return self.engine.micro_batch_size_of(data)
        if self._groups.pp.size > 1 and not self._has_reduced and batches.count_samples(data) > 1:
            notices.warn(
                "Each batch is one microbatch, so the stages of the pipeline take turns. Give the "
                "strategy a micro_batch_size, or use a MegatronDataSampler."
            )
        return None

    def run(self, passes: Passes) -> Any:
        module, kind = self._trainer.lightning_module, passes.kind
        is_from_loop = internals.is_in_strategy_hook(module, f"{kind}_step")
        batch, step = self._batch_of(passes, is_from_loop), partial(self._forward, passes)
        chunks_of(module).follow_mode()
        if passes.step.forward_only:
            output = self._evaluate(kind, step, batch)
        else:
            output = self._train(step, batch)
            if batch.is_summed:
                self._count_tokens(passes)
        name = self._name_of_loss(kind) if is_from_loop else None
        if passes.reduction is None:
            passes.reduce(self._is_last, lambda: output)
            if name and loss_in(output) is not None:
                self._share(passes, batch, lambda: loss_in(output), name)
            return output
        return self._share(passes, batch, partial(passes.reduce, self._is_last, list), name)

    # The parts of a step.

    def _is_plain(self, batch: Any) -> bool:
        is_heard = any(self._parallel.callbacks.callbacks.values())
        return not (self._follows_protocol or is_heard or isinstance(batch, Iterator))

    def _batch_of(self, passes: Passes, is_from_loop: bool) -> Batch:
        step, pieces = passes.step, passes.microbatches
        if not step.forward_only and self._trainer.state.fn != "fit":
            raise ConfigError("A step with forward_only=False needs the optimizer of a fit.")
        data = pieces[0] if isinstance(step.data, Iterator) else step.data
        batch = self._batch(data, passes.request.indices if step.forward_only else None)
        if not is_from_loop:
            pieces = [passes.prepared(piece) for piece in pieces]
            batch = Batch(pieces[0], batch.number)
        return replace(
            batch,
            pieces=pieces,
            defines_microbatches=passes.reduction is not None,
            is_summed=passes.is_per_token and not step.forward_only,
        )

    def _forward(self, passes: Passes, microbatch: Any) -> Any:
        if self._built is not None:
            stage = self._built.stage
            place = Place(stage.chunk, stage.is_last, self._built.enter_stage)
            output = self._built.leave_stage(passes.forward(microbatch, place))
        else:
            setter = self._follows_protocol and protocol.input_setter(self._parallel.module)
            place = Place(enter=partial(setter, None)) if setter else Place()
            output = passes.forward(microbatch, place)
        return None if passes.reduction and passes.step.forward_only else output

    def _name_of_loss(self, kind: str) -> str | None:
        """Return the name to log it under, unless the module's first step has taken that."""
        if kind not in self._names:
            name = self._metrics.name_of_loss(kind)
            self._names[kind] = None if name and self._relay.has_logged(name) else name
        return self._names[kind]

    def _count_tokens(self, passes: Passes) -> None:
        groups, nothing = self._groups, self._scalar(0)
        speaks = groups.tp.index == groups.cp.index == 0  # The others of a stage count the same.
        self.engine.optimizer.divide_by(sum(passes.tokens, nothing) if speaks else nothing)

    def _share(self, passes: Passes, batch: Batch, make: Callable[[], Any], name: Any) -> Any:
        """Return on all ranks what `make` gives on the last stage, and log its loss as `name`."""
        samples = sum(map(batches.count_samples, passes.microbatches))
        weight = sum(passes.tokens, self._scalar(0 if passes.tokens else samples))

        def whole_step(_: Any) -> Any:
            result = make()
            if name and (loss := loss_in(result)) is not None:
                self._metrics.log_loss(name, loss, weight)
            return result

        def once(merged: Callable[[Any], Result]) -> Outcome:
            with self._refusing_together(passes.kind):
                results = [merged(batch.data)]
            results = results if self._is_last else []
            if batch.is_padding or not results:
                return Outcome([], [], [], False, results)
            return Outcome(results, [weight], [samples], False, [])

        if passes.kind == "predict":
            return self._relay.predictions(whole_step, once)
        return self._relay.around(whole_step, once, trains=False)

    @contextmanager
    def _refusing_together(self, kind: str) -> Iterator[None]:
        """In the first step of a kind, have all stages raise what only the last one can find."""
        if kind in self._has_reduced:
            yield
            return
        self._has_reduced.add(kind)
        try:
            yield
        except ConfigError as error:
            self._groups.refuse_together(str(error), error)
        self._groups.refuse_together(None)

    def _scalar(self, value: float) -> torch.Tensor:
        return torch.full((), value, dtype=torch.float64, device=self.device)

    def _closes_step(self) -> bool:
        return not self._holds_reductions and super()._closes_step()

    def _divide(self, module: LightningModule, groups: Groups, cuts: Cuts) -> ModelShare:
        if (assembly := chunks_of(module).assembly) is not None:
            return BuiltShare.of(assembly, groups, cuts)
        return super()._divide(module, groups, cuts)


def _with_loss_weight(options: RunOptions, module: LightningModule) -> RunOptions:
    """As in NeMo, microbatches of one size count alike, whatever labels a head would count."""
    if options.loss_weight is not None and protocol.is_per_token(module):
        raise ConfigError(
            "calculate_per_token_loss=True weighs each microbatch by its tokens, so loss_weight "
            "would have no effect. Leave one of them out."
        )
    own = loss_weights.own_of(module)
    return replace(options, loss_weight=options.loss_weight or own or batches.count_samples)
