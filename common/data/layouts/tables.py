"""A tolerant reader of CSV, JSON and JSON Lines tables.

It accepts what spreadsheets and captioning scripts write: other separators, title lines, blank rows and headers in any
case. No type is inferred from a CSV, so captions such as `001` and `NA` stay text.
"""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reeltune.common.data.layouts import csv_cells
from reeltune.common.data.layouts.text import clean_captions, is_filled, read_lines, read_text
from reeltune.common.data.rows import MEDIA_SUFFIXES, CsvCell, Unusable, as_unusable, errors_about, suffix

_JSON_LINES_SUFFIXES = {".jsonl", ".ndjson"}
SUFFIXES = {".csv", ".tsv", ".json", *_JSON_LINES_SUFFIXES}
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 30
_WRITE_OBJECTS = "Write a list of objects, one a clip."
_NOT_SPACE = re.compile(r"\S")


def column_name(header: object) -> str:
    """The normalised name of a column, so that `File Name` and `file_name` are the same."""
    return re.sub(r"[\s-]+", "_", str(header).strip().lower())


@dataclass(slots=True)  # not frozen, which would slow down a large index
class Record:
    """One row of a table."""

    values: dict[str, Any]
    """By normalised column name."""
    error: Unusable | None = None
    """Why its line could not be parsed."""
    surplus: str = ""
    """The rest of a CSV line that has more cells than the header, from the delimiter after its last column."""
    split_after: frozenset[str] = frozenset()
    """The columns of a CSV line whose text may go on in the next cell, cut off by a delimiter outside quotes."""

    def first_filled(self, columns: Iterable[str]) -> str | None:
        """The first of these columns that has a value."""
        for column in columns:
            if is_filled(self.values.get(column)):
                return column
        return None

    def captions(self, column: str | None) -> tuple[str, ...]:
        """The captions in a column. Surplus cells are accepted only as the rest of an unquoted caption."""
        if column in self.split_after:
            reason = f"its caption, {self.values[column][:40]!r}, seems to go on in the next column"
            raise Unusable(reason, "Put the whole caption in double quotes.")
        if not self.surplus:
            return clean_captions(self.values.get(column)) if column else ()
        *_, last_column = self.values
        if column != last_column:
            raise Unusable("its line has more cells than the header", "Put the caption in double quotes.")
        return clean_captions(self.values[last_column] + self.surplus)


@dataclass(frozen=True)
class Table:
    """The records of an index file or a dataset, with the normalised names of all its columns."""

    columns: list[str]
    records: list[Record]
    is_csv: bool = False

    def extra(self, record: Record, names: Iterable[str]) -> dict[str, Any]:
        """A record's cells in a recipe's extra columns, by the recipe's spelling. CSV text is marked as such."""
        cells = {}
        for name in names:
            if (column := column_name(name)) in record.values:
                value = record.values[column]
                cells[name] = CsvCell(value) if self.is_csv and value is not None else value
        return cells


def read(path: str | Path, known_columns: Collection[str]) -> Table:
    """Read a CSV, JSON or JSON Lines file. A CSV's header is recognised by the `known_columns` in it."""
    text, ending = read_text(path), suffix(str(path))
    with errors_about(path):
        if ending == ".json" or ending in _JSON_LINES_SUFFIXES:
            return _json_table(text, known_columns, is_json_lines=ending in _JSON_LINES_SUFFIXES)
        return _csv_table(text, known_columns)


def read_prompts(path: str | Path) -> Table:
    """Read a text file with one prompt a line, as a table with a `caption` column."""
    records = [Record({"caption": line}) for line in read_lines(path) if line]
    return Table(["caption"] if records else [], records)


def _json_table(text: str, known_columns: Collection[str], is_json_lines: bool) -> Table:
    try:
        entries = _unwrap(_parse_json(text))
    except Unusable:
        # In JSON Lines an error ends with its line. In one document, nothing after it is certain.
        entries = _parse_each_line(text)
        # A .json file is JSON Lines only if its first line is a whole object.
        evidence = entries if is_json_lines else entries[:1]
        if text.lstrip().startswith("[") or not any(isinstance(entry, dict) for entry in evidence):
            raise

    names: dict[str, str] = {}  # normalising every key of every record would be slow
    records = []
    for entry in filter(None, entries):
        if isinstance(entry, str):
            entry = {"caption": entry}
        if isinstance(entry, dict):
            for key in entry:
                if key not in names:
                    names[key] = column_name(key)
            records.append(record := Record({names[key]: value for key, value in entry.items()}))
            if len(record.values) < len(entry):  # two keys have one name, as Caption and caption do
                for key, value in entry.items():
                    if names[key] in known_columns and record.values[names[key]] != value:
                        record.error = Unusable(f"it has two keys named {names[key]}", "Rename or remove one.")
        else:
            records.append(Record({}, error=entry if isinstance(entry, Unusable) else _not_an_object(entry)))
    if not names and records and records[0].error:
        raise records[0].error
    return Table(list(dict.fromkeys(names.values())), records)


def _not_an_object(entry: Any) -> Unusable:
    return Unusable(f"the entry {str(entry)[:40]} is not an object", _WRITE_OBJECTS)


def _distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object, in which a second value under a key must not replace the first."""
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if values[key] != value:
                raise Unusable(f"the key {key[:60]!r} has two values in one JSON object", "Keep one, or make a list.")
    return values


JSON_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_distinct_keys)  # strings may have line breaks


def _parse_json(text: str, first_line: int = 1) -> list[Any]:
    """All the JSON documents in the text: scripts write one or many, whatever the file's extension."""
    documents, position = [], 0
    try:
        while start := _NOT_SPACE.search(text, position):
            document, position = JSON_DECODER.raw_decode(text, start.start())
            documents.append(document)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise Unusable(f"line {line} is not valid JSON ({error.msg})", "Fix that line.") from None
    except RecursionError:
        raise Unusable("its JSON is nested too deeply", _WRITE_OBJECTS) from None
    return documents


def _parse_each_line(text: str) -> list[dict[str, Any] | Unusable]:
    """The objects of a damaged JSON Lines file, with an error in place of each bad line."""
    entries: list[dict[str, Any] | Unusable] = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            entries += [
                entry if isinstance(entry, dict) else _not_an_object(entry) for entry in _parse_json(line, number)
            ]
        except Unusable as error:
            entries.append(as_unusable(error))
    return entries


def _unwrap(documents: list[Any]) -> list[Any]:
    """The entries of a file that is one list, one object with a `data` list, or one object keyed by file name."""
    if len(documents) != 1:
        return documents
    [document] = documents
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return documents
    for key, value in document.items():
        if isinstance(value, list) and column_name(key) == "data":
            return value
    if any(suffix(key.strip()) in MEDIA_SUFFIXES for key in document):  # diffusion-pipe's captions.json
        return [
            (value if isinstance(value, dict) else {"caption": value}) | {"file_name": key}
            for key, value in document.items()
        ]
    return documents


def _csv_table(text: str, known_columns: Collection[str]) -> Table:
    delimiter, header_line = _find_header(text[:65536], set(known_columns))
    lines = csv_cells.parse(text, delimiter)
    if not lines:
        return Table([], [])
    header, body = [column_name(cell) for cell in lines[header_line]], lines[header_line + 1 :]
    if len(header) == 2 and suffix(header[0]) in MEDIA_SUFFIXES and header[1] not in known_columns:
        header, body = ["file_name", "caption"], lines  # the file has no header
    while not header[-1]:
        header.pop()
    if repeated := [name for name in known_columns if header.count(name) > 1]:
        raise Unusable(f"two columns are named {repeated[0]}", "Rename or remove one.")

    # An unclosed quote swallows the following lines, which shows as a line with a clip's name inside a cell.
    extensions = "|".join(map(re.escape, MEDIA_SUFFIXES))
    swallowed_line = re.compile(rf'\n[^\n]*(?:{extensions})"?{re.escape(delimiter)}', re.IGNORECASE)
    find_splits = csv_cells.SplitFinder(lines[header_line], body, len(header))
    records = []
    for cells in body:
        for cell in cells:
            if isinstance(cell, csv_cells.Unclosed) or ("\n" in cell and swallowed_line.search(cell)):
                raise Unusable(f"a quote in the row of {cells[0][:60]} is never closed", 'Close it, or write it as "".')
        while len(cells) > len(header) and not cells[-1].strip():
            cells.pop()
        if column_name(cells[0]) == header[0] and [column_name(cell) for cell in cells] == header:
            continue  # files joined end to end repeat the header
        values = dict.fromkeys(header) | {name: cell.lstrip(" ") for name, cell in zip(header, cells, strict=False)}
        surplus = "".join(delimiter + cell for cell in cells[len(header) :])
        split_after = frozenset(header[index] for index in find_splits(cells))
        records.append(Record(values, surplus=surplus, split_after=split_after))
    return Table(list(dict.fromkeys(header)), records, is_csv=True)


def _find_header(text: str, known_columns: set[str]) -> tuple[str, int]:
    """The delimiter and the index of the header: the earliest line with the most known column names.

    If no line has one, the header is the first line, and the delimiter is the one that splits every line.
    """
    starts = {delimiter: csv_cells.parse(text, delimiter)[:_HEADER_SEARCH_LINES] for delimiter in _DELIMITERS}
    best, most_known = None, 0
    for index in range(_HEADER_SEARCH_LINES):
        for delimiter, lines in starts.items():
            cells = lines[index] if index < len(lines) else []
            known = len(known_columns.intersection(map(column_name, cells)))
            if known > most_known:
                best, most_known = (delimiter, index), known
    return best or (max(starts, key=lambda delimiter: min(map(len, starts[delimiter]), default=0)), 0)
