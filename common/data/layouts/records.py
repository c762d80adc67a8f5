"""From the records of a table to rows: which column holds what, and which local file a path means."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from reeltune.common.data.layouts.names import Sidecars, by_folded, fold, list_folder
from reeltune.common.data.layouts.tables import Record, Table, column_name
from reeltune.common.data.layouts.text import CaptionReader, is_filled
from reeltune.common.data.rows import (
    LATENT_SUFFIXES,
    MASK,
    Cell,
    File,
    Media,
    Row,
    Uncaptioned,
    Unusable,
    as_unusable,
    suffix,
)
from reeltune.common.data.source import Source
from reeltune.common.errors import UserError

# The usual column names, in groups by preference. A table with two names of its best group is ambiguous.
_LATENT_COLUMNS = ("latents", "latent", "latent_path", "latents_path", "vae_latent")
CLIP_COLUMNS = (
    _LATENT_COLUMNS,
    ("video", "video_path", "video_file_name", "video_file", "videos", "clip", "mp4", "webm", "mov", "mkv"),
    ("file_name", "filename", "file_path", "filepath", "file", "path", "media_path", "media"),
    ("image", "image_path", "image_file_name", "image_file", "images", "jpg", "jpeg", "png", "webp", "gif"),
    ("video_file_names", "file_names"),
)
CAPTION_COLUMNS = (("caption", "captions", "cap", "prompt", "prompts"), ("text", "txt"), ("description",))
MEDIA_ALIASES = {
    "control_video": ("control",),
    "reference_image": ("reference", "ref_image"),
    "last_image": ("end_image",),
    MASK: ("mask",),
}
_PATH_ENDINGS = ("", "_path", "_file_name", "_file_path", "_file")

_MOVED_PATHS_TRIED = 100
_URL = re.compile(r"\s*[A-Za-z][\w+.-]+://")
_ABSOLUTE_PATH = re.compile(r"/|~/|[A-Za-z]:/")


def column_aliases(column: str) -> tuple[str, ...]:
    """The names that a media column such as `control_video` may have in a table."""
    return tuple(name + ending for name in (column, *MEDIA_ALIASES.get(column, ())) for ending in _PATH_ENDINGS)


@dataclass(frozen=True)
class ReadOptions:
    """What to read from a source: the data flags, and the columns that the model and the recipe ask for."""

    split: str | None = None
    held_out: bool = False
    """Whether the source is --val-data."""
    video_column: str | None = None
    caption_column: str | None = None
    media_columns: tuple[str, ...] = ()
    """The model's other media, such as `control_video`, and `MASK` if the loss uses masks."""
    extra_columns: tuple[str, ...] = ()
    """The recipe's own columns, whose cells go into `Row.extra`."""
    config: str | None = None
    """One of the configs in a dataset card."""
    data_files: tuple[str, ...] = ()
    """Glob patterns of the files to read."""
    caption_reader: CaptionReader = field(default_factory=CaptionReader)
    source: Source = field(default_factory=lambda: Source(""))
    """The source's own settings, such as its folder of masks."""

    @property
    def flag(self) -> str:
        """The flag that named the source."""
        return "--val-data" if self.held_out else "--data"

    def known_columns(self) -> set[str]:
        """Every name that the clip or the caption column may have."""
        chosen = [column_name(name) for name in (self.video_column, self.caption_column) if name]
        return {name for group in (*CLIP_COLUMNS, *CAPTION_COLUMNS, chosen) for name in group}

    def aliases(self, column: str) -> list[str]:
        """The names that a media column may have. `mask` is not the loss's if the model or the recipe asks for it."""
        taken = {*map(column_name, self.extra_columns), *self.media_columns} if column == MASK else set()
        return [alias for alias in column_aliases(column) if alias == column or alias not in taken]

    def media_aliases(self) -> list[str]:
        """Every name that a column of the model's other media may have."""
        return [alias for column in self.media_columns for alias in self.aliases(column)]

    def caption_endings(self, clip: str) -> tuple[str, ...]:
        """What may follow a clip's stem in the name of its caption file, by preference."""
        if self.source.caption_extension:
            return (self.source.caption_extension,)
        return f"{suffix(clip)}.txt", ".txt", ".txt.txt", ".caption", ".caption.txt", ".prompt.txt"

    def find_clip_columns(self, columns: Collection[str], source: str) -> list[str]:
        """A table's clip columns. Each row uses the first that it fills: a mix of clips and stills has two."""
        return _find_columns(columns, CLIP_COLUMNS, self.video_column, "--video-column", source)

    def find_caption_column(self, columns: Collection[str], source: str) -> str | None:
        """A table's caption column, if it has one."""
        found = _find_columns(columns, CAPTION_COLUMNS, self.caption_column, "--caption-column", source)
        return found[0] if found else None


def _find_columns(
    columns: Collection[str], groups: Sequence[Sequence[str]], chosen: str | None, flag: str, source: str
) -> list[str]:
    if chosen:
        if column_name(chosen) not in columns:
            raise UserError(f"{flag} {chosen}: {source} has no such column. It has: {_listed(columns)}.")
        return [column_name(chosen)]
    found: list[str] = []
    for group in groups:
        present = [name for name in group if name in columns]
        if len(present) > 1 and not found:
            raise UserError(f"{source} has the columns {' and '.join(present)}. Choose one with {flag}.")
        found += present
    return found


def _listed(columns: Iterable[str]) -> str:
    return ", ".join([name[:40] for name in columns][:30]) or "none"


def _clean_path(written: str) -> str:
    return written.strip().strip("\"'").replace("\\", "/")


class PathResolver:
    """Resolves the paths in an index against base folders, in order. It accepts backslashes and any letter case.

    `moved_from` is the start of absolute paths from another machine, which the base folders replace.
    """

    def __init__(self, *bases: str, moved_from: str | None = None) -> None:
        self.bases, self.moved_from = [os.path.abspath(base) for base in bases], moved_from
        self._listings: dict[str, dict[str, list[str]]] = {}

    @classmethod
    def beside(cls, folder: str) -> "PathResolver":
        """The resolver for an index in `folder`, whose clips are there or in its `videos/`."""
        return cls(folder, os.path.join(folder, "videos"))

    def media(self, value: Any) -> Media:
        """The media in a table cell, which holds a path, a `datasets` struct with a path, or embedded bytes."""
        if isinstance(value, dict):
            value = value.get("path")
        if isinstance(value, Cell):
            return value
        if not isinstance(value, str) or len(value) > 4096:
            raise Unusable(f"{str(value)[:40]} is not a path", "Choose the column of clips with --video-column.")
        return File(self.resolve(value))

    def resolve(self, written: str) -> str:
        """The absolute path of the existing file or folder that `written` names."""
        if _URL.match(written):
            raise Unusable("it is a URL, and only local files are opened", "Download it and name the file.")
        for base in self.bases:
            if os.path.exists(path := os.path.join(base, written)):
                return os.path.normpath(path)

        cleaned = _clean_path(written)
        if self.moved_from:
            cleaned = cleaned.removeprefix(self.moved_from)
        if _ABSOLUTE_PATH.match(cleaned):
            if os.path.exists(path := os.path.expanduser(cleaned)):
                return os.path.abspath(path)
            raise Unusable(
                f"the absolute path {cleaned[:300]} does not exist on this machine",
                f"If the dataset was moved, write its paths relative to {self.bases[0]}.",
            )
        if parts := [part for part in cleaned.split("/") if part not in ("", ".")]:
            for base in self.bases:
                if found := self._find_in_any_case(base, parts):
                    return found
        raise Unusable(f"there is no {cleaned[:300]} in {self.bases[0]}", "Fix the path, or remove the row.")

    def _find_in_any_case(self, folder: str, parts: list[str]) -> str | None:
        """The path that `parts` name below `folder`. A part may differ in case if only one name matches it."""
        path = folder
        for part in parts:
            if not os.path.exists(os.path.join(path, part)):
                matches = self._listing(path).get(fold(part), [])
                if len(matches) != 1:
                    return None
                part = matches[0]
            path = os.path.join(path, part)
        return os.path.normpath(path)

    def finds(self, value: Any) -> bool:
        """Whether a table cell names media that exist."""
        try:
            self.media(value)
        except Unusable:
            return False
        return True

    def _listing(self, folder: str) -> dict[str, list[str]]:
        """The names in a folder, by their folded form."""
        if folder not in self._listings:
            readable = os.path.isdir(folder) and os.access(folder, os.R_OK)
            self._listings[folder] = by_folded(os.listdir(folder) if readable else ())
        return self._listings[folder]


def _column_resolver(folder: str, values: Sequence[Any]) -> PathResolver:
    """The resolver for one column's paths. They start from `folder` or its `videos/`; else its `train/`, as in
    DiffSynth-Studio's older datasets; else its parent; else here.

    The choice holds for the whole column, so that one missing clip is not replaced by a like-named file elsewhere.
    """
    inside = PathResolver.beside(folder)
    if all(isinstance(value, Cell) for value in values):  # embedded media have no paths
        return inside
    written = [value.get("path") if isinstance(value, dict) else value for value in values]
    paths = [path for path in written if isinstance(path, str) and path.strip()]
    for resolver in (inside, *map(PathResolver, (os.path.join(folder, "train"), os.path.dirname(folder), "."))):
        if any(resolver.finds(path) for path in paths if not path.startswith(("/", "~"))):
            return resolver
    if any(map(inside.finds, paths)):
        return inside
    return _moved_resolver(folder, paths) or inside


def _moved_resolver(folder: str, paths: Sequence[str]) -> PathResolver | None:
    """The resolver for absolute paths from another machine, if their folders are found at the index.

    All paths lose the same prefix and keep a folder, so no two become one, and a file's name alone never matches.
    """
    absolute = [path for path in map(_clean_path, paths) if _ABSOLUTE_PATH.match(path)]
    levels = zip(*{tuple(path.split("/")[:-2]) for path in absolute}, strict=False)
    shared = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
    for length in range(1, len(shared) + 1):
        for base in (folder, os.path.join(folder, "videos"), os.path.dirname(folder)):
            resolver = PathResolver(base, moved_from="/".join(shared[:length]) + "/")
            if any(map(resolver.finds, absolute[:_MOVED_PATHS_TRIED])):
                return resolver
    return None


def to_rows(table: Table, source: str, folder: str, options: ReadOptions) -> list[Row]:
    """One row for each record, or for each shot of a record. `source` names the table; its paths start at `folder`."""
    return _RowBuilder(table, source, os.path.abspath(folder), options).rows() if table.records else []


class _RowBuilder:
    """Builds the rows of one table, whose columns and base folders are chosen once."""

    def __init__(self, table: Table, source: str, folder: str, options: ReadOptions) -> None:
        self.table, self.source, self.folder, self.options = table, source, folder, options
        self.clip_columns = options.find_clip_columns(table.columns, source)
        self.caption_column = options.find_caption_column(table.columns, source)
        columns = _listed(table.columns)
        if not self.clip_columns and not self.caption_column:
            raise UserError(
                f"{source} has no column of clips or captions under a usual name. It has: {columns}. "
                "Name them with --video-column and --caption-column."
            )
        for name in options.extra_columns:
            if column_name(name) not in table.columns:
                raise UserError(
                    f"{source} has no column {name}, which the recipe asks for. It has: {columns}. "
                    "Give --data a table with that column, such as a metadata.csv."
                )
        self.no_caption_column = Uncaptioned(
            f"{source} has no caption column under a usual name; it has: {columns}",
            "Name it with --caption-column, or give every clip one caption with --trigger.",
        )
        self.media_aliases = {
            key: [alias for alias in options.aliases(key) if alias in table.columns] for key in options.media_columns
        }
        self.sidecars: dict[str, Sidecars] = {}  # by folder
        self.shots = list(self._split_into_shots())
        self.resolvers = {
            column: _column_resolver(folder, [record.values.get(column) for _, _, record in self.shots])
            for column in (*self.clip_columns, *options.media_aliases())
            if column in table.columns
        }

    def rows(self) -> list[Row]:
        return [self._row(name, scene, record) for name, scene, record in self.shots]

    def _split_into_shots(self) -> Iterator[tuple[str, str | None, Record]]:
        """Each row's name, scene and record. A record with a list of clips is a scene, with a row for each shot."""
        for number, record in enumerate(self.table.records, 1):
            name = f"{self.source}, row {number}"
            clips = record.values.get(self.clip_columns[0]) if self.clip_columns else None
            if not isinstance(clips, list) or not clips:
                yield name, None, record
                continue
            captions = record.values.get(self.caption_column) if self.caption_column else None
            if not isinstance(captions, list) or len(clips) == 1:
                captions = [captions] * len(clips)
            if len(captions) != len(clips):
                error = Unusable(
                    f"it has {len(clips)} clips and {len(captions)} captions", "Give each shot one caption."
                )
                yield name, None, Record(record.values, error)
                continue
            for shot, (clip, caption) in enumerate(zip(clips, captions, strict=True), 1):
                values = record.values | {self.clip_columns[0]: clip}
                if self.caption_column:
                    values[self.caption_column] = caption
                yield f"{name}, shot {shot}", name, Record(values)

    def _row(self, origin: str, scene: str | None, record: Record) -> Row:
        if "scene_id" in record.values and is_filled(record.values["scene_id"]):
            scene = f"{self.folder}/{record.values['scene_id']}"
        if record.error:
            return Row(origin, scene=scene, error=record.error)

        name, media = origin, {}
        captions: tuple[str, ...] = ()
        notes: tuple[str, ...] = ()
        error: Unusable | None = None
        try:
            if self.clip_columns:
                column = record.first_filled(self.clip_columns)
                if column is None:
                    raise Unusable(f"its {self.clip_columns[0]} is empty", "Name a clip, or remove the row.")
                resolver = self.resolvers[column]
                clip = resolver.media(record.values[column])
                if resolver.moved_from:
                    notes = (f"its path is from another machine: {resolver.bases[0]}/ replaces {resolver.moved_from}",)
                media[_media_key(clip, column)] = clip
                if isinstance(clip, File):
                    name = clip.path
                media |= self._other_media(record)
            captions = record.captions(self.caption_column)
            if self.caption_column is None:
                captions = self._sidecar_caption(clip)
                error = None if captions else self.no_caption_column
        except (Unusable, OSError) as caught:
            error = as_unusable(caught)
        extra = self.table.extra(record, self.options.extra_columns)
        origin = origin if self.options.extra_columns else ""  # only messages about them need it
        return Row(name, captions, media, notes, error, scene, extra=extra, origin=origin)

    def _other_media(self, record: Record) -> dict[str, Media]:
        media = {}
        for key, aliases in self.media_aliases.items():
            if alias := record.first_filled(aliases):
                try:
                    media[key] = self.resolvers[alias].media(record.values[alias])
                except Unusable as error:
                    fix = "Name a picture or a video there, or pass --no-masks." if key == MASK else error.fix
                    raise Unusable(f"its {alias}: {error.reason}", fix) from None
        return media

    def _sidecar_caption(self, clip: Media) -> tuple[str, ...]:
        """The caption in the text file beside a clip, for an index without a caption column."""
        if not isinstance(clip, File):
            return ()
        if (folder := os.path.dirname(clip.path)) not in self.sidecars:
            self.sidecars[folder] = Sidecars(list_folder(folder))
        path = self.sidecars[folder].find(clip.path, self.options.caption_endings(clip.path))
        return self.options.caption_reader.read(File(path)) if path else ()


def _media_key(clip: Media, column: str) -> str:
    """The key of `Row.media` that a clip goes under."""
    if column == "vae_latent":  # FastVideo's, which are not normalised
        return "raw_latents"
    is_latent_file = isinstance(clip, File) and suffix(clip.path) in LATENT_SUFFIXES
    return "latents" if is_latent_file or column in _LATENT_COLUMNS else "video"


def group_scenes(rows: list[Row]) -> list[Row]:
    """The rows with each scene's shots together, at the place of its first. The order is otherwise kept."""
    if not any(row.scene for row in rows):
        return rows
    groups: dict[str | int, list[Row]] = {}
    for index, row in enumerate(rows):
        groups.setdefault(row.scene or index, []).append(row)
    return [row for group in groups.values() for row in group]
