"""The prepared data as a recipe sees it: batches by step, read from disk ahead of their use."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reeltune.common.data import batch, cache, latents
from reeltune.common.data.batch import Batch
from reeltune.common.data.buckets import Sample, fingerprint
from reeltune.common.data.config import DataConfig
from reeltune.common.data.encode import text_key
from reeltune.common.data.prompts import Prompt, Request, load
from reeltune.common.data.rows import Unusable
from reeltune.common.data.schedule import Schedule
from reeltune.common.data.survey import unreadable
from reeltune.common.models.spec import Encoder, Tensors
from reeltune.common.parallel import World

NOISE_LEVELS = (0.2, 0.45, 0.7, 0.95)
"""Of the fixed-noise loss. The last is above the boundary between Wan 2.2's experts."""

_TRAINING_CLIPS_EVALUATED = 8
_AHEAD = 2  # micro-batches
# Reading many small entries costs more than the step that they feed, so those are kept in memory, up to a limit.
_SMALL, _MEMORY = 2**17, 2**28  # bytes
_CPU = torch.device("cpu")


class Clips:
    def __init__(
        self,
        cfg: DataConfig,
        encoder: Encoder,
        world: World,
        store: cache.Cache,
        samples: Sequence[Sample],
        requests: Sequence[Request],
    ) -> None:
        self._cfg, self._encoder, self._world, self._store, self._requests = cfg, encoder, world, store, requests
        self._samples = [sample for sample in samples if not sample.row.held_out]
        held_out = [sample for sample in samples if sample.row.held_out]
        self._evaluated = held_out or spread(self._samples, _TRAINING_CLIPS_EVALUATED)
        self.eval_name = "val_loss" if held_out else "train_clips_loss"
        """The metric's name says whether `at_fixed_noise` gives held-out clips or training clips."""
        self.has_video = bool(self._samples[0].media)
        """False for prompts alone, whose batches have zero latents."""

        members = defaultdict(list)
        for number, sample in enumerate(self._samples):
            members[sample.bucket].append((number, sample.row.repeats))
        buckets = [np.repeat(*np.array(members[bucket]).T) for bucket in sorted(members)]
        schedule = Schedule(buckets, cfg.batch_size * cfg.grad_accum * world.dp_size, cfg.seed)
        self._global_batch = functools.lru_cache(2)(schedule.at)
        self._kept: dict[tuple[str, str], Tensors] = {}
        self._kept_bytes = 0
        self.rehearsing = False
        """While set, every step has the largest batch."""
        self._loader = ThreadPoolExecutor(1, "prefetch")
        self._loading: dict[int, Future[Batch]] = {}

    def __len__(self) -> int:
        return len(self._samples)

    def at(self, step: int) -> Iterator[Batch]:
        """This rank's micro-batches of a step, counted from 1, on its device."""
        accum = self._cfg.grad_accum
        if self.rehearsing:
            yield from [self.largest()] * accum
            return
        for number in range((step - 1) * accum, step * accum):
            self._loading = {
                n: self._loading.get(n) or self._loader.submit(self._micro_batch, n)
                for n in range(number, number + _AHEAD + 1)
            }
            yield self._loading[number].result().to(self._world.device)

    def at_fixed_noise(self, levels: Sequence[float] = NOISE_LEVELS) -> Iterator[tuple[Batch, Tensor]]:
        """Each evaluated clip at each noise level, with noise that never changes.

        All ranks get as many pairs, and the same level at the same time. Where the clips do not divide among the
        ranks, all of them are repeated equally, so the mean over the ranks is the same on every layout.
        """
        world, count = self._world, len(self._evaluated)
        for place in range(world.dp_rank, math.lcm(count, world.dp_size), world.dp_size):
            sample = self._evaluated[place % count]
            one = self._load([sample], [sample.row.captions[0]], ("fixed",), 0).to(world.device)
            for number, level in enumerate(levels):
                keyed = Batch(
                    one.latents, one.conditioning, one.names, (self._cfg.seed, "fixed", number), place % count
                )
                yield keyed, torch.full((1,), level, device=world.device)

    @property
    def largest_shape(self) -> tuple[int, ...]:
        """Of a micro-batch's latents. It needs nothing encoded."""
        size = max((sample.bucket.size for sample in self._samples), key=math.prod)
        return self._cfg.batch_size, *self._encoder.spec.latent_shape(*size)

    @property
    def sample_shape(self) -> tuple[int, ...] | None:
        """Of the largest sample's latents, if samples are made."""
        sizes = [request.job.size for request in self._requests]
        return self._encoder.spec.latent_shape(*max(sizes, key=math.prod)) if sizes else None

    def largest(self) -> Batch:
        """A micro-batch that needs as much memory as any."""
        sample = max(self._samples, key=lambda s: (math.prod(s.bucket.size), len(s.bucket.media)))
        caption = max((caption for s in self._samples for caption in s.row.captions), key=len)
        size = self._cfg.batch_size
        return self._load([sample] * size, [caption] * size, (self._cfg.seed, 0), 0).to(self._world.device)

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self._samples)

    @functools.cached_property
    def prompts(self) -> list[Prompt]:
        return [load(r, self._cfg.negative_prompt, self._encoder, self._store) for r in self._requests]

    @functools.cached_property
    def negative(self) -> Tensors:
        """The negative prompt's text conditioning, as a batch of one on the CPU."""
        return batch.stack([self._text(self._cfg.negative_prompt)])

    def _micro_batch(self, number: int) -> Batch:
        cfg, world = self._cfg, self._world
        step, turn = number // cfg.grad_accum + 1, number % cfg.grad_accum
        first = (turn * world.dp_size + world.dp_rank) * cfg.batch_size
        samples = [self._samples[n] for n in self._global_batch(step)[first : first + cfg.batch_size]]
        drops = batch.uniform((cfg.seed, step, "caption dropout"), first, len(samples), _CPU).tolist()
        picks = batch.uniform((cfg.seed, step, "caption choice"), first, len(samples), _CPU).tolist()
        captions = [
            "" if drop < cfg.caption_dropout else sample.row.captions[int(pick * len(sample.row.captions))]
            for sample, drop, pick in zip(samples, drops, picks, strict=True)
        ]
        loaded = self._load(samples, captions, (cfg.seed, step), first)
        if world.device.type != "cuda":
            return loaded
        with torch.cuda.device(world.device):  # or this thread would open a context on the first card
            return loaded.pinned()

    def _load(self, samples: list[Sample], captions: list[str], key: tuple[int | str, ...], first: int) -> Batch:
        clips = [self._keep(("clip", sample.key), self._clip, sample) for sample in samples]
        tensors = batch.stack(clips)
        clean = tensors.pop("latents").float()
        places = {caption: place for place, caption in enumerate(dict.fromkeys(captions))}
        texts = batch.stack([self._keep(("text", caption), self._text, caption) for caption in places])
        order = torch.tensor([places[caption] for caption in captions])
        conditioning = {name: tensor.index_select(0, order) for name, tensor in texts.items()} | tensors
        return Batch(clean, conditioning, tuple(sample.name for sample in samples), key, first)

    def _keep(self, key: tuple[str, str], read: Callable[[Any], Tensors], what: Any) -> Tensors:
        if (tensors := self._kept.get(key)) is None:
            tensors = read(what)
            size = sum(tensor.nbytes + 1024 for tensor in tensors.values())
            if size <= _SMALL and self._kept_bytes < _MEMORY:
                self._kept[key] = tensors
                self._kept_bytes += size
        return tensors

    def _clip(self, sample: Sample) -> Tensors:
        if not sample.media:
            return {"latents": torch.zeros(self._encoder.spec.latent_shape(*sample.bucket.size))}
        if "video" in sample.media:
            return self._store.load(sample.key)
        [(column, seen)] = sample.media.items()
        try:
            tensor = torch.from_numpy(np.require(latents.load(seen.media), requirements="W"))
        except (OSError, Unusable) as error:
            raise (error if isinstance(error, Unusable) else unreadable(error)).about(sample.name) from None
        return {"latents": tensor if column == "latents" else self._encoder.normalise(tensor)}

    def _text(self, caption: str) -> Tensors:
        return self._store.load(text_key(self._encoder, caption))


def spread(samples: Sequence[Sample], count: int) -> list[Sample]:
    """At most `count` samples, evenly spaced."""
    count = min(count, len(samples))
    return [samples[n * len(samples) // count] for n in range(count)]
