"""Moving a block's output to the next stage, and its gradients back.

A header goes ahead of each output through host memory: 0 if it has the form of the last one,
else the length of its description. Shapes may thus change at any time, and no rank waits for its
GPU to learn them. Sends return at once; receives block the stream, not the host.
"""

import pickle
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map

from megapar.distributed.groups import Groups
from megapar.errors import ConfigError
from megapar.pipeline.stage import map_leaves

_SAME, _FAILED = 0, -1


class EarlierStageFailed(Exception):
    """A probe's forward pass did not get this far. The stage that raised knows why."""


@dataclass(frozen=True)
class _Form:
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


def _describe(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return _Form(tuple(leaf.shape), leaf.dtype, leaf.requires_grad)
    if leaf is None or isinstance(leaf, int | float | str):
        return leaf
    raise ConfigError(
        f"A block returns a {type(leaf).__name__}, which cannot travel between pipeline stages. "
        "Return tensors, alone or in tuples, lists and dicts (for a cache, pass use_cache=False)."
    )


class Link:
    """Peers are stage numbers. The neighbour must make the matching calls in the same order."""

    def __init__(self, groups: Groups) -> None:
        self._device, self._data, self._host = groups.device, groups.pp, groups.host_pp
        self._last_sent: Any = None
        self._last_received: Any = None
        self._in_flight: list[tuple[Any, Tensor]] = []

    def send(self, output: Any, tensors: list[Tensor], peer: int) -> None:
        """Send `output`, whose tensors are `tensors`."""
        form = _describe(output) if isinstance(output, Tensor) else tree_map(_describe, output)
        if form == self._last_sent and form is not None:
            self._send_header(_SAME, peer)
        else:
            description = bytearray(pickle.dumps(form))
            self._send_header(len(description), peer)
            self._post(torch.frombuffer(description, dtype=torch.uint8), peer, self._host.raw)
            self._last_sent = form
        self.send_tensors(tensors, peer)

    def send_failure(self, peer: int) -> None:
        self._send_header(_FAILED, peer)

    def receive(self, peer: int) -> Any:
        source, header = self._data.ranks[peer], torch.empty(1, dtype=torch.int64, device="cpu")
        dist.recv(header, source, self._host.raw)
        length = int(header)
        if length == _FAILED:
            raise EarlierStageFailed
        if length != _SAME:
            description = torch.empty(length, dtype=torch.uint8, device="cpu")
            dist.recv(description, source, self._host.raw)
            self._last_received = pickle.loads(description.numpy().tobytes())

        def fetch(form: _Form) -> Tensor:
            tensor = self.receive_tensor(form.shape, form.dtype, peer)
            return tensor.requires_grad_(form.requires_grad)

        return map_leaves(_Form, fetch, self._last_received)

    def send_tensors(self, tensors: list[Tensor], peer: int) -> None:
        for tensor in tensors:
            self._post(tensor.detach().to(self._device).contiguous(), peer, self._data.raw)

    def receive_tensor(self, shape: tuple[int, ...], dtype: torch.dtype, peer: int) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self._device)
        dist.recv(tensor, self._data.ranks[peer], self._data.raw)
        return tensor

    def release(self) -> None:
        """Let go of what has arrived, so that memory does not grow with the microbatches."""
        while self._in_flight and self._in_flight[0][0].is_completed():
            self._in_flight.pop(0)[0].wait()

    def flush(self) -> None:
        while self._in_flight:
            self._in_flight.pop(0)[0].wait()

    def _send_header(self, value: int, peer: int) -> None:
        self._post(torch.tensor([value], device="cpu"), peer, self._host.raw)

    def _post(self, tensor: Tensor, peer: int, group: dist.ProcessGroup) -> None:
        self._in_flight.append((dist.isend(tensor, self._data.ranks[peer], group), tensor))
