"""Memory that comes and goes under tensors that stay.

Autograd keeps views of a weight from the forward pass for the backward one. They stay valid
because the storage is the same object, though it has no memory in between.
"""

from collections import deque

import torch
from torch import Tensor, UntypedStorage

_SPARE_BLOCKS = 4


def hollow(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a flat tensor to take views of, and then maybe to leave without memory."""
    with torch.inference_mode(False):
        return torch.empty(length, dtype=dtype, device=device)


class Lender:
    """A GPU's allocator caches blocks. The CPU's would fault in fresh pages at every use."""

    def __init__(self) -> None:
        self._spare: deque[UntypedStorage] = deque(maxlen=_SPARE_BLOCKS)

    def lend(self, flat: Tensor) -> None:
        """Give `flat` memory, with any values in it."""
        storage, nbytes = flat.untyped_storage(), flat.nbytes
        for index, spare in enumerate(self._spare):
            if spare.nbytes() == nbytes:
                del self._spare[index]
                storage._swap_data_ptr_(spare)  # type: ignore[attr-defined]
                return
        storage.resize_(nbytes)

    def take_back(self, flat: Tensor) -> None:
        storage = flat.untyped_storage()
        if flat.is_cpu and hasattr(storage, "_swap_data_ptr_"):
            self._spare.append(UntypedStorage(0, device="cpu"))
            storage._swap_data_ptr_(self._spare[-1])
        else:
            storage.resize_(0)

    def clear(self) -> None:
        self._spare.clear()
