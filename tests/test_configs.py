"""The configs of data parallelism, and LayerZeRO's file."""

import sys

import pytest
import torch
from torch import nn

from megapar import ConfigError, DistributedDataParallelConfig, LayerZeROConfig

FILE = """\
zero3_size: 4
transformer_layers:
  - my.models.Block
backward_prefetch: 'BACKWARD_POST'
param_dtype: "bf16"
reduce_dtype: null
forward_prefetch: False
offload_grads: True
ignored_modules:
  - encoder
"""
MEANING = LayerZeROConfig(
    4,
    ["my.models.Block"],
    "BACKWARD_POST",
    param_dtype=torch.bfloat16,
    reduce_dtype=None,
    forward_prefetch=False,
    offload_grads=True,
    ignored_modules=["encoder"],
)


class Block(nn.Sequential):
    pass


class WideBlock(Block):
    pass


def a_model():
    blocks = nn.ModuleList([Block(nn.Linear(2, 2)), WideBlock(nn.Linear(2, 2))])
    return nn.ModuleDict({"net": nn.ModuleDict({"encoder": nn.Linear(2, 2), "blocks": blocks})})


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "zero.yaml").write_bytes(text.encode(encoding))
    return LayerZeROConfig.from_yaml(tmp_path / "zero.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_reads_alike_however_it_is_saved_and_spelled(tmp_path, encoding):
    changes = [
        ("\n", "\r\n"),
        (": 4", ': "4"'),
        (": 4", ": 4.0"),
        ("BACKWARD_POST", "backward_Post"),
        ("bf16", "BF16"),
        ("bf16", "bfloat16 "),
        ("null", "None"),
        ("False", "'FALSE'"),
        ("True", "tRue"),
        (":\n  - encoder", ": encoder"),
    ]
    for old, new in changes:
        assert read(tmp_path, FILE.replace(old, new), encoding) == MEANING, new
    assert MEANING.dtypes == (torch.bfloat16, None, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("zero_size: 4", "Did you mean 'zero3_size'"),
        ("ZERO3_SIZE: 4", "Did you mean 'zero3_size'"),
        ("zero3_size: 0", "zero3_size=0 must be a whole number of at least 1"),
        ("zero3_size: 2.5", "must be a whole number"),
        ("zero3_size: true", "must be a whole number"),
        ("zero3_size: 2\nzero3_size: 4", "given twice"),
        ("zero3_size: 2024-13-01", "must be a whole number"),
        ("param_dtype: fp8", "one of 'fp16', 'bf16', 'fp32', None"),
        ("backward_prefetch: later", "one of 'BACKWARD_PRE', 'BACKWARD_POST'"),
        ("offload_grads: maybe", "True or False"),
        ("transformer_layers: [3]", "a list of classes or their names"),
        ("ckpt_load_path: runs/a", "an absolute path"),
        ("param_init_fn: !!python/name:this.s", "cannot be read as 'python/name"),
        ("", "expected fields"),
    ],
)
def test_a_bad_file_is_refused_with_its_name(tmp_path, text, message):
    with pytest.raises(ConfigError, match=f"^layerzero {tmp_path}/zero.yaml[:,] .*{message}"):
        read(tmp_path, text)


def test_names_are_matched_against_the_model_and_never_imported():
    model = a_model()
    blocks = list(model.net.blocks)
    for name in (Block, "Block", f"{__name__}.Block", "this.Block", "moved.block"):
        assert LayerZeROConfig(transformer_layers=[name]).units(model) == blocks
    assert LayerZeROConfig(transformer_layers="WideBlock").units(model) == blocks[1:]
    for name in ("net.encoder", "encoder", "Encoder"):
        assert LayerZeROConfig(ignored_modules=[name]).ignored(model) == [model.net.encoder]
    with pytest.raises(ConfigError, match=r"Did you mean 'Block'\? Its classes are Block, Linear"):
        LayerZeROConfig(transformer_layers=["this.Blok"]).units(model)
    with pytest.raises(ConfigError, match=r"Did you mean 'net.encoder'"):
        LayerZeROConfig(ignored_modules=["net.encodr"]).ignored(model)
    with pytest.raises(ConfigError, match="must name a method of ModuleDict"):
        LayerZeROConfig(param_init_fn="this.s").initialiser(model)
    assert "this" not in sys.modules


def test_zero3_size_must_divide_a_stage():
    cases = {(8, 2, 1): 2, (2, 4, 1): 2, (4, 4, 2): 2, (8, 3, 2): 3}
    for (size, replicas, tp), sharing in cases.items():
        assert LayerZeROConfig(size).replicas_per_copy(replicas, tp) == sharing
    with pytest.raises(ConfigError, match=r"zero3_size=3 must divide the 4 .* \[1, 2, 4\]"):
        LayerZeROConfig(3).replicas_per_copy(4)
    with pytest.raises(ConfigError, match=r"multiple of tensor_model_parallel_size=2.* \[2, 6\]"):
        LayerZeROConfig(3).replicas_per_copy(3, tp=2)


@pytest.mark.parametrize(
    "wrong",
    [{"bucket_size": 0}, {"overlap_grad_reduce": "no"}, {"data_parallel_sharding_strategy": "all"}],
)
def test_a_bad_field_of_the_ddp_config_is_named(wrong):
    with pytest.raises(ConfigError, match=f"{next(iter(wrong))}=.* must be"):
        DistributedDataParallelConfig(**wrong)
