"""One model's encoded captions and clips: what the cache lacks of them, encoding that, and reading them back."""

import functools
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from reeltune.common import console
from reeltune.common.data import cache, workers
from reeltune.common.data.jobs import Job
from reeltune.common.data.rows import Unusable, as_fault
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError
from reeltune.common.memory import devices
from reeltune.common.models.spec import Encoder, Tensors

_TEXT_BATCH = 16


class Work(NamedTuple):
    """What is still to be encoded."""

    captions: list[str]
    jobs: dict[str, Job]
    """By their keys."""


@dataclass(frozen=True)
class Store:
    encoder: Encoder
    cache: cache.Cache
    world: World

    def heartbeat(self) -> None:
        """For loops over rows and entries, which may outlast --timeout."""
        self.world.heartbeat("reading the data")

    def text(self, caption: str) -> Tensors:
        return self.cache.load(self._text_key(caption))

    def media(self, job: Job) -> Tensors:
        return self.cache.load(job.key(self.encoder))

    def lacking(self, captions: Iterable[str], jobs: Mapping[str, Job]) -> Work:
        """In an order that puts like sizes together."""
        texts = {self._text_key(caption): caption for caption in dict.fromkeys(captions)}
        missing = self.cache.missing(
            [*texts, *jobs], self.heartbeat, self._room - devices.GIB
        )  # free memory varies a little
        work = Work(
            sorted((caption for key, caption in texts.items() if key in missing), key=len),
            dict(sorted(((key, job) for key, job in jobs.items() if key in missing), key=lambda item: item[1].size)),
        )
        console.say(
            f"  to encode: {len(work.jobs):,} of {len(jobs):,} clips and {len(work.captions):,} of {len(texts):,} "
            f"captions; the cache is {self.cache.root}"
        )
        return work

    def fill(self, work: Work) -> dict[str, Unusable]:
        """Each rank encodes its share. All return the jobs that turned out to be broken, by their keys."""
        if not work.captions and not work.jobs:
            return {}
        world = self.world
        share = slice(world.rank, None, world.size)
        self._encode_captions(work.captions[share])
        own = self._encode_clips(dict(list(work.jobs.items())[share]))
        failed = {key: fault for part in world.gather_objects(own, "encoding") for key, fault in part.items()}

        keys = [*(work.jobs.keys() - failed.keys()), *map(self._text_key, work.captions)]
        unseen = self.cache.missing(keys, self.heartbeat)
        if any(world.gather_objects(bool(unseen), "checking the cache")):
            raise UserError(f"Not every process sees the cache {self.cache.root}. Put --cache on a shared file system.")
        return failed

    @functools.cached_property
    def _room(self) -> int:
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
            bar = stack.enter_context(workers.progress("Encoding captions", len(captions), "caption"))
            for at in range(0, len(captions), _TEXT_BATCH):
                batch = captions[at : at + _TEXT_BATCH]
                for caption, tensors in zip(batch, encode(batch), strict=True):
                    if not self._save(self._text_key(caption), tensors):
                        raise UserError(f"The text encoder gave NaN for {caption[:80]!r}. Download the model again.")
                bar.update(len(batch))
                self.world.heartbeat("encoding")

    @torch.no_grad()
    def _encode_clips(self, jobs: dict[str, Job]) -> dict[str, Unusable]:
        """Threads decode the next clips and write the last one while the device encodes."""
        failed: dict[str, Unusable] = {}
        device, room = self.world.device, self._room

        def decode(key: str) -> tuple[str, Tensors | None]:
            try:
                return key, jobs[key].read(self.encoder.spec.fps)
            except (Unusable, OSError) as error:
                failed[key] = as_fault(error)
                return key, None

        def write(key: str, tensors: Tensors, copied: torch.cuda.Event | None) -> None:
            if copied is not None:
                copied.synchronize()
            if not self._save(key, tensors, room if tensors.pop("tiled", False) else None):
                failed[key] = Unusable("the VAE gave NaN or infinity for it", "Check the model's VAE weights.")

        with ExitStack() as stack:
            bar = stack.enter_context(workers.progress("Encoding clips", len(jobs), "clip"))
            writer = stack.enter_context(ThreadPoolExecutor(1))
            encode = None
            writing: Future[None] | None = None
            for key, pixels in workers.ahead(decode, jobs, workers.thread_count()):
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
                bar.update()
                self.world.heartbeat("encoding")
            if writing is not None:
                writing.result()
        return failed

    def _save(self, key: str, tensors: Tensors, tiled: int | None = None) -> bool:
        tensors = {name: tensor.detach().cpu() for name, tensor in tensors.items()}
        finite = all(bool(tensor.isfinite().all()) for tensor in tensors.values())
        if finite:
            self.cache.save(key, tensors, tiled)
        return finite


@contextmanager
def scratch(
    encoder: Encoder, device: torch.device, captions: Sequence[str], job: Job | None, name: str
) -> Iterator[Store]:
    """A passing store that holds these, for use outside a run. `name` says what the job's files are."""
    with tempfile.TemporaryDirectory() as folder:
        store = Store(encoder, cache.Cache(Path(folder)), World.single(device))
        for fault in store.fill(Work([], {job.key(encoder): job} if job else {})).values():
            raise fault.about(name)
        store.fill(Work(list(dict.fromkeys(captions)), {}))
        yield store
