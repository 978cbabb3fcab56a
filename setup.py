"""Builds the C core: one extension module in `megapar._core` for each subject.

The CUDA module is built if `nvcc` is found, and a failure only leaves it out. MEGAPAR_CUDA=0 does
not try, and MEGAPAR_CUDA=1 makes a failure an error.
"""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# A module is its binding, csrc/python/<name>*.c, and the plain C of these folders.
MODULES = {
    "topology": ["csrc/topology"],
    "schedule": ["csrc/schedule"],
    "shard": ["csrc/shard"],
    "kernels": ["kernels", "kernels/cpu"],
    "comm": ["csrc/comm"],
    "nccl": ["csrc/nccl"],
    "checkpoint": ["csrc/checkpoint"],
    "dataset": ["csrc/dataset"],
    "signals": [],
    "plan": ["csrc/plan", "csrc/schedule", "csrc/shard", "csrc/topology"],
}

# No contraction into FMA: a vector kernel and its scalar twin must round alike.
FLAGS = ["-std=c11", "-O3", "-ffp-contract=off", "-fvisibility=hidden"]
FLAGS += ["-fno-math-errno", "-fno-trapping-math"]  # Or loops with roots or choices stay scalar.
NVCC_FLAGS = ["-std=c++20", "-O3", "--fmad=false", "-Icsrc", "-I."]
NVCC_FLAGS += ["-Xcompiler=-fPIC,-fvisibility=hidden,-ffp-contract=off"]
NVCC_FLAGS += ["-Xptxas=--warn-on-spills,--warn-on-local-memory-usage"]
ARCHITECTURES = ["80", "90", "100"]  # Later GPUs compile the PTX of the last.


def extension(name: str, folders: list[str]) -> Extension:
    stems = ["csrc/python/binding", f"csrc/python/{name}*", "csrc/base/*"]
    stems += [f"{folder}/*" for folder in folders]
    return Extension(
        f"megapar._core.{name}",
        sources=sorted(path for stem in stems for path in glob(f"{stem}.c")),
        depends=sorted(path for stem in [*stems, "csrc/python/*"] for path in glob(f"{stem}.h")),
        include_dirs=["csrc", ".", numpy.get_include()],
        define_macros=[("_GNU_SOURCE", None), ("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=[*FLAGS, "-Wall", "-Wextra", "-pthread"],
        extra_link_args=["-pthread"],
        libraries=["m", "dl"] if sys.platform == "linux" else ["m"],
    )


def find_nvcc() -> str | None:
    chosen = [f"{home}/bin"] if (home := os.environ.get("CUDA_HOME")) else []
    places = [*chosen, *os.get_exec_path(), "/usr/local/cuda/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(places))


def cuda_extensions() -> list[Extension]:
    wish = os.environ.get("MEGAPAR_CUDA", "")
    if wish not in ("", "0", "1"):
        raise SystemExit(f"MEGAPAR_CUDA={wish!r} must be 0 or 1. Unset it to build if possible.")
    if wish == "1" and not find_nvcc():
        raise SystemExit("MEGAPAR_CUDA=1 needs nvcc. Put it on the PATH, or set CUDA_HOME.")
    if wish == "0" or not find_nvcc():
        return []
    module = extension("cuda", ["kernels", "kernels/cuda"])
    module.depends += sorted(glob("kernels/cuda/*.cu*"))
    module.optional = wish != "1"
    # The runtime is linked in and hidden, so that it neither needs nor meets torch's.
    module.libraries += ["cudart_static", "stdc++", "rt"]
    module.extra_link_args.append("-Wl,--exclude-libs,ALL")
    return [module]


def nvcc(*arguments: str) -> str:
    command = [find_nvcc() or "nvcc", *arguments]
    try:
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise CompileError(f"{error}\n{getattr(error, 'output', '')}") from None


class BuildWithCuda(build_ext):
    def build_extension(self, ext: Extension) -> None:
        if kernels := [path for path in ext.depends if path.endswith(".cu")]:
            known = nvcc("--list-gpu-code").split()
            codes = [
                (number, f"sm_{number}") for number in ARCHITECTURES if f"sm_{number}" in known
            ]
            codes += [(number, f"compute_{number}") for number, _ in codes[-1:]]
            targets = [f"-gencode=arch=compute_{number},code={code}" for number, code in codes]
            os.makedirs(self.build_temp, exist_ok=True)

            def compiled(source: str) -> str:
                result = f"{self.build_temp}/{Path(source).name}.o"
                print(nvcc(*NVCC_FLAGS, *targets, "-c", source, "-o", result), end="")
                return result

            with ThreadPoolExecutor(os.cpu_count()) as pool:
                ext.extra_objects = list(pool.map(compiled, kernels))
            ext.library_dirs += re.findall(r'"-L([^"]*)"', nvcc("--dryrun", "-c", kernels[0]))
        super().build_extension(ext)


setup(
    ext_modules=[extension(name, folders) for name, folders in MODULES.items()] + cuda_extensions(),
    cmdclass={"build_ext": BuildWithCuda},
)
