"""A PyTorch Distributed Checkpoint, as torch or Megatron writes it.

Each chunk is one `torch.save`, and a rank's files are runs of them. Megatron adds a marker and a
common part, and wraps each object in a list. What is written here is Megatron's kind.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from megapar.checkpoint._chunks import row_major, write_files
from megapar.checkpoint._format import Dims, LazyTensor, Share, Source, Stored
from megapar.checkpoint._native import deal
from megapar.checkpoint.formats import archive, dcp_metadata, files, megatron_folder
from megapar.checkpoint.formats.archive import StoredTensor
from megapar.checkpoint.formats.dcp_metadata import Blob, Listing, Nesting
from megapar.checkpoint.formats.files import Span
from megapar.checkpoint.formats.framed import FramedSource, Located
from megapar.checkpoint.formats.megatron_folder import COMMON, MARKER
from megapar.errors import CheckpointError

_COMMON_OBJECT = "common_state/shard_0_1"  # In place of common.pt, since Megatron 0.19.
_OBJECT_MARK = "/shard_"


class _Report(NamedTuple):
    whole: dict[str, Stored]
    chunks: list[tuple[str, Dims, Dims, Span]]
    objects: dict[str, Span]


class TorchDist(megatron_folder.MegatronFormat):
    name = "torch_dist"

    def detect(self, path: Path) -> bool:
        folder = megatron_folder.home(path)
        return (folder / dcp_metadata.FILE).is_file() or megatron_folder.backend(
            folder
        ) == self.name

    def manifest(self, path: Path) -> Listing:
        folder = megatron_folder.home(path)
        marked = (folder / MARKER).exists()
        marker = megatron_folder.check_marker(folder, TorchDist.name) if marked else {}
        listing = dcp_metadata.read(folder)
        if "common_backend" in marker and _COMMON_OBJECT not in listing.values:
            files.size_of(folder, COMMON)
        return listing

    def open(self, path: Path, manifest: Listing) -> Source:
        return _Source(self.name, path, manifest)

    def write(self, folder: Path, share: Share, plan: Any) -> _Report:
        report = _Report(dict(share.whole), [], {})
        parts: dict[str, Iterable[Any]] = {}
        for i, tensors in enumerate(deal(share.tensors, share.writers)):
            name, objects = f"__{share.rank}_{i}.distcp", {} if i else share.objects
            if tensors or objects:
                parts[name] = _blobs(name, tensors, objects, report)
        if share.common is not None:
            parts[COMMON] = megatron_folder.pickled(share.common)
        write_files(folder, parts, threads=share.writers)
        return report

    def finish(self, folder: Path, reports: list[_Report]) -> None:
        tensors = {key: about for report in reports for key, about in report.whole.items()}
        objects = {name: span for report in reports for name, span in report.objects.items()}
        chunks = defaultdict(list)
        for report in reports:
            for key, offset, shape, span in report.chunks:
                chunks[key].append((offset, shape, span))
        nestings = {key: self.nesting(key) for key in tensors} | {name: (name,) for name in objects}
        names = {key: ".".join(map(str, nestings[key])) for key in nestings}
        if len(set(names.values())) < len(tensors) + len(objects):
            raise CheckpointError(f"two of its keys would have the same name in {self.name}")
        metadata = dcp_metadata.dump(
            {names[key]: about for key, about in tensors.items()},
            {names[key]: chunks[key] for key in tensors},
            objects,
            {names[key]: nesting for key, nesting in nestings.items()},
        )
        write_files(folder, {dcp_metadata.FILE: [metadata], **self.markers()})

    def nesting(self, key: str) -> Nesting:
        """Return where torch's loader finds the tensor `key` in its state dict."""
        return (key,)

    def markers(self) -> dict[str, list[bytes]]:
        return {MARKER: [megatron_folder.marker(self.name)]}


class _Source(FramedSource):
    def __init__(self, format: str, path: Path, listing: Listing) -> None:
        anchor = megatron_folder.home(path) / dcp_metadata.FILE
        super().__init__(format, path, anchor, listing.entries)
        self._listing = listing
        self.objects = {name for name in listing.values if _OBJECT_MARK in name} - {_COMMON_OBJECT}
        self._found: dict[Span, Any] = {}

    def find(self, place: Blob, dtype: str, shape: Dims) -> Located:
        if place.span not in self._found:
            self._found[place.span] = archive.load(self.folder, place.span)
        found = self._found[place.span]
        if isinstance(found, StoredTensor) and found.dtype == dtype:
            steps = [step for n, step in zip(found.shape, found.strides, strict=True) if n != 1]
            same = [n for n in found.shape if n != 1] == [n for n in place.shape if n != 1]
            if same and shape == place.shape:
                # Some releases leave Megatron's leading axes of extent 1 out of the blob.
                strides = tuple(0 if n == 1 else steps.pop(0) for n in shape)
                return Located(found.storage, found.skip, strides)
            if same and steps in ([], [1]):  # A box of a flattened tensor.
                return Located(found.storage, found.skip + place.skip, row_major(shape))
        raise CheckpointError(
            f"{place.span.file} does not have the {dtype} tensor of shape {place.shape} "
            f"that {dcp_metadata.FILE} lists at byte {place.span.start}"
        )

    def object(self, name: str) -> Any:
        if name not in self._listing.values:
            return super().object(name)
        value = self.value_at(self._listing.values[name])
        if not isinstance(value, list) or len(value) != 1:
            raise CheckpointError(f"the object {name!r} is not a list of one value")
        return value[0]

    def common(self) -> dict[Any, Any]:
        common: dict[Any, Any] = {}
        if _COMMON_OBJECT in self._listing.values:
            common = megatron_folder.common_of(self.object(_COMMON_OBJECT), _COMMON_OBJECT)
        elif self._listing.is_ours or (self.folder / COMMON).exists():
            span = files.whole_file(self.folder, COMMON)
            common = megatron_folder.common_of(self.value_at(span), COMMON)
        loose = {
            self._listing.nestings[name]: self.value_at(span)
            for name, span in self._listing.values.items()
            if _OBJECT_MARK not in name
        }
        return common | _nested(loose) if loose else common


def _nested(flat: Mapping[Nesting, Any]) -> Any:
    """Undo torch's flattening, in which a number is a position in a list."""
    if () in flat:
        return flat[()]
    groups: dict[str | int, dict[Nesting, Any]] = defaultdict(dict)
    for (first, *rest), value in flat.items():
        groups[first][tuple(rest)] = value
    if all(isinstance(first, int) for first in groups):
        return [_nested(groups[first]) for first in sorted(groups)]
    return {first: _nested(group) for first, group in groups.items()}


def _blobs(
    file: str, tensors: list[LazyTensor], objects: Mapping[str, bytes], report: _Report
) -> Iterator[Any]:
    """Yield the parts of one file, and note in `report` where each blob went."""
    from megapar.checkpoint.formats.archive_writer import Streamed, dump

    end = 0

    def placed(parts: Iterable[Any]) -> Any:
        nonlocal end
        start = end
        for part in parts:
            end += len(part)
            yield part
        return Span(file, start, end - start)

    for name, encoded in objects.items():
        report.objects[name] = yield from placed(megatron_folder.pickled(encoded, in_list=True))
    for tensor in tensors:
        streamed = Streamed(tensor.dtype, tensor.shape, lambda t=tensor: [t.fetch()])  # type: ignore[misc]
        span = yield from placed(dump(streamed))
        report.chunks.append((tensor.key, tensor.offset, tensor.shape, span))


FORMAT = TorchDist()
