"""A causal teacher's paths from noise to a clip. Each is solved when it is first needed, and then kept on disk."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from reeltune.common import files, schedulers
from reeltune.common.data.reel_batches import ReelBatch, Reels
from reeltune.common.distill import Velocity
from reeltune.common.models import tensor_files
from reeltune.common.parallel import World


@torch.no_grad()
def solve(teacher: Velocity, noise: Tensor, sigmas: Sequence[float], shift: float, steps: int) -> Tensor:
    """Euler's states [batch, len(sigmas), ...] at each of `sigmas` but the first, and at 0.

    The steps are even before the shift, but for the rounding that makes them land on every level.
    """
    x, states = noise, []
    for high, low in pairwise(schedulers.shift(sigma, 1 / shift) for sigma in (*sigmas, 0.0)):
        count = max(1, round(steps * (high - low)))
        for now, then in pairwise(schedulers.shift(high + (low - high) * n / count, shift) for n in range(count + 1)):
            x = x - (now - then) * teacher(x, x.new_full((len(x),), now))
        states.append(x)
    return torch.stack(states, 1)


class Trajectories:
    """The batches of a run's first `pool` steps, over and over, each with its paths."""

    def __init__(
        self,
        reels: Reels,
        world: World,
        folder: Path,
        pool: int,
        dtype: torch.dtype,
        solver: Callable[[ReelBatch, Tensor], Tensor],
    ) -> None:
        """`solver` is `solve` for a batch and its noise. `folder` must be another whenever its results would be."""
        self._reels, self._world, self._folder = reels, world, folder
        self._pool, self._dtype, self._solver = pool, dtype, solver

    def at(self, step: int) -> Iterator[tuple[ReelBatch, Tensor]]:
        """Each micro-batch, with this step's draws, and its states from the noise to the clip [batch, states, ...]."""
        first = (step - 1) % self._pool + 1
        for batch in self._reels.at(first):
            noise, slots = batch.normal("noise"), range(batch.first_slot, batch.first_slot + len(batch.names))
            paths = [self._folder / f"{first:06}-{slot:04}.safetensors" for slot in slots]
            # A sharded teacher runs on all ranks or on none.
            if all(self._world.gather_objects(all(path.is_file() for path in paths), "finding trajectories")):
                states = torch.stack([tensor_files.open_file(path)[0]["states"].load() for path in paths])
            else:
                states = self._solver(batch, noise).to(self._dtype)
                for path, own in zip(paths, states.cpu(), strict=True):
                    if self._world.sequence.rank == 0 and own.isfinite().all():
                        with files.atomic(path) as draft:
                            tensor_files.save(draft, {"states": own}, {})
            yield replace(batch, key=(batch.key[0], step)), torch.cat([noise[:, None], states.to(noise)], 1)
