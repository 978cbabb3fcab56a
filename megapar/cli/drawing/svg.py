"""Schedules as an SVG picture. It has its own background, so it reads on light and dark pages."""

import math
from collections.abc import Iterator
from html import escape

from megapar.cli.drawing import MEANINGS, Panel, amount, kinds_in, longest
from megapar.errors import ConfigError

__all__ = ["WIDTH", "WIDTHS", "draw"]

WIDTH, WIDTHS = 900, range(640, 100_001)

_MOST_PASSES = 200_000  # About 15 MB, beyond which viewers give up.
_MARGIN, _LEFT, _RIGHT = 16, 72, 84  # Pixels, as are the next.
_ROW, _HEADING, _GAP, _AXIS, _LEGEND, _DIGIT = 18, 22, 12, 24, 28, 6.2
_INK, _FAINT, _PAPER, _IDLE = "#1f2328", "#59636e", "#ffffff", "#e6e8eb"
# For the first chunk and the last. Those between get a mixture.
_COLORS = {"F": ("#a5cdf5", "#1c5fa8"), "B": ("#fbc98a", "#b4530a"), "W": ("#b3e0bd", "#23753c")}


def draw(panels: list[Panel], width: int) -> str:
    """Return the text of an SVG file that is `width` pixels wide."""
    if (count := sum(len(panel.simulation.passes) for panel in panels)) > _MOST_PASSES:
        raise ConfigError(
            f"--svg can draw {_MOST_PASSES} passes, and these are {count}. Use fewer ranks or "
            "microbatches, or draw in the terminal."
        )
    room, span = width - _LEFT - _RIGHT, longest(panels)
    body, y = [_text(width - _MARGIN, _MARGIN + 13, "peak memory", "end", _FAINT)], _MARGIN
    for panel in panels:
        body += _panel(panel, y, room, span)
        y += _HEADING + _ROW * panel.schedule.ranks + _GAP
    body += [*_axis(y - _GAP + 4, room, span), *_legend(panels, y + _AXIS)]
    height = y + _AXIS + _LEGEND
    summary = "; ".join(f"{panel.title}: {panel.figures}" for panel in panels)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" '
        'font-size="11" role="img">',
        f"<title>{escape(summary)}</title>",
        f'<rect width="{width}" height="{height}" rx="8" fill="{_PAPER}"/>',
        *body,
        "</svg>\n",
    ]
    return "\n".join(lines)


def _panel(panel: Panel, top: int, room: int, span: float) -> Iterator[str]:
    yield (
        f'<text x="{_LEFT}" y="{top + 13}" font-size="13" fill="{_INK}"><tspan font-weight="bold">'
        f"{escape(panel.title)}:</tspan> {escape(panel.figures)}</text>"
    )
    found, chunks = panel.simulation, panel.schedule.chunks
    for rank, passes in enumerate(panel.rows):
        y = top + _HEADING + rank * _ROW
        peak = amount(found.peak_memory_by_rank[rank])
        yield _text(_LEFT - 8, y + 12, f"rank {rank}", "end", _FAINT)
        yield _text(_LEFT + room + _RIGHT - _MARGIN, y + 12, peak, "end", _FAINT)
        yield _box(_LEFT, y, found.makespan / span * room, _IDLE)
        for _, kind, chunk, microbatch, start, end in passes.tolist():
            x, length = _LEFT + start / span * room, (end - start) / span * room
            shade = chunk / max(1, chunks - 1)
            yield _box(x, y, length - min(1, length / 4), _color(kind, shade))
            if length >= _DIGIT * len(str(microbatch)) + 2:
                ink = _PAPER if shade > 0.6 else _INK
                yield _text(x + length / 2 - 0.5, y + 12, str(microbatch), "middle", ink)


def _axis(y: int, room: int, span: float) -> Iterator[str]:
    yield f'<path d="M{_LEFT} {y}h{room}" stroke="{_FAINT}"/>'
    yield _text(_LEFT - 16, y + 16, "time", "end", _FAINT)
    least = max(span / room * 70, 1e-300)  # The time between ticks whose labels do not touch.
    unit = 10.0 ** math.floor(math.log10(least))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= least)
    for tick in range(int(span / step + 1e-9) + 1):
        x = _LEFT + tick * step / span * room
        yield f'<path d="M{_pixels(x)} {y}v4" stroke="{_FAINT}"/>'
        yield _text(x, y + 16, amount(tick * step), "middle", _FAINT)


def _legend(panels: list[Panel], y: int) -> Iterator[str]:
    entries = [(_color(kind, 0), MEANINGS[kind]) for kind in kinds_in(panels)] + [(_IDLE, "idle")]
    x = float(_LEFT)
    for color, meaning in entries:
        yield _box(x, y, 16, color)
        yield _text(x + 21, y + 12, meaning, "start", _INK)
        x += 40 + 5.5 * len(meaning)
    has_chunks = any(panel.schedule.chunks > 1 for panel in panels)
    note = "number: microbatch" + ("; darker: later chunk" if has_chunks else "")
    yield _text(x, y + 12, note, "start", _FAINT)


def _color(kind: str, shade: float) -> str:
    light, dark = (bytes.fromhex(color[1:]) for color in _COLORS[kind])
    return "#" + bytes(round(a + (b - a) * shade) for a, b in zip(light, dark, strict=True)).hex()


def _box(x: float, y: int, width: float, color: str) -> str:
    return (
        f'<rect x="{_pixels(x)}" y="{y}" width="{_pixels(width)}" height="{_ROW - 2}" '
        f'fill="{color}"/>'
    )


def _text(x: float, y: int, words: str, anchor: str, color: str) -> str:
    return (
        f'<text x="{_pixels(x)}" y="{y}" text-anchor="{anchor}" fill="{color}">'
        f"{escape(words)}</text>"
    )


def _pixels(value: float) -> str:
    return f"{value:.2f}".rstrip("0").rstrip(".")
