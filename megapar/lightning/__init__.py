"""megapar for the Lightning Trainer, under the names of `nemo.lightning`."""

from megapar.lightning.strategy import MegatronStrategy
from megapar.optim.configs import DistributedDataParallelConfig
from megapar.optim.layerzero_config import LayerZeROConfig

__all__ = [
    "DistributedDataParallelConfig",
    "LayerZeROConfig",
    "MegatronStrategy",
]
