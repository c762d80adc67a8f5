"""What sample videos are made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

import torch

from reeltune.common import console
from reeltune.common.data.batch import stack
from reeltune.common.data.config import check_size
from reeltune.common.data.jobs import Excerpt, Size, is_still
from reeltune.common.data.media import probe
from reeltune.common.data.prompt_files import Request
from reeltune.common.data.samples import Sample, spread
from reeltune.common.data.store import Store, scratch
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Encoder, Tensors

C = TypeVar("C")
DEFAULT_COUNT = 2
"""The samples that are made without --prompts."""


@dataclass(frozen=True)
class Prompt(Generic[C]):
    """Ready for a sampler. The tensors are on the CPU, as a batch of one."""

    caption: str
    conditioning: C
    """Tensors by name, or for a causal model a `BlockConditioning`."""
    negative: Tensors
    latent_shape: tuple[int, int, int, int]
    steps: int | None = None


def load(request: Request, negative_prompt: str, store: Store) -> Prompt[Tensors]:
    media = store.media(request.job) if request.job.media else {}
    conditioning, negative = (stack([store.text(caption) | media]) for caption in (request.caption, negative_prompt))
    shape = store.encoder.spec.latent_shape(*request.job.size)
    return Prompt(request.caption, conditioning, negative, shape, request.steps)


def _needed(encoder: Encoder) -> list[str]:
    return ["image"] * encoder.spec.needs_image + list(encoder.required_media)


def taken(encoder: Encoder) -> list[str]:
    """The columns of media that a prompt may have."""
    return list(dict.fromkeys([*_needed(encoder), *encoder.optional_media]))


def choose(given: list[Request], samples: list[Sample], encoder: Encoder, size: Size) -> list[Request]:
    """Those given, made complete; or else some captions, of held-out clips if there are any."""
    pool = [sample for sample in samples if sample.row.held_out] or samples
    if given:
        lenders = spread(pool, len(given))
        return [_complete(request, lenders[n % len(lenders)], encoder) for n, request in enumerate(given)]
    distinct = list({sample.row.captions[0]: sample for sample in reversed(pool)}.values())[::-1]
    return [_from_sample(sample, encoder, size) for sample in spread(distinct, DEFAULT_COUNT)]


def _from_sample(sample: Sample, encoder: Encoder, size: Size) -> Request:
    """The sample's caption, with the start image and the other media of its clip."""
    if "video" not in sample.media:
        return Request(sample.row.captions[0], Excerpt({}, size))
    media = {name: seen for name, seen in sample.media.items() if name != "video"}
    frames = size[0] if all(map(is_still, media)) else sample.bucket.frames
    if encoder.spec.needs_image:
        media["image"] = sample.media["video"]
    return Request(sample.row.captions[0], Excerpt(media, (frames, *sample.bucket.size[1:]), sample.start))


def _complete(request: Request, sample: Sample, encoder: Encoder) -> Request:
    """A prompt that lacks media which the model needs borrows them from a clip."""
    lacking = [name for name in _needed(encoder) if name not in request.job.media]
    if not lacking:
        return request
    lent = _from_sample(sample, encoder, request.job.size).job
    console.say(f"The prompt {request.caption[:50]!r} takes its {' and '.join(lacking)} from {sample.name}.")
    media = request.job.media | {name: lent.media[name] for name in lacking}
    return replace(request, job=Excerpt(media, request.job.size, 0 if request.job.media else lent.start))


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
    """Prompts outside a run. `media` gives all of them files by column: `image`, `control_video`, and so on."""
    check_size(encoder.spec, frames, height, width)
    given = {column: str(path) for column, path in (media or {}).items() if path is not None}
    for column in {*given, *_needed(encoder)}:
        flag = f"--{column.replace('_', '-')}"
        if column not in given:
            raise UserError(f"This model needs {flag}. Give it a file.")
        if column not in taken(encoder):
            raise UserError(f"This model does not take {flag}. Leave it out.")
    seen = {column: probe.look_at(path, encoder.spec.fps) for column, path in given.items()}
    for column, path in given.items():
        if not is_still(column) and (count := seen[column].info.frames_at(encoder.spec.fps)) < frames:
            console.warn(f"{path} has {count} of the {frames} frames; its last frame is held.")
    job, texts = Excerpt(seen, (frames, height, width)), [" ".join(caption.split()) for caption in captions]
    with scratch(
        encoder, device, [*texts, negative_prompt], job if seen else None, " or ".join(given.values())
    ) as store:
        return [load(Request(text, job), negative_prompt, store) for text in texts]
