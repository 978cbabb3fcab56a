"""Activation recomputation for unmodified models (Chen et al. 2016; Korthikanti et al. 2022)."""

from megapar.recompute.blocks import recomputing
from megapar.recompute.config import Recompute
from megapar.recompute.replay import is_replaying

__all__ = ["Recompute", "is_replaying", "recomputing"]
