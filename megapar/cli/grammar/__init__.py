"""The command line. A command has its arguments here and its work in `cli`, under its own name."""

import argparse
import importlib
import pkgutil
from collections.abc import Sequence
from typing import NoReturn

from megapar.errors import suggestion

__all__ = ["parse"]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="megapar", description="Megatron-style parallel training on Lightning.")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name in (found.name for found in pkgutil.iter_modules(__path__) if found.name != "values"):
        command = importlib.import_module(f"{__name__}.{name}")
        command.add_arguments(
            commands.add_parser(name, help=command.HELP, description=command.ABOUT)
        )

    args, unknown = parser.parse_known_args(argv)
    if unknown:
        flags = [f"--{name.replace('_', '-')}" for name in vars(args) if name != "command"]
        hint = suggestion(unknown[0].partition("=")[0], flags)
        commands.choices[args.command].error(f"unknown argument {unknown[0]!r}.{hint}")
    return args


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")
