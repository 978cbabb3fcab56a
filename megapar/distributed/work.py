"""The handles that asynchronous operations return."""

import atexit
import queue
import threading
from collections.abc import Callable, Hashable, Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

__all__ = ["DONE", "Futures", "Lane", "Work"]

_GROUP_TIMEOUT = timedelta(0)  # As torch spells it.


class _Request(Protocol):
    def wait(self, timeout_s: float, /) -> None: ...
    def poll(self) -> bool: ...


class Lane:
    """A thread that runs jobs in order."""

    def __init__(self, name: str) -> None:
        self._jobs = queue.SimpleQueue[Callable[[], None] | None]()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def put(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def is_current(self) -> bool:
        return self._thread is threading.current_thread()

    def close(self) -> None:
        """End the thread, after the jobs that it has."""
        self._jobs.put(None)
        if not self.is_current():
            self._thread.join()

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # It holds tensors.


class Futures:
    """Completes one group's futures: those of a lane in order, on a thread of the lane's own.

    A lane is operations that finish in the order issued, so no future waits for an unrelated one.
    `abandon` must make every unfinished wait of the group return.
    """

    def __init__(self, abandon: Callable[[], None]) -> None:
        self._abandon = abandon
        self._lanes: dict[Hashable, Lane] = {}

    def of(self, work: dist.Work, lane: Hashable = None) -> torch.futures.Future[Any]:
        """Return a future of the work's result."""
        waited: torch.futures.Future[Any] = torch.futures.Future()

        def complete() -> None:
            try:
                work.wait()
            except Exception as error:
                waited.set_exception(error)
            else:
                waited.set_result(work.result())

        if not self._lanes:
            atexit.register(self.close)  # A thread that is inside torch at exit aborts the process.
        if lane not in self._lanes:
            self._lanes[lane] = Lane("megapar-futures")
        if lane is None and self._lanes[lane].is_current():
            complete()  # A callback is asking, and may go on to wait, as PowerSGD's do.
        else:
            self._lanes[lane].put(complete)
        # To C++ callers such as DDP, an exception is only an error once a callback has raised it.
        return waited.then(lambda future: future.wait())

    def close(self) -> None:
        """Abandon the group's operations and end the threads."""
        self._abandon()
        atexit.unregister(self.close)
        lanes, self._lanes = self._lanes, {}
        for lane in lanes.values():
            lane.close()


class Work(dist.Work):
    """Some requests. `copies` are (target, source) pairs to copy once they have all finished."""

    def __init__(
        self,
        requests: Sequence[_Request],
        outputs: Sequence[Tensor],
        copies: Sequence[tuple[Tensor, Tensor]],
        timeout_s: float,
        futures: Futures | None,
        lane: Hashable = None,
    ) -> None:
        super().__init__()
        self._requests = requests
        self._outputs = outputs
        self._copies = copies
        self._copying = threading.Lock()  # A future's thread may be waiting too.
        self._timeout_s = timeout_s
        self._futures, self._lane = futures, lane

    @classmethod
    def of_all(cls, works: Sequence["Work"], timeout_s: float, futures: Futures) -> "Work":
        """Return one work that takes the place of several."""
        requests = [request for work in works for request in work._requests]
        outputs = [output for work in works for output in work._outputs]
        copies = [copy for work in works for copy in work._copies]
        return cls(requests, outputs, copies, timeout_s, futures)

    def wait(self, timeout: timedelta | None = _GROUP_TIMEOUT) -> bool:
        for request in self._requests:
            request.wait(timeout.total_seconds() if timeout else self._timeout_s)
        if self._copies:
            with self._copying:
                for target, source in self._copies:
                    target.data.copy_(source)
                self._copies = ()
        self._requests = ()
        return True

    def is_completed(self) -> bool:
        return all(request.poll() for request in self._requests) and self.wait()

    def result(self) -> list[Tensor]:
        return list(self._outputs)

    def get_future(self) -> torch.futures.Future[Any]:
        if self._futures is not None:
            return self._futures.of(self, self._lane)
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(self.result())
        return future


# What a blocking call returns, and a send that finishes as it starts. Making a Work takes longer.
DONE = Work((), (), (), 0.0, None)
