from collections.abc import Callable, Sequence
from typing import Final, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

FORWARD: Final = 0
BACKWARD: Final = 1
SEND_FORWARD: Final = 2
RECV_FORWARD: Final = 3
SEND_BACKWARD: Final = 4
RECV_BACKWARD: Final = 5
WEIGHT: Final = 6

# (ranks, microbatches, chunks, is_v, phases)
_Pipeline: TypeAlias = tuple[int, int, int, bool, int]
_Ints: TypeAlias = NDArray[np.int64]
_Floats: TypeAlias = NDArray[np.float64]

# By name: (phases, chunks or 0 for any, placement or None for any, whether it takes a group size)
def generators() -> dict[str, tuple[int, int, str | None, bool]]: ...
def stage(pipeline: _Pipeline, rank: int, chunk: int, /) -> int: ...
def generate(name: str, pipeline: _Pipeline, group_size: int, /) -> _Ints: ...
def verify_orders(pipeline: _Pipeline, orders: ArrayLike, starts: ArrayLike, /) -> None: ...
def simulate(
    pipeline: _Pipeline, orders: ArrayLike, costs: ArrayLike, /
) -> tuple[_Floats, _Floats]: ...
def search(pipeline: _Pipeline, costs: ArrayLike, limits: ArrayLike, /) -> tuple[float, _Ints]: ...
def lower(pipeline: _Pipeline, orders: ArrayLike, costs: ArrayLike, /) -> tuple[_Ints, _Ints]: ...
def verify_actions(pipeline: _Pipeline, actions: ArrayLike, starts: ArrayLike, /) -> None: ...
def run(actions: ArrayLike, handlers: Sequence[Callable[[int, int, int], object]], /) -> None: ...
