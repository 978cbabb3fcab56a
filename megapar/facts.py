"""What all ranks must have alike, in words that compare across processes and name a difference."""

import dataclasses
import enum
import zlib
from collections.abc import Mapping

import numpy as np
import torch

Facts = dict[str, str]

_ABSENT = "absent"
_MOST_CHARACTERS = 200


def facts_of(values: Mapping[str, object]) -> Facts:
    """A dataclass gives a fact for each field. Of any other object, only the type is compared."""
    facts: Facts = {}
    for name, value in values.items():
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = dataclasses.fields(value)
            facts |= facts_of({f"{name}.{f.name}": getattr(value, f.name, None) for f in fields})
        else:
            facts[name] = _words(value)
    return facts


def difference(
    subject: str, first: Facts, own: Facts, rank: int, first_rank: int = 0
) -> str | None:
    """Say in what `own`, which are those of `rank`, first differ from `first`."""
    for name in first | own:
        theirs, ours = first.get(name, _ABSENT), own.get(name, _ABSENT)
        if theirs != ours:
            return (
                f"The ranks disagree on their {subject}: {name} is {theirs[:_MOST_CHARACTERS]} on "
                f"rank {first_rank}, but {ours[:_MOST_CHARACTERS]} on rank {rank}."
            )
    return None


def _words(value: object) -> str:
    if value is None or isinstance(value, int | float | str | range | enum.Enum | torch.dtype):
        return repr(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_words, value))}]"
    if isinstance(value, Mapping):
        return f"{{{', '.join(sorted(f'{_words(k)}: {_words(v)}' for k, v in value.items()))}}}"
    if isinstance(value, np.ndarray):
        return f"an array with the checksum {zlib.crc32(value.tobytes()):08x}"
    return f"a {type(value).__name__}"
