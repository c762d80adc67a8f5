"""Drawing the pairs of tiles that a sampled backward pass visits.

A pair's chance is min(1, k * m). Its mass m is its estimated share of the query tile's attention, mixed with the
uniform share, and k makes each query tile's chances add up to the budget. Systematic sampling then lays the chances end
to end, and keeps the pairs that lie under a row of evenly spaced points. So every query tile keeps as many pairs.

Chances are whole numbers of 1 / `CERTAIN`, which makes their sums exact and a pair's weight the inverse of its true
chance.
"""

import torch
from torch import Tensor

from reeltune.kernels.launch import tl, triton

CERTAIN = 2**16
UNIFORM = 0.1
"""The part of the mass that is spread evenly. It bounds the weight of a pair that the estimate has overlooked."""
_ROUNDS = 6
"""Iterations that solve for k. They approach it from below, and any k gives an unbiased gradient."""


def choose(mass: Tensor, draws: Tensor, share: float, total: int) -> Tensor:
    """int32 [batch, heads, total, total]: the chance of each kept pair of a query tile and a key tile, and else 0.

    `mass` is fp32 [batch, heads, tiles, tiles] at any scale, and `draws` [batch, heads, tiles] is uniform below
    `CERTAIN`. Pairs with one of the further tiles, up to `total`, are always kept.
    """
    batch, heads, tiles = draws.shape
    chances = draws.new_empty(batch, heads, total, total)
    block = triton.next_power_of_2(total)
    _choose[total, heads, batch](
        mass, draws.contiguous(), chances, tiles, _budget(share, tiles),
        CERTAIN=CERTAIN, UNIFORM=UNIFORM, ROUNDS=_ROUNDS, BLOCK=block, num_warps=max(block // 1024, 1),
    )  # fmt: skip
    return chances


def choose_reference(mass: Tensor, draws: Tensor, share: float, total: int) -> Tensor:
    chances = chances_reference(mass, share)
    ends = chances.cumsum(-1) + draws[..., None]
    kept = chances * (ends // CERTAIN > (ends - chances) // CERTAIN)
    further = total - mass.shape[-1]
    return torch.nn.functional.pad(kept, (0, further, 0, further), value=CERTAIN)


def chances_reference(mass: Tensor, share: float) -> Tensor:
    """Every pair's chance, kept or not."""
    tiles = mass.shape[-1]
    budget = _budget(share, tiles)
    mass = mass + 1e-30
    mass = (1 - UNIFORM) * mass / mass.sum(-1, keepdim=True) + UNIFORM / tiles
    k = torch.full_like(mass[..., :1], budget)
    for _ in range(_ROUNDS):
        certain = k * mass >= 1
        rest = (mass * ~certain).sum(-1, keepdim=True).clamp(min=1e-30)
        k = k.maximum((budget - certain.sum(-1, keepdim=True)) / rest)
    return ((k * mass).clamp(max=1) * CERTAIN + 0.5).nan_to_num(CERTAIN).int().clamp(min=1)


def walks(chances: Tensor) -> Tensor:
    """Each row of `chances` as a list: the number of kept pairs, then each as `column * CERTAIN + chance - 1`.

    A spare entry follows, for the kernels that read one step ahead.
    """
    batch, heads, total, _ = chances.shape
    lists = chances.new_empty(batch, heads, total, total + 2)
    _list[total, heads, batch](chances, *chances.stride()[2:], lists, CERTAIN=CERTAIN, BLOCK=512, num_warps=2)
    return lists


def _budget(share: float, tiles: int) -> float:
    """The key tiles that a query tile keeps on average."""
    return max(share * tiles, 1.0)


@triton.jit(do_not_specialize=["tiles"])
def _choose(
    Mass: tl.tensor, Draws: tl.tensor, Chances: tl.tensor, tiles: int, budget: float, CERTAIN: tl.constexpr,
    UNIFORM: tl.constexpr, ROUNDS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, total = tl.program_id(0), tl.num_programs(0)
    head = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
    column = tl.arange(0, BLOCK)
    drawn = column < tl.where(row < tiles, tiles, 0)
    mass = tl.load(Mass + (head * tiles + row) * tiles + column, drawn, other=0.0) + 1e-30
    mass = tl.where(drawn, (1 - UNIFORM) * mass / tl.sum(tl.where(column < tiles, mass, 0.0), 0) + UNIFORM / tiles, 0.0)
    k = budget
    for _ in tl.static_range(ROUNDS):
        certain = k * mass >= 1
        rest = tl.maximum(tl.sum(tl.where(certain, 0.0, mass), 0), 1e-30)
        k = tl.maximum(k, (budget - tl.sum(certain.to(tl.float32), 0)) / rest)
    chance = tl.maximum((tl.where(k * mass < 1, k * mass, 1.0) * CERTAIN + 0.5).to(tl.int32), 1)
    end = tl.cumsum(chance, 0) + tl.load(Draws + head * tiles + row, row < tiles, other=0)
    kept = tl.where(end // CERTAIN > (end - chance) // CERTAIN, chance, 0)
    tl.store(Chances + (head * total + row) * total + column, tl.where(drawn, kept, CERTAIN), column < total)


@triton.jit(do_not_specialize=["row_stride", "column_stride"])
def _list(
    Chances: tl.tensor, row_stride: int, column_stride: int, Lists: tl.tensor, CERTAIN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, total = tl.program_id(0), tl.num_programs(0)
    head = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
    Chances += head * total * total + row * row_stride
    List = Lists + (head * total + row) * (total + 2)
    found = 0
    for start in range(0, total, BLOCK):
        column = start + tl.arange(0, BLOCK)
        chance = tl.load(Chances + column * column_stride, column < total, other=0)
        kept = (chance > 0).to(tl.int32)
        tl.store(List + found + tl.cumsum(kept, 0), column * CERTAIN + chance - 1, chance > 0)
        found += tl.sum(kept, 0)
    tl.store(List, found)
    tl.store(List + 1 + found, 0)
