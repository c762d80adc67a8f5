"""Dense self-attention with an exact forward pass and a sampled backward pass: --attention-backward.

Most pairs of a query tile and a key tile carry almost no attention. The backward pass skips most pairs at random, and
weights the others by the inverse of their chance, so the gradient is unbiased. Pankov and Harik ("SUS backprop") do
this for single attention weights in language models.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reeltune.common import console, rng
from reeltune.common.attention import aten
from reeltune.common.attention.dense import Attention, Dense, Grid
from reeltune.kernels import block_sparse, block_sparse_tiles, sampled_backward, sampled_pairs

MIN_TILES = 96
"""With fewer tiles, attention is a small part of a step, and sampling it adds more variance than it saves time."""


class SampledBackward:
    """A model's setting for its next forward passes. `Role.update` makes it, and outside of an update it is exact.

    A forward pass calls `draw` once, and gives each block `attention(dense, draws, block)`.
    """

    edge = block_sparse_tiles.EDGE
    """A tile is a cube of this many tokens a side. The kernels have one size, and the reference serves any other."""

    def __init__(self) -> None:
        self.share = 1.0
        self.why_exact: str | None = None
        """Why the last micro-batch had nothing to sample, whatever its share. None if it had."""
        self._only_if_faster, self._first_slot, self._passes = False, 0, 0
        self._key: tuple[int | str, ...] | None = None
        self._said: set[str] = set()

    @contextmanager
    def micro_batch(
        self, share: float, key: tuple[int | str, ...], first_slot: int = 0, only_if_faster: bool = False
    ) -> Iterator[None]:
        """Passes inside keep `share` of the pairs. Their draws follow from `key` and each sample's slot."""
        self.share, self._key, self._first_slot, self._only_if_faster = share, key, first_slot, only_if_faster
        self._passes, self.why_exact = 0, "this model has no dense self-attention that can be sampled"
        try:
            yield
        finally:
            self.share, self._key = 1.0, None

    def draw(
        self, shape: tuple[int, int, int, int], grid: Grid, dtype: torch.dtype, device: torch.device
    ) -> Tensor | None:
        """A pass's random numbers, [batch, blocks, heads, tiles], or None if it is exact.

        `shape` is (batch, blocks, heads, head size), with the heads of all ranks.
        """
        if self._key is None or not torch.is_grad_enabled():
            return None
        batch, blocks, heads, head_size = shape
        tiles, fused = math.ceil(math.prod(grid) / self.edge**3), _fused(self.edge, device, dtype, head_size)
        slow = self.why_not_faster(tiles, fused)
        if tiles == 1 or (slow and self._only_if_faster):
            self.why_exact = self.why_exact and slow
            return None
        self.why_exact = None
        if self.share == 1:
            return None
        if slow and slow not in self._said:
            self._said.add(slow)
            console.warn(f"--attention-backward {self.share:g} saves no time here: {slow}. auto would stay exact.")
        self._passes += 1  # a gradient that crosses a block twice must meet independent draws
        draws = torch.empty(batch, blocks, heads, tiles, dtype=torch.int32)
        for slot, row in enumerate(draws, self._first_slot):
            row.random_(sampled_pairs.CERTAIN, generator=rng.generator(*self._key, slot, self._passes))
        return (draws.pin_memory() if device.type == "cuda" else draws).to(device, non_blocking=True)

    def attention(self, dense: Dense, draws: Tensor | None, block: int) -> Attention:
        """One block's self-attention. `draws` has this rank's heads only."""
        return dense if draws is None else Sampled(dense, self.share, draws[:, block], self.edge)

    def why_not_faster(self, tiles: int, fused: bool) -> str | None:
        """The reason why sampling a grid of so many tiles would not pay, if there is one."""
        if tiles < MIN_TILES:
            return f"attention is cheap on stills and clips of under {MIN_TILES * self.edge**3:,} tokens"
        if not fused:
            return f"its Triton kernels need a GPU, 16-bit numbers and a head size in {block_sparse.HEAD_SIZES}"
        return None


@dataclass(frozen=True)
class Sampled:
    """One block's attention. Tokens after those of the grid, such as text, keep all their pairs."""

    dense: Dense
    share: float
    draws: Tensor
    """[batch, heads, tiles]."""
    edge: int = block_sparse_tiles.EDGE

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *, grid: Grid) -> Tensor:
        with torch.autocast(q.device.type, enabled=False):
            return _Sampled.apply(q.to(v.dtype), k.to(v.dtype), v, self, grid)


class _Sampled(torch.autograd.Function):
    """Saves what exact attention does. The pairs are chosen in the backward pass."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sampled: Sampled, grid: Grid) -> Tensor:
        out, lse, _ = aten.attend(sampled.dense.backend, q, k, v)
        ctx.sampled, ctx.grid = sampled, grid
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        sampled, (q, k, v, out, lse) = ctx.sampled, ctx.saved_tensors
        arguments = q, k, v, out, lse, d_out, ctx.grid, sampled.draws, sampled.share
        if _fused(sampled.edge, d_out.device, d_out.dtype, d_out.shape[-1]):
            return *sampled_backward.gradients(*arguments), None, None
        return *sampled_backward.gradients_reference(*arguments, edge=sampled.edge), None, None


def _fused(edge: int, device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return edge == block_sparse_tiles.EDGE and block_sparse.supports(device, dtype, head_size)
