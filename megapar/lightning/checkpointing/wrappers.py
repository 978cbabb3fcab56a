"""Plugins that wrap a `MegatronCheckpointIO`, and the callback that follows background saves."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from lightning.fabric.plugins import CheckpointIO
from lightning.pytorch import Callback, Trainer

from megapar.distributed.groups import Groups
from megapar.errors import ConfigError
from megapar.lightning.checkpointing.io import MegatronCheckpointIO

ShardedIO: TypeAlias = "MegatronCheckpointIO | WrappingIO"


class WrappingIO(CheckpointIO):
    """Hands every call to `checkpoint_io`."""

    def __init__(self, checkpoint_io: ShardedIO) -> None:
        if not isinstance(checkpoint_io, MegatronCheckpointIO | WrappingIO):
            raise ConfigError(
                f"{type(self).__name__} cannot wrap {type(checkpoint_io).__name__}, because each "
                "rank writes its own part of a checkpoint. Give it a MegatronCheckpointIO."
            )
        self._checkpoint_io: ShardedIO = checkpoint_io

    @property
    def checkpoint_io(self) -> ShardedIO:
        return self._checkpoint_io

    def connect(self, groups: Groups) -> None:
        self._checkpoint_io.connect(groups)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        self._checkpoint_io.save_checkpoint(checkpoint, path, storage_options)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        return self._checkpoint_io.load_checkpoint(path, *args, **kwargs)

    def load_content_metadata(self, path: Any) -> dict[str, Any] | None:
        return self._checkpoint_io.load_content_metadata(path)

    def remove_checkpoint(self, path: Any) -> None:
        self._checkpoint_io.remove_checkpoint(path)

    def maybe_finalize_save_checkpoint(self, blocking: bool = False) -> bool:
        return self._checkpoint_io.maybe_finalize_save_checkpoint(blocking)

    def teardown(self) -> None:
        self._checkpoint_io.teardown()

    def abandon(self) -> None:
        self._checkpoint_io.abandon()


def layers(io: object) -> Iterator[Any]:
    """Yield `io`, what it wraps, and so on."""
    yield io
    if isinstance(io, WrappingIO):
        yield from layers(io.checkpoint_io)


def saves_in_background(io: object) -> bool:
    return any(getattr(layer, "async_save", False) for layer in layers(io))


class AsyncFinalizableCheckpointIO(WrappingIO):
    """NeMo's name for a plugin that saves in the background. The queue is the wrapped one's."""

    def __init__(self, checkpoint_io: ShardedIO) -> None:
        super().__init__(checkpoint_io)
        if not saves_in_background(checkpoint_io):
            raise ConfigError(
                "AsyncFinalizableCheckpointIO wraps a plugin that saves in the background, and "
                f"this {type(checkpoint_io).__name__} has async_save=False. Pass async_save=True."
            )


class AsyncFinalizerCallback(Callback):
    """Looks in on background saves after each batch, and waits for them when training ends.

    That is when a writer's failure is raised. `MegatronStrategy` adds one if there is none.
    """

    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        io = trainer.strategy.checkpoint_io
        if not saves_in_background(io):
            raise ConfigError(
                f"AsyncFinalizerCallback has nothing to do: {type(io).__name__} does not save in "
                "the background. Remove it, or use MegatronStrategy(ckpt_async_save=True)."
            )

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._finalize(trainer, blocking=False)

    def on_train_epoch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._finalize(trainer, blocking=False)

    def on_train_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._finalize(trainer, blocking=True)

    def _finalize(self, trainer: Trainer, blocking: bool) -> None:
        io = trainer.strategy.checkpoint_io
        assert isinstance(io, MegatronCheckpointIO | WrappingIO)
        io.maybe_finalize_save_checkpoint(blocking)
