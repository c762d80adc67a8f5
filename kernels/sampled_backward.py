"""Attention's backward pass on a weighted random sample of its pairs of tiles.

With the exact output O and log-sum-exp L of the forward pass, P = exp(S - L) and D = rowsum(dO * O):

    dV = (W * P)' dO      dS = W * P * (dO V' - D)      dQ = dS K / sqrt(d)      dK = dS' Q / sqrt(d)

On a pair of tiles, W is 1 / c with chance c, and otherwise 0. So the gradients are right on average.

q, k, v, O and dO are [batch, tokens, heads, d], and L is [batch, tokens, heads]. The first tokens lie on a grid, in
raster order. Any further ones, such as text, are always kept, and there may be fewer of those among the keys.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from reeltune.kernels import launch, sampled_pairs
from reeltune.kernels import sampled_backward_triton as kernels
from reeltune.kernels.block_sparse import Tuning
from reeltune.kernels.block_sparse_tiles import EDGE, SLOTS, strided

Grid = tuple[int, int, int]
Gradients = tuple[Tensor, Tensor, Tensor]

PROBES = 8
"""The queries of each tile whose true attention estimates the whole tile's. benchmarks/tile_estimates.py compares."""
HOPPER = {"mass": Tuning(64, 3, tma=True), "queries": Tuning(64, 3, tma=True), "keys": Tuning(64, 2, tma=True)}
"""On an H200 at 81x480x832, with 12 heads and a share of 0.25: 0.9, 3.5 and 5.2 ms. Steps of 32 are slower."""
OTHERS = {"mass": Tuning(64, 3), "queries": Tuning(32, 3), "keys": Tuning(32, 3)}
"""Within the 99 KiB of shared memory that sm_86, sm_89 and sm_120 give a program."""
_REFERENCE_VALUES = 2**24
"""The logits that the reference holds at a time."""


@cache  # never evicted, since a CUDA graph may read it
@torch.inference_mode(False)
def tile_order(grid: Grid, device: torch.device, edge: int = EDGE) -> Tensor:
    """The grid's tokens in an order in which each run of `edge`³ is a tile.

    Whole cubes come first. The smaller boxes at the grid's edges follow, joined with their neighbours, so that only the
    last tile has padding: 81x480x832 has 512 tiles, where one for each box would make 624.
    """
    t, h, w = (torch.arange(n) // edge for n in grid)
    box = ((t[:, None, None] * (h[-1] + 1) + h[:, None]) * (w[-1] + 1) + w).flatten()
    return (box - box.bincount()[box] * len(box)).argsort(stable=True).to(device, torch.int32)


def gradients(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, grid: Grid, draws: Tensor, share: float
) -> Gradients:
    """dQ, dK and dV from `share` of the pairs. `draws` is as `sampled_pairs.choose` takes it."""
    tiled = Tiled(q, k, v, out, lse, d_out, grid)
    return tiled.gradients(sampled_pairs.choose(tiled.mass(), draws, share, tiled.total))


def gradients_reference(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, grid: Grid, draws: Tensor, share: float,
    edge: int = EDGE,
) -> Gradients:  # fmt: skip
    tiled = TiledReference(q, k, v, out, lse, d_out, grid, edge)
    return tiled.gradients(sampled_pairs.choose_reference(tiled.mass(), draws, share, tiled.total))


class Tiled:
    """One attention call's tensors, copied into tile order, and the kernels that read them."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, grid: Grid) -> None:
        batch, _, heads, d = q.shape
        self.order, self.queries, self.in_raster = tile_order(grid, q.device), q.shape, (k, v)
        self.tiles = math.ceil(len(self.order) / SLOTS)
        self.total = self.tiles + math.ceil((q.shape[1] - len(self.order)) / SLOTS)
        self.programs, self.tunings = (self.total, heads, batch), _tunings(q.device)
        self.q, self.k, self.v, self.d_out = (q.new_empty(batch, heads, self.total * SLOTS, d) for _ in range(4))
        self.lse, self.delta = (q.new_empty(self.q.shape[:3], dtype=torch.float32) for _ in range(2))
        kernels.by_tile[self.programs](
            *strided(q), *strided(k), *strided(v), *strided(out), *strided(d_out), lse.transpose(1, 2).contiguous(),
            self.q, self.k, self.v, self.d_out, self.lse, self.delta, self.order, len(self.order), q.shape[1],
            k.shape[1], D=d,
        )  # fmt: skip

    def mass(self) -> Tensor:
        """[batch, heads, tiles, tiles]: the attention that each tile's probes pay to each tile of the grid."""
        batch, heads, _, d = self.q.shape
        mass = self.lse.new_empty(batch, heads, self.tiles, self.tiles)
        tuning = self.tunings["mass"]
        kernels.mass[math.ceil(self.tiles * PROBES / SLOTS), heads, batch](
            self.q, *_walked(tuning, self.k), self.lse, mass, len(self.order), self.total,
            D=d, PROBES=PROBES, num_stages=tuning.stages, num_warps=4,
        )  # fmt: skip
        return mass

    def gradients(self, chances: Tensor) -> Gradients:
        """The weighted sums over the pairs that `sampled_pairs.choose` has kept. It can be called once."""
        shared, d = (self.lse, self.delta, self.order, len(self.order)), self.q.shape[-1]
        dq, tuning = self.q.new_empty(self.queries), self.tunings["queries"]
        kernels.backward_queries[self.programs](
            self.q, self.d_out, *_walked(tuning, self.k), *_walked(tuning, self.v), dq, sampled_pairs.walks(chances),
            *shared, dq.shape[1], D=d, **tuning.options(),
        )  # fmt: skip
        del self.k, self.v  # dK and dV take their memory, so the peak is that of cuDNN's backward pass
        k, v = self.in_raster
        dk, dv, tuning = k.new_empty(k.shape), v.new_empty(v.shape), self.tunings["keys"]
        kernels.backward_keys[self.programs](
            *strided(k), *strided(v), *_walked(tuning, self.q), *_walked(tuning, self.d_out), dk, dv,
            sampled_pairs.walks(chances.mT), *shared, dk.shape[1], D=d, **tuning.options(),
        )  # fmt: skip
        return dq, dk, dv


@dataclass
class TiledReference:
    """`Tiled` in plain PyTorch, with tiles of any size. It computes every pair, and weights most of them by zero."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor
    d_out: Tensor
    grid: Grid
    edge: int = EDGE

    def __post_init__(self) -> None:
        order, size = tile_order(self.grid, self.q.device, self.edge).long(), self.edge**3
        self.order, self.tiles = order, math.ceil(len(order) / size)
        further = torch.arange(self.q.shape[1] - len(order), device=order.device)
        self.tile_of = torch.cat([order.argsort() // size, self.tiles + further // size])
        self.total = self.tiles + math.ceil(len(further) / size)

    def mass(self, probes: int = PROBES) -> Tensor:
        size, on_grid = self.edge**3, len(self.order)
        gap = max(size // probes, 1)
        probe = torch.arange(size // gap, device=self.q.device)
        slots = (
            torch.arange(self.tiles, device=probe.device)[:, None] * size + probe * gap + 3 * probe % gap
        ).flatten()
        q, k, lse = self._wide(self.q, self.k[:, :on_grid], self.lse)
        mass = q.new_zeros(*q.shape[:2], self.tiles, self.tiles)
        real = on_grid // gap + (3 * (on_grid % size // gap) % gap < on_grid % gap)  # counted here, not on the GPU
        for rows in self._chunks(self.order[slots[:real]]):
            p = self._probabilities(q[:, :, rows], k, lse[:, :, rows])
            by_key_tile = p.new_zeros(*p.shape[:3], self.tiles).index_add_(3, self.tile_of[:on_grid], p)
            mass.index_add_(2, self.tile_of[rows], by_key_tile)
        return mass

    def gradients(self, chances: Tensor) -> Gradients:
        q, k, v, out, lse, d_out = self._wide(self.q, self.k, self.v, self.out, self.lse, self.d_out)
        weights = torch.where(chances > 0, sampled_pairs.CERTAIN / chances.to(q.dtype), 0)
        delta, scale = (d_out * out).sum(-1, keepdim=True), q.shape[-1] ** -0.5
        dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for rows in self._chunks(torch.arange(q.shape[2], device=q.device)):
            p = self._probabilities(q[:, :, rows], k, lse[:, :, rows])
            p *= weights[:, :, self.tile_of[rows]][..., self.tile_of[: k.shape[2]]]
            ds = p * (d_out[:, :, rows] @ v.mT - delta[:, :, rows]) * scale
            dq[:, :, rows] = ds @ k
            dk += ds.mT @ q[:, :, rows]
            dv += p.mT @ d_out[:, :, rows]
        dq, dk, dv = (x.transpose(1, 2).to(self.q.dtype) for x in (dq, dk, dv))
        return dq, dk, dv

    def _chunks(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split(max(_REFERENCE_VALUES // self.k.shape[:3].numel(), SLOTS))

    @staticmethod
    def _wide(*tensors: Tensor) -> list[Tensor]:
        """With heads before tokens, in at least fp32."""
        return [x.transpose(1, 2).to(torch.promote_types(x.dtype, torch.float32)) for x in tensors]

    @staticmethod
    def _probabilities(q: Tensor, k: Tensor, lse: Tensor) -> Tensor:
        return (q @ k.mT * q.shape[-1] ** -0.5 - lse[..., None]).exp()


def _tunings(device: torch.device) -> dict[str, Tuning]:
    return HOPPER if launch.nvidia_capability(device)[0] == 9 else OTHERS


def _walked(tuning: Tuning, x: Tensor) -> tuple[Tensor, Any]:
    """A tensor in tile order, and its TMA descriptor."""
    from triton.tools.tensor_descriptor import TensorDescriptor  # not at the top: Triton may be absent

    return x, TensorDescriptor.from_tensor(x.flatten(0, 2), [tuning.step, x.shape[-1]]) if tuning.tma else None
