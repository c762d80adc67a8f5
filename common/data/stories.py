"""What a causal model's sample videos are made from: prompts that change by shot, and perhaps a start image."""

import copy
import itertools
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from reeltune.common.data import batch, cache, encode, prompts, sources, survey, text
from reeltune.common.data.index import Wanted
from reeltune.common.data.reels import Footage, Reel
from reeltune.common.data.rows import PICTURE_SUFFIXES, File, Unusable
from reeltune.common.data.script import Script
from reeltune.common.data.shots import Blocks, block_captions, share_out, video_frames
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Encoder
from reeltune.common.parallel import World


@dataclass(frozen=True)
class Story:
    shots: tuple[str, ...]
    wishes: tuple[int | None, ...]
    """Each shot's length in blocks, where it is set."""
    size: tuple[int, int, int]
    """Frames, height and width."""
    start: survey.Seen | Reel | None = None
    """A picture, or a clip that lends its first frame."""
    steps: int | None = None

    def captions(self, sizes: Sequence[int], prefix: str) -> tuple[list[str], frozenset[int]]:
        shots = list(zip(self.shots, share_out(self.wishes, len(sizes)), strict=True))
        return block_captions(shots, len(sizes), prefix)

    @property
    def picture(self) -> Footage | None:
        return Footage(((self.start, 0, 1),), *self.size[1:]) if isinstance(self.start, survey.Seen) else None


def make_script(sizes: Sequence[int], captions: Sequence[Sequence[str]], embed: Callable[[str], Tensor]) -> Script:
    """From each sample's caption for each block. Blocks in which all samples say the same share their text."""
    columns = list(zip(*captions, strict=True))
    kinds = {column: place for place, column in enumerate(dict.fromkeys(columns))}
    distinct = {caption: place for place, caption in enumerate(dict.fromkeys(itertools.chain(*kinds)))}
    texts = pad_sequence([embed(caption) for caption in distinct], batch_first=True)
    order = torch.tensor([[distinct[caption] for caption in column] for column in kinds]).T
    return Script(tuple(sizes), texts[order], tuple(kinds[column] for column in columns))


def load(
    story: Story, blocks: Blocks, prefix: str, negative_prompt: str, encoder: Encoder, store: cache.Cache
) -> prompts.Prompt:
    """A prompt whose conditioning is a `Script`. A first frame that a clip lends is still to be added."""

    def embed(caption: str) -> Tensor:
        return store.load(encode.text_key(encoder, caption))["text"]

    sizes = blocks.covering(story.size[0], encoder.spec)
    captions, cuts = story.captions(sizes, prefix)
    first = store.load(story.picture.key(encoder))["latents"][None] if story.picture else None
    script = replace(make_script(sizes, [captions], embed), cuts=cuts, first_frame=first)
    shape = encoder.spec.latent_shape(video_frames(sum(sizes), encoder.spec), *story.size[1:])
    told = "\n".join(captions[block].removeprefix(prefix) for block in sorted({0, *cuts}))
    return prompts.Prompt(told, script, batch.stack([{"text": embed(negative_prompt)}]), shape, story.steps)  # type: ignore[arg-type]


def encode_story(
    story: Story, blocks: Blocks, prefix: str, negative_prompt: str, encoder: Encoder, device: torch.device
) -> prompts.Prompt:
    """`load`, outside a run."""
    with tempfile.TemporaryDirectory() as folder:
        store, world = cache.Cache(Path(folder)), World.single(device)
        jobs = {story.picture.key(encoder): story.picture} if story.picture else {}
        for fault in encode.clips(jobs, encoder, store, world, Footage.read).values():
            raise fault.about("the start image")
        captions, _ = story.captions(blocks.covering(story.size[0], encoder.spec), prefix)
        encode.captions(list(dict.fromkeys([*captions, negative_prompt])), encoder, store, world)
        return load(story, blocks, prefix, negative_prompt, encoder, store)


def look_at(path: Path, fps: float) -> survey.Seen:
    try:
        return survey.look(File(os.path.abspath(path)), fps)
    except Unusable as fault:
        raise fault.about(path) from None


def read(path: Path, encoder: Encoder, size: tuple[int, int, int], images: bool, cache_folder: Path) -> list[Story]:
    """A file as in the other recipes, a folder of scenes' captions, or a folder with `prompts/` and `images/`."""
    if not path.is_dir():
        taking = copy.copy(encoder)
        taking.optional_media = ("image",) * images
        requests = prompts.read(path, taking, size, cache_folder)
        return [Story((r.caption,), (None,), r.job.size, r.job.media.get("image"), r.steps) for r in requests]
    stories = []
    if files := sorted(path.glob("prompts/*.txt")):
        pictures = {p.stem: p for p in path.glob("images/*") if p.suffix.lower() in PICTURE_SUFFIXES}
        if pictures and not images:
            raise UserError(f"--prompts {path} has start images. Add --start-image, or move its images folder away.")
        for file in files:
            if not (shots := tuple(filter(None, text.read_lines(file)))):
                raise UserError(f"{file} is empty. Write one shot a line, or remove it.")
            start = look_at(pictures[file.stem], encoder.spec.fps) if file.stem in pictures else None
            stories.append(Story(shots, (None,) * len(shots), size, start))
        return stories
    rows = sources.read(str(path), Wanted(), cache_folder)
    for row in rows:
        if row.fault or not row.captions:
            raise UserError(f"--prompts {path}: {row.name}: {row.fault or 'it has no caption. Write one.'}")
    for _, grouped in itertools.groupby(rows, lambda row: row.scene or id(row)):
        scene = list(grouped)
        stories.append(Story(tuple(row.captions[0] for row in scene), tuple(row.blocks for row in scene), size))
    if not stories:
        raise UserError(f"--prompts {path} has no prompts. Put caption/<scene>/<n>.json or prompts/<name>.txt in it.")
    return stories
