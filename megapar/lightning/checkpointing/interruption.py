"""Whether a checkpoint can be saved after an exception, which may have struck only some ranks.

The others may be inside a step's collectives, so they are asked through the job's store, where a
rank that does not come holds nobody up for long.
"""

import inspect
import sys
import traceback
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from megapar import monitor
from megapar.optim.consistency import ReplicaCheck
from megapar.optim.sharded import ShardedOptimizer
from megapar.state import optimizer

PATIENCE = timedelta(seconds=30)


@monitor.waiting("the meeting for a save on exception")
def all_can_save(name: str, size: int) -> bool:
    """Return whether `size` ranks call with this `name` in time. Those that do, get one answer."""
    if _struck_a_change():
        return False
    if size == 1:
        return True
    try:
        store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
        if store.add("present", 1) == size:
            store.compare_set("verdict", "", "all")
        with suppress(dist.DistStoreError):
            store.wait(["verdict"], PATIENCE)
        return store.compare_set("verdict", "", "some") == b"all"
    except dist.DistError:  # The store lives in a rank, which may have ended.
        return False


def _struck_a_change() -> bool:
    """Whether the exception that is being handled may have left, or has found, weights spoilt."""
    functions = inspect.unwrap(ShardedOptimizer.step), optimizer.load, ReplicaCheck.compare
    changes = [function.__code__ for function in functions]
    return any(frame.f_code in changes for frame, _ in traceback.walk_tb(sys.exc_info()[2]))
