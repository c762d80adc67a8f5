"""Video Sparse Attention (Zhang et al., "VSA: Faster Video Diffusion with Trainable Sparse Attention").

Tiles of 4x4x4 tokens are averaged and attend to one another: the coarse branch. Each tile's tokens then attend to
the tokens of the tiles that scored highest: the fine branch. A learned gate adds the first to the second.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.common.attention import Grid
from reeltune.kernels import block_sparse, block_sparse_tiles


@dataclass(frozen=True)
class Sparse:
    """An attention object. q, k, v and the gate are [batch, tokens, heads, head size], whole clips in raster order."""

    sparsity: float

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, *, grid: Grid) -> Tensor:
        tiles = block_sparse_tiles.cut(grid, q.device)
        fused = block_sparse.supports(q.device, q.dtype, q.shape[-1])
        pool = block_sparse_tiles.pool if fused else block_sparse_tiles.pool_twin
        attend = block_sparse.attention if fused else block_sparse.attention_twin
        add_gated = block_sparse_tiles.add_gated if fused else block_sparse_tiles.add_gated_twin

        (q, tile_q), (k, tile_k), (v, tile_v) = pool(q, tiles), pool(k, tiles), pool(v, tiles)
        coarse = F.scaled_dot_product_attention(tile_q, tile_k, tile_v)
        scores = tile_q.detach() @ tile_k.detach().mT
        chosen = scores.topk(self.kept(len(tiles)), sorted=False).indices
        return add_gated(attend(q, k, v, chosen, tiles), gate, coarse, tiles)

    def kept(self, tiles: int) -> int:
        """How many of `tiles` key tiles each query tile attends to."""
        return max(math.ceil(round((1 - self.sparsity) * tiles, 6)), 1)  # (1 - 0.7) * 10 is a hair above 3

    def describe(self, grid: Grid, device: torch.device, dtype: torch.dtype, head_size: int) -> str:
        tiles = len(block_sparse_tiles.cut(grid, device))
        kernel = "Triton kernel" if block_sparse.supports(device, dtype, head_size) else "plain PyTorch"
        return f"sparsity {self.sparsity:g}: each tile attends to {self.kept(tiles)} of {tiles} ({kernel})"
