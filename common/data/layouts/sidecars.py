"""Clips with their captions in files beside them, in a folder or in a webdataset shard."""

import json
import os
import tarfile
from collections.abc import Mapping

from reeltune.common.data.layouts import tables, text
from reeltune.common.data.layouts.columns import ALIASES, Wanted
from reeltune.common.data.layouts.paths import Finder, fold
from reeltune.common.data.rows import (
    LATENT_SUFFIXES,
    MEDIA_SUFFIXES,
    File,
    Media,
    Row,
    Uncaptioned,
    Unusable,
    rejecting,
    suffix,
)

CONTAINERS = tables.SUFFIXES | {".txt", ".parquet", ".arrow", ".tar"}
"""Files that may hold or list data."""


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name in ("__MACOSX", "@eaDir")


def read(files: Mapping[str, File], wanted: Wanted) -> list[Row]:
    """`a.mp4` with `a.txt`, and for models that take them `a.control_video.mp4` and the like."""
    beside: dict[str, File] = {}
    clips, unknown = [], []
    for name, file in files.items():
        ending = suffix(name)
        stem = name[: -len(ending)]
        if ending in (".txt", ".caption", ".json"):
            beside[fold(name)] = file
        elif ending in MEDIA_SUFFIXES and suffix(stem)[1:] in (*wanted.other_media, *ALIASES):
            beside[fold(stem)] = file
        elif ending in MEDIA_SUFFIXES:
            clips.append((name, stem, ending))
        elif ending and ending not in CONTAINERS:
            unknown.append((name, fold(stem)))

    rows = []
    with_pixels = {fold(stem) for _, stem, ending in clips if ending not in LATENT_SUFFIXES}
    for name, stem, ending in clips:
        row = Row(name, media={"latents" if ending in LATENT_SUFFIXES else "video": files[name]})
        rows.append(row)
        key = fold(stem)
        row.media |= {column: beside[f"{key}.{column}"] for column in wanted.other_media if f"{key}.{column}" in beside}
        with rejecting(row):
            if ending in LATENT_SUFFIXES and key in with_pixels:  # another trainer's cache, perhaps not normalised
                raise Unusable("the clip of the same name is used instead", "To train on it, move that clip away.")
            endings = _caption_endings(ending)
            if caption := next((beside[key + e] for e in endings if key + e in beside), None):
                row.captions = wanted.caption_files.read(caption)
            elif f"{key}.json" in beside:
                row.captions = json_caption(beside[f"{key}.json"], name, wanted)
            if not row.captions and "latents" in row.media:  # --trigger must not adopt another trainer's cache
                raise Unusable("it has no caption", f"If it holds latents, write one in {os.path.basename(stem)}.txt.")
            if not row.captions:
                where = f"Write one in {os.path.basename(stem)}.txt, or give --trigger."
                raise Uncaptioned("its caption file is empty" if caption else "it has no caption", where)
    stems = {fold(stem) for _, stem, _ in clips}
    other = Unusable("it has a caption, but is no kind of clip that can be read", "Convert it to mp4, JPEG or PNG.")
    return rows + [Row(name, fault=other) for name, key in unknown if f"{key}.txt" in beside and key not in stems]


def read_shard(path: str, wanted: Wanted) -> list[Row]:
    """A webdataset shard is a sidecar folder in a tar file. Its members are read in place."""
    members, broken = {}, []
    try:
        with tarfile.open(path, "r:") as archive:
            for member in archive:
                if member.isfile() and not any(map(is_litter, os.path.normpath(member.name).split("/"))):
                    members[f"{path}/{member.name}"] = File(path, (member.offset_data, member.size))
    except (tarfile.TarError, OSError) as error:
        broken = [Row(path, fault=Unusable(f"it is not a whole, uncompressed tar file ({error})", "Copy it again."))]
    return read(members, wanted) + broken


def json_caption(file: File, name: str, wanted: Wanted) -> tuple[str, ...]:
    try:
        with file.open() as stream:
            record = {tables.column_name(k): v for k, v in json.loads(text.decode(stream.read(2**24))).items()}
    except (OSError, ValueError, AttributeError, RecursionError):
        raise Unusable("its .json file cannot be read as a JSON object", 'Write {"caption": "..."}.') from None
    return text.captions(record.get(wanted.caption(record, f"the .json file of {name}") or ""))


def _caption_endings(clip_ending: str) -> tuple[str, ...]:
    """What may follow a clip's stem in the name of its caption file, by preference."""
    return f"{clip_ending}.txt", ".txt", ".txt.txt", ".caption", ".caption.txt", ".prompt.txt"


def caption_beside(clip: Media | None, find: Finder, wanted: Wanted) -> tuple[str, ...]:
    """For one clip, in a folder that has not been walked."""
    if isinstance(clip, File):
        folder, name = os.path.split(clip.path)
        stem, ending = os.path.splitext(name)
        for end in _caption_endings(ending):
            if path := find.follow(folder, [stem + end]):
                return wanted.caption_files.read(File(path))
    return ()
