"""The megapar backend when ranks die, stall, disagree, fork or exit: an error, never a hang."""

import contextlib
import os
import signal
import stat
import statistics
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megapar import CommError
from megapar._core import comm
from tests.support.ranks import launch

SHORT = timedelta(seconds=0.3)


def error_of(function, *args, **kwargs):
    with pytest.raises(CommError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


def _disagree(case):
    """Ranks 1 to 3 form the group, so messages must use global ranks. Rank 3 is the odd one."""
    group, odd = dist.new_group([1, 2, 3]), dist.get_rank() == 3
    if dist.get_rank() == 0:
        return None
    ones = torch.ones(4)
    function, *args = {
        "kind": (dist.broadcast, ones, 1) if odd else (dist.all_reduce, ones),
        "size": (dist.all_reduce, torch.ones(100_000) if odd else ones),
        "dtype": (dist.all_reduce, ones.int() if odd else ones),
        "op": (dist.all_reduce, ones, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM),
        "root": (dist.broadcast, ones, 2 if odd else 1),
    }[case]
    message = error_of(function, *args, group=group)
    assert ones.eq(1).all()
    assert error_of(dist.barrier, group) == message
    return message


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("kind", "rank 1 called all_reduce(float32, SUM), but rank 3 called broadcast("),
        ("size", "100000"),
        ("dtype", "rank 3 called all_reduce(int32, SUM)"),
        ("op", "rank 3 called all_reduce(float32, MAX)"),
        ("root", "rank 3 called broadcast(float32, root 2)"),
    ],
)
def test_ranks_that_disagree_all_get_an_error(case, words):
    for message in launch(4, _disagree, case, backend="megapar", timeout_s=20)[1:]:
        assert words in message
        assert "rank 3" in message


def _unexpected_message(count, dtype, tag):
    if dist.get_rank() == 0:
        dist.send(torch.ones(4), 1)
        return error_of(dist.barrier)
    return error_of(dist.recv, torch.empty(count, dtype=dtype), 0, tag=tag)


@pytest.mark.parametrize("expected", [(5, torch.float32, 0), (4, torch.int32, 0), (4, None, 7)])
def test_a_message_must_be_what_its_receiver_expects(expected):
    for message in launch(2, _unexpected_message, *expected, backend="megapar", timeout_s=20):
        assert "rank 0 sent 4 elements of float32 with tag 0, but rank 1 expects" in message


def _stall():
    group = dist.new_group()
    group.set_timeout(SHORT)
    if dist.get_rank() == 1:
        dist.barrier()
    message = error_of(dist.all_reduce, torch.ones(1), group=group)
    if dist.get_rank() != 1:
        dist.barrier()
    return message


def test_a_time_out_names_the_rank_that_is_missing():
    for message in launch(3, _stall, backend="megapar", timeout_s=20):
        assert message.endswith("timed out after 0.3 s in all_reduce, waiting for rank 1.")


def _other_time_outs():
    first, second = dist.new_group(), dist.new_group()
    if dist.get_rank() == 0:
        work = dist.irecv(torch.empty(1), 1, first)
        assert "0.3 s in recv, waiting for rank 1" in error_of(work.wait, SHORT)
        work = dist.all_reduce(torch.empty(1), group=second, async_op=True)
        future = work.get_future()
        dist.destroy_process_group(second)
        with pytest.raises(RuntimeError, match="has been destroyed"):
            future.wait()
        assert "waiting for rank 1" in error_of(dist.new_group, timeout=SHORT)


def test_waits_futures_and_new_groups_give_up_too():
    launch(2, _other_time_outs, backend="megapar", timeout_s=20)


def _leave():
    if dist.get_rank() == 1:
        return dist.destroy_process_group()
    return error_of(dist.barrier)


def test_a_rank_that_destroys_the_group_is_named():
    assert "Rank 1 has left the group" in launch(2, _leave, backend="megapar", timeout_s=20)[0]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_killed_rank_is_named_though_it_is_unreaped_and_its_child_lives():
    first = comm.Communicator(0, (4, 5), None, 0.0)
    hold, release = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            second = comm.Communicator(1, (4, 5), first.address(), 0.0)
            second.run(comm.SEND, (torch.tensor([7]),), (), comm.SUM, 0, 0, 20.0)
            if os.fork() == 0:
                os.close(release)
                os.read(hold, 1)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        last_words = torch.tensor([0])
        first.run(comm.RECV, (), (last_words,), comm.SUM, 1, 0, 20.0)
        assert last_words == 7
        message = error_of(first.run, comm.BARRIER, (), (), comm.SUM, 0, 0, 20.0)
        assert message == "Rank 5 has exited or was killed, while rank 4 waits for it in barrier."
    finally:
        os.close(hold)
        os.close(release)
        os.waitpid(pid, 0)


def _interrupt():
    group = dist.new_group()
    if dist.get_rank() == 0:
        work = dist.irecv(torch.empty(1), 1, group)
        for wait in (work.wait, lambda: dist.barrier(group)):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                wait()
    dist.barrier()
    return error_of(dist.barrier, group)


def test_ctrl_c_interrupts_a_wait():
    for message in launch(2, _interrupt, backend="megapar", timeout_s=20):
        assert message == "Rank 0 was interrupted in barrier, waiting for rank 1."


def _fork():
    side, total = dist.new_group(), torch.ones(1_000_000)
    if dist.get_rank() == 1:
        dist.barrier(side)
    work = dist.all_reduce(total, async_op=True)
    if dist.get_rank() == 0:
        if (pid := os.fork()) == 0:
            status = 1
            try:
                assert "forked" in error_of(dist.barrier)
                assert "forked" in error_of(work.wait)
                dist.destroy_process_group()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(pid, 0)[1] == 0
        dist.barrier(side)
    work.wait()
    dist.all_reduce(total)
    assert total.eq(4).all()


def test_a_forked_child_cannot_use_or_harm_the_group():
    launch(2, _fork, backend="megapar", timeout_s=20)


def _segments():
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).startswith("/memfd:megapar"):
                found.append(link.stat())
    return found


def _mappings(name):
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if name in line]


def _resources():
    (segment,) = _segments()
    assert (stat.S_IMODE(segment.st_mode), segment.st_nlink) == (0o600, 0)
    dist.all_reduce(torch.ones(20_000_000), async_op=True).wait()  # More than Docker's /dev/shm.
    assert _segments()[0].st_blocks * 512 < 4 << 20
    assert segment.st_dev != os.stat("/dev/shm").st_dev
    assert _mappings("/dev/shm/") == []
    # A program that a rank starts may outlive the job, and must not keep the memory.
    listing = subprocess.check_output(["ls", "-l", "/proc/self/fd"], close_fds=False, text=True)
    assert "memfd:megapar" not in listing
    dist.destroy_process_group()
    assert not _segments()
    assert _mappings("memfd:megapar") == []


def test_the_memory_is_private_small_and_released():
    launch(2, _resources, backend="megapar", timeout_s=20)


def _idle():
    """Return the processor time that rank 0 takes while rank 1 is late, in each way of waiting."""
    began_s = time.process_time()
    for asynchronous in False, True:
        if dist.get_rank() == 1:
            time.sleep(0.5)
        if work := dist.all_reduce(torch.ones(1), async_op=asynchronous):
            if dist.get_rank() == 0:
                time.sleep(0.25)  # The background thread waits meanwhile.
            work.wait()
    return time.process_time() - began_s


def test_a_rank_that_waits_leaves_its_core_to_others():
    assert launch(2, _idle, backend="megapar", timeout_s=20)[0] < 0.1


def _crowded():
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    group, largest = dist.new_group(), torch.tensor(dist.get_rank())
    began_s = time.process_time()
    for _ in range(1000):
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    assert largest == 7
    return time.process_time() - began_s


def test_eight_ranks_on_two_cores_do_not_spend_their_time_slices_polling():
    assert max(launch(8, _crowded, backend="megapar", timeout_s=40)) < 0.5


def test_an_operation_advances_while_another_thread_sleeps_in_a_wait():
    """Unless it is woken, the sleeper notices the new work only at its next check, in 50 ms."""
    first = comm.Communicator(0, (0, 1), None, 0.0)
    second = comm.Communicator(1, (0, 1), first.address(), 0.0)
    receive = first.start(comm.RECV, (), (torch.empty(1),), comm.SUM, 1, 0)
    sleeper = threading.Thread(target=receive.wait, args=(20.0,))
    sleeper.start()
    ours, theirs, waits_s = (torch.zeros(10_000),), (torch.zeros(10_000),), []
    for _ in range(11):
        early = second.start(comm.ALL_REDUCE, theirs, theirs, comm.SUM, 0, 0)
        time.sleep(0.005)
        late = first.start(comm.ALL_REDUCE, ours, ours, comm.SUM, 0, 0)
        began_s = time.monotonic()
        early.wait(20.0)
        waits_s.append(time.monotonic() - began_s)
        if late is not None:  # Otherwise it finished as it started.
            late.wait(20.0)
    second.run(comm.SEND, (torch.ones(1),), (), comm.SUM, 0, 0, 20.0)
    sleeper.join()
    assert statistics.median(waits_s) < 0.025


PROGRAM = """
import os, sys, torch, torch.distributed as dist, megapar.distributed
rank = 0 if (child := os.fork()) else 1
dist.init_process_group("megapar", f"file://{sys.argv[1]}", rank=rank, world_size=2)
dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
dist.irecv(torch.empty(1), 1 - rank).get_future()
dist.isend(torch.ones(2), rank)
if child:
    dist.all_reduce(torch.ones(10**6), async_op=True)
    sys.exit(os.waitpid(child, 0)[1] != 0)
"""


def test_a_program_exits_cleanly_with_its_group_alive_and_work_unfinished(tmp_path):
    command = [sys.executable, "-c", PROGRAM, tmp_path / "store"]
    root = Path(__file__).parents[1]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
