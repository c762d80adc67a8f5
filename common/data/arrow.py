"""What the `datasets` library stores: Hub repositories, saved datasets, parquet and arrow files, and their splits.

Columns are read straight from the memory-mapped table, undecoded, so embedded clips and latents stay on disk.
"""

import glob
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from reeltune.common import console
from reeltune.common.data import cache, index, text
from reeltune.common.data.index import Finder, Wanted
from reeltune.common.data.rows import MEDIA_SUFFIXES, Cell, Column, Row, Unusable, file_stamp, suffix
from reeltune.common.errors import UserError

_HELD_OUT = ("validation", "val", "valid", "dev", "eval", "test")


def choose_split(splits: Collection[str], source: str, wanted: Wanted) -> str:
    flag, usual = ("--val-split", _HELD_OUT) if wanted.held_out else ("--split", ("train",))
    for name in [wanted.split] if wanted.split else [*usual, *(splits if len(splits) == 1 else ())]:
        if name in splits:
            if len(splits) > 1:
                console.say(f"{source}: reading the split {name}, of {', '.join(sorted(splits))}.")
            return name
    names = ", ".join(sorted(splits)) or "none"
    raise UserError(f"{source} has no split {wanted.split or usual[0]}. It has: {names}. Choose with {flag}.")


def outside_split(files: list[str], root: str, wanted: Wanted) -> set[str]:
    """Splits are folders (`train/a.mp4`, `data/train/0.tar`) or begin a table's name (`data/train-00.parquet`)."""
    names = "|".join(map(re.escape, ["train", *_HELD_OUT, *filter(None, [wanted.split])]))
    table = rf"(?:.*/)?({names})(?:[-_.][^/]*)?\.(?:parquet|arrow|tar|csv|tsv|jsonl)$"
    pattern = re.compile(rf"(?:data/)?({names})/|{table}", re.I)
    splits = {path: match[1] or match[2] for path in files if (match := pattern.match(path, len(root) + 1))}
    splits = {path: name if name == wanted.split else name.lower() for path, name in splits.items()}
    found = set(splits.values())
    if not found and not wanted.split:
        return set()
    loose = {path for path in files if path not in splits and suffix(path) in MEDIA_SUFFIXES | {".parquet", ".tar"}}
    if not wanted.split and loose and (len(found) == 1 or "train" not in found):
        return set()  # a folder named `test` or `train` among others is only a folder
    chosen = choose_split(found, root, wanted)
    others = {path for path, split in splits.items() if split != chosen}
    if all(suffix(path) not in MEDIA_SUFFIXES | {".tar"} for path in splits):
        return others | {path for path in loose if suffix(path) == ".parquet"}  # the tables may name the loose clips
    if loose:
        console.warn(f"{root}: {len(loose):,} files are in no split and are left out, such as {min(loose)}.")
    return others | loose


@contextmanager
def _datasets() -> Iterator[Any]:
    import datasets  # takes seconds, and folders of clips do without it
    import pyarrow

    try:
        yield datasets
    except (OSError, ValueError, KeyError, pyarrow.ArrowException, datasets.exceptions.DatasetsError) as error:
        cause = str(error.__cause__ or error).strip().split("\n")[0][:200]
        raise Unusable(f"it cannot be read as a dataset ({cause})", "Copy or export it again.") from None


def read_saved(folder: str, find: Finder, wanted: Wanted) -> list[Row]:
    try:
        with _datasets() as datasets:
            dataset = datasets.load_from_disk(folder, keep_in_memory=False)
    except Unusable as fault:
        raise fault.about(folder) from None
    if isinstance(dataset, dict):
        dataset = dataset[choose_split(list(dataset), folder, wanted)]
    return index.to_rows(_records(dataset, wanted.known() | _others(wanted)), folder, find, wanted)


def read(paths: list[str], find: Finder, wanted: Wanted, cache_folder: Path) -> list[Row]:
    rows = []
    for path in paths:  # one at a time, so that a changed or broken shard costs only itself
        try:
            records = read_table(path, wanted.known() | _others(wanted), cache_folder)
        except Unusable as fault:
            rows.append(Row(path, fault=fault))
        else:
            rows += index.to_rows(records, path, find, wanted)
    return rows


def read_table(path: str, columns: Collection[str], cache_folder: Path) -> list[text.Record]:
    with _datasets() as datasets:
        if suffix(path) == ".arrow":
            return _records(datasets.Dataset.from_file(path), columns)
        unpacked = cache_folder / "tables" / cache.key(file_stamp(path))  # parquet has no random access
        return _records(datasets.Dataset.from_parquet(glob.escape(path), cache_dir=str(unpacked)), columns)


def _others(wanted: Wanted) -> set[str]:
    return {"scene_id", *(name for column in wanted.other_media for name in index.spellings(column))}


def _records(dataset: Any, wanted: Collection[str]) -> list[text.Record]:
    """The `wanted` columns' values, with a Cell in place of anything bulky; the other columns hold None."""
    import pyarrow as pa
    import pyarrow.compute as pc

    table = dataset.data
    stamp = cache.key(*(file_stamp(file["filename"]) for file in dataset.cache_files))
    names = {text.column_name(name): name for name in table.column_names}
    columns: dict[str, list[Any]] = {}
    for name, stored in names.items():
        base = name.removesuffix("_bytes")
        tensor = base != name and f"{base}_shape" in names
        if (base if tensor else name) not in wanted:
            continue
        column = Column(table, stored, stamp)
        values, kind = column.values, column.values.type
        if tensor:
            shapes = table.column(names[f"{base}_shape"]).to_pylist()
            dtypes = table.column(names[f"{base}_dtype"]).to_pylist() if f"{base}_dtype" in names else None
            columns[base] = [
                Cell(column, i, (tuple(shape), str(dtypes[i]) if dtypes else "float32")) if shape and valid else None
                for i, (shape, valid) in enumerate(zip(shapes, values.is_valid().to_pylist(), strict=True))
            ]
        elif _is_media(kind):
            columns[name] = _media(column)
        elif _is_media(getattr(kind, "value_type", None)):  # the shots of a scene
            shots = iter(_media(Column(table, stored, stamp, flat=True)))
            columns[name] = [list(islice(shots, n or 0)) for n in pc.list_value_length(values).to_pylist()]
        elif "string" in str(kind) or pa.types.is_primitive(kind) or any(name in g for g in index.CAPTION_COLUMNS):
            columns[name] = values.to_pylist()
        else:  # bare bytes, or an array of latents
            columns[name] = [Cell(column, i) if ok else None for i, ok in enumerate(values.is_valid().to_pylist())]
    found = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    if len(table):
        found[:1] = [dict.fromkeys(names) | (found[0] if found else {})]  # so that messages can list every column
    return found


def _is_media(kind: Any) -> bool:
    """`datasets` stores a video or an image as a struct of `bytes` and `path`."""
    return hasattr(kind, "get_field_index") and kind.get_field_index("bytes") >= 0


def _media(column: Column) -> list[Cell | str | None]:
    parts = dict(zip([field.name for field in column.values.type], column.values.flatten(), strict=True))
    embedded = parts["bytes"].is_valid().to_pylist()
    paths = parts["path"].to_pylist() if "path" in parts else [None] * len(embedded)
    return [Cell(column, i) if embedded[i] else path for i, path in enumerate(paths)]
