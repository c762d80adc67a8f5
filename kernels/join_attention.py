"""Two attention results over different keys, joined by their log-sum-exps in one pass and in fp32. Forward only."""

import torch
from torch import Tensor

from reeltune.kernels.launch import tl, triton, uses_triton

_TILE = 4096  # elements a program


def join_attention_(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    """Make `out` [batch, tokens, heads, size] and `lse` [batch, tokens, heads] cover the keys of `part` too.

    Each sample of those two is contiguous, but they may lie apart.
    """
    if not uses_triton(out):
        join_attention_reference_(out, lse, part, part_lse)
        return
    _, tokens, heads, size = out.shape
    block = triton.next_power_of_2(size)
    step = max(1, _TILE // block)
    _join[(triton.cdiv(tokens * heads, step), len(out))](
        out, lse, part.contiguous(), part_lse, tokens * heads, out.stride(0), lse.stride(0), *part_lse.stride(),
        heads, size, block, step, num_warps=8,
    )  # fmt: skip


def join_attention_reference_(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    out.copy_(torch.lerp(out.to(lse.dtype), part.to(lse.dtype), torch.sigmoid(part_lse - lse)[..., None]))
    lse.copy_(torch.logaddexp(lse, part_lse))


@triton.jit(do_not_specialize=["rows", "lse_stride", "by_sample", "by_token", "by_head"])
def _join(
    Out: tl.tensor, Lse: tl.tensor, Part: tl.tensor, PartLse: tl.tensor, rows: int, out_stride: int, lse_stride: int,
    by_sample: int, by_token: int, by_head: int,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    sample = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < SIZE)
    old = tl.load(Lse + sample * lse_stride + row, row < rows, 0.0)
    new = tl.load(PartLse + sample * by_sample + row // HEADS * by_token + row % HEADS * by_head, row < rows, 0.0)
    at = Out + sample * out_stride + row * SIZE + column
    out = tl.load(at, inside).to(tl.float32)
    part = tl.load(Part + (sample * rows + row) * SIZE + column, inside).to(tl.float32)
    tl.store(at, out + (part - out) * tl.sigmoid(new - old), inside)
    tl.debug_barrier()  # several threads read each `old`, and one overwrites it
    tl.store(Lse + sample * lse_stride + row, tl.maximum(old, new) + tl.log(1 + tl.exp(-tl.abs(new - old))), row < rows)
