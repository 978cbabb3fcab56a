"""Times an fp32 all-reduce on the megapar backend and on gloo, through `torch.distributed`.

    python -m benchmarks.collectives [--ranks 2] [--kib 4 1024 65536] [--repeats 9]

The same ranks run both backends in turns, so that a slow spell of the machine falls on both. A
figure is the median over the repeats, with their range. The result is a Markdown table.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist

from tests.support.ranks import launch

BACKENDS = ("megapar", "gloo")
TURN_S = 0.1


def seconds_per_call(tensor, group, calls):
    """The mean over `calls` calls on the slowest rank. Every rank calls this."""
    dist.barrier()
    began = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(tensor, group=group)
    elapsed = torch.tensor(time.perf_counter() - began, dtype=torch.float64)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item() / calls


def measure(kib, repeats):
    """Return each backend's seconds per call, one for each repeat."""
    groups = {name: dist.new_group(backend=name) for name in BACKENDS}
    tensor, calls = torch.empty(kib * 256), {}
    for name, group in groups.items():
        dist.all_reduce(tensor.fill_(dist.get_rank() + 1), group=group)
        if not tensor.eq(sum(range(dist.get_world_size() + 1))).all():
            raise RuntimeError(f"{name} gave a wrong sum")
        tensor.zero_()  # Sums of sums stay finite.
        calls[name] = max(3, round(TURN_S / seconds_per_call(tensor, group, 5)))
    times = {name: [] for name in groups}
    for _ in range(repeats):
        for name, group in groups.items():
            times[name].append(seconds_per_call(tensor, group, calls[name]))
    return times


def cell(times):
    low, middle, high = (pick(times) * 1e6 for pick in (min, statistics.median, max))
    return f"{middle:,.1f} ({low:,.1f} to {high:,.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--kib", type=int, nargs="+", default=[4, 1024, 65536])
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    print("| KiB | megapar, µs | gloo, µs | gloo ÷ megapar |\n|---|---|---|---|")
    for kib in args.kib:
        times = launch(args.ranks, measure, kib, args.repeats, backend="megapar")[0]
        ours, theirs = (times[name] for name in BACKENDS)
        ratio = statistics.median(theirs) / statistics.median(ours)
        print(f"| {kib:,} | {cell(ours)} | {cell(theirs)} | {ratio:.1f} |", flush=True)


if __name__ == "__main__":
    main()
