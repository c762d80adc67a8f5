"""The data loader: the batches of each step, read from the cache by a background thread."""

import bisect
import functools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from reeltune.common import rng
from reeltune.common.data import extras
from reeltune.common.data.batch import Batch, collate, uniform
from reeltune.common.data.config import DataConfig
from reeltune.common.data.prompts import ClipPrompt, Prompt
from reeltune.common.data.rows import AUDIO, errors_about
from reeltune.common.data.samples import Bucket, S, Sample, evaluation_samples, fingerprint
from reeltune.common.data.store import Store
from reeltune.common.models.spec import Tensors

B = TypeVar("B", bound=Batch)

NOISE_LEVELS = (0.2, 0.45, 0.7, 0.95)
"""The sigmas of the evaluation loss. The last is above the boundary between Wan 2.2's experts."""

_PREFETCH = 2  # micro-batches
_MEMORY = 2**28  # bytes of cache entries kept in memory: reading many small ones costs more than the step they feed


class BucketBatchSampler:
    """The sample indices of each step: a function of the seed and the step, whatever the launch layout.

    Each bucket is an endless stream of shuffles of its members, cut into global batches. An epoch takes from each
    stream the batches that begin in one shuffle, and mixes them. So every sample is visited in the first epoch, a
    short last batch is filled from the next shuffle, and buckets come up in proportion to their size.
    """

    def __init__(self, buckets: Sequence[np.ndarray], global_batch: int, seed: int) -> None:
        self.buckets, self.global_batch, self.seed = buckets, global_batch, seed
        self._sizes = np.array([len(members) for members in buckets])
        self._epoch = functools.lru_cache(2)(self._epoch_batches)
        self._shuffle = functools.lru_cache(2 * len(buckets))(self._permute)

    def at(self, step: int) -> list[int]:
        """The global batch of a step, counted from 1."""
        index, size = step - 1, self.global_batch
        # An epoch has a batch for every `size` members, but for each bucket's rounding up.
        total = int(self._sizes.sum())
        epochs = range(max(0, index - len(self.buckets)) * size // total, index * size // total + 1)
        epoch = epochs[bisect.bisect_right(epochs, index, key=lambda e: self._batches_before(e).sum()) - 1]
        bucket, batch = self._epoch(epoch)[index - self._batches_before(epoch).sum()].tolist()
        count = len(self.buckets[bucket])
        chosen: list[int] = []
        while len(chosen) < size:
            shuffle, offset = divmod(batch * size + len(chosen), count)
            chosen += self._shuffle(bucket, shuffle)[offset : offset + size - len(chosen)].tolist()
        return chosen

    def steps_for(self, epochs: int) -> int:
        """How many steps these many epochs take."""
        return int(self._batches_before(epochs).sum())

    def _batches_before(self, epoch: int) -> np.ndarray:
        """How many batches each bucket has given when an epoch begins."""
        return -(-epoch * self._sizes // self.global_batch)

    def _epoch_batches(self, epoch: int) -> np.ndarray:
        """The (bucket, batch number) of each step of an epoch."""
        spans = enumerate(zip(self._batches_before(epoch), self._batches_before(epoch + 1), strict=True))
        batches = np.concatenate([np.stack([np.full(b - a, n), np.arange(a, b)], 1) for n, (a, b) in spans])
        return batches[torch.randperm(len(batches), generator=rng.generator(self.seed, "epoch", epoch)).numpy()]

    def _permute(self, bucket: int, shuffle: int) -> np.ndarray:
        members = self.buckets[bucket]
        return members[
            torch.randperm(len(members), generator=rng.generator(self.seed, "order", bucket, shuffle)).numpy()
        ]


class Loader(ABC, Generic[S, B]):
    """What the loaders of clips and of multi-shot scenes share: the order of samples, prefetching and evaluation."""

    largest_shape: tuple[int, ...]
    """The latent shape of the micro-batch that memory is planned for."""
    sample_shape: tuple[int, ...] | None
    """The latent shape that sampling a video holds at once, if samples are made."""
    probing = False
    """Whether the memory probe is running: see `probe`."""

    def __init__(self, cfg: DataConfig, store: Store, samples: Sequence[S]) -> None:
        self._cfg, self._store, self._world, self._spec = cfg, store, store.world, store.encoder.spec
        self._samples = [sample for sample in samples if not sample.held_out]
        self._evaluated = evaluation_samples(samples)
        self.eval_name = "val_loss" if len(self._samples) < len(samples) else "train_clips_loss"
        """The metric's name, which says whether `at_fixed_noise` gives held-out clips or training clips."""
        self.extra_shapes = {column: extras.shape(value) for column, value in samples[0].extra.items()}
        """For each extra column, the shape of one sample's value: () for a number, and None for text."""

        members: dict[Bucket, list[int]] = defaultdict(list)
        for index, sample in enumerate(self._samples):
            members[sample.bucket] += [index] * sample.row.repeats
        buckets = [np.array(members[bucket]) for bucket in sorted(members)]
        self._sampler = BucketBatchSampler(buckets, cfg.batch_size * cfg.grad_accum * self._world.dp_size, cfg.seed)
        self._global_batch = functools.lru_cache(2)(self._sampler.at)
        self._in_memory: dict[tuple[str, str], Tensors] = {}
        self._bytes_in_memory = 0
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._loading: dict[int, Future[Any]] = {}

    def __len__(self) -> int:
        return len(self._samples)

    def steps_for(self, epochs: int) -> int:
        """The steps in which every sample is seen `epochs` times, or that times its repeats."""
        return self._sampler.steps_for(epochs)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the training samples, by which a resumed run notices changed data."""
        return fingerprint(self._samples)

    @contextmanager
    def probe(self) -> Iterator[None]:
        """For the memory probe: inside, every step has batches that need as much memory as any."""
        self.probing = True
        try:
            yield
        finally:
            self.probing = False

    def at(self, step: int) -> Iterator[B]:
        """This rank's micro-batches of a step, counted from 1, on its device."""
        accum = self._cfg.grad_accum
        for number in range((step - 1) * accum, step * accum):
            self._loading = {
                n: self._loading.get(n) or self._thread.submit(self._micro_batch, n)
                for n in range(number, number + _PREFETCH + 1)
            }
            yield self._to_device(self._loading[number])

    def at_fixed_noise(self, levels: Sequence[float] = NOISE_LEVELS) -> Iterator[tuple[B, Tensor]]:
        """The evaluation batches: each evaluation clip with each sigma, and with noise that never changes.

        All ranks get as many pairs, and the same sigma at the same time. Where the clips do not divide among the
        ranks, all of them are repeated equally, so the mean over the ranks is the same on every layout.
        """
        world, count = self._world, len(self._evaluated)
        for index in range(world.dp_rank, math.lcm(count, world.dp_size), world.dp_size):
            batch = self._collate([self._evaluated[index % count]], [0.0]).to(world.device)
            for number, level in enumerate(levels):
                keyed = replace(batch, key=(self._cfg.seed, "fixed", number), first_slot=index % count)
                yield keyed, torch.full((1,), level, device=world.device)

    def first_sample(self) -> tuple[S, str, Tensors, Tensors]:
        """The sample that --verify checks, its caption, and the cached tensors of that caption and of its clip."""
        sample = self._first()
        caption = sample.row.caption(0)
        return sample, caption, self._text(caption), self._clip(sample)

    def _first(self) -> S:
        """A sample that is always in the cache."""
        return self._evaluated[0]

    @abstractmethod
    def _collate(self, samples: list[S], picks: Sequence[float | None]) -> B:
        """A batch on the CPU. Each pick, in [0, 1), chooses among a sample's captions; None drops the caption."""

    def _prefetch(self, samples: list[S], picks: list[float | None], step: int, first_slot: int) -> Any:
        """The background thread's share of a micro-batch. `_to_device` does the rest."""
        batch = replace(self._collate(samples, picks), key=(self._cfg.seed, step), first_slot=first_slot)
        return batch.pinned(self._world.device)

    def _to_device(self, loading: Future[Any]) -> B:
        return loading.result().to(self._world.device)

    def _micro_batch(self, number: int) -> Any:
        cfg, world = self._cfg, self._world
        step, micro_step = number // cfg.grad_accum + 1, number % cfg.grad_accum
        first = (micro_step * world.dp_size + world.dp_rank) * cfg.batch_size
        samples = [self._samples[n] for n in self._global_batch(step)[first : first + cfg.batch_size]]
        drops, choices = self._uniform(step, "caption dropout", first), self._uniform(step, "caption choice", first)
        picks = [None if drop < cfg.caption_dropout else pick for drop, pick in zip(drops, choices, strict=True)]
        return self._prefetch(samples, picks, step, first)

    def _uniform(self, step: int, name: str, first_slot: int) -> list[float]:
        return uniform((self._cfg.seed, step, name), first_slot, self._cfg.batch_size).tolist()

    def _text(self, caption: str) -> Tensors:
        return self._memoised(("text", caption), lambda: self._store.text(caption))

    def _clip(self, sample: S) -> Tensors:
        """A sample's `latents`, and the conditioning that was encoded with them."""
        return self._memoised(("clip", sample.key), lambda: self._read_clip(sample))

    def _read_clip(self, sample: S) -> Tensors:
        if sample.cache_key:
            return self._store.cache.load(sample.cache_key)
        if not sample.media:
            return {"latents": torch.zeros(()).expand(self._spec.latent_shape(*sample.bucket.size))}
        with errors_about(sample.name):
            stored = torch.from_numpy(np.require(sample.precomputed(), requirements="W"))
        return {"latents": stored if "latents" in sample.media else self._store.encoder.normalise(stored)}

    def _memoised(self, key: tuple[str, str], load: Callable[[], Tensors]) -> Tensors:
        """The result of `load`, which stays in memory while there is room."""
        if key in self._in_memory:
            return self._in_memory[key]
        tensors = load()
        size = sum(tensor.untyped_storage().nbytes() + 1024 for tensor in tensors.values())
        if self._bytes_in_memory + size <= _MEMORY:
            self._in_memory[key] = tensors
            self._bytes_in_memory += size
        return tensors


class Clips(Loader[Sample, Batch]):
    """The loader that `data.prepare` returns: batches of clips, each with one caption."""

    def __init__(
        self, cfg: DataConfig, store: Store, samples: Sequence[Sample], requests: Sequence[ClipPrompt]
    ) -> None:
        super().__init__(cfg, store, samples)
        self._requests = requests
        self.has_video = bool(self._samples[0].media)
        """False for prompts alone, whose batches have zero latents."""
        size = max((sample.bucket.size for sample in self._samples), key=math.prod)
        self.largest_shape = cfg.batch_size, *self._spec.latent_shape(*size)
        sizes = [request.size for request in requests]
        self.sample_shape = self._spec.latent_shape(*max(sizes, key=math.prod)) if sizes else None

    def at(self, step: int) -> Iterator[Batch]:
        """This rank's micro-batches of a step, counted from 1, on its device."""
        if self.probing:
            yield from [self.largest()] * self._cfg.grad_accum
        else:
            yield from super().at(step)

    def largest(self) -> Batch:
        """A micro-batch that needs as much memory as any: the largest clip with the longest caption."""
        sample = max(self._samples, key=lambda s: (math.prod(s.bucket.size), len(s.bucket.media), bool(s.mask)))
        caption, owner = max(((c, s) for s in self._samples for c in s.row.captions), key=lambda pair: len(pair[0]))
        sample = replace(sample, row=sample.row._replace(source=owner.row.source))  # which has the class word
        size = self._cfg.batch_size
        return self._batch([sample] * size, [caption] * size).to(self._world.device)

    @functools.cached_property
    def prompts(self) -> list[Prompt[Tensors]]:
        """The encoded prompts for sample videos."""
        return [request.load(self._store, self._cfg.negative_prompt) for request in self._requests]

    @functools.cached_property
    def negative(self) -> Tensors:
        """The negative prompt's text conditioning, as a batch of one on the CPU."""
        return collate([self._text(self._cfg.negative_prompt)])

    def _collate(self, samples: list[Sample], picks: Sequence[float | None]) -> Batch:
        captions = ["" if pick is None else s.row.caption(pick) for s, pick in zip(samples, picks, strict=True)]
        return self._batch(samples, captions)

    def _first(self) -> Sample:
        return self._samples[self._global_batch(1)[0]]

    def _batch(self, samples: list[Sample], captions: list[str]) -> Batch:
        tensors = collate([self._clip(sample) for sample in samples])
        latents, sound = tensors.pop("latents").float(), tensors.pop(AUDIO, None)
        loss_mask = class_conditioning = None
        if any(sample.mask for sample in samples):
            loss_mask = torch.stack([self._mask(sample).expand(1, *latents.shape[2:]) for sample in samples])
        if self._cfg.preserve:
            plain = [s.row.source.class_caption(caption) for s, caption in zip(samples, captions, strict=True)]
            class_conditioning = self._texts(plain) | tensors
        return Batch(
            latents,
            self._texts(captions) | tensors,
            names=tuple(sample.name for sample in samples),
            key=(self._cfg.seed, 0),
            first_slot=0,
            extra=extras.collate([sample.extra for sample in samples]),
            loss_mask=loss_mask,
            class_conditioning=class_conditioning,
            audio=sound,
        )

    def _texts(self, captions: list[str]) -> Tensors:
        distinct = {caption: index for index, caption in enumerate(dict.fromkeys(captions))}
        texts = collate([self._text(caption) for caption in distinct])
        order = torch.tensor([distinct[caption] for caption in captions])
        return {name: tensor.index_select(0, order) for name, tensor in texts.items()}

    def _mask(self, sample: Sample) -> Tensor:
        if sample.mask is None:
            return torch.ones(())
        key = sample.mask.cache_key
        return self._memoised(("mask", key), lambda: self._store.cache.load(key))["weights"]
