"""What a launcher has told this process, for use before there is a process group."""

import os

__all__ = ["is_first", "local_rank", "torchrun_shape"]


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def is_first() -> bool:
    """Whether this is rank 0, or will be. Lightning's launcher sets LOCAL_RANK but not RANK."""
    return int(os.environ.get("RANK", local_rank())) == 0


def torchrun_shape() -> tuple[int, int] | None:
    """Return the number of hosts and of ranks on each, if torchrun started this process."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    per_host = int(os.environ["LOCAL_WORLD_SIZE"])
    return int(os.environ["WORLD_SIZE"]) // per_host, per_host
