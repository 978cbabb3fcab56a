"""The arguments of `megapar schedule`."""

import argparse
from pathlib import Path

from megapar._core.schedule import generators
from megapar.cli.grammar import values
from megapar.errors import suggestion

HELP = "draw pipeline schedules"
ABOUT = "Draw pipeline schedules on one time axis, each with its bubble and peak memory."

NAMES = [*generators(), "auto"]
COSTS = {
    "f": "time of a forward pass (default: 1)",
    "b": "time of the input's gradient (default: 1)",
    "w": "time of the weights' gradients (default: 1)",
    "comm": "time of a transfer between ranks (default: 0)",
    "mem_f": "memory that a forward pass keeps (default: 1)",
    "mem_b": "change in memory over the input's pass (default: 0, or what --mem-w leaves)",
    "mem_w": "change in memory over the weights' pass (default: it frees the rest)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to draw").add_argument
    add(
        "names",
        nargs="*",
        type=_name,
        metavar="NAME",
        help=f"{', '.join(NAMES)} (default: all but the last two)",
    )
    add(
        "--file",
        type=Path,
        metavar="FILE",
        help="your own, in YAML or JSON: 'orders' has each rank's list of passes, such as "
        "[F0.0, B0.0], and 'placement' may be v",
    )
    add("--ranks", "--pp", type=values.count, metavar="N", help="pipeline ranks (default: 4)")
    add("--microbatches", type=values.count, metavar="N", help="(default: twice the ranks)")
    add(
        "--chunks",
        type=values.count,
        metavar="N",
        help="stages on each rank (default: 2 for interleaved and in a V, otherwise 1)",
    )
    add(
        "--group-size",
        type=values.count,
        metavar="N",
        help="microbatches that a chunk runs in a row (default: the ranks)",
    )
    add("--placement", choices=["loop", "v"], help="how the chunks lie on the ranks")
    add(
        "--memory-limit",
        type=_amounts,
        metavar="X",
        help="for auto: one for all ranks, or one for each (default: what 1f1b needs)",
    )

    add = parser.add_argument_group(
        "what a microbatch costs",
        "One number for a rank's whole share, or one for each stage, joined by commas.",
    ).add_argument
    for name, meaning in COSTS.items():
        add(f"--{name.replace('_', '-')}", type=_amounts, metavar="X", help=meaning)

    add = parser.add_argument_group("how to draw it").add_argument
    add("--svg", type=Path, metavar="FILE", help="write a picture there; - for standard output")
    add(
        "--width",
        type=values.count,
        metavar="N",
        help="in columns (default: the terminal's), or in pixels with --svg (default: 900)",
    )
    add("--color", choices=["auto", "always", "never"], help="(default: in a terminal)")


def _name(text: str) -> str:
    if text not in NAMES:
        hint = suggestion(text.lower(), NAMES) or " For a file of your own, use --file."
        raise argparse.ArgumentTypeError(f"{text!r} must be one of {', '.join(NAMES)}.{hint}")
    return text


def _amounts(text: str) -> float | list[float]:
    try:
        numbers = [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} must be a number, or several joined by commas"
        ) from None
    return numbers if len(numbers) > 1 else numbers[0]
