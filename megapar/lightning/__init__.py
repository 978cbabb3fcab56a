"""megapar for the Lightning Trainer, under the names of `nemo.lightning`."""

from megapar.lightning.strategy import MegatronStrategy

__all__ = ["MegatronStrategy"]
