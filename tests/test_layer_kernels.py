"""The layers' CPU kernels against torch, and the GPT with them against the GPT without."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from megapar import ConfigError
from megapar._core import kernels
from megapar.llm.network import GPT
from megapar.nn.cross_entropy import token_losses
from megapar.nn.fused import fused_layers
from megapar.nn.gating import gated
from megapar.nn.rotary import heads_of
from megapar.trees import nodes_behind
from tests.test_kernels import DTYPES, SPECIAL, assert_same_bits, every_isa, randn
from tests.test_llm import LLAMA, small

LABELS = torch.tensor([74, -100, 0, 33])


def noise(*shape, seed=0):
    return randn(math.prod(shape), seed).view(shape)


def rotated(batch, channels):
    tables = [noise(batch, 1, 5, channels, seed=seed) for seed in (1, 2)]
    return lambda x, is_fused: torch.cat(heads_of(x, tables, is_fused), dim=1)


LAYERS = {
    "swiglu": (lambda x, is_fused: gated(x, F.silu, is_fused), (2, 3, 150)),
    "strided swiglu": (lambda x, is_fused: gated(x.mT, F.silu, is_fused).mT, (6, 5)),
    "rotary": (rotated(1, 48), (2, 5, 2, 3, 48)),
    "rotary by sample, of some channels": (rotated(2, 6), (2, 5, 2, 5, 9)),
    "loss": (lambda x, is_fused: token_losses(x, LABELS, is_fused), (4, 75)),
}


def own_nodes(y):
    nodes = nodes_behind([y], set())
    return {type(n).__name__ for n in nodes if isinstance(n, torch.autograd.function.FunctionCtx)}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_exact_but_for_one_rounding(name, dtype):
    layer, shape = LAYERS[name]
    x = (4 * noise(*shape)).to(dtype).requires_grad_()
    exact = x.detach().double().requires_grad_()
    y, expected = layer(x, True), layer(exact, False)
    grad = noise(*y.shape, seed=3).to(y.dtype)
    assert own_nodes(y) and not own_nodes(expected)
    y.backward(grad)
    expected.backward(grad.to(expected.dtype))
    torch.testing.assert_close((y, x.grad), (expected.to(y.dtype), exact.grad.to(dtype)))


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_second_derivatives_and_takes_function_transforms(name):
    layer, shape = LAYERS[name]

    def derivatives(is_fused):
        x = noise(*shape).requires_grad_()
        [slope] = torch.autograd.grad(layer(x, is_fused).sin().sum(), x, create_graph=True)
        functional = torch.func.grad(lambda x: layer(x, is_fused).sum())(x)
        return slope, *torch.autograd.grad(slope.square().sum(), x), functional

    torch.testing.assert_close(derivatives(True), derivatives(False), atol=1e-4, rtol=1e-4)


class Reads(TorchDispatchMode):
    def __init__(self, x):
        super().__init__()
        self.address, self.operators = x.untyped_storage().data_ptr(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        first = args[0] if isinstance(args[0], torch.Tensor) else torch.ones(1)
        if first.untyped_storage().data_ptr() == self.address:
            self.operators.add(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(("name", "operator"), [("swiglu", "silu"), ("rotary", "mul")])
def test_a_dispatch_mode_sees_the_work_and_recomputation_without_it_agrees(name, operator):
    layer, shape = LAYERS[name]
    x = noise(*shape).requires_grad_()
    with Reads(x) as reads:
        y = checkpoint(layer, x, True, use_reentrant=False)
    assert operator in reads.operators
    grads = (torch.autograd.grad(each.sin().sum(), x) for each in (y, layer(x, False)))
    torch.testing.assert_close(*grads)


def test_the_exponential_is_right_over_its_whole_range():
    x = torch.linspace(-87, 0, 100_001)
    out, terms = torch.empty_like(x), torch.tensor([0.0, 1.0, 0.0])
    kernels.Cpu(1).softmax_gradient(x, torch.tensor([0]), terms, out)
    torch.testing.assert_close(out.double(), x.double().exp(), atol=0, rtol=2e-7)


def test_extreme_values_come_out_as_from_torch():
    values = torch.tensor([*SPECIAL, 88.0, 1e3])
    values = torch.cat([values, -values])
    x = torch.cat([values, torch.ones_like(values)])
    torch.testing.assert_close(gated(x, F.silu, True), gated(x, F.silu), equal_nan=True)
    logits = torch.stack([values, torch.zeros_like(values)], dim=1).repeat(2, 1)
    labels = torch.arange(2).repeat_interleave(len(values))
    losses = (token_losses(logits, labels, is_fused) for is_fused in (True, False))
    torch.testing.assert_close(*losses, equal_nan=True)


@pytest.mark.parametrize("label", [-1, 5])
def test_a_label_outside_the_vocabulary_is_an_error(label):
    with pytest.raises(RuntimeError, match="out of bounds"):
        token_losses(torch.ones(1, 5), torch.tensor([label]), is_fused=True)


def every_result(cpu, dtype, rows):
    x, grad = (noise(rows, 3, 150, seed=seed).to(dtype) for seed in range(2))
    x[0, 0, : len(SPECIAL)] = torch.tensor(SPECIAL)
    outs = y, grad_x, grad_gates, grad_logits, packed = [torch.zeros_like(x) for _ in range(5)]
    gain, sums, terms = grad[0, 0], torch.zeros(150), torch.ones(3, rows)
    cpu.rms_norm(x, gain, 0.1, y)
    cpu.rms_norm_backward(x[1:], gain, 0.1, grad[1:], grad_x[1:], sums)
    cpu.swiglu(x, gates := x.new_empty(rows, 225), None, 75)
    cpu.swiglu(x, gates, grad_gates, 75)
    cpu.softmax_terms(x, terms[:2])
    cpu.softmax_gradient(x, torch.arange(rows), terms, grad_logits)
    heads, tables = x.new_empty(3, rows, 150), noise(2, 7, 106)
    cpu.rotary(x, *heads, *tables, (1, 1, 150, 106), False)
    cpu.rotary(packed, *heads, *tables, (1, 1, 150, 106), True)
    return *outs, sums, gates, terms, heads


@every_isa
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_instruction_set_on_several_threads_has_the_scalar_bits(isa, dtype):
    ours, scalar = (every_result(kernels.Cpu(*c), dtype, 601) for c in [(3, isa), (1, "scalar")])
    for found, expected in zip(ours, scalar, strict=True):
        assert_same_bits(found, expected)


def test_arguments_that_do_not_fit_are_refused():
    cpu, x, two = kernels.Cpu(1), torch.zeros(6), torch.zeros(2)
    calls = [
        lambda: kernels.Cpu(1, "mmx"),
        lambda: kernels.Cpu(0).swiglu(x, x[:3], None, 3),
        *(lambda n=n: cpu.swiglu(x, x[:3], None, n) for n in (0, 2, -3, 1 << 62)),
        lambda: cpu.swiglu(x, x[:3], x.half(), 3),
        lambda: cpu.softmax_terms(x, torch.zeros(8)),
        lambda: cpu.softmax_gradient(x, two, x, x),
        lambda: cpu.rotary(x, two, two, two, two.half(), two, (1, 1, 2, 2), False),
        *(
            lambda sizes=sizes: cpu.rotary(x, *[two] * 5, sizes, False)
            for sizes in [(2, 1, 2, 2), (1, 2, 2, 2), (1, 0, 2, 2), (1, 1, 1, 2), (1, 1, 2, 1)]
        ),
    ]
    for call in calls:
        with pytest.raises(ConfigError):
            call()


def gpt_gradients(network, is_fused, context=nullcontext):
    tokens = torch.arange(24).view(2, 12)
    with fused_layers(network) if is_fused else nullcontext(), context():
        losses = network(tokens, labels=tokens.flip(1))
    return own_nodes(losses), [losses, *torch.autograd.grad(losses.sum(), network.parameters())]


@pytest.mark.parametrize("mixed", [False, True])
def test_the_gpt_has_the_kernels_only_while_it_is_fused(mixed):
    torch.manual_seed(0)
    network = GPT(small(**LLAMA), 37).eval()

    def results(is_fused):
        return gpt_gradients(network, is_fused, lambda: torch.autocast("cpu", enabled=mixed))

    (nodes, ours), (none, plain) = results(True), results(False)
    assert nodes >= {"_RotatedBackward", "_SwiGLUBackward", "_WholeBackward"} and not none
    _, exact = gpt_gradients(copy.deepcopy(network).double(), False)
    errors = [
        math.hypot(*((a - b).norm().item() for a, b in zip(each, exact, strict=True)))
        for each in (ours, plain)
    ]
    assert errors[0] < 1.5 * errors[1]


def test_a_fused_gpt_compiles_to_one_graph():
    network, tokens = GPT(small(**LLAMA), 37).eval(), torch.arange(12).view(1, 12)
    expected = network(tokens, labels=tokens)
    with fused_layers(network):
        compiled = torch.compile(network, backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(tokens, labels=tokens), expected)
