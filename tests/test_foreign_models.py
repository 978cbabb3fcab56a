"""Megatron's and transformers' models load into GPTModel on any layout, and export back."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

from megapar import CheckpointError, checkpoint
from megapar.checkpoint.formats import views
from megapar.cli import main
from megapar.llm import GPTConfig, GPTModel
from megapar.llm.huggingface import fields_of
from tests.support.formats import MEGATRON, assert_same, by_torch, save, whole
from tests.support.shared import vector
from tests.support.training import Layout, each

TOKENS = torch.randint(37, (2, 12), generator=torch.Generator().manual_seed(1))


def config_of(name, **changes):
    saved = json.loads((vector(name) / "config.json").read_text())
    fields = {key: saved[key] for key in saved if key in GPTConfig.__dataclass_fields__}
    return GPTConfig(**fields | {"activation_func": F.silu} | changes)


def forward_of(name):
    forward = load_file(vector(name) / "forward.safetensors")
    return forward["tokens"], forward["logits"]


def loaded(config, path):
    """Return the model, with every weight from `path`, and the view that it was loaded through."""
    model = GPTModel(config)
    model.configure_model()
    view = views.view_of(model, checkpoint.open_source(path), model.state_dict())
    checkpoint.load({name: whole(name, p) for name, p in model.named_parameters()}, view)
    return model.eval(), view


def assert_logits(model, tokens, expected):
    found = model(tokens)
    torch.testing.assert_close(getattr(found, "logits", found), expected, atol=1e-4, rtol=0)


def predicted(layout, name):
    tokens, _ = forward_of(name)
    loader = torch.utils.data.DataLoader(
        [{"tokens": row} for row in tokens], batch_size=len(tokens)
    )
    path = vector(name) / "checkpoint"
    return layout.trainer().predict(GPTModel(config_of(name)), loader, ckpt_path=path)


@pytest.mark.parametrize("name", MEGATRON)
@pytest.mark.parametrize("layout", [Layout(tp=2), Layout(pp=2)], ids=str)
def test_megatrons_models_give_their_logits_on_any_layout(layout, name):
    _, expected = forward_of(name)
    for (logits,) in each(layout, predicted, MEGATRON)[name]:
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", MEGATRON)
def test_megatrons_models_convert_for_lightning_and_transformers(tmp_path, name):
    config = tmp_path / "gpt.json"
    config.write_text(json.dumps(config_of(name).plain_fields()))
    source = str(vector(name) / "checkpoint")
    for to in ("ckpt", "hf"):
        argv = ["checkpoint", "convert", source, str(tmp_path / to), "--to", to]
        assert main([*argv, "--config", str(config)]) == 0
    assert_logits(GPTModel.load_from_checkpoint(tmp_path / "ckpt").eval(), *forward_of(name))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    saved_as = json.loads((vector(name) / "config.json").read_text())["params_dtype"]
    assert theirs.dtype == getattr(torch, saved_as)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf", dtype="float32")
    assert_logits(theirs, *forward_of(name))


def megatrons_weights():
    return load_file(vector("ckpt_torch_dist") / "expected.safetensors")


def numbered(stacked):
    for key, value in stacked.items():
        if "layers." not in key:
            yield key, value
        else:
            yield from ((key.replace("layers.", f"layers.{i}."), v) for i, v in enumerate(value))


def test_nemos_prefix_and_optimizer_state_are_understood(tmp_path):
    weights = {f"module.{key}": value for key, value in megatrons_weights().items()}
    moments = {f"chained_0.optimizer.state.exp_avg.{key}": -w for key, w in weights.items()}
    save(weights | moments, tmp_path / "weights", "torch_dist")
    model, view = loaded(config_of("ckpt_torch_dist"), tmp_path)
    assert_logits(model, *forward_of("ckpt_torch_dist"))
    expected = {f"optimizer.state.exp_avg.{n}": -p for n, p in model.named_parameters()}
    assert_same(checkpoint.read(view), expected | model.state_dict())


def test_nemos_fsdp_dtensor_loads(tmp_path):
    weights = {}
    for key, value in numbered(megatrons_weights()):
        gated = key.endswith("linear_fc1.weight")
        parts = zip(("_w", "_v"), value.chunk(2), strict=True) if gated else [("", value)]
        weights |= {f"module.{key}{suffix}": part.clone() for suffix, part in parts}
    by_torch("save", {"model": weights}, tmp_path)
    torch.save({}, tmp_path / "common.pt")
    assert_logits(loaded(config_of("ckpt_torch_dist"), tmp_path)[0], *forward_of("ckpt_torch_dist"))


def test_a_padded_vocabulary_is_cut_or_filled():
    name, table = "ckpt_torch_dist", megatrons_weights()["output_layer.weight"]
    for size, expected, fate in [
        (40, table[:40], "left out"),
        (50, F.pad(table, (0, 0, 0, 2)), "zero"),
    ]:
        with pytest.warns(UserWarning, match=fate):
            model, _ = loaded(config_of(name, vocab_size=size), vector(name) / "checkpoint")
        assert torch.equal(model.module.output_layer.weight, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_layers": 1}, r"with shape \(2, 16\), but the GPTConfig calls for \(1, 16\)"),
        ({"num_query_groups": 4}, r"linear_qkv.weight' with shape \(2, 32, 16\)"),
        ({"share_embeddings_and_output_weights": True}, "an output layer of its own"),
        ({"add_qkv_bias": True}, r"linear_qkv.bias"),
    ],
)
def test_another_shape_of_model_is_refused(changes, message):
    with pytest.raises(CheckpointError, match=message):
        loaded(config_of("ckpt_zarr", **changes), vector("ckpt_zarr") / "checkpoint")


SIZES = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SIZES | {"intermediate_size": 24, "num_key_value_heads": 2}
FAMILIES = {
    "llama": GROUPED
    | {"rope_theta": 50.0, "head_dim": 8, "attention_bias": True, "mlp_bias": True},
    "qwen2": GROUPED | {"tie_word_embeddings": True},
    "gpt2": SIZES | {"n_positions": 16, "bos_token_id": 0, "eos_token_id": 0},
}


def pretrained(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_models_load_and_export_back(tmp_path, family):
    theirs = pretrained(family)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="5KB")
    assert (tmp_path / "theirs/model.safetensors.index.json").exists()
    ours, view = loaded(GPTConfig(**fields_of(theirs.config.to_dict())), tmp_path / "theirs")
    assert_logits(ours, TOKENS, theirs(TOKENS).logits)
    assert view.tensors.keys() <= ours.state_dict().keys()

    # Any box, as a rank of some layout would ask for it.
    name = "module.decoder.layers.1.self_attention.linear_qkv.weight"
    weight = ours.state_dict()[name]
    piece = checkpoint.ShardedTensor(name, torch.empty(23, 5), weight.shape, (7, 3))
    checkpoint.load({"piece": piece}, view)
    assert torch.equal(piece.data, weight[7:30, 3:8])

    saved = {"state_dict": ours.state_dict()}
    ours.on_save_checkpoint(saved)
    torch.save(saved, tmp_path / "ours.ckpt")
    paths = [str(tmp_path / "ours.ckpt"), str(tmp_path / "back")]
    assert main(["checkpoint", "convert", *paths, "--to=hf", "--max-shard-size=5KB"]) == 0
    back, report = type(theirs).from_pretrained(tmp_path / "back", output_loading_info=True)
    assert not any(report.values())
    assert_same(back.state_dict(), theirs.state_dict())
    assert_logits(back, TOKENS, theirs(TOKENS).logits)


def test_a_config_that_computes_something_else_is_pointed_out(tmp_path):
    theirs = pretrained("llama")
    theirs.save_pretrained(tmp_path)
    config = GPTConfig(**fields_of(theirs.config.to_dict()) | {"rotary_base": 10000})
    with pytest.warns(UserWarning, match="rotary_base=50.0, not 10000"):
        loaded(config, tmp_path)


def test_an_old_folder_of_pickles_without_a_head_loads(tmp_path):
    theirs = pretrained("gpt2")
    mask = {"h.0.attn.bias": torch.ones(1, 1, 16, 16)}
    torch.save(theirs.transformer.state_dict() | mask, tmp_path / "pytorch_model.bin")
    ours, view = loaded(GPTConfig(**fields_of(theirs.config.to_dict())), tmp_path)
    assert_logits(ours, TOKENS, theirs(TOKENS).logits)
    assert view.tensors.keys() <= ours.state_dict().keys()


@pytest.mark.parametrize(("ours", "theirs"), [("net.", ""), ("", "model."), ("net.", "a.module.")])
def test_a_wrappers_prefix_is_seen_through(tmp_path, ours, theirs):
    weights = {"up.weight": torch.ones(2), "up.bias": torch.zeros(2), "down.weight": torch.ones(3)}
    save({theirs + name: value for name, value in weights.items()}, tmp_path / "a", "megapar")
    expected = {ours + name: value for name, value in weights.items()}
    view = views.view_of(None, checkpoint.open_source(tmp_path / "a"), expected)
    assert_same(checkpoint.read(view), expected)


def test_weights_that_fit_twice_are_refused(tmp_path):
    save({"ema.w": torch.ones(1), "model.w": torch.ones(1)}, tmp_path / "a", "megapar")
    with pytest.raises(CheckpointError, match=r"more than one way.*ema.*model"):
        views.view_of(None, checkpoint.open_source(tmp_path / "a"), ["w"])
