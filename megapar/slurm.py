"""What SLURM's variables say about this process."""

import os
import re
from dataclasses import dataclass

__all__ = ["Task", "is_batch_script", "is_ignored", "task"]

_INTERACTIVE = ("bash", "interactive")  # Job names. A shell has a task's variables too.


@dataclass(frozen=True)
class Task:
    """One of several processes that `srun` has started."""

    rank: int
    local_rank: int
    size: int
    local_size: int | None
    hosts: int
    step: str  # Such as "4711.0".
    main_address: str
    main_port: int


def task() -> Task | None:
    """Return None outside SLURM, for a lone task, and under a launcher that `srun` has started."""
    variables = os.environ
    size = int(variables.get("SLURM_NTASKS", 1))
    if size == 1 or "SLURM_PROCID" not in variables or "TORCHELASTIC_RUN_ID" in variables:
        return None
    if is_ignored() or is_batch_script():
        return None
    nodes = variables.get("SLURM_STEP_NODELIST") or variables.get("SLURM_NODELIST", "127.0.0.1")
    job, per_node = variables.get("SLURM_JOB_ID", "0"), variables.get("SLURM_NTASKS_PER_NODE", "")
    return Task(
        rank=int(variables["SLURM_PROCID"]),
        local_rank=int(variables.get("SLURM_LOCALID", 0)),
        size=size,
        local_size=int(per_node) if per_node.isdecimal() else None,
        hosts=int(variables.get("SLURM_NNODES", 1)),
        step=f"{job}.{variables.get('SLURM_STEP_ID', 0)}",
        main_address=variables.get("MASTER_ADDR") or _first_of(nodes),
        main_port=int(variables.get("MASTER_PORT", 15000 + int(job) % 10000)),
    )


def is_ignored() -> bool:
    """Whether the job has the name of a shell's, in which Lightning heeds none of the variables."""
    return os.environ.get("SLURM_JOB_NAME") in _INTERACTIVE


def is_batch_script() -> bool:
    """Whether `sbatch` runs this process without `srun`: alone, with the variables of task 0."""
    return "SLURMD_NODENAME" in os.environ and not {"SLURM_STEP_ID", "SLURM_STEPID"} & {*os.environ}


def _first_of(nodes: str) -> str:
    """Return "r1n03" for "r[1-2]n[03-05,09],spare"."""
    return re.split("[, ]", re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes))[0]
