"""Models with experts, and the plain PyTorch that they must equal.

Routing depends on the other tokens of a microbatch, so this reference accumulates microbatches.
"""

import math
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import nn

from megapar.nn import MoEConfig, MoELayer
from tests.support import models, training

EXPERTS, MICRO_BATCH = 4, 2


class PlainMoE(nn.Module):
    """Every expert on every token, with the weights of `layer`. It leaves its `losses` behind."""

    def __init__(self, layer):
        super().__init__()
        self.config, self.counts = layer.config, 0
        for name, child in layer.named_children():
            self.add_module(name, child)

    def mlp(self, x, first, second):
        inner, activation = x @ first.T, self.config.activation_func
        if self.config.gated_linear_unit:
            gate, up = inner.chunk(2, -1)
            return (activation(gate) * up) @ second.T
        return activation(inner) @ second.T

    def forward(self, hidden):
        c, x = self.config, hidden.flatten(0, -2)
        logits = x @ self.router.weight.T
        weights, chosen = self.route(logits)
        self.counts = self.counts + chosen.sum(0) * self.training
        self.losses = self.auxiliary(logits, chosen, len(hidden))
        if c.moe_expert_capacity_factor:
            even = len(x) * c.moe_router_topk / c.num_moe_experts
            merit = weights.detach() if c.moe_token_drop_policy == "probs" else chosen.float()
            turn = merit.argsort(dim=0, descending=True, stable=True).argsort(0)
            weights = weights * (turn < math.ceil(even * c.moe_expert_capacity_factor))
        pairs = zip(self.experts.linear_fc1.weight, self.experts.linear_fc2.weight, strict=True)
        y = sum(weights[:, [e]] * self.mlp(x, *pair) for e, pair in enumerate(pairs))
        if shared := getattr(self, "shared_experts", None):
            y = y + self.mlp(x, shared.linear_fc1.weight, shared.linear_fc2.weight)
        return y.view_as(hidden)

    def route(self, logits):
        """Return each token's weight for each expert, and whether it has chosen it."""
        c, k = self.config, self.config.moe_router_topk
        sinkhorn = c.moe_router_load_balancing_type == "sinkhorn"
        sigmoid = c.moe_router_score_function == "sigmoid" or (sinkhorn and k == 1)
        scores = logits.sigmoid() if sigmoid else logits.softmax(-1)
        ranking = scores if sigmoid or c.moe_router_pre_softmax else logits
        if c.moe_router_enable_expert_bias:
            ranking = ranking + self.router.expert_bias
        if sinkhorn and self.training:
            ranking = logits.double().exp()
            for _ in range(30):
                ranking = ranking / ranking.sum(1, keepdim=True)
                ranking = ranking / ranking.sum(0, keepdim=True)
        if c.moe_router_num_groups:
            groups = ranking.view(len(logits), c.moe_router_num_groups, -1)
            merits = groups.topk(k // c.moe_router_group_topk).values.sum(-1, keepdim=True)
            bar = merits.topk(c.moe_router_group_topk, dim=1).values[:, -1:]
            ranking = groups.where(merits >= bar, -math.inf).flatten(1)
        chosen = F.one_hot(ranking.topk(k).indices, c.num_moe_experts).sum(1)
        weights = scores * chosen
        if k > 1 and not (c.moe_router_pre_softmax or sinkhorn):
            weights = weights / weights.sum(1, keepdim=True)
        return weights * (c.moe_router_topk_scaling_factor or 1), chosen

    def auxiliary(self, logits, chosen, sequences):
        """Return {name: (coefficient, loss)}."""
        c, losses = self.config, {}
        if c.moe_aux_loss_coeff:
            by_sequence = c.moe_router_load_balancing_type == "seq_aux_loss"
            shape = sequences if by_sequence else 1, -1, c.num_moe_experts
            is_sigmoid = c.moe_router_score_function == "sigmoid"
            scores = F.normalize(logits.sigmoid(), 1) if is_sigmoid else logits.softmax(-1)
            share = chosen.view(shape).float().mean(1) / c.moe_router_topk
            loss = c.num_moe_experts * (scores.view(shape).mean(1) * share).sum(1).mean()
            losses["seq_" * by_sequence + "load_balancing_loss"] = c.moe_aux_loss_coeff, loss
        if c.moe_z_loss_coeff:
            losses["z_loss"] = c.moe_z_loss_coeff, logits.logsumexp(-1).square().mean()
        return losses

    def end_step(self):
        if self.config.moe_router_enable_expert_bias and self.router.weight.requires_grad:
            counts = torch.as_tensor(self.counts).float()
            rate = self.config.moe_router_bias_update_rate
            self.router.expert_bias += rate * (counts.mean() - counts).sign()
        self.counts = 0


def make_plain(model):
    """Put a `PlainMoE` in the place of each of the model's layers, and return those."""
    for path, layer in list(model.named_modules()):
        if isinstance(layer, MoELayer):
            model.set_submodule(path, PlainMoE(layer))
    return [layer for layer in model.modules() if isinstance(layer, PlainMoE)]


def microbatches(batch, size=MICRO_BATCH):
    """Yield each one that counts any labels, with its share of them."""
    for start in range(0, len(batch["labels"]), size):
        microbatch = {key: rows[start : start + size] for key, rows in batch.items()}
        if (weight := models.counted_labels(microbatch) / models.counted_labels(batch)) > 0:
            yield microbatch, weight


def reference(model, batches, size=MICRO_BATCH, after_step=lambda: None, **arguments):
    """`training.reference`, in microbatches that weigh their counted labels."""
    layers, step, auxiliary = make_plain(model), model.training_step, defaultdict(list)

    def in_microbatches(batch, index):
        total, logged = 0, defaultdict(float)
        for microbatch, weight in microbatches(batch, size):
            total = total + weight * step(microbatch, index)
            terms = [(name, *each) for layer in layers for name, each in layer.losses.items()]
            for name, coefficient, term in terms:  # They reach the gradient, and not the loss.
                total = total + weight * coefficient * (term - term.detach())
                reached = sum(name == other and each.requires_grad for other, _, each in terms)
                logged[name] += (weight * term).item() / reached if term.requires_grad else 0
        for name, value in logged.items():
            auxiliary[name].append(value)
        return total

    def end_step():
        for layer in layers:
            layer.end_step()
        after_step()

    model.training_step = in_microbatches
    history = training.reference(model, batches, after_step=end_step, **arguments)
    history.auxiliary = dict(auxiliary)
    return history


DEEPSEEK = {
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_bias_update_rate": 0.05,
    "moe_router_num_groups": 2,
    "moe_router_group_topk": 1,
    "moe_router_topk_scaling_factor": 1.5,
    "moe_router_load_balancing_type": "seq_aux_loss",
    "moe_aux_loss_coeff": 0.3,
    "moe_shared_expert_intermediate_size": 8,
}
_ALLTOALL = {"moe_token_dispatcher_type": "alltoall"}
_PADDED = {"moe_expert_capacity_factor": 0.8, "moe_pad_expert_input_to_capacity": True}
# One for each block, so that one run has both dispatchers, padded and not, and every balancing.
ROUTINGS = [
    _ALLTOALL | {"moe_aux_loss_coeff": 0.2, "moe_z_loss_coeff": 0.05},
    DEEPSEEK | {"gated_linear_unit": True},
    _ALLTOALL | _PADDED | {"moe_aux_loss_coeff": 0.1, "gated_linear_unit": True},
    _PADDED | {"moe_router_load_balancing_type": "sinkhorn", "moe_token_drop_policy": "position"},
]


def config(width=models.WIDTH, **fields):
    defaults = {"num_moe_experts": EXPERTS, "moe_ffn_hidden_size": 12, "init_method_std": 0.3}
    return MoEConfig(width, **defaults | fields)


class Block(models.Block):
    def __init__(self, routing, width=models.WIDTH):
        super().__init__(width=width)
        del self.up, self.down
        self.moe = MoELayer(config(width, **routing))

    def forward(self, x):
        h = self.norm1(x)
        q, k, v = (
            layer(h).unflatten(-1, (-1, models.WIDTH // models.HEADS)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.moe(self.norm2(x))


def mixed(tied, optim, routings=ROUTINGS):
    """An ordinary model. It has no call of `with_auxiliary_losses`."""
    left = iter(routings)
    net = models.Net(tied, layers=len(routings), block=lambda *_: Block(next(left)))
    model = models.Lit(net, optim)
    model.tp_plan = {
        path: style for path, style in models.PLAN.items() if not path.endswith(("up", "down"))
    }
    model.loss_weight = models.counted_labels
    return model


def sparse(tied, optim, build=True, **fields):
    """Our GPT, with one dense layer."""
    from megapar import llm

    defaults = DEEPSEEK | _ALLTOALL | {"moe_z_loss_coeff": 0.05, "moe_layer_freq": [1, 0, 1, 1]}
    shape = llm.GPTConfig(
        models.LAYERS,
        models.WIDTH,
        models.HEADS,
        seq_length=16,
        vocab_size=models.VOCABULARY,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method_std=0.2,
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func="silu",
        share_embeddings_and_output_weights=tied,
        num_moe_experts=EXPERTS,
        moe_ffn_hidden_size=12,
        **defaults | fields,
    )
    model = llm.GPTModel(shape, optim=optim)
    if build:
        model.configure_model()
    return model


MODELS = mixed, sparse
