"""CSV and JSON files as records, read as spreadsheets and scripts really save them."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from reeltune.common.data.layouts.text import captions, filled, read_lines, read_text
from reeltune.common.data.rows import MEDIA_SUFFIXES, Unusable, as_fault, naming, suffix

Record = dict[str, Any]
SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson"}
_OBJECTS = "Write a list of objects, one a clip."
_SURPLUS = "\0surplus"
"""The last key of a CSV record whose line has more cells than the header."""
_FAULT = "\0fault"
"""The only key of a JSON record that could not be read."""


def column_name(header: object) -> str:
    """`File Name` and `file_name` are one column."""
    return re.sub(r"[\s-]+", "_", str(header).strip().lower())


def columns(records: list[Record]) -> list[str]:
    return [
        name for name in dict.fromkeys(name for record in records for name in record) if name not in (_SURPLUS, _FAULT)
    ]


def check(record: Record) -> None:
    if _FAULT in record:
        raise record[_FAULT]


def first_filled(record: Record, names: Iterable[str]) -> str | None:
    return next((name for name in names if filled(record.get(name))), None)


def captions_in(record: Record, column: str | None) -> tuple[str, ...]:
    caption = record.get(column or "")
    if _SURPLUS in record:
        if column != list(record)[-2]:
            raise Unusable("its line has more cells than the header", "Put the caption in double quotes.")
        caption = f"{caption}{record[_SURPLUS]}"  # an unquoted caption with commas
    return captions(caption)


def read(path: str | Path, known: Collection[str]) -> list[Record]:
    """The records of a CSV, JSON or JSON Lines file. A CSV's header is its first line with a `known` column."""
    text = read_text(path)
    with naming(path):
        return _json(text) if suffix(str(path)) in (".json", ".jsonl", ".ndjson") else _csv(text, known)


def read_prompts(path: str | Path) -> list[Record]:
    """One a line."""
    return [{"caption": line} for line in read_lines(path) if line]


def _values(text: str, first_line: int = 1) -> list[Any]:
    """One document or many, whatever the file's extension says."""
    values = []
    decoder, gap, at = json.JSONDecoder(strict=False), re.compile(r"\s*"), len(text) - len(text.lstrip())
    try:
        while at < len(text):
            value, end = decoder.raw_decode(text, at)
            values.append(value)
            at = gap.match(text, end).end()  # type: ignore[union-attr]
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise Unusable(f"line {line} is not valid JSON ({error.msg})", "Mend that line.") from None
    except RecursionError:
        raise Unusable("its JSON is nested too deeply", _OBJECTS) from None
    return values


def _lines(text: str) -> list[Any]:
    """The values of each line by itself, or that line's fault."""
    values = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            values += _values(line, number)
        except Unusable as fault:
            values.append(as_fault(fault))
    return values


def _json(text: str) -> list[Record]:
    try:
        values = _values(text)
    except Unusable:
        values = _lines(text)  # in JSON Lines a fault ends with its line; in one document, nothing after it is certain
        if text.lstrip().startswith("[") or 2 * sum(isinstance(value, dict) for value in values) < len(values):
            raise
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
        if isinstance(value, dict | str):
            items = value.items() if isinstance(value, dict) else [("caption", value)]
            records.append({names.get(k) or names.setdefault(k, column_name(k)): v for k, v in items})
        elif isinstance(value, Unusable):
            records.append({_FAULT: value})
        else:
            records.append({_FAULT: Unusable(f"the entry {str(value)[:40]} is not an object", _OBJECTS)})
    if records and not names:
        check(records[0])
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
            record[_SURPLUS] = f"{delimiter} ".join(["", *cells[len(header) :]])
        records.append(record)
    return records
