"""Which windows of a clip are trained on, and at what size."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reeltune.common.data import cache
from reeltune.common.data.rows import Row, Unusable
from reeltune.common.data.survey import LATENT_COLUMNS, Seen
from reeltune.common.models.spec import Encoder

Size = tuple[int, int, int]
"""Frames, height, width."""

_RATIOS = (1, 4 / 3, 3 / 2, 16 / 9, 2.4)


class Bucket(NamedTuple):
    """Samples can share a batch if they agree in all of this."""

    frames: int
    height: int
    width: int
    media: tuple[str, ...] = ()

    @property
    def size(self) -> Size:
        return self.frames, self.height, self.width

    def __str__(self) -> str:
        return f"{self.frames}x{self.height}x{self.width}" + "".join(f" + {name}" for name in self.media)


@dataclass(frozen=True, slots=True)
class Sample:
    row: Row
    bucket: Bucket
    media: dict[str, Seen]
    key: str
    """A hash of all that decides its latents."""
    start: int = 0
    """The window's first frame, at the model's frame rate."""

    @property
    def name(self) -> str:
        return f"{self.row.name} from frame {self.start}" if self.start else self.row.name

    @property
    def content(self) -> str:
        """Equal for the windows and the copies of one clip."""
        return next(iter(self.media.values())).digest if self.media else cache.key(self.row.captions)


def is_still(column: str) -> bool:
    return column.endswith("image")


@functools.cache
def shapes(height: int, width: int, multiple: int) -> list[tuple[int, int]]:
    """The size asked for, the same upright, and usual aspect ratios with at most as many pixels."""
    found, cells = [(height, width), (width, height)], height * width // multiple**2
    for ratio in _RATIOS:
        ideal = math.sqrt(cells / ratio)
        options = [
            (short, min(cells // short, round(short * ratio)))
            for short in {max(1, math.floor(ideal)), max(1, min(cells, math.ceil(ideal)))}
        ]
        short, long = min(options, key=lambda o: 2 * abs(math.log(o[1] / o[0] / ratio)) - math.log(o[0] * o[1]))
        if all(abs(math.log(long / short * h / w)) > 0.06 for h, w in found):
            found += [(short * multiple, long * multiple), (long * multiple, short * multiple)]
    return list(dict.fromkeys(found))


@functools.lru_cache(4096)
def _nearest(height: int, width: int, budget: tuple[int, int], multiple: int) -> tuple[int, int]:
    return min(shapes(*budget, multiple), key=lambda shape: abs(math.log(shape[1] / shape[0] * height / width)))


def windows(available: int, frames: int) -> list[int]:
    """Back to back; a rest of half a window or more gets one that ends with the clip."""
    starts = list(range(0, available - frames + 1, frames))
    return [*starts, available - frames] if 2 * (available % frames) >= frames else starts


def cut(row: Row, seen: dict[str, Seen], encoder: Encoder, size: Size, buckets: bool) -> list[Sample]:
    """The row's samples. Notes on the row what that changes."""
    spec = encoder.spec
    if "video" not in seen and (spec.needs_image or encoder.required_media):
        raise Unusable("this model is conditioned on pixels, which the row does not have", "Give the clips themselves.")
    if not seen:
        return [Sample(row, Bucket(*size), seen, cache.key(size))]
    if column := next((name for name in LATENT_COLUMNS if name in seen), None):
        return [_precomputed(row, column, seen[column], encoder)]
    for name in encoder.required_media:
        if name not in seen:
            raise Unusable(f"it has no {name}", f"Add a {name} column, or a file such as clip.{name}.mp4 beside it.")

    info, (frames, height, width) = seen["video"].info, size
    seen = {"video": seen["video"]} | dict(sorted(seen.items()))
    whole = info.frames_at(spec.fps)
    available = min(item.info.frames_at(spec.fps) for name, item in seen.items() if not is_still(name))
    frames = min(frames, available - (available - 1) % spec.temporal_scale)
    if buckets:
        height, width = _nearest(info.height, info.width, (height, width), spec.size_multiple)
    starts = windows(available, frames) if buckets and frames == size[0] else [0]

    notes = row.notes
    if info.remarks:
        notes.append(info.remarks)
    if (info.height, info.width) != (height, width):
        scale = max(height / info.height, width / info.width)
        lost = 1 - height * width / (info.height * info.width * scale**2)
        verb = "enlarged" if scale > 1 else "scaled" if scale < 1 else "cut"
        crop = f", cropping {lost:.0%}" if lost >= 0.005 else ""
        hint = " (--buckets keeps the aspect ratio)" if lost > 0.1 and not buckets else ""
        notes.append(f"{verb} from {info.height}x{info.width} to {height}x{width}{crop}{hint}")
    if info.stored_frames > 1 and whole != info.stored_frames:
        notes.append(f"resampled from {info.stored_frames / info.seconds:.4g} to {spec.fps} fps, at the same speed")
    if available < whole:
        notes.append(f"cut to the {available} frames that its other media have")
    if len(starts) > 1:
        notes.append(f"cut into {len(starts)} windows of {frames} frames")
    elif frames < size[0] and info.stored_frames > 1:
        notes.append(f"shorter than --frames {size[0]}, so trained at {frames} of its {available} frames")
    elif available > frames:
        hint = " (--buckets uses all of it)" if not buckets and len(windows(available, frames)) > 1 else ""
        notes.append(f"only the first {frames} of {available} frames are used{hint}")

    bucket = Bucket(frames, height, width, tuple(seen)[1:])
    return [Sample(row, bucket, seen, media_key(encoder, seen, bucket.size, start), start) for start in starts]


def fingerprint(samples: Sequence[Sample]) -> str:
    """Changes when the training samples do, and not when they are moved or stored in another layout."""
    return cache.key([(s.key, s.row.captions, s.row.repeats) for s in samples if not s.row.held_out])


def media_key(encoder: Encoder, seen: dict[str, Seen], size: Size, start: int) -> str:
    digests = sorted((name, item.digest) for name, item in seen.items())
    return cache.key("video", encoder.video_identity, encoder.spec.fps, digests, size, start)


def _precomputed(row: Row, column: str, seen: Seen, encoder: Encoder) -> Sample:
    spec = encoder.spec
    channels, frames, height, width = seen.info
    patch = spec.size_multiple // spec.spatial_scale
    if channels != spec.latent_channels or height % patch or width % patch:
        raise Unusable(
            f"its latents have shape {list(seen.info)}, but this model takes [{spec.latent_channels}, frames, height, "
            f"width] with height and width multiples of {patch}",
            "Encode them with this model's VAE, or give the clips themselves.",
        )
    bucket = Bucket((frames - 1) * spec.temporal_scale + 1, height * spec.spatial_scale, width * spec.spatial_scale)
    return Sample(row, bucket, {column: seen}, cache.key(column, seen.digest, seen.info))
