"""`.metadata`: the pickle in which a PyTorch Distributed Checkpoint lists its chunks."""

import math
import pickle
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from megapar._core import shard as _shard
from megapar.checkpoint._errors import explained
from megapar.checkpoint._format import Dims, Stored
from megapar.checkpoint.formats import archive, files, pickles
from megapar.checkpoint.formats.files import Span
from megapar.checkpoint.formats.framed import Entry
from megapar.checkpoint.formats.pickles import Instance
from megapar.errors import CheckpointError

FILE = ".metadata"

# The pickle has no checksum, and unpicklers stop at its end. So ours is followed by this and one.
_TRAILER = b"megapar.crc32 "
_TRAILER_NBYTES = len(_TRAILER) + 8
_TRUE_SHAPE = "nd_reformulated_orig_global_shape"

Nesting: TypeAlias = tuple[str | int, ...]


class Blob(NamedTuple):
    """One `torch.save` of a tensor of `shape`, in which a chunk starts at element `skip`."""

    span: Span
    shape: Dims
    skip: int = 0


_Chunk: TypeAlias = tuple[Dims, Dims, Blob]


@dataclass
class Listing:
    entries: dict[str, Entry] = field(default_factory=dict)
    values: dict[str, Span] = field(default_factory=dict)  # What is not a tensor.
    nestings: dict[str, Nesting] = field(default_factory=dict)  # Of values, in the saved dict.
    is_ours: bool = False


def read(folder: Path) -> Listing:
    data = files.read(folder, files.whole_file(folder, FILE))
    with explained(FILE):
        listing = Listing(is_ours=data[-_TRAILER_NBYTES:].startswith(_TRAILER))
        if listing.is_ours and data != _sealed(data[:-_TRAILER_NBYTES]):
            raise CheckpointError("it does not match its checksum, so the file is damaged")
        fields = _fields(pickles.load(data, {"torch.Size": files.dims}))
        if str(version := fields.get("version") or "1.").partition(".")[0] != "1":
            raise CheckpointError(f"its version is {version!r:.20}, but only 1 can be read")
        spans = dict(map(_span, fields["storage_data"].items()))
        for key, about in fields["state_dict_metadata"].items():
            with explained(f"{key!r:.200}"):
                _add(listing, key, about, spans, fields)
    ends: dict[str, int] = {}
    for span in spans.values():
        ends[span.file] = max(ends.get(span.file, 0), span.start + span.nbytes)
    for name, end in ends.items():
        files.require(folder, Span(name, 0, end))
    return listing


def _fields(instance: Any) -> dict[str, Any]:
    if not isinstance(instance, Instance) or not isinstance(instance.state, dict):
        raise CheckpointError(f"it has {instance!r:.80} in place of one of torch's records")
    return instance.state


def _span(item: tuple[Any, Any]) -> tuple[tuple[str, Dims | None], Span]:
    index, where = map(_fields, item)
    if how := where.get("transform_descriptors"):
        raise CheckpointError(f"its chunks are encoded with {how!r:.80}, which is not supported")
    span = Span(where["relative_path"], files.count(where["offset"]), files.count(where["length"]))
    return (index["fqn"], index.get("offset")), span


def _add(
    listing: Listing, key: str, about: Instance, spans: Mapping[Any, Span], fields: dict[str, Any]
) -> None:
    def span_at(offset: Dims | None) -> Span:
        if (key, offset) not in spans:
            raise CheckpointError("no file is listed for a part of it")
        return spans[key, offset]

    if not isinstance(key, str):
        raise CheckpointError("it is not a string")
    if about.kind.dotted.endswith(".BytesStorageMetadata"):
        nesting = (fields.get("planner_data") or {}).get(key, (key,))
        listing.values[key], listing.nestings[key] = span_at(None), tuple(nesting)
        return
    tensor, chunks = _fields(about), []
    # Before torch 2.3, the properties were pickled by name.
    properties = tensor["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    for chunk in map(_fields, tensor["chunks"]):
        offset, extent = files.dims(chunk["offsets"]), files.dims(chunk["sizes"])
        if all(extent):
            chunks.append((offset, extent, Blob(span_at(offset), extent)))
    shape = files.dims(tensor["size"])
    true_shape = (fields.get("mcore_data") or {}).get(key, {}).get(_TRUE_SHAPE)
    if true_shape is not None and len(true_shape) + 1 == len(shape):
        grid, shape = shape[:-1], files.dims(true_shape)
        chunks = [box for chunk in chunks for box in _unflattened(chunk, grid, shape)]
    listing.entries[key] = Entry(archive.dtype_named(dtype), shape, chunks)


def _unflattened(chunk: _Chunk, grid: Dims, shape: Dims) -> Iterator[_Chunk]:
    """Megatron's optimizer stores a run of a flattened grid cell. Yield the boxes that it is."""
    (*cell, start), (*_, length), blob = chunk
    cell_shape = [whole // cells for whole, cells in zip(shape, grid, strict=True)]
    skip = 0
    for offset, extent in _shard.flat_boxes(cell_shape, start, start + length):
        offset = offset + np.multiply(cell, cell_shape)
        yield tuple(offset.tolist()), tuple(extent.tolist()), blob._replace(skip=skip)
        skip += math.prod(extent.tolist())


def dump(
    tensors: Mapping[str, Stored],
    chunks: Mapping[str, list[tuple[Dims, Dims, Span]]],
    values: Mapping[str, Span],
    nestings: Mapping[str, Nesting],
) -> bytes:
    """Return the file, made of the installed torch's own records."""
    import torch
    from torch.distributed.checkpoint import filesystem
    from torch.distributed.checkpoint import metadata as records

    # Its name is private, but every such file has it, so it cannot change.
    where = filesystem._StorageInfo
    listed: dict[str, Any] = dict.fromkeys(values, records.BytesStorageMetadata())
    places = {records.MetadataIndex(key): where(*span[:3]) for key, span in values.items()}
    for key, (dtype, shape) in tensors.items():
        boxes: list[Any] = []
        for offset, extent, span in chunks[key]:
            places[records.MetadataIndex(key, offset, len(boxes))] = where(*span[:3])
            boxes.append(records.ChunkStorageMetadata(torch.Size(offset), torch.Size(extent)))
        properties = records.TensorProperties(getattr(torch, dtype))
        listed[key] = records.TensorStorageMetadata(properties, torch.Size(shape), boxes)
    metadata = records.Metadata(listed, dict(nestings), places, records.StorageMeta(), "1.0.0")
    return _sealed(pickle.dumps(metadata, protocol=4))


def _sealed(data: bytes) -> bytes:
    return data + _TRAILER + b"%08x" % zlib.crc32(data)
