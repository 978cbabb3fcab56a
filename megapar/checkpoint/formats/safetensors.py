"""Safetensors: one file, or a Hugging Face folder of one or several.

The format has no checksums. Those written here are a string in its `__metadata__`.
"""

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megapar.checkpoint._chunks import DTYPES, row_major
from megapar.checkpoint._errors import explained
from megapar.checkpoint._format import Format, Source
from megapar.checkpoint.formats import files, plain
from megapar.checkpoint.formats.files import Span
from megapar.checkpoint.formats.framed import Entry, FramedSource, Located, one_chunk
from megapar.checkpoint.formats.views import TRANSFORMERS
from megapar.errors import CheckpointError

if TYPE_CHECKING:
    from megapar.checkpoint.formats.archive_writer import Streamed

NAME = "hf"
CONFIG = "config.json"

_WEIGHTS = "model.safetensors"
_INDEX = ".index.json"
# What a folder may hold, in transformers' order of preference.
_ENTRANCES = (_WEIGHTS, _WEIGHTS + _INDEX, "pytorch_model.bin", "pytorch_model.bin" + _INDEX)

_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_METADATA = "__metadata__"
# Then come the checksums of the rest of the header and of each tensor. A tool that changes the
# weights may keep this note, but it writes JSON without spaces, and the note is then ignored.
_OPENING = b'{"__metadata__": {"format": "pt", "megapar.crc32": "'
_MAX_HEADER_NBYTES = 100_000_000  # The format's own limit.


class HuggingFace(Format):
    name = NAME

    def is_disposable(self, path: Path) -> bool:
        return False  # A model's folder also holds its tokenizer, and often more.

    def detect(self, path: Path) -> bool:
        if path.is_dir():
            return any((path / name).exists() for name in _ENTRANCES)
        if not path.is_file():
            return False
        with open(path, "rb") as file:
            return path.suffix == ".safetensors" or file.read(9)[4:] == b"\0\0\0\0{"

    def manifest(self, path: Path) -> dict[str, Entry]:
        file = _entrance(path)
        return (_indexed if file.name.endswith(_INDEX) else _entries)(file.parent, file.name)

    def open(self, path: Path, manifest: dict[str, Entry]) -> Source:
        return _Source(NAME, path, _entrance(path), manifest)


class _Source(FramedSource):
    def common(self) -> dict[Any, Any]:
        """Return the model's config as our own checkpoints have it, so that conversions keep it."""
        if not (self.path / CONFIG).exists():
            return {}
        return {TRANSFORMERS: {"prefix": "", "config": files.read_json(self.path, CONFIG)}}


def _entrance(path: Path) -> Path:
    return next((path / name for name in _ENTRANCES if (path / name).exists()), path)


def _indexed(folder: Path, index: str) -> dict[str, Entry]:
    homes = files.read_json(folder, index).get("weight_map")
    if not isinstance(homes, dict):
        raise CheckpointError(f"{index} lacks its weight_map")
    shards = {name: _entries(folder, name) for name in dict.fromkeys(homes.values())}
    for key, name in homes.items():
        if key not in shards[name]:
            raise CheckpointError(f"{index} places {key!r} in {name}, which does not have it")
    return {key: shards[name][key] for key, name in homes.items()}


def _entries(folder: Path, name: str) -> dict[str, Entry]:
    whole = files.whole_file(folder, name)
    if name.endswith(".bin"):
        return plain.contents(folder, name)[0]
    header_nbytes = int.from_bytes(files.read(folder, Span(name, 0, 8)), "little")
    if header_nbytes > _MAX_HEADER_NBYTES:
        raise CheckpointError(f"{name} is damaged, or not a safetensors file")
    text = files.read(folder, Span(name, 8, header_nbytes))
    with explained(name):
        header = json.loads(text)
        header.pop(_METADATA, None)
        checksums = dict(zip(sorted(header), _checksums(text), strict=False))
        entries, position = {}, 8 + header_nbytes
        for key in sorted(header, key=lambda key: header[key]["data_offsets"]):
            with explained(repr(key)):
                start, stop = files.dims(header[key]["data_offsets"])
                if 8 + header_nbytes + start != position:
                    raise CheckpointError("there is a gap or an overlap before its bytes")
                span = Span(name, position, stop - start, checksums.get(key))
                entries[key] = _entry(header[key], span)
                position += span.nbytes
    files.require(folder, Span(name, 0, position))
    if whole.nbytes > position:
        raise CheckpointError(f"{name} has {whole.nbytes - position} bytes after its last tensor")
    return entries


def _checksums(text: bytes) -> list[int]:
    """Return those of the tensors, sorted by key, if this header is as it was written here."""
    if not text.startswith(_OPENING):
        return []
    own, _, rest = text.removeprefix(_OPENING).partition(b" ")
    if own != b"%08x" % zlib.crc32(rest):
        raise CheckpointError("its header does not match its checksum, so the file is damaged")
    return [int(digits, 16) for digits in rest.partition(b'"')[0].split()]


def _entry(fields: dict[str, Any], span: Span) -> Entry:
    if fields["dtype"] not in _DTYPES:
        raise CheckpointError(f"the dtype {fields['dtype']!r:.40} is not supported")
    dtype, shape = _DTYPES[fields["dtype"]], files.dims(fields["shape"])
    if math.prod(shape) * DTYPES[dtype].itemsize != span.nbytes:
        raise CheckpointError(f"{span.nbytes} bytes are not a {dtype} tensor of shape {shape}")
    return one_chunk(dtype, shape, Located(span, 0, row_major(shape)))


def folder_of(tensors: Mapping[str, "Streamed"], shard_nbytes: int) -> dict[str, Any]:
    """Return the parts of each file. A file exceeds `shard_nbytes` only if one tensor does."""
    shards: list[dict[str, Streamed]] = [{}]
    filled = 0
    for key, tensor in tensors.items():
        if tensor.dtype not in _CODES or key == _METADATA:
            raise CheckpointError(f"safetensors cannot hold {key!r}, of dtype {tensor.dtype}")
        if shards[-1] and filled + tensor.nbytes > shard_nbytes:
            shards, filled = [*shards, {}], 0
        shards[-1][key] = tensor
        filled += tensor.nbytes
    if len(shards) == 1:
        return {_WEIGHTS: file_of(shards[0])}
    named = {
        f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {key: name for name, shard in named.items() for key in shard},
    }
    parts: dict[str, Any] = {name: file_of(shard) for name, shard in named.items()}
    return parts | {_WEIGHTS + _INDEX: [files.json_bytes(index)]}


def file_of(tensors: Mapping[str, "Streamed"]) -> Iterator[Any]:
    """Yield the tensors, then seek back for the header, which has their checksums."""
    header, position = {}, 0
    # Widest elements first, so that each is aligned for tools that map the file.
    for key in sorted(tensors, key=lambda key: -DTYPES[tensors[key].dtype].itemsize):
        tensor = tensors[key]
        offsets = position, position + tensor.nbytes
        header[key] = {
            "dtype": _CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
        position += tensor.nbytes
    checksums = dict.fromkeys(sorted(header), 0)
    yield len(_head(header, checksums))
    for key in header:
        for block in tensors[key].blocks():
            checksums[key] = zlib.crc32(block.data, checksums[key])
            yield block
    yield 0
    yield _head(header, checksums)


def _head(header: Mapping[str, Any], checksums: Mapping[str, int]) -> bytes:
    sums = " ".join(f"{each:08x}" for each in checksums.values())
    members = "".join(f", {json.dumps(key)}: {json.dumps(header[key])}" for key in header)
    rest = f'{sums}"}}{members}}}'.encode()
    rest += b" " * (-(len(_OPENING) + 9 + len(rest)) % 8)
    text = _OPENING + b"%08x " % zlib.crc32(rest) + rest
    return len(text).to_bytes(8, "little") + text


FORMAT = HuggingFace()
