"""NeMo's format for Megatron FSDP: a PyTorch Distributed Checkpoint with `common.pt` and no marker.

On disk, weights are under `model` and optimizer state under `optimizer_states`. Here they have the
keys that they have in every other format: `<name>` and `optimizer.state.<state>.<name>`.
"""

import re
from pathlib import Path

from megapar.checkpoint.formats import dcp_metadata
from megapar.checkpoint.formats.dcp_metadata import Listing, Nesting
from megapar.checkpoint.formats.megatron_folder import COMMON, MARKER
from megapar.checkpoint.formats.torch_dist import TorchDist
from megapar.errors import CheckpointError

_OUR_STATE = re.compile(r"optimizer\.state\.([^.]+)\.(.+)")
_THEIR_STATE = re.compile(r"optimizer_states\.state\.(.+)\.([^.]+)")


class FsdpDtensor(TorchDist):
    name = "fsdp_dtensor"

    def detect(self, path: Path) -> bool:
        has = [(path / name).exists() for name in (dcp_metadata.FILE, COMMON, MARKER)]
        return has == [True, True, False]

    def manifest(self, path: Path) -> Listing:
        listing = super().manifest(path)
        renamed = {_our_key(key): entry for key, entry in listing.entries.items()}
        if len(renamed) < len(listing.entries):
            raise CheckpointError(f"{dcp_metadata.FILE} has a key both with and without 'model.'")
        listing.entries = renamed
        return listing

    def nesting(self, key: str) -> Nesting:
        if state := _OUR_STATE.fullmatch(key):
            return "optimizer_states", "state", state[2], state[1]
        return "model", key

    def markers(self) -> dict[str, list[bytes]]:
        return {}


def _our_key(key: str) -> str:
    if state := _THEIR_STATE.fullmatch(key):
        return f"optimizer.state.{state[2]}.{state[1]}"
    return key.removeprefix("model.")


FORMAT = FsdpDtensor()
