"""The GPT against transformers and Megatron, and its data and config checks."""

import math
import os
import pickle

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from megapar import ConfigError
from megapar.llm import ByteTokenizer, GPTConfig, GPTModel, TextDataModule
from megapar.llm.huggingface import fields_of
from tests.support.shared import VECTORS, vectors

VOCAB = 37
LLAMA = {
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "gated_linear_unit": True,
    "activation_func": F.silu,
    "add_bias_linear": False,
}


def small(**fields):
    defaults = {"vocab_size": VOCAB, "seq_length": 12, "hidden_dropout": 0, "attention_dropout": 0}
    sizes = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 4}
    return GPTConfig(**sizes | defaults | fields)


def built(config, scramble=True):
    torch.manual_seed(0)
    model = GPTModel(config)
    model.configure_model()
    if scramble:  # Fresh norms and biases are all alike, and would hide a mix-up.
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.4)
    return model.eval()


def tokens(batch=3, length=12):
    return torch.randint(VOCAB, (batch, length), generator=torch.Generator().manual_seed(1))


def split_qkv(fused, config):
    groups = fused.unflatten(0, (config.num_query_groups, -1, config.kv_channels))
    return [part.flatten(0, 2) for part in (groups[:, :-2], groups[:, -2:-1], groups[:, -1:])]


def as_llama(model):
    names = {
        "embedding.word_embeddings": "model.embed_tokens",
        "decoder.final_layernorm": "model.norm",
        "decoder.": "model.",
        "pre_mlp_layernorm": "post_attention_layernorm",
        "self_attention": "self_attn",
        "linear_proj": "o_proj",
        "linear_fc2": "down_proj",
        "output_layer": "lm_head",
    }
    for key, value in renamed(model, names):
        if "linear_qkv" in key:
            for name, part in zip("qkv", split_qkv(value, model.config), strict=True):
                yield key.replace("linear_qkv", f"{name}_proj"), part
        elif "linear_fc1" in key:
            for name, part in zip(("gate", "up"), value.chunk(2), strict=True):
                yield key.replace("linear_fc1", f"{name}_proj"), part
        else:
            yield key, value


def as_gpt2(model):
    names = {
        "embedding.word_embeddings": "transformer.wte",
        "embedding.position_embeddings": "transformer.wpe",
        "decoder.final_layernorm": "transformer.ln_f",
        "decoder.layers": "transformer.h",
        "input_layernorm": "ln_1",
        "pre_mlp_layernorm": "ln_2",
        "self_attention.linear_qkv": "attn.c_attn",
        "self_attention.linear_proj": "attn.c_proj",
        "linear_fc1": "c_fc",
        "linear_fc2": "c_proj",
        "output_layer": "lm_head",
    }
    for key, value in renamed(model, names):
        if "c_attn" in key:
            value = torch.cat(split_qkv(value, model.config))
        yield key, value.t() if ".c_" in key else value


def renamed(model, names):
    for key, value in model.module.state_dict().items():
        for ours, theirs in names.items():
            key = key.replace(ours, theirs)
        yield key, value


def llama(**fields):
    sizes = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=VOCAB, intermediate_size=24, **sizes, **fields)
    return config, LlamaForCausalLM, as_llama


def gpt2(**fields):
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 4, "n_positions": 32}
    return GPT2Config(vocab_size=VOCAB, **sizes, **fields), GPT2LMHeadModel, as_gpt2


def twins(their_config, their_class, convert):
    ours = built(GPTConfig(**fields_of(their_config.to_dict())))
    theirs = their_class(their_config).eval()
    theirs.load_state_dict(dict(convert(ours)))
    return ours, theirs


@pytest.mark.parametrize(
    "family",
    [
        llama(),
        llama(num_key_value_heads=2, head_dim=8, rope_theta=50.0, rms_norm_eps=0.1),
        llama(num_key_value_heads=1, tie_word_embeddings=True, attention_bias=True, mlp_bias=True),
        gpt2(),
        gpt2(n_inner=20, activation_function="gelu", tie_word_embeddings=False),
        gpt2(activation_function="relu", layer_norm_epsilon=0.1),
    ],
)
def test_logits_equal_those_of_transformers(family):
    ours, theirs = twins(*family)
    torch.testing.assert_close(ours(tokens()), theirs(tokens()).logits)
    assert sum(p.numel() for p in ours.parameters()) == theirs.num_parameters()


@pytest.mark.parametrize("family", [llama(num_key_value_heads=2), gpt2()])
def test_positions_and_mask_act_as_in_transformers(family):
    ours, theirs = twins(*family)
    positions = torch.arange(12) * torch.tensor([[1], [2], [1]]) + torch.tensor([[0], [1], [5]])
    seen = torch.ones(3, 12, dtype=torch.long)
    seen[0, 3] = seen[2, 1:5] = 0
    expected = theirs(tokens(), position_ids=positions, attention_mask=seen).logits
    torch.testing.assert_close(ours(tokens(), positions, (seen == 0)[:, None, None, :]), expected)
    with pytest.raises(ConfigError, match="True where a key is hidden"):
        ours(tokens(), positions, seen)


def test_logits_equal_those_of_megatron():
    saved = vectors("ckpt_torch_dist/config.json")
    sizes = ["num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "vocab_size"]
    sizes += ["num_query_groups", "share_embeddings_and_output_weights"]
    model = built(GPTConfig(**{name: saved[name] for name in sizes}, **LLAMA))
    weights = {}
    for key, value in load_file(VECTORS / "ckpt_torch_dist/expected.safetensors").items():
        key = key.replace("self_attention.linear_qkv.layer_norm_", "input_layernorm.")
        key = key.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")
        if "layers." in key:
            weights |= {key.replace("layers.", f"layers.{i}."): v for i, v in enumerate(value)}
        else:
            weights[key] = value
    model.module.load_state_dict(weights)
    forward = load_file(VECTORS / "ckpt_torch_dist/forward.safetensors")
    torch.testing.assert_close(model(forward["tokens"]), forward["logits"], atol=1e-4, rtol=0)


def test_partial_rotation_leaves_the_other_channels_alone():
    model = built(small(**LLAMA, kv_channels=8, rotary_percent=0.5))
    stretched = torch.arange(12)[None] * 3
    assert not torch.allclose(model(tokens()), model(tokens(), stretched), atol=1e-3)
    for layer in model.module.decoder.layers:
        layer.self_attention.linear_qkv.weight.data.view(4, 3, 8, 16)[:, 0, :4] = 0
    torch.testing.assert_close(model(tokens()), model(tokens(), stretched))


@pytest.mark.parametrize("field", ["hidden_dropout", "attention_dropout"])
def test_dropout_acts_in_training_only(field):
    plain, dropping = built(small()), built(small(**{field: 0.5}))
    assert torch.equal(dropping(tokens()), plain.train()(tokens()))
    assert not torch.allclose(dropping.train()(tokens()), plain(tokens()))


def test_initial_weights_follow_megatron():
    config = small(hidden_size=128, init_method_std=0.1, share_embeddings_and_output_weights=False)
    for name, parameter in built(config, scramble=False).named_parameters():
        if parameter.dim() == 1:
            assert (parameter == (0 if name.endswith("bias") else 1)).all(), name
        else:
            expected = 0.05 if "linear_proj" in name or "linear_fc2" in name else 0.1
            assert parameter.std().item() == pytest.approx(expected, rel=0.1), name


def test_the_network_is_built_once():
    model = built(small())
    network = model.module
    model.configure_model()
    assert model.module is network


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
def test_the_loss_is_the_mean_over_counted_tokens():
    model, labels = built(small()), tokens().roll(1)
    labels[0, 5] = -100
    mask = torch.ones(3, 12)
    mask[1, 2:] = 0
    batch = {"tokens": tokens(), "labels": labels, "loss_mask": mask}
    expected = F.cross_entropy(model(tokens())[mask > 0], labels[mask > 0])
    torch.testing.assert_close(model.training_step(batch), expected)
    assert model.loss_weight(batch) == 25

    batch["loss_mask"] = torch.zeros(3, 12)
    loss = model.training_step(batch)
    loss.backward()
    assert loss == 0 and model.loss_weight(batch) == 0
    assert all((p.grad == 0).all() for p in model.parameters())


def test_the_default_optimizer_decays_matrices_only():
    model = built(small())
    groups = model.configure_optimizers().param_groups
    settings = {p: (g["lr"], g["weight_decay"]) for g in groups for p in g["params"]}
    assert settings == {p: (1e-4, 0.01 if p.dim() == 2 else 0) for p in model.parameters()}


def test_it_learns_under_stock_lightning():
    L.seed_everything(0)
    data = TextDataModule(b"a quick fox. " * 100, seq_length=12, batch_size=8, val_fraction=0.1)
    model = GPTModel(
        small(**LLAMA, vocab_size=None),
        optim=lambda model: torch.optim.AdamW(model.parameters(), lr=2e-2),
        tokenizer=data.tokenizer,
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(accelerator="cpu", max_epochs=5, **quiet)
    trainer.fit(model, data)
    assert trainer.callback_metrics["reduced_train_loss"] < 0.5

    held_out = torch.utils.data.default_collate(list(data.val_dataloader().dataset))
    expected = model(held_out["tokens"]).flatten(0, 1)
    expected = F.cross_entropy(expected, held_out["labels"].flatten())
    torch.testing.assert_close(trainer.callback_metrics["val_loss"], expected)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_layers": 0}, "num_layers=0 must be a whole number"),
        ({"hidden_size": "16"}, "hidden_size='16' must be a whole number"),
        ({"vocab_size": True}, "vocab_size=True must be a whole number"),
        ({"ffn_hidden_size": 1.5}, "ffn_hidden_size=1.5 must be a whole number"),
        ({"num_attention_heads": 3}, "must divide hidden_size=16"),
        ({"num_query_groups": 3}, r"Use one of \[1, 2, 4\]"),
        ({"normalization": "rmsNorm"}, "must be one of .'LayerNorm', 'RMSNorm'"),
        ({"activation_func": "swiglu"}, "activation_func='swiglu' must be one of"),
        ({"add_bias_linear": "no"}, "must be true or false"),
        ({"hidden_dropout": 1}, "hidden_dropout=1 must be a number from 0"),
        ({"layernorm_epsilon": math.nan}, "layernorm_epsilon=nan must be a number above 0"),
        ({"rotary_base": 500000}, "has no effect on learned positions"),
        ({"position_embedding_type": "rope", "kv_channels": 5}, "in pairs"),
    ],
)
def test_a_bad_config_is_refused(fields, message):
    with pytest.raises(ConfigError, match=message):
        small(**fields)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        (llama, {"model_type": "bert"}, "model_type='bert'"),
        (llama, {"rope_scaling": {"type": "linear", "factor": 2}}, "no scaled rotary"),
        (llama, {"rope_parameters": {"rope_type": "llama3"}}, "no scaled rotary"),
        (llama, {"attention_bias": True}, "must be equal"),
        (llama, {"hidden_act": "mish"}, "hidden_act='mish'"),
        (gpt2, {"embd_pdrop": 0.0}, "must be equal"),
        (gpt2, {"scale_attn_by_inverse_layer_idx": True}, "cannot follow"),
    ],
)
def test_a_hugging_face_model_that_differs_from_ours_is_refused(family, change, message):
    with pytest.raises(ConfigError, match=message):
        fields_of(family()[0].to_dict() | change)


def test_bad_model_arguments_are_refused():
    with pytest.raises(ConfigError, match="needs a tokenizer"):
        GPTModel(small(vocab_size=None))
    with pytest.raises(ConfigError, match="must cover the tokenizer's 256"):
        GPTModel(small(), tokenizer=ByteTokenizer())
    with pytest.raises(ConfigError, match="must be a function of the model"):
        GPTModel(small(), optim={"lr": 1})
    with pytest.raises(ConfigError, match="learns only 12 positions"):
        built(small())(tokens(length=13))


def test_the_tokenizer_round_trips_and_survives_broken_text():
    tokenizer = ByteTokenizer()
    assert tokenizer.text_to_ids("aé") == [97, 195, 169]
    assert tokenizer.ids_to_text([97, 195, 169, 195]) == "aé\ufffd"


def test_windows_cover_the_file_once(tmp_path):
    (tmp_path / "text").write_bytes(bytes(range(205)))
    data = TextDataModule(tmp_path / "text", seq_length=10, batch_size=4, val_fraction=0.2)
    data = pickle.loads(pickle.dumps(data))
    torch.manual_seed(0)
    train, val = list(data.train_dataloader()), list(data.val_dataloader())
    assert all(torch.equal(batch["labels"], batch["tokens"] + 1) for batch in train + val)
    seen = torch.cat([batch["tokens"] for batch in train]).flatten().tolist()
    assert seen != sorted(seen) == list(range(160))
    assert torch.cat([b["tokens"] for b in val]).flatten().tolist() == list(range(160, 200))


def test_the_shortest_text_has_one_batch_and_one_held_out_window():
    data = TextDataModule(bytes(51), seq_length=10, batch_size=4)
    assert len(data.train_dataloader()) == len(data.val_dataloader().dataset) == 1
    with pytest.raises(ConfigError, match="too short: its 50 bytes"):
        TextDataModule(bytes(50), seq_length=10, batch_size=4)


def test_unusable_files_are_refused(tmp_path):
    (tmp_path / "empty").touch()
    os.mkfifo(tmp_path / "pipe")
    cases = {"empty": "is empty", "absent": "No such file", ".": "is a folder", "pipe": "is a pipe"}
    for name, message in cases.items():
        with pytest.raises(ConfigError, match=message):
            TextDataModule(tmp_path / name, seq_length=10, batch_size=4)
