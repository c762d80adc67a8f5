"""RMSNorm of queries or keys across their heads, then LTX-2's "split" rotary embedding, in one pass and in fp32.

Unlike `qk_norm_rope`, a channel turns with its partner in the other half of the head, and each head has its own angles.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.kernels.launch import SUMMED_ROWS, tl, triton, uses_triton, warps


def qk_norm_split_rope(x: Tensor, weight: Tensor, rope: Tensor, eps: float) -> Tensor:
    """Normalise x [batch, tokens, heads, size] with a `weight` of heads * size values, then rotate it.

    `rope` is fp32 [tokens, heads, size]: the cosines in the first half of each head, and the sines in the second.
    """
    if not uses_triton(x):
        return qk_norm_split_rope_reference(x, weight, rope, eps)
    return _QKNormSplitRope.apply(x.contiguous(), weight, rope.contiguous(), eps)


def qk_norm_split_rope_reference(x: Tensor, weight: Tensor, rope: Tensor, eps: float) -> Tensor:
    exact = torch.promote_types(x.dtype, torch.float32)
    normed = F.rms_norm(x.to(exact).flatten(2), weight.shape, weight.to(exact), eps).view(x.shape)
    (first, second), (cos, sin) = normed.chunk(2, -1), rope.to(exact).chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


@triton.jit
def _halves(Start: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(Start, inside, 0.0).to(tl.float32), tl.load(Start + HALF, inside, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    X: tl.tensor, Weight: tl.tensor, Rope: tl.tensor, Y: tl.tensor, tokens: int, eps: float,
    WIDTH: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    pair = tl.arange(0, BLOCK)
    at, inside = pair // HALF * (2 * HALF) + pair % HALF, pair < WIDTH // 2
    x1, x2 = _halves(X + row * WIDTH + at, inside, HALF)
    w1, w2 = _halves(Weight + at, inside, HALF)
    cos, sin = _halves(Rope + row % tokens * WIDTH + at, inside, HALF)
    inverse = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2) / WIDTH + eps)
    y1, y2 = x1 * inverse * w1, x2 * inverse * w2
    tl.store(Y + row * WIDTH + at, y1 * cos - y2 * sin, inside)
    tl.store(Y + row * WIDTH + at + HALF, y2 * cos + y1 * sin, inside)


@triton.jit(do_not_specialize=["rows", "tokens"])
def _backward(
    X: tl.tensor, Weight: tl.tensor, Rope: tl.tensor, DY: tl.tensor, DX: tl.tensor, Sums: tl.tensor,
    rows: int, tokens: int, eps: float, ROWS: tl.constexpr, SUM: tl.constexpr,
    WIDTH: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    pair = tl.arange(0, BLOCK)
    at, in_row = pair // HALF * (2 * HALF) + pair % HALF, pair < WIDTH // 2
    w1, w2 = _halves(Weight + at, in_row, HALF)
    dw1, dw2 = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for i in range(ROWS):
        row = program * ROWS + i
        inside = pair < tl.where(row < rows, WIDTH // 2, 0)
        x1, x2 = _halves(X + row * WIDTH + at, inside, HALF)
        g1, g2 = _halves(DY + row * WIDTH + at, inside, HALF)
        cos, sin = _halves(Rope + row % tokens * WIDTH + at, inside, HALF)
        dy1, dy2 = g1 * cos + g2 * sin, g2 * cos - g1 * sin
        inverse = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2) / WIDTH + eps)
        n1, n2 = x1 * inverse, x2 * inverse
        along = tl.sum(dy1 * w1 * n1 + dy2 * w2 * n2) / WIDTH
        tl.store(DX + row * WIDTH + at, (dy1 * w1 - n1 * along) * inverse, inside)
        tl.store(DX + row * WIDTH + at + HALF, (dy2 * w2 - n2 * along) * inverse, inside)
        if SUM:
            dw1 += dy1 * n1
            dw2 += dy2 * n2
    if SUM:
        tl.store(Sums + program * WIDTH + at, dw1, in_row)
        tl.store(Sums + program * WIDTH + at + HALF, dw2, in_row)


def _options(x: Tensor) -> dict[str, int]:
    heads, size = x.shape[2:]
    block = triton.next_power_of_2(heads * size // 2)
    return {"WIDTH": heads * size, "HALF": size // 2, "BLOCK": block, "num_warps": warps(2 * block)}


class _QKNormSplitRope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, rope: Tensor, eps: float) -> Tensor:
        batch, tokens = x.shape[:2]
        y = torch.empty_like(x)
        _forward[(batch * tokens,)](x, weight, rope, y, tokens, eps, **_options(x))
        ctx.save_for_backward(x, weight, rope)
        ctx.eps = eps
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rope = ctx.saved_tensors
        batch, tokens = x.shape[:2]
        summed = ctx.needs_input_grad[1]
        rows = SUMMED_ROWS if summed else 1
        programs = triton.cdiv(batch * tokens, rows)
        dx = torch.empty_like(x)
        sums = x.new_empty(programs, len(weight), dtype=torch.float32) if summed else None
        _backward[(programs,)](
            x, weight, rope, dy.contiguous(), dx, sums, batch * tokens, tokens, ctx.eps, rows, summed, **_options(x)
        )
        return dx, None if sums is None else sums.sum(0).to(weight.dtype), None, None
