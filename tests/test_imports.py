"""Imports and includes point one way: down the table of rooms in docs/architecture.md."""

import ast
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
ROWS = re.findall(r"^\| (`.*?) \| (.*) \|$", (ROOT / "docs/architecture.md").read_text(), re.M)

LIGHTNING = {"lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"}
ROOMS_WITH_LIGHTNING = {"megapar/cli", "megapar/llm", "megapar/lightning"}
# Besides the rooms that the table calls so: what `--help`, `plan` and `checkpoint.read` need.
ALSO_FREE_OF_TORCH = ["checkpoint", "cli", "llm.config", "planning"]


def room_of(path):
    parts = Path(path).with_suffix("").parts
    return parts[0] if parts[0] == "kernels" else "/".join(parts[:2])


def rooms_in(cell):
    """The first path is whole, and those after it are in the same folder."""
    first, *others = (Path(name) for name in re.findall(r"`(.*?)`", cell))
    return [room_of(path) for path in (first, *(first.parent / name for name in others))]


def files(*patterns):
    return [path.relative_to(ROOT) for pattern in patterns for path in sorted(ROOT.glob(pattern))]


ROOMS = [room for cell, _ in ROWS for room in rooms_in(cell)]
# The package's two doors, `__init__.py` and `__main__.py`, are above every room.
MODULES = [path for path in files("megapar/**/*.py") if "/__" not in room_of(path)]
C_FILES = files("csrc/**/*.[ch]", "kernels/**/*.[ch]", "kernels/**/*.cu*")


def imports_of(path):
    """Wherever they stand: in functions and for type checkers too."""
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def includes_of(path):
    return re.findall(r'^\s*#\s*include\s*([<"])(.*?)[>"]', (ROOT / path).read_text(), re.M)


IMPORTS = [(path, name) for path in MODULES for name in imports_of(path)]


def upward(uses):
    """Of pairs of a file and a path that it uses, those that do not point down."""
    return [
        f"{path} uses {used}"
        for path, used in uses
        if room_of(used) not in ROOMS[ROOMS.index(room_of(path)) :]
    ]


def test_the_table_has_each_room_once():
    assert sorted(ROOMS) == sorted({room_of(path) for path in MODULES + C_FILES})


def test_imports_point_down():
    ours = [(path, name.split(".")) for path, name in IMPORTS if name.split(".")[0] == "megapar"]
    assert not upward((path, "/".join(parts)) for path, parts in ours)


def test_includes_point_down():
    ours = [(path, name) for path in C_FILES for mark, name in includes_of(path) if mark == '"']
    assert not upward((path, re.sub("^(?!kernels/)", "csrc/", name)) for path, name in ours)


def test_only_the_front_imports_lightning():
    users = {room_of(path) for path, name in IMPORTS if name.split(".")[0] in LIGHTNING}
    assert users == ROOMS_WITH_LIGHTNING


def test_only_the_binding_includes_python():
    users = {
        room_of(path)
        for path in C_FILES
        for _, name in includes_of(path)
        if name == "Python.h" or name.startswith("numpy/")
    }
    assert users == {"csrc/python"}


def test_what_is_free_of_torch_imports_without_it():
    rooms = [room for cell, job in ROWS if "free of torch" in job for room in rooms_in(cell)]
    assert "megapar/topology" in rooms
    paths = [path for path in MODULES if room_of(path) in rooms]
    names = [".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in paths]
    names += [f"megapar.{name}" for name in ALSO_FREE_OF_TORCH]
    program = f"import sys; sys.modules['torch'] = None; import {', '.join(names)}"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
