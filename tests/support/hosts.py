"""Several hosts on one machine, made of Linux namespaces.

Each has its own network, name, processes, /etc/hosts, /dev/shm and local disk. Other files are
shared, as on a cluster. A veth pair joins each to a switch, which leads nowhere else.

A host's first process reads a pipe from the test. So however the test ends, that process ends too,
and the kernel removes the host with all that runs on it.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.support import ranks
from tests.support.training import Layout

INTERFACE = "eth0"

_NAMESPACES = {"net": "net", "uts": "uts", "pid": "pid_for_children", "mount": "mnt"}
_UNSHARE = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc"]
_NSSWITCH = "/etc/nsswitch.conf"
_CLONE_FS, _PR_SET_PDEATHSIG = 0x200, 1


@contextlib.contextmanager
def hosts(folder, count=2):
    """Yield a `Cluster`, or skip the test where namespaces are not permitted."""
    if reason := obstacle():
        pytest.skip(f"cannot make hosts out of namespaces: {reason}")
    with contextlib.ExitStack() as stack:
        yield Cluster(Path(folder), [stack.enter_context(_holder()) for _ in range(count + 1)])


class Cluster:
    """`disk` is one path, with other contents on each host. `disks` show them from outside."""

    def __init__(self, folder, pids):
        switch, *self._pids = pids
        self._switch = ["nsenter", f"--net=/proc/{switch}/ns/net"]
        self._folder = folder
        every = range(len(self._pids))
        self.names = [f"node{host}" for host in every]
        self.addresses = [f"192.0.2.{host + 1}" for host in every]
        self.disk = folder / "local"
        self.disks = [folder / f"local-of-{name}" for name in self.names]
        for path in self.disk, *self.disks:
            path.mkdir()
        self.resolve()
        (folder / "nsswitch.conf").write_text("hosts: files\n")  # There is no name server.
        _shell(self._switch, "ip link add switch up type bridge")
        for host in every:
            self._set_up(host)

    def placing(self, where):
        """Return a `prepare` for `Job.fork`, which puts rank r on host `where[r]`."""
        return functools.partial(self._enter, tuple(where))

    def launch(self, where, function, *args, **kwargs):
        """Like `ranks.launch`, with rank r on host `where[r]`."""
        return ranks.launch(len(where), function, *args, prepare=self.placing(where), **kwargs)

    def prefix(self, host):
        """Return what runs a command on `host`, for `Job.python`."""
        return [*_nsenter(self._pids[host]), "--wd=."]

    def cut(self, host):
        """Drop every packet to and from `host`, and tell nobody."""
        _shell(self._switch, f"ip link set port{host} nomaster")

    def mend(self, host):
        _shell(self._switch, f"ip link set port{host} master switch")

    def wipe(self, host):
        for path in self.disks[host].iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def resolve(self, own=True):
        """Make each host's name mean to itself: its address (True), another one, or nothing."""
        for name in self.names:
            known = dict(zip(self.names, self.addresses, strict=True), localhost="127.0.0.1")
            if own is not True:
                known[name] = own
            lines = (f"{address} {other}\n" for other, address in known.items() if address)
            (self._folder / f"hosts-of-{name}").write_text("".join(lines))

    def _set_up(self, host):
        name, address = self.names[host], self.addresses[host]
        _shell(
            self._switch,
            f"ip link add port{host} type veth peer name {INTERFACE} netns {self._pids[host]}",
            f"ip link set port{host} master switch up",
        )
        _shell(
            self.prefix(host),
            f"echo {name} > /proc/sys/kernel/hostname",
            "mount -t tmpfs shm /dev/shm",
            f"mount --bind '{self.disks[host]}' '{self.disk}'",
            f"mount --bind '{self._folder}/hosts-of-{name}' /etc/hosts",
            f"! [ -e {_NSSWITCH} ] || mount --bind '{self._folder}/nsswitch.conf' {_NSSWITCH}",
            "ip link set lo up",
            f"ip link set {INTERFACE} address {_mac(host)} up",
            f"ip address add {address}/24 dev {INTERFACE}",
            # Or a cut would soon be noticed, by ARP requests that get no answer.
            *(
                f"ip neighbour add {other} lladdr {_mac(index)} dev {INTERFACE}"
                for index, other in enumerate(self.addresses)
            ),
        )

    def _enter(self, where, rank):
        host, folder = where[rank], os.getcwd()
        os.environ.update(
            MASTER_ADDR=self.addresses[where[0]],
            GROUP_RANK=str(host),
            LOCAL_RANK=str(where[:rank].count(host)),
            LOCAL_WORLD_SIZE=str(where.count(host)),
        )
        _call("unshare", _CLONE_FS)
        paths = [f"/proc/{self._pids[host]}/ns/{file}" for file in _NAMESPACES.values()]
        for file in [os.open(path, os.O_RDONLY) for path in paths]:
            _call("setns", file, 0)
            os.close(file)
        os.chdir(folder)
        if child := os.fork():  # Only children enter a namespace of processes.
            _stand_in_for(child)
        os.setpgid(0, 0)
        _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)


@dataclass(frozen=True)
class Spread(Layout):
    """A layout whose rank r is on the host with the r-th digit of `hosts`."""

    hosts: str = ""

    def launch(self, function, *args, **kwargs):
        where = tuple(map(int, self.hosts))
        with tempfile.TemporaryDirectory() as folder, hosts(folder, max(where) + 1) as cluster:
            return cluster.launch(where, function, self, *args, **kwargs)


def nbytes_sent_in(operation):
    """Return what this rank's host puts on the network in `operation`. All ranks must call."""
    before = _sent_nbytes()
    dist.barrier()  # No rank starts before all have looked.
    operation()
    dist.barrier()
    nbytes = _sent_nbytes() - before
    dist.barrier()
    return nbytes


def _sent_nbytes():
    rows = (row.replace(":", " ").split() for row in Path("/proc/net/dev").read_text().splitlines())
    return next(int(row[9]) for row in rows if row[0] == INTERFACE)


def _stand_in_for(child):
    """Pass signals on to `child`, and end as it does."""
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
        signal.signal(number, lambda number, _: os.kill(child, number))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status < 0:
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


@functools.cache
def obstacle():
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        return f"{missing[0]} is not installed"
    script = "ip link add type veth && ip link add type bridge && mount -t tmpfs shm /dev/shm"
    trial = subprocess.run([*_UNSHARE, "sh", "-c", script], capture_output=True, text=True)
    return (trial.stderr.strip() or "unshare failed") if trial.returncode else None


@contextlib.contextmanager
def _holder():
    """Yield a process whose namespaces are new. Their first process is its child."""
    command = [*_UNSHARE, "sh", "-c", "echo; cat; exit"]  # While it waits, a shell reaps orphans.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        process.stdout.readline()
        try:
            yield process.pid
        finally:
            # It lingers until the machine's first process reaps a killed rank, which may be never.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=0.1)
            process.kill()


def _nsenter(pid):
    return ["nsenter", *(f"--{kind}=/proc/{pid}/ns/{file}" for kind, file in _NAMESPACES.items())]


def _shell(enter, *lines):
    subprocess.run([*enter, "sh", "-ec", "\n".join(lines)], check=True)


def _mac(host):
    return f"02:00:00:00:00:{host + 1:02x}"


def _call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name} failed")
