"""Checks of the names and values of a config dataclass's fields."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from megapar.errors import ConfigError, suggestion


class Rule(NamedTuple):
    """What a value must be, and the words for it."""

    holds: Callable[[Any], bool]
    words: str

    def check(self, name: str, value: object) -> None:
        if not self.holds(value):
            raise ConfigError(f"{name}={value!r} must be {self.words}.")

    def or_none(self) -> "Rule":
        return Rule(lambda value: value is None or self.holds(value), f"None or {self.words}")


def whole_number(least: int, most: float = math.inf) -> Rule:
    def holds(value: Any) -> bool:
        return _is_number(value) and isinstance(value, Integral) and least <= int(value) <= most

    span = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
    return Rule(holds, f"a whole number {span}")


def number(within: Callable[[Any], bool], words: str) -> Rule:
    return Rule(lambda value: _is_number(value) and within(value), f"a number {words}")


def one_of(*choices: object) -> Rule:
    return Rule(choices.__contains__, f"one of {', '.join(map(repr, choices))}")


def divisors(count: int) -> list[int]:
    """For a message to offer. Of a number past 2**40, those in the middle are left out."""
    small = [n for n in range(1, min(math.isqrt(count), 1 << 20) + 1) if count % n == 0]
    return sorted({*small, *(count // n for n in small)})


def _is_number(value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, Real):
        return False
    return isinstance(value, Integral) or math.isfinite(value)  # No float holds every integer.


FLAG = Rule(lambda value: isinstance(value, bool), "True or False")
NON_NEGATIVE = number(lambda value: value >= 0, "of at least 0")
POSITIVE = number(lambda value: value > 0, "above 0")


def check_values(config: object, rules: Mapping[str, Rule]) -> None:
    """Refuse the first attribute of `config` that breaks its rule."""
    for name, rule in rules.items():
        rule.check(f"{type(config).__name__}'s {name}", getattr(config, name))


def flags_of(config: Any) -> dict[str, Rule]:
    """Return the rule for each field of a dataclass whose default is True or False."""
    return {f.name: FLAG for f in dataclasses.fields(config) if isinstance(f.default, bool)}


def check_names(kind: Any, given: Mapping[Any, Any]) -> None:
    """Refuse names that the dataclass `kind` does not have, and the lack of one that it needs."""
    known = {field.name: field for field in dataclasses.fields(kind)}
    for name in given:
        if name not in known:
            hint = suggestion(str(name).lower(), known) or f" The fields are {', '.join(known)}."
            raise ConfigError(f"{name!r} is not a field of {kind.__name__}.{hint}")
    for name, field in known.items():
        if field.default is dataclasses.MISSING and name not in given:
            raise ConfigError(f"{name} is missing, and has no default.")
