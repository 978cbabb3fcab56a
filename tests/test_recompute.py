"""Recomputation against the same model without it, in one process."""

import copy
import gc
import pickle
import random
import signal
import threading
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megapar import ConfigError
from megapar.pipeline.blocks import find_blocks
from megapar.recompute import Recompute, is_replaying, recomputing
from tests.support import models

FULL, PAIRS = Recompute("full"), Recompute("full", "uniform", 2)
CONFIGS = {
    "full": FULL,
    "runs": Recompute("full", "uniform", 3),
    "block": Recompute("full", "block", 1),
    "attention": Recompute("selective"),
    "norms": Recompute("selective", recompute_modules=["layernorm"]),
    "all parts": Recompute("selective", recompute_modules=["core_attn", "mlp", "layernorm"]),
}
BATCH = torch.utils.data.default_collate(models.samples(2))


@pytest.fixture(autouse=True)
def one_thread():
    """For operations this small, more threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def with_dropout(name, attention="sdpa"):
    torch.manual_seed(0)
    model = getattr(models, name)(False, None).train()
    for part in model.modules():
        if isinstance(part, nn.Dropout):
            part.p = 0.2
        for attribute in "attention_dropout", "dropout":
            if isinstance(getattr(part, attribute, None), float):
                setattr(part, attribute, 0.2)
    if name == "ours":
        return model, lambda: model.module(BATCH["tokens"]).float().square().mean()
    if attention != "sdpa":
        model.net.set_attn_implementation(attention)
    return model, lambda: model.loss(BATCH)


def blocks_of(model):
    return list(find_blocks(model, None)[1])


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def two_microbatches(model, loss, around=nullcontext):
    """Both forward passes, then both backward passes, as in a pipeline."""
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    model.zero_grad()
    with around():
        losses = [loss(), loss()]
    for value in losses:
        value.backward()
    gradients = {name: p.grad for name, p in model.named_parameters()}
    return losses, gradients, dict(model.named_buffers()), draws()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


class Live(TorchDispatchMode):
    """Follows the memory that operators return, whoever holds it."""

    def __init__(self):
        super().__init__()
        self.storages, self.products = weakref.WeakSet(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.products += func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        old = {x.untyped_storage() for x in tree_leaves(args) if isinstance(x, torch.Tensor)}
        new = {x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)}
        self.storages.update(new - old)
        return result

    @property
    def nbytes(self):
        return sum(storage.nbytes() for storage in self.storages)


@contextmanager
def no_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def held_nbytes(loss):
    with no_collector(), Live() as live:
        value = loss()
        held = live.nbytes
        del value
        assert live.nbytes < 256  # No cycle. Spectral norm keeps a few new vectors.
    return held


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("name", ["llama", "gpt2", "ours"])
def test_gradients_are_the_same_and_less_is_held(name, config):
    model, loss = with_dropout(name)
    expected, plain_nbytes = two_microbatches(model, loss), held_nbytes(loss)
    with recomputing([blocks_of(model)], CONFIGS[config]):
        assert_same(two_microbatches(model, loss), expected)
        assert held_nbytes(loss) < 0.95 * plain_nbytes
    assert held_nbytes(loss) == plain_nbytes
    assert not any("forward" in vars(part) for part in model.modules())


@pytest.mark.parametrize("config", ["runs", "all parts"])
@pytest.mark.parametrize(
    "around", [lambda: torch.autocast("cpu"), lambda: sdpa_kernel(SDPBackend.MATH)]
)
def test_the_forward_pass_surroundings_are_kept(around, config):
    model = models.llama(False, None)
    expected = two_microbatches(model, lambda: model.loss(BATCH), around)
    with recomputing([blocks_of(model)], CONFIGS[config]):
        assert_same(two_microbatches(model, lambda: model.loss(BATCH), around), expected)
    assert torch.backends.cuda.flash_sdp_enabled()


def test_each_run_holds_one_input_even_with_a_cache():
    model, loss = with_dropout("llama")
    assert model.net.config.use_cache
    blocks, held = blocks_of(model), {}
    for count, stages in (1, [blocks]), (2, [blocks]), (4, [blocks]), (5, [blocks[:1], blocks[1:]]):
        with recomputing(stages, Recompute("full", "uniform", count)):
            held[count] = held_nbytes(loss)
    one_input = BATCH["tokens"].numel() * models.WIDTH * 4
    assert [(held[n] - held[4]) / one_input for n in (1, 2, 5)] == [3, 1, 1]
    model.net.config.use_cache = False
    with recomputing([blocks], FULL):
        assert held_nbytes(loss) == held[1]


def test_a_cache_is_appended_to_once_and_can_be_read():
    model, _ = with_dropout("llama")
    lengths = []

    def continued():
        cache = model.net(BATCH["tokens"]).past_key_values
        lengths.append(cache.get_seq_length)
        return model.net(BATCH["tokens"], past_key_values=cache).logits.square().mean()

    expected = two_microbatches(model, continued)
    with recomputing([blocks_of(model)], PAIRS):
        assert_same(two_microbatches(model, continued), expected)
    assert [length() for length in lengths] == [2 * models.LENGTH] * 4


def test_attention_that_is_written_out_is_recomputed_with_its_module():
    model, loss = with_dropout("llama", "eager")
    expected, plain_nbytes = two_microbatches(model, loss), held_nbytes(loss)
    with recomputing([blocks_of(model)], Recompute("selective")):
        assert_same(two_microbatches(model, loss), expected)
        assert held_nbytes(loss) < 0.7 * plain_nbytes


class Stack(nn.Module):
    def __init__(self, block, count=4):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.blocks = nn.Linear(4, 4), nn.ModuleList(block() for _ in range(count))
        self.x = torch.randn(6, 4)

    def between(self, block, x, context):
        return block(x, context)

    def forward(self):
        x, context = self.first(self.x), SimpleNamespace(losses=[], earlier=0)
        for block in self.blocks:
            x = self.between(block, x, context)
        return x.square().mean() + sum(context.losses)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x, context):
        return x + self.down(F.gelu(self.up(x)))


class Stateful(Plain):
    """Everything that it computes depends on state that it changes."""

    def __init__(self):
        super().__init__()
        self.norm, self.calls, self.history = nn.BatchNorm1d(4), 0, []
        self.down = nn.utils.parametrizations.spectral_norm(self.down)
        self.generator, self.numpy = torch.Generator().manual_seed(0), np.random.default_rng(0)
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x, context):
        self.calls += 1
        self.history.append(self.calls)
        self.mean.lerp_(x.detach().mean(0), 0.5)
        noise = torch.rand(4, generator=self.generator) + self.numpy.random() + sum(draws())
        hidden = self.up(self.norm(x) * noise - self.mean + context.earlier).tanh()
        context.earlier = x / (self.calls + len(self.history))
        context.losses.append(hidden.square().mean())
        return x + self.down(hidden)


class InPlace(Plain):
    def forward(self, x, context):
        x += self.down(self.up(x.relu()).tanh())
        return x


class Differentiating(Plain):
    def forward(self, x, context):
        energy = self.down(self.up(x).tanh()).sum()
        return x + torch.autograd.grad(energy, x, create_graph=True)[0]


class Checkpointing(Plain):
    def forward(self, x, context):
        return torch.utils.checkpoint.checkpoint(super().forward, x, None, use_reentrant=False)


class Standard(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(4, 2, 8)

    def forward(self, x, context):
        return super().forward(x)


@pytest.mark.parametrize(
    ("block", "config"),
    [
        *(
            (b, c)
            for b in (Stateful, InPlace, Differentiating, Checkpointing)
            for c in (FULL, PAIRS)
        ),
        (Stateful, Recompute("selective", recompute_modules=["layernorm", "down"])),
        (Standard, Recompute("selective")),
        (Standard, Recompute("selective", recompute_modules=["core_attn", "layernorm", "linear*"])),
    ],
)
def test_unusual_blocks_train_as_they_would_have(block, config):
    model, twin = Stack(block), Stack(block)
    with recomputing([model.blocks], config):
        for _ in range(2):
            assert_same(two_microbatches(model, model), two_microbatches(twin, twin))
        assert held_nbytes(model) < held_nbytes(twin) + (block is Checkpointing)
    if block is Stateful:
        assert model.blocks[1].history == [1, 2, 3, 4, 5]


def replays(config, stages=lambda blocks: [blocks], backward=lambda loss: loss.backward()):
    """Return the blocks that were recomputed, in order."""
    model, order, hooked = Stack(Plain, 5), [], []
    for number, block in enumerate(model.blocks):
        block.register_forward_pre_hook(lambda *_, n=number: hooked.append(n))
        block.up.register_forward_hook(
            lambda *_, n=number: order.append(n) if is_replaying() else None
        )

    with recomputing(stages(model.blocks), config):
        backward(model())
    assert hooked == [0, 1, 2, 3, 4]
    return order


def test_which_blocks_are_recomputed_and_when():
    def two_chunks(blocks):
        return [blocks[:3], blocks[3:]]

    def twice(loss):
        loss.backward(retain_graph=True)
        loss.backward()

    assert replays(Recompute()) == []
    assert replays(FULL) == replays(FULL, backward=twice) == [4, 3, 2, 1, 0]
    assert replays(PAIRS) == [4, 2, 3, 0, 1]
    assert replays(PAIRS, two_chunks) == [3, 4, 2, 0, 1]
    assert replays(Recompute("full", "block", 1), two_chunks) == [3, 0]
    assert replays(Recompute("full", "block", 9), two_chunks) == [4, 3, 2, 1, 0]


def test_work_that_saves_nothing_is_not_repeated():
    def products(config):
        model = Stack(Plain)
        with recomputing([model.blocks], config), Live() as live:
            model().backward()
        return live.products

    assert products(FULL) == products(Recompute()) + 4  # Each block's `up`, and not its `down`.


def test_evaluation_and_copies_are_left_alone():
    model = Stack(Plain)
    plain_nbytes = held_nbytes(model)
    with recomputing([model.blocks], FULL):
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        expected = model()
        assert held_nbytes(model.eval()) == plain_nbytes
        nn.init.zeros_(model.blocks[0].up.weight)
        assert_same([twin() for twin in copies], [expected] * 2)


def test_compiled_blocks_are_recomputed_in_one_graph():
    model, graphs = Stack(Plain), []
    expected = two_microbatches(model, model)
    for block in model.blocks:
        block.compile(backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    with recomputing([model.blocks], FULL):
        assert_same(two_microbatches(model, model), expected)
    assert graphs
    assert all("checkpoint" in code for code in graphs)


def test_code_between_blocks_breaks_a_run_but_not_the_gradients():
    model = Stack(Plain)
    model.between = lambda block, x, context: block(x, context).mul_(0.5)
    expected = two_microbatches(model, model)
    with recomputing([model.blocks], PAIRS), pytest.warns(match="keeps its input") as caught:
        assert_same(two_microbatches(model, model), expected)
    assert len(caught) == 1


def test_arguments_that_cannot_be_copied_are_passed_as_they_are():
    class Sealed(dict):
        def __copy__(self):
            raise NotImplementedError

    odd, seen = [Sealed(), torch, threading.Lock(), signal.SIGINT], []

    class Noting(Plain):
        def forward(self, x, context):
            seen.append(all(a is b for a, b in zip(context, odd, strict=True)))
            return super().forward(x, context)

    model = Stack(Noting, 1)
    model.between = lambda block, x, _: block(x, odd)
    with recomputing([model.blocks], FULL):
        model().backward()
    assert seen == [True, True]


def test_frozen_blocks_in_a_run():
    model = Stack(Plain)
    for part in model.first, model.blocks[0], model.blocks[2]:
        part.requires_grad_(False)
    expected = two_microbatches(model, model)
    with recomputing([model.blocks], PAIRS):
        assert_same(two_microbatches(model, model), expected)


def test_a_block_without_attention_says_so():
    model = Stack(Plain)
    with recomputing([model.blocks], Recompute("selective")), pytest.warns(match="no") as caught:
        model()
    assert len(caught) == 1


def test_what_cannot_be_repeated_is_an_error():
    rows = iter(range(1, 99))

    class Changing(Plain):
        def forward(self, x, context):
            return x + self.up(x[: next(rows)]).sum()

    class Overwriting(Plain):
        def forward(self, x, context):
            return self.down(self.up(x).exp().add_(1))

    def overwrite(block, x, context):
        return x.add_(block(x, context))

    for block, between, error, message in [
        (Changing, None, ConfigError, "Changing did other work"),
        (Overwriting, None, RuntimeError, "modified by an inplace operation"),
        (Plain, overwrite, ConfigError, "changed in place after it ran"),
    ]:
        model = Stack(block)
        model.between = between or model.between
        with recomputing([model.blocks], FULL), pytest.raises(error, match=message):
            model().backward()
        assert not is_replaying()


def test_a_name_that_matches_nothing_is_refused_with_the_choices():
    blocks = blocks_of(models.llama(False, None))
    config = Recompute("selective", recompute_modules=["self_atn"])
    message = r"'core_attn', 'layernorm', 'mlp', 'self_attn'.*Did you mean 'self_attn'"
    with pytest.raises(ConfigError, match=message), recomputing([[]], config, among=blocks):
        pass


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("Full",), "Did you mean 'full'"),
        ((True,), "must be 'full', 'selective' or None"),
        (("full", "blocks", 1), "Did you mean 'block'"),
        ((None, "block", 1), "applies only to recompute_granularity='full'"),
        (("selective", None, 1), "recompute_num_layers=1 applies only"),
        (("full", None, None, ["mlp"]), "applies only to recompute_granularity='selective'"),
        (("full", "block"), "needs recompute_num_layers"),
        (("full", None, 2), "needs a recompute_method"),
        (("full", "uniform", 0), "at least 1"),
        (("full", "uniform", 1.0), "an int"),
        (("selective", None, None, "mlp"), "a list"),
        (("selective", None, None, []), "one or more"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Recompute(*arguments)
