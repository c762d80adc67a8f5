"""Making a clip block by block, each from the cached keys and values of those before it."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from reeltune.common import schedulers
from reeltune.common.attention import Attention, Dense, Grid
from reeltune.common.causal import cache, forcing
from reeltune.common.causal.cache import Cache, Frame, Window
from reeltune.common.causal.conditioning import BlockConditioning
from reeltune.common.models.wan.layout import AttentionLayout


class Rollout:
    """One model on its way through a script. Nothing here takes gradients."""

    def __init__(self, dit: Any, script: BlockConditioning, window: Window) -> None:
        self.dit, self.script, self.cache = dit, script, Cache(window)
        self.block = self.time = 0

    def impose(self, latents: Tensor) -> Tensor:
        return self.script.impose(latents) if self.block == 0 else latents

    def velocity(self, noisy: Tensor, sigma: float) -> Tensor:
        """Of the current block."""
        return self._forward(noisy, sigma, None)

    def few_steps(self, sigmas: Sequence[float], noises: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
        """A student's loop: predict the clean block, then noise it afresh. Returns the last input and prediction."""
        noisy = clean = None
        for sigma, noise in zip(sigmas, noises, strict=False):
            noisy = noise if clean is None else torch.lerp(clean, noise, sigma)
            clean = self.impose(noisy - sigma * self.velocity(noisy, sigma))
        assert noisy is not None and clean is not None
        return noisy, clean

    def commit(self, clean: Tensor) -> None:
        """Go on to the next block. It sees this one through a further pass, on the finished latents at sigma 0."""
        size, following = self.script.sizes[self.block], self.script.sizes[self.block + 1 : self.block + 2]
        if following:
            written: list[tuple[Tensor, Tensor]] = []
            self._forward(clean, 0.0, written)
            keys, values = (zip(*(x.chunk(size, 1) for x in xs), strict=True) for xs in zip(*written, strict=True))
            frames = [
                Frame(time, torch.stack(k), torch.stack(v))
                for time, (k, v) in enumerate(zip(keys, values, strict=True), self.time)
            ]
            self.cache = self.cache.extended(
                frames,
                self.block in self.script.cuts,
                following[0],
                lambda step: self.dit.angles((1, 1, 1), clean.device, (step,))[0],
            )
        self.block, self.time = self.block + 1, self.time + size

    @torch.no_grad()
    def _forward(self, latents: Tensor, sigma: float, written: list[tuple[Tensor, Tensor]] | None) -> Tensor:
        script, size = self.script, latents.shape[2]
        given = script.given if self.block == 0 else 0
        levels = latents.new_full((len(latents), size if given else 1), sigma)
        levels[:, :given] = 0
        attention = _Cached(range(self.time, self.time + size), script.prompts[self.block], self.cache, written)
        return self.dit(self.impose(latents), levels, {"text": script.text}, attention=attention)


def self_rollout(
    dit: Any, script: BlockConditioning, window: Window, sigmas: Sequence[float], noises: Sequence[Tensor]
) -> Tensor:
    """A student's clip, with each block stopped at the last of `sigmas` (Huang et al., "Self Forcing").

    Only that last step takes gradients. It is run again for all blocks at once, each on the cache that it had, so
    that a sharded model sees one forward pass for one backward pass. `noises` holds a whole clip for each step.
    """
    rollout, caches, inputs, outputs = Rollout(dit, script, window), [], [], []
    for span in script.spans:
        caches.append(rollout.cache)
        noisy, clean = rollout.few_steps(sigmas, (noise[:, :, span] for noise in noises))
        rollout.commit(clean)
        inputs.append(noisy)
        outputs.append(clean)
    if not torch.is_grad_enabled():
        return torch.cat(outputs, 2)

    noisy, budget = torch.cat(inputs, 2), dit.activation_budget
    sigma = noisy.new_full((len(noisy),), sigmas[-1])
    dit.activation_budget = budget and max(0, budget - cache.nbytes(caches))
    try:
        velocity = forcing.replayed(dit, noisy, sigma, script, caches)
    finally:
        dit.activation_budget = budget
    return script.impose(schedulers.predict_clean(noisy, velocity, sigma))


def frames_cached(sizes: Sequence[int], window: Window) -> int:
    """How many frames' keys and values `self_rollout` holds at its end. A moved frame's new keys count as a half."""
    held: list[int] = []
    ever: set[int] = set()
    now = moved = 0
    for size, coming in pairwise(sizes):
        held = window.kept([*held, *range(now, now := now + size)], range(0), coming)
        moved += sum(time != place for place, time in enumerate(held, now - len(held)))
        ever.update(held)
    return len(ever) + -(-moved // 2)


class _Cached(AttentionLayout):
    def __init__(self, times: range, prompt: int, cache: Cache, written: list[tuple[Tensor, Tensor]] | None) -> None:
        super().__init__(times, [prompt] * len(times))
        self.cache, self.written = cache, written

    def layer(self, index: int, dense: Dense) -> Attention:
        def attend(q: Tensor, k: Tensor, v: Tensor, *, grid: Grid) -> Tensor:
            if self.written is not None:
                self.written.append((k, v))
            return dense(q, *self.cache.before(index, [k], [v]))

        return attend
