"""From the flags to a causal run's batches: read the scenes, report on them, encode what the cache lacks."""

from pathlib import Path

from reeltune.common.causal import multishot, multishot_prompts
from reeltune.common.causal.batches import MultiShotClips
from reeltune.common.causal.multishot import MultiShotSample
from reeltune.common.causal.multishot_prompts import MultiShotPrompt
from reeltune.common.causal.shots import ShotConfig, video_frames
from reeltune.common.data import corpus, workers
from reeltune.common.data.cache import Cache
from reeltune.common.data.rows import Row
from reeltune.common.data.samples import evaluated
from reeltune.common.data.store import Store, Work
from reeltune.common.distributed.world import World
from reeltune.common.models.spec import Encoder


def prepare_multishot(
    cfg: ShotConfig,
    encoder: Encoder,
    world: World,
    *,
    halo: int,
    prompts_only: bool = False,
    trains: bool = True,
    window: int | None = None,
    teacher_forced: bool = True,
) -> MultiShotClips:
    """Every rank calls this. `halo` is how many latent frames back the VAE's encoder looks.

    With `prompts_only` the clips are ignored, and without `trains` only what evaluation needs is encoded.
    `window` is the latent frames that a sample's rollout sees, by default a training clip's. Memory is planned for
    two copies of a clip if the passes are `teacher_forced`.
    """
    cfg.check(encoder.spec)
    store = Store(encoder, Cache(cfg.cache_folder()), world)
    rows, cut, told, work = workers.from_first_rank(world, lambda: _plan(cfg, store, prompts_only, trains))
    if not cfg.dry_run and (failed := store.fill(work)):
        for story in told:
            start = story.start.job if isinstance(story.start, MultiShotSample) else story.picture
            if start and (fault := failed.get(start.key(encoder))):
                raise fault.about(f"The start image of {story.shots[0][:50]!r}")
        lost = next(reel for reel in cut if reel.entry in failed)
        cut = corpus.leave_out(cut, failed)
        corpus.account(cfg, rows, cut, world.rank)
        # Where only the evaluated clips were encoded, others cannot take their place.
        if store.cache.missing([reel.entry for reel in evaluated(cut) if reel.entry], store.heartbeat):
            raise failed[lost.entry or ""].about(lost.name)
    return MultiShotClips(cfg, store, cut, told, halo, window, teacher_forced)


def _plan(
    cfg: ShotConfig, store: Store, prompts_only: bool, trains: bool
) -> tuple[list[Row], list[MultiShotSample], list[MultiShotPrompt], Work]:
    encoder, spec = store.encoder, store.encoder.spec
    frames, height, width = cfg.clip_size(spec)
    size = video_frames(sum(cfg.blocks.covering(cfg.sample_frames or 2 * frames, spec)), spec), height, width
    given = (
        multishot_prompts.read(Path(cfg.prompts), store, size, cfg.start_image)
        if cfg.prompts and cfg.sample_every
        else []
    )
    rows = corpus.read(cfg, store, prompts_only)
    cut = multishot.cut(cfg, encoder, rows, prompts_only)
    corpus.hold_out(cut, cfg.holdout)
    corpus.account(cfg, rows, cut)
    told = multishot_prompts.choose(given, evaluated(cut), size, cfg.start_image) if cfg.sample_every else []

    captions = ["", cfg.negative_prompt]
    for reel in cut if trains else evaluated(cut):
        own = [caption for row in reel.rows for caption in row.captions]
        has_cuts = len(reel.rows) > 1 or cfg.max_blocks_per_shot
        captions += own + [cfg.scene_cut_prefix + caption for caption in own if has_cuts]
    for story in told:
        captions += story.captions(cfg.blocks.covering(story.size[0], spec), cfg.scene_cut_prefix)[0]
    cached = cut if trains and not cfg.encode_on_the_fly else evaluated(cut)
    jobs = {reel.entry: reel.job for reel in cached if reel.entry}
    jobs |= {story.picture.key(encoder): story.picture for story in told if story.picture}
    return rows, cut, told, store.lacking(captions, jobs)
