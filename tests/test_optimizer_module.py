"""`MegatronOptimizerModule` and the schedulers do what NeMo's do."""

import math
import warnings
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils._python_dispatch import TorchDispatchMode

import megapar.lightning as nl
from megapar import ConfigError
from megapar.optim import kernels
from tests.support import models, modes
from tests.support.training import Layout, batches_of, each, fit, reference, refusal

# With lr=1, max_steps=8 and min_lr=0.1: the rates at some steps, worked out by hand.
SCHEDULES = [
    (
        "CosineAnnealing",
        {"warmup_steps": 2, "constant_steps": 0},
        {0: 1 / 3, 2: 1, 4: 0.775, 5: 0.55, 8: 0.1, 9: 0.1},
    ),
    (
        "CosineAnnealing",
        {"warmup_steps": 2, "constant_steps": 2},
        {0: 0, 1: 0.5, 2: 1, 4: 0.55, 6: 0.1, 7: 0.1},
    ),
    ("CosineAnnealing", {"warmup_steps": 2}, {2: 1, 3: 0.1}),
    ("WarmupPolicy", {"warmup_steps": None, "warmup_ratio": 0.4}, {0: 0.25, 3: 1, 8: 1, 9: 0.1}),
    ("WarmupHoldPolicy", {"warmup_steps": 1, "hold_steps": 9}, {0: 0.5, 9: 1, 10: 0.1}),
    ("WarmupAnnealing", {"warmup_steps": 4}, {1: 0.4, 4: 1, 5: 0.775, 8: 0.1}),
    ("SquareAnnealing", {}, {0: 1, 4: 0.25, 7: 0.1}),
    ("SquareRootAnnealing", {}, {0: 1, 6: 0.5, 8: 0.1}),
    ("InverseSquareRootAnnealing", {}, {0: 1, 3: 0.5, 8: 1 / 3, 9: 0.1}),
    ("T5InverseSquareRootAnnealing", {"constant_steps": 4}, {0: 0.5, 4: 0.5, 8: 8**-0.5}),
    ("PolynomialDecayAnnealing", {"power": 2}, {0: 1, 4: 0.325, 8: 0.1}),
    ("PolynomialHoldDecayAnnealing", {"cycle": True}, {4: 0.55, 8: 0.1, 9: 0.1}),
    ("NoamAnnealing", {"d_model": 16, "warmup_steps": 4}, {0: 1 / 32, 2: 1 / 16, 4: 1 / 8, 9: 0.1}),
    ("NoamHoldAnnealing", {"warmup_steps": 1, "hold_steps": 2}, {0: 0.5, 3: 1, 6: 0.5}),
    ("NoamHoldAnnealing", {"warmup_steps": 1, "decay_rate": 1.0}, {2: 0.5, 4: 0.25}),
    ("WarmupHoldAnneal", {"warmup_ratio": 0.25, "hold_ratio": 0.25}, {1: 2 / 3, 4: 1, 6: 0.55}),
    (
        "WarmupHoldAnneal",
        {"hold_ratio": 0.5, "decay_schedule": "one_minus_square_root"},
        {0: 1, 5: 0.5, 8: 0.1},
    ),
]


def rates_of(module, steps=11, lr=1.0):
    optimizer = torch.optim.SGD([torch.ones(1)], lr)
    scheduler, rates = module.scheduler(None, optimizer)["lr_scheduler"]["scheduler"], []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "arguments", "expected"), SCHEDULES)
def test_a_schedule_has_the_rates_of_its_formula(name, arguments, expected):
    rates = rates_of(getattr(nl, f"{name}Scheduler")(max_steps=8, min_lr=0.1, **arguments))
    assert {step: rates[step] for step in expected} == pytest.approx(expected)


def test_a_schedule_tells_lightning_when_to_step_it():
    module = nl.SquareAnnealingScheduler(interval="epoch", frequency=3)
    config = module.scheduler(None, torch.optim.SGD([torch.ones(1)], 1.0))["lr_scheduler"]
    assert (config["interval"], config["frequency"]) == ("epoch", 3)


def test_a_schedule_that_is_surely_a_mistake_is_pointed_out():
    with pytest.warns(UserWarning, match="leaves none of max_steps=1000"):
        rates_of(nl.CosineAnnealingScheduler(1000), steps=1)
    with pytest.warns(UserWarning, match="passed SquareAnnealingScheduler's max_steps=10"):
        rates_of(nl.SquareAnnealingScheduler())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nl.WarmupPolicyScheduler(warmup_ratio=0.1), "Pass warmup_steps=None"),
        (lambda: nl.WarmupHoldAnnealScheduler(decay_schedule="cosine"), "one of 'linear'"),
        (lambda: rates_of(nl.CosineAnnealingScheduler(), lr=1e-5), "above lr=1e-05"),
        (lambda: nl.OptimizerConfig(optimizer="lion"), "one of 'adam', 'sgd'"),
        (lambda: nl.OptimizerConfig(lr="1e-4"), "lr='1e-4' must be None or a number"),
        (lambda: nl.OptimizerConfig(fp16=True, bf16=True), "Choose one"),
        (lambda: nl.MegatronOptimizerModule({"lr": 1}), "an OptimizerConfig"),
        (lambda: nl.MegatronOptimizerModule(nl.OptimizerConfig(), lr_mult=2), "scale_lr_cond"),
        (lambda: nl.MegatronOptimizerModule(nl.OptimizerConfig())(models.plain(0, None)), "no lr"),
        (lambda: nl.MegatronStrategy(setup_optimizers="no"), "True or False"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


ROWS, BATCH, STEPS = models.samples(20), 4, 5
SETTINGS = {
    "adam": {"lr": 3e-3, "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_eps": 1e-4},
    "sgd": {"lr": 0.1, "sgd_momentum": 0.5},
}


def in_mlp(name, parameter):
    return ".mlp." in name


def nemos(kind, **more):
    config = nl.OptimizerConfig(
        kind, weight_decay=0.2, clip_grad=0.5, log_num_zeros_in_grad=True, **SETTINGS[kind] | more
    )
    scheduler = nl.CosineAnnealingScheduler(warmup_steps=0, constant_steps=0, min_lr=0.0)
    return nl.MegatronOptimizerModule(config, scheduler, scale_lr_cond=in_mlp, lr_mult=3.0)


def torchs(kind, module):
    lr = SETTINGS[kind]["lr"]
    groups = [
        {"params": [p], "lr": lr * (3 if in_mlp(n, p) else 1), "weight_decay": 0.2 * (p.dim() > 1)}
        for n, p in module.named_parameters()
    ]
    if kind == "adam":
        optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.9), eps=1e-4)
    else:
        optimizer = torch.optim.SGD(groups, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler}}


def gpt(optim):
    torch.manual_seed(0)
    return models.ours(False, optim)


def expected_of(kind):
    return reference(gpt(lambda m: torchs(kind, m)), batches_of(ROWS, BATCH), clip=0.5)


class Metrics(L.Callback):
    def __init__(self):
        self.rows = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.log("mine", 1.0)  # Which must not cost the strategy's values their first step.

    def on_train_batch_end(self, trainer, *_):
        self.rows.append({name: float(value) for name, value in trainer.callback_metrics.items()})


def train(layout, case):
    kind, folder = case
    model, metrics = gpt(nemos(kind) if kind == "adam" else None), Metrics()
    if kind == "sgd":
        nemos(kind).connect(model)
    saver = ModelCheckpoint(folder / kind, "{step}", every_n_train_steps=3, save_top_k=-1)
    saving = {"callbacks": [metrics, saver], "enable_checkpointing": True}
    loader, path = layout.loader(ROWS, BATCH), folder / kind / "step=3.ckpt"
    whole = fit(layout, model, loader, max_steps=STEPS, **saving)
    return whole, metrics.rows, fit(layout, gpt(nemos(kind)), loader, None, path, max_steps=STEPS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("module")


@pytest.mark.parametrize("kind", SETTINGS)
def test_it_trains_logs_and_resumes_as_torch_would(kind, folder):
    ranks = each(Layout(tp=2, pp=2), train, [(k, folder) for k in SETTINGS])[kind, folder]
    expected = expected_of(kind)
    ranks[0][0].assert_equals(expected)
    torch.testing.assert_close(ranks[0][2].weights, ranks[0][0].weights, atol=0, rtol=0)
    zeros = [sum(int((g == 0).sum()) for g in step.values()) for step in expected.gradients]
    rates = [SETTINGS[kind]["lr"] * (1 + math.cos(math.pi * s / STEPS)) / 2 for s in range(STEPS)]
    for _, rows, _ in ranks:
        assert [row["grad_norm"] for row in rows] == pytest.approx(expected.norms, rel=1e-4)
        assert [row["num_zeros_in_grad"] for row in rows] == zeros and min(zeros) > 0
        assert [row["lr"] for row in rows] == pytest.approx(rates)


def test_it_clips_under_other_strategies_too():
    model = gpt(nemos("sgd"))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(accelerator="cpu", max_steps=STEPS, **quiet)
    with pytest.warns(UserWarning, match="log_num_zeros_in_grad .* need MegatronStrategy"):
        trainer.fit(model, Layout().loader(ROWS, BATCH))
    torch.testing.assert_close(dict(model.state_dict()), expected_of("sgd").weights)


FP16 = nl.MegatronMixedPrecision("16-mixed", fp16_hysteresis=3)
# The config's fields, the Trainer's arguments, and what is said.
DISAGREEMENTS = {
    "clipped twice": ({}, {"gradient_clip_val": 1.0}, "Leave out the first"),
    "scaled twice": ({"hysteresis": 4}, {"plugins": FP16}, "Give it in one place"),
    "start below the least": ({"initial_loss_scale": 0.5}, {}, "at least min_loss_scale=1"),
    "no optimizer": ({}, {"options": {"setup_optimizers": False}}, "fit needs an optimizer"),
    "other dtype": ({"bf16": True}, {}, "precision='32-true' decides"),
    "nothing to scale": ({"hysteresis": 4}, {}, "hysteresis has no effect"),
    "other min_lr": ({"min_lr": 1e-5}, {}, "min_lr=1e-05 has no effect"),
}


def words_about(layout, name):
    fields, arguments, _ = DISAGREEMENTS[name]
    trainer = layout.trainer(max_steps=1, **arguments)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        refused = refusal(trainer.fit, gpt(nemos("sgd", **fields)), layout.loader(ROWS, BATCH))
    return refused or " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_no_setting_is_dropped_in_silence(name):
    assert DISAGREEMENTS[name][2] in each(Layout(), words_about, DISAGREEMENTS)[name][0]


def stages_exchange(layout):
    plugin = nl.MegatronMixedPrecision("32", pipeline_dtype=torch.bfloat16)
    by_plugin, by_strategy = {"plugins": plugin}, {"options": {"pipeline_dtype": torch.bfloat16}}
    loader = layout.loader(ROWS[:BATCH], BATCH)
    return [fit(layout, gpt(None), loader, **how).losses for how in (by_plugin, by_strategy, {})]


def test_the_plugins_pipeline_dtype_reaches_the_pipeline():
    by_plugin, by_strategy, in_fp32 = Layout(pp=2).launch(stages_exchange)[0]
    assert by_plugin == by_strategy != in_fp32


class Reads(TorchDispatchMode):
    """Counts the reads of a number, each of which would wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += operator is torch.ops.aten._local_scalar_dense.default
        return operator(*args, **kwargs or {})


def step_as_on_a_gpu(layout, checks):
    model, reads, returned = gpt(nemos("adam")), Reads(), []

    def optimizer_step(epoch, batch_idx, optimizer, closure):
        loss = closure()
        with reads, mock.patch.object(kernels, "_runs_in_c", return_value=False):
            returned.extend(optimizer.step(lambda: loss))

    model.optimizer_step = optimizer_step
    trainer = layout.trainer(modes.ddp(check_for_nan_in_grad=checks), max_steps=1)
    trainer.fit(model, layout.loader(ROWS, BATCH))
    logged = ("reduced_train_loss", "grad_norm", "num_zeros_in_grad")
    assert returned == [trainer.callback_metrics[name] for name in logged]
    return reads.count


def test_only_the_check_for_nan_waits_for_the_device():
    assert each(Layout(), step_as_on_a_gpu, [False, True]) == {False: (0,), True: (1,)}
