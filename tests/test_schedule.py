"""The generators, their lists of actions, and the loop that runs those."""

import itertools
import pickle
import random
from collections import deque

import pytest

from megapar import ConfigError, Costs, Schedule
from megapar._core import schedule as core
from megapar._core.schedule import (
    BACKWARD,
    FORWARD,
    RECV_BACKWARD,
    RECV_FORWARD,
    SEND_BACKWARD,
    SEND_FORWARD,
    WEIGHT,
)
from tests.support.shared import vectors

NAMES = ["gpipe", "1f1b", "interleaved", "zero-bubble", "zbv", "dualpipev", "forward-only"]
RECEIVE_OF = {SEND_FORWARD: RECV_FORWARD, SEND_BACKWARD: RECV_BACKWARD}


def random_schedules(name, count):
    rng = random.Random(name)
    for _ in range(count):
        ranks = rng.choice([1, 2, 2, 3, 4, 5, 6, 7, 8, 13])
        microbatches, options = rng.randint(0, 3 * ranks + 2), {}
        if name in ("interleaved", "zero-bubble"):
            group_size = rng.choice([None, rng.randint(1, 2 * ranks + 1)])
            options = {"chunks": rng.randint(1, 4), "group_size": group_size}
        elif name in ("gpipe", "forward-only"):
            options = rng.choice([{"chunks": rng.randint(1, 4)}, {"placement": "v"}])
        yield Schedule(name, ranks, microbatches, **options)


def orders_of(schedule):
    return [schedule.order(rank) for rank in range(schedule.ranks)]


def lists_of(schedule):
    return [schedule._actions(rank).tolist() for rank in range(schedule.ranks)]


def play(schedule, lists):
    """Run the lists as a transport without tags would, each transfer blocking until its other half
    is next on the peer. A value is the path it has taken; return each microbatch's last."""
    stages = schedule.ranks * schedule.chunks
    queues, held = [deque(actions) for actions in lists], [{} for _ in lists]
    fed = {microbatch: (microbatch,) for microbatch in range(schedule.microbatches)}
    weights, progressed = [], True
    while progressed:
        progressed = False
        for rank, queue in enumerate(queues):
            while queue:
                kind, chunk, microbatch, peer = queue[0]
                stage, here = schedule.stage(rank, chunk), held[rank]
                if kind == FORWARD:
                    path = here.pop(("F", stage - 1, microbatch)) if stage else fed.pop(microbatch)
                    here["F", stage, microbatch] = (*path, stage)
                elif kind == BACKWARD:
                    source = ("B", stage + 1) if stage + 1 < stages else ("F", stage)
                    here["B", stage, microbatch] = (*here.pop((*source, microbatch)), stage)
                    weights += [(stage, microbatch)] * schedule.splits_backward
                elif kind == WEIGHT:
                    weights.remove((stage, microbatch))
                elif queues[peer] and queues[peer][0][::3] == [RECEIVE_OF.get(kind), rank]:
                    _, its_chunk, its_microbatch, _ = queues[peer].popleft()
                    letter, back = ("F", -1) if kind == SEND_FORWARD else ("B", 1)
                    key = letter, schedule.stage(peer, its_chunk) + back, its_microbatch
                    held[peer][key] = here.pop((letter, stage, microbatch))
                else:
                    break
                queue.popleft()
                progressed = True
    assert not any(queues), "deadlock"
    assert not weights
    return sorted((key[2], path) for here in held for key, path in here.items())


def assert_runs(schedule):
    path = list(range(schedule.ranks * schedule.chunks))
    if any(entry.startswith("B") for entry in schedule.order(0)):
        path += path[::-1]
    expected = [(i, (i, *path)) for i in range(schedule.microbatches)]
    assert play(schedule, lists_of(schedule)) == expected, schedule


def test_orders_equal_megatrons_and_what_it_refuses_runs_too():
    cases = vectors("schedules.json")
    for case in cases:
        ranks, microbatches, chunks, group_size = case["args"].values()
        name = "1f1b" if chunks == 1 else "interleaved"
        schedule = Schedule(name, ranks, microbatches, chunks, group_size)
        if case.get("error"):
            assert_runs(schedule)
        else:
            assert orders_of(schedule) == case["order"]
    assert len(cases) > 100


@pytest.mark.parametrize(("ranks", "microbatches"), [(1, 3), (2, 4), (3, 7), (4, 8), (5, 16)])
@pytest.mark.parametrize("name", ["zbv", "dualpipev"])
def test_the_v_schedules_equal_torchs(name, ranks, microbatches):
    from types import SimpleNamespace

    from torch.distributed.pipelining import ScheduleDualPipeV, ScheduleZBVZeroBubble

    peer = ScheduleZBVZeroBubble if name == "zbv" else ScheduleDualPipeV
    sizes = SimpleNamespace(pp_group_size=ranks, num_stages=2 * ranks, _n_microbatches=microbatches)
    letters = {"F": "F", "I": "B", "W": "W", "B": "BW"}
    for rank, order in enumerate(orders_of(Schedule(name, ranks, microbatches))):
        steps = filter(None, peer._calculate_single_rank_operations(sizes, rank))
        assert order == [
            f"{letter}{action.stage_index // ranks}.{action.microbatch_index}"
            for step in steps
            for action in step.sub_actions or [step]
            for letter in letters[action.computation_type.value]
        ]


def test_orders_of_a_small_pipeline():
    def text(*args, **options):
        return [" ".join(order) for order in orders_of(Schedule(*args, **options))]

    assert text("1f1b", 2, 3) == ["F0.0 F0.1 B0.0 F0.2 B0.1 B0.2", "F0.0 B0.0 F0.1 B0.1 F0.2 B0.2"]
    assert text("interleaved", 4, 6) == text("1f1b", 4, 6)
    assert text("gpipe", 2, 2) == ["F0.0 F0.1 B0.0 B0.1"] * 2
    assert text("zero-bubble", 2, 2)[1] == "F0.0 B0.0 F0.1 B0.1 W0.0 W0.1"
    assert text("forward-only", 2, 3, 2) == ["F0.0 F0.1 F1.0 F1.1 F0.2 F1.2"] * 2
    assert text("forward-only", 2, 2, placement="v")[1] == "F0.0 F1.0 F0.1 F1.1"


def test_stages_lie_in_a_loop_or_a_v():
    def stages(schedule):
        return [[schedule.stage(rank, chunk) for chunk in range(2)] for rank in range(3)]

    assert stages(Schedule("interleaved", 3, 3, 2)) == [[0, 3], [1, 4], [2, 5]]
    for schedule in Schedule("zbv", 3, 3), Schedule("gpipe", 3, 3, placement="v"):
        assert (schedule.chunks, schedule.placement) == (2, "v")
        assert stages(schedule) == [[0, 5], [1, 4], [2, 3]]


@pytest.mark.parametrize("name", NAMES)
def test_every_microbatch_takes_its_path_even_if_all_transfers_block(name):
    for schedule in random_schedules(name, 100):
        assert schedule.splits_backward == (name in ("zero-bubble", "zbv", "dualpipev"))
        assert_runs(schedule)


def test_playing_sees_the_deadlock_of_two_ranks_that_both_send_first():
    schedule = Schedule("1f1b", 2, 2)
    lists = lists_of(schedule)
    lists[1].remove([RECV_FORWARD, 0, 1, 0])
    lists[1].insert(lists[1].index([FORWARD, 0, 1, -1]), [RECV_FORWARD, 0, 1, 0])
    with pytest.raises(AssertionError, match="deadlock"):
        play(schedule, lists)


@pytest.mark.parametrize("name", NAMES)
def test_a_send_follows_its_pass_and_its_receive_is_posted_by_then(name):
    for schedule in random_schedules(name, 20):
        lists, passes = lists_of(schedule), schedule.simulate(schedule._costs).passes
        sent, posted = {}, {}
        for rank, actions in enumerate(lists):
            ends, now = iter(passes["end"][passes["rank"] == rank]), 0
            for i, (kind, chunk, microbatch, peer) in enumerate(actions):
                if peer < 0:
                    now = next(ends)
                elif kind in RECEIVE_OF:
                    assert actions[i - 1][1:] == [chunk, microbatch, -1]
                    sent.setdefault((rank, peer), []).append(now)
                else:
                    posted.setdefault((peer, rank), []).append(now)
        for link, times in sent.items():
            assert all(a <= b for a, b in zip(posted[link], times, strict=True))


def makespan_on_one_stream(schedule, costs):
    """As under NCCL: a transfer starts once both ends have posted it and finished those before."""
    queues = [deque(actions) for actions in lists_of(schedule)]
    clocks, streams, arrivals = [0] * schedule.ranks, [0] * schedule.ranks, {}
    backward = costs.b if schedule.splits_backward else costs.b + costs.w
    times = {FORWARD: costs.f, BACKWARD: backward, WEIGHT: costs.w}
    while any(queues):
        for rank, queue in enumerate(queues):
            kind, chunk, microbatch, peer = queue[0] if queue else [None] * 4
            if kind in times:
                start = max(clocks[rank], arrivals.get((rank, kind, chunk, microbatch), 0))
                clocks[rank] = start + times[queue.popleft()[0]] / schedule.chunks
            elif kind in RECEIVE_OF and queues[peer][0][::3] == [RECEIVE_OF[kind], rank]:
                queue.popleft()
                end = max(clocks[rank], clocks[peer], streams[rank], streams[peer]) + costs.comm
                key = peer, FORWARD if kind == SEND_FORWARD else BACKWARD
                streams[rank] = streams[peer] = arrivals[*key, *queues[peer].popleft()[1:3]] = end
    return max(clocks)


@pytest.mark.parametrize("name", NAMES)
def test_transfers_in_list_order_hardly_slow_a_step(name):
    schedule = Schedule(name, 8, 24, 2 if name == "interleaved" else None)
    for b, w in (1, 1), (1, 0.5), (1.5, 0.7), (0.8, 1.2):
        costs = Costs(f=1, b=b, w=w, comm=0.03)
        ratio = makespan_on_one_stream(schedule, costs) / schedule.simulate(costs).makespan
        assert 0.999 < ratio < 1.01


def test_1f1b_holds_one_microbatch_for_each_stage_from_here_on():
    for ranks, microbatches in itertools.product(range(1, 7), range(9)):
        peaks = Schedule("1f1b", ranks, microbatches).simulate().peak_memory_by_rank
        assert list(peaks) == [min(ranks - rank, microbatches) for rank in range(ranks)]


def recorders(calls):
    return [lambda *args, kind=kind: calls.append([kind, *args]) for kind in range(WEIGHT + 1)]


def test_run_calls_the_handler_of_each_action():
    schedule, calls = Schedule("zero-bubble", 3, 5), []
    schedule._run(1, recorders(calls))
    assert calls == schedule._actions(1).tolist()
    assert len(calls) == 35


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
    for handlers in recorders(calls)[:6], [*recorders(calls)[:6], None], None:
        with pytest.raises(TypeError):
            Schedule("zbv", 2, 2)._run(0, handlers)
    for kind in -1, WEIGHT + 1:
        with pytest.raises(ConfigError, match="unknown kind"):
            core.run([[FORWARD, 0, 0, -1], [kind, 0, 0, -1]], recorders(calls))
    assert calls == []


def test_schedules_are_values():
    def make():
        own = Schedule.from_orders([["F0.0", "F0.1"]]), Schedule.from_orders([["F0.1", "F0.0"]])
        return [*own, *(Schedule(name, 2, 3) for name in NAMES), Schedule("1f1b", 2, 4)]

    assert len({*make(), *make()}) == len(make())
    for schedule in make():
        lists = lists_of(schedule)
        copy = pickle.loads(pickle.dumps(schedule))
        assert (copy, lists_of(copy)) == (schedule, lists)
        with pytest.raises(AttributeError):
            schedule.ranks = 3


def test_a_resized_schedule_is_of_the_same_kind():
    assert Schedule("interleaved", 2, 8, 3, 4)._resized(3) == Schedule("interleaved", 2, 3, 3, 4)
    assert Schedule("gpipe", 2, 8, placement="v")._resized(9).placement == "v"
    own = Schedule.from_orders([["F0.1", "F0.0", "B0.0", "B0.1"]])
    assert own._resized(1).order(0) == ["F0.0", "B0.0"]
    assert own._resized(3).order(0) == [*own.order(0), "F0.2", "B0.2"]
    own = Schedule.from_orders(orders_of(Schedule("zbv", 3, 5)), "v")
    for microbatches in range(12):
        assert_runs(own._resized(microbatches))


@pytest.mark.parametrize(
    ("args", "placement", "message"),
    [
        (("1F1B", 2, 2), None, "Did you mean '1f1b'"),
        (("spiral", 2, 2), None, "no schedule 'spiral'.*'forward-only'"),
        ((None, 2, 2), None, "no schedule None"),
        (("1f1b", 0, 2), None, "ranks=0 must be from 1"),
        (("1f1b", 2**30, 2), None, "ranks=.* must be from 1 to 1024"),
        (("1f1b", 2, -1), None, "microbatches=-1 must be from 0"),
        (("1f1b", 2, 2**40), None, "microbatches=.* must be from 0"),
        (("1f1b", 1024, 2**20), None, "more than the limit of 8388608 passes"),
        (("1f1b", 2, 2.5), None, "microbatches=2.5 must be an int"),
        (("1f1b", 2, 2, 2), None, "chunks=2 must be 1, because"),
        (("zbv", 2, 2, 1), None, "chunks=1 must be 2, because"),
        (("gpipe", 2, 2, 0), None, "chunks=0 must be from 1"),
        (("1f1b", 2, 2, 1, 2), None, "group_size=2 must be None, because"),
        (("interleaved", 2, 2, 2, 0), None, "group_size=0 must be from 1"),
        (("interleaved", 2, 2, 2), "v", "placement='v' must be 'loop' or None"),
        (("gpipe", 2, 2, 3), "v", "chunks=3 must be 2 with placement='v'"),
        (("gpipe", 2, 2), "w", "placement='w' must be 'loop' or 'v'"),
    ],
)
def test_bad_arguments_are_explained(args, placement, message):
    with pytest.raises(ConfigError, match=message):
        Schedule(*args, placement=placement)


def test_ranks_and_chunks_outside_the_pipeline_are_refused():
    schedule = Schedule("1f1b", 2, 2)
    for rank, method in itertools.product([-1, 2], [schedule.order, schedule._actions]):
        with pytest.raises(ConfigError, match=f"rank={rank} must be from 0 to 1"):
            method(rank)
    with pytest.raises(ConfigError, match="chunk=1"):
        schedule.stage(0, 1)
