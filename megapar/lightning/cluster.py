"""Holds `devices` and `num_nodes` to what the launcher has started.

Where they differ, Lightning may wait for ranks that never come, use fewer devices than it has,
or fail on some ranks only.
"""

import os

import torch.distributed as dist
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from megapar import slurm
from megapar.errors import ConfigError

__all__ = ["check_shape", "has_address", "require_address"]


def check_shape(cluster: ClusterEnvironment | None, devices: int, num_nodes: int) -> None:
    """Every rank comes to the same verdict, as long as the hosts have equally many."""
    if isinstance(cluster, TorchElasticEnvironment):
        launcher, size = "torchrun", cluster.world_size()
        here = int(os.environ.get("LOCAL_WORLD_SIZE", devices))
        advice = "Give devices= its --nproc-per-node, and num_nodes= its --nnodes."
    elif isinstance(cluster, SLURMEnvironment) and "SLURM_NTASKS" in os.environ:
        launcher, size = "srun", cluster.world_size()
        here = int(os.environ.get("SLURM_NTASKS_PER_NODE", devices))
        advice = "Give devices= its --ntasks-per-node, and num_nodes= its --nodes."
        if size > 1 and slurm.is_batch_script():
            raise ConfigError(
                f"The SLURM job has {size} tasks, but the batch script has started only this "
                "process, which would wait for the others. Put srun before the command."
            )
    else:
        return
    if devices * num_nodes != size or devices < here:
        raise ConfigError(
            f"devices={devices} and num_nodes={num_nodes} do not fit the {size} ranks that "
            f"{launcher} has started, {min(here, size)} of them on this host. {advice}"
        )


def has_address() -> bool:
    """Ask before Lightning's launcher has run, since it makes one up."""
    return "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ


def require_address(cluster: ClusterEnvironment | None, num_nodes: int, was_given: bool) -> None:
    """With no launcher, each host would otherwise wait for the others at an address of its own."""
    if type(cluster) is SLURMEnvironment and (task := slurm.task()):
        # Lightning takes the job's first node, on which this step may have no task.
        os.environ["MASTER_ADDR"] = task.main_address
    if type(cluster) is not LightningEnvironment or num_nodes == 1 or dist.is_initialized():
        return
    if not was_given and slurm.is_ignored():
        raise ConfigError(
            f"num_nodes={num_nodes}, but SLURM's variables are ignored in a job that is named "
            f"{os.environ['SLURM_JOB_NAME']!r}. Give srun another --job-name."
        )
    if not was_given and cluster.main_address == "127.0.0.1":
        raise ConfigError(
            f"num_nodes={num_nodes}, but no launcher has started this process. Use torchrun or "
            "srun, or set MASTER_ADDR, MASTER_PORT and NODE_RANK on each host."
        )
