"""The strategy's arguments for data parallelism."""

from megapar.lightning.base import BaseStrategy


class ShardingHooks(BaseStrategy):
    _ARGUMENTS = ("find_unused_parameters",)  # Unused parameters are always found.
