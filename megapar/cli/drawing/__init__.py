"""Pictures of schedules: a row for each rank, with time running to the right."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megapar.schedule import Schedule, Simulation

__all__ = ["MEANINGS", "Panel", "amount", "kinds_in", "longest"]

MEANINGS = {"F": "forward", "B": "backward", "W": "weight gradient"}


@dataclass(frozen=True)
class Panel:
    """One schedule in a picture."""

    schedule: Schedule
    simulation: Simulation

    @property
    def title(self) -> str:
        name, chunks = self.schedule.name, self.schedule.chunks
        name = "auto" if name == "searched" else name
        shape = " in a V" if self.schedule.placement == "v" else ""
        return f"{name}, {chunks} chunks{shape}" if chunks > 1 else name

    @property
    def figures(self) -> str:
        found = self.simulation
        return (
            f"makespan {amount(found.makespan)}, bubble {found.bubble:.1%}, "
            f"peak memory {amount(found.peak_memory)}"
        )

    @property
    def rows(self) -> list[NDArray[np.void]]:
        """Each rank's passes."""
        return np.split(self.simulation.passes, self.schedule.ranks)


def amount(value: float) -> str:
    return f"{value:.0f}" if 1e4 <= value < 1e9 else f"{value:.4g}"


def longest(panels: list[Panel]) -> float:
    """Return the length of the time axis."""
    return max(panel.simulation.makespan for panel in panels) or 1.0


def kinds_in(panels: list[Panel]) -> list[str]:
    return [k for k in MEANINGS if any(k in panel.simulation.passes["kind"] for panel in panels)]
