"""One rank's part in agreeing on why a job has failed, saying so once, and ending it.

No rank is in charge, since any may be the one that is lost. Each passes on to its links:

1. A *claim*, from a rank that has an exception or has lost a link, if it beats the best so far.
2. *end*, once a process is ending for it, or a rank is still in the run after `GRACE_S`. Until
   then nothing is printed or stopped, so a program may catch an error on all ranks and go on.
3. *census*, from the rank whose claim has won, if that came from waiting for others. The answers
   go back the way that the question came.
4. *said*, once that rank has shown the cause. No other ends before, or a launcher that sees it
   end might kill the speaker.

A rank's *phase* counts up at the start and end of each run, and is odd within one.
"""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from megapar import launched
from megapar.errors import CommError
from megapar.monitor import census, whereabouts
from megapar.monitor.failure import Failure, exit_now, say, write
from megapar.monitor.links import Link, Links, Message
from megapar.monitor.whereabouts import Whereabouts

GRACE_S = 4.0  # For a rank to leave the run by itself.
_SETTLE_S = 0.2  # For rival claims to arrive.
_ANSWER_S = 1.5  # For a rank to answer, and for the speaker's exception to reach the top.
_SPEECH_S = 2 * _ANSWER_S + 1
_IDLE_TICK_S, _BUSY_TICK_S = 0.5, 0.02


class Device(Protocol):
    """A GPU waits for other ranks while its host is elsewhere."""

    def waits(self) -> str:
        """Return the operation that it has not finished, or ""."""

    def stall(self) -> str:
        """Return "has waited ..." if that is nearly as long as it may, or else ""."""


class Claim(NamedTuple):
    """The least wins: of the latest phase, a cause rather than an effect, and the earliest."""

    lateness: int  # Minus the phase.
    is_effect: bool
    at_s: float
    rank: int
    inheritance: int  # Minus the number of speakers that have exited without speaking.
    speaker: int
    host: str  # The speaker's.
    text: str
    is_by_choice: bool = False  # An exit with status 0, which fails only those who wait for it.


@dataclass
class _Ending:
    since_s: float
    heard: set[int] = field(default_factory=set)  # The neighbours that know of it.
    asked_s: float | None = None
    asker: Link | None = None
    answers: dict[int, Whereabouts] = field(default_factory=dict)
    is_said: bool = False


class Monitor:
    """Its thread and its callers take turns under one lock."""

    def __init__(self, links: Links, size: int) -> None:
        self.device: Device | None = None
        self._links, self._rank, self._size = links, links.rank, size
        self._changed = threading.Condition()
        self._phase, self._runner = 0, threading.get_ident()
        self._phases = dict.fromkeys(links.open, 0)
        self._exited: set[int] = set()  # Neighbours that left between two runs.
        self._claim: Claim | None = None
        self._claimed_s = 0.0  # When this rank first heard of that phase's failure.
        self._own: Failure | None = None
        self._ending: _Ending | None = None
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, name="megapar-monitor", daemon=True)
        self._thread.start()

    def enter(self) -> None:
        """Start a run: from now on this rank needs all others."""
        with self._changed:
            self._runner, self._own = threading.get_ident(), None
            self._advance(2 if self._is_running else 1)
            for rank in self._exited:
                self._miss(rank)

    def leave(self) -> None:
        with self._changed:
            if self._is_running:
                self._advance(1)

    def report(self, error: BaseException, waits: str = "") -> None:
        """Tell the others of an exception that may yet be caught."""
        with self._changed:
            if self._own and self._own.has_led_to(error):
                return
            if waits:
                own = Failure(error, whereabouts.of_thread(self._runner)._replace(waits=waits))
            else:
                own = Failure.of(error)
            self._own = own
            is_by_choice = isinstance(error, SystemExit) and error.code in (0, None)
            text = own.summary(self._rank)
            self._make_claim(self._rank, text, own.is_effect, self._phase, is_by_choice)

    def last_words(self, error: BaseException, show: Callable[[], object], waits: str = "") -> None:
        """Return once this rank or another has shown why the job ends."""
        with self._changed:
            self.report(error, waits)
            assert self._own is not None
            own, own.show = self._own, show
            self._end()
            while not self._may_exit():
                self._changed.wait(_BUSY_TICK_S)
            self._take_leave(own)
            self.leave()

    def close(self) -> None:
        self.leave()
        self._is_closed = True

    def forget_in_child(self) -> None:
        self._links.close()

    # News.

    def _serve(self) -> None:
        while not self._is_closed:
            is_busy = self._ending or self._is_in_failed_run()
            links = self._links.wait(_BUSY_TICK_S if is_busy else _IDLE_TICK_S)
            with self._changed:
                for link in links:
                    self._read(link)
                self._tick()
                self._changed.notify_all()
        with self._changed:
            self._links.close()

    def _read(self, link: Link) -> None:
        try:
            messages = list(self._links.receive(link))
        except OSError as error:
            self._lose(link, has_ended=isinstance(error, ConnectionError))
            return
        for message in messages:
            self._hear(link, message)

    def _hear(self, link: Link, message: Message) -> None:
        match message:
            case {"phase": phase}:
                self._phases[link.rank] = phase
            case {"claim": claim}:
                self._consider(Claim(*claim))
            case {"end": _}:
                self._end().heard.add(link.rank)
            case {"census": _} if (ending := self._end()).asked_s is None:
                ending.asked_s, ending.asker = time.monotonic(), link
                self._links.send({"answer": self._where(), "rank": self._rank}, link)
                self._links.send(message)
            case {"answer": answer, "rank": rank}:
                if asker := self._end().asker:
                    self._links.send(message, asker)
                else:
                    self._end().answers[rank] = Whereabouts(*answer)
            case {"said": _}:
                self._note_said()

    def _lose(self, link: Link, has_ended: bool) -> None:
        rank, phase = link.rank, self._phases[link.rank]
        who = f"Rank {rank} (process {link.address.pid} on {link.address.host})"
        if self._claim and self._claim.speaker == rank:
            self._inherit(self._claim)
        if phase % 2 == 0 and has_ended:
            self._exited.add(rank)
            self._miss(rank)
            return
        if has_ended:
            text = (
                f"{who} was killed or has crashed. If it printed nothing, suspect lack of memory."
            )
        else:
            text = (
                f"{who} has not answered rank {self._rank} for {self._links.patience_s:g} s: its "
                "host is down, or the network between them."
            )
        # A transport may have told this rank of the loss first, and so ended its run.
        if not (self._claim and self._claim.is_effect and -self._claim.lateness == phase):
            phase = max(phase, self._phase)
        if phase % 2 and self._make_claim(rank, text, is_effect=False, phase=phase):
            self._end()

    def _miss(self, rank: int) -> None:
        if self._is_running and self._phases[rank] < self._phase:
            text = (
                f"Rank {rank} has exited, and rank {self._rank} has started a run that needs it. "
                "Unless it was killed, have every rank make the same calls of fit, validate, test "
                "and predict."
            )
            if self._make_claim(rank, text, is_effect=False, phase=self._phase):
                self._end()

    def _make_claim(
        self, rank: int, text: str, is_effect: bool, phase: int, is_by_choice: bool = False
    ) -> bool:
        speaker = self._rank, self._links.address.host
        return self._consider(
            Claim(-phase, is_effect, time.time(), rank, 0, *speaker, text, is_by_choice)
        )

    def _inherit(self, claim: Claim) -> None:
        host, inheritance = self._links.address.host, claim.inheritance - 1
        self._consider(claim._replace(inheritance=inheritance, speaker=self._rank, host=host))

    def _consider(self, claim: Claim) -> bool:
        best = self._claim
        if (best and best <= claim) or (self._ending and self._ending.is_said):
            return False
        if best is None or best.lateness != claim.lateness:
            self._claimed_s = time.monotonic()
        self._claim = claim
        self._links.send({"claim": claim})
        return True

    def _end(self) -> _Ending:
        if self._ending is None:
            self._ending = _Ending(time.monotonic())
            self._links.send({"end": True})
        return self._ending

    def _note_said(self) -> None:
        if not (ending := self._end()).is_said:
            ending.is_said = True
            self._links.send({"said": True})

    def _advance(self, phases: int) -> None:
        self._phase += phases
        self._links.send({"phase": self._phase})

    # Time.

    def _tick(self) -> None:
        if self._is_running and not self._own and (stall := self._ask_device("stall")):
            text = f"Rank {self._rank} {stall}"
            self._own = Failure(CommError(text), self._where(), lambda: say(text))
            self._make_claim(self._rank, text, is_effect=True, phase=self._phase)
            self._end()
        is_overdue = time.monotonic() > self._claimed_s + GRACE_S
        if self._is_in_failed_run() and is_overdue:
            self._end()
        if self._own and is_overdue:
            _end_slow_workers(self._runner)
        if self._ending is None or self._claim is None:
            return
        if self._claim.speaker == self._rank and not self._ending.is_said:
            self._speak(self._claim, self._ending)
        # One that has left the run is left to its own clean-up, unless that needs other ranks.
        if is_overdue and self._may_exit() and (self._is_running or self._where_now().waits):
            self._take_leave(self._own)
            exit_now()

    def _speak(self, claim: Claim, ending: _Ending) -> None:
        now_s = time.monotonic()
        own = self._own if claim.rank == self._rank else None
        is_on_its_way_up = own and own.show is None and now_s < ending.since_s + _ANSWER_S
        if now_s < self._claimed_s + _SETTLE_S or is_on_its_way_up:
            return
        if own and own.where.waits and ending.asker is None:
            if ending.asked_s is None:
                ending.asked_s, ending.answers[self._rank] = now_s, own.where
                self._links.send({"census": True})
            if len(ending.answers) < self._size and now_s < ending.asked_s + _ANSWER_S:
                return
        if own:
            own.tell(self._rank)
        else:
            say(claim.text)
        if ending.answers:
            timed_out = any(words in claim.text.lower() for words in ("timed out", "timeout"))
            write(census.table(ending.answers, self._size, timed_out))
        self._note_said()

    def _may_exit(self) -> bool:
        assert self._ending is not None
        waited_s = time.monotonic() - self._ending.since_s
        is_known = not self._deaf() or waited_s > _ANSWER_S
        return (self._ending.is_said and is_known) or waited_s > _SPEECH_S

    def _take_leave(self, own: Failure | None) -> None:
        """Say what this rank has to add, and end the neighbours that cannot end themselves."""
        claim, ending = self._claim, self._ending
        assert claim is not None and ending is not None
        if own and not own.is_shown and (not ending.is_said or own.adds_to(claim.rank, claim.text)):
            own.tell(self._rank)
        elif not ending.is_said:
            say(claim.text)
        elif claim.host != self._links.address.host and launched.local_rank() == 0:
            # Each host may have an output of its own.
            write(f"megapar: the job has failed. Rank {claim.speaker} on {claim.host} says why.")
        for link in self._deaf():
            if link.address.processes and link.address.processes == self._links.address.processes:
                with suppress(OSError):  # Its link is open, so the id is still its own.
                    os.kill(link.address.pid, signal.SIGKILL)

    # Questions.

    @property
    def _is_running(self) -> bool:
        return self._phase % 2 == 1

    def _is_in_failed_run(self) -> bool:
        claim = self._claim
        if not self._is_running or claim is None or -claim.lateness != self._phase:
            return False
        return not claim.is_by_choice or bool(self._where_now().waits)

    def _deaf(self) -> list[Link]:
        heard = self._ending.heard if self._ending else ()
        links = self._links.open.values()
        return [link for link in links if link.rank not in heard and self._phases[link.rank] % 2]

    def _where(self) -> Whereabouts:
        return self._own.where if self._own else self._where_now()

    def _where_now(self) -> Whereabouts:
        where = whereabouts.of_thread(self._runner)
        waits = self._ask_device("waits")
        return where._replace(waits=waits) if waits else where

    def _ask_device(self, question: Literal["stall", "waits"]) -> str:
        try:
            return getattr(self.device, question)() if self.device else ""
        except Exception as error:  # The thread has other work that must go on.
            self.device = None
            write(f"megapar: rank {self._rank} no longer watches its GPU for stalls: {error!r}")
            return ""


def _end_slow_workers(thread: int) -> None:
    """A loader that is shutting down would wait 5 s for each worker that is busy."""
    loading = whereabouts.owner_of("_shutdown_workers", thread)
    for worker in getattr(loading, "_workers", ()):
        worker.terminate()
