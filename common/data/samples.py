"""From probed rows to training samples: aspect-ratio buckets, windows of long clips, and the held-out split."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np

from reeltune.common import console
from reeltune.common.data import cache, extras, masks
from reeltune.common.data.media import audio, latents, video
from reeltune.common.data.rows import AUDIO, LATENT_COLUMNS, MediaInfo, Unusable, as_unusable
from reeltune.common.data.source import Source
from reeltune.common.data.store import EncodeJob, Size, is_still, window_key
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Encoder

_ASPECT_RATIOS = (1, 4 / 3, 3 / 2, 16 / 9, 2.4)
_TRAINING_SAMPLES_EVALUATED = 8


class ProbedRow(NamedTuple):
    """A `Row` whose media have been probed and whose extra columns have been checked."""

    number: int
    """Its position among the rows of all sources."""
    name: str
    captions: tuple[str, ...]
    media: dict[str, MediaInfo]
    extra: dict[str, extras.Value]
    notes: tuple[str, ...]
    error: Unusable | None
    scene: str | None
    blocks: int | None
    source: Source
    """The settings of its --data entry, with the flags' values filled in."""
    held_out: bool
    """Whether it comes from --val-data."""
    mask: MediaInfo | None = None
    """The weights of its loss. It is not among `media`, which decide the latents."""

    @property
    def repeats(self) -> int:
        """How often an epoch visits it."""
        return self.source.repeats

    def caption(self, draw: float) -> str:
        """One of the alternative captions, chosen by a number in [0, 1)."""
        return self.captions[int(draw * len(self.captions))]


class Finding(NamedTuple):
    """What a stage found out about a row, for the report: how it is changed, or why it is rejected."""

    row: int
    notes: Sequence[str] = ()
    error: Unusable | None = None


class Bucket(NamedTuple):
    """The size of a sample and the media columns that it has besides the video. A batch comes from one bucket."""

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
    """One training example: a window of a row's clip, at the size of its bucket."""

    row: ProbedRow
    bucket: Bucket
    media: dict[str, MediaInfo]
    key: str
    """A hash of all that decides its latents."""
    start: int = 0
    """The window's first frame, at the model's frame rate."""
    cache_key: str | None = None
    """Where the result of `job` is cached. None for precomputed latents and for a prompt without a clip."""
    held_out: bool = field(kw_only=True)
    mask: masks.Mask | None = field(default=None, kw_only=True)

    @property
    def name(self) -> str:
        return f"{self.row.name} from frame {self.start}" if self.start else self.row.name

    @property
    def rows(self) -> tuple[ProbedRow, ...]:
        """The rows that it is made from, which are rejected if it fails."""
        return (self.row,)

    @property
    def extra(self) -> dict[str, extras.Value]:
        """Its values of the extra columns."""
        return self.row.extra

    @property
    def extra_digest(self) -> str:
        """A hash of the extra columns of all its rows. Empty if the recipe asked for none."""
        return "".join(extras.digest(row.extra) for row in self.rows) if self.row.extra else ""

    @property
    def content(self) -> str:
        """A hash that is equal for the windows and the copies of one clip."""
        return next(iter(self.media.values())).digest if self.media else cache.key(self.row.captions)

    @property
    def job(self) -> EncodeJob:
        """The pixels to encode."""
        return EncodeJob.window(self.media, self.bucket.size, self.start)

    def precomputed(self) -> np.ndarray:
        """The latents that the user supplied in place of a clip."""
        [file] = self.media.values()
        return latents.load(file.media)


S = TypeVar("S", bound=Sample)
G = TypeVar("G", bound=Sequence[ProbedRow])


def cut_groups(
    groups: Iterable[G], cut: Callable[[G], tuple[list[S], list[Finding]]], heartbeat: Callable[[], None]
) -> tuple[list[S], list[Finding]]:
    """Cut each group of rows, a clip or the shots of a scene, into samples. An error rejects the whole group."""
    samples: list[S] = []
    findings: list[Finding] = []
    for group in groups:
        try:
            group_samples, group_findings = cut(group)
        except (Unusable, OSError) as error:
            findings += [Finding(row.number, error=as_unusable(error)) for row in group]
        else:
            samples += group_samples
            findings += group_findings
        heartbeat()
    return samples, findings


def cut_clip(row: ProbedRow, encoder: Encoder) -> tuple[list[Sample], list[Finding]]:
    """The samples of one row. With its source's `buckets` they keep its shape; with `windows` it may give several."""
    spec, size, buckets, windows = encoder.spec, row.source.size, row.source.buckets, row.source.windows
    media = {column: file for column, file in row.media.items() if column != AUDIO}
    if "video" not in media and (spec.needs_image or encoder.required_media):
        raise Unusable("this model is conditioned on pixels, which the row does not have", "Give the clips themselves.")
    if not media:
        return [Sample(row, Bucket(*size), media, cache.key(size), held_out=row.held_out)], []
    for column in LATENT_COLUMNS:
        if column in media:
            silent = [Finding(row.number, ["no audio loss: it is precomputed latents"])] if spec.audio_rate else []
            return [_precomputed(row, column, encoder)], silent
    for name in encoder.required_media:
        if name not in media:
            raise Unusable(f"it has no {name}", f"Add a {name} column, or a file such as clip.{name}.mp4 beside it.")

    info = media["video"].info
    length = available = info.frames_at(spec.fps)
    if len(media) > 1:
        media = {"video": media["video"]} | dict(sorted(media.items()))
        available = min(file.info.frames_at(spec.fps) for name, file in media.items() if not is_still(name))
    frames, height, width = size
    frames = min(frames, available - (available - 1) % spec.temporal_scale)
    if buckets:
        height, width = _nearest_shape(info.height, info.width, (height, width), spec.size_multiple)
    starts = window_starts(available, frames) if windows and frames == size[0] else [0]

    notes = info.changes(height, width, spec.fps, hint="" if buckets else " (--buckets keeps the aspect ratio)")
    if available < length:
        notes.append(f"cut to the {available} frames that its other media have")
    if len(starts) > 1:
        notes.append(f"cut into {len(starts)} windows of {frames} frames")
    elif frames < size[0] and info.stored_frames > 1:
        notes.append(f"shorter than --frames {size[0]}, so trained at {frames} of its {available} frames")
    elif available > frames:
        could_be_cut = not (buckets or windows) and len(window_starts(available, frames)) > 1
        hint = " (--buckets uses all of it)" if could_be_cut else ""
        notes.append(f"only the first {frames} of {available} frames are used{hint}")

    if AUDIO in row.media:
        track, audio_notes = audio.for_clip(row.media, frames, spec.audio_rate)
        media, notes = media | track, notes + audio_notes

    bucket = Bucket(frames, height, width, tuple(media)[1:])
    samples = []
    for start in starts:
        key = window_key(encoder, media, bucket.size, start)
        mask = row.mask and masks.cut(row.mask, info, bucket.size, start, spec)
        samples.append(Sample(row, bucket, media, key, start, cache_key=key, held_out=row.held_out, mask=mask))
    return samples, [Finding(row.number, notes)] if notes else []


def _precomputed(row: ProbedRow, column: str, encoder: Encoder) -> Sample:
    spec, file = encoder.spec, row.media[column]
    channels, frames, height, width = file.info
    patch = spec.size_multiple // spec.spatial_scale
    if channels != spec.latent_channels or height % patch or width % patch:
        raise Unusable(
            f"its latents have shape {list(file.info)}, but this model takes [{spec.latent_channels}, frames, height, "
            f"width] with height and width multiples of {patch}",
            "Encode them with this model's VAE, or give the clips themselves.",
        )
    bucket = Bucket((frames - 1) * spec.temporal_scale + 1, height * spec.spatial_scale, width * spec.spatial_scale)
    clip = video.VideoInfo(bucket.height, bucket.width, bucket.frames, bucket.frames / spec.fps)
    mask = row.mask and masks.cut(row.mask, clip, bucket.size, 0, spec)
    key = cache.key(column, file.digest, file.info)
    return Sample(row, bucket, {column: file}, key, held_out=row.held_out, mask=mask)


@functools.cache
def bucket_shapes(height: int, width: int, multiple: int) -> list[tuple[int, int]]:
    """The (height, width) of each bucket: the size asked for, and the usual aspect ratios with no more pixels."""
    shapes = [(height, width), (width, height)]
    cells = height * width // multiple**2
    for ratio in _ASPECT_RATIOS:
        ideal = math.sqrt(cells / ratio)
        short_sides = {max(1, math.floor(ideal)), max(1, min(cells, math.ceil(ideal)))}
        options = [(short, min(cells // short, round(short * ratio))) for short in short_sides]
        # Prefer the true ratio, and then the larger area.
        short, long = min(options, key=lambda o: 2 * abs(math.log(o[1] / o[0] / ratio)) - math.log(o[0] * o[1]))
        if all(abs(math.log(long / short * h / w)) > 0.06 for h, w in shapes):
            shapes += [(short * multiple, long * multiple), (long * multiple, short * multiple)]
    return list(dict.fromkeys(shapes))


@functools.lru_cache(4096)
def _nearest_shape(height: int, width: int, budget: tuple[int, int], multiple: int) -> tuple[int, int]:
    shapes = bucket_shapes(*budget, multiple)
    return min(shapes, key=lambda shape: abs(math.log(shape[1] / shape[0] * height / width)))


def window_starts(available: int, frames: int) -> list[int]:
    """The first frames of back-to-back windows. A remainder of half a window or more gets one that ends the clip."""
    starts = list(range(0, available - frames + 1, frames))
    return [*starts, available - frames] if 2 * (available % frames) >= frames else starts


def hold_out(samples: list[S], holdout: float) -> list[S]:
    """Mark the samples of --holdout. Whole clips are chosen, by content, so no window or copy of one is trained on."""
    if not holdout and not any(sample.held_out for sample in samples):
        return samples
    contents = sorted(
        {sample.content for sample in samples if not sample.held_out and not sample.row.source.regularisation}
    )
    if holdout and contents:
        count = int(holdout) if holdout >= 1 else max(1, round(holdout * len(contents)))
        if count >= len(contents):
            raise UserError(f"--holdout {holdout:g} leaves none of the {len(contents)} clips to train on. Lower it.")
        chosen = set(contents[:count])
        samples = [replace(sample, held_out=True) if sample.content in chosen else sample for sample in samples]
        if 2 * (held := sum(sample.held_out for sample in samples)) > len(samples):
            console.warn(
                f"--holdout {holdout:g} takes {held:,} of the {len(samples):,} samples, since it takes whole clips "
                "with all their windows. Lower it, or name the held-out clips with --val-data."
            )
        return samples
    if both := set(contents) & {sample.content for sample in samples if sample.held_out}:
        console.warn(f"{len(both):,} clips of --val-data are also in --data, so their loss is not a held-out one.")
    return samples


def drop_failed(samples: Sequence[S], failed: Mapping[str, Unusable]) -> tuple[list[S], list[Finding]]:
    """Drop the samples that could not be encoded. A row that is left with none is rejected."""

    def error_of(sample: S) -> Unusable | None:
        return failed.get(sample.cache_key or "") or failed.get(sample.mask.cache_key if sample.mask else "")

    kept = [sample for sample in samples if error_of(sample) is None]
    still_used = {sample.row.number for sample in kept}
    findings = []
    for sample in samples:
        if error := error_of(sample):
            note = f"the window from frame {sample.start} is left out: {error.reason}"
            for row in sample.rows:
                partly = sample.row.number in still_used
                findings.append(Finding(row.number, [note]) if partly else Finding(row.number, error=error))
    return kept, findings


def fingerprint(samples: Sequence[Sample]) -> str:
    """A hash that changes when the training samples do, and not when they move or are stored in another layout."""
    return samples_digest([sample for sample in samples if not sample.held_out])


def samples_digest(samples: Sequence[Sample]) -> str:
    """A hash of the samples' latents, captions, repeats, extra columns and masks."""
    parts: list[object] = [[(sample.key, sample.row.captions, sample.row.repeats) for sample in samples]]
    if samples and samples[0].extra:
        parts.append([sample.extra_digest for sample in samples])
    if any(sample.mask for sample in samples):
        parts.append([sample.mask and sample.mask.cache_key for sample in samples])
    return cache.key(*parts)


def evenly_spaced(samples: Sequence[S], count: int) -> list[S]:
    """At most `count` samples, evenly spaced."""
    count = min(count, len(samples))
    return [samples[n * len(samples) // count] for n in range(count)]


def without_regularisation(samples: Sequence[S]) -> list[S]:
    """The samples that show what is to be learnt, or all of them if none does."""
    return [sample for sample in samples if not sample.row.source.regularisation] or list(samples)


def evaluation_samples(samples: Sequence[S]) -> list[S]:
    """The samples of the evaluation loss: the held-out ones, or else a few training samples."""
    held_out = [sample for sample in samples if sample.held_out]
    return held_out or evenly_spaced(without_regularisation(samples), _TRAINING_SAMPLES_EVALUATED)
