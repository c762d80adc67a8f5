"""What sample videos are made from."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from reeltune.common import console
from reeltune.common.data import arrow, batch, cache, encode, index, survey, text
from reeltune.common.data.buckets import Sample, Size, is_still, media_key
from reeltune.common.data.config import check_size
from reeltune.common.data.rows import File, Unusable, suffix
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Encoder, Tensors
from reeltune.common.parallel import World

_NUMBERS = ("num_frames", "frames", "height", "width", "num_inference_steps", "steps")


@dataclass(frozen=True)
class Prompt:
    """Ready for a sampler. The tensors are on the CPU, as a batch of one."""

    caption: str
    conditioning: Tensors
    negative: Tensors
    latent_shape: tuple[int, int, int, int]
    steps: int | None = None


@dataclass(frozen=True)
class Request:
    """A prompt before it is encoded."""

    caption: str
    job: encode.Job
    steps: int | None = None

    def key(self, encoder: Encoder) -> str | None:
        """Where the conditioning on its media is cached, if it has any."""
        return media_key(encoder, *self.job) if self.job.media else None


def load(request: Request, negative_prompt: str, encoder: Encoder, store: cache.Cache) -> Prompt:
    media = store.load(key) if (key := request.key(encoder)) else {}
    conditioning, negative = (
        batch.stack([store.load(encode.text_key(encoder, caption)) | media])
        for caption in (request.caption, negative_prompt)
    )
    return Prompt(request.caption, conditioning, negative, encoder.spec.latent_shape(*request.job.size), request.steps)


def _needed(encoder: Encoder) -> list[str]:
    return ["image"] * encoder.spec.needs_image + list(encoder.required_media)


def _taken(encoder: Encoder) -> list[str]:
    return list(dict.fromkeys([*_needed(encoder), *encoder.optional_media]))


def from_sample(sample: Sample, encoder: Encoder, size: Size) -> Request:
    """The sample's caption, with the start image and the other media of its clip."""
    if "video" not in sample.media:
        return Request(sample.row.captions[0], encode.Job({}, size))
    media = {name: seen for name, seen in sample.media.items() if name != "video"}
    frames = size[0] if all(map(is_still, media)) else sample.bucket.frames
    if encoder.spec.needs_image:
        media["image"] = sample.media["video"]
    return Request(sample.row.captions[0], encode.Job(media, (frames, *sample.bucket.size[1:]), sample.start))


def complete(request: Request, sample: Sample, encoder: Encoder) -> Request:
    """A prompt that lacks media which the model needs borrows them from a clip."""
    lacking = [name for name in _needed(encoder) if name not in request.job.media]
    if not lacking:
        return request
    lent = from_sample(sample, encoder, request.job.size).job
    console.say(f"The prompt {request.caption[:50]!r} takes its {' and '.join(lacking)} from {sample.name}.")
    media = request.job.media | {name: lent.media[name] for name in lacking}
    return replace(request, job=encode.Job(media, request.job.size, 0 if request.job.media else lent.start))


def read(path: Path, encoder: Encoder, size: Size, cache_folder: Path) -> list[Request]:
    name = os.path.abspath(path)
    media_columns = {column: index.spellings(column) for column in ("image", "video", *_taken(encoder))}
    known = {*sum(index.CAPTION_COLUMNS, ()), *sum(media_columns.values(), ()), *_NUMBERS}
    if suffix(name) in text.TABLE_SUFFIXES:
        records = text.read_table(name, known)
    elif suffix(name) in (".parquet", ".arrow"):
        try:
            records = arrow.read_table(name, known, cache_folder)
        except Unusable as fault:
            raise fault.about(path) from None
    else:
        records = [{"caption": line} for line in text.read_lines(name) if line]
    columns = dict.fromkeys(column for record in records for column in record)
    caption_column = next((column for group in index.CAPTION_COLUMNS for column in group if column in columns), None)
    if caption_column is None:
        raise UserError(f"--prompts {path} has no prompts. Write one a line, or a table with a `caption` column.")
    if "image" not in _taken(encoder) and any(text.filled(r.get(s)) for r in records for s in media_columns["image"]):
        console.warn(f"{path} names start images, which this model does not take; only the captions are used.")

    find, requests = index.Finder(os.path.dirname(name), "."), []
    for number, record in enumerate(records, 1):
        try:
            if text.SURPLUS in record:
                if caption_column != list(record)[-2]:
                    raise Unusable("its line has more cells than the header", "Put the caption in double quotes.")
                record[caption_column] += record[text.SURPLUS]
            captions = text.captions(record.get(caption_column))
            if not captions:
                raise Unusable("it has no caption", "Write one, or remove the row.")
            media = {}
            for column in _taken(encoder):
                from_video = media_columns["video"] if column == "image" and encoder.spec.needs_image else ()
                if given := [record[s] for s in (*media_columns[column], *from_video) if text.filled(record.get(s))]:
                    media[column] = survey.look(index.media(given[0], find), encoder.spec.fps)
            own = (
                _number(record, "num_frames", "frames") or size[0],
                _number(record, "height") or size[1],
                _number(record, "width") or size[2],
            )
            steps = _number(record, "num_inference_steps", "steps")
        except Unusable as fault:
            raise fault.about(f"{path}, prompt {number}") from None
        check_size(encoder.spec, *own, prefix=f"{path}, prompt {number}: ")
        requests.append(Request(captions[0], encode.Job(media, own), steps))
    return requests


def _number(record: text.Record, *names: str) -> int | None:
    for name in names:
        if text.filled(value := record.get(name)):
            try:
                if float(str(value)) >= 1 and float(str(value)).is_integer():
                    return int(float(str(value)))
            except ValueError:
                pass
            raise Unusable(f"{name} is {str(value)[:40]!r}", "Write a positive whole number, or leave it empty.")
    return None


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
) -> list[Prompt]:
    """Prompts outside a run. `media` gives all of them files by column: `image`, `control_video`, and so on."""
    check_size(encoder.spec, frames, height, width)
    given = {column: str(path) for column, path in (media or {}).items() if path is not None}
    for column in {*given, *_needed(encoder)}:
        flag = f"--{column.replace('_', '-')}"
        if column not in given:
            raise UserError(f"This model needs {flag}. Give it a file.")
        if column not in _taken(encoder):
            raise UserError(f"This model does not take {flag}. Leave it out.")
    seen = {}
    for column, path in given.items():
        try:
            seen[column] = survey.look(File(os.path.abspath(path)), encoder.spec.fps)
        except Unusable as fault:
            raise fault.about(path) from None
        if not is_still(column) and (count := seen[column].info.frames_at(encoder.spec.fps)) < frames:
            console.warn(f"{path} has {count} of the {frames} frames; its last frame is held.")
    requests = [Request(" ".join(caption.split()), encode.Job(seen, (frames, height, width))) for caption in captions]

    with tempfile.TemporaryDirectory() as folder:
        store = cache.Cache(Path(folder))
        jobs = {key: request.job for request in requests if (key := request.key(encoder))}
        for failure in encode.clips(jobs, encoder, store, World.single(device)).values():
            raise failure.about(" or ".join(given.values()))
        texts = dict.fromkeys([*(request.caption for request in requests), negative_prompt])
        encode.captions(list(texts), encoder, store, World.single(device))
        return [load(request, negative_prompt, encoder, store) for request in requests]
