"""Times all that one rank computes to plan a save or a load of many chunks. No file is touched.

    python -m benchmarks.checkpoint_plans [--ranks 16384] [--chunks 100000 1000000 10000000]

Each tensor is a grid with one cell for each rank. "Replicated" has the same number of pieces, each
held by eight ranks. A figure is the fastest of three runs, in seconds of processor time.
"""

import argparse
import struct
import time

import numpy as np

from megapar._core import checkpoint as core
from megapar.checkpoint._plan import Holdings, plan_save, tasks_of

TP, CELL = 8, 64


def seconds(work):
    times = []
    for _ in range(3):
        began = time.process_time()
        result = work()
        times.append(time.process_time() - began)
    return min(times), result


def pieces_of(rank, ranks, count, replicas=1):
    shape = (ranks // replicas // TP * CELL, TP * CELL)
    row, column = divmod(rank // replicas, TP)
    box = (row * CELL, column * CELL), (CELL, CELL)
    return [(f"decoder.layers.{i}.mlp.weight", "float32", 4, shape, *box) for i in range(count)]


def holdings_of(ranks, count, replicas):
    def encode(rank):
        role = core.REPLICA if rank % replicas else core.MAIN
        return core.holdings(tuple((*p, role) for p in pieces_of(rank, ranks, count, replicas)))

    return [Holdings(encode(rank), 0) for rank in range(ranks)]


def description_of(rank, ranks, count):
    """What a rank reports once it has written its file, but for the checksum."""

    def numbers(*values):
        return struct.pack(f"<{len(values)}q", *values)

    nbytes = 4 * CELL * CELL
    parts = [b"MEGAPAR\0", numbers(1, 1), b"rank-%05d.safetensors\0" % rank]
    parts.append(numbers((count + 1) * nbytes, nbytes, nbytes, 0, count))
    for i, (key, _, _, shape, (top, left), _) in enumerate(pieces_of(rank, ranks, count)):
        parts.append(key.encode() + b"\0float32\0" + numbers(4, 2, *shape, 1))
        parts.append(numbers(0, (i + 1) * nbytes, 0, top, top + CELL, left, left + CELL))
    return b"".join(parts)


def sealed(bodies):
    """Append its CRC32C to each of these equally long strings."""
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * np.uint32(0x82F63B78)
    crcs = np.full(len(bodies), 0xFFFFFFFF, np.uint32)
    for column in np.frombuffer(b"".join(bodies), np.uint8).reshape(len(bodies), -1).T:
        crcs = (crcs >> 8) ^ table[crcs.astype(np.uint8) ^ column]
    return tuple(body + struct.pack("<q", crc) for body, crc in zip(bodies, ~crcs, strict=True))


def open_and_search(index):
    """Parse, prove and arrange the index; then find a rank's chunks under another grid."""
    reader = core.Reader(".", index)
    found = [reader.search(key, (CELL // 2, 0), (CELL, 2 * CELL)) for key in reader.tensors()]
    if any(len(chunks) != 4 for chunks in found):
        raise RuntimeError("a search found the wrong chunks")


def measure(ranks, count):
    sharded, replicated = (holdings_of(ranks, count, replicas) for replicas in (1, 8))
    yield seconds(lambda: plan_save(sharded))[0]
    yield seconds(lambda: plan_save(replicated))[0]
    descriptions = sealed([description_of(rank, ranks, count) for rank in range(ranks)])
    elapsed, index = seconds(lambda: core.merge(descriptions))
    yield elapsed
    yield seconds(lambda: open_and_search(index))[0]
    yield seconds(lambda: tasks_of(replicated, must_tile=False))[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=16384)
    parser.add_argument("--chunks", type=int, nargs="+", default=[10**5, 10**6, 10**7])
    args = parser.parse_args()
    print("| chunks | save | save, replicated | the index | load | sharing a replicated load |")
    print("|---" * 6 + "|")
    for chunks in args.chunks:
        count = -(-chunks // args.ranks)
        cells = " | ".join(f"{each:.3f}" for each in measure(args.ranks, count))
        print(f"| {count * args.ranks:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
