"""`prepare`: from the data flags to batches. Each stage returns a new value:

files -> rows -> probed rows -> samples and findings -> the report -> cached latents and text -> a loader
"""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import torch

from reeltune.common import console
from reeltune.common.data import cache, contact_sheet, prompts, report
from reeltune.common.data.captions import for_sampling
from reeltune.common.data.config import DataConfig
from reeltune.common.data.loader import Clips
from reeltune.common.data.media.writer import check_video_size
from reeltune.common.data.prompts import ClipPrompt, PromptRequest
from reeltune.common.data.reader import read_rows
from reeltune.common.data.samples import (
    Finding,
    ProbedRow,
    S,
    Sample,
    cut_clip,
    cut_groups,
    drop_failed,
    evaluation_samples,
    hold_out,
    without_regularisation,
)
from reeltune.common.data.store import Encodable, Store, Work
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Encoder
from reeltune.common.weights import hub

if TYPE_CHECKING:
    from datasets import Dataset

P = TypeVar("P", bound=PromptRequest)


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
    entries = cache.Cache(cfg.cache_folder())
    if encoder.spec.hub_id:
        encoder = copy.copy(encoder)
        encoder.text_identity, encoder.video_identity = world.on_first_rank(
            "opening the cache",
            lambda: [_first_identity(entries, encoder, i) for i in (encoder.text_identity, encoder.video_identity)],
        )
    return Store(encoder, entries, world)


def _first_identity(entries: cache.Cache, encoder: Encoder, identity: str) -> str:
    """A Hub encoder's identity names a commit. Later commits with the same files keep the one that the cache knows."""
    name = f"encoder-{cache.key(hub.content_identity(encoder.spec, identity))}"
    if not (known := entries.read_index(name)):
        entries.write_index(name, {"identity": identity})
    return known.get("identity", identity)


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
            if error := failed.get(request.cache_key(store.encoder) or ""):
                console.warn(f"No samples are made of {request.caption[:50]!r}: of its media, {error}")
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
        rows = read_rows(cfg, self.store, self.columns, self.dataset, self.prompts_only_ok)
        samples, findings = self.cut([row for row in rows if row.error is None])
        samples = hold_out(samples, cfg.holdout)
        self._report(rows, samples, findings)
        requests = self.choose_prompts(given, samples) if cfg.sample_every else []
        for request in requests:
            check_video_size(*request.size[1:])
        if self.store.world.rank == 0:
            contact_sheet.write(Path(cfg.output), samples, self.store)

        captions, cached = self.to_encode(samples, requests)
        clips: dict[str, Encodable] = {sample.cache_key: sample for sample in cached if sample.cache_key}
        clips |= {key: request for request in requests if (key := request.cache_key(encoder))}
        work = self.store.find_work([*captions, "", cfg.negative_prompt], clips, (s.mask for s in cached if s.mask))
        return rows, samples, findings, requests, work

    def _report(self, rows: list[ProbedRow], samples: list[S], findings: list[Finding]) -> None:
        """Report on every row, and end the run if nothing is left to train or to evaluate on."""
        path = Path(self.cfg.output) / "data_report.json"
        rows = list(rows)
        for number, notes, error in findings:
            rows[number] = rows[number]._replace(notes=(*rows[number].notes, *notes), error=error)
        if self.store.world.rank == 0:
            report.write(path, rows, samples, self.store.encoder.spec.fps)
        required = {"--data" if self.dataset is None else "the recipe's dataset": False}
        if self.cfg.val_data:
            required["--val-data"] = True
        for source, held_out in required.items():
            if not any(sample.held_out == held_out for sample in samples):
                example = next((f" {r.name}: {r.error}" for r in rows if r.error and r.held_out == held_out), "")
                raise UserError(f"No clip of {source} is usable.{example} Each file is in {path}.")


class _ClipPipeline(Pipeline[Sample, ClipPrompt]):
    """Each row is a clip of its own."""

    def read_prompts(self, path: Path) -> list[ClipPrompt]:
        encoder = self.store.encoder
        size = self.cfg.clip_size(encoder.spec)
        found = prompts.read_file(path, self.store, size, prompts.accepted_media(encoder), self.columns)
        texts = for_sampling([prompt.caption for prompt in found], self.cfg.triggers())
        return [replace(prompt, caption=text) for prompt, text in zip(found, texts, strict=True)]

    def cut(self, rows: list[ProbedRow]) -> tuple[list[Sample], list[Finding]]:
        encoder, groups = self.store.encoder, ((row,) for row in rows)
        samples, findings = cut_groups(groups, lambda g: cut_clip(g[0], encoder), self.store.heartbeat)
        if len({bool(sample.media) for sample in samples}) > 1:
            raise UserError("Some sources have clips and some only prompts. Give one kind.")

        def order(s: Sample) -> tuple[object, ...]:
            return s.row.captions, s.content, s.start, s.key, s.extra_digest, s.mask.cache_key if s.mask else ""

        return sorted(samples, key=order), findings

    def choose_prompts(self, given: list[ClipPrompt], samples: list[Sample]) -> list[ClipPrompt]:
        encoder = self.store.encoder
        return prompts.choose(given, without_regularisation(samples), encoder, self.cfg.clip_size(encoder.spec))

    def to_encode(self, samples: list[Sample], requests: list[ClipPrompt]) -> tuple[Iterable[str], list[Sample]]:
        captions = (caption for sample in samples for caption in sample.row.captions)
        class_captions = (s.row.source.class_caption(c) for s in samples if self.cfg.preserve for c in s.row.captions)
        return itertools.chain(captions, class_captions, (request.caption for request in requests)), samples
