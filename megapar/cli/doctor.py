"""`megapar doctor`: what this installation can use on this machine. It starts no ranks."""

import argparse
import os
import platform
from collections.abc import Callable, Iterator
from datetime import timedelta
from importlib import metadata

import torch
import torch.distributed as dist

from megapar import system
from megapar._core import kernels, nccl
from megapar.cuda import extension, gate
from megapar.distributed.rendezvous import connect
from megapar.errors import CommError

_Rows = Iterator[tuple[str, str]]

_PACKAGES = ("megapar", "torch", "lightning", "numpy", "transformers", "peft")
_POSIX_ONLY = "POSIX only: no shared memory, and a checkpoint is replaced in two renames"


def run(args: argparse.Namespace) -> None:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    _section("Build", _build())
    _section("Devices", _devices(gpus))
    _section("Libraries", _libraries(bool(gpus)))
    _section("Transports", _transports(bool(gpus)))
    is_well = [_check_kernels(device) for device in gpus]
    if not all(is_well):
        raise SystemExit(1)


def _section(title: str, rows: _Rows) -> None:
    print(title)
    for name, value in rows:
        print(f"  {name:<16}{value}", flush=True)


def _or_why_not(find: Callable[[], str]) -> str:
    try:
        return find()
    except (extension.Unavailable, CommError, RuntimeError) as error:
        return f"no: {error}"


def _build() -> _Rows:
    def describe() -> str:
        return f"yes, with CUDA {extension.dotted(extension.core().versions()[0])}"

    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "System calls", "Linux's" if system.ON_LINUX else _POSIX_ONLY
    yield "CPU kernels", ", ".join(kernels.isas())
    yield "CUDA kernels", _or_why_not(describe)


def _devices(gpus: list[torch.device]) -> _Rows:
    yield "cpu", f"{os.cpu_count()} cores, of which torch uses {torch.get_num_threads()}"
    for device in gpus:
        its = torch.cuda.get_device_properties(device)
        yield str(device), f"{its.name}, sm_{its.major}{its.minor}, {its.total_memory >> 30} GiB"
    if not gpus:
        is_for_cpus = torch.version.cuda is None
        yield "cuda", "none: " + ("torch is a CPU build" if is_for_cpus else "torch finds no GPU")


def _libraries(has_gpus: bool) -> _Rows:
    for package in _PACKAGES:
        try:
            yield package, metadata.version(package)
        except metadata.PackageNotFoundError:
            yield package, "not installed"
    if has_gpus:
        yield "torch's CUDA", str(torch.version.cuda)
        yield "CUDA driver", _or_why_not(lambda: extension.dotted(extension.core().versions()[1]))
        yield "cuBLAS", _or_why_not(lambda: _dotted(extension.find_blas()))
        yield "NCCL", _or_why_not(lambda: _dotted(nccl.version()))


def _transports(has_gpus: bool) -> _Rows:
    shared = connect(dist.HashStore(), 0, (0,), timedelta(seconds=10))
    if shared is not None:
        shared.close()
    yield "megapar", "yes, in shared memory" if shared else "through gloo: no shared memory here"
    yield "gloo", "yes" if dist.is_gloo_available() else "no: torch was built without it"
    if not has_gpus:
        yield from (("nccl", "no: it needs a GPU"), ("megapar_nccl", "no: it needs a GPU"))
        return
    yield "nccl", "yes" if dist.is_nccl_available() else "no: torch was built without it"
    yield "megapar_nccl", _or_why_not(lambda: f"yes, on NCCL {_dotted(nccl.version())}")


def _check_kernels(device: torch.device) -> bool:
    if extension.is_switched_off():
        print(f"Kernels on {device}: not used, since MEGAPAR_CUDA=0")
        return True
    faults = gate.self_check(device)
    rows = (
        (name, f"not used: {why}" if why else "agrees with torch") for name, why in faults.items()
    )
    _section(f"Kernels on {device}", rows)
    return not any(faults.values())


def _dotted(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"
