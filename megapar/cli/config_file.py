"""Reads `--config`: GPTConfig's fields in YAML or JSON, or a Hugging Face `config.json`."""

from pathlib import Path

from megapar.fields import check_names, read_from
from megapar.llm import GPTConfig, huggingface

__all__ = ["read_config"]


def read_config(path: Path) -> GPTConfig:
    with read_from(path, "--config") as fields:
        if "model_type" in fields:
            fields = huggingface.fields_of(fields)
        check_names(GPTConfig, fields)
        return GPTConfig(**fields)
