"""Layouts made of plain files: sidecar captions, webdataset shards, LongLive's scenes, and lists of clips."""

import os
import re
import tarfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from reeltune.common.data.layouts import tables, text
from reeltune.common.data.layouts.names import Sidecars, clip_stem, fold, is_hidden
from reeltune.common.data.layouts.records import PathResolver, ReadOptions, to_rows
from reeltune.common.data.layouts.tables import Record, Table, column_name
from reeltune.common.data.rows import (
    LATENT_SUFFIXES,
    MEDIA_SUFFIXES,
    PICTURE_SUFFIXES,
    File,
    Media,
    Row,
    Uncaptioned,
    Unusable,
    as_unusable,
    frame_files,
    suffix,
)
from reeltune.common.errors import UserError

CONTAINER_SUFFIXES = tables.SUFFIXES | {".txt", ".parquet", ".arrow", ".tar"}
"""Files that may hold or list clips."""
CLIP_LISTS = ("videos.txt", "video.txt", "images.txt", "image.txt")
_CAPTION_LISTS = ("prompt.txt", "prompts.txt", "caption.txt", "captions.txt")
_LONGLIVE_SHOT = re.compile(r"(?P<kind>video|caption)/(?P<scene>[^/]+)/(?P<number>\d+)\.\w+")


def read_sidecars(files: Mapping[str, File], options: ReadOptions) -> list[Row]:
    """Read clips with sidecar files: `a.mp4`, or a folder of frames `a/`, with `a.txt` or `a.json`."""
    sidecars = Sidecars(files)
    clips = {name: file for name, file in files.items() if suffix(name) in MEDIA_SUFFIXES}
    latents = {name for name in clips if suffix(name) in LATENT_SUFFIXES}
    stems_with_pixels = {fold(clip_stem(name)) for name in clips if name not in latents} if latents else set()
    rows = []
    for name, clip in clips.items():
        if name in latents and fold(clip_stem(name)) in stems_with_pixels:
            # It is another trainer's cache, and perhaps not normalised.
            error = Unusable("the clip of the same name is used instead", "To train on it, move that clip away.")
            rows.append(Row(name, media={"latents": clip}, error=error))
        else:
            rows.append(_sidecar_row(name, clip, files, sidecars, options))

    for folder in _folders_of_frames(rows):
        caption = sidecars.find(folder, options.caption_endings(folder))
        if caption and not sidecars.has_clip(folder) and not _names_pictures(caption, folder):
            row = _sidecar_row(folder, File(folder), files, sidecars, options)
            note = "the folder has a caption and its pictures have none, so they are the frames of one clip"
            rows.append(replace(row, notes=(note,)))
    folders = {row.name for row in rows if row.name not in clips}
    rows = [row for row in rows if os.path.dirname(row.name) not in folders] if folders else rows

    error = Unusable("it has a caption, but is no kind of clip that can be read", "Convert it to mp4, JPEG or PNG.")
    known = {"", ".caption", suffix(f"a{options.source.caption_extension}"), *MEDIA_SUFFIXES, *CONTAINER_SUFFIXES}
    for name in files:
        if name not in clips and suffix(name) not in known:
            stem = os.path.splitext(name)[0]
            if sidecars.find(stem, [".txt"]) and not sidecars.has_clip(stem) and stem not in folders:
                rows.append(Row(name, error=error))
    return rows


def _folders_of_frames(rows: Sequence[Row]) -> list[str]:
    """The folders on disk that hold several pictures without captions, and no other clip."""
    by_folder = defaultdict(list)
    for row in rows:
        by_folder[row.name.rpartition(os.sep)[0]].append(row)
    return [
        folder
        for folder, own in by_folder.items()
        if len(own) > 1
        and all(isinstance(row.error, Uncaptioned) and suffix(row.name) in PICTURE_SUFFIXES for row in own)
        and os.path.isdir(folder)
    ]


def _names_pictures(path: str, folder: str) -> bool:
    """Whether the text beside a folder is a list of its pictures, as train.txt often is, and so no caption."""
    first = os.path.basename(frame_files(folder)[0])
    with suppress(Unusable):  # reading it as the caption will report the error
        return first in text.read_text(path)
    return False


def _sidecar_row(name: str, clip: File, files: Mapping[str, File], sidecars: Sidecars, options: ReadOptions) -> Row:
    media: dict[str, Media] = {"latents" if suffix(name) in LATENT_SUFFIXES else "video": clip}
    caption_file = files.get(sidecars.find(name, options.caption_endings(name)) or "")
    needs_json = options.extra_columns or not caption_file
    json_file = files.get(sidecars.find(name, [".json"]) or "") if needs_json else None

    extra, origin = {}, ""
    try:
        fields = _read_fields(json_file) if json_file else None
        if options.extra_columns:
            origin = f"{clip_stem(name)}.json"
            extra = _extra_fields(fields, origin, options)
        if caption_file:
            captions = options.caption_reader.read(caption_file)
        else:
            captions = () if fields is None else _caption_field(fields, name, options)
        if not captions:
            caption_name = os.path.basename(clip_stem(name)) + (options.source.caption_extension or ".txt")
            if "latents" in media:  # not Uncaptioned: --trigger must not adopt another trainer's cache
                raise Unusable("it has no caption", f"If it holds latents, write one in {caption_name}.")
            reason = "its caption file is empty" if caption_file else "it has no caption"
            raise Uncaptioned(reason, f"Write one in {caption_name}, or give --trigger.")
    except (Unusable, OSError) as error:
        return Row(name, media=media, error=as_unusable(error), extra=extra, origin=origin)
    return Row(name, captions=captions, media=media, extra=extra, origin=origin)


def _read_fields(file: File) -> dict[str, Any]:
    """The fields of a clip's JSON sidecar, by normalised name."""
    try:
        with file.open() as stream:
            fields = tables.JSON_DECODER.decode(text.decode(stream.read(2**24)))
        return {column_name(key): value for key, value in fields.items()}
    except (OSError, ValueError, AttributeError, RecursionError):
        raise Unusable("its .json file cannot be read as a JSON object", 'Write {"caption": "..."}.') from None


def _caption_field(fields: dict[str, Any], clip_name: str, options: ReadOptions) -> tuple[str, ...]:
    return Record(fields).captions(options.find_caption_column(fields, f"the .json file of {clip_name}"))


def _extra_fields(fields: dict[str, Any] | None, json_path: str, options: ReadOptions) -> dict[str, Any]:
    """The recipe's extra columns that a JSON sidecar has. `fields` is None if there is no such file."""
    if fields is None:
        first = options.extra_columns[0]
        raise Unusable(
            f"the recipe asks for the column {first}, and a caption file has no columns",
            f'Write {{"{first}": ...}} in {os.path.basename(json_path)}, or list the clips in a metadata.csv.',
        )
    return {name: fields[column_name(name)] for name in options.extra_columns if column_name(name) in fields}


def read_webdataset(path: str, options: ReadOptions) -> list[Row]:
    """Read a webdataset shard, which is a sidecar folder in a tar file. Its members are read in place."""
    members, broken = {}, []
    try:
        with tarfile.open(path, "r:") as archive:
            for member in archive:
                if member.isfile() and not any(map(is_hidden, os.path.normpath(member.name).split("/"))):
                    members[f"{path}/{member.name}"] = File(path, (member.offset_data, member.size))
    except (tarfile.TarError, OSError) as error:
        broken = [Row(path, error=Unusable(f"it is not a whole, uncompressed tar file ({error})", "Copy it again."))]
    return read_sidecars(members, options) + broken


def read_longlive(files: Sequence[str], root: str, options: ReadOptions) -> list[Row]:
    """Read LongLive's `video/<scene>/<n>.mp4` with `caption/<scene>/<n>.json`, or the captions alone as prompts.

    The result is empty if the folder has another layout.
    """
    base = os.path.dirname(root) if os.path.basename(root) == "caption" else root
    if not os.path.isdir(os.path.join(base, "caption")):
        return []
    clips: dict[tuple[str, int], str] = {}  # by scene and shot number
    captions: dict[tuple[str, int], str] = {}
    unnumbered = []
    for path in files:
        match = _LONGLIVE_SHOT.fullmatch(path, len(base) + 1)
        kind, shot = (match["kind"], (match["scene"], int(match["number"]))) if match else (None, ("", 0))
        if kind == "caption" and suffix(path) == ".json":
            captions[shot] = path
        elif kind == "video" and suffix(path) in MEDIA_SUFFIXES and shot not in clips:
            clips[shot] = path
        elif suffix(path) in MEDIA_SUFFIXES:
            unnumbered.append(path)
    if not captions:
        return []

    scenes = defaultdict(list)
    for scene, number in sorted({*clips, *captions}):
        scenes[scene].append(number)
    rows = []
    for scene, numbers in scenes.items():
        durations = iter(_shot_durations(os.path.join(base, "caption", scene, "shot_durations.txt")))
        for number in numbers:
            clip, caption = clips.get((scene, number)), captions.get((scene, number))
            row = Row(
                clip or caption or "",
                media={"video": File(clip)} if clip else {},
                scene=f"{base}/{scene}",
                blocks=next(durations, None),
            )
            if clips and not clip:
                error = Unusable("its clip is missing", f"Add video/{scene}/{number}.mp4, or remove the caption.")
                rows.append(replace(row, error=error))
            else:
                rows.append(_with_shot_caption(row, caption, f"caption/{scene}/{number}.json", options))
    error = Unusable("it is not a numbered shot", "Name it video/<scene>/<number>.mp4.")
    return rows + [Row(path, error=error) for path in unnumbered]


def _with_shot_caption(row: Row, path: str | None, expected_path: str, options: ReadOptions) -> Row:
    """A LongLive shot with the caption and the extra columns from its JSON file."""
    try:
        fields = _read_fields(File(path)) if path else {}
        captions = _caption_field(fields, path, options) if path else ()
    except Unusable as caught:
        return replace(row, error=as_unusable(caught))
    error = None if captions else Uncaptioned("it has no caption", f'Write {{"caption": "..."}} in {expected_path}.')
    origin = path or expected_path
    return replace(row, captions=captions, error=error, extra=_extra_fields(fields, origin, options), origin=origin)


def _shot_durations(path: str) -> list[int]:
    """The length of each shot in blocks, from a scene's optional shot_durations.txt."""
    if not os.path.isfile(path):
        return []
    words = re.findall(r"[^\s,;]+", text.read_text(path))
    if wrong := [word for word in words if not re.fullmatch(r"0*[1-9][0-9]{0,8}", word)]:
        raise Unusable(f"{path}: {wrong[0][:40]!r} is not a number of blocks", "Write one positive integer a shot.")
    return [int(word) for word in words]


def lists_files(path: str) -> bool:
    """Whether a text file is a list of files: video.txt may also be the caption of video.mp4."""
    try:
        lines = text.read_lines(path)[:30]
    except Unusable:  # reading it will report the error
        return os.path.basename(path).lower() not in ("video.txt", "image.txt")
    return any(suffix(line.strip("\"'")) in MEDIA_SUFFIXES | {".json"} for line in lines)


def read_lists(path: str, options: ReadOptions) -> list[Row]:
    """Read a list of clips such as videos.txt, paired by line with the prompt.txt beside it if there is one."""
    folder = os.path.dirname(path)
    caption_lists = [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if fold(name) in _CAPTION_LISTS]
    if len(caption_lists) > 1:
        raise UserError(f"{' and '.join(caption_lists)} could both be the captions of {path}. Move one away.")
    clips = _lines_below_header(path, options)
    if caption_lists:
        pairs = _pair_lines(clips, _lines_below_header(caption_lists[0], options), path, caption_lists[0])
        table = Table(["video", "caption"], [Record({"video": clip, "caption": caption}) for clip, caption in pairs])
    else:
        table = Table(["video"], [Record({"video": clip}) for clip in clips if clip])
    return to_rows(table, path, folder, replace(options, video_column=None, caption_column=None))


def _lines_below_header(path: str, options: ReadOptions) -> list[str]:
    """The lines of a list, without the column name that a spreadsheet puts first."""
    lines = text.read_lines(path)
    return lines[1:] if column_name(lines[0].rstrip(":")) in options.known_columns() else lines


def _pair_lines(clips: list[str], captions: list[str], clips_path: str, captions_path: str) -> list[tuple[str, str]]:
    """Each clip with its caption. Blank lines are spacing, unless the lists only line up with them."""
    filled_clips, filled_captions = list(filter(None, clips)), list(filter(None, captions))
    if len(filled_clips) == len(filled_captions) + 1:
        first = filled_clips[0]
        # A first line that is neither a clip nor a folder of frames is a title.
        if suffix(first) not in MEDIA_SUFFIXES and not PathResolver.beside(os.path.dirname(clips_path)).finds(first):
            filled_clips = filled_clips[1:]
    if len(filled_clips) == len(filled_captions):
        return list(zip(filled_clips, filled_captions, strict=True))
    if len(clips) == len(captions):
        return [(clip, caption) for clip, caption in zip(clips, captions, strict=True) if clip or caption]
    raise UserError(
        f"{clips_path} has {len(filled_clips)} lines and {captions_path} has {len(filled_captions)}, so they cannot "
        "be paired. Give each clip one line in both, and remove any title line."
    )


def read_fastvideo_merge(path: str, options: ReadOptions) -> list[Row]:
    """Read FastVideo's merge.txt, whose lines are `<video folder>,<json file>`."""
    rows = []
    here = os.path.dirname(path)
    resolver = PathResolver(".", here)
    lines = list(filter(None, text.read_lines(path)))
    for line in lines:
        parts = [part.strip().replace("\\", "/").rstrip("/") for part in re.split(r"[,;\t]", line)]
        if len(parts) != 2:
            raise UserError(f"{path}: the line {line[:80]!r} should be `<video folder>,<json file>`.")
        # FastVideo writes its one line beside the two that it names, with paths from its own working directory.
        siblings = len(lines) == 1 and os.path.dirname(parts[0]) == os.path.dirname(parts[1])
        beside = [os.path.join(here, os.path.basename(part)) for part in parts]
        if siblings and not all(map(resolver.finds, parts)) and all(map(os.path.exists, beside)):
            parts = beside
        if missing := [part for part in parts if not resolver.finds(part)]:
            raise UserError(f"{path} names {missing[0][:300]}, which does not exist. Write its path from {here}.")
        folder, index = map(resolver.resolve, parts)
        rows += to_rows(tables.read(index, options.known_columns()), index, folder, options)
    return rows
