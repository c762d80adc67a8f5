"""A gated branch added to the residual stream, in one pass and in fp32."""

from typing import Any

import torch
from torch import Tensor

from reeltune.kernels.launch import SUMMED_ROWS, by_group, extent, per_token, row_options, tl, triton, uses_triton


def gate_residual(x: Tensor, branch: Tensor, gate: Tensor) -> Tensor:
    """`x + branch * gate`. See `by_group` for the shapes that `gate` may have."""
    if not uses_triton(x):
        return gate_residual_reference(x, branch, gate)
    return _GateResidual.apply(x.contiguous(), branch.contiguous(), by_group(gate))


def gate_residual_reference(x: Tensor, branch: Tensor, gate: Tensor) -> Tensor:
    return torch.addcmul(x, branch, per_token(gate, x)).to(x.dtype)


@triton.jit(do_not_specialize=["span"])
def _forward(
    X: tl.tensor, Branch: tl.tensor, Gate: tl.tensor, Y: tl.tensor, span: int,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    x = tl.load(X + row * WIDTH + column, inside).to(tl.float32)
    branch = tl.load(Branch + row * WIDTH + column, inside).to(tl.float32)
    gate = tl.load(Gate + row // span * WIDTH + column, inside)
    tl.store(Y + row * WIDTH + column, x + branch * gate, inside)


@triton.jit(do_not_specialize=["span", "chunks"])
def _backward(
    Branch: tl.tensor, Gate: tl.tensor, DY: tl.tensor, DBranch: tl.tensor, Sums: tl.tensor, span: int, chunks: int,
    ROWS: tl.constexpr, SUM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    group, first = program // chunks, program % chunks * ROWS
    column = tl.arange(0, BLOCK)
    gate = tl.load(Gate + group * WIDTH + column, column < WIDTH, 0.0)
    d_gate = tl.zeros([BLOCK], tl.float32)
    for i in range(ROWS):
        inside = column < tl.where(first + i < span, WIDTH, 0)
        at = (group * span + first + i) * WIDTH + column
        dy = tl.load(DY + at, inside, 0.0).to(tl.float32)
        tl.store(DBranch + at, dy * gate, inside)
        if SUM:
            d_gate += dy * tl.load(Branch + at, inside, 0.0).to(tl.float32)
    if SUM:
        tl.store(Sums + program * WIDTH + column, d_gate, column < WIDTH)


class _GateResidual(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor, gate: Tensor) -> Tensor:
        groups, span, width = extent(x, gate)
        y = torch.empty_like(x)
        _forward[(groups * span,)](x, branch, gate, y, span, **row_options(width))
        ctx.save_for_backward(branch if ctx.needs_input_grad[2] else None, gate)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        branch, gate = ctx.saved_tensors
        dy = dy.contiguous()
        groups, span, width = extent(dy, gate)
        summed = branch is not None
        rows = SUMMED_ROWS if summed else 1
        chunks = triton.cdiv(span, rows)
        d_branch = torch.empty_like(dy)
        sums = gate.new_empty(groups, chunks, width) if summed else gate
        _backward[(groups * chunks,)](
            branch if summed else dy, gate, dy, d_branch, sums, span, chunks, rows, summed, **row_options(width)
        )
        return dy, d_branch, sums.sum(1) if summed else None
