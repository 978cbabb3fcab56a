"""Linux's primitives stay in two files, and a build without them trains, saves and resumes."""

import contextlib
import io
import mmap
import multiprocessing
import os
import pickle
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megapar import checkpoint, system
from megapar.cli import main
from tests.support import models, ranks
from tests.support.building import run
from tests.support.processes import ROOT, Job
from tests.support.saving import At
from tests.support.training import Layout, batches_of, fit, reference

C_FILES = [*ROOT.glob("csrc/**/*.[ch]"), *ROOT.glob("kernels/**/*.[ch]")]
HEADERS = """
    assert ctype errno float inttypes limits math signal stdalign stdarg stdatomic stdbool stddef
    stdint stdio stdlib string time
    dlfcn fcntl pthread sched sys/mman sys/stat sys/types sys/uio unistd
    arm_neon emmintrin immintrin Python numpy/arrayobject
"""  # C's, POSIX's, the compiler's and Python's.
LINUX_IN_PYTHON = re.compile(
    r"""["']/(proc|sys|dev/shm)\b|\bMADV_|\bmalloc_trim|\bprctl|\bselect\.epoll|\bru_maxrss"""
    r"|\bos\.(sched_[gs]etaffinity|memfd_create|pidfd_open|eventfd|pipe2|posix_fa\w+|fdatasync"
    r"|O_DIRECT|O_TMPFILE|O_PATH|copy_file_range|splice|unshare|setns|getrandom|\w+xattr)\b"
    r"|\bsignal\.(pidfd_send_signal|sigtimedwait|sigwaitinfo|SIGRT\w+)\b"
    r"|\bsocket\.(TCP_KEEPIDLE|TCP_USER_TIMEOUT|SO_PEERCRED)\b"
)
POSIX_FLAGS = ["-std=c11", "-D_POSIX_C_SOURCE=200809L", "-DMP_POSIX_ONLY", "-Icsrc", "-I."]
ROWS, GLOBAL_BATCH, STOP = models.samples(16), 4, 2
WIDE = np.arange(64 * 8192, dtype=np.float32).reshape(64, -1)


def test_one_c_file_includes_headers_beyond_posix():
    usual = {f"{name}.h" for name in HEADERS.split()}
    beyond = [p for p in C_FILES if set(re.findall(r"#include <(.*)>", p.read_text())) - usual]
    assert beyond == [ROOT / "csrc/base/linux.c"]


def test_the_core_calls_only_what_posix_declares():
    plain = [path for path in C_FILES if path.suffix == ".c" and path.parent.name != "python"]
    callers = [p for p in plain if re.search(r"<(fcntl|pthread|unistd|sys/\w+)\.h>", p.read_text())]
    assert len(callers) > 5
    run("cc", "-fsyntax-only", "-Werror", *POSIX_FLAGS, *callers, cwd=ROOT)


def test_one_python_file_names_what_only_linux_has():
    naming = [p for p in ROOT.glob("megapar/**/*.py") if LINUX_IN_PYTHON.search(p.read_text())]
    assert naming == [ROOT / "megapar/system.py"]


# ---- A process that has imported the other build ----


def without_linux(layout):
    """Fork the ranks, which leave their results in the working directory."""
    for name in "sched_getaffinity", "preadv", "memfd_create":
        delattr(os, name)
    del mmap.MADV_HUGEPAGE
    port, context = ranks.free_port(), multiprocessing.get_context("fork")
    processes = [context.Process(target=rank, args=(layout, n, port)) for n in range(layout.ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))


def rank(layout, number, port):
    def forbid(event, arguments):
        if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
            raise FileNotFoundError(arguments[0])

    def train(seed, **arguments):
        torch.manual_seed(seed)
        options = models.PLAIN_OPTIONS | {"micro_batch_size": 1, "ckpt_async_save": True}
        loader = layout.loader(ROWS, GLOBAL_BATCH)
        return fit(layout, models.plain(True, sgd), loader, options, **arguments)

    ranks.become(number, layout.ranks, port)
    sys.addaudithook(forbid)
    savers = [At(step, lambda trainer: trainer.save_checkpoint("saved")) for step in (1, STOP)]
    found = {"whole": train(0, callbacks=savers), "resumed": train(1, ckpt_path="saved")}
    found["shares_memory"] = dist.group.WORLD.shares_memory

    # Written whole and read in columns, first in runs that Linux maps, then in ones it scatters.
    checkpoint.save({"w": piece(torch.from_numpy(WIDE), 0)}, "wide").wait()
    found["columns"] = [torch.zeros(64, width) for width in (4096, 7168)]
    for columns in found["columns"]:
        checkpoint.load({"w": piece(columns, 1024)}, "wide")

    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["doctor"])
    found["doctor"] = " ".join(output.getvalue().split())
    found["machine"] = system.usable_cores(), system.memory_nbytes()
    Path(f"found-{number}").write_bytes(pickle.dumps(found))
    dist.destroy_process_group()


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)


def piece(data, column):
    return checkpoint.ShardedTensor("w", data, WIDE.shape, (0, column), dist.get_rank())


# ---- The builds ----

SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")  # Another Python's modules may lie beside ours.


def two_modules(folder):
    """Those that call the system, unoptimised, among the others of the usual build."""
    shutil.copytree(ROOT / "megapar", folder / "megapar")
    flags = ["-shared", "-fPIC", "-pthread", "-DMP_POSIX_ONLY", "-Icsrc", "-fvisibility=hidden"]
    flags += [f"-I{sysconfig.get_path('include')}", f"-I{np.get_include()}"]
    for name in "comm", "checkpoint":
        patterns = "base/*.c", f"{name}/*.c", f"python/{name}*.c", "python/binding.c"
        sources = [path for pattern in patterns for path in ROOT.glob(f"csrc/{pattern}")]
        module = folder / "megapar/_core" / (name + SUFFIX)
        run("cc", *flags, *sources, "-o", module, cwd=ROOT)


def by_setup(folder):
    shutil.copytree(ROOT / "megapar", folder / "megapar", ignore=shutil.ignore_patterns("*.so"))
    build = "setup.py", "build_ext", "--build-lib", folder, "--build-temp", folder / "objects"
    run(sys.executable, *build, cwd=ROOT, CPPFLAGS="-DMP_POSIX_ONLY")


@pytest.mark.parametrize(
    ("build", "layout"),
    [
        (two_modules, Layout(pp=2)),
        pytest.param(by_setup, Layout(tp=2, dp=2), marks=pytest.mark.exhaustive),
    ],
    ids=["two modules", "all modules"],
)
def test_a_build_without_linux_trains_over_gloo_and_keeps_checkpoints(tmp_path, build, layout):
    build(tmp_path)
    symbols = run("nm", "-u", *tmp_path.glob(f"megapar/_core/c[oh]*{SUFFIX}"), cwd=tmp_path)
    assert "pwrite" in symbols and not re.search("memfd|syscall|madvise|sync_file|_np", symbols)

    # Python looks in its working directory first.
    script = f"from tests.test_portability import *; without_linux({layout!r})"
    with Job(tmp_path).python("-c", script) as job:
        assert job.end() == [0], job.output
    found = pickle.loads((tmp_path / "found-0").read_bytes())
    assert not found["shares_memory"]
    assert "System calls POSIX only" in found["doctor"]
    assert "megapar through gloo" in found["doctor"]
    assert found["machine"][0] >= system.usable_cores()
    assert found["machine"][1] >= system.memory_nbytes()

    torch.manual_seed(0)
    expected = reference(models.plain(True, sgd), batches_of(ROWS, GLOBAL_BATCH))
    found["whole"].assert_equals(expected)
    found["resumed"].assert_equals(expected.since(STOP))
    for columns in found["columns"]:
        assert np.array_equal(columns, WIDE[:, 1024:][:, : columns.shape[1]])
    # The second save has replaced the first and left nothing behind, and this build reads it.
    assert not list(tmp_path.glob(".megapar*"))
    assert main(["checkpoint", "verify", str(tmp_path / "saved")]) == 0
