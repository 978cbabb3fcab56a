"""One rank of the measurement of this machine. The first leaves `Hardware`'s fields in a file."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import ReduceOp

import megapar.distributed  # noqa: F401  (It registers the backend.)
from megapar import system
from megapar.llm import GPTConfig, GPTModel
from megapar.planning.hardware import GIB, Hardware

_ROUNDS = 15
_SHORT_SIDE, _HEAD, _DEPTH = 64, 64, 4
_TINY = GPTConfig(
    8,
    32,
    2,
    seq_length=8,
    vocab_size=8,
    hidden_dropout=0,
    attention_dropout=0,
    normalization="RMSNorm",
    position_embedding_type="rope",
    gated_linear_unit=True,
    add_bias_linear=False,
)


class _Probe:
    def __init__(self, device: torch.device) -> None:
        self.device, self.is_gpu = device, device.type == "cuda"
        self.dtype = torch.bfloat16 if self.is_gpu else torch.float32
        # Each job takes ten milliseconds or more, mostly on memory that no cache holds.
        self.side, self.length = (8192, 32768) if self.is_gpu else (768, 512)
        self.elements = 1 << (29 if self.is_gpu else 23)
        self.tiny = GPTModel(_TINY)
        self.tiny.configure_model()
        self.tiny.to(device, self.dtype)

    def run_tiny(self) -> None:
        """All of its time is that of the calls."""
        tokens = torch.zeros(1, _TINY.seq_length, dtype=torch.long, device=self.device)
        self.tiny(tokens, labels=tokens).sum().backward()

    def noise(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)

    def jobs(self) -> dict[str, Callable[[], object]]:
        rows, side = self.noise(self.side // 2, self.side).requires_grad_(), self.side
        weights = [self.noise(side, side).div_(side**0.5).requires_grad_() for _ in range(_DEPTH)]
        heads = self.noise(1, 4, self.length, _HEAD).requires_grad_()
        large, small = self.noise(2, self.elements).zero_(), self.noise(64).zero_()
        attend = partial(F.scaled_dot_product_attention, heads, heads, heads, is_causal=True)
        return {
            "long": lambda: reduce(F.linear, weights, rows).sum().backward(),
            "short": lambda: reduce(F.linear, weights, rows[:_SHORT_SIDE]).sum().backward(),
            "dropout": lambda: F.dropout(rows.detach(), 0.1),
            "attention": lambda: attend().sum().backward(),
            "memory": lambda: large[0].add_(large[1]),
            "layers": self.run_tiny,
            "large": lambda: dist.all_reduce(large[0]),
            "small": lambda: [dist.all_reduce(small) for _ in range(10)],
        }

    def seconds(self) -> dict[str, float]:
        """The jobs take turns, so that a slow spell falls on all. The slowest rank counts."""
        jobs = self.jobs()
        times = torch.zeros(len(jobs), _ROUNDS, dtype=torch.float64)
        for turn in range(_ROUNDS):
            for index, job in enumerate(jobs.values()):
                dist.barrier()
                began = self._now()
                job()
                times[index, turn] = self._now() - began
        times = times.to(self.device)
        dist.all_reduce(times, ReduceOp.MAX)
        return dict(zip(jobs, map(statistics.median, times.tolist()), strict=True))

    def _now(self) -> float:
        if self.is_gpu:
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def fields(self) -> dict[str, Any]:
        """The formulas of csrc/plan/parts.c, solved for their constants."""
        self.run_tiny()
        torch.optim.AdamW(self.tiny.parameters())  # It imports what any training does.
        resident_gib = system.peak_resident_nbytes() / GIB
        taken, side, ranks = self.seconds(), self.side, dist.get_world_size()
        long = taken["long"] / (6 * _DEPTH * side**3 / 2)
        short = taken["short"] / (6 * _DEPTH * _SHORT_SIDE * side**2)
        slope = max(0.0, (short - long) / (1 / _SHORT_SIDE - 2 / side))
        flop_s = max(long - 4 * slope / side, long / 2)
        half_size = slope / flop_s
        attended = 7 * 4 * self.length**2 * _HEAD * (1 + 2 * half_size / self.length)
        nbytes = self.elements * self.dtype.itemsize
        link_gb_s = 2 * nbytes * max(1 - 1 / ranks, 0.5) / taken["large"] / 1e9
        card_gib = self.is_gpu and torch.cuda.mem_get_info(self.device)[1] / GIB
        return {
            "precision": "bf16-true" if self.is_gpu else "32-true",
            "memory_gib": card_gib,
            "reserved_gib": Hardware.reserved_gib if self.is_gpu else resident_gib,
            "tflops": 1 / flop_s / 1e12,
            "memory_gb_s": 3 * nbytes / taken["memory"] / 1e9,
            "node_gb_s": link_gb_s,
            "network_gb_s": link_gb_s,
            "node_latency_us": 1e6 * taken["small"] / 10 / 2 / max(1, (ranks - 1).bit_length()),
            "layer_host_us": 1e6 * taken["layers"] / (_TINY.num_layers + 0.8),
            "dropout_ns": 0 if self.is_gpu else 1e9 * taken["dropout"] / (side**2 / 2),
            "matmul_efficiency": 1,
            "attention_efficiency": min(1, attended * flop_s / taken["attention"]),
            "memory_efficiency": 1,
            "link_efficiency": 1,
            "matmul_half_size": half_size,
            "overlaps": self.is_gpu,
            "fuses_dropout": self.is_gpu,
        }


def _main(folder: Path, rank: int, ranks: int) -> None:
    device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(
        "megapar" if device.type == "cpu" else "nccl",
        store=dist.FileStore(str(folder / "store"), ranks),
        rank=rank,
        world_size=ranks,
        timeout=timedelta(minutes=2),
    )
    fields = _Probe(device).fields()
    if rank == 0:
        (folder / "fields").write_text(json.dumps(fields))
    dist.destroy_process_group()


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
