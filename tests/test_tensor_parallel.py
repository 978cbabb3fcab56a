"""Plans: each style equals one process, and a plan that would not is refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import models
from tests.support.models import PLAN, Block, Lit, Net
from tests.support.training import Layout, batches_of, each, fit, reference, refusal

ROWS = models.samples(8)
BLOCKS = "net.blocks.*"


class Fused(nn.Module):
    """q, k and v in one layer, gate and up in another, and a norm for each head."""

    def __init__(self, dropout, width):
        super().__init__()
        self.head_dim = width // models.HEADS
        self.qkv, self.o = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.q_norm = nn.LayerNorm(self.head_dim)
        self.gate_up, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        q, k, v = (y.unflatten(2, (-1, self.head_dim)) for y in self.qkv(x).chunk(3, -1))
        q, k, v = (y.transpose(1, 2) for y in (self.q_norm(q), k, v))
        x = x + self.o(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        gate, up = self.gate_up(x).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


FUSED = {
    f"{BLOCKS}.qkv": "qkv_colwise",
    f"{BLOCKS}.o": "rowwise",
    f"{BLOCKS}.gate_up": "packed_colwise",
    f"{BLOCKS}.down": "rowwise",
}
NORM = {f"{BLOCKS}.q_norm": "replicated_with_grad_allreduce"}


class Attention(Block):
    """Attention alone, with the reshaping left to subclasses."""

    def forward(self, x):
        q, k, v = (self.to_heads(f(x), x).transpose(1, 2) for f in (self.q, self.k, self.v))
        return x + self.o(self.merge(F.scaled_dot_product_attention(q, k, v).transpose(1, 2), x))

    def to_heads(self, y, x):
        return y.unflatten(2, (self.n_heads, -1))

    def merge(self, y, x):
        return y.flatten(2)


class SizeFromInput(Attention):
    """Dividing `n_heads` would be wrong here."""

    def to_heads(self, y, x):
        return y.unflatten(2, (-1, x.shape[2] // self.n_heads))


class StoredWidth(Attention):
    def __init__(self, dropout, width):
        super().__init__(dropout, width)
        self.width = width

    def merge(self, y, x):
        return y.reshape(*x.shape[:2], self.width)


class FixedHeads(Attention):
    def to_heads(self, y, x):
        return y.unflatten(2, (4, -1))


class WidthFromInput(Attention):
    def merge(self, y, x):
        return y.reshape(x.shape)


class ThreeHeads(Attention):
    def __init__(self, dropout, width):
        super().__init__(dropout, width)
        self.n_heads = 3


class UsesLogits(Lit):
    def loss(self, batch):
        logits, labels = self.net(batch["tokens"]), batch["labels"]
        shifted = logits[..., :-1, :].contiguous().float().flatten(0, 1)
        split = F.cross_entropy(shifted, labels[:, 1:].flatten(), reduction="sum")
        smoothed = F.cross_entropy(logits.transpose(1, 2), labels, label_smoothing=0.1)
        return 0.1 * split + smoothed + (2 * logits).logsumexp(-1).mean() + logits[0, 0, 3]


class ReadsWeight(Net):
    def forward(self, tokens):
        return super().forward(tokens) * self.embed.weight.sum()


def model(lit=Lit, net=Net, **options):
    return lambda: lit(net(layers=2, **options))


GATHERED = {f"{BLOCKS}.up": "colwise_gather_output", f"{BLOCKS}.down": "rowwise_split_input"}
ACCEPTED = {
    "fused": (model(block=Fused), FUSED | NORM),
    "gather and split": (model(), GATHERED | {"net.head": "colwise_gather_output"}),
    "tied head follows": (model(tied=True), {"net.embed": "rowwise"}),
    "tied embedding follows": (model(tied=True), {"net.head": "colwise_vocab_parallel"}),
    "head size from the input": (model(block=SizeFromInput), PLAN),
    "stored width": (model(block=StoredWidth), PLAN),
    "any use of split logits": (model(UsesLogits), PLAN),
    "large weights": (model(width=512), PLAN),
}


def run(layout, make, plan):
    torch.manual_seed(0)
    return fit(layout, make(), layout.loader(ROWS, 4), {"tp_plan": plan}, gradient_clip_val=0.5)


def train(layout, name):
    return run(layout, *ACCEPTED[name])


@pytest.mark.parametrize("name", ACCEPTED)
@pytest.mark.parametrize("layout", [Layout(tp=2), Layout(tp=4)], ids=str)
def test_equals_one_process(layout, name):
    torch.manual_seed(0)
    expected = reference(ACCEPTED[name][0](), batches_of(ROWS, 4), clip=0.5)
    each(layout, train, ACCEPTED)[name][0].assert_equals(expected)


REFUSED = {
    "computes other values": (model(block=FixedHeads), PLAN),
    "use 'qkv_colwise'": (model(block=Fused), FUSED | NORM | {f"{BLOCKS}.qkv": "colwise"}),
    "fails with RuntimeError": (model(block=WidthFromInput), PLAN),
    "q_norm.": (model(block=Fused), FUSED),
    "reads a split weight directly": (model(net=ReadsWeight), PLAN),
    "must divide n_heads=3": (model(block=ThreeHeads, width=24), PLAN),
    "must divide the 15 features": (model(width=15), {f"{BLOCKS}.q": "colwise"}),
    "Did you mean 'net.blocks.*.up'": (model(), {"net.block.*.up": "colwise"}),
    "Did you mean 'colwise'": (model(), {f"{BLOCKS}.up": "columnwise"}),
    "it is a LayerNorm": (model(), {"net.norm": "colwise"}),
    "two styles": (model(), {f"{BLOCKS}.up": "colwise", "net.blocks.0.up": "rowwise"}),
    "is tied to the weight": (model(tied=True), {"net.head": "rowwise_split_input"}),
    "needs a tp_plan": (model(), None),
}


def refuse(layout, name):
    return refusal(run, layout, *REFUSED[name])


@pytest.mark.parametrize("reason", REFUSED)
def test_refuses_on_every_rank(reason):
    messages = each(Layout(tp=2, pp=2), refuse, REFUSED)[reason]
    assert len(set(messages)) == 1
    assert reason in messages[0]


def dropout_masks(layout):
    """Return the masks of each microbatch, for each of a block's three dropouts."""
    net, masks = Net(dropout=0.5, layers=2), []

    def note(module, inputs, output):
        if module.training and torch.is_grad_enabled():
            masks.append((output == 0).flatten()[:128])

    for block in net.blocks:
        block.dropout.register_forward_hook(note)
    fit(layout, Lit(net), layout.loader(ROWS, 4), {"tp_plan": PLAN, "micro_batch_size": 1})
    return torch.stack(masks[-12:]).view(4, 3, -1)


def test_dropout_is_shared_only_where_activations_are():
    masks = torch.stack(Layout(tp=2, pp=2, dp=2).launch(dropout_masks))
    one, other = masks[0::2], masks[1::2]  # The two tensor-parallel ranks.
    assert torch.equal(one[:, :, [0, 2]], other[:, :, [0, 2]])
    distinct = torch.cat([one.flatten(0, 2), other[:, :, 1].flatten(0, 1)])
    assert len(distinct.unique(dim=0)) == len(distinct)


class Recomputed(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def with_and_without_recomputation(layout):
    blocks = (Block, Recomputed)
    return [run(layout, model(block=block, dropout=0.3), PLAN) for block in blocks]


def test_recomputation_replays_dropout():
    plain, recomputed = Layout(tp=2, pp=2).launch(with_and_without_recomputation)[0]
    recomputed.assert_equals(plain, tolerance=0)


class PenalisesHead(Lit):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) + self.net.head.weight.norm()


def train_after_a_sanity_check(layout):
    trainer, loader = (
        layout.trainer({"tp_plan": PLAN}, num_sanity_val_steps=1),
        layout.loader(ROWS, 4),
    )
    return refusal(trainer.fit, PenalisesHead(Net()), loader, loader)


def test_each_kind_of_step_is_checked():
    assert all("split weight" in said for said in Layout(tp=2).launch(train_after_a_sanity_check))


class Encoder(Net):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        layer = nn.TransformerEncoderLayer(models.WIDTH, 2, 32, batch_first=True)
        self.blocks = nn.TransformerEncoder(layer, 2)

    def forward(self, tokens):
        padding = torch.zeros_like(tokens, dtype=torch.bool)
        return self.head(self.blocks(self.embed(tokens), src_key_padding_mask=padding))


def validate_encoder(layout):
    plan = {"net.blocks.layers.*.linear1": "colwise", "net.blocks.layers.*.linear2": "rowwise"}
    trainer = layout.trainer(models.PLAIN_OPTIONS | {"tp_plan": plan})
    return trainer.validate(Lit(Encoder()), layout.loader(ROWS, 8), verbose=False)[0]["val_loss"]


@pytest.mark.parametrize("layout", [Layout(tp=2), Layout(pp=2)], ids=str)
def test_torch_s_own_encoder_does_not_bypass_the_split_layers(layout):
    expected = Lit(Encoder()).eval().loss(batches_of(ROWS, 8)[0]).item()
    assert layout.launch(validate_encoder)[0] == pytest.approx(expected, abs=1e-5)
