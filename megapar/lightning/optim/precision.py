"""NeMo's precision plugin: 16-bit weights, whose fp32 masters the strategy keeps."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import HalfPrecision, Precision
from torch import nn
from torch.optim import Optimizer

from megapar.errors import ConfigError, suggestion
from megapar.fields import FLAG, check_values, one_of
from megapar.lightning.base import BaseStrategy
from megapar.lightning.optim.config import SCALING_RULES, WEIGHT_DTYPE, OptimizerConfig

_SPELLINGS: dict[Any, tuple[str, ...]] = {
    "bf16-mixed": ("bf16", "bf16-mixed"),
    "16-mixed": ("16", "16-mixed", "fp16", "fp16-mixed"),
    "32-true": ("32", "32-true", "fp32"),
}
_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_HALF = {torch.bfloat16: HalfPrecision("bf16-true"), torch.float16: HalfPrecision("16-true")}

# NeMo's arguments for Transformer Engine, with the values that leave it off.
_LOW_PRECISION = {
    "fp8": None,
    "fp8_recipe": "delayed",
    "fp8_margin": 0,
    "fp8_amax_history_len": 1,
    "fp8_amax_compute_algo": "most_recent",
    "fp8_wgrad": True,
    "fp8_dot_product_attention": False,
    "fp8_multi_head_attention": False,
    "fp8_params": False,
    "fp8_param_gather": False,
    "fp4": None,
    "fp4_recipe": "nvfp4",
    "first_last_layers_bf16": False,
    "num_layers_at_start_in_bf16": 0,
    "num_layers_at_end_in_bf16": 0,
    "reuse_grad_buf_for_mxfp8_param_ag": False,
}
_RULES = {
    "params_dtype": WEIGHT_DTYPE,
    "pipeline_dtype": WEIGHT_DTYPE.or_none(),
    "autocast_dtype": WEIGHT_DTYPE,
    "autocast_enabled": FLAG,
    "grad_reduce_in_fp32": FLAG,
    **{f"fp16_{name}": rule for name, rule in SCALING_RULES.items()},
}


class MegatronMixedPrecision(Precision):
    """Casts the weights and the batch to 16 bits. Gradients are accumulated in fp32.

    Args:
        precision: "bf16-mixed", "16-mixed" or "32", or another of NeMo's spellings.
        params_dtype: The dtype in which `configure_model` makes weights, before they are cast.
        pipeline_dtype: The strategy's `pipeline_dtype`, unless it has its own.
        autocast_dtype: By default that of `precision`.
        autocast_enabled: Run steps under `torch.autocast` as well.
        grad_reduce_in_fp32: Sum gradients between ranks in fp32, or else in 16 bits.
        fp16_loss_scale: This and those after it are as in `OptimizerConfig`.
    """

    def __init__(
        self,
        precision: str | int,
        params_dtype: torch.dtype | None = None,
        pipeline_dtype: torch.dtype | None = None,
        autocast_dtype: torch.dtype | None = None,
        autocast_enabled: bool = False,
        grad_reduce_in_fp32: bool = True,
        *,
        fp16_loss_scale: float | None = OptimizerConfig.loss_scale,
        fp16_initial_loss_scale: float = OptimizerConfig.initial_loss_scale,
        fp16_min_loss_scale: float = OptimizerConfig.min_loss_scale,
        fp16_loss_scale_window: int = OptimizerConfig.loss_scale_window,
        fp16_hysteresis: int = OptimizerConfig.hysteresis,
        **low_precision: Any,
    ) -> None:
        _refuse_low_precision(low_precision)
        self.precision = _canonical(precision)
        self.params_dtype = params_dtype or torch.float32
        self.dtype = _DTYPES.get(self.precision, self.params_dtype)  # Of the weights in training.
        self.pipeline_dtype = pipeline_dtype
        self.autocast_dtype, self.autocast_enabled = autocast_dtype or self.dtype, autocast_enabled
        self.grad_reduce_in_fp32 = grad_reduce_in_fp32
        self.fp16_loss_scale = fp16_loss_scale
        self.fp16_initial_loss_scale = fp16_initial_loss_scale
        self.fp16_min_loss_scale = fp16_min_loss_scale
        self.fp16_loss_scale_window = fp16_loss_scale_window
        self.fp16_hysteresis = fp16_hysteresis
        self._device_type = "cpu"
        check_values(self, _RULES)
        check_values(self, {"params_dtype": one_of(*dict.fromkeys((torch.float32, self.dtype)))})

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        module = next(m for m in model.modules() if isinstance(m, LightningModule))
        strategy = module.trainer.strategy
        if not isinstance(strategy, BaseStrategy):
            raise ConfigError(
                f"MegatronMixedPrecision needs MegatronStrategy, which keeps the fp32 weights. "
                f"With {type(strategy).__name__}, use Trainer(precision=) instead."
            )
        self._device_type = strategy.root_device.type
        return model, optimizers, lr_schedulers

    def tensor_init_context(self) -> AbstractContextManager[Any]:
        half = _HALF.get(self.params_dtype)
        return half.tensor_init_context() if half else nullcontext()

    def convert_module(self, module: nn.Module) -> nn.Module:
        return module.to(self.dtype) if self.dtype in _HALF else module

    def convert_input(self, data: Any) -> Any:
        converted = _HALF[self.dtype].convert_input(data) if self.dtype in _HALF else data
        if isinstance(data, dict) and "loss_mask" in data:  # Its sum would be rounded.
            converted["loss_mask"] = data["loss_mask"]
        return converted

    @contextmanager
    def forward_context(self) -> Iterator[None]:
        is_enabled = self.autocast_enabled and self.autocast_dtype in _HALF
        autocast = torch.autocast(self._device_type, self.autocast_dtype, is_enabled, False)
        with autocast if is_enabled else nullcontext():
            yield


def _canonical(precision: object) -> Any:
    for name, spellings in _SPELLINGS.items():
        if str(precision).lower() in spellings:
            return name
    raise ConfigError(
        f"MegatronMixedPrecision needs 'bf16-mixed', '16-mixed' or '32', and got {precision!r}."
    )


def _refuse_low_precision(given: dict[str, Any]) -> None:
    for name, value in given.items():
        if name not in _LOW_PRECISION:
            hint = suggestion(name, [*_RULES, *_LOW_PRECISION])
            raise ConfigError(f"MegatronMixedPrecision has no argument {name!r}.{hint}")
        if value not in (None, _LOW_PRECISION[name]):
            raise ConfigError(
                f"{name}={value!r} is for fp8 or fp4, which need NVIDIA's Transformer Engine and "
                "are not supported. Leave it out, and train in bf16."
            )
