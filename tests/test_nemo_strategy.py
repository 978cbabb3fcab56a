"""What NeMo's strategy has besides steps: members, transforms, timers and GPU-only arguments."""

import dataclasses
import inspect
import os
import re
import time
import types
from datetime import timedelta
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import megapar
import megapar.lightning as nl
from megapar.distributed import groups
from megapar.lightning.nemo.timers import Timers
from tests.support import models, traffic
from tests.support.jobs import on_rank_0, on_ranks, our_warnings
from tests.support.models import Lit, Net
from tests.support.modes import MODES
from tests.support.nemo import Reduced, Staged, seeded, variant
from tests.support.ranks import launch
from tests.support.training import Layout, batches_of, fit, reference, refusal

ROWS = models.samples(12)
REPLICAS, PIPELINE = Layout(dp=2), Layout(pp=2)
OPTIONS = {"micro_batch_size": 2}


def train(layout, model, options=None, **arguments):
    return fit(layout, model, layout.loader(ROWS, 4), OPTIONS | (options or {}), **arguments)


def callback(**hooks):
    return variant(L.Callback, **hooks)()


def test_the_parallelism_config_has_the_strategys_defaults_and_values():
    arguments = inspect.signature(nl.MegatronStrategy).parameters
    fields = dataclasses.fields(nl.ParallelismConfig)
    assert [field.default is dataclasses.MISSING for field in fields] == [True] * 9 + [False] * 15
    assert all(field.default == arguments[field.name].default for field in fields[9:])
    config = nl.ParallelismConfig(2, 4, 2, 8, 2, True, 2, False, torch.bfloat16, use_sharp=True)
    strategy = nl.MegatronStrategy(**vars(config))
    assert strategy.parallelism == config
    assert (strategy.virtual_pipeline_model_parallel_size, strategy.ddp) == (2, "megatron")
    plugin = nl.MegatronMixedPrecision("bf16", pipeline_dtype=torch.float32)
    assert nl.MegatronStrategy(precision_plugin=plugin).pipeline_dtype == torch.float32


def test_a_retired_argument_warns():
    with pytest.warns(UserWarning, match="enable_nemo_ckpt_io was retired"):
        nl.MegatronStrategy(enable_nemo_ckpt_io=False)


@pytest.mark.parametrize(
    "given",
    [
        {"megatron_log_level": 3},
        {"init_model_parallel": "no"},
        {"use_sharp": 1},
        {"use_te_rng_tracker": None},
        {"nccl_communicator_config_path": 5},
    ],
    ids=str,
)
def test_a_bad_value_is_refused(given):
    [(name, value)] = given.items()
    assert f"{name}={value!r} must be" in refusal(nl.MegatronStrategy, **given)


def meet_at(path):
    os.environ |= {"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "77"}
    timeouts = []
    for given in {}, {"timeout": timedelta(seconds=99)}:
        strategy = nl.MegatronStrategy(**given)
        strategy.store = dist.FileStore(path, 2)
        trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=2, barebones=True)
        with mock.patch.object(dist, "new_group", wraps=dist.new_group) as new_group:
            trainer.validate(Reduced(Net()), REPLICAS.loader(ROWS, 12), verbose=False)
        timeouts.append({call.args[1].seconds for call in new_group.call_args_list})
    os.environ["TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"] = "soon"
    return timeouts, strategy.store.num_keys(), refusal(nl.MegatronStrategy)


def test_ranks_meet_at_the_store_and_wait_as_the_environment_says(tmp_path):
    for timeouts, keys, message in launch(2, meet_at, str(tmp_path / "store")):
        assert timeouts == [{77}, {99}] and keys > 0 and "whole number of seconds" in message


@on_ranks(REPLICAS)
def test_the_step_of_an_epoch_starts_again_with_each(layout, folder):
    seen = []
    note = callback(
        on_train_batch_end=lambda _, trainer, *rest: seen.append(
            trainer.strategy.current_epoch_step
        )
    )
    train(layout, Reduced(Net()), callbacks=[note], max_epochs=2, accumulate_grad_batches=2)
    assert seen == [0, 1, 2] * 2


@on_ranks(REPLICAS)
def test_init_model_parallel_can_wait_for_a_call(layout, folder):
    def start(self, trainer, module, *_):
        dtypes.append(module.net.head.weight.dtype)
        trainer.strategy.init_model_parallel()
        dtypes.append(module.net.head.weight.dtype)

    options = OPTIONS | {"init_model_parallel": False}
    for kind, hook in ("fit", "on_fit_start"), ("validate", "on_validation_start"):
        dtypes, plugin = [], nl.MegatronMixedPrecision("bf16")
        trainer = layout.trainer(options, plugins=[plugin], callbacks=[callback(**{hook: start})])
        getattr(trainer, kind)(Reduced(Net()), layout.loader(ROWS, 12))
        assert dtypes == [torch.float32, torch.bfloat16]
    expected = reference(seeded(models.plain, False, None), batches_of(ROWS, 4))
    on_rank_0(train(layout, Reduced(seeded(Net)), options).assert_equals, expected)


class Watching(L.Callback):
    """Notes the reductions of each backward pass, and whether its step left a gather undone."""

    def __init__(self, calls):
        self.calls, self.reduces, self.waits = calls, [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.calls.clear()
        self.context = trainer.strategy.no_sync()
        if batch_idx == 1:
            self.context.__enter__()
            trainer.strategy.disable_forward_pre_hook()
        else:
            trainer.strategy.enable_forward_pre_hook()

    def on_after_backward(self, trainer, module):
        self.reduces.append(any(call.kind == "scatter" for call in self.calls))

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx == 1:
            self.context.__exit__(None, None, None)
        self.calls.clear()
        trainer.model.force_param_sync()
        self.waits.append(any(call.kind == "gather" for call in self.calls))


@on_ranks(REPLICAS)
def test_reductions_and_gathers_can_be_kept_from_overlapping(layout, folder):
    with traffic.watched([]) as calls:
        watching = Watching(calls)
        history = train(layout, Reduced(seeded(Net)), MODES["overlapped"], callbacks=[watching])
    assert watching.reduces == watching.waits == [True, False, True]
    expected = reference(seeded(models.plain, False, None), batches_of(ROWS, 4))
    on_rank_0(history.assert_equals, expected)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.shift = base, nn.Parameter(torch.zeros_like(base.bias))

    def forward(self, x):
        return self.base(x) + self.shift


def adapt(model):
    model.requires_grad_(False)
    for block in [m for m in model.modules() if isinstance(m, models.Block)]:
        block.up = Adapted(block.up)


def transformed(model, transform=adapt):
    model.model_transform = mock.Mock(side_effect=transform)
    return model


@on_ranks(REPLICAS)
def test_a_transform_runs_once_and_a_checkpoint_from_before_it_loads(layout, folder):
    twin, base = seeded(models.plain, False, None), Reduced(seeded(Net))
    reference(twin, batches_of(ROWS, 4))
    adapt(twin)
    expected = reference(twin, batches_of(ROWS, 4))
    train(layout, base)
    base.trainer.save_checkpoint(folder / "base")
    options = {"restore_config": nl.RestoreConfig(path=folder / "base")}
    applying = {"callbacks": [nl.ModelTransform()]}
    for other, model in (layout, Reduced(Net())), (PIPELINE, Staged()):
        on_rank_0(train(other, transformed(model), options, **applying).assert_equals, expected)
        given = model.trainer.model
        model.trainer.save_checkpoint(folder / "adapted")
        other.trainer(OPTIONS).validate(model, other.loader(ROWS, 12), verbose=False)
        model.model_transform.assert_called_once_with(given)
    trainer = layout.trainer(OPTIONS, **applying)
    loader, path = layout.loader(ROWS, 12), folder / "adapted"
    trainer.validate(transformed(Reduced(Net())), loader, ckpt_path=path, verbose=False)
    on_rank_0(assert_close, trainer.strategy.full_state_dict(), expected.weights)

    assert "callbacks=[ModelTransform()]" in refusal(train, layout, transformed(Reduced(Net())))
    scaling = transformed(Reduced(Net()), lambda model: model.net.head.weight.data.mul_(2))
    assert "values of 'net.head.weight'" in refusal(train, layout, scaling, options, **applying)


def test_a_transform_works_under_other_strategies():
    model = transformed(Lit(Net()))
    options = {"accelerator": "cpu", "barebones": True, "max_steps": 1}
    with our_warnings():
        L.Trainer(callbacks=[nl.ModelTransform()], **options).fit(model, Layout().loader(ROWS, 4))
    assert model.net.blocks[0].up.shift.any()
    model.model_transform = None
    assert "has no model_transform" in refusal(nl.ModelTransform().apply_transform, model.trainer)


class Slow(Reduced):
    def forward_step(self, batch):
        time.sleep(0.02 * self.global_rank)
        return super().forward_step(batch)


@on_ranks(REPLICAS)
def test_timers_print_at_their_level_and_cost_nothing_at_0(layout, folder):
    per_step, per_microbatch = (
        ["forward-backward", "optimizer"],
        ["forward-compute", "backward-compute"],
    )
    for level, names in enumerate([[], per_step, per_step + per_microbatch]):
        model, options = Slow(Net()), {"megatron_log_level": level, "progress_interval": 3}
        model.print = mock.Mock()
        with mock.patch.object(Timers, "now", autospec=True, side_effect=Timers.now) as now:
            train(layout, model, options | {"micro_batch_size": 1})
        printed = "".join(call.args[0] for call in model.print.call_args_list)
        rows = re.findall(r"  (\S+) +\(([\d.]+), ([\d.]+)\)", printed)
        assert sorted(name for name, _, _ in rows) == sorted(names) and now.called == bool(level)
        assert all(float(most) >= 40 for name, _, most in rows if name.startswith("forward"))


def test_a_timer_of_the_users_own():
    timers = Timers(1)
    for name, level in ("kept", 1), ("dropped", 2):
        with timers(name, log_level=level).running():
            time.sleep(0.002)
    assert timers("kept").elapsed(reset=False) >= 0.002 and timers("dropped").elapsed() == 0
    assert "kept" in timers.get_all_timers_string() and timers.get_all_timers_string() is None
    assert "not running" in refusal(timers("kept").stop)


YAML = """
dp: {min_ctas: 1, max_ctas: 8, net_name: ib}
pp:
  cga_cluster_size: 2
  is_high_priority_stream: true
embd: {max_ctas: 2}
"""


@on_ranks(REPLICAS)
def test_what_is_for_gpus_says_once_that_it_does_not_apply(layout, folder):
    (path := folder / f"{os.environ['RANK']}.yaml").write_text(YAML)
    options = {"use_te_rng_tracker": True, "use_sharp": True, "nccl_communicator_config_path": path}
    trainer = layout.trainer(OPTIONS | options)
    with our_warnings() as messages:
        trainer.fit(Reduced(Net()), layout.loader(ROWS, 4))
    named = [re.match(r"(\w+).* does not apply", message)[1] for message in messages]
    assert named == list(options) * (dist.get_rank() == 0)


def test_nccls_groups_get_their_options_and_one_gets_sharp(tmp_path, monkeypatch):
    made, reduced = {}, []

    def new_group(ranks, timeout, backend, options, **_):
        if backend == "nccl":
            settings = options and (vars(options.config), options.is_high_priority_stream)
            made.setdefault(tuple(ranks), []).append(settings)

    def options():
        return types.SimpleNamespace(config=types.SimpleNamespace(), is_high_priority_stream=False)

    monkeypatch.setattr(dist, "ProcessGroupNCCL", mock.Mock(Options=options), raising=False)
    monkeypatch.setattr(dist, "new_group", new_group)
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    monkeypatch.setattr(dist, "all_reduce", lambda *_: reduced.append(os.environ[sharp]))
    monkeypatch.setenv(sharp := "NCCL_COLLNET_ENABLE", "0")
    (tmp_path / "nccl.yaml").write_text(YAML)
    given = {"nccl_communicator_config_path": tmp_path / "nccl.yaml", "use_sharp": True}
    settings = nl.MegatronStrategy(**given)._nccl
    topology = megapar.Topology(12, tensor_model_parallel_size=2, pipeline_model_parallel_size=3)
    groups.Groups(topology, "nccl", torch.device("meta"), timedelta(1), settings).of_stages((0, 2))
    assert made[0, 2] == [({"min_ctas": 1, "max_ctas": 8, "net_name": "IB"}, False)]
    assert made[0, 4, 8] == [({"cga_cluster_size": 2}, True)]
    assert made[0, 8] == [({"max_ctas": 2}, False)] and made[0, 1] == [None]
    assert reduced == ["1"] and os.environ[sharp] == "0"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("dp: {max_ctas: 8", "line 1: neither YAML nor JSON"),
        ("dp-cp: {max_ctas: 8}", "Did you mean 'dp_cp'"),
        ("dp: {max_cta: 8}", "Did you mean 'max_ctas'"),
        ("dp: 8", "must have settings"),
        ("tp: {max_ctas: 0}", "max_ctas: 0, under tp, must be"),
        ("tp: {min_ctas: 9, max_ctas: 8}", "at most max_ctas: 8"),
        ("tp: {net_name: ethernet}", "'IB' or 'socket'"),
    ],
)
def test_a_bad_nccl_file_is_refused_on_any_device(tmp_path, text, cause):
    path = tmp_path / "nccl.yaml"
    if text:
        path.write_text(text)
    message = refusal(nl.MegatronStrategy, nccl_communicator_config_path=str(path))
    assert str(path) in message and cause in message
