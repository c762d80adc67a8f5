"""Which windows of a clip are trained on, and at what size."""

import functools
import math
from collections.abc import Callable, Sequence

from reeltune.common.data import cache
from reeltune.common.data.jobs import Excerpt, Size, is_still
from reeltune.common.data.rows import LATENT_COLUMNS, MediaInfo, Row, Unusable, rejecting
from reeltune.common.data.samples import Bucket, Sample
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Encoder

_RATIOS = (1, 4 / 3, 3 / 2, 16 / 9, 2.4)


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


def cut(
    rows: Sequence[Row], encoder: Encoder, size: Size, buckets: bool, heartbeat: Callable[[], None]
) -> list[Sample]:
    """The samples of all rows, in the same order in every layout."""
    samples = []
    for row in rows:
        with rejecting(row):
            samples += [] if row.fault else _samples(row, encoder, size, buckets)
        heartbeat()
    if len({bool(sample.media) for sample in samples}) > 1:
        raise UserError("Some sources have clips and some only prompts. Give one kind.")
    return sorted(samples, key=lambda s: (s.row.captions, s.content, s.start, s.key))


def _samples(row: Row, encoder: Encoder, size: Size, buckets: bool) -> list[Sample]:
    """Notes on the row what is changed."""
    spec, seen = encoder.spec, row.seen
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
    notes += info.changes(height, width, spec.fps, hint="" if buckets else " (--buckets keeps the aspect ratio)")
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
    keys = {start: Excerpt(seen, bucket.size, start).key(encoder) for start in starts}
    return [Sample(row, bucket, seen, key, start, entry=key) for start, key in keys.items()]


def _precomputed(row: Row, column: str, seen: MediaInfo, encoder: Encoder) -> Sample:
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
