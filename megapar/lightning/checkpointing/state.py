"""Lightning's checkpoint dict, to and from a sharded checkpoint.

Weights are stored under their single-process names, and optimizer state under
`optimizer.state.<exp_avg, ...>.<name>`, each as one whole tensor. Nothing stored depends on the
layout. All ranks must make each call.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from torch.optim import Optimizer

from megapar import checkpoint
from megapar.checkpoint import ShardedTensor
from megapar.engine import Engine
from megapar.errors import CheckpointError
from megapar.model import ModelShare
from megapar.optim.kernels import MASTER
from megapar.optim.rules import rule_of
from megapar.optim.sharded import ShardedOptimizer
from megapar.placement import Piece, Placement

SECTION = "megapar"


class Shards(list[ShardedTensor]):
    """This rank's pieces of one entry of the state dict: none, if others save it."""

    def __init__(self, key: str, pieces: list[ShardedTensor]) -> None:
        super().__init__(pieces)
        self.key = key


def _sharded(key: str, record: Placement, piece: Piece) -> ShardedTensor:
    return ShardedTensor(
        key=key, data=piece.data, global_shape=record.shape, global_offset=piece.offset
    )


def _state_key(state: str, record: Placement) -> str:
    return f"optimizer.state.{state}.{record.name}"


def sharded_state_dict(share: ModelShare) -> dict[str, Shards]:
    """Return an entry for each name of the whole model, which `on_save_checkpoint` may delete."""
    entries = {}
    for record in share.table:
        pieces = share.pieces_to_save(record)
        entries[record] = Shards(record.name, [_sharded(record.name, record, p) for p in pieces])
    return {name: entries[record] for name, record in share.table.named.items()}


def optimizer_settings(sharded: ShardedOptimizer, share: ModelShare) -> dict[str, Any]:
    """Return what the optimizer has besides its tensors, with parameters by name."""
    if sharded.sink.touched.any():
        rank_zero_warn(
            "This checkpoint is saved in the middle of gradient accumulation, and gradients are "
            "not saved: the first step after resuming will lack them. Save at multiples of "
            "accumulate_grad_batches."
        )
    names = {id(record.tensor): record.name for record in share.table}
    return {
        "rule": sharded.rule.name,
        "param_groups": [
            group | {"params": [names[id(parameter)] for parameter in group["params"]]}
            for group in sharded.optimizer.param_groups
        ],
        **sharded.state_dict(),
    }


def save(contents: Mapping[str, Any], path: Any, engine: Engine, trained: Engine | None) -> None:
    """`trained` is the engine whose optimizer `contents` describes, if it describes one."""
    common, host = dict(contents), engine.groups.host_world
    entries = common["state_dict"]
    ours = {name: entry for name, entry in entries.items() if isinstance(entry, Shards)}
    common["state_dict"] = {name: entry for name, entry in entries.items() if name not in ours}
    if replaced := [name for name in common["state_dict"] if name in engine.share.table.named]:
        raise CheckpointError(
            f"A hook replaced {_some(replaced)} in checkpoint['state_dict'], but each rank saves "
            "its own share of the weights. Delete entries, or keep your values under another key."
        )
    common[SECTION] = {"seed": engine.seed, "keys": {name: e.key for name, e in ours.items()}}
    pieces = [piece for entry in {e.key: e for e in ours.values()}.values() for piece in entry]
    if trained is not None and common.get("optimizer_states"):
        pieces += [
            _sharded(_state_key(state, record), record, piece)
            for state, record, piece in trained.optimizer.state_pieces()
            if trained.optimizer.layout.counts(record)
        ]
    for section in ("hyper_parameters", "datamodule_hyper_parameters"):
        if section in common:
            common[section] = _storable_part(common[section])
    for omegaconf_class in ("hparams_type", "datamodule_hparams_type"):
        common.pop(omegaconf_class, None)
    # File names may hold a metric that was logged without sync_dist, so rank 0's is the one.
    path = host.broadcast_object(path)
    checkpoint.save({"lightning": common, "pieces": pieces}, path, group=host.raw).wait()


def _storable_part(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in hyperparameters.items() if checkpoint.storable(value)}
    if dropped := [name for name in hyperparameters if name not in kept]:
        rank_zero_warn(
            f"The hyperparameters {dropped} are left out of checkpoints, which hold plain data and "
            f"no pickles. To silence this, use save_hyperparameters(ignore={dropped})."
        )
    return kept


class Restorer:
    """One checkpoint on its way into a run. `contents` is Lightning's dict, without the tensors."""

    def __init__(self, path: Any, engine: Engine) -> None:
        self._engine, self._share, self._host = engine, engine.share, engine.groups.host_world
        self._path = self._host.broadcast_object(path)
        self.contents = checkpoint.load({}, self._path, group=self._host.raw).get("lightning", {})
        if SECTION not in self.contents:
            raise CheckpointError(
                f"{self._path} is a checkpoint, but not one that a Trainer saved."
            )
        self._keys: dict[str, str] = self.contents[SECTION]["keys"]

    def load_weights(self, added: Mapping[str, Any], strict: bool) -> None:
        table = self._share.table
        missing = [record.name for record in table if self._key(record) is None]
        unexpected = [name for name in self._keys if name not in table.named]
        if strict and (missing or unexpected):
            raise CheckpointError(
                f"{self._path} is for another model: it lacks {_some(missing)} and also has "
                f"{_some(unexpected)}. To load what matches, set module.strict_loading = False."
            )
        if added:
            raise CheckpointError(
                f"checkpoint['state_dict'] has {_some(list(added))}, added by a hook. Weights load "
                "straight from the files; keep your own values under another key."
            )
        self._fill(
            [
                _sharded(key, record, piece)
                for record in table
                if (key := self._key(record))
                for piece in self._share.pieces_to_load(record)
            ]
        )

    def load_optimizer(self, optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
        rule, groups = rule_of(optimizer).name, optimizer.param_groups
        if (saved["rule"], len(saved["param_groups"])) != (rule, len(groups)):
            raise CheckpointError(
                f"{self._path} has the state of {saved['rule']} with {len(saved['param_groups'])} "
                f"parameter groups, and configure_optimizers gave {rule} with {len(groups)}. "
                "Resume with the same optimizer."
            )
        for group, settings in zip(groups, saved["param_groups"], strict=True):
            group.update(settings, params=group["params"])
        self._engine.seed = self.contents[SECTION]["seed"]
        self._engine.restore_optimizer(partial(self._load_state, saved))

    def _load_state(self, saved: Mapping[str, Any], sharded: ShardedOptimizer) -> None:
        sharded.load_state_dict(saved)
        stored = checkpoint.read(self._path)
        pieces = []
        for state, record, piece in sharded.state_pieces():
            key: str | None = _state_key(state, record)
            if key not in stored:  # A run in fp32 has no master weights but the weights.
                key = self._key(record) if state == MASTER else None
            if key:
                pieces.append(_sharded(key, record, piece))
        self._fill(pieces)

    def _key(self, record: Placement) -> str | None:
        return next((self._keys[name] for name in record.names if name in self._keys), None)

    def _fill(self, pieces: list[ShardedTensor]) -> None:
        checkpoint.load({"pieces": pieces}, self._path, group=self._host.raw)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"{', '.join(map(repr, names[:3]))}{more}" if names else "nothing"
