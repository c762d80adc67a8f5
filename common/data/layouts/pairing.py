"""Pictures and videos that belong to a clip, and so are no samples: its mask, control video, depth map and the like.

This runs on the rows of any layout. It gives each clip the files that the model or the loss takes, and takes the rows
of such files out. One that is not used stays as a rejected row, so that --trigger does not make a sample of it.
"""

import os
import re
from collections import defaultdict
from dataclasses import replace

from reeltune.common import console
from reeltune.common.data.layouts.names import by_folded, clip_stem, fold, list_folder, match_name
from reeltune.common.data.layouts.records import MEDIA_ALIASES, ReadOptions
from reeltune.common.data.rows import (
    AUDIO,
    AUDIO_SUFFIXES,
    LATENT_COLUMNS,
    MASK,
    MEDIA_SUFFIXES,
    PICTURE_SUFFIXES,
    File,
    Row,
    Unusable,
    suffix,
)
from reeltune.common.errors import UserError

_MASK_MARKS = (".mask", "-masklabel")  # ours, and OneTrainer's
_LIKELY_MASK_MARKS = ("_mask", "-mask")
_MAPS = (
    *("depth", "depthmap", "depth_map", "pose", "openpose", "dwpose", "line", "lineart", "canny", "normal"),
    *("inpaint", "condlabel", "control", "alpha", "matte", "mask"),
)
_MASK_FOLDERS = ("masks", "mask")
_MAP_FOLDERS = (
    *(*_MASK_FOLDERS, "mattes", "depth", "depths", "depth_maps", "canny", "openpose", "dwpose"),
    *("control", "controls", "control_images", "control_videos", "conditioning", "conditioning_images"),
)
_AI_TOOLKIT_FOLDER = "_controls"  # ai-toolkit writes its depth maps and poses there
_TO_TRAIN_ON_IT = "To train on it, give it a caption."

_Found = dict[tuple[str, str], list[File]]
"""The files of each (clip's name, media column)."""


def attach_media(rows: list[Row], options: ReadOptions) -> list[Row]:
    """The rows of the clips, with their masks and other media. A table's column comes before any file's name."""
    source = options.source
    folders = {MASK: source.mask_path, "control_video": source.control_path}
    for name, path in (("mask_path", source.mask_path), ("control_path", source.control_path)):
        if path and (not os.path.isdir(path) or f"{source.path}{os.sep}".startswith(path + os.sep)):
            raise UserError(f"{source.path}: its {name} {path} must be a folder, and not the one with the clips.")
    if source.default_mask and not os.path.exists(source.default_mask):
        raise UserError(f"{source.path}: its default_mask {source.default_mask} does not exist. Check the path.")
    if any(folders.values()) or source.default_mask:
        inside = tuple(folder + os.sep for folder in folders.values() if folder)
        rows = [row for row in rows if not row.name.startswith(inside) and row.name != source.default_mask]

    rows, found = _pair_by_name(rows, options)
    for column, folder in folders.items():
        if folder:
            found |= _pair_in_folder(rows, folder, column, source.path)
    if AUDIO in options.media_columns:
        found |= _pair_audio(rows)
    if source.default_mask:
        found = {(row.name, MASK): [File(source.default_mask)] for row in rows} | found
    if not found:
        return rows
    if MASK not in options.media_columns and any(column == MASK for _, column in found):
        console.say(f"{source.path} has masks, which this run does not use: see Masks in docs/controls.md.")
    return [_with_media(row, found, options) if row.media else row for row in rows]


def _with_media(row: Row, found: _Found, options: ReadOptions) -> Row:
    for column in options.media_columns:
        files = found.get((row.name, column), [])
        if column in row.media or not files:
            continue
        if len(files) > 1:
            both = " and ".join(sorted(os.path.basename(file.path) for file in files))
            return replace(row, error=Unusable(f"{both} could both be its {column.replace('_', ' ')}", "Keep one."))
        row = replace(row, media=row.media | {column: files[0]})
    return row


def _clip_files(rows: list[Row]) -> dict[str, File]:
    """The rows' clips that are files or folders, by name."""
    columns = ("video", *LATENT_COLUMNS)
    return {row.name: file for row in rows for c in columns if isinstance(file := row.media.get(c), File)}


class _ClipIndex:
    """Finds the clips that a file such as a.mask.png belongs to."""

    def __init__(self, names: list[str]) -> None:
        self._names = defaultdict(list)
        for name in names:
            for stem in {name, clip_stem(name)}:
                self._names[stem].append(name)
        self._groups = by_folded(self._names)

    def named(self, stem: str, file: str) -> list[str]:
        """The clips with this stem. Of a.mp4 and a.png, a picture belongs to the picture, and a video to the video."""
        clips = self._names.get(match_name(stem, self._groups) or "", [])
        is_picture = suffix(file) in PICTURE_SUFFIXES
        return [clip for clip in clips if (suffix(clip) in PICTURE_SUFFIXES) == is_picture] or clips


def _pair_by_name(rows: list[Row], options: ReadOptions) -> tuple[list[Row], _Found]:
    """Pair the files whose names tell their clip. A name that a sample could have counts only without a caption."""
    marks = {f".{column}": column for column in (*MEDIA_ALIASES, *options.media_columns) if column != AUDIO}
    marks = dict.fromkeys(_MASK_MARKS, MASK) | marks
    endings = (*marks, *(separator + name for separator in "._-" for name in _MAPS))
    marked = re.compile(rf"(?:{'|'.join(map(re.escape, endings))})$", re.IGNORECASE)
    rows = [_check_frames(row, marked) for row in rows]
    files = _clip_files(rows)
    folders = {name.rpartition(os.sep)[0] for name in (*files, *(row.name for row in rows if row.error))}
    folders |= {folder + os.sep + name for folder in folders for name in _MASK_FOLDERS}
    map_folders = {
        folder for folder in folders if os.path.basename(folder).lower() in (*_MAP_FOLDERS, _AI_TOOLKIT_FOLDER)
    }
    candidates = [
        path
        for path in {*files, *(path for folder in folders for path in list_folder(folder))}
        if (clip_stem(path).lower().endswith(endings) or path.rpartition(os.sep)[0] in map_folders)
        and (suffix(path) in MEDIA_SUFFIXES or os.path.isdir(path))
    ]
    if not candidates:
        return rows, {}

    captioned = {row.name for row in rows if row.captions}
    clips = _ClipIndex(list(files))
    clips_by_stem = {fold(os.path.basename(clip_stem(n))): n for n in files if os.path.dirname(n) not in map_folders}
    found: _Found = defaultdict(list)
    used, errors = set(), {}
    for path in sorted(candidates):
        stem, folder = clip_stem(path), os.path.dirname(path)
        folder_name = os.path.basename(folder).lower()
        mark = match[0].lower() if (match := marked.search(stem)) else ""
        column, owners = marks.get(mark), clips.named(stem[: -len(mark)], path) if mark else []
        if path in captioned and not (column and owners):
            continue
        if mark in _LIKELY_MASK_MARKS and owners:
            column = MASK
        if folder_name in _MASK_FOLDERS and not owners:
            above = os.path.join(os.path.dirname(folder), os.path.basename(stem[: -len(mark)] if column else stem))
            if owners := clips.named(above, path):
                column = MASK

        if folder_name == _AI_TOOLKIT_FOLDER:
            errors[path] = Unusable(
                f"it is a control image in ai-toolkit's {_AI_TOOLKIT_FOLDER} folder", _TO_TRAIN_ON_IT
            )
        elif column and owners:
            used.add(path)
            for owner in owners:
                found[owner, column].append(files.get(path) or File(path))
        elif column:
            reason = f"it is named as a clip's {column.replace('_', ' ')}, but there is no one clip of that name"
            errors[path] = Unusable(reason, f"Name it as its clip is named. {_TO_TRAIN_ON_IT}")
        elif owners:
            what = mark.removesuffix("map").strip("._-")
            reason = f"by its name it is the {what} map of {os.path.basename(owners[0])}"
            errors[path] = Unusable(reason, _TO_TRAIN_ON_IT)
        elif folder in map_folders and (clip := clips_by_stem.get(fold(os.path.basename(stem)))):
            fix = f"If it is a mask or a control video, give {folder} as the source's mask_path or control_path."
            errors[path] = Unusable(f"by its folder it belongs to {clip}", f"{fix} {_TO_TRAIN_ON_IT}")
    kept = [row for row in rows if row.name not in used and os.path.dirname(row.name) not in used]
    return [Row(row.name, error=errors[row.name]) if row.name in errors else row for row in kept], dict(found)


def _check_frames(row: Row, marked: re.Pattern[str]) -> Row:
    """Reject a folder of frames that also holds their masks or maps, which would be played as frames."""
    clip = row.media.get("video")
    if isinstance(clip, File) and suffix(clip.path) not in MEDIA_SUFFIXES:
        stems = {clip_stem(path) for path in list_folder(clip.path) if suffix(path) in PICTURE_SUFFIXES}
        if maps := [stem for stem in stems if (mark := marked.search(stem)) and stem[: mark.start()] in stems]:
            reason = f"among its frames is {os.path.basename(min(maps))}, a mask or map by its name"
            fix = f"Move those out. Masks go in a folder named {os.path.basename(clip.path)}.mask beside it."
            return replace(row, error=Unusable(reason, fix))
    return row


def _pair_audio(rows: list[Row]) -> _Found:
    """Pair a.wav or a.audio.wav with a.mp4."""
    names = list(_clip_files(rows))
    clips, found = _ClipIndex(names), defaultdict(list)
    for path in (path for folder in set(map(os.path.dirname, names)) for path in list_folder(folder)):
        if suffix(path) in AUDIO_SUFFIXES:
            stem = os.path.splitext(path)[0]
            for owner in clips.named(stem, path) or clips.named(stem.removesuffix(".audio"), path):
                found[owner, AUDIO].append(File(path))
    return dict(found)


def _pair_in_folder(rows: list[Row], folder: str, column: str, root: str) -> _Found:
    """Pair the files of a mask_path or control_path with the clips of their names.

    If the clips are in several folders, `folder` mirrors those below `root`: its a.png is not for every a.mp4.
    """
    names = list(_clip_files(rows))
    clips, found, clip_folders = _ClipIndex(names), defaultdict(list), set(map(os.path.dirname, names))
    root = root if os.path.isdir(root) else os.path.dirname(root)
    for clip_folder in clip_folders:
        places = [folder] if len(clip_folders) == 1 else []
        if clip_folder.startswith(root + os.sep) or (clip_folder == root and not places):
            places.append(folder + clip_folder.removeprefix(root))
        for path in (path for place in places for path in list_folder(place)):
            if suffix(path) in MEDIA_SUFFIXES or os.path.isdir(path):
                for owner in clips.named(os.path.join(clip_folder, clip_stem(os.path.basename(path))), path):
                    found[owner, column].append(File(path))
    if names and not found:
        raise UserError(f"No file in {folder} is named as a clip of {root} is, such as {names[0]}. Check the folder.")
    return dict(found)
