"""Bytes between pairs of ranks. Each sends to one and receives from another, so none waits idly."""

import itertools
import pickle
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megapar import monitor

BLOCK_NBYTES = 32 << 20  # Bounds the memory of a transfer.


class Swap(NamedTuple):
    """The rank `to` must make the same calls with us as its `source`. None leaves that side out."""

    group: dist.ProcessGroup
    to: int | None
    source: int | None

    def reversed(self) -> "Swap":
        return Swap(self.group, self.source, self.to)

    def objects(self, value: Any) -> Any:
        sent = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        size = torch.zeros((), dtype=torch.int64, device="cpu")
        self._both(size + sent.numel(), size)
        received = new_bytes(int(size))
        self._both(sent, received)
        return None if self.source is None else pickle.loads(received.numpy().data)

    def blocks(self, sent: Iterable[Tensor], sizes: Iterable[int]) -> Iterator[Tensor]:
        """Yield a block of each of `sizes`. All of `sent` has gone once this is exhausted."""
        for block, size in itertools.zip_longest(sent, sizes):
            received = None if size is None else new_bytes(size)
            self._both(block, received)
            if received is not None:
                yield received

    @monitor.waiting("the exchange of local checkpoints")
    def _both(self, sent: Tensor | None, received: Tensor | None) -> None:
        works = []
        if self.source is not None and received is not None:
            works.append(dist.irecv(received, self.source, self.group))
        if self.to is not None and sent is not None:
            works.append(dist.isend(sent, self.to, self.group))
        for work in works:
            assert work is not None
            work.wait()


def new_bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu")
