"""The "megapar" backend of torch.distributed: shared memory where a group can have it, or gloo."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from megapar._core import comm
from megapar.distributed.gloo import GlooCommunicator
from megapar.distributed.interface import Group, Tensors
from megapar.distributed.rendezvous import connect, fresh_store
from megapar.distributed.work import DONE, Futures, Work
from megapar.errors import ConfigError

__all__ = ["NAME", "MegaparGroup", "register"]

NAME = "megapar"

_MESSAGES = (comm.SEND, comm.RECV)


class MegaparGroup(Group):
    """A process group for CPU tensors. Unless it `shares_memory`, it goes through gloo."""

    def __init__(self, options: Any, pg_options: object) -> None:
        if pg_options is not None:
            raise ConfigError(f"pg_options={pg_options!r}: the {NAME} backend takes none. Omit it.")
        rank, size = options.group_rank, options.group_size
        super().__init__(options.store, rank, size)
        names = tuple(options.global_ranks_in_group or range(size))
        store = fresh_store(options.store, size)
        shared = connect(store, rank, names, options.timeout)
        self.shares_memory = shared is not None
        self._communicator = shared or GlooCommunicator(store, rank, size, options.timeout)
        self._timeout_s: float = options.timeout.total_seconds()
        self._futures = Futures(abandon=self._communicator.close)

    def getBackendName(self) -> str:
        return NAME

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout_s = timeout.total_seconds()

    def shutdown(self) -> None:
        self._futures.close()

    def abort(self) -> None:
        self.shutdown()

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
        sources, targets = inputs, outputs
        copies: list[tuple[Tensor, Tensor]] = []
        for tensor in inputs if inputs is outputs else inputs + outputs:
            if not tensor.is_contiguous():
                sources, targets, copies = _stage(inputs, outputs)
                break
        # Of the functions of torch.distributed, only barrier takes a time-out of its own.
        timeout_s = self._timeout_s
        if kind == comm.BARRIER and opts is not None and opts.timeout > timedelta(0):
            timeout_s = opts.timeout.total_seconds()

        lane = (kind, peer) if kind in _MESSAGES else None
        if opts is None or opts.asyncOp:
            request = self._communicator.start(kind, sources, targets, reduction, peer, tag)
            if request is not None:
                return Work((request,), outputs, copies, timeout_s, self._futures, lane)
        else:
            self._communicator.run(kind, sources, targets, reduction, peer, tag, timeout_s)
            outputs = ()  # The caller never sees the work.
        for target, source in copies:
            target.data.copy_(source)
        return Work((), outputs, (), timeout_s, self._futures, lane) if outputs else DONE

    def _combine(self, works: list[Any]) -> dist.Work:
        return Work.of_all(works, self._timeout_s, self._futures)


def _stage(
    inputs: Tensors, outputs: Tensors
) -> tuple[Tensors, Tensors, list[tuple[Tensor, Tensor]]]:
    """Return contiguous stand-ins for the tensors, and the copies that fill the true outputs."""
    sources = tuple(tensor.detach().contiguous() for tensor in inputs)
    if inputs is outputs:
        targets = sources
    else:
        targets = tuple(t if t.is_contiguous() else t.new_empty(t.shape) for t in outputs)
    pairs = zip(outputs, targets, strict=True)
    return sources, targets, [pair for pair in pairs if not pair[0].is_contiguous()]


def register() -> None:
    """Make the backend known to torch.distributed."""
    dist.Backend.register_backend(NAME, MegaparGroup, extended_api=True, devices=["cpu"])
