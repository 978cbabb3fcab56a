"""The strategy's arguments, its public methods, and its life over several trainers."""

import warnings
from datetime import timedelta

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import AsyncCheckpointIO

import megapar
from tests.support import models
from tests.support.models import Lit, Net
from tests.support.training import Layout, batches_of, each, fit, reference, refusal

ROWS = models.samples(8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tensor_parallel_size": 2}, "Did you mean 'tensor_model_parallel_size'"),
        ({"tensor_model_parallel_size": 0}, "tensor_model_parallel_size=0 must be"),
        ({"pipeline_model_parallel_size": "2"}, "pipeline_model_parallel_size='2' must be"),
        ({"micro_batch_size": 1.5}, "micro_batch_size=1.5 must be"),
        ({"loss_weight": 3}, "loss_weight=3 must be a function"),
        ({"timeout": 30}, "timeout=30 must be a positive datetime.timedelta"),
        ({"timeout": timedelta(0)}, "must be a positive"),
        ({"tp_plan": ["a"]}, "must map module paths to styles"),
        ({"tp_plan": {"a": "rowise"}}, "Did you mean 'rowwise'"),
        ({"context_parallel_size": 0}, "context_parallel_size=0 must be a whole number"),
        ({"moe_extended_tp": True, "expert_tensor_parallel_size": 2}, "Pass one or the other"),
    ],
)
def test_a_bad_argument_is_refused_at_once(arguments, message):
    assert message in refusal(megapar.MegatronStrategy, **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tensor_model_parallel_size": 2}, "tensor_model_parallel_size=2"),
        ({"pipeline_model_parallel_size": 4}, "pipeline_model_parallel_size=4"),
        ({"process_group_backend": "glo"}, "Did you mean 'gloo'"),
        ({"process_group_backend": "nccl"}, "does not work on cpu"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused_before_any_rank_starts(arguments, message):
    strategy = megapar.MegatronStrategy(**arguments)
    assert message in refusal(L.Trainer, accelerator="cpu", devices=3, strategy=strategy)


def variant(**members):
    return type("Variant", (Lit,), members)(Net())


def manual():
    model = Lit(Net())
    model.automatic_optimization = False
    return model


def fetching():
    model = Lit(Net())
    model.training_step = lambda dataloader_iter: None
    return model


def stepped(module):
    optimizer = torch.optim.Adam(module.parameters())
    optimizer.state[module.net.norm.weight]["step"] = torch.ones(())
    return optimizer


def on_meta():
    with torch.device("meta"):
        return Lit(Net())


UNSUPPORTED = {
    "manual optimization": (manual, {}),
    "backward of your own": (lambda: variant(backward=lambda self, loss: None), {}),
    "dataloader_iter": (fetching, {}),
    "training_step returned None": (lambda: variant(training_step=lambda self, batch: None), {}),
    "Adam with state": (lambda: Lit(Net(), stepped), {}),
    "weight averaging": (variant, {"callbacks": [L.pytorch.callbacks.WeightAveraging()]}),
    "meta device": (on_meta, {}),
    "built different models": (lambda: Lit(Net(layers=2 + dist.get_rank())), {}),
    "AsyncCheckpointIO": (variant, {"plugins": [AsyncCheckpointIO()]}),
    "Did you mean 'net.blocks'": (variant, {"options": {"pipeline_blocks": "net.block"}}),
}


def attempt(layout, reason):
    make, arguments = UNSUPPORTED[reason]
    return refusal(fit, layout, make(), layout.loader(ROWS, 4), **arguments)


@pytest.mark.parametrize("reason", UNSUPPORTED)
def test_what_would_be_ignored_or_wrong_is_refused(reason):
    assert all(reason in message for message in each(Layout(pp=2), attempt, UNSUPPORTED)[reason])


class Summed(Lit):
    def loss(self, batch):
        return super().loss(batch) * models.counted_labels(batch)


class Noisy(Lit):
    def loss(self, batch):
        return super().loss(batch) * (1 + torch.rand(()))


WEIGHTED = {"loss_weight": models.counted_labels}
SPLITS = {
    "unweighted": (lambda: Lit(Net()), {}, "changes its loss"),
    "summed": (lambda: Summed(Net()), WEIGHTED, "changes its loss"),
    "weighted": (lambda: Lit(Net(dropout=0.5)), WEIGHTED, None),
    "noisy": (lambda: Noisy(Net()), WEIGHTED, None),
    "nothing to defer": (lambda: Lit(Net()), WEIGHTED | {"lazy_init": True}, "has no effect"),
}


def warnings_of(layout, name):
    torch.manual_seed(0)
    make, options, _ = SPLITS[name]
    trainer = layout.trainer(options | {"micro_batch_size": 2})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(make(), layout.loader(ROWS, 4))
    return [str(warning.message) for warning in caught if "megapar" in warning.filename]


@pytest.mark.parametrize("name", SPLITS)
def test_a_warning_comes_once_and_only_with_cause(name):
    first, second = each(Layout(pp=2), warnings_of, SPLITS)[name]
    expected = SPLITS[name][2]
    assert [expected in message for message in first + second] == [True] * bool(expected)


def place(layout, pipeline_first):
    trainer = layout.trainer(models.PLAIN_OPTIONS | {"use_tp_pp_dp_mapping": pipeline_first})
    torch.manual_seed(0)
    trainer.fit(Lit(Net()), layout.loader(ROWS, 4))
    strategy = trainer.strategy
    names = ("tp", "pp", "dp", "tp-pp")
    members = {name: dist.get_process_group_ranks(strategy.group(name)) for name in names}
    return members, strategy.coordinates, strategy.full_state_dict()


@pytest.mark.parametrize(
    ("pipeline_first", "pp", "dp"), [(False, [1, 5], [1, 3]), (True, [1, 3], [1, 5])]
)
def test_groups_and_coordinates_in_both_rank_orders(pipeline_first, pp, dp):
    ranks = each(Layout(2, 2, 2), place, [False, True])[pipeline_first]
    members, coordinates, weights = ranks[1]
    assert members == {"tp": [0, 1], "pp": pp, "dp": dp, "tp-pp": [0, 1, pp[1] - 1, pp[1]]}
    assert [coordinates[axis] for axis in ("tp", "pp", "dp")] == [1, 0, 0]
    assert weights == {}
    torch.manual_seed(0)
    torch.testing.assert_close(ranks[0][2], reference(Lit(Net()), batches_of(ROWS, 4)).weights)


class Tested(Lit):
    __test__ = False
    test_step = Lit.validation_step


def in_turn(layout):
    torch.manual_seed(0)
    model, loader, options = Tested(Net(tied=True)), layout.loader(ROWS, 8), models.PLAIN_OPTIONS
    first, second = layout.trainer(options), layout.trainer(options)
    losses = [first.validate(model, loader, verbose=False)]
    first.fit(model, loader)
    losses.append(first.test(model, loader, verbose=False))
    second.fit(model, loader)
    losses.append(layout.trainer(options).validate(model, loader, verbose=False))
    other = Layout(dp=4)
    return [loss[0]["val_loss"] for loss in losses], [
        refusal(other.trainer().fit, model, other.loader(ROWS, 8)),
        refusal(second.strategy.full_gradients),
    ]


def test_trainers_take_turns_with_one_model():
    torch.manual_seed(0)
    expected = reference(Lit(Net(tied=True)), batches_of(ROWS, 8) * 3).losses
    for losses, (relaid, early) in Layout(tp=2, pp=2).launch(in_turn):
        assert losses == pytest.approx(expected, abs=1e-5)
        assert "already divided for another layout" in relaid
        assert "on_before_optimizer_step" in early
