"""The manual's pages, parsed into code blocks, passages of text and links."""

import re
from collections import namedtuple

from markdown_it import MarkdownIt

from tests.docs.launcher import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "benchmarks/README.md", ROOT / "toy/README.md"]
OTHER_TRAINERS = ("FastVideo", "DiffSynth-Studio", "musubi-tuner")

Passage = namedtuple("Passage", "section code")
"""A paragraph, list item, table row or command: the anchor of the heading above it, and the code that it holds."""


def name(page):
    return page.relative_to(ROOT).as_posix()


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, language):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == language]


def commands(block):
    return [line for line in re.sub(r"(^|\s)#.*", "", block).replace("\\\n", " ").splitlines() if line]


def links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    return [token.attrs.get("href") or token.attrs["src"] for token in inline if token.type in ("link_open", "image")]


def passages(page):
    """Every passage, without the first column of a table that another trainer's name heads."""
    found, section, foreign = [], "", False
    parsed = tokens(page)
    for index, token in enumerate(parsed):
        if token.type == "heading_open":
            section = re.sub(r"[^\w\- ]", "", parsed[index + 1].content.lower()).replace(" ", "-")  # as GitHub does
        if token.type == "thead_open":
            foreign = parsed[index + 3].content in OTHER_TRAINERS
        if token.type in ("heading_open", "paragraph_open", "tr_open"):
            found.append(Passage(section, []))
        elif token.type == "fence" and token.info in ("bash", "text"):
            found += [Passage(section, [command]) for command in commands(token.content)]
        elif token.type == "inline" and not (foreign and parsed[index - 2].type == "tr_open"):
            found[-1].code.extend(child.content for child in token.children if child.type == "code_inline")
    return found
