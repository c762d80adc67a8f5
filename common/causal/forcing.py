"""All blocks of a clip in one forward pass. Each function returns the velocity of `noisy`.

Noise levels are [batch], or [batch, blocks].
"""

from collections.abc import Callable, Hashable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.common.attention import Attention, Dense, Grid
from reeltune.common.attention.block_causal import Run, block_causal
from reeltune.common.causal.cache import Cache
from reeltune.common.causal.conditioning import BlockConditioning
from reeltune.common.distill import Velocity
from reeltune.common.models.guidance import steered
from reeltune.common.models.wan.layout import AttentionLayout

Network = Callable[..., Tensor]
"""A Wan transformer, perhaps inside a backend's wrapper or with its adapters bound."""


def teacher_forced(dit: Network, noisy: Tensor, sigma: Tensor, script: BlockConditioning, clean: Tensor) -> Tensor:
    """Each block sees itself and the blocks of `clean` before it, as it would see them in the cache.

    The copies alternate block by block, so the ranks of a sequence group get equal shares of both, each for its own
    stretch of the clip. The last clean block is left out, since nothing sees it.
    """
    noisy, sigma = _given(noisy, sigma, script)
    copies = (noisy, sigma), (script.impose(clean), torch.zeros_like(sigma))
    order = [(block, is_clean) for block in range(len(script.sizes)) for is_clean in (False, True)][:-1]
    spans = script.spans
    latents = torch.cat([copies[is_clean][0][:, :, spans[block]] for block, is_clean in order], 2)
    levels = torch.cat([copies[is_clean][1][:, spans[block]] for block, is_clean in order], 1)
    velocity = dit(latents, levels, {"text": script.text}, attention=_Blocks(script, order))
    return torch.cat(velocity.split([script.sizes[block] for block, _ in order], 2)[::2], 2)


def diffusion_forced(dit: Network, noisy: Tensor, sigma: Tensor, script: BlockConditioning) -> Tensor:
    """Each block sees itself and the noisy blocks before it (Chen et al., "Diffusion Forcing")."""
    order = [(block, True) for block in range(len(script.sizes))]
    return dit(*_given(noisy, sigma, script), {"text": script.text}, attention=_Blocks(script, order))


def replayed(dit: Network, noisy: Tensor, sigma: Tensor, script: BlockConditioning, caches: Sequence[Cache]) -> Tensor:
    """Each block sees itself and its own cache, through which no gradient flows."""
    order = [(block, False) for block in range(len(script.sizes))]
    return dit(*_given(noisy, sigma, script), {"text": script.text}, attention=_Blocks(script, order, caches))


def bidirectional(dit: Network, noisy: Tensor, sigma: Tensor, script: BlockConditioning) -> Tensor:
    """Every frame sees every other, as in plain Wan, but each block still reads its own prompt.

    A given frame is in neither `noisy` nor the result.
    """
    prompts = [prompt for prompt, size in zip(script.prompts, script.sizes, strict=True) for _ in range(size)]
    whole = _given(F.pad(noisy, (0, 0, 0, 0, script.given, 0)), sigma, script)
    return dit(*whole, {"text": script.text}, attention=AttentionLayout(range(len(prompts)), prompts))[
        :, :, script.given :
    ]


def guided(velocity: Callable[..., Tensor], script: BlockConditioning, negative: Tensor, scale: float) -> Velocity:
    """Classifier-free guidance for a function of (noisy, sigma, script). A `scale` of 1 is none."""
    unwanted = script.saying(negative)
    return steered(lambda *at: velocity(*at, script), lambda *at: velocity(*at, unwanted), scale)


def _given(noisy: Tensor, sigma: Tensor, script: BlockConditioning) -> tuple[Tensor, Tensor]:
    """The latents and each frame's level, where a given frame is clean."""
    return script.impose(noisy), F.pad(script.per_frame(sigma)[:, script.given :], (script.given, 0))


class _Blocks(AttentionLayout):
    """`order` lists the blocks of the pass, each with whether the later ones see it."""

    def __init__(self, script: BlockConditioning, order: list[tuple[int, bool]], caches: Sequence[Cache] = ()) -> None:
        spans = script.spans
        frames = [(time, block) for block, _ in order for time in range(spans[block].start, spans[block].stop)]
        super().__init__([time for time, _ in frames], [script.prompts[block] for _, block in frames])
        self.sizes, self.order, self.caches = script.sizes, order, caches

    @property
    def kind(self) -> Hashable:
        return None if self.caches else (self.sizes, tuple(self.order))

    def layer(self, index: int, dense: Dense) -> Attention:
        def attend(q: Tensor, k: Tensor, v: Tensor, *, grid: Grid) -> Tensor:
            runs = [
                Run(
                    self.sizes[block] * grid[1] * grid[2],
                    shared,
                    self.caches[block].history(index) if self.caches else None,
                )
                for block, shared in self.order
            ]
            return block_causal(q, k, v, runs, dense)

        return attend
