"""Recognising the layout of a --data source, and handing it to that layout's reader."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from reeltune.common import console
from reeltune.common.data.layouts import arrow, index, lists, longlive, sidecars, splits, tables, text
from reeltune.common.data.layouts.columns import CAPTION_COLUMNS, Wanted
from reeltune.common.data.layouts.paths import Finder, fold
from reeltune.common.data.rows import MEDIA_SUFFIXES, File, Row, Uncaptioned, Unusable, suffix
from reeltune.common.errors import UserError
from reeltune.common.weights.hub import from_hub

_INDEX = re.compile(r"(metadata|captions|videos2caption)\.(csv|tsv|json|jsonl|parquet)")


def read(source: str, wanted: Wanted, cache: Path) -> list[Row]:
    path = os.path.abspath(os.path.expanduser(source))
    if not source.strip() or not os.path.exists(path):
        flag = "--val-data" if wanted.held_out else "--data"
        kinds = "a folder of clips with .txt captions, an index file or a Hub dataset id"
        if suffix(source) in MEDIA_SUFFIXES | sidecars.CONTAINERS:
            raise UserError(f"{flag} {source}: no such folder or file. Give {kinds}.")
        path = str(from_hub(source, flag, kinds, repo_type="dataset"))
    try:
        return _by_scene(_folder(path, wanted, cache) if os.path.isdir(path) else _file(path, wanted, cache))
    except OSError as error:
        raise UserError(f"{source} cannot be read ({error}). Check the path and its permissions.") from None


def _by_scene(rows: list[Row]) -> list[Row]:
    """The rows of each scene side by side, in the order that they had."""
    first: dict[str, int] = {}
    places = [first.setdefault(row.scene, at) if row.scene else at for at, row in enumerate(rows)]
    return [rows[at] for at in sorted(range(len(rows)), key=places.__getitem__)] if first else rows


def _file(path: str, wanted: Wanted, cache: Path) -> list[Row]:
    folder, name = os.path.split(path)
    ending = suffix(name)
    if fold(name) == "merge.txt":
        return lists.read_merge(path, wanted)
    if ending in tables.SUFFIXES:
        return index.read(path, Finder.around(folder), wanted)
    if ending in arrow.SUFFIXES:
        return arrow.read([path], Finder.around(folder), wanted, cache)
    if ending == ".tar":
        return sidecars.read_shard(path, wanted)
    if fold(name) in lists.CLIP_LISTS:
        return lists.read_pair(path, wanted)
    if ending == ".txt":
        return index.to_rows(tables.read_prompts(path), path, Finder(folder), Wanted())
    if ending in MEDIA_SUFFIXES:
        stem = fold(os.path.splitext(name)[0])
        near = [os.path.join(folder, other) for other in os.listdir(folder) if fold(other).startswith(stem)]
        return [row for row in sidecars.read({p: File(p) for p in near}, wanted) if row.name == path]
    raise UserError(
        f"{path} is not a kind of file that can be read as data. Give a folder, a .csv, .json, .jsonl, .parquet "
        "or .tar file; unpack a compressed archive, and save a spreadsheet as CSV."
    )


def _walk(root: str) -> list[str]:
    """Every file below `root`, but for hidden ones, archivers' litter and our own run folders."""

    def skipped(error: OSError) -> None:
        console.warn(f"{error.filename} cannot be listed ({error.strerror}) and is left out. Check its permissions.")

    found, seen = [], set()
    for folder, folders, names in os.walk(root, onerror=skipped, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen or (folder != root and ("data_report.json" in names or "CACHEDIR.TAG" in names)):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not sidecars.is_litter(name))
        found += [os.path.join(folder, name) for name in sorted(names) if not sidecars.is_litter(name)]
    return found


def _folder(root: str, wanted: Wanted, cache: Path) -> list[Row]:
    names = set(os.listdir(root))
    if "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= names:
        return arrow.read_saved(root, Finder.around(root), wanted)
    everything = _walk(root)
    others = splits.outside(everything, root, wanted)
    files = [path for path in everything if path not in others]
    if indexes := _indexes(files, wanted):
        rows = _indexed(indexes, files, wanted, cache)
    else:
        rows = longlive.read(files, root, wanted) or _unindexed(files, root, wanted, cache)
    return [row for row in rows if row.name not in others]  # one index may name the clips of all splits


def _indexed(indexes: list[str], files: list[str], wanted: Wanted, cache: Path) -> list[Row]:
    """An index decides for its own folder and those below it. Elsewhere, captions are beside their clips."""
    rows = [row for path in indexes for row in _file(path, wanted, cache)]
    named = {m.path for row in rows for m in row.media.values() if isinstance(m, File)}
    unnamed = [path for path in _ending(files, MEDIA_SUFFIXES) if named.isdisjoint((path, os.path.dirname(path)))]
    if not unnamed:
        return rows
    unlisted = Unusable(f"{os.path.basename(indexes[0])} has no row for it", "Add a row to train on it.")
    covered = tuple(os.path.dirname(path) + os.sep for path in indexes)
    rows += [Row(path, fault=unlisted) for path in sorted(unnamed) if path.startswith(covered)]
    rest = {path: File(path) for path in files if not path.startswith(covered) and path not in named}
    return rows + sidecars.read(rest, wanted)


def _unindexed(files: list[str], root: str, wanted: Wanted, cache: Path) -> list[Row]:
    """Captions beside the clips come first, then parquet or arrow files, then an index under an unusual name."""
    rows = sidecars.read({path: File(path) for path in files}, wanted)
    rows += [row for path in _ending(files, {".tar"}) for row in sidecars.read_shard(path, wanted)]
    stored = _ending(files, {".parquet"}) or _ending(files, {".arrow"})
    if any(row.captions for row in rows):
        if stored:  # other trainers keep their caches beside the clips
            console.say(f"{root}: reading its captioned clips, not its tables, such as {stored[0]}.")
        lacking = any(isinstance(row.fault, Uncaptioned) for row in rows)
        if lacking and (indexes := _unusual_indexes(files, root, wanted)):
            console.warn(f"{root}: reading the captions beside its clips. To read {indexes[0]}, give it as --data.")
        return rows
    if stored:
        return arrow.read(stored, Finder.around(root), wanted, cache)
    _check_one(root, indexes := _unusual_indexes(files, root, wanted))
    return _indexed(indexes, files, wanted, cache) if indexes else rows


def _ending(files: list[str], suffixes: set[str]) -> list[str]:
    return [path for path in files if suffix(path) in suffixes]


def _unusual_indexes(files: list[str], root: str, wanted: Wanted) -> list[str]:
    """The tables in `root`, under any name, that name clips; or else its only table, if that has captions."""
    stems = {fold(os.path.splitext(path)[0]) for path in _ending(files, MEDIA_SUFFIXES)}
    candidates = [path for path in _ending(files, tables.SUFFIXES) if os.path.dirname(path) == root]
    candidates = [path for path in candidates if suffix(path) != ".json" or fold(path[:-5]) not in stems]
    found, known = [], wanted.known()
    clip_columns = known.difference(*CAPTION_COLUMNS)
    for path in candidates:
        try:
            columns = {name for record in tables.read(path, known) for name in record if text.filled(record[name])}
        except Unusable:  # a broken table is reported when it is read; a stray .json is not data
            columns = set() if suffix(path) == ".json" else known
        if columns & (known if len(candidates) == 1 else clip_columns):
            found.append(path)
    return found


def _is_card(path: str, wanted: Wanted) -> bool:
    """A metadata.json may describe the folder as a whole: one object, which names no clip."""
    try:
        records = tables.read(path, ()) if suffix(path) == ".json" and os.path.getsize(path) < 2**20 else []
    except Unusable:
        return False
    return len(records) == 1 and (wanted.known() - {"description"}).isdisjoint(records[0])


def _check_one(folder: str, indexes: list[str]) -> None:
    if len(indexes) > 1:
        names = " and ".join(map(os.path.basename, indexes[:4]))
        raise UserError(f"{folder} has more than one index: {names}. Give the one to use as --data.")


def _indexes(files: Iterable[str], wanted: Wanted) -> list[str]:
    """The index of each folder that has one."""
    found = defaultdict(list)
    for path in files:
        folder, _, name = path.rpartition(os.sep)
        if _INDEX.fullmatch(name := name.lower()) or name in lists.CLIP_LISTS or name == "merge.txt":
            found[folder].append(path)
    chosen = []
    for folder, paths in found.items():
        best = [path for path in paths if suffix(path) != ".txt" and not _is_card(path, wanted)]
        # A table comes before a list, since merge.txt only points to one.
        paths = best or [path for path in paths if suffix(path) == ".txt" and lists.names_files(path)][:1]
        _check_one(folder, paths)
        chosen += paths
    return chosen
