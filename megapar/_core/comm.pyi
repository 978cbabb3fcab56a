"""Collectives and messages over shared memory. csrc/comm/comm.h states the guarantees."""

from typing import Final, final

from torch import Tensor

MAX_RANKS: Final[int]

# Kinds of operation.
BARRIER: Final[int]
BROADCAST: Final[int]
ALL_REDUCE: Final[int]
REDUCE: Final[int]
REDUCE_SCATTER: Final[int]
ALL_GATHER: Final[int]
GATHER: Final[int]
SCATTER: Final[int]
ALL_TO_ALL: Final[int]
SEND: Final[int]
RECV: Final[int]

# Reductions.
SUM: Final[int]
AVG: Final[int]
PRODUCT: Final[int]
MIN: Final[int]
MAX: Final[int]
BAND: Final[int]
BOR: Final[int]
BXOR: Final[int]

@final
class Request:
    """An unfinished operation. If it is dropped the operation goes on, and keeps its tensors."""

    def wait(self, timeout_s: float, /) -> None: ...
    def poll(self) -> bool:
        """Return whether `wait` would return, or raise, at once."""

@final
class Communicator:
    """Rank 0 has no `address` and makes the memory. `names` are the ranks as errors call them."""

    def __new__(
        cls, rank: int, names: tuple[int, ...], address: str | None, spin_s: float
    ) -> Communicator: ...
    def address(self) -> str: ...
    def run(
        self,
        kind: int,
        inputs: tuple[Tensor, ...],
        outputs: tuple[Tensor, ...],
        reduction: int,
        peer: int,
        tag: int,
        timeout_s: float,
        /,
    ) -> None:
        """Run an operation on contiguous CPU tensors of one dtype."""

    def start(
        self,
        kind: int,
        inputs: tuple[Tensor, ...],
        outputs: tuple[Tensor, ...],
        reduction: int,
        peer: int,
        tag: int,
        /,
    ) -> Request | None:
        """Start an operation. Return None if it has already succeeded."""

    def close(self) -> None: ...
