"""Autoregressive rollouts: generating a clip block by block, each from the KV cache of the blocks before it."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise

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

    def apply_first_frame(self, latents: Tensor) -> Tensor:
        """Put the given first frame into the current block's latents, if this is the first block."""
        return self.conditioning.apply_first_frame(latents) if self.block == 0 else latents

    @torch.no_grad()
    def velocity(self, noisy: Tensor, sigma: float) -> Tensor:
        """The model's velocity for the current block."""
        conditioning, index, size = self.conditioning, self.cache.index, noisy.shape[2]
        given = conditioning.given_frames if self.block == 0 else 0
        sigmas = noisy.new_full((len(noisy), size if given else 1), sigma)
        sigmas[:, :given] = 0
        _, patch_height, patch_width = self.dit.config.patch_size
        grid = size, noisy.shape[3] // patch_height, noisy.shape[4] // patch_width
        rope = self.dit.angles(grid, noisy.device, tuple(range(index.now, index.now + size)))
        text = conditioning.text[:, conditioning.prompts[self.block], None]
        inputs = self.apply_first_frame(noisy), sigmas, text, rope

        forward = partial(_cached_forward, self.dit, self.cache)
        window_is_full = self.block > 0 and len(index.times) + size == index.window.frames
        if not (self._use_graphs and window_is_full):
            return forward(*inputs)
        if size not in self._graphs:
            self._graphs[size] = GraphedFunction(forward, inputs)
        return self._graphs[size](*inputs)

    def few_steps(self, sigmas: Sequence[float], noises: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
        """Denoise the current block as a few-step student. Returns the last step's input and its clean prediction."""

        def denoise(noisy: Tensor, sigma: float) -> Tensor:
            return self.apply_first_frame(noisy - sigma * self.velocity(noisy, sigma))

        return schedulers.few_step_loop(denoise, sigmas, noises)

    def commit(self, clean: Tensor) -> None:
        """Finish the current block. One more pass, on its clean latents at sigma 0, writes its keys and values."""
        sizes, block = self.conditioning.sizes, self.block
        if block + 1 < len(sizes):
            self.velocity(clean, 0.0)
            index = self.cache.index.advance(sizes[block], sizes[block + 1], after_cut=block in self.conditioning.cuts)
            self.cache.commit(index, lambda shift: self.dit.angles((1, 1, 1), clean.device, (shift,))[0])
        self.block += 1


def self_rollout(
    dit: WanTransformer,
    conditioning: BlockConditioning,
    window: Window,
    sigmas: Sequence[float],
    noises: Sequence[Tensor],
) -> Tensor:
    """A student's own clip, with each block stopped at the last of `sigmas` (Huang et al., "Self Forcing").

    Only that last step takes gradients. It runs again for all blocks at once, each on the cache that it had, so that a
    sharded model sees one forward pass for one backward pass. `noises` holds a whole clip's noise for each step.
    """
    cache = KVCache(CacheIndex(window))
    rollout = Rollout(dit, conditioning, cache)
    snapshots, inputs, outputs = [], [], []
    for span in conditioning.spans:
        snapshots.append(cache.snapshot())
        noisy, clean = rollout.few_steps(sigmas, (noise[:, :, span] for noise in noises))
        rollout.commit(clean)
        inputs.append(noisy)
        outputs.append(clean)
    del rollout, cache  # frees the last block's keys and values, which nothing attends to
    if not torch.is_grad_enabled():
        return torch.cat(outputs, 2)

    noisy = torch.cat(inputs, 2)
    sigma = schedulers.batch_sigma(noisy, sigmas[-1])
    with dit.reserving(kv_cache.nbytes(snapshots)):
        velocity = forcing.from_caches(dit, noisy, sigma, conditioning, snapshots)
    return conditioning.apply_first_frame(schedulers.predict_clean(noisy, velocity, sigma))


def frames_cached(sizes: Sequence[int], window: Window) -> int:
    """How many frames' keys and values `self_rollout` holds at its end. A shifted copy of the keys counts as half."""
    index = CacheIndex(window)
    ever_cached: set[int] = set()
    shifted = 0
    for size, next_size in pairwise(sizes):
        index = index.advance(size, next_size)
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
