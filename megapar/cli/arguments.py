"""The grammar of the command line. Each command is run by the module of its name."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from megapar.errors import suggestion

__all__ = ["parse"]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="megapar", description="Megatron-style parallel training on Lightning.")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    about = "Train a byte-level GPT on a text file, then print a sample. Run again, it resumes."
    _add_train(commands.add_parser("train", help="train a GPT on a text file", description=about))

    args, unknown = parser.parse_known_args(argv)
    if unknown:
        flags = [f"--{name.replace('_', '-')}" for name in vars(args) if name != "command"]
        hint = suggestion(unknown[0].partition("=")[0], flags)
        commands.choices[args.command].error(f"unknown argument {unknown[0]!r}.{hint}")
    return args


def _add_train(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to train").add_argument
    add("--data", type=Path, metavar="FILE", help="text (default: Python's own documentation)")
    add(
        "--config",
        type=Path,
        metavar="FILE",
        help="GPTConfig's fields in YAML or JSON, or a Hugging Face config.json "
        "(default: a tiny Llama)",
    )
    add("--seq-length", type=_count, metavar="N", help="bytes in a sequence (default: the model's)")
    add("--steps", type=_count, default=500, metavar="N", help="steps in all (default: 500)")
    add(
        "--batch-size",
        type=_count,
        default=24,
        metavar="N",
        help="sequences in a step, over all ranks (default: 24)",
    )
    add("--lr", type=_rate, default=2e-3, metavar="X", help="learning rate (default: 0.002)")
    add("--seed", type=_seed, default=0, metavar="N", help="for all randomness (default: 0)")

    add = parser.add_argument_group("how to split it").add_argument
    add(
        "--devices",
        type=_count,
        metavar="N",
        help="ranks on this host (default: every GPU, or on the CPU --tp times --pp)",
    )
    add("--tp", type=_count, default=1, metavar="N", help="tensor-parallel size (default: 1)")
    add("--pp", type=_count, default=1, metavar="N", help="pipeline stages (default: 1)")
    add(
        "--micro-batch-size",
        type=_count,
        metavar="N",
        help="sequences in a pass (default: a replica's share, split only to fill a pipeline)",
    )
    add(
        "--accelerator",
        choices=["auto", "cpu", "gpu"],
        default="auto",
        help="(default: GPUs, if there are any)",
    )

    add = parser.add_argument_group("what comes out").add_argument
    add(
        "--out",
        type=Path,
        default=Path("runs/train"),
        metavar="DIR",
        help="for logs and checkpoints (default: runs/train)",
    )
    add(
        "--save-every",
        type=_count,
        default=100,
        metavar="N",
        help="steps between checkpoints and validations (default: 100)",
    )
    add("--prompt", type=_text, default="The ", metavar="TEXT", help="how the sample begins")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number of at least 1")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number from 0 to {2**32 - 1}")
    return int(text)


def _rate(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} must be a number above 0")


def _text(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return text
