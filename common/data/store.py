"""Encoding captions and clips into the cache, shared among the ranks, and reading them back."""

import functools
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np
import torch

from reeltune.common import console
from reeltune.common.data import cache
from reeltune.common.data.masks import Mask
from reeltune.common.data.media import audio, hashing, pictures, video
from reeltune.common.data.rows import AUDIO, MediaInfo, Unusable, as_unusable
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError
from reeltune.common.memory import devices
from reeltune.common.models.spec import Encoder, Tensors

A = TypeVar("A")
B = TypeVar("B")

Size = tuple[int, int, int]
"""Frames, height, width."""

_TEXT_BATCH = 16


def is_still(column: str) -> bool:
    """Whether a media column holds one picture, as `reference_image` does."""
    return column.endswith("image")


class Segment(NamedTuple):
    """Consecutive frames of one file, counted at the model's frame rate."""

    file: MediaInfo
    start: int
    frames: int


class EncodeJob(NamedTuple):
    """The input of one VAE call: for each media column, the segments that are joined end to end."""

    columns: dict[str, tuple[Segment, ...]]
    size: Size

    @classmethod
    def window(cls, media: Mapping[str, MediaInfo], size: Size, start: int = 0) -> Self:
        """The same instants of each file: a training clip or, without `video`, the conditioning of a prompt."""

        def segment(column: str, file: MediaInfo) -> Segment:
            if column == "image":  # a start image or a last image may be a frame of a clip
                return Segment(file, start, 1)
            if column == "last_image":
                return Segment(file, start + size[0] - 1, 1)
            return Segment(file, 0, 1) if is_still(column) else Segment(file, start, size[0])

        return cls({column: (segment(column, file),) for column, file in media.items()}, size)

    @classmethod
    def joined(cls, segments: Sequence[Segment], height: int, width: int) -> Self:
        """Segments of several videos, encoded as one clip."""
        return cls({"video": tuple(segments)}, (sum(segment.frames for segment in segments), height, width))

    def decode(self, fps: float, frames: range | None = None) -> Tensors:
        """What `Encoder.video` takes: uint8 pixels by column. `frames` chooses a part of the clip."""
        length, height, width = self.size
        wanted = frames or range(length)
        pixels = {} if "video" in self.columns else {"frames": torch.tensor(length)}
        for column, segments in self.columns.items():
            if column == AUDIO:
                [(file, start, count)] = segments
                pixels[column] = torch.from_numpy(audio.read(file.media, file.info, start / fps, count / fps))
                continue
            parts, offset = [], 0
            for file, start, count in segments:
                first, stop = max(0, wanted.start - offset), min(count, wanted.stop - offset)
                if first < stop:
                    parts.append(video.read(file.media, file.info, (stop - first, height, width), fps, start + first))
                offset += count
            pixels[column] = torch.from_numpy(parts[0] if len(parts) == 1 else np.concatenate(parts))
        return pixels

    def check_unchanged(self) -> None:
        """Refuse files that were edited since they were hashed: the result would be cached under the old hash."""
        for segments in self.columns.values():
            for segment in segments:
                hashing.check_unchanged(segment.file)

    @property
    def order(self) -> tuple[Size, str, int]:
        """Sorts like sizes together, and the windows of a file from its start to its end."""
        first = next(iter(self.columns.values()))[0]
        return self.size, first.file.digest, first.start


def _content_id(file: MediaInfo) -> str:
    """A file's hash, with its `VideoInfo.revision` if it has one."""
    revision = getattr(file.info, "revision", 0)
    return f"{file.digest} {revision}" if revision else file.digest


def window_key(encoder: Encoder, media: Mapping[str, MediaInfo], size: Size, start: int = 0) -> str:
    """The cache key of `EncodeJob.window`. Users' caches depend on this formula."""
    digests = sorted([(column, _content_id(file)) for column, file in media.items()])
    return cache.key("video", encoder.video_identity, encoder.spec.fps, digests, size, start)


def joined_key(encoder: Encoder, segments: Sequence[Segment], height: int, width: int) -> str:
    """The cache key of `EncodeJob.joined`. Users' caches depend on this formula."""
    parts = [(_content_id(file), start, frames) for file, start, frames in segments]
    return cache.key("footage", encoder.video_identity, encoder.spec.fps, parts, height, width)


class Encodable(Protocol):
    """A sample or a prompt that has pixels. Its job is built only if the cache lacks the result."""

    @property
    def job(self) -> EncodeJob: ...


class Work(NamedTuple):
    """What is still to be encoded. The jobs are by cache key."""

    captions: list[str]
    jobs: dict[str, EncodeJob]
    masks: Sequence[Mask] = ()


@dataclass(frozen=True)
class Store:
    """The cache as one model uses it: finds what is missing, encodes that, and loads the results."""

    encoder: Encoder
    cache: cache.Cache
    world: World

    def heartbeat(self) -> None:
        """Report progress from loops over rows and cache entries, which may outlast --timeout."""
        self.world.heartbeat("reading the data")

    def text(self, caption: str) -> Tensors:
        """An encoded caption."""
        return self.cache.load(self._text_key(caption))

    def find_work(self, captions: Iterable[str], clips: Mapping[str, Encodable], masks: Iterable[Mask] = ()) -> Work:
        """The captions, the clips by cache key and the masks that the cache lacks."""
        texts = {self._text_key(caption): caption for caption in dict.fromkeys(captions)}
        memory = self._device_memory - devices.GIB  # free memory varies a little
        distinct_masks = {mask.cache_key: mask for mask in masks}
        missing = self.cache.missing([*texts, *clips, *distinct_masks], self.heartbeat, memory)
        jobs = [(key, clip.job) for key, clip in clips.items() if key in missing]
        work = Work(
            sorted((caption for key, caption in texts.items() if key in missing), key=len),
            dict(sorted(jobs, key=lambda item: item[1].order)),
            [mask for key, mask in distinct_masks.items() if key in missing],
        )
        console.say(
            f"  to encode: {len(work.jobs):,} of {len(clips):,} clips and {len(work.captions):,} of {len(texts):,} "
            f"captions; the cache is {self.cache.root}"
        )
        return work

    def encode(self, work: Work) -> dict[str, Unusable]:
        """Encode this rank's share of the work. Every rank gets the errors of all failed jobs, by cache key."""
        if not any(work):
            return {}
        world = self.world
        share = slice(world.rank, None, world.size)
        self._encode_captions(work.captions[share])
        errors = self._pool_masks(work.masks[share]) | self._encode_clips(dict(list(work.jobs.items())[share]))
        pictures.close_animations()
        failed = {key: error for part in world.gather_objects(errors, "encoding") for key, error in part.items()}

        keys = {*work.jobs, *map(self._text_key, work.captions), *(mask.cache_key for mask in work.masks)}
        missing = self.cache.missing(keys - failed.keys(), self.heartbeat, just_written=True)
        if any(world.gather_objects(bool(missing), "checking the cache")):
            raise UserError(f"Not every process sees the cache {self.cache.root}. Put --cache on a shared file system.")
        return failed

    @functools.cached_property
    def _device_memory(self) -> int:
        return devices.limit(self.world.device) if self.world.device.type == "cuda" else 0

    def _text_key(self, caption: str) -> str:
        return cache.key("text", self.encoder.text_identity, caption)

    @torch.no_grad()
    def _encode_captions(self, captions: list[str]) -> None:
        if not captions:
            return
        with ExitStack() as stack:
            with self.world.no_timeout("loading the text encoder"):
                encode = stack.enter_context(self.encoder.text(self.world.device))
            advance = stack.enter_context(console.progress("Encoding captions", len(captions), "caption"))
            for start in range(0, len(captions), _TEXT_BATCH):
                batch = captions[start : start + _TEXT_BATCH]
                for caption, tensors in zip(batch, encode(batch), strict=True):
                    if not self._save(self._text_key(caption), tensors):
                        raise UserError(f"The text encoder gave NaN for {caption[:80]!r}. Download the model again.")
                advance(len(batch))
                self.world.heartbeat("encoding")

    def _pool_masks(self, masks: Sequence[Mask]) -> dict[str, Unusable]:
        failed: dict[str, Unusable] = {}

        def pool(mask: Mask) -> None:
            try:
                self.cache.save(mask.cache_key, {"weights": mask.weights(self.encoder.spec)})
            except Unusable as error:
                failed[mask.cache_key] = as_unusable(error)

        with console.progress("Reading masks", len(masks), "mask") as advance:
            for _ in threaded_map(pool, masks, thread_count()):
                advance()
                self.world.heartbeat("encoding")
        return failed

    @torch.no_grad()
    def _encode_clips(self, jobs: dict[str, EncodeJob]) -> dict[str, Unusable]:
        """Threads decode the next clips and write the last one while the device encodes."""
        failed: dict[str, Unusable] = {}
        device, memory = self.world.device, self._device_memory

        def decode(key: str) -> tuple[str, Tensors | None]:
            try:
                pixels = jobs[key].decode(self.encoder.spec.fps)
                jobs[key].check_unchanged()
                return key, pixels
            except (Unusable, OSError) as error:
                failed[key] = as_unusable(error)
                return key, None

        def write(key: str, tensors: Tensors, copied: torch.cuda.Event | None) -> None:
            if copied is not None:
                copied.synchronize()
            if not self._save(key, tensors, memory if tensors.pop("tiled", False) else None):
                failed[key] = Unusable("the VAE gave NaN or infinity for it", "Check the model's VAE weights.")

        with ExitStack() as stack:
            advance = stack.enter_context(console.progress("Encoding clips", len(jobs), "clip"))
            writer = stack.enter_context(ThreadPoolExecutor(1))
            encode = None
            writing: Future[None] | None = None
            for key, pixels in threaded_map(decode, jobs, thread_count()):
                if pixels is not None:
                    if encode is None:  # not sooner: files that are broken would load the VAE at every start
                        with self.world.no_timeout("loading the VAE"):
                            encode = stack.enter_context(self.encoder.video(device))
                    tensors, copied = encode(pixels), None
                    if device.type == "cuda":  # queue the copy and go on: waiting for it would leave the GPU idle
                        tensors = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
                        copied = torch.cuda.current_stream(device).record_event()
                    if writing is not None:
                        writing.result()
                    writing = writer.submit(write, key, tensors, copied)
                advance()
                self.world.heartbeat("encoding")
            if writing is not None:
                writing.result()
        return failed

    def _save(self, key: str, tensors: Tensors, tiled: int | None = None) -> bool:
        """Cache the tensors if all are finite, and return whether they were."""
        tensors = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
        finite = all(bool(tensor.isfinite().all()) for tensor in tensors.values())
        if finite:
            self.cache.save(key, tensors, tiled)
        return finite


@contextmanager
def temporary_store(
    encoder: Encoder, device: torch.device, captions: Sequence[str], jobs: dict[str, EncodeJob], files: str
) -> Iterator[Store]:
    """A store in a temporary folder that holds these, for use outside a run. `files` names the jobs in errors."""
    with tempfile.TemporaryDirectory() as folder:
        store = Store(encoder, cache.Cache(Path(folder)), World.single(device))
        for error in store.encode(Work([], jobs)).values():  # a broken file fails before the text encoder loads
            raise error.about(files)
        store.encode(Work(list(dict.fromkeys(captions)), {}))
        yield store


def thread_count() -> int:
    """This process's share of the cores. Decoding and hashing release the interpreter lock."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(8, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))


def threaded_map(function: Callable[[A], B], items: Iterable[A], threads: int) -> Iterator[B]:
    """`map` in a thread pool, in order. At most `threads + 1` results wait, so that memory stays bounded."""
    pool = ThreadPoolExecutor(threads)
    waiting: deque[Future[B]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
