"""What a causal model's sample videos are made from: prompts that change by shot, and perhaps a start image."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from reeltune.common import console
from reeltune.common.causal.conditioning import BlockConditioning, make_conditioning
from reeltune.common.causal.multishot import MultiShotSample
from reeltune.common.causal.shots import Blocks, block_captions, share_out, video_frames
from reeltune.common.data.batch import stack
from reeltune.common.data.jobs import Footage, Size
from reeltune.common.data.layouts import sources, text
from reeltune.common.data.layouts.columns import Wanted
from reeltune.common.data.media.probe import look_at
from reeltune.common.data.prompt_files import read_requests
from reeltune.common.data.prompts import DEFAULT_COUNT, Prompt
from reeltune.common.data.rows import PICTURE_SUFFIXES, MediaInfo
from reeltune.common.data.samples import spread
from reeltune.common.data.store import Store, scratch
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Encoder


@dataclass(frozen=True)
class MultiShotPrompt:
    shots: tuple[str, ...]
    wishes: tuple[int | None, ...]
    """Each shot's length in blocks, where it is set."""
    size: Size
    start: MediaInfo | MultiShotSample | None = None
    """A picture, or a clip that lends its first frame."""
    steps: int | None = None

    def captions(self, sizes: Sequence[int], prefix: str) -> tuple[list[str], frozenset[int]]:
        shots = list(zip(self.shots, share_out(self.wishes, len(sizes)), strict=True))
        return block_captions(shots, len(sizes), prefix)

    @property
    def picture(self) -> Footage | None:
        return Footage(((self.start, 0, 1),), *self.size[1:]) if isinstance(self.start, MediaInfo) else None


def load(
    story: MultiShotPrompt, blocks: Blocks, prefix: str, negative_prompt: str, store: Store, lent: Tensor | None = None
) -> Prompt[BlockConditioning]:
    """`lent` is the first frame, if the story's start is a clip."""
    spec = store.encoder.spec
    sizes = blocks.covering(story.size[0], spec)
    captions, cuts = story.captions(sizes, prefix)
    script = make_conditioning(sizes, [captions], lambda caption: store.text(caption)["text"])
    first_frame = store.media(story.picture)["latents"][None] if story.picture else lent
    told = "\n".join(captions[block].removeprefix(prefix) for block in sorted({0, *cuts}))
    negative = stack([{"text": store.text(negative_prompt)["text"]}])
    shape = spec.latent_shape(video_frames(sum(sizes), spec), *story.size[1:])
    return Prompt(told, replace(script, cuts=cuts, first_frame=first_frame), negative, shape, story.steps)


def encode_multishot_prompt(
    story: MultiShotPrompt, blocks: Blocks, prefix: str, negative_prompt: str, encoder: Encoder, device: torch.device
) -> Prompt[BlockConditioning]:
    """`load`, outside a run."""
    captions, _ = story.captions(blocks.covering(story.size[0], encoder.spec), prefix)
    with scratch(encoder, device, [*captions, negative_prompt], story.picture, "the start image") as store:
        return load(story, blocks, prefix, negative_prompt, store)


def choose(
    given: list[MultiShotPrompt], pool: list[MultiShotSample], size: Size, images: bool
) -> list[MultiShotPrompt]:
    """Those given, or else some of the scenes. A story that needs a start image and has none borrows a clip's."""
    told = []
    for reel in [] if given else spread(pool, DEFAULT_COUNT):
        shots = tuple(reel.shots[take.shot].captions[0] for take in reel.takes)
        told.append(MultiShotPrompt(shots, (None,) * len(shots), size, reel if images else None))
    for number, story in enumerate(given):
        if images and story.start is None:
            if story.size[1:] != size[1:]:
                raise UserError(f"The prompt {story.shots[0][:50]!r} has a size of its own. Give it an image too.")
            story = replace(story, start=(lender := pool[number % len(pool)]))
            console.say(f"The prompt {story.shots[0][:50]!r} takes its image from {lender.name}.")
        told.append(story)
    return told


def read(path: Path, store: Store, size: Size, images: bool) -> list[MultiShotPrompt]:
    """A file as in the other recipes, a folder of scenes' captions, or a folder with `prompts/` and `images/`."""
    if not path.is_dir():
        requests = read_requests(path, store, size, ["image"] if images or store.encoder.spec.needs_image else [])
        return [MultiShotPrompt((r.caption,), (None,), r.job.size, r.job.media.get("image"), r.steps) for r in requests]
    stories = []
    if files := sorted(path.glob("prompts/*.txt")):
        pictures = {p.stem: p for p in path.glob("images/*") if p.suffix.lower() in PICTURE_SUFFIXES}
        if pictures and not images:
            raise UserError(f"--prompts {path} has start images. Add --start-image, or move its images folder away.")
        for file in files:
            if not (shots := tuple(filter(None, text.read_lines(file)))):
                raise UserError(f"{file} is empty. Write one shot a line, or remove it.")
            start = look_at(pictures[file.stem], store.encoder.spec.fps) if file.stem in pictures else None
            stories.append(MultiShotPrompt(shots, (None,) * len(shots), size, start))
        return stories
    rows = sources.read(str(path), Wanted(), store.cache.folder)
    for row in rows:
        if row.fault or not row.captions:
            raise UserError(f"--prompts {path}: {row.name}: {row.fault or 'it has no caption. Write one.'}")
    for _, grouped in itertools.groupby(rows, lambda row: row.scene or id(row)):
        scene = list(grouped)
        stories.append(
            MultiShotPrompt(tuple(row.captions[0] for row in scene), tuple(row.blocks for row in scene), size)
        )
    if not stories:
        raise UserError(f"--prompts {path} has no prompts. Put caption/<scene>/<n>.json or prompts/<name>.txt in it.")
    return stories
