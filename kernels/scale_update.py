"""The epilogue of a quantised linear layer, in one pass over its output: both scales, the LoRA update and the bias."""

import torch
from torch import Tensor

from reeltune.kernels.launch import tl, triton, uses_triton

_TILE = {"ROWS": 64, "COLUMNS": 128, "RANKS": 32, "num_warps": 4}


def scale_update_(
    y: Tensor, rows: Tensor | None, columns: Tensor | None, low: Tensor | None, up: Tensor | None, bias: Tensor | None
) -> Tensor:
    """`y * rows[:, None] * columns + low @ up.T + bias`, written over `y`. A scale may be a single number."""
    if not uses_triton(y):
        return y.copy_(scale_update_reference(y, rows, columns, low, up, bias))
    height, width = y.shape
    steps = [int(scale is not None and scale.numel() > 1) for scale in (rows, columns)]
    rank, low_stride, up_strides = 0, 0, (0, 0)
    if low is not None and up is not None:
        rank, low_stride, up_strides = low.shape[1], low.stride(0), (up.stride(0), up.stride(1))
    grid = (triton.cdiv(height, _TILE["ROWS"]) * triton.cdiv(width, _TILE["COLUMNS"]),)
    _scale_update[grid](y, rows, columns, low, up, bias, height, *steps, low_stride, *up_strides, rank, width, **_TILE)
    return y


def scale_update_reference(
    y: Tensor, rows: Tensor | None, columns: Tensor | None, low: Tensor | None, up: Tensor | None, bias: Tensor | None
) -> Tensor:
    wide = torch.promote_types(y.dtype, torch.float32)
    result = y.to(wide) * (1 if rows is None else rows.view(-1, 1)) * (1 if columns is None else columns)
    if low is not None and up is not None:
        result.addmm_(low.to(wide), up.to(wide).T)
    return (result if bias is None else result + bias).to(y.dtype)


@triton.jit(do_not_specialize=["height"])
def _scale_update(
    Y: tl.tensor, Rows: tl.tensor, Columns: tl.tensor, Low: tl.tensor, Up: tl.tensor, Bias: tl.tensor, height: int,
    ROW_STEP: tl.constexpr, COLUMN_STEP: tl.constexpr, LOW_STRIDE: tl.constexpr, UP_STRIDE: tl.constexpr,
    UP_STEP: tl.constexpr, RANK: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(WIDTH, COLUMNS)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    row, column = rows[:, None], columns[None, :]
    inside = (row < height) & (column < WIDTH)
    y = tl.load(Y + row * WIDTH + column, inside, 0.0).to(tl.float32)
    if Rows is not None:
        y *= tl.load(Rows + rows * ROW_STEP, rows < height, 0.0)[:, None]
    if Columns is not None:
        y *= tl.load(Columns + columns * COLUMN_STEP, columns < WIDTH, 0.0)[None, :]
    if Bias is not None:
        y += tl.load(Bias + columns, columns < WIDTH, 0.0).to(tl.float32)[None, :]
    if RANK > 0:
        for first in range(0, RANK, RANKS):
            r = first + tl.arange(0, RANKS)
            low = tl.load(Low + row * LOW_STRIDE + r[None, :], (row < height) & (r[None, :] < RANK), 0.0)
            up = tl.load(Up + column * UP_STRIDE + r[:, None] * UP_STEP, (column < WIDTH) & (r[:, None] < RANK), 0.0)
            y = tl.dot(low, up, y, input_precision="ieee")
    tl.store(Y + row * WIDTH + column, y, inside)
