"""megapar for the Lightning Trainer, under the names of `nemo.lightning`."""

from megapar.lightning.optim.config import OptimizerConfig
from megapar.lightning.optim.module import MegatronOptimizerModule
from megapar.lightning.optim.precision import MegatronMixedPrecision
from megapar.lightning.optim.schedulers import (
    CosineAnnealingScheduler,
    InverseSquareRootAnnealingScheduler,
    LRSchedulerModule,
    NoamAnnealingScheduler,
    NoamHoldAnnealingScheduler,
    PolynomialDecayAnnealingScheduler,
    PolynomialHoldDecayAnnealingScheduler,
    SquareAnnealingScheduler,
    SquareRootAnnealingScheduler,
    T5InverseSquareRootAnnealingScheduler,
    WarmupAnnealingScheduler,
    WarmupHoldAnnealScheduler,
    WarmupHoldPolicyScheduler,
    WarmupPolicyScheduler,
)
from megapar.lightning.strategy import MegatronStrategy
from megapar.optim.configs import DistributedDataParallelConfig
from megapar.optim.layerzero_config import LayerZeROConfig

__all__ = [
    "CosineAnnealingScheduler",
    "DistributedDataParallelConfig",
    "InverseSquareRootAnnealingScheduler",
    "LRSchedulerModule",
    "LayerZeROConfig",
    "MegatronMixedPrecision",
    "MegatronOptimizerModule",
    "MegatronStrategy",
    "NoamAnnealingScheduler",
    "NoamHoldAnnealingScheduler",
    "OptimizerConfig",
    "PolynomialDecayAnnealingScheduler",
    "PolynomialHoldDecayAnnealingScheduler",
    "SquareAnnealingScheduler",
    "SquareRootAnnealingScheduler",
    "T5InverseSquareRootAnnealingScheduler",
    "WarmupAnnealingScheduler",
    "WarmupHoldAnnealScheduler",
    "WarmupHoldPolicyScheduler",
    "WarmupPolicyScheduler",
]
