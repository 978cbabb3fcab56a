"""Joining the job's default process group, which outlives any one trainer."""

import atexit
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from megapar import monitor
from megapar.distributed.groups import Groups
from megapar.distributed.meeting import Meeting, open_store
from megapar.distributed.nccl import BACKENDS, USUAL_NCCL, NcclSettings
from megapar.distributed.recorder import Recorder
from megapar.errors import ConfigError, suggestion
from megapar.facts import Facts, facts_of
from megapar.topology import Topology


@dataclass
class _Job:
    meeting: Meeting | None  # None in a job of one rank.
    # Groups cost shared memory or communicators, so trainers that follow each other share them.
    groups: dict[object, Groups] = field(default_factory=dict)


_jobs: WeakKeyDictionary[dist.ProcessGroup, _Job] = WeakKeyDictionary()


class Cluster(Protocol):
    """Where this process stands in its job. Lightning's `ClusterEnvironment` is one."""

    @property
    def main_address(self) -> str: ...
    @property
    def main_port(self) -> int: ...
    def global_rank(self) -> int: ...
    def world_size(self) -> int: ...


def choose_backend(
    asked: str | None, device: torch.device, by_rank: Sequence[torch.device] = ()
) -> str:
    """`by_rank` is the device of each rank on this host, where that is known."""
    is_shared = len(set(by_rank)) < len(by_rank)
    if asked is None:
        on_host = device.type == "cpu" or is_shared
        return "megapar" if on_host else dist.get_default_backend_for_device(device)
    # With a host id for each rank, NCCL takes them to be on different machines.
    if is_shared and device.type != "cpu" and asked in BACKENDS and "NCCL_HOSTID" not in os.environ:
        raise ConfigError(
            f"process_group_backend={asked!r} needs a GPU for each rank, and parallel_devices "
            "names one twice. Leave it out, and the ranks exchange through host memory."
        )
    known = [name for name in dist.Backend.backend_list if name != "undefined"]
    if asked not in known:
        raise ConfigError(
            f"process_group_backend={asked!r} is unknown.{suggestion(str(asked), known)} "
            "Use 'megapar' or 'gloo' on CPUs, and 'nccl' or 'megapar_nccl' on GPUs."
        )
    if device.type not in dist.Backend.backend_capability.get(asked, [device.type]):
        raise ConfigError(
            f"process_group_backend={asked!r} does not work on {device.type} devices. Leave it "
            "out, and the strategy picks one that does."
        )
    return asked


def join(
    cluster: Cluster,
    topology: Topology,
    backend: str,
    device: torch.device,
    timeout: timedelta,
    nccl: NcclSettings = USUAL_NCCL,
    store: dist.Store | None = None,
    settings: Facts | None = None,
) -> Groups:
    """Start a run, and return this rank's groups. All ranks must call, with equal `settings`."""
    size = topology.world_size
    _require_sends(topology, backend, device)
    if dist.is_initialized() and dist.get_world_size() == 1 < size:
        dist.destroy_process_group()  # Left by an earlier trainer, and nobody else is in it.
    if not dist.is_initialized():
        _start(cluster, backend, timeout, store)
    if dist.get_world_size() != size:
        raise ConfigError(
            f"This trainer has {size} ranks, but the process is already one of "
            f"{dist.get_world_size()}. Give all trainers in a process the same devices and nodes, "
            "or first call torch.distributed.destroy_process_group() on every rank."
        )
    assert dist.group.WORLD is not None
    if dist.group.WORLD not in _jobs:  # The program has made it.
        shared = dist.distributed_c10d._get_default_store()
        _adopt(Meeting(shared, dist.get_rank(), size, timeout) if size > 1 else None)
    job, key = _jobs[dist.group.WORLD], (topology, backend, device, timeout, nccl)
    if job.meeting:  # Before any group is made: ranks that differ would make different ones.
        monitor.enter(Recorder.of(device, timeout))
        job.meeting.timeout = timeout
        job.meeting.agree((settings or {}) | facts_of({"the device": device.type}))
    if key not in job.groups:
        job.groups[key] = Groups(*key)
    return job.groups[key]


def _require_sends(topology: Topology, backend: str, device: torch.device) -> None:
    if backend != "gloo" or device.type == "cpu":
        return
    for name in "pipeline_model_parallel_size", "context_parallel_size":
        if (size := getattr(topology, name)) > 1:
            raise ConfigError(
                f"process_group_backend='gloo' cannot send {device.type} tensors from rank to "
                f"rank, which {name}={size} needs. Leave it out, or use 'megapar' to go through "
                "host memory."
            )


def _start(cluster: Cluster, backend: str, timeout: timedelta, store: dist.Store | None) -> None:
    rank, size = cluster.global_rank(), cluster.world_size()
    meeting = None
    monitor.stop()  # That of a job that is over.
    if size > 1:
        if store is None:
            os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
            store = open_store(cluster.main_address, cluster.main_port, rank, timeout)
        meeting = Meeting(store, rank, size, timeout)
        meeting.agree(facts_of({"process_group_backend": backend}))
        store = dist.PrefixStore("default_pg", meeting.store)
    dist.init_process_group(backend, None, timeout, size, rank, store=store or dist.HashStore())
    atexit.register(_leave)
    _adopt(meeting)


def _adopt(meeting: Meeting | None) -> None:
    assert dist.group.WORLD is not None
    monitor.stop()
    if meeting and (links := meeting.link(os.environ.get("MASTER_ADDR"))):
        monitor.start(links, dist.get_world_size())
    _jobs[dist.group.WORLD] = _Job(meeting)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
