"""Stand-ins for the weights of other stages: the right shape, no memory, and NaN if ever used."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from megapar.nn.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding

_EMBEDDINGS = (nn.Embedding, VocabParallelEmbedding)
_LINEARS = (nn.Linear, ColumnParallelLinear, RowParallelLinear)


def junk(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full(
        shape, torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device
    )


def ghost(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return one element that claims `shape`."""
    return junk((), dtype, device).expand(shape)


def skip_work(layer: nn.Module) -> None:
    """Have a layer whose weight is a ghost return shapes only, since a GEMM would expand it."""
    if type(layer) in _EMBEDDINGS:
        vars(layer)["forward"] = MethodType(_embedding_shape, layer)
    elif type(layer) in _LINEARS:
        vars(layer)["forward"] = MethodType(_linear_shape, layer)


def _embedding_shape(layer: nn.Embedding, input: Tensor) -> Tensor:
    return _from_ghost(layer.weight, (*input.shape, layer.embedding_dim), layer.weight.dtype)


def _linear_shape(layer: Any, input: Tensor) -> Tensor:
    width, dtype = layer.out_features, layer.weight.dtype
    if type(layer) is ColumnParallelLinear and layer.output == "split" and not layer.region.whole:
        width = layer.split.share(layer.region.group.index)
    if torch.is_autocast_enabled(input.device.type):
        dtype = torch.get_autocast_dtype(input.device.type)
    return _from_ghost(layer.weight, (*input.shape[:-1], width), dtype)


def _from_ghost(weight: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    # Computed from the weight, so that the trace sees where its values would have gone.
    return (
        weight.detach()
        .as_strided(shape, (0,) * len(shape))
        .to(dtype)
        .clone(memory_format=torch.contiguous_format)
    )
