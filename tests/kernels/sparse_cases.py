"""The inputs on which block-sparse attention is known to go wrong, and the check that each must pass."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from reeltune.common.attention.sparse import Sparse
from reeltune.kernels.block_sparse_tiles import cut
from tests.kernels import sparse_oracle as oracle


@dataclass(frozen=True)
class Case:
    grid: tuple[int, int, int] = (5, 6, 7)  # ragged on every axis: tiles of 64, 48, 32, 24, 16, 12, 8 and 6
    kept: int = 3
    q_scale: float = 1.0
    k_scale: float = 1.0
    offset: float = 0.0
    """Added to q and taken from k, which makes every logit negative."""
    among: int | None = None
    """Choose among this many tiles only."""
    batch: int = 1


CASES = {
    "ragged": Case(batch=2),
    "whole tiles": Case(grid=(4, 8, 8), kept=2),
    "no whole tile": Case(grid=(3, 7, 9)),
    "one-token tile": Case(grid=(5, 5, 5)),
    "many chunks": Case(grid=(5, 7, 9), kept=9),
    "one kept": Case(kept=1),
    "all kept": Case(kept=8),
    "unchosen tiles": Case(kept=2, among=3),
    "logits x8": Case(q_scale=8),
    "logits x32": Case(q_scale=32),
    "inputs x10": Case(q_scale=10, k_scale=10),
    "inputs x32": Case(grid=(5, 7, 9), q_scale=32, k_scale=32),
    "log-sum-exp below -100": Case(offset=5),
}


def check(attention, case, head_size, dtype, device, heads=2):
    """Output, dQ, dK and dV against float64, to within twice the error of PyTorch's own masked attention."""
    generator = torch.Generator().manual_seed(0)
    tiles, tokens = cut(case.grid, torch.device(device)), math.prod(case.grid)
    # Views of one projection, as the model passes them, with NaN wherever nothing should be read.
    packed = torch.full((case.batch, tokens + 2, 5, heads, head_size), torch.nan)
    packed[:, 1:-1, :4] = torch.randn(case.batch, tokens, 4, heads, head_size, generator=generator)
    packed[:, :, 0] = packed[:, :, 0] * case.q_scale + case.offset
    packed[:, :, 1] = packed[:, :, 1] * case.k_scale - case.offset
    *qkv, dout = packed.to(device, dtype)[:, 1:-1, :4].unbind(2)
    draws = torch.rand(case.batch, heads, len(tiles), case.among or len(tiles), generator=generator)
    chosen = draws.argsort(-1)[..., : case.kept].to(device)
    mask = oracle.token_mask(chosen, case.grid)
    if case.offset:
        assert oracle.logits(qkv[0].double(), qkv[1].double(), mask).logsumexp(-1).max() < -100

    def stock(*qkv):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), mask).transpose(1, 2)

    actual = oracle.with_gradients(lambda *qkv: attention(*qkv, chosen, tiles), qkv, dout)
    exact = oracle.with_gradients(lambda *qkv: oracle.masked_attention(*qkv, mask), qkv, dout, torch.float64)
    plain = oracle.with_gradients(stock, [x.contiguous() for x in qkv], dout.contiguous())
    errors = {}
    for name, ours, theirs, expected in zip(("out", "dq", "dk", "dv"), actual, plain, exact, strict=True):
        errors[name] = oracle.error(ours, expected), oracle.error(theirs, expected)
    floor = 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps / 2
    assert all(ours <= max(2 * theirs, floor) for ours, theirs in errors.values()), errors
    unseen = ~mask.any(2).transpose(1, 2)
    assert unseen.any() or not case.among
    assert not actual[2][unseen].any() and not actual[3][unseen].any()
    return errors


def operator_errors(grid, sparsity, head_size, dtype, device, batch=2, heads=2):
    """The relative errors of the operator's result and of its gradients for q, k, v and the gate."""
    generator = torch.Generator().manual_seed(0)
    *inputs, dout = (
        torch.randn(batch, math.prod(grid), 5, heads, head_size, generator=generator).to(device, dtype).unbind(2)
    )
    operator = Sparse(sparsity)
    kept = operator.kept(math.prod(math.ceil(n / 4) for n in grid))
    actual = oracle.with_gradients(partial(operator, grid=grid), inputs, dout)
    exact = oracle.with_gradients(
        partial(oracle.video_sparse_attention, grid=grid, kept=kept), inputs, dout, torch.float64
    )
    return [oracle.error(ours, expected) for ours, expected in zip(actual, exact, strict=True)]
