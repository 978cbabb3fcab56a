"""Experts on several ranks, beyond the parity matrix: uneven work, padding, and mistakes."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from megapar import llm
from megapar.nn import MoELayer, update_expert_bias, with_auxiliary_losses
from tests.support import experts, loops, models, nemo, parity
from tests.support.modes import MODES
from tests.support.training import Layout, batches_of, each, fit, refusal
from tests.test_cli import CONFIG, logged, main_on_rank

EP2, TP2, CP2 = Layout(dp=2, ep=2), Layout(tp=2, ep=2, etp=1), Layout(cp=2, ep=2)
STRICT = {"micro_batch_size": experts.MICRO_BATCH, "process_group_backend": "strict"}
ROWS, GLOBAL_BATCH = models.samples(16), 8


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1, weight_decay=0.01)


def build(make=experts.mixed, **fields):
    torch.manual_seed(0)
    return make(True, sgd, **fields)


def unlabelled(*numbers):
    blank = {"labels": torch.full((models.LENGTH,), -100)}
    return [row | blank if number in numbers else row for number, row in enumerate(ROWS)]


def dividing_by_hand():
    """The gradient of its loss is 0/0 where no label counts."""

    def loss(batch):
        logits, counted = model.net(batch["tokens"]), batch["labels"] != -100
        each = F.cross_entropy(logits.mT, batch["labels"].clamp(min=0), reduction="none")
        return (each * counted).sum() / counted.sum()

    model = build()
    model.loss = loss
    return model


def lopsided():
    """All tokens choose the two experts of rank 0."""
    dispatchers = ({"moe_token_dispatcher_type": kind} for kind in ("alltoall", "allgather"))
    model = build(routings=[experts.DEEPSEEK | each for each in dispatchers])
    for block in model.net.blocks:
        block.moe.router.expert_bias[:2] = 10
    return model


def partly_frozen():
    model = build()
    first, second, third, _ = model.net.blocks
    for part in model.net.embed, model.net.positions, first, second.moe.router, third.moe.experts:
        part.requires_grad_(False)
    return model


def checkpointing_itself():
    model = build()
    for block in model.net.blocks:
        block.forward = functools.partial(
            torch.utils.checkpoint.checkpoint, block.forward, use_reentrant=True
        )
    return model


def first_half_sparse():
    """Makes the blocks of a `Net`, whose second stage then has no experts."""
    routings = itertools.cycle([*experts.ROUTINGS[:2], None, None])
    return lambda *_: experts.Block(each) if (each := next(routings)) else models.Block()


def staged(by_hand=True):
    if by_hand:
        return nemo.Staged(True, sgd, block=first_half_sparse())
    torch.manual_seed(0)
    return models.Lit(models.Net(True, block=first_half_sparse()), sgd)


def summing():
    """Our GPT under NeMo's protocol, whose losses are sums until the step ends."""
    return SPARSE(calculate_per_token_loss=True, forward_step_fn=llm.gpt_forward_step)


def compiled():
    model = build(routings=experts.ROUTINGS[:1])
    model.net.blocks[0].moe.compile(backend="eager")
    return model


UNMASKED = {"attention": torch.ones(models.LENGTH)}
EVEN = [row | UNMASKED | {"labels": row["labels"].clamp(min=0)} for row in ROWS[:8]]
ODD = models.samples(16, length=5)
SPARSE = functools.partial(build, experts.sparse)
# By name: the layout, the model, its rows, the strategy's arguments and the trainer's.
RUNS = {
    "an-empty-microbatch": (EP2, dividing_by_hand, unlabelled(0, 1, 14, 15), {}, {}),
    "empty-on-all-replicas": (EP2, dividing_by_hand, unlabelled(0, 1, 4, 5), {}, {}),
    "an-empty-filler": (EP2, dividing_by_hand, unlabelled(12, 13)[:14], {}, {}),
    "empty-and-sharded": (EP2, dividing_by_hand, unlabelled(2, 3), MODES["prefetched"], {}),
    "a-rank-without-tokens": (EP2, lopsided, ROWS, {}, {}),
    "frozen": (EP2, partly_frozen, ROWS, {}, {}),
    "reentrant": (EP2, checkpointing_itself, ROWS, {}, {}),
    "accumulated": (EP2, SPARSE, ROWS, {}, {"accumulate_grad_batches": 2}),
    "extended-tp": (EP2, build, ROWS, {"moe_extended_tp": True}, {}),
    "summed": (EP2, summing, ROWS, {}, {}),
    "staged": (Layout(pp=2, dp=2, ep=2), staged, EVEN, {}, {}),
    "compiled": (EP2, compiled, ROWS, {}, {}),
    "odd-tokens": (TP2, build, ODD[:15], {}, {}),
    "odd-sequences": (TP2, build, ODD, {"sequence_parallel": True}, {}),
    "odd-context": (CP2, build, ODD, {}, {}),
    "odd-context-of-ours": (
        CP2,
        functools.partial(SPARSE, moe_expert_capacity_factor=1),
        ODD,
        {},
        {},
    ),
}
# What the plain loop trains in their place.
TWINS = {checkpointing_itself: build, summing: SPARSE, staged: functools.partial(staged, False)}
SLOW = "staged", "compiled"


def train(layout, name):
    _, make, rows, options, arguments = RUNS[name]
    return fit(layout, make(), layout.loader(rows, GLOBAL_BATCH), STRICT | options, **arguments)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.exhaustive if n in SLOW else ()) for n in RUNS]
)
def test_equals_one_process(name):
    layout, make, rows, _, arguments = RUNS[name]
    job = [name] if name in SLOW else [n for n in RUNS if RUNS[n][0] == layout and n not in SLOW]
    found, model = each(layout, train, job)[name][0], TWINS.get(make, make)()
    accumulate = arguments.get("accumulate_grad_batches", 1)
    expected = experts.reference(model, batches_of(rows, GLOBAL_BATCH), accumulate=accumulate)
    if name == "frozen":  # No gradient reaches the first router, so it reports nothing.
        assert "z_loss" in expected.auxiliary and not any(found.auxiliary["z_loss"])
    found.assert_equals(expected)


def shapes(layout, _):
    found = []
    for options in {}, {"moe_extended_tp": True}:
        model = build()
        fit(layout, model, layout.loader(ROWS[:2], 2), options)
        found.append(tuple(model.net.blocks[1].moe.experts.linear_fc1.weight.shape))
    return found


def z_heavy():
    """Every token takes every expert, so that rounding changes no choice."""
    return build(routings=[{"moe_router_topk": 4, "moe_z_loss_coeff": 1}])


def scaled_loss(layout, _):
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
    return fit(layout, z_heavy(), layout.loader(ROWS, GLOBAL_BATCH), STRICT, plugins=[plugin])


def lazily(layout, _):
    options = STRICT | {"lazy_init": True}
    return fit(layout, SPARSE(build=False), layout.loader(ROWS, GLOBAL_BATCH), options)


def validated(layout, _):
    model, trainer = build(), layout.trainer(STRICT)
    [metrics] = trainer.validate(model, layout.loader(ROWS[:2], GLOBAL_BATCH), verbose=False)
    return metrics, model.net.blocks[1].moe.router.expert_bias


def resumed(layout, folder):
    trainer = layout.trainer(STRICT)
    trainer.fit(SPARSE(), layout.loader(ROWS, GLOBAL_BATCH))
    trainer.save_checkpoint(path := f"{folder}/last.ckpt")
    other = Layout(dp=2, etp=2)
    return fit(other, SPARSE(), other.loader(ROWS, GLOBAL_BATCH), STRICT, path, max_epochs=2)


def piecemeal(layout, _):
    """The loop scales the loss itself, which the engine cannot see."""
    fabric, model = loops.fabric(Layout(dp=2)), build()
    wrapped, optimizer = fabric.setup(model.net, sgd(model))
    for batch in fabric.setup_dataloaders(layout.loader(EVEN, 4)):
        loss = F.cross_entropy(wrapped(batch["tokens"]).mT, batch["labels"])
        fabric.backward(with_auxiliary_losses(loss, model) / 2)
    optimizer.step()
    update_expert_bias(model)
    return fabric.strategy.parallel.full_state_dict()


def noisy(layout, _):
    """With dropout before and after the experts, and jitter in their routers."""

    def run(layout, feature=None, noise=0.2):
        jitter = {"moe_input_jitter_eps": noise}
        model, masks = build(routings=[each | jitter for each in experts.ROUTINGS[:2]]), []

        def note(*_):
            masks.append(F.dropout(torch.ones(64)).tolist())

        for block in model.net.blocks:
            block.norm2 = nn.Sequential(block.norm2, nn.Dropout(0.2))
            block.moe = nn.Sequential(block.moe, nn.Dropout(0.2))
        model.net.norm.register_forward_hook(note)
        options = STRICT | parity.FEATURES.get(feature, {})
        return fit(layout, model, layout.loader(ROWS[:4], 4), options), masks[-1]

    return {
        "undivided": run(Layout(dp=2)),
        "divided": run(layout),
        "recomputed": run(layout, "full"),
        "recomputed-experts": run(layout, "selective-moe"),
        "steady": run(layout, noise=1e-9),
        "replicated": run(TP2),
    }


class SkipsALayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(MoELayer(experts.config()) for _ in range(2))
        self.embed = nn.Embedding(models.VOCABULARY, models.WIDTH)

    def forward(self, tokens):
        return self.layers[torch.distributed.get_rank()](self.embed(tokens)) @ self.embed.weight.T


def mistakes(layout, _):
    def attempt(model, **options):
        return refusal(fit, layout, model, layout.loader(ROWS, GLOBAL_BATCH), options)

    outside = build()
    outside.net.extra = MoELayer(experts.config())
    pipeline, narrow = Layout(pp=2), [{"moe_ffn_hidden_size": 9}]
    return {
        "must divide the 3 experts of 'net.blocks.0.moe'. Use one of [1, 3]": attempt(
            build(routings=[{"num_moe_experts": 3}])
        ),
        "must divide moe_ffn_hidden_size=9 of 'net.blocks.0.moe'. Use one of [1, 3, 9]": attempt(
            build(routings=narrow), moe_extended_tp=True
        ),
        "but Lit has none": attempt(models.plain(True, sgd)),
        "have come to the MoE layers [0, 1]": attempt(models.Lit(SkipsALayer())),
        "'net.extra' is not inside": refusal(fit, pipeline, outside, pipeline.loader(ROWS, 8)),
    }


def case(layout, which):
    function, argument = which
    return function(layout, argument)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("experts"))
    functions = shapes, scaled_loss, lazily, validated, resumed, piecemeal, noisy, mistakes
    outcome = each(EP2, case, [(function, folder) for function in functions])
    return {function: outcome[function, folder] for function in functions}


def test_a_rank_holds_its_share_of_the_experts(results):
    assert results[shapes] == ([(2, 24, 16), (4, 12, 16)],) * 2


def test_auxiliary_losses_follow_the_loss_scale(results):
    expected = experts.reference(z_heavy(), batches_of(ROWS, GLOBAL_BATCH))
    results[scaled_loss][0].assert_equals(expected, tolerance=1e-2)


def test_lazy_weights_are_those_of_any_layout(results):
    results[lazily][0].assert_equals(Layout().launch(lazily, None)[0])


def test_evaluation_counts_nothing_and_waits_for_nobody(results):
    experts.make_plain(model := build())
    model.eval()
    for metrics, bias in results[validated]:
        assert metrics == {"val_loss": pytest.approx(model.loss(batches_of(ROWS, 2)[0]).item())}
        assert not bias.any()


def test_weights_and_biases_resume_on_another_layout(results):
    expected = experts.reference(SPARSE(), 2 * batches_of(ROWS, GLOBAL_BATCH))
    results[resumed][0].assert_equals(expected.since(2))


def test_fabrics_own_backward_takes_the_losses_that_it_is_given(results):
    expected = experts.reference(build(), batches_of(EVEN, 4), accumulate=2).weights
    torch.testing.assert_close({f"net.{k}": v for k, v in results[piecemeal][0].items()}, expected)


def test_noise_differs_where_tokens_do_and_is_replayed(results):
    first, second = results[noisy]
    (expected, mask), (steady, _) = first["undivided"], first["steady"]
    for name in "divided", "recomputed", "recomputed-experts":
        first[name][0].assert_equals(expected)
        assert first[name][1] == mask != second[name][1]
    assert steady.losses != pytest.approx(expected.losses, abs=1e-5)
    assert first["replicated"][1] == second["replicated"][1]
    assert first["replicated"][0].losses == second["replicated"][0].losses


def test_mistakes_are_refused_on_every_rank(results):
    for found in results[mistakes]:
        for expected, message in found.items():
            assert expected in message


SPARSE_CONFIG = CONFIG + "add_bias_linear: false\nnum_moe_experts: 2\nmoe_layer_freq: [0, 1]\n"


def commands(layout, folder):
    def run(*flags):
        files = f"--config={folder}/gpt.yaml", f"--data={folder}/text", f"--out={folder}/out"
        return main_on_rank(["train", *files, "--accelerator=cpu", "--batch-size=4", *flags])

    flags = "--experts=4", "--topk=1"
    return [  # The refusals first: once ranks have met, an error ends their job.
        *(run(*bad.split()) for bad in ["--ep=3", "--etp=3", "--etp=4", "--topk=3"]),
        run("--etp=2", "--moe-extended-tp"),
        run("--ep=2", "--pp=2", "--pp-before-dp"),
        run(*flags, "--steps=1", "--ep=2"),
        run(*flags, "--steps=2", "--ep=2", "--moe-extended-tp"),
        run(*flags, "--steps=3", "--tp=2", "--etp=1"),
    ]


def test_the_command_divides_experts_and_resumes_on_other_layouts(tmp_path):
    (tmp_path / "gpt.yaml").write_text(SPARSE_CONFIG + "moe_aux_loss_coeff: 0.01\n")
    (tmp_path / "text").write_text("All work and no play makes a dull model. " * 30)
    *refused, first, second, third = EP2.launch(commands, tmp_path)[0]
    assert "experts: tensor 1 x expert 2 x data 1" in first[1]
    assert "experts: tensor 2 x expert 1 x data 1" in second[1] and "from step 1" in second[1]
    assert "experts: tensor 1 x expert 1 x data 2" in third[1] and "from step 2" in third[1]
    assert list(logged(tmp_path / "out", "load_balancing_loss")) == [0, 1, 2]
    messages = ["2 experts. Use one of [1, 2]", "Give an --etp in [1, 2, 4", "multiple of 4"]
    messages += ["--topk 3 is more than --experts 2", "Leave one of them out"]
    messages += ["must be the 1 of --tp times --cp"]
    for (status, _, error), message in zip(refused, messages, strict=True):
        assert status and message in error
