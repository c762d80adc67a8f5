"""Recognising the layout of a --data source, and handing it to that layout's reader."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from reeltune.common import console
from reeltune.common.data.layouts import folders, hf_datasets, hub, pairing, splits, tables
from reeltune.common.data.layouts.names import fold, is_hidden
from reeltune.common.data.layouts.records import CAPTION_COLUMNS, ReadOptions, group_scenes, to_rows
from reeltune.common.data.rows import (
    LATENT_SUFFIXES,
    MEDIA_SUFFIXES,
    PICTURE_SUFFIXES,
    VIDEO_SUFFIXES,
    File,
    Row,
    Uncaptioned,
    Unusable,
    suffix,
)
from reeltune.common.errors import UserError

_INDEX_NAME = re.compile(r"(metadata|captions|videos2caption)\.(csv|tsv|json|jsonl|parquet)")
_SAMPLE_PROMPTS = "validation.json"  # FastVideo and finetrainers keep it beside the index


def read_source(source: str, options: ReadOptions, cache_folder: Path) -> list[Row]:
    """The rows of a folder, a file or a Hub dataset id. Rows that cannot be used are there too, with their error."""
    path = os.path.abspath(os.path.expanduser(source))
    try:
        if source.strip() and os.path.isdir(path):
            rows = _read_folder(hub.select_local(path, options, cache_folder), options, cache_folder)
        elif source.strip() and os.path.exists(path):
            if options.data_files:
                raise UserError(f"--data-files selects from a folder or a Hub dataset, and {source} is one file.")
            rows = _read_file(path, options, cache_folder)
        elif suffix(source) in MEDIA_SUFFIXES | folders.CONTAINER_SUFFIXES:
            raise UserError(f"{options.flag} {source}: no such folder or file. Give {hub.SOURCE_KINDS}.")
        else:
            loaded = hub.load(source, options, cache_folder)
            rows = _read_folder(loaded, options, cache_folder) if isinstance(loaded, hub.Selection) else loaded
    except OSError as error:
        raise UserError(f"{source} cannot be read ({error}). Check the path and its permissions.") from None
    rows = pairing.attach_media(rows, options)
    if options.source.only:
        other = PICTURE_SUFFIXES if options.source.only == "videos" else VIDEO_SUFFIXES
        rows = [row for row in rows if suffix(row.name) not in other]
    if len(rows) > 1 and os.path.isfile(f"{path}.txt") and all(isinstance(row.error, Uncaptioned) for row in rows):
        console.warn(f"{path}.txt is not read. If it is the caption of these frames, give the folder above as --data.")
    return group_scenes(rows)


def _read_file(path: str, options: ReadOptions, cache_folder: Path) -> list[Row]:
    folder, name = os.path.split(path)
    ending = suffix(name)
    if fold(name) == "merge.txt":
        return folders.read_fastvideo_merge(path, options)
    if fold(name) in folders.CLIP_LISTS:
        return folders.read_lists(path, options)
    if ending in tables.SUFFIXES:
        return to_rows(tables.read(path, options.known_columns()), path, folder, options)
    if ending in hf_datasets.SUFFIXES:
        return hf_datasets.read_files([path], folder, options, cache_folder)
    if ending == ".tar":
        return folders.read_webdataset(path, options)
    if ending == ".txt":
        return to_rows(tables.read_prompts(path), path, folder, ReadOptions(extra_columns=options.extra_columns))
    if ending in MEDIA_SUFFIXES:
        stem = fold(os.path.splitext(name)[0])
        nearby = [os.path.join(folder, other) for other in os.listdir(folder) if fold(other).startswith(stem)]
        return [row for row in _read_sidecars(nearby, options) if row.name == path]
    raise UserError(
        f"{path} is not a kind of file that can be read as data. Give a folder, a .csv, .json, .jsonl, .parquet "
        "or .tar file; unpack a compressed archive, and save a spreadsheet as CSV."
    )


def _read_folder(selection: hub.Selection, options: ReadOptions, cache_folder: Path) -> list[Row]:
    root = selection.folder
    names = set(os.listdir(root))
    if selection.files is None and ("dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= names):
        return hf_datasets.read_saved(root, options, cache_folder)

    if "dataset.toml" in names and not options.source.changed().keys() - {"path", "repeats"}:
        console.warn(f"{root} is read as a folder. To use the settings in its dataset.toml, give that file as --data.")
    all_files = _walk(root, options.source.subfolders)
    if options.source.only:  # musubi-tuner keeps its cache beside the clips
        all_files = [path for path in all_files if suffix(path) not in LATENT_SUFFIXES]
    if selection.files is None:
        left_out = splits.files_outside_split(all_files, root, options)
    else:
        left_out = splits.files_outside_selection(all_files, selection.files, options)
    files = [path for path in all_files if path not in left_out]

    if selection.files and all(suffix(path) in hf_datasets.SUFFIXES for path in selection.files):
        return hf_datasets.read_files(selection.files, root, options, cache_folder)
    if indexes := _find_indexes(files, options):
        rows = _read_indexed(indexes, files, options, cache_folder)
    elif selected_tables := _selected_indexes(selection, files):
        rows = [row for path in selected_tables for row in _read_file(path, options, cache_folder)]
    else:
        rows = folders.read_longlive(files, root, options) or _read_unindexed(files, root, options, cache_folder)
    return [row for row in rows if row.name not in left_out]  # one index may name the clips of all splits


def _walk(root: str, recursive: bool) -> list[str]:
    """Every file below `root`, except hidden ones and those in run folders and caches."""

    def warn(error: OSError) -> None:
        console.warn(f"{error.filename} cannot be listed ({error.strerror}) and is left out. Check its permissions.")

    files, visited = [], set()
    for folder, subfolders, names in os.walk(root, onerror=warn, followlinks=True):
        real_path = os.path.realpath(folder)
        is_output = folder != root and ("data_report.json" in names or "CACHEDIR.TAG" in names)
        if real_path in visited or is_output:
            subfolders.clear()
            continue
        visited.add(real_path)
        subfolders[:] = sorted(name for name in subfolders if recursive and not is_hidden(name))
        files += [os.path.join(folder, name) for name in sorted(names) if not is_hidden(name)]
    return files


def _with_suffix(files: Iterable[str], suffixes: Collection[str]) -> list[str]:
    return [path for path in files if suffix(path) in suffixes]


def _read_sidecars(files: Iterable[str], options: ReadOptions) -> list[Row]:
    return folders.read_sidecars({path: File(path) for path in files}, options)


def _find_indexes(files: Iterable[str], options: ReadOptions) -> list[str]:
    """The index of each folder that has one under a usual name."""
    by_folder = defaultdict(list)
    for path in files:
        folder, _, name = path.rpartition(os.sep)
        name = name.lower()
        if _INDEX_NAME.fullmatch(name) or name in folders.CLIP_LISTS or name == "merge.txt":
            by_folder[folder].append(path)

    indexes = []
    for folder, paths in by_folder.items():
        found = [path for path in paths if suffix(path) != ".txt" and not _describes_folder(path, options)]
        if len(found) > 1:
            raise UserError(f"{folder} has more than one index: {_names(found)}. Give the one to use as --data.")
        # A table comes before a list, since merge.txt only points to one.
        indexes += found or [path for path in _with_suffix(paths, {".txt"}) if folders.lists_files(path)][:1]
    return indexes


def _names(paths: list[str]) -> str:
    return " and ".join(map(os.path.basename, paths[:4]))


def _describes_folder(path: str, options: ReadOptions) -> bool:
    """Whether a metadata.json is about the folder as a whole: one small object that names no clip or caption."""
    if suffix(path) != ".json" or os.path.getsize(path) >= 2**20:
        return False
    try:
        table = tables.read(path, ())
    except Unusable:  # reading it as the index will report the error
        return False
    return len(table.records) == 1 and (options.known_columns() - {"description"}).isdisjoint(table.columns)


def _read_indexed(indexes: list[str], files: list[str], options: ReadOptions, cache_folder: Path) -> list[Row]:
    """Read a folder with indexes. Each decides for its own folder and those below; other clips have sidecars."""
    rows = [row for path in indexes for row in _read_file(path, options, cache_folder)]
    listed = {media.path for row in rows for media in row.media.values() if isinstance(media, File)}
    unlisted = [
        path
        for path in _with_suffix(files, MEDIA_SUFFIXES)
        if path not in listed and os.path.dirname(path) not in listed  # a listed folder holds a clip's frames
    ]
    if not unlisted:
        return rows
    error = Unusable(f"{os.path.basename(indexes[0])} has no row for it", "Add a row to train on it.")
    indexed_folders = tuple(os.path.dirname(path) + os.sep for path in indexes)
    rows += [Row(path, error=error) for path in sorted(unlisted) if path.startswith(indexed_folders)]
    elsewhere = [path for path in files if not path.startswith(indexed_folders) and path not in listed]
    return rows + _read_sidecars(elsewhere, options)


def _read_unindexed(files: list[str], root: str, options: ReadOptions, cache_folder: Path) -> list[Row]:
    """Read a folder with no usual index: its sidecars, or else its parquet or arrow files, or else a table of clips."""
    rows = _read_sidecars(files, options)
    rows += [row for path in _with_suffix(files, {".tar"}) for row in folders.read_webdataset(path, options)]
    arrow_files = _with_suffix(files, {".parquet"}) or _with_suffix(files, {".arrow"})
    if any(row.captions for row in rows):
        if arrow_files:  # other trainers keep their caches beside the clips
            console.say(f"{root}: reading its captioned clips, not its tables, such as {arrow_files[0]}.")
        uncaptioned = any(isinstance(row.error, Uncaptioned) for row in rows)
        if uncaptioned and (others := _unusual_indexes(files, root, options)):
            console.warn(f"{root}: reading the captions beside its clips. To read {others[0]}, give it as --data.")
        return rows
    if arrow_files:
        return hf_datasets.read_files(arrow_files, root, options, cache_folder)

    indexes = _unusual_indexes(files, root, options)
    if len(indexes) > 1:
        raise UserError(f"{root} has more than one index: {_names(indexes)}. Give the one to use as --data.")
    return _read_indexed(indexes, files, options, cache_folder) if indexes else rows


def _without_sidecars(table_files: Iterable[str], files: list[str]) -> list[str]:
    """These CSV and JSON files, except those that are a clip's sidecar."""
    stems = {fold(os.path.splitext(path)[0]) for path in _with_suffix(files, MEDIA_SUFFIXES)}
    return [path for path in table_files if suffix(path) != ".json" or fold(os.path.splitext(path)[0]) not in stems]


def _selected_indexes(selection: hub.Selection, files: list[str]) -> list[str]:
    """The CSV and JSON tables that a card or --data-files selects, which are indexes under any name."""
    selected = _with_suffix(selection.files or [], tables.SUFFIXES)
    return _without_sidecars(selected, files) if selected else []


def _unusual_indexes(files: list[str], root: str, options: ReadOptions) -> list[str]:
    """The CSV and JSON files in `root` itself that have a column of clips. An only one may have just captions."""
    in_root = [path for path in _with_suffix(files, tables.SUFFIXES) if os.path.dirname(path) == root]
    found, columns = _without_sidecars(in_root, files), options.known_columns()
    if len(found) > 1:
        found = [path for path in found if os.path.basename(path) != _SAMPLE_PROMPTS]
        columns = columns.difference(*CAPTION_COLUMNS)
    return [path for path in found if _has_values(path, columns)]


def _has_values(path: str, columns: Collection[str]) -> bool:
    """Whether a table has a value in one of these columns, and so is not, say, a file of settings."""
    try:
        return any(record.first_filled(columns) for record in tables.read(path, columns).records)
    except Unusable:  # a broken table is reported when it is read; a stray .json is not data
        return suffix(path) != ".json"
