"""The monitor's parts, at sizes and on devices that the tests of real faults do not reach."""

import ipaddress
import json
import socket
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from megapar.distributed import recorder
from megapar.monitor import census
from megapar.monitor.links import Links, neighbours
from megapar.monitor.whereabouts import Whereabouts
from tests.support.processes import Job
from tests.support.ranks import launch


@pytest.mark.parametrize("size", [2, 3, 6, 64, 1000])
def test_news_goes_around_any_lost_rank_in_few_hops(size):
    linked = {rank: set(neighbours(rank, size)) for rank in range(size)}
    assert all(rank in linked[peer] and rank != peer for rank in linked for peer in linked[rank])
    assert len(linked[0]) <= 2 * size.bit_length()
    reached = {1}
    for _ in range(size.bit_length()):
        reached = reached.union(*(linked[rank] for rank in reached)) - {0}
    assert len(reached) == size - 1


def test_the_table_of_a_large_job_is_short_and_starts_with_the_stuck_rank():
    answers = {rank: Whereabouts("recv", f"action F{rank % 64}", "") for rank in range(16384)}
    answers[9001] = Whereabouts("", "data.py:3 (read)", "  the stack")
    del answers[77]
    lines = census.table(answers, 16384, timed_out=True).splitlines()
    assert lines[0] == "Stuck, and waiting for no other rank: ranks 77, 9001."
    assert lines[2].startswith("  rank 77: no answer")
    assert lines[3] == "  rank 9001: data.py:3 (read)"
    assert lines[-1] == "the stack"
    assert len(lines) < 40 and max(map(len, lines)) < 200


def test_a_caller_without_the_token_gets_no_link():
    first, second = (Links(rank, "127.0.0.1", 60) for rank in range(2))
    with socket.create_connection(("127.0.0.1", first.address.port)) as stranger:
        stranger.sendall(b"0" * 39 + b"1")
        assert second.connect({0: first.address}) == []
        first.accept({1: second.address})
        assert stranger.recv(1) == b""
    second.send({"phase": 1})
    [link] = first.wait(5)
    assert list(first.receive(link)) == [{"phase": 1}]
    first.close()
    assert "rank 0 at 127.0.0.1" in second.connect({0: first.address})[0]
    second.close()


def test_only_a_job_on_several_hosts_listens_beyond_this_one():
    def address(**arguments):
        links = Links(0, "localhost", 60, **arguments)
        try:
            return ipaddress.ip_address(links._listener.getsockname()[0])
        finally:
            links.close()

    assert address().is_loopback and address(spans_hosts=True).is_unspecified


def unfinished_operation():
    """torch records gloo's operations as it does NCCL's."""
    group = dist.new_group([0, 1], group_desc="tp")
    dump = torch._C._distributed_c10d._dump_fr_trace_json
    watching = recorder.Recorder(dump, lambda: True, timedelta(seconds=0.4))
    if dist.get_rank() == 1:
        time.sleep(1.5)
    work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
    complaints = [watching.stall()]
    while not work.is_completed() and not complaints[-1]:
        complaints.append(watching.stall())
        time.sleep(0.01)
    work.wait()
    return complaints[0], complaints[-1]


def test_a_stall_is_read_from_torchs_flight_recorder():
    first, last = launch(2, unfinished_operation, backend="gloo")[0]
    assert first == ""
    assert "in all_reduce on group tp, on its GPU, which is nearly timeout=0.4 s" in last


@pytest.mark.parametrize(
    ("moves", "behind", "is_busy"), [(1, 1, True), (0, 0, True), (0, 1, False), (0, 1, True)]
)
def test_only_a_busy_gpu_that_finishes_nothing_has_stalled(monkeypatch, moves, behind, is_busy):
    now = 0
    monkeypatch.setattr(recorder.time, "monotonic", lambda: now)

    def dump(*_):
        done = now * moves
        counts = {"last_completed_collective": done, "last_enqueued_collective": done + behind}
        return json.dumps({"pg_status": {"0": counts}})

    watching, stalled = recorder.Recorder(dump, lambda: is_busy, timedelta(minutes=30)), []
    for now in range(1800):
        stalled += [now] * bool(watching.stall())
    monkeypatch.undo()
    assert bool(stalled) == (not moves and behind and is_busy)
    assert all(second >= 1770 for second in stalled)


class Waiting:
    """A GPU whose host is blocked in a call that knows of no other rank."""

    def waits(self):
        return "all_reduce on group tp, on its GPU"

    def stall(self):
        return f"has waited 9 s in {self.waits()}, which is nearly timeout=10 s."


def stalling():
    import megapar

    rank = megapar.Parallel().rank
    dist.barrier()
    megapar.monitor.monitor.GRACE_S = 0.5
    megapar.monitor.enter(None if rank == 5 else Waiting())
    time.sleep(600)


def test_a_stalled_gpu_ends_the_job_and_names_the_rank_that_it_waits_for(tmp_path):
    with Job(tmp_path).fork(7, stalling) as job:  # Not all of seven ranks are neighbours.
        assert job.end(30) == [1] * 7
    assert job.output.count("megapar: error") == 1
    assert "Stuck, and waiting for no other rank: rank 5." in job.output
    assert "ranks 0-4, 6: waits in all_reduce on group tp, on its GPU" in job.output


class Lost:
    def waits(self):
        raise RuntimeError("the device is gone")

    stall = waits


def outliving_the_device():
    import megapar

    rank = megapar.Parallel().rank
    megapar.monitor.enter(Lost())
    time.sleep(1.5)
    dist.barrier()
    if rank == 1:
        raise ValueError("a later fault")
    time.sleep(600)


def test_a_gpu_that_cannot_be_asked_leaves_the_monitor_working(tmp_path):
    with Job(tmp_path).fork(2, outliving_the_device) as job:
        assert job.end(30) == [1, 1]
    assert job.output.count("no longer watches its GPU for stalls: RuntimeError") == 2
    assert job.output.count("ValueError: a later fault") == 1
