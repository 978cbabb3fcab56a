"""`plan`: the fastest layouts of a job, or why there is none."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from megapar import notices
from megapar._core import plan as _core
from megapar.errors import ConfigError
from megapar.fields import check_names, whole_number
from megapar.llm.config import GPTConfig
from megapar.planning.choices import Choices, named
from megapar.planning.hardware import GIB, Hardware
from megapar.planning.plans import MEMORY_KINDS, TIME_KINDS, Plan

_MOST_GPUS_OFFERED = 1 << 17
_NEARLY_FULL = 0.95
_COUNTS_PER_DOUBLING = 32  # Of those that are tried, once there are more.


def plan(
    config: GPTConfig | Mapping[str, Any],
    *,
    gpus: int,
    hardware: Hardware | str | os.PathLike[str],
    global_batch: int,
    tp: int | None = None,
    pp: int | None = None,
    cp: int | None = None,
    ep: int | None = None,
    etp: int | None = None,
    sequence_parallel: bool | None = None,
    schedule: str | None = None,
    chunks: int | None = None,
    micro_batch: int | None = None,
    recompute: str | None = None,
    sharding: str | None = None,
    top: int = 5,
) -> list[Plan]:
    """Return the `top` fastest layouts that fit in memory, each with parallel sizes of its own.

    Args:
        config: The model's shape, or a dict of its fields.
        hardware: A `Hardware`, a preset's name, a file, or "local" to measure this machine.
        global_batch: Sequences in a step, over all replicas.

    The other arguments each fix a part of the layout. If there is no layout, a `ConfigError` says
    why, and what would do.
    """
    config = _checked(config)
    for name, value in {"gpus": gpus, "global_batch": global_batch, "top": top}.items():
        whole_number(1).check(name, value)
    gpus, global_batch = int(gpus), int(global_batch)
    if top > _core.MOST_ESTIMATES:
        raise ConfigError(f"top={top} must be at most {_core.MOST_ESTIMATES}.")
    sizes = tp, pp, cp, ep, etp
    fixed = Choices(*sizes, sequence_parallel, micro_batch, recompute, sharding, schedule, chunks)
    fixed.check(config, gpus)
    job = _Job(config, resolve(hardware, gpus), gpus, global_batch, fixed)
    if plans := job.search(top).plans:
        _say_what_is_assumed(job, plans)
        return plans
    found = job.search(1, _core.SMALLEST)
    raise ConfigError(_too_large(job, found) if found.plans else _undivided(job, found))


def resolve(hardware: Hardware | str | os.PathLike[str], gpus: int) -> Hardware:
    if isinstance(hardware, Hardware):
        return hardware
    return Hardware.measure(gpus) if hardware == "local" else Hardware.load(hardware)


def _checked(config: GPTConfig | Mapping[str, Any]) -> GPTConfig:
    if isinstance(config, Mapping):
        check_names(GPTConfig, config)
        config = GPTConfig(**config)
    if not isinstance(config, GPTConfig):
        raise ConfigError(f"config={config!r} must be a GPTConfig, or a dict of its fields.")
    if config.vocab_size is None:
        raise ConfigError("The config has no vocab_size, which a plan needs. Add the tokenizer's.")
    return config


class _Found(NamedTuple):
    plans: list[Plan]
    fewest_replicas: int
    parameters: float


@dataclass(frozen=True)
class _Job:
    config: GPTConfig
    hardware: Hardware
    gpus: int
    global_batch: int
    fixed: Choices

    def search(self, top: int, goal: int = _core.FASTEST) -> _Found:
        config = self.config
        job = {"gpus": self.gpus, "global_batch": self.global_batch, **_for_core(config)}
        job |= self.hardware._for_core() | self.fixed.for_core()
        is_sparse = bytes(map(config._is_sparse, range(min(config.num_layers, _core.MOST_LAYERS))))
        estimates, replicas, parameters, flops = _core.search(job, is_sparse, goal, top)
        return _Found([self._plan(each, flops) for each in estimates], replicas, parameters)

    def _plan(self, estimate: dict[str, Any], flops_per_token: float) -> Plan:
        fields = estimate | named(estimate)
        seconds, nbytes, zero3_size = map(fields.pop, ("seconds", "nbytes", "zero3_size"))
        rate = self.global_batch * self.config.seq_length / sum(seconds)
        tflops = rate * flops_per_token / self.gpus / 1e12
        return Plan(
            **fields,
            microbatches=self.global_batch // fields["dp"] // fields["micro_batch"],
            zero3_size=zero3_size if fields["sharding"] == "layerzero" else None,
            precision=self.hardware.precision,
            overlaps=self.hardware.overlaps,
            step_seconds=sum(seconds),
            tokens_per_second=rate,
            tflops_per_gpu=tflops,
            mfu=tflops / self.hardware.tflops,
            memory_gib=sum(nbytes) / GIB,
            seconds=dict(zip(TIME_KINDS, seconds, strict=True)),
            gib={kind: n / GIB for kind, n in zip(MEMORY_KINDS, nbytes, strict=True)},
        )


def _for_core(config: GPTConfig) -> dict[str, Any]:
    names, (inner, outer) = (
        config.comm_types.names,
        config.hierarchical_context_parallel_sizes or (0, 0),
    )
    same = ("num_layers", "hidden_size", "ffn_hidden_size", "seq_length", "vocab_size")
    same_too = ("num_attention_heads", "num_query_groups", "kv_channels", "moe_router_topk")
    return {name: getattr(config, name) for name in (*same, *same_too)} | {
        "is_gated": config.gated_linear_unit,
        "is_tied": config.share_embeddings_and_output_weights,
        "has_rotary": config.position_embedding_type == "rope",
        "has_hidden_dropout": config.hidden_dropout > 0,
        "has_attention_dropout": config.attention_dropout > 0,
        "num_moe_experts": config.num_moe_experts or 0,
        "moe_ffn_hidden_size": config.moe_ffn_hidden_size or config.ffn_hidden_size,
        "moe_shared_size": config.moe_shared_expert_intermediate_size or 0,
        "dispatches_all_to_all": config.moe_token_dispatcher_type == "alltoall",
        "cp_shares_heads": "a2a" in names,
        "cp_inner_size": inner,
        "cp_size": inner * outer if inner else int("a2a+p2p" in names),
    }


def _say_what_is_assumed(job: _Job, plans: list[Plan]) -> None:
    config, hardware = job.config, job.hardware
    if config.attention_dropout and not hardware.fuses_dropout:
        notices.warn(
            f"With attention_dropout={config.attention_dropout}, attention on {hardware.name} is "
            "priced with all its scores in memory. For a GPU's flash attention, give the hardware "
            "as a file with fuses_dropout: true."
        )
    if set(config.comm_types.names) - {"p2p"} and any(each.cp > 1 for each in plans):
        notices.warn(f"cp_comm_type={config.cp_comm_type!r} is priced as 'p2p'.")
    if plans[0].memory_gib > _NEARLY_FULL * hardware.memory_gib:
        notices.warn(
            f"The first layout takes {plans[0].memory_gib / hardware.memory_gib:.0%} of the "
            "memory, and predictions err. For headroom, raise the hardware's reserved_gib."
        )
    if config.moe_expert_capacity_factor:
        notices.warn("moe_expert_capacity_factor is not priced: every expert gets an even share.")


def _undivided(job: _Job, found: _Found) -> str:
    given = f" with {job.fixed}" * bool(job.fixed.given)
    least = found.fewest_replicas * (job.fixed.micro_batch or 1)
    if not least or job.global_batch % least == 0:
        return f"This model has no layout on gpus={job.gpus}{given}. Fix less, or change the GPUs."
    below = job.global_batch // least * least
    nearest = f", such as {below} or {below + least}" * bool(below)
    return (
        f"No layout divides global_batch={job.global_batch} into whole microbatches: on "
        f"gpus={job.gpus}{given}, the fewest replicas are {found.fewest_replicas}. Use a multiple "
        f"of {least}{nearest}."
    )


def _too_large(job: _Job, found: _Found) -> str:
    [smallest], hardware = found.plans, job.hardware
    parts = sorted(smallest.gib.items(), key=lambda item: -item[1])
    given = f" with {job.fixed}" * bool(job.fixed.given)
    if hardware.name == "local":  # More ranks would only share the same memory.
        advice = "This machine is too small for it."
    elif fewest := _fewest_gpus(job, found.parameters):
        advice = f"The fewest GPUs that would do are {fewest:,}."
    else:
        advice = (
            f"No number up to {_MOST_GPUS_OFFERED:,} would do. Fix less of the layout, shorten "
            "the sequences or raise the batch."
        )
    return (
        f"Nothing fits on {job.gpus:,} of {hardware.name}{given} at "
        f"seq_length={job.config.seq_length}. The smallest layout "
        f"(tp={smallest.tp}, pp={smallest.pp}, cp={smallest.cp}, ep={smallest.ep}) needs "
        f"{smallest.memory_gib:,.1f} GiB of {hardware.memory_gib:,.1f}: "
        f"{', '.join(f'{kind} {gib:,.1f}' for kind, gib in parts)}. {advice}"
    )


def _fewest_gpus(job: _Job, parameters: float) -> int | None:
    hardware, fixed = job.hardware, job.fixed
    # A weight, its gradient and Adam's moments take at least this, however they are divided.
    least = 16 * parameters / GIB / (hardware.memory_gib - hardware.reserved_gib)
    unit = (fixed.tp or 1) * (fixed.pp or 1) * (fixed.cp or 1)
    counts = (n for n in _counts(unit, hardware.gpus_per_node) if n >= least)
    return next((n for n in counts if replace(job, gpus=n).search(1, _core.ANY_FIT).plans), None)


def _counts(unit: int, node: int) -> Iterator[int]:
    """Multiples of `unit`: within one node, then of whole nodes, and far up only round ones."""
    yield from range(unit, min(node, 4 * _COUNTS_PER_DOUBLING * unit), unit)
    count = step = math.lcm(unit, node)
    while count <= _MOST_GPUS_OFFERED:
        yield count
        step *= 1 + (count == 2 * _COUNTS_PER_DOUBLING * step)
        count += step
