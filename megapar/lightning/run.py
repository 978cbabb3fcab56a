"""One call of `fit`, `validate`, `test` or `predict`: Lightning's steps in the engine's terms."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn

from megapar import rng
from megapar.distributed.groups import Groups
from megapar.engine import Batch, Engine
from megapar.lightning import internals
from megapar.lightning.feeder import Feeder
from megapar.lightning.relay import Relay
from megapar.lightning.summary import summary
from megapar.loss_weights import LossWeight
from megapar.model import Cuts, ModelShare


@dataclass(frozen=True)
class RunOptions:
    cuts: Cuts
    micro_batch_size: int | None
    loss_weight: LossWeight | None


class Run:
    def __init__(
        self,
        trainer: Trainer,
        groups: Groups,
        options: RunOptions,
        feeder: Feeder,
    ) -> None:
        module = trainer.lightning_module
        share = self._divide(module, groups, options.cuts)
        self.engine = Engine(share, feeder.seed, options.micro_batch_size, options.loss_weight)
        self._trainer, self._groups, self._feeder = trainer, groups, feeder
        self._relay = Relay(module, groups, share.last_rank)
        self._is_announced = False
        if (share.pipeline or share.weights.are_sharded) and module.example_input_array is not None:
            module.example_input_array = None
            rank_zero_warn("example_input_array is not used: no rank can run the whole model.")

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Put the model on its device and join the trainer; on leaving, undo both."""
        with ExitStack() as stack:
            self._move(self._groups.device)
            stack.callback(self._move, torch.device("cpu"))
            stack.enter_context(self._relay.metrics_by_replica(self._trainer))
            yield

    def train(self, step: Callable[..., Any], batch: Any, *rest: Any) -> Any:
        return self._train(lambda microbatch: step(microbatch, *rest), self._batch(batch))

    def evaluate(self, kind: str, step: Callable[..., Any], batch: Any, *rest: Any) -> Any:
        return self._evaluate(kind, lambda piece: step(piece, *rest), self._batch(batch, rest))

    def _train(self, step: Callable[[Any], Any], batch: Batch) -> Any:
        accumulation, closes = self._trainer.accumulate_grad_batches, self._closes_step()
        output = self._relay.around(
            step, lambda merged: self.engine.train(merged, batch, accumulation, closes), trains=True
        )
        if not self._trainer.barebones:
            for name, value in self.engine.auxiliary_losses.items():
                self._trainer.lightning_module.log(name, value)
        self._announce()
        return output

    def _evaluate(self, kind: str, step: Callable[[Any], Any], batch: Batch) -> Any:
        run = partial(self.engine.evaluate, kind, batch=batch)
        if kind == "predict":
            output = self._relay.predictions(step, run)
        else:
            output = self._relay.around(step, run, trains=False)
        if self._trainer.state.fn != "fit":
            self._announce()
        return output

    def _closes_step(self) -> bool:
        return internals.batch_closes_step(self._trainer)

    def _divide(self, module: LightningModule, groups: Groups, cuts: Cuts) -> ModelShare:
        return ModelShare.of(module, groups, cuts)

    def _batch(self, data: Any, indices: tuple[Any, ...] | None = None) -> Batch:
        """`indices` are those that Lightning gives with a batch that is only evaluated."""
        if indices is None:
            number = internals.training_batch_number(self._trainer)
        else:
            number = rng.derive(self._trainer.global_step, *indices)
        return Batch(data, number, self._feeder.is_padding, self._feeder.samples)

    def _move(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.engine.share.move_to(device)

    def _announce(self) -> None:
        """After the first step, which shows where the weights outside the blocks belong."""
        if not self._is_announced:
            self._is_announced = True
            self._trainer.lightning_module.print(summary(self.engine.share))
