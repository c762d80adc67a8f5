"""An fp8 matmul, the row-wise quantisation of its input, and the transpose of its weights for the backward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from reeltune.kernels.launch import row_options, tl, triton, uses_triton

E4M3 = torch.float8_e4m3fn
LARGEST = 448.0
_TINY = 1e-30  # the least row maximum, so that a row of zeros has a scale
_TILE = 128


def quantise_rows(parts: Sequence[Tensor], columns: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`cat(parts, 1) * columns` as fp8 codes, and an fp32 scale for each row that puts its maximum at 448."""
    if not uses_triton(parts[0]):
        return quantise_rows_reference(parts, columns)
    if any(part.shape != parts[0].shape for part in parts):
        parts = [torch.cat(list(parts), 1)]
    rows, width = parts[0].shape
    codes = parts[0].new_empty(rows, len(parts) * width, dtype=E4M3)
    scales = codes.new_empty(rows, dtype=torch.float32)
    pointers = tuple(part.contiguous() for part in parts)
    _quantise[(rows,)](pointers, columns, codes, scales, len(parts), LARGEST, _TINY, **row_options(width))
    return codes, scales


def quantise_rows_reference(parts: Sequence[Tensor], columns: Tensor | None = None) -> tuple[Tensor, Tensor]:
    x = torch.cat(list(parts), 1).float() * (1 if columns is None else columns)
    scales = x.abs().amax(1).clamp(min=_TINY) / LARGEST
    return (x / scales[:, None]).to(E4M3), scales


def transposed(weights: Sequence[Tensor]) -> Tensor:
    """`cat(weights).T`, contiguous: fp8 tensor cores read both operands along the summed axis only."""
    if not uses_triton(weights[0]):
        return transposed_reference(weights)
    width = weights[0].shape[1]
    out = weights[0].new_empty(width, sum(map(len, weights)), dtype=torch.uint8)
    for weight, place in zip(weights, out.split([len(weight) for weight in weights], 1), strict=True):
        grid = triton.cdiv(len(weight), _TILE), triton.cdiv(width, _TILE)
        _transpose[grid](weight.view(torch.uint8), place, len(weight), width, out.stride(0), _TILE, num_warps=8)
    return out.view(E4M3)


def transposed_reference(weights: Sequence[Tensor]) -> Tensor:
    return torch.cat([weight.view(torch.uint8).T for weight in weights], 1).contiguous().view(E4M3)


def matmul(a: Tensor, b: Tensor, one: Tensor, dtype: torch.dtype) -> Tensor:
    """`a @ b.T` of bare codes. Scales come afterwards, since cuBLAS is fastest with the single scale `one`."""
    if not a.is_cuda:
        return (a.float() @ b.float().T).to(dtype)
    return torch._scaled_mm(a, b.T, one, one, out_dtype=dtype, use_fast_accum=True)


@triton.jit
def _part(X: tl.tensor, Columns: tl.tensor, index: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, BLOCK)
    x = tl.load(X + tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    if Columns is not None:
        x *= tl.load(Columns + index * WIDTH + column, column < WIDTH, 0.0)
    return x


@triton.jit
def _quantise(
    Parts: tl.tensor, Columns: tl.tensor, Codes: tl.tensor, Scales: tl.tensor,
    COUNT: tl.constexpr, LARGEST: tl.constexpr, TINY: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    largest = tl.full([BLOCK], TINY, tl.float32)
    for i in tl.static_range(COUNT):
        largest = tl.maximum(largest, tl.abs(_part(Parts[i], Columns, i, WIDTH, BLOCK)))
    scale = tl.max(largest) / LARGEST
    for i in tl.static_range(COUNT):  # the second read comes from the cache
        codes = (_part(Parts[i], Columns, i, WIDTH, BLOCK) * (1 / scale)).to(tl.float8e4nv)
        tl.store(Codes + (row * COUNT + i) * WIDTH + column, codes, column < WIDTH)
    tl.store(Scales + row, scale)


@triton.jit
def _transpose(X: tl.tensor, Y: tl.tensor, height: int, width: int, stride: int, TILE: tl.constexpr) -> None:
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inside = (row < height) & (column < width)
    tl.store(Y + column * stride + row, tl.load(X + row * width + column, inside), inside)
