"""Splitting CSV text into cells without losing any of it.

Python's `csv` drops the quotes of `"Stop" says the sign`, lets an unclosed quote swallow the lines after it, and does
not tell which cells were quoted, which is what shows whether a comma may be part of a caption.
"""

import re
from collections.abc import Sequence
from itertools import pairwise

from reeltune.common.data.rows import MEDIA_SUFFIXES, suffix

_NUMBER_OR_GAP = re.compile(r"[-+\d.,:/ex%\s]*|n/?a|nan|null|none|unknown|true|false", re.IGNORECASE)


class Quoted(str):
    """A cell that was in double quotes, without them."""

    __slots__ = ()


class Unclosed(str):
    """A cell that opens a quote which nothing closes."""

    __slots__ = ()


def parse(text: str, delimiter: str) -> list[list[str]]:
    """The cells of each line that is not blank. A cell is quoted only if all of it is; any other stays as typed."""
    mark = re.escape(delimiter)
    cell_pattern = re.compile(rf' *+"((?:[^"]++|"")*+)" *(?={mark}|\n|\Z)|[^{mark}\n]*')
    lines, position = [], 0
    while position < len(text):
        end = _line_end(text, position)
        if text.find('"', position, end) < 0:
            cells, position = text[position:end].split(delimiter), end + 1
        else:
            cells, more = [], True
            while more and (match := cell_pattern.match(text, position)):
                if match[1] is not None:
                    cells.append(Quoted(match[1].replace('""', '"')))
                elif match[0].lstrip(" ").startswith('"') and text.count('"', position, _line_end(text, position)) < 2:
                    cells.append(Unclosed(match[0]))
                else:
                    cells.append(match[0])
                position, more = match.end() + 1, text.startswith(delimiter, match.end())
        if any(cell.strip() for cell in cells):
            lines.append(cells)
    return lines


def _line_end(text: str, position: int) -> int:
    end = text.find("\n", position)
    return len(text) if end < 0 else end


def _holds_numbers(lines: Sequence[Sequence[str]], column: int) -> bool:
    cells = [line[column].strip() for line in lines if column < len(line) and line[column].strip()]
    return 2 * sum(bool(_NUMBER_OR_GAP.fullmatch(cell)) for cell in cells) >= len(cells)


class SplitFinder:
    """Finds unquoted cells that seem to go on in the next: `a cat, sleeping` under the header `caption,fps`.

    The next cell is words, and either its column holds numbers, or it follows a space as no cell before it does.
    """

    def __init__(self, header: Sequence[str], body: Sequence[Sequence[str]], width: int) -> None:
        self._width = width
        self._padded = any(cell.startswith(" ") for cell in header)
        self._numeric = [_holds_numbers(body[:1000], index) for index in range(width)]

    def __call__(self, cells: Sequence[str]) -> list[int]:
        """The indices of such cells in a line."""
        found, padded = [], self._padded
        for index, (cell, after) in enumerate(pairwise(cells[: self._width])):
            spaced = after.startswith(" ") and not isinstance(after, Quoted)
            if not isinstance(cell, Quoted) and ((spaced and not padded) or self._numeric[index + 1]):
                is_words = not _NUMBER_OR_GAP.fullmatch(after.strip()) and suffix(after.strip()) not in MEDIA_SUFFIXES
                if is_words and not isinstance(after, Quoted):
                    found.append(index)
            padded = padded or spaced
        return found
