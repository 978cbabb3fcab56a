"""The verifier: a user's own orders, and lists of actions that have been broken."""

import random

import numpy as np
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
    WEIGHT,
)
from tests.test_schedule import NAMES, assert_runs, lists_of, orders_of, play, random_schedules


def own(*orders, placement="loop"):
    return Schedule.from_orders([order.split() for order in orders], placement)


def verify(schedule, lists):
    rows = [action for actions in lists for action in actions]
    core.verify_actions(schedule._pipeline, rows, np.cumsum([0, *map(len, lists)]))


def random_orders(rng, like):
    """Orders in which the microbatches overtake each other at random."""
    homes = {like.stage(r, c): (r, c) for r in range(like.ranks) for c in range(like.chunks)}
    path = [("F", s) for s in sorted(homes)] + [("B", s) for s in sorted(homes, reverse=True)]
    chains, orders = (
        [(i, list(path)) for i in range(like.microbatches)],
        orders_of(like._resized(0)),
    )
    while chains := [each for each in chains if each[1]]:
        microbatch, chain = rng.choice(chains)
        letter, stage = chain.pop(0)
        rank, chunk = homes[stage]
        orders[rank].append(f"{letter}{chunk}.{microbatch}")
        if letter == "B" and like.splits_backward:
            chains.append((microbatch, [("W", stage)]))
    return orders


@pytest.mark.parametrize("name", NAMES)
def test_a_named_schedules_orders_make_the_same_lists(name):
    for named in random_schedules(name, 10):
        if named.microbatches:
            copy = Schedule.from_orders(orders_of(named), named.placement)
            assert (copy.name, copy.splits_backward) == ("custom", named.splits_backward)
            assert lists_of(copy) == lists_of(named)


@pytest.mark.parametrize("name", ["gpipe", "zero-bubble", "zbv"])
def test_any_orders_that_can_run_get_lists_that_can(name):
    rng = random.Random(name)
    for like in random_schedules(name, 30):
        if like.microbatches:
            assert_runs(Schedule.from_orders(random_orders(rng, like), like.placement))


@pytest.mark.parametrize(
    ("orders", "message"),
    [
        (["F0.0 B0.0", "F0.0"], "Rank 1 never runs B0.0"),
        (["F0.0 B0.0 W0.0", "F0.0 B0.0"], "Rank 1 never runs W0.0"),
        (["F0.0 F0.2"], "Rank 0 never runs F0.1.*microbatches 0 to 2"),
        (["F0.0 F1.0", ""], "Rank 1 never runs F0.0"),
        (["F0.0 B0.0", "F0.0 F0.0 B0.0"], "Rank 1 runs F0.0 twice"),
        (["B0.0 F0.0"], "cycle: B0.0 on rank 0 needs F0.0 on rank 0, which comes after B0.0"),
        (["F0.0 W0.0 B0.0"], "cycle: W0.0 on rank 0 needs B0.0 on rank 0, which comes after W0.0"),
        (
            ["F0.0 B0.0 F0.1 B0.1", "F0.0 F0.1 B0.0 B0.1"],
            "cycle: B0.0 on rank 0 needs B0.0 on rank 1, which comes after F0.1, which needs F0.1 "
            "on rank 0, which comes after B0.0",
        ),
        (  # Rank 0 is stuck too, but is no part of the cycle.
            ["F0.0 B0.0", "F0.0 B0.0", "B0.0 F0.0"],
            "cycle: B0.0 on rank 2 needs F0.0 on rank 2, which comes after B0.0",
        ),
        (["F0.0 f0.1"], r"orders\[0\]\[1\]='f0.1' must be F, B or W"),
        (["F0.0 F0.-1"], "must be F, B or W"),
        (["F0.999999999"], "microbatches=1000000000 must be from"),
        (["", ""], "orders has no passes"),
        ([], "orders has no passes"),
    ],
)
def test_faulty_orders_are_explained(orders, message):
    with pytest.raises(ConfigError, match=message):
        own(*orders)


def test_orders_of_the_wrong_form_are_explained():
    for orders in None, "F0.0", ["F0.0", "B0.0"], {0: ["F0.0"]}, [{"F0.0"}]:
        with pytest.raises(ConfigError, match="must be a list"):
            Schedule.from_orders(orders)
    with pytest.raises(ConfigError, match=r"orders\[0\]\[0\]=\(0, 0\) must be"):
        Schedule.from_orders([[(0, 0)]])
    with pytest.raises(ConfigError, match="chunks=1 must be 2 with placement='v'"):
        own("F0.0", placement="v")
    with pytest.raises(ConfigError, match="cycle"):
        Schedule.from_orders(orders_of(Schedule("zbv", 4, 8)), "loop")


def test_a_schedule_is_verified_before_it_runs_however_it_was_made():
    schedule, calls = Schedule("1f1b", 2, 2), []
    vars(schedule)["_passes"] = schedule._orders[[2, 1, 0, 3, 4, 5, 6, 7]].tobytes()
    with pytest.raises(ConfigError, match="cycle"):
        schedule._run(1, [lambda *args: calls.append(args)] * (WEIGHT + 1))
    assert calls == []


RECEIVE, PASS, SEND = [RECV_FORWARD, 0, 0, 0], [FORWARD, 0, 0, -1], [SEND_FORWARD, 0, 0, 2]
BACK = [[RECV_BACKWARD, 0, 0, 2], [BACKWARD, 0, 0, -1], [SEND_BACKWARD, 0, 0, 0]]


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ([RECEIVE, PASS, SEND, *BACK[:2]], "On rank 1, the send of B0.0 is missing"),
        ([RECEIVE, PASS, SEND], "On rank 1, B0.0 is missing"),
        ([PASS, RECEIVE, SEND, *BACK], "On rank 1, F0.0 comes before what it needs"),
        ([RECEIVE, SEND, PASS, *BACK], "the send of F0.0 comes before what it needs"),
        ([RECEIVE, BACK[0], PASS, SEND, *BACK[1:]], "the receive for B0.0 comes before what"),
        ([RECEIVE, RECEIVE, PASS, SEND, *BACK], "the receive for F0.0 comes twice"),
        ([RECEIVE, PASS, [SEND_FORWARD, 0, 0, 0], *BACK], "the send of F0.0 has the wrong peer"),
        ([RECEIVE, PASS, SEND, *BACK, [WEIGHT, 0, 0, -1]], "Entry 6 of rank 1 is no action"),
        ([RECEIVE, [FORWARD, 0, 1, -1]], "Entry 1 of rank 1 is no action"),
        (
            [RECEIVE, PASS, BACK[0], SEND, *BACK[1:]],
            "cycle: rank 1 waits at the receive for B0.0 for rank 2, which waits at the receive "
            "for F0.0 for rank 1",
        ),
    ],
)
def test_faulty_lists_are_explained(actions, message):
    schedule = Schedule("1f1b", 3, 1)
    lists = lists_of(schedule)
    assert lists[1] == [RECEIVE, PASS, SEND, *BACK]
    with pytest.raises(ConfigError, match=message):
        verify(schedule, [lists[0], actions, lists[2]])


def test_a_ring_of_sends_is_a_deadlock_and_a_long_message_is_cut():
    for ranks, ending in (3, r"for rank \d\.$"), (40, r"\.\.\.$"):
        schedule = Schedule("forward-only", ranks, ranks + 1, 2)
        lists = [[] for _ in range(ranks)]
        for rank, chunk, i in np.ndindex(ranks, 2, ranks + 1):
            stage = schedule.stage(rank, chunk)
            lists[rank] += [[RECV_FORWARD, chunk, i, (rank - 1) % ranks]] * (stage > 0)
            lists[rank] += [[FORWARD, chunk, i, -1]]
            lists[rank] += [[SEND_FORWARD, chunk, i, (rank + 1) % ranks]] * (stage < 2 * ranks - 1)
        with pytest.raises(ConfigError, match=f"cycle: (.*waits at the send of){{3}}.*{ending}"):
            verify(schedule, lists)


@pytest.mark.parametrize("name", NAMES)
def test_the_verifier_accepts_a_changed_list_only_if_it_runs(name):
    rng, verdicts = random.Random(name), set()
    for schedule in random_schedules(name, 60):
        if not 0 < schedule.microbatches * schedule.ranks * schedule.chunks < 100:
            continue
        expected = play(schedule, lists_of(schedule))
        for _ in range(8):
            lists = lists_of(schedule)
            actions = rng.choice(lists)
            i = rng.randrange(len(actions))
            moved = actions.pop(i)
            for _ in range(rng.choice([0, 1, 1, 1, 1, 2])):
                actions.insert(max(i + rng.randint(-3, 3), 0), moved)
            try:
                runs = play(schedule, lists) == expected
            except (AssertionError, KeyError, ValueError):
                runs = False
            try:
                verify(schedule, lists)
            except ConfigError:
                assert not runs
            else:
                assert runs
            verdicts.add(runs)
    assert verdicts == {True, False}
