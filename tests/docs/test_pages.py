"""The Python blocks of every page run, in order. One page: pytest tests/docs -k stacking.md

A page starts with the names that the README's example defines. A page that holds the comment
`<!-- continues averaging.md -->` also starts with those of that page's first block.
"""

import re
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    """Each block is compiled with its own line numbers, so that a failure points into the page."""
    text = page.read_text(encoding="utf-8")
    return [
        compile("\n" * text.count("\n", 0, found.start(1)) + found[1], page, "exec")
        for found in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    ]


def names_before(page):
    if page == README:
        return {"__name__": "__main__"}
    earlier = re.search(r"<!-- continues (\S+) -->", page.read_text(encoding="utf-8"))
    return dict(names_after_first_block(page.with_name(earlier[1]) if earlier else README))


@cache
def names_after_first_block(page):
    names = names_before(page)
    exec(blocks(page)[0], names)
    return names


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = names_before(page)
    for block in blocks(page):
        exec(block, names)


def test_the_readme_shows_the_table_that_its_example_prints():
    shown = re.search(r"```text\n(.*?)```", README.read_text(encoding="utf-8"), re.DOTALL)[1]
    printed = str(names_after_first_block(README)["result"])
    number = re.compile(r"-?\d+\.\d+")
    assert number.sub("", shown).split() == number.sub("", printed).split()
    expected = [float(value) for value in number.findall(printed)]
    assert [float(value) for value in number.findall(shown)] == pytest.approx(expected, abs=0.06)
