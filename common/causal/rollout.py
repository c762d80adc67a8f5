"""Autoregressive rollouts: generating a clip block by block, each from the KV cache of the blocks before it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from reeltune.common import schedulers
from reeltune.common.attention import Attention, Dense, Grid
from reeltune.common.causal import forcing, kv_cache
from reeltune.common.causal.conditioning import BlockConditioning
from reeltune.common.causal.kv_cache import CacheIndex, KVCache, StaticKVCache, Window
from reeltune.common.memory.cuda_graphs import GraphedFunction
from reeltune.common.models.wan import WanTransformer
from reeltune.common.models.wan.layout import AttentionLayout

StudentSolver = Literal["renoise", "unipc"]


@dataclass(frozen=True)
class Schedule:
    """The passes that a few-step student makes for each block."""

    sigmas: tuple[float, ...]
    first_sigmas: tuple[float, ...] = ()
    """The first block's noise levels, if it has its own."""
    solver: StudentSolver = "renoise"
    """Between steps, `renoise` adds fresh noise to the prediction, and `unipc` takes a step of that ODE solver."""
    noisy_cache: bool = False
    """The last step's keys and values are the cache, so the clean block needs no pass (as in Causal-rCM)."""

    def of(self, block: int) -> tuple[float, ...]:
        """A block's noise levels."""
        return (block == 0 and self.first_sigmas) or self.sigmas


class Step(NamedTuple):
    """One denoising step of a block: its input, its noise level, and the clean latents that it predicts."""

    noisy: Tensor
    sigma: float
    clean: Tensor


class Rollout:
    """One model's progress through a clip: denoise the current block, `commit` it, and go on. It takes no gradients."""

    def __init__(
        self, dit: WanTransformer, conditioning: BlockConditioning, cache: KVCache | StaticKVCache, graphs: bool = False
    ) -> None:
        """`graphs` runs the passes as CUDA graphs once the window is full, when they all have the same shapes.

        That needs a static cache, and weights that stay in place on one GPU. A pass of the 1.3B is a thousand kernels
        in 55 ms, and a slow host takes longer than that to launch them.
        """
        if graphs and not isinstance(cache, StaticKVCache):
            raise ValueError("CUDA graphs need a StaticKVCache, whose tensors do not move")
        self.dit, self.conditioning, self.cache = dit, conditioning, cache
        self.block = 0
        self._use_graphs = graphs
        self._graphs: dict[int, GraphedFunction] = {}
        """By block size."""
        self._recent: list[Tensor] = []
        """The latest clean frames, for `_recache`."""

    def apply_first_frame(self, latents: Tensor) -> Tensor:
        """Put the given first frame into the current block's latents, if this is the first block."""
        return self.conditioning.apply_first_frame(latents) if self.block == 0 else latents

    @torch.no_grad()
    def velocity(self, noisy: Tensor, sigma: float) -> Tensor:
        """The model's velocity for the current block."""
        index, size = self.cache.index, noisy.shape[2]
        inputs = self._inputs(noisy, sigma)
        forward = partial(_cached_forward, self.dit, self.cache)
        window_is_full = self.block > 0 and len(index.times) + size == index.window.frames
        if not (self._use_graphs and window_is_full):
            return forward(*inputs)
        if size not in self._graphs:
            self._graphs[size] = GraphedFunction(forward, inputs)
        return self._graphs[size](*inputs)

    def denoise(self, schedule: Schedule, noises: Iterable[Tensor], count: int | None = None) -> list[Step]:
        """Denoise the current block as a few-step student, for `count` steps or all of them."""
        sigmas, steps = schedule.of(self.block), []

        def velocity(noisy: Tensor, sigma: float) -> Tensor:
            prediction = self.velocity(noisy, sigma)
            steps.append(Step(noisy, sigma, self.apply_first_frame(noisy - sigma * prediction)))
            return prediction

        def predict_clean(noisy: Tensor, sigma: float) -> Tensor:
            velocity(noisy, sigma)
            return steps[-1].clean

        if schedule.solver == "renoise":
            schedulers.few_step_loop(predict_clean, sigmas[:count], noises)
        else:
            # The solver's last step goes to sigma 0. It shows the model whole timesteps, but steps by the exact ones.
            end = schedulers.solver_loop(velocity, next(iter(noises)), schedulers.unipc(sigmas), count)
            if len(steps) == len(sigmas):
                steps[-1] = steps[-1]._replace(clean=self.apply_first_frame(end))
        return steps

    def few_steps(self, sigmas: Sequence[float], noises: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
        """`denoise` at these noise levels. Returns the last step's input and its clean prediction."""
        last = self.denoise(Schedule(tuple(sigmas)), noises)[-1]
        return last.noisy, last.clean

    def commit(self, clean: Tensor, noisy_cache: bool = False) -> None:
        """Finish the current block. One more pass, on its clean latents at sigma 0, writes its keys and values.

        With `noisy_cache` there is no such pass, and those of the latest one stay.
        """
        sizes, cuts = self.conditioning.sizes, self.conditioning.cuts
        window, block = self.cache.index.window, self.block
        if window.recache:
            self._recent = [*self._recent, *clean.split(1, 2)][-window.frames :]
        if block + 1 == len(sizes):
            self.block += 1
        elif window.recache and block + 1 in cuts:
            self.block += 1
            self._recache()
        else:
            if not noisy_cache:
                self.velocity(clean, 0.0)
            self._store(self.cache.index.advance(sizes[block], sizes[block + 1], after_cut=block in cuts))
            self.block += 1
            if self.block in cuts:
                self.skip_to(self.cache.index.now + window.shot_gap)

    def skip_to(self, time: int) -> None:
        """Put the current block at this time, which leaves a gap after the cached frames."""
        if time != self.cache.index.now:
            self.cache.index = replace(self.cache.index, now=time)
            self._store(self.cache.index)

    @torch.no_grad()
    def _recache(self) -> None:
        """LongLive's KV recache: the window's frames run again under the new prompt, together and at sigma 0.

        Once the stream is longer than the window, the sink keeps its keys and values.
        """
        index, window = self.cache.index, self.cache.index.window
        now = index.now + self.conditioning.sizes[self.block - 1]
        start = 0 if now <= window.frames else now - (window.frames - window.sink)
        self.cache.index = replace(index, now=start)
        self._store(CacheIndex(window, start, tuple(time for time in index.times if time < min(window.sink, start))))
        _cached_forward(self.dit, self.cache, *self._inputs(torch.cat(self._recent[start - now :], 2), 0.0))
        self._store(self.cache.index.advance(now - start, self.conditioning.sizes[self.block]))

    def _store(self, index: CacheIndex) -> None:
        device = self.conditioning.text.device
        self.cache.commit(index, lambda shift: self.dit.angles((1, 1, 1), device, (shift,))[0])

    def _inputs(self, latents: Tensor, sigma: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The tensors that `_cached_forward` takes, for frames from the cache's `now` on under the current prompt."""
        conditioning, now, size = self.conditioning, self.cache.index.now, latents.shape[2]
        given = conditioning.given_frames if self.block == 0 else 0
        sigmas = latents.new_full((len(latents), size if given else 1), sigma)
        sigmas[:, :given] = 0
        _, patch_height, patch_width = self.dit.config.patch_size
        grid = size, latents.shape[3] // patch_height, latents.shape[4] // patch_width
        rope = self.dit.angles(grid, latents.device, tuple(range(now, now + size)))
        text = conditioning.text[:, conditioning.prompts[self.block], None]
        return self.apply_first_frame(latents), sigmas, text, rope


class Past(NamedTuple):
    """The blocks with which a rollout begins, which were generated earlier."""

    clean: Tensor
    context: Tensor
    """What their keys and values are computed from: `clean`, or with a noisy cache, the last step's input."""
    times: tuple[int, ...]
    """The time at which each block begins, and then that of the first new block."""


class Generated(NamedTuple):
    """The new blocks of a student's rollout, each [batch, channels, frames, height, width]."""

    sample: Tensor
    """The predictions at the exit step. Only these have gradients."""
    clean: Tensor
    """The predictions at the last step that ran."""
    context: Tensor
    """As in `Past`."""


def generate(
    dit: WanTransformer,
    conditioning: BlockConditioning,
    window: Window,
    schedule: Schedule,
    noises: Sequence[Tensor],
    exits: tuple[int, int],
    past: Past | None = None,
) -> Generated:
    """A student's own clip, with each block stopped at an exit step (Huang et al., "Self Forcing").

    `exits` counts the steps of the first block and of the later ones. A noisy cache needs the last step's keys and
    values, so there the blocks run on. `noises` holds noise for each step, which ends with the clip's last frame.

    Only the exit step takes gradients. It runs again for all new blocks at once, each on the cache that it had, so that
    a sharded model sees one forward pass for one backward pass.
    """
    cache = KVCache(CacheIndex(window, now=past.times[0] if past else 0))
    rollout, spans, total = Rollout(dit, conditioning, cache), conditioning.spans, sum(conditioning.sizes)
    if past:
        for span, time in zip(spans, past.times[1:], strict=False):
            if schedule.noisy_cache:  # without a sink, the past need not begin with the stream's first block
                rollout.velocity(past.context[:, :, span], schedule.of(int(cache.index.now > 0))[-1])
            rollout.commit(past.clean[:, :, span], schedule.noisy_cache)
            rollout.skip_to(time)

    new = conditioning.from_block(rollout.block)
    snapshots, exited, last = [], [], []
    for span in spans[rollout.block :]:
        snapshots.append(cache.snapshot())
        count = exits[rollout.block > 0]
        own = (noise.narrow(2, span.start - total, span.stop - span.start) for noise in noises)
        steps = rollout.denoise(schedule, own, None if schedule.noisy_cache else count)
        rollout.commit(steps[-1].clean, schedule.noisy_cache)
        exited.append(steps[count - 1])
        last.append(steps[-1])
    del rollout, cache  # frees the last block's keys and values, which nothing attends to

    clean = torch.cat([step.clean for step in last], 2)
    context = torch.cat([step.noisy for step in last], 2) if schedule.noisy_cache else clean
    if not torch.is_grad_enabled():
        return Generated(torch.cat([step.clean for step in exited], 2), clean, context)
    noisy = torch.cat([step.noisy for step in exited], 2)
    sigma = torch.stack([schedulers.batch_sigma(noisy, step.sigma) for step in exited], 1)
    with dit.reserving(kv_cache.nbytes(snapshots)):
        velocity = forcing.from_caches(dit, noisy, sigma, new, snapshots)
    sample = new.apply_first_frame(schedulers.predict_clean(noisy, velocity, new.per_frame(sigma)))
    return Generated(sample, clean, context)


def self_rollout(
    dit: WanTransformer,
    conditioning: BlockConditioning,
    window: Window,
    sigmas: Sequence[float],
    noises: Sequence[Tensor],
) -> Tensor:
    """The sample of `generate` when every block takes the steps `sigmas`, and exits at the last."""
    return generate(dit, conditioning, window, Schedule(tuple(sigmas)), noises, (len(sigmas), len(sigmas))).sample


def frames_cached(sizes: Sequence[int], window: Window, first: int = 0) -> int:
    """How many frames' keys and values `generate` holds at its end, if the blocks from `first` on are new.

    A shifted copy of the keys counts as half.
    """
    index = CacheIndex(window)
    ever_cached: set[int] = set()
    shifted = 0
    for block, (size, next_size) in enumerate(pairwise(sizes), 1):
        index = index.advance(size, next_size)
        if block >= first:
            ever_cached.update(index.times)
            shifted += sum(shift != 0 for shift in index.shifts)
    return len(ever_cached) + (shifted + 1) // 2


def _cached_forward(
    dit: WanTransformer, cache: KVCache | StaticKVCache, latents: Tensor, sigma: Tensor, text: Tensor, rope: Tensor
) -> Tensor:
    """One block's forward pass. All that changes from block to block is a tensor argument, as a CUDA graph needs."""
    return dit(latents, sigma, {"text": text}, attention=_CachedLayout(cache, latents.shape[2], rope))


class _CachedLayout(AttentionLayout):
    """One block of `frames` frames under one prompt, attending to the cache and to itself."""

    def __init__(self, cache: KVCache | StaticKVCache, frames: int, rope: Tensor) -> None:
        super().__init__(range(frames), [0] * frames)
        self._cache, self._rope = cache, rope

    def rope(self, table: Callable[[tuple[int, ...]], Tensor]) -> Tensor:
        return self._rope

    def layer(self, index: int, dense: Dense) -> Attention:
        def attend(q: Tensor, k: Tensor, v: Tensor, *, grid: Grid) -> Tensor:
            return dense(q, *self._cache.update(index, k, v, grid[1] * grid[2]))

        return attend
