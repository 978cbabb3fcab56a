"""One layout, what is predicted of it, and the strategy that runs it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from megapar.lightning import MegatronStrategy

# In the order of csrc/plan/plan.h.
TIME_KINDS = "compute", "recompute", "tensor", "context", "expert", "data", "bubble", "optimizer"
MEMORY_KINDS = "weights", "gradients", "optimizer", "activations", "reserved"


class _Call(NamedTuple):
    """Of a class of `megapar`. The text and the object are both made from this."""

    name: str
    arguments: dict[str, Any]

    def source(self, indent: str = "") -> str:
        inner = indent + "    "
        lines = (
            f"{inner}{name}={value.source(inner) if isinstance(value, _Call) else _text(value)},\n"
            for name, value in self.arguments.items()
        )
        return f"megapar.{self.name}(\n{''.join(lines)}{indent})"

    def make(self) -> Any:
        from megapar import lightning

        made = {n: v.make() if isinstance(v, _Call) else v for n, v in self.arguments.items()}
        return getattr(lightning, self.name)(**made)


def _text(value: object) -> str:
    return repr(value).replace("'", '"')


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A layout, and predictions for it. docs/planning.md describes each field."""

    tp: int
    pp: int
    cp: int
    ep: int
    etp: int
    dp: int
    sequence_parallel: bool
    schedule: str
    chunks: int
    micro_batch: int
    microbatches: int
    recompute: str
    sharding: str
    zero3_size: int | None
    precision: str
    overlaps: bool
    step_seconds: float
    tokens_per_second: float
    tflops_per_gpu: float
    mfu: float
    memory_gib: float
    seconds: dict[str, float]
    gib: dict[str, float]

    @property
    def code(self) -> str:
        """The call of `MegatronStrategy`, to paste."""
        return self._call().source()

    def strategy(self) -> "MegatronStrategy":
        return self._call().make()

    def _call(self) -> _Call:
        is_looped = self.schedule not in ("zbv", "dualpipev")
        given = {
            "tensor_model_parallel_size": self.tp > 1 and self.tp,
            "sequence_parallel": self.sequence_parallel,
            "pipeline_model_parallel_size": self.pp > 1 and self.pp,
            "virtual_pipeline_model_parallel_size": is_looped and self.chunks > 1 and self.chunks,
            "pipeline_schedule": self.pp > 1 and self.schedule,
            "context_parallel_size": self.cp > 1 and self.cp,
            "expert_model_parallel_size": self.ep > 1 and self.ep,
            "expert_tensor_parallel_size": self.etp != self.tp and self.etp,
            "micro_batch_size": self.micro_batch,
            "recompute_granularity": self.recompute != "none" and self.recompute,
            "lazy_init": True,
            **self._sharding(),
        }
        return _Call("MegatronStrategy", {name: value for name, value in given.items() if value})

    def _sharding(self) -> dict[str, Any]:
        if self.sharding == "layerzero":
            keys = {"zero3_size": self.zero3_size, "param_dtype": None, "reduce_dtype": None}
            return {"layerzero": _Call("LayerZeROConfig", keys)}
        if self.sharding == "optim_grads_params":
            return {"fsdp": "megatron"}
        overlaps = self.overlaps and self.dp * self.cp > 1
        if self.sharding == "optim" and not overlaps:
            return {}
        shards, is_fsdp = self.sharding != "no_shard", self.sharding == "optim_grads"
        fields = {
            "use_distributed_optimizer": shards,
            "data_parallel_sharding_strategy": is_fsdp and self.sharding,
            "grad_reduce_in_fp32": True,
            "check_for_nan_in_grad": True,
            "overlap_grad_reduce": overlaps,
            "overlap_param_gather": overlaps and shards,
        }
        config = _Call("DistributedDataParallelConfig", {n: v for n, v in fields.items() if v})
        return {"fsdp": is_fsdp and "megatron", "ddp": config}
