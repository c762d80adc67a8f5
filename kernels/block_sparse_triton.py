"""The Triton kernels behind `block_sparse.py`.

A program holds one tile and walks the tiles paired with it: first the whole ones, with no mask, then the chunks of
the edge tiles, packed side by side. What is walked comes from a copy in tile order, and results are written in raster
order. Logits are the same fp32 products, scaled afterwards, in all three kernels, and are in base 2.

A piece is `first slot * 128 + real tokens`, so `piece >> 13` is its tile and `piece >> 11` its chunk.
"""

from reeltune.kernels.block_sparse_tiles import head_index, in_raster, in_tiled, real_rows, tile_index
from reeltune.kernels.launch import tl, triton


@triton.jit(do_not_specialize=["row_stride", "column_stride", "whole", "pieces", "width"])
def list_pieces(
    Paired: tl.tensor, row_stride: int, column_stride: int, Pieces: tl.tensor, whole: int, pieces: int,
    Walks: tl.tensor, width: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Turn one row of a [tiles, tiles] map into a walk: two counts, the whole tiles, the chunks, four empty chunks."""
    tiles = tl.num_programs(0)
    Paired += head_index() * tiles * tiles + tl.program_id(0) * row_stride
    Walk = Walks + tile_index() * width
    found = 0
    found_whole = 0
    for start in range(0, pieces, BLOCK):
        i = start + tl.arange(0, BLOCK)
        piece = tl.load(Pieces + i, i < pieces, other=0)
        taken = tl.load(Paired + (piece >> 13) * column_stride, i < pieces, other=0).to(tl.int32)
        tl.store(Walk + 1 + found + tl.cumsum(taken, 0), piece, taken != 0)
        found += tl.sum(taken, 0)
        found_whole += tl.sum(tl.where(i < whole, taken, 0), 0)
    tl.store(Walk, found_whole)
    tl.store(Walk + 1, found - found_whole)
    tl.store(Walk + 2 + found + tl.arange(0, 4), 0)


@triton.jit
def _leg(Walks: tl.tensor, width: int, PACKED: tl.constexpr, STEP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where this program's whole tiles, or its chunks, are listed, and how many steps they take."""
    Walk = Walks + tile_index() * width
    whole = tl.load(Walk)
    if PACKED:
        return Walk + 2 + whole, tl.cdiv(tl.load(Walk + 1), STEP // 16)
    else:
        return Walk + 2, whole * (64 // STEP)


@triton.jit
def _whole_tile(Leg: tl.tensor, i: int, STEP: tl.constexpr) -> tl.tensor:
    return tl.load(Leg + i // (64 // STEP)) >> 13


@triton.jit
def _step(
    Leg: tl.tensor, i: int, tile: tl.tensor, A: tl.tensor, B: tl.tensor, a_blocks: tl.tensor_descriptor,
    b_blocks: tl.tensor_descriptor, PACKED: tl.constexpr, STEP: tl.constexpr, D: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Step `i`'s [STEP, D] rows of two tensors in tile order, their slots, and which of them are real."""
    lane = tl.arange(0, STEP)
    head = head_index() * tl.num_programs(0) * 64
    if PACKED:
        piece = tl.zeros([STEP], tl.int32)
        for chunk in tl.static_range(STEP // 16):
            piece = tl.where(lane // 16 == chunk, tl.load(Leg + i * (STEP // 16) + chunk), piece)
        slots = (piece >> 11) * 16 + lane % 16
        real = lane % 16 < (piece & 127)
    else:
        first = tile * 64 + i % (64 // STEP) * STEP
        slots = first + lane
        real = lane >= 0
    if not PACKED and a_blocks is not None:
        a = a_blocks.load([head.to(tl.int32) + first, 0])
        b = b_blocks.load([head.to(tl.int32) + first, 0])
    else:
        offsets = slots[:, None] * D + tl.arange(0, D)[None, :]
        a = tl.load(A + head * D + offsets)
        b = tl.load(B + head * D + offsets)
    return a, b, head + slots, real


@triton.jit
def in_registers(x: tl.tensor) -> tl.tensor:
    """On Hopper, Triton keeps a loaded operand in shared memory, and the result of a product in registers."""
    identity = (tl.arange(0, 64)[:, None] == tl.arange(0, 64)[None, :]).to(tl.float32).to(x.dtype)
    return tl.dot(identity, x).to(x.dtype)


@triton.jit(do_not_specialize=["width"])
def forward(
    Q: tl.tensor, q_strides: tl.tuple, K: tl.tensor, V: tl.tensor, k_blocks: tl.tensor_descriptor,
    v_blocks: tl.tensor_descriptor, Out: tl.tensor, out_strides: tl.tuple, Lse: tl.tensor, Tokens: tl.tensor,
    Sizes: tl.tensor, Walks: tl.tensor, width: int, D: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    SCALE: tl.constexpr = 1.4426950408889634 * D**-0.5
    q = tl.load(in_raster(Q, q_strides, Tokens, D))
    top = tl.full([64], float("-inf"), tl.float32)
    total = tl.zeros([64], tl.float32)
    out = tl.zeros([64, D], tl.float32)
    for packed in tl.static_range(2):
        Leg, steps = _leg(Walks, width, packed, STEP)
        tile = _whole_tile(Leg, 0, STEP)
        for i in range(steps):
            k, v, _, real = _step(Leg, i, tile, K, V, k_blocks, v_blocks, packed, STEP, D)
            tile = _whole_tile(Leg, i + 1, STEP)  # a step early: 8% faster on an H100, here and for the queries
            s = tl.dot(q, tl.trans(k))
            if packed:
                s = tl.where(real[None, :], s, float("-inf"))
            new_top = tl.maximum(top, tl.max(s, 1) * SCALE)
            p = tl.exp2(s * SCALE - new_top[:, None])
            shrink = tl.exp2(top - new_top)
            total = total * shrink + tl.sum(p, 1)
            out = tl.dot(p.to(v.dtype), v, out * shrink[:, None])
            top = new_top
    tl.store(Lse + tile_index() * 64 + tl.arange(0, 64), top + tl.log2(total))
    tl.store(in_raster(Out, out_strides, Tokens, D), out * (1 / total)[:, None], real_rows(Sizes))


@triton.jit(do_not_specialize=["width"])
def backward_queries(
    Q: tl.tensor, q_strides: tl.tuple, DOut: tl.tensor, dout_strides: tl.tuple, K: tl.tensor, V: tl.tensor,
    k_blocks: tl.tensor_descriptor, v_blocks: tl.tensor_descriptor, Out: tl.tensor, DQ: tl.tensor,
    out_strides: tl.tuple, Lse: tl.tensor, TiledQ: tl.tensor, TiledDOut: tl.tensor, Delta: tl.tensor, Tokens: tl.tensor,
    Sizes: tl.tensor, Walks: tl.tensor, width: int, D: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Writes DQ, and on the way what `backward_keys` walks: TiledQ, TiledDOut and Delta."""
    SCALE: tl.constexpr = 1.4426950408889634 * D**-0.5
    q = tl.load(in_raster(Q, q_strides, Tokens, D))
    dout = tl.load(in_raster(DOut, dout_strides, Tokens, D))
    delta = tl.sum(dout.to(tl.float32) * tl.load(in_raster(Out, out_strides, Tokens, D)).to(tl.float32), 1)
    lse = tl.load(Lse + tile_index() * 64 + tl.arange(0, 64))
    tl.store(in_tiled(TiledQ, D), q)
    tl.store(in_tiled(TiledDOut, D), dout)
    tl.store(Delta + tile_index() * 64 + tl.arange(0, 64), delta)
    if k_blocks is not None:  # Hopper: leaves shared memory for two programs of three stages, which is 25% faster
        q, dout = in_registers(q), in_registers(dout)
    dq = tl.zeros([64, D], tl.float32)
    for packed in tl.static_range(2):
        Leg, steps = _leg(Walks, width, packed, STEP)
        tile = _whole_tile(Leg, 0, STEP)
        for i in range(steps):
            k, v, _, real = _step(Leg, i, tile, K, V, k_blocks, v_blocks, packed, STEP, D)
            tile = _whole_tile(Leg, i + 1, STEP)
            s = tl.dot(q, tl.trans(k))
            dp = tl.dot(dout, tl.trans(v))
            if packed:
                s = tl.where(real[None, :], s, float("-inf"))
            ds = tl.exp2(s * SCALE - lse[:, None]) * (dp - delta[:, None])
            dq = tl.dot(ds.to(k.dtype), k, dq)
    tl.store(in_raster(DQ, out_strides, Tokens, D), dq * D**-0.5, real_rows(Sizes))


@triton.jit(do_not_specialize=["width"])
def backward_keys(
    K: tl.tensor, V: tl.tensor, Q: tl.tensor, DOut: tl.tensor, q_blocks: tl.tensor_descriptor,
    dout_blocks: tl.tensor_descriptor, Lse: tl.tensor, Delta: tl.tensor, DK: tl.tensor, DV: tl.tensor,
    out_strides: tl.tuple, Tokens: tl.tensor, Sizes: tl.tensor, Walks: tl.tensor, width: int, D: tl.constexpr,
    STEP: tl.constexpr,
) -> None:  # fmt: skip
    """All inputs are in tile order. A tile that no query chose has an empty walk, and gets zeros."""
    SCALE: tl.constexpr = 1.4426950408889634 * D**-0.5
    k = tl.load(in_tiled(K, D))
    v = tl.load(in_tiled(V, D))
    dk = tl.zeros([64, D], tl.float32)
    dv = tl.zeros([64, D], tl.float32)
    for packed in tl.static_range(2):
        Leg, steps = _leg(Walks, width, packed, STEP)
        for i in range(steps):
            tile = _whole_tile(Leg, i, STEP)
            q, dout, slots, real = _step(Leg, i, tile, Q, DOut, q_blocks, dout_blocks, packed, STEP, D)
            lse = tl.load(Lse + slots)
            delta = tl.load(Delta + slots)
            s = tl.dot(k, tl.trans(q))
            if packed:
                s = tl.where(real[None, :], s, float("-inf"))
            p = tl.exp2(s * SCALE - lse[None, :])
            dv = tl.dot(p.to(dout.dtype), dout, dv)
            ds = p * (tl.dot(v, tl.trans(dout)) - delta[None, :])
            dk = tl.dot(ds.to(q.dtype), q, dk)
    real_keys = real_rows(Sizes)
    tl.store(in_raster(DK, out_strides, Tokens, D), dk * D**-0.5, real_keys)
    tl.store(in_raster(DV, out_strides, Tokens, D), dv, real_keys)
