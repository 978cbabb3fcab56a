"""megapar for the Lightning Trainer, under the names of `nemo.lightning`."""

from megapar.lightning.checkpointing.io import MegatronCheckpointIO
from megapar.lightning.checkpointing.local.cliques import CliqueReplicationStrategy
from megapar.lightning.checkpointing.local.io import (
    HierarchicalCheckpointIO,
    LocalCheckpointCallback,
    update_trainer_local_checkpoint_io,
)
from megapar.lightning.checkpointing.local.manager import LocalCheckpointManager
from megapar.lightning.checkpointing.resume import AutoResume, RestoreConfig
from megapar.lightning.checkpointing.strictness import StrictHandling
from megapar.lightning.checkpointing.wrappers import (
    AsyncFinalizableCheckpointIO,
    AsyncFinalizerCallback,
)
from megapar.lightning.strategy import MegatronStrategy
from megapar.optim.configs import DistributedDataParallelConfig
from megapar.optim.layerzero_config import LayerZeROConfig

__all__ = [
    "AsyncFinalizableCheckpointIO",
    "AsyncFinalizerCallback",
    "AutoResume",
    "CliqueReplicationStrategy",
    "DistributedDataParallelConfig",
    "HierarchicalCheckpointIO",
    "LayerZeROConfig",
    "LocalCheckpointCallback",
    "LocalCheckpointManager",
    "MegatronCheckpointIO",
    "MegatronStrategy",
    "RestoreConfig",
    "StrictHandling",
    "update_trainer_local_checkpoint_io",
]
