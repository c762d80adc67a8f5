"""Rounding to NVFP4: a 4-bit code (E2M1), times an fp8 scale for each 16 values, times one fp32 scale.

A code times its block's scale has at most six significant bits, so bf16 holds it exactly. Results come in that form,
with the tensor's scale apart: an ordinary matmul of two of them sums the very products that FP4 tensor cores would.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.kernels.fp8 import E4M3, LARGEST
from reeltune.kernels.launch import tl, triton, uses_triton

BLOCK = 16
_CODES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SPAN = 128  # columns for each program


def round_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """One scale for each 16x16 tile, which maps its maximum to 6. So the transpose rounds to the same values."""
    scale = _tensor_scale(weight, LARGEST)
    return (_launch(weight, scale, True, None) if uses_triton(weight) else round_weight_reference(weight, scale)), scale


def round_rows(x: Tensor, seed: int | None = None) -> tuple[Tensor, Tensor]:
    """Blocks along the rows, each with its maximum at 6 or at 4, whichever errs less (Cook et al., "Four Over Six").

    With a `seed`, codes round stochastically. The scale is chosen before the draw, or the choice would bias it.
    """
    scale = _tensor_scale(x, 256.0)  # leaves room for the block scales that map to 4
    return (_launch(x, scale, False, seed) if uses_triton(x) else round_rows_reference(x, scale, seed)), scale


def pack(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What `round_weight` gives, as two codes a byte (the first in the low bits), the tiles' scales and the scale."""
    scale = _tensor_scale(weight, LARGEST)
    codes, tiles = _weight_codes(weight, scale)
    index = torch.bucketize(codes.abs(), codes.new_tensor(_CODES), out_int32=True).to(torch.uint8)
    nibbles = (index | codes.signbit().to(torch.uint8) << 3).view(len(weight), -1, 2)
    return nibbles[..., 0] | nibbles[..., 1] << 4, tiles.squeeze(1, 3).to(E4M3), scale


def unpack(packed: Tensor, tiles: Tensor, dtype: torch.dtype) -> Tensor:
    """The codes times their tiles' scales."""
    if not uses_triton(packed):
        return unpack_reference(packed, tiles, dtype)
    height, width = len(packed), 2 * packed.shape[1]
    out = packed.new_empty(height, width, dtype=dtype)
    _unpack[height // BLOCK, triton.cdiv(width, _SPAN)](packed, tiles.float(), out, width, _SPAN)
    return out


def round_weight_reference(weight: Tensor, scale: Tensor) -> Tensor:
    codes, tiles = _weight_codes(weight, scale)
    return (codes * tiles).view(weight.shape).to(weight.dtype)


def round_rows_reference(x: Tensor, scale: Tensor, seed: int | None = None) -> Tensor:
    """`round_rows` in plain PyTorch. Stochastic rounding draws other random numbers than the kernel does."""
    blocks = x.float().reshape(-1, BLOCK) / scale
    largest = blocks.abs().amax(1, keepdim=True)
    six, four = _block_scale(largest, 6), _block_scale(largest, 4)
    errors = [(_codes(blocks, s) * s - blocks).square().sum(1, keepdim=True) for s in (six, four)]
    chosen = torch.where(errors[1] < errors[0], four, six)
    noise = None
    if seed is not None:
        noise = torch.rand(blocks.shape, generator=torch.Generator(x.device).manual_seed(seed), device=x.device)
    return (_codes(blocks, chosen, noise) * chosen).view(x.shape).to(x.dtype)


def unpack_reference(packed: Tensor, tiles: Tensor, dtype: torch.dtype) -> Tensor:
    values = torch.tensor([*_CODES, *(-code for code in _CODES)], dtype=dtype, device=packed.device)
    pairs = torch.cartesian_prod(values, values).flip(1)
    codes = F.embedding(packed.int(), pairs).view(len(tiles), BLOCK, -1, BLOCK)
    return (codes * tiles.to(dtype)[:, None, :, None]).view(len(packed), -1)


def _tensor_scale(x: Tensor, largest_block_scale: float) -> Tensor:
    """The per-tensor scale. NaN and infinity pass into it, so that rounding never hides them."""
    return torch.linalg.vector_norm(x, torch.inf).float().clamp(min=1e-30).view(1) / (6 * largest_block_scale)


def _weight_codes(weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    blocks = weight.float().reshape(len(weight) // BLOCK, BLOCK, -1, BLOCK) / scale
    tiles = _block_scale(blocks.abs().amax((1, 3), keepdim=True), 6)
    return _codes(blocks, tiles), tiles


def _block_scale(largest: Tensor, code: int) -> Tensor:
    return (largest / code).to(E4M3).float()


def _codes(blocks: Tensor, scales: Tensor, noise: Tensor | None = None) -> Tensor:
    size = (blocks.abs() / scales.where(scales > 0, torch.inf)).clamp(max=6)
    step = (size / 2).floor().clamp(0.5, 2)  # 0.5 below 2, then 1 below 4, then 2
    steps = (size / step).round() if noise is None else (size / step + noise).floor()
    return (steps * step).clamp(max=6).copysign(blocks)


def _launch(x: Tensor, scale: Tensor, tiled: bool, seed: int | None) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    height, width = x.shape if tiled else (triton.cdiv(x.numel(), _SPAN), _SPAN)  # bare blocks need no shape
    grid = triton.cdiv(height, BLOCK), triton.cdiv(width, _SPAN)
    _round[grid](x, scale, out, x.numel() // BLOCK, (seed or 0) % 2**31, tiled, seed is not None, width, _SPAN)
    return out


@triton.jit
def _binade(size: tl.tensor, least: tl.constexpr) -> tl.tensor:
    """The power of two at or below `size`. Under `least` a format's steps shrink no further."""
    return tl.maximum((size.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), least)


@triton.jit
def _nearest(size: tl.tensor, least: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Round to `BITS` bits of mantissa, ties to even, by a sum that pushes the others out. It needs no fp8 hardware."""
    push = _binade(size, least) * (1 << (23 - BITS))
    return (size + push) - push


@triton.jit
def _in_codes(size: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.div_rn(size, tl.where(scale > 0, scale, float("inf"))), 6.0)


@triton.jit(do_not_specialize=["blocks", "seed"])
def _round(
    X: tl.tensor, Scale: tl.tensor, Y: tl.tensor, blocks: int, seed: int,
    TILED: tl.constexpr, STOCHASTIC: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)[:, None, None]
    across = tl.program_id(1) * (SPAN // 16) + tl.arange(0, SPAN // 16)[None, :, None]
    block = row * (WIDTH // 16) + across
    at, inside = block * 16 + tl.arange(0, 16)[None, None, :], (across < WIDTH // 16) & (block < blocks)
    x = tl.load(X + at, inside, 0.0).to(tl.float32)
    size = tl.div_rn(tl.abs(x), tl.load(Scale))
    largest = tl.max(size, 2, keep_dims=True)
    if TILED:
        largest = tl.max(largest, 0, keep_dims=True)
    scale = _nearest(tl.div_rn(largest, 6.0), 0.015625, 3)
    rounded = _nearest(_in_codes(size, scale), 1.0, 1) * scale
    if not TILED:
        four = _nearest(largest * 0.25, 0.015625, 3)
        other = _nearest(_in_codes(size, four), 1.0, 1) * four
        error = tl.sum((rounded - size) * (rounded - size), 2, keep_dims=True)
        better = tl.sum((other - size) * (other - size), 2, keep_dims=True) < error
        scale, rounded = tl.where(better, four, scale), tl.where(better, other, rounded)
    if STOCHASTIC:
        codes = _in_codes(size, scale)
        step = _binade(codes, 1.0) * 0.5
        rounded = tl.minimum(tl.floor(codes / step + tl.rand(seed, at.to(tl.int32))) * step, 6.0) * scale
    tl.store(Y + at, tl.where(x < 0, -rounded, rounded), inside)


@triton.jit
def _unpack(Packed: tl.tensor, Tiles: tl.tensor, Y: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr) -> None:
    row = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None]
    byte = tl.program_id(1) * (SPAN // 2) + tl.arange(0, SPAN // 2)[None, :]
    column = tl.program_id(1) * SPAN + tl.arange(0, SPAN)[None, :]
    pairs = tl.load(Packed + row * (WIDTH // 2) + byte, byte < WIDTH // 2, 0).to(tl.int32)
    nibble = tl.interleave(pairs & 15, pairs >> 4)
    index = (nibble & 7).to(tl.float32)
    size = tl.where(index < 4, index * 0.5, tl.where(index < 7, index - 2, 6.0))
    size *= tl.load(Tiles + tl.program_id(0) * (WIDTH // 16) + column // 16, column < WIDTH, 0.0)
    tl.store(Y + row * WIDTH + column, tl.where(nibble > 7, -size, size), column < WIDTH)
