"""The manual's snippets run, and its links lead somewhere.

A page's `python` blocks run in order, as one script. A `py` block, which needs hardware or changes
the process's settings, is only parsed.
"""

import ast
import dataclasses
import re
import runpy
from pathlib import Path

import pytest

import anfgrad as ag
from anfgrad.compiler.options import Options

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def script(text, language):
    """The blocks of one language, each on the lines that it has in the page."""
    code = ""
    for block in BLOCK.finditer(text):
        if block[1] == language:
            code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


def pages_with(language):
    found = [page for page in PAGES if script(read(page), language)]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return BLOCK.sub("", read(page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pages_with("python")
def test_snippets_run(page, tmp_path, monkeypatch):
    file = tmp_path / f"{page.stem}.py"  # Control flow is converted only where there is source.
    file.write_text(script(read(page), "python"), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(file))


@pages_with("py")
def test_other_snippets_are_python(page):
    assert ast.parse(script(read(page), "py"), page.name).body


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in read(PAGES[0])] == []


def test_reference_has_every_public_name_and_option():
    names = [*ag.__all__, *(field.name for field in dataclasses.fields(Options))]
    reference = read(ROOT / "docs/api.md")
    assert [name for name in names if not re.search(rf"`(ag\.)?{name}\b", reference)] == []
