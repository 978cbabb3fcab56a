"""Building megapar as its users do, away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

# Nothing leads back to the checkout, and no build waits for nvcc.
_ENVIRONMENT = {"PYTHONPATH": "", "MEGAPAR_CUDA": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}


def run(*command, cwd, **variables):
    """Return what the command prints, once it has succeeded."""
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | _ENVIRONMENT | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1800,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def tracked_files():
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    names = run("git", "ls-files", "-z", cwd=ROOT).split("\0")
    return {name for name in names if (ROOT / name).is_file()}


def clone(folder):
    """Copy the tracked files into `folder`, as they are now."""
    for name in tracked_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


def sdist(source, folder):
    build = f"from setuptools.build_meta import build_sdist; build_sdist({str(folder)!r})"
    run(sys.executable, "-c", build, cwd=source)
    (archive,) = folder.glob("*.tar.gz")
    return archive


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
