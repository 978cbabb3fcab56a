"""Times saves and loads beside `torch.distributed.checkpoint`, and beside the bare copies and I/O.

    python -m benchmarks.checkpoints [--mib 1024] [--repeats 5] [--folder .]

Two ranks of one thread hold half the rows of each of some 2048 x 2048 fp32 tensors; a resharding
load gives them half the columns. Loads come from the page cache. The contenders take turns, after
one round that is not counted, and a time is that of the slower rank. It prints a Markdown table.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from megapar import checkpoint
from tests.support.ranks import launch

RANKS, SIDE = 2, 2048
ROWS = {
    "pause": "pause of a background save | copy",
    "save": "durable save | write and fsync",
    "load": "load | read",
    "reshard": "resharding load | read",
}
WHO = ("megapar", "torch", "bare")


class Halves:
    """This rank's half of each tensor along `axis`, as each contender wants it."""

    def __init__(self, count, axis, mesh):
        base = torch.arange(SIDE * SIDE, dtype=torch.float32).view(SIDE, SIDE)
        self._half = base.chunk(RANKS, axis)[dist.get_rank()].contiguous()
        self.local = [self._half + i for i in range(count)]
        cell = (axis, dist.get_rank(), RANKS)
        self.ours = {
            f"w{i}": checkpoint.ShardedTensor.from_rank_offsets(f"w{i}", each, cell)
            for i, each in enumerate(self.local)
        }
        self.theirs = {
            f"w{i}": DTensor.from_local(each, mesh, [Shard(axis)])
            for i, each in enumerate(self.local)
        }

    def clear(self):
        for each in self.local:
            each.zero_()

    def check(self):
        if not all(torch.equal(each, self._half + i) for i, each in enumerate(self.local)):
            raise RuntimeError("a load gave wrong values")


def write_bare(tensors, path):
    with open(path, "wb", buffering=0) as file:
        for each in tensors:
            file.write(each.numpy())
        os.fsync(file.fileno())


def read_bare(tensors, path):
    with open(path, "rb", buffering=0) as file:
        for each in tensors:
            file.readinto(each.numpy())


def one_round(rows, columns, folder, timed):
    ours, theirs, bare = folder / "megapar", folder / "torch", folder / f"bare{dist.get_rank()}"
    pairs = list(zip(columns.local, rows.local, strict=True))
    timed("pause", "bare", lambda: [to.view_as(each).copy_(each) for to, each in pairs])
    timed("pause", "megapar", lambda: checkpoint.save(rows.ours, folder / "a", True)).wait()
    timed(
        "pause", "torch", lambda: dcp.async_save(rows.theirs, checkpoint_id=folder / "b")
    ).result()
    timed("save", "bare", lambda: write_bare(rows.local, bare))
    timed("save", "megapar", lambda: checkpoint.save(rows.ours, ours))
    timed("save", "torch", lambda: dcp.save(rows.theirs, checkpoint_id=theirs))
    for row, who, target, load in (
        ("load", "bare", rows, lambda: read_bare(rows.local, bare)),
        ("load", "megapar", rows, lambda: checkpoint.load(rows.ours, ours)),
        ("load", "torch", rows, lambda: dcp.load(rows.theirs, checkpoint_id=theirs)),
        ("reshard", "megapar", columns, lambda: checkpoint.load(columns.ours, ours)),
        ("reshard", "torch", columns, lambda: dcp.load(columns.theirs, checkpoint_id=theirs)),
    ):
        target.clear()
        timed(row, who, load)
        target.check()


def measure(mib, repeats, root):
    mesh, count = init_device_mesh("cpu", (RANKS,)), mib * 2**20 // (4 * SIDE * SIDE)
    rows, columns, times = Halves(count, 0, mesh), Halves(count, 1, mesh), defaultdict(list)

    def timed(row, who, work):
        dist.barrier()
        began = time.perf_counter()
        result = work()
        elapsed = torch.tensor(time.perf_counter() - began)
        dist.all_reduce(elapsed, dist.ReduceOp.MAX, group=clock)
        times[row, who].append(elapsed.item())
        return result

    clock = dist.new_group()  # torch's background save is still using the world's group.
    for turn in range(repeats + 1):
        folder = root / str(turn)
        folder.mkdir(exist_ok=True)
        one_round(rows, columns, folder, timed)
        dist.barrier()
        if dist.get_rank() == 0:
            shutil.rmtree(folder)
            os.sync()
    times["reshard", "bare"] = times["load", "bare"]
    return {name: each[1:] for name, each in times.items()}


def cell(times):
    return f"{statistics.median(times):.3f} ({min(times):.3f}-{max(times):.3f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder.absolute()) as root:
        arguments = args.mib, args.repeats, Path(root)
        times = launch(RANKS, measure, *arguments, backend="gloo", timeout_s=3600)[0]
    print("| | bare is | megapar, s | torch, s | bare, s | torch / megapar | megapar / bare |")
    print("|---" * 7 + "|")
    for row, title in ROWS.items():
        ours, theirs, bare = (statistics.median(times[row, who]) for who in WHO)
        cells = " | ".join(cell(times[row, who]) for who in WHO)
        print(f"| {title} | {cells} | {theirs / ours:.1f} | {ours / bare:.2f} |")


if __name__ == "__main__":
    main()
