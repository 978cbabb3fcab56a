"""Settings for NCCL's communicators, group by group, as Megatron's YAML file gives them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch.distributed as dist

from megapar.distributed.nccl_backend import NcclOptions
from megapar.errors import ConfigError, suggestion
from megapar.fields import FLAG, Rule, whole_number
from megapar.settings.files import read_from

BACKENDS = ("nccl", "megapar_nccl")

_SHARP = "NCCL_COLLNET_ENABLE"
_PRIORITY = "is_high_priority_stream"
_NETS = {"ib": "IB", "socket": "Socket"}
_INT_MAX = 2**31 - 1  # ncclConfig_t holds C's ints.
_RULES = {
    "min_ctas": whole_number(1, _INT_MAX),
    "max_ctas": whole_number(1, _INT_MAX),
    "cga_cluster_size": whole_number(0, _INT_MAX),
    _PRIORITY: FLAG,
    "net_name": Rule(lambda value: str(value).lower() in _NETS, "'IB' or 'socket'"),
}
_MEGATRONS = {
    **{name: name.replace("-", "_") for name in ("tp", "cp", "pp", "dp", "ep", "dp-cp")},
    **{name: name.replace("-", "_") for name in ("tp-cp", "tp-dp", "tp-dp-cp")},
    "tp-pp": "mp",
    "etp": "ep_tp",
    "edp": "ep_dp",
    "etp-ep": "tp_ep_mp",
    "etp-ep-pp": "tp_ep_pp",
}
_ABSENT = ("pos_embd", "hcp", "intra_dist_opt_instance")  # Megatron's, with no counterpart here.
_NAMES = (*_MEGATRONS.values(), "embd", "intra_dp_cp", "intra_ep_dp", "inter_ep_dp", *_ABSENT)


@dataclass(frozen=True)
class NcclSettings:
    """`groups` has (Megatron's name for a group, its settings as pairs)."""

    groups: tuple[tuple[str, tuple[tuple[str, Any], ...]], ...] = ()
    use_sharp: bool = False

    @classmethod
    def read(cls, path: Any, use_sharp: bool) -> Self:
        argument = "nccl_communicator_config_path"
        if path is None:
            return cls((), use_sharp)
        if not isinstance(path, str | os.PathLike):
            raise ConfigError(f"{argument}={path!r} must be None or the path of a YAML file.")
        with read_from(path, argument) as fields:
            return cls(tuple((name, _checked(name, fields[name])) for name in fields), use_sharp)

    @property
    def idle_groups(self) -> list[str]:
        return [name for name, _ in self.groups if name in _ABSENT]

    def options(self, names: list[str]) -> Any:
        """Return `pg_options` for a group of torch's backend that goes by these `names`."""
        if not (settings := self._first(names)):
            return None
        options = dist.ProcessGroupNCCL.Options()
        for name, value in settings:
            setattr(options if name == _PRIORITY else options.config, name, value)
        return options

    def own_options(self, names: list[str], parent: Any) -> NcclOptions:
        """The same for "megapar_nccl", with the group to split it from, if any."""
        config = dict(self._first(names))
        if self._wants_sharp(names):
            config["collnet_enable"] = 1
        is_urgent = config.pop(_PRIORITY, False)
        return NcclOptions(config, is_urgent, parent)

    def _first(self, names: list[str]) -> tuple[tuple[str, Any], ...]:
        by_name = dict(self.groups)
        return next((by_name[name] for name in names if name in by_name), ())

    def _wants_sharp(self, names: list[str]) -> bool:
        return self.use_sharp and names[:1] == ["dp_cp"]

    @contextmanager
    def creating(self, names: list[str]) -> Iterator[bool]:
        """Around the making of a group. Yield whether its communicator must be made by the end.

        NCCL reads the switch for SHARP when it makes one, which torch puts off until its first use.
        """
        if not self._wants_sharp(names):
            yield False
            return
        was, os.environ[_SHARP] = os.environ.get(_SHARP), "1"
        try:
            yield True
        finally:
            del os.environ[_SHARP]
            os.environ.update({} if was is None else {_SHARP: was})


USUAL_NCCL = NcclSettings()


def names_of(key: Any, has_context: bool) -> list[str]:
    """Return Megatron's names for the group that `Groups` has under `key`, the closest first."""
    if key == "dp" and not has_context:
        return ["dp_cp", "dp"]
    if isinstance(key, str):
        return [_MEGATRONS[key]] if key in _MEGATRONS else []
    if key[0] == "replicas":
        _, _, stride, _, of_experts = key
        part = "inter_ep_dp" if stride > 1 else "intra_ep_dp" if of_experts else "intra_dp_cp"
        return [part, "ep_dp" if of_experts else "dp_cp"]
    if all(isinstance(stage, int) for stage in key):
        return ["embd"]
    return names_of(key[0], has_context)  # One of several pipelines that share encoder ranks.


def _checked(group: Any, settings: Any) -> tuple[tuple[str, Any], ...]:
    if group not in _NAMES:
        hint = suggestion(str(group).lower(), _NAMES) or f" They are {', '.join(_NAMES)}."
        raise ConfigError(f"{group!r} is not the name of a group.{hint}")
    if not isinstance(settings, dict | None):
        raise ConfigError(f"{group} is {settings!r}, but must have settings, as in 'max_ctas: 8'.")
    settings = dict(settings or {})
    for name, value in settings.items():
        if name not in _RULES:
            hint = suggestion(str(name).lower(), _RULES) or f" They are {', '.join(_RULES)}."
            raise ConfigError(f"{name!r}, under {group}, is not a setting of NCCL.{hint}")
        if not _RULES[name].holds(value):
            raise ConfigError(f"{name}: {value!r}, under {group}, must be {_RULES[name].words}.")
    if (least := settings.get("min_ctas", 0)) > (most := settings.get("max_ctas", least)):
        raise ConfigError(f"min_ctas: {least}, under {group}, must be at most max_ctas: {most}.")
    if "net_name" in settings:
        settings["net_name"] = _NETS[settings["net_name"].lower()]
    return tuple(sorted(settings.items()))
