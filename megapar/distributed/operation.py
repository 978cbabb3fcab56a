"""An operation of csrc/comm/comm.h in a group that spans hosts, held to that header's rules."""

import zlib

import torch
from torch import Tensor

from megapar._core import comm
from megapar.distributed.interface import REDUCTIONS, Tensors
from megapar.errors import ConfigError

__all__ = ["Operation", "Parts"]

Parts = dict[int, Tensor]  # By the rank at the other end.

# Each kind's name, then its inputs and its outputs: "one" tensor, one for the "peer", "parts" for
# all ranks, or none. Only the root has those that are marked with a star.
_KINDS = {
    comm.BARRIER: ("barrier", "", ""),
    comm.BROADCAST: ("broadcast", "one*", "one"),
    comm.ALL_REDUCE: ("all_reduce", "one", "one"),
    comm.REDUCE: ("reduce", "one", "one*"),
    comm.REDUCE_SCATTER: ("reduce_scatter", "parts", "one"),
    comm.ALL_GATHER: ("all_gather", "one", "parts"),
    comm.GATHER: ("gather", "peer", "parts*"),
    comm.SCATTER: ("scatter", "parts*", "peer"),
    comm.ALL_TO_ALL: ("all_to_all", "parts", "parts"),
    comm.SEND: ("send", "peer", ""),
    comm.RECV: ("recv", "", "peer"),
}
_REDUCING = (comm.ALL_REDUCE, comm.REDUCE, comm.REDUCE_SCATTER)
_REDUCTION_NAMES = {reduction: op.name for op, reduction in REDUCTIONS.items()}
_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_REDUCIBLE = {
    **dict.fromkeys(
        (comm.SUM, comm.PRODUCT, comm.MIN, comm.MAX), (*_FLOATS, *_INTEGERS, torch.bool)
    ),
    **dict.fromkeys((comm.BAND, comm.BOR, comm.BXOR), (*_INTEGERS, torch.bool)),
    comm.AVG: _FLOATS + _INTEGERS,
}


class Operation:
    """Its tensors are flat. `sent` and `received` have a side's "one" tensor under `rank`."""

    def __init__(
        self,
        kind: int,
        inputs: Tensors,
        outputs: Tensors,
        reduction: int,
        peer: int,
        tag: int,
        rank: int,
        size: int,
    ) -> None:
        self.kind, self.reduction, self.peer, self.tag = kind, reduction, peer, tag
        self.inputs, self.outputs = tuple(map(_flat, inputs)), tuple(map(_flat, outputs))
        self.name, *self._forms = _KINDS[kind]
        self._rank, self._size = rank, size
        if not 0 <= peer < size:
            raise ConfigError(f"{self.name} names rank {peer} of a group of {size}.")
        self.dtype_name = self._check_dtype()
        self.sent = self._spread(self.inputs, self._forms[0], "input")
        self.received = self._spread(self.outputs, self._forms[1], "output")
        if rank in self.sent and rank in self.received:
            self._check_own_share(self.sent[rank], self.received[rank])
        if kind == comm.REDUCE_SCATTER:  # It writes one stretch before it reads the next.
            for part in self.sent.values():
                self._check_overlap(part, self.received[rank])

    def call(self, names: tuple[int, ...]) -> str:
        """Such as "all_reduce(float32, SUM)" or "broadcast(int64, root 2)"."""
        details = [self.dtype_name]
        if self.kind in _REDUCING:
            details.append(_REDUCTION_NAMES[self.reduction])
        if "*" in "".join(self._forms):
            details.append(f"root {names[self.peer]}")
        return f"{self.name}({', '.join(details)})" if self.dtype_name else self.name

    def extent(self) -> str:
        """Return the size, if every rank of a collective must give the same."""
        if self.kind in (comm.BARRIER, comm.GATHER, comm.SCATTER, comm.ALL_TO_ALL):
            return ""
        counts = [part.numel() for part in max(self.sent, self.received, key=len).values()]
        if len(set(counts)) == 1:
            return f"{sum(counts)} elements"
        return (
            f"{sum(counts)} elements in uneven parts (digest {zlib.crc32(repr(counts).encode()):x})"
        )

    def _check_dtype(self) -> str:
        dtypes = dict.fromkeys(tensor.dtype for tensor in self.inputs + self.outputs)
        name = " and ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        if len(dtypes) > 1:
            raise ConfigError(f"The tensors of one operation must have one dtype, not {name}.")
        if self.kind in _REDUCING and any(x not in _REDUCIBLE[self.reduction] for x in dtypes):
            raise ConfigError(
                f"{self.name} cannot take the {_REDUCTION_NAMES[self.reduction]} of {name} "
                "tensors. Convert them first."
            )
        return name

    def _spread(self, tensors: Tensors, form: str, noun: str) -> Parts:
        size = self._size
        form = "" if form.endswith("*") and self._rank != self.peer else form.rstrip("*")
        expected = size if form == "parts" and len(tensors) != 1 else int(bool(form))
        if len(tensors) != expected:
            raise ConfigError(
                f"{self.name} takes {expected} {noun} tensors on this rank, but got {len(tensors)}."
            )
        if form != "parts":
            return {self.peer if form == "peer" else self._rank: tensor for tensor in tensors}
        if len(tensors) == 1 and tensors[0].numel() % size:
            raise ConfigError(
                f"The {noun} of {self.name} has {tensors[0].numel()} elements, which {size} ranks "
                "cannot share equally."
            )
        return dict(enumerate(tensors[0].tensor_split(size) if len(tensors) == 1 else tensors))

    def _check_own_share(self, sent: Tensor, received: Tensor) -> None:
        if sent.numel() != received.numel():
            raise ConfigError(
                f"In {self.name}, this rank's share has {sent.numel()} elements in the input but "
                f"{received.numel()} in the output."
            )
        self._check_overlap(sent, received)

    def _check_overlap(self, sent: Tensor, received: Tensor) -> None:
        lead = sent.data_ptr() - received.data_ptr()
        if lead and sent.nbytes and received.nbytes and -sent.nbytes < lead < received.nbytes:
            raise ConfigError(
                f"The input and output of {self.name} overlap, but not part for part. Pass a copy "
                "of the input."
            )


def _flat(tensor: Tensor) -> Tensor:
    """Return a contiguous tensor's memory with stride 1, which one of one element may not have."""
    if not tensor.is_cpu:
        raise ValueError("expected a tensor on the CPU")
    return tensor.data.as_strided((tensor.numel(),), (1,))
