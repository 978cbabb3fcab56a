"""Joining the processes that `torchrun` or `srun` has started, or making a job of one."""

import os

import torch
import torch.distributed as dist

from megapar import launched, notices, slurm
from megapar.distributed import world
from megapar.distributed.groups import Groups
from megapar.errors import ConfigError
from megapar.options.layout import Options
from megapar.topology import Topology

_OTHER_LAUNCHERS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class Launched:
    """The job as the default process group has it, or else torchrun's variables, or SLURM's."""

    def __init__(self) -> None:
        self._task = _task()

    @property
    def main_address(self) -> str:
        return self._task.main_address if self._task else _variable("MASTER_ADDR")

    @property
    def main_port(self) -> int:
        return self._task.main_port if self._task else int(_variable("MASTER_PORT"))

    def global_rank(self) -> int:
        if dist.is_initialized():
            return dist.get_rank()
        if self._task:
            return self._task.rank
        return int(_variable("RANK")) if self.world_size() > 1 else 0

    def world_size(self) -> int:
        if dist.is_initialized():
            return dist.get_world_size()
        return self._task.size if self._task else int(os.environ.get("WORLD_SIZE", 1))


def join(topology: Topology, options: Options, device: torch.device | str | None) -> Groups:
    """All ranks must call."""
    if not dist.is_initialized() and "WORLD_SIZE" not in os.environ and not _task():
        for name in (name for name in _OTHER_LAUNCHERS if os.environ.get(name, "1") != "1"):
            notices.warn(
                f"{name}={os.environ[name]}, but WORLD_SIZE is not set, so each process trains "
                "alone. For one job, start the script with torchrun, or call "
                "torch.distributed.init_process_group first."
            )
        if slurm.is_batch_script() and (tasks := os.environ.get("SLURM_NTASKS", "1")) != "1":
            notices.warn(
                f"The SLURM job has {tasks} tasks, but the batch script has started only this "
                "process, which trains alone. For one job, put srun before the command."
            )
    device = _choose_device(device)
    backend = world.choose_backend(options.process_group_backend, device)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)
    return world.join(
        Launched(), topology, backend, device, options.timeout, options.nccl, None, options.facts()
    )


def _choose_device(asked: torch.device | str | None) -> torch.device:
    if asked is None:
        asked = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(asked)
    except (RuntimeError, TypeError):
        raise ConfigError(f"device={asked!r} must be None, 'cpu', 'cuda' or a device.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    present = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if present and present.type == device.type else 0
    index = device.index
    if index is None:  # With --gpus-per-task=1, SLURM shows each task only its own.
        index = 0 if count == 1 and "LOCAL_RANK" not in os.environ else launched.local_rank()
    if index >= count:
        raise ConfigError(
            f"device={asked!r} needs {device.type} device {index}, and this host has {count}. "
            "Start one process for each, or pass device='cpu'."
        )
    return torch.device(device.type, index)


def _task() -> slurm.Task | None:
    return None if {"WORLD_SIZE", "RANK"} <= {*os.environ} else slurm.task()


def _variable(name: str) -> str:
    if name not in os.environ:
        raise ConfigError(
            f"WORLD_SIZE is set, but {name} is not. Start the script with torchrun, or call "
            "torch.distributed.init_process_group first."
        )
    return os.environ[name]
