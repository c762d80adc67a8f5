"""From the flags to batches: read the sources, report on them, encode what the cache lacks."""

import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from reeltune.common import console
from reeltune.common.data import buckets, cache, encode, prompts, report, sources, survey, text
from reeltune.common.data.buckets import Sample
from reeltune.common.data.clips import Clips, spread
from reeltune.common.data.config import DataConfig
from reeltune.common.data.index import Uncaptioned, Wanted
from reeltune.common.data.rows import Row, Unusable
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Encoder
from reeltune.common.parallel import World

T = TypeVar("T")
_DEFAULT_PROMPTS = 2


@dataclass
class Plan:
    rows: list[Row]
    samples: list[Sample]
    requests: list[prompts.Request]
    texts: list[str]
    jobs: dict[str, encode.Job]
    """`texts` and `jobs` are what the cache lacks."""


def prepare(cfg: DataConfig, encoder: Encoder, world: World, *, prompts_only_ok: bool = False) -> Clips:
    """Every rank calls this. Each encoder is loaded only if there is work for it, and is freed again."""
    cfg.check(encoder.spec)
    store = cache.Cache(cfg.cache_folder())
    plan = from_first_rank(world, "reading the data", lambda: _plan(cfg, encoder, store, world, prompts_only_ok))
    if not cfg.dry_run and (plan.texts or plan.jobs):
        _encode(plan, cfg, encoder, store, world)
    return Clips(cfg, encoder, world, store, plan.samples, plan.requests)


def heartbeat(world: World, phase: str) -> Callable[[], None]:
    """Cheap enough to call for every row."""
    last = 0.0

    def alive() -> None:
        nonlocal last
        if time.monotonic() > last + 0.2:
            last = time.monotonic()
            world.alive(phase)

    return alive


def from_first_rank(world: World, phase: str, work: Callable[[], T]) -> T:
    """One rank looks at the files, so the ranks cannot disagree about them. All end with its error."""
    if world.size == 1:
        return work()
    result: Any = None
    if world.rank == 0:
        try:
            result = work()
        except UserError as error:
            result = error
    shared = world.gather_objects(result, phase)[0]
    if isinstance(shared, UserError):
        raise shared
    return shared


def read_rows(
    cfg: DataConfig, encoder: Encoder, store: cache.Cache, world: World, prompts_only_ok: bool
) -> list[tuple[Row, dict[str, survey.Seen]]]:
    """Every row of --data and --val-data, the rejected ones too, with what its media hold."""
    others = tuple(name for name in (*encoder.required_media, *encoder.optional_media) if name != "image")
    listed = [(source, repeats, False) for source, repeats in cfg.sources()]
    listed += [(str(cfg.val_data), 1, True)] if cfg.val_data else []
    surveyed: list[tuple[Row, dict[str, survey.Seen]]] = []
    for source, repeats, held_out in listed:
        split = cfg.val_split if held_out else cfg.split
        name = f"{os.path.abspath(source)}|{split}|{held_out}"
        captions = text.CaptionFiles(store.recall(cache.key(name, "captions")))
        with world.unhurried("reading the data"):  # a download may take any time
            rows = _read(source, Wanted(split, held_out, cfg.video_column, cfg.caption_column, others, captions), store)
        if captions.current != captions.known:
            store.remember(cache.key(name, "captions"), captions.current)
        if not prompts_only_ok and any(not row.media and not row.fault for row in rows):
            raise UserError(
                f"{source} has captions but no clips, and this recipe trains on clips. "
                "Give the folder that holds them, or name their column with --video-column."
            )
        for row in rows:
            row.repeats, row.held_out = repeats, held_out
            _caption(row, (cfg.trigger or "").strip())
        seen = survey.survey(rows, name, store, encoder.spec.fps, heartbeat(world, "reading the data"))
        surveyed += zip(rows, seen, strict=True)
    return surveyed


def _plan(cfg: DataConfig, encoder: Encoder, store: cache.Cache, world: World, prompts_only_ok: bool) -> Plan:
    alive = heartbeat(world, "reading the data")
    size = cfg.clip_size(encoder.spec)
    requests = prompts.read(cfg.prompts, encoder, size, store.folder) if cfg.prompts and cfg.sample_every else []
    rows, samples = [], []
    for row, seen in read_rows(cfg, encoder, store, world, prompts_only_ok):
        rows.append(row)
        try:
            samples += [] if row.fault else buckets.cut(row, seen, encoder, size, cfg.buckets)
        except Unusable as fault:
            row.fault = fault.with_traceback(None)
        alive()
    if len({bool(sample.media) for sample in samples}) > 1:
        raise UserError("Some sources have clips and some only prompts. Give one kind.")

    samples.sort(key=lambda s: (s.row.captions, s.content, s.start, s.key))  # the same order in every layout
    hold_out(samples, cfg.holdout)
    _report(cfg, rows, samples)
    if cfg.sample_every:
        requests = _requests(requests, samples, encoder, size)

    captions = [*(c for s in samples for c in s.row.captions), *(r.caption for r in requests), "", cfg.negative_prompt]
    texts = {encode.text_key(encoder, caption): caption for caption in dict.fromkeys(captions)}
    jobs = {s.key: encode.Job(s.media, s.bucket.size, s.start) for s in samples if "video" in s.media}
    jobs |= {key: request.job for request in requests if (key := request.key(encoder))}
    missing = store.missing([*texts, *jobs], alive)
    plan = Plan(
        rows,
        samples,
        requests,
        sorted((caption for key, caption in texts.items() if key in missing), key=len),
        dict(sorted(((key, job) for key, job in jobs.items() if key in missing), key=lambda item: item[1].size)),
    )
    console.say(
        f"  to encode: {len(plan.jobs):,} of {len(jobs):,} clips and {len(plan.texts):,} of {len(texts):,} captions; "
        f"the cache is {store.root}"
    )
    return plan


def _read(source: str, wanted: Wanted, store: cache.Cache) -> list[Row]:
    try:
        rows = sources.read(source, wanted, store.folder)
    except OSError as error:
        raise UserError(f"{source} cannot be read ({error}). Check the path and its permissions.") from None
    if not rows:
        raise UserError(
            f"{source} has no clips. Give a folder of videos or pictures with a .txt caption beside each, "
            "or another layout from docs/data.md."
        )
    return rows


def _caption(row: Row, trigger: str) -> None:
    if trigger and not row.captions and (row.fault is None or isinstance(row.fault, Uncaptioned)):
        row.captions, row.fault = (trigger,), None
        row.notes.append("it has no caption, so the trigger word is its caption")
    elif trigger:
        word = re.compile(rf"(?<!\w){re.escape(trigger)}(?!\w)")
        row.captions = tuple(caption if word.search(caption) else f"{trigger} {caption}" for caption in row.captions)
    elif not row.captions and row.fault is None:
        row.fault = Unusable("its caption is empty", "Write one, or give --trigger.")


def hold_out(samples: list[Sample], holdout: float) -> None:
    """Whole clips are held out, chosen by content, so no window or copy of one is trained on."""
    contents = sorted({sample.content for sample in samples if not sample.row.held_out})
    if holdout and contents:
        count = int(holdout) if holdout >= 1 else max(1, round(holdout * len(contents)))
        if count >= len(contents):
            raise UserError(f"--holdout {holdout:g} leaves none of the {len(contents)} clips to train on. Lower it.")
        chosen = set(contents[:count])
        for sample in samples:
            sample.row.held_out = sample.content in chosen
    elif both := set(contents) & {sample.content for sample in samples if sample.row.held_out}:
        console.warn(f"{len(both):,} clips of --val-data are also in --data, so their loss is not a held-out one.")


def _report(cfg: DataConfig, rows: list[Row], samples: list[Sample]) -> None:
    path = report.write(cfg.output, rows, samples)
    _check_left(cfg, rows, samples, f" Each file is in {path}.")


def _check_left(cfg: DataConfig, rows: list[Row], samples: list[Sample], more: str = "") -> None:
    for flag, held_out in [("--data", False)] + [("--val-data", True)] * bool(cfg.val_data):
        if not any(sample.row.held_out == held_out for sample in samples):
            first = next((f" {row.name}: {row.fault}" for row in rows if row.fault and row.held_out == held_out), "")
            raise UserError(f"No clip of {flag} is usable.{first}{more}")


def _requests(
    given: list[prompts.Request], samples: list[Sample], encoder: Encoder, size: buckets.Size
) -> list[prompts.Request]:
    pool = [sample for sample in samples if sample.row.held_out] or samples
    if given:
        lenders = spread(pool, len(given))
        return [prompts.complete(request, lenders[n % len(lenders)], encoder) for n, request in enumerate(given)]
    distinct = list({sample.row.captions[0]: sample for sample in reversed(pool)}.values())[::-1]
    return [prompts.from_sample(sample, encoder, size) for sample in spread(distinct, _DEFAULT_PROMPTS)]


def _encode(plan: Plan, cfg: DataConfig, encoder: Encoder, store: cache.Cache, world: World) -> None:
    """Each rank takes its share. Clips that turn out to be broken leave the plan."""
    mine = dict(list(plan.jobs.items())[world.rank :: world.size])
    encode.captions(plan.texts[world.rank :: world.size], encoder, store, world)
    own = encode.clips(mine, encoder, store, world)
    failed = {key: fault for part in world.gather_objects(own, "encoding") for key, fault in part.items()}

    keys = [*(plan.jobs.keys() - failed.keys()), *(encode.text_key(encoder, caption) for caption in plan.texts)]
    unseen = store.missing(keys, heartbeat(world, "checking the cache"))
    if any(world.gather_objects(bool(unseen), "checking the cache")):
        raise UserError(f"Not every process sees the cache {store.root}. Put --cache on a shared file system.")
    if not failed:
        return
    for request in plan.requests:
        if fault := failed.get(request.key(encoder) or ""):
            console.warn(f"No samples are made of {request.caption[:50]!r}: of its media, {fault}")
    plan.requests = [request for request in plan.requests if request.key(encoder) not in failed]
    lost = [sample for sample in plan.samples if sample.key in failed]
    plan.samples = [sample for sample in plan.samples if sample.key not in failed]
    left = {id(sample.row) for sample in plan.samples}
    for sample in lost:
        if id(sample.row) in left:
            sample.row.notes.append(f"the window from frame {sample.start} is left out: {failed[sample.key].reason}")
        else:
            sample.row.fault = failed[sample.key]
    if world.rank == 0:
        report.write(cfg.output, plan.rows, plan.samples)
    _check_left(cfg, plan.rows, plan.samples)
