"""A cluster as a few figures: from a preset, a user's file, or a measurement of this machine."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megapar._core import plan as _core
from megapar.errors import ConfigError, suggestion
from megapar.fields import (
    Rule,
    check_names,
    check_values,
    flags_of,
    number,
    one_of,
    whole_number,
)
from megapar.settings.files import read_from

GIB = 1 << 30
_FOLDER = Path(__file__).with_name("presets")
PRESETS = sorted(path.stem for path in _FOLDER.glob("*.yaml"))

_FIGURE = number(lambda value: 1e-6 <= value <= 1e9, "from 1e-6 to 1e9")
_AMOUNT = number(lambda value: 0 <= value <= 1e9, "from 0 to 1e9")
_SHARE = number(lambda value: 0.001 <= value <= 1, "from 0.001 to 1")
_RULES = {
    "name": Rule(lambda value: isinstance(value, str) and value.isprintable(), "a line of text"),
    "gpus_per_node": whole_number(1, _core.MOST_GPUS),
    "precision": one_of("bf16-true", "32-true"),
    **dict.fromkeys(("memory_gib", "tflops", "memory_gb_s", "node_gb_s", "network_gb_s"), _FIGURE),
    **dict.fromkeys(("reserved_gib", "node_latency_us", "network_latency_us"), _AMOUNT),
    **dict.fromkeys(("matmul_half_size", "layer_host_us", "dropout_ns"), _AMOUNT),
    **{f"{of}_efficiency": _SHARE for of in ("matmul", "attention", "memory", "link")},
}


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One kind of device, and its links. docs/planning.md describes each field."""

    name: str = "custom"
    memory_gib: float
    tflops: float
    memory_gb_s: float
    node_gb_s: float
    network_gb_s: float
    gpus_per_node: int = 8
    precision: Literal["bf16-true", "32-true"] = "bf16-true"
    reserved_gib: float = 4
    node_latency_us: float = 5
    network_latency_us: float = 15
    layer_host_us: float = 1000
    dropout_ns: float = 0
    matmul_efficiency: float = 0.7
    attention_efficiency: float = 0.35
    memory_efficiency: float = 0.75
    link_efficiency: float = 0.7
    matmul_half_size: float = 340
    overlaps: bool = True
    fuses_dropout: bool = True

    def __post_init__(self) -> None:
        check_values(self, _RULES | flags_of(self))
        if self.reserved_gib >= self.memory_gib:
            raise ConfigError(
                f"Hardware's reserved_gib={self.reserved_gib} must be below its "
                f"memory_gib={self.memory_gib}."
            )

    @classmethod
    def load(cls, name: str | os.PathLike[str]) -> "Hardware":
        """Return a preset, or what a YAML or JSON file says. That may name a preset as `base`."""
        if not isinstance(name, str | os.PathLike):
            raise ConfigError(f"hardware={name!r} must be a name, a path or a Hardware.")
        if name not in PRESETS and not os.path.lexists(name):
            raise ConfigError(
                f"hardware={os.fspath(name)!r} is no file, and not one of {', '.join(PRESETS)} and "
                f"local.{_hint(name)}"
            )
        path = _FOLDER / f"{name}.yaml" if name in PRESETS else Path(name)
        with read_from(path, "hardware") as fields:
            if "base" in fields:
                if (base := fields.pop("base")) not in PRESETS:
                    raise ConfigError(
                        f"base={base!r} must be one of {', '.join(PRESETS)}.{_hint(base)}"
                    )
                fields = dataclasses.asdict(cls.load(base)) | {"name": path.stem} | fields
            check_names(cls, fields)
            fields.setdefault("name", path.stem)
            return cls(**fields)

    @classmethod
    def measure(cls, ranks: int) -> "Hardware":
        """Time this machine as that many ranks would find it. That takes about ten seconds."""
        from megapar.planning.local import measured_fields

        return cls(**measured_fields(ranks))

    def _for_core(self) -> dict[str, float]:
        return {
            "gpus_per_node": self.gpus_per_node,
            "memory_nbytes": self.memory_gib * GIB,
            "reserved_nbytes": self.reserved_gib * GIB,
            "element_nbytes": 4 if self.precision == "32-true" else 2,
            "matmul_rate": self.tflops * 1e12 * self.matmul_efficiency,
            "attention_rate": self.tflops * 1e12 * self.attention_efficiency,
            "matmul_half_size": self.matmul_half_size,
            "memory_rate": self.memory_gb_s * 1e9 * self.memory_efficiency,
            "layer_seconds": self.layer_host_us / 1e6,
            "dropout_seconds": self.dropout_ns / 1e9,
            "node.rate": self.node_gb_s * 1e9 * self.link_efficiency,
            "node.latency": self.node_latency_us / 1e6,
            "network.rate": self.network_gb_s * 1e9 * self.link_efficiency,
            "network.latency": self.network_latency_us / 1e6,
            "overlaps": self.overlaps,
            "fuses_dropout": self.fuses_dropout,
        }


def _hint(typed: object) -> str:
    text = str(typed).lower()
    longer = [name for name in PRESETS if name.startswith(f"{text}-")]
    return suggestion(longer[0] if longer else text, PRESETS)
