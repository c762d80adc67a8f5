"""Files of sample prompts: any table, or musubi-tuner's text and TOML files, with its comments and options."""

import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from reeltune.common import console
from reeltune.common.data.layouts import hf_datasets, tables
from reeltune.common.data.layouts.tables import Record, Table, column_name
from reeltune.common.data.layouts.text import is_filled, read_lines, read_text
from reeltune.common.data.rows import Unusable, errors_about, suffix

_OPTIONS = {
    **{"w": "width", "h": "height", "f": "frames", "s": "steps"},
    **{"i": "image", "ei": "end_image", "cn": "control_video", "ci": "control_image_path"},
    **{"n": "negative_prompt", "d": "seed", "g": "guidance_scale", "l": "cfg_scale"},
    **{"fs": "discrete_flow_shift", "of": "one_frame"},
}
"""musubi-tuner's options, each with the column that it stands for."""
_OPTION = re.compile(rf"\s--({'|'.join(_OPTIONS)})(?:\s+|$)", re.IGNORECASE)


def read_prompt_file(
    path: str, known_columns: Collection[str], cache_folder: Path, extra_columns: Collection[str] = ()
) -> Table:
    """The prompts of a file as a table. An option of musubi-tuner's that is not among the columns is named."""
    if suffix(path) == ".toml":
        table = _table(_toml_entries(path))
    elif suffix(path) in (*tables.SUFFIXES, *hf_datasets.SUFFIXES):
        table = _read_table(path, known_columns, cache_folder, extra_columns)
        plain = all(isinstance(record.values.get("caption"), str) and not record.error for record in table.records)
        if table.columns == ["caption"] and plain:
            table = _table([_line_entry(record.values["caption"] + record.surplus) for record in table.records])
    else:
        lines = list(filter(None, read_lines(path)))
        if comments := sum(line.startswith("#") for line in lines):
            console.say(f"{path}: {comments:,} of its lines begin with #, and so are comments.")
        table = _table([_line_entry(line) for line in lines if not line.startswith("#")])

    read = {*known_columns, *map(column_name, extra_columns)}
    if ignored := [
        f"{column} (--{letter})"
        for letter, column in _OPTIONS.items()
        if column not in read and any(is_filled(record.values.get(column)) for record in table.records)
    ]:
        console.warn(f"{path} sets what a prompt cannot set here, so the run's flags apply: {', '.join(ignored)}.")
    return table


def _read_table(path: str, known_columns: Collection[str], cache_folder: Path, extra_columns: Collection[str]) -> Table:
    if suffix(path) in tables.SUFFIXES:
        return tables.read(path, known_columns)
    with errors_about(path):
        return hf_datasets.file_table(path, known_columns, cache_folder, extra_columns)


def _line_entry(line: str) -> dict[str, Any]:
    """The columns of `a kite --w 96 --h 64`."""
    caption, *parts = _OPTION.split(re.sub(r"\s+", " ", line))
    options = zip(parts[::2], parts[1::2], strict=True)
    return {"caption": caption} | {_OPTIONS[letter.lower()]: value for letter, value in options}


def _toml_entries(path: str) -> list[dict[str, Any]]:
    """Each [[prompt.subset]], with the keys of [prompt] as its defaults."""
    text = read_text(path)
    try:
        shared = tomllib.loads(text)["prompt"]
        subsets = shared.pop("subset")
        return [{column_name(key): value for key, value in (shared | subset).items()} for subset in subsets]
    except tomllib.TOMLDecodeError as error:
        raise Unusable(f"{path} is not valid TOML ({error})", "Fix that line.") from None
    except (KeyError, TypeError, AttributeError):
        raise Unusable(f"{path} has no [[prompt.subset]] tables", "Write one for each prompt.") from None


def _table(entries: list[dict[str, Any]]) -> Table:
    return Table(list(dict.fromkeys(key for entry in entries for key in entry)), list(map(Record, entries)))
