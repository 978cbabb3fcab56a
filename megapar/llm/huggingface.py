"""The GPTConfig that a Hugging Face `config.json` describes, and the reverse.

A setting that changes the maths in a way that our GPT cannot follow is refused. Keys that say
nothing about the network (token ids, versions, generation settings) are passed over.
"""

from collections.abc import Mapping
from typing import Any

from megapar.errors import ConfigError
from megapar.llm.config import GPTConfig

__all__ = ["KEYS", "config_of", "fields_of"]

# What a `config.json` calls GPTConfig's fields, so that a message about one can give its line.
KEYS = {
    "num_layers": ("num_hidden_layers", "n_layer"),
    "hidden_size": ("n_embd",),
    "num_attention_heads": ("n_head",),
    "ffn_hidden_size": ("intermediate_size", "n_inner"),
    "num_query_groups": ("num_key_value_heads",),
    "kv_channels": ("head_dim",),
    "seq_length": ("max_position_embeddings", "n_positions"),
    "hidden_dropout": ("resid_pdrop",),
    "attention_dropout": ("attn_pdrop",),
    "layernorm_epsilon": ("rms_norm_eps", "layer_norm_epsilon"),
    "add_bias_linear": ("attention_bias",),
    "rotary_base": ("rope_theta",),
    "share_embeddings_and_output_weights": ("tie_word_embeddings",),
    "init_method_std": ("initializer_range",),
}

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


def fields_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return GPTConfig's arguments. A key that is absent has transformers' default."""
    if config["model_type"] == "llama":
        return _llama(config)
    if config["model_type"] == "qwen2":
        return _qwen2(config)
    if config["model_type"] == "gpt2":
        return _gpt2(config)
    raise ConfigError(
        f"model_type={config['model_type']!r} is not a shape that GPTModel has. "
        "Use a 'llama', 'qwen2' or 'gpt2' config, or give GPTConfig's fields."
    )


def _llama(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type", "default")) if isinstance(rope, dict) else None
    if kind != "default":
        raise ConfigError(f"GPTModel has no scaled rotary positions. Remove the setting {rope}.")
    bias = config.get("attention_bias", False)
    if config.get("mlp_bias", False) != bias:
        raise ConfigError("attention_bias and mlp_bias must be equal: GPTModel has one switch.")
    return {
        "num_layers": _required(config, "num_hidden_layers"),
        "hidden_size": _required(config, "hidden_size"),
        "num_attention_heads": _required(config, "num_attention_heads"),
        "ffn_hidden_size": _required(config, "intermediate_size"),
        "num_query_groups": config.get("num_key_value_heads"),
        "kv_channels": config.get("head_dim"),
        "seq_length": config.get("max_position_embeddings", 2048),
        "vocab_size": config.get("vocab_size", 32000),
        "hidden_dropout": 0.0,
        "attention_dropout": config.get("attention_dropout", 0.0),
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.get("rms_norm_eps", 1e-6),
        "activation_func": _activation(config, "hidden_act", "silu"),
        "gated_linear_unit": True,
        "add_bias_linear": bias,
        "position_embedding_type": "rope",
        "rotary_base": rope.get("rope_theta", config.get("rope_theta", 10000)),
        "share_embeddings_and_output_weights": config.get("tie_word_embeddings", False),
        "init_method_std": config.get("initializer_range", 0.02),
    }


def _qwen2(config: Mapping[str, Any]) -> dict[str, Any]:
    if config.get("use_sliding_window", False):
        raise ConfigError("GPTModel has no sliding window. Remove use_sliding_window.")
    defaults = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "vocab_size": 151936}
    return _llama({**defaults, **config}) | {"add_bias_linear": False, "add_qkv_bias": True}


def _gpt2(config: Mapping[str, Any]) -> dict[str, Any]:
    dropout = config.get("resid_pdrop", 0.1)
    if config.get("embd_pdrop", 0.1) != dropout:
        raise ConfigError("embd_pdrop and resid_pdrop must be equal: GPTModel has one rate.")
    fixed = {
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }
    for key, value in fixed.items():
        if config.get(key, value) != value:
            raise ConfigError(f"GPTModel cannot follow {key}={config[key]!r}. Remove it.")
    return {
        "num_layers": _required(config, "n_layer"),
        "hidden_size": _required(config, "n_embd"),
        "num_attention_heads": _required(config, "n_head"),
        "ffn_hidden_size": config.get("n_inner"),
        "seq_length": config.get("n_positions", 1024),
        "vocab_size": config.get("vocab_size", 50257),
        "hidden_dropout": dropout,
        "attention_dropout": config.get("attn_pdrop", 0.1),
        "layernorm_epsilon": config.get("layer_norm_epsilon", 1e-5),
        "activation_func": _activation(config, "activation_function", "gelu_new"),
        "share_embeddings_and_output_weights": config.get("tie_word_embeddings", True),
        "init_method_std": config.get("initializer_range", 0.02),
    }


def _required(config: Mapping[str, Any], key: str) -> Any:
    if key not in config:
        raise ConfigError(f"a {config['model_type']!r} config needs {key}.")
    return config[key]


def _activation(config: Mapping[str, Any], key: str, default: str) -> str:
    name = str(config.get(key, default))
    if name not in _ACTIVATIONS:
        raise ConfigError(f"{key}={name!r} must be one of {list(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def config_of(config: GPTConfig, vocab_size: int) -> dict[str, Any]:
    """Return the `config.json` of the transformers model that computes what `config` does."""
    if config.num_moe_experts is not None:
        raise ConfigError(
            f"A GPT with num_moe_experts={config.num_moe_experts} cannot be exported as a Llama, "
            "Qwen2 or GPT-2, which have no experts. Convert it to megapar, torch_dist or zarr."
        )
    activation = config.plain_fields()["activation_func"]
    activation = {"gelu_tanh": "gelu_pytorch_tanh"}.get(activation, activation)
    shape = config.normalization, config.position_embedding_type, config.gated_linear_unit
    common = {
        "vocab_size": vocab_size,
        "tie_word_embeddings": config.share_embeddings_and_output_weights,
        "initializer_range": config.init_method_std,
        # The defaults are those of the original model's tokenizer.
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if activation in _ACTIVATIONS:
        if shape == ("RMSNorm", "rope", True) and config.rotary_percent == 1:
            return _as_llama(config) | {"hidden_act": activation} | common
        widths = config.num_attention_heads, config.num_query_groups
        full = all(heads * config.kv_channels == config.hidden_size for heads in widths)
        if shape == ("LayerNorm", "learned_absolute", False) and config.add_bias_linear and full:
            return _as_gpt2(config) | {"activation_function": activation} | common
    raise ConfigError(
        "transformers has no model of this GPT's shape, which is not Llama's, Qwen2's or GPT-2's."
    )


def _as_llama(config: GPTConfig) -> dict[str, Any]:
    kind: dict[str, Any] = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
    if config.add_bias_linear or not config.add_qkv_bias:
        kind = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
        kind |= dict.fromkeys(("attention_bias", "mlp_bias"), config.add_bias_linear)
    return kind | {
        "num_hidden_layers": config.num_layers,
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "intermediate_size": config.ffn_hidden_size,
        "num_key_value_heads": config.num_query_groups,
        "head_dim": config.kv_channels,
        "max_position_embeddings": config.seq_length,
        "attention_dropout": config.attention_dropout,
        "rms_norm_eps": config.layernorm_epsilon,
        "rope_theta": float(config.rotary_base),
    }


def _as_gpt2(config: GPTConfig) -> dict[str, Any]:
    return {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "n_layer": config.num_layers,
        "n_embd": config.hidden_size,
        "n_head": config.num_attention_heads,
        "n_inner": config.ffn_hidden_size,
        "n_positions": config.seq_length,
        "resid_pdrop": config.hidden_dropout,
        "embd_pdrop": config.hidden_dropout,
        "attn_pdrop": config.attention_dropout,
        "layer_norm_epsilon": config.layernorm_epsilon,
    }
