"""The loaders of one run: wrapping them in feeds, and accounting for each batch that arrives."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer

from megapar import batches, rng
from megapar.distributed.groups import Groups
from megapar.errors import ConfigError
from megapar.feed import Feed, Setting, feed
from megapar.fields import divisors
from megapar.lightning import internals


class Feeder:
    """Made before the model is divided, since `estimated_stepping_batches` loads the data."""

    def __init__(
        self, trainer: Trainer, groups: Groups, seed: int, micro_batch_size: int | None
    ) -> None:
        self.seed = seed
        self.is_padding = False  # Of the latest batch, as is the next.
        self.samples: int | None = None
        self._trainer, self._groups, self._micro_batch_size = trainer, groups, micro_batch_size
        self._may_deal = True

    @contextmanager
    def attached(self) -> Iterator[None]:
        self._may_deal = internals.swap_sampler_injection(self._trainer, False)
        try:
            yield
        finally:
            internals.swap_sampler_injection(self._trainer, self._may_deal)

    def resume(self, seed: int) -> None:
        """Have the training feeds made anew, from a checkpoint's seed and position."""
        self.seed = seed
        internals.forget_training_loaders(self._trainer)

    def feed(self, loader: Any) -> Feed:
        trainer, micro = self._trainer, self._micro_batch_size
        size = getattr(loader, "batch_size", None)
        if trainer.training and micro and isinstance(size, int) and size % micro:
            raise ConfigError(
                f"micro_batch_size={micro} must divide the training loader's batch_size={size}, "
                f"which is one replica's batch. Use one of {divisors(size)}."
            )
        return feed(loader, self.setting())

    def setting(self) -> Setting:
        """For the loader that the running loop is setting up."""
        trainer = self._trainer
        return Setting(
            groups=self._groups,
            seed=self.seed,
            may_deal=self._may_deal,
            first_pass=trainer.current_epoch if trainer.training else None,
            epoch_is_over=lambda: internals.epoch_is_over(trainer),
            batch_is_unfinished=lambda: internals.batch_is_unfinished(trainer),
            untrack=internals.untrack_indices,
            may_stop_early=not trainer.training
            or trainer.max_steps != -1
            or isinstance(trainer.limit_train_batches, int)
            or trainer.limit_train_batches < 1,
        )

    @contextmanager
    def receiving(self, batch: Any, dataloader_idx: int) -> Iterator[None]:
        """Account for a batch, and seed the hooks that may augment it on its way to the device."""
        loaders = internals.loaders_of_batch(self._trainer, dataloader_idx)
        tickets = [loader.redeem() for loader in loaders if isinstance(loader, Feed)]
        self.is_padding = bool(tickets) and all(ticket.padding for ticket in tickets)
        self.samples = tickets[0].own if len(tickets) == 1 else None
        mark = batches.fingerprint(batch)
        if not self._groups.host_replica.agrees_on(mark):
            raise ConfigError(
                f"Ranks {self._groups.host_replica.ranks} hold one replica and got different "
                'batches. Choose data by trainer.strategy.coordinates["dp"], never by the global '
                "rank, and call seed_everything before making random data."
            )
        seed = rng.derive(self.seed, self._trainer.global_step, self._groups.dp.index, mark)
        with rng.seeded(seed, self._groups.device):
            yield
