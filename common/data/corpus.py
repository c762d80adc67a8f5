"""All the rows of a run: reading them, holding some out, and leaving out those that fail."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from reeltune.common import console
from reeltune.common.data import cache, report
from reeltune.common.data.config import DataConfig
from reeltune.common.data.layouts import sources, text
from reeltune.common.data.layouts.columns import Wanted
from reeltune.common.data.media import probe
from reeltune.common.data.rows import Row, Uncaptioned, Unusable
from reeltune.common.data.samples import S, Sample
from reeltune.common.data.store import Store
from reeltune.common.errors import UserError


def read(cfg: DataConfig, store: Store, prompts_only_ok: bool) -> list[Row]:
    """Every row of --data and --val-data, surveyed; the rejected ones too."""
    encoder = store.encoder
    others = tuple(name for name in (*encoder.required_media, *encoder.optional_media) if name != "image")
    listed = [(source, repeats, False) for source, repeats in cfg.sources()]
    listed += [(str(cfg.val_data), 1, True)] if cfg.val_data else []
    found = []
    for source, repeats, held_out in listed:
        split = cfg.val_split if held_out else cfg.split
        name = f"{os.path.abspath(source)}|{split}|{held_out}"
        captions = text.CaptionFiles(store.cache.recall(cache.key(name, "captions")))
        wanted = Wanted(split, held_out, cfg.video_column, cfg.caption_column, others, captions)
        with store.world.no_timeout("reading the data"):  # a download may take any time
            rows = sources.read(source, wanted, store.cache.folder)
        if captions.current != captions.known:
            store.cache.remember(cache.key(name, "captions"), captions.current)
        if not rows:
            raise UserError(
                f"{source} has no clips. Give a folder of videos or pictures with a .txt caption beside each, "
                "or another layout from docs/data.md."
            )
        if not prompts_only_ok and any(not row.media and not row.fault for row in rows):
            raise UserError(
                f"{source} has captions but no clips, and this recipe trains on clips. "
                "Give the folder that holds them, or name their column with --video-column."
            )
        for row in rows:
            row.repeats, row.held_out = repeats, held_out
            _caption(row, (cfg.trigger or "").strip())
        probe.survey(rows, name, store.cache, encoder.spec.fps, store.heartbeat)
        found += rows
    return found


def _caption(row: Row, trigger: str) -> None:
    if trigger and not row.captions and (row.fault is None or isinstance(row.fault, Uncaptioned)):
        row.captions, row.fault = (trigger,), None
        row.notes.append("it has no caption, so the trigger word is its caption")
    elif trigger:
        word = re.compile(rf"(?<!\w){re.escape(trigger)}(?!\w)")
        row.captions = tuple(caption if word.search(caption) else f"{trigger} {caption}" for caption in row.captions)
    elif not row.captions and row.fault is None:
        row.fault = Unusable("its caption is empty", "Write one, or give --trigger.")


def hold_out(samples: Sequence[Sample], holdout: float) -> None:
    """Whole clips are held out, chosen by content, so no window or copy of one is trained on."""
    contents = sorted({sample.content for sample in samples if not sample.row.held_out})
    if holdout and contents:
        count = int(holdout) if holdout >= 1 else max(1, round(holdout * len(contents)))
        if count >= len(contents):
            raise UserError(f"--holdout {holdout:g} leaves none of the {len(contents)} clips to train on. Lower it.")
        chosen = set(contents[:count])
        for sample in samples:
            for row in sample.rows:
                row.held_out = sample.content in chosen
    elif both := set(contents) & {sample.content for sample in samples if sample.row.held_out}:
        console.warn(f"{len(both):,} clips of --val-data are also in --data, so their loss is not a held-out one.")


def leave_out(samples: Sequence[S], failed: Mapping[str, Unusable]) -> list[S]:
    """The samples but those whose entry `failed`. A row that is left with none is rejected."""
    kept = [sample for sample in samples if sample.entry not in failed]
    heartbeat = {id(sample.row) for sample in kept}
    for sample in samples:
        if fault := failed.get(sample.entry or ""):
            for row in sample.rows:
                if id(sample.row) in heartbeat:
                    row.notes.append(f"the window from frame {sample.start} is left out: {fault.reason}")
                else:
                    row.fault = fault
    return kept


def account(cfg: DataConfig, rows: Sequence[Row], samples: Sequence[Sample], rank: int = 0) -> None:
    """Report on every row, and end the run if nothing is left to train or to evaluate on."""
    path = Path(cfg.output) / "data_report.json"
    if rank == 0:
        report.write(path, rows, samples)
    for flag, held_out in [("--data", False)] + [("--val-data", True)] * bool(cfg.val_data):
        if not any(sample.row.held_out == held_out for sample in samples):
            first = next((f" {row.name}: {row.fault}" for row in rows if row.fault and row.held_out == held_out), "")
            raise UserError(f"No clip of {flag} is usable.{first} Each file is in {path}.")
