"""What `megapar train` keeps under `--out`, and whether a command may go on from there.

A checkpoint brings back the learning rate and the place in the data, so a command that asks for
others would be ignored in silence. `run.json` has what the run began with, to refuse it instead.
"""

import json
import re
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from megapar.claims import claim
from megapar.errors import ConfigError

__all__ = ["RunFolder"]


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.checkpoints = root / "checkpoints"
        self._record = root / "run.json"
        self._held = ExitStack()

    def checkpoint(self, step: int) -> Path:
        """The path that ModelCheckpoint(filename="{step}") gives."""
        return self.checkpoints / f"step={step}.ckpt"

    def saved_steps(self) -> int:
        """Return the step of the newest checkpoint, or 0. One that has its name is complete."""
        names = (re.fullmatch(r"step=(\d+)\.ckpt", p.name) for p in self.checkpoints.glob("*"))
        return max((int(match[1]) for match in names if match), default=0)

    def is_begun(self) -> bool:
        return self._record.exists()

    def create(self) -> None:
        try:
            self.checkpoints.mkdir(parents=True, exist_ok=True)
            for folder in (self.root, self.checkpoints):
                tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise ConfigError(f"Cannot write to --out {self.root}: {error.strerror}.") from None

    def claim(self) -> None:
        """Keep other commands out until `close`. For one rank to call."""
        if (held := claim(self.root)) is None:
            raise ConfigError(
                f"--out {self.root} is in use by another `megapar train` that is still running. "
                "Stop that one, or give another --out."
            )
        self._held = held

    def close(self) -> None:
        self._held.close()

    def record(self, settings: dict[str, Any]) -> None:
        self._record.write_text(json.dumps(settings, indent=2) + "\n")

    def require_same(self, settings: dict[str, Any]) -> None:
        try:
            began = dict(json.loads(self._record.read_text()))
        except (OSError, TypeError, ValueError):
            raise ConfigError(
                f"--out {self.root} has checkpoints, but {self._record} is missing or damaged, so "
                "nothing says which run they belong to. Give another --out."
            ) from None
        changes = [
            f"{name} was {began[name]} and is now {value}"
            for name, value in json.loads(json.dumps(settings)).items()  # Tuples become lists.
            if began.get(name, value) != value
        ]
        if changes:
            more = f", and {len(changes) - 3} more settings differ" if len(changes) > 3 else ""
            raise ConfigError(
                f"--out {self.root} holds a different run: {'; '.join(changes[:3])}{more}. "
                "Repeat its settings to resume it, or give another --out."
            )
