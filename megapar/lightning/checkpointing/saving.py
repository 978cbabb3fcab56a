"""Lightning's checkpoint dict, made ready for a sharded save.

Weights are stored under their single-process names, and optimizer state under
`optimizer.state.<exp_avg, ...>.<name>`, each as one whole tensor. Nothing stored depends on the
layout.
"""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from megapar import checkpoint
from megapar.checkpoint import ShardedTensor
from megapar.checkpoint.formats import views
from megapar.engine import Engine
from megapar.errors import CheckpointError
from megapar.lightning.checkpointing.pieces import Shards
from megapar.lightning.checkpointing.strictness import some

SECTION = "megapar"


def packed(
    contents: Mapping[str, Any], engine: Engine, optimizer: list[ShardedTensor]
) -> dict[str, Any]:
    """Return `contents` as plain data, plus this rank's pieces of the weights and `optimizer`."""
    common, entries = dict(contents), contents["state_dict"]
    ours = {name: entry for name, entry in entries.items() if isinstance(entry, Shards)}
    common["state_dict"] = {name: entry for name, entry in entries.items() if name not in ours}
    if replaced := [name for name in common["state_dict"] if name in engine.share.table.named]:
        raise CheckpointError(
            f"A hook replaced {some(replaced)} in checkpoint['state_dict'], but each rank saves "
            "its own share of the weights. Delete entries, or keep your values under another key."
        )
    keys = {name: entry.key for name, entry in ours.items()}
    common[SECTION] = {"seed": engine.seed, "keys": keys, **views.describe(engine.share.module)}
    for section in ("hyper_parameters", "datamodule_hyper_parameters"):
        if section in common:
            common[section] = _storable_part(common[section])
    for omegaconf_class in ("hparams_type", "datamodule_hparams_type"):
        common.pop(omegaconf_class, None)
    weights = [piece for entry in {e.key: e for e in ours.values()}.values() for piece in entry]
    if pieces := weights + optimizer:
        common["sharded_state_dict"] = pieces
    return common


def _storable_part(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in hyperparameters.items() if checkpoint.storable(value)}
    if dropped := [name for name in hyperparameters if name not in kept]:
        rank_zero_warn(
            f"The hyperparameters {dropped} are left out of checkpoints, which hold plain data and "
            f"no pickles. To silence this, use save_hyperparameters(ignore={dropped})."
        )
    return kept
