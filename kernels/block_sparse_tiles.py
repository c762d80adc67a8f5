"""Cutting a token grid into 4x4x4 tiles, and the per-tile means and broadcasts of sparse attention's coarse branch.

Tensors stay in raster order, [batch, tokens, heads, d]; a table says which tokens make up each tile.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from reeltune.kernels.launch import tl, triton

EDGE = 4
SLOTS = EDGE**3
CHUNK = 16
"""Tiles at the grid's edges are walked in chunks of this many slots, so that their padding costs next to nothing."""


@dataclass(frozen=True, eq=False)
class Tiles:
    """Tiles are numbered with time slowest and width fastest. Every table is int32."""

    tokens: Tensor
    """[tiles, 64]. A tile's real tokens fill its first slots, and the first of them is repeated in the rest: padding
    made of zeros has logit 0, which overflows exp(logit - log-sum-exp) when all real logits are far below zero."""
    sizes: Tensor
    """[tiles], the number of real tokens."""
    tile_of: Tensor
    """[tokens]."""
    slot_of: Tensor
    """[tokens], counted through all tiles."""
    pieces: Tensor
    """The whole tiles, then the chunks of all others, each as `first slot * 128 + real tokens`."""
    whole: int
    """The number of tiles with 64 real tokens."""

    def __len__(self) -> int:
        return len(self.sizes)


@lru_cache(maxsize=64)
@torch.inference_mode(False)  # a table first built while sampling is used for training afterwards
def cut(grid: tuple[int, int, int], device: torch.device) -> Tiles:
    t, h, w = (torch.arange(n) // EDGE for n in grid)
    tile_of = ((t[:, None, None] * (h[-1] + 1) + h[:, None]) * (w[-1] + 1) + w).flatten()
    sizes = tile_of.bincount()
    order = tile_of.argsort(stable=True)
    slot = torch.arange(SLOTS)
    real = slot < sizes[:, None]
    tokens = order[(sizes.cumsum(0) - sizes)[:, None] + slot * real]
    slots = torch.arange(real.numel()).view_as(real)
    slot_of = torch.empty_like(order).index_copy_(0, order, slots[real])

    whole = sizes == SLOTS
    in_chunk = real.view(len(sizes), -1, CHUNK).sum(-1)
    chunks = (slots[:, ::CHUNK] * 128 + in_chunk)[(in_chunk > 0) & ~whole[:, None]]
    pieces = torch.cat([slots[whole, 0] * 128 + SLOTS, chunks])
    tokens, sizes, tile_of, slot_of, pieces = (
        table.to(device, torch.int32) for table in (tokens, sizes, tile_of, slot_of, pieces)
    )
    return Tiles(tokens, sizes, tile_of, slot_of, pieces, int(whole.sum()))


def pool(x: Tensor, tiles: Tiles) -> tuple[Tensor, Tensor]:
    """`x` itself and its fp32 mean over each tile, [batch, heads, tiles, d].

    Go on with the returned `x`: the two gradients are then joined in one pass.
    """
    return _Pool.apply(x, tiles)


def pool_reference(x: Tensor, tiles: Tiles) -> tuple[Tensor, Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    sums = wide.new_zeros(len(x), len(tiles), *x.shape[2:]).index_add(1, tiles.tile_of, wide)
    return x, sums.transpose(1, 2) / tiles.sizes[:, None]


def add_gated(x: Tensor, gate: Tensor, per_tile: Tensor, tiles: Tiles) -> Tensor:
    """`x + gate * per_tile`, where each token takes its tile's row of `per_tile` [batch, heads, tiles, d]."""
    return _AddGated.apply(x, gate, per_tile, tiles)


def add_gated_reference(x: Tensor, gate: Tensor, per_tile: Tensor, tiles: Tiles) -> Tensor:
    return (x + gate * per_tile.transpose(1, 2).index_select(1, tiles.tile_of)).to(x.dtype)


def by_tile(x: Tensor, tiles: Tiles) -> Tensor:
    """A copy of `x` as [batch, heads, slots, d]. Not differentiable."""
    batch, _, heads, d = x.shape
    out = x.new_empty(batch, heads, len(tiles) * SLOTS, d)
    _by_tile[len(tiles), heads, batch](*strided(x), out, tiles.tokens, D=d)
    return out


def strided(x: Tensor | None) -> tuple[Tensor | None, tuple[int, ...]]:
    """A [batch, tokens, heads, d] tensor as the kernels take it: any strides, but adjacent channels."""
    if x is None:
        return None, (0, 0, 0)
    if x.stride(3) != 1:
        x = x.contiguous()
    return x, x.stride()[:3]


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, tiles: Tiles) -> tuple[Tensor, Tensor]:
        ctx.tiles = tiles
        return x.view_as(x), _sum(x, None, tiles) / tiles.sizes[:, None]

    @staticmethod
    def backward(ctx: Any, dx: Tensor, dmean: Tensor) -> tuple[Tensor, None]:
        return _spread(dx, None, dmean / ctx.tiles.sizes[:, None], ctx.tiles, like=dx), None


class _AddGated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, per_tile: Tensor, tiles: Tiles) -> Tensor:
        ctx.tiles = tiles
        ctx.save_for_backward(gate, per_tile)
        return _spread(x, gate, per_tile, tiles, like=x)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        gate, per_tile = ctx.saved_tensors
        return dout, _spread(None, dout, per_tile, ctx.tiles, like=gate), _sum(dout, gate, ctx.tiles), None


def _sum(x: Tensor, factor: Tensor | None, tiles: Tiles) -> Tensor:
    batch, _, heads, d = x.shape
    out = x.new_empty(batch, heads, len(tiles), d, dtype=torch.float32)
    _sum_tiles[len(tiles), heads, batch](*strided(x), *strided(factor), out, tiles.tokens, tiles.sizes, D=d)
    return out


def _spread(base: Tensor | None, factor: Tensor | None, per_tile: Tensor, tiles: Tiles, like: Tensor) -> Tensor:
    batch, _, heads, d = like.shape
    out = like.new_empty(like.shape)
    _spread_tiles[len(tiles), heads, batch](
        *strided(base), *strided(factor), *strided(out), per_tile.contiguous(), tiles.tokens, tiles.sizes, D=d
    )
    return out


# Every kernel runs one program for each (tile, head, sample).


@triton.jit
def head_index() -> tl.tensor:
    return (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)


@triton.jit
def tile_index() -> tl.tensor:
    """This program's place in a contiguous [batch, heads, tiles, ...] tensor."""
    return head_index() * tl.num_programs(0) + tl.program_id(0)


@triton.jit
def in_raster(X: tl.tensor, strides: tl.tuple, Tokens: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """[64, D] pointers to this program's tile of a [batch, tokens, heads, D] tensor."""
    tokens = tl.load(Tokens + tl.program_id(0) * 64 + tl.arange(0, 64)).to(tl.int64)
    X += tl.program_id(2).to(tl.int64) * strides[0] + tl.program_id(1).to(tl.int64) * strides[2]
    return X + tokens[:, None] * strides[1] + tl.arange(0, D)[None, :]


@triton.jit
def in_tiled(X: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """[64, D] pointers to this program's tile of a contiguous [batch, heads, slots, D] tensor."""
    return X + tile_index() * (64 * D) + (tl.arange(0, 64)[:, None] * D + tl.arange(0, D)[None, :])


@triton.jit
def real_rows(Sizes: tl.tensor) -> tl.tensor:
    return tl.arange(0, 64)[:, None] < tl.load(Sizes + tl.program_id(0))


@triton.jit
def _by_tile(X: tl.tensor, x_strides: tl.tuple, Out: tl.tensor, Tokens: tl.tensor, D: tl.constexpr) -> None:
    tl.store(in_tiled(Out, D), tl.load(in_raster(X, x_strides, Tokens, D)))


@triton.jit
def _sum_tiles(
    X: tl.tensor, x_strides: tl.tuple, Factor: tl.tensor, factor_strides: tl.tuple, Out: tl.tensor, Tokens: tl.tensor,
    Sizes: tl.tensor, D: tl.constexpr,
) -> None:  # fmt: skip
    real = real_rows(Sizes)
    x = tl.load(in_raster(X, x_strides, Tokens, D), real, other=0.0).to(tl.float32)
    if Factor is not None:
        x *= tl.load(in_raster(Factor, factor_strides, Tokens, D), real, other=0.0).to(tl.float32)
    tl.store(Out + tile_index() * D + tl.arange(0, D), tl.sum(x, 0))


@triton.jit
def _spread_tiles(
    Base: tl.tensor, base_strides: tl.tuple, Factor: tl.tensor, factor_strides: tl.tuple, Out: tl.tensor,
    out_strides: tl.tuple, PerTile: tl.tensor, Tokens: tl.tensor, Sizes: tl.tensor, D: tl.constexpr,
) -> None:  # fmt: skip
    x = tl.broadcast_to(tl.load(PerTile + tile_index() * D + tl.arange(0, D))[None, :], (64, D))
    if Factor is not None:
        x *= tl.load(in_raster(Factor, factor_strides, Tokens, D)).to(tl.float32)
    if Base is not None:
        x += tl.load(in_raster(Base, base_strides, Tokens, D)).to(tl.float32)
    tl.store(in_raster(Out, out_strides, Tokens, D), x, real_rows(Sizes))
