"""What a GPU waits for, as torch's flight recorder has it.

NCCL's calls return at once, so no stack shows them, and at the time-out torch ends the process
before any other rank can be asked where it is. This lets the monitor get there first.
"""

import json
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

_MARGIN_S = 30  # By which this comes before torch, but at most a quarter of the time-out.
_LOOKS = 8  # In that margin.


class Recorder:
    """`dump(with_entries, only_unfinished)` is torch's. `is_busy` asks the compute stream."""

    def __init__(
        self, dump: Callable[[bool, bool], bytes], is_busy: Callable[[], bool], timeout: timedelta
    ) -> None:
        self._dump, self._is_busy, self._timeout_s = dump, is_busy, timeout.total_seconds()
        self._margin_s = min(_MARGIN_S, self._timeout_s / 4)
        self._counts: dict[str, Any] = {}
        self._moved_s = self._looked_s = time.monotonic()

    @classmethod
    def of(cls, device: torch.device, timeout: timedelta) -> "Recorder | None":
        dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", None)
        if device.type != "cuda" or dump is None:
            return None
        stream = torch.cuda.current_stream(device)
        return cls(dump, lambda: not stream.query(), timeout)

    def waits(self) -> str:
        try:
            if not self._is_busy():
                return ""
        except RuntimeError:  # A kernel has failed, which the main thread will hear of too.
            return ""
        entries = json.loads(self._dump(True, True)).get("entries", [])
        for entry in entries:
            if not entry["retired"]:
                operation = entry["profiling_name"].partition(":")[2]
                return f"{operation} on group {entry['process_group'][1]}, on its GPU"
        return "its GPU"

    def stall(self) -> str:
        now_s = time.monotonic()
        if now_s < self._looked_s + self._margin_s / _LOOKS:
            return ""
        self._looked_s = now_s
        counts = json.loads(self._dump(False, True)).get("pg_status", {})
        is_behind = any(
            group["last_completed_collective"] != group["last_enqueued_collective"]
            for group in counts.values()
        )
        if counts != self._counts or not is_behind:
            self._counts, self._moved_s = counts, now_s
        waited_s = now_s - self._moved_s
        if waited_s < self._timeout_s - self._margin_s or not (operation := self.waits()):
            return ""
        return (
            f"has waited {waited_s:.0f} s in {operation}, which is nearly "
            f"timeout={self._timeout_s:g} s."
        )
