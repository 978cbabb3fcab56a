"""One file from `torch.save`: a Lightning `.ckpt`, a state dict, or a dict of several.

A tensor's key is its path through the dicts, joined by dots. In a Lightning checkpoint, weights
have their own names, and scalars and all outside the optimizers stay in the common part.
"""

from pathlib import Path
from typing import Any

from megapar.checkpoint._format import Format, Source
from megapar.checkpoint.formats import archive, files
from megapar.checkpoint.formats.archive import StoredTensor
from megapar.checkpoint.formats.framed import Entry, FramedSource, Located, one_chunk
from megapar.errors import CheckpointError

NAME = "ckpt"

_OLD_MAGIC = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"  # Claimed only to say why it cannot be read.


class Plain(Format):
    name = NAME

    def detect(self, path: Path) -> bool:
        if not path.is_file():
            return False
        with open(path, "rb") as file:
            return file.read(len(_OLD_MAGIC)).startswith((archive.MAGIC, _OLD_MAGIC))

    def manifest(self, path: Path) -> tuple[dict[str, Entry], Any]:
        return contents(path.parent, path.name)

    def open(self, path: Path, manifest: tuple[dict[str, Entry], Any]) -> Source:
        return _PlainSource(path, *manifest)


class _PlainSource(FramedSource):
    def __init__(self, path: Path, entries: dict[str, Entry], rest: Any) -> None:
        super().__init__(NAME, path, path, entries)
        self._rest = rest

    def common(self) -> dict[Any, Any]:
        return self.built(self._rest, self.path.name)


def contents(folder: Path, name: str) -> tuple[dict[str, Entry], Any]:
    """Return the tensors of a file, and the outline of the rest."""
    root = archive.load(folder, files.whole_file(folder, name))
    if not isinstance(root, dict):
        raise CheckpointError(
            f"{name} does not hold a dict. Save a model's state_dict(), not the model itself"
        )
    entries: dict[str, Entry] = {}
    if not isinstance(root.get("state_dict"), dict):
        return entries, _without_tensors(root, "", entries, least_ndim=0)
    rest = root | {"state_dict": _without_tensors(root["state_dict"], "", entries, least_ndim=0)}
    if "optimizer_states" in root:
        states = root["optimizer_states"]
        rest["optimizer_states"] = _without_tensors(states, "optimizer_states.", entries, 1)
    return entries, rest


def _without_tensors(node: Any, prefix: str, entries: dict[str, Entry], least_ndim: int) -> Any:
    if isinstance(node, list):
        return [
            _without_tensors(item, f"{prefix}{i}.", entries, least_ndim)
            for i, item in enumerate(node)
        ]
    if not isinstance(node, dict):
        return node
    rest = type(node)()
    for name, item in node.items():
        key = f"{prefix}{name}"
        if key.endswith("_extra_state") and not isinstance(item, StoredTensor):
            rest[name] = item  # Its module wants it back in one piece.
        elif not isinstance(item, StoredTensor) or len(item.shape) < least_ndim:
            rest[name] = _without_tensors(item, f"{key}.", entries, least_ndim)
        elif key in entries:
            raise CheckpointError(f"two of its tensors have the key {key!r}")
        else:
            located = Located(item.storage, item.skip, item.strides)
            entries[key] = one_chunk(item.dtype, item.shape, located)
    return rest


FORMAT = Plain()
