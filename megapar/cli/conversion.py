"""`megapar checkpoint convert`: what goes into each kind of destination."""

import argparse
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megapar.checkpoint import _folder
from megapar.checkpoint._errors import explained
from megapar.checkpoint._format import Source
from megapar.checkpoint.formats.convert import Converter
from megapar.checkpoint.formats.trainer import Run
from megapar.checkpoint.formats.views import GPT_CONFIG, TRANSFORMERS
from megapar.cli.checkpoint import bar, summary
from megapar.errors import ConfigError

if TYPE_CHECKING:
    from megapar.llm import GPTConfig

__all__ = ["run"]

_SHARD_NBYTES = 5 * 10**9


def run(source: Source, args: argparse.Namespace) -> None:
    if args.max_shard_size is not None and args.to != "hf":
        raise ConfigError(f"--max-shard-size applies to --to hf, not to --to {args.to}.")
    path = _destination(source, args.destination, args.overwrite)
    if args.config is None:
        with explained(f"Cannot read {source.path}"):
            saved = Run(source, source.common())
    else:
        # The GPT brings in Lightning, which takes seconds.
        from megapar.cli.config_file import read_config
        from megapar.llm import foreign

        weights, config = foreign.completed(source, read_config(args.config))
        saved = Run(weights, {GPT_CONFIG: config.plain_fields()})
    source, write = _planned(saved, path, args)
    with bar("converting", source) as progress:
        write(Converter(source, progress.update))
    print(f"Wrote {args.destination} ({args.to}, {summary(source)})")


def _destination(source: Source, text: str, overwrite: bool) -> Path:
    with explained(f"Cannot write {text}"):
        path = _folder.local_path(text)
    if source.path.resolve().is_relative_to(path.resolve()):
        raise ConfigError(f"{text} is, or holds, the checkpoint to convert. Choose another path.")
    if path.resolve().is_relative_to(source.path.resolve()):
        raise ConfigError(f"{text} is inside the checkpoint to convert. Choose another path.")
    is_free = not os.path.lexists(path) or (path.is_dir() and not any(path.iterdir()))
    if not (is_free or overwrite):
        raise ConfigError(f"{text} exists. Choose another path, or pass --overwrite.")
    return path


def _planned(
    saved: Run, path: Path, args: argparse.Namespace
) -> tuple[Source, Callable[[Converter], None]]:
    """Return the tensors to write, and the call that writes them."""
    if args.to == "hf":
        weights, config = _for_transformers(saved)
        shard_nbytes = args.max_shard_size or _SHARD_NBYTES
        return weights, lambda converter: converter.to_hf(path, config, shard_nbytes)
    if args.to == "ckpt":
        return saved.source, lambda converter: converter.to_ckpt(path, _plain(saved, converter))
    return saved.source, lambda converter: converter.to_sharded(path, args.to, saved.common)


def _for_transformers(saved: Run) -> tuple[Source, dict[str, Any] | None]:
    why = "The checkpoint does not say what model it is for. For a GPT, pass --config."
    if GPT_CONFIG in saved.entries:
        from megapar.llm import foreign

        try:
            return foreign.exported(saved.weights(), _gpt_config(saved))
        except ConfigError as error:
            why = str(error)
    elif TRANSFORMERS in saved.entries:
        prefix = saved.entries[TRANSFORMERS]["prefix"]
        outside = [name for name in saved.keys if not name.startswith(prefix)]
        _warn_of(outside, "are outside the transformers model")
        return saved.weights(prefix), saved.entries[TRANSFORMERS]["config"]
    warnings.warn(f"The weights keep their names, and get no config.json. {why}", stacklevel=1)
    return saved.weights(), None


def _gpt_config(saved: Run) -> "GPTConfig":
    from megapar.llm import GPTConfig

    known = {field.name for field in dataclasses.fields(GPTConfig)}
    if unknown := saved.entries[GPT_CONFIG].keys() - known:
        raise ConfigError(f"Its GPT has settings from a later release: {sorted(unknown)}.")
    return GPTConfig(**saved.entries[GPT_CONFIG])


def _plain(saved: Run, converter: Converter) -> dict[str, Any]:
    used = set()

    def tensor(key: str) -> Any:
        used.add(key)
        return converter.streamed(key)

    contents = saved.plain(tensor)
    if GPT_CONFIG in contents:  # GPTModel.load_from_checkpoint then needs no arguments.
        contents.setdefault("hyper_parameters", {"config": contents[GPT_CONFIG]})
    unused = [key for key in saved.source.tensors if key not in used]
    _warn_of([*unused, *sorted(saved.source.objects)], "have no place in a plain checkpoint")
    return contents


def _warn_of(left_out: Iterable[str], why: str) -> None:
    if keys := list(left_out):
        message = f"{len(keys)} entries, such as {keys[0]!r}, {why} and are left out."
        warnings.warn(message, stacklevel=1)
