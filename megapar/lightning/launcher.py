"""Lightning's launchers, with each run under the monitor.

A launcher sees an exception before any callback does, and a callback may wait for other ranks.
"""

import os
import signal
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.multiprocessing import ProcessExitedException

from megapar import monitor
from megapar.errors import ConfigError
from megapar.lightning import internals
from megapar.signals import STOPPED_STATUS, handled


class Watching(internals.ScriptLauncher):
    """For ranks that this process starts by running its script again, or that have been started."""

    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return super().launch(partial(_watched, function), *args, **kwargs)
        except Exception:
            if not torch.distributed.is_initialized():  # They would wait to meet this one.
                self.kill(signal.SIGKILL)
            raise


class HandingBack(internals.ProcessLauncher):
    """For `start_method` "spawn", "fork" and "forkserver".

    After `fit`, the parent's module is whole, and has the trained weights. Lightning's own gives it
    rank 0's `state_dict`, which is a share of them at best.
    """

    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with tempfile.TemporaryDirectory(prefix="megapar-") as folder:
            self._weights_path = os.path.join(folder, "weights.pt")
            try:
                with handled(signal.SIGTERM, self._pass_on):
                    return super().launch(partial(self._in_rank, function), *args, **kwargs)
            except ProcessExitedException as ending:
                if ending.exit_code != STOPPED_STATUS:
                    raise
                raise SystemExit(STOPPED_STATUS) from None

    def _pass_on(self, number: int, _: object) -> None:
        self.kill(number)

    def _in_rank(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if signal.getsignal(signal.SIGTERM) == self._pass_on:  # After a fork.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        return _watched(function, *args, **kwargs)

    def on_rank_end(self, trainer: Trainer) -> None:
        if trainer.state.fn == "fit":
            strategy: Any = trainer.strategy
            weights = strategy.full_state_dict()
            if trainer.is_global_zero:
                torch.save(weights, self._weights_path)

    def update_main_process_results(self, trainer: Trainer, extra: dict[str, Any]) -> None:
        super().update_main_process_results(trainer, extra)
        if not os.path.exists(self._weights_path):
            return
        # Our own file, in a folder that only this user can write to. Extra state is any object.
        weights = torch.load(self._weights_path, weights_only=False, mmap=True)
        module = trainer.lightning_module
        if weights.keys() - module.state_dict().keys():
            module.configure_model()  # So far it has run only on the ranks.
        if lacking := module.load_state_dict(weights, strict=False).unexpected_keys:
            raise ConfigError(
                f"The ranks trained {lacking[0]!r}, which the module in this process does not "
                "have, so it cannot take the weights. Build the model in __init__ or "
                "configure_model, or leave start_method out."
            )


def _watched(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with monitor.watched():
        return function(*args, **kwargs)
