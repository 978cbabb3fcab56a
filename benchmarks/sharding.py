"""Peak memory and traffic of each kind of data parallelism, against its formula and torch's DDP.

    python -m benchmarks.sharding [--modes optim layerzero] [--layers 13]

Four fresh ranks build the model, train it and save a checkpoint. Memory is the highest resident
set of any rank, less what it had after the same run with a tiny model. The result is a Markdown
table on standard output.
"""

import argparse
import logging
import resource
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import lightning as L
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import megapar
from benchmarks.models import LEARNING_RATE, MAX_NORM, SIZES, Decoder, global_batch, next_token_loss
from tests.support import traffic
from tests.support.modes import fsdp, layerzero
from tests.support.ranks import launch

RANKS, NODE, STEPS, MICROBATCHES = 4, 2, 2, 2
# Short sequences, since no mode shards activations and the formulas leave them out.
LARGE = replace(SIZES["wide"], layers=13, sequence=16, global_batch=RANKS * MICROBATCHES)
TINY = replace(LARGE, layers=2, hidden=384, ffn=384, heads=6, vocabulary=64)

MODES = {
    "pytorch": {"ddp": "pytorch"},
    "optim": fsdp("optim", bucket_size=None),
    "optim_grads": fsdp("optim_grads", bucket_size=None),
    "optim_grads_params": {"fsdp": "megatron"},
    "layerzero": layerzero(zero3_size=NODE),
}


class Cost(NamedTuple):
    held_nbytes: float
    sent_nbytes: float | None = None  # In one step.


def formula(mode, size):
    """The table of docs/sharding.md, for fp32 and Adam. Only the first saves in the background."""
    with torch.device("meta"):
        model = Decoder(size)
    total, unit = (sum(p.numel() for p in m.parameters()) for m in (model, model.blocks[0]))
    n, z, m = RANKS, NODE, MICROBATCHES
    blocks = size.layers * unit
    rest, ring, gathered = total - blocks, (n - 1) / n, (2 * m * (size.layers - 1) + 1) * unit
    held, sent = {
        "pytorch": (4 * total + 3 * total / n, 2 * ring * total),
        "optim": (2 * total + 2 * total / n, 2 * ring * total),
        "optim_grads": (
            total + rest + (blocks + 2 * total) / n + unit,
            ring * (2 * rest + (m + 1) * blocks),
        ),
        "optim_grads_params": (
            2 * rest + (2 * blocks + 2 * total) / n + 2 * unit,
            ring * (2 * rest + m * blocks + gathered),
        ),
        "layerzero": (
            total + rest + blocks / z + 2 * total / n + 2 * unit,
            ring * (2 * rest + blocks) + (1 / z - 1 / n) * blocks + (z - 1) / z * gathered,
        ),
    }[mode]
    return Cost(4 * held, 4 * sent)


class LazyDecoder(L.LightningModule):
    def __init__(self, size, calls):
        super().__init__()
        self.size, self.calls = size, calls

    def configure_model(self):
        self.net = Decoder(self.size)

    def on_train_batch_start(self, *_):
        self.calls.clear()

    def training_step(self, batch, batch_idx):
        return next_token_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=LEARNING_RATE)


def ours(size, path, mode):
    trainer = L.Trainer(
        strategy=megapar.MegatronStrategy(micro_batch_size=1, lazy_init=True, **MODES[mode]),
        accelerator="cpu",
        devices=RANKS,
        max_steps=STEPS,
        gradient_clip_val=MAX_NORM,
        callbacks=[L.pytorch.callbacks.ModelCheckpoint(path)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = TensorDataset(*(part.repeat(STEPS, 1) for part in global_batch(size)))
    with traffic.watched([]) as calls:
        trainer.fit(LazyDecoder(size, calls), DataLoader(data, MICROBATCHES))
    return sum(call.sent_nbytes for call in calls)


def torch_ddp(size, path, _):
    """As lean as it can be: gradients lie in its buckets, and the optimizer has no temporaries."""
    model = DistributedDataParallel(Decoder(size), gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    tokens, labels = (part[dist.get_rank() :: RANKS] for part in global_batch(size))
    for _ in range(STEPS):
        for row in range(MICROBATCHES):
            next_token_loss(model(tokens[row, None]), labels[row, None]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    if dist.get_rank() == 0:
        torch.save([model.state_dict(), optimizer.state_dict()], path)


def on_rank(run, size, folder, mode):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    sys.stdout = sys.stderr
    run(TINY, Path(folder, "tiny"), mode)
    idle_nbytes = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    sent_nbytes = run(size, Path(folder, "large"), mode)
    peak_nbytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Cost(peak_nbytes - idle_nbytes, sent_nbytes)


def measure(run, size, mode=None, backend=None):
    print(mode or "torch's DDP", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        return max(launch(RANKS, on_rank, run, size, folder, mode, backend=backend, timeout_s=600))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--modes", nargs="+", choices=list(MODES), default=list(MODES))
    parser.add_argument("--layers", type=int, default=LARGE.layers)
    args = parser.parse_args()
    if args.layers < 1:
        parser.error("--layers must be at least 1")
    size = replace(LARGE, layers=args.layers)

    peer = measure(torch_ddp, size, backend="gloo").held_nbytes
    heads = ("mode", "peak MB", "formula", "peak / formula", "peak / DDP", "sent MB", "formula")
    for row in (heads, ["---"] * len(heads), ("torch's DDP", f"{peer / 1e6:.0f}", *[""] * 5)):
        print(f"| {' | '.join(row)} |")
    for mode in args.modes:
        (held, sent), promised = measure(ours, size, mode), formula(mode, size)
        print(
            f"| {mode} | {held / 1e6:.0f} | {promised.held_nbytes / 1e6:.0f} "
            f"| {held / promised.held_nbytes:.2f} | {held / peer:.2f} "
            f"| {sent / 1e6:.1f} | {promised.sent_nbytes / 1e6:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
