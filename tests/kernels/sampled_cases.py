"""The check of the sampled backward pass against its definition in float64, on the sparse kernels' hard cases."""

import math
from dataclasses import replace

import torch

from reeltune.common.attention import aten
from reeltune.kernels import sampled_backward, sampled_pairs
from tests.kernels import sparse_cases
from tests.kernels import sparse_oracle as oracle

# The case, its share, and the queries and keys that follow the grid.
CASES = {name: (case, case.kept / 8, (0, 0)) for name, case in sparse_cases.CASES.items()} | {
    "text": (sparse_cases.Case(batch=2), 0.5, (70, 70)),
    "padded text": (sparse_cases.Case(), 0.5, (70, 5)),
    "text below -100": (replace(sparse_cases.CASES["log-sum-exp below -100"], grid=(4, 8, 8)), 0.5, (64, 64)),
}


def tile_numbers(grid, queries):
    """Each token's tile: runs of 64 in tile order, then runs of 64 of the further tokens."""
    order = sampled_backward.tile_order(grid, torch.device("cpu")).tolist()
    numbers = {token: slot // 64 for slot, token in enumerate(order)}
    further = [math.ceil(len(order) / 64) + i // 64 for i in range(queries - len(order))]
    return torch.tensor([numbers[token] for token in range(len(order))] + further)


def from_formulas(q, k, v, out, d_out, weights, rounded_to=None):
    """Attention's output, and the estimator's dQ, dK and dV. `rounded_to` rounds where every fused kernel does.

    The gradients take the same `out` as the kernels. Its rounding can outweigh theirs, and varies widely by seed.
    """
    q, k, v, out, d_out = (x.transpose(1, 2).double() for x in (q, k, v, out, d_out))

    def rounded(x):
        return x.to(rounded_to or x.dtype).double()

    scale = q.shape[-1] ** -0.5
    logits = torch.float32 if rounded_to else torch.float64
    p = (q.to(logits) @ k.to(logits).mT * scale).double().softmax(-1)
    ds = rounded(weights * p * (d_out @ v.mT - (d_out * out).sum(-1, keepdim=True)))
    results = rounded(p) @ v, ds @ k * scale, ds.mT @ q * scale, rounded(weights * p).mT @ d_out
    return [rounded(x).transpose(1, 2) for x in results]


def check(fused, name, head_size, dtype, device, heads=2, backend="cudnn", cases=CASES):
    """O, dQ, dK and dV to within twice the error of rounding, and the kernels' choice against the reference's."""
    case, share, (more_queries, more_keys) = cases[name]
    generator, tokens = torch.Generator().manual_seed(0), math.prod(case.grid)
    # Views of one projection, as the model passes them, with NaN wherever nothing should be read.
    packed = torch.full((case.batch, tokens + more_queries + 2, 5, heads, head_size), torch.nan)
    packed[:, 1:-1, :4] = torch.randn(case.batch, tokens + more_queries, 4, heads, head_size, generator=generator)
    packed[:, :, 0] = packed[:, :, 0] * case.q_scale + case.offset
    packed[:, :, 1] = packed[:, :, 1] * case.k_scale - case.offset
    packed[:, 1 + tokens + more_keys :, 1:3] = torch.nan
    q, k, v, d_out = packed.to(device, dtype)[:, 1:-1, :4].unbind(2)
    k, v = k[:, : tokens + more_keys], v[:, : tokens + more_keys]
    out, lse, _ = aten.attend(backend, q, k, v)
    assert not case.offset or lse.max() < -100

    reference = sampled_backward.TiledReference(q, k, v, out, lse, d_out, case.grid)
    draws = torch.randint(2**16, (case.batch, heads, reference.tiles), generator=generator).to(device, torch.int32)
    tiled, mass = reference, reference.mass()
    if case.among:
        draws *= 0
        mass[..., case.among - 1] = 1e9
    chances = sampled_pairs.choose_reference(mass, draws, share, reference.total)
    if fused:
        tiled = sampled_backward.Tiled(q, k, v, out, lse, d_out, case.grid)
        assert oracle.error(tiled.mass(), reference.mass().double()) < 5e-3
        ours = sampled_pairs.choose(mass, draws, share, tiled.total)
        assert ((ours - chances).abs() > 1).sum() <= 2e-3 * chances.numel()  # a chance may round the other way
        chances = ours

    tile = tile_numbers(case.grid, q.shape[1]).to(device)
    weights = torch.where(chances > 0, 2**16 / chances.double(), 0)[:, :, tile][..., tile[: k.shape[1]]]
    dq, dk, dv = tiled.gradients(chances)
    actual = out, dq, dk, dv
    exact, plain = (from_formulas(q, k, v, out, d_out, weights, to) for to in (None, dtype))
    errors = [(oracle.error(a, e), oracle.error(p, e)) for a, p, e in zip(actual, plain, exact, strict=True)]
    # In fp32, the logits' own rounding outweighs the rest.
    floor = 1e-6 * max(10, lse.abs().max().item()) if dtype == torch.float32 else torch.finfo(dtype).eps / 2
    assert all(ours <= max(2 * theirs, floor) for ours, theirs in errors), errors
    unseen = ~weights.any(2).transpose(1, 2)
    assert unseen.any() or not case.among
    assert not dk[unseen].any() and not dv[unseen].any()
