# csrc/shard/shard.h has the rules. Sizes and offsets count elements.

import numpy as np
from numpy.typing import ArrayLike, NDArray

def layout(
    numels: ArrayLike, kinds: ArrayLike, shards: int, bucket_size: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return each parameter's offset, and the buckets as rows of (start, stop, kind)."""

def segments(
    numels: ArrayLike, offsets: ArrayLike, buckets: ArrayLike, shards: int, index: int
) -> NDArray[np.int64]:
    """Return rows of (parameter, start in it, stop in it, offset in the compact buffer)."""

def flat_boxes(shape: ArrayLike, start: int, stop: int) -> NDArray[np.int64]:
    """Return an array [boxes, 2, ndim]: each box's offset, then its extent."""
