"""Which samples make up a step: a function of the seed and the step, whatever the launch layout."""

import bisect
import functools
from collections.abc import Sequence

import numpy as np
import torch

from reeltune.common import rng


class Schedule:
    """Each bucket is an endless stream of shuffles of its members, cut into global batches.

    An epoch takes from each stream the batches that begin in one shuffle, and mixes them. So every sample is seen in
    the first epoch, a short last batch is filled from the next shuffle, and buckets come up in proportion to size.
    """

    def __init__(self, buckets: Sequence[np.ndarray], global_batch: int, seed: int) -> None:
        self.buckets, self.global_batch, self.seed = buckets, global_batch, seed
        self._sizes = np.array([len(members) for members in buckets])
        self._epoch = functools.lru_cache(2)(self._mix)
        self._shuffle = functools.lru_cache(2 * len(buckets))(self._permute)

    def at(self, step: int) -> list[int]:
        """The global batch of a step, counted from 1."""
        at, size = step - 1, self.global_batch
        # An epoch has a batch for every `size` members, but for each bucket's rounding up.
        total = int(self._sizes.sum())
        epochs = range(max(0, at - len(self.buckets)) * size // total, at * size // total + 1)
        epoch = epochs[bisect.bisect_right(epochs, at, key=lambda e: self._before(e).sum()) - 1]
        bucket, batch = self._epoch(epoch)[at - self._before(epoch).sum()].tolist()
        count = len(self.buckets[bucket])
        chosen: list[int] = []
        while len(chosen) < size:
            turn, offset = divmod(batch * size + len(chosen), count)
            chosen += self._shuffle(bucket, turn)[offset : offset + size - len(chosen)].tolist()
        return chosen

    def _before(self, epoch: int) -> np.ndarray:
        """How many batches each bucket has given when an epoch begins."""
        return -(-epoch * self._sizes // self.global_batch)

    def _mix(self, epoch: int) -> np.ndarray:
        spans = enumerate(zip(self._before(epoch), self._before(epoch + 1), strict=True))
        batches = np.concatenate([np.stack([np.full(b - a, n), np.arange(a, b)], 1) for n, (a, b) in spans])
        return batches[torch.randperm(len(batches), generator=rng.generator(self.seed, "epoch", epoch)).numpy()]

    def _permute(self, bucket: int, turn: int) -> np.ndarray:
        members = self.buckets[bucket]
        return members[torch.randperm(len(members), generator=rng.generator(self.seed, "order", bucket, turn)).numpy()]
