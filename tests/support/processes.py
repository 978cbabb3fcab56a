"""Jobs seen from outside, as by their user: what they print, how they end and what they leave."""

import atexit
import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

from tests.support import ranks

ROOT = Path(__file__).parents[2]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]


class Job:
    """Processes that share a folder and one output. Leaving the `with` kills what is left."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.pids = []
        self._polls = []
        self._mark = uuid.uuid4().hex
        self._output = self.folder / f"output-{self._mark[:8]}"
        self._output.touch()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for pid in self.running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def fork(self, world_size, function, *args, prepare=None):
        """Start ranks that end as a script does, with no launcher to end them.

        Each has torchrun's variables, and first calls the module-level `prepare(rank)`.
        """
        port = ranks.free_port()
        for rank in range(world_size):
            setting = (rank, world_size, port, self.folder, self._output, prepare)
            process = ranks.context.Process(target=_as_a_script, args=(setting, function, args))
            process.start()
            self.pids.append(process.pid)
            self._polls.append(lambda process=process: process.exitcode)
        return self

    def python(self, *arguments, env=None, prefix=()):
        """Start Python in a process group of its own, as a shell does."""
        with open(self._output, "a") as output:
            process = subprocess.Popen(
                [*prefix, sys.executable, *map(str, arguments)],
                cwd=self.folder,
                env=os.environ | {"PYTHONPATH": str(ROOT), "JOB_MARK": self._mark} | (env or {}),
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.pids.append(process.pid)
        self._polls.append(process.poll)
        return self

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    def until(self, condition, timeout_s=120):
        deadline = time.monotonic() + timeout_s
        while not condition():
            assert time.monotonic() < deadline, f"{self.running()} still run:\n{self.output}"
            time.sleep(0.02)

    def until_printed(self, text, times=1):
        self.until(lambda: self.output.count(text) >= times or not self.running())
        assert self.output.count(text) >= times, self.output

    def end(self, timeout_s=180):
        """Return the exit statuses, once these processes and all that they started have ended."""
        self.until(lambda: None not in self._statuses() and not self.running(), timeout_s)
        return self._statuses()

    def running(self):
        """Return the job's processes: those of its sessions, and those that inherited its mark."""
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                state, _, _, session, *_ = (folder / "stat").read_text().rpartition(")")[2].split()
                ours = int(session) in self.pids or int(folder.name) in self.pids
                if state != "Z" and (
                    ours or self._mark.encode() in (folder / "environ").read_bytes()
                ):
                    found.append(int(folder.name))
        return found

    def _statuses(self):
        return [poll() for poll in self._polls]


def _as_a_script(setting, function, args):
    rank, world_size, port, folder, output, prepare = setting
    os.setsid()
    os.chdir(folder)
    file = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    ranks.become(rank, world_size, port)
    status = 0
    try:
        if prepare:
            prepare(rank)
        function(*args)
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    # What the interpreter does at its end, and multiprocessing leaves out.
    threading._shutdown()
    atexit._run_exitfuncs()
    for child in multiprocessing.active_children():
        child.terminate()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
