"""Draws a whole training run from a number: a model, its data, and two layouts to train it on.

Only what the manual allows is drawn, so a refusal is a fault. A case is plain data.
"""

import itertools
import math
import random
from dataclasses import dataclass

from megapar import Schedule
from tests.support import modes
from tests.support.training import Layout

# The dtypes of the weights and of autocast.
PRECISIONS = {
    "32-true": ("float32", None),
    "64-true": ("float64", None),
    "bf16-mixed": ("float32", "bfloat16"),
    "bf16-true": ("bfloat16", None),
    "16-mixed": ("float32", "float16"),
    "megatron-fp16": ("float16", None),
}
OPTIMIZERS = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01},
    # A larger eps than the default, which magnifies rounding where the gradient is 0.
    "AdamW": {"lr": 1e-3, "eps": 1e-4, "weight_decay": 0.1},
    "Adam": {"lr": 1e-3, "eps": 1e-4, "weight_decay": 0.1, "amsgrad": True},
    "NAdam": {"lr": 1e-3, "eps": 1e-4},
    "RMSprop": {"lr": 1e-4, "eps": 1e-4, "momentum": 0.5, "centered": True},
    "Adagrad": {"lr": 1e-3, "eps": 1e-4, "lr_decay": 0.2},
    "Adafactor": {"lr": 1e-2, "eps": (1e-4, 1e-3)},
}
SCHEDULES = ["1f1b", "gpipe", "interleaved", "zero-bubble", "zbv", "dualpipev", "auto", "searched"]
SHARDINGS = ["default", "pytorch", "ddp", "optim", "optim_grads", "optim_grads_params", "layerzero"]
FORMATS = ["megapar", "torch_dist", "zarr", "fsdp_dtensor"]


@dataclass(frozen=True)
class Model:
    kind: str
    layers: int
    heads: int
    key_heads: int
    head_size: int
    inner: int
    vocabulary: int
    tied: bool
    frozen: str | None
    fields: dict  # Of our GPT's config.
    experts: dict  # Of each `MoEConfig`.


@dataclass(frozen=True)
class Data:
    samples: int
    length: int
    batch: int
    epochs: int
    masks: str
    trimmed: bool  # Each replica's batch is as long as its longest sample.
    validation: int  # Samples, which make one batch.


@dataclass(frozen=True)
class Leg:
    layout: Layout
    options: dict
    choices: dict  # Their names, for counting.


@dataclass(frozen=True)
class Case:
    number: int
    model: Model
    data: Data
    precision: str
    optimizer: str
    grouped: bool  # Vectors have their own rate, and there is a scheduler.
    clipping: str | None
    accumulate: int
    watched: bool  # Gradients are read before each update, which changes when they are reduced.
    steps: int
    stop: int  # The step at which the first leg saves.
    saver: str
    legs: tuple[Leg, Leg]


class Dice(random.Random):
    def pick(self, *choices):
        return self.choice(choices)

    def chance(self, probability=0.5):
        return self.random() < probability

    def divisor(self, number):
        return self.choice([n for n in range(1, number + 1) if number % n == 0])

    def switches(self, *names):
        return {name: self.chance() for name in names}

    def shares(self, total, parts, least):
        counts = [least] * parts
        for _ in range(total - least * parts):
            counts[self.randrange(parts)] += 1
        return counts


def draw(number):
    dice = Dice(number)
    kind = dice.pick("plain", "plain", "gpt", "gpt", "llama", "gpt2", "plain-moe", "gpt-moe")
    is_sparse = kind.endswith("moe")
    precision = dice.choices(list(PRECISIONS), [12, 2, 2, 2, 1, 1])[0]
    is_rough = not precision.endswith(("32-true", "64-true"))
    layouts = [_layout(dice, is_sparse) for _ in range(2)]
    schedules = [_schedule(dice, layout) for layout in layouts]
    stages = [(at.pp + at.enc_pp) * n for at, (_, n) in zip(layouts, schedules, strict=True)]
    layers = max(stages) + dice.pick(0, 0, 1, 1, 2)

    # Routing depends on the microbatch, so experts keep its size.
    sizes = [dice.pick(1, 2)] * 2 if is_sparse else [dice.pick(None, 1, 1, 2, 2) for _ in "ab"]
    legs = tuple(
        _leg(dice, *each, layers, kind) for each in zip(layouts, schedules, sizes, strict=True)
    )
    legs[0].options.update(_saving(dice))
    legs[1].options.update(dice.switches("lazy_init", "ckpt_parallel_load"))

    least = math.lcm(*(at.dp * (size or 1) for at, size in zip(layouts, sizes, strict=True)))
    batch = least * dice.randint(1, max(1, 6 // least))
    accumulate, epochs = dice.pick(1, 1, 1, 2, 3), dice.pick(1, 1, 2)
    batches = dice.randint(accumulate + 1, 4) if epochs == 1 else dice.randint(2, 3)
    if any(name == "auto" for name, _ in schedules):  # It searches after four batches.
        batches = max(batches, 6 // epochs)
    steps = epochs * math.ceil(batches / accumulate)
    data = Data(
        samples=batch * (batches - 1) + dice.randint(1, batch),
        length=dice.randint(2, 13),
        batch=batch,
        epochs=epochs,
        masks=dice.pick("none", "ends", "ends" if is_sparse else "whole samples"),
        trimmed=not is_sparse and dice.chance(0.3),
        validation=dice.pick(0, 0, dice.randint(1, batch)),
    )
    case = Case(
        number,
        _model(dice, kind, layers, legs, is_rough),
        data,
        precision,
        optimizer=dice.pick("SGD", "SGD", "AdamW", *[dice.choice(list(OPTIMIZERS)[2:])] * 2),
        grouped=dice.chance(),
        clipping=dice.pick(None, "norm", "norm", "value"),
        accumulate=accumulate,
        watched=is_rough or dice.chance(0.75),
        steps=steps,
        stop=dice.randint(1, steps - 1),
        saver=dice.pick("callback", "callback", "callback", "after fit", "node-local"),
        legs=legs,
    )
    if case.saver == "node-local" and legs[1].options["process_group_backend"] == "strict":
        legs[1].options["process_group_backend"] = "megapar"  # Parts never travel by NCCL.
    return case


def _layout(dice, is_sparse):
    ranks = dice.choices([1, 2, 3, 4, 6, 8], [2, 12, 3, 13, 1, 1])[0]
    grids = [
        Layout(tp, pp, dp, cp)
        for tp, pp, dp, cp in itertools.product(range(1, 5), repeat=4)
        if tp * pp * dp * cp == ranks
    ]
    if ranks > 1 and dice.chance(0.08):
        sizes = itertools.product(range(1, 4), (1, 2), (1, 2), (1, 2), (1, 2), (1, 2))
        grids = [Layout(*size[:4], enc_tp=size[4], enc_pp=size[5]) for size in sizes]
        grids = [grid for grid in grids if grid.ranks == ranks and grid.enc_tp <= grid.tp]
    grid = dice.choice(grids)
    if not is_sparse:
        return grid
    stage = grid.tp * grid.cp * grid.dp
    etp = dice.pick(None, 1, dice.divisor(stage))
    ep = max(dice.divisor(stage // (etp or grid.tp)) for _ in range(2))
    return Layout(**vars(grid) | {"ep": ep, "etp": etp})


def _schedule(dice, layout):
    """Return its name, and the stages on each rank."""
    if layout.enc_pp:
        return dice.pick("1f1b", "gpipe", "zero-bubble", "auto", "searched"), 1
    if layout.pp == 1:
        return None, 1
    name = dice.choice(SCHEDULES)
    chunks = {"1f1b": [1], "zbv": [2], "dualpipev": [2], "interleaved": [2, 2, 3]}
    return name, dice.choice(chunks.get(name, [1, 2]))


def _leg(dice, layout, schedule, micro_batch_size, layers, kind):
    choices = {
        "schedule": schedule[0],
        "dealing": schedule[0] and _dealing(dice, layout),
        "sharding": dice.choice(SHARDINGS),
        "recomputation": dice.pick(None, None, "uniform", "block", "selective"),
    }
    options = {
        "process_group_backend": dice.choices(["megapar", "strict", "gloo"], [6, 3, 1])[0],
        "micro_batch_size": micro_batch_size,
        "sequence_parallel": layout.tp > 1 and dice.chance(),
        "use_tp_pp_dp_mapping": dice.chance(0.3) and _may_reorder(layout),
        **_pipeline(dice, layout, *schedule, choices["dealing"], layers),
        **_context(dice, layout.cp, layers),
        **_sharding(dice, layout, choices["sharding"]),
        **_recomputation(dice, choices["recomputation"], kind),
    }
    return Leg(layout, options, choices)


def _may_reorder(layout):
    experts = layout.ep * (layout.etp or layout.tp)
    is_dense = layout.ep == 1 and layout.etp in (None, layout.tp)
    return is_dense or layout.pp + layout.enc_pp == 1 or experts == layout.tp * layout.cp


def _dealing(dice, layout):
    return dice.pick("even", "layout", *(() if layout.enc_pp else ("ends", "accounted")))


def _pipeline(dice, layout, name, chunks, dealing, layers):
    if name is None:
        return {}
    ranks, options = layout.pp + layout.enc_pp, {"pipeline_schedule": name}
    if name == "searched":
        options["pipeline_schedule"] = Schedule.search(ranks, dice.randint(2, 5), chunks=chunks)
    if name in ("interleaved", "zero-bubble") and chunks > 1 and dice.chance():
        options["microbatch_group_size_per_vp_stage"] = dice.randint(1, 5)
    if dealing == "layout":
        counts = dice.shares(layers, ranks * chunks, least=dice.pick(0, 1))
        text = "|".join("t" * count for count in counts)
        return options | {"pipeline_model_parallel_layout": f"E{text}L"}
    if chunks > 1:
        options["virtual_pipeline_model_parallel_size"] = chunks
    ends = dice.pick([0], [-1], [0, -1])
    if dealing == "accounted":
        names = "account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"
        options |= {names[end]: True for end in ends}
    if dealing == "ends":
        counts = dice.shares(layers, ranks * chunks, least=1)
        if name not in ("zbv", "dualpipev", "auto", "searched"):  # In a V they count a stage's.
            counts = [sum(counts[rank::ranks]) for rank in range(ranks)]
        names = "num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"
        options |= {names[end]: counts[end] for end in ends}
    return options


def _context(dice, cp, layers):
    if cp == 1:
        return {}
    names = ["p2p", "all_gather", "a2a", *["a2a+p2p"] * (cp == 4)]
    chosen = dice.choices(names, k=layers) if dice.chance(0.2) else [dice.choice(names)]
    options = {"cp_comm_type": chosen if len(chosen) > 1 else chosen[0]}
    return options | (
        {"hierarchical_context_parallel_sizes": [2, 2]} if "a2a+p2p" in chosen else {}
    )


def _sharding(dice, layout, name):
    replicas = layout.dp * layout.cp
    if name in ("default", "pytorch"):
        return modes.MODES.get(name, {})
    if name == "layerzero":
        return modes.layerzero(
            zero3_size=layout.tp * dice.divisor(replicas),
            backward_prefetch=dice.pick("BACKWARD_PRE", "BACKWARD_POST"),
            forward_prefetch=dice.chance(),
        )
    fields = dice.switches("overlap_grad_reduce", "average_in_collective", "grad_reduce_in_fp32")
    fields["bucket_size"] = dice.pick(None, 50, 333, 1000)
    if name == "ddp" and dice.chance(0.3):
        return modes.ddp(**fields)
    fields["overlap_param_gather"] = dice.chance()
    fields["align_param_gather"] = fields["overlap_param_gather"] and dice.chance(0.3)
    copies = replicas * layout.tp // (layout.ep * (layout.etp or layout.tp))  # Of an expert.
    instances = dice.divisor(math.gcd(replicas, copies))
    fields["num_distributed_optimizer_instances"] = dice.pick(1, instances)
    if name == "ddp":
        return modes.ddp(use_distributed_optimizer=True, **fields)
    return modes.fsdp(name, **fields)


def _recomputation(dice, name, kind):
    if name is None:
        return {}
    if name == "selective":
        more = {"plain": [], "plain-moe": ["moe"], "gpt-moe": ["moe"]}.get(kind, ["mlp"])
        parts = dice.sample(["core_attn", "layernorm", *more], dice.randint(1, 2))
        return {"recompute_granularity": name, "recompute_modules": parts}
    count = dice.randint(1, 3)
    return {
        "recompute_granularity": "full",
        "recompute_method": name,
        "recompute_num_layers": count,
    }


def _saving(dice):
    names = "ckpt_async_save", "ckpt_parallel_save", "ckpt_parallel_save_optim"
    return {"save_ckpt_format": dice.choice(FORMATS), **dice.switches(*names)}


def _head_shares(leg):
    traded = leg.layout.cp if "a2a" in str(leg.options.get("cp_comm_type")) else 1
    return math.lcm(leg.layout.tp, leg.layout.enc_tp or 1) * traded


def _model(dice, kind, layers, legs, is_rough):
    layouts = [leg.layout for leg in legs]
    tensor = math.lcm(*(size or 1 for at in layouts for size in (at.tp, at.enc_tp)))
    key_heads = math.lcm(*map(_head_shares, legs))
    key_heads *= dice.randint(1, max(1, 3 // key_heads))
    has_groups = kind in ("gpt", "gpt-moe", "llama") and key_heads <= 4
    heads = key_heads * (dice.pick(1, 2, 3) if has_groups else 1)
    fields, experts = {}, {}
    if kind in ("gpt", "gpt-moe"):
        fields = dice.switches("gated_linear_unit", "add_qkv_bias") | {
            "normalization": dice.pick("LayerNorm", "RMSNorm"),
            "position_embedding_type": dice.pick("learned_absolute", "rope"),
            "activation_func": dice.pick("gelu", "silu"),
            "add_bias_linear": kind == "gpt" and dice.chance(),
        }
    if kind == "gpt-moe":
        fields["moe_layer_freq"] = dice.pick(1, 2)
    if kind.endswith("moe"):
        experts = _experts(dice, layouts, tensor, is_rough)
    return Model(
        kind,
        layers,
        heads,
        key_heads,
        head_size=4 if kind == "plain-moe" or heads > 2 else 8,
        inner=tensor * dice.randint(3, 7),
        vocabulary=dice.randint(5, 67),
        tied=dice.chance(),
        frozen=dice.pick(None, None, None, "embeddings", "the start", "vectors", "any third"),
        fields=fields,
        experts=experts,
    )


def _experts(dice, layouts, tensor, is_rough):
    count = math.lcm(*(at.ep for at in layouts))
    count *= dice.pick(3, 4) if count == 1 else dice.pick(1, 2) if count > 2 else dice.pick(2, 3)
    fields = {
        "num_moe_experts": count,
        "moe_ffn_hidden_size": math.lcm(tensor, *(at.etp or 1 for at in layouts)) * 3,
        "moe_token_dispatcher_type": dice.pick("allgather", "alltoall"),
        "moe_router_score_function": dice.pick("softmax", "sigmoid"),
        "moe_router_load_balancing_type": dice.pick("aux_loss", "seq_aux_loss"),
        "moe_aux_loss_coeff": 0.2,
        "moe_z_loss_coeff": dice.pick(None, 0.05),
        "moe_shared_expert_intermediate_size": dice.pick(None, tensor * 2),
    }
    if is_rough:  # Rounding to 16 bits would change the choices.
        return fields | {"moe_router_topk": count}
    if fields["moe_router_score_function"] == "sigmoid" and dice.chance():
        fields |= {"moe_router_enable_expert_bias": True, "moe_router_bias_update_rate": 0.05}
    if dice.chance(0.3):  # By position: equal tokens have equal weights, but for rounding.
        fields |= {"moe_expert_capacity_factor": 0.8, "moe_token_drop_policy": "position"}
        fields["moe_pad_expert_input_to_capacity"] = dice.chance()
    return fields
