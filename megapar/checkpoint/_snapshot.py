"""Copies of a rank's tensors at one moment, in host memory that is kept from save to save.

Fresh memory costs a page fault for every page, several times the copy itself, and pinning it costs
more. A device's tensors are copied in the order of its stream, so training goes on at once.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from megapar import system
from megapar._core import checkpoint as _core
from megapar.checkpoint._pending import Pending
from megapar.checkpoint._tensors import is_plain
from megapar.errors import CheckpointError

_ALIGNMENT = 64
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device.


class Buffer:
    """Room for one snapshot. It is free again once `user` is done."""

    def __init__(self) -> None:
        self.user: Pending | None = None
        self._memory: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._is_pinned = False
        self._copying: list[tuple[int, torch.Event]] = []  # With the index of its device.

    def fill(self, tensors: Sequence[torch.Tensor]) -> list[NDArray[np.uint8]]:
        """Start copying, and return the bytes of each tensor. They are valid after `wait`."""
        starts = np.cumsum([0, *(each.nbytes + -each.nbytes % _ALIGNMENT for each in tensors)])
        devices = {each.device for each in tensors if not each.is_cpu}
        self._reserve(int(starts[-1]), pin=any(device.type == "cuda" for device in devices))
        parts = [
            self._memory[at:][: each.nbytes] for at, each in zip(starts, tensors, strict=False)
        ]
        with torch.inference_mode():
            for part, tensor in zip(parts, tensors, strict=True):
                if tensor.is_cpu and is_plain(tensor):
                    _core.copy(part, tensor, torch.get_num_threads())
                else:
                    copy = torch.from_numpy(part).view(tensor.dtype).view(tensor.shape)
                    copy.copy_(tensor, non_blocking=tensor.is_cuda)
        self._copying = [
            (each.index, torch.accelerator.current_stream(each).record_event()) for each in devices
        ]
        return parts

    def wait(self) -> None:
        while self._copying:
            index, event = self._copying.pop()
            with torch.accelerator.device_index(index):  # Or a new thread makes a context on GPU 0.
                event.synchronize()

    def release(self) -> None:
        self.wait()
        if self._is_pinned:
            _cudart().cudaHostUnregister(self._memory.ctypes.data)
        self._memory, self._is_pinned = np.empty(0, np.uint8), False

    def __del__(self) -> None:
        if self._is_pinned:
            with suppress(Exception):  # At exit, CUDA may have gone first.
                self.release()

    def _reserve(self, nbytes: int, *, pin: bool) -> None:
        if nbytes > self._memory.nbytes:
            self.release()
            # Shared with a forked loader, every page would be copied again at the next save.
            self._memory = np.frombuffer(system.private_pages(nbytes), np.uint8)
        if pin and not self._is_pinned:
            # Not torch's pinned allocator, which rounds up to a power of two.
            memory = self._memory
            if status := int(
                _cudart().cudaHostRegister(memory.ctypes.data, len(memory), _PORTABLE)
            ):
                raise CheckpointError(
                    f"{len(memory)} bytes of host memory cannot be pinned (CUDA error {status}). "
                    "Save with async_save=False, which needs none"
                )
            self._is_pinned = True


class Buffers:
    """A saver's buffers. Another is made only when a save starts while all are being written."""

    def __init__(self) -> None:
        self._buffers: list[Buffer] = []  # The least recently used first.

    def take(self, limit: int) -> Buffer:
        free = [each for each in self._buffers if each.user is None or each.user.done()]
        if not free and len(self._buffers) < limit:
            self._buffers.append(Buffer())
            return self._buffers[-1]
        buffer = free[-1] if free else self._buffers[0]
        if buffer.user:
            buffer.user.join()
        self._buffers.remove(buffer)
        self._buffers.append(buffer)
        return buffer

    def release(self) -> None:
        while self._buffers:
            self._buffers.pop().release()


def _cudart() -> Any:
    return torch.cuda.cudart()
