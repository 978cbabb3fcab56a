"""The strategy's hooks for SIGTERM and SLURM's requeue signal: finish the step, save and exit.

Lightning's loops raise `SIGTERMException` at their next pause once `trainer.received_sigterm` is
set. Here it is set on all ranks at once, and never while gradients are being accumulated.
"""

import atexit
import logging
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.optim import Optimizer

from megapar.lightning import internals
from megapar.lightning.checkpointing.course import CourseHooks
from megapar.signals import STOPPED_STATUS, Request, Stop, insisting

_IS_STOPPED = "megapar_stopped"  # In a checkpoint's dict.

_log = logging.getLogger("megapar")


class StopHooks(CourseHooks):
    def _configure(self, given: Mapping[str, Any]) -> None:
        super()._configure(given)
        self._stop, self._has_stopped = Stop(), False

    def setup_distributed(self) -> None:
        super().setup_distributed()
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        self._stop, self._has_stopped = Stop(), False
        handlers = self._stop.handler(Request.STOP), self._stop.handler(Request.REQUEUE)
        self._attached.enter_context(internals.signals_to(trainer, *handlers))
        self._attached.enter_context(internals.loops_within(trainer, self._winding_up))

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        self._run.engine.stop = self._stop

    def on_exception(self, exception: BaseException) -> None:
        if isinstance(exception, KeyboardInterrupt):  # Lightning ignores more only in its teardown.
            atexit.register(signal.signal, signal.SIGINT, signal.SIG_IGN)
        super().on_exception(exception)

    # Where the ranks agree.

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        output = super().optimizer_step(optimizer, closure, model, **kwargs)
        if self._stop.agreed:
            internals.announce_sigterm(self._trainer)
        return output

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        if not self._is_fitting or self._is_between_steps():
            self._stop_if_asked()
        return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        self._stop_if_asked()
        return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        self._stop_if_asked()
        return super().predict_step(*args, **kwargs)

    def on_train_end(self) -> None:
        super().on_train_end()
        self._stop_if_asked()

    def _is_between_steps(self) -> bool:
        return not self._trainer.sanity_checking and internals.batch_closes_step(self._trainer)

    def _stop_if_asked(self) -> None:
        if self._stop.agree(self._run.engine.groups.host_world.highest):
            internals.announce_sigterm(self._trainer)
            raise SIGTERMException

    # What they do then.

    @contextmanager
    def _winding_up(self) -> Iterator[None]:
        """Around the loops, so that the save is part of the run, and its failure is the run's."""
        try:
            with insisting():
                yield
        except SIGTERMException as exception:
            if self._stop.agreed:
                self._has_stopped = True
                self._wind_up(self._trainer, is_requeued=self._stop.agreed == Request.REQUEUE)
                exception.code = self._exit_status()
            raise

    def _wind_up(self, trainer: Trainer, is_requeued: bool) -> None:
        outcome = "before the last batch."
        if self._is_fitting:
            outcome = f"after step {trainer.global_step}. {self._save(trainer)}"
        if self.is_global_zero:
            cause = "SLURM's requeue signal" if is_requeued else "SIGTERM"
            _log.warning("Stopped by %s %s", cause, outcome)
        for logger in trainer.loggers:
            logger.save()
        if is_requeued:
            internals.requeue(trainer)
        self.barrier()  # A launcher ends all ranks once the first has exited.

    def _save(self, trainer: Trainer) -> str:
        savers = [
            each
            for each in trainer.checkpoint_callbacks
            if isinstance(each, ModelCheckpoint) and (each.save_last or each.save_top_k)
        ]
        saver = max(savers, key=lambda each: bool(each.save_last), default=None)
        path = saver and internals.save_last(saver, trainer)
        self._io.maybe_finalize_save_checkpoint(blocking=True)
        if path is None:
            return "Nothing was saved: the Trainer has no ModelCheckpoint that saves."
        return f"The checkpoint is {path}"

    def _exit_status(self) -> int:
        """Lightning's own launcher kills its first rank if it sees another one fail."""
        is_own = isinstance(self.cluster_environment, LightningEnvironment)
        is_watched = is_own and self._start_method == "popen" and self.local_rank > 0
        return 0 if is_watched else STOPPED_STATUS

    # Its checkpoint.

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if self._has_stopped and self._is_fitting and "loops" in checkpoint:
            internals.take_back_ends(checkpoint, self._trainer)
            checkpoint = checkpoint | {_IS_STOPPED: True}
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def _is_involuntary(self, checkpoint: Mapping[str, Any]) -> bool:
        return _IS_STOPPED in checkpoint

    def _has_broken_off_validation(self) -> bool:
        is_stopped_in_one = self._has_stopped and self._trainer.validating
        return is_stopped_in_one or super()._has_broken_off_validation()

    def _is_last_act(self, filepath: Any) -> bool:
        return self._has_stopped or super()._is_last_act(filepath)

    def on_train_start(self) -> None:
        super().on_train_start()
        internals.forget_broken_validation(self._trainer)
