"""What Megatron's formats share: where the folder is, its marker, and its common part."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megapar.checkpoint._format import Format
from megapar.checkpoint.formats import files
from megapar.errors import CheckpointError

MARKER = "metadata.json"
COMMON = "common.pt"

# NeMo 2 and NeMo 1 put the weights beside the model's configuration and tokenizer.
_HOMES = ("weights", "model_weights")


def home(path: Path) -> Path:
    """Return the folder that has the weights of the checkpoint at `path`."""
    return next((path / name for name in _HOMES if (path / name / MARKER).exists()), path)


def backend(folder: Path) -> str | None:
    """Return the format that the marker names, if there is one."""
    try:
        return files.read_json(folder, MARKER).get("sharded_backend")
    except (CheckpointError, OSError):
        return None


def check_marker(folder: Path, name: str) -> dict[str, Any]:
    fields = files.read_json(folder, MARKER)
    known = {
        "sharded_backend": name,
        "sharded_backend_version": 1,
        "common_backend": "torch",
        "common_backend_version": 1,
    }
    for field, value in fields.items():
        if field in known and value != known[field]:
            raise CheckpointError(
                f"{MARKER} has {field}={value!r:.40}, but only {known[field]!r} can be read. "
                "The file is damaged, or from a later release"
            )
    return fields


def marker(name: str) -> bytes:
    fields = {"sharded_backend": name, "sharded_backend_version": 1}
    return files.json_bytes(fields | {"common_backend": "torch", "common_backend_version": 1})


def common_of(value: Any, file: str) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise CheckpointError(f"{file} does not hold a dict")
    return value


class MegatronFormat(Format):
    def is_disposable(self, path: Path) -> bool:
        """Any folder may have a `weights` in it. NeMo's has little else."""
        return home(path) == path or {each.name for each in path.iterdir()} <= {
            "weights",
            "context",
        }

    def encode(self, value: Any, name: str) -> bytes:
        """Take the same values as the native format, so that all that is saved can be read."""
        from megapar.checkpoint import _values

        return bytes(_values.encode(value, name))


def pickled(encoded: bytes, *, in_list: bool = False) -> Iterator[Any]:
    """Yield the parts of the `torch.save` of a value that `MegatronFormat` encoded."""
    from megapar.checkpoint import _values
    from megapar.checkpoint.formats import archive_writer

    value = _values.decode(encoded)
    return archive_writer.dump([value] if in_list else value)
