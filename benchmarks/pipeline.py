"""Runs the real executor on stages that sleep, and on stages that do next to nothing.

    python -m benchmarks.pipeline [--ranks 4 8] [--pass-ms 40] [--repeats 3] [--only steps|actions]

Sleeping stages need no core, so a few cores can show how close a step on many ranks comes to the
simulator's. Idle stages leave only the executor's own cost, which is set beside that of
`torch.distributed.pipelining` on the same ranks. The results are Markdown tables.
"""

import argparse
import statistics
import time
from contextlib import contextmanager
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining

import megapar
from megapar.distributed.groups import Groups
from megapar.layers import Dealing
from megapar.model import Cuts, ModelShare
from megapar.pipeline.executor import Backward, Result
from megapar.pipeline.options import PipelineOptions, reconcile
from tests.support.ranks import launch

CPU = torch.device("cpu")
SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero-bubble", "zbv", "dualpipev", "searched"]
PEERS = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zbv": pipelining.ScheduleZBVZeroBubble,
    "dualpipev": pipelining.ScheduleDualPipeV,
}
SHAPE = (1, 64, 64)


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward_s, backward_s):
        ctx.backward_s = backward_s
        time.sleep(forward_s)
        return x + 1

    @staticmethod
    def backward(ctx, grad):
        time.sleep(ctx.backward_s)
        return grad, None, None


class Block(nn.Module):
    """One stage. With no times to sleep, it is the least that has a weight and a gradient."""

    def __init__(self, *times_s):
        super().__init__()
        self.gain, self.times_s = nn.Parameter(torch.ones(())), times_s

    def forward(self, x):
        return Sleep.apply(x * self.gain, *self.times_s) if self.times_s else x * self.gain


class SleepingSink:
    """Stands for the weight gradients: in their own pass, or at the end of a whole backward."""

    def __init__(self, weights_s):
        self._weights_s, self._splits = weights_s, False

    @contextmanager
    def collecting(self, order, closes, splits, spare_nbytes):
        self._splits = splits
        yield

    @contextmanager
    def backward(self, which):
        yield
        if not self._splits:
            self.weights(which)

    def weights(self, which):
        if self._weights_s:
            time.sleep(self._weights_s)


def schedule_of(name, ranks, microbatches, costs=None):
    if name == "searched":
        return megapar.Schedule.search(ranks, microbatches, costs, memory_limit=2 * ranks)
    return megapar.Schedule(name, ranks, microbatches, 2 if name == "interleaved" else None)


def our_step(groups, schedule, times_s=(), weights_s=0.0):
    model = nn.Sequential(*(Block(*times_s) for _ in range(schedule.ranks * schedule.chunks)))
    _, dealing = reconcile(schedule, Dealing(schedule.ranks))
    options = PipelineOptions("net", dealing, schedule)
    share = ModelShare(nn.ModuleDict({"net": model}), groups, Cuts(None, options))
    executor = share.make_executor()
    count = schedule.microbatches
    microbatches, scales = [torch.ones(SHAPE)] * count, [torch.tensor(1 / count)] * count
    backward = Backward(SleepingSink(weights_s), scales, lambda _: False, closes=True)
    return lambda: executor.run(
        lambda x: Result(model(x).mean()), microbatches, range(count), backward
    )


def torch_step(group, schedule):
    rank, count = dist.get_rank(), schedule.microbatches
    numbers = [schedule.stage(rank, chunk) for chunk in range(schedule.chunks)]
    total = schedule.ranks * schedule.chunks
    stages = [pipelining.PipelineStage(Block(), n, total, CPU, group=group) for n in numbers]
    peer = PEERS[schedule.name](
        stages if len(stages) > 1 else stages[0], count, lambda y, _: y.mean()
    )
    batch = torch.ones(count, *SHAPE[1:])
    inputs, target = [batch] if rank == 0 else [], batch if total - 1 in numbers else None
    return lambda: peer.step(*inputs, target=target, return_outputs=False)


def bare_step(schedule):
    """The stages' own work on one rank, with nothing to schedule or send."""
    block, x = Block(), torch.ones(SHAPE, requires_grad=True)

    def step():
        for _ in range(schedule.microbatches * schedule.chunks):
            block(x).backward(x.detach())

    return step


def timed(step):
    """Return the time from the first start to the last end, and the mean CPU time of a rank."""
    dist.barrier()
    began, used = time.perf_counter(), time.process_time()
    step()
    mine = torch.tensor(
        [began, time.perf_counter(), time.process_time() - used], dtype=torch.float64
    )
    rows = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(rows, mine)
    began, ended, used = torch.stack(rows).unbind(1)
    return (ended.max() - began.min()).item(), used.mean().item()


def pipeline_groups():
    ranks = dist.get_world_size()
    topology = megapar.Topology(ranks, pipeline_model_parallel_size=ranks)
    return Groups(topology, "megapar", CPU, timedelta(minutes=2))


def measure_steps(pass_s, repeats):
    """Return each schedule's simulated and measured seconds. A rank's F, B and W are 1:1.2:0.8."""
    groups, ranks, rows = pipeline_groups(), dist.get_world_size(), {}
    f, b, w = pass_s, 1.2 * pass_s, 0.8 * pass_s
    costs = megapar.Costs(f=f, b=b, w=w)
    for name in SCHEDULES:
        schedule = schedule_of(name, ranks, 2 * ranks, costs)
        share = 1 / schedule.chunks
        step = our_step(groups, schedule, (f * share, b * share), w * share)
        step()
        measured = statistics.median(timed(step)[0] for _ in range(repeats))
        rows[name] = schedule.simulate(costs).makespan, measured
    return rows


def measure_actions(repeats):
    """Return each schedule's (elapsed, CPU) seconds for an action on a rank: ours, then torch's."""
    groups, ranks, rows = pipeline_groups(), dist.get_world_size(), {}
    gloo = dist.new_group(backend="gloo")
    for name in PEERS:
        schedule = schedule_of(name, ranks, 32)
        steps = our_step(groups, schedule), torch_step(gloo, schedule), bare_step(schedule)
        rounds = [[timed(step) for step in steps] for _ in range(2 + 5 * repeats)][2:]
        ours, theirs, bare = np.median(rounds, axis=0)
        actions = statistics.mean(len(schedule._actions(rank)) for rank in range(ranks))
        rows[name] = (ours - bare) / actions, (theirs - bare) / actions
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 8])
    parser.add_argument("--pass-ms", type=float, default=40)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["steps", "actions"])
    args = parser.parse_args()
    job = {"backend": "megapar", "timeout_s": 900}
    if args.only != "actions":
        print("| Ranks | Schedule | Simulated, ms | Measured, ms | Excess |\n|---|---|---|---|---|")
        for ranks in args.ranks:
            rows = launch(ranks, measure_steps, args.pass_ms / 1000, args.repeats, **job)[0]
            for name, (planned, taken) in rows.items():
                cells = f"{planned * 1e3:,.0f} | {taken * 1e3:,.0f} | {taken / planned - 1:.1%}"
                print(f"| {ranks} | {name} | {cells} |", flush=True)
    if args.only != "steps":
        names = [
            f"{who}, µs {kind}" for kind in ("elapsed", "of CPU") for who in ("megapar", "torch")
        ]
        print("\n| Ranks | Schedule | {} | {} | Ratio | {} | {} | Ratio |".format(*names))
        print("|---" * 8 + "|")
        for ranks in args.ranks:
            for name, row in launch(ranks, measure_actions, args.repeats, **job)[0].items():
                cells = [
                    f"{a * 1e6:.0f} | {b * 1e6:.0f} | {a / b:.2f}"
                    for a, b in zip(*row, strict=True)
                ]
                print(f"| {ranks} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
