"""Saving under a Trainer: in the background, with stock callbacks, and when things go wrong."""

import os
import resource
import shutil
import signal
import threading
from datetime import timedelta
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torchmetrics import SumMetric

import megapar
import megapar.lightning as nl
from megapar import CheckpointError, checkpoint
from megapar.checkpoint import _scratch
from megapar.lightning.checkpointing import interruption
from megapar.optim import kernels
from tests.support.ranks import RankError
from tests.support.saving import (
    POINTS,
    QUIET,
    At,
    Disk,
    Line,
    by_name,
    in_one_job,
    names_in,
    points,
    tensors_in,
    warned,
)
from tests.support.training import Layout, batches_of, fit, reference, refusal

TWO = Layout(dp=2)
EVERY_STEP = {"filename": "{step}", "every_n_train_steps": 1}
BEST = {"monitor": "score", "save_top_k": 2}


def saving(layout, callbacks, options=None, **arguments):
    options = {"save_ckpt_format": Disk()} | (options or {})
    return layout.trainer(options, callbacks=callbacks, enable_checkpointing=True, **arguments)


class Scored(Line):
    def training_step(self, batch, batch_idx):
        self.log("score", float((3, 1, 4, 0, 5, 9, 2, -1, 6, 8)[self.global_step]))
        return super().training_step(batch, batch_idx)


OPTIONS = {
    "default": {},
    "top-k-and-last": EVERY_STEP | BEST | {"save_last": True},
    "top-k-and-link": EVERY_STEP | BEST | {"save_last": "link", "mode": "max"},
    "newest-and-link": EVERY_STEP | {"save_last": "link"},
    "versions": {"filename": "same", "every_n_train_steps": 2, "save_top_k": -1},
    "versions-reused": EVERY_STEP | BEST | {"filename": "same"},
    "no-versions": {"filename": "same", "every_n_train_steps": 3, "enable_version_counter": False},
    "weights-by-epoch": {"save_weights_only": True, "every_n_epochs": 2, "save_last": True},
    "by-time": {"train_time_interval": timedelta(0), "filename": "{epoch}/{step}"},
    "only-last": {"save_top_k": 0, "save_last": "link", "save_on_train_epoch_end": True},
    "validation": {"monitor": "val_loss", "filename": "{val_loss:.2f}", "save_top_k": 2},
}


def left_by(saver, folder):
    """Return what is on disk, and what the callback says of it."""
    found = {}
    for path in folder.rglob("*.ckpt"):
        is_ours = path.is_dir()
        stored = tensors_in(path) if is_ours else torch.load(path)["state_dict"]
        has_state = len(stored) > 2 if is_ours else "optimizer_states" in torch.load(path)
        link = os.readlink(path) if path.is_symlink() else None
        found[str(path.relative_to(folder))] = (link, has_state), stored["layer.weight"]
    paths = saver.best_model_path, saver.last_model_path, *saver.best_k_models
    said = [path.removeprefix(str(folder)) for path in paths]
    return (
        {"said": said, "hidden": list(folder.rglob(".*"))} | {n: f[0] for n, f in found.items()},
        {name: weight for name, (_, weight) in found.items()},
    )


def with_options(layout, folder, name):
    saver = ModelCheckpoint(folder, **OPTIONS[name])
    saving(layout, [saver], max_epochs=2).fit(Scored(), points(layout), points(layout))
    return left_by(saver, folder)


def one_moment(layout, folder):
    """The writer starts only after every weight has changed and another step has been taken."""
    gate, seen = threading.Event(), {}

    def save(trainer):
        trainer.save_checkpoint(folder / "blocking", storage_options={"async_save": False})
        disk._before_write = gate.wait
        finalize = {"finalize_fn": lambda: seen.update(final=(folder / "background").exists())}
        trainer.save_checkpoint(folder / "background", storage_options=finalize)
        for parameter in trainer.lightning_module.parameters():
            parameter.data.add_(1)

    def release(trainer):
        seen["early"] = (folder / "background").exists() or "final" in seen
        trainer.strategy.barrier()
        gate.set()
        seen["loaded"] = tensors_in(folder / "background")

    disk = Disk(lambda: None)
    trainer = layout.trainer({"save_ckpt_format": disk}, callbacks=[At(3, save), At(4, release)])
    trainer.fit(Line(), points(layout))
    return seen, tensors_in(folder / "blocking")


def link_never_dangles(layout, folder):
    """Looks, on the writer's thread, as each save and each removal starts."""
    last, seen = folder / "last.ckpt", []

    def look():
        seen.append(last.exists() or not last.is_symlink())

    class Watched(nl.MegatronCheckpointIO):
        def remove_checkpoint(self, path):
            super().remove_checkpoint(path)
            self._saver.submit(look)

    io = Watched(Disk(look), async_save=True)
    saver = ModelCheckpoint(folder, **EVERY_STEP, save_last="link")
    trainer = layout.trainer(plugins=[io], callbacks=[saver], enable_checkpointing=True)
    trainer.fit(Line(), points(layout))
    return seen


def best_and_last(layout, folder):
    def trainer(**arguments):
        saver = ModelCheckpoint(folder, **EVERY_STEP, **BEST, save_last="link")
        return saving(layout, [saver], **arguments)

    first = trainer(max_steps=4)
    first.fit(Scored(), points(layout), ckpt_path="last")
    second, model = trainer(), Scored()
    second.fit(model, points(layout), ckpt_path="last")
    final = model.layer.weight.detach().clone()
    second.validate(model, points(layout), ckpt_path="best", verbose=False)
    return final, model.layer.weight.detach(), names_in(folder)


class Disagreeing(Line):
    def on_validation_epoch_end(self):
        self.log("own", float(self.current_epoch * (-1) ** self.trainer.global_rank))


def ranks_disagree(layout, folder):
    saver = ModelCheckpoint(folder, "{epoch}", monitor="own")
    trainer = saving(layout, [saver], max_epochs=3, limit_train_batches=1)
    trainer.fit(Disagreeing(), points(layout), points(layout))
    return os.path.basename(saver.best_model_path), names_in(folder)


def names_disagree(layout, folder):
    """Left to itself, rank 0 would name a new checkpoint in each epoch, and rank 1 the same one."""

    class Slower(Line):
        def on_validation_epoch_end(self):
            self.log("own", (1 + self.current_epoch) / 100**self.trainer.global_rank)

    saver = ModelCheckpoint(folder, "{own:.0f}", monitor="own", mode="max")
    trainer = saving(layout, [saver], max_epochs=2, limit_train_batches=1)
    trainer.fit(Slower(), points(layout), points(layout))
    return os.path.basename(saver.best_model_path), names_in(folder)


def between_two_renames(layout, folder):
    """A job died while it replaced last.ckpt, on a filesystem that cannot exchange folders."""

    def trainer(steps):
        saver = ModelCheckpoint(folder, every_n_train_steps=2, save_top_k=0, save_last=True)
        note = At(1, lambda _: restarts.append(steps))
        return saving(layout, [note, saver], max_steps=steps)

    restarts, last, by_auto_resume = [], folder / "last.ckpt", trainer(4)
    trainer(2).fit(Line(), points(layout))
    if dist.get_rank() == 0:
        last.rename(_scratch.previous(last))
    dist.barrier()
    nl.AutoResume(resume_if_exists=True).setup(by_auto_resume)
    trainer(4).fit(Line(), points(layout), ckpt_path="last")
    return os.path.basename(by_auto_resume.ckpt_path), restarts, names_in(folder)


def weights_set_after_fit(layout, folder):
    """The fp32 copies are those of the last step, and the weight is then set to another value."""

    def trained(module, steps, ckpt_path=None):
        trainer = layout.trainer(precision="bf16-true", max_steps=steps)
        trainer.fit(module, points(layout), ckpt_path=ckpt_path)
        return trainer

    first, resumed = Line(), Line()
    trainer = trained(first, 1)
    first.layer.weight.data[0] = 7
    trainer.save_checkpoint(folder)
    trained(resumed, 2, folder)
    return resumed.layer.weight.detach().float()


def state_outside_the_weights(layout, folder):
    class Zeroing(Line):
        def on_load_checkpoint(self, contents):
            contents["state_dict"]["layer.bias"].zero_()

    model, trainer = Line(), layout.trainer(max_steps=1)
    model.kept, model.fleeting = SumMetric(), SumMetric()
    model.kept.persistent(True)
    with warned() as warnings:
        trainer.fit(model, points(layout))
    trainer.save_checkpoint(folder)
    validate = partial(layout.trainer().validate, Zeroing(), points(layout), ckpt_path=folder)
    return warnings(), refusal(validate, kind=CheckpointError)


class Failing(Line):
    ranks, at = (0, 1), 3

    def training_step(self, batch, batch_idx):
        if batch_idx == self.at and self.trainer.global_rank in self.ranks:
            raise ZeroDivisionError("in the step")
        return super().training_step(batch, batch_idx)


def exception_on_all(layout, folder, at):
    savers = [
        ModelCheckpoint(folder, "{step}", save_on_exception=True, save_last="link"),
        OnExceptionCheckpoint(folder),
    ]
    trainer, model = saving(layout, savers), Failing()
    model.at = at
    message = refusal(trainer.fit, model, points(layout), kind=ZeroDivisionError)
    names = names_in(folder)
    return message, names, fit(layout, Line(), points(layout), ckpt_path=folder / "last.ckpt")


def exception_in_the_update(layout, folder):
    def fail(*_):
        raise ZeroDivisionError("in the update")

    with pytest.MonkeyPatch.context() as patch, warned() as warnings:
        breaker = At(2, lambda _: patch.setattr(kernels, "step", fail))
        trainer = saving(layout, [breaker, ModelCheckpoint(folder, save_on_exception=True)])
        message = refusal(trainer.fit, Line(), points(layout), kind=ZeroDivisionError)
    return message, warnings(), folder.exists()


def exception_in_a_resume(layout, folder):
    def run(model):
        saver = ModelCheckpoint(folder, save_last=True, save_on_exception=True)
        saving(layout, [saver], max_epochs=2).fit(model, points(layout), ckpt_path="last")

    run(Line())
    before, other = (names_in(folder), tensors_in(folder / "last.ckpt")), Line()
    other.configure_optimizers = lambda: torch.optim.SGD(other.parameters())
    message = refusal(run, other, kind=CheckpointError)
    return message, before, (names_in(folder), tensors_in(folder / "last.ckpt"))


def full_disk(layout, folder, **options):
    """From step 3 on, rank 1 cannot write."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(trainer):
        trainer.strategy.checkpoint_io.maybe_finalize_save_checkpoint(blocking=True)
        if trainer.global_rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (64, limits[1]))

    saver = ModelCheckpoint(folder, **EVERY_STEP, save_last=options.pop("last"))
    trainer = saving(layout, [At(3, fill), saver], options)
    message = refusal(trainer.fit, Line(), points(layout), kind=CheckpointError)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    dist.barrier()
    return message, names_in(folder), tensors_in(folder / "last.ckpt")["layer.weight"]


FULL_DISKS = {
    "full-link": partial(full_disk, last="link"),
    "full-last": partial(full_disk, last=True),
    "full-blocking": partial(full_disk, last="link", ckpt_async_save=False),
}


def bad_places(layout, folder):
    def save_to(path):
        trainer = layout.trainer(callbacks=[At(5, lambda t: t.save_checkpoint(path))])
        return refusal(trainer.fit, Line(), points(layout), kind=CheckpointError)

    (folder / "photos").mkdir(parents=True, exist_ok=True)
    (folder / "photos" / "cat.jpg").touch()
    (folder / "file").touch()
    remote = saving(layout, [ModelCheckpoint("memory://run", every_n_epochs=100)])
    return {
        "photos": save_to(folder / "photos"),
        "file/a.ckpt": save_to(folder / "file" / "a.ckpt"),
        "/proc/a.ckpt": save_to("/proc/a.ckpt"),  # Read-only, even for root.
        "remote URLs": save_to("s3://bucket/a.ckpt"),
        "memory://run": refusal(remote.fit, Line(), points(layout), kind=CheckpointError),
    }, names_in(folder / "photos")


def _flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def _shard(folder):
    return max(folder.glob("*.safetensors"))


DAMAGE = {
    "flipped": lambda folder: _flip(_shard(folder), -1),
    "truncated": lambda folder: os.truncate(_shard(folder), _shard(folder).stat().st_size - 1),
    "deleted": lambda folder: _shard(folder).unlink(),
    "index": lambda folder: _flip(folder / "megapar.index", 60),
    "version": lambda folder: _flip(folder / "megapar.index", 10),
}


def bad_files(layout, folder):
    trainer = layout.trainer(max_steps=1)
    trainer.fit(Line(), points(layout))
    trainer.save_checkpoint(folder / "good")
    name = _shard(folder / "good").name
    for kind, damage in DAMAGE.items() if trainer.is_global_zero else ():
        damage(shutil.copytree(folder / "good", folder / kind))
    trainer.strategy.barrier()
    resume = partial(refusal, fit, layout, kind=CheckpointError, loader=points(layout))
    return name, {kind: resume(model=Line(), ckpt_path=folder / kind) for kind in DAMAGE}


def after_fit(layout, folder):
    trainer = layout.trainer({"save_ckpt_format": Disk()}, max_steps=1)
    trainer.fit(Line(), points(layout))
    trainer.save_checkpoint(folder / "a.ckpt")
    saved = names_in(folder)
    trainer.strategy.barrier()
    if trainer.is_global_zero:
        trainer.strategy.remove_checkpoint(folder / "a.ckpt")
    trainer.strategy.barrier()
    return saved, names_in(folder), [thread.name for thread in threading.enumerate()]


def before_requeue(layout, folder):
    def save(trainer):
        trainer.save_checkpoint(folder / "hpc_ckpt_1.ckpt")
        seen.extend(names_in(folder))

    seen = []
    layout.trainer({"save_ckpt_format": Disk()}, callbacks=[At(1, save)]).fit(
        Line(), points(layout)
    )
    return seen


CASES = {name: partial(with_options, name=name) for name in OPTIONS} | FULL_DISKS
CASES |= by_name(one_moment, link_never_dangles, best_and_last, ranks_disagree)
CASES |= {f"exception-{at}": partial(exception_on_all, at=at) for at in (3, 4)}
CASES |= by_name(exception_in_the_update, exception_in_a_resume)
CASES |= by_name(names_disagree, between_two_renames)
CASES |= by_name(weights_set_after_fit, state_outside_the_weights)
CASES |= by_name(bad_places, bad_files, after_fit, before_requeue)


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    return in_one_job(TWO, tmp_path_factory.mktemp("saves"), CASES)


def weight_after(steps):
    return reference(Line(), batches_of(POINTS, 4)[:steps]).weights["layer.weight"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", OPTIONS)
def test_model_checkpoint_leaves_what_it_leaves_under_stock_lightning(ran, name, tmp_path):
    saver = ModelCheckpoint(tmp_path, **OPTIONS[name])
    trainer = L.Trainer(accelerator="cpu", callbacks=[saver], max_epochs=2, **QUIET)
    trainer.fit(Scored(), points(), points())
    files, weights = left_by(saver, tmp_path)
    assert weights
    for our_files, our_weights in ran[name]:
        assert our_files == files
        torch.testing.assert_close(our_weights, weights)


def test_a_background_save_holds_one_moment_and_a_load_waits_for_it(ran):
    for seen, blocking in ran["one_moment"]:
        assert not seen["early"] and seen["final"]
        assert "optimizer.state.exp_avg_sq.layer.weight" in blocking
        torch.testing.assert_close(seen["loaded"], blocking, rtol=0, atol=0)
        torch.testing.assert_close(blocking["layer.weight"], weight_after(3))


def test_the_last_link_always_leads_to_a_checkpoint(ran):
    assert ran["link_never_dangles"][0] == [True] * 9


def test_best_and_last_can_be_given_as_ckpt_path(ran):
    for final, best, names in ran["best_and_last"]:
        torch.testing.assert_close((final, best), (weight_after(5), weight_after(4)))
        assert {"step=2.ckpt", "step=4.ckpt"} == {name for name in names if "step" in name}


def test_ranks_whose_metrics_disagree_keep_one_checkpoint(ran):
    assert list(ran["ranks_disagree"]) == [("epoch=0.ckpt", ["epoch=0.ckpt"])] * 2
    assert list(ran["names_disagree"]) == [("own=2.ckpt", ["own=2.ckpt"])] * 2


def test_a_restart_finds_the_last_checkpoint_that_was_being_replaced(ran):
    assert list(ran["between_two_renames"]) == [("last-before-last.ckpt", [2], ["last.ckpt"])] * 2


def test_stale_master_weights_do_not_undo_a_change_of_the_weights(ran):
    expected = torch.stack([torch.full((40,), 7.0), weight_after(2)[1]])
    torch.testing.assert_close(ran["weights_set_after_fit"][0], expected, rtol=0, atol=0.02)


def test_state_that_cannot_go_through_a_checkpoint_is_named(ran):
    warnings, message = ran["state_outside_the_weights"][0]
    assert "leave out 'kept.sum_value', which" in warnings
    assert "'layer.bias', added by a hook or changed" in message


@pytest.mark.parametrize("at", [3, 4], ids=["inside", "last-of-epoch"])
def test_a_run_resumes_from_the_save_on_an_exception(ran, at):
    expected = reference(Line(), batches_of(POINTS, 4))
    for message, names, _ in ran[f"exception-{at}"]:
        assert message == "in the step"
        assert names == ["last.ckpt", "on_exception.ckpt", f"step={at}.ckpt"]
    history = ran[f"exception-{at}"][0][2]
    torch.testing.assert_close(history.losses, expected.losses[at:])
    torch.testing.assert_close(history.weights, expected.weights)


def test_half_updated_weights_are_not_saved(ran):
    for message, warnings, saved in ran["exception_in_the_update"]:
        assert message == "in the update" and "No checkpoint is saved" in warnings and not saved


def test_a_resume_that_fails_is_not_saved_over_its_checkpoint(ran):
    for message, (names, tensors), (names_after, tensors_after) in ran["exception_in_a_resume"]:
        assert "the same optimizer" in message and names_after == names
        torch.testing.assert_close(tensors_after, tensors, rtol=0, atol=0)


@pytest.mark.parametrize("name", FULL_DISKS)
def test_a_writers_failure_reaches_all_ranks_and_harms_no_checkpoint(ran, name):
    for message, names, weight in ran[name]:
        assert "step=3.ckpt" in message and "rank 1" in message and "too large" in message
        assert names == ["last.ckpt", "step=2.ckpt"]
        torch.testing.assert_close(weight, weight_after(2))


def test_a_place_that_cannot_take_a_checkpoint_is_named_on_every_rank(ran):
    for messages, photos in ran["bad_places"]:
        assert all(named in (message or "") for named, message in messages.items()), messages
        assert photos == ["cat.jpg"]


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_file_is_named_on_every_rank(ran, kind):
    for shard, messages in ran["bad_files"]:
        assert {"index": "megapar.index", "version": "version"}.get(kind, shard) in messages[kind]


def test_outside_a_run_a_save_or_removal_is_over_when_it_returns(ran):
    for saved, left, threads in ran["after_fit"]:
        assert (saved, left) == (["a.ckpt"], [])
        assert not [name for name in threads if "save" in name]


def test_the_save_before_a_slurm_requeue_is_over_when_it_returns(ran):
    assert list(ran["before_requeue"]) == [["hpc_ckpt_1.ckpt"]] * 2


def fail_alone(layout, folder):
    interruption.PATIENCE = timedelta(seconds=0.1)
    model = Failing()
    model.ranks = (1,)
    periodic = ModelCheckpoint(folder, "{step}", every_n_train_steps=2)
    on_exception = ModelCheckpoint(folder, "broken", save_on_exception=True, save_last="link")
    saving(layout, [periodic, on_exception]).fit(model, points(layout))


def test_an_exception_on_one_rank_is_raised_and_finishes_only_the_save_under_way(tmp_path):
    with pytest.raises(RankError, match=r"rank 1:[^\0]*ZeroDivisionError: in the step\n$"):
        TWO.launch(fail_alone, tmp_path, timeout_s=50)
    assert names_in(tmp_path) == ["step=2.ckpt"]


def save_each_step(layout, folder, dies_at=None):
    def die_on_rank_1():
        writes.append(None)
        if len(writes) == dies_at and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    writes, model = [], Line()
    saver = ModelCheckpoint(folder, **EVERY_STEP, save_last="link")
    trainer = saving(layout, [saver], {"save_ckpt_format": Disk(die_on_rank_1)})
    nl.AutoResume(resume_if_exists=True, resume_ignore_no_checkpoint=True).setup(trainer, model)
    trainer.fit(model, points(layout))
    return len(writes), model.layer.weight.detach()


def test_after_a_rank_is_killed_in_a_write_the_run_resumes_and_saves_again(tmp_path):
    with pytest.raises(RankError):
        TWO.launch(save_each_step, tmp_path, dies_at=3)
    checkpoint.verify(tmp_path / "last.ckpt")
    writes, weight = TWO.launch(save_each_step, tmp_path)[0]
    assert writes == 3
    torch.testing.assert_close(weight, weight_after(5))
    assert not list(tmp_path.glob(".*"))
    assert megapar.checkpoint.is_checkpoint(tmp_path / "step=5.ckpt")
