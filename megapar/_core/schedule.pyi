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

# (name, ranks, microbatches, chunks)
_Plan: TypeAlias = tuple[str, int, int, int]

def names() -> tuple[str, ...]: ...
def stage(plan: _Plan, rank: int, chunk: int, /) -> int: ...
def actions(plan: _Plan, rank: int, /) -> NDArray[np.int64]: ...
def run(actions: ArrayLike, handlers: Sequence[Callable[[int, int, int], object]], /) -> None: ...
