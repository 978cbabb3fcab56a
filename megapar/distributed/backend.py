"""The "megapar" backend of torch.distributed: shared memory within a host, gloo between hosts."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from megapar._core import comm
from megapar.distributed.interface import Group, Tensors
from megapar.distributed.rendezvous import Hosts, fresh_store, meet
from megapar.distributed.spanning import SpanningCommunicator
from megapar.distributed.work import DONE, Futures, Work
from megapar.errors import ConfigError

__all__ = ["NAME", "MegaparGroup", "register", "stage"]

NAME = "megapar"

_MESSAGES = (comm.SEND, comm.RECV)


class MegaparGroup(Group):
    """A process group in host memory. If it `shares_memory`, it has no use for gloo.

    A GPU's tensors are copied there and back. That is slow, but ranks may then share one GPU.
    """

    def __init__(self, options: Any, pg_options: object) -> None:
        if pg_options is not None:
            raise ConfigError(f"pg_options={pg_options!r}: the {NAME} backend takes none. Omit it.")
        rank, size = options.group_rank, options.group_size
        super().__init__(options.store, rank, size)
        names = tuple(options.global_ranks_in_group or range(size))
        # The job's store may have ended with rank 0, which does not wait for a group of one.
        store = fresh_store(options.store, size) if size > 1 else dist.HashStore()
        met = meet(store, rank, names, options.timeout)
        self.shares_memory = not isinstance(met, Hosts)
        self._communicator = (
            SpanningCommunicator(store, met, options.timeout) if isinstance(met, Hosts) else met
        )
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
            if not (tensor.is_cpu and tensor.is_contiguous()):
                sources, targets, copies = stage(inputs, outputs, "cpu")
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


def stage(
    inputs: Tensors, outputs: Tensors, device: str | None = None
) -> tuple[Tensors, Tensors, list[tuple[Tensor, Tensor]]]:
    """Return contiguous stand-ins, on `device` if given, and the copies that fill the outputs."""

    def suits(x: Tensor) -> bool:
        # One on the meta device has nothing to copy, and is left for the transport to refuse.
        return x.is_meta or (x.is_contiguous() and device in (None, x.device.type))

    sources = tuple(x if suits(x) else x.detach().contiguous().to(device) for x in inputs)
    if inputs is outputs:
        targets = sources
    else:
        targets = tuple(x if suits(x) else x.new_empty(x.shape, device=device) for x in outputs)
    return sources, targets, [(x, y) for x, y in zip(outputs, targets, strict=True) if x is not y]


def register() -> None:
    """Make the backend known to torch.distributed."""
    dist.Backend.register_backend(NAME, MegaparGroup, extended_api=True, devices=["cpu", "cuda"])
