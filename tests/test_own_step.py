"""Optimizers that our kernel does not know take their own step, or are refused."""

import functools

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import optim

from megapar import ConfigError
from megapar.optim.rules import ADAMW, rule_of
from tests.support import models, modes
from tests.support.models import Lit, Net
from tests.support.training import Layout, batches_of, each, fit, reference, refusal

ROWS, BATCH = models.samples(16), 4
OPTIONS = models.PLAIN_OPTIONS | {"micro_batch_size": 1}


class Heavy(optim.Optimizer):
    """Works element by element, and keeps a plain number too."""

    step_granularity = "element"

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    old = self.state[p] or {"count": 0, "total": torch.zeros_like(p)}
                    self.state[p] = {"count": old["count"] + 1, "total": old["total"] + p.grad}
                    p.sub_(self.direction(p), alpha=group["lr"] / self.state[p]["count"])
        return loss

    def direction(self, p):
        return self.state[p]["total"].tanh()


class Layerwise(Heavy):
    step_granularity = "tensor"

    def direction(self, p):
        return self.state[p]["total"] * p.norm() / (0.1 + self.state[p]["total"].norm())


class Counts(Heavy):
    def step(self, closure=None):
        self.param_groups[0]["steps"] = self.param_groups[0].get("steps", 0) + 1
        return super().step(closure)


def last_block_only(parameters):
    """The first stage has nothing to train, and one group has nothing at all."""
    return optim.RMSprop([{"params": []}, {"params": parameters[-3:-1]}], eps=1e-3)


CASES = {
    "amsgrad": functools.partial(optim.AdamW, amsgrad=True, eps=1e-4, betas=(0.9, 0.5)),
    "RMSprop": functools.partial(optim.RMSprop, lr=1e-3, eps=1e-3, momentum=0.5, centered=True),
    "Adagrad": functools.partial(optim.Adagrad, initial_accumulator_value=0.1, lr_decay=0.1),
    "Adamax": functools.partial(optim.Adamax, eps=1e-4),
    "NAdam": functools.partial(optim.NAdam, eps=1e-4, weight_decay=0.1, foreach=True),
    "RAdam": functools.partial(optim.RAdam, lr=0.1),
    "Adadelta": optim.Adadelta,
    "ASGD": functools.partial(optim.ASGD, lr=0.1, lambd=0.1, t0=1),
    "Rprop": functools.partial(optim.Rprop, lr=1e-3),
    "Adafactor": functools.partial(optim.Adafactor, eps=(1e-4, 1e-3)),
    "Muon": lambda parameters: optim.Muon([p for p in parameters if p.dim() == 2], lr=1e-4),
    "declared by element": functools.partial(Heavy, lr=0.1),
    "declared by tensor": functools.partial(Layerwise, lr=0.02),
    "a stage with nothing to train": last_block_only,
}


class Uneven(Lit):
    """One weight is never used, and one only from the third step on, after the checkpoint."""

    def __init__(self, net, optim):
        super().__init__(net, optim)
        net.never, net.late = (torch.nn.Parameter(torch.ones(1, 2)) for _ in range(2))

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch) * (self.net.late.mean() if batch_idx > 1 else 1)
        self.log("reduced_train_loss", loss)
        return loss


def build(name, seed=0):
    torch.manual_seed(seed)
    model = Uneven(Net(tied=True, layers=2), None)
    for block in model.net.blocks:  # Its gradient is only rounding, which Rprop would follow.
        block.k.bias.requires_grad_(False)
    optimizer = CASES[name](list(model.parameters()))
    trained = {p for group in optimizer.param_groups for p in group["params"]}
    for parameter in set(model.parameters()) - trained:
        parameter.requires_grad_(False)
    model.optim = lambda _: optimizer
    return model


def train(layout, name, seed=0, mode=None, **arguments):
    loader, options = layout.loader(ROWS, BATCH), OPTIONS | modes.MODES.get(mode, {})
    return fit(layout, build(name, seed), loader, options, gradient_clip_val=0.5, **arguments)


def expected_of(name):
    return reference(build(name), batches_of(ROWS, BATCH), clip=0.5)


# One of each form of state, with the modes of sharding that it is saved and resumed in.
RESUMED = {
    "NAdam": ("optim_grads_params", None),
    "Adagrad": (None, "pytorch"),
    "Adafactor": (None, "optim_grads_params"),
    "declared by element": ("pytorch", "layerzero"),
    "declared by tensor": ("layerzero", "pytorch"),
    "a stage with nothing to train": (None, None),
}
OTHERS = [name for name in CASES if name not in RESUMED]


@pytest.mark.parametrize("name", OTHERS)
def test_equals_torch(name):
    each(Layout(dp=2), train, OTHERS)[name][0].assert_equals(expected_of(name))


def train_then_resume_elsewhere(layout, case):
    name, folder = case
    saver = ModelCheckpoint(folder / name, "{step}", every_n_train_steps=2, save_top_k=-1)
    first, second = RESUMED[name]
    whole = train(layout, name, 0, first, callbacks=[saver], enable_checkpointing=True)
    return whole, train(
        Layout(pp=2, dp=2), name, 1, second, ckpt_path=folder / name / "step=2.ckpt"
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("own_step")


@pytest.mark.parametrize("name", RESUMED)
def test_equals_torch_and_resumes_on_another_layout(name, folder):
    cases, expected = [(name, folder) for name in RESUMED], expected_of(name)
    whole, resumed = each(Layout(tp=2, dp=2), train_then_resume_elsewhere, cases)[name, folder][0]
    whole.assert_equals(expected)
    torch.testing.assert_close(resumed.weights, expected.weights, atol=1e-5, rtol=1e-5)
    assert len(resumed.losses) == 2


def train_with_a_counter(layout):
    model = Lit(Net(layers=2), lambda module: Counts(module.parameters(), 0.1))
    return refusal(fit, layout, model, layout.loader(ROWS, BATCH))


def test_state_outside_the_parameters_is_refused_on_every_rank():
    assert all("writes ['steps']" in text for text in Layout(dp=2).launch(train_with_a_counter))


class Preset(optim.AdamW):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.5)


class Changed(optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


class ChangedWithin(optim.Adagrad):
    def _init_group(self, *args):
        return super()._init_group(*args)


def test_a_subclass_is_known_only_if_it_changes_nothing_but_its_constructor():
    parameters = [torch.nn.Parameter(torch.ones(2))]
    assert rule_of(Preset(parameters)) is ADAMW
    refused = {
        Changed: "Changed, whose step .*step_granularity",
        ChangedWithin: "step_granularity",
        optim.LBFGS: "all the weights at once",
        optim.SparseAdam: "sparse gradients",
    }
    for kind, message in refused.items():
        with pytest.raises(ConfigError, match=message):
            rule_of(kind(parameters))
