"""Captions and lists, read as editors really save them."""

import codecs
import math
import re
from pathlib import Path
from typing import Any

from reeltune.common.data import cache
from reeltune.common.data.rows import MAX_CAPTION, File, Unusable, naming

_MARKS = (  # the UTF-32 mark begins with the UTF-16 one
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Left by captioning scripts: terminal colours, control characters, and in JSON half of a surrogate pair.
_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\ud800-\udfff]")
_NOT_TEXT = {
    b"{\\rtf": ("it is rich text", "Save it as plain text."),
    b"PK\x03\x04": ("it is a spreadsheet or a document", "Export it as CSV or plain text."),
    b"version https://git-lfs": ("it is a Git LFS pointer", "Run `git lfs pull`."),
}
_TOO_LONG = f"the caption is longer than {MAX_CAPTION:,} characters", "Shorten it; models read a few hundred words."


def decode(raw: bytes) -> str:
    """Unicode text with plain newlines. Legacy encodings cannot be told apart, so they are refused."""
    for start, fault in _NOT_TEXT.items():
        if raw.startswith(start):
            raise Unusable(*fault)
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8")
    even, odd = raw[0:400:2].count(0), raw[1:400:2].count(0)
    if encoding == "utf-8" and max(even, odd) > 1 + 4 * min(even, odd):  # unmarked UTF-16: ASCII's high bytes are zero
        encoding = "utf-16-le" if odd > even else "utf-16-be"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise Unusable(
            f"line {line} is not {encoding.upper()} (byte 0x{raw[error.start]:02x}), "
            "so the text is probably in a legacy encoding such as Windows-1252 or GBK",
            "Save it as UTF-8.",
        ) from None
    return re.sub(r"\r+\n|\r", "\n", text).replace("\ufeff", "").replace("\0", "").rstrip("\x1a")


def read_text(path: str | Path) -> str:
    with naming(path):
        return decode(Path(path).read_bytes())


def read_lines(path: str | Path) -> list[str]:
    """Stripped lines, with the blank ones between them."""
    return [line.strip() for line in read_text(path).rstrip().split("\n")]


def read_caption(file: File) -> tuple[str, ...]:
    limit = 4 * MAX_CAPTION + 4
    with file.open() as stream:
        raw = stream.read(4096)  # asking for the limit at once would allocate it for every file
        raw += stream.read(limit) if len(raw) == 4096 else b""
    if len(raw) > limit:
        raise Unusable(*_TOO_LONG)
    with naming("its caption file"):
        text = decode(raw)
    return captions(text)


class CaptionFiles:
    """Reads caption files, but for those that are as they were when `known` was this object's `current`."""

    def __init__(self, known: dict[str, Any] | None = None) -> None:
        self.known = known or {}
        self.current: dict[str, Any] = {}

    def read(self, file: File) -> tuple[str, ...]:
        try:
            stamp = cache.key(file.stamp())
            found = self.current[stamp] = self.known.get(stamp) or list(read_caption(file))
        except OSError as error:
            raise Unusable(f"its caption cannot be read ({error.strerror})", "Check the file.") from None
        return tuple(found)


def filled(value: Any) -> bool:
    """pandas writes an empty cell as NaN."""
    if isinstance(value, str):
        return bool(value.strip())
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def captions(value: Any) -> tuple[str, ...]:
    """The captions in a cell, which may hold one or a list, each on one line."""
    found = []
    for item in value if isinstance(value, list) else [value]:
        item = decode(item) if isinstance(item, bytes) else item
        if isinstance(item, dict | list):
            raise Unusable("the caption is not text", "Choose a column of text with --caption-column.")
        text = str(item) if filled(item) else ""
        if len(text) > MAX_CAPTION:
            raise Unusable(*_TOO_LONG)
        text = _INVISIBLE.sub("", text)
        if text := " ".join(text.split()):
            found.append(text)
    return tuple(found)
