"""Scenes as training samples of a fixed number of blocks. A plain clip is a scene of one shot."""

import functools
import itertools
from collections import namedtuple
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from reeltune.common.causal.shots import Cutter, ShotConfig, ShotSegment, share_out, video_frames
from reeltune.common.data import cache
from reeltune.common.data.jobs import Footage
from reeltune.common.data.media import latents
from reeltune.common.data.rows import MediaInfo, Row, Unusable, rejecting
from reeltune.common.data.samples import Bucket, Sample
from reeltune.common.models.spec import Encoder, Spec

# A sample's key hashes how these two print, and the keys order the data. Stored runs depend on these spellings.
_HashedSegment = namedtuple("Take", "shot start frames blocks")  # type: ignore[name-match]
_HashedBucket = namedtuple("Bucket", "frames height width media")  # type: ignore[name-match]


@dataclass(frozen=True, kw_only=True)
class MultiShotSample(Sample):
    """A window of a scene. Its `row` and `media` are the first shot's, and `start` counts through all the shots."""

    shots: tuple[Row, ...]
    """The scene's usable shots."""
    seen: tuple[MediaInfo, ...]
    """Their videos or latents. Empty for prompts alone."""
    takes: tuple[ShotSegment, ...]
    cutter: Cutter

    @functools.cached_property
    def name(self) -> str:
        take = self.takes[0]
        return self.shots[take.shot].name + (f" from frame {take.start}" if take.start else "")

    @functools.cached_property
    def blocks(self) -> int:
        return sum(take.blocks for take in self.takes)

    @property
    def rows(self) -> tuple[Row, ...]:
        return self.shots

    @property
    def job(self) -> Footage:
        return Footage(tuple((self.seen[t.shot], t.start, t.frames) for t in self.takes), *self.bucket.size[1:])

    def precomputed(self) -> np.ndarray:
        stored = {take.shot: latents.load(self.seen[take.shot].media) for take in self.takes}
        return np.concatenate([stored[t.shot][:, t.start : t.start + t.frames] for t in self.takes], 1)

    def anywhere(self, draw: float) -> "MultiShotSample":
        """Another window of the scene, to be encoded on the fly."""
        return replace(self, takes=self.cutter.anywhere(draw), entry=None)


def cut(cfg: ShotConfig, encoder: Encoder, rows: Sequence[Row], prompts_only: bool) -> list[MultiShotSample]:
    """The samples of all scenes, in an order that does not depend on where the files lie."""
    reels: list[MultiShotSample] = []
    for _, scene in itertools.groupby(rows, lambda row: (row.scene or id(row), row.held_out)):
        if shots := tuple(row for row in scene if not row.fault):
            with rejecting(*shots):
                reels += _scene(cfg, encoder, shots, prompts_only)
    return sorted(reels, key=lambda reel: reel.key)


def _scene(cfg: ShotConfig, encoder: Encoder, shots: tuple[Row, ...], prompts_only: bool) -> list[MultiShotSample]:
    spec = encoder.spec
    sizes, bucket = cfg.sizes(spec), Bucket(*cfg.clip_size(spec))
    column, *others = {None if prompts_only else next(iter(row.media), None) for row in shots}
    if others:
        raise Unusable("the shots of its scene are not all videos, or all latents", "Store them alike.")
    seen = tuple(row.seen[column] for row in shots) if column else ()
    cutter = _cutter(cfg, spec, column, seen)

    def window(takes: tuple[ShotSegment, ...]) -> MultiShotSample:
        layout = tuple(_HashedSegment(*take) for take in takes), _HashedBucket(*bucket)
        key = cache.key([shot.digest for shot in seen], [row.captions for row in shots], *layout)
        media, start = {column: seen[0]} if column else {}, sum(cutter.lengths[: takes[0].shot]) + takes[0].start
        reel = MultiShotSample(shots[0], bucket, media, key, start, shots=shots, seen=seen, takes=takes, cutter=cutter)
        return replace(reel, entry=reel.job.key(encoder)) if column == "video" else reel

    if column is None:
        counts = share_out([row.blocks for row in shots], len(sizes))
        return [window(tuple(ShotSegment(shot, 0, 0, count) for shot, count in enumerate(counts) if count))]
    windows = cutter.windows()
    if (blocks := sum(take.blocks for take in windows[0])) < cfg.min_blocks:
        raise Unusable(
            f"it fills {blocks} blocks, and --min-blocks is {cfg.min_blocks}",
            f"A block takes {cutter.needs[-1]} of its frames; use longer shots.",
        )
    # A later window of latents would not begin with a first frame, which the VAE encodes unlike the rest.
    reels = list(map(window, windows if column == "video" else windows[:1]))
    _note(reels, spec, len(sizes), cfg.encode_on_the_fly and column == "video")
    return reels


def _cutter(cfg: ShotConfig, spec: Spec, column: str | None, seen: Sequence[MediaInfo]) -> Cutter:
    sizes = cfg.sizes(spec)
    if column == "video":
        needs = [video_frames(sizes[0], spec), *(spec.temporal_scale * size for size in sizes[1:])]
        return Cutter([shot.info.frames_at(spec.fps) for shot in seen], needs, cfg.max_blocks_per_shot, spec.fps)
    channels, _, *area = spec.latent_shape(*cfg.clip_size(spec))
    if odd := next((shot.info for shot in seen if [shot.info[0], *shot.info[2:]] != [channels, *area]), None):
        raise Unusable(
            f"its latents have shape {list(odd)}, not [{channels}, frames, {area[0]}, {area[1]}]",
            "Encode them with this model's VAE at --height and --width.",
        )
    second = -(-spec.fps // spec.temporal_scale)
    return Cutter([shot.info[1] for shot in seen], sizes, cfg.max_blocks_per_shot, second)


def _note(reels: list[MultiShotSample], spec: Spec, blocks: int, anywhere: bool) -> None:
    first = reels[0]
    for shot, (row, seen, length) in enumerate(zip(first.shots, first.seen, first.cutter.lengths, strict=True)):
        used = sum(take.frames for reel in reels for take in reel.takes if take.shot == shot)
        notes = {
            "joined to the shots before it; its samples are counted with the scene's first": shot > 0 and used > 0,
            f"padded from {first.blocks} to {blocks} blocks": shot == 0 and first.blocks < blocks,
            f"cut into {len(reels)} windows": shot == 0 and len(reels) > 1 and not anywhere,
            f"{used} of its {length} frames are used": used < length and (first.blocks < blocks or not anywhere),
        }
        row.notes += [note for note, applies in notes.items() if applies]
        if first.entry:
            row.notes += seen.info.changes(first.bucket.height, first.bucket.width, spec.fps)
