"""Scenes as training samples of a fixed number of blocks. A plain clip is a scene of one shot."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from reeltune.common.data import cache, preparation, report, video
from reeltune.common.data.buckets import Bucket, Sample
from reeltune.common.data.rows import Row, Unusable
from reeltune.common.data.shots import Cutter, ShotConfig, Take, share_out, video_frames
from reeltune.common.data.survey import Seen
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Encoder, Spec, Tensors


class Footage(NamedTuple):
    """Stretches of video, joined end to end and encoded as one clip."""

    pieces: tuple[tuple[Seen, int, int], ...]
    """Each file, with the first frame and the number of frames."""
    height: int
    width: int

    def key(self, encoder: Encoder) -> str:
        pieces = [(seen.digest, start, frames) for seen, start, frames in self.pieces]
        return cache.key("footage", encoder.video_identity, encoder.spec.fps, pieces, self.height, self.width)

    def read(self, fps: float, wanted: range | None = None) -> Tensors:
        """The frames `wanted` of the joined clip, or all of them."""
        parts, at = [], 0
        for seen, start, frames in self.pieces:
            first, stop = (max(0, wanted.start - at), min(frames, wanted.stop - at)) if wanted else (0, frames)
            if first < stop:
                size = stop - first, self.height, self.width
                parts.append(video.read(seen.media, seen.info, size, fps, start + first))
            at += frames
        return {"video": torch.from_numpy(np.concatenate(parts))}


@dataclass(frozen=True)
class Reel:
    """One sample."""

    rows: tuple[Row, ...]
    """The scene's usable shots."""
    column: str | None
    """What the shots are: `video`, `latents` or `raw_latents`. None for prompts alone."""
    seen: tuple[Seen, ...]
    takes: tuple[Take, ...]
    cutter: Cutter | None
    bucket: Bucket

    @property
    def name(self) -> str:
        take = self.takes[0]
        return self.rows[take.shot].name + (f" from frame {take.start}" if take.start else "")

    @property
    def blocks(self) -> int:
        return sum(take.blocks for take in self.takes)

    @property
    def footage(self) -> Footage:
        return Footage(tuple((self.seen[t.shot], t.start, t.frames) for t in self.takes), *self.bucket.size[1:])

    def as_sample(self) -> Sample:
        """For the report, the fingerprint and the choice of held-out scenes."""
        key = cache.key([s.digest for s in self.seen], [row.captions for row in self.rows], self.takes, self.bucket)
        return Sample(self.rows[0], self.bucket, {self.column: self.seen[0]} if self.column else {}, key)


def cut(cfg: ShotConfig, spec: Spec, surveyed: Sequence[tuple[Row, dict[str, Seen]]], prompts_only: bool) -> list[Reel]:
    """The samples of all scenes, in an order that does not depend on where the files lie."""
    reels: list[Reel] = []
    for _, scene in itertools.groupby(surveyed, lambda item: item[0].scene or id(item[0])):
        shots = [(row, {} if prompts_only else seen) for row, seen in scene if not row.fault]
        try:
            reels += _scene(cfg, spec, shots) if shots else []
        except Unusable as fault:
            for row, _ in shots:
                row.fault = fault.with_traceback(None)
    keyed = sorted(((reel.as_sample(), reel) for reel in reels), key=lambda pair: pair[0].key)
    preparation.hold_out([sample for sample, _ in keyed], cfg.holdout)
    for reel in reels:
        for row in reel.rows:
            row.held_out = reel.rows[0].held_out
    return [reel for _, reel in keyed]


def write_report(cfg: ShotConfig, rows: Sequence[Row], reels: Sequence[Reel]) -> None:
    report.write(cfg.output, rows, [reel.as_sample() for reel in reels])


def check_left(cfg: ShotConfig, rows: Sequence[Row], reels: Sequence[Reel]) -> None:
    for flag, held_out in [("--data", False)] + [("--val-data", True)] * bool(cfg.val_data):
        if not any(reel.rows[0].held_out == held_out for reel in reels):
            first = next((f" {row.name}: {row.fault}" for row in rows if row.fault and row.held_out == held_out), "")
            raise UserError(f"No clip of {flag} is usable.{first}")


def _scene(cfg: ShotConfig, spec: Spec, shots: list[tuple[Row, dict[str, Seen]]]) -> list[Reel]:
    sizes, bucket, rows = cfg.sizes(spec), Bucket(*cfg.clip_size(spec)), tuple(row for row, _ in shots)
    columns = {next(iter(seen), None) for _, seen in shots}
    if len(columns) > 1:
        raise Unusable("the shots of its scene are not all videos, or all latents", "Store them alike.")
    if (column := columns.pop()) is None:
        counts = share_out([row.blocks for row in rows], len(sizes))
        return [Reel(rows, None, (), tuple(Take(n, 0, 0, c) for n, c in enumerate(counts) if c), None, bucket)]

    seen = tuple(media[column] for _, media in shots)
    if column == "video":
        needs = [video_frames(sizes[0], spec), *(spec.temporal_scale * size for size in sizes[1:])]
        cutter = Cutter([shot.info.frames_at(spec.fps) for shot in seen], needs, cfg.max_blocks_per_shot, spec.fps)
    else:
        channels, _, *area = spec.latent_shape(*bucket.size)
        if odd := next((shot.info for shot in seen if [shot.info[0], *shot.info[2:]] != [channels, *area]), None):
            raise Unusable(
                f"its latents have shape {list(odd)}, not [{channels}, frames, {area[0]}, {area[1]}]",
                "Encode them with this model's VAE at --height and --width.",
            )
        second = -(-spec.fps // spec.temporal_scale)
        cutter = Cutter([shot.info[1] for shot in seen], sizes, cfg.max_blocks_per_shot, second)
    # A later window of latents would not begin with a first frame, which the VAE encodes unlike the rest.
    reels = [
        Reel(rows, column, seen, takes, cutter, bucket)
        for takes in cutter.windows()[: None if column == "video" else 1]
    ]
    if reels[0].blocks < cfg.min_blocks:
        raise Unusable(
            f"it fills {reels[0].blocks} blocks, and --min-blocks is {cfg.min_blocks}",
            f"A block takes {cutter.needs[-1]} of its frames; use longer shots.",
        )
    _note(reels, spec, len(sizes), cfg.encode_on_the_fly and column == "video")
    return reels


def _note(reels: list[Reel], spec: Spec, blocks: int, anywhere: bool) -> None:
    first = reels[0]
    assert first.cutter is not None
    for shot, (row, seen, length) in enumerate(zip(first.rows, first.seen, first.cutter.lengths, strict=True)):
        used = sum(take.frames for reel in reels for take in reel.takes if take.shot == shot)
        notes = {
            "joined to the shots before it; its samples are counted with the scene's first": shot > 0 and used > 0,
            f"padded from {first.blocks} to {blocks} blocks": shot == 0 and first.blocks < blocks,
            f"cut into {len(reels)} windows": shot == 0 and len(reels) > 1 and not anywhere,
            f"{used} of its {length} frames are used": used < length and (first.blocks < blocks or not anywhere),
        }
        if first.column == "video":
            info, (_, height, width) = seen.info, first.bucket.size
            resized = f"scaled and cropped from {info.height}x{info.width} to {height}x{width}"
            notes |= {info.remarks: bool(info.remarks), resized: (info.height, info.width) != (height, width)}
            notes[f"resampled to {spec.fps} fps, at the same speed"] = 1 < info.stored_frames != length
        row.notes += [note for note, applies in notes.items() if applies]
