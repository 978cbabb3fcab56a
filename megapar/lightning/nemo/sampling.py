"""The strategy's hooks for a `MegatronDataSampler`, and the feed that follows one."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from megapar.errors import ConfigError
from megapar.facts import facts_of
from megapar.feed import Feed, IndexedFeed, Setting, Ticket
from megapar.lightning.base import BaseStrategy
from megapar.lightning.nemo.sampler import MegatronDataSampler, locate, share_of, training_batches

_PLACE = "megapar_data_sampler"  # In a checkpoint's dict.


class SamplerHooks(BaseStrategy):
    def _configure(self, given: Mapping[str, Any]) -> None:
        super()._configure(given)
        self.data_sampler = given["data_sampler"]
        self._own_micro_batch_size: int | None = given["micro_batch_size"]
        self._sampler_of_data: MegatronDataSampler | None = None
        self._sampled: _SampledFeed | None = None  # The latest for training.
        self._saved_place: dict[str, Any] | None = None

    @property
    def data_sampler(self) -> MegatronDataSampler | None:
        """The one that was given, or else that of the latest run's data module."""
        return self._given_sampler or self._sampler_of_data

    @data_sampler.setter
    def data_sampler(self, sampler: MegatronDataSampler | None) -> None:
        self._given_sampler = _checked(sampler)

    def setup(self, trainer: Trainer) -> None:
        theirs = getattr(getattr(trainer, "datamodule", None), "data_sampler", None)
        # An ordinary data module may use the name for something else.
        self._sampler_of_data = theirs if isinstance(theirs, MegatronDataSampler) else None
        micro = self._own_micro_batch_size
        if sampler := self.data_sampler:
            sampler.connect(trainer)
            _check_sizes(sampler, trainer, micro)
            micro = sampler.micro_batch_size
        self._options = replace(self._options, micro_batch_size=micro)
        super().setup(trainer)

    def process_dataloader(self, dataloader: object) -> object:
        if (sampler := self.data_sampler) is None:
            return super().process_dataloader(dataloader)
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        loader = dataloader.source if isinstance(dataloader, Feed) else dataloader
        feed = _SampledFeed(_indexed(loader), self._feeder.setting(), sampler)
        if not trainer.training:
            return feed
        # A feed is made anew when loaders are reloaded, and for a second `fit`.
        earlier = (
            self._sampled.state_dict()
            if self._sampled is not None and trainer.global_step
            else None
        )
        if place := self._saved_place or earlier:
            feed.load_state_dict(place)
        else:
            steps = max(0, trainer.global_step - sampler.init_global_step)
            feed.start_after(sampler.compute_consumed_samples(steps))
        self._sampled = feed
        return feed

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        output, sampler = super().training_step(*args, **kwargs), self.data_sampler
        self._saved_place, module = None, self.lightning_module
        assert module is not None
        if (
            sampler
            and sampler.output_log
            and self._sampled is not None
            and not module.trainer.barebones
        ):
            counts = sampler.consumed_samples, self._sampled.latest_samples
            for name, count in zip(("consumed_samples", "global_batch_size"), counts, strict=True):
                exact = torch.tensor(count, dtype=torch.float64, device="cpu")
                module.log(name, exact, prog_bar=True, batch_size=1)
        return output

    # Lightning keeps a loader's state too, but does not give it back at the end of an epoch.

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if self._sampled is not None and "loops" in checkpoint:
            checkpoint = checkpoint | {_PLACE: self._sampled.state_dict()}
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def _resume_data(self, checkpoint: Mapping[str, Any], seed: int) -> None:
        super()._resume_data(checkpoint, seed)
        self._sampled, self._saved_place = None, checkpoint.get(_PLACE)


class _SampledFeed(IndexedFeed):
    """Takes only the data set and the way of loading from its loader."""

    def __init__(
        self, source: DataLoader[Any], setting: Setting, sampler: MegatronDataSampler
    ) -> None:
        dataset: Any = source.dataset
        self._batcher, self._samples = sampler, len(dataset)
        super().__init__(source, setting)
        self._trains = setting.first_pass is not None
        self._total = 0  # Consumed over all epochs.
        self._place: dict[str, Any] | None = None  # To start from, until a batch is consumed.
        # Lightning takes the first epoch's length for every epoch's.
        self._epochs_are_alike = sampler.rampup_batch_size is None
        if self._trains and self._samples < sampler.global_batch_size:
            raise ConfigError(
                f"The training data has {self._samples} samples, which is not enough for one step "
                f"of global_batch_size={sampler.global_batch_size}."
            )

    def __iter__(self) -> Iterator[Any]:
        self._resumed_from = self._place  # Lightning may fetch ahead, and then start over.
        return super().__iter__()

    def __len__(self) -> int:
        whole, rest = divmod(self._samples, self._batcher.global_batch_size)
        if self._trains and not self._epochs_are_alike:
            raise TypeError("The number of steps differs from epoch to epoch.")
        return whole + (rest > 0 and not self._trains)

    @property
    def latest_samples(self) -> int:
        return self._latest

    def start_after(self, consumed: int) -> None:
        epoch, offset = locate(self._batcher, self._samples, consumed)
        self._epochs_are_alike &= offset == 0
        self._take_place(self.state_dict() | {"pass": epoch, "consumed_samples": offset}, consumed)

    def redeem(self) -> Ticket:
        ticket, self._place = super().redeem(), None
        if self._trains:
            self._batcher.consumed_samples = self._total = self._total + ticket.samples
        return ticket

    def state_dict(self) -> dict[str, Any]:
        total = self._total - self._setting.batch_is_unfinished() * self._latest
        return super().state_dict() | {"total": total, "samples": self._samples}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epochs_are_alike = (
            state["batches"] is not None and not self._batcher.rampup_batch_size
        )
        total = state.get("total", self._total)
        if state.get("samples", self._samples) != self._samples:  # As when max_steps sizes it.
            epoch, offset = locate(self._batcher, self._samples, total)
            state = state | {"pass": epoch, "consumed_samples": offset}
        elif state["batches"] != self._length():
            # Lightning counts the steps of the old size against a length, and would end early.
            self._epochs_are_alike = False
        self._take_place(state | {"batches": self._length()}, total)

    def _take_place(self, state: dict[str, Any], total: int) -> None:
        if state["consumed_samples"] + self._batcher.batch_size_after(total) > self._samples:
            state = state | {"pass": state["pass"] + 1, "consumed_samples": 0}
        super().load_state_dict(state)
        self._place = state
        self._batcher.consumed_samples = self._total = total

    def _compare_lengths(self) -> None:
        names = "global_batch_size", "micro_batch_size", "rampup_batch_size"
        facts = {name: getattr(self._batcher, name) for name in names}
        facts["the number of samples"] = self._samples
        if found := self._setting.groups.host_world.disagreement("data", facts_of(facts)):
            raise ConfigError(f"{found} Give every rank the same data set and MegatronDataSampler.")

    def _has_global_order(self) -> bool:
        return True

    def _batches(self, skip: int) -> Iterator[Any]:
        self._skip, self._total_at_start = skip, self._total
        done = skip // self._batcher.global_batch_size
        return self._seeded(self._loader, "load", self._dp.index, start=done)

    def _indices(self) -> Iterator[Any]:
        for batch in self._order():
            own = share_of(self._batcher, batch, self._dp.index, self._dp.size)
            self._tickets.append(Ticket(len(batch), not own, len(own) or 1))
            if self._tracked is not None:
                self._tracked.append(own)
            yield own or batch[:1]

    def _order(self) -> Iterator[Any]:
        length, size = self._samples, self._batcher.global_batch_size
        if self._trains:
            place = self._pass, self._skip, self._total_at_start
            return training_batches(self._batcher, length, *place)
        return (list(range(start, min(start + size, length))) for start in range(0, length, size))


def _checked(sampler: object) -> MegatronDataSampler | None:
    if not isinstance(sampler, MegatronDataSampler | None):
        raise ConfigError(
            f"data_sampler={sampler!r} must be None or a MegatronDataSampler. A sampler of torch's "
            "belongs in the DataLoader."
        )
    return sampler


def _check_sizes(sampler: MegatronDataSampler, trainer: Trainer, micro: int | None) -> None:
    if micro not in (None, sampler.micro_batch_size):
        raise ConfigError(
            f"The strategy has micro_batch_size={micro}, and its MegatronDataSampler has "
            f"{sampler.micro_batch_size}. Leave out the strategy's."
        )
    if trainer.state.fn == "fit" and (steps := trainer.accumulate_grad_batches) != 1:
        raise ConfigError(
            f"accumulate_grad_batches={steps} would make a step larger than the "
            f"MegatronDataSampler's global_batch_size={sampler.global_batch_size}. Leave it out, "
            f"and use global_batch_size={steps * sampler.global_batch_size}."
        )


def _indexed(loader: Any) -> DataLoader[Any]:
    if isinstance(loader, list) and not loader:  # How a data module says that it has no such part.
        nothing: Any = ()
        return DataLoader(nothing)
    is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    if not is_indexed or loader.batch_sampler is None or not hasattr(loader.dataset, "__len__"):
        raise ConfigError(
            "A MegatronDataSampler picks samples by index, so each loader must be a DataLoader "
            "that batches a data set with a length. For a stream or ready-made batches, leave the "
            "sampler out and give the strategy a micro_batch_size."
        )
    if not isinstance(loader.sampler, SequentialSampler):
        rank_zero_warn(
            f"The MegatronDataSampler takes the place of the loader's "
            f'{type(loader.sampler).__name__}. To shuffle, give it dataloader_type="cyclic".'
        )
    return loader
