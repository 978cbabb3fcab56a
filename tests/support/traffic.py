"""What a rank hands to the "megapar" transport, seen from below the code that is tested."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from megapar._core import comm
from megapar.distributed.backend import MegaparGroup

_NAMES = {comm.ALL_GATHER: "gather", comm.REDUCE_SCATTER: "scatter", comm.ALL_REDUCE: "reduce"}


class Call(NamedTuple):
    kind: str
    elements: int  # Of the whole tensor.
    dtype: object
    ranks: int
    averages: bool
    is_asynchronous: bool

    @property
    def sent_nbytes(self):
        """As by a ring, which is the least that any algorithm sends."""
        rounds = 2 if self.kind == "reduce" else 1
        return rounds * self.elements * self.dtype.itemsize * (self.ranks - 1) // self.ranks


@contextmanager
def watched(calls):
    """Append a `Call` for each collective of weights or gradients. Scalars are left out."""
    issue = MegaparGroup._issue

    def noting(group, kind, inputs, outputs, opts, reduction=comm.SUM, *rest, **named):
        whole = max((*inputs, *outputs), key=lambda x: x.numel(), default=None)
        if kind in _NAMES and whole.is_floating_point() and whole.numel() >= 64:
            how = (group.size(), reduction == comm.AVG, opts is None or opts.asyncOp)
            calls.append(Call(_NAMES[kind], whole.numel(), whole.dtype, *how))
        return issue(group, kind, inputs, outputs, opts, reduction, *rest, **named)

    with mock.patch.object(MegaparGroup, "_issue", noting):
        yield calls
