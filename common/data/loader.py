"""The prepared data as a run sees it, be it clips or scenes: batches by step, read from disk ahead of their use."""

import functools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from reeltune.common.data import draws
from reeltune.common.data.batch import Batch
from reeltune.common.data.config import DataConfig
from reeltune.common.data.rows import naming
from reeltune.common.data.samples import S, evaluated, fingerprint
from reeltune.common.data.schedule import Schedule
from reeltune.common.data.store import Store
from reeltune.common.models.spec import Tensors

B = TypeVar("B", bound=Batch)

NOISE_LEVELS = (0.2, 0.45, 0.7, 0.95)
"""Of the fixed-noise loss. The last is above the boundary between Wan 2.2's experts."""

_AHEAD = 2  # micro-batches
_MEMORY = 2**28  # bytes of entries that are kept: reading many small ones costs more than the step that they feed


class Loader(ABC, Generic[S, B]):
    largest_shape: tuple[int, ...]
    """The latents of a micro-batch that memory is planned for."""
    sample_shape: tuple[int, ...] | None
    """The latents that making a sample holds at once, if samples are made."""
    probing = False
    """While set, every step has the largest batch."""

    def __init__(self, cfg: DataConfig, store: Store, samples: Sequence[S]) -> None:
        self._cfg, self._store, self._world, self._spec = cfg, store, store.world, store.encoder.spec
        self._samples, self._evaluated = [sample for sample in samples if not sample.row.held_out], evaluated(samples)
        self.eval_name = "val_loss" if len(self._samples) < len(samples) else "train_clips_loss"
        """The metric's name says whether `at_fixed_noise` gives held-out clips or training clips."""

        members = defaultdict(list)
        for number, sample in enumerate(self._samples):
            members[sample.bucket].append((number, sample.row.repeats))
        buckets = [np.repeat(*np.array(members[bucket]).T) for bucket in sorted(members)]
        schedule = Schedule(buckets, cfg.batch_size * cfg.grad_accum * self._world.dp_size, cfg.seed)
        self._global_batch = functools.lru_cache(2)(schedule.at)
        self._kept: dict[tuple[str, str], Tensors] = {}
        self._kept_bytes = 0
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._loading: dict[int, Future[Any]] = {}

    def __len__(self) -> int:
        return len(self._samples)

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self._samples)

    def at(self, step: int) -> Iterator[B]:
        """This rank's micro-batches of a step, counted from 1, on its device."""
        accum = self._cfg.grad_accum
        for number in range((step - 1) * accum, step * accum):
            self._loading = {
                n: self._loading.get(n) or self._thread.submit(self._micro_batch, n)
                for n in range(number, number + _AHEAD + 1)
            }
            yield self._deliver(self._loading[number])

    def at_fixed_noise(self, levels: Sequence[float] = NOISE_LEVELS) -> Iterator[tuple[B, Tensor]]:
        """Each evaluated clip at each noise level, with noise that never changes.

        All ranks get as many pairs, and the same level at the same time. Where the clips do not divide among the
        ranks, all of them are repeated equally, so the mean over the ranks is the same on every layout.
        """
        world, count = self._world, len(self._evaluated)
        for place in range(world.dp_rank, math.lcm(count, world.dp_size), world.dp_size):
            one = self._alone(self._evaluated[place % count]).to(world.device)
            for number, level in enumerate(levels):
                keyed = replace(one, key=(self._cfg.seed, "fixed", number), first_slot=place % count)
                yield keyed, torch.full((1,), level, device=world.device)

    @abstractmethod
    def _alone(self, sample: S) -> B:
        """A batch of one on the CPU, with its first caption."""

    @abstractmethod
    def _load(self, samples: list[S], picks: list[float | None], step: int, first: int) -> Any:
        """In the thread: what `_deliver` takes, for the slots from `first`. A pick draws a caption; None drops it."""

    def _deliver(self, loading: Future[Any]) -> B:
        return loading.result().to(self._world.device)

    def _micro_batch(self, number: int) -> Any:
        cfg, world = self._cfg, self._world
        step, turn = number // cfg.grad_accum + 1, number % cfg.grad_accum
        first = (turn * world.dp_size + world.dp_rank) * cfg.batch_size
        samples = [self._samples[n] for n in self._global_batch(step)[first : first + cfg.batch_size]]
        pairs = zip(self._draw(step, "caption dropout", first), self._draw(step, "caption choice", first), strict=True)
        return self._load(samples, [None if drop < cfg.caption_dropout else pick for drop, pick in pairs], step, first)

    def _draw(self, step: int, name: str, first: int) -> list[float]:
        return draws.uniform((self._cfg.seed, step, name), first, self._cfg.batch_size).tolist()

    def _text(self, caption: str) -> Tensors:
        return self._kept.get(key := ("text", caption)) or self._keep(key, self._store.text(caption))

    def _clip(self, sample: S) -> Tensors:
        """Its `latents`, and the conditioning that was encoded with them."""
        return self._kept.get(key := ("clip", sample.key)) or self._keep(key, self._read(sample))

    def _read(self, sample: S) -> Tensors:
        if sample.entry:
            return self._store.cache.load(sample.entry)
        if not sample.media:
            return {"latents": torch.zeros(()).expand(self._spec.latent_shape(*sample.bucket.size))}
        with naming(sample.name):
            stored = torch.from_numpy(np.require(sample.precomputed(), requirements="W"))
        return {"latents": stored if "latents" in sample.media else self._store.encoder.normalise(stored)}

    def _keep(self, key: tuple[str, str], tensors: Tensors) -> Tensors:
        size = sum(tensor.untyped_storage().nbytes() + 1024 for tensor in tensors.values())
        if self._kept_bytes + size <= _MEMORY:
            self._kept[key] = tensors
            self._kept_bytes += size
        return tensors
