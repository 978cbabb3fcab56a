"""Runs the CPU benchmarks, and writes their tables and the plot into the manual.

    python -m benchmarks [NAME ...]

Run nothing else meanwhile. Each benchmark also runs alone, as `python -m benchmarks.NAME`, and then
only prints.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from benchmarks import pages

ARGUMENTS = {
    "gpt": [],
    "optimizer": [],
    "collectives": [],
    "hosts": ["--repeats", "5"],
    "scaling": [],
    "sharding": [],
    "context": ["--comm-types", "p2p", "all_gather", "a2a"],
    "experts": ["--repeats", "3"],
    "pipeline": ["--repeats", "2"],
    "search": [],
    "checkpoints": [],
    "checkpoint_plans": [],
    "published": [],
    "planning": [],
}
NAMES = ["steps", *ARGUMENTS]
HEADLINES = {
    "dp2": "Data parallel | DDP or ZeroRedundancyOptimizer",
    "tp2": "Tensor parallel | DTensor",
    "pp2": "Pipeline | `torch.distributed.pipelining`",
    "fsdp2": "Full sharding | FSDP2, tuned",
    "one": "One rank | Stock Lightning",
}


def machine():
    from megapar._core import kernels

    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = f"{named[1] if named else platform.machine()} ({kernels.isas()[0]})"
    versions = platform.python_version(), *map(metadata.version, ("torch", "lightning"))
    heads = "CPU", "cores", "Python", "torch", "Lightning"
    return pages.markdown(heads, [(cpu, len(os.sched_getaffinity(0)), *versions)])


def whole_steps():
    """Draw the plot, and return the README's table and the manual's."""
    from benchmarks import plot, steps

    rows = steps.compare(repeats=9)
    plot.draw(rows, pages.ROOT / "docs/steps.svg")
    gains = {(r.layout, r.model): f"{steps.best(r.peers) / steps.best(r.ours):.2f}" for r in rows}
    lines = [(title, gains[key, "small"], gains[key, "wide"]) for key, title in HEADLINES.items()]
    headline = pages.markdown(("Layout", "Peer", "Small model", "Wide model"), lines)
    return f"{headline}\n{steps.table(rows)}"


def run(name):
    if name == "steps":
        return whole_steps()
    command = [sys.executable, "-m", f"benchmarks.{name}", *ARGUMENTS[name]]
    return subprocess.check_output(command, cwd=pages.ROOT, text=True)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}")
    names = parser.parse_args().names or NAMES
    if unknown := [name for name in names if name not in NAMES]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(NAMES)}")
    if names == NAMES:
        pages.write("machine", [machine()])
    failures = []
    for name in names:
        print(f"benchmarks.{name}", flush=True)
        try:
            print(output := run(name), flush=True)
            pages.write(name, pages.tables_in(output))
        except (subprocess.CalledProcessError, ValueError) as error:
            failures.append(f"The figures of {name} stay as they were: {error}")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
