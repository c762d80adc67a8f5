"""From the flags to a causal run's batches: read the scenes, report on them, encode what the cache lacks."""

from dataclasses import dataclass, replace
from pathlib import Path

from reeltune.common import console
from reeltune.common.data import cache, encode, preparation, reels, stories
from reeltune.common.data.reel_batches import Reels, evaluated, spread
from reeltune.common.data.reels import Footage, Reel
from reeltune.common.data.rows import Row
from reeltune.common.data.shots import ShotConfig, video_frames
from reeltune.common.data.stories import Story
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Encoder
from reeltune.common.parallel import World

_DEFAULT_STORIES = 2


@dataclass
class _Plan:
    rows: list[Row]
    reels: list[Reel]
    stories: list[Story]
    texts: list[str]
    jobs: dict[str, Footage]
    """`texts` and `jobs` are what the cache lacks."""


def prepare_reels(
    cfg: ShotConfig,
    encoder: Encoder,
    world: World,
    *,
    halo: int,
    prompts_only: bool = False,
    trains: bool = True,
    window: int | None = None,
) -> Reels:
    """Every rank calls this. `halo` is how many latent frames back the VAE's encoder looks.

    With `prompts_only` the clips are ignored, and without `trains` only what evaluation needs is encoded.
    `window` is the latent frames that a sample's rollout sees, by default a training clip's.
    """
    cfg.check(encoder.spec)
    store = cache.Cache(cfg.cache_folder())
    plan = preparation.from_first_rank(
        world, "reading the data", lambda: _plan(cfg, encoder, store, world, prompts_only, trains)
    )
    if not cfg.dry_run and (plan.texts or plan.jobs):
        _encode(plan, cfg, encoder, store, world)
    return Reels(cfg, encoder, world, store, plan.reels, plan.stories, halo, window)


def _plan(
    cfg: ShotConfig, encoder: Encoder, store: cache.Cache, world: World, prompts_only: bool, trains: bool
) -> _Plan:
    spec = encoder.spec
    frames, *area = cfg.clip_size(spec)
    sizes = cfg.blocks.covering(cfg.sample_frames or 2 * frames, spec)
    size = video_frames(sum(sizes), spec), area[0], area[1]
    told = []
    if cfg.prompts and cfg.sample_every:
        told = stories.read(Path(cfg.prompts), encoder, size, cfg.start_image, store.folder)
    surveyed = preparation.read_rows(cfg, encoder, store, world, prompts_only)
    rows, cut = [row for row, _ in surveyed], reels.cut(cfg, spec, surveyed, prompts_only)
    reels.write_report(cfg, rows, cut)
    reels.check_left(cfg, rows, cut)
    if cfg.sample_every:
        told = _complete(told, evaluated(cut), size, cfg.start_image)

    needed = cut if trains else evaluated(cut)
    captions = ["", cfg.negative_prompt]
    for reel in needed:
        own = [caption for row in reel.rows for caption in row.captions]
        has_cuts = len(reel.rows) > 1 or cfg.max_blocks_per_shot
        captions += own + [cfg.scene_cut_prefix + caption for caption in own if has_cuts]
    for story in told:
        captions += story.captions(cfg.blocks.covering(story.size[0], spec), cfg.scene_cut_prefix)[0]
    texts = {encode.text_key(encoder, caption): caption for caption in dict.fromkeys(captions)}
    footage = [r.footage for r in (evaluated(cut) if cfg.encode_on_the_fly else needed) if r.column == "video"]
    jobs = {job.key(encoder): job for job in (*footage, *(story.picture for story in told)) if job}
    missing = store.missing([*texts, *jobs], preparation.heartbeat(world, "reading the data"))
    lacking = sorted((caption for key, caption in texts.items() if key in missing), key=len)
    plan = _Plan(rows, cut, told, lacking, {key: job for key, job in jobs.items() if key in missing})
    console.say(
        f"  to encode: {len(plan.jobs):,} of {len(jobs):,} clips and {len(plan.texts):,} of {len(texts):,} captions; "
        f"the cache is {store.root}"
    )
    return plan


def _complete(told: list[Story], pool: list[Reel], size: tuple[int, int, int], images: bool) -> list[Story]:
    """Without --prompts, tell two of the scenes. A story that needs a start image and has none borrows a clip's."""
    if not told:
        chosen = spread(pool, _DEFAULT_STORIES)
        shots = [tuple(reel.rows[take.shot].captions[0] for take in reel.takes) for reel in chosen]
        pairs = zip(shots, chosen, strict=True)
        return [Story(some, (None,) * len(some), size, reel if images else None) for some, reel in pairs]
    for number, story in enumerate(told):
        if images and story.start is None:
            if story.size[1:] != size[1:]:
                raise UserError(f"The prompt {story.shots[0][:50]!r} has a size of its own. Give it an image too.")
            told[number] = replace(story, start=(lender := pool[number % len(pool)]))
            console.say(f"The prompt {story.shots[0][:50]!r} takes its image from {lender.name}.")
    return told


def _encode(plan: _Plan, cfg: ShotConfig, encoder: Encoder, store: cache.Cache, world: World) -> None:
    """Each rank takes its share. Samples that turn out to be broken leave the plan."""
    encode.captions(plan.texts[world.rank :: world.size], encoder, store, world)
    own = encode.clips(dict(list(plan.jobs.items())[world.rank :: world.size]), encoder, store, world, Footage.read)
    failed = {key: fault for part in world.gather_objects(own, "encoding") for key, fault in part.items()}
    if world.size > 1:
        keys = [*(plan.jobs.keys() - failed.keys()), *(encode.text_key(encoder, text) for text in plan.texts)]
        unseen = store.missing(keys, preparation.heartbeat(world, "checking the cache"))
        if any(world.gather_objects(bool(unseen), "checking the cache")):
            raise UserError(f"Not every process sees the cache {store.root}. Put --cache on a shared file system.")
    if not failed:
        return
    for story in plan.stories:
        start = story.start.footage if isinstance(story.start, Reel) else story.picture
        if start and (fault := failed.get(start.key(encoder))):
            raise fault.about(f"The start image of {story.shots[0][:50]!r}")
    faults = [failed.get(reel.footage.key(encoder)) if reel.column == "video" else None for reel in plan.reels]
    lost = [(reel, fault) for reel, fault in zip(plan.reels, faults, strict=True) if fault]
    plan.reels = [reel for reel, fault in zip(plan.reels, faults, strict=True) if not fault]
    left = {id(reel.rows[0]) for reel in plan.reels}
    for reel, fault in lost:
        for row in reel.rows:
            if id(reel.rows[0]) in left:
                row.notes.append(f"the window of {reel.name} is left out: {fault.reason}")
            else:
                row.fault = fault
    if world.rank == 0:
        reels.write_report(cfg, plan.rows, plan.reels)
    reels.check_left(cfg, plan.rows, plan.reels)
    wanted = [reel.footage.key(encoder) for reel in evaluated(plan.reels) if reel.column == "video"]
    if store.missing(wanted, lambda: None):  # only the evaluated clips were encoded, and others would take their place
        raise lost[0][1].about(lost[0][0].name)
