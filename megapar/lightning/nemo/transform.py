"""`model_transform`: changing a model's structure once, as adapters do.

It runs on the whole model before that is divided, since layouts and optimizers are made for the
weights that there are. A checkpoint of the model as it was is then loaded under the new names.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from megapar.distributed.group import Group
from megapar.errors import ConfigError
from megapar.lightning import internals
from megapar.lightning.base import BaseStrategy
from megapar.lightning.nemo.usage import Usage
from megapar.state.strictness import some

__all__ = ["ModelTransform"]

_DONE = "_megapar_transformed"


class ModelTransform(Callback):
    """Calls the module's `model_transform` once, on `trainer.model`, which it changes in place."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Under any other strategy, this is the last hook before the model is wrapped."""
        if not isinstance(trainer.strategy, BaseStrategy) and is_due(pl_module):
            pl_module.configure_model()
            self.apply_transform(trainer)
            vars(pl_module)[_DONE] = None

    def apply_transform(self, trainer: Trainer) -> None:
        transform = transform_of(trainer.lightning_module)
        if transform is None:
            raise ConfigError("The module has no model_transform to apply. Set it to a function.")
        assert trainer.model is not None
        transform(trainer.model)


@dataclass(frozen=True)
class Change:
    """What a transform did to the names of the weights."""

    moved: dict[str, str]  # From the old name to the new.
    added: set[str]
    used: list[str]  # The old weights whose values it read or wrote.

    def adapt(self, keys: Mapping[str, str], is_start: bool) -> tuple[dict[str, str], set[str]]:
        """Return a checkpoint's `keys` under today's names, and the names that it may lack.

        Where names do not tell, one to start from is taken to be of the model as it was.
        """
        new = self.added | set(self.moved.values())
        if not (new.isdisjoint(keys) if new.difference(self.used) else is_start):
            return dict(keys), set()
        if self.used:
            raise ConfigError(
                f"model_transform used the values of {some(self.used)}, but it runs before the "
                "checkpoint's weights are loaded. Have it wrap layers, or keep their parameters, "
                "and change values in on_train_start."
            )
        return {self.moved.get(name, name): key for name, key in keys.items()}, self.added


def transform_of(module: nn.Module) -> Callable[[nn.Module], object] | None:
    found = getattr(module, "model_transform", None)
    return found if callable(found) and not isinstance(found, nn.Module) else None


def is_due(module: nn.Module) -> bool:
    return transform_of(module) is not None and _DONE not in vars(module)


def change_of(module: nn.Module) -> Change | None:
    return vars(module).get(_DONE)


def callback_of(trainer: Trainer) -> ModelTransform:
    for callback in internals.callbacks(trainer):
        if isinstance(callback, ModelTransform):
            return callback
    raise ConfigError(
        "The module has a model_transform, but the Trainer has no ModelTransform callback to apply "
        "it. Pass callbacks=[ModelTransform()]."
    )


@contextmanager
def noting(
    module: nn.Module, weights: Callable[[], dict[str, Tensor]], stages: Group
) -> Iterator[None]:
    """Keep with `module` how its `weights` change in this context. All ranks must enter."""
    before = weights()
    with Usage(before) as usage:
        yield
    after = weights()
    old, new = set(map(id, before.values())), {id(x): name for name, x in reversed(after.items())}
    kept = {name: new[id(x)] for name, x in before.items() if id(x) in new}
    parts = stages.all_gather_objects(
        Change(
            moved={name: to for name, to in kept.items() if after.get(name) is not before[name]},
            added={name for name, x in after.items() if id(x) not in old},
            used=usage.names,
        )
    )
    vars(module)[_DONE] = Change(
        {old: new for part in parts for old, new in part.moved.items()},
        set().union(*(part.added for part in parts)),
        sorted(set().union(*(part.used for part in parts))),
    )
