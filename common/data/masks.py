"""Loss masks: a row's grey picture or video, cut and cropped as its clip is, and averaged down to the latent grid."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.common.data import cache
from reeltune.common.data.media import hashing, video
from reeltune.common.data.rows import MediaInfo, Unusable, errors_about
from reeltune.common.models.spec import Spec


class Mask(NamedTuple):
    """The part of a mask that goes with one sample. A still has one frame, whatever the sample's length."""

    file: MediaInfo
    size: tuple[int, int, int]
    start: float
    fps: float
    """The rate at which it is read, so that its frames keep step with the clip's."""
    cache_key: str
    """Where its `weights` are cached."""

    def decode(self, size: tuple[int, int, int] | None = None) -> np.ndarray:
        """uint8 [frames, height, width]: the brightest channel, with black behind what is transparent."""
        media, _, info = self.file
        with errors_about("its mask"):
            levels = video.read(media, info, size or self.size, self.fps, self.start, 0).max(-1)
            hashing.check_unchanged(self.file)
        return levels

    def weights(self, spec: Spec) -> Tensor:
        """fp32 [1, latent frames, height, width] in 0 to 1: the mean over the pixels that each latent stands for."""
        levels = self.decode()
        if not levels.any():
            raise Unusable("its mask is all black, so nothing would be learnt", "Paint white what is to be learnt.")
        pooled = torch.cat([F.avg_pool2d(torch.from_numpy(frame)[None] / 255, spec.spatial_scale) for frame in levels])
        later = pooled[1:].unflatten(0, (len(pooled) // spec.temporal_scale, spec.temporal_scale)).mean(1)
        return torch.cat([pooled[:1], later])[None]  # the first frame has a latent frame of its own


def cut(mask: MediaInfo, clip: video.VideoInfo, size: tuple[int, int, int], start: float, spec: Spec) -> Mask:
    """The mask of the window of `clip` from frame `start`. A mask that does not fit its clip is an error."""
    info, fps = mask.info, float(spec.fps)
    if abs(math.log(info.height * clip.width / (info.width * clip.height))) > 0.01 + 1 / min(info.height, info.width):
        raise Unusable(
            f"its mask is {info.width}x{info.height}, which is not the shape of its {clip.width}x{clip.height} frames",
            "Draw the mask on a frame of the clip, as a player shows it.",
        )
    if info.stored_frames == 1:
        size, start = (1, *size[1:]), 0
    elif info.stored_frames == clip.stored_frames:  # segmentation tools write a frame for each frame, at any rate
        fps *= clip.seconds / info.seconds
        start += clip.tolerance * spec.fps - info.tolerance * fps  # so that both round to the same frames
    elif info.frames_at(fps) + 1 < start + size[0]:
        raise Unusable(
            f"its mask has {info.stored_frames} frames in {info.seconds:.1f} s, "
            f"but it has {clip.stored_frames} in {clip.seconds:.1f} s",
            "Give the mask the clip's length or its number of frames, or use one picture.",
        )
    key = cache.key("mask", mask.digest, size, start, fps, spec.spatial_scale, spec.temporal_scale)
    return Mask(mask, size, start, fps, key)
