"""docs/api.md lists every public name and command and no other, and each name has a docstring."""

import importlib
import re
from pathlib import Path

import pytest

from megapar.cli import main

MODULES = ["megapar", "megapar.checkpoint", "megapar.lightning", "megapar.llm", "megapar.nn"]
PAGE = (Path(__file__).parents[1] / "docs/api.md").read_text()


def listed(heading):
    """The names that are links in the first column of a section's tables."""
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
    return sorted(re.findall(r"\[`(.*?)`\]\(", " ".join(cells)))


def commands_under(words, capsys):
    """As `--help` shows them."""
    with pytest.raises(SystemExit):
        main([*words, "--help"])
    choices = re.search(r"\{(\S*)\}\s+\.\.\.", capsys.readouterr().out)
    if choices is None:
        return [" ".join(["megapar", *words])]
    found = (commands_under([*words, word], capsys) for word in choices[1].split(","))
    return [name for names in found for name in names]


@pytest.mark.parametrize("name", MODULES)
def test_the_reference_lists_the_public_names(name):
    assert listed(f"`{name}`") == sorted(importlib.import_module(name).__all__)


def test_the_reference_lists_the_commands(capsys):
    assert listed("Commands") == sorted(commands_under([], capsys))


@pytest.mark.parametrize("name", MODULES)
def test_each_public_name_has_a_docstring_of_its_own(name):
    module = importlib.import_module(name)
    texts = {each: getattr(module, each).__doc__ or "" for each in module.__all__}
    # A dataclass without one is given its signature.
    assert not [each for each, text in texts.items() if not text or text.startswith(f"{each}(")]
