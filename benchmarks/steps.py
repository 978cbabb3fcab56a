"""Times whole training steps: megapar under the stock Trainer, PyTorch's own path, the bare step.

    python -m benchmarks.steps [--models small wide] [--layouts dp2 fsdp2 tp2 pp2] [--repeats 5]

Each run has two fresh ranks of one thread. The contenders take turns, so that a slow spell of the
machine falls on all of them. The result is a Markdown table on standard output.
"""

import argparse
import logging
import math
import statistics
import sys
import time
import warnings
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import lightning as L
from torch.utils.data import DataLoader, TensorDataset

import megapar
from benchmarks import peers
from benchmarks.models import MAX_NORM, SIZES, Decoder, global_batch
from tests.support.modes import fsdp
from tests.support.ranks import launch

WARMUP_STEPS = 3
TIMED_STEPS = {"small": 20, "wide": 5}
LOSS_TOLERANCE = 1e-4

TP_PLAN = {
    "embedding.tokens": "embedding_rowwise",
    "blocks.*.attention.q": "colwise",
    "blocks.*.attention.k": "colwise",
    "blocks.*.attention.v": "colwise",
    "blocks.*.attention.o": "rowwise",
    "blocks.*.mlp.gate": "colwise",
    "blocks.*.mlp.up": "colwise",
    "blocks.*.mlp.down": "rowwise",
    "head": "colwise_vocab_parallel",
}


class Layout(NamedTuple):
    replicas: int
    arguments: dict
    peer_name: str
    peer: object


LAYOUTS = {
    "dp2": Layout(2, {}, "DDP", peers.data_parallel),
    "fsdp2": Layout(2, {"fsdp": "megatron"}, "FSDP2", peers.fully_sharded),
    # With buckets below its size, the small model too frees each block after each pass.
    "fsdp2-freed": Layout(2, fsdp(bucket_size=1 << 20), "FSDP2", peers.fully_sharded),
    "tp2": Layout(
        1, {"tensor_model_parallel_size": 2, "tp_plan": TP_PLAN}, "DTensor", peers.tensor_parallel
    ),
    "pp2": Layout(1, {"pipeline_model_parallel_size": 2}, "pipelining", peers.pipeline_parallel),
}


class Run(NamedTuple):
    step_ms: float
    loss: float  # Of the last step.


class Clock(L.Callback):
    """Notes when each step ends, so that the intervals hold all that the Trainer does."""

    def __init__(self):
        self.ends = []

    def on_train_batch_end(self, *_):
        self.ends.append(time.perf_counter())


def fit_on_rank(size, layout, steps):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    sys.stdout = sys.stderr  # The strategy's summary is not part of the table.
    clock = Clock()
    trainer = L.Trainer(
        strategy=megapar.MegatronStrategy(micro_batch_size=size.micro_batch, **layout.arguments),
        accelerator="cpu",
        devices=2,
        max_steps=steps,
        gradient_clip_val=MAX_NORM,
        callbacks=[clock],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = TensorDataset(*(part.repeat(steps, 1) for part in global_batch(size)))
    trainer.fit(Decoder(size), DataLoader(data, size.global_batch // layout.replicas))
    return clock.ends, trainer.callback_metrics["loss"].item() / 2


def loop_on_rank(size, make_step, steps):
    step, ends = make_step(size), []
    for _ in range(steps):
        loss = step()
        ends.append(time.perf_counter())
    return ends, float(loss)


def measure(on_rank, *args, backend=None):
    """Return the slower rank's median step. Each rank gives its times and its part of the loss."""
    ranks = launch(2, on_rank, *args, backend=backend, timeout_s=600)
    seconds = max(
        statistics.median(end - start for start, end in pairwise(ends[WARMUP_STEPS - 1 :]))
        for ends, _ in ranks
    )
    return Run(1000 * seconds, sum(loss for _, loss in ranks))


def compare(model, layouts, repeats, timed_steps):
    """Yield the table's rows for one model."""
    size, steps = SIZES[model], WARMUP_STEPS + timed_steps
    bare, ours, theirs = [], defaultdict(list), defaultdict(list)
    for repeat in range(repeats):
        print(f"{model}: round {repeat + 1} of {repeats}", file=sys.stderr)
        bare.append(measure(loop_on_rank, size, peers.bare, steps, backend="gloo").step_ms)
        for name in layouts:
            our = measure(fit_on_rank, size, LAYOUTS[name], steps)
            their = measure(loop_on_rank, size, LAYOUTS[name].peer, steps, backend="gloo")
            if not math.isclose(our.loss, their.loss, rel_tol=LOSS_TOLERANCE):
                sys.exit(f"{model} {name}: our loss is {our.loss} and the peer's is {their.loss}")
            ours[name].append(our.step_ms)
            theirs[name].append(their.step_ms)
    for name in layouts:
        our_ms, their_ms, bare_ms = map(statistics.median, (ours[name], theirs[name], bare))
        times = spread(ours[name]), f"{LAYOUTS[name].peer_name} {spread(theirs[name])}"
        yield (
            model,
            name,
            *times,
            spread(bare),
            f"{their_ms / our_ms:.2f}",
            f"{our_ms / bare_ms:.2f}",
        )


def spread(times):
    return f"{statistics.median(times):.1f} ({min(times):.1f}-{max(times):.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--layouts", nargs="+", choices=list(LAYOUTS), default=list(LAYOUTS))
    parser.add_argument("--repeats", type=int, default=5, help="runs of each contender")
    parser.add_argument("--steps", type=int, help=f"timed steps a run (default: {TIMED_STEPS})")
    args = parser.parse_args()
    if args.repeats < 1 or (args.steps is not None and args.steps < 1):
        parser.error("--repeats and --steps must be at least 1")

    heads = ("model", "layout", "megapar", "PyTorch", "bare", "PyTorch / megapar", "megapar / bare")
    rows = [heads, ["---"] * len(heads)]
    for model in args.models:
        rows += compare(model, args.layouts, args.repeats, args.steps or TIMED_STEPS[model])
    print(f"Milliseconds a step: the median of {args.repeats} runs (fastest-slowest).\n")
    for row in rows:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
