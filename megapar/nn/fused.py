"""Giving a model's plain layers our faster functions, for as long as an optimizer trains it."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

from torch import Tensor, nn

from megapar.nn.embedding import embedding
from megapar.nn.linear import linear
from megapar.nn.norm import rms_norm
from megapar.nn.runners import Fusable

_LLAMA = "transformers.models.llama.modeling_llama"

_Forward = Callable[[Any, Tensor], Tensor]


def _as_forward(function: _Forward) -> _Forward:
    """A method is pickled by its name, so a layer that is unpickled gets its class's own."""
    function.__name__ = "forward"
    return function


@_as_forward
def _linear(layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias)


@_as_forward
def _conv1d(layer: Any, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias, transposed=True)


@_as_forward
def _embedding(layer: nn.Embedding, input: Tensor) -> Tensor:
    if layer.max_norm is not None or layer.scale_grad_by_freq or layer.sparse:
        return nn.Embedding.forward(layer, input)
    weight, padding = layer.weight, layer.padding_idx  # A parametrization runs at each read.
    return embedding(input, weight, padding and padding % len(weight))


@_as_forward
def _rms_norm(layer: nn.RMSNorm, x: Tensor) -> Tensor:
    y = rms_norm(x, layer.weight, layer.eps)
    return nn.RMSNorm.forward(layer, x) if y is None else y


@_as_forward
def _llama_norm(layer: Any, hidden_states: Tensor) -> Tensor:
    y = rms_norm(hidden_states, layer.weight, layer.variance_epsilon)
    return type(layer).forward(layer, hidden_states) if y is None else y


def _is_llama_norm(kind: type[nn.Module]) -> bool:
    """Over a hundred of transformers' models have a copy of it, and others a norm that differs."""
    if not (kind.__module__.startswith("transformers.models.") and "RMSNorm" in kind.__name__):
        return False
    own, llama = kind.forward, importlib.import_module(_LLAMA).LlamaRMSNorm.forward
    parts = ("co_code", "co_consts", "co_names", "co_varnames")
    is_unpatched = (own.__module__, llama.__module__) == (kind.__module__, _LLAMA)
    return (
        is_unpatched
        and "variance_epsilon" in own.__code__.co_names
        and all(getattr(own.__code__, part) == getattr(llama.__code__, part) for part in parts)
    )


def _forward_for(layer: nn.Module) -> _Forward | None:
    if "forward" in vars(layer):
        return None
    if type(layer).forward is nn.Linear.forward:
        return _linear
    if type(layer).forward is nn.Embedding.forward:
        return _embedding
    if (type(layer).__module__, type(layer).__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return _conv1d
    if type(layer) is nn.RMSNorm and layer.elementwise_affine:
        return _rms_norm
    if _is_llama_norm(type(layer)):
        return _llama_norm
    return None


@contextmanager
def fused_layers(model: nn.Module) -> Iterator[None]:
    forwards = {layer: forward for layer in model.modules() if (forward := _forward_for(layer))}
    fusables = [module for module in model.modules() if isinstance(module, Fusable)]
    for module in fusables:
        module.is_fused = True
    for layer, forward in forwards.items():
        vars(layer)["forward"] = MethodType(forward, layer)
    try:
        yield
    finally:
        for module in fusables:
            module.is_fused = False
        for layer in forwards:
            del vars(layer)["forward"]
