"""The prompts of sample videos: read from --prompts or taken from the data, and encoded for a sampler."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import torch

from reeltune.common import console
from reeltune.common.data import extras, layouts
from reeltune.common.data.batch import collate
from reeltune.common.data.config import check_size
from reeltune.common.data.media.probe import probe, probe_path
from reeltune.common.data.rows import AUDIO, MediaInfo, Unusable, errors_about
from reeltune.common.data.samples import Sample, evenly_spaced
from reeltune.common.data.store import EncodeJob, Size, Store, is_still, temporary_store, window_key
from reeltune.common.errors import UserError
from reeltune.common.flags import flag
from reeltune.common.models.spec import Encoder, Tensors

C = TypeVar("C")

DEFAULT_COUNT = 2
"""How many sample videos are made without --prompts."""

_CAPTION_COLUMNS = sum(layouts.CAPTION_COLUMNS, ())
_SIZE_COLUMNS = (("num_frames", "frames", "frame_count"), ("height",), ("width",))
_STEPS_COLUMNS = ("num_inference_steps", "steps", "sample_steps")


@dataclass(frozen=True)
class Prompt(Generic[C]):
    """An encoded prompt, ready for a sampler. Its tensors are on the CPU, as a batch of one."""

    caption: str
    conditioning: C
    """Tensors by name, or for a causal model a `BlockConditioning`."""
    negative: Tensors
    """The conditioning that guidance steers away from."""
    latent_shape: tuple[int, int, int, int]
    steps: int | None = None
    """Its own number of denoising steps, if it has one."""
    extra: extras.Extras = field(default_factory=dict)
    """Its values of the extra columns, in the form of `Batch.extra`."""


class PromptRequest(Protocol):
    """A prompt before it is encoded, for a plain or for a causal model."""

    @property
    def caption(self) -> str:
        """Its text, for messages."""

    @property
    def size(self) -> Size:
        """The frames, height and width of its video."""

    @property
    def job(self) -> EncodeJob:
        """The pixels that it is conditioned on."""

    def cache_key(self, encoder: Encoder) -> str | None:
        """Where the result of `job` is cached. None if there are no pixels to encode."""


@dataclass(frozen=True)
class ClipPrompt:
    """A prompt with one caption, before it is encoded."""

    caption: str
    size: Size
    media: dict[str, MediaInfo] = field(default_factory=dict)
    """A start image, a control video and the like, by column."""
    start: int = 0
    """The frame of the media at which the video begins."""
    steps: int | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    """Its extra columns: a table's raw cells, until `choose` has checked them against the data."""
    origin: str = ""
    """Its file and row, for messages."""

    @property
    def job(self) -> EncodeJob:
        """The pixels that it is conditioned on."""
        return EncodeJob.window(self.media, self.size, self.start)

    def cache_key(self, encoder: Encoder) -> str | None:
        """Where the result of `job` is cached. None if it has no media."""
        return window_key(encoder, self.media, self.size, self.start) if self.media else None

    def load(self, store: Store, negative_prompt: str) -> Prompt[Tensors]:
        """The encoded prompt, from a store that holds its caption and media."""
        key = self.cache_key(store.encoder)
        media = store.cache.load(key) if key else {}
        conditioning, negative = (collate([store.text(text) | media]) for text in (self.caption, negative_prompt))
        shape = store.encoder.spec.latent_shape(*self.size)
        return Prompt(self.caption, conditioning, negative, shape, self.steps, extras.collate([self.extra]))


def encode_prompts(
    encoder: Encoder,
    device: torch.device,
    captions: Sequence[str],
    *,
    frames: int,
    height: int,
    width: int,
    negative_prompt: str = "",
    media: Mapping[str, Path | str | None] | None = None,
) -> list[Prompt[Tensors]]:
    """Encode prompts outside a run. All get the same `media`: files by column, such as `image` or `control_video`."""
    check_size(encoder.spec, frames, height, width)
    paths = {column: str(path) for column, path in (media or {}).items() if path is not None}
    for column in [*paths, *_required_media(encoder)]:
        if column not in paths:
            raise UserError(f"This model needs {flag(column)}. Give it a file.")
        if column not in accepted_media(encoder):
            raise UserError(f"This model does not take {flag(column)}. Leave it out.")
    probed = {column: probe_path(path, encoder.spec.fps) for column, path in paths.items()}
    for column, path in paths.items():
        if not is_still(column) and (count := probed[column].info.frames_at(encoder.spec.fps)) < frames:
            console.warn(f"{path} has {count} of the {frames} frames; its last frame is held.")

    requests = [ClipPrompt(" ".join(text.split()), (frames, height, width), probed) for text in captions]
    texts = [*(request.caption for request in requests), negative_prompt]
    jobs = {key: request.job for request in requests if (key := request.cache_key(encoder))}
    with temporary_store(encoder, device, texts, jobs, " or ".join(paths.values())) as store:
        return [request.load(store, negative_prompt) for request in requests]


def _required_media(encoder: Encoder) -> list[str]:
    spec = encoder.spec
    return ["image"] * spec.needs_image + ["last_image"] * spec.needs_last_image + list(encoder.required_media)


def accepted_media(encoder: Encoder) -> list[str]:
    """The media columns that a prompt may have."""
    return list(dict.fromkeys([*_required_media(encoder), *encoder.optional_media]))


def read_file(
    path: Path, store: Store, size: Size, media_columns: Sequence[str], extra_columns: Sequence[str] = ()
) -> list[ClipPrompt]:
    """Read a --prompts file, with a line or a table row for each video. `size` is for prompts without their own."""
    spec, aliases = store.encoder.spec, layouts.column_aliases
    media_aliases = {column: aliases(column) for column in media_columns}
    if spec.needs_image:
        media_aliases["image"] = (*aliases("image"), *aliases("video"))
    known = {*_CAPTION_COLUMNS, *sum(_SIZE_COLUMNS, ()), *_STEPS_COLUMNS}
    known |= {alias for column in ("image", "video", *media_columns) for alias in aliases(column)}
    table = layouts.read_prompt_file(os.path.abspath(path), known, store.cache.folder, extra_columns)
    caption_column = next((column for column in _CAPTION_COLUMNS if column in table.columns), None)
    if caption_column is None:
        raise UserError(f"--prompts {path} has no prompts. Write one a line, or a table with a `caption` column.")
    if "image" not in media_columns and any(record.first_filled(aliases("image")) for record in table.records):
        console.warn(f"{path} names start images, which this model does not take; only the captions are used.")

    resolver = layouts.PathResolver(os.path.dirname(os.path.abspath(path)), ".")
    requests = []
    for number, record in enumerate(table.records, 1):
        origin = f"{path}, prompt {number}"
        with errors_about(origin):
            if record.error:
                raise record.error
            if not (captions := record.captions(caption_column)):
                raise Unusable("it has no caption", "Write one, or remove the row.")
            media = {
                column: probe(resolver.media(record.values[given]), spec.fps)
                for column, names in media_aliases.items()
                if (given := record.first_filled(names))
            }
            own_size = [_positive_integer(record, names) for names in _SIZE_COLUMNS]
            frames, height, width = (own or default for own, default in zip(own_size, size, strict=True))
            steps = _positive_integer(record, _STEPS_COLUMNS)
        check_size(spec, frames, height, width, prefix=f"{origin}: ")
        extra = {name: cell for name, cell in table.extra(record, extra_columns).items() if not extras.is_empty(cell)}
        requests += [ClipPrompt(text, (frames, height, width), media, 0, steps, extra, origin) for text in captions]
    return requests


def _positive_integer(record: layouts.Record, names: Sequence[str]) -> int | None:
    if (name := record.first_filled(names)) is None:
        return None
    written = str(record.values[name])
    with suppress(ValueError):
        if float(written) >= 1 and float(written).is_integer():
            return int(float(written))
    raise Unusable(f"{name} is {written[:40]!r}", "Write a positive whole number, or leave it empty.")


def choose(given: list[ClipPrompt], samples: list[Sample], encoder: Encoder, size: Size) -> list[ClipPrompt]:
    """The given prompts, completed from the data; or else prompts made from clips, held-out ones if there are any."""
    pool = [sample for sample in samples if sample.held_out] or samples
    if given:
        spaced = evenly_spaced(pool, len(given))
        return [_complete(request, spaced[n % len(spaced)], encoder) for n, request in enumerate(given)]
    distinct = {(sample.row.captions[0], sample.extra_digest): sample for sample in reversed(pool)}
    chosen = evenly_spaced(list(distinct.values())[::-1], DEFAULT_COUNT)
    return [_from_sample(sample, encoder, size) for sample in chosen]


def _from_sample(sample: Sample, encoder: Encoder, size: Size) -> ClipPrompt:
    """A sample's caption and extra columns, with the start image and the other media of its clip."""
    caption = sample.row.captions[0]
    if "video" not in sample.media:
        return ClipPrompt(caption, size, extra=sample.extra)
    media = {column: file for column, file in sample.media.items() if column not in ("video", AUDIO)}
    frames = size[0] if all(map(is_still, media)) else sample.bucket.frames
    if encoder.spec.needs_image:
        media["image"] = sample.media["video"]
    if encoder.spec.needs_last_image:
        media["last_image"] = sample.media["video"]
    return ClipPrompt(caption, (frames, *sample.bucket.size[1:]), media, sample.start, extra=sample.extra)


def _complete(request: ClipPrompt, sample: Sample, encoder: Encoder) -> ClipPrompt:
    """Fill in from a clip the media and the extra columns that a prompt needs and lacks."""
    request = replace(request, extra=complete_extras(request.extra, sample, request.caption, request.origin))
    lacking = [column for column in _required_media(encoder) if column not in request.media]
    if not lacking:
        return request
    source = _from_sample(sample, encoder, request.size)
    say_filled_in(request.caption, lacking, sample)
    media = request.media | {column: source.media[column] for column in lacking}
    return replace(request, media=media, start=0 if request.media else source.start)


def complete_extras(cells: Mapping[str, Any], sample: Sample, caption: str, origin: str) -> dict[str, extras.Value]:
    """Check a prompt's raw cells against the data's columns, and take those that it lacks from `sample`."""
    if lacking := [column for column in sample.extra if column not in cells]:
        say_filled_in(caption, lacking, sample)
    return {
        column: extras.parse_like(cells[column], value, f"{origin}, column `{column}`") if column in cells else value
        for column, value in sample.extra.items()
    }


def say_filled_in(caption: str, columns: Sequence[str], sample: Sample) -> None:
    """Tell the user that a prompt takes some columns from a clip."""
    console.say(f"The prompt {caption[:50]!r} takes its {' and '.join(columns)} from {sample.name}.")
