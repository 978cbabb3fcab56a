"""PEFT's adapters and transformers' other habits under tensor parallelism, beyond the matrix."""

import warnings
from functools import partial

import pytest
import torch
from torch import nn

from megapar import loss_weights
from megapar.nn.plan import resolve
from tests.support import models
from tests.support.architectures import causal, gemma, with_lora
from tests.support.modes import MODES
from tests.support.training import Layout, batches_of, each, fit, reference, refusal

ROWS = models.samples(8)


def reentrant():
    model = with_lora(models.llama(True, None))
    model.net.gradient_checkpointing_enable({"use_reentrant": True})
    return model


MODELS = {
    "ends": lambda: with_lora(gemma(True, None), target_modules=["embed_tokens", "lm_head"]),
    "one key head": lambda: with_lora(gemma(True, None)),
    "whole copies": lambda: with_lora(models.llama(False, None), modules_to_save=["lm_head"]),
    "biases": lambda: with_lora(models.gpt2(True, None), lora_bias=True, bias="all"),
    "gathered": lambda: with_lora(causal("olmo2")),
    "reentrant": reentrant,
}


def train(layout, make):
    torch.manual_seed(0)
    return fit(layout, make(), layout.loader(ROWS, 4))


def with_dropout(layout, recomputes=False):
    """Return the history, and the first masks that each adapter's dropout drew for training."""
    masks = {}

    def make():
        model = with_lora(models.llama(False, None), lora_dropout=0.5)
        if recomputes:
            model.net.gradient_checkpointing_enable()
        for name, module in model.named_modules():
            if name.endswith("lora_dropout.default"):
                module.register_forward_hook(lambda _, args, out, name=name: note(name, out))
        return model

    def note(name, output):
        if torch.is_grad_enabled():
            masks.setdefault(name, output == 0)

    return train(layout, make), masks


def with_masks(masks, other_masks):
    """The model for one process, whose adapters drop what those of two ranks have."""
    model = with_lora(models.llama(False, None))

    def forward(layer, dropped, x):
        def update(mask):
            return layer.lora_B.default(layer.lora_A.default(2 * x.masked_fill(mask, 0)))

        if dropped[0].shape == x.shape:  # Each rank has half of the outputs, or else of the inputs.
            added = torch.cat([update(m).chunk(2, -1)[r] for r, m in enumerate(dropped)], -1)
        else:
            added = update(torch.cat(dropped, -1))
        return layer.base_layer(x) + layer.scaling["default"] * added

    for name, mask in masks.items():
        layer = model.get_submodule(name.removesuffix(".lora_dropout.default"))
        layer.forward = partial(forward, layer, (mask, other_masks[name]))
    return model


def on_a_model_that_evaluates(layout):
    """As `from_pretrained` leaves it. Return the last mask of a dropout that the ranks share."""
    torch.manual_seed(0)
    model, masks = models.llama(False, None).eval(), []
    model.net.model.norm = nn.Sequential(model.net.model.norm, shared := nn.Dropout(0.5))
    with_lora(model, target_modules=["q_proj"], lora_dropout=0.5)
    for layer in model.net.base_model.model.model.layers:
        layer.self_attn.q_proj.train()
    shared.register_forward_hook(lambda _, args, output: masks.append(output == 0))
    fit(layout, model, layout.loader(ROWS, 8))
    return masks[-1]


def warned(layout, make):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(layout, make)
    return [str(each.message) for each in caught if "own plan" in str(each.message)]


OTHERS = {
    "dropout": with_dropout,
    "recomputed": lambda layout: with_dropout(layout, recomputes=True),
    "evaluating": on_a_model_that_evaluates,
    "dora": lambda layout: refusal(
        train, layout, lambda: with_lora(models.llama(False, None), use_dora=True)
    ),
    "experts": lambda layout: warned(layout, lambda: causal("mixtral")),
    "dense": lambda layout: warned(layout, lambda: models.llama(False, None)),
}


def run(layout, name):
    return OTHERS[name](layout) if name in OTHERS else train(layout, MODELS[name])


@pytest.fixture
def ran():
    return each(Layout(tp=2), run, [*MODELS, *OTHERS])


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", MODELS)
def test_equals_one_process(ran, name):
    torch.manual_seed(0)
    ran[name][0].assert_equals(reference(MODELS[name](), batches_of(ROWS, 4)))


def test_each_rank_draws_its_own_masks_and_recomputation_repeats_them(ran):
    (first, masks), (second, other_masks) = ran["dropout"]
    assert (first.losses, first.norms) == (second.losses, second.norms)
    assert len(masks) == 7 * models.LAYERS
    for name, mask in masks.items():
        assert 0.3 < mask.float().mean() < 0.7 and not torch.equal(mask, other_masks[name]), name
    ran["recomputed"][0][0].assert_equals(first)


def test_the_gradient_is_that_of_the_masks_that_were_drawn(ran):
    (history, masks), (_, other_masks) = ran["dropout"]
    torch.manual_seed(0)
    expected = reference(with_masks(masks, other_masks), batches_of(ROWS[:4], 4))
    torch.testing.assert_close(history.gradients[0], expected.gradients[0], atol=1e-5, rtol=1e-5)


def test_ranks_share_a_stream_again_after_an_adapter_that_alone_trains(ran):
    first, second = ran["evaluating"]
    assert first.any() and torch.equal(first, second)


def test_an_adapter_that_needs_the_whole_weight_is_refused(ran):
    assert all("other than plain LoRA" in said for said in ran["dora"])


def test_a_plan_that_leaves_most_weights_whole_says_so(ran):
    [said], _ = ran["experts"]
    assert "experts.gate_up_proj', whole on each" in said
    assert not ran["dense"][0]


def test_a_plan_reaches_into_compiled_blocks():
    model = models.llama(False, None)
    before = resolve(model, None)
    model.net.model.layers[1] = torch.compile(model.net.model.layers[1])
    after = resolve(model, None)
    assert {path.replace("_orig_mod.", ""): style for path, style in after.items()} == before


def test_a_causal_model_drops_a_first_label_only_from_an_unshifted_sequence():
    weigh, labels = (
        loss_weights.default_for(models.llama(False, None)),
        torch.tensor([[3, 4, -100]]),
    )
    assert weigh({"labels": labels}) == 1
    assert weigh({"labels": labels, "shift_labels": labels}) == 2
    assert weigh({"labels": labels[:, 0]}) == weigh({"labels": labels[:, :1]}) == 1


def in_bf16():
    """As `from_pretrained` and PEFT make it by default: a bf16 model with fp32 adapters."""
    model = models.llama(True, None)
    model.net.to(torch.bfloat16).gradient_checkpointing_enable()
    return with_lora(model)


def train_in_bf16(layout):
    torch.manual_seed(0)
    options = MODES["optim_grads_params"] | {"sequence_parallel": True}
    return fit(layout, in_bf16(), layout.loader(ROWS, 4), options)


@pytest.mark.exhaustive
def test_fp32_adapters_train_on_a_bf16_model():
    torch.manual_seed(0)
    expected = reference(in_bf16(), batches_of(ROWS, 4))
    Layout(2, 2, 2).launch(train_in_bf16)[0].assert_equals(expected, tolerance=0.05)
