"""Which units have their weights at the moment. Replicas must make the same calls of `move`."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from megapar.errors import ConfigError
from megapar.sharding.memory import Lender
from megapar.sharding.units import Unit

_MOST_AWAITING_RELEASE = 3


class Window:
    def __init__(self, device: torch.device, limits: bool) -> None:
        self.lender = Lender()
        self._device = device
        self._live: dict[Unit, None] = {}
        # The host runs ahead of a GPU, and memory that it has freed is busy until the GPU is there.
        self._releases: deque[torch.Event] | None = None
        if limits and device.type != "cpu":
            self._releases = deque()

    def move(self, now: Sequence[Unit], soon: Sequence[Unit] = ()) -> None:
        """Start fetching these units, and free the others that are not held."""
        for unit in [u for u in self._live if not (u in now or u in soon or u.is_held)]:
            self._free(unit)
        for unit in now:
            self.add(unit, asynchronous=bool(soon))
        for unit in soon:
            self.add(unit, asynchronous=True)

    def add(self, unit: Unit, asynchronous: bool = False) -> None:
        if unit not in self._live:
            while self._releases and len(self._releases) >= _MOST_AWAITING_RELEASE:
                self._releases.popleft().synchronize()
            self._live[unit] = None
            for bucket in unit.buckets:
                bucket.fetch(self.lender, asynchronous)

    def wait(self, units: Sequence[Unit] | None = None) -> None:
        """Make these units usable, or all that are on their way."""
        for unit in self._live if units is None else units:
            for bucket in unit.buckets:
                bucket.wait()

    def close(self) -> None:
        for unit in list(self._live):
            self._free(unit)

    def _free(self, unit: Unit) -> None:
        del self._live[unit]
        for bucket in unit.buckets:
            bucket.free(self.lender)
        if self._releases is not None:
            self._releases.append(torch.Event(self._device))
            self._releases[-1].record()


def guard(unit: Unit) -> list[RemovableHandle]:
    """Keep the ghosts of `unit` from being run or saved in place of its weights."""
    hook = partial(_require_weights, unit)
    return [
        unit.module.register_forward_pre_hook(hook),
        unit.module.register_state_dict_pre_hook(lambda *_: hook()),
    ]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _require_weights(unit: Unit, *_: Any) -> None:
    for bucket in unit.buckets:
        if bucket.is_fetched:
            bucket.wait()
        elif bucket.is_sharded:
            raise ConfigError(
                f"{unit.path} was used outside a training or evaluation step, but this rank holds "
                "only a shard of its weights. To use the whole model, load "
                "strategy.full_state_dict() into a new one."
            )
        else:
            raise ConfigError(
                f"{unit.path} was used between steps, but under overlap_param_gather its new "
                "weights come with the next one. First call strategy.force_param_sync() on all "
                "ranks."
            )
