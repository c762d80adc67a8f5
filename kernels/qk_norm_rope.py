"""RMSNorm of queries or keys, then their rotary position embedding, in one pass and in fp32."""

from typing import Any

import torch
from torch import Tensor

from reeltune.kernels.launch import SUMMED_ROWS, tl, triton, uses_triton, warps


def qk_norm_rope(x: Tensor, weight: Tensor, rope: Tensor | None, eps: float) -> Tensor:
    """Normalise x [batch, tokens, heads, size], then rotate each pair of neighbouring channels.

    A `weight` of heads * size values normalises across the heads, one of `size` values within each head.
    `rope` is fp32 [tokens, size]: the cosine and the sine of each pair's angle, side by side. None rotates nothing.
    """
    if not uses_triton(x):
        return qk_norm_rope_reference(x, weight, rope, eps)
    return _QKNormRope.apply(x.contiguous(), weight, None if rope is None else rope.contiguous(), eps)


def qk_norm_rope_reference(x: Tensor, weight: Tensor, rope: Tensor | None, eps: float) -> Tensor:
    exact = torch.promote_types(x.dtype, torch.float32)
    y = x.to(exact).reshape(-1, len(weight))
    y = (y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps) * weight.to(exact)).view(x.shape)
    if rope is not None:
        turn = torch.view_as_complex(rope.to(exact).unflatten(-1, (-1, 2)))[:, None]
        y = torch.view_as_real(torch.view_as_complex(y.unflatten(-1, (-1, 2))) * turn).flatten(-2)
    return y.to(x.dtype)


@triton.jit
def _mean(x: tl.tensor, PER_HEAD: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    per_head = tl.sum(x, 1, keep_dims=True)
    return per_head / SIZE if PER_HEAD else tl.sum(per_head, 0, keep_dims=True) / (HEADS * SIZE)


@triton.jit
def _rotate(x: tl.tensor, turn: tl.tensor, SIGN: tl.constexpr, BH: tl.constexpr, BS: tl.constexpr) -> tl.tensor:
    real, imaginary = tl.split(tl.reshape(x, [BH, BS // 2, 2]))
    cos, sin = tl.split(tl.reshape(turn, [BH, BS // 2, 2]))
    sin = sin * SIGN
    return tl.reshape(tl.join(real * cos - imaginary * sin, real * sin + imaginary * cos), [BH, BS])


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    X: tl.tensor, Weight: tl.tensor, Rope: tl.tensor, Y: tl.tensor, tokens: int, eps: float,
    ROTATE: tl.constexpr, PER_HEAD: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    BH: tl.constexpr, BS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head, channel = tl.arange(0, BH)[:, None], tl.arange(0, BS)[None, :]
    inside = (head < HEADS) & (channel < SIZE)
    at = head * SIZE + channel
    in_head = head * 0 + channel
    x = tl.load(X + row * (HEADS * SIZE) + at, inside, 0.0).to(tl.float32)
    weight = tl.load(Weight + (in_head if PER_HEAD else at), inside, 0.0).to(tl.float32)
    y = x * tl.rsqrt(_mean(x * x, PER_HEAD, HEADS, SIZE) + eps) * weight
    if ROTATE:
        y = _rotate(y, tl.load(Rope + row % tokens * SIZE + in_head, inside, 0.0), 1.0, BH, BS)
    tl.store(Y + row * (HEADS * SIZE) + at, y, inside)


@triton.jit(do_not_specialize=["rows", "tokens"])
def _backward(
    X: tl.tensor, Weight: tl.tensor, Rope: tl.tensor, DY: tl.tensor, DX: tl.tensor, Sums: tl.tensor,
    rows: int, tokens: int, eps: float, ROWS: tl.constexpr, SUM: tl.constexpr,
    ROTATE: tl.constexpr, PER_HEAD: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    BH: tl.constexpr, BS: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    head, channel = tl.arange(0, BH)[:, None], tl.arange(0, BS)[None, :]
    in_row = (head < HEADS) & (channel < SIZE)
    at = head * SIZE + channel
    in_head = head * 0 + channel
    weight = tl.load(Weight + (in_head if PER_HEAD else at), in_row, 0.0).to(tl.float32)
    d_weight = tl.zeros([BH, BS], tl.float32)
    for i in range(ROWS):
        row = program * ROWS + i
        inside = (head < tl.where(row < rows, HEADS, 0)) & (channel < SIZE)
        x = tl.load(X + row * (HEADS * SIZE) + at, inside, 0.0).to(tl.float32)
        dy = tl.load(DY + row * (HEADS * SIZE) + at, inside, 0.0).to(tl.float32)
        if ROTATE:
            dy = _rotate(dy, tl.load(Rope + row % tokens * SIZE + in_head, inside, 0.0), -1.0, BH, BS)
        inverse = tl.rsqrt(_mean(x * x, PER_HEAD, HEADS, SIZE) + eps)
        normed = x * inverse
        d_normed = dy * weight
        dx = (d_normed - normed * _mean(d_normed * normed, PER_HEAD, HEADS, SIZE)) * inverse
        tl.store(DX + row * (HEADS * SIZE) + at, dx, inside)
        if SUM:
            d_weight += dy * normed
    if SUM:
        tl.store(Sums + program * (HEADS * SIZE) + at, d_weight, in_row)


def _options(x: Tensor, weight: Tensor, rope: Tensor | None) -> dict[str, int]:
    heads, size = x.shape[2:]
    block_heads, block_size = triton.next_power_of_2(heads), triton.next_power_of_2(size)
    return {
        "ROTATE": rope is not None,
        "PER_HEAD": len(weight) == size,
        "HEADS": heads,
        "SIZE": size,
        "BH": block_heads,
        "BS": block_size,
        "num_warps": warps(block_heads * block_size),
    }


class _QKNormRope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, rope: Tensor | None, eps: float) -> Tensor:
        batch, tokens = x.shape[:2]
        y = torch.empty_like(x)
        _forward[(batch * tokens,)](x, weight, rope, y, tokens, eps, **_options(x, weight, rope))
        ctx.save_for_backward(x, weight, rope)
        ctx.eps = eps
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rope = ctx.saved_tensors
        batch, tokens, heads, size = x.shape
        summed = ctx.needs_input_grad[1]
        rows = SUMMED_ROWS if summed else 1
        programs = triton.cdiv(batch * tokens, rows)
        dx = torch.empty_like(x)
        sums = x.new_empty(programs, heads * size, dtype=torch.float32) if summed else None
        _backward[(programs,)](
            x, weight, rope, dy.contiguous(), dx, sums, batch * tokens, tokens, ctx.eps, rows, summed,
            **_options(x, weight, rope),
        )  # fmt: skip
        d_weight = None if sums is None else sums.view(-1, len(weight)).sum(0).to(weight.dtype)
        return dx, d_weight, None, None
