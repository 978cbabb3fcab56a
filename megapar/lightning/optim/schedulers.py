"""NeMo's learning-rate schedules. Each is a formula for the rate at a step, counted from 0.

A checkpoint holds only the step and the base rates, so a resumed run follows the schedule that it
is given, which may be a longer one.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from megapar.errors import ConfigError
from megapar.fields import FLAG, NON_NEGATIVE, POSITIVE, check_values, number, one_of, whole_number

_RATIO = number(lambda value: 0 <= value <= 1, "from 0 to 1").or_none()
_RULES = {
    **dict.fromkeys(("max_steps", "frequency", "d_model"), whole_number(1)),
    **dict.fromkeys(("warmup_steps", "hold_steps", "constant_steps"), whole_number(0).or_none()),
    **dict.fromkeys(("warmup_ratio", "hold_ratio"), _RATIO),
    "min_lr": NON_NEGATIVE,
    "power": NON_NEGATIVE,
    "decay_rate": POSITIVE,
    "cycle": FLAG,
    "interval": one_of("step", "epoch"),
    "decay_schedule": one_of("linear", "one_minus_square_root"),
}


class LRSchedulerModule(Callback, ABC):
    """What `MegatronOptimizerModule` takes as its `lr_scheduler`."""

    @abstractmethod
    def scheduler(self, model: LightningModule, optimizer: Optimizer) -> Any:
        """Return `optimizer` with a torch scheduler, as `configure_optimizers` would."""


@dataclass(eq=False)
class _Formula(LRSchedulerModule):
    """A linear warm-up, a hold, the subclass's `_decayed`, and `min_lr` after `max_steps`.

    Subclasses declare their other arguments, so that these come in NeMo's order.
    """

    _: KW_ONLY
    interval: str = "step"
    frequency: int = 1
    monitor: str = "val_loss"

    max_steps = 10
    min_lr = 0.0

    def __post_init__(self) -> None:
        check_values(self, {f.name: _RULES[f.name] for f in fields(self) if f.name in _RULES})
        for phase in ("warmup", "hold"):
            steps, ratio = self._given(phase)
            if steps is not None and ratio is not None:
                raise ConfigError(
                    f"{type(self).__name__} has both {phase}_steps={steps} and {phase}_ratio="
                    f"{ratio}, which say the same thing. Pass {phase}_steps=None with a ratio."
                )

    def scheduler(self, model: LightningModule, optimizer: Optimizer) -> dict[str, Any]:
        self.__post_init__()
        timing = {"interval": self.interval, "frequency": self.frequency}
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": _Scheduler(optimizer, self), **timing},
            "monitor": self.monitor,
        }

    def rates(self, step: int, bases: list[float]) -> list[float]:
        """Return the rate of each parameter group, given the rates that they started with."""
        if step == self.max_steps + 1:
            rank_zero_warn(
                f"The run has passed {type(self).__name__}'s max_steps={self.max_steps}, and goes "
                f"on at min_lr={self.min_lr}. Set max_steps on the Trainer or the scheduler."
            )
        return [self._rate(step, base) for base in bases]

    def _rate(self, step: int, base: float) -> float:
        if self._warmup > 0 and step <= self._warmup:
            return base * (step + 1) / (self._warmup + 1)
        if step < self._hold_end:
            return base
        return self.min_lr if step > self.max_steps else self._decayed(step, base)

    def _decayed(self, step: int, base: float) -> float:
        return base

    def _between(self, base: float, fraction: float) -> float:
        return self.min_lr + (base - self.min_lr) * fraction

    def _progress(self, step: int, start: int = 0) -> float:
        return (step - start) / max(1, self.max_steps - start)

    @property
    def _warmup(self) -> int:
        return self._length("warmup") or 0

    @property
    def _hold_end(self) -> int:
        hold = self._length("hold")
        return 0 if hold is None else self._warmup + hold

    def _length(self, phase: str) -> int | None:
        steps, ratio = self._given(phase)
        return steps if ratio is None else int(ratio * self.max_steps)

    def _given(self, phase: str) -> tuple[int | None, float | None]:
        return getattr(self, f"{phase}_steps", None), getattr(self, f"{phase}_ratio", None)


class _Scheduler(LRScheduler):
    """As in Megatron, a group's `lr_mult` multiplies the schedule of its `max_lr`."""

    def __init__(self, optimizer: Optimizer, formula: _Formula) -> None:
        self._formula = formula
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        groups = self.optimizer.param_groups
        bases = [float(group.get("max_lr", group["initial_lr"])) for group in groups]
        rates = self._formula.rates(self.last_epoch, bases)
        return [rate * group.get("lr_mult", 1) for rate, group in zip(rates, groups, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().state_dict().items() if name != "_formula"}


@dataclass(eq=False)
class CosineAnnealingScheduler(_Formula):
    """Half a cosine down to `min_lr`, which it reaches `constant_steps` before the end.

    With `constant_steps` the warm-up starts from 0, and all groups follow the first one's rate.
    """

    max_steps: int = 10
    warmup_steps: int | None = 750
    constant_steps: int | None = 80000
    min_lr: float = 6e-5

    def rates(self, step: int, bases: list[float]) -> list[float]:
        if step == 0:
            self._review(bases)
        return super().rates(step, bases[:1] * len(bases) if self.constant_steps else bases)

    def _rate(self, step: int, base: float) -> float:
        if self.constant_steps and step < self._warmup:
            return base * step / self._warmup
        return super()._rate(step, base)

    def _decayed(self, step: int, base: float) -> float:
        if self._decay_steps <= 0 or step > self._warmup + self._decay_steps:
            return self.min_lr
        angle = math.pi * (step - self._warmup) / self._decay_steps
        return self._between(base, (1 + math.cos(angle)) / 2)

    @property
    def _decay_steps(self) -> int:
        return self.max_steps - self._warmup - (self.constant_steps or 0)

    def _review(self, bases: list[float]) -> None:
        if min(bases) < self.min_lr:
            raise ConfigError(
                f"CosineAnnealingScheduler's min_lr={self.min_lr} is above lr={min(bases)}, so the "
                "rate would rise. Lower min_lr."
            )
        if self.constant_steps and self._decay_steps <= 0 and self.max_steps > self._warmup:
            rank_zero_warn(
                f"constant_steps={self.constant_steps} leaves none of max_steps={self.max_steps} "
                "for the cosine: the rate drops to min_lr after the warm-up. Try constant_steps=0."
            )
        if self.constant_steps and len(set(bases)) > 1:
            rank_zero_warn(
                "With constant_steps, all parameter groups follow the first one's lr. Use "
                "constant_steps=0, or give groups an lr_mult."
            )


@dataclass(eq=False)
class WarmupPolicyScheduler(_Formula):
    """The base rate, after a warm-up."""

    warmup_steps: int | None = 750
    warmup_ratio: float | None = None
    max_steps: int = 10
    min_lr: float = 0.0


@dataclass(eq=False)
class WarmupHoldPolicyScheduler(_Formula):
    """The base rate after a warm-up, which a hold may keep past `max_steps`."""

    warmup_steps: int | None = 750
    warmup_ratio: float | None = None
    hold_steps: int | None = None
    hold_ratio: float | None = None
    max_steps: int = 10
    min_lr: float = 0.0


class WarmupAnnealingScheduler(WarmupPolicyScheduler):
    """A warm-up, and a straight line down to `min_lr`."""

    def _decayed(self, step: int, base: float) -> float:
        return self._between(base, 1 - self._progress(step, self._warmup))


@dataclass(eq=False)
class WarmupHoldAnnealScheduler(_Formula):
    """A warm-up, a hold, and a "linear" or "one_minus_square_root" decay (Hägele et al. 2024)."""

    warmup_ratio: float | None = None
    hold_ratio: float | None = None
    _: KW_ONLY
    decay_schedule: str = "linear"
    max_steps: int = 10
    min_lr: float = 0.0

    def _decayed(self, step: int, base: float) -> float:
        progress = self._progress(step, self._hold_end)
        if self.decay_schedule == "linear":
            return self._between(base, 1 - progress)
        return max(self.min_lr, base * (1 - math.sqrt(progress)))


@dataclass(eq=False)
class SquareAnnealingScheduler(_Formula):
    """The base rate times the square of the part of the run that is left."""

    max_steps: int = 10
    min_lr: float = 1e-5

    def _decayed(self, step: int, base: float) -> float:
        return max(self.min_lr, base * (1 - self._progress(step)) ** 2)


@dataclass(eq=False)
class SquareRootAnnealingScheduler(_Formula):
    """The base rate times the root of the part of the run that is left."""

    max_steps: int = 10
    min_lr: float = 0.0

    def _decayed(self, step: int, base: float) -> float:
        return max(self.min_lr, base * math.sqrt(1 - self._progress(step)))


@dataclass(eq=False)
class InverseSquareRootAnnealingScheduler(_Formula):
    """The base rate over the root of the steps taken."""

    max_steps: int = 10
    min_lr: float = 0.0

    def _decayed(self, step: int, base: float) -> float:
        return base / math.sqrt(step + 1)


@dataclass(eq=False)
class T5InverseSquareRootAnnealingScheduler(InverseSquareRootAnnealingScheduler):
    """1 / sqrt(max(step, constant_steps)), whatever the base rate (Raffel et al. 2020)."""

    _: KW_ONLY
    constant_steps: int | None = 10000

    def _decayed(self, step: int, base: float) -> float:
        return 1 / math.sqrt(max(step, self.constant_steps or 1))


@dataclass(eq=False)
class PolynomialDecayAnnealingScheduler(_Formula):
    """Down to `min_lr` as a `power` of the part of the run that is left.

    As in NeMo, the rate is `min_lr` after `max_steps` even with `cycle`; a warning says so.
    """

    max_steps: int = 10
    min_lr: float = 0.0
    power: float = 1.0
    cycle: bool = False

    def _decayed(self, step: int, base: float) -> float:
        return self._between(base, (1 - self._progress(step)) ** self.power)


class PolynomialHoldDecayAnnealingScheduler(PolynomialDecayAnnealingScheduler):
    """Just like its base class: as in NeMo, it has no argument for a hold."""


@dataclass(eq=False)
class NoamAnnealingScheduler(_Formula):
    """The schedule of Vaswani et al. 2017, times the base rate. It has no end."""

    d_model: int
    warmup_steps: int | None = 750
    warmup_ratio: float | None = None
    max_steps: int = 10
    min_lr: float = 0.0

    def rates(self, step: int, bases: list[float]) -> list[float]:
        step = max(1, step)
        factor = step**-0.5 if step > self._warmup else step * self._warmup**-1.5
        floor = self.min_lr if step > self._warmup else 0.0
        return [max(floor, base * factor / math.sqrt(self.d_model)) for base in bases]


@dataclass(eq=False)
class NoamHoldAnnealingScheduler(_Formula):
    """A warm-up to the base rate, a hold, and a decay as a power of the step (Kim et al. 2022)."""

    max_steps: int = 10
    decay_rate: float = 0.5
    min_lr: float = 0.0
    _: KW_ONLY
    warmup_steps: int | None = 750
    hold_steps: int | None = None

    def _decayed(self, step: int, base: float) -> float:
        fraction = max(1, self._warmup) / max(1, step - (self.hold_steps or 0))
        return max(self.min_lr, base * fraction**self.decay_rate)
