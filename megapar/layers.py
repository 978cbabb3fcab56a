"""Which layers each pipeline stage holds.

Nothing here communicates or imports torch, so any process can work out the share of any rank.
"""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from megapar._core import topology as _core
from megapar.errors import ConfigError, suggestion
from megapar.topology import _integer

__all__ = ["place_layers"]

_LAYOUT = "pipeline_model_parallel_layout"
_LETTERS = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}
_CONTEXT = 36  # Characters of a layout that an error shows on each side of the fault.


@dataclass(frozen=True)
class _Arguments:
    """Placement arguments, checked as far as they can be without the model."""

    pipeline_model_parallel_size: int = 1
    virtual_pipeline_model_parallel_size: int | None = None
    num_layers_in_first_pipeline_stage: int | None = None
    num_layers_in_last_pipeline_stage: int | None = None
    account_for_embedding_in_pipeline_split: bool = False
    account_for_loss_in_pipeline_split: bool = False
    pipeline_model_parallel_layout: str | Sequence[Sequence[str]] | None = None
    placement: str = "loop"

    def __post_init__(self) -> None:
        if not isinstance(self.placement, str) or self.placement not in ("loop", "v"):
            raise ConfigError(f"placement={self.placement!r} must be 'loop' or 'v'.")
        _core.chunks(self._for_core)

    @property
    def chunks(self) -> int:
        """The number of stages on each rank."""
        return _core.chunks(self._for_core)

    def stage(self, rank: int, chunk: int) -> int:
        """Return the position in the model of a rank's chunk."""
        ranks = self.pipeline_model_parallel_size
        return 2 * ranks - 1 - rank if self.placement == "v" and chunk else chunk * ranks + rank

    def bounds(self, num_layers: int, embedding_cost: float = 0, head_cost: float = 0) -> list[int]:
        """Return the first layer of each stage, in the model's order, and then `num_layers`."""
        costs = _cost("embedding_cost", embedding_cost), _cost("head_cost", head_cost)
        found = _core.deal(self._for_core, _integer("num_layers", num_layers), *costs)
        return [int(bound) for bound in found]

    @cached_property
    def _layout(self) -> tuple[NDArray[np.int64] | None, int]:
        layout = self.pipeline_model_parallel_layout
        return (None, 0) if layout is None else _read_layout(layout)

    @cached_property
    def _for_core(self) -> "_core._Dealing":
        return (
            _integer("pipeline_model_parallel_size", self.pipeline_model_parallel_size),
            self._count("virtual_pipeline_model_parallel_size"),
            self._count("num_layers_in_first_pipeline_stage"),
            self._count("num_layers_in_last_pipeline_stage"),
            self._flag("account_for_embedding_in_pipeline_split"),
            self._flag("account_for_loss_in_pipeline_split"),
            self.placement == "v",
            self._layout[0],
        )

    def _count(self, name: str) -> int:
        value = getattr(self, name)
        if value is not None and _integer(name, value) < 1:
            raise ConfigError(f"{name}={value!r} must be at least 1, or None.")
        return int(value or 0)

    def _flag(self, name: str) -> bool:
        value = getattr(self, name)
        if not isinstance(value, bool | np.bool_):
            raise ConfigError(f"{name}={value!r} must be True or False.")
        return bool(value)


@dataclass(frozen=True)
class Dealing(_Arguments):
    """How the strategy divides a model's blocks: `place_layers`' arguments, less the model's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._layout[1]:
            raise ConfigError(
                f"{_LAYOUT} has multi-token prediction layers (m), but a model is cut only "
                "between its blocks, and all that follows them runs with the loss. Leave the m out."
            )


def place_layers(
    num_layers: int,
    pipeline_model_parallel_size: int = 1,
    virtual_pipeline_model_parallel_size: int | None = None,
    num_layers_in_first_pipeline_stage: int | None = None,
    num_layers_in_last_pipeline_stage: int | None = None,
    account_for_embedding_in_pipeline_split: bool = False,
    account_for_loss_in_pipeline_split: bool = False,
    pipeline_model_parallel_layout: str | Sequence[Sequence[str]] | None = None,
    *,
    placement: str = "loop",
    embedding_cost: float = 0.0,
    head_cost: float = 0.0,
) -> list[list[list[int]]]:
    """Return the numbers of the layers in each chunk of each rank, as `layers[rank][chunk]`.

    The positional arguments mean what they mean in Megatron. Layers that do not divide evenly are
    spread so that the heaviest rank is as light as it can be.

    Args:
        placement: "loop" deals stages round the ranks. "v" gives each rank two, going down the
            ranks and back; the first and last counts are then of the model's first and last stage.
        embedding_cost: The time of what precedes the layers, with one layer as the unit.
        head_cost: The same for what follows them.
    """
    arguments = _Arguments(
        pipeline_model_parallel_size,
        virtual_pipeline_model_parallel_size,
        num_layers_in_first_pipeline_stage,
        num_layers_in_last_pipeline_stage,
        account_for_embedding_in_pipeline_split,
        account_for_loss_in_pipeline_split,
        pipeline_model_parallel_layout,
        placement,
    )
    bounds, chunks = arguments.bounds(num_layers, embedding_cost, head_cost), arguments.chunks
    by_rank = [
        [arguments.stage(rank, chunk) for chunk in range(chunks)]
        for rank in range(pipeline_model_parallel_size)
    ]
    return [[list(range(bounds[s], bounds[s + 1])) for s in stages] for stages in by_rank]


def _cost(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ConfigError(f"{name}={value!r} must be a number, not {type(value).__name__}.")
    try:
        return float(value)
    except OverflowError:
        return math.inf


def _read_layout(layout: str | Sequence[Sequence[str]]) -> tuple[NDArray[np.int64], int]:
    """Return the number of decoder layers in each stage, and of MTP layers in all."""
    text = layout if isinstance(layout, str) else _spell(layout)
    try:
        return _core.read_layout(text.encode("ascii", "replace"))
    except ValueError as error:
        reason, at = error.args
    if not isinstance(layout, str):
        raise ConfigError(f"{_LAYOUT} is wrong in stage {text.count('|', 0, at)}: {reason}.")
    place = "its end" if at == len(text) else f"index {at} ({text[at]!a})"
    raise ConfigError(f"{_LAYOUT} is wrong at {place}: {reason}.\n{_point(text, at)}")


def _point(text: str, at: int) -> str:
    """Return two lines: the text around `at`, and a caret under that character."""
    start, stop = max(0, at - _CONTEXT), at + _CONTEXT
    shown = "".join(c if c.isascii() and c.isprintable() else "?" for c in text[start:stop])
    lead = "    ..." if start else "    "
    return f"{lead}{shown}{'...' * (stop < len(text))}\n{' ' * (len(lead) + at - start)}^"


def _spell(layout: Sequence[Sequence[str]]) -> str:
    """Return the string that says what the lists say."""
    if not _is_list(layout) or not all(_is_list(stage) for stage in layout):
        raise ConfigError(
            f"{_LAYOUT}={layout!r} must be a string such as 'Et|ttL', or one list for each stage, "
            "such as [['embedding', 'decoder'], ['decoder', 'decoder', 'loss']]."
        )
    for number, stage in enumerate(layout):
        for name in stage:
            if not isinstance(name, str) or name not in _LETTERS:
                hint = "" if name == "encoder" else suggestion(str(name), _LETTERS)
                raise ConfigError(
                    f"{_LAYOUT} has {name!r} in stage {number}, where only "
                    f"{', '.join(map(repr, _LETTERS))} are known.{hint}"
                )
    return "|".join("".join(_LETTERS[name] for name in stage) for stage in layout)


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)
