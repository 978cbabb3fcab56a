"""Units: the modules whose weights are gathered, and whose gradients are reduced, together.

What lies in no unit (embeddings, the head, whatever is tied across units) keeps whole weights and
gradients. It is in use from the first operation of a pass to the last, so freeing it in between
would cost traffic and leave the peak where it is.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import nn

from megapar.placement import Placement, Table
from megapar.sharding.bucket import Bucket
from megapar.sharding.settings import Sharding

_LISTS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


@dataclass(eq=False)
class Unit:
    index: int
    path: str
    module: nn.Module
    chunk: int
    records: list[Placement]
    buckets: list[Bucket] = field(default_factory=list)
    run: object = None  # The same for units whose activations are recomputed together.
    is_held: bool = False  # It has its weights and whole gradients from end to end of a batch.


def find_units(
    model: nn.Module, table: Table, sharding: Sharding, chunk_of: Callable[[str], int | None]
) -> list[Unit]:
    """Return this rank's units. `chunk_of` a path is None unless just one chunk here runs it."""
    paths = dict.fromkeys(default_paths(model) if sharding.units is None else sharding.units)
    members: dict[str, list[Placement]] = {}
    for record in table.parameters():
        homes = {_home(name, paths, sharding.ignored) for name in record.names}
        if len(homes) == 1 and (path := homes.pop()) is not None:
            members.setdefault(path, []).append(record)
    units: list[Unit] = []
    for path, records in members.items():
        if (chunk := chunk_of(path)) is not None:
            units.append(Unit(len(units), path, model.get_submodule(path), chunk, records))
    return units


def default_paths(model: nn.Module) -> list[str]:
    """The members of the model's lists, or if it has none, its layers."""
    return list(_listed(model, "", _size(model))) or list(_layers(model, ""))


def _listed(module: nn.Module, prefix: str, total: int) -> Iterator[str]:
    for name, child in module.named_children():
        inner = list(_listed(child, f"{prefix}{name}.", total))
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        wraps_blocks = len(inner) > 1 and 2 * _size(child) > total and not _has_twin(module, child)
        if isinstance(module, _LISTS) and not (is_container or wraps_blocks):
            yield from [prefix + name] if _size(child) else []
        else:
            yield from inner


def _layers(module: nn.Module, prefix: str) -> Iterator[str]:
    for name, child in module.named_children():
        if any(True for _ in child.parameters(recurse=False)):
            yield prefix + name
        else:
            yield from _layers(child, f"{prefix}{name}.")


def _has_twin(parent: nn.Module, child: nn.Module) -> bool:
    return sum(type(other) is type(child) for other in parent.children()) > 1


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _home(name: str, paths: dict[str, None], ignored: tuple[str, ...]) -> str | None:
    """Return the outermost of `paths` that has the parameter called `name`."""
    parts = name.split(".")
    ancestors = [".".join(parts[:length]) for length in range(1, len(parts))]
    if any(ancestor in ignored for ancestor in ancestors):
        return None
    return next((ancestor for ancestor in ancestors if ancestor in paths), None)
