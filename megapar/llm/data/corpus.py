"""Text and JSON Lines into token files. Memory holds the index and a few megabytes of text."""

import functools
import gzip
import json
import os
import re
import secrets
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from megapar.errors import ConfigError, suggestion
from megapar.llm.data import tokenizers
from megapar.llm.data.indexed import IndexedWriter

# Training shuffles and splits sequences, so a long text is stored as many. One ends at the first
# line break after this many characters.
_SEQUENCE_CHARS = 1 << 14
_BATCH_CHARS = 1 << 22
_MAX_RECORD_CHARS = 1 << 27  # A record is held whole. Anything longer has lost its line breaks.
_BOM = "\ufeff"
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json", ".jsonlines")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # Surrogates stand for bytes that did not decode.
_SURROGATE = re.compile("[\ud800-\udfff]")


class Piece(NamedTuple):
    text: str
    ends_document: bool


class Reading(NamedTuple):
    """How to find the documents of a file."""

    format: str | None = None  # "text" or "jsonl". By default the file's name says.
    documents: str = "file"  # In text: "file", "paragraph" or "line".
    key: str = "text"  # In JSON Lines.
    encoding: str = "utf-8"

    def is_json(self, path: Path) -> bool:
        name = path.name.lower().removesuffix(".gz")
        return self.format == "jsonl" or (self.format is None and name.endswith(_JSON_SUFFIXES))


def pieces_of(path: Path, reading: Reading) -> Iterator[Piece]:
    """Yield the documents of a file, which may be compressed with gzip, or be a pipe."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=reading.encoding, errors="surrogateescape") as file:
            if reading.is_json(path):
                lines = _lines(file, path, reading, _MAX_RECORD_CHARS + 1)
                yield from _records(lines, path, reading.key)
            else:
                lines = _lines(file, path, reading, _SEQUENCE_CHARS)
                yield from _passages((line for _, line in lines), reading.documents)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read {path}: {reason}.") from None


def write(pieces: Iterable[Piece], tokenizer: Any, eod: int | None, prefix: str) -> IndexedWriter:
    """Replace the files at `prefix`, once all of `pieces` have been read."""
    ends = ".bin", tokenizers.SIDECAR, ".idx"
    scratch = {end: Path(f"{prefix}{end}.{secrets.token_hex(4)}.part") for end in ends}
    with ExitStack() as cleanup:
        for path in scratch.values():
            cleanup.callback(path.unlink, missing_ok=True)
        with ExitStack() as stack:
            files = {end: stack.enter_context(open(path, "wb")) for end, path in scratch.items()}
            writer = IndexedWriter(files[".bin"], tokenizer.vocab_size)
            for batch in _batches(pieces):
                for piece, ids in zip(batch, _encoded(tokenizer, batch), strict=True):
                    end = [eod] if piece.ends_document and eod is not None else []
                    writer.add(ids + end, piece.ends_document)
            if not writer.tokens:
                raise ConfigError("The input has no text, so nothing was written.")
            writer.write_index(files[".idx"])
            files[tokenizers.SIDECAR].write(json.dumps(tokenizers.describe(tokenizer)).encode())
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
        Path(f"{prefix}.idx").unlink(missing_ok=True)  # So that no index meets another's tokens.
        for suffix, path in scratch.items():
            path.replace(prefix + suffix)
    return writer


def _lines(file: TextIO, path: Path, reading: Reading, limit: int) -> Iterator[tuple[int, str]]:
    """Yield lines with their numbers. One of more than `limit` characters comes in parts."""
    number = 1
    line = file.readline(limit).removeprefix(_BOM)
    while line:
        if _NOT_TEXT.search(line):
            raise ConfigError(
                f"{path}, line {number}: this is not text in {reading.encoding}, or it has a NUL. "
                "If it is in another encoding, such as utf-16 or cp1252, name that with --encoding."
            )
        yield number, line
        number += line.endswith("\n")
        line = file.readline(limit)


def _passages(lines: Iterable[str], unit: str) -> Iterator[Piece]:
    """A file is kept whole. Between paragraphs or lines, the blank ones are dropped."""
    held: list[str] = []
    size, at_start = 0, True
    for line in lines:
        is_blank = at_start and line.isspace() and line.endswith("\n")
        is_new = at_start and (unit == "line" or (unit == "paragraph" and is_blank))
        if held and (is_new or size >= _SEQUENCE_CHARS):
            yield _piece(held, unit, is_new)
            held, size = [], 0
        if unit == "file" or not is_blank:
            held.append(line)
            size += len(line)
        at_start = line.endswith("\n")
    if held:
        yield _piece(held, unit, True)


def _piece(lines: list[str], unit: str, ends_document: bool) -> Piece:
    text = "".join(lines)
    return Piece(
        text.removesuffix("\n") if ends_document and unit != "file" else text, ends_document
    )


def _records(lines: Iterable[tuple[int, str]], path: Path, key: str) -> Iterator[Piece]:
    decoder = json.JSONDecoder(object_pairs_hook=functools.partial(_with_one, key))
    for number, line in lines:
        try:
            text = _text_of(line.removeprefix(_BOM), key, decoder)  # Files may have been joined.
        except ConfigError as error:
            raise ConfigError(f"{path}, line {number}: {error}") from None
        if text:
            yield Piece(text, True)


def _with_one(key: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs) and sum(name == key for name, _ in pairs) > 1:
        raise ConfigError(f"{key!r} is given twice. Remove one.")
    return record


def _text_of(line: str, key: str, decoder: json.JSONDecoder) -> str:
    rule = "JSON Lines has one whole object on each line. For plain text, pass --format text."
    if len(line) >= _MAX_RECORD_CHARS:
        raise ConfigError(f"this is past the limit of {_MAX_RECORD_CHARS:,} characters. {rule}")
    if not line or line.isspace():
        return ""
    try:
        record = decoder.decode(line)
    except ConfigError:
        raise
    except json.JSONDecodeError as error:
        raise ConfigError(f"not JSON at column {error.pos + 1} ({error.msg}). {rule}") from None
    except (ValueError, RecursionError):
        raise ConfigError("a number is too long, or the nesting too deep.") from None
    if not isinstance(record, dict):
        raise ConfigError(f"{line.strip()[:40]!r} is no object. {rule}")
    if key not in record:
        raise ConfigError(
            f"there is no {key!r} among the keys {list(record)[:10]}. Name the one that has the "
            f"text with --key.{suggestion(key, record)}"
        )
    text = record[key]
    if not isinstance(text, str):
        raise ConfigError(f"{key!r} must be a string, but is {json.dumps(text)[:40]}.")
    if found := _SURROGATE.search(text):
        raise ConfigError(f"{key!r} has {found[0]!a}, which is half of a character.")
    return text


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece.text)) >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    yield batch


def _encoded(tokenizer: Any, batch: list[Piece]) -> Iterable[list[int]]:
    texts = [piece.text for piece in batch]
    if isinstance(tokenizer, tokenizers.AutoTokenizer):
        return tokenizer.texts_to_ids(texts)
    return map(tokenizer.text_to_ids, texts)
