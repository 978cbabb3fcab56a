"""NeMo's checkpoint plugins, and the strategy's arguments that configure them."""

import json
import logging
import pickle
from functools import partial
from unittest.mock import Mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import TorchCheckpointIO

import megapar
import megapar.lightning as nl
from megapar import CheckpointError
from megapar._core import checkpoint as core
from megapar.checkpoint import ShardedObject, ShardedTensor
from tests.support import models
from tests.support.models import Lit, Net
from tests.support.saving import (
    At,
    Disk,
    Line,
    by_name,
    in_one_job,
    points,
    tensors_in,
    warned,
)
from tests.support.training import Layout, refusal

ROWS = models.samples(8)
STRATEGY = megapar.MegatronStrategy


def test_the_strategy_makes_its_plugin_from_its_arguments():
    strategy = megapar.MegatronStrategy(
        save_ckpt_format="torch_dist",
        ckpt_torch_dist_multiproc=3,
        ckpt_assume_constant_structure=True,
        ckpt_parallel_save_within_dp=True,
        ckpt_load_directly_on_device=False,
        ckpt_parallel_load=None,
    )
    io = L.Trainer(accelerator="cpu", strategy=strategy, logger=False).strategy.checkpoint_io
    assert isinstance(io, nl.AsyncFinalizableCheckpointIO)
    assert io._checkpoint_io is io.checkpoint_io is strategy.unwrapped_checkpoint_io
    expected = {
        "save_ckpt_format": "torch_dist",
        "async_save": True,
        "torch_dist_multiproc": 3,
        "assume_constant_structure": True,
        "parallel_save": True,
        "parallel_save_within_dp": True,
        "parallel_load": True,
        "load_directly_on_device": False,
    }
    for holder in (strategy, io.checkpoint_io):
        assert {name: getattr(holder, name) for name in expected} == expected
    blocking = pickle.loads(pickle.dumps(STRATEGY(ckpt_async_save=False))).checkpoint_io
    assert type(blocking) is nl.MegatronCheckpointIO


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (STRATEGY, {"save_ckpt_format": "torch-dist"}, "save_ckpt_format='torch-dist' must be"),
        (STRATEGY, {"save_ckpt_format": "hf"}, "save_ckpt_format='hf' can be read, but not"),
        (STRATEGY, {"ckpt_torch_dist_multiproc": 65}, "ckpt_torch_dist_multiproc=65 must be"),
        (STRATEGY, {"ckpt_async_save": "no"}, "ckpt_async_save='no' must be True or False"),
        (STRATEGY, {"ckpt_save_optimizer": 0}, "ckpt_save_optimizer=0 must be"),
        (STRATEGY, {"ckpt_torch_dist_multiproc": 0}, "ckpt_torch_dist_multiproc=0 must be"),
        (STRATEGY, {"ckpt_load_strictness": "log-all"}, "Did you mean 'log_all'"),
        (STRATEGY, {"ckpt_load_main_params": True}, "needs ckpt_load_optimizer=False"),
        (STRATEGY, {"restore_config": "a.ckpt"}, "RestoreConfig(path=...)"),
        (STRATEGY, {"checkpoint_io": "zarr"}, "checkpoint_io='zarr' must be"),
        (
            STRATEGY,
            {"ckpt_parallel_save": False, "ckpt_parallel_save_within_dp": True},
            "Leave one of them out",
        ),
        (nl.MegatronCheckpointIO, {"exchange_algo": "ring"}, "exchange_algo='ring' must be"),
        (nl.AsyncFinalizableCheckpointIO, {"checkpoint_io": TorchCheckpointIO()}, "cannot wrap"),
        (
            nl.AsyncFinalizableCheckpointIO,
            {"checkpoint_io": nl.MegatronCheckpointIO()},
            "Pass async_save=True",
        ),
        (nl.RestoreConfig, {"path": None}, "must be a checkpoint's path"),
        (nl.RestoreConfig, {"path": "a", "load_optim_state": "no"}, "must be True or False"),
    ],
)
def test_a_bad_argument_is_refused_at_once(make, arguments, message):
    assert message in refusal(make, **arguments)


def whole(key, data):
    return ShardedTensor(key, data, data.shape, (0,) * data.ndim)


@pytest.fixture
def saved(tmp_path):
    state = {
        "model": {"a": whole("a", torch.ones(2)), "b": whole("b", torch.ones(3)), "note": "plain"},
        "moments": [whole("optimizer.state.exp_avg.a", torch.ones(2))],
        "object": ShardedObject("o", {"n": 1}),
        "step": 7,
    }
    nl.MegatronCheckpointIO().save_checkpoint(state, tmp_path / "c", {"content_metadata": {"v": 2}})
    return tmp_path / "c"


def test_a_load_returns_the_data_where_it_was_asked_for(saved):
    io = nl.MegatronCheckpointIO()
    asked = {"model": {"x": whole("a", torch.zeros(2))}, "list": [ShardedObject("o", None)]}
    loaded = io.load_checkpoint(saved, sharded_state_dict=asked)
    assert loaded["model"].pop("x").tolist() == [1, 1]
    assert loaded == {"model": {"note": "plain"}, "list": [{"n": 1}], "step": 7}
    assert io.load_checkpoint(saved) == {"model": {"note": "plain"}, "step": 7}
    assert io.load_content_metadata(saved) == {"v": 2}
    io.save_checkpoint({}, saved)
    assert io.load_content_metadata(saved) is None


def test_settings_that_change_no_result_reach_the_store(tmp_path, monkeypatch):
    """What they do there is tested with the store."""
    plans, load = Mock(wraps=core.plan), Mock(wraps=megapar.checkpoint.load)
    monkeypatch.setattr(core, "plan", plans)
    monkeypatch.setattr(megapar.checkpoint, "load", load)
    state = {"w": whole("w", torch.ones(2))}
    for is_constant, count in (False, 2), (True, 1):
        plans.reset_mock()
        io = nl.MegatronCheckpointIO(assume_constant_structure=is_constant)
        for _ in range(2):
            io.save_checkpoint(state, tmp_path / "a")
        assert plans.call_count == count
    settings = {"load_directly_on_device": False, "exchange_algo": "gather_rounds"}
    nl.MegatronCheckpointIO(parallel_load=True, **settings).load_checkpoint(tmp_path / "a", state)
    assert settings.items() <= load.call_args.kwargs.items()


def test_a_plugin_refuses_what_it_would_ignore(saved):
    io = nl.MegatronCheckpointIO()
    assert "map_location='cpu'" in refusal(io.load_checkpoint, saved, map_location="cpu")
    assert "Did you mean 'finalize_fn'" in refusal(io.save_checkpoint, {}, saved, {"finalize": id})
    io.remove_checkpoint(saved)
    assert "no such file" in refusal(io.load_checkpoint, saved, kind=FileNotFoundError)


# For a key that is asked for and absent, then for one that is stored and not asked for.
REACTIONS = {
    None: ("raise", "ignore"),
    True: ("raise", "ignore"),
    False: ("log", "log"),
    "assume_ok_unexpected": ("raise", "ignore"),
    "log_unexpected": ("log", "ignore"),
    nl.StrictHandling.LOG_ALL: ("log", "log"),
    "raise_unexpected": ("raise", "ignore"),
    "raise_all": ("raise", "raise"),
    "return_unexpected": ("return", "ignore"),
    "return_all": ("return", "return"),
    "ignore_all": ("ignore", "ignore"),
}


@pytest.mark.parametrize("strict", REACTIONS, ids=str)
def test_strictness_follows_megatrons_table(saved, strict):
    def reaction(keys, odd):
        asked = {key: whole(key, torch.zeros(3 if key == "b" else 2)) for key in keys}
        asked["o"] = ShardedObject("o", None)
        with warned() as warnings:
            try:
                result = nl.MegatronCheckpointIO().load_checkpoint(saved, asked, strict=strict)
            except CheckpointError as error:
                return "raise" if repr(odd) in str(error) and not asked["a"].data.any() else error
        loaded, *lists = result if isinstance(result, tuple) else (result,)
        assert loaded["a"].all() and "c" not in loaded
        if lists == ([[], ["c"]] if odd == "c" else [["b"], []]):
            return "return"
        return "log" if repr(odd) in warnings() else "ignore"

    assert (reaction("abc", "c"), reaction("a", "b")) == REACTIONS[strict]


def train(layout, options, ckpt_path=None, **arguments):
    torch.manual_seed(ckpt_path is not None)
    model = Lit(Net(tied=True, layers=1), lambda module: torch.optim.Adam(module.parameters()))
    trainer = layout.trainer(models.PLAIN_OPTIONS | options, **arguments)
    trainer.fit(model, layout.loader(ROWS, 4), ckpt_path=ckpt_path)
    return trainer.strategy.full_state_dict()


def bytes_by_rank(folder, wanted):
    """Read the headers as the safetensors format describes them."""
    counts = [0] * dist.get_world_size()
    for path in folder.glob("*.safetensors"):
        data = path.read_bytes()
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        spans = [e["data_offsets"] for n, e in header.items() if "shape" in e and wanted(n)]
        counts[int(path.name[5:10])] += sum(stop - start for start, stop in spans)
    return counts


SETTINGS = {
    "default": {},
    "plain": {
        "ckpt_async_save": False,
        "ckpt_parallel_save": False,
        "ckpt_parallel_load": False,
        "ckpt_load_directly_on_device": False,
        "ckpt_torch_dist_multiproc": 1,
    },
    "within-dp": {"ckpt_parallel_save_within_dp": True, "ckpt_assume_constant_structure": True},
    "own-state": {"ckpt_parallel_save_optim": False, "ckpt_torch_dist_multiproc": 3},
    **{name: {"save_ckpt_format": name} for name in ("torch_dist", "zarr", "fsdp_dtensor")},
}


def with_settings(layout, folder, name):
    savers = [At(step, lambda t: t.save_checkpoint(folder / str(t.global_step))) for step in (1, 2)]
    unbroken = train(layout, SETTINGS[name], callbacks=savers)
    logger, phases = logging.getLogger("megapar.checkpoint"), []
    logger.setLevel(logging.DEBUG)
    logger.filters = [lambda record: phases.append(record.getMessage())]
    resumed = train(layout, SETTINGS[name], folder / "1")
    return {
        "weights": (unbroken, resumed),
        "stored": tensors_in(folder / "2"),
        "format": megapar.checkpoint.read(folder / "2").source.format,
        "net": bytes_by_rank(folder / "2", lambda key: key.startswith("net.")),
        "norms": bytes_by_rank(folder / "2", lambda key: "norm" in key and key.startswith("net.")),
        "norm state": bytes_by_rank(folder / "2", lambda key: "norm" in key and "exp_avg" in key),
        "exchanged": any("exchange" in phase for phase in phases),
    }


def plugins(layout, folder):
    """As NeMo's own tests do: stock Trainers, with each plugin."""
    background = nl.AsyncFinalizableCheckpointIO(nl.MegatronCheckpointIO("torch_dist", True, True))
    ios = {"blocking": nl.MegatronCheckpointIO("torch_dist"), "background": background}
    found = {}
    for name, io in ios.items():
        callbacks = [nl.AsyncFinalizerCallback()] if io is background else []
        trainer = layout.trainer(
            {"ckpt_async_save": False},
            plugins=[io],
            callbacks=callbacks,
            default_root_dir=folder / name,
            enable_checkpointing=True,
            max_steps=2,
        )
        with warned() as warnings:
            trainer.fit(Line(), points(layout))
        trainer._teardown()
        (path,) = (folder / name / "checkpoints").iterdir()
        asked = {"sharded_state_dict": {"w": whole("layer.weight", torch.zeros(2, 40))}}
        loaded = io.load_checkpoint(path, sharded_state_dict=asked)
        found[name] = (
            loaded["sharded_state_dict"]["w"],
            trainer.lightning_module.layer.weight.detach(),
            (path.name, loaded["global_step"], io.load_content_metadata(path)),
            "strategy's ckpt_async_save=False" in warnings(),
        )
    return found


def writers(layout, folder):
    class Counting(Disk):
        def write(self, folder, share, plan):
            counts.append(share.writers)
            return super().write(folder, share, plan)

    counts = []
    for number in (None, 3):
        options = {"save_ckpt_format": Counting(), "ckpt_torch_dist_multiproc": number}
        trainer = layout.trainer(options, max_steps=1)
        trainer.fit(Line(), points(layout))
        trainer.save_checkpoint(folder)
    return counts


def finalizers(layout, folder):
    trainer = layout.trainer({"checkpoint_io": TorchCheckpointIO()}, max_steps=1)
    trainer.fit(Line(), points(layout))
    trainer.fit(trainer.lightning_module, points(layout))
    idle = layout.trainer({"ckpt_async_save": False}, callbacks=[nl.AsyncFinalizerCallback()])
    return [type(each) for each in trainer.callbacks], refusal(idle.fit, Line(), points(layout))


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    cases = {name: partial(with_settings, name=name) for name in SETTINGS}
    return in_one_job(Layout(tp=2, dp=2), tmp_path_factory.mktemp("settings"), cases)


@pytest.mark.parametrize("name", SETTINGS)
def test_every_setting_saves_the_same_and_resumes_bit_for_bit(ran, name):
    first = ran[name][0]
    unbroken, resumed = first["weights"]
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    torch.testing.assert_close(first["stored"], ran["plain"][0]["stored"], rtol=0, atol=0)
    assert torch.equal(first["stored"]["net.embed.weight"], unbroken["net.embed.weight"])
    assert first["format"] == SETTINGS[name].get("save_ckpt_format", "megapar")


def test_the_settings_decide_who_writes_and_reads(ran):
    """Ranks 0 and 1 are the first replica, and ranks 0 and 2 the first of their tensor groups."""
    default, plain, within, own = (ran[name][0] for name in list(SETTINGS)[:4])
    assert all(default["net"]) and plain["net"][2:] == [0, 0] and all(within["net"])
    assert any(default["norms"][1::2]) and not any(within["norms"][1::2])
    assert any(default["norm state"][1::2]) and not any(own["norm state"][1::2])
    assert default["exchanged"] and not plain["exchanged"]


@pytest.fixture(scope="module")
def with_plugins(tmp_path_factory):
    return in_one_job(
        Layout(dp=2), tmp_path_factory.mktemp("io"), by_name(plugins, writers, finalizers)
    )


def test_both_plugins_work_in_a_stock_trainer_and_after_it(with_plugins):
    metadata = {"distrib_optim_sharding_type": "fully_sharded_model_space"}
    for found in with_plugins["plugins"]:
        for loaded, trained, about, _ in found.values():
            assert torch.equal(loaded, trained) and about == ("epoch=0-step=2.ckpt", 2, metadata)
    assert [each[-1] for each in with_plugins["plugins"][0].values()] == [False, True]


def test_the_finalizer_is_added_once_and_refused_where_it_is_idle(with_plugins):
    for callbacks, message in with_plugins["finalizers"]:
        assert callbacks == [nl.AsyncFinalizerCallback] and "nothing to do" in message


def test_the_number_of_writers_reaches_the_format(with_plugins):
    assert list(with_plugins["writers"]) == [[2, 3]] * 2
