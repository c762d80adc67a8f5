"""Filling the cache. Threads decode the next clips and write the last one while the device encodes."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from reeltune.common.data import cache, video, workers
from reeltune.common.data.buckets import Size, is_still
from reeltune.common.data.rows import Unusable
from reeltune.common.data.survey import Seen, unreadable
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Encoder, Tensors
from reeltune.common.parallel import World

_TEXT_BATCH = 16


class Job(NamedTuple):
    """One call of the VAE: a training window, or without `video` the conditioning of a sample."""

    media: dict[str, Seen]
    size: Size
    start: int = 0


def text_key(encoder: Encoder, caption: str) -> str:
    return cache.key("text", encoder.text_identity, caption)


def captions(texts: Sequence[str], encoder: Encoder, store: cache.Cache, world: World) -> None:
    if not texts:
        return
    with torch.no_grad(), ExitStack() as stack:
        with world.unhurried("loading the text encoder"):
            encode = stack.enter_context(encoder.text(world.device))
        bar = stack.enter_context(workers.progress("Encoding captions", len(texts), "caption"))
        for at in range(0, len(texts), _TEXT_BATCH):
            batch = list(texts[at : at + _TEXT_BATCH])
            for caption, tensors in zip(batch, encode(batch), strict=True):
                if not _save(store, text_key(encoder, caption), tensors):
                    raise UserError(f"The text encoder gave NaN for {caption[:80]!r}. Download the model again.")
            bar.update(len(batch))
            world.alive("encoding")


def clips(
    jobs: Mapping[str, Any],
    encoder: Encoder,
    store: cache.Cache,
    world: World,
    read: Callable[[Any, float], Tensors] | None = None,
) -> dict[str, Unusable]:
    """Encode each job under its key, and return those that failed. `read` gives the frames of other kinds of job."""
    failed: dict[str, Unusable] = {}
    device = world.device

    def decode(key: str) -> tuple[str, Tensors | None]:
        try:
            return key, (read or _decode)(jobs[key], encoder.spec.fps)
        except Unusable as fault:
            failed[key] = Unusable(fault.reason, fault.fix)
        except OSError as error:
            failed[key] = unreadable(error)
        return key, None

    def write(key: str, tensors: Tensors, copied: torch.cuda.Event | None) -> None:
        if copied is not None:
            copied.synchronize()
        if not _save(store, key, tensors):
            failed[key] = Unusable("the VAE gave NaN or infinity for it", "Check the model's VAE weights.")

    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        bar = stack.enter_context(workers.progress("Encoding clips", len(jobs), "clip"))
        writer = stack.enter_context(ThreadPoolExecutor(1))
        encode = None
        writing: Future[None] | None = None
        for key, pixels in workers.ahead(decode, jobs, workers.thread_count()):
            if pixels is not None:
                if encode is None:  # not sooner: files that are broken would load the VAE at every start
                    with world.unhurried("loading the VAE"):
                        encode = stack.enter_context(encoder.video(device))
                tensors, copied = encode(pixels), None
                if device.type == "cuda":  # queue the copy and go on: waiting for it would leave the GPU idle
                    tensors = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
                    copied = torch.cuda.current_stream(device).record_event()
                if writing is not None:
                    writing.result()
                writing = writer.submit(write, key, tensors, copied)
            bar.update()
            world.alive("encoding")
        if writing is not None:
            writing.result()
    return failed


def _decode(job: Job, fps: float) -> Tensors:
    frames, height, width = job.size
    pixels = {} if "video" in job.media else {"frames": torch.tensor(frames)}
    for column, (media, _, info) in job.media.items():
        size = (1, height, width) if is_still(column) else job.size
        start = 0 if is_still(column) and column != "image" else job.start
        pixels[column] = torch.from_numpy(video.read(media, info, size, fps, start))
    return pixels


def _save(store: cache.Cache, key: str, tensors: Tensors) -> bool:
    tensors = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
    finite = all(bool(tensor.isfinite().all()) for tensor in tensors.values())
    if finite:
        store.save(key, tensors)
    return finite
