"""Our linear layer and RMSNorm give what torch's do, to the sink or to the model's own call."""

import copy

import pytest
import torch
from torch import nn

from megapar import ConfigError
from megapar._core import kernels
from megapar.gradients import Pass, Sink
from megapar.nn.fused import fused_layers
from megapar.placement import Table

LAYERS = {
    "linear": (lambda: nn.Linear(512, 256), 512),
    "norm": (lambda: nn.RMSNorm(128), 128),
    "norm with a ragged end": (lambda: nn.RMSNorm(37, eps=0.1), 37),
}


def plain_loss(layer, x):
    return layer(x).mul_(2).sin().sum()


def loss_with_a_gradient_in_it(layer, x):
    [slope] = torch.autograd.grad(plain_loss(layer, x), x, create_graph=True)
    return slope.square().mean() + plain_loss(layer, x)


@pytest.mark.parametrize("loss", [plain_loss, loss_with_a_gradient_in_it])
@pytest.mark.parametrize("name", LAYERS)
def test_equals_torch_in_double_precision(name, loss):
    torch.manual_seed(0)
    make, width = LAYERS[name]
    layer, x = make(), torch.randn(3, 5, width, requires_grad=True)
    nn.init.normal_(layer.weight, std=0.1)
    exact, exact_x = copy.deepcopy(layer).double(), x.detach().double().requires_grad_()
    loss(exact, exact_x).backward()

    sink, buffer = Sink(2), torch.ones_like(layer.weight)
    sink.attach(Table(layer, 1).named["weight"], buffer)
    with fused_layers(layer), sink.collecting([Pass(0, 0)], closes=True, splits=False):
        assert isinstance(layer(x).grad_fn, torch.autograd.function.BackwardCFunction)
        value = loss(layer, x)
        with sink.backward(Pass(0, 0)):
            value.backward()

    assert sink.touched[0] and "forward" not in vars(layer)
    torch.testing.assert_close(
        (value, x.grad, buffer - 1),
        (loss(exact, exact_x), exact_x.grad, exact.weight.grad),
        check_dtype=False,
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize(
    ("x", "weight", "y"),
    [
        (torch.ones(6), torch.ones(4), torch.ones(6)),
        (torch.ones(6), torch.ones(0), torch.ones(6)),
        (torch.ones(6), torch.ones(3), torch.ones(3)),
        (torch.ones(6), torch.ones(3), torch.ones(6, dtype=torch.half)),
    ],
)
def test_the_kernel_checks_its_tensors(x, weight, y):
    with pytest.raises(ConfigError, match="whole rows"):
        kernels.rms_norm(x, weight, 0.1, y)
    with pytest.raises(ConfigError, match="whole rows"):
        kernels.rms_norm_backward(x, weight, 0.1, x, y, weight)
