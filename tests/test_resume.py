"""A run that is saved and resumed, on any layout, goes on as if it had not stopped."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import megapar
from megapar import checkpoint
from tests.support import models
from tests.support.models import Lit, Net
from tests.support.shared import FIXTURES
from tests.support.training import Layout, batches_of, fit, reference, refusal

SAVED_AT = Layout(tp=2, pp=2)
ROWS, GLOBAL_BATCH, STEPS = models.samples(30), 6, 12  # Five steps to an epoch.


def scheduled(module):
    if module._trainer:  # This loads the data before any checkpoint, which must still place it.
        assert module.trainer.estimated_stepping_batches
    optimizer = torch.optim.AdamW(module.parameters(), lr=3e-3, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def gpt2():
    return models.gpt2(True, scheduled), {}


def gpt():
    return models.ours(False, scheduled), {}


def with_dropout():
    return Lit(Net(tied=True, dropout=0.2), scheduled), models.PLAIN_OPTIONS


def train(layout, make, save_in=None, resume=None, workers=0, **arguments):
    torch.manual_seed(1 if resume else 0)  # A resumed run has nothing from the first but the files.
    model, options = make()
    if save_in:
        saver = ModelCheckpoint(save_in, "{step}", every_n_train_steps=1, save_top_k=-1)
        arguments |= {"callbacks": [saver], "enable_checkpointing": True}
    arguments = {"max_epochs": -1, "max_steps": STEPS, "gradient_clip_val": 0.5} | arguments
    loader = layout.loader(ROWS, GLOBAL_BATCH, shuffle=True, num_workers=workers)
    return fit(layout, model, loader, options | {"micro_batch_size": 1}, resume, **arguments)


def rest_of(history, step):
    return type(history)(
        history.losses[step:], history.gradients[step:], history.norms[step:], history.weights
    )


@pytest.fixture(scope="module", params=[gpt, gpt2])
def unbroken(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return request.param, folder, SAVED_AT.launch(train, request.param, folder)[0]


@pytest.mark.parametrize("layout", [Layout(dp=3), Layout(), Layout(pp=3, dp=2)], ids=str)
def test_another_layout_continues_the_run(unbroken, layout):
    make, folder, history = unbroken
    resumed = layout.launch(train, make, resume=folder / "step=7.ckpt")[0]
    resumed.assert_equals(rest_of(history, 7))


def test_a_checkpoint_holds_whole_tensors_under_their_own_names(unbroken):
    make, folder, history = unbroken
    stored = checkpoint.read(folder / f"step={STEPS}.ckpt")
    for name, _ in make()[0].named_parameters():
        assert torch.equal(torch.from_numpy(stored[name]), history.weights[name])
        assert stored.shape(f"optimizer.state.exp_avg.{name}") == history.weights[name].shape


def stop_and_go(layout, folder, arguments):
    whole = train(layout, with_dropout, folder, **arguments)
    return whole, {
        step: train(layout, with_dropout, resume=folder / f"step={step}.ckpt", **arguments)
        for step in (2, 5)  # In the middle of an epoch, and at its end.
    }


@pytest.mark.parametrize(
    ("layout", "arguments"),
    [
        (SAVED_AT, {}),
        (Layout(pp=2, dp=2), {"precision": "bf16-true", "max_steps": -1, "max_epochs": 2}),
        (Layout(dp=2), {"workers": 1, "limit_train_batches": 2, "max_steps": 7}),
    ],
    ids=["tp2-pp2", "bf16-by-epochs", "workers-short-epochs"],
)
def test_the_same_layout_continues_bit_for_bit(layout, arguments, tmp_path):
    whole, resumed = layout.launch(stop_and_go, tmp_path, arguments)[0]
    for step, history in resumed.items():
        history.assert_equals(rest_of(whole, step), tolerance=0)


def save_after_fit(layout, path):
    torch.manual_seed(0)
    trainer = layout.trainer(max_steps=3, gradient_clip_val=0.5)
    trainer.fit(gpt()[0], layout.loader(ROWS, GLOBAL_BATCH, shuffle=True))
    trainer.save_checkpoint(path)


def test_a_run_stopped_by_max_steps_continues_in_the_same_epoch(tmp_path):
    Layout(dp=2).launch(save_after_fit, tmp_path / "end.ckpt")
    resumed = Layout(tp=2).launch(train, gpt, resume=tmp_path / "end.ckpt")[0]
    resumed.assert_equals(rest_of(Layout().launch(train, gpt)[0], 3))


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


def test_buffers_come_from_the_stage_that_updates_them(tmp_path):
    weights, hyperparameters = Layout(pp=2).launch(save_buffers, tmp_path / "w.ckpt")[0]
    torch.manual_seed(0)
    expected = reference(Normalised(), batches_of(ROWS, GLOBAL_BATCH)).weights
    torch.testing.assert_close(weights, expected)
    assert hyperparameters == {"note": "kept"}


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


def test_the_wrong_checkpoint_is_refused_on_every_rank(tmp_path):
    for messages, lenient in Layout(pp=2).launch(load_wrongly, tmp_path / "one.ckpt"):
        assert all(reason in message for reason, message in messages.items()), messages
        assert lenient is None


class Line(L.LightningModule):
    """The model of the fixture, which was saved at step 2 by two replicas."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(40, 2)
        self.layer.weight.data = torch.linspace(-1, 1, 80).view(2, 40)
        self.layer.bias.data.zero_()

    def training_step(self, batch, batch_idx):
        loss = self.layer(batch).square().mean()
        self.log("reduced_train_loss", loss)
        return loss

    def configure_optimizers(self):
        return scheduled(self)


POINTS = list(torch.arange(20 * 40.0).view(20, 40).sin())


def resume_fixture(layout):
    return fit(layout, Line(), layout.loader(POINTS, 4), ckpt_path=FIXTURES / "trainer_v1.ckpt")


def test_a_trainer_checkpoint_of_format_1_still_resumes():
    expected = reference(Line(), batches_of(POINTS, 4))
    Layout().launch(resume_fixture)[0].assert_equals(rest_of(expected, 2))
