"""From the records of an index or a dataset to rows: which column is which, and which file a path means."""

import json
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from reeltune.common.data import text
from reeltune.common.data.rows import LATENT_SUFFIXES, Cell, File, Media, Row, Unusable, suffix
from reeltune.common.data.text import filled
from reeltune.common.errors import UserError

# Groups in order of preference. Two names of one group in a table are ambiguous.
CLIP_COLUMNS = (
    ("latents", "latent", "latent_path", "latents_path", "vae_latent"),
    ("video", "video_path", "video_file_name", "video_file", "videos", "clip", "mp4", "webm", "mov", "mkv"),
    ("file_name", "filename", "file_path", "filepath", "file", "path", "media_path", "media"),
    ("image", "image_path", "image_file_name", "image_file", "images", "jpg", "jpeg", "png", "webp", "gif"),
)
CAPTION_COLUMNS = (("caption", "captions", "cap", "prompt", "prompts"), ("text", "txt"), ("description",))
ALIASES = {"control_video": ("control", "control_path"), "reference_image": ("reference", "ref_image")}


def spellings(column: str) -> tuple[str, ...]:
    return column, f"{column}_path", f"{column}_file_name", *ALIASES.get(column, ())


@dataclass(frozen=True)
class Wanted:
    """What to take from a source."""

    split: str | None = None
    held_out: bool = False
    video_column: str | None = None
    caption_column: str | None = None
    other_media: tuple[str, ...] = ()
    caption_files: text.CaptionFiles = field(default_factory=text.CaptionFiles)

    def known(self) -> set[str]:
        chosen = [text.column_name(name) for name in (self.video_column, self.caption_column) if name]
        return {name for group in (*CLIP_COLUMNS, *CAPTION_COLUMNS, chosen) for name in group}

    def clip_columns(self, columns: Collection[str], source: str) -> list[str]:
        """A row's clip is in the first of these that it fills: tables that mix clips and stills have two."""
        return _choose(columns, CLIP_COLUMNS, self.video_column, "--video-column", source)

    def caption(self, columns: Collection[str], source: str) -> str | None:
        return next(iter(_choose(columns, CAPTION_COLUMNS, self.caption_column, "--caption-column", source)), None)


def _choose(
    columns: Collection[str], groups: Sequence[Sequence[str]], chosen: str | None, flag: str, source: str
) -> list[str]:
    if chosen:
        if text.column_name(chosen) not in columns:
            raise UserError(f"{flag} {chosen}: {source} has no such column. It has: {listed(columns)}.")
        return [text.column_name(chosen)]
    found = [names for group in groups if (names := [name for name in group if name in columns])]
    if found and len(found[0]) > 1:
        raise UserError(f"{source} has the columns {' and '.join(found[0])}. Choose one with {flag}.")
    return [name for names in found for name in names]


def listed(columns: Iterable[str]) -> str:
    return ", ".join([name[:40] for name in columns if name != text.SURPLUS][:30]) or "none"


def fold(name: str) -> str:
    """Names that Windows and macOS take for the same file are equal after this."""
    return unicodedata.normalize("NFC", name).casefold()


class Finder:
    """Finds the local file that a row names, also when the index was written on another system."""

    def __init__(self, *bases: str) -> None:
        self.bases = [os.path.abspath(base) for base in bases]
        self._listings: dict[str, dict[str, list[str]]] = {}

    def __call__(self, written: str, notes: list[str] | None = None) -> File:
        if re.match(r"[A-Za-z][\w+.-]+://", written.strip()):
            raise Unusable("it is a URL, and only local files are opened", "Download it and name the file.")
        for base in self.bases:
            if os.path.exists(path := os.path.join(base, written)):
                return File(os.path.normpath(path))
        cleaned = written.strip().strip("\"'").replace("\\", "/")
        parts = [part for part in cleaned.split("/") if part not in ("", ".")]
        absolute = bool(re.match(r"/|~/|[A-Za-z]:/", cleaned))
        if absolute and os.path.exists(path := os.path.expanduser(cleaned)):
            return File(os.path.abspath(path))
        for skip in range(len(parts)) if absolute else [0]:  # a moved dataset keeps the ends of its paths
            for base in self.bases:
                if parts and (found := self.follow(base, parts[skip:])):
                    if absolute and notes is not None:
                        notes.append(f"{cleaned} does not exist here; took {found}")
                    return File(found)
        raise Unusable(f"there is no {cleaned[:300]} in {self.bases[0]}", "Mend the path, or remove the row.")

    def follow(self, path: str, parts: list[str]) -> str | None:
        """What `parts` name below `path`, in any case."""
        for part in parts:
            if not os.path.exists(os.path.join(path, part)):
                if path not in self._listings:
                    self._listings[path] = {}
                    for name in os.listdir(path) if os.access(path, os.R_OK) and os.path.isdir(path) else []:
                        self._listings[path].setdefault(fold(name), []).append(name)
                matches = self._listings[path].get(fold(part), [])
                if len(matches) != 1:
                    return None
                part = matches[0]
            path = os.path.join(path, part)
        return os.path.normpath(path)


def media(value: Any, find: Finder, notes: list[str] | None = None) -> Media:
    if isinstance(value, dict):
        value = value.get("path")
    if isinstance(value, Cell):
        return value
    if not isinstance(value, str) or len(value) > 4096:
        raise Unusable(f"{str(value)[:40]} is not a path", "Choose the column of clips with --video-column.")
    return find(value, notes)


def kind(clip: Media, column: str = "") -> str:
    """The key of `Row.media` that the clip goes under."""
    if column == "vae_latent":
        return "raw_latents"
    stored = isinstance(clip, File) and suffix(clip.path) in LATENT_SUFFIXES
    return "latents" if stored or column in CLIP_COLUMNS[0] else "video"


def to_rows(records: Sequence[text.Record], source: str, find: Finder, wanted: Wanted) -> list[Row]:
    if not records:
        return []
    columns = dict.fromkeys(name for record in records for name in record)
    clip_columns, caption_column = wanted.clip_columns(columns, source), wanted.caption(columns, source)
    if not clip_columns and not caption_column:
        raise UserError(
            f"{source} has no column of clips or captions under a usual name. It has: {listed(columns)}. "
            "Name them with --video-column and --caption-column."
        )
    last_column = [name for name in columns if name != text.SURPLUS][-1]
    others = {name: [s for s in spellings(name) if s in columns] for name in wanted.other_media}
    no_caption = Uncaptioned(
        f"{source} has no caption column under a usual name; it has: {listed(columns)}",
        "Name it with --caption-column, or give every clip one caption with --trigger.",
    )

    rows = []
    for row, record in _shots(records, source, clip_columns, caption_column):
        rows.append(row)
        if filled(record.get("scene_id")):
            row.scene = f"{find.bases[0]}/{record['scene_id']}"
        if row.fault:
            continue
        try:
            if clip_columns:
                column = next((name for name in clip_columns if filled(record.get(name))), None)
                if column is None:
                    raise Unusable(f"its {clip_columns[0]} is empty", "Name a clip, or remove the row.")
                clip = media(record[column], find, row.notes)
                row.media[kind(clip, column)] = clip
                if isinstance(clip, File):
                    row.name = clip.path
            for name, names in others.items():
                if given := [record[s] for s in names if filled(record.get(s))]:
                    row.media[name] = media(given[0], find, row.notes)
            caption = record.get(caption_column or "")
            if text.SURPLUS in record:
                if caption_column != last_column:
                    raise Unusable("its line has more cells than the header", "Put the caption in double quotes.")
                caption = f"{caption}{record[text.SURPLUS]}"  # an unquoted caption with commas
            row.captions = text.captions(caption)
            if caption_column is None:
                row.captions = _sidecar(row, find, wanted)
                row.fault = None if row.captions else no_caption
        except Unusable as fault:
            row.fault = fault.with_traceback(None)
    return rows


def _shots(
    records: Sequence[text.Record], source: str, clip_columns: list[str], caption_column: str | None
) -> Iterator[tuple[Row, text.Record]]:
    """A record whose clip is a list is a scene, and gives a row for each shot."""
    for number, record in enumerate(records, 1):
        name = f"{source}, row {number}"
        clips = record.get(clip_columns[0]) if clip_columns else None
        if not isinstance(clips, list) or not clips:
            yield Row(name), record
            continue
        captions = record.get(caption_column or "")
        if not isinstance(captions, list) or len(clips) == 1:
            captions = [captions] * len(clips)
        if len(captions) != len(clips):
            fault = Unusable(f"it has {len(clips)} clips and {len(captions)} captions", "Give each shot one caption.")
            yield Row(name, fault=fault), record
            continue
        for shot, (clip, caption) in enumerate(zip(clips, captions, strict=True), 1):
            yield (
                Row(f"{name}, shot {shot}", scene=name),
                record | {clip_columns[0]: clip, caption_column or "": caption},
            )


def json_caption(file: File, name: str, wanted: Wanted) -> tuple[str, ...]:
    try:
        with file.open() as stream:
            record = {text.column_name(k): v for k, v in json.loads(text.decode(stream.read(2**24))).items()}
    except (OSError, ValueError, AttributeError, RecursionError):
        raise Unusable("its .json file cannot be read as a JSON object", 'Write {"caption": "..."}.') from None
    return text.captions(record.get(wanted.caption(record, f"the .json file of {name}") or ""))


def caption_endings(clip_ending: str) -> tuple[str, ...]:
    """What may follow a clip's stem in the name of its caption file, by preference."""
    return f"{clip_ending}.txt", ".txt", ".txt.txt", ".caption", ".caption.txt", ".prompt.txt"


def _sidecar(row: Row, find: Finder, wanted: Wanted) -> tuple[str, ...]:
    """An index without captions leaves them to the files beside the clips."""
    if isinstance(clip := next(iter(row.media.values()), None), File):
        folder, name = os.path.split(clip.path)
        stem, ending = os.path.splitext(name)
        for end in caption_endings(ending):
            if path := find.follow(folder, [stem + end]):
                return wanted.caption_files.read(File(path))
    return ()


class Uncaptioned(Unusable):
    """The one fault that --trigger mends."""
