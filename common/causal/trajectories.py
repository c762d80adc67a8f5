"""A causal teacher's paths from noise to a clip. Each is solved when it is first needed, and then kept on disk."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reeltune.common import console, files, schedulers
from reeltune.common.causal.batches import MultiShotBatch, MultiShotClips
from reeltune.common.causal.sampler import Streaming
from reeltune.common.data.cache import key
from reeltune.common.distill import Velocity
from reeltune.common.distributed.world import World
from reeltune.common.memory.devices import GIB
from reeltune.common.weights import tensor_files

Solver = Callable[[MultiShotBatch, Tensor], Tensor]
"""`solve` for a batch and its noise."""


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
        self, reels: MultiShotClips, world: World, folder: Path, pool: int, dtype: torch.dtype, solver: Solver
    ) -> None:
        """`folder` must be another whenever the solver's results would be."""
        self._reels, self._world, self._folder = reels, world, folder
        self._pool, self._dtype, self._solver = pool, dtype, solver

    def at(self, step: int) -> Iterator[tuple[MultiShotBatch, Tensor]]:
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


def kept_in(
    run_folder: Path, cfg: Any, how: Streaming, reels: MultiShotClips, world: World, dtype: torch.dtype, solver: Solver
) -> Trajectories:
    """--ode-clips paths, in a folder that is named by all that they depend on and that a resume may change."""
    solved = cfg.guidance, cfg.solver_steps, how.shift, cfg.negative_prompt
    given = reels.fingerprint, cfg.caption_dropout, cfg.scene_cut_prefix, cfg.encode_on_the_fly
    folder = run_folder / "trajectories" / key(solved, given)[:12]
    batch = cfg.batch_size * cfg.grad_accum * world.dp_size
    pool = math.ceil(cfg.ode_clips / batch)
    solving = min(pool, cfg.steps)
    size = solving * batch * len(how.sigmas) * math.prod(reels.shape) * dtype.itemsize
    console.say(f"The first {solving} steps solve trajectories, and keep {size / GIB:.2f} GiB of them in {folder}.")
    return Trajectories(reels, world, folder, pool, dtype, solver)
