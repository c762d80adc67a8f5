"""From the records of an index or a dataset to rows."""

from collections.abc import Iterator
from typing import Any

from reeltune.common.data.layouts import sidecars, tables
from reeltune.common.data.layouts.columns import CLIP_COLUMNS, Wanted, listed, spellings
from reeltune.common.data.layouts.paths import Finder
from reeltune.common.data.layouts.tables import Record
from reeltune.common.data.layouts.text import filled
from reeltune.common.data.rows import LATENT_SUFFIXES, Cell, File, Media, Row, Uncaptioned, Unusable, rejecting, suffix
from reeltune.common.errors import UserError


def read(path: str, find: Finder, wanted: Wanted) -> list[Row]:
    """A CSV or JSON index."""
    return to_rows(tables.read(path, wanted.known()), path, find, wanted)


def media(value: Any, find: Finder, notes: list[str] | None = None) -> Media:
    if isinstance(value, dict):
        value = value.get("path")
    if isinstance(value, Cell):
        return value
    if not isinstance(value, str) or len(value) > 4096:
        raise Unusable(f"{str(value)[:40]} is not a path", "Choose the column of clips with --video-column.")
    return find(value, notes)


def _kind(clip: Media, column: str) -> str:
    """The key of `Row.media` that the clip goes under."""
    if column == "vae_latent":
        return "raw_latents"
    stored = isinstance(clip, File) and suffix(clip.path) in LATENT_SUFFIXES
    return "latents" if stored or column in CLIP_COLUMNS[0] else "video"


def to_rows(records: list[Record], source: str, find: Finder, wanted: Wanted) -> list[Row]:
    if not records:
        return []
    columns = tables.columns(records)
    clip_columns, caption_column = wanted.clip_columns(columns, source), wanted.caption(columns, source)
    if not clip_columns and not caption_column:
        raise UserError(
            f"{source} has no column of clips or captions under a usual name. It has: {listed(columns)}. "
            "Name them with --video-column and --caption-column."
        )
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
        with rejecting(row):
            tables.check(record)
            if clip_columns:
                column = tables.first_filled(record, clip_columns)
                if column is None:
                    raise Unusable(f"its {clip_columns[0]} is empty", "Name a clip, or remove the row.")
                clip = media(record[column], find, row.notes)
                row.media[_kind(clip, column)] = clip
                if isinstance(clip, File):
                    row.name = clip.path
            for name in wanted.other_media:
                if given := tables.first_filled(record, spellings(name)):
                    row.media[name] = media(record[given], find, row.notes)
            row.captions = tables.captions_in(record, caption_column)
            if caption_column is None:  # such an index leaves the captions to the files beside the clips
                row.captions = sidecars.caption_beside(next(iter(row.media.values()), None), find, wanted)
                row.fault = None if row.captions else no_caption
    return rows


def _shots(
    records: list[Record], source: str, clip_columns: list[str], caption_column: str | None
) -> Iterator[tuple[Row, Record]]:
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
