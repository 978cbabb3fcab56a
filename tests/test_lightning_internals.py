"""The undocumented names of Lightning that we use still mean what they did."""

import signal
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from megapar.lightning import internals
from tests.support.saving import QUIET


class Watcher(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.positions, self.sources, self.hooks, self.closes = [], [], [], []

    def training_step(self, batch):
        trainer = self.trainer
        self.positions.append(
            (internals.training_batch_number(trainer), internals.epoch_is_over(trainer))
        )
        self.closes.append(internals.batch_closes_step(trainer))
        return self.layer(batch).sum()

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.sources.append(internals.loaders_of_batch(self.trainer, dataloader_idx))

    def on_before_optimizer_step(self, optimizer):
        self.hooks.append("before")

    def configure_gradient_clipping(self, *args, **kwargs):
        self.hooks.append("clip")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def trainer(**arguments):
    return L.Trainer(
        accelerator="cpu", barebones=True, max_epochs=2, limit_train_batches=2, **arguments
    )


def loader(count):
    return DataLoader(torch.ones(count, 1))


def test_training_batch_number_and_epoch_is_over():
    model = Watcher()
    trainer().fit(model, loader(3))
    assert model.positions == [(0, False), (1, True), (2, False), (3, True)]


def test_epoch_awaits_plateau_step_and_has_metric():
    model, seen = Watcher(), []

    def look(*_):
        own = model.trainer
        has = [name for name in ("train", "valid") if internals.epoch_has_metric(own, name)]
        seen.append((internals.epochs_started(own), internals.epoch_awaits_plateau_step(own), has))

    model.on_train_batch_start = lambda *_: model.log("train", 1.0, on_epoch=True, batch_size=1)
    model.validation_step = lambda *_: model.log("valid", 1.0, batch_size=1)
    model.on_train_batch_end = model.on_validation_end = model.on_train_epoch_end = look
    L.Trainer(accelerator="cpu", max_epochs=2, enable_checkpointing=False, **QUIET).fit(
        model, loader(2), loader(1)
    )
    last = [(2, True, has) for has in ([], ["valid"], ["train", "valid"])]
    assert seen[-4:] == [(2, False, []), *last]


def test_steps_in_epoch():
    model, steps = Watcher(), []
    model.on_train_batch_end = lambda *_: steps.append(internals.steps_in_epoch(model.trainer))
    trainer().fit(model, loader(3))
    assert steps == [1, 2, 1, 2]


def test_batch_closes_step():
    model = Watcher()
    L.Trainer(accelerator="cpu", barebones=True, max_epochs=1, accumulate_grad_batches=2).fit(
        model, loader(3)
    )
    assert model.closes == [False, True, True]


def test_loaders_of_batch():
    model, loaders = Watcher(), [loader(1), loader(1)]
    trainer().validate(model, loaders, verbose=False)
    assert model.sources == [loaders[:1], loaders[1:]]


def test_before_optimizer_step():
    model, fitted = Watcher(), trainer()
    fitted.fit(model, loader(1))
    model.hooks.clear()
    internals.before_optimizer_step(fitted, fitted.optimizers[0])
    assert model.hooks == ["before", "clip"]


def test_is_in_strategy_hook():
    model, seen = Watcher(), []

    def note(batch, *_):
        seen.append(internals.is_in_strategy_hook(model, "batch_to_device"))
        return batch

    made = trainer()
    made.strategy.batch_to_device = lambda batch, **_: note(batch)
    model.on_train_batch_start = note
    made.fit(model, loader(1))
    assert seen == [True, False] * 2


def test_forget_training_loaders():
    model, made, calls = Watcher(), trainer(), []
    model.train_dataloader = lambda: calls.append(1) or loader(1)
    model.on_fit_start = lambda: (
        made.estimated_stepping_batches,
        internals.forget_training_loaders(made),
    )
    made.fit(model)
    assert len(calls) == 2


def test_swap_sampler_injection():
    for enabled in (True, False):
        made = trainer(use_distributed_sampler=enabled)
        assert internals.swap_sampler_injection(made, not enabled) is enabled
        assert internals.swap_sampler_injection(made, enabled) is not enabled


def test_own_attributes():
    ours = set(vars(Watcher())) - internals.own_attributes()
    assert ours == {"positions", "sources", "hooks", "closes", "_buffers"}


def test_log_walks_what_is_kept_only_the_first_time():
    class Logs(Watcher):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            with mock.patch.object(result, "apply_to_collection", wraps=apply) as walk:
                internals.log(self, "index", torch.tensor(float(batch_idx)), on_epoch=True)
            self.sources.append(walk.call_count)

    result = L.pytorch.trainer.connectors.logger_connector.result
    apply, model = result.apply_to_collection, Logs()
    made = L.Trainer(accelerator="cpu", max_epochs=1, enable_checkpointing=False, **QUIET)
    made.fit(model, loader(4))
    assert model.sources == [1, 0, 0, 0]
    assert made.callback_metrics == {"index": 1.5, "index_step": 3, "index_epoch": 1.5}


def test_log_for_step():
    class Logs(Watcher):
        def optimizer_step(self, epoch, batch_idx, *rest):
            self.log("own", 1.0)
            super().optimizer_step(epoch, batch_idx, *rest)
            internals.log_for_step(self, {"norm": None if batch_idx else torch.ones(())})

        def on_before_optimizer_step(self, optimizer):
            self.log("between", 1.0)

    logger = mock.Mock(spec=L.pytorch.loggers.Logger, save_dir=None)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False}
    L.Trainer(accelerator="cpu", max_epochs=1, logger=logger, log_every_n_steps=1, **quiet).fit(
        Logs(), loader(2)
    )
    rows = [set(call.kwargs["metrics"]) - {"epoch"} for call in logger.log_metrics.call_args_list]
    assert rows == [{"own", "between", "norm"}, {"own", "between"}]


def test_callbacks():
    made, added, calls = trainer(), L.Callback(), []
    added.on_train_end = lambda *_: calls.append(1)
    internals.callbacks(made).append(added)
    made.fit(Watcher(), loader(1))
    assert calls == [1]


def test_is_end_of_restoring_and_restore(tmp_path):
    first, second, steps = trainer(), trainer(), []
    first.fit(Watcher(), loader(1))
    first.save_checkpoint(tmp_path / "a.ckpt")

    def barrier(name=None):
        if internals.is_end_of_restoring(name):
            steps.append(second.global_step)
            if len(steps) == 1:
                internals.restore(second, tmp_path / "a.ckpt")

    second.strategy.barrier, model = barrier, Watcher()
    second.fit(model, loader(1))
    assert steps == [0, 2] and not model.positions


def test_is_requeue_checkpoint(tmp_path):
    assert internals.is_requeue_checkpoint(trainer()._checkpoint_connector.hpc_save_path(tmp_path))
    assert not internals.is_requeue_checkpoint("last.ckpt")


def test_signals_to_and_announce_sigterm_and_loops_within():
    model, made, seen = Watcher(), trainer(), []

    def after_batch(*_):
        signal.raise_signal(signal.SIGTERM)
        seen.append(made.received_sigterm)
        internals.announce_sigterm(made)

    model.on_train_batch_end = after_batch
    with (
        internals.signals_to(made, lambda *_: seen.append("ours"), print),
        internals.loops_within(made, lambda: pytest.raises(SystemExit)),
    ):
        replaced = [(made._signal_connector, "_slurm_sigusr_handler_fn")]
        replaced += [(made.fit_loop.epoch_loop, "_broadcast_sigterm_tensor")]
        assert all(name in vars(owner) and hasattr(type(owner), name) for owner, name in replaced)
        made.fit(model, loader(3))
    assert seen == ["ours", False]


def test_is_mid_epoch():
    model, made, seen = Watcher(), trainer(), []
    dump = made._checkpoint_connector.dump_checkpoint
    model.on_train_batch_end = lambda *_: seen.append(internals.is_mid_epoch(dump(True)))
    made.fit(model, loader(3))
    assert seen == [True, False] * 2 and not internals.is_mid_epoch(dump(True))


def test_checkpoint_files_through(tmp_path):
    saver, calls = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_last="link"), []

    def noting(kind):
        def replacement(own, *arguments):
            assert not own.is_overridden
            calls.append((kind, *(Path(a).name for a in arguments if isinstance(a, str))))

        return replacement

    def metrics(own, trainer):
        return {"step": 10 * own.call(trainer)["step"]}

    made = L.Trainer(accelerator="cpu", callbacks=[saver], max_epochs=2, **QUIET)
    methods = *map(noting, ("exists", "link", "remove")), metrics
    with internals.checkpoint_files_through(saver, *methods):
        made.fit(Watcher(), loader(1))
    assert calls[3:] == [
        ("exists", "step=20.ckpt"),
        ("remove", "step=10.ckpt"),
        ("exists", "last.ckpt"),
        ("link", "step=20.ckpt", "last.ckpt"),
    ]
    assert {path.name for path in tmp_path.iterdir()} == {"step=10.ckpt", "step=20.ckpt"}
    assert "file_exists" not in vars(saver)


def test_batch_is_unfinished_and_take_back_batch(tmp_path):
    model, made, seen = Watcher(), trainer(), []

    def look(*_):
        seen.append(internals.batch_is_unfinished(made))
        if len(seen) == 3:
            contents = made._checkpoint_connector.dump_checkpoint(False)
            internals.take_back_batch(contents)
            torch.save(contents, tmp_path / "a.ckpt")

    model.on_train_batch_start = model.on_train_batch_end = look
    made.fit(model, loader(2))
    resumed = Watcher()
    trainer().fit(resumed, loader(2), ckpt_path=tmp_path / "a.ckpt")
    assert seen == [True, False] * 4 and [n for n, _ in resumed.positions] == [1, 2, 3]


def test_model_checkpoint_with_last(tmp_path):
    def saver():
        return internals.ModelCheckpointWithLast(tmp_path, every_n_train_steps=3, save_last="link")

    first = saver()
    made = L.Trainer(accelerator="cpu", callbacks=[first], max_steps=4, **QUIET)
    made.fit(Watcher(), loader(4))
    assert not first.is_due_by_steps(made) and (tmp_path / "last.ckpt").is_symlink()
    (tmp_path / "last.ckpt").unlink()
    first.bring_last_up_to_date(made)
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == 4
    (tmp_path / "last.ckpt").rename(tmp_path / "last-before-last")
    made = L.Trainer(accelerator="cpu", callbacks=[saver()], max_steps=4, **QUIET)
    made.fit(Watcher(), loader(4), ckpt_path="last")
    assert Path(made.ckpt_path).name == "last-before-last"


def test_seed_workers_by(monkeypatch):
    monkeypatch.setenv("PL_SEED_WORKERS", "1")
    made = L.Fabric(accelerator="cpu").setup_dataloaders(loader(1))
    internals.seed_workers_by(made, replica=3)
    assert made.worker_init_fn.keywords == {"rank": 3}


def test_as_in_fabric_backward():
    model = L.Fabric(accelerator="cpu", precision="bf16-mixed").setup(torch.nn.Linear(1, 1))
    with internals.as_in_fabric_backward():
        model(torch.ones(1)).backward()
    with pytest.raises(RuntimeError, match=r"fabric\.backward"):
        model(torch.ones(1)).backward()


def test_merge_metric_states_and_set_step_value():
    class Logs(Watcher):
        def training_step(self, batch):
            parts = MeanMetric(), MeanMetric()
            parts[0].update(torch.tensor([1.0, 2.0]))
            parts[1].update(6.0)
            self.mean.reset()
            internals.merge_metric_states(self.mean, [part.metric_state for part in parts])
            internals.set_step_value(self.mean, self.mean.compute())
            self.log("mean", self.mean)
            return super().training_step(batch)

    model = Logs()
    model.mean = MeanMetric()
    made = L.Trainer(accelerator="cpu", max_steps=1, enable_checkpointing=False, **QUIET)
    made.fit(model, loader(1))
    assert made.callback_metrics["mean"] == 3


def test_peak_flops():
    with mock.patch("torch.cuda.get_device_name", return_value="NVIDIA A100-SXM4-80GB"):
        assert internals.peak_flops(torch.device("cuda"), torch.bfloat16) == 312e12
    assert internals.peak_flops(torch.device("cpu"), torch.float32) is None
