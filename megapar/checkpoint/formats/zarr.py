"""Megatron's use of zarr version 2: a folder for each tensor, and a raw file for each grid cell.

Zarr has no checksums. Those written here are in the attributes of the root group.
"""

import itertools
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from megapar.checkpoint import _context
from megapar.checkpoint._chunks import DTYPES, row_major, write_files
from megapar.checkpoint._errors import explained
from megapar.checkpoint._format import Dims, Share, Source, Stored
from megapar.checkpoint.formats import files, megatron_folder, zarr_cells
from megapar.checkpoint.formats.files import Span
from megapar.checkpoint.formats.framed import Entry, FramedSource, Located
from megapar.checkpoint.formats.megatron_folder import COMMON, MARKER
from megapar.errors import CheckpointError

NAME = "zarr"

_ARRAY, _GROUP, _ATTRIBUTES = ".zarray", ".zgroup", ".zattrs"
_CHECKSUMS = "megapar.crc32"
# Megatron calls bfloat16 by name, and so are the other dtypes that NumPy lacks.
_CODES = {
    name: dtype.str if dtype.type.__module__ == "numpy" else name for name, dtype in DTYPES.items()
}
_DTYPES = {code: name for name, code in _CODES.items()}
_OBJECT = re.compile(r"([^/]+)/shard_[\d.]*_[\d.]*")


class _Listing(NamedTuple):
    entries: dict[str, Entry]
    objects: list[str]


class Zarr(megatron_folder.MegatronFormat):
    name = NAME

    def detect(self, path: Path) -> bool:
        folder = megatron_folder.home(path)
        if megatron_folder.backend(folder) == NAME:
            return True
        # One whose marker is damaged is claimed, so that the error names that file.
        return (folder / MARKER).exists() and any(folder.glob(f"*/{_ARRAY}"))

    def manifest(self, path: Path) -> _Listing:
        folder = megatron_folder.home(path)
        megatron_folder.check_marker(folder, NAME)
        checksums = _checksums(folder)
        for name in (COMMON, *checksums):
            files.size_of(folder, name)
        listing = _Listing({}, [])
        for child in sorted(filter(Path.is_dir, folder.iterdir())):
            objects = [f"{child.name}/{file.stem}" for file in sorted(child.glob("shard_*.pt"))]
            listing.objects.extend(objects)
            if (child / _ARRAY).exists() or not (objects or child.name == _context.FOLDER):
                listing.entries[child.name] = _entry(folder, child.name, checksums)
        return listing

    def open(self, path: Path, manifest: _Listing) -> Source:
        return _Source(path, manifest)

    def describe(self, share: Share) -> tuple[dict[str, Stored], dict[str, Dims]]:
        for name in share.objects:
            _check_name(found[1] if (found := _OBJECT.fullmatch(name)) else name)
        for key in share.whole:
            _check_name(key)
        by_size = sorted(share.tensors, key=lambda tensor: math.prod(tensor.shape))
        return dict(share.whole), {tensor.key: tensor.shape for tensor in by_size}

    def plan(self, folder: Path, descriptions: list[Any]) -> dict[str, tuple[Stored, Dims]]:
        """A cell has the shape of the largest piece: an even split then has a file for each."""
        tensors: dict[str, Stored] = {}
        pieces = defaultdict(list)
        for whole, largest in descriptions:
            tensors |= whole
            for key, shape in largest.items():
                pieces[key].append(shape)
        return {
            key: (about, max(pieces[key], key=math.prod, default=(1,) * len(about.shape)))
            for key, about in tensors.items()
        }

    def write(self, folder: Path, share: Share, plan: Any) -> list[tuple[str, int]]:
        checksums = zarr_cells.write(folder, share, {key: plan[key][1] for key in plan})
        parts: dict[str, Any] = {
            f"{name}.pt": megatron_folder.pickled(data) for name, data in share.objects.items()
        }
        checksums += [(name, -1) for name in parts]
        if share.common is not None:
            arrays = {f"{key}/{_ARRAY}": _array(*about) for key, about in plan.items()}
            checksums += [(name, zlib.crc32(data)) for name, data in arrays.items()]
            parts |= {name: [data] for name, data in arrays.items()}
            parts[COMMON] = megatron_folder.pickled(share.common)
        write_files(folder, parts, threads=share.writers)
        return checksums

    def finish(self, folder: Path, reports: list[list[tuple[str, int]]]) -> None:
        checksums: dict[str, int] = defaultdict(int)
        for name, share in itertools.chain.from_iterable(reports):
            checksums[name] ^= share
        # An object's file has checksums of its own, and is listed only so that it is missed.
        listed = {name: None if value < 0 else value for name, value in sorted(checksums.items())}
        write_files(
            folder,
            {
                _GROUP: [files.json_bytes({"zarr_format": 2})],
                _ATTRIBUTES: [files.json_bytes({_CHECKSUMS: listed})],
                MARKER: [megatron_folder.marker(NAME)],
            },
        )


class _Source(FramedSource):
    def __init__(self, path: Path, listing: _Listing) -> None:
        super().__init__(NAME, path, megatron_folder.home(path) / MARKER, listing.entries)
        self.objects = set(listing.objects)

    def common(self) -> dict[Any, Any]:
        return megatron_folder.common_of(self._value(COMMON), COMMON)

    def object(self, name: str) -> Any:
        return self._value(f"{name}.pt") if name in self.objects else super().object(name)

    def _value(self, file: str) -> Any:
        return self.value_at(files.whole_file(self.folder, file))


def _check_name(key: str) -> None:
    if "/" in key or "\\" in key or key.startswith(".") or key in (COMMON, MARKER):
        raise CheckpointError(
            f"the key {key!r} cannot be a folder's name, as zarr needs. Rename it, or use "
            "another format"
        )


def _checksums(folder: Path) -> dict[str, int | None]:
    if not (folder / _ATTRIBUTES).exists():
        return {}
    return dict(files.read_json(folder, _ATTRIBUTES).get(_CHECKSUMS, {}))


def _array(about: Stored, cell: Dims) -> bytes:
    fields = {"zarr_format": 2, "shape": about.shape, "chunks": cell, "dtype": _CODES[about.dtype]}
    raw = {"order": "C", "compressor": None, "filters": None, "fill_value": None}
    return files.json_bytes(fields | raw)


def _entry(folder: Path, key: str, checksums: Mapping[str, int | None]) -> Entry:
    name = f"{key}/{_ARRAY}"
    fields = files.read_json(folder, name, checksums.get(name))
    with explained(name):
        for field, wanted in {"zarr_format": 2, "compressor": None, "filters": None}.items():
            if (fields[field] or None) != wanted:
                raise CheckpointError(f"{field}={fields[field]!r:.60} is not supported")
        if fields["dtype"] not in _DTYPES:
            raise CheckpointError(f"dtype={fields['dtype']!r:.60} is not supported")
        dtype, separator = _DTYPES[fields["dtype"]], fields.get("dimension_separator") or "."
        shape, cell = files.dims(fields["shape"]), files.dims(fields["chunks"])
        strides = {"C": row_major(cell), "F": row_major(cell[::-1])[::-1]}[fields["order"]]
        grid = [-(-whole // size) for whole, size in zip(shape, cell, strict=True)]
    chunks = []
    for index in _cells(grid):
        file = zarr_cells.file_name(key, index, separator)
        span = Span(file, 0, math.prod(cell) * DTYPES[dtype].itemsize, checksums.get(file))
        if (size := files.size_of(folder, file)) != span.nbytes:
            raise CheckpointError(f"{file} has {size} bytes, but {name} calls for {span.nbytes}")
        chunks.append((*zarr_cells.box(index, cell, shape), Located(span, 0, strides)))
    return Entry(dtype, shape, chunks)


def _cells(grid: list[int]) -> Iterator[Dims]:
    """Yield each index lazily: a damaged shape then ends at the first file that is missing."""
    strides = row_major(tuple(grid))
    for flat in range(math.prod(grid)):
        yield tuple(flat // stride % count for stride, count in zip(strides, grid, strict=True))


FORMAT = Zarr()
