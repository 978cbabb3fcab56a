"""Logging on all ranks what a step logs on the last stage, once for each microbatch.

Loggers, progress bars and callbacks then all see one value, and reach one decision.
"""

import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from megapar import effects
from megapar.distributed import ties
from megapar.distributed.groups import Groups
from megapar.engine import Outcome
from megapar.errors import ConfigError
from megapar.lightning import internals
from megapar.lightning.metrics import StepValues, can_merge
from megapar.merging import Key, Merger, Reading, Total, is_scalar, prediction_of, result_of
from megapar.pipeline.executor import Result
from megapar.recompute import is_replaying

# The `sync_dist_group` of merged values, for which the strategy's `reduce` has nothing to do.
ALREADY_REDUCED = "already reduced"

_LOG_OPTIONS = tuple(inspect.signature(LightningModule.log).parameters)[3:]
_OURS_TO_SET = ("sync_dist", "sync_dist_group", "batch_size", "rank_zero_only", "enable_graph")
_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "max": "max", "min": "min"}


class Relay:
    """For one module. All ranks must call `around` together."""

    def __init__(self, module: LightningModule, groups: Groups, last_rank: int) -> None:
        self.copies_attributes = True  # Not where each stage is a module of its own.
        self._module, self._groups = module, groups
        self._merger = Merger(groups, last_rank)
        self._readings: list[Reading] = []
        self._metrics = {name: m for name, m in module.named_modules() if isinstance(m, Metric)}
        self._step_values = StepValues(self._metrics)
        self._ignored = internals.own_attributes() | {"log"}

    def around(
        self,
        step: Callable[[Any], Any],
        run: Callable[[Callable[[Any], Result]], Outcome],
        trains: bool,
    ) -> Any:
        """Have `run` call `step` on microbatches. Log what it logged; return what it returned."""
        watch = self._watch()
        with self._intercepting():
            outcome = run(lambda microbatch: self._result(step, microbatch, trains))
        totals, output = self._merger.merge(outcome, watch)
        self._deliver(totals, outcome)
        return output

    def predictions(
        self, step: Callable[[Any], Any], run: Callable[[Callable[[Any], Result]], Outcome]
    ) -> Any:
        """Like `around`, but each replica gets its own outputs: empty ones if it has no batch."""
        watch = self._watch()
        outcome = run(lambda microbatch: prediction_of(step(microbatch), microbatch))
        return self._merger.join(outcome, watch)

    def has_logged(self, name: str) -> bool:
        """Whether a step has logged `name` so far, on any rank."""
        return any(key.kind == "logged" and key.name == name for key in self._merger.keys)

    def _watch(self) -> effects.Watch | None:
        if self._groups.pp.size == 1:
            return None
        watched = [self._module] if self.copies_attributes else []
        return effects.Watch([vars(m) for m in (*watched, *self._metrics.values())], self._ignored)

    @contextmanager
    def _intercepting(self) -> Iterator[None]:
        vars(self._module)["log"] = self._log
        try:
            yield
        finally:
            del vars(self._module)["log"]

    def _log(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        if is_replaying():
            return
        options |= zip(_LOG_OPTIONS, args, strict=False)
        batch_size, how = options.get("batch_size"), options.pop("reduce_fx", "mean")
        kept = tuple(sorted(item for item in options.items() if item[0] not in _OURS_TO_SET))
        reduction = _REDUCTIONS.get(getattr(how, "__name__", how).lower())
        if attribute := next((path for path, m in self._metrics.items() if m is value), None):
            state = (
                self._step_values.state_of_call(attribute) if self._is_by_step(options) else None
            )
            key = Key("metric", (name, attribute), "sum", kept)
            self._readings.append(Reading(key, 0, state=state))
        elif reduction and (isinstance(value, numbers.Real) or is_scalar(value)):
            value = value.detach().clone() if isinstance(value, Tensor) else value
            self._readings.append(Reading(Key("logged", name, reduction, kept), value, batch_size))
        else:
            raise ConfigError(
                f"self.log({name!r}, {value!r}, reduce_fx={how!r}): the value must be one number, "
                "or a metric that is an attribute of the module, and reduce_fx one of "
                "'mean', 'sum', 'max' and 'min'."
            )

    def _result(self, step: Callable[[Any], Any], microbatch: Any, trains: bool) -> Result:
        readings: list[Reading] = []
        self._readings = readings
        with self._step_values.listening() if self._metrics else nullcontext():
            return result_of(step(microbatch), readings, trains)

    def _deliver(self, totals: Mapping[Key, Total], outcome: Outcome) -> None:
        for key, (value, _, batch_size) in totals.items():
            options = dict(key.options)
            if key.kind == "logged":
                options |= {"sync_dist": True, "sync_dist_group": ALREADY_REDUCED}
                options |= {"reduce_fx": key.reduction, "batch_size": batch_size}
                internals.log(self._module, key.name, value, **options)
            elif key.kind == "metric":
                if self._is_by_step(options):
                    self._merge_step_value(key, outcome)
                self._module.log(key.name[0], self._metrics[key.name[1]], **options)

    def _is_by_step(self, options: Mapping[str, Any]) -> bool:
        on_step = options.get("on_step")
        return self._module.trainer.training if on_step is None else on_step

    def _merge_step_value(self, key: Key, outcome: Outcome) -> None:
        (name, path), value = key.name, None
        if not can_merge(metric := self._metrics[path]):
            rank_zero_warn(
                f"The metric {name!r} is made of others, so its value at each step is that of one "
                "microbatch. Log its parts, or log it with on_step=False, on_epoch=True."
            )
            return
        if outcome.results or outcome.spare:  # On the last stage.
            readings = (each for result in outcome.results for each in result.extras.readings)
            states = [each.state for each in readings if each.key == key and each.state]
            value = self._step_values.value(path, states, self._groups.host_dp)
        if (value := self._merger.from_last_stage(value)) is not None:
            internals.set_step_value(metric, value)

    @contextmanager
    def metrics_by_replica(self, trainer: Any) -> Iterator[None]:
        """Have torchmetrics count each replica once, and not once for each of its ranks."""
        held = [value for callback in trainer.callbacks for value in vars(callback).values()]
        modules = [m for x in (self._module, *held) if isinstance(x, Module) for m in x.modules()]
        unset = [m for m in modules if isinstance(m, Metric) and m.process_group is None]
        for metric in unset:
            metric.process_group = self._groups.dp.raw
            ties.tie(metric, self._groups.dp)
        try:
            yield
        finally:
            for metric in unset:
                metric.process_group = None
                ties.untie(metric)
