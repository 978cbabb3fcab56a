"""Every use of a name that Lightning does not document, with the reason for it.

tests/test_lightning_internals.py fails, naming the function, when one of them changes.
"""

import os
import re
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import lightning.fabric.wrappers
import torch
from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.fabric.utilities.throughput import get_available_flops
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from lightning.pytorch.strategies.launchers import multiprocessing, subprocess_script
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import Metric


def swap_sampler_injection(trainer: Trainer, enabled: bool) -> bool:
    """Set `use_distributed_sampler`, and return what it was.

    Lightning's sampler always shuffles and pads, and has replaced the user's own by the time that a
    strategy sees the loader.
    """
    connector = trainer._accelerator_connector
    was, connector.use_distributed_sampler = connector.use_distributed_sampler, enabled
    return was


def peak_flops(device: torch.device, dtype: torch.dtype) -> int | None:
    """Return a card's dense FLOPs a second, from the table that Lightning keeps of data sheets."""
    return get_available_flops(device, dtype)


def loaders_of_batch(trainer: Trainer, dataloader_idx: int) -> list[Any]:
    """Return the loaders that the running loop's current batch came from."""
    combined = getattr(trainer._active_loop, "_combined_loader", None)
    if combined is None:
        return []
    loaders = combined.flattened
    return (
        loaders[dataloader_idx : dataloader_idx + 1] if combined._mode == "sequential" else loaders
    )


def is_in_strategy_hook(module: LightningModule | None, name: str) -> bool:
    """Whether a loop called the strategy's hook `name`, as opposed to a user's callback."""
    return module is not None and module._current_fx_name == name


def forget_training_loaders(trainer: Trainer) -> None:
    """Have the loaders set up again: one that exists already never gets a checkpoint's state."""
    trainer.fit_loop._combined_loader = None


def training_batch_number(trainer: Trainer) -> int:
    """Return the index of the current batch over all epochs, which a checkpoint carries."""
    return trainer.fit_loop.epoch_loop.total_batch_idx


def steps_in_epoch(trainer: Trainer) -> int:
    """Return how many times the optimizer has stepped in this epoch."""
    optimization = trainer.fit_loop.epoch_loop.automatic_optimization
    return optimization.optim_progress.optimizer.step.current.completed


def epoch_is_over(trainer: Trainer) -> bool:
    """Whether the last batch was its epoch's last, be it by `limit_train_batches`."""
    return trainer.fit_loop.epoch_loop.batch_progress.is_last_batch


def batch_is_unfinished(trainer: Trainer) -> bool:
    """Whether a training batch has been fetched and not trained on. A resumed run repeats it."""
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    return progress.ready > progress.processed


def take_back_batch(checkpoint: Mapping[str, Any]) -> None:
    """Uncount an unfinished batch. Lightning would renumber it, or skip it as an epoch's last."""
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    progress["is_last_batch"] = False
    for counts in (progress["total"], progress["current"]):
        counts["ready"] = counts["started"] = counts["processed"]


def take_back_ends(checkpoint: Mapping[str, Any], trainer: Trainer) -> None:
    """For a run that is stopped: have a validation start anew, and a cut epoch go on.

    Lightning would do only the rest of the one, and counts the other as done at `max_steps`.
    """
    loop = checkpoint["loops"]["fit_loop"]
    if trainer.validating:
        progress = loop["epoch_loop.val_loop.batch_progress"]
        progress.update(is_last_batch=False, current=dict.fromkeys(progress["current"], 0))
    elif not epoch_is_over(trainer):
        for counts in loop["epoch_progress"].values():
            counts["processed"] = counts["completed"] = counts["started"] - 1


def forget_broken_validation(trainer: Trainer) -> None:
    """Lightning counts its batch for ever, and would repeat a validation on each later resume."""
    total: Any = trainer.fit_loop.epoch_loop.val_loop.batch_progress.total
    total.reset_on_restart()


@contextmanager
def signals_to(
    trainer: Trainer, on_sigterm: Callable[..., None], on_requeue: Callable[..., None]
) -> Iterator[None]:
    """Replace Lightning's handlers, which start collectives at whatever point a rank has reached.

    Its broadcast of rank 0's flag before each batch goes too, which waits for the device.
    """
    connector, loop = vars(trainer._signal_connector), vars(trainer.fit_loop.epoch_loop)
    connector.update(_sigterm_notifier_fn=on_sigterm, _slurm_sigusr_handler_fn=on_requeue)
    loop["_broadcast_sigterm_tensor"] = lambda: None
    try:
        yield
    finally:
        del connector["_sigterm_notifier_fn"], connector["_slurm_sigusr_handler_fn"]
        del loop["_broadcast_sigterm_tensor"]


@contextmanager
def loops_within(
    trainer: Trainer, context: Callable[[], AbstractContextManager[None]]
) -> Iterator[None]:
    """Have the run's loops run in `context`. No hook sees their exception before the launcher."""

    def run() -> Any:
        with context():
            return type(trainer)._run_stage(trainer)

    vars(trainer)["_run_stage"] = run
    try:
        yield
    finally:
        del vars(trainer)["_run_stage"]


def announce_sigterm(trainer: Trainer) -> None:
    """Set `trainer.received_sigterm`, as Lightning's handler would."""
    trainer._signal_connector.received_sigterm = True


def requeue(trainer: Trainer) -> None:
    """Save `hpc_ckpt_*` and have SLURM requeue the job, as Lightning's handler would."""
    connector: Any = trainer._signal_connector
    environment = trainer._accelerator_connector.cluster_environment
    number = getattr(environment, "requeue_signal", signal.SIGUSR1)
    type(connector)._slurm_sigusr_handler_fn(connector, number, None)


def save_last(callback: ModelCheckpoint, trainer: Trainer) -> str:
    """Save everything as the callback's last checkpoint, whatever it is set to. Return the path."""
    before = callback.save_last, callback.save_weights_only
    callback.save_last, callback.save_weights_only = True, False
    try:
        callback._save_last_checkpoint(trainer, callback._monitor_candidates(trainer))
    finally:
        callback.save_last, callback.save_weights_only = before
    return callback.last_model_path


def before_optimizer_step(trainer: Trainer, optimizer: Optimizer) -> None:
    """Run `on_before_optimizer_step` and the clipping hook, as a precision plugin would."""
    trainer.precision_plugin._after_closure(trainer.lightning_module, optimizer)


def batch_closes_step(trainer: Trainer) -> bool:
    """Whether the optimizer steps after this batch, which may also be the last of an epoch."""
    return not trainer.fit_loop._should_accumulate()


def untrack_indices(batch_sampler: Any) -> tuple[Any, list[list[int]] | None]:
    """Return the user's batch sampler, and the list from which prediction writers get indices.

    In `predict`, Lightning's wrapper fills that list with every batch, not just this replica's.
    """
    if not isinstance(batch_sampler, _IndexBatchSamplerWrapper):
        return batch_sampler, None
    batch_sampler.seen_batch_indices = []
    return batch_sampler._batch_sampler, batch_sampler.seen_batch_indices


def own_attributes() -> set[str]:
    """Return the attributes that Lightning and torch keep on a module for their own use."""
    return set(vars(LightningModule())) - {"_buffers"}


def log(module: LightningModule, name: str, value: Tensor, **options: Any) -> None:
    """`module.log`, at a third of the cost.

    Each call moves what is kept under `name` to the value's device, by a walk that copies all of
    its attributes. That is skipped if it is there already.
    """
    results: Any = module.trainer._results or {}
    kept = results.get(f"{module._current_fx_name}.{name}")
    is_there = kept is not None and kept.is_tensor and kept.value.device == value.device
    attributes = vars(kept) if is_there else {}
    attributes["to"] = lambda *_: kept
    try:
        module.log(name, value, **options)
    finally:
        del attributes["to"]


def log_for_step(module: LightningModule, values: Mapping[str, Tensor | None]) -> None:
    """Log `values` as the hook `backward`, which no user has. None withdraws the last value.

    In an epoch's first batch, a hook that logs again after another loses what it had logged. And
    loggers get a value at every step, until it is replaced.
    """
    was, module._current_fx_name = module._current_fx_name, "backward"
    results = module.trainer._results
    try:
        for name, value in values.items():
            if value is not None:
                log(module, name, value, on_step=True, on_epoch=False)
            elif results is not None and (key := f"backward.{name}") in results:
                results[key].reset()
    finally:
        module._current_fx_name = was


def log_interval(trainer: Trainer) -> int:
    """Return the argument `log_every_n_steps`, which a connector sets on the Trainer."""
    return trainer.log_every_n_steps  # type: ignore[attr-defined]


def callbacks(trainer: Trainer) -> list[Callback]:
    """Return the list of callbacks that the loops call, to which a strategy may add."""
    return trainer.callbacks  # type: ignore[attr-defined]


def is_end_of_restoring(barrier_name: str | None) -> bool:
    """Whether Lightning has just restored `ckpt_path`, or found none. No hook is called there."""
    return barrier_name == "_CheckpointConnector.resume_end"


def restore(trainer: Trainer, path: str) -> None:
    """Restore everything from `path`, as if it had been given as `ckpt_path`."""
    trainer._checkpoint_connector.restore(path)


def mend_resumed_counts(trainer: Trainer) -> None:
    """Call once the loops have their state, so that they go on as the saved run would have.

    Under `max_steps`, Lightning resumes inside an epoch that is over, and ends it after one more
    batch. And `ModelCheckpoint` would save this step again, with half of the next accumulated.
    """
    loop = trainer.fit_loop
    epochs: Any = loop.epoch_progress.current
    if epoch_is_over(trainer) and epochs.processed == epochs.started:
        loop._restarting = loop.epoch_loop.restarting = False
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint) and callback._every_n_train_steps:
            callback._last_global_step_saved = trainer.global_step


def end_restarting(trainer: Trainer) -> None:
    """For a resumed epoch that has work left. Lightning would not step its plateau schedulers."""
    trainer.fit_loop._restarting = False


def epochs_started(trainer: Trainer) -> int:
    progress: Any = trainer.fit_loop.epoch_progress.total
    return progress.started


def epoch_awaits_plateau_step(trainer: Trainer) -> bool:
    """Whether the epoch has had its last batch, and not yet its end."""
    loop = trainer.fit_loop
    is_open = epochs_started(trainer) > loop.epoch_progress.total.completed
    has_last = epoch_is_over(trainer) and not batch_is_unfinished(trainer)
    return is_open and has_last and not loop.restarting


def is_averaged_over_training(trainer: Trainer, name: str) -> bool:
    """Whether `callback_metrics` gets this epoch's value of `name` only at the epoch's end."""
    logged = (each.meta for each in trainer.fit_loop.epoch_loop._results.values())
    return any(each.on_epoch and name in (each.name, f"{each.name}_epoch") for each in logged)


def epoch_has_metric(trainer: Trainer, name: str) -> bool:
    """After an epoch's last batch: whether `callback_metrics` has this epoch's value of `name`."""
    progress: Any = trainer.fit_loop.epoch_progress.total
    is_validated = trainer.validating and not is_averaged_over_training(trainer, name)
    has_come = is_validated or progress.processed == progress.started
    return has_come and name in trainer.callback_metrics


def is_requeue_checkpoint(path: str) -> bool:
    """Whether Lightning gave this name to the save after which it has SLURM end the job."""
    return os.path.basename(path).startswith("hpc_ckpt_")


def is_mid_epoch(checkpoint: Mapping[str, Any]) -> bool:
    """Whether a checkpoint was saved with some of an epoch's batches done, and some to go."""
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
    return bool(progress and progress["current"]["ready"] and not progress["is_last_batch"])


class ModelCheckpointWithLast(ModelCheckpoint):
    """Lightning saves the last checkpoint only beside another, and finds it only by its suffix."""

    def is_due_by_steps(self, trainer: Trainer) -> bool:
        every = self._every_n_train_steps
        return every > 0 and trainer.global_step % every == 0

    def bring_last_up_to_date(self, trainer: Trainer, anew: bool = False) -> None:
        """Save it if this step is not saved yet, or in any case if `anew`."""
        if not self.save_last or (self._should_skip_saving_checkpoint(trainer) and not anew):
            return
        saved_at = self._last_global_step_saved
        was, self.save_last = self.save_last, True  # There is nothing of this step to link to.
        try:
            self._save_last_checkpoint(trainer, self._monitor_candidates(trainer))
        finally:
            self.save_last = was
        if self._defer_save_until_validation:  # Then this step is still to be ranked, and saved.
            self._last_global_step_saved = saved_at

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        folder = self._ModelCheckpoint__resolve_ckpt_dir(trainer)  # type: ignore[attr-defined]
        names = os.listdir(folder) if os.path.isdir(folder) else []
        last = re.compile(rf"(last-before-)?{re.escape(self.CHECKPOINT_NAME_LAST)}(-v\d+)?")
        bare = {os.path.join(folder, name) for name in names if last.fullmatch(name)}
        return super()._find_last_checkpoints(trainer) | bare


def seed_workers_by(loader: Any, replica: int) -> None:
    """Fabric has just had `loader` seed its workers by the global rank, if by any."""
    if getattr(loader.worker_init_fn, "func", None) is pl_worker_init_function:
        loader.worker_init_fn = partial(pl_worker_init_function, rank=replica)


@contextmanager
def as_in_fabric_backward() -> Iterator[None]:
    """Fabric refuses a backward pass through a model's outputs unless it has started it itself."""
    wrappers = lightning.fabric.wrappers
    was, wrappers._in_fabric_backward = wrappers._in_fabric_backward, True
    try:
        yield
    finally:
        wrappers._in_fabric_backward = was


ScriptLauncher = subprocess_script._SubprocessScriptLauncher


class ProcessLauncher(multiprocessing._MultiProcessingLauncher):
    """Lightning's launcher for spawn and fork, without its hand-back of rank 0's `state_dict`."""

    def on_rank_end(self, trainer: Trainer) -> None:
        """Called on every rank, after its run."""

    def _collect_rank_zero_results(self, trainer: Trainer, results: Any) -> Any:
        self.on_rank_end(trainer)
        best = getattr(trainer.checkpoint_callback, "best_model_path", None)
        extra = self.get_extra_results(trainer)
        return multiprocessing._WorkerOutput(best, None, trainer.state, results, extra)


def merge_metric_states(metric: Metric, states: Sequence[Mapping[str, Any]]) -> None:
    """Give a blank `metric` the states of several, merged as its `sync` would merge ranks'."""
    for name, reduce in metric._reductions.items():
        values: Any = [state[name] for state in states]
        if isinstance(values[0], list):
            merged: Any = [item for items in values for item in items]
        else:
            merged = reduce(torch.stack(values)) if callable(reduce) else torch.stack(values)
        setattr(metric, name, merged)
    metric._update_count = len(states)


def set_step_value(metric: Metric, value: Any) -> None:
    """Lightning logs for a step what the metric's latest call returned."""
    metric._forward_cache = value


class Method(NamedTuple):
    call: Callable[..., Any]
    is_overridden: bool


@contextmanager
def checkpoint_files_through(
    callback: ModelCheckpoint, *replacements: Callable[..., Any]
) -> Iterator[None]:
    """Replace how `callback` looks for a file, links one, removes one and gets metrics, in order.

    Each replacement gets the `Method` that it replaces, then that method's arguments. The first two
    go to the filesystem without asking the strategy or the checkpoint plugin.
    """
    names = "file_exists", "_link_checkpoint", "_remove_checkpoint", "_monitor_candidates"
    before = dict(vars(callback))
    for name, replacement in zip(names, replacements, strict=True):
        own = getattr(callback, name)
        is_stock = getattr(own, "__func__", own) is getattr(ModelCheckpoint, name)
        setattr(callback, name, partial(replacement, Method(own, not is_stock)))
    try:
        yield
    finally:
        for name in names:
            delattr(callback, name)
        vars(callback).update({name: before[name] for name in names if name in before})
