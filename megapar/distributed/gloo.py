"""The communicator's operations over gloo, for a group whose ranks cannot share memory.

A program must mean the same on one host and on several, and gloo's own methods differ: they
accumulate 16-bit floats in 16 bits, cannot average integers, overwrite the input of `reduce`, and
refuse uneven parts. So gloo is given only bytes to move, and reductions that it does properly.
"""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megapar._core import comm
from megapar.distributed.interface import REDUCTIONS, Tensors
from megapar.errors import CommError, ConfigError

__all__ = ["GlooCommunicator", "GlooRequest"]

_OPS = {reduction: op for op, reduction in REDUCTIONS.items()} | {comm.AVG: dist.ReduceOp.SUM}
_BOOL_OPS = _OPS | {comm.SUM: dist.ReduceOp.MAX}
_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.int16: torch.int32,
    torch.bool: torch.uint8,
}


class GlooRequest:
    """gloo's work, and what is left to do here once it has finished."""

    def __init__(self, work: dist.Work, finish: Callable[[], object] = lambda: None) -> None:
        self._work: dist.Work | None = work
        self._finish = finish
        self._waiting = threading.Lock()  # A second wait for one of gloo's messages never returns.

    def wait(self, timeout_s: float) -> None:
        with self._waiting:
            if self._work is None:
                return
            try:
                self._work.wait(timedelta(seconds=timeout_s))
            except RuntimeError as error:
                raise CommError(f"An exchange between hosts failed: {error}") from error
            self._finish()
            self._work = None

    def poll(self) -> bool:
        work = self._work
        return work is None or work.is_completed()


class GlooCommunicator:
    """Stands in for `comm.Communicator`. Every rank of the group makes one at the same time."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._rank, self._size = rank, size

    def run(
        self,
        kind: int,
        inputs: Tensors,
        outputs: Tensors,
        reduction: int,
        peer: int,
        tag: int,
        timeout_s: float,
    ) -> None:
        self.start(kind, inputs, outputs, reduction, peer, tag).wait(timeout_s)

    def start(
        self, kind: int, inputs: Tensors, outputs: Tensors, reduction: int, peer: int, tag: int
    ) -> GlooRequest:
        if self._gloo is None:
            raise CommError("The process group has been destroyed.")
        if len(dtypes := {tensor.dtype for tensor in inputs + outputs}) > 1:
            raise ConfigError(f"The tensors of one operation must have one dtype, not {dtypes}.")
        inputs, outputs = tuple(map(_flat, inputs)), tuple(map(_flat, outputs))
        match kind:
            case comm.BARRIER:
                return GlooRequest(self._gloo.barrier())
            case comm.SEND:
                return GlooRequest(self._gloo.send([_bytes(inputs[0])], peer, tag))
            case comm.RECV:
                return GlooRequest(self._gloo.recv([_bytes(outputs[0])], peer, tag))
            case comm.BROADCAST:
                return GlooRequest(self._gloo.broadcast(_bytes(outputs[0]), peer))
            case comm.ALL_REDUCE | comm.REDUCE | comm.REDUCE_SCATTER:
                return self._reduce(kind, inputs, outputs, reduction)
            case comm.ALL_GATHER:
                return self._all_gather(inputs[0], self._parts(outputs))
            case comm.GATHER:
                return self._exchange(self._only(inputs[0], peer), self._parts(outputs))
            case comm.SCATTER:
                return self._exchange(self._parts(inputs), self._only(outputs[0], peer))
            case _:
                return self._exchange(self._parts(inputs), self._parts(outputs))

    def close(self) -> None:
        self._gloo = None

    def _reduce(self, kind: int, inputs: Tensors, outputs: Tensors, reduction: int) -> GlooRequest:
        dtype, own = inputs[0].dtype, slice(None)
        if kind == comm.REDUCE_SCATTER:
            parts = self._parts(inputs)
            _check_own_share(parts[self._rank], outputs[0])
            start = sum(map(len, parts[: self._rank]))
            own = slice(start, start + len(outputs[0]))
        total = inputs[0] if kind == comm.ALL_REDUCE else torch.cat(inputs)
        total = total.to(_WIDER.get(dtype, dtype))

        def finish() -> None:
            for output in outputs:
                if reduction == comm.AVG and dtype.is_floating_point:
                    total[own].div_(self._size)
                output.copy_(total[own])
                if reduction == comm.AVG and not dtype.is_floating_point:
                    output.div_(self._size, rounding_mode="trunc")

        op = (_BOOL_OPS if dtype == torch.bool else _OPS)[reduction]
        return GlooRequest(self._gloo.allreduce([total], op), finish)

    def _all_gather(self, input: Tensor, parts: Tensors) -> GlooRequest:
        _check_own_share(input, parts[self._rank])
        if not len(input) or any(len(part) != len(input) for part in parts):
            return self._exchange((input,) * self._size, parts)
        return GlooRequest(self._gloo.allgather([list(map(_bytes, parts))], [_bytes(input)]))

    def _exchange(self, sent: Tensors, received: Tensors) -> GlooRequest:
        """Send each rank its part and receive one from each. Parts may be empty."""
        _check_own_share(sent[self._rank], received[self._rank])
        sent, received = tuple(map(_bytes, sent)), tuple(map(_bytes, received))
        sizes = list(map(len, received))
        inbox = torch.empty(sum(sizes), dtype=torch.uint8)

        def finish() -> None:
            for output, part in zip(received, inbox.split_with_sizes(sizes), strict=True):
                output.copy_(part)

        work = self._gloo.alltoall_base(inbox, torch.cat(sent), sizes, list(map(len, sent)))
        return GlooRequest(work, finish)

    def _parts(self, tensors: Tensors) -> Tensors:
        if len(tensors) > 1:
            return tensors
        whole = tensors[0] if tensors else torch.empty(0)
        if len(whole) % self._size:
            raise ConfigError(f"{self._size} ranks cannot share {len(whole)} elements equally.")
        return tuple(whole.tensor_split(self._size))

    def _only(self, tensor: Tensor, root: int) -> Tensors:
        return tuple(tensor if rank == root else tensor[:0] for rank in range(self._size))


def _flat(tensor: Tensor) -> Tensor:
    """Return a contiguous tensor's memory with stride 1, which one of one element may not have."""
    if not tensor.is_cpu:
        raise ValueError("expected a tensor on the CPU")
    return tensor.data.as_strided((tensor.numel(),), (1,))


def _bytes(flat: Tensor) -> Tensor:
    return flat.view(torch.uint8)


def _check_own_share(sent: Tensor, received: Tensor) -> None:
    if len(sent) != len(received):
        raise ConfigError(
            f"This rank's share has {len(sent)} elements in the input "
            f"but {len(received)} in the output."
        )
