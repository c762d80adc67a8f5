"""The first stage of the data pipeline: from --data and --val-data to probed rows, with each source's settings."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from reeltune.common import console
from reeltune.common.data import cache, captions, extras, layouts
from reeltune.common.data.config import DataConfig
from reeltune.common.data.media.probe import probe_rows
from reeltune.common.data.rows import AUDIO, MASK, Row, Uncaptioned, Unusable, suffix
from reeltune.common.data.samples import ProbedRow
from reeltune.common.data.source import Source
from reeltune.common.data.store import Store
from reeltune.common.errors import UserError

if TYPE_CHECKING:
    from datasets import Dataset


class _SourceRows(NamedTuple):
    """The rows of one --data or --val-data source."""

    name: str
    """Identifies it in the cache."""
    rows: list[Row]
    source: Source
    """Its settings, with the flags' values filled in."""
    held_out: bool


def read_rows(
    cfg: DataConfig, store: Store, columns: Sequence[str], dataset: "Dataset | None", prompts_only_ok: bool
) -> list[ProbedRow]:
    """The rows of all sources, with their files probed. Rejected rows stay, for the report."""
    sources = _read_sources(cfg, store, columns, dataset, prompts_only_ok)
    values = extras.read_columns([row for source in sources for row in source.rows], columns)  # quick, so first
    probed: list[ProbedRow] = []
    for name, rows, source, held_out in sources:
        if store.encoder.spec.audio_rate:
            rows = list(map(_with_audio, rows))
        for row, result in zip(rows, probe_rows(rows, name, store), strict=True):
            media, error = ({}, result) if isinstance(result, Unusable) else (result, None)
            number, mask = len(probed), media.pop(MASK, None)
            probed.append(
                ProbedRow(
                    number, row.name, row.captions, media, values[number], row.notes, error,
                    row.scene, row.blocks, source, held_out, mask,
                )
            )  # fmt: skip
    return probed


def _with_audio(row: Row) -> Row:
    """Without a sound file, a clip's sound is looked for in the clip itself."""
    if "video" not in row.media or AUDIO in row.media:
        return row
    return replace(row, media=row.media | {AUDIO: row.media["video"]})


def _read_sources(
    cfg: DataConfig, store: Store, columns: Sequence[str], dataset: "Dataset | None", prompts_only_ok: bool
) -> list[_SourceRows]:
    """Read every source. A recipe's own `dataset` takes the place of --data."""
    if dataset is not None and cfg.repeats:
        raise UserError("--repeats weighs the sources of --data, but this recipe brings its own dataset. Drop it.")
    entries = [(entry, False) for entry in (cfg.source_list() if dataset is None else [Source("The recipe's dataset")])]
    if cfg.val_data:
        entries.append((Source.parse(cfg.val_data), True))

    spec, found = store.encoder.spec, []
    for entry, held_out in entries:
        listed = layouts.read_dataset_toml(entry, spec) if suffix(entry.path) == ".toml" else [entry]
        for given in listed:
            source = cfg.resolve(given, spec)
            name, rows = _read_source(cfg, store, source, held_out, columns, None if held_out else dataset)
            if not prompts_only_ok and any(not row.media and not row.error for row in rows):
                raise UserError(
                    f"{source.path} has captions but no clips, and this recipe trains on clips. "
                    "Give the folder that holds them, or name their column with --video-column."
                )
            _print_settings(given, rows)
            found.append(_SourceRows(name, _with_captions(rows, source), source, held_out))
    return found


def _read_source(
    cfg: DataConfig, store: Store, source: Source, held_out: bool, columns: Sequence[str], dataset: "Dataset | None"
) -> tuple[str, list[Row]]:
    """A source's name in the cache, and its rows with their captions as they are stored."""
    encoder, split = store.encoder, cfg.val_split if held_out else cfg.split
    name = f"{os.path.abspath(source.path)}|{split}|{held_out}" if dataset is None else f"dataset|{cfg.data}|{split}"
    name += f"|{source.only}" if source.only else ""
    caption_index = cache.key(name, "captions")
    caption_reader = layouts.CaptionReader(store.cache.read_index(caption_index))
    media = [c for c in (*encoder.required_media, *encoder.optional_media) if c not in ("image", "last_image")]
    if source.control_path and "control_video" not in media:
        console.warn(f"This model takes no control video, so those in {source.control_path} are not used.")
    if encoder.spec.audio_rate:
        media.append(AUDIO)
    if cfg.masks:
        media.append(MASK)
    options = layouts.ReadOptions(
        split=split,
        held_out=held_out,
        video_column=cfg.video_column,
        caption_column=cfg.caption_column,
        media_columns=tuple(media),
        extra_columns=tuple(columns),
        config=cfg.data_config,
        data_files=() if held_out else cfg.data_files,
        caption_reader=caption_reader,
        source=source.absolute(),
    )
    with store.world.no_timeout("reading the data"):  # a download may take any time
        if dataset is None:
            rows = layouts.read_source(source.path, options, store.cache.folder)
        else:
            rows = layouts.read_dataset(dataset, options, store.cache.folder)
    if caption_reader.current != caption_reader.cached:
        store.cache.write_index(caption_index, caption_reader.current)

    if not rows and dataset is not None:
        raise UserError(f"{source.path} has no rows. Check its filter.")
    if not rows:
        raise UserError(
            f"{source.path} has no {source.only or 'clips'}. Give a folder of videos or pictures with a .txt caption "
            "beside each, or another layout from docs/data.md."
        )
    return name, rows


def _print_settings(source: Source, rows: Sequence[Row]) -> None:
    """Print the settings that a source has of its own, which the flags do not change, and how many masks it has."""
    settings = {name: value for name, value in source.changed().items() if name != "path"}
    if settings.keys() - {"repeats"}:
        console.say(f"{source.path}: {', '.join(f'{name} {value}' for name, value in settings.items())}")
    if masked := sum(MASK in row.media for row in rows):
        console.say(f"{source.path}: {masked:,} of {len(rows):,} clips have a mask for the loss. White is full weight.")


def _with_captions(rows: list[Row], source: Source) -> list[Row]:
    """Put the source's prefix and trigger word in every caption. A row without one gets the word, or is rejected."""
    trigger, prefix = source.trigger, source.caption_prefix
    word, kind = (source.class_word, "class") if source.regularisation else (trigger, "trigger")
    fix = "give its source a class_word" if source.regularisation else "give --trigger"
    if not (trigger or source.regularisation):
        for row in rows:
            if any(map(captions.has_placeholder, row.captions)):
                console.warn(f"The caption of {row.name} has {captions.PLACEHOLDER}, which stays. Give --trigger.")
                break

    def rewrite(caption: str) -> str:
        caption = " ".join((prefix + caption).split())
        if source.regularisation:
            return captions.fill_placeholder(caption, word or "")
        return captions.with_trigger(caption, trigger) if trigger else caption

    def captioned(row: Row) -> Row:
        if row.captions:
            changes = prefix or trigger or source.regularisation
            return replace(row, captions=tuple(map(rewrite, row.captions))) if changes else row
        if row.error and not isinstance(row.error, Uncaptioned):
            return row
        if word:
            note = f"it has no caption, so the {kind} word is its caption"
            return replace(row, captions=(rewrite(word),), error=None, notes=(*row.notes, note))
        if row.error and not source.regularisation:
            return row
        return replace(row, error=Unusable("its caption is empty", f"Write one, or {fix}."))

    return [captioned(row) for row in rows]
