"""Recognising the layout of a --data source and reading it into rows."""

import os
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from reeltune.common import console
from reeltune.common.data import arrow, index, scenes, text
from reeltune.common.data.index import Finder, Uncaptioned, Wanted, fold
from reeltune.common.data.rows import LATENT_SUFFIXES, MEDIA_SUFFIXES, File, Row, Unusable, suffix
from reeltune.common.errors import UserError
from reeltune.common.models.sources import from_hub

CLIP_LISTS = ("videos.txt", "video.txt", "images.txt", "image.txt")
CAPTION_LISTS = ("prompt.txt", "prompts.txt", "caption.txt", "captions.txt")
_CONTAINERS = text.TABLE_SUFFIXES | {".txt", ".parquet", ".arrow", ".tar"}
_INDEX = re.compile(r"(metadata|captions|videos2caption)\.(csv|tsv|json|jsonl|parquet)")


def read(source: str, wanted: Wanted, cache: Path) -> list[Row]:
    path = os.path.abspath(os.path.expanduser(source))
    if not source.strip() or not os.path.exists(path):
        flag = "--val-data" if wanted.held_out else "--data"
        kinds = "a folder of clips with .txt captions, an index file or a Hub dataset id"
        if suffix(source) in MEDIA_SUFFIXES | _CONTAINERS:
            raise UserError(f"{flag} {source}: no such folder or file. Give {kinds}.")
        path = str(from_hub(source, flag, kinds, repo_type="dataset"))
    return scenes.gathered(_folder(path, wanted, cache) if os.path.isdir(path) else _file(path, wanted, cache))


def _file(path: str, wanted: Wanted, cache: Path) -> list[Row]:
    folder, name = os.path.split(path)
    ending = suffix(name)
    if fold(name) == "merge.txt":
        return _merge(path, wanted)
    if ending in text.TABLE_SUFFIXES:
        return index.to_rows(text.read_table(path, wanted.known()), path, _finder(folder), wanted)
    if ending in (".parquet", ".arrow"):
        return arrow.read([path], _finder(folder), wanted, cache)
    if ending == ".tar":
        return _shard(path, wanted)
    if fold(name) in CLIP_LISTS:
        return _two_lists(path, wanted)
    if ending == ".txt":
        records = [{"caption": line} for line in text.read_lines(path) if line]
        return index.to_rows(records, path, Finder(folder), Wanted())
    if ending in MEDIA_SUFFIXES:
        stem = fold(os.path.splitext(name)[0])
        near = [os.path.join(folder, other) for other in os.listdir(folder) if fold(other).startswith(stem)]
        return [row for row in _sidecars({p: File(p) for p in near}, wanted) if row.name == path]
    raise UserError(
        f"{path} is not a kind of file that can be read as data. Give a folder, a .csv, .json, .jsonl, .parquet "
        "or .tar file; unpack a compressed archive, and save a spreadsheet as CSV."
    )


def _finder(folder: str) -> Finder:
    return Finder(folder, os.path.join(folder, "videos"), os.path.dirname(folder), ".")


def _walk(root: str) -> list[str]:
    """Every file below `root`, but for hidden ones, archivers' litter and our own run folders."""
    found, seen = [], set()
    for folder, folders, names in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen or (folder != root and ("data_report.json" in names or "CACHEDIR.TAG" in names)):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _litter(name))
        found += [os.path.join(folder, name) for name in sorted(names) if not _litter(name)]
    return found


def _litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__MACOSX", "@eaDir")


def _folder(root: str, wanted: Wanted, cache: Path) -> list[Row]:
    names = set(os.listdir(root))
    if "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= names:
        return arrow.read_saved(root, _finder(root), wanted)
    everything = _walk(root)
    others = arrow.outside_split(everything, root, wanted)
    rows = _files([path for path in everything if path not in others], root, wanted, cache)
    return [row for row in rows if row.name not in others]  # one index may name the clips of all splits


def _files(files: list[str], root: str, wanted: Wanted, cache: Path) -> list[Row]:
    by_suffix = defaultdict(list)
    for path in files:
        by_suffix[suffix(path)].append(path)
    clips = [path for ending in sorted(MEDIA_SUFFIXES) for path in by_suffix[ending]]
    indexes = _indexes(files, wanted)

    if not indexes:
        if rows := scenes.read_longlive(files, root, wanted):
            return rows
        rows = _sidecars({path: File(path) for path in files}, wanted)
        rows += [row for path in by_suffix[".tar"] for row in _shard(path, wanted)]
        tables = by_suffix[".parquet"] or by_suffix[".arrow"]
        captioned = any(row.captions for row in rows)
        if tables and not captioned:
            return arrow.read(tables, _finder(root), wanted, cache)
        if tables:  # other trainers keep their caches beside the clips
            console.say(f"{root}: reading its captioned clips, not its tables, such as {tables[0]}.")
        if captioned and not any(isinstance(row.fault, Uncaptioned) for row in rows):
            return rows
        indexes = _unusual_indexes(files, clips, root, wanted)
        if captioned and indexes:
            console.warn(f"{root}: reading the captions beside its clips. To read {indexes[0]}, give it as --data.")
        if captioned or not indexes:
            return rows
        _check_one(root, indexes)

    rows = [row for path in indexes for row in _file(path, wanted, cache)]
    named = {m.path for row in rows for m in row.media.values() if isinstance(m, File)}
    unnamed = {path for path in clips if path not in named and os.path.dirname(path) not in named}
    if not unnamed:
        return rows
    unlisted = Unusable(f"{os.path.basename(indexes[0])} has no row for it", "Add a row to train on it.")
    covered = tuple(os.path.dirname(path) + os.sep for path in indexes)
    rows += [Row(path, fault=unlisted) for path in sorted(unnamed) if path.startswith(covered)]
    rest = {path: File(path) for path in files if not path.startswith(covered) and path not in named}
    return rows + _sidecars(rest, wanted)


def _unusual_indexes(files: list[str], clips: list[str], root: str, wanted: Wanted) -> list[str]:
    """The tables in `root`, under any name, that name clips; or else its only table, if that has captions."""
    stems = {fold(os.path.splitext(path)[0]) for path in clips}
    tables = [path for path in files if os.path.dirname(path) == root and suffix(path) in text.TABLE_SUFFIXES]
    tables = [path for path in tables if suffix(path) != ".json" or fold(path[:-5]) not in stems]
    found, known = [], wanted.known()
    clip_columns = known.difference(*index.CAPTION_COLUMNS)
    for path in tables:
        try:
            columns = {name for record in text.read_table(path, known) for name in record if text.filled(record[name])}
        except Unusable:  # a broken table is reported when it is read; a stray .json is not data
            columns = set() if suffix(path) == ".json" else known
        if columns & (known if len(tables) == 1 else clip_columns):
            found.append(path)
    return found


def _is_card(path: str, wanted: Wanted) -> bool:
    """A metadata.json may describe the folder as a whole: one object, which names no clip."""
    try:
        records = text.read_table(path, ()) if suffix(path) == ".json" and os.path.getsize(path) < 2**20 else []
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
        if _INDEX.fullmatch(name := name.lower()) or name in CLIP_LISTS or name == "merge.txt":
            found[folder].append(path)
    chosen = []
    for folder, paths in found.items():
        # video.txt may be the caption of video.mp4, and merge.txt only points to a JSON file.
        tables = [path for path in paths if suffix(path) != ".txt" and not _is_card(path, wanted)]
        lists = [path for path in paths if suffix(path) == ".txt" and _lists_files(path)]
        _check_one(folder, paths := tables or lists[:1])
        chosen += paths
    return chosen


def _lists_files(path: str) -> bool:
    try:
        lines = text.read_lines(path)[:30]
    except Unusable:
        return os.path.basename(path).lower() not in ("video.txt", "image.txt")
    return any(suffix(line.strip("\"'")) in MEDIA_SUFFIXES | {".json"} for line in lines)


def _two_lists(path: str, wanted: Wanted) -> list[Row]:
    folder = os.path.dirname(path)
    partners = [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if fold(name) in CAPTION_LISTS]
    if len(partners) > 1:
        raise UserError(f"{' and '.join(partners)} could both be the captions of {path}. Move one away.")
    clips = _untitled(text.read_lines(path), wanted)
    if not partners:
        records = [{"video": clip} for clip in clips if clip]
    else:
        captions = _untitled(text.read_lines(partners[0]), wanted)
        names = [line for line in clips if line]
        if len(names) == sum(map(bool, captions)) + 1 and suffix(names[0]) not in MEDIA_SUFFIXES:
            clips = names[1:]  # a title; above captions, one cannot be told from a caption
        full = [line for line in clips if line], [line for line in captions if line]
        if len(full[0]) == len(full[1]):
            clips, captions = full
        elif len(clips) != len(captions):
            raise UserError(
                f"{path} has {len(full[0])} lines and {partners[0]} has {len(full[1])}, so they cannot be paired. "
                "Give each clip one line in both, and remove any title line."
            )
        records = [{"video": a, "caption": b} for a, b in zip(clips, captions, strict=True) if a or b]
    return index.to_rows(records, path, _finder(folder), replace(wanted, video_column=None, caption_column=None))


def _untitled(lines: list[str], wanted: Wanted) -> list[str]:
    """Without the column name that a spreadsheet puts first."""
    return lines[1:] if text.column_name(lines[0].rstrip(":")) in wanted.known() else lines


def _merge(path: str, wanted: Wanted) -> list[Row]:
    """FastVideo's lines of `<video folder>,<json file>`."""
    rows, find = [], Finder(".", os.path.dirname(path))

    def locate(written: str) -> str:
        try:
            return find(written).path
        except Unusable:  # written from another working directory
            return find("/" + written.strip()).path

    for line in filter(None, text.read_lines(path)):
        parts = re.split(r"[,;\t]", line)
        if len(parts) != 2:
            raise UserError(f"{path}: the line {line[:80]!r} should be `<video folder>,<json file>`.")
        try:
            folder, table = map(locate, parts)
        except Unusable as fault:
            raise fault.about(path) from None
        rows += index.to_rows(text.read_table(table, wanted.known()), table, Finder(folder), wanted)
    return rows


def _shard(path: str, wanted: Wanted) -> list[Row]:
    """A webdataset shard is a sidecar folder in a tar file. Its members are read in place."""
    members, broken = {}, []
    try:
        with tarfile.open(path, "r:") as archive:
            for member in archive:
                if member.isfile() and not any(map(_litter, os.path.normpath(member.name).split("/"))):
                    members[f"{path}/{member.name}"] = File(path, (member.offset_data, member.size))
    except (tarfile.TarError, OSError) as error:
        broken = [Row(path, fault=Unusable(f"it is not a whole, uncompressed tar file ({error})", "Copy it again."))]
    return _sidecars(members, wanted) + broken


def _sidecars(files: Mapping[str, File], wanted: Wanted) -> list[Row]:
    """`a.mp4` with `a.txt`, and for models that take them `a.control_video.mp4` and the like."""
    beside: dict[str, File] = {}
    clips, unknown = [], []
    for name, file in files.items():
        ending = suffix(name)
        stem = name[: -len(ending)]
        if ending in (".txt", ".caption", ".json"):
            beside[fold(name)] = file
        elif ending in MEDIA_SUFFIXES and suffix(stem)[1:] in (*wanted.other_media, *index.ALIASES):
            beside[fold(stem)] = file
        elif ending in MEDIA_SUFFIXES:
            clips.append((name, stem, ending))
        elif ending and ending not in _CONTAINERS:
            unknown.append((name, fold(stem)))

    rows = []
    with_pixels = {fold(stem) for _, stem, ending in clips if ending not in LATENT_SUFFIXES}
    for name, stem, ending in clips:
        row = Row(name, media={"latents" if ending in LATENT_SUFFIXES else "video": files[name]})
        rows.append(row)
        key = fold(stem)
        row.media |= {column: beside[f"{key}.{column}"] for column in wanted.other_media if f"{key}.{column}" in beside}
        try:
            if ending in LATENT_SUFFIXES and key in with_pixels:  # another trainer's cache, perhaps not normalised
                raise Unusable("the clip of the same name is used instead", "To train on it, move that clip away.")
            endings = index.caption_endings(ending)
            if caption := next((beside[key + e] for e in endings if key + e in beside), None):
                row.captions = wanted.caption_files.read(caption)
            elif f"{key}.json" in beside:
                row.captions = index.json_caption(beside[f"{key}.json"], name, wanted)
            if not row.captions and "latents" in row.media:  # --trigger must not adopt another trainer's cache
                raise Unusable("it has no caption", f"If it holds latents, write one in {os.path.basename(stem)}.txt.")
            if not row.captions:
                where = f"Write one in {os.path.basename(stem)}.txt, or give --trigger."
                raise Uncaptioned("its caption file is empty" if caption else "it has no caption", where)
        except Unusable as fault:
            row.fault = fault.with_traceback(None)
    stems = {fold(stem) for _, stem, _ in clips}
    other = Unusable("it has a caption, but is no kind of clip that can be read", "Convert it to mp4, JPEG or PNG.")
    return rows + [Row(name, fault=other) for name, key in unknown if f"{key}.txt" in beside and key not in stems]
