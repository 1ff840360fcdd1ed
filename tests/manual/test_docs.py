"""Every `python` block in the manual runs on two ranks, and every link leads somewhere."""

import os
import re
import runpy
from pathlib import Path

import pytest

import commbackend as cb

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {
    f"{page.name}:{text.count(chr(10), 0, match.start()) + 1}": match[1]
    for page in PAGES
    for text in [page.read_text()]
    for match in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
}


@pytest.mark.parametrize("place", SNIPPETS)
def test_a_snippet_runs(processes, tmp_path, place):
    script = tmp_path / "snippet.py"
    script.write_text(SNIPPETS[place])

    def rank():
        os.chdir(tmp_path)
        runpy.run_path(str(script), run_name="__main__")

    outcomes = processes(rank, 2)
    assert [(outcome.exit_code, outcome.traceback) for outcome in outcomes] == [(0, "")] * 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_is_in_the_manual():
    # The reference is generated from these very names, so it proves nothing.
    manual = "".join(page.read_text() for page in PAGES if page.name != "reference.md")
    assert [name for name in cb.__all__ if not re.search(rf"\b{name}\b", manual)] == []
