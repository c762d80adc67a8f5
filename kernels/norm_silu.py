"""A bias, RMSNorm over the channels and SiLU in one pass, written where the next convolution reads. Forward only."""

import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.kernels.launch import tl, triton, uses_triton

_TILE = 4096  # elements a program; rows are as short as 96


def norm_silu(x: Tensor, bias: Tensor | None, weight: Tensor, out: Tensor) -> None:
    """x and out are [batch, ..., channels]. Each sample of `out` is contiguous, but they may lie apart."""
    if not uses_triton(x):
        out.copy_(norm_silu_reference(x, bias, weight))
        return
    width = x.shape[-1]
    rows, block = x[0].numel() // width, triton.next_power_of_2(width)
    step = max(1, _TILE // block)
    _forward[(triton.cdiv(rows, step), len(x))](
        x.contiguous(), bias, weight, out, rows, out.stride(0), bias is not None, width, block, step, num_warps=8
    )


def norm_silu_reference(x: Tensor, bias: Tensor | None, weight: Tensor) -> Tensor:
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    y = F.normalize(y if bias is None else y + bias, dim=-1) * x.shape[-1] ** 0.5
    return F.silu(y * weight).to(x.dtype)


@triton.jit(do_not_specialize=["rows"])
def _forward(
    X: tl.tensor, Bias: tl.tensor, Weight: tl.tensor, Out: tl.tensor, rows: int, stride: int,
    BIASED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    sample = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    x = tl.load(X + (sample * rows + row) * WIDTH + column, inside, 0.0).to(tl.float32)
    if BIASED:
        x += tl.load(Bias + column, column < WIDTH, 0.0).to(tl.float32)
    weight = tl.load(Weight + column, column < WIDTH, 0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.maximum(tl.sum(x * x, 1, keep_dims=True), 1e-24) / WIDTH) * weight
    tl.store(Out + sample * stride + row * WIDTH + column, y * tl.sigmoid(y), inside)
