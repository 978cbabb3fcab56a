"""Making a step that ran in pieces look, on every rank, as if it had run once on the whole batch.

Only the last stage reaches the end of a step, once for each microbatch. Its numbers are merged over
microbatches and replicas, and stay on the device. What else it returns is joined for each replica.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp
from torch.utils._pytree import tree_map, tree_map_only

from megapar import batches, effects, outputs
from megapar.distributed.groups import Groups
from megapar.engine import Outcome
from megapar.errors import ConfigError
from megapar.nn.logits import SplitLogits
from megapar.pipeline.executor import Result

_SIGNS = {"max": 1, "min": -1}  # Both are reduced as a maximum.


class Key(NamedTuple):
    """A scalar of a step. Every rank keeps the same list of them."""

    kind: str  # "returned", or any other that the caller makes.
    name: Any
    reduction: str = "mean"
    options: tuple[tuple[str, Any], ...] = ()


class Reading(NamedTuple):
    key: Key
    value: Any
    batch_size: Any = None
    state: Any = None  # For the caller to merge.


class Extras(NamedTuple):
    readings: list[Reading]
    rest: Any  # What the step returned besides scalars.


class Total(NamedTuple):
    """Over all microbatches of all replicas."""

    value: Tensor
    weight: Tensor
    batch_size: Tensor


class Merged(NamedTuple):
    totals: dict[Key, Total]
    output: Any  # What the step would have returned.


def result_of(output: Any, readings: list[Reading], trains: bool) -> Result:
    """Sort a step's `output` for `Merger.merge`. `readings` are its other scalars."""
    named = output if isinstance(output, Mapping) else {None: output}
    loss: Any = named.get("loss", named.get(None))
    rest = {}
    if trains and not is_scalar(loss):
        raise ConfigError(
            f"training_step returned {output!r}, but must return the loss as a tensor of one "
            "element, or a dict with it under 'loss'. A step cannot be skipped on one rank."
        )
    for name, value in named.items():
        is_mean = isinstance(value, Tensor) and not value.ndim and value.is_floating_point()
        if is_mean or (trains and value is loss):
            readings.append(Reading(Key("returned", name), value.detach()))
        elif value is not None:
            rest[name] = tree_map(_portable, value)
    return Result(loss.reshape(()) if trains else None, Extras(readings, rest or None))


def prediction_of(output: Any, microbatch: Any) -> Result:
    """Keep a step's `output` for `Merger.join`."""
    output = tree_map_only(SplitLogits, SplitLogits.gather, output)
    return Result(None, (output, batches.count_samples(microbatch)))


def is_scalar(value: Any) -> Any:
    return isinstance(value, Tensor) and value.numel() == 1


class Merger:
    """All ranks must make each call. What a `watch` saw the last stage do is done on the others."""

    def __init__(self, groups: Groups, last_rank: int) -> None:
        self._groups, self._last_rank = groups, last_rank
        self.keys: dict[Key, int] = {}
        # The tally of a rank that has none: for a sum, and for a maximum.
        nothing = torch.tensor([[0, 0, 0], [-torch.inf, 0, 0]], dtype=torch.float64)
        self._nothing = nothing.to(groups.device).unbind()
        self._speaks = groups.pp.index == last_rank and groups.tp.index == groups.cp.index == 0

    def merge(self, outcome: Outcome, watch: effects.Watch | None = None) -> Merged:
        results = outcome.results or outcome.spare[:1]
        rest = outputs.joined([result.extras.rest for result in results], outcome.samples)
        changes = watch.changes() if watch and outcome.results else []
        tallies = self._tally(outcome)  # While earlier stages finish their backward passes.
        present, has_objects = self._agree(tallies, rest is not None or bool(changes))
        if has_objects:
            rest = self.from_last_stage(rest, watch, changes)
        totals = dict(zip(present, self._reduce(present, tallies), strict=True))
        returned = {key.name: each.value for key, each in totals.items() if key.kind == "returned"}
        output = dict(rest or {}) | returned
        return Merged(totals, output.get(None) if None in output or not output else output)

    def join(self, outcome: Outcome, watch: effects.Watch | None = None) -> Any:
        """Return this replica's predictions: empty ones if it has no batch."""
        output = outputs.joined([result.extras[0] for result in outcome.results], outcome.samples)
        if outcome.spare and not outcome.results:
            output = outputs.emptied(*outcome.spare[0].extras)
        changes = watch.changes() if watch and outcome.results else []
        return self.from_last_stage(output, watch, changes)

    def from_last_stage(
        self, value: Any, watch: effects.Watch | None = None, changes: Any = ()
    ) -> Any:
        pipeline = self._groups.host_pp
        if pipeline.size == 1:
            return value
        if pipeline.index == self._last_rank:
            packed = tree_map_only(Tensor, _Travelling.of, (value, changes))
            pipeline.broadcast_object(packed, pipeline.index)
            return value
        packed = pipeline.broadcast_object(None, self._last_rank)
        value, changes = tree_map_only(_Travelling, lambda x: x.arrive(self._groups.device), packed)
        if watch:
            watch.apply(changes)
        return value

    def _tally(self, outcome: Outcome) -> dict[Key, Tensor]:
        """Return this replica's [total, weight, batch size] of each key, on one of its ranks."""
        found: dict[Key, list[tuple[Any, Any, Any]]] = {}
        microbatches = zip(outcome.results, outcome.weights, outcome.samples, strict=True)
        for result, weight, samples in microbatches if self._speaks else ():
            for key, value, batch_size, _ in result.extras.readings:
                size = samples if batch_size is None else batch_size
                share = size if outcome.weighs_samples else weight
                found.setdefault(key, []).append((value, share, size))
        tallies = {}
        for key, readings in found.items():
            values, weights, sizes = map(self._stack, zip(*readings, strict=True))
            if key.reduction == "mean":  # A mean over nothing may be NaN, and counts for nothing.
                values = torch.where(weights > 0, values * weights, 0)
            tallies[key] = torch.stack([values, weights, sizes]).sum(1)
            if key.reduction in _SIGNS:
                tallies[key][0] = (_SIGNS[key.reduction] * values).max()
        return tallies

    def _agree(self, readings: Mapping[Key, Any], has_objects: bool) -> tuple[list[Key], bool]:
        """Return the keys that some rank has in this step, and whether any has objects too."""
        host = self._groups.host_world
        while True:
            new = [key for key in readings if key not in self.keys]
            flags = [bool(new), has_objects, *(key in readings for key in self.keys)]
            if host.size > 1:
                flags = host.all_reduce(torch.tensor(flags, device="cpu"), ReduceOp.MAX).tolist()
            if not flags[0]:
                return [key for key, i in self.keys.items() if flags[2 + i]], flags[1]
            for keys in host.all_gather_objects(new):
                for key in keys:
                    self.keys.setdefault(key, len(self.keys))

    def _reduce(self, keys: list[Key], tallies: Mapping[Key, Tensor]) -> list[Total]:
        """Return each key's total."""
        if not keys:
            return []
        world = self._groups.world
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        rows = [tallies.get(key, self._nothing[key.reduction in _SIGNS]) for key in keys]
        table = torch.stack(rows)
        peaks = table[:, 0].clone() if any(key.reduction in _SIGNS for key in keys) else None
        totals, weights, sizes = world.all_reduce(table).unbind(1)
        merged = {"sum": totals, "mean": torch.where(weights > 0, totals / weights, 0)}
        if peaks is not None:
            merged |= {"max": world.all_reduce(peaks, ReduceOp.MAX), "min": -peaks}
        return [
            Total(merged[key.reduction][i].to(dtype), weights[i], sizes[i].to(dtype))
            for i, key in enumerate(keys)
        ]

    def _stack(self, values: tuple[Any, ...]) -> Tensor:
        device = self._groups.device
        if all(isinstance(value, Tensor) for value in values):
            stacked = torch.stack([x.squeeze() if x.ndim else x for x in values])
            return stacked.to(device, torch.float64)
        on_host = torch.tensor(list(map(float, values)), dtype=torch.float64, device="cpu")
        return on_host.to(device, non_blocking=True)


class _Travelling:
    """A tensor on its way to another rank, where it belongs on that rank's own device."""

    def __init__(self, data: Tensor, on_host: bool) -> None:
        self._data, self._on_host = data, on_host

    @classmethod
    def of(cls, tensor: Tensor) -> "_Travelling":
        return cls(tensor.detach().to("cpu", copy=True), tensor.is_cpu)

    def arrive(self, device: torch.device) -> Tensor:
        return self._data if self._on_host else self._data.to(device)


def _portable(leaf: Any) -> Any:
    if isinstance(leaf, SplitLogits):
        leaf = leaf.gather()
    if isinstance(leaf, Tensor):
        return leaf.detach()
    return leaf if effects.is_plain(leaf) else None
