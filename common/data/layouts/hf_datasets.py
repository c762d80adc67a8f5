"""Input through Hugging Face `datasets`: any `Dataset`, saved datasets, and parquet and arrow files.

Columns are read from the Arrow table and never through their features, as with `Video(decode=False)`. So torchcodec is
not needed, and embedded clips and latents stay on disk: a row only points to its cell in a memory-mapped file.

Importing `datasets` takes seconds, so each function imports it only when it has work for it.
"""

import functools
import glob
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from reeltune.common import console, files
from reeltune.common.data import cache
from reeltune.common.data.layouts import pairing, splits
from reeltune.common.data.layouts.records import CAPTION_COLUMNS, ReadOptions, group_scenes, to_rows
from reeltune.common.data.layouts.tables import Record, Table, column_name
from reeltune.common.data.rows import (
    Cell,
    Column,
    Row,
    Unusable,
    as_unusable,
    errors_about,
    file_stamp,
    map_table,
    suffix,
)
from reeltune.common.errors import UserError

if TYPE_CHECKING:
    import datasets

SUFFIXES = (".parquet", ".arrow")
_FILE_ADVICE = "Copy or export it again."
_BATCH_BYTES = 2**26  # of a parquet file, unpacked at a time
# Operations on a memory-mapped table after which its remaining columns still equal those in its file.
_COLUMN_PRESERVING = {"replace_schema_metadata", "drop", "select", "remove_column"}


@contextmanager
def calling_datasets(advice: str = _FILE_ADVICE) -> Iterator[None]:
    """A context for calls into `datasets`. It turns their errors into short messages, and stops their usage ping.

    `load_dataset` reports each call to a download counter, even for local files.
    """
    import datasets

    counting, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, False
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # they come from Arrow, fsspec, the HTTP client and more
        raise _unreadable(error, advice) from None
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counting


def _unreadable(error: Exception, advice: str = _FILE_ADVICE) -> Unusable:
    cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
    return Unusable(f"it cannot be read as a dataset ({cause})", advice)


def read_dataset(
    dataset: "datasets.Dataset | datasets.DatasetDict", options: ReadOptions, cache_folder: Path
) -> list[Row]:
    """The rows of a recipe's own dataset. Relative paths in it start from the working directory."""
    import datasets

    source = "the recipe's dataset"
    if isinstance(dataset, datasets.DatasetDict):
        dataset = dataset[splits.choose(list(dataset), source, options)]
    if not isinstance(dataset, datasets.Dataset):
        raise UserError(
            f"The recipe's dataset is a {type(dataset).__name__}, not a datasets.Dataset. Load it without streaming, "
            "or make one with Dataset.from_list."
        )
    if dataset.format["type"] == "custom":
        raise UserError("The recipe's dataset has a transform, which would not be applied. Use `map` instead.")
    table = dataset_table(dataset, options, cache_folder)
    caption_column = options.find_caption_column(table.columns, source)
    if caption_column and any(isinstance(record.values[caption_column], int | float) for record in table.records):
        raise UserError(
            f"The {caption_column} column of {source} holds numbers: `datasets` reads the caption 001 in a CSV as 1. "
            f'Use load_dataset("csv", ..., converters={{"{caption_column}": str}}, keep_default_na=False), or a '
            "metadata.jsonl in place of the CSV."
        )
    if caption_column and any(record.values[caption_column] is None for record in table.records):
        console.warn(f"Some captions of {source} are missing. `datasets` reads NA and None in a CSV as missing.")
    return group_scenes(pairing.attach_media(to_rows(table, source, ".", options), options))


def read_saved(folder: str, options: ReadOptions, cache_folder: Path) -> list[Row]:
    """The rows of a `save_to_disk` folder."""
    import datasets

    with errors_about(folder), calling_datasets():
        dataset = datasets.load_from_disk(folder, keep_in_memory=False)
    if isinstance(dataset, datasets.DatasetDict):
        dataset = dataset[splits.choose(list(dataset), folder, options)]
    return to_rows(dataset_table(dataset, options, cache_folder), folder, folder, options)


def read_files(paths: list[str], folder: str, options: ReadOptions, cache_folder: Path) -> list[Row]:
    """The rows of parquet or arrow files. Each is loaded by itself, so a changed or broken shard costs only itself."""
    rows = []
    for path in paths:
        try:
            table = file_table(path, _needed_columns(options), cache_folder, options.extra_columns)
        except Unusable as error:
            rows.append(Row(path, error=as_unusable(error)))
        else:
            rows += to_rows(table, path, folder, options)
    return rows


def _needed_columns(options: ReadOptions) -> set[str]:
    return {*options.known_columns(), *options.media_aliases(), "scene_id"}


def dataset_table(dataset: "datasets.Dataset", options: ReadOptions, cache_folder: Path) -> Table:
    """The records of any `Dataset`, in its order, whether it is on disk or in memory."""
    stream_files = functools.partial(_column_files, dataset, cache_folder)
    with errors_about("the dataset"), calling_datasets():
        table = _to_table(dataset.data.table, stream_files, _needed_columns(options), options.extra_columns)
    # `filter`, `shuffle` and `select` leave the Arrow table as it is, and keep a mapping to its rows. The public
    # way to apply that, `flatten_indices`, would copy every embedded clip.
    if dataset._indices is None:
        return table
    return Table(table.columns, [table.records[index] for index in dataset._indices.column(0).to_pylist()])


def _column_files(dataset: "datasets.Dataset", cache_folder: Path, name: str) -> tuple[str, ...]:
    """Arrow stream files that hold a column: the dataset's own if they do, or else a copy in the cache.

    Rows are sent to other processes, so they cannot point into this one's memory.
    """
    from datasets.table import ConcatenationTable, MemoryMappedTable

    grid = dataset.data.blocks if isinstance(dataset.data, ConcatenationTable) else [[dataset.data]]
    blocks = [block for row in grid for block in row if name in block.column_names]
    if all(
        isinstance(block, MemoryMappedTable) and all(replay[0] in _COLUMN_PRESERVING for replay in block.replays)
        for block in blocks
    ):
        paths = tuple(block.path for block in blocks)
        with suppress(pa.ArrowInvalid):  # the files of concatenated datasets may differ in their other columns
            if len(map_table(paths)) == len(dataset.data):
                return paths

    column = dataset.data.table.select([name])
    digest = xxhash.xxh3_128()
    digest.update(column.schema.serialize())
    for batch in column.to_batches():
        digest.update(batch.serialize())
    path = cache_folder / "tables" / digest.hexdigest() / "table.arrow"
    if not path.exists():
        _write_stream(path, column.schema, column.to_batches(), cache_folder)
    return (str(path),)


def _write_stream(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch], cache_folder: Path) -> None:
    with _writing_cache(cache_folder), files.atomic(path) as draft, pa.ipc.new_stream(draft, schema) as stream:
        for batch in batches:
            stream.write_batch(batch)


@contextmanager
def _writing_cache(cache_folder: Path) -> Iterator[None]:
    """A context that blames the cache, not the table, for a system error. Those of a damaged table have no number."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error  # `datasets` wraps it
        if isinstance(cause, OSError) and cause.errno:
            raise cache.unwritable(cache_folder.parent, cause) from None
        raise


def file_table(path: str, columns: Collection[str], cache_folder: Path, extra_columns: Collection[str] = ()) -> Table:
    """The records of one parquet or arrow file. Only `columns` and `extra_columns` are read."""
    try:
        paths = _stream_files(path, cache_folder)
        return _to_table(map_table(paths), lambda name: paths, columns, extra_columns)
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        raise _unreadable(error) from None


def _stream_files(path: str, cache_folder: Path) -> tuple[str, ...]:
    """A table as Arrow streams, which can be memory-mapped. Parquet and Feather files are unpacked into the cache."""
    folder = cache_folder / "tables" / cache.key(file_stamp(path))
    if suffix(path) == ".arrow":
        with open(path, "rb") as file:
            if file.read(6) != b"ARROW1":  # Feather's signature
                return (path,)

    def unpacked() -> tuple[str, ...]:
        return tuple(sorted(str(copy) for copy in folder.glob("**/*.arrow") if copy.parent.suffix != ".incomplete"))

    if not unpacked():
        _unpack(path, folder, cache_folder)
    return unpacked()


def _unpack(path: str, folder: Path, cache_folder: Path) -> None:
    import datasets

    settings = {}
    if suffix(path) == ".parquet":
        parquet = pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        schema, rows = parquet.schema_arrow, parquet.metadata.num_rows
        settings["batch_size"] = max(1, rows * _BATCH_BYTES // max(_BATCH_BYTES, os.path.getsize(path)))
        # `load_dataset` refuses an empty shard, and has no feature for tensors or maps.
        if not rows or any(isinstance(kind, pa.FixedShapeTensorType | pa.MapType) for kind in schema.types):
            return _write_stream(folder / "table.arrow", schema, parquet.iter_batches(**settings), cache_folder)
    with calling_datasets(), _writing_cache(cache_folder):
        datasets.load_dataset(suffix(path)[1:], data_files=glob.escape(path), cache_dir=str(folder), **settings)


def _to_table(
    table: pa.Table,
    stream_files: Callable[[str], tuple[str, ...]],
    columns: Collection[str],
    extra_columns: Collection[str],
) -> Table:
    """The records of an Arrow table, with a `Cell` in place of each embedded clip or array of latents.

    `stream_files` gives the files that hold a column, and is called only for columns with such values.
    """

    def on_disk(stored_name: str, flat: bool = False) -> Column:
        paths = stream_files(stored_name)
        return Column(paths, stored_name, cache.key(*map(file_stamp, paths)), flat)

    stored_names = {column_name(name): name for name in table.column_names}
    extra = {column_name(name) for name in extra_columns}
    values: dict[str, list[Any]] = {}
    for name, stored_name in stored_names.items():
        tensor = name.removesuffix("_bytes")
        column = table.column(stored_name)
        if tensor != name and tensor in columns and f"{tensor}_shape" in stored_names:
            shapes = table.column(stored_names[f"{tensor}_shape"])
            dtypes = table.column(stored_names[f"{tensor}_dtype"]) if f"{tensor}_dtype" in stored_names else None
            values[tensor] = _tensor_cells(on_disk(stored_name), column, shapes, dtypes)
        elif name in columns:
            values[name] = _column_values(name, column, functools.partial(on_disk, stored_name))
        elif name in extra and isinstance(column.type, pa.FixedShapeTensorType):  # `to_pylist` would flatten it
            values[name] = [cell.to_numpy().tolist() if cell.is_valid else None for cell in column]
        elif name in extra:
            values[name] = column.to_pylist()

    rows = zip(*values.values(), strict=True) if values else [()] * len(table)
    records = [Record(dict(zip(values, row, strict=False))) for row in rows]
    return Table(list(dict.fromkeys([*stored_names, *values])), records)


def _column_values(name: str, column: pa.ChunkedArray, on_disk: Callable[..., Column]) -> list[Any]:
    """A column's values: plain ones for text and numbers, and cells or paths for media."""
    kind = column.type
    if _is_media(kind):
        return _media_values(column, on_disk)
    item_kind = getattr(kind, "value_type", None)
    if _is_media(item_kind):  # the shots of a scene
        items = pa.chunked_array([chunk.flatten() for chunk in column.chunks], item_kind)
        shots = iter(_media_values(items, functools.partial(on_disk, flat=True)))
        counts = [count or 0 for chunk in column.chunks for count in chunk.value_lengths().to_pylist()]
        return [list(islice(shots, count)) for count in counts]
    is_caption = any(name in group for group in CAPTION_COLUMNS)
    if is_caption or "string" in str(kind) or pa.types.is_primitive(kind):
        return list(column.to_pylist())
    stored = on_disk()  # bare bytes, or arrays of latents
    return [Cell(stored, index) if valid else None for index, valid in enumerate(column.is_valid().to_pylist())]


def _is_media(kind: pa.DataType | None) -> bool:
    """Whether a type is the struct of `bytes` and `path` in which `datasets` stores a video or an image."""
    return isinstance(kind, pa.StructType) and kind.get_field_index("bytes") >= 0


def _media_values(column: pa.ChunkedArray, on_disk: Callable[[], Column]) -> list[Cell | str | None]:
    """A cell for each video or image whose bytes are embedded, and the path of each other one."""
    fields = dict(zip([field.name for field in column.type], column.flatten(), strict=True))
    embedded = fields["bytes"].is_valid().to_pylist()
    paths = fields["path"].to_pylist() if "path" in fields else [None] * len(embedded)
    if not any(embedded):
        return list(paths)
    stored = on_disk()
    return [Cell(stored, index) if embedded[index] else path for index, path in enumerate(paths)]


def _tensor_cells(
    stored: Column, data: pa.ChunkedArray, shapes: pa.ChunkedArray, dtypes: pa.ChunkedArray | None
) -> list[Cell | None]:
    """The cells of a tensor in FastVideo's three columns: `X_bytes`, `X_shape` and optionally `X_dtype`."""
    dtype_names = ["float32"] * len(data) if dtypes is None else dtypes.to_pylist()
    layouts = zip(data.is_valid().to_pylist(), shapes.to_pylist(), dtype_names, strict=True)
    return [
        Cell(stored, index, (tuple(shape), str(dtype))) if valid and shape else None
        for index, (valid, shape, dtype) in enumerate(layouts)
    ]
