"""Warnings that every rank would give alike, and that one of them gives."""

import sys
import warnings

from megapar import launched


def warn(message: str) -> None:
    """Warn on rank 0."""
    dist = sys.modules.get("torch.distributed")
    rank = dist.get_rank() if dist and dist.is_initialized() else launched.rank()
    if rank == 0:
        warnings.warn(message, stacklevel=2)
