"""Megatron's recomputation arguments, and which parts of a block they name."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from numbers import Integral

from torch import nn

from megapar.errors import ConfigError, suggestion

CORE_ATTENTION, NORM = "core_attn", "layernorm"

# What Megatron's names stand for, in a submodule's own name or its class's.
_ALIASES = {
    CORE_ATTENTION: re.compile(r"(attn|attention)$", re.IGNORECASE),
    NORM: re.compile(r"norm(\dd)?$", re.IGNORECASE),
    "mlp": re.compile(r"(mlp|feed_?forward|ffn)$", re.IGNORECASE),
    "moe": re.compile(r"moe(block|layer)?$", re.IGNORECASE),
}


@dataclass(frozen=True)
class Recompute:
    """What to compute again in the backward pass. See docs/recomputation.md."""

    recompute_granularity: str | None = None
    recompute_method: str | None = None
    recompute_num_layers: int | None = None
    recompute_modules: Sequence[str] | None = None

    def __post_init__(self) -> None:
        self._check_choice("recompute_granularity", "full", "selective")
        self._check_choice("recompute_method", "uniform", "block")
        self._check_applies("recompute_method", "full")
        self._check_applies("recompute_num_layers", "full")
        self._check_applies("recompute_modules", "selective")
        self._check_count()
        self._check_names()

    @property
    def names(self) -> tuple[str, ...]:
        """The parts of each block that are recomputed selectively."""
        if self.recompute_granularity != "selective":
            return ()
        return tuple(self.recompute_modules or [CORE_ATTENTION])

    def runs(self, blocks: Sequence[nn.Module]) -> list[Sequence[nn.Module]]:
        """Return the runs of a chunk's blocks that are recomputed whole, each from its input."""
        count = self.recompute_num_layers or 1
        if self.recompute_granularity != "full":
            return []
        if self.recompute_method == "block":
            return [[block] for block in blocks[:count]]
        return [blocks[start : start + count] for start in range(0, len(blocks), count)]

    def check(self, blocks: Iterable[nn.Module]) -> None:
        """Refuse a name that matches nothing in any of a model's blocks."""
        blocks = list(blocks)
        for name in self.names:
            if name == CORE_ATTENTION or not blocks or any(named(b, name) for b in blocks):
                continue
            choices = [CORE_ATTENTION]
            choices += [alias for alias in _ALIASES if any(named(b, alias) for b in blocks)]
            choices += [path for block in blocks for path, _ in _callable_parts(block)]
            choices = list(dict.fromkeys(re.sub(r"(?<=\.)\d+", "*", c) for c in choices))
            raise ConfigError(
                f"recompute_modules has {name!r}, which names nothing in a "
                f"{type(blocks[0]).__name__}. Choose from {choices}.{suggestion(name, choices)}"
            )

    def _check_choice(self, name: str, *choices: str) -> None:
        value = getattr(self, name)
        if value is not None and not (isinstance(value, str) and value in choices):
            raise ConfigError(
                f"{name}={value!r} must be {', '.join(map(repr, choices))} or None."
                + suggestion(str(value).lower(), choices)
            )

    def _check_applies(self, name: str, granularity: str) -> None:
        if getattr(self, name) is not None and self.recompute_granularity != granularity:
            raise ConfigError(
                f"{name}={getattr(self, name)!r} applies only to recompute_granularity="
                f"{granularity!r}, not {self.recompute_granularity!r}. Change one of them."
            )

    def _check_count(self) -> None:
        method, count = self.recompute_method, self.recompute_num_layers
        if count is None:
            if method == "block":
                raise ConfigError(
                    "recompute_method='block' needs recompute_num_layers, the number of blocks to "
                    "recompute in each stage."
                )
        elif isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
            raise ConfigError(f"recompute_num_layers={count!r} must be an int of at least 1.")
        elif method is None:
            raise ConfigError(
                f"recompute_num_layers={count} needs a recompute_method: 'block' recomputes that "
                "many blocks in each stage, and 'uniform' all blocks, in runs of that many."
            )

    def _check_names(self) -> None:
        names = self.recompute_modules
        if names is None:
            return
        is_list = isinstance(names, Sequence) and not isinstance(names, str)
        if not is_list or not names or not all(isinstance(name, str) for name in names):
            raise ConfigError(
                f"recompute_modules={names!r} must be a list of one or more names, such as "
                "['core_attn', 'mlp']."
            )
        object.__setattr__(self, "recompute_modules", tuple(names))


def named(block: nn.Module, name: str) -> list[nn.Module]:
    """Return the submodules that `name` stands for: an alias, a path, or the end of a path."""
    alias = _ALIASES.get(name)
    return [
        part
        for path, part in _callable_parts(block)
        if fnmatchcase(path, name)
        or fnmatchcase(path, f"*.{name}")
        or (alias and (alias.search(path) or alias.search(type(part).__name__)))
    ]


def _callable_parts(block: nn.Module) -> list[tuple[str, nn.Module]]:
    """Not lists of modules, which are never called themselves."""
    parts = block.named_modules()
    return [(p, part) for p, part in parts if p and type(part).forward is not nn.Module.forward]
