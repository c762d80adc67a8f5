"""Sparse attention written densely, from its definition, sharing no code with the product."""

import itertools

import torch


def tile_numbers(grid):
    """The tile of each token, in raster order."""
    corners = [tuple(n // 4 for n in place) for place in itertools.product(*map(range, grid))]
    number = {corner: i for i, corner in enumerate(sorted(set(corners)))}
    return torch.tensor([number[corner] for corner in corners])


def token_mask(chosen, grid):
    tile = tile_numbers(grid).to(chosen.device)
    paired = (chosen[..., None] == torch.arange(chosen.shape[2], device=chosen.device)).any(3)
    return paired[:, :, tile][..., tile]


def logits(q, k, mask):
    return (torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5).masked_fill(~mask, -torch.inf)


def masked_attention(q, k, v, mask):
    return torch.einsum("bhqk,bkhd->bqhd", logits(q, k, mask).softmax(-1), v)


def video_sparse_attention(q, k, v, gate, grid, kept):
    member = torch.nn.functional.one_hot(tile_numbers(grid)).to(q)
    tile_q, tile_k, tile_v = (torch.einsum("lt,blhd->bhtd", member / member.sum(0), x) for x in (q, k, v))
    scores = tile_q @ tile_k.mT * q.shape[-1] ** -0.5
    coarse = torch.einsum("lt,bhtd->blhd", member, scores.softmax(-1) @ tile_v)
    chosen = scores.argsort(-1, descending=True)[..., :kept]
    return masked_attention(q, k, v, token_mask(chosen, grid)) + gate * coarse


def with_gradients(fn, inputs, dout, dtype=None):
    """The result and each input's gradient."""
    inputs = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    out = fn(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, dout.to(out.dtype))]


def error(actual, expected):
    """Relative, unless next to nothing is expected. NaN counts as infinite."""
    return float(((actual.double() - expected).norm() / expected.norm().clamp(min=1)).nan_to_num(torch.inf))
