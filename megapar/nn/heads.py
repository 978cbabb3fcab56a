"""The integers with which a model reshapes its projections, and their values on one rank.

`q.view(b, s, self.n_heads, -1)` is right for a share of `q` only if `n_heads` is a share too. No
rule tells which attributes are used so. This module offers the likely choices, and the probe
keeps the first under which the split model computes what the whole one does.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from megapar.errors import ConfigError
from megapar.fields import divisors

_COUNT = re.compile(
    r"(n|num|local)?_?((attention|attn|q|query|kv|key_value)_)?heads?(_kv)?|nh|num_query_groups"
)
_HEAD_WIDTHS = ("head_dim", "head_size", "d_head", "attention_head_size")
_SPLIT_WIDTHS = ("split_size", "all_head_size")


class _Size(NamedTuple):
    module: nn.Module
    name: str
    whole: int


class HeadCounts:
    def __init__(self, ranks: int) -> None:
        self.proven: list[_Size] | None = None
        self._ranks = ranks
        self._counts: list[_Size] = []
        self._widths: list[_Size] = []

    def add(self, path: str, module: nn.Module, width: int) -> None:
        """Note the sizes in `module`, whose projection at `path` has `width` features to a part."""
        for name, value in vars(module).items():
            if type(value) is not int or value < 1:
                continue
            if name in _HEAD_WIDTHS and width % value == 0:
                self._check(width // value, f"the {width // value} heads of {path!r}")
            elif _COUNT.fullmatch(name) and width % value == 0:
                self._counts.append(_Size(module, name, value))
            elif value == width:
                sizes = self._counts if name in _SPLIT_WIDTHS else self._widths
                sizes.append(_Size(module, name, value))

    def check(self) -> None:
        for module, name, whole in self._counts:
            self._check(whole, f"{name}={whole} of {type(module).__name__}")

    def _check(self, heads: int, what: str) -> None:
        if heads % self._ranks:
            raise ConfigError(
                f"tensor_model_parallel_size={self._ranks} must divide {what}, because each rank "
                f"holds whole heads. Use one of {divisors(heads)}."
            )

    def choices(self, on_any_rank: Callable[[bool], bool] = bool) -> list[list[_Size]]:
        """Return the sets of sizes that might need dividing, likeliest first.

        An encoder's ranks know other sizes than the decoder's, and must try as many sets.
        """
        if self.proven is not None:
            return [self.proven]
        distinct: list[list[_Size]] = []
        for choice in (self._counts, [], self._counts + self._widths):
            if on_any_rank(choice not in distinct):
                distinct.append(choice)
        return distinct

    def divide(self, choice: list[_Size]) -> None:
        """Give the sizes in `choice` one rank's value, and the others their whole one."""
        for module, name, whole in self._counts + self._widths:
            setattr(module, name, whole)
        for module, name, whole in choice:
            setattr(module, name, whole // self._ranks)
