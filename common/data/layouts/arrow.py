"""Tables in Arrow's formats: saved datasets, and parquet and arrow files.

Columns are read straight from the memory-mapped table, undecoded, so embedded clips and latents stay on disk.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from reeltune.common import files
from reeltune.common.data import cache
from reeltune.common.data.layouts import index, splits
from reeltune.common.data.layouts.columns import CAPTION_COLUMNS, Wanted, spellings
from reeltune.common.data.layouts.paths import Finder
from reeltune.common.data.layouts.tables import Record, column_name
from reeltune.common.data.rows import Cell, Column, Row, Unusable, as_fault, file_stamp, map_table, naming, suffix

SUFFIXES = (".parquet", ".arrow")
_BATCH = 2**26  # bytes of a parquet file that are unpacked at a time


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        cause = str(error.__cause__ or error).strip().split("\n")[0][:200]
        raise Unusable(f"it cannot be read as a dataset ({cause})", "Copy or export it again.") from None


def read_saved(folder: str, find: Finder, wanted: Wanted) -> list[Row]:
    import datasets  # takes seconds, and the other layouts do without it

    with naming(folder), _reading():
        dataset = datasets.load_from_disk(folder, keep_in_memory=False)
    if isinstance(dataset, dict):
        dataset = dataset[splits.choose(list(dataset), folder, wanted)]
    paths = tuple(file["filename"] for file in dataset.cache_files)
    return index.to_rows(_records(paths, _columns(wanted)) if paths else [], folder, find, wanted)


def read(paths: list[str], find: Finder, wanted: Wanted, cache_folder: Path) -> list[Row]:
    rows = []
    for path in paths:  # one at a time, so that a changed or broken shard costs only itself
        try:
            records = read_table(path, _columns(wanted), cache_folder)
        except Unusable as fault:
            rows.append(Row(path, fault=as_fault(fault)))
        else:
            rows += index.to_rows(records, path, find, wanted)
    return rows


def read_table(path: str, columns: Collection[str], cache_folder: Path) -> list[Record]:
    with _reading():
        file_stamp(path)  # refuses pipes and devices
        with pa.OSFile(path) as file:
            is_stream = suffix(path) == ".arrow" and file.read(6) != b"ARROW1"
        return _records((path,) if is_stream else _unpacked(path, cache_folder), columns)


def _unpacked(path: str, cache_folder: Path) -> tuple[str, ...]:
    """Parquet and Feather files are compressed, so each is copied into the cache as a plain stream, once."""
    folder = cache_folder / "tables" / cache.key(file_stamp(path))
    copies = [*folder.glob("table.arrow")] or sorted(folder.glob("parquet/*/*/*/*.arrow"))  # ours, or `datasets`' own
    if found := tuple(str(copy) for copy in copies if copy.parent.suffix != ".incomplete"):
        return found
    with pa.OSFile(path) as file:
        schema, batches = _batches(file, suffix(path))
        try:
            with files.atomic(folder / "table.arrow") as draft, pa.ipc.new_stream(draft, schema) as copy:
                for batch in batches:
                    copy.write_batch(batch)
        except OSError as error:  # a damaged table's errors have no number
            raise (cache.unwritable(cache_folder.parent, error) if error.errno else error) from None
    return (str(folder / "table.arrow"),)


def _batches(file: pa.OSFile, ending: str) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Not through `datasets`, which refuses a table for one column of a type that it lacks."""
    if ending == ".arrow":
        table = pa.ipc.open_file(file)
        return table.schema, map(table.get_batch, range(table.num_record_batches))
    table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    rows = table.metadata.num_rows * _BATCH // max(_BATCH, file.size())
    return table.schema_arrow, table.iter_batches(max(1, rows))


def _columns(wanted: Wanted) -> set[str]:
    return {*wanted.known(), "scene_id", *(name for column in wanted.other_media for name in spellings(column))}


def _records(paths: tuple[str, ...], wanted: Collection[str]) -> list[Record]:
    """The `wanted` columns' values, with a Cell in place of anything bulky; the other columns hold None."""
    table, stamp = map_table(paths), cache.key(*map(file_stamp, paths))
    names = {column_name(name): name for name in table.column_names}
    columns: dict[str, list[Any]] = {}
    for name, stored in names.items():
        base = name.removesuffix("_bytes")
        tensor = base != name and f"{base}_shape" in names
        if (base if tensor else name) not in wanted:
            continue
        column, values = Column(paths, stored, stamp), table.column(stored)
        kind = values.type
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
            shots = iter(_media(Column(paths, stored, stamp, flat=True)))
            counts = [count or 0 for chunk in values.chunks for count in chunk.value_lengths().to_pylist()]
            columns[name] = [list(islice(shots, count)) for count in counts]
        elif "string" in str(kind) or pa.types.is_primitive(kind) or any(name in g for g in CAPTION_COLUMNS):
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
