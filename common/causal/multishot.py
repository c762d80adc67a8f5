"""Multi-shot samples and prompts: scenes cut to a fixed number of blocks, with a caption for each shot.

A plain clip is a scene of one shot.
"""

import functools
import itertools
from collections import namedtuple
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reeltune.common.causal.conditioning import BlockConditioning, make_conditioning
from reeltune.common.causal.shots import (
    Blocks,
    SceneCutter,
    ShotConfig,
    ShotSegment,
    allocate_blocks,
    block_captions,
    video_frames,
)
from reeltune.common.data import cache, extras, layouts, prompts
from reeltune.common.data.batch import collate
from reeltune.common.data.media import latents
from reeltune.common.data.media.probe import probe_path
from reeltune.common.data.prompts import Prompt
from reeltune.common.data.rows import PICTURE_SUFFIXES, MediaInfo, Unusable
from reeltune.common.data.samples import Bucket, Finding, ProbedRow, Sample, cut_groups, evenly_spaced
from reeltune.common.data.store import EncodeJob, Segment, Size, Store, joined_key, temporary_store
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Encoder, Spec

# A sample's key hashes how these two print, and the keys order the data. Stored runs depend on these spellings.
_HashedSegment = namedtuple("Take", "shot start frames blocks")  # type: ignore[name-match]
_HashedBucket = namedtuple("Bucket", "frames height width media")  # type: ignore[name-match]


@dataclass(frozen=True, kw_only=True)
class MultiShotSample(Sample):
    """A window of a scene. Its `row` and `media` are the first shot's, and `start` counts through all the shots."""

    shots: tuple[ProbedRow, ...]
    """The scene's usable shots."""
    files: tuple[MediaInfo, ...]
    """Their videos or latents. Empty for prompts alone."""
    segments: tuple[ShotSegment, ...]
    """The parts of the shots that the window is joined from."""
    cutter: SceneCutter

    @functools.cached_property
    def name(self) -> str:
        first = self.segments[0]
        return self.shots[first.shot].name + (f" from frame {first.start}" if first.start else "")

    @functools.cached_property
    def blocks(self) -> int:
        """How many blocks it fills."""
        return sum(segment.blocks for segment in self.segments)

    @property
    def rows(self) -> tuple[ProbedRow, ...]:
        return self.shots

    @property
    def extra(self) -> dict[str, extras.Value]:
        """The extra columns of the shot in which the window begins."""
        return self.shots[self.segments[0].shot].extra

    @property
    def job(self) -> EncodeJob:
        return EncodeJob.joined(_file_segments(self.files, self.segments), self.bucket.height, self.bucket.width)

    def precomputed(self) -> np.ndarray:
        stored = {segment.shot: latents.load(self.files[segment.shot].media) for segment in self.segments}
        return np.concatenate([stored[s.shot][:, s.start : s.start + s.frames] for s in self.segments], 1)

    def random_window(self, draw: float) -> "MultiShotSample":
        """Another window of the scene, chosen by a number in [0, 1), to be encoded on the fly."""
        return replace(self, segments=self.cutter.random_window(draw), cache_key=None)


def _file_segments(files: Sequence[MediaInfo], segments: Sequence[ShotSegment]) -> list[Segment]:
    return [Segment(files[segment.shot], segment.start, segment.frames) for segment in segments]


def cut_scenes(
    rows: Sequence[ProbedRow], cfg: ShotConfig, encoder: Encoder, prompts_only: bool, heartbeat: Callable[[], None]
) -> tuple[list[MultiShotSample], list[Finding]]:
    """The samples of all scenes, in an order that does not depend on where the files lie."""
    scenes = (tuple(shots) for _, shots in itertools.groupby(rows, lambda row: (row.scene or row.number, row.held_out)))
    samples, findings = cut_groups(scenes, lambda shots: _cut_scene(shots, cfg, encoder, prompts_only), heartbeat)
    return sorted(samples, key=lambda sample: (sample.key, sample.extra_digest)), findings


def _cut_scene(
    shots: tuple[ProbedRow, ...], cfg: ShotConfig, encoder: Encoder, prompts_only: bool
) -> tuple[list[MultiShotSample], list[Finding]]:
    spec = encoder.spec
    sizes, bucket = cfg.sizes(spec), Bucket(*cfg.clip_size(spec))
    column, *others = {None if prompts_only else next(iter(row.media), None) for row in shots}
    if others:
        raise Unusable("the shots of its scene are not all videos, or all latents", "Store them alike.")
    files = tuple(row.media[column] for row in shots) if column else ()
    cutter = _scene_cutter(cfg, spec, column, files)

    def window(segments: tuple[ShotSegment, ...]) -> MultiShotSample:
        hashed = tuple(_HashedSegment(*segment) for segment in segments), _HashedBucket(*bucket)
        cache_key = None
        if column == "video":
            cache_key = joined_key(encoder, _file_segments(files, segments), bucket.height, bucket.width)
        return MultiShotSample(
            row=shots[0],
            bucket=bucket,
            media={column: files[0]} if column else {},
            key=cache.key([file.digest for file in files], [row.captions for row in shots], *hashed),
            start=sum(cutter.lengths[: segments[0].shot]) + segments[0].start,
            cache_key=cache_key,
            held_out=shots[0].held_out,
            shots=shots,
            files=files,
            segments=segments,
            cutter=cutter,
        )

    if column is None:
        counts = allocate_blocks([row.blocks for row in shots], len(sizes))
        return [window(tuple(ShotSegment(shot, 0, 0, count) for shot, count in enumerate(counts) if count))], []
    windows = cutter.windows()
    if (blocks := sum(segment.blocks for segment in windows[0])) < cfg.min_blocks:
        raise Unusable(
            f"it fills {blocks} blocks, and --min-blocks is {cfg.min_blocks}",
            f"A block takes {cutter.block_lengths[-1]} of its frames; use longer shots.",
        )
    # A later window of latents would not begin with a first frame, which the VAE encodes unlike the rest.
    samples = [window(segments) for segments in (windows if column == "video" else windows[:1])]
    return samples, _findings(samples, spec, len(sizes), cfg.encode_on_the_fly and column == "video")


def _scene_cutter(cfg: ShotConfig, spec: Spec, column: str | None, files: Sequence[MediaInfo]) -> SceneCutter:
    sizes = cfg.sizes(spec)
    if column == "video":
        block_lengths = [video_frames(sizes[0], spec), *(spec.temporal_scale * size for size in sizes[1:])]
        lengths = [file.info.frames_at(spec.fps) for file in files]
        return SceneCutter(lengths, block_lengths, cfg.max_blocks_per_shot, skip=spec.fps)
    channels, _, height, width = spec.latent_shape(*cfg.clip_size(spec))
    for file in files:
        if (file.info[0], *file.info[2:]) != (channels, height, width):
            raise Unusable(
                f"its latents have shape {list(file.info)}, not [{channels}, frames, {height}, {width}]",
                "Encode them with this model's VAE at --height and --width.",
            )
    one_second = -(-spec.fps // spec.temporal_scale)
    return SceneCutter([file.info[1] for file in files], sizes, cfg.max_blocks_per_shot, skip=one_second)


def _findings(samples: list[MultiShotSample], spec: Spec, blocks: int, on_the_fly: bool) -> list[Finding]:
    """What the report says about each shot of a scene."""
    first, findings = samples[0], []
    padded = first.blocks < blocks
    for shot, (row, file, length) in enumerate(zip(first.shots, first.files, first.cutter.lengths, strict=True)):
        used = sum(segment.frames for sample in samples for segment in sample.segments if segment.shot == shot)
        notes = []
        if shot > 0 and used > 0:
            notes.append("joined to the shots before it; its samples are counted with the scene's first")
        if shot == 0 and padded:
            notes.append(f"padded from {first.blocks} to {blocks} blocks")
        if shot == 0 and len(samples) > 1 and not on_the_fly:
            notes.append(f"cut into {len(samples)} windows")
        if used < length and (padded or not on_the_fly):
            notes.append(f"{used} of its {length} frames are used")
        if first.cache_key:
            notes += file.info.changes(first.bucket.height, first.bucket.width, spec.fps)
        findings.append(Finding(row.number, notes))
    return findings


@dataclass(frozen=True)
class MultiShotPrompt:
    """A causal model's prompt before it is encoded: a caption for each shot, and perhaps a start image."""

    shots: tuple[str, ...]
    durations: tuple[int | None, ...]
    """Each shot's length in blocks, where it is set."""
    size: Size
    start: MediaInfo | MultiShotSample | None = None
    """A start image, or a training sample whose first latent frame serves as one."""
    steps: int | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    """Its extra columns: raw cells, until `choose_prompts` has checked them against the data."""
    origin: str = ""
    """Its file and row, for messages."""

    @property
    def caption(self) -> str:
        """The first shot's caption."""
        return self.shots[0]

    @property
    def job(self) -> EncodeJob:
        """The pixels of its start image."""
        if isinstance(self.start, MultiShotSample):
            return self.start.job
        return EncodeJob.joined([Segment(self.start, 0, 1)] if self.start else [], *self.size[1:])

    def cache_key(self, encoder: Encoder) -> str | None:
        """Where the result of `job` is cached. None if there are no pixels to encode."""
        if isinstance(self.start, MultiShotSample):
            return self.start.cache_key
        return joined_key(encoder, [Segment(self.start, 0, 1)], *self.size[1:]) if self.start else None

    def captions(self, sizes: Sequence[int], prefix: str) -> tuple[list[str], frozenset[int]]:
        """The caption of each block, and the blocks that follow a cut."""
        shots = list(zip(self.shots, allocate_blocks(self.durations, len(sizes)), strict=True))
        return block_captions(shots, len(sizes), prefix)

    def load(
        self, store: Store, negative_prompt: str, blocks: Blocks, prefix: str, first_frame: Tensor | None = None
    ) -> Prompt[BlockConditioning]:
        """The encoded prompt, from a store that holds its parts. Pass `first_frame` if `start` is a sample."""
        spec = store.encoder.spec
        sizes = blocks.covering(self.size[0], spec)
        captions, cuts = self.captions(sizes, prefix)
        if first_frame is None and (key := self.cache_key(store.encoder)):
            first_frame = store.cache.load(key)["latents"][None]
        conditioning = make_conditioning(sizes, [captions], lambda caption: store.text(caption)["text"])
        return Prompt(
            caption="\n".join(captions[block].removeprefix(prefix) for block in sorted({0, *cuts})),
            conditioning=replace(conditioning, cuts=cuts, first_frame=first_frame),
            negative=collate([{"text": store.text(negative_prompt)["text"]}]),
            latent_shape=spec.latent_shape(video_frames(sum(sizes), spec), *self.size[1:]),
            steps=self.steps,
            extra=extras.collate([self.extra]),
        )


def encode_multishot_prompt(
    prompt: MultiShotPrompt, blocks: Blocks, prefix: str, negative_prompt: str, encoder: Encoder, device: torch.device
) -> Prompt[BlockConditioning]:
    """Encode a multi-shot prompt outside a run."""
    return encode_multishot_prompts([prompt], blocks, prefix, negative_prompt, encoder, device)[0]


def encode_multishot_prompts(
    given: Sequence[MultiShotPrompt],
    blocks: Blocks,
    prefix: str,
    negative_prompt: str,
    encoder: Encoder,
    device: torch.device,
) -> list[Prompt[BlockConditioning]]:
    """Encode multi-shot prompts outside a run. The text encoder and the VAE are loaded once for them all."""
    captions = [text for one in given for text in one.captions(blocks.covering(one.size[0], encoder.spec), prefix)[0]]
    jobs = {key: prompt.job for prompt in given if (key := prompt.cache_key(encoder))}
    with temporary_store(encoder, device, [*captions, negative_prompt], jobs, "the start image") as store:
        return [prompt.load(store, negative_prompt, blocks, prefix) for prompt in given]


def choose_prompts(
    given: list[MultiShotPrompt], pool: list[MultiShotSample], size: Size, start_images: bool
) -> list[MultiShotPrompt]:
    """The given prompts, with the start images and extra columns that they lack from `pool`; or else some scenes."""
    if not given:
        return [_from_sample(sample, size, start_images) for sample in evenly_spaced(pool, prompts.DEFAULT_COUNT)]
    chosen = []
    for prompt, sample in zip(given, itertools.cycle(pool), strict=False):
        start = prompt.start
        if start_images and start is None:
            if prompt.size[1:] != size[1:]:
                raise UserError(f"The prompt {prompt.caption[:50]!r} has a size of its own. Give it an image too.")
            start = sample
            prompts.say_filled_in(prompt.caption, ["image"], sample)
        extra = prompts.complete_extras(prompt.extra, sample, prompt.caption, prompt.origin)
        chosen.append(replace(prompt, start=start, extra=extra))
    return chosen


def _from_sample(sample: MultiShotSample, size: Size, start_image: bool) -> MultiShotPrompt:
    shots = tuple(sample.shots[segment.shot].captions[0] for segment in sample.segments)
    return MultiShotPrompt(shots, (None,) * len(shots), size, sample if start_image else None, extra=sample.extra)


def read_prompts(
    path: Path, store: Store, size: Size, start_images: bool, extra_columns: Sequence[str] = ()
) -> list[MultiShotPrompt]:
    """Read --prompts: a file as in the other recipes, a folder with `prompts/` and `images/`, or a folder of scenes."""
    if not path.is_dir():
        media_columns = ["image"] if start_images or store.encoder.spec.needs_image else []
        return [
            MultiShotPrompt((p.caption,), (None,), p.size, p.media.get("image"), p.steps, p.extra, p.origin)
            for p in prompts.read_file(path, store, size, media_columns, extra_columns)
        ]
    if any(path.glob("prompts/*.txt")):
        return _read_image_prompts(path, store.encoder.spec, size, start_images)
    return _read_scene_prompts(path, store, size)


def _read_image_prompts(folder: Path, spec: Spec, size: Size, start_images: bool) -> list[MultiShotPrompt]:
    """LongLive's `prompts/x.txt`, with one shot a line, and `images/x.png`."""
    pictures = {path.stem: path for path in folder.glob("images/*") if path.suffix.lower() in PICTURE_SUFFIXES}
    if pictures and not start_images:
        raise UserError(f"--prompts {folder} has start images. Add --start-image, or move its images folder away.")
    found = []
    for file in sorted(folder.glob("prompts/*.txt")):
        if not (shots := tuple(filter(None, layouts.read_lines(file)))):
            raise UserError(f"{file} is empty. Write one shot a line, or remove it.")
        start = probe_path(pictures[file.stem], spec.fps) if file.stem in pictures else None
        found.append(MultiShotPrompt(shots, (None,) * len(shots), size, start))
    return found


def _read_scene_prompts(folder: Path, store: Store, size: Size) -> list[MultiShotPrompt]:
    """The captions of a folder in any layout of --data, such as LongLive's `caption/<scene>/<n>.json`."""
    rows = layouts.read_source(str(folder), layouts.ReadOptions(), store.cache.folder)
    if not rows:
        raise UserError(f"--prompts {folder} has no prompts. Put caption/<scene>/<n>.json or prompts/<name>.txt in it.")
    for row in rows:
        if row.error or not row.captions:
            raise UserError(f"--prompts {folder}: {row.name}: {row.error or 'it has no caption. Write one.'}")
    scenes = [list(shots) for _, shots in itertools.groupby(rows, lambda row: row.scene or id(row))]
    return [
        MultiShotPrompt(tuple(row.captions[0] for row in shots), tuple(row.blocks for row in shots), size)
        for shots in scenes
    ]
