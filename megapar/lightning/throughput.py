"""A callback that logs the whole job's tokens a second, and its model FLOP utilisation.

Lightning's `ThroughputMonitor` waits for the GPU at every batch, and takes every rank for a
replica. This one reads only the host's clock: a host can be ahead of its GPU by no more than the
queue of launches, so over a logging interval both run at one rate.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from megapar import batches, notices
from megapar.errors import ConfigError
from megapar.fields import POSITIVE, Rule
from megapar.flops import DecoderFlops
from megapar.lightning import internals
from megapar.lightning.base import BaseStrategy
from megapar.model import ModelShare
from megapar.placement import Table

__all__ = ["Throughput"]

_TOKEN_KEYS = ("tokens", "input_ids")
_RULES = {
    "flops_per_token": POSITIVE.or_none(),
    "peak_flops": POSITIVE.or_none(),
    "count_tokens": Rule(callable, "a function from a batch to a number").or_none(),
}
_DTYPES = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}


class Throughput(Callback):
    """Logs `tokens_per_second`, `tflops_per_device` and `mfu`, every `log_every_n_steps` steps.

    They are means since the last time. The first step of a fit and validation are left out.

    Args:
        flops_per_token: Of the whole model's forward and backward pass. By default they are worked
            out, for a `GPTModel` or a causal language model of transformers.
        peak_flops: A second, of one device. By default the figure that Lightning has for the card.
        count_tokens: Given one replica's batch, returns a number or a tensor of one. By default
            the size of its "tokens" or "input_ids", or of its first matrix of whole numbers.
    """

    def __init__(
        self,
        flops_per_token: float | None = None,
        peak_flops: float | None = None,
        count_tokens: Callable[[Any], Tensor | int] | None = None,
    ) -> None:
        self.flops_per_token, self.peak_flops = flops_per_token, peak_flops
        self.count_tokens = count_tokens
        for name, rule in _RULES.items():
            rule.check(f"Throughput's {name}", getattr(self, name))
        self._decoder: DecoderFlops | None = None
        self._peak: float | None = None
        self._step = 0
        self._since: float | None = None  # None until a step has ended.
        self._paused = 0.0
        self._tokens: Tensor | float = 0
        self._flops: Tensor | float = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step, self._since = trainer.global_step, None
        if not internals.log_interval(trainer):
            notices.warn("Throughput does not apply with log_every_n_steps=0.")
        if self.flops_per_token is None:
            share = ModelShare.find(pl_module)
            self._decoder = DecoderFlops.of(
                pl_module, share.table if share else Table(pl_module, 1)
            )
        device, dtype = trainer.strategy.root_device, trainer.precision.partition("-")[0]
        self._peak = self.peak_flops or internals.peak_flops(
            device, _DTYPES.get(dtype, torch.float32)
        )
        if self._peak and not (self.flops_per_token or self._decoder):
            notices.warn("Throughput logs no mfu for this model. Give it flops_per_token.")
        elif not self._peak and (self.flops_per_token or device.type != "cpu"):
            notices.warn(
                f"Throughput logs no mfu on this {device.type} device. Give it peak_flops."
            )

    def on_validation_start(self, *_: Any) -> None:
        self._paused = time.perf_counter()

    def on_validation_end(self, *_: Any) -> None:
        if self._since is not None:
            self._since += time.perf_counter() - self._paused

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._count(trainer, batch)
        step, every = trainer.global_step, internals.log_interval(trainer)
        has_stepped, self._step = step != self._step, step
        if not (has_stepped and every) or (self._since is not None and step % every):
            return
        now = time.perf_counter()
        if self._since is not None:
            for name, rate in self._rates(trainer, now - self._since).items():
                internals.log(pl_module, name, rate, on_step=True, on_epoch=False)
        self._since, self._tokens, self._flops = now, 0, 0

    def _count(self, trainer: Trainer, batch: Any) -> None:
        ids = _token_ids(batch)
        if self.count_tokens is not None:
            tokens = self.count_tokens(batch)
        elif ids is not None:
            tokens = ids.numel()
        else:
            raise ConfigError(
                "Throughput finds no matrix of token ids in the batch. Give it count_tokens, a "
                "function from a batch to the number of its tokens."
            )
        if isinstance(trainer.strategy, BaseStrategy) and trainer.strategy._feeder.is_padding:
            return
        each = self.flops_per_token or 0
        if self._decoder is not None:
            each = (
                self._decoder.of_weights if ids is None else self._decoder.per_token(ids.size(-1))
            )
        self._tokens, self._flops = self._tokens + tokens, self._flops + each * tokens

    def _rates(self, trainer: Trainer, seconds: float) -> dict[str, Tensor]:
        """All ranks must call. The sums stay on the device, for a logger to read."""
        strategy = trainer.strategy
        zero = torch.zeros((), device=strategy.root_device)
        own = torch.stack([zero + each for each in (self._tokens, self._flops / 1e12, seconds)])
        tokens, tflops, mean_s = strategy.reduce(own, reduce_op="mean")
        replicas = (getattr(strategy, "distributed_sampler_kwargs", None) or {}).get(
            "num_replicas", 1
        )
        rates = {"tokens_per_second": tokens * replicas / mean_s}
        if self.flops_per_token or self._decoder:
            rates["tflops_per_device"] = tflops * replicas / trainer.world_size / mean_s
            if self._peak:
                rates["mfu"] = rates["tflops_per_device"] * (1e12 / self._peak)
        return rates


def _token_ids(batch: Any) -> Tensor | None:
    named = [batch.get(key) for key in _TOKEN_KEYS] if isinstance(batch, Mapping) else []
    for each in (*named, *batches.tensors(batch)):
        if isinstance(each, Tensor) and each.ndim > 1 and each.dtype in (torch.int32, torch.int64):
            return each
    return None
