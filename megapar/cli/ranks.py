"""What a launcher has told this process, for use before there is a process group."""

import os

from megapar import launched, slurm
from megapar.errors import ConfigError

__all__ = ["is_first", "launched_shape"]


def is_first() -> bool:
    """Whether this is rank 0, or will be."""
    return launched.rank() == 0


def launched_shape() -> tuple[str, int, int] | None:
    """Return the launcher that started this process, its number of hosts, and of ranks on each."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        per_host = int(os.environ["LOCAL_WORLD_SIZE"])
        return "torchrun", int(os.environ["WORLD_SIZE"]) // per_host, per_host
    if slurm.is_batch_script() and int(os.environ.get("SLURM_NNODES", 1)) > 1:
        raise ConfigError(
            f"The SLURM job has {os.environ['SLURM_NNODES']} nodes, but the batch script runs on "
            "the first only. Put srun before the command."
        )
    if not (task := slurm.task()):
        return None
    if task.local_size is None:
        raise ConfigError(
            f"srun has started {task.size} tasks without --ntasks-per-node, so the nodes may have "
            "different numbers of them. Give it in place of --ntasks."
        )
    return "srun", task.hosts, task.local_size
