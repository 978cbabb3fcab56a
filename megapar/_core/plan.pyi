# csrc/plan/plan.h has the rules. The keys of a job and of an estimate are its members' names.

from collections.abc import Mapping
from typing import Any, Final

OPEN: Final[int]
FASTEST: Final[int]
ANY_FIT: Final[int]
SMALLEST: Final[int]
MOST_LAYERS: Final[int]
MOST_GPUS: Final[int]
MOST_ESTIMATES: Final[int]

def search(
    job: Mapping[str, float], is_sparse: bytes, goal: int, room: int, /
) -> tuple[list[dict[str, Any]], int, float, float]:
    """Return the estimates, the fewest replicas, the parameters and a token's FLOPs."""
