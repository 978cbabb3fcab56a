"""`megapar schedule`: makes the schedules that were asked for, times them, and draws them."""

import argparse
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megapar._core.schedule import generators
from megapar.cli.drawing import Panel, svg, text
from megapar.cli.grammar.schedule import COSTS
from megapar.errors import ConfigError
from megapar.fields import check_names
from megapar.schedule import Costs, Schedule
from megapar.settings.files import read_from

__all__ = ["run"]

_RANKS = 4
_OPTIONS = ("ranks", "microbatches", "chunks", "group_size", "placement", "memory_limit")


@dataclass
class ScheduleFile:
    """The fields of `--file`."""

    orders: Any
    placement: Any = "loop"


def run(args: argparse.Namespace) -> None:
    costs = Costs(
        **{name: getattr(args, name) for name in COSTS if getattr(args, name) is not None}
    )
    panels = [Panel(each, each.simulate(costs)) for each in _schedules(args, costs)]
    if args.svg is None:
        columns = max(shutil.get_terminal_size().columns, text.WIDTHS.start)
        width = _width(args, min(columns, text.WIDTHS[-1]), text.WIDTHS, "columns")
        print(text.draw(panels, width, _is_colored(args.color or "auto")))
        return
    if args.color:
        raise ConfigError("--color applies only to the terminal. Leave it out, or --svg.")
    picture = svg.draw(panels, _width(args, svg.WIDTH, svg.WIDTHS, "pixels"))
    if args.svg == Path("-"):
        print(picture, end="")
        return
    if args.file and args.svg.exists() and args.svg.samefile(args.file):
        raise ConfigError(f"--svg {args.svg} would overwrite --file. Choose another name.")
    args.svg.write_text(picture)
    for panel in panels:
        print(f"{panel.title}: {panel.figures}")


def _schedules(args: argparse.Namespace, costs: Costs) -> list[Schedule]:
    """An option goes to the schedules that take it. It must hold for at least one."""
    given = {name: getattr(args, name) for name in _OPTIONS if getattr(args, name) is not None}
    own = [_read(args.file)] if args.file else []
    ranks = args.ranks or (own[0].ranks if own else _RANKS)
    microbatches = args.microbatches or (own[0].microbatches if own else 2 * ranks)
    names = args.names or [name for name in generators() if name != "forward-only" and not own]
    made = [_make(name, ranks, microbatches, given, costs) for name in names] + own
    if "auto" in names:
        given.pop("memory_limit", None)
    for option, value in given.items():
        if not any(getattr(schedule, option, None) == value for schedule in made):
            takers = [name for name in (*generators(), "auto") if option in _takes(name)]
            raise ConfigError(
                f"--{option.replace('_', '-')} does not apply to "
                f"{' or '.join(schedule.name for schedule in made)}. Leave it out, or draw a "
                f"schedule that takes it: {', '.join(takers)}."
            )
    return made


def _takes(name: str) -> list[str]:
    """Return the options that the schedule leaves open."""
    if name == "auto":
        return [option for option in _OPTIONS if option != "group_size"]
    _, chunks, placement, is_grouped = generators()[name]
    is_open = {"chunks": not chunks, "placement": not placement, "group_size": is_grouped}
    return [option for option in _OPTIONS[:-1] if is_open.get(option, True)]


def _make(
    name: str, ranks: int, microbatches: int, given: dict[str, Any], costs: Costs
) -> Schedule:
    options: dict[str, Any] = {"ranks": ranks, "microbatches": microbatches}
    options |= {option: given[option] for option in _takes(name) if option in given}
    if name == "interleaved" or options.get("placement") == "v":
        options.setdefault("chunks", 2)
    return Schedule.search(costs=costs, **options) if name == "auto" else Schedule(name, **options)


def _read(path: Path) -> Schedule:
    with read_from(path, "--file") as fields:
        check_names(ScheduleFile, fields)
        given = ScheduleFile(**fields)
        orders = given.orders
        if isinstance(orders, list):  # A rank's passes may also stand in one line.
            orders = [o.replace(",", " ").split() if isinstance(o, str) else o for o in orders]
        return Schedule.from_orders(orders, given.placement)


def _width(args: argparse.Namespace, default: int, allowed: range, unit: str) -> int:
    width: int = args.width or default
    if width not in allowed:
        raise ConfigError(f"--width {width} must be from {allowed.start} to {allowed[-1]} {unit}.")
    return width


def _is_colored(choice: str) -> bool:
    if choice != "auto":
        return choice == "always"
    return sys.stdout.isatty() and not os.getenv("NO_COLOR") and os.getenv("TERM") != "dumb"
