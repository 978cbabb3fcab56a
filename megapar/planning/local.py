"""Measures this machine, in ranks of its own that all work at once, as those of a job do.

Each is `python -m megapar.planning.probe`, so the caller's process and script are left alone.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from megapar import notices, system
from megapar.errors import CommError, ConfigError
from megapar.llm.config import require_count

_TIMEOUT_S = 300
_MOST_CPU_RANKS = 1024
_SHARED_FIGURES = ("tflops", "memory_gb_s", "node_gb_s", "network_gb_s")


def measured_fields(ranks: int) -> dict[str, Any]:
    import torch

    require_count("gpus", ranks)
    cards, cores = torch.cuda.device_count(), len(system.usable_cores())
    if ranks > (most := cards or _MOST_CPU_RANKS):
        raise ConfigError(
            f"gpus={ranks} must be at most {most} on this machine, which has no network to "
            "measure. For a cluster, name a preset or a file as the hardware."
        )
    at_once = min(ranks, cards or cores)
    fields = _probed(at_once, threads=max(1, cores // ranks))
    if not cards:
        fields["memory_gib"] = system.memory_nbytes() / ranks / (1 << 30)
        if fields["memory_gib"] <= fields["reserved_gib"]:
            raise ConfigError(
                f"gpus={ranks} is more ranks than this machine's memory can start, at "
                f"{fields['reserved_gib']:.1f} GiB each."
            )
    if ranks > at_once:
        notices.warn(
            f"{ranks} ranks would share {cores} cores, so one rank's waiting is another's gain. "
            "Bubbles cost less than is predicted."
        )
        fields |= {name: fields[name] * at_once / ranks for name in _SHARED_FIGURES}
        fields |= {name: fields[name] * ranks / at_once for name in ("layer_host_us", "dropout_ns")}
    return fields | {"name": "local", "gpus_per_node": ranks}


def _probed(ranks: int, threads: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        log = stack.enter_context(open(Path(folder, "log"), "w+"))
        processes = []
        for rank in range(ranks):
            command = [sys.executable, "-m", "megapar.planning.probe", folder, rank, ranks]
            environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
            environment["LOCAL_WORLD_SIZE"] = str(ranks)
            process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, env=environment
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        try:
            has_failed = any(process.wait(_TIMEOUT_S) for process in processes)
        except subprocess.TimeoutExpired:
            raise CommError(f"Measuring this machine took over {_TIMEOUT_S} s.") from None
        if has_failed:
            log.seek(0)
            raise CommError(f"Measuring this machine failed:\n{log.read()[-2000:]}")
        return json.loads(Path(folder, "fields").read_text())
