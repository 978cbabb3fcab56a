"""What its launcher has told this process of its place, before it has joined the others."""

import os

from megapar import slurm

__all__ = ["job_name", "local_rank", "local_size", "rank"]

# Lightning's launcher sets LOCAL_RANK but not RANK.
_RANKS = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "JSM_NAMESPACE_RANK")


def rank() -> int:
    if "RANK" not in os.environ and (task := slurm.task()):
        return task.rank
    return next((int(os.environ[name]) for name in _RANKS if name in os.environ), 0)


def local_rank() -> int:
    task = slurm.task()
    return int(os.environ.get("LOCAL_RANK", task.local_rank if task else 0))


def local_size() -> int | None:
    """Return the number of ranks on this host, where that is told."""
    task = slurm.task()
    size = os.environ.get("LOCAL_WORLD_SIZE", task and task.local_size)
    return int(size) if size else None


def job_name(size: int) -> str:
    """Return what all `size` ranks of this job know it by, or "" if that cannot be told."""
    if run := os.environ.get("TORCHELASTIC_RUN_ID"):
        return f"torchrun's job {run}"
    task = slurm.task()
    return f"SLURM's step {task.step}" if task and task.size == size else ""
