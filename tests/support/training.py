"""Training under the strategy, and the plain PyTorch loop that it must equal."""

import functools
import logging
import warnings
from dataclasses import dataclass, field, fields
from datetime import timedelta

import lightning as L
import torch
from torch.utils.data import DataLoader, default_collate

import megapar
from tests.support.ranks import RankError, launch

TOLERANCE = 1e-5


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    pp: int = 1
    dp: int = 1
    cp: int = 1
    ep: int = 1  # Experts lie on the ranks of the other axes, and add none.
    etp: int | None = None
    enc_tp: int = 0
    enc_pp: int = 0

    @property
    def ranks(self):
        return (self.tp * self.pp + (self.enc_tp or self.tp) * self.enc_pp) * self.dp * self.cp

    def __str__(self):
        given = (axis.name for axis in fields(self) if getattr(self, axis.name) != axis.default)
        return "-".join(f"{axis}{getattr(self, axis)}" for axis in given) or "one"

    def launch(self, function, *args, **kwargs):
        """Return `function(layout, *args)` from each rank."""
        return launch(self.ranks, function, self, *args, **kwargs)

    def strategy(self, **options):
        options.setdefault("timeout", timedelta(seconds=60))
        sizes = {
            "context_parallel_size": self.cp,
            "expert_model_parallel_size": self.ep,
            "expert_tensor_parallel_size": self.etp,
            "encoder_tensor_model_parallel_size": self.enc_tp,
            "encoder_pipeline_model_parallel_size": self.enc_pp,
        }
        return megapar.MegatronStrategy(self.tp, self.pp, **sizes | options)

    def trainer(self, options=None, **arguments):
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module="lightning")
        defaults = {
            "accelerator": "cpu",
            "devices": self.ranks,
            "max_epochs": 1,
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "num_sanity_val_steps": 0,
        }
        strategy = self.strategy(**(options or {}))
        return L.Trainer(strategy=strategy, **defaults | arguments)

    def loader(self, rows, global_batch, **options):
        return DataLoader(rows, batch_size=global_batch // self.dp, **options)


@dataclass
class History:
    """One entry for each optimizer step, and the weights at the end."""

    losses: list = field(default_factory=list)
    gradients: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)
    auxiliary: dict = field(default_factory=dict)  # A list for each logged loss of the experts.

    def since(self, step):
        auxiliary = {name: values[step:] for name, values in self.auxiliary.items()}
        lists = self.losses[step:], self.gradients[step:], self.norms[step:]
        return History(*lists, self.weights, auxiliary)

    def assert_equals(self, expected, tolerance=TOLERANCE):
        assert expected.losses and expected.weights
        torch.testing.assert_close(vars(self), vars(expected), atol=tolerance, rtol=tolerance)


class Recorder(L.Callback):
    def __init__(self):
        self.history = History()

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.history.gradients.append(trainer.strategy.full_gradients())
        self.history.norms.append(float(trainer.strategy.grad_norm()))

    def on_train_batch_end(self, trainer, *_):
        self.history.losses.append(float(trainer.callback_metrics["reduced_train_loss"]))
        for name, value in trainer.callback_metrics.items():
            if name.endswith(("load_balancing_loss", "z_loss")):
                self.history.auxiliary.setdefault(name, []).append(float(value))

    def on_train_end(self, trainer, module):
        self.history.weights = trainer.strategy.full_state_dict()


def fit(layout, model, loader, options=None, ckpt_path=None, callbacks=(), **arguments):
    recorder = Recorder()
    trainer = layout.trainer(options, callbacks=[recorder, *callbacks], **arguments)
    trainer.fit(model, loader, ckpt_path=ckpt_path)
    return recorder.history


def batches_of(rows, size):
    return [default_collate(rows[start : start + size]) for start in range(0, len(rows), size)]


def reference(
    model, batches, clip=None, accumulate=1, clip_by_value=None, epochs=1, after_step=lambda: None
):
    """Train on whole batches in one process, with nothing but PyTorch."""
    configured, history = model.configure_optimizers(), History()
    scheduler = None
    if isinstance(configured, dict):
        configured, scheduler = configured["optimizer"], configured["lr_scheduler"]["scheduler"]
    model.log = lambda *args, **kwargs: None
    for number, batch in epochs * list(enumerate(batches, 1)):
        loss = model.training_step(batch, number - 1)
        (loss / accumulate).backward()
        history.losses.append(loss.item())
        if number % accumulate and number < len(batches):
            continue
        gradients = {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}
        history.gradients.append(gradients)
        history.norms.append(float(torch.nn.utils.get_total_norm(gradients.values())))
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        if clip_by_value:
            torch.nn.utils.clip_grad_value_(model.parameters(), clip_by_value)
        configured.step()
        configured.zero_grad()
        if scheduler:
            scheduler.step()
        after_step()
    history.weights = dict(model.state_dict())
    return history


def refusal(function, *args, kind=megapar.ConfigError, **kwargs):
    """Return the message with which `function` refuses, or None if it does not."""
    try:
        function(*args, **kwargs)
    except kind as error:
        return str(error)


def each(layout, function, names):
    """Return {name: [each rank's `function(layout, name)`]}, from one job that is run once."""
    outcome = _job(layout, function, tuple(names))
    if isinstance(outcome, Exception):
        raise outcome.with_traceback(None)
    return outcome


@functools.lru_cache(maxsize=4)
def _job(layout, function, names):
    try:
        ranks = layout.launch(_in_turn, function, names, timeout_s=300)
    except RankError as error:  # Kept, so that the job's other tests do not run it again.
        return error
    return dict(zip(names, zip(*ranks, strict=True), strict=True))


def _in_turn(layout, function, names):
    results = []
    for name in names:
        try:
            results.append(function(layout, name))
        except Exception as error:
            error.add_note(f"in the case {name!r}")
            raise
    return results
