"""Times `Schedule.search`, and compares its schedules with the named ones and with upstream's.

    python -m benchmarks.search [--ranks 64] [--microbatches 256] [--repeats 5]

The comparison with the zero-bubble authors' search needs their results, ../shared/vectors. The
result is Markdown tables.
"""

import argparse
import json
import random
import statistics
import time

from megapar import Costs, Schedule
from tests.support.shared import VECTORS

# Upstream's name for each problem: its chunks, its memory in multiples of 1F1B's, and the named
# schedule that it would otherwise take.
PROBLEMS = {
    "auto_1x": (1, 1, "zero-bubble"),
    "auto_2x": (1, 2, "zero-bubble"),
    "zbv": (2, 1, "zbv"),
}


def costs_of(ranks, chunks, spread):
    """A transformer's costs, with each stage's times off by up to `spread`."""
    rng = random.Random(0)
    scales = [rng.uniform(1 - spread, 1 + spread) / chunks for _ in range(ranks * chunks)]
    f, b, w = ([time * scale for scale in scales] for time in (1, 1, 0.75))
    return Costs(f, b, w, comm=0.04, mem_f=1, mem_b=-0.55)


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|")


def print_header(*cells):
    print_row(*cells)
    print_row(*["---"] * len(cells))


def time_searches(ranks, microbatches, repeats):
    print_header("chunks", "memory ÷ 1F1B's", "stages", "seconds", "step ÷ named", "step ÷ 1F1B")
    for chunks, multiple, name in PROBLEMS.values():
        for label, spread in ("equal", 0), ("±10%", 0.1):
            costs, seconds = costs_of(ranks, chunks, spread), []
            for _ in range(repeats):
                began = time.perf_counter()
                found = Schedule.search(ranks, microbatches, costs, multiple * ranks, chunks)
                seconds.append(time.perf_counter() - began)
            step = found.simulate(costs).makespan
            named = Schedule(name, ranks, microbatches).simulate(costs).makespan
            plain = Schedule("1f1b", ranks, microbatches).simulate(merged(costs, chunks)).makespan
            timing = f"{statistics.median(seconds):.2f} ({min(seconds):.2f}-{max(seconds):.2f})"
            print_row(chunks, multiple, label, timing, f"{step / named:.3f}", f"{step / plain:.3f}")


def merged(costs, chunks):
    """The same model with one stage on each rank."""
    f, b, w = (
        [sum(times[i : i + chunks]) for i in range(0, len(times), chunks)]
        for times in (costs.f, costs.b, costs.w)
    )
    return Costs(f, b, w, costs.comm)


def compare_with_upstream(rows):
    print_header("problem", "rows", "shorter", "longer", "step ÷ upstream's", "idle ÷ upstream's")
    for problem, (chunks, _, _) in PROBLEMS.items():
        steps, idles = [], []
        for row in rows:
            args, theirs = dict(row["args"]), row[problem]
            _, ranks, microbatches = (args.pop(key) for key in ("table", "pp", "microbatches"))
            costs = Costs(**args)
            found = Schedule.search(ranks, microbatches, costs, theirs["mem_limit"], chunks)
            makespan, work = (
                found.simulate(costs).makespan,
                microbatches * (costs.f + costs.b + costs.w),
            )
            steps.append(makespan / theirs["makespan"])
            idles.append((makespan - work) / (theirs["makespan"] - work))
        counts = len(rows), sum(x < 1 for x in steps), sum(x > 1 for x in steps)
        print_row(
            problem, *counts, f"{statistics.mean(steps):.4f}", f"{statistics.mean(idles):.3f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--microbatches", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    time_searches(args.ranks, args.microbatches, args.repeats)
    print()
    if (VECTORS / "bubbles.json").exists():
        compare_with_upstream(json.loads((VECTORS / "bubbles.json").read_text()))
    else:
        print("Upstream's results are not here, so there is no comparison with them.")


if __name__ == "__main__":
    main()
