"""Video Sparse Attention (Zhang et al., "VSA: Faster Video Diffusion with Trainable Sparse Attention").

Tiles of 4x4x4 tokens are averaged and attend to one another: the coarse branch. Each tile's tokens then attend to
the tokens of the tiles that scored highest: the fine branch. A learned gate adds the first to the second.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.common import console
from reeltune.common.attention import Grid
from reeltune.common.errors import UserError
from reeltune.kernels import block_sparse, block_sparse_tiles


@dataclass(frozen=True)
class Sparse:
    """An attention object. q, k, v and the gate are [batch, tokens, heads, head size], whole clips in raster order."""

    sparsity: float

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, *, grid: Grid) -> Tensor:
        tiles = block_sparse_tiles.cut(grid, q.device)
        fused = _uses_kernels(q.device, q.dtype, q.shape[-1])
        pool = block_sparse_tiles.pool if fused else block_sparse_tiles.pool_reference
        attend = block_sparse.attention if fused else block_sparse.attention_reference
        add_gated = block_sparse_tiles.add_gated if fused else block_sparse_tiles.add_gated_reference

        (q, tile_q), (k, tile_k), (v, tile_v) = pool(q, tiles), pool(k, tiles), pool(v, tiles)
        coarse = F.scaled_dot_product_attention(tile_q, tile_k, tile_v)
        scores = tile_q.detach() @ tile_k.detach().mT
        chosen = scores.topk(self.kept(len(tiles)), sorted=False).indices
        return add_gated(attend(q, k, v, chosen, tiles), gate, coarse, tiles)

    def kind(self, grid: Grid, device: torch.device) -> Hashable:
        """Equal where the same kernels run. It holds the tiles' tables, which a CUDA graph of them reads."""
        tiles = block_sparse_tiles.cut(grid, device)
        return tiles, self.kept(len(tiles))

    def kept(self, tiles: int) -> int:
        """How many of `tiles` key tiles each query tile attends to."""
        return max(math.ceil(round((1 - self.sparsity) * tiles, 6)), 1)  # (1 - 0.7) * 10 is a hair above 3


@dataclass(frozen=True)
class SparseConfig:
    """The flags of every recipe that can train with sparse attention."""

    sparsity: float | None = None
    """Use Video Sparse Attention, skipping this share of the clip's tiles, such as 0.9. Default: dense attention."""
    sparsity_ramp: int = 0
    """Steps over which the sparsity rises from 0 to --sparsity."""

    def sparsity_at(self, step: int) -> float | None:
        if self.sparsity is None or step >= self.sparsity_ramp:
            return self.sparsity
        return self.sparsity * step / self.sparsity_ramp

    def check_sparsity(self) -> None:
        if self.sparsity is not None and not 0 <= self.sparsity < 1:
            raise UserError(f"--sparsity is {self.sparsity}; it must be at least 0 and below 1, such as 0.9.")
        if self.sparsity_ramp < 0:
            raise UserError(f"--sparsity-ramp is {self.sparsity_ramp}; it must be 0 or more.")
        if self.sparsity_ramp and self.sparsity is None:
            raise UserError("--sparsity-ramp needs a sparsity to rise to. Add --sparsity, such as 0.9.")


def metadata(sparsity: float | None) -> dict[str, Any]:
    """What an export says about its attention. generate.py samples at this sparsity."""
    note = "Trained with sparse attention, which stock samplers lack. Sample with reeltune's generate.py."
    return {} if sparsity is None else {"sparsity": sparsity, "note": note}


@cache
def _uses_kernels(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Cached, so that it is said once."""
    fused = block_sparse.supports(device, dtype, head_size)
    needs = f"plain PyTorch: the Triton kernels need a GPU, 16-bit numbers and a head size in {block_sparse.HEAD_SIZES}"
    console.say(f"Sparse attention runs on {'the Triton kernels' if fused else needs}.")
    return fused
