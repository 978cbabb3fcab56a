"""A run that is saved and resumed, on any layout, goes on as if it had not stopped."""

from functools import partial

import pytest
import torch

import megapar
from megapar import checkpoint
from tests.support import models
from tests.support.models import Lit, Net
from tests.support.saving import POINTS, At, Line, by_name, in_one_job, points, scheduled
from tests.support.shared import FIXTURES
from tests.support.training import Layout, batches_of, fit, reference, refusal

SAVED_AT = Layout(tp=2, pp=2)
ROWS, GLOBAL_BATCH, STEPS = models.samples(18), 6, 7  # Three steps to an epoch.
STOP = 4  # Inside the second epoch.


def gpt2():
    return models.gpt2(True, scheduled), {}


def gpt():
    return models.ours(False, scheduled), {}


def with_dropout():
    return Lit(Net(tied=True, dropout=0.2), scheduled), models.PLAIN_OPTIONS


def train(layout, make, save_in=None, saves=(), resume=None, workers=0, **arguments):
    torch.manual_seed(1 if resume else 0)  # A resumed run has nothing from the first but the files.
    model, options = make()
    savers = [At(n, lambda t: t.save_checkpoint(save_in / str(t.global_step))) for n in saves]
    arguments = {"max_epochs": -1, "max_steps": STEPS, "gradient_clip_val": 0.5} | arguments
    loader = layout.loader(ROWS, GLOBAL_BATCH, shuffle=True, num_workers=workers)
    return fit(
        layout, model, loader, options | {"micro_batch_size": 1}, resume, savers, **arguments
    )


def unbroken(layout, folder, make):
    return train(layout, make, folder, (STOP, STEPS))


def resumed(layout, folder, make):
    return train(layout, make, resume=folder / str(STOP))


def stop_and_go(_, folder, layout, **arguments):
    stops = (2, 3)  # One in the middle of an epoch, and one at its end.
    whole = train(layout, with_dropout, folder, stops, **arguments)
    return whole, {
        n: train(layout, with_dropout, resume=folder / str(n), **arguments) for n in stops
    }


MODELS = by_name(gpt, gpt2)
BY_EPOCHS = {"max_steps": -1, "max_epochs": 2}
SAME_LAYOUT = {
    "tp2-pp2": partial(stop_and_go, layout=SAVED_AT),
    "bf16": partial(stop_and_go, layout=Layout(pp=2, dp=2), precision="bf16-true", **BY_EPOCHS),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("saved")


@pytest.fixture(scope="module")
def on_four(folder):
    cases = {name: partial(unbroken, make=make) for name, make in MODELS.items()}
    return in_one_job(SAVED_AT, folder, cases | SAME_LAYOUT)


@pytest.mark.parametrize("layout", [Layout(dp=3), Layout(), Layout(pp=3, dp=2)], ids=str)
def test_another_layout_continues_the_run(on_four, folder, layout):
    cases = {name: partial(resumed, make=make) for name, make in MODELS.items()}
    for name, (history, *_) in in_one_job(layout, folder, cases).items():
        history.assert_equals(on_four[name][0].since(STOP))


@pytest.mark.parametrize("model", MODELS)
def test_a_checkpoint_holds_whole_tensors_under_their_own_names(on_four, folder, model):
    stored, weights = checkpoint.read(folder / model / str(STEPS)), on_four[model][0].weights
    for name, _ in MODELS[model]()[0].named_parameters():
        assert torch.equal(torch.from_numpy(stored[name]), weights[name])
        assert stored.shape(f"optimizer.state.exp_avg.{name}") == weights[name].shape


def stopped_by_max_steps(_, path):
    torch.manual_seed(0)
    layout = Layout(dp=2)
    trainer = layout.trainer(max_steps=2, gradient_clip_val=0.5)
    trainer.fit(gpt()[0], layout.loader(ROWS, GLOBAL_BATCH, shuffle=True))
    trainer.save_checkpoint(path)
    return train(Layout(tp=2), gpt, resume=path)


class Normalised(Lit):
    """Has buffers on the first stage and a counter on the last."""

    def __init__(self, unstorable=print, note="kept"):
        super().__init__(Net())
        self.save_hyperparameters()
        self.net.embed = torch.nn.Sequential(self.net.embed, torch.nn.BatchNorm1d(models.LENGTH))
        self.register_buffer("seen", torch.zeros((), dtype=torch.long))

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.seen += len(batch["tokens"])
        return loss

    def on_load_checkpoint(self, contents):
        self.loaded = contents["hyper_parameters"]


def save_buffers(layout, path):
    torch.manual_seed(0)
    options = {"micro_batch_size": GLOBAL_BATCH}
    trainer = layout.trainer(options)
    trainer.fit(Normalised(), layout.loader(ROWS, GLOBAL_BATCH))
    trainer.save_checkpoint(path, weights_only=True)
    again, model = layout.trainer(options), Normalised()
    again.validate(model, layout.loader(ROWS, GLOBAL_BATCH), ckpt_path=path, verbose=False)
    return again.strategy.full_state_dict(), model.loaded


def load_wrongly(layout, path):
    def resume(model, source=path):
        loader, kind = layout.loader(ROWS, GLOBAL_BATCH), megapar.CheckpointError
        return refusal(fit, layout, model, loader, None, source, max_epochs=2, kind=kind)

    trainer = layout.trainer(max_steps=1)
    trainer.fit(Lit(Net()), layout.loader(ROWS, GLOBAL_BATCH))
    trainer.save_checkpoint(path)
    lenient = Lit(Net(layers=5))
    lenient.strict_loading = False
    return {
        "lacks 'net.blocks.4": resume(Lit(Net(layers=5))),
        "shape": resume(Lit(Net(width=32))),
        "state of SGD": resume(Lit(Net(), scheduled)),
        "absent.ckpt": resume(Lit(Net()), path.with_name("absent.ckpt")),
    }, resume(lenient)


@pytest.fixture(scope="module")
def on_two(folder):
    short_epochs = {"workers": 1, "limit_train_batches": 2, "max_steps": 5}
    cases = {"workers": partial(stop_and_go, layout=Layout(dp=2), **short_epochs)}
    cases |= by_name(stopped_by_max_steps, save_buffers, load_wrongly)
    return in_one_job(Layout(pp=2), folder, cases)


@pytest.mark.parametrize("name", [*SAME_LAYOUT, "workers"])
def test_the_same_layout_continues_bit_for_bit(on_four, on_two, name):
    whole, histories = (on_four | on_two)[name][0]
    for step, history in histories.items():
        history.assert_equals(whole.since(step), tolerance=0)


def test_a_run_stopped_by_max_steps_continues_in_the_same_epoch(on_four, on_two):
    on_two["stopped_by_max_steps"][0].assert_equals(on_four["gpt"][0].since(2))


def test_buffers_come_from_the_stage_that_updates_them(on_two):
    weights, hyperparameters = on_two["save_buffers"][0]
    torch.manual_seed(0)
    expected = reference(Normalised(), batches_of(ROWS, GLOBAL_BATCH)).weights
    torch.testing.assert_close(weights, expected)
    assert hyperparameters == {"note": "kept"}


def test_the_wrong_checkpoint_is_refused_on_every_rank(on_two):
    for messages, lenient in on_two["load_wrongly"]:
        assert all(reason in message for reason, message in messages.items()), messages
        assert lenient is None


def resume_fixture(layout):
    return fit(layout, Line(), points(layout), ckpt_path=FIXTURES / "trainer_v1.ckpt")


def test_a_trainer_checkpoint_of_format_1_still_resumes():
    expected = reference(Line(), batches_of(POINTS, 4))
    Layout().launch(resume_fixture)[0].assert_equals(expected.since(2))
