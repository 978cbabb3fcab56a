"""Schedules as lines of ASCII. Colour only repeats what the characters say."""

import itertools
import textwrap

import numpy as np
from numpy.typing import NDArray

from megapar.cli.drawing import MEANINGS, Panel, amount, kinds_in, longest

__all__ = ["WIDTHS", "draw"]

WIDTHS = range(32, 100_001)

_IDLE = -1
_ROOMY = 4  # Columns that the shortest pass gets at most, unless its label needs more.
# Backgrounds among the 256 colours: a light one for even chunks, and a dark one for odd chunks.
_COLORS = {"F": (153, 25), "B": (222, 130), "W": (151, 28)}


def draw(panels: list[Panel], width: int, is_colored: bool) -> str:
    """Return a picture with no line longer than `width`."""
    digits = len(str(max(panel.schedule.ranks for panel in panels) - 1))
    peaks = [[amount(peak) for peak in panel.simulation.peak_memory_by_rank] for panel in panels]
    room = width - digits - max(len(peak) for each in peaks for peak in each) - len(" || ")
    shortest = min(map(_shortest, panels))
    step = _step(panels, shortest, room)
    times = (np.arange(max(1, round(longest(panels) / step))) + 0.5) * step
    lines = []
    for panel, own_peaks in zip(panels, peaks, strict=True):
        lines += textwrap.wrap(f"{panel.title}: {panel.figures}", width)
        own_times = times[times < panel.simulation.makespan]
        for rank, passes in enumerate(panel.rows):
            row = _row(passes, own_times, panel.schedule.chunks, is_colored)
            lines.append(f"{rank:>{digits}} |{row}| {own_peaks[rank]}")
        lines.append("")
    return "\n".join(lines + textwrap.wrap(_legend(panels, step, shortest), width))


def _shortest(panel: Panel) -> float:
    lengths = panel.simulation.passes["end"] - panel.simulation.passes["start"]
    return float(lengths[lengths > 0].min(initial=np.inf))


def _step(panels: list[Panel], shortest: float, room: int) -> float:
    """Return the time of a column: if possible a whole part of the shortest pass, to look even."""
    finest = longest(panels) / room
    if shortest < finest or shortest == np.inf:
        return finest
    schedules = [panel.schedule for panel in panels]
    label = max(len(_label("F", s.chunks - 1, s.microbatches - 1, s.chunks)) for s in schedules)
    return shortest / min(int(shortest / finest + 1e-9), max(_ROOMY, label + 1))


def _label(kind: str, chunk: int, microbatch: int, chunks: int) -> str:
    letter = kind.lower() if chunk % 2 else kind
    return f"{letter}{chunk}.{microbatch}" if chunks > 2 else f"{letter}{microbatch}"


def _row(passes: NDArray[np.void], times: NDArray[np.float64], chunks: int, colored: bool) -> str:
    """Each column shows what the rank is doing at its time."""
    running = np.searchsorted(passes["start"], times, side="right") - 1
    running[times >= passes["end"][running]] = _IDLE
    pieces = []
    for index, columns in itertools.groupby(running.tolist()):
        length = len(list(columns))
        if index == _IDLE:
            pieces.append("." * length)
            continue
        kind, chunk, microbatch = passes[["kind", "chunk", "microbatch"]][index].item()
        label = _label(kind, chunk, microbatch, chunks)
        label = label if len(label) <= length else label[0]
        if colored:
            ink, paper = 231 if chunk % 2 else 16, _COLORS[kind][chunk % 2]
            pieces.append(f"\x1b[38;5;{ink};48;5;{paper}m{label:<{length}}\x1b[0m")
        else:
            pieces.append(label.ljust(length, "-"))
    return "".join(pieces)


def _legend(panels: list[Panel], step: float, shortest: float) -> str:
    chunks = max(panel.schedule.chunks for panel in panels)
    kinds = ", ".join(f"{kind} {MEANINGS[kind]}" for kind in kinds_in(panels))
    numbers = "chunk.microbatch" if chunks > 2 else "the microbatch"
    sentences = [f"{kinds}, then {numbers} where it fits. Dots are idle time."]
    if chunks > 1:
        sentences.append(f"Lower case is {'an odd chunk' if chunks > 2 else 'chunk 1'}.")
    sentences.append(f"Left: rank. Right: its peak memory. A column lasts {amount(step)}.")
    if shortest < step * (1 - 1e-9):
        sentences.append("Shorter passes may not show: use --width or --svg.")
    return " ".join(sentences)
