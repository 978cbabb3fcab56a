"""The sdist and the wheel hold all that is needed and nothing else, and work once installed."""

import json
import sys
import sysconfig
import tarfile
import zipfile
from importlib import metadata

import pytest

from tests.support.building import clone, files_in, run, sdist, tracked_files

# What work leaves in a checkout.
LITTER = [
    "megapar/_core/comm.cpython-39-darwin.so",
    "megapar/__pycache__/engine.cpython-311.pyc",
    "tests/__pycache__/conftest.cpython-311.pyc",
    "examples/lightning_logs/version_0/metrics.csv",
    "runs/demo/run.json",
    "build/c/test_comm",
    ".venv/pyvenv.cfg",
    "notes.txt",
]
MODEL = {
    "num_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "seq_length": 16,
    "vocab_size": 256,
}
READ = """
import sys
from megapar import checkpoint
assert checkpoint.__file__.startswith(sys.prefix)
print({key: array.shape for key, array in checkpoint.read(sys.argv[1]).items()})
"""


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    source = clone(tmp_path_factory.mktemp("source"))
    for name in LITTER:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).touch()
    return sdist(source, tmp_path_factory.mktemp("dist"))


def package_files():
    return {name for name in tracked_files() if name.startswith("megapar/")}


def test_the_sdist_is_the_repository(archive):
    with tarfile.open(archive) as tar:
        names = {member.name.partition("/")[2] for member in tar if member.isfile()}
    generated = {name for name in names if name.startswith("megapar.egg-info/")}
    assert names - generated - {"PKG-INFO", "setup.cfg"} == tracked_files()


def test_every_file_of_the_package_goes_from_the_sdist_into_a_build(archive, tmp_path):
    run("tar", "-xzf", archive, "--strip-components=1", cwd=tmp_path)
    run(sys.executable, "setup.py", "build_py", "--build-lib", "out", cwd=tmp_path)
    assert files_in(tmp_path / "out") == package_files()


@pytest.mark.exhaustive
def test_the_wheel_works_with_its_declared_dependencies_alone(archive, tmp_path):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    python, megapar = tmp_path / "venv/bin/python", tmp_path / "venv/bin/megapar"
    pip = python, "-m", "pip"
    run(*pip, "wheel", "--no-deps", "--no-cache-dir", archive, cwd=tmp_path)  # Isolated: no torch.
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as contents:
        names = set(contents.namelist())
    stubs = {name for name in package_files() if name.endswith(".pyi") and "cuda" not in name}
    modules = {name.removesuffix(".pyi") + sysconfig.get_config_var("EXT_SUFFIX") for name in stubs}
    assert {name for name in names if ".dist-info/" not in name} == package_files() | modules
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)

    torch = f"torch=={metadata.version('torch').partition('+')[0]}"
    for package in torch, wheel:
        run(*pip, "install", "--no-compile", package, cwd=tmp_path)
    work = tmp_path / "elsewhere"
    work.mkdir()
    (work / "model.json").write_text(json.dumps(MODEL))
    assert "yes, in shared memory" in run(megapar, "doctor", cwd=work)
    train = "train --config model.json --accelerator cpu --devices 2 --pp 2 --steps 2 --out out"
    run(megapar, *train.split(), cwd=work)
    saved = "out/checkpoints/step=2.ckpt"
    run(megapar, "checkpoint", "verify", saved, cwd=work)
    assert "(32, 32)" in run(python, "-c", READ, saved, cwd=work)
    plan = "plan --config model.json --gpus 4 --hardware h100-80gb --global-batch 8 --json"
    assert json.loads(run(megapar, *plan.split(), cwd=work))[0]["step_seconds"] > 0
