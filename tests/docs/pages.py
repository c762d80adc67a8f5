"""The manual's pages, and the code, commands and links in them."""

import re
from functools import cache
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.docs.launcher import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHELLS = ("bash", "sh")


class Block(NamedTuple):
    language: str
    text: str


@cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def blocks(page):
    return [Block(t.info.strip(), t.content) for t in _tokens(page) if t.type in ("fence", "code_block")]


def spans(page):
    """What stands in backticks, but for the first column of a table whose heading is another program's name."""
    found, foreign, column, heading = [], False, 0, False
    for token in _tokens(page):
        heading = {"thead_open": True, "thead_close": False}.get(token.type, heading)
        column = 0 if token.type in ("tr_open", "tr_close") else column + (token.type in ("th_open", "td_open"))
        if heading and column == 1 and token.type == "inline":
            foreign = token.content.startswith(("FastVideo", "DiffSynth", "musubi-tuner"))
        if not (foreign and column == 1):
            found += [child.content for child in token.children or () if child.type == "code_inline"]
    return found


def links(page):
    return [t.attrs.get("href") or t.attrs["src"] for t in _inline(page) if t.type in ("link_open", "image")]


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = _tokens(page)
    titles = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def name(page):
    return page.name
