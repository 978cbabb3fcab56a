"""torch's tensors as the bytes that a checkpoint holds: their dtypes, memory and limits."""

import numpy as np
import torch
from numpy.typing import NDArray

from megapar.checkpoint._chunks import DTYPES

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}


def is_plain(tensor: torch.Tensor) -> bool:
    """Return whether the memory of `tensor` is its elements, row-major."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def memory_of(tensor: torch.Tensor) -> NDArray[np.uint8]:
    """Return the bytes of a plain CPU tensor. `.numpy()` would make it unresizable for good."""
    return np.asarray(_Memory(tensor)) if tensor.numel() else np.empty(0, np.uint8)


class _Memory:
    def __init__(self, tensor: torch.Tensor) -> None:
        self._owner = tensor
        data, shape = (tensor.data_ptr(), False), (tensor.nbytes,)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": shape, "data": data}


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` as plain, contiguous CPU memory, copying only if it is not."""
    return tensor.detach().resolve_conj().resolve_neg().contiguous().cpu()


def why_unstorable(tensor: torch.Tensor) -> str | None:
    """Return what is wrong with `tensor`, as in "a tensor that ...", or None."""
    if tensor.dtype not in DTYPE_NAMES:
        return f"has the unsupported dtype {tensor.dtype}"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is not dense"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, not plain memory"
    if tensor.numel() and (tensor.is_meta or not tensor.untyped_storage().nbytes()):
        return "has no memory (it is on the meta device, or was freed)"
    return None
