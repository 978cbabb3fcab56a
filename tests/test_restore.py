"""Loading less than a whole run, and what other programs saved."""

import json
import os
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import megapar
import megapar.lightning as nl
from megapar import CheckpointError, checkpoint
from tests.support import models, modes
from tests.support.models import Block, Lit, Net
from tests.support.saving import QUIET, by_name, in_one_job, scheduled, tensors_in, warned
from tests.support.training import Layout, batches_of, fit, reference, refusal

ROWS, BATCH = models.samples(8), 4  # Two steps to an epoch.
BATCHES = batches_of(ROWS, BATCH)
OPTIONS = models.PLAIN_OPTIONS | {"micro_batch_size": 2}


class Counting(Block):
    """Its extra state is right only on the stage that runs it."""

    def __init__(self, *args):
        super().__init__(*args)
        self.seen = {"samples": torch.tensor(0)}

    def forward(self, x):
        self.seen = {"samples": self.seen["samples"] + len(x) * self.training}
        return super().forward(x)

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def adam(module):
    return torch.optim.Adam(module.parameters(), lr=0.01, eps=1e-3)


def momentum(module):
    matrices = [p for p in module.parameters() if p.ndim > 1]
    groups = [{"params": matrices}, {"params": [p for p in module.parameters() if p.ndim < 2]}]
    return torch.optim.SGD(groups, lr=0.05, momentum=0.9, dampening=0.1)


OPTIMIZERS = {
    "adamw": scheduled,
    "momentum": momentum,
    "nadam": lambda module: torch.optim.NAdam(module.parameters(), eps=1e-3),
    "adafactor": lambda module: torch.optim.Adafactor(module.parameters(), eps=(1e-6, 1e-3)),
}


def model(optim=adam, seed=1, **net):
    torch.manual_seed(seed)
    return Lit(Net(**{"tied": True, "layers": 2} | net), optim)


def after(steps, optim=adam, **net):
    """The run that every checkpoint here was saved from."""
    return reference(model(optim, seed=0, **net), (BATCHES * 2)[:steps])


def train(layout, module, options=None, ckpt_path=None, **arguments):
    options = OPTIONS | (options or {})
    return fit(layout, module, layout.loader(ROWS, BATCH), options, ckpt_path, **arguments)


def weights_from(layout, module, ckpt_path=None, **options):
    trainer = layout.trainer(OPTIONS | options, limit_val_batches=1)
    trainer.validate(module, layout.loader(ROWS, BATCH), ckpt_path=ckpt_path, verbose=False)
    return trainer.strategy.full_state_dict(), trainer.strategy.ckpt_mismatch


def save(layout, module, path, options=None, weights_only=False, **arguments):
    trainer = layout.trainer(OPTIONS | (options or {}), **arguments)
    trainer.fit(module, layout.loader(ROWS, BATCH))
    trainer.save_checkpoint(path, weights_only)
    return trainer


def save_stock(path, module, **arguments):
    saver = ModelCheckpoint(path.parent, path.stem, every_n_train_steps=arguments["max_steps"])
    trainer = L.Trainer(accelerator="cpu", callbacks=[saver], **QUIET | arguments)
    trainer.fit(module, DataLoader(ROWS, BATCH))


def from_stock(_, folder, name):
    path, ways = folder.with_suffix(".ckpt"), [(Layout(tp=2), {}), (Layout(dp=2), {})]
    if name == "adamw":
        ways += [(Layout(pp=2), {}), (Layout(dp=2), modes.MODES["prefetched"])]
    return [train(on, model(OPTIMIZERS[name]), mode, path, max_epochs=2) for on, mode in ways]


class Renamed(Lit):
    def on_load_checkpoint(self, contents):
        entries = contents["state_dict"]
        assert entries["old.norm.weight"].shape == (models.WIDTH,)
        contents["state_dict"] = {name.replace("old.", "net."): entries[name] for name in entries}


def from_state_dicts(layout, folder):
    path = folder.with_name("state.pt")
    with warned() as warnings:
        trained = train(layout, model(block=Counting), None, path)
    renamed = Renamed(Net(tied=True, layers=2))
    return {
        "weights": weights_from(layout, model(block=Counting), path)[0],
        "renamed": weights_from(layout, renamed, folder.with_name("old.pt"))[0],
        "trained": trained,
        "warnings": warnings(),
    }


def wrong_stock(layout, folder):
    def resume(optim):
        path = folder.with_name("adamw.ckpt")
        return refusal(train, layout, model(optim), None, path, kind=CheckpointError, max_epochs=2)

    with warned() as warnings:
        train(layout, model(), None, folder.with_name("mid-epoch.ckpt"))
    return warnings(), {
        "another optimizer": resume(adam),
        "group of 36 tensors": resume(lambda m: torch.optim.AdamW(m.net.blocks.parameters())),
        "same order": resume(lambda m: torch.optim.AdamW([*m.parameters()][::-1])),
    }


def restore_config(layout, folder):
    def start(ckpt_path=None, **config):
        options = {"restore_config": nl.RestoreConfig(**{"path": folder} | config)}
        return train(layout, model(), options, ckpt_path, max_epochs=2 if ckpt_path else 1)

    save(layout, model(seed=0), folder)
    trainer = save(
        layout, model(), folder.with_name("x"), {"restore_config": nl.RestoreConfig(path=folder)}
    )
    trainer.validate(trainer.lightning_module, layout.loader(ROWS, BATCH), verbose=False)
    return {
        "weights": trainer.strategy.full_state_dict(),
        "state": start(load_optim_state=True),
        "only state": start(load_model_state=False, load_optim_state=True),
        "resumed": start(ckpt_path=folder, path="absent"),
    }


def from_megatron(layout, folder):
    config = nl.RestoreConfig(path=folder.with_name("megatron"), load_optim_state=True)
    return train(layout, model(), {"restore_config": config})


def save_like_megatron(path):
    """By torch's own writer, with the keys and the common part of Megatron's fp32 optimizer."""
    module = model(seed=0)
    optimizer = adam(module)
    module.optim = lambda _: optimizer
    state = reference(module, BATCHES).weights
    for name, parameter in module.named_parameters():
        moments = optimizer.state[parameter]
        state |= {f"optimizer.state.{m}.{name}": moments[m] for m in ("exp_avg", "exp_avg_sq")}
    dcp.save(state, checkpoint_id=path, no_dist=True)
    torch.save({"optimizer": {"state": {"step": torch.tensor(2.0)}}}, path / "common.pt")
    backends = {"sharded_backend": "torch_dist", "common_backend": "torch"}
    versions = {f"{name}_version": 1 for name in backends}
    (path / "metadata.json").write_text(json.dumps(backends | versions))


def without_optimizer(layout, folder):
    def resume(path, **options):
        return train(layout, model(scheduled), options, path, max_epochs=2)

    save(layout, model(scheduled, seed=0), folder, {"ckpt_save_optimizer": False})
    save(layout, model(scheduled, seed=0), folder.with_name("weights"), weights_only=True)
    paths = (folder, folder.with_name("weights"))
    return {
        "keys": list(tensors_in(folder)),
        "refusals": [refusal(resume, path, kind=CheckpointError) for path in paths],
        "resumed": resume(folder, ckpt_load_optimizer=False),
    }


def main_params(layout, folder):
    """With a rate of 0, the next checkpoint shows the masters that a run started from."""

    def masters(**options):
        options |= {"ckpt_load_optimizer": False, "restore_config": nl.RestoreConfig(path=folder)}
        still = model(lambda module: torch.optim.SGD(module.parameters(), lr=0))
        save(layout, still, folder.with_name("again"), options, precision="bf16-true", max_steps=1)
        return tensors_in(folder.with_name("again"))[key]

    key = "optimizer.state.fp32_param.net.blocks.1.up.weight"
    save(layout, model(seed=0), folder, precision="bf16-true")
    return tensors_in(folder)[key], masters(ckpt_load_main_params=True), masters()


def strictness(layout, folder):
    def load(layers, strict_loading=True, **options):
        module = model(layers=layers)
        module.strict_loading = strict_loading
        with warned() as warnings:
            try:
                weights, mismatch = weights_from(layout, module, folder, **options)
            except CheckpointError as error:
                return str(error)
        return weights, mismatch, "Only what matches" in warnings()

    save(layout, model(seed=0, layers=3), folder)
    return {
        "smaller": load(2),
        "larger": load(4, ckpt_load_strictness=True),
        "smaller-ok": load(2, ckpt_load_strictness="raise_unexpected"),
        "same": load(3, ckpt_load_strictness="raise_all"),
        "lenient": load(4, strict_loading=False),
        "returned": load(2, ckpt_load_strictness="return_all"),
    }


def extra_state(layout, folder):
    save(layout, model(seed=0, block=Counting), folder)
    unstorable = model(block=Counting)
    unstorable.net.blocks[1].get_extra_state = object
    return {
        "loaded": weights_from(layout, model(block=Counting), folder)[0],
        "unstorable": refusal(save, layout, unstorable, folder, kind=CheckpointError),
    }


CASES = {name: partial(from_stock, name=name) for name in OPTIMIZERS}
CASES |= by_name(from_state_dicts, wrong_stock, restore_config, without_optimizer, main_params)
CASES |= by_name(strictness, extra_state, from_megatron)


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("restore")
    with warned():
        for name, optim in OPTIMIZERS.items():
            save_stock(folder / f"{name}.ckpt", model(optim, seed=0), max_steps=2)
        save_stock(folder / "mid-epoch.ckpt", model(seed=0), max_steps=1)
        save_like_megatron(folder / "megatron")
    torch.save(after(2, block=Counting).weights, folder / "state.pt")
    old = {name.replace("net.", "old."): tensor for name, tensor in after(2).weights.items()}
    torch.save(old, folder / "old.pt")
    return in_one_job(Layout(pp=2), folder, CASES)


def anew(optim=adam, **net):
    """The saved weights, in a model with no history."""
    module = model(optim, **net)
    module.load_state_dict(after(2, optim, **net).weights)
    return module


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_stock_trainers_checkpoint_resumes_with_its_optimizer_state(ran, name):
    for history in ran[name][0]:
        history.assert_equals(after(4, OPTIMIZERS[name]).since(2))


def test_a_state_dict_loads_and_a_hook_may_rename_its_entries(ran):
    found = ran["from_state_dicts"][0]
    torch.testing.assert_close(found["weights"], after(2, block=Counting).weights, rtol=0, atol=0)
    torch.testing.assert_close(found["renamed"], after(2).weights, rtol=0, atol=0)
    found["trained"].assert_equals(reference(anew(block=Counting), BATCHES))
    assert "training starts at step 0" in found["warnings"]


def test_what_a_stock_checkpoint_cannot_give_is_told(ran):
    assert "without its place in the data" in ran["wrong_stock"][0][0]
    for _, messages in ran["wrong_stock"]:
        assert all(reason in message for reason, message in messages.items()), messages


def test_restore_config_takes_what_it_names_once_and_yields_to_ckpt_path(ran):
    found, close = ran["restore_config"][0], partial(torch.testing.assert_close, atol=1e-5, rtol=0)
    close(found["weights"], reference(anew(), BATCHES).weights)
    found["state"].assert_equals(after(4).since(2))
    found["resumed"].assert_equals(after(4).since(2))

    module = model(seed=0)
    optimizer = adam(module)
    module.optim = lambda _: optimizer
    reference(module, BATCHES)
    module.load_state_dict(model().state_dict())
    found["only state"].assert_equals(reference(module, BATCHES))


def test_restore_config_takes_megatrons_optimizer_state(ran):
    ran["from_megatron"][0].assert_equals(after(4).since(2))


def test_a_run_can_go_on_without_optimizer_state_if_told_to(ran):
    found = ran["without_optimizer"][0]
    assert not [key for key in found["keys"] if "optimizer" in key]
    for each in ran["without_optimizer"]:
        assert all("ckpt_load_optimizer=False" in message for message in each["refusals"])

    module = model(scheduled, seed=0)
    configured = module.configure_optimizers()
    module.optim = lambda _: configured
    reference(module, BATCHES)
    configured["optimizer"].state.clear()
    found["resumed"].assert_equals(reference(module, BATCHES))


def test_masters_come_from_the_checkpoint_or_else_from_the_rounded_weights(ran):
    saved, loaded, refreshed = ran["main_params"][0]
    assert torch.equal(loaded, saved) and not torch.equal(refreshed, saved)
    assert torch.equal(refreshed, saved.bfloat16().float())


def test_strictness_decides_which_other_models_load(ran):
    for found in ran["strictness"]:
        assert "also has 'net.blocks.2" in found["smaller"]
        assert "lacks 'net.blocks.3" in found["larger"]
    found, saved = ran["strictness"][0], after(2, layers=3).weights
    for name, layers in {"smaller-ok": 2, "same": 3, "lenient": 4, "returned": 2}.items():
        weights, mismatch, has_warned = found[name]
        expected = {n: saved.get(n, own) for n, own in model(layers=layers).state_dict().items()}
        torch.testing.assert_close(weights, expected, atol=1e-5, rtol=0)
        assert has_warned == (name == "lenient")
        assert mismatch.unexpected == [n for n in expected if n not in saved]
        assert mismatch.missing == [n for n in saved if n not in expected and name == "returned"]


def test_extra_state_is_saved_from_the_stage_that_has_it(ran):
    loaded = ran["extra_state"][0]["loaded"]
    assert [loaded[f"net.blocks.{i}._extra_state"] for i in (0, 1)] == [{"samples": 8}] * 2
    for found in ran["extra_state"]:
        assert "net.blocks.1._extra_state" in found["unstorable"]


def resumed_from(folder, **arguments):
    strategy = megapar.MegatronStrategy()
    trainer = L.Trainer(accelerator="cpu", strategy=strategy, default_root_dir=folder, **QUIET)
    nl.AutoResume(**{"resume_if_exists": True} | arguments).setup(trainer)
    return trainer.ckpt_path and os.path.basename(trainer.ckpt_path), strategy.restore_config


def test_auto_resume_takes_the_newest_finished_checkpoint(tmp_path):
    def add(name, time):
        checkpoint.save({}, tmp_path / "checkpoints" / name, group=checkpoint.ALONE)
        os.utime(tmp_path / "checkpoints" / name, (time, time))

    config = nl.RestoreConfig(path="pretrained")
    assert "resume_ignore_no_checkpoint=True" in refusal(resumed_from, tmp_path)
    assert resumed_from(tmp_path, resume_ignore_no_checkpoint=True) == (None, None)
    assert resumed_from(tmp_path, restore_config=config) == (None, config)

    add("step=9-last", 30)
    (tmp_path / "checkpoints" / "step=9-last-unfinished").touch()
    assert "step=9-last is unfinished" in refusal(resumed_from, tmp_path, restore_config=config)
    for name, time in {"last.ckpt": 10, "last-v1.ckpt": 20, "blast.ckpt": 40, "trend": 40}.items():
        add(name, time)
    assert resumed_from(tmp_path, restore_config=config) == ("last-v1.ckpt", None)
    elsewhere = {"resume_from_directory": tmp_path / "checkpoints"}
    assert resumed_from(tmp_path / "other", **elsewhere)[0] == "last-v1.ckpt"
    assert resumed_from(tmp_path, resume_from_path="named")[0] == "named"
    assert resumed_from(tmp_path, resume_if_exists=False, restore_config=config) == (None, config)

    add("step=10-end", 50)
    assert "resume_past_end=True" in refusal(resumed_from, tmp_path)
    assert resumed_from(tmp_path, resume_past_end=True)[0] == "step=10-end"
