"""`prepare`: from the data flags to batches. Each stage returns a new value:

files -> rows -> probed rows -> samples and findings -> the report -> cached latents and text -> a loader
"""

import itertools
import json
import os
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import torch

from reeltune.common import console, files
from reeltune.common.data import cache, extras, layouts, prompts
from reeltune.common.data.config import DataConfig
from reeltune.common.data.loader import Clips
from reeltune.common.data.media.probe import probe_rows
from reeltune.common.data.prompts import ClipPrompt, PromptRequest
from reeltune.common.data.rows import Row, Uncaptioned, Unusable
from reeltune.common.data.samples import (
    Finding,
    ProbedRow,
    S,
    Sample,
    cut_clip,
    cut_groups,
    drop_failed,
    evaluation_samples,
    fingerprint,
    hold_out,
)
from reeltune.common.data.store import Encodable, Store, Work
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Encoder

if TYPE_CHECKING:
    from datasets import Dataset

P = TypeVar("P", bound=PromptRequest)

REPORT_VERSION = 1
_SHOWN = 8  # buckets, or rejected files, in the printed summary


def prepare(
    cfg: DataConfig,
    encoder: Encoder,
    world: World,
    *,
    prompts_only_ok: bool = False,
    columns: Sequence[str] = (),
    dataset: "Dataset | None" = None,
) -> Clips:
    """Read and check the data, encode what the cache lacks, and return the loader. Every rank calls this.

    `columns` names extra columns of the data, which batches and sample prompts then carry in `.extra`. `dataset` is a
    `datasets.Dataset` to train on in place of --data. With `prompts_only_ok`, captions without clips are data too.
    Each encoder is loaded only if there is work for it, and is freed again.
    """
    store = open_store(cfg, encoder, world)
    samples, requests = _ClipPipeline(cfg, store, columns, dataset, prompts_only_ok).run()
    return Clips(cfg, store, samples, requests)


def open_store(cfg: DataConfig, encoder: Encoder, world: World) -> Store:
    """Check the flags, and open the cache that they name."""
    cfg.check(encoder.spec)
    return Store(encoder, cache.Cache(cfg.cache_folder()), world)


class _Source(NamedTuple):
    """The rows of one --data or --val-data source. `name` identifies it in the cache."""

    name: str
    rows: list[Row]
    repeats: int
    held_out: bool


@dataclass(frozen=True)
class Pipeline(ABC, Generic[S, P]):
    """The stages that plain clips and multi-shot scenes share. A subclass cuts the samples and picks the prompts."""

    cfg: DataConfig
    store: Store
    columns: Sequence[str]
    dataset: "Dataset | None"
    prompts_only_ok: bool

    @abstractmethod
    def read_prompts(self, path: Path) -> list[P]:
        """The prompts of --prompts."""

    @abstractmethod
    def cut(self, rows: list[ProbedRow]) -> tuple[list[S], list[Finding]]:
        """The samples of the usable rows, in an order that does not depend on where the files lie."""

    @abstractmethod
    def choose_prompts(self, given: list[P], samples: list[S]) -> list[P]:
        """The prompts for sample videos: those given, completed from the samples, or else defaults."""

    @abstractmethod
    def to_encode(self, samples: list[S], requests: list[P]) -> tuple[Iterable[str], list[S]]:
        """The captions and the samples that must be in the cache."""

    def run(self) -> tuple[list[S], list[P]]:
        """Return the samples and the prompts, encoded unless this is a dry run. Every rank calls this."""
        store = self.store
        # One rank looks at the files, so the ranks cannot disagree about them.
        rows, samples, findings, requests, work = store.world.on_first_rank("reading the data", self._plan)
        with torch.random.fork_rng(devices=[]):  # loading an encoder draws numbers, and a full cache loads none
            failed = {} if self.cfg.dry_run else store.encode(work)
        if not failed:
            return samples, requests

        usable_requests = []
        for request in requests:
            if fault := failed.get(request.cache_key(store.encoder) or ""):
                console.warn(f"No samples are made of {request.caption[:50]!r}: of its media, {fault}")
            else:
                usable_requests.append(request)
        kept, failures = drop_failed(samples, failed)
        self._report(rows, kept, findings + failures)
        # Where only the evaluation samples were encoded, others cannot take their place.
        if store.cache.missing([s.cache_key for s in evaluation_samples(kept) if s.cache_key], store.heartbeat):
            lost = next(sample for sample in samples if sample.cache_key in failed)
            raise failed[lost.cache_key or ""].about(lost.name)
        return kept, usable_requests

    def _plan(self) -> tuple[list[ProbedRow], list[S], list[Finding], list[P], Work]:
        cfg, encoder = self.cfg, self.store.encoder
        if isinstance(self.columns, str):
            raise UserError(f'`columns` takes several names. Write columns=("{self.columns}",), with the comma.')
        given = self.read_prompts(Path(cfg.prompts)) if cfg.prompts and cfg.sample_every else []
        rows = self._probe(self._read_sources())
        samples, findings = self.cut([row for row in rows if row.fault is None])
        samples = hold_out(samples, cfg.holdout)
        self._report(rows, samples, findings)
        requests = self.choose_prompts(given, samples) if cfg.sample_every else []

        captions, cached = self.to_encode(samples, requests)
        clips: dict[str, Encodable] = {sample.cache_key: sample for sample in cached if sample.cache_key}
        clips |= {key: request for request in requests if (key := request.cache_key(encoder))}
        work = self.store.find_work([*captions, "", cfg.negative_prompt], clips)
        return rows, samples, findings, requests, work

    def _read_sources(self) -> list[_Source]:
        cfg = self.cfg
        if self.dataset is None:
            found = [self._read_source(source, repeats) for source, repeats in cfg.sources()]
        elif cfg.repeats:
            raise UserError("--repeats weighs the sources of --data, but this recipe brings its own dataset. Drop it.")
        else:
            found = [self._read_source("The recipe's dataset", dataset=self.dataset)]
        if cfg.val_data:
            found.append(self._read_source(str(cfg.val_data), held_out=True))
        return found

    def _read_source(
        self, source: str, repeats: int = 1, held_out: bool = False, dataset: "Dataset | None" = None
    ) -> _Source:
        cfg, store, encoder = self.cfg, self.store, self.store.encoder
        split = cfg.val_split if held_out else cfg.split
        name = f"{os.path.abspath(source)}|{split}|{held_out}" if dataset is None else f"dataset|{cfg.data}|{split}"
        caption_index = cache.key(name, "captions")
        caption_reader = layouts.CaptionReader(store.cache.read_index(caption_index))
        options = layouts.ReadOptions(
            split=split,
            held_out=held_out,
            video_column=cfg.video_column,
            caption_column=cfg.caption_column,
            media_columns=tuple(c for c in (*encoder.required_media, *encoder.optional_media) if c != "image"),
            extra_columns=tuple(self.columns),
            config=cfg.data_config,
            data_files=() if held_out else cfg.data_files,
            caption_reader=caption_reader,
        )
        with store.world.no_timeout("reading the data"):  # a download may take any time
            if dataset is None:
                rows = layouts.read_source(source, options, store.cache.folder)
            else:
                rows = layouts.read_dataset(dataset, options, store.cache.folder)
        if caption_reader.current != caption_reader.cached:
            store.cache.write_index(caption_index, caption_reader.current)

        if not rows and dataset is not None:
            raise UserError(f"{source} has no rows. Check its filter.")
        if not rows:
            raise UserError(
                f"{source} has no clips. Give a folder of videos or pictures with a .txt caption beside each, "
                "or another layout from docs/data.md."
            )
        if not self.prompts_only_ok and any(not row.media and not row.fault for row in rows):
            raise UserError(
                f"{source} has captions but no clips, and this recipe trains on clips. "
                "Give the folder that holds them, or name their column with --video-column."
            )
        return _Source(name, _with_captions(rows, (cfg.trigger or "").strip()), repeats, held_out)

    def _probe(self, read: list[_Source]) -> list[ProbedRow]:
        """Check the extra columns, which is quick, and then probe the files. Rejected rows stay, for the report."""
        values = extras.read_columns([row for source in read for row in source.rows], self.columns)
        probed: list[ProbedRow] = []
        for name, rows, repeats, held_out in read:
            for row, result in zip(rows, probe_rows(rows, name, self.store), strict=True):
                media, fault = ({}, result) if isinstance(result, Unusable) else (result, None)
                number = len(probed)
                probed.append(
                    ProbedRow(
                        number, row.name, row.captions, media, values[number], row.notes, fault,
                        row.scene, row.blocks, repeats, held_out,
                    )
                )  # fmt: skip
        return probed

    def _report(self, rows: list[ProbedRow], samples: list[S], findings: list[Finding]) -> None:
        """Report on every row, and end the run if nothing is left to train or to evaluate on."""
        path = Path(self.cfg.output) / "data_report.json"
        rows = list(rows)
        for number, notes, fault in findings:
            rows[number] = rows[number]._replace(notes=(*rows[number].notes, *notes), fault=fault)
        if self.store.world.rank == 0:
            _write_report(path, rows, samples)
        required = {"--data" if self.dataset is None else "the recipe's dataset": False}
        if self.cfg.val_data:
            required["--val-data"] = True
        for source, held_out in required.items():
            if not any(sample.held_out == held_out for sample in samples):
                example = next((f" {r.name}: {r.fault}" for r in rows if r.fault and r.held_out == held_out), "")
                raise UserError(f"No clip of {source} is usable.{example} Each file is in {path}.")


class _ClipPipeline(Pipeline[Sample, ClipPrompt]):
    """Each row is a clip of its own."""

    def read_prompts(self, path: Path) -> list[ClipPrompt]:
        encoder = self.store.encoder
        size = self.cfg.clip_size(encoder.spec)
        return prompts.read_file(path, self.store, size, prompts.accepted_media(encoder), self.columns)

    def cut(self, rows: list[ProbedRow]) -> tuple[list[Sample], list[Finding]]:
        encoder, buckets = self.store.encoder, self.cfg.buckets
        size = self.cfg.clip_size(encoder.spec)
        groups = ((row,) for row in rows)
        samples, findings = cut_groups(groups, lambda g: cut_clip(g[0], encoder, size, buckets), self.store.heartbeat)
        if len({bool(sample.media) for sample in samples}) > 1:
            raise UserError("Some sources have clips and some only prompts. Give one kind.")
        return sorted(samples, key=lambda s: (s.row.captions, s.content, s.start, s.key, s.extra_digest)), findings

    def choose_prompts(self, given: list[ClipPrompt], samples: list[Sample]) -> list[ClipPrompt]:
        encoder = self.store.encoder
        return prompts.choose(given, samples, encoder, self.cfg.clip_size(encoder.spec))

    def to_encode(self, samples: list[Sample], requests: list[ClipPrompt]) -> tuple[Iterable[str], list[Sample]]:
        captions = (caption for sample in samples for caption in sample.row.captions)
        return itertools.chain(captions, (request.caption for request in requests)), samples


def _with_captions(rows: list[Row], trigger: str) -> list[Row]:
    """Put the --trigger word in every caption. Without one, a row that has no caption is rejected."""
    if not trigger:
        empty = Unusable("its caption is empty", "Write one, or give --trigger.")
        return [row if row.captions or row.fault else replace(row, fault=empty) for row in rows]
    word = re.compile(rf"(?<!\w){re.escape(trigger)}(?!\w)")

    def with_trigger(row: Row) -> Row:
        if not row.captions and (row.fault is None or isinstance(row.fault, Uncaptioned)):
            note = "it has no caption, so the trigger word is its caption"
            return replace(row, captions=(trigger,), fault=None, notes=(*row.notes, note))
        return replace(row, captions=tuple(c if word.search(c) else f"{trigger} {c}" for c in row.captions))

    return [with_trigger(row) for row in rows]


def _write_report(path: Path, rows: Sequence[ProbedRow], samples: Sequence[Sample]) -> None:
    """Write data_report.json, with a line for each file, and print a summary."""
    statuses = ["rejected" if row.fault else "changed" if row.notes else "kept" for row in rows]
    counts = {"kept": 0, "changed": 0, "rejected": 0} | Counter(statuses)
    buckets = {str(bucket): n for bucket, n in Counter(s.bucket for s in samples if not s.held_out).most_common()}
    held_out = [sample for sample in samples if sample.held_out]
    held_out_rows = {row.number for sample in held_out for row in sample.rows}
    windows = Counter(sample.row.number for sample in samples)

    def entry(row: ProbedRow, status: str) -> dict[str, Any]:
        fields: dict[str, Any] = {"file": row.name, "status": status, "samples": windows[row.number]}
        if row.fault:
            return fields | {"reason": row.fault.reason, "fix": row.fault.fix}
        if row.notes:
            fields["reason"] = "; ".join(row.notes)
        fields["held_out"] = row.number in held_out_rows
        return fields

    totals = {**counts, "buckets": buckets, "held_out_samples": len(held_out)}
    head = json.dumps({"version": REPORT_VERSION, "fingerprint": fingerprint(samples), **totals}, indent=1)
    body = ",\n  ".join(map(json.JSONEncoder(ensure_ascii=False).encode, map(entry, rows, statuses)))
    try:
        with files.atomic(path) as draft:  # a name that is not Unicode comes out as a JSON escape
            draft.write_text(f'{head[:-2]},\n "files": [\n  {body}\n ]\n}}\n', "utf-8", "backslashreplace")
    except OSError as error:
        raise UserError(f"{path} cannot be written ({error.strerror}). Choose another --output.") from None

    console.say(f"Data: {', '.join(f'{n:,} {name}' for name, n in counts.items())}. Each file is in {path}.")
    if buckets:
        shown = [f"{n:,} of {name}" for name, n in list(buckets.items())[:_SHOWN]]
        if len(buckets) > _SHOWN:
            shown.append(f"{len(buckets) - _SHOWN} more sizes")
        if held_out:
            shown.append(f"{len(held_out):,} held out")
        console.say(f"  samples (frames x height x width): {', '.join(shown)}")
    for note, n in Counter(note for row in rows if not row.fault for note in row.notes).most_common(_SHOWN // 2):
        console.say(f"  changed, {n:,} {'file' if n == 1 else 'files'}: {note}")
    for row in [row for row in rows if row.fault][:_SHOWN]:
        console.warn(f"rejected {row.name}: {row.fault}")
    if counts["rejected"] > _SHOWN:
        console.warn(f"{counts['rejected'] - _SHOWN:,} more rejected files are in {path}.")
