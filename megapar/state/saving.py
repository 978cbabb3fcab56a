"""Lightning's checkpoint dict, made ready for a sharded save.

Weights are stored under their single-process names, and optimizer state under
`optimizer.state.<exp_avg, ...>.<name>`, each as one whole tensor. Nothing stored depends on the
layout.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from megapar import checkpoint, extra_state, notices
from megapar.checkpoint import ShardedTensor
from megapar.checkpoint.formats.trainer import SECTION
from megapar.engine import Engine
from megapar.errors import CheckpointError
from megapar.huggingface.description import describe
from megapar.model import ModelShare
from megapar.placement import Table
from megapar.state.exclusion import exclusion_of
from megapar.state.pieces import Shards
from megapar.state.strictness import some


def packed(
    contents: Mapping[str, Any], engine: Engine, optimizer: list[ShardedTensor]
) -> dict[str, Any]:
    """Return `contents` as plain data, plus this rank's pieces of the weights and `optimizer`."""
    common, is_excluded = dict(contents), exclusion_of(engine.share.module)
    entries = {name: each for name, each in contents["state_dict"].items() if not is_excluded(name)}
    _warn_of_late_weights(engine.share)
    engine.check_before_saving()
    ours = {name: entry for name, entry in entries.items() if isinstance(entry, Shards)}
    common["state_dict"] = {name: entry for name, entry in entries.items() if name not in ours}
    if replaced := [name for name in common["state_dict"] if name in engine.share.table.named]:
        raise CheckpointError(
            f"A hook replaced {some(replaced)} in checkpoint['state_dict'], but each rank saves "
            "its own share of the weights. Delete entries, or keep your values under another key."
        )
    keys = {name: entry.key for name, entry in ours.items()}
    common[SECTION] = {"seed": engine.seed, "keys": keys, **describe(engine.share.module)}
    for section in ("hyper_parameters", "datamodule_hyper_parameters"):
        if section in common:
            common[section] = _storable_part(common[section])
    for omegaconf_class in ("hparams_type", "datamodule_hparams_type"):
        common.pop(omegaconf_class, None)
    weights = [piece for entry in {e.key: e for e in ours.values()}.values() for piece in entry]
    if pieces := weights + optimizer:
        common["sharded_state_dict"] = pieces
    return common


def warn_of_unsaved_state(model: nn.Module) -> None:
    """Checkpoints are made without `state_dict`, so they lack whatever a module adds to it."""
    added: dict[str, None] = {}
    for path, module in model.named_modules():
        if _makes_own_entries(module):
            known = set(map(id, (*module.parameters(), *module.buffers())))
            with suppress(Exception):  # It may be divided already, or not take `prefix`.
                entries = module.state_dict(prefix=f"{path}." if path else "", keep_vars=True)
                added |= {name: None for name, entry in entries.items() if id(entry) not in known}
    if lost := [name for name in added if not name.endswith(extra_state.SUFFIX)]:
        notices.warn(
            f"Checkpoints leave out {some(lost)}, which a module adds to state_dict(). Keep such "
            "state in a buffer, or return it from get_extra_state."
        )


def _warn_of_late_weights(share: ModelShare) -> None:
    """A quantiser may register the buffer for its range only when it has seen some data."""
    if late := [name for name in Table(share.module, 1).named if name not in share.table.named]:
        notices.warn(
            f"Checkpoints leave out {some(late)}, which the model gained after it was set up. "
            "Register them in __init__ or configure_model, or return them from get_extra_state."
        )


def _makes_own_entries(module: nn.Module) -> bool:
    methods = ("state_dict", "_save_to_state_dict")
    is_overridden = any(getattr(type(module), n) is not getattr(nn.Module, n) for n in methods)
    return is_overridden or bool(module._state_dict_hooks)


def _storable_part(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in hyperparameters.items() if checkpoint.storable(value)}
    if dropped := [name for name in hyperparameters if name not in kept]:
        notices.warn(
            f"The hyperparameters {dropped} are left out of checkpoints, which hold plain data and "
            f"no pickles. To silence this, use save_hyperparameters(ignore={dropped})."
        )
    return kept
