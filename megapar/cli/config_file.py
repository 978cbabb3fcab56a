"""Reads `--config`: GPTConfig's fields in YAML or JSON, or a Hugging Face `config.json`."""

from pathlib import Path

from megapar.errors import ConfigError
from megapar.fields import check_names
from megapar.llm import GPTConfig, huggingface
from megapar.settings.files import read_from

__all__ = ["read_config"]

_MOST_MODULES = 1 << 14
_MOST_SIZE = 1 << 28


def read_config(path: Path, only_sizes: bool = False) -> GPTConfig:
    """With `only_sizes` it is not for building, and any scaling of positions is dropped."""
    with read_from(path, "--config", huggingface.KEYS) as fields:
        if "model_type" in fields:
            if only_sizes:
                fields |= dict.fromkeys(("rope_scaling", "rope_parameters"))
                if fields["model_type"] == "mistral" and not fields.get("sliding_window"):
                    fields["model_type"] = "llama"
            fields = huggingface.fields_of(fields)
        check_names(GPTConfig, fields)
        config = GPTConfig(**fields)
        if not only_sizes:  # The planner has limits of its own.
            _check_sizes(config)
        return config


def _check_sizes(config: GPTConfig) -> None:
    for name, value in vars(config).items():
        most = _MOST_MODULES if name in ("num_layers", "num_moe_experts") else _MOST_SIZE
        if type(value) is int and value > most and name != "rotary_base":
            raise ConfigError(f"{name}={value} is past the limit of {most:,}.")
