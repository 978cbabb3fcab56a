"""Times fp32 collectives across hosts beside gloo's, and counts the bytes that cross the network.

    python -m benchmarks.hosts [--hosts 2] [--ranks-per-host 1 2] [--kib 4 1024 65536] [--repeats 3]

The hosts are namespaces of this machine, so it takes the right to make them. Their network costs
processor time and has no other limit. So the times show what the software costs, and the bytes what
a real link would have to carry. A size is that of the whole tensor.
"""

import argparse
import sys
import tempfile
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from benchmarks import pages
from benchmarks.collectives import OPERATIONS, check, one_turn, ratio, spread
from megapar.distributed.group import Group
from tests.support import hosts

BACKENDS = ("megapar", "gloo")
COUNTED_CALLS = 4


def nbytes_per_call(call):
    """What a host sends, as the mean over hosts, with TCP's own bytes."""

    def calls():
        for _ in range(COUNTED_CALLS):
            call()

    sent = torch.tensor(hosts.nbytes_sent_in(calls), dtype=torch.float64)
    sent -= hosts.nbytes_sent_in(lambda: None)  # The counting's own.
    dist.all_reduce(sent, dist.ReduceOp.AVG)
    return sent.item() / COUNTED_CALLS


def rows_on_rank(sizes_kib, repeats):
    ranks = range(dist.get_world_size())
    groups = [Group(ranks, backend, timedelta(minutes=2)) for backend in BACKENDS]
    rows = []
    for kib in sizes_kib:
        tensor = torch.zeros(kib * 256 // len(ranks) * len(ranks))
        for operation in OPERATIONS:
            for group in groups:
                check(group, operation, tensor)
            calls = [partial(getattr(group, operation), tensor) for group in groups]
            turns = [[1e6 * one_turn(call) for call in calls] for _ in range(repeats)]
            ours, gloo = zip(*turns, strict=True)
            sent = (f"{nbytes_per_call(call) / tensor.nbytes:.2f}" for call in calls)
            rows.append(
                (f"{kib:,}", operation, spread(ours), spread(gloo), ratio(gloo, ours), *sent)
            )
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", type=int, default=2)
    parser.add_argument("--ranks-per-host", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--kib", type=int, nargs="+", default=[4, 1024, 65536])
    parser.add_argument("--repeats", type=int, default=3, help="turns of each contender")
    args = parser.parse_args()
    if args.hosts < 2 or min(*args.ranks_per_host, *args.kib, args.repeats) < 1:
        parser.error("--hosts must be at least 2, and the other numbers at least 1")
    if reason := hosts.obstacle():
        sys.exit(f"Cannot make hosts out of namespaces: {reason}")

    rows = []
    with tempfile.TemporaryDirectory() as folder, hosts.hosts(folder, args.hosts) as cluster:
        for each in args.ranks_per_host:
            where = [rank // each for rank in range(args.hosts * each)]
            options = {"backend": "megapar", "timeout_s": 900}
            found = cluster.launch(where, rows_on_rank, args.kib, args.repeats, **options)[0]
            rows += [(f"{args.hosts} x {each}", *row) for row in found]
    heads = "hosts x ranks", "KiB", "operation", *BACKENDS, "gloo / megapar"
    print(f"Microseconds a call: the median of {args.repeats} turns (fastest-slowest).")
    print("What a host sends is in tensors a call.\n")
    print(pages.markdown((*heads, *(f"{name} sends" for name in BACKENDS)), rows))


if __name__ == "__main__":
    main()
