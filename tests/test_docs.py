"""The manual's links resolve, its glossary keeps its format, and its tutorial does what it says."""

import re
import runpy
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

from lanework.workbench.present import glossary

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def inline_tokens_of(page):
    return [child for token in tokens_of(page) for child in token.children or ()]


def anchors_of(page):
    """Return the anchors that GitHub makes from a page's headings."""
    tokens = tokens_of(page)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links_of(page):
    """Yield the file and the anchor of each link and picture that points into the repository."""
    for token in inline_tokens_of(page):
        if token.type in ("link_open", "image"):
            url = urlsplit(token.attrs.get("href") or token.attrs["src"])
            if not url.scheme:
                yield (page.parent / url.path).resolve() if url.path else page, url.fragment


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in relative_links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in relative_links_of(ROOT / "README.md")}
    assert [page.name for page in PAGES[1:] if page.resolve() not in linked] == []


def test_the_source_files_that_the_contributors_page_names_exist():
    code = [token.content for token in inline_tokens_of(DOCS / "contributing.md") if token.type == "code_inline"]
    paths = [text for text in code if re.fullmatch(r"\S+/\S+\.(py|js)", text)]
    assert paths
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "engine" / path).exists()] == []


def test_the_glossary_is_the_one_that_the_pages_use():
    regenerate = "python -m lanework.workbench.present.glossary > docs/glossary.md"
    assert (DOCS / "glossary.md").read_text(encoding="utf-8") == glossary.as_markdown() + "\n", regenerate
    assert [entry.term for entry in glossary.entries() if re.search(r"[`*\[\n]", entry.definition)] == []


def test_the_tutorials_loop_prints_what_the_tutorial_shows(tmp_path, monkeypatch, capsys):
    blocks = [token for token in tokens_of(DOCS / "tutorial.md") if token.type == "fence"]
    network, loop = [block.content for block in blocks if block.info == "python"]
    (output,) = [block.content for block in blocks if block.info == "text"]
    (tmp_path / "fork.py").write_text(network)
    (tmp_path / "loop.py").write_text(loop)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        runpy.run_path(str(tmp_path / "loop.py"))
    finally:
        sys.modules.pop("fork", None)
    assert capsys.readouterr().out == output
