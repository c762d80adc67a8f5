"""ODE trajectories of a causal teacher, for initialising a few-step student. Each is solved once and cached on disk."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from reeltune.common import console, files, schedulers
from reeltune.common.causal.batches import MultiShotBatch, MultiShotClips
from reeltune.common.causal.config import StreamingConfig
from reeltune.common.causal.kv_cache import Window
from reeltune.common.data.cache import key
from reeltune.common.distributed.world import World
from reeltune.common.memory.devices import GIB
from reeltune.common.weights import tensor_files

Solver = Callable[[MultiShotBatch, Tensor], Tensor]
"""Gives `solve`'s result for a batch and its starting noise."""


@torch.no_grad()
def solve(teacher: schedulers.Velocity, noise: Tensor, sigmas: Sequence[float], shift: float, steps: int) -> Tensor:
    """Solve the teacher's ODE by Euler's method. Returns [batch, len(sigmas), ...]: the states at `sigmas[1:]` and 0.

    The steps are evenly spaced before the shift, and rounded so that one lands on each of `sigmas`.
    """

    def velocity(latents: Tensor, sigma: float) -> Tensor:
        return teacher(latents, schedulers.batch_sigma(latents, sigma))

    states = [noise]
    for high, low in pairwise(schedulers.shift(sigma, 1 / shift) for sigma in (*sigmas, 0.0)):
        count = max(1, round(steps * (high - low)))
        grid = [schedulers.shift(high + (low - high) * n / count, shift) for n in range(count + 1)]
        states.append(schedulers.euler_loop(velocity, states[-1], grid))
    return torch.stack(states[1:], 1)


class TrajectoryCache:
    """Cycles through the batches of a run's first `pool` steps, and gives each with its trajectories."""

    def __init__(
        self, clips: MultiShotClips, world: World, folder: Path, pool: int, dtype: torch.dtype, solver: Solver
    ) -> None:
        """`folder` holds the files, in `dtype`. It must differ whenever the solver's results would."""
        self._clips, self._world, self._folder = clips, world, folder
        self._pool, self._dtype, self._solver = pool, dtype, solver

    def at(self, step: int) -> Iterator[tuple[MultiShotBatch, Tensor]]:
        """Each micro-batch with its states [batch, states, ...], from the noise to the clip.

        The clips and their noise repeat every `pool` steps. Further random draws from the batch are this step's.
        """
        pool_step = (step - 1) % self._pool + 1
        for batch in self._clips.at(pool_step):
            noise = batch.normal("noise")
            states = self._load_or_solve(pool_step, batch, noise)
            yield replace(batch, key=(batch.key[0], step)), torch.cat([noise[:, None], states.to(noise)], 1)

    def _load_or_solve(self, pool_step: int, batch: MultiShotBatch, noise: Tensor) -> Tensor:
        slots = range(batch.first_slot, batch.first_slot + len(batch.names))
        paths = [self._folder / f"{pool_step:06}-{slot:04}.safetensors" for slot in slots]
        # A sharded teacher must run on all ranks or on none.
        if all(self._world.gather_objects(all(path.is_file() for path in paths), "finding trajectories")):
            return torch.stack([tensor_files.open_file(path)[0]["states"].load() for path in paths])

        states = self._solver(batch, noise).to(self._dtype)
        if self._world.sequence.rank == 0 and not self._clips.probing:
            for path, trajectory in zip(paths, states.cpu(), strict=True):
                if trajectory.isfinite().all():
                    with files.atomic(path) as draft:
                        tensor_files.save(draft, {"states": trajectory}, {})
        return states


@dataclass(frozen=True, match_args=False)  # makes the members read-only, as in a frozen config
class _OdeFlags(Protocol):
    """The part of a recipe's config that decides which trajectories there are."""

    ode_clips: int
    solver_steps: int
    guidance: float | None
    negative_prompt: str
    caption_dropout: float
    scene_cut_prefix: str
    encode_on_the_fly: bool
    steps: int
    batch_size: int
    grad_accum: int


def open_cache(
    run_folder: Path,
    cfg: _OdeFlags,
    streaming: StreamingConfig,
    clips: MultiShotClips,
    world: World,
    dtype: torch.dtype,
    solver: Solver,
    window: Window | None = None,
) -> TrajectoryCache:
    """A run's cache of --ode-clips trajectories. Its folder's name is a hash of the inputs that a resume may change.

    `window` is the teacher's, if it hides any frames.
    """
    seen = [(window.frames, window.sink, window.fixed_sink)] if window else []
    solver_inputs = cfg.guidance, cfg.solver_steps, streaming.shift, cfg.negative_prompt, *seen
    data_inputs = clips.fingerprint, cfg.caption_dropout, cfg.scene_cut_prefix, cfg.encode_on_the_fly
    folder = run_folder / "trajectories" / key(solver_inputs, data_inputs)[:12]
    global_batch = cfg.batch_size * cfg.grad_accum * world.dp_size
    pool = math.ceil(cfg.ode_clips / global_batch)
    solving = min(pool, cfg.steps)
    size = solving * global_batch * len(streaming.levels) * math.prod(clips.shape) * dtype.itemsize
    console.say(f"The first {solving} steps solve trajectories, and keep {size / GIB:.2f} GiB of them in {folder}.")
    return TrajectoryCache(clips, world, folder, pool, dtype, solver)
