"""The Python examples of the README and docs/ run as they are written."""

import os
import re
from pathlib import Path

import pytest

from benchmarks import pages
from tests.support import models
from tests.support.ranks import launch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


def run_example(code, folder):
    from torch.utils.data import DataLoader

    os.chdir(folder)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    names = {"model": models.llama(False, None), "loader": DataLoader(models.samples(4), 2)}
    exec(code, names)
    if "tp_plan" in names:
        assert names["tp_plan"] == models.PLAN  # The plan of the parity matrix.


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path):
    (tmp_path / "book.txt").write_text("All work and no play makes a dull model. " * 200)
    code = re.sub(r"max_steps=\d+", "max_steps=2", EXAMPLES[name])
    code = code.replace("gradient_clip_val=1.0)", "gradient_clip_val=1.0, max_epochs=1)")
    devices = re.search(r"(?:devices=|--nproc-per-node )(\d+)", code)
    launch(int(devices[1]) if devices else 2 if "dist." in code else 1, run_example, code, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, f"{target}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert set(re.findall(r"docs/([\w-]+\.md)", PAGES[0].read_text())) == {
        p.name for p in PAGES[1:]
    }


def test_a_benchmarks_tables_replace_its_own_and_nothing_else(tmp_path):
    (tmp_path / "docs").mkdir()
    readme, page = tmp_path / "README.md", tmp_path / "docs/page.md"
    readme.write_text("<!-- benchmarks.a -->\n| old |\n|---|\n\nText.\n")
    page.write_text("<!-- benchmarks.ab -->\n| kept |\n\n<!-- benchmarks.a -->\n| old |\n")
    tables = pages.tables_in("A note.\n| one |\n| \\1 |\n\n| two |")
    with pytest.raises(ValueError, match="a gave 1 tables, and the manual has 2"):
        pages.write("a", tables[:1], tmp_path)
    pages.write("a", tables, tmp_path)
    assert readme.read_text() == "<!-- benchmarks.a -->\n| one |\n| \\1 |\n\nText.\n"
    assert page.read_text().endswith("| kept |\n\n<!-- benchmarks.a -->\n| two |\n")
