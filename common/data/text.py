"""Captions, lists and tables, read as editors and spreadsheets really save them."""

import codecs
import csv
import io
import json
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from reeltune.common.data import cache
from reeltune.common.data.rows import MAX_CAPTION, MEDIA_SUFFIXES, File, Unusable, suffix

Record = dict[str, Any]
TABLE_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson"}
SURPLUS = "\0surplus"
"""The key of a CSV record whose line has more cells than the header."""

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
    try:
        return decode(Path(path).read_bytes())
    except OSError as error:
        raise Unusable(f"{path} cannot be read ({error.strerror})", "Check the path and its permissions.") from None
    except Unusable as fault:
        raise fault.about(path) from None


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
    try:
        text = decode(raw)
    except Unusable as fault:
        raise fault.about("its caption file") from None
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


def column_name(header: object) -> str:
    """`File Name` and `file_name` are one column."""
    return re.sub(r"[\s-]+", "_", str(header).strip().lower())


def read_table(path: str | Path, known: Collection[str]) -> list[Record]:
    """The records of a CSV, JSON or JSON Lines file. A CSV's header is its first line with a `known` column."""
    text = read_text(path)
    try:
        return _json(text) if suffix(str(path)) in (".json", ".jsonl", ".ndjson") else _csv(text, known)
    except Unusable as fault:
        raise fault.about(path) from None


def _json(text: str) -> list[Record]:
    values: list[Any] = []
    decoder, gap, at = json.JSONDecoder(strict=False), re.compile(r"\s*"), len(text) - len(text.lstrip())
    try:
        while at < len(text):  # one document or many, whatever the file's extension says
            value, end = decoder.raw_decode(text, at)
            values.append(value)
            at = gap.match(text, end).end()  # type: ignore[union-attr]
    except json.JSONDecodeError as error:
        raise Unusable(f"line {error.lineno} is not valid JSON ({error.msg})", "Mend that line.") from None
    except RecursionError:
        raise Unusable("its JSON is nested too deeply", "Write a list of objects, one a clip.") from None
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    elif len(values) == 1 and isinstance(whole := values[0], dict):
        wrapped = [v for k, v in whole.items() if column_name(k) == "data" and isinstance(v, list)]
        if wrapped:
            values = wrapped[0]
        elif any(suffix(key.strip()) in MEDIA_SUFFIXES for key in whole):  # diffusion-pipe's captions.json
            values = [{**(v if isinstance(v, dict) else {"caption": v}), "file_name": k} for k, v in whole.items()]
    names: dict[str, str] = {}
    records = []
    for value in filter(None, values):
        if not isinstance(value, dict | str):
            raise Unusable(f"the entry {str(value)[:40]} is not an object", "Write a list of objects, one a clip.")
        items = value.items() if isinstance(value, dict) else [("caption", value)]
        records.append({names.get(k) or names.setdefault(k, column_name(k)): v for k, v in items})
    return records


def _csv(text: str, known: Collection[str]) -> list[Record]:
    csv.field_size_limit(2**31 - 1)  # an overlong caption rejects its own row, not the file

    def parse(text: str, delimiter: str) -> list[list[str]]:
        lines = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        return [cells for cells in lines if any(cell.strip() for cell in cells)]

    starts = [(delimiter, parse(text[:65536], delimiter)[:30]) for delimiter in ",;\t|"]
    score, _, at, delimiter = max(
        (
            (len({column_name(cell) for cell in cells} & set(known)), -at, at, delimiter)
            for delimiter, lines in starts
            for at, cells in enumerate(lines)
        ),
        key=lambda candidate: candidate[:2],
        default=(0, 0, 0, ","),
    )
    if not score:
        delimiter = max(starts, key=lambda start: min(map(len, start[1]), default=0))[0]
    lines = parse(text, delimiter)
    if not lines:
        return []
    header, body = [column_name(cell) for cell in lines[at]], lines[at + 1 :]
    if not score and len(header) == 2 and suffix(header[0]) in MEDIA_SUFFIXES:
        header, body = ["file_name", "caption"], lines
    while not header[-1]:
        header.pop()
    if twice := [name for name in known if header.count(name) > 1]:
        raise Unusable(f"two columns are named {twice[0]}", "Rename or remove one.")

    records = []
    next_row = re.compile(rf"\n[^\n]*\.(?:{'|'.join(s[1:] for s in MEDIA_SUFFIXES)})\"?{re.escape(delimiter)}", re.I)
    for cells in body:
        if any("\n" in cell and next_row.search(cell) for cell in cells):
            raise Unusable(f"a quote in the row of {cells[0][:60]} is never closed", 'Close it, or write it as "".')
        while len(cells) > len(header) and not cells[-1].strip():
            cells.pop()
        if [column_name(cell) for cell in cells[:1]] == header[:1] and list(map(column_name, cells)) == header:
            continue  # files joined end to end repeat the header
        record: Record = dict.fromkeys(header) | dict(zip(header, cells, strict=False))
        if len(cells) > len(header):
            record[SURPLUS] = f"{delimiter} ".join(["", *cells[len(header) :]])
        records.append(record)
    return records
