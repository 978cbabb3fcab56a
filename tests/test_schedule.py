import itertools
import pickle
from collections import deque

import pytest

from megapar import ConfigError, Schedule
from megapar._core import schedule as core
from megapar._core.schedule import (
    BACKWARD,
    FORWARD,
    RECV_BACKWARD,
    RECV_FORWARD,
    SEND_BACKWARD,
    SEND_FORWARD,
)
from tests.support.shared import vectors

SIZES = [*itertools.product(range(1, 10), range(21)), (16, 5), (32, 33), (17, 100)]
RECEIVE_OF = {SEND_FORWARD: RECV_FORWARD, SEND_BACKWARD: RECV_BACKWARD}


def lists_of(schedule):
    return [schedule._actions(rank).tolist() for rank in range(schedule.ranks)]


def stuck_ranks(lists):
    """Run the lists with transfers that block until both halves are at the front of their lists."""
    queues = [deque(actions) for actions in lists]
    progressed = True
    while progressed:
        progressed = False
        for rank, queue in enumerate(queues):
            while queue:
                kind, chunk, microbatch, peer = queue[0]
                if kind not in (FORWARD, BACKWARD):
                    other_half = [RECEIVE_OF.get(kind), chunk, microbatch, rank]
                    if not queues[peer] or queues[peer][0] != other_half:
                        break
                    queues[peer].popleft()
                queue.popleft()
                progressed = True
    return [rank for rank, queue in enumerate(queues) if queue]


def test_order_equals_megatrons():
    cases = [case for case in vectors("schedules.json") if case["args"]["vpp"] == 1]
    assert cases
    for case in cases:
        schedule = Schedule("1f1b", case["args"]["pp"], case["args"]["microbatches"])
        assert [schedule.order(rank) for rank in range(schedule.ranks)] == case["order"]


def test_order_of_a_small_pipeline():
    schedule = Schedule("1f1b", ranks=2, microbatches=3)
    assert schedule.order(0) == ["F0.0", "F0.1", "B0.0", "F0.2", "B0.1", "B0.2"]
    assert schedule.order(1) == ["F0.0", "B0.0", "F0.1", "B0.1", "F0.2", "B0.2"]
    assert Schedule("forward-only", 2, 2).order(1) == ["F0.0", "F0.1"]
    assert [schedule.stage(rank, 0) for rank in range(2)] == [0, 1]


@pytest.mark.parametrize("name", core.names())
def test_blocking_transfers_never_deadlock(name):
    for ranks, microbatches in SIZES:
        assert stuck_ranks(lists_of(Schedule(name, ranks, microbatches))) == []


def test_the_simulation_sees_the_deadlock_of_sending_a_gradient_first():
    lists = lists_of(Schedule("1f1b", 2, 2))
    i = lists[1].index([SEND_BACKWARD, 0, 0, 0])
    lists[1][i - 1], lists[1][i] = lists[1][i], lists[1][i - 1]
    assert stuck_ranks(lists) == [0, 1]


@pytest.mark.parametrize("name", core.names())
def test_each_microbatch_takes_its_path_once_and_in_order(name):
    for ranks, microbatches in SIZES:
        for rank, actions in enumerate(lists_of(Schedule(name, ranks, microbatches))):
            before = [rank - 1] if rank > 0 else []
            after = [rank + 1] if rank < ranks - 1 else []
            steps = [(RECV_FORWARD, before), (FORWARD, [-1]), (SEND_FORWARD, after)]
            if name != "forward-only":
                steps += [(RECV_BACKWARD, after), (BACKWARD, [-1]), (SEND_BACKWARD, before)]
            path = [(kind, 0, peer) for kind, peers in steps for peer in peers]
            taken = [[] for _ in range(microbatches)]
            for kind, chunk, microbatch, peer in actions:
                taken[microbatch].append((kind, chunk, peer))
            assert taken == [path] * microbatches


def test_1f1b_holds_one_microbatch_for_each_stage_from_here_on():
    for ranks, microbatches in SIZES:
        for rank, actions in enumerate(lists_of(Schedule("1f1b", ranks, microbatches))):
            changes = [{FORWARD: 1, BACKWARD: -1}.get(kind, 0) for kind, *_ in actions]
            assert max(itertools.accumulate(changes, initial=0)) == min(ranks - rank, microbatches)


def test_one_rank_of_a_huge_pipeline_needs_no_others():
    assert Schedule("1f1b", 2**30, 2).order(5) == ["F0.0", "F0.1", "B0.0", "B0.1"]


def recorders(calls):
    return [lambda *args, kind=kind: calls.append([kind, *args]) for kind in range(6)]


def test_run_calls_the_handler_of_each_action():
    schedule, calls = Schedule("1f1b", 3, 5), []
    schedule._run(1, recorders(calls))
    assert calls == schedule._actions(1).tolist()
    assert len(calls) == 30


def test_a_handlers_exception_stops_the_run():
    def fail(chunk, microbatch, peer):
        raise KeyError(microbatch)

    calls = []
    handlers = recorders(calls)
    handlers[BACKWARD] = fail
    with pytest.raises(KeyError, match="0"):
        Schedule("1f1b", 1, 3)._run(0, handlers)
    assert calls == [[FORWARD, 0, 0, -1]]


def test_a_run_that_could_not_finish_does_not_start():
    calls = []
    for handlers in recorders(calls)[:5], [*recorders(calls)[:5], None], None:
        with pytest.raises(TypeError):
            Schedule("1f1b", 2, 2)._run(0, handlers)
    for kind in -1, 6:
        with pytest.raises(ConfigError, match="unknown kind"):
            core.run([[FORWARD, 0, 0, -1], [kind, 0, 0, -1]], recorders(calls))
    assert calls == []


def test_it_survives_pickling():
    assert pickle.loads(pickle.dumps(Schedule("1f1b", 2, 3))) == Schedule("1f1b", 2, 3)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("1F1B", 2, 2), "Did you mean '1f1b'"),
        (("spiral", 2, 2), "no schedule 'spiral'.*'forward-only'"),
        ((None, 2, 2), "no schedule None"),
        (("1f1b", 0, 2), "ranks=0 must be from 1"),
        (("1f1b", 2, -1), "microbatches=-1 must be from 0"),
        (("1f1b", 2, 2**40), "microbatches=.* must be from 0"),
        (("1f1b", 2, 2.5), "microbatches=2.5 must be an int"),
        (("1f1b", 2, 2, 2), "chunks=2 must be 1, because"),
        (("1f1b", 2, 2, 1, 2), "group_size=2 must be None, because"),
    ],
)
def test_bad_arguments_are_explained(args, message):
    with pytest.raises(ConfigError, match=message):
        Schedule(*args)


def test_ranks_and_chunks_outside_the_pipeline_are_refused():
    schedule = Schedule("1f1b", 2, 2)
    for rank in -1, 2:
        with pytest.raises(ConfigError, match=f"rank={rank} must be from 0 to 1"):
            schedule.order(rank)
    with pytest.raises(ConfigError, match="chunk=1"):
        schedule.stage(0, 1)
