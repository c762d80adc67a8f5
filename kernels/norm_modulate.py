"""LayerNorm or RMSNorm, then a scale and a shift, in one pass and in fp32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.kernels.launch import SUMMED_ROWS, by_group, extent, per_token, row_options, tl, triton, uses_triton


def norm_modulate(x: Tensor, scale: Tensor, shift: Tensor, eps: float, rms: bool = False) -> Tensor:
    """`layer_norm(x) * scale + shift`, or with `rms_norm`. See `by_group` for the shapes of `scale` and `shift`."""
    if not uses_triton(x):
        return norm_modulate_reference(x, scale, shift, eps, rms)
    return _NormModulate.apply(x.contiguous(), by_group(scale), by_group(shift), eps, rms)


def norm_modulate_reference(x: Tensor, scale: Tensor, shift: Tensor, eps: float, rms: bool = False) -> Tensor:
    scale, shift = per_token(scale, x), per_token(shift, x)
    norm = F.rms_norm if rms else F.layer_norm
    return torch.addcmul(shift, norm(x.to(scale.dtype), x.shape[-1:], eps=eps), scale).to(x.dtype)


@triton.jit
def _normalise(
    x: tl.tensor, inside: tl.tensor, eps: float, RMS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    centred = x if RMS else tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    inverse = tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    return centred * inverse, inverse


@triton.jit(do_not_specialize=["span"])
def _forward(
    X: tl.tensor, Scale: tl.tensor, Shift: tl.tensor, Y: tl.tensor, span: int, eps: float,
    RMS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    x = tl.load(X + row * WIDTH + column, inside, 0.0).to(tl.float32)
    scale = tl.load(Scale + row // span * WIDTH + column, inside)
    shift = tl.load(Shift + row // span * WIDTH + column, inside)
    normed, _ = _normalise(x, inside, eps, RMS, WIDTH)
    tl.store(Y + row * WIDTH + column, normed * scale + shift, inside)


@triton.jit(do_not_specialize=["span", "chunks"])
def _backward(
    X: tl.tensor, Scale: tl.tensor, DY: tl.tensor, DX: tl.tensor, Sums: tl.tensor, span: int, chunks: int, eps: float,
    ROWS: tl.constexpr, SUM: tl.constexpr, RMS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    group, first = program // chunks, program % chunks * ROWS
    column = tl.arange(0, BLOCK)
    scale = tl.load(Scale + group * WIDTH + column, column < WIDTH, 0.0)
    d_scale = tl.zeros([BLOCK], tl.float32)
    d_shift = tl.zeros([BLOCK], tl.float32)
    for i in range(ROWS):
        inside = column < tl.where(first + i < span, WIDTH, 0)
        at = (group * span + first + i) * WIDTH + column
        x = tl.load(X + at, inside, 0.0).to(tl.float32)
        dy = tl.load(DY + at, inside, 0.0).to(tl.float32)
        normed, inverse = _normalise(x, inside, eps, RMS, WIDTH)
        d_normed = dy * scale
        d_centred = d_normed if RMS else d_normed - tl.sum(d_normed) / WIDTH
        dx = d_centred - normed * (tl.sum(d_normed * normed) / WIDTH)
        tl.store(DX + at, dx * inverse, inside)
        if SUM:
            d_scale += dy * normed
            d_shift += dy
    if SUM:
        tl.store(Sums + program * 2 * WIDTH + column, d_scale, column < WIDTH)
        tl.store(Sums + (program * 2 + 1) * WIDTH + column, d_shift, column < WIDTH)


class _NormModulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, eps: float, rms: bool) -> Tensor:
        groups, span, width = extent(x, scale)
        y = torch.empty_like(x)
        _forward[(groups * span,)](x, scale, shift, y, span, eps, rms, **row_options(width))
        ctx.save_for_backward(x, scale)
        ctx.eps, ctx.rms = eps, rms
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, scale = ctx.saved_tensors
        groups, span, width = extent(x, scale)
        summed = any(ctx.needs_input_grad[1:3])
        rows = SUMMED_ROWS if summed else 1
        chunks = triton.cdiv(span, rows)
        dx = torch.empty_like(x)
        sums = scale.new_empty(groups, chunks, 2, width) if summed else scale
        _backward[(groups * chunks,)](
            x, scale, dy.contiguous(), dx, sums, span, chunks, ctx.eps, rows, summed, ctx.rms, **row_options(width)
        )
        d_scale, d_shift = sums.sum(1).unbind(1) if summed else (None, None)
        return dx, d_scale, d_shift, None, None
