"""Reads `--config`: GPTConfig's fields in YAML or JSON, or a Hugging Face `config.json`."""

import dataclasses
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from megapar.errors import ConfigError, suggestion
from megapar.llm import GPTConfig, huggingface

__all__ = ["read_config"]

_MAX_NBYTES = 1 << 20  # Anything longer is weights or data, given by mistake.


def read_config(path: Path) -> GPTConfig:
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_NBYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read --config {path}: {error.strerror}.") from None
    try:
        fields = _parse(content)
        if "model_type" in fields:
            fields = huggingface.fields_of(fields)
        _check_names(fields)
        return GPTConfig(**fields)
    except ConfigError as error:
        raise ConfigError(f"--config {path}: {error}") from None


def _parse(content: bytes) -> dict[str, Any]:
    if len(content) > _MAX_NBYTES:
        raise ConfigError("this is too large to be a config.")
    try:  # JSON comes first, because YAML forbids the tabs that JSON may be indented with.
        fields = json.loads(content, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError):
        fields = _parse_yaml(content)
    if not isinstance(fields, dict):
        raise ConfigError("expected fields, as in 'num_layers: 4', but found none.")
    return fields


def _parse_yaml(content: bytes) -> object:
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"neither YAML nor JSON{where}: {error.problem}.") from None
    except yaml.YAMLError:
        raise ConfigError("this is not text in UTF-8 or UTF-16.") from None


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ConfigError(f"{name} is given twice. Remove one.")
        fields[name] = value
    return fields


class _Loader(yaml.SafeLoader):
    """PyYAML alone keeps the last of two equal keys, and reads 1e-5 as a string."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _without_repeats((str(key.value), value) for key, value in node.value)
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def _check_names(given: dict[str, Any]) -> None:
    known = {field.name: field for field in dataclasses.fields(GPTConfig)}
    for name in given:
        if name not in known:
            hint = suggestion(str(name), known) or f" The fields are {', '.join(known)}."
            raise ConfigError(f"{name!r} is not a field of GPTConfig.{hint}")
    for name, field in known.items():
        if field.default is dataclasses.MISSING and name not in given:
            raise ConfigError(f"{name} is missing, and has no default.")
