"""What a microbatch weighs in the loss of its step.

A scalar loss hides its divisor, so the weight must be the count that the loss is a mean over.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from megapar import batches
from megapar.errors import ConfigError

LossWeight = Callable[[Any], Tensor | float]


def own_of(model: nn.Module) -> LossWeight | None:
    own = getattr(model, "loss_weight", None)
    return own if callable(own) and not isinstance(own, nn.Module) else None


def default_for(model: nn.Module) -> LossWeight:
    """The model's own `loss_weight`, the labels that a Hugging Face head counts, or samples."""
    if (own := own_of(model)) is not None:
        return own
    heads = [module for module in model.modules() if hasattr(module, "_tp_plan")]
    if not heads:
        return batches.count_samples
    # Nothing predicts the first token, so a causal head drops its label.
    first = int(any(map(_is_causal, heads)))

    def counted_labels(batch: Any) -> Tensor | int:
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            return batches.count_samples(batch)
        if isinstance(shifted := batch.get("shift_labels"), Tensor):  # The head prefers them.
            return (shifted != -100).sum()
        is_sequence = labels.ndim > 1 and labels.shape[-1] > 1  # Or each sample has one class.
        return ((labels[..., first:] if is_sequence else labels) != -100).sum()

    return counted_labels


def weigh(loss_weight: LossWeight, microbatch: Any, device: torch.device) -> Tensor:
    """Return the weight as a float64 scalar on `device`, without waiting for it."""
    weight = loss_weight(microbatch)
    if isinstance(weight, Tensor) and weight.numel() == 1:
        return weight.detach().reshape(()).to(device, torch.float64)
    if isinstance(weight, Tensor) or not hasattr(weight, "__float__") or not weight >= 0:
        raise ConfigError(
            f"loss_weight returned {weight!r}, but a weight is one number of at least 0, such "
            "as the count of tokens that the loss is a mean over."
        )
    return torch.full((), float(weight), dtype=torch.float64, device=device)


def _is_causal(head: Any) -> bool:
    name = type(head).__name__
    if name.endswith("ForConditionalGeneration"):  # As is a language model that also sees images.
        return not head.config.is_encoder_decoder
    return name.endswith(("ForCausalLM", "LMHeadModel"))
