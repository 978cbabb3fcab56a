"""The simulator and the search, against upstream's results, closed forms and exhaustive search."""

import itertools
import math
import pickle
import random

import numpy as np
import pytest

from megapar import ConfigError, Costs, Schedule
from tests.support.shared import vectors
from tests.test_schedule import NAMES, assert_runs, orders_of, random_schedules


def upstream_rows():
    for row in vectors("bubbles.json"):
        _, ranks, microbatches = (row["args"].pop(key) for key in ("table", "pp", "microbatches"))
        yield ranks, microbatches, Costs(**row["args"]), row


def random_costs(rng, stages):
    def each(*choices):
        return [rng.choice(choices) * rng.uniform(0.5, 1.5) for _ in range(stages)]

    kept = each(0, 1, 1, 1, 3)
    change = [x * rng.choice([-1, -0.5, 0, rng.choice([0, 0.7])]) for x in kept]
    return Costs(each(0, 1, 1), each(0, 1, 2), each(0, 1, 1), each(0, 0.3), kept, change)


def relaxed(schedule, costs):
    """Each pass's end and each rank's peak, by sweeping over the orders until nothing moves."""
    ends, peaks, last = {}, [0] * schedule.ranks, schedule.ranks * schedule.chunks - 1
    whole = not schedule.splits_backward
    home = {schedule.stage(r, c): r for r in range(schedule.ranks) for c in range(schedule.chunks)}
    before = None
    while ends != before:
        before = dict(ends)
        for rank, order in enumerate(orders_of(schedule)):
            now = held = 0
            for text in order:
                chunk, i = map(int, text[1:].split("."))
                letter, stage = text[0], schedule.stage(rank, chunk)
                source = {"F": stage - 1, "B": stage + 1, "W": -1}[letter]
                if 0 <= source <= last and home[source] != rank:
                    now = max(
                        now, ends.get((letter, source, i), 0) + costs.comm[min(source, stage)]
                    )
                freed = -costs.mem_f[stage] - costs.mem_b[stage]
                for part in "BW" if whole and letter == "B" else letter:
                    now += getattr(costs, part.lower())[stage]
                    held += {"F": costs.mem_f[stage], "B": costs.mem_b[stage], "W": freed}[part]
                ends[letter, stage, i], peaks[rank] = now, max(peaks[rank], held)
    return ends, peaks


def test_1f1b_simulates_as_upstream_does():
    for ranks, microbatches, costs, row in upstream_rows():
        step = Schedule("1f1b", ranks, microbatches).simulate(costs)
        assert step.makespan == row["1f1b"]["makespan"]
        assert step.bubble == pytest.approx(row["1f1b"]["bubble_rate"], abs=1e-6)
        assert step.peak_memory == row["auto_1x"]["mem_limit"]


@pytest.mark.parametrize(
    ("name", "chunks", "idle", "memory"),
    [
        ("gpipe", 1, 3 * 3, 16),
        ("1f1b", 1, 3 * 3, 4),
        ("interleaved", 2, 3 * 3 / 2, 4 + 3 / 2),
        ("zero-bubble", 1, 3, 4),
        ("zbv", 2, 3 / 2, 4),
    ],
)
def test_the_papers_bubbles(name, chunks, idle, memory):
    step = Schedule(name, 4, 16, chunks).simulate()
    assert (step.makespan, step.peak_memory) == (16 * 3 + idle, memory)
    assert step.bubble == pytest.approx(idle / step.makespan)


@pytest.mark.parametrize("name", NAMES[:-1])
def test_costs_by_stage_agree_with_a_plain_simulation(name):
    rng = random.Random(name)
    for schedule in random_schedules(name, 6):
        costs = random_costs(rng, schedule.ranks * schedule.chunks)
        step, (ends, peaks) = schedule.simulate(costs), relaxed(schedule, costs)
        found = {(k, schedule.stage(r, c), i): end for r, k, c, i, _, end in step.passes.tolist()}
        assert found == pytest.approx(ends)
        assert step.peak_memory_by_rank == pytest.approx(peaks)
        assert step.makespan == pytest.approx(max(ends.values(), default=0))


def test_a_number_is_a_ranks_cost_and_a_sequence_its_stages():
    schedule = Schedule("zbv", 2, 5)
    whole = schedule.simulate(Costs(f=4, b=6, w=2, comm=1, mem_f=8, mem_b=-2, mem_w=-6))
    staged = schedule.simulate(
        Costs([2] * 4, (3,) * 4, np.ones(4), [1, 99, 1], mem_f=[4] * 4, mem_w=[-3] * 4)
    )
    assert whole.passes.tolist() == staged.passes.tolist()
    assert whole.passes[0].tolist() == (0, "F", 0, 0, 0, 2)
    assert whole.peak_memory_by_rank == staged.peak_memory_by_rank


def test_rounding_does_not_build_up_in_the_peak():
    costs = Costs(mem_f=1, mem_b=-0.6)
    assert Schedule.search(8, 24, costs, 7, chunks=2).simulate(costs).peak_memory <= 7
    assert Schedule("gpipe", 1, 1000).simulate(Costs(mem_f=0.1)).peak_memory == 100


def test_evaluation_keeps_nothing():
    step = Schedule("forward-only", 2, 9).simulate(Costs(f=2, mem_f=[3, 5]))
    assert (step.makespan, step.peak_memory_by_rank) == (20, (3, 5))


def least_idle(result, ranks, costs):
    """What no schedule of one chunk can go below, on upstream's rows."""
    if result == "auto_2x":  # The last rank waits for the first microbatch.
        return (ranks - 1) * (costs.f + costs.comm)
    # Rank 0 holds `ranks` microbatches, so it waits during the first one's round trip and the
    # last one's. Holding weight passes instead gives it no more to do for the memory.
    assert costs.w / -costs.mem_w <= (costs.b + costs.w) / costs.mem_f
    return (ranks - 1) * (costs.f + costs.b - costs.w + 4 * costs.comm)


@pytest.mark.parametrize(("result", "chunks"), [("auto_1x", 1), ("auto_2x", 1), ("zbv", 2)])
def test_the_search_is_never_behind_upstreams(result, chunks):
    ratios = []
    for ranks, microbatches, costs, row in upstream_rows():
        limit = row[result]["mem_limit"]
        step = Schedule.search(ranks, microbatches, costs, limit, chunks).simulate(costs)
        assert step.peak_memory <= limit
        if chunks == 1:
            work = microbatches * (costs.f + costs.b + costs.w)
            assert step.makespan == work + least_idle(result, ranks, costs)
        ratios.append(step.makespan / row[result]["makespan"])
    assert max(ratios) <= 1
    assert result == "auto_1x" or min(ratios) < 1


@pytest.mark.parametrize(("chunks", "placement"), [(1, "loop"), (2, "v"), (3, "loop")])
def test_a_searched_schedule_runs_fits_and_beats_the_named_ones(chunks, placement):
    rng = random.Random(chunks)
    for _ in range(40):
        ranks, microbatches = rng.randint(1, 5), rng.randint(1, 9)
        costs = random_costs(rng, ranks * chunks)
        least = Schedule("gpipe", ranks, 1, chunks, placement=placement).simulate(costs)
        limits = np.array(least.peak_memory_by_rank) * rng.choice([1, 1.3, 2, ranks, 2 * ranks])
        found = Schedule.search(ranks, microbatches, costs, limits, chunks, placement=placement)
        assert_runs(found)
        step = found.simulate(costs)
        assert (step.peak_memory_by_rank <= limits + 1e-9).all()
        rivals = ["zbv", "dualpipev"] if placement == "v" else ["interleaved", "zero-bubble"]
        for name in "gpipe", *rivals:
            rival = Schedule(name, ranks, microbatches, chunks, placement=placement).simulate(costs)
            if (rival.peak_memory_by_rank <= limits).all():
                assert step.makespan <= rival.makespan + 1e-9


def test_the_search_finds_the_optimum_of_small_problems():
    turns = sorted(set(itertools.permutations("FFBBWW")))
    orders = [[f"{x}0.{turn[:i].count(x)}" for i, x in enumerate(turn)] for turn in turns]
    orders = [o for o in orders if all(o.index(f"F0.{i}") < o.index(f"B0.{i}") for i in (0, 1))]
    orders = [o for o in orders if all(o.index(f"B0.{i}") < o.index(f"W0.{i}") for i in (0, 1))]
    everything = []
    for choice in itertools.product(orders, repeat=3):
        try:
            everything.append(Schedule.from_orders(choice))
        except ConfigError as error:
            assert "cycle" in str(error)
    rng = random.Random(0)
    for limit in [1, 1.5, 2] * 5:
        times = [[rng.randint(1, 9) for _ in range(3)] for _ in range(3)]
        costs = Costs(*times, comm=rng.randint(0, 2), mem_b=-0.5)
        steps = [schedule.simulate(costs) for schedule in everything]
        best = min(step.makespan for step in steps if step.peak_memory <= limit)
        assert Schedule.search(3, 2, costs, limit).simulate(costs).makespan == best


@pytest.mark.parametrize("chunks", [1, 2])
def test_the_default_limit_is_1f1bs_memory(chunks):
    costs = Costs(comm=0.2, mem_f=0.1)
    tight = Schedule.search(4, 12, costs, chunks=chunks).simulate(costs)
    free = Schedule.search(4, 12, costs, math.inf, chunks).simulate(costs)
    assert tight.peak_memory == pytest.approx(0.4)
    assert free.peak_memory > tight.peak_memory
    assert free.makespan < tight.makespan


def test_backward_stays_whole_where_splitting_it_does_not_fit():
    costs = Costs(mem_f=2, mem_b=1)
    assert not Schedule.search(2, 4, costs, 2).splits_backward
    assert Schedule.search(2, 4, costs, 20).splits_backward


def test_the_same_arguments_give_the_same_schedule():
    costs = random_costs(random.Random(1), 8)
    found = Schedule.search(ranks=4, microbatches=9, costs=costs, memory_limit=12, chunks=2)
    assert (found.name, found.placement) == ("searched", "v")
    assert found == Schedule.search(4, 9, costs, 12, 2) == pickle.loads(pickle.dumps(found))
    for microbatches in 0, 1, 13:
        assert found._resized(microbatches) == Schedule.search(4, microbatches, costs, 12, 2)


@pytest.mark.parametrize(
    ("costs", "limit", "chunks", "least"),
    [
        (Costs(mem_f=201216), 200000, 1, 201216),
        (Costs(mem_f=[1, 2, 4, 0.25]), 5.5, 2, 6),
        (Costs(mem_f=[0.1, 0.7], mem_b=[1, 1]), [9, 0], 1, [0.1, 0.7]),
    ],
)
def test_a_limit_that_nothing_fits_gives_the_least_that_does(costs, limit, chunks, least):
    with pytest.raises(ConfigError, match="No schedule fits memory_limit=") as error:
        Schedule.search(2, 4, costs, limit, chunks)
    assert str(error.value).endswith(f"The least that fits is {least}.")
    step = Schedule.search(2, 4, costs, least, chunks).simulate(costs)
    assert step.peak_memory == np.max(least)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Costs(f=-1), "f=-1 must not be negative"),
        (lambda: Costs(mem_f=[1, -1]), r"mem_f=\[1, -1\] must not be negative"),
        (lambda: Costs(b=math.nan), "b=nan must be a number"),
        (lambda: Costs(mem_w=-math.inf), "mem_w=-inf must be a number"),
        (lambda: Costs(w="1"), "w='1' must be a number or a sequence"),
        (lambda: Costs(comm=None), "comm=None must be a number or a sequence"),
        (lambda: Costs(f=[[1]]), "must be a number or a sequence"),
        (lambda: Schedule("zbv", 2, 2).simulate(Costs(f=[1, 2])), "f has 2 values.* 4 stages"),
        (lambda: Schedule("zbv", 2, 2).simulate({"f": 1}), "must be a megapar.Costs"),
        (lambda: Schedule.search(2, 2, Costs(mem_b=0, mem_w=0)), "must add up to 0"),
        (lambda: Schedule.search(2, 2, Costs(mem_b=-2)), "mem_w must not be positive"),
        (lambda: Schedule.search(2, 2, memory_limit=math.nan), "memory_limit=nan must be"),
        (lambda: Schedule.search(2, 2, memory_limit=-1), "No schedule fits.* is 1"),
        (lambda: Schedule.search(2, 2, memory_limit=[1]), "has 1 values, but ranks=2"),
        (lambda: Schedule.search(0, 2), "ranks=0 must be from 1"),
        (lambda: Schedule.search(2, 2, chunks=3, placement="v"), "chunks=3 must be 2"),
    ],
)
def test_bad_costs_and_limits_are_explained(call, message):
    with pytest.raises(ConfigError, match=message):
        call()
