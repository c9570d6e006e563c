"""Check that the manual's relative links resolve, and that the README leads to every page."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *MANUAL]


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def relative_links(page):
    """Yield the file and the anchor of each link or image that has no URL scheme."""
    for block in parse(page):
        for token in block.children or ():
            target = token.attrs.get("href") or token.attrs.get("src")
            if target and not re.match(r"[a-z]+:", target):
                path, _, anchor = target.partition("#")
                yield ((page.parent / path).resolve() if path else page), anchor


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    tokens = parse(page)
    titles = [
        tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"
    ]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in relative_links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(MANUAL) - {path for path, _ in relative_links(README)} == set()
