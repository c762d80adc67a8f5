"""Training passes of a causal model: teacher forcing, diffusion forcing, and passes on KV caches.

Each function runs all blocks of a clip in one forward pass, and returns the velocity of `noisy`. Noise levels `sigma`
are [batch], or [batch, blocks].
"""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from itertools import groupby, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.common.attention import Attention, Dense, Grid
from reeltune.common.attention.block_causal import KeyRange, Segment, block_causal
from reeltune.common.causal.conditioning import BlockConditioning
from reeltune.common.causal.kv_cache import CacheIndex, KVCache, Window
from reeltune.common.models.wan.layout import AttentionLayout, time_shift
from reeltune.common.schedulers import Velocity, classifier_free_guidance

Network = Callable[..., Tensor]
"""A Wan transformer, perhaps inside a backend's wrapper or with its adapters bound."""


def teacher_forced(
    dit: Network,
    noisy: Tensor,
    sigma: Tensor,
    conditioning: BlockConditioning,
    clean: Tensor,
    window: Window | None = None,
    clean_sigma: Tensor | None = None,
) -> Tensor:
    """Teacher forcing: each noisy block attends to itself and to the earlier blocks of `clean`, as if they were cached.

    The noisy and clean copies alternate block by block, so that sequence parallelism gives each rank an equal share of
    both. The last clean block is left out, since nothing attends to it.

    With a `window`, a block sees only what that cache would hold. `clean_sigma` is the noise level of `clean`, for a
    student whose cache is noisy.
    """
    noisy, sigma = _with_given_frame(noisy, sigma, conditioning)
    clean_sigma = sigma.new_zeros(len(sigma)) if clean_sigma is None else clean_sigma
    copies = (noisy, sigma), _with_given_frame(clean, clean_sigma, conditioning)
    order = [(block, is_clean) for block in range(len(conditioning.sizes)) for is_clean in (False, True)][:-1]
    spans = conditioning.spans
    latents = torch.cat([copies[is_clean][0][:, :, spans[block]] for block, is_clean in order], 2)
    sigmas = torch.cat([copies[is_clean][1][:, spans[block]] for block, is_clean in order], 1)
    layout = _BlockCausalLayout(conditioning, order, window=window)
    velocity = dit(latents, sigmas, {"text": conditioning.text}, attention=layout)
    by_block = velocity.split([conditioning.sizes[block] for block, _ in order], 2)
    return torch.cat(by_block[::2], 2)


def diffusion_forced(
    dit: Network, noisy: Tensor, sigma: Tensor, conditioning: BlockConditioning, window: Window | None = None
) -> Tensor:
    """Diffusion forcing (Chen et al.): each block attends to itself and to the noisy blocks before it."""
    layout = _BlockCausalLayout(conditioning, [(block, True) for block in range(len(conditioning.sizes))], (), window)
    return dit(*_with_given_frame(noisy, sigma, conditioning), {"text": conditioning.text}, attention=layout)


def from_caches(
    dit: Network, noisy: Tensor, sigma: Tensor, conditioning: BlockConditioning, caches: Sequence[KVCache]
) -> Tensor:
    """Each block attends to itself and to its own KV cache. No gradient flows into the caches."""
    layout = _BlockCausalLayout(conditioning, [(block, False) for block in range(len(conditioning.sizes))], caches)
    return dit(*_with_given_frame(noisy, sigma, conditioning), {"text": conditioning.text}, attention=layout)


def bidirectional(dit: Network, noisy: Tensor, sigma: Tensor, conditioning: BlockConditioning) -> Tensor:
    """Full attention, as in plain Wan, while each block still reads its own prompt.

    A given first frame is part of neither `noisy` nor the result.
    """
    given = conditioning.given_frames
    prompts = [p for p, size in zip(conditioning.prompts, conditioning.sizes, strict=True) for _ in range(size)]
    latents, sigmas = _with_given_frame(F.pad(noisy, (0, 0, 0, 0, given, 0)), sigma, conditioning)
    layout = AttentionLayout(range(len(prompts)), prompts)
    return dit(latents, sigmas, {"text": conditioning.text}, attention=layout)[:, :, given:]


def guided(
    velocity: Callable[..., Tensor], conditioning: BlockConditioning, negative: Tensor, scale: float
) -> Velocity:
    """Classifier-free guidance for a function of (noisy, sigma, conditioning). A `scale` of 1 is no guidance."""
    unconditional = conditioning.with_prompt(negative)
    return classifier_free_guidance(
        lambda noisy, sigma: velocity(noisy, sigma, conditioning),
        lambda noisy, sigma: velocity(noisy, sigma, unconditional),
        scale,
    )


def _with_given_frame(noisy: Tensor, sigma: Tensor, conditioning: BlockConditioning) -> tuple[Tensor, Tensor]:
    """The latents and each frame's noise level, with any given first frame in its place at sigma 0."""
    given = conditioning.given_frames
    return conditioning.apply_first_frame(noisy), F.pad(conditioning.per_frame(sigma)[:, given:], (given, 0))


class _BlockCausalLayout(AttentionLayout):
    """Block-causal attention. `order` lists the pass's blocks, each with whether later ones attend to it."""

    def __init__(
        self,
        conditioning: BlockConditioning,
        order: list[tuple[int, bool]],
        caches: Sequence[KVCache] = (),
        window: Window | None = None,
    ) -> None:
        sizes = conditioning.sizes
        starts = [cache.index.now for cache in caches] or [span.start for span in conditioning.spans]
        frames = [(starts[block] + offset, block) for block, _ in order for offset in range(sizes[block])]
        super().__init__([time for time, _ in frames], [conditioning.prompts[block] for _, block in frames])
        self.sizes, self.order, self.caches, self.window = sizes, tuple(order), caches, window

    @property
    def graph_key(self) -> Hashable:
        return None if self.caches else (self.sizes, self.order, self.window)

    def layer(self, index: int, dense: Dense) -> Attention:
        def attend(q: Tensor, k: Tensor, v: Tensor, *, grid: Grid) -> Tensor:
            area = grid[1] * grid[2]
            windows = {
                block: tuple(
                    KeyRange(area * start, area * stop, time_shift(shift, k.shape[-1], k.device) if shift else None)
                    for start, stop, shift in runs
                )
                for block, runs in _visible_frames(self.sizes, self.order, self.window).items()
            }
            segments = []
            for block, shared in self.order:
                history = self.caches[block].history(index) if self.caches else None
                segments.append(Segment(self.sizes[block] * area, shared, history, windows.get(block)))
            return block_causal(q, k, v, segments, dense)

        return attend


@lru_cache(16)
def _visible_frames(
    sizes: tuple[int, ...], order: tuple[tuple[int, bool], ...], window: Window | None
) -> dict[int, list[tuple[int, int, int]]]:
    """For each block that no longer sees all earlier ones: the runs of the pass's frames that its cache would hold.

    A run is its start, its stop, and how far its keys move in time.
    """
    if window is None:
        return {}
    is_shared = [shared for block, shared in order for _ in range(sizes[block])]
    place_of_time = [place for place, shared in enumerate(is_shared) if shared]
    index, visible = CacheIndex(window), {}
    for block, (size, next_size) in enumerate(pairwise(sizes), 1):
        index = index.advance(size, next_size)
        if len(index.times) < index.now:
            frames = [(place_of_time[time], shift) for time, shift in zip(index.times, index.shifts, strict=True)]
            groups = groupby(enumerate(frames), lambda item: (item[1][0] - item[0], item[1][1]))
            runs = ([frame for _, frame in group] for _, group in groups)
            visible[block] = [(run[0][0], run[-1][0] + 1, run[0][1]) for run in runs]
    return visible
