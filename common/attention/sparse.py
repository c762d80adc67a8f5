"""Video Sparse Attention (Zhang et al., "VSA: Faster Video Diffusion with Trainable Sparse Attention").

Tiles of 4x4x4 tokens are averaged and attend to one another: the coarse branch. Each tile's tokens then attend to
the tokens of the tiles that scored highest: the fine branch. A learned gate adds the first to the second.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.common import console
from reeltune.common.attention import Grid
from reeltune.common.errors import UserError
from reeltune.common.flags import Range, check_ranges
from reeltune.kernels import block_sparse, block_sparse_tiles


@dataclass(frozen=True)
class Sparse:
    """VSA at one sparsity. q, k, v and the gate are [batch, tokens, heads, head size]: whole clips in raster order."""

    sparsity: float
    neighbours: bool = False
    """Whatever their scores, a tile keeps itself first, and then the tiles before and after it in time."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, *, grid: Grid) -> Tensor:
        tiles = block_sparse_tiles.cut(grid, q.device)
        fused = _uses_kernels(q.device, q.dtype, q.shape[-1])
        pool = block_sparse_tiles.pool if fused else block_sparse_tiles.pool_reference
        attend = block_sparse.attention if fused else block_sparse.attention_reference
        add_gated = block_sparse_tiles.add_gated if fused else block_sparse_tiles.add_gated_reference

        (q, tile_q), (k, tile_k), (v, tile_v) = pool(q, tiles), pool(k, tiles), pool(v, tiles)
        coarse = F.scaled_dot_product_attention(tile_q, tile_k, tile_v)
        scores = tile_q.detach() @ tile_k.detach().mT
        if self.neighbours:
            priority = _priority(grid, q.device)
            scores = torch.where(priority > 0, priority, scores)
        chosen = scores.topk(self.kept(len(tiles)), sorted=False).indices
        return add_gated(attend(q, k, v, chosen, tiles), gate, coarse, tiles)

    def graph_key(self, grid: Grid, device: torch.device) -> Hashable:
        """A key that is equal where the same kernels run. It keeps alive the tile tables that a CUDA graph reads."""
        tiles = block_sparse_tiles.cut(grid, device)
        return tiles, self.kept(len(tiles)), self.neighbours

    def kept(self, tiles: int) -> int:
        """How many of `tiles` key tiles each query tile attends to."""
        return max(math.ceil(round((1 - self.sparsity) * tiles, 6)), 1)  # (1 - 0.7) * 10 is just above 3


@dataclass(frozen=True)
class SparseConfig:
    """The flags of every recipe that can train with sparse attention."""

    sparsity: Annotated[float | None, Range(at_least=0, below=1)] = None
    """Use Video Sparse Attention, skipping this share of the clip's tiles, such as 0.9. Default: dense attention."""
    sparsity_ramp: Annotated[int, Range(at_least=0)] = 0
    """Steps over which the sparsity rises from 0 to --sparsity."""
    sparse_neighbours: bool = False
    """Among the tiles that each one keeps are always itself and its two neighbours in time."""

    def sparsity_at(self, step: int) -> float | None:
        """The sparsity at `step`, on the linear ramp of --sparsity-ramp."""
        if self.sparsity is None or step >= self.sparsity_ramp:
            return self.sparsity
        return self.sparsity * step / self.sparsity_ramp

    def sparse_metadata(self, step: int) -> dict[str, Any]:
        """The `metadata` of an export at `step`."""
        return metadata(self.sparsity_at(step), self.sparse_neighbours)

    def check_sparsity(self) -> None:
        """Refuse values of these flags that are out of range or do not go together."""
        check_ranges(SparseConfig(self.sparsity, self.sparsity_ramp))
        if self.sparsity_ramp and self.sparsity is None:
            raise UserError("--sparsity-ramp needs a sparsity to rise to. Add --sparsity, such as 0.9.")
        if self.sparse_neighbours and self.sparsity is None:
            raise UserError("--sparse-neighbours is for sparse attention. Add --sparsity, such as 0.9.")


def metadata(sparsity: float | None, neighbours: bool = False) -> dict[str, Any]:
    """The metadata of an export that was trained with sparse attention. generate.py samples at this sparsity."""
    note = "Trained with sparse attention, which stock samplers lack. Sample with reeltune's generate.py."
    if sparsity is None:
        return {}
    return {"sparsity": sparsity, "note": note} | ({"sparse_neighbours": True} if neighbours else {})


@cache  # a CUDA graph reads the table, so it is never freed
@torch.inference_mode(False)
def _priority(grid: Grid, device: torch.device) -> Tensor:
    """[tiles, tiles]: above any score for a tile itself, next highest for its neighbours in time, and otherwise 0."""
    frames, rows, columns = (-(-size // block_sparse_tiles.EDGE) for size in grid)
    tiles = torch.arange(frames * rows * columns)
    apart = (tiles[:, None] - tiles).abs()
    return (1e30 * (2 * (apart == 0) + (apart == rows * columns))).to(device)


@cache
def _uses_kernels(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether the Triton kernels can run. It is cached, so that its message is printed once."""
    fused = block_sparse.supports(device, dtype, head_size)
    needs = f"plain PyTorch: the Triton kernels need a GPU, 16-bit numbers and a head size in {block_sparse.HEAD_SIZES}"
    console.say(f"Sparse attention runs on {'the Triton kernels' if fused else needs}.")
    return fused
