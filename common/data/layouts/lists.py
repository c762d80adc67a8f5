"""Indexes in plain text: videos.txt with prompt.txt, and FastVideo's merge.txt."""

import os
import re
from dataclasses import replace

from reeltune.common.data.layouts import index, tables, text
from reeltune.common.data.layouts.columns import Wanted
from reeltune.common.data.layouts.paths import Finder, fold
from reeltune.common.data.rows import MEDIA_SUFFIXES, Row, Unusable, naming, suffix
from reeltune.common.errors import UserError

CLIP_LISTS = ("videos.txt", "video.txt", "images.txt", "image.txt")
_CAPTION_LISTS = ("prompt.txt", "prompts.txt", "caption.txt", "captions.txt")


def names_files(path: str) -> bool:
    """video.txt may be a list, or the caption of video.mp4."""
    try:
        lines = text.read_lines(path)[:30]
    except Unusable:
        return os.path.basename(path).lower() not in ("video.txt", "image.txt")
    return any(suffix(line.strip("\"'")) in MEDIA_SUFFIXES | {".json"} for line in lines)


def read_pair(path: str, wanted: Wanted) -> list[Row]:
    folder = os.path.dirname(path)
    partners = [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if fold(name) in _CAPTION_LISTS]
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
    return index.to_rows(records, path, Finder.around(folder), replace(wanted, video_column=None, caption_column=None))


def _untitled(lines: list[str], wanted: Wanted) -> list[str]:
    """Without the column name that a spreadsheet puts first."""
    return lines[1:] if tables.column_name(lines[0].rstrip(":")) in wanted.known() else lines


def read_merge(path: str, wanted: Wanted) -> list[Row]:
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
        with naming(path):
            folder, table = map(locate, parts)
        rows += index.read(table, Finder(folder), wanted)
    return rows
