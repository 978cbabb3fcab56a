"""The settings of LayerZeRO, under the keys of MindSpeed's YAML file.

Names in it are matched against the model. Nothing that a file says is ever imported.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from megapar.errors import ConfigError, suggestion
from megapar.fields import (
    Rule,
    check_names,
    check_values,
    divisors,
    flags_of,
    one_of,
    whole_number,
)
from megapar.settings.files import read_from

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_DTYPE_FIELDS = ("param_dtype", "reduce_dtype", "buffer_dtype")
_MOMENT_FIELDS = ("backward_prefetch", "backward_reduce_scatter")
_FLAG_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NONE_WORDS = ("", "~", "none", "null")


class Dtypes(NamedTuple):
    """None leaves a dtype as the model has it."""

    param: torch.dtype | None
    reduce: torch.dtype | None
    buffer: torch.dtype | None


@dataclass
class LayerZeROConfig:
    """Weights sharded within a small group of ranks, and optimizer state over all replicas.

    Args:
        zero3_size: The ranks, tensor-parallel ones included, that hold one copy of the weights.
        transformer_layers: Classes, or their names. Each instance is gathered as one unit.
        backward_prefetch: Gather the next unit before ("BACKWARD_PRE") or after
            ("BACKWARD_POST") this unit's backward pass.
        backward_reduce_scatter: Likewise, for the reduction of a unit's gradients.
        param_dtype: Of gathered weights and the computation: "fp16", "bf16", "fp32", or None for
            the model's own.
        reduce_dtype: Of one microbatch's gradient. Sums are fp32.
        buffer_dtype: Of the model's buffers.
        ignored_modules: Paths of modules that are not sharded.
        param_init_fn: Initialises each module that it is given. In a file, the name of a method
            of the model.
        forward_prefetch: Gather one unit ahead in the forward pass.
        limit_all_gathers: Keep at most three gathered units.
        offload_grads: Keep accumulated gradients in host memory between microbatches.
        ckpt_load_path: The absolute path of a checkpoint to start from.
        autocast_input: Cast a unit's inputs to `param_dtype`.
        autocast_output: Cast the model's output to fp32.
    """

    zero3_size: int = 8
    transformer_layers: Sequence[str | type[nn.Module]] | None = None
    backward_prefetch: str = "BACKWARD_PRE"
    backward_reduce_scatter: str = "BACKWARD_PRE"
    param_dtype: str | torch.dtype | None = "fp16"
    reduce_dtype: str | torch.dtype | None = "fp16"
    buffer_dtype: str | torch.dtype | None = None
    ignored_modules: Sequence[str] | None = None
    param_init_fn: Callable[[nn.Module], object] | str | None = None
    forward_prefetch: bool = True
    limit_all_gathers: bool = True
    offload_grads: bool = False
    ckpt_load_path: str | os.PathLike[str] | None = None
    autocast_input: bool = True
    autocast_output: bool = True

    def __post_init__(self) -> None:
        for name in _DTYPE_FIELDS:
            setattr(self, name, _short_name(getattr(self, name)))
        for name in _MOMENT_FIELDS:
            if isinstance(moment := getattr(self, name), str):
                setattr(self, name, moment.upper())
        for name in ("transformer_layers", "ignored_modules"):
            if isinstance(only := getattr(self, name), str | type):
                setattr(self, name, [only])
        check_values(self, flags_of(self) | _RULES)

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> Self:
        """Read MindSpeed's file. Quotes and letter case in its values make no difference."""
        with read_from(path, "layerzero") as given:
            check_names(cls, given)
            return cls(
                **{name: _unquoted(value, getattr(cls, name)) for name, value in given.items()}
            )

    @property
    def dtypes(self) -> Dtypes:
        return Dtypes(*(_DTYPES.get(_short_name(getattr(self, name))) for name in _DTYPE_FIELDS))

    def replicas_per_copy(self, replicas: int, tp: int = 1) -> int:
        """Return how many of `replicas`, each of `tp` ranks, share one copy of the weights."""
        size = min(self.zero3_size, replicas * tp)
        if size % tp or replicas * tp % size:
            fits = [n * tp for n in divisors(replicas)]
            multiple = f" and be a multiple of tensor_model_parallel_size={tp}" * (tp > 1)
            raise ConfigError(
                f"zero3_size={self.zero3_size} must divide the {replicas * tp} ranks of a pipeline "
                f"stage{multiple}, so that each group holds whole weights. Use one of {fits}."
            )
        return size // tp

    def units(self, model: nn.Module) -> list[nn.Module]:
        """Return the instances of `transformer_layers` in `model`, in its order."""
        present = {type(module) for module in model.modules()}
        wanted = tuple(k for name in self.transformer_layers or () for k in _classes(name, present))
        return [module for module in model.modules() if isinstance(module, wanted)]

    def ignored(self, model: nn.Module) -> list[nn.Module]:
        """Return the modules of `model` that `ignored_modules` names, by a path or its end."""
        modules = dict(model.named_modules(remove_duplicate=False))
        found = []
        for name in self.ignored_modules or ():
            matches = _best_matches(name, {path: path for path in modules})
            if not matches:
                near = [path for path in modules if path and path.count(".") < 2][:20]
                raise ConfigError(
                    f"ignored_modules has {name!r}, but each must be the path of a module in the "
                    f"model.{suggestion(name, modules)} Its paths begin with {near}."
                )
            found += [modules[path] for path in matches]
        return found

    def initialiser(self, model: nn.Module) -> Callable[[nn.Module], object] | None:
        """Return `param_init_fn`, looked up on `model` if it is a name."""
        if not isinstance(self.param_init_fn, str):
            return self.param_init_fn
        method = getattr(model, self.param_init_fn, None)
        if not callable(method) or isinstance(method, nn.Module):
            raise ConfigError(
                f"param_init_fn={self.param_init_fn!r} must name a method of "
                f"{type(model).__name__}: nothing is imported for a file. Add the method, or pass "
                "LayerZeROConfig(param_init_fn=a_function)."
            )
        return method


def _classes(wanted: str | type, present: set[type[nn.Module]]) -> list[type]:
    known = {f"{k.__module__}.{k.__qualname__}": k for own in present for k in own.__mro__}
    if isinstance(wanted, type):
        found, name = [wanted] if wanted in known.values() else [], wanted.__name__
    else:
        # A class keeps its name when its file moves, or is run as __main__.
        name = wanted.rpartition(".")[2]
        found = _best_matches(wanted, known) or _best_matches(name, known)
    if not found:
        choices = sorted({kind.__name__ for kind in present})
        raise ConfigError(
            f"transformer_layers has {wanted!r}, but each must be the class of a module in the "
            f"model.{suggestion(name, choices)} Its classes are {', '.join(choices)}."
        )
    return found


def _best_matches(name: str, known: Mapping[str, Any]) -> list[Any]:
    """Match a whole dotted path, or else its end. Letter case is ignored as a last resort."""
    for fold in (str, str.casefold):
        whole = [value for path, value in known.items() if fold(path) == fold(name)]
        ends = [value for path, value in known.items() if fold(path).endswith(fold(f".{name}"))]
        if whole or ends:
            return whole or ends
    return []


def _short_name(dtype: Any) -> Any:
    """Return "bf16" for "BF16", "bfloat16" and `torch.bfloat16`, and what is unknown as it is."""
    spelled = str(dtype).lower().removeprefix("torch.")
    names = (short for short, known in _DTYPES.items() if f"torch.{spelled}" == str(known))
    return spelled if spelled in _DTYPES else next(names, dtype)


def _unquoted(value: Any, default: Any) -> Any:
    """Return what `value` would be without quotes, for a field with this default."""
    if isinstance(value, list):
        return [item.strip() if isinstance(item, str) else item for item in value]
    if isinstance(value, str):
        value = value.strip()
        if value.lower() in _NONE_WORDS:
            return None
    if isinstance(default, bool):
        return (_FLAG_WORDS | {"1": True, "0": False}).get(str(value).lower(), value)
    if isinstance(default, int):
        digits = str(value).removeprefix("+").removesuffix(".0")
        return int(digits) if digits.isdecimal() else value
    return value


def _list_of(kinds: Any, words: str) -> Rule:
    def holds(value: Any) -> bool:
        is_list = isinstance(value, list | tuple | set | frozenset)
        return is_list and all(item and isinstance(item, kinds) for item in value)

    return Rule(holds, f"a list of {words}").or_none()


_RULES = {
    "zero3_size": whole_number(1),
    "transformer_layers": _list_of(str | type, "classes or their names"),
    "ignored_modules": _list_of(str, "paths of modules"),
    "param_init_fn": Rule(
        lambda value: callable(value) or isinstance(value, str), "a function or a method's name"
    ).or_none(),
    "ckpt_load_path": Rule(
        lambda value: isinstance(value, str | os.PathLike) and os.path.isabs(value),
        "an absolute path",
    ).or_none(),
    **dict.fromkeys(_MOMENT_FIELDS, one_of("BACKWARD_PRE", "BACKWARD_POST")),
    **dict.fromkeys(_DTYPE_FIELDS, one_of(*_DTYPES, None)),
}
