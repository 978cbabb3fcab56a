"""This rank's process groups for one layout.

Tensors travel on groups of the training backend. What the host must know (shapes, flags, errors)
travels on their twins in host memory, so that learning it never waits for a GPU.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megapar.distributed.group import Forked, Group
from megapar.distributed.nccl import BACKENDS, USUAL_NCCL, NcclSettings, names_of
from megapar.errors import CommError, ConfigError
from megapar.topology import Topology


class Groups:
    """The groups of a `Topology` that contain this rank, by the topology's names and "world".

    A group is made when it is first asked for, which every rank must do at the same point: torch
    names a group by counting the groups that its members have made.
    """

    def __init__(
        self,
        topology: Topology,
        backend: str,
        device: torch.device,
        timeout: timedelta,
        nccl: NcclSettings = USUAL_NCCL,
    ) -> None:
        self._nccl = nccl
        self.topology, self.backend, self.device, self.timeout = topology, backend, device, timeout
        self.rank = dist.get_rank()
        self.coordinates = topology.coordinates(self.rank)
        self.encoder_stages = topology.encoder_pipeline_model_parallel_size
        self.is_encoder = self.coordinates["pp"] < self.encoder_stages
        self._made: dict[tuple[object, str], Group] = {}
        self._forked: dict[tuple[object, str], Forked] = {}
        self._parent: dist.ProcessGroup | None = None
        self.world = self.named("world")
        # Of one grid, all ranks make the groups below together, and in equal sizes.
        self._parent = None if self.encoder_stages else self.world.raw
        self.tp, self.pp, self.dp = map(self.named, ("tp", "pp", "dp"))
        self.host_world, self.host_pp, self.host_dp = map(self._on_host, ("world", "pp", "dp"))
        self.host_replica = self._on_host("tp-cp-pp")
        # Where an axis is not in use, its groups are ones that exist anyway.
        self.cp = self.ep = self._group("alone", [], backend)
        self.dp_cp, self.host_dp_cp = self.dp, self.host_dp
        if topology.context_parallel_size > 1:
            self.cp, self.dp_cp = self.named("cp"), self.named("dp-cp")
            self.host_dp_cp = self._on_host("dp-cp")
        self.etp, self.edp = self.tp, self.dp_cp
        expert_sizes = topology.expert_tensor_parallel_size, topology.expert_model_parallel_size
        if expert_sizes != (topology.tensor_model_parallel_size, 1):
            self.etp, self.ep, self.edp = map(self.named, ("etp", "ep", "edp"))
        self._parent = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Groups":
        return self

    def made(self) -> list[Group]:
        """Return every group that this rank has asked for so far."""
        return [*self._made.values(), *self._forked.values()]

    def named(self, name: str, backend: str | None = None) -> Group:
        return self._named(name, name, backend or self.backend)

    def for_the_user(self, name: str) -> dist.ProcessGroup:
        """Return the group called `name`, unless one call on it could not reach all its members."""
        if isinstance(group := self.named(name), Forked):
            raise ConfigError(
                f"An encoder rank is in several groups called {name!r}, since its tensor size is "
                "smaller than the decoder's, so a collective on one of them would hang the others. "
                "Use 'tp-pp', which has all their ranks."
            )
        return group.raw

    def aside(self, name: str) -> Group:
        """Return a host group of its own, whose messages need no order with any other group's."""
        backend = "gloo" if self.backend == "gloo" else "megapar"
        return self._named((name, "aside"), name, backend)

    def of_stages(self, stages: tuple[int, ...]) -> Group:
        """Return the ranks of this pipeline and grid at `stages`; this rank alone if at none."""
        ours = self.in_this_grid(stages) if self.pp.index in stages else []
        return self._group(stages, [self.pp.ranks[stage] for stage in ours], self.backend)

    def in_this_grid(self, stages: tuple[int, ...]) -> list[int]:
        """Return those of `stages` that are the encoder's if this rank is, or else the others."""
        return [stage for stage in stages if (stage < self.encoder_stages) == self.is_encoder]

    def level(self) -> None:
        """Call on all ranks after making groups of which one grid may need more than the other."""
        for count in range(len(self._made), self.most_in_either_grid(len(self._made))):
            self._group(("filler", count), [], self.backend)

    def most_in_either_grid(self, number: int) -> int:
        """Return the higher of two grids' `number`. All ranks must call."""
        return self.host_world.highest(number) if self.encoder_stages else number

    def replicas(self, of_experts: bool = False) -> Group:
        """Return the ranks that hold the same share of a weight, and sum its gradient."""
        return self.edp if of_experts else self.dp_cp

    def of_replicas(
        self, size: int, stride: int, lane: str | None = None, of_experts: bool = False
    ) -> Group:
        """Return `size` replicas that lie `stride` apart. A `lane` has a communicator to itself."""
        every = self.replicas(of_experts)
        if size == every.size and (lane is None or size == 1):
            return every
        first = every.index - every.index // stride % size * stride
        key = ("replicas", size, stride, lane, of_experts) if size > 1 else "alone"
        return self._group(key, every.ranks[first::stride][:size], self.backend)

    def first_complaint(self, complaint: str | None) -> str | None:
        """Return the complaint of the lowest rank that has one. All ranks must call."""
        if not self.host_world.any(complaint is not None):
            return None
        return next(c for c in self.host_world.all_gather_objects(complaint) if c is not None)

    def refuse_together(self, complaint: str | None, cause: Exception | None = None) -> None:
        """Raise ConfigError on every rank if any has a complaint. All ranks must call."""
        if first := self.first_complaint(complaint):
            raise ConfigError(first) from cause

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Around checks that do not communicate, and whose verdict may differ between the grids."""
        if not self.encoder_stages:
            yield
            return
        try:
            yield
        except ConfigError as error:
            complaints = self.host_world.all_gather_objects(str(error))
            cause: Exception | None = error
        else:
            complaints, cause = self.host_world.all_gather_objects(""), None
        if theirs := complaints[-1]:
            raise ConfigError(theirs) from cause
        if ours := next(filter(None, complaints), None):
            size = self.topology.encoder_tensor_model_parallel_size
            raise ConfigError(
                f"On the encoder's ranks, whose tensor size is encoder_tensor_model_parallel_size="
                f"{size}: {ours}"
            ) from cause

    def require_alike(self, tensor: Tensor, collective: str) -> None:
        """Refuse what would hang NCCL: a tensor whose shape differs between the replicas."""
        form = (tuple(tensor.shape), str(tensor.dtype))
        if not self.host_dp.agrees_on(zlib.crc32(repr(form).encode())):
            raise CommError(
                f"{collective} needs the same shape on every replica, and got "
                f"{self.host_dp.all_gather_objects(form)}. Data is never padded, so the last batch "
                "may be uneven. Use drop_last=True, or torch.distributed.all_gather_object with "
                'group=trainer.strategy.group("dp").'
            )

    def _on_host(self, name: str) -> Group:
        backend = self.backend if self.device.type == "cpu" else "megapar"
        return self._named(name, name, backend)

    def _named(self, key: object, name: str, backend: str) -> Group:
        # Rank 0 is in as many groups of a name as any rank is.
        most = len(self._holding(name, 0))
        if most == 1:
            return self._group(key, self._members(name), backend)
        if (key, backend) not in self._forked:
            self._forked[key, backend] = self._fork(key, name, backend, most)
        return self._forked[key, backend]

    def _fork(self, key: object, name: str, backend: str, most: int) -> Forked:
        """An encoder rank makes its groups in turn. The others' turn comes once, among `most`."""
        own = self._members(name)
        family = self._holding(name, own[0]) if own else []
        turns = [turn for turn, members in enumerate(family) if self.rank in members]
        made = [
            self._group((key, turn), family[turn] if turn in turns else [], backend)
            for turn in range(most)
        ]
        shared = sum(self.topology.coordinates(rank)["pp"] < self.encoder_stages for rank in own)
        return Forked([made[turn] for turn in turns] or made[:1], shared, leads=0 in turns)

    def _members(self, name: str) -> list[int]:
        return next(iter(self._holding(name, self.rank)), [])

    def _holding(self, name: str, rank: int) -> list[list[int]]:
        """Return the topology's groups of `rank`, but for two that Megatron gets wrong."""
        topology = self.topology
        if name == "world":
            return [list(range(topology.world_size))]
        if name == "edp" and self.is_encoder:  # It leaves out cp, whose gradients count too.
            name = "dp-cp"
        if name == "pp" and self.encoder_stages:
            # If one tensor size does not divide the other, its pipelines lead to other replicas.
            ranks = topology.group("tp-pp", rank)
            replica = Topology(
                len(ranks),
                topology.tensor_model_parallel_size,
                topology.pipeline_model_parallel_size,
                encoder_tensor_model_parallel_size=topology.encoder_tensor_model_parallel_size,
                encoder_pipeline_model_parallel_size=self.encoder_stages,
            )
            pipelines = replica.groups(name, ranks.tolist().index(rank))
            return [ranks[each].tolist() for each in pipelines]
        return [each.tolist() for each in topology.groups(name, rank)]

    def _group(self, key: object, members: list[int], backend: str) -> Group:
        if (key, backend) not in self._made:
            self._made[key, backend] = self._make(key, members or [self.rank], backend)
        return self._made[key, backend]

    def _make(self, key: object, members: list[int], backend: str) -> Group:
        has_context = self.topology.context_parallel_size > 1
        names = names_of(key, has_context) if backend in BACKENDS else []
        if backend != "megapar_nccl":
            options = self._nccl.options(names)
        elif len(members) > 1:
            options = self._nccl.own_options(names, self._parent)
        else:
            options = None  # It connects if it is ever used.
        with self._nccl.creating(names) as must_connect:
            group = Group(members, backend, self.timeout, options, _title(key))
            if must_connect:
                group.all_reduce(torch.zeros(1, device=self.device))
        return group


def _title(key: object) -> str:
    """What messages call the group that is kept under `key`."""
    while isinstance(key, tuple) and isinstance(key[0], str | tuple):
        key = key[0]
    return key if isinstance(key, str) else "tied weights"
