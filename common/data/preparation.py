"""From the flags to batches of clips: read the sources, report on them, encode what the cache lacks."""

from reeltune.common import console
from reeltune.common.data import buckets, corpus, prompts, workers
from reeltune.common.data.cache import Cache
from reeltune.common.data.clips import Clips
from reeltune.common.data.config import DataConfig
from reeltune.common.data.prompt_files import Request, read_requests
from reeltune.common.data.rows import Row
from reeltune.common.data.samples import Sample
from reeltune.common.data.store import Store, Work
from reeltune.common.distributed.world import World
from reeltune.common.models.spec import Encoder


def prepare(cfg: DataConfig, encoder: Encoder, world: World, *, prompts_only_ok: bool = False) -> Clips:
    """Every rank calls this. Each encoder is loaded only if there is work for it, and is freed again."""
    cfg.check(encoder.spec)
    store = Store(encoder, Cache(cfg.cache_folder()), world)
    rows, samples, requests, work = workers.from_first_rank(world, lambda: _plan(cfg, store, prompts_only_ok))
    if not cfg.dry_run and (failed := store.fill(work)):
        for request in requests:
            if fault := failed.get(request.job.key(encoder)):
                console.warn(f"No samples are made of {request.caption[:50]!r}: of its media, {fault}")
        requests = [request for request in requests if request.job.key(encoder) not in failed]
        samples = corpus.leave_out(samples, failed)
        corpus.account(cfg, rows, samples, world.rank)
    return Clips(cfg, store, samples, requests)


def _plan(cfg: DataConfig, store: Store, prompts_only_ok: bool) -> tuple[list[Row], list[Sample], list[Request], Work]:
    encoder, size = store.encoder, cfg.clip_size(store.encoder.spec)
    given = read_requests(cfg.prompts, store, size, prompts.taken(encoder)) if cfg.prompts and cfg.sample_every else []
    rows = corpus.read(cfg, store, prompts_only_ok)
    samples = buckets.cut(rows, encoder, size, cfg.buckets, store.heartbeat)
    corpus.hold_out(samples, cfg.holdout)
    corpus.account(cfg, rows, samples)
    requests = prompts.choose(given, samples, encoder, size) if cfg.sample_every else []

    captions = [*(c for s in samples for c in s.row.captions), *(r.caption for r in requests), "", cfg.negative_prompt]
    jobs = {sample.entry: sample.job for sample in samples if sample.entry}
    jobs |= {request.job.key(encoder): request.job for request in requests if request.job.media}
    return rows, samples, requests, store.lacking(captions, jobs)
