"""Extra dataset columns, such as a reward or an action vector: parsing their cells, checking them, and batching them.

A column holds numbers, lists of numbers of one shape, or text. Numbers are always float32, so that a recipe does not
depend on whether its rewards happen to be whole. True and false count as 1 and 0.

JSON, parquet and arrow cells have types of their own. A CSV cell has none, so it is a number if it is written as one
(`3`, `-0.5`, `1e-3`, `true`, but not `007`), a list if it is a JSON list of numbers (`[1, 2]`), and otherwise text.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reeltune.common import console
from reeltune.common.data import cache
from reeltune.common.data.rows import CsvCell, Row
from reeltune.common.errors import UserError

Value = np.ndarray | str
"""One checked cell."""
Extras = dict[str, Tensor | list[str]]
"""A batch's extra columns by name: an fp32 tensor [batch, ...], or a string for each sample."""

_INTEGER = re.compile(r"[+-]?(0|[1-9][0-9]{0,99})")
_DECIMAL = re.compile(r"[+-]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?|nan|inf|infinity)", re.IGNORECASE)
_NUMBERS_IN_BRACKETS = re.compile(r"\[([-+.,;0-9e\s\[\]]|nan|infinity|inf)*", re.IGNORECASE)
_BOOLEANS = {"true": 1, "false": 0}


def read_columns(rows: Sequence[Row], columns: Sequence[str]) -> list[dict[str, Value]]:
    """Each row's checked values. A bad cell ends the run, unless its row is already rejected."""
    values: list[dict[str, Value]] = [{} for _ in rows]
    usable = [number for number, row in enumerate(rows) if row.error is None]
    if not columns or not usable:
        return values
    descriptions = []
    for column in columns:
        cells = _read_column([rows[number] for number in usable], column)
        for number, cell in zip(usable, cells, strict=True):
            values[number][column] = cell
        first = cells[0]
        kind = "text" if isinstance(first, str) else f"shape {list(first.shape)}" if first.ndim else "numbers"
        descriptions.append(f"{column} ({kind})")
    console.say(f"Extra columns: {', '.join(descriptions)}")
    return values


def _read_column(rows: Sequence[Row], column: str) -> list[Value]:
    """One column's cells, all of one kind and shape."""
    cells: list[Value] = []
    for row in rows:
        if column not in row.extra:
            raise UserError(
                f"{row.origin or row.name} has no column `{column}`, which this recipe needs. "
                "Add it to the index, or to a .json file beside each clip."
            )
        cell = parse(row.extra[column], f"{row.origin or row.name}, column `{column}`")
        if cells and shape(cell) != shape(cells[0]):
            raise UserError(
                f"{row.origin or row.name}, column `{column}` holds {_show(cell)}, but "
                f"{rows[0].origin or rows[0].name} holds {_show(cells[0])}. Give all its cells one kind and one "
                "shape. If it is text that may look like a number, store it as strings in a .jsonl file."
            )
        cells.append(cell)
    return cells


def is_empty(cell: Any) -> bool:
    """Whether a raw cell is null or blank."""
    return cell is None or (isinstance(cell, str) and not cell.strip())


def parse(cell: Any, where: str) -> Value:
    """A raw cell as text or as a float32 array. `where` names the cell in messages."""
    if is_empty(cell):
        raise UserError(f"{where} is empty. Give it a value.")
    if isinstance(cell, CsvCell):
        cell = _parse_csv(cell.strip(), where)
    if isinstance(cell, str):
        return cell
    try:
        array = np.asarray(cell)
    except ValueError:
        raise UserError(f"{where} holds lists of different lengths. Pad them to one shape.") from None
    if array.dtype.kind not in "biuf" or not array.size:
        raise UserError(f"{where} holds {str(cell)[:40]}. Write text, a 64-bit number, or a list of such numbers.")
    if array.dtype.kind in "iu" and array.astype(np.float32).tolist() != array.tolist():
        raise UserError(
            f"{where} holds {str(cell)[:40]}, which float32 would round. Store an id as text, and a quantity as a "
            "floating-point number."
        )
    if not np.abs(array).max() <= np.finfo(np.float32).max:  # also false for NaN
        raise UserError(f"{where} holds NaN, infinity or a number too large for float32. Write a finite number.")
    return array.astype(np.float32)


def _parse_csv(text: str, where: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text):
        return float(text)
    if _NUMBERS_IN_BRACKETS.fullmatch(text):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise UserError(
                f"{where} holds {text[:40]!r}, which is not a JSON list of finite numbers. Write it as [1, 2.5], "
                "and in a CSV file put double quotes around it."
            ) from None
    return _BOOLEANS.get(text.lower(), text)


def parse_like(cell: Any, example: Value, where: str) -> Value:
    """A sample prompt's cell, in the kind and shape of `example`, a value of the training data's column."""
    if isinstance(example, str) and isinstance(cell, CsvCell):
        cell = cell.strip()  # a plain str, which stays text
    value = parse(cell, where)
    if shape(value) != shape(example):
        raise UserError(f"{where} holds {_show(value)}, but the training data has {_show(example)}. Make them alike.")
    return value


def collate(samples: Sequence[Mapping[str, Value]]) -> Extras:
    """The values of several samples as one batch on the CPU."""
    batch: Extras = {}
    for column, first in samples[0].items():
        cells: list[Any] = [sample[column] for sample in samples]
        batch[column] = cells if isinstance(first, str) else torch.from_numpy(np.stack(cells))
    return batch


def digest(values: Mapping[str, Value]) -> str:
    """A hash of one row's values, whatever file format they came from. Empty if there are none."""
    if not values:
        return ""
    cells = {name: v if isinstance(v, str) else (v.shape, v.tobytes()) for name, v in values.items()}
    return cache.key(sorted(cells.items()))


def shape(value: Value) -> tuple[int, ...] | None:
    """A value's shape: () for a number, and None for text."""
    return None if isinstance(value, str) else value.shape


def _show(value: Value) -> str:
    if isinstance(value, str):
        return f"the text {value[:40]!r}"
    return f"a list of shape {list(value.shape)}" if value.ndim else f"the number {value:g}"
