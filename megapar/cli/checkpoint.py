"""`megapar checkpoint`: inspect and verify are here, and convert is in `conversion`."""

import argparse
import json
import math
import sys
import warnings
from contextlib import closing
from typing import Any

from tqdm import tqdm

from megapar import checkpoint
from megapar.checkpoint._chunks import DTYPES
from megapar.checkpoint._format import Source, Stored
from megapar.checkpoint.formats.framed import FramedSource

__all__ = ["bar", "run", "summary"]

_LOG_INTERVAL_S = 10


def run(args: argparse.Namespace) -> None:
    with warnings.catch_warnings(), closing(checkpoint.open_source(args.path)) as source:
        warnings.showwarning = _show_warning
        if args.action == "inspect":
            _inspect(source, args.json)
        elif args.action == "verify":
            _verify(source)
        else:
            from megapar.cli import conversion  # Only this needs torch from the start.

            conversion.run(source, args)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    tqdm.write(f"megapar checkpoint: warning: {_printable(message)}", sys.stderr)


def _inspect(source: Source, as_json: bool) -> None:
    tensors = {
        key: {
            "dtype": about.dtype,
            "shape": list(about.shape),
            "nbytes": _nbytes(about),
            "chunks": len(source.boxes(key)),
        }
        for key, about in source.tensors.items()
    }
    if as_json:
        listing = {"format": source.format, "tensors": tensors, "objects": sorted(source.objects)}
        print(json.dumps(listing, indent=2))
        return
    print(f"{_printable(source.path)}: {source.format}, {summary(source)}")
    rows = [("key", "dtype", "shape", "size", "chunks")] + [
        (
            _printable(key),
            _printable(t["dtype"]),
            str(t["shape"]),
            _size(t["nbytes"]),
            str(t["chunks"]),
        )
        for key, t in tensors.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, "<<<>>", widths, strict=True)
        print("  ".join(f"{text:{side}{width}}" for text, side, width in cells))
    if source.objects:
        print(f"and {len(source.objects)} objects, which --json lists")


def _verify(source: Source) -> None:
    with bar("verifying", source) as progress:
        checkpoint.verify(source, lambda done, _: progress.update(done - progress.n))
    print(f"{_printable(source.path)}: OK ({source.format}, {summary(source)})")
    if isinstance(source, FramedSource) and source.unchecked:
        print(
            f"{len(source.unchecked)} of its files were saved without checksums. They are whole, "
            "but a changed value in them would go unnoticed."
        )


def bar(action: str, source: Source) -> "tqdm[Any]":
    """Return a bar for the bytes of `source`. In a log file, only long work shows one."""
    pace: dict[str, Any] = {"delay": _LOG_INTERVAL_S, "mininterval": _LOG_INTERVAL_S}
    return tqdm(
        desc=action,
        total=sum(map(_nbytes, source.tensors.values())),
        unit="B",
        unit_scale=True,
        leave=False,
        **({} if sys.stderr.isatty() else pace),
    )


def summary(source: Source) -> str:
    tensors = source.tensors.values()
    return f"{len(tensors)} tensors, {_size(sum(map(_nbytes, tensors)))}"


def _nbytes(tensor: Stored) -> int:
    return math.prod(tensor.shape) * DTYPES[tensor.dtype].itemsize if tensor.dtype in DTYPES else 0


def _size(nbytes: Any) -> str:
    return f"{nbytes} B" if nbytes < 1000 else tqdm.format_sizeof(nbytes, "B")


def _printable(value: object) -> str:
    """A key comes from a file, so it must not reach the terminal as an escape sequence."""
    text = str(value)
    return text if text.isprintable() else ascii(text)
