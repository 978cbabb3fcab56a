"""The parts of a layout that a user may fix, and their numbers in `csrc/plan/plan.h`."""

from dataclasses import dataclass
from typing import Any

from megapar._core import plan as _core
from megapar._core.schedule import generators
from megapar.errors import ConfigError
from megapar.fields import FLAG, divisors, one_of, whole_number
from megapar.llm.config import GPTConfig

NAMED = {
    "recompute": ("none", "selective", "full"),
    "sharding": ("no_shard", "optim", "optim_grads", "optim_grads_params", "layerzero"),
    "schedule": tuple(name for name, (phases, *_) in generators().items() if phases > 1),
}
_NUMBERED = NAMED | {"schedule": tuple(generators())}


@dataclass(frozen=True)
class Choices:
    """None leaves one to the search."""

    tp: int | None
    pp: int | None
    cp: int | None
    ep: int | None
    etp: int | None
    sequence_parallel: bool | None
    micro_batch: int | None
    recompute: str | None
    sharding: str | None
    schedule: str | None
    chunks: int | None

    def __post_init__(self) -> None:
        for name, value in self.given.items():
            rule = one_of(*NAMED[name]) if name in NAMED else whole_number(1)
            rule = FLAG if name == "sequence_parallel" else rule
            rule.check(name, value)

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def __str__(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.given.items())

    def for_core(self) -> dict[str, int]:
        return dict.fromkeys(vars(self), _core.OPEN) | {
            name: _NUMBERED[name].index(value) if name in NAMED else value
            for name, value in self.given.items()
        }

    def check(self, config: GPTConfig, gpus: int) -> None:
        """Refuse, with its own reason, a choice with which no layout could be made."""
        self._check_sizes(config, gpus)
        self._check_pipeline(config.num_layers, gpus)
        if self.cp and self.cp > 1:
            config.comm_types.check_ranks(self.cp)
            heads = config.num_attention_heads, config.num_query_groups
            config.comm_types.check_heads(self.cp, *(n // (self.tp or 1) for n in heads))
        if self.sequence_parallel and (self.tp == 1 or gpus == 1):
            raise ConfigError("sequence_parallel=True needs a tp above 1. Leave one of them out.")
        if self.sharding == "layerzero" and config.num_moe_experts:
            raise ConfigError("sharding='layerzero' is not planned for experts. Choose another.")

    def _check_sizes(self, config: GPTConfig, gpus: int) -> None:
        experts = config.num_moe_experts
        if not experts and (self.etp or (self.ep or 1) > 1):
            name = "etp" if self.etp else "ep"
            raise ConfigError(f"{name}={getattr(self, name)} needs a config with num_moe_experts.")
        shared, width = "moe_shared_expert_intermediate_size", "ffn_hidden_size"
        divided = {
            "tp": ["num_query_groups", width, shared],
            "ep": ["num_moe_experts"],
            "etp": [f"moe_{width}" if config.moe_ffn_hidden_size else width],
        }
        for name, fields in divided.items():
            for field in fields:
                size, whole = getattr(self, name), getattr(config, field)
                if size and whole and whole % size:
                    raise ConfigError(
                        f"{name}={size} must divide {field}={whole}. Use one of "
                        f"{divisors(whole)[:12]}."
                    )
        for grid in ("tp", "pp", "cp"), ("pp", "ep", "etp"):
            sizes, product = {n: self.given[n] for n in grid if n in self.given}, 1
            for size in sizes.values():
                product *= size
            if gpus % product:
                named = " times ".join(f"{name}={size}" for name, size in sizes.items())
                raise ConfigError(
                    f"{named} must divide gpus={gpus}. Change it, or use a multiple of {product}."
                )

    def _check_pipeline(self, layers: int, gpus: int) -> None:
        needed = generators()[self.schedule][1] if self.schedule else 0
        if needed and self.chunks not in (None, needed):
            raise ConfigError(
                f"chunks={self.chunks} must be {needed} with schedule={self.schedule!r}."
            )
        chunks = self.chunks or needed or 1
        needs_stages = chunks > 1 or self.schedule not in (None, "1f1b")
        if needs_stages and 1 in (self.pp, gpus):
            name = "chunks" if self.schedule in (None, "1f1b") else "schedule"
            raise ConfigError(f"{name}={getattr(self, name)!r} needs a pp above 1.")
        if (self.pp or 1 + needs_stages) * chunks > layers:
            given = (
                f"{n}={self.given[n]!r}" for n in ("pp", "chunks", "schedule") if n in self.given
            )
            raise ConfigError(
                f"With {' and '.join(given)} there are more stages than num_layers={layers}."
            )


def named(numbers: dict[str, Any]) -> dict[str, Any]:
    """Return the choices among what the core has found, as a user would give them."""
    names = {name: values[numbers[name]] for name, values in _NUMBERED.items()}
    return names | {"sequence_parallel": bool(numbers["sequence_parallel"])}
