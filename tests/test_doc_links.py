"""Every relative link in the README, the changelog and the docs leads to a file, and to a heading in it."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """The names that GitHub gives the page's headings. It numbers one that repeats."""
    blocks, names = parse(page), set()
    for index, block in enumerate(blocks):
        if block.type == "heading_open":
            title = "".join(part.content for part in blocks[index + 1].children)
            name = first = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            repeats = 0
            while name in names:
                repeats += 1
                name = f"{first}-{repeats}"
            names.add(name)
    return names


def links(page):
    for block in parse(page):
        for part in block.children or []:
            if part.type in ("link_open", "image"):
                yield part.attrGet("href") or part.attrGet("src")


def broken_links(page):
    broken = []
    for link in links(page):
        url = urlsplit(link)
        if url.scheme:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        if not target.exists() or (url.fragment and unquote(url.fragment) not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# 1. The `tune` command\n# Twice\n# Twice\n```sh\n# comment\n```\n"
        "[a](#1-the-tune-command) [b](page.md#twice-1) [c](https://example.com/x) `[d](code.md)`\n\n"
        "| [e](gone.md) | ![f](gone.png) |\n| --- | --- |\n| [g](#comment) | [h](page.md#twice-2) |\n"
    )
    assert broken_links(page) == ["gone.md", "gone.png", "#comment", "page.md#twice-2"]
