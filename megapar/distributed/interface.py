"""torch's ProcessGroup methods, each restated as an operation of csrc/comm/comm.h.

The methods take what the functions of `torch.distributed` and torch's C++ pass them. They do not
repeat ProcessGroup's other overloads.
"""
# mypy: disable-error-code="override"

from collections.abc import Sequence
from itertools import chain
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from megapar._core import comm
from megapar.errors import ConfigError

__all__ = ["REDUCTIONS", "Group", "Tensors"]

Tensors = tuple[Tensor, ...]

REDUCTIONS = {
    getattr(dist.ReduceOp, name): getattr(comm, name)
    for name in ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")
}
# Hashing one of torch's enumerations takes longer than reading its number.
_BY_NUMBER = {op.value: reduction for op, reduction in REDUCTIONS.items()}


class Group(dist.ProcessGroup):
    """A process group that needs only `_issue` and `_combine` to be complete."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store = store
        self._rank, self._size = rank, size  # rank() and size() take a microsecond each.
        self._name = self._description = ""

    def _issue(
        self,
        kind: int,
        inputs: Tensors,
        outputs: Tensors,
        opts: Any,
        reduction: int = comm.SUM,
        peer: int = 0,
        tag: int = 0,
    ) -> dist.Work:
        """Run one operation, or only start it if `opts` is None or has `asyncOp`."""
        raise NotImplementedError

    def _combine(self, works: list[dist.Work]) -> dist.Work:
        """Return one work that stands for several from `_issue`."""
        raise NotImplementedError

    def barrier(self, opts: Any = None) -> dist.Work:
        return self._issue(comm.BARRIER, (), (), opts)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        root, both = opts.rootRank, tuple(tensors)
        inputs = both if root == self._rank else ()
        return self._issue(comm.BROADCAST, inputs, both, opts, peer=root)

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        both = tuple(tensors)
        return self._issue(comm.ALL_REDUCE, both, both, opts, _reduction(opts))

    def reduce(self, tensors: list[Tensor], opts: Any) -> dist.Work:
        root, both = opts.rootRank, tuple(tensors)
        outputs = both if root == self._rank else ()
        return self._issue(comm.REDUCE, both, outputs, opts, _reduction(opts), root)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> dist.Work:
        parts = self._parts(inputs)
        return self._issue(comm.REDUCE_SCATTER, parts, tuple(outputs), opts, _reduction(opts))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self._issue(comm.REDUCE_SCATTER, (input,), (output,), opts, _reduction(opts))

    def allgather(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        return self._issue(comm.ALL_GATHER, tuple(inputs), self._parts(outputs), opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self._issue(comm.ALL_GATHER, (input,), (output,), opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> dist.Work:
        parts = self._parts(outputs)
        return self._issue(comm.GATHER, tuple(inputs), parts, opts, peer=opts.rootRank)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> dist.Work:
        parts = self._parts(inputs)
        return self._issue(comm.SCATTER, parts, tuple(outputs), opts, peer=opts.rootRank)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        return self._issue(comm.ALL_TO_ALL, self._parts([inputs]), self._parts([outputs]), opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
    ) -> dist.Work:
        inputs = self._split(input, input_split_sizes, "input_split_sizes")
        outputs = self._split(output, output_split_sizes, "output_split_sizes")
        return self._issue(comm.ALL_TO_ALL, inputs, outputs, opts)

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> dist.Work:
        return self._issue(comm.SEND, tuple(tensors), (), None, comm.SUM, peer, tag)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> dist.Work:
        return self._issue(comm.RECV, (), tuple(tensors), None, comm.SUM, peer, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> NoReturn:
        raise ConfigError(
            f"src=None: the {self.name()} backend, like NCCL, needs the sender's rank."
        )

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        return self._combine([self.allreduce([tensor], opts) for tensor in tensors])

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._combine([self.all_gather_single(*pair, opts) for pair in pairs])

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._combine([self.reduce_scatter_single(*pair, opts) for pair in pairs])

    # The names before torch 2.13.
    _allgather_base: Any = all_gather_single
    _reduce_scatter_base: Any = reduce_scatter_single
    alltoall_base: Any = all_to_all_single
    allgather_into_tensor_coalesced: Any = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced: Any = reduce_scatter_single_coalesced

    # torch keeps these in a group's C++ backends, and a group written in Python has none.

    def get_group_store(self) -> dist.Store:
        return self._store

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    def _parts(self, lists: Sequence[Sequence[Tensor]]) -> Tensors:
        """Return the tensors of a list form. One tensor alone would pass for the flat form."""
        parts = tuple(chain.from_iterable(lists))
        if lists and len(parts) != self._size:
            raise ConfigError(
                f"The list needs one tensor for each of {self._size} ranks, but has {len(parts)}."
            )
        return parts

    def _split(self, tensor: Tensor, sizes: list[int], argument: str) -> Tensors:
        ranks = self._size
        rows = len(tensor) if tensor.dim() else 1
        parts = list(sizes) or [rows // ranks] * ranks
        if len(parts) != ranks or sum(parts) != rows or min(parts) < 0:
            raise ConfigError(
                f"{argument}={list(sizes) or None} must share the tensor's {rows} rows "
                f"among {ranks} ranks."
            )
        return tuple(tensor.split_with_sizes(parts)) if tensor.dim() and sizes else (tensor,)


def _reduction(opts: Any) -> int:
    if opts is None:
        return comm.SUM
    try:
        return _BY_NUMBER[opts.reduceOp.op.value]
    except KeyError:
        known = ", ".join(op.name for op in REDUCTIONS)
        raise ConfigError(f"op={opts.reduceOp.op.name} is not supported. Use {known}.") from None
