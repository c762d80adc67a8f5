"""Text files and captions: decoding, clean-up, and a cache of the caption files already read."""

import json
import math
import re
from pathlib import Path
from typing import Any

from reeltune.common.data import cache
from reeltune.common.data.rows import MAX_CAPTION, File, Unusable, errors_about

# Left by captioning scripts: terminal colours, control characters, and in JSON half of a surrogate pair.
_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\ud800-\udfff]")
_SPACED_BY_ZEROS = re.compile(r"\0[^\0]\0")
_TOO_LONG = f"the caption is longer than {MAX_CAPTION:,} characters", "Shorten it; models read a few hundred words."


def decode(raw: bytes) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with Unix newlines."""
    encoding = json.detect_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise Unusable(
            f"line {line} is not {error.encoding.upper()}, so the file is in a legacy encoding such as Windows-1252 "
            "or GBK, or is a spreadsheet or a document",
            "Save it as UTF-8 text or CSV.",
        ) from None
    # The following decode without an error, and would be trained on as captions.
    guessed = encoding.endswith(("-le", "-be"))  # from the zero bytes of two Latin characters at the start
    if _SPACED_BY_ZEROS.search(text) or (guessed and max(text[:2]) > "\xff"):
        raise Unusable("it has zero bytes, like UTF-16 without a byte order mark", "Save it as UTF-8 text.")
    if text.startswith("{\\rtf"):
        raise Unusable("it is rich text", "Save it as plain text.")
    if text.startswith("version https://git-lfs"):
        raise Unusable("it is a Git LFS pointer", "Run `git lfs pull`.")
    # Files joined end to end have byte order marks inside, and DOS tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").replace("\0", "").rstrip("\x1a")
    return re.sub(r"\r+\n|\r", "\n", text)


def read_text(path: str | Path) -> str:
    """The decoded text of a file. An error names the file."""
    with errors_about(path):
        return decode(Path(path).read_bytes())


def read_lines(path: str | Path) -> list[str]:
    """The stripped lines of a file. Blank lines are kept, except at the end."""
    return [line.strip() for line in read_text(path).rstrip().split("\n")]


def is_filled(value: Any) -> bool:
    """Whether a table cell has a value: not blank, not None, and not the NaN that pandas writes for an empty cell."""
    if isinstance(value, str):
        return bool(value.strip())
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def clean_captions(value: Any) -> tuple[str, ...]:
    """The non-empty captions in a value that holds one or a list of them, each cleaned and on one line."""
    captions = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict | list):
            raise Unusable("the caption is not text", "Choose a column of text with --caption-column.")
        if not is_filled(item):
            continue
        text = decode(item) if isinstance(item, bytes) else str(item)
        if len(text) > MAX_CAPTION:
            raise Unusable(*_TOO_LONG)
        if words := _INVISIBLE.sub("", text).split():
            captions.append(" ".join(words))
    return tuple(captions)


def read_caption(file: File) -> tuple[str, ...]:
    """The caption in a text file, or an empty tuple if the file is blank."""
    limit = 4 * MAX_CAPTION + 4  # in UTF-32, with its byte order mark
    with file.open() as stream:
        raw = stream.read(4096)  # asking for the limit at once would allocate it for every file
        if len(raw) == 4096:
            raw += stream.read(limit)
    if len(raw) > limit:
        raise Unusable(*_TOO_LONG)
    with errors_about("its caption file"):
        text = decode(raw)
    return clean_captions(text)


class CaptionReader:
    """Caption file reader, cached by each file's path, size and times.

    `current` collects the captions of this start. Store it, and pass it as `cached` at the next.
    """

    def __init__(self, cached: dict[str, Any] | None = None) -> None:
        self.cached = cached or {}
        self.current: dict[str, Any] = {}

    def read(self, file: File) -> tuple[str, ...]:
        try:
            key = cache.key(file.stamp())
            captions = self.cached.get(key) or list(read_caption(file))
        except OSError as error:
            raise Unusable(f"its caption cannot be read ({error.strerror})", "Check the file.") from None
        self.current[key] = captions
        return tuple(captions)
