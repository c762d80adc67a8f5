"""The pixels of one call of the VAE, and the key under which its result is cached."""

from typing import NamedTuple

import numpy as np
import torch

from reeltune.common.data import cache
from reeltune.common.data.media import video
from reeltune.common.data.rows import MediaInfo
from reeltune.common.models.spec import Encoder, Tensors

Size = tuple[int, int, int]
"""Frames, height, width."""


def is_still(column: str) -> bool:
    return column.endswith("image")


class Excerpt(NamedTuple):
    """The same instants of several media: a training window, or without `video` the conditioning of a sample."""

    media: dict[str, MediaInfo]
    size: Size
    start: int = 0

    def key(self, encoder: Encoder) -> str:
        digests = sorted((name, seen.digest) for name, seen in self.media.items())
        return cache.key("video", encoder.video_identity, encoder.spec.fps, digests, self.size, self.start)

    def read(self, fps: float) -> Tensors:
        frames, height, width = self.size
        pixels = {} if "video" in self.media else {"frames": torch.tensor(frames)}
        for column, (media, _, info) in self.media.items():
            size = (1, height, width) if is_still(column) else self.size
            start = 0 if is_still(column) and column != "image" else self.start
            pixels[column] = torch.from_numpy(video.read(media, info, size, fps, start))
        return pixels


class Footage(NamedTuple):
    """Stretches of several videos, joined end to end and encoded as one clip."""

    pieces: tuple[tuple[MediaInfo, int, int], ...]
    """Each file, with the first frame and the number of frames."""
    height: int
    width: int

    @property
    def size(self) -> Size:
        return sum(frames for _, _, frames in self.pieces), self.height, self.width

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


Job = Excerpt | Footage
