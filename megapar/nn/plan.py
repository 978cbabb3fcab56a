"""Reading a `tp_plan`: which style each module of a model gets. Nothing here changes the model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from torch import nn

from megapar.errors import ConfigError, suggestion
from megapar.nn.layers import Output


@dataclass(frozen=True)
class Style:
    kind: Literal["column", "row", "embedding", "partial"]
    parts: int = 1  # Projections fused side by side in one weight.
    output: Output = "split"
    splits_input: bool = False


STYLES = {
    "colwise": Style("column"),
    "packed_colwise": Style("column", parts=2),
    "qkv_colwise": Style("column", parts=3),
    "colwise_gather_output": Style("column", output="gathered"),
    "colwise_vocab_parallel": Style("column", output="logits"),
    "rowwise": Style("row"),
    "rowwise_split_input": Style("row", splits_input=True),
    "embedding_rowwise": Style("embedding"),
    "replicated_with_grad_allreduce": Style("partial"),
}


def _region(columns: str, row: str) -> dict[str, str]:
    return dict.fromkeys(columns.split(), "colwise") | {row: "rowwise"}


_BERT_LAYER = _region(
    "attention.self.query attention.self.key attention.self.value", "attention.output.dense"
) | _region("intermediate.dense", "output.dense")

# For transformers' modules that bring no plan, by class name.
_BUILT_IN = {
    "GPT2Attention": {"c_attn": "qkv_colwise", "c_proj": "rowwise"},
    "GPT2MLP": _region("c_fc", "c_proj"),
    "GPT2LMHeadModel": {"lm_head": "colwise_gather_output"},
    "GPTBigCodeMLP": _region("c_fc", "c_proj"),
    "GPTJAttention": _region("q_proj k_proj v_proj", "out_proj"),
    "GPTJMLP": _region("fc_in", "fc_out"),
    "GPTNeoSelfAttention": _region("q_proj k_proj v_proj", "out_proj"),
    "GPTNeoMLP": _region("c_fc", "c_proj"),
    "OPTAttention": _region("q_proj k_proj v_proj", "out_proj"),
    "OPTDecoderLayer": _region("fc1", "fc2"),
    "BloomMLP": _region("dense_h_to_4h", "dense_4h_to_h"),
    "FalconMLP": _region("dense_h_to_4h", "dense_4h_to_h"),
    "MptMLP": _region("up_proj", "down_proj"),
    "BertLayer": _BERT_LAYER,
    "RobertaLayer": _BERT_LAYER,
    "ViTAttention": _region("q_proj k_proj v_proj", "o_proj"),
    "ViTMLP": _region("fc1", "fc2"),
}

# transformers' styles that we lack, and whether the module around the one that has it stays whole.
_LEFT_WHOLE = {"moe_tp_experts": False, "moe_identity_expert": False, "mla_kv_a_proj": True}

Plan = dict[str, str]  # The path of a module, to the name of its style.


def check_styles(tp_plan: Mapping[str, str]) -> None:
    if not isinstance(tp_plan, Mapping) or not all(isinstance(key, str) for key in tp_plan):
        raise ConfigError(
            f"tp_plan={tp_plan!r} must map module paths to styles, "
            "as in {'blocks.*.up': 'colwise', 'blocks.*.down': 'rowwise'}."
        )
    for pattern, style in tp_plan.items():
        if not isinstance(style, str) or style not in STYLES:
            raise ConfigError(
                f"tp_plan gives {pattern!r} the unknown style {style!r}."
                f"{suggestion(str(style), STYLES)} The styles are {', '.join(STYLES)}."
            )


def resolve(model: nn.Module, tp_plan: Mapping[str, str] | None) -> Plan:
    """Expand `tp_plan`, or without one the plans that the model's modules bring."""
    modules = dict(model.named_modules(remove_duplicate=False))
    plan = _own_plan(modules) if tp_plan is None else _expand(tp_plan, list(modules))
    if odd := next((path for path, style in plan.items() if style not in STYLES), None):
        raise ConfigError(
            f"The model's own plan gives {odd!r} the style {plan[odd]!r}, which is not supported. "
            f"Pass a tp_plan that uses only {', '.join(STYLES)}."
        )
    for path, style in plan.items():
        layer = modules.get(f"{path}.base_layer", modules[path])  # Inside any adapter.
        if style == "rowwise" and isinstance(layer, nn.Embedding):
            plan[path] = "embedding_rowwise"
    return plan


def _matches(pattern: str, paths: list[str]) -> list[str]:
    expression = re.compile("[^.]*".join(map(re.escape, pattern.split("*"))))
    # A compiled module has its children under `_orig_mod`, and a plan need not say so.
    return [
        path
        for path in paths
        if expression.fullmatch(path) or expression.fullmatch(path.replace("._orig_mod.", "."))
    ]


def _expand(tp_plan: Mapping[str, str], paths: list[str]) -> Plan:
    check_styles(tp_plan)
    plan: Plan = {}
    for pattern, style in tp_plan.items():
        matches = _matches(pattern, paths)
        if not matches:
            patterns = {re.sub(r"(?<![^.])\d+(?![^.])", "*", path) for path in paths}
            raise ConfigError(
                f"tp_plan pattern {pattern!r} matches no module.{suggestion(pattern, patterns)} "
                "Paths start at the LightningModule, and * stands for one name or number."
            )
        for path in matches:
            if plan.setdefault(path, style) != style:
                raise ConfigError(
                    f"tp_plan gives {path!r} two styles, {plan[path]!r} and {style!r}. "
                    "Narrow one of the patterns."
                )
    return plan


def _own_plan(modules: dict[str, nn.Module]) -> Plan:
    plan: Plan = {}
    for path, module in modules.items():
        prefix = f"{path}." if path else ""
        if hasattr(module, "_tp_plan"):  # transformers' plans also name layers that may be absent.
            for pattern, style in (getattr(module, "_tp_plan", None) or {}).items():
                plan |= dict.fromkeys(_matches(prefix + pattern, list(modules)), style)
        elif own := getattr(module, "tp_plan", None):
            check_styles(own)
            plan |= _expand({prefix + key: style for key, style in own.items()}, list(modules))
        for child, style in _BUILT_IN.get(type(module).__name__, {}).items():
            if prefix + child in modules:
                plan.setdefault(prefix + child, style)
    for path, style in list(plan.items()):
        if style in _LEFT_WHOLE:
            root = path.rpartition(".")[0] if _LEFT_WHOLE[style] else path
            plan = {at: each for at, each in plan.items() if not f"{at}.".startswith(f"{root}.")}
    return plan
