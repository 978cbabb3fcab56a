"""What this job has saved, written down where it outlasts a restart and no other job finds it.

Each torchrun agent makes a folder of its own for its ranks' error files, and keeps it from attempt
to attempt. A job's id may be used again, and its restart count stays 0 when hosts come and go, so
neither tells a restart from a new job.
"""

import json
import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

# Only saves that were under way can be newer than a fit's newest whole one.
_RECENT = 16


class Fit(NamedTuple):
    attempt: str  # A token of the process that was rank 0.
    number: int  # How many that had begun before.
    module: str  # Its class.
    setting: str  # Tells it from the script's other fits, if anything does.


class Save(NamedTuple):
    """One that has begun. It was committed if the checkpoint at `path` has its `stamp`."""

    fit: Fit
    path: str
    stamp: str
    at_s: float
    step: int
    folders: tuple[str | None, ...]  # Those of the checkpoint callbacks.
    replicas: int
    global_batch: int | None


class Past(NamedTuple):
    begun: frozenset[Fit] = frozenset()
    ended: frozenset[Fit] = frozenset()
    saves: frozenset[Save] = frozenset()

    @classmethod
    def merged(cls, pasts: Iterable["Past"]) -> Self:
        return cls(*(frozenset().union(*parts) for parts in zip(*pasts, strict=True)))

    def saves_of(self, fit: Fit) -> list[Save]:
        """Return what is surely this fit's from earlier attempts, the newest first.

        A restarted script may skip the fits that it sees have ended, so a number tells nothing
        once there is more than one.
        """
        saves = [save for save in self.saves if save.fit.attempt != fit.attempt]
        saves = [save for save in saves if save.fit.module == fit.module]
        if self.ended or any(each.number for each in (fit, *self.begun)):
            twins = [each.attempt for each in self.begun | {fit} if each.setting == fit.setting]
            is_unique = len(twins) == len(set(twins))
            saves = [save for save in saves if is_unique and save.fit.setting == fit.setting]
        return sorted(saves, key=lambda save: (-save.step, -save.at_s))


class Journal:
    """For one rank of each agent."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "megapar-journal.jsonl"

    @classmethod
    def of_agent(cls) -> Self | None:
        """Return None unless torchrun started this process, and has a folder."""
        file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # attempt_0/1/error.json
        attempt = file.parent.parent
        return cls(attempt.parent) if attempt.name.startswith("attempt_") else None

    def add(self, **entries: Iterable[Fit | Save]) -> None:
        """Take entries under the names of `Past`. A full disk must not cost a checkpoint."""
        lines = (f"\n{json.dumps([kind, each])}" for kind in entries for each in entries[kind])
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)  # /tmp is swept in a long job.
            with self._path.open("a") as file:
                file.writelines(lines)
        except OSError as error:
            warnings.warn(f"A restart may not find this job's checkpoints: {error}", stacklevel=1)

    def read(self) -> Past:
        fits: dict[str, set[Fit]] = {"begun": set(), "ended": set()}
        saves: dict[str, list[Save]] = {}
        for line in self._path.read_text().splitlines() if self._path.is_file() else ():
            with suppress(ValueError):  # Its writer was killed.
                kind, entry = json.loads(line)
                if kind in fits:
                    fits[kind].add(Fit(*entry))
                else:
                    save = Save(*entry)
                    save = save._replace(fit=Fit(*save.fit), folders=tuple(save.folders))
                    saves.setdefault(save.fit.setting, []).append(save)
        recent = frozenset(save for own in saves.values() for save in own[-_RECENT:])
        return Past(frozenset(fits["begun"]), frozenset(fits["ended"]), recent)
