"""The steps of which operations across hosts are made. They block, and never time out.

Another thread keeps the time. It asks `suspects` who is to blame, and ends the wait by closing the
connections.
"""

import re
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from torch import Tensor

from megapar._core import comm
from megapar.distributed.gloo import Network
from megapar.distributed.operation import Parts
from megapar.distributed.rendezvous import Hosts
from megapar.errors import CommError

__all__ = ["LostError", "Route"]

_FOREVER = timedelta(days=3650)
_FOREVER_S = _FOREVER.total_seconds()


class LostError(CommError):
    """A rank has gone, perhaps because of a failure that it has told the others of."""


class Route:
    """One thread's way to the other ranks: `memory` within its host, and else the network."""

    def __init__(
        self, hosts: Hosts, memory: comm.Communicator | None, network: Network, tag: int
    ) -> None:
        self.hosts, self._memory, self._network, self._tag = hosts, memory, network, tag
        self.doing = ""  # The operation's name.
        self.is_relayed = False  # Whether hosts now speak through their leaders.
        # What a leader sends in a later round of an exchange, it has waited for in an earlier one.
        self.round, self.rounds = 0, (len(hosts.by_leader) - 1).bit_length()
        self._awaited: list[int] = []

    def exchange(self, sent: Parts, received: Parts) -> None:
        """Move parts whose sizes both ends agree on."""
        rank = self.hosts.rank
        if rank in received and received[rank].data_ptr() != sent[rank].data_ptr():
            received[rank].copy_(sent[rank])
        peer, pending = rank, []
        try:
            for kind, parts in (comm.RECV, received), (comm.SEND, sent):
                for peer, part in parts.items():
                    if peer != rank and part.numel():
                        pending.append((peer, self._post(kind, part, peer)))
            for peer, request in pending:
                self._awaited = [peer]
                if request is not None:
                    request.wait(_FOREVER_S if peer in self.hosts.near else _FOREVER)
        except CommError as error:
            raise self._renamed(error) from None
        except RuntimeError as error:
            raise LostError(
                f"Rank {self.hosts.names[rank]} has lost its connection to "
                f"{self.hosts.named([peer])} in {self.doing}. That rank has exited, was killed or "
                "has left the group."
            ) from error

    def within_host(
        self,
        kind: int,
        input: Tensor | None = None,
        output: Tensor | None = None,
        reduction: int = comm.SUM,
        root: int | None = None,
    ) -> None:
        """Run a collective whose root is by default the leader. All ranks of the host must call."""
        near = self.hosts.near
        if len(near) == 1:
            return
        assert self._memory is not None
        self._awaited = [rank for rank in near if rank != self.hosts.rank]
        inputs, outputs = (() if x is None else (x,) for x in (input, output))
        index = 0 if root is None else near.index(root)
        try:
            self._memory.run(kind, inputs, outputs, reduction, index, 0, _FOREVER_S)
        except CommError as error:
            raise self._renamed(error) from None

    def suspects(self) -> tuple[Iterable[int], int]:
        """Return the ranks that this one may be waiting for, and how many others lie between."""
        hosts, awaited = self.hosts, self._awaited
        if self.is_relayed and not hosts.leads:
            far = (rank for rank in range(len(hosts.names)) if rank not in hosts.near)
            return far, 1 + self.rounds
        if self.is_relayed and awaited and awaited[0] not in hosts.near:
            return hosts.by_leader[awaited[0]], 1 + self.round
        return awaited, 0

    def _post(self, kind: int, part: Tensor, peer: int) -> Any:
        if peer not in self.hosts.near:
            post = self._network.send if kind == comm.SEND else self._network.recv
            return post(part, peer, self._tag)
        assert self._memory is not None
        inputs, outputs = ((part,), ()) if kind == comm.SEND else ((), (part,))
        return self._memory.start(kind, inputs, outputs, comm.SUM, self.hosts.near.index(peer), 0)

    def _renamed(self, error: CommError) -> LostError:
        """Name the operation that was asked for, and not the step."""
        return LostError(re.sub(r"(?<= in )\w+(?=\.$)", self.doing, str(error)))
