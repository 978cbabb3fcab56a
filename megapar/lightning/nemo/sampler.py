"""`MegatronDataSampler`: which samples make each step's global batch, and each replica's share.

A global batch depends only on the samples consumed before it, never on the layout. Nothing here
communicates.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from megapar.errors import ConfigError, suggestion
from megapar.fields import FLAG

__all__ = ["MegatronDataSampler", "WrappedDataLoader"]

_TYPES = ("single", "cyclic", "batch")


class MegatronDataSampler:
    """Batches the data set of every loader. Give it to the strategy, or keep it on the data module.

    Args:
        seq_len: Tokens in a sample, for `MegatronStep`. So is `decoder_seq_len`.
        micro_batch_size: Samples in one pass of one replica.
        global_batch_size: Samples in one optimizer step, over all replicas.
        rampup_batch_size: [start, increment, samples]. The global batch grows from `start` in even
            stages, and has its full size once `samples` are consumed.
        dataloader_type: "single" reads in order, and deals whole microbatches in turn; "batch"
            deals single samples in turn; "cyclic" is "single" with a new shuffle for each epoch.
        init_consumed_samples: Where training starts, unless a checkpoint says.
        init_global_step: The step at which that many had been consumed.
        output_log: Log `consumed_samples` and `global_batch_size` at each training step.
    """

    def __init__(
        self,
        seq_len: int,
        micro_batch_size: int = 4,
        global_batch_size: int = 8,
        rampup_batch_size: Sequence[int] | None = None,
        dataloader_type: Literal["single", "cyclic", "batch"] = "single",
        init_consumed_samples: int = 0,
        init_global_step: int = 0,
        output_log: bool = True,
        decoder_seq_len: int | None = None,
    ) -> None:
        self.seq_len, self.decoder_seq_len = seq_len, decoder_seq_len
        self.micro_batch_size, self.global_batch_size = micro_batch_size, global_batch_size
        self.rampup_batch_size, self.dataloader_type = rampup_batch_size, dataloader_type
        self.init_consumed_samples, self.init_global_step = init_consumed_samples, init_global_step
        self.output_log = output_log
        self._replicas = 1
        self._consumed: int | None = None
        self._check()

    def connect(self, trainer: Trainer) -> None:
        """Check the sizes against the trainer's replicas. The strategy calls this."""
        self._replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        self._check()
        if hasattr(self, "transform_dataloader"):
            raise ConfigError(
                f"{type(self).__name__}.transform_dataloader would never be called. Build that "
                "loader in the data module, and give the strategy a micro_batch_size instead."
            )

    @property
    def consumed_samples(self) -> int:
        """The samples that training has taken so far, those of the running step included."""
        return self.init_consumed_samples if self._consumed is None else self._consumed

    @consumed_samples.setter
    def consumed_samples(self, samples: int) -> None:
        self._consumed = samples

    @property
    def current_global_batch_size(self) -> int:
        """The size of the next global batch."""
        return self.batch_size_after(self.consumed_samples)

    @property
    def num_microbatches(self) -> int:
        """The passes of each replica in the next step."""
        return self.current_global_batch_size // (self.micro_batch_size * self._replicas)

    def batch_size_after(self, consumed: int) -> int:
        if self.rampup_batch_size is None or consumed >= self.rampup_batch_size[2]:
            return self.global_batch_size
        start, increment, samples = self.rampup_batch_size
        stages = (self.global_batch_size - start) // increment
        return start + increment * (consumed * stages // samples)

    def compute_consumed_samples(self, steps_since_resume: int = 0) -> int:
        """Return the samples consumed this many steps after `init_consumed_samples`."""
        consumed, steps = self.init_consumed_samples, steps_since_resume
        while steps > 0 and (size := self.batch_size_after(consumed)) < self.global_batch_size:
            consumed, steps = consumed + size, steps - 1
        return consumed + steps * self.global_batch_size

    def on_megatron_step_start(self, step: Any) -> Any:
        """Fill in the sizes that the step's data does not show."""
        return dataclasses.replace(
            step,
            seq_length=self.seq_len,
            decoder_seq_length=self.decoder_seq_len,
            num_microbatches=step.num_microbatches or self.num_microbatches,
        )

    def _check(self) -> None:
        least = {"seq_len": 1, "micro_batch_size": 1, "global_batch_size": 1}
        least |= {"init_consumed_samples": 0, "init_global_step": 0}
        least |= {} if self.decoder_seq_len is None else {"decoder_seq_len": 1}
        for name, bound in least.items():
            if not _is_whole(value := getattr(self, name), bound):
                raise ConfigError(f"{name}={value!r} must be a whole number of at least {bound}.")
        if self.dataloader_type not in _TYPES:
            raise ConfigError(
                f"dataloader_type={self.dataloader_type!r} must be one of {list(_TYPES)}."
                f"{suggestion(str(self.dataloader_type), _TYPES)}"
            )
        FLAG.check("output_log", self.output_log)
        full, unit = self.global_batch_size, self.micro_batch_size * self._replicas
        rule = f"micro_batch_size={self.micro_batch_size}"
        if self._replicas > 1:
            rule += f" times the {self._replicas} data-parallel replicas"
        if full % unit:
            raise ConfigError(
                f"global_batch_size={full} must be a multiple of {rule}. "
                f"Use {(full // unit + 1) * unit}, or change micro_batch_size."
            )
        if self.rampup_batch_size is not None:
            _check_ramp(self.rampup_batch_size, full, unit, rule)


class WrappedDataLoader(DataLoader[Any]):
    """NeMo's loader with a label. Here the loop that runs it says whether it is for training."""

    def __init__(self, mode: str = "train", **arguments: Any) -> None:
        super().__init__(**arguments)
        self.mode = mode


def training_batches(
    sampler: MegatronDataSampler, length: int, epoch: int, offset: int, consumed: int
) -> Iterator[list[int]]:
    """Yield the global batches of an epoch over `length` samples, from `offset` on.

    `consumed` counts over all epochs. What is too little for a last batch is left out.
    """
    shuffled = None
    if sampler.dataloader_type == "cyclic":
        generator = torch.Generator().manual_seed(epoch)
        shuffled = torch.randperm(length, generator=generator, device="cpu")
    while (stop := offset + sampler.batch_size_after(consumed)) <= length:
        yield list(range(offset, stop)) if shuffled is None else shuffled[offset:stop].tolist()
        offset, consumed = stop, consumed + stop - offset


def locate(sampler: MegatronDataSampler, length: int, consumed: int) -> tuple[int, int]:
    """Return the epoch, and the offset in it, at which `consumed` samples have gone by."""
    epoch = offset = seen = 0
    full = sampler.global_batch_size
    while (size := sampler.batch_size_after(seen)) < full:
        if offset + size > length:
            epoch, offset = epoch + 1, 0
        if seen + size > consumed:
            return epoch, offset + consumed - seen
        offset, seen = offset + size, seen + size
    beyond = consumed - seen - (length - offset) // full * full
    if beyond < 0:
        return epoch, offset + consumed - seen
    epochs, offset = divmod(beyond, length // full * full)
    return epoch + 1 + epochs, offset


def share_of(sampler: MegatronDataSampler, batch: list[int], replica: int, of: int) -> list[int]:
    """Return what one replica gets of a global batch. Of a short one, that may be nothing."""
    run = 1 if sampler.dataloader_type == "batch" else sampler.micro_batch_size
    starts = range(replica * run, len(batch), of * run)
    return [index for start in starts for index in batch[start : start + run]]


def _is_whole(value: object, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def _check_ramp(ramp: object, full: int, unit: int, rule: str) -> None:
    given = f"rampup_batch_size={ramp!r}"
    if not isinstance(ramp, Sequence) or len(ramp) != 3 or not all(map(_is_whole, ramp, (1, 1, 0))):
        raise ConfigError(f"{given} must be three whole numbers: [start, increment, samples].")
    start, increment, _ = ramp
    if start > full or (full - start) % increment:
        raise ConfigError(
            f"{given} must reach global_batch_size={full} from {start} in whole increments of "
            f"{increment}. Change the start or the increment."
        )
    if start % unit or (start < full and increment % unit):
        raise ConfigError(
            f"The start and the increment of {given} must be multiples of {rule}, which is {unit}."
        )
