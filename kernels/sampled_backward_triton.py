"""The Triton kernels behind `sampled_backward.py`.

They walk copies in tile order, [batch, heads, slots, D], and write gradients in raster order. Padding needs no mask in
their loops. A padded query has an infinite log-sum-exp, so it attends to nothing. A padded key is zero, so it adds
nothing to dQ, provided that its probability is capped: uncapped, it overflows where all real logits are far below zero.
Logits are in base 2, and a pair's weight is added to them as its logarithm.
"""

from reeltune.kernels.block_sparse_tiles import head_index
from reeltune.kernels.block_sparse_triton import in_registers
from reeltune.kernels.launch import tl, triton


@triton.jit
def _held_tile() -> tl.tensor:
    """The last tiles go first: those of the text have the longest walks."""
    return tl.num_programs(0) - 1 - tl.program_id(0)


@triton.jit
def _held_slots() -> tl.tensor:
    """This program's 64 rows of a tensor in tile order."""
    return (head_index() * tl.num_programs(0) + _held_tile()) * 64 + tl.arange(0, 64)


@triton.jit
def _held_tokens(Order: tl.tensor, on_grid: int) -> tl.tensor:
    """The tokens in this program's tile. Padding lies beyond the end of any sequence."""
    slot = _held_tile() * 64 + tl.arange(0, 64)
    further = slot - tl.cdiv(on_grid, 64) * 64
    return tl.where(further >= 0, on_grid + further, tl.load(Order + slot, slot < on_grid, other=2**30)).to(tl.int64)


@triton.jit
def _gather(X: tl.tensor, strides: tl.tuple, tokens: tl.tensor, length: int, D: tl.constexpr) -> tl.tensor:
    X += tl.program_id(2).to(tl.int64) * strides[0] + tl.program_id(1).to(tl.int64) * strides[2]
    return tl.load(X + tokens[:, None] * strides[1] + tl.arange(0, D)[None, :], tokens[:, None] < length, other=0.0)


@triton.jit
def _scatter(X: tl.tensor, values: tl.tensor, tokens: tl.tensor, length: int, D: tl.constexpr) -> None:
    """Store into a contiguous [batch, length, heads, D] tensor."""
    rows = (tl.program_id(2).to(tl.int64) * length + tokens) * tl.num_programs(1) + tl.program_id(1)
    tl.store(X + rows[:, None] * D + tl.arange(0, D)[None, :], values, tokens[:, None] < length)


@triton.jit
def _rows(
    X: tl.tensor, blocks: tl.tensor_descriptor, first: tl.tensor, STEP: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    """[STEP, D] from the row `first` on."""
    if blocks is not None:
        return blocks.load([first, 0])
    else:
        return tl.load(X + first.to(tl.int64) * D + (tl.arange(0, STEP)[:, None] * D + tl.arange(0, D)[None, :]))


@triton.jit
def _walk(Walks: tl.tensor) -> tl.tensor:
    """This program's list from `sampled_pairs.walks`."""
    return Walks + (head_index() * tl.num_programs(0) + _held_tile()) * (tl.num_programs(0) + 2)


@triton.jit
def _step(pair: tl.tensor, i: int, STEP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Step `i`'s first row, and the logarithm of its pair's weight."""
    tile = head_index().to(tl.int32) * tl.num_programs(0) + (pair >> 16)
    return tile * 64 + i % (64 // STEP) * STEP, 16 - tl.log2(((pair & 0xFFFF) + 1).to(tl.float32))


@triton.jit(do_not_specialize=["on_grid", "queries", "keys"])
def by_tile(
    Q: tl.tensor, q_strides: tl.tuple, K: tl.tensor, k_strides: tl.tuple, V: tl.tensor, v_strides: tl.tuple,
    Out: tl.tensor, out_strides: tl.tuple, DOut: tl.tensor, dout_strides: tl.tuple, Lse: tl.tensor, TiledQ: tl.tensor,
    TiledK: tl.tensor, TiledV: tl.tensor, TiledDOut: tl.tensor, TiledLse: tl.tensor, Delta: tl.tensor, Order: tl.tensor,
    on_grid: int, queries: int, keys: int, D: tl.constexpr,
) -> None:  # fmt: skip
    tokens, slots = _held_tokens(Order, on_grid), _held_slots()
    tile = slots[:, None] * D + tl.arange(0, D)[None, :]
    tl.store(TiledQ + tile, _gather(Q, q_strides, tokens, queries, D))
    tl.store(TiledK + tile, _gather(K, k_strides, tokens, keys, D))
    tl.store(TiledV + tile, _gather(V, v_strides, tokens, keys, D))
    dout = _gather(DOut, dout_strides, tokens, queries, D)
    tl.store(TiledDOut + tile, dout)
    out = _gather(Out, out_strides, tokens, queries, D)
    tl.store(Delta + slots, tl.sum(dout.to(tl.float32) * out.to(tl.float32), 1))
    lse = tl.load(Lse + head_index() * queries + tokens, tokens < queries, other=float("inf"))
    tl.store(TiledLse + slots, lse * 1.4426950408889634)


@triton.jit(do_not_specialize=["on_grid", "total"])
def mass(
    Q: tl.tensor, K: tl.tensor, k_blocks: tl.tensor_descriptor, Lse: tl.tensor, Mass: tl.tensor, on_grid: int,
    total: int, D: tl.constexpr, PROBES: tl.constexpr,
) -> None:  # fmt: skip
    """A program holds 64 probes, of several query tiles, and walks all key tiles of the grid."""
    SCALE: tl.constexpr = 1.4426950408889634 * D**-0.5
    GAP: tl.constexpr = 64 // PROBES
    tiles, head = tl.cdiv(on_grid, 64), head_index()
    probe = tl.program_id(0) * 64 + tl.arange(0, 64)
    # One probe in each run of GAP slots, at a moving offset, which spreads them over time, height and width.
    slots = head * total * 64 + tl.minimum(probe * GAP + 3 * (probe % PROBES) % GAP, tiles * 64 - 1)
    q = tl.load(Q + slots[:, None] * D + tl.arange(0, D)[None, :])
    lse = tl.load(Lse + slots)
    held = tl.program_id(0) * GAP + tl.arange(0, GAP)  # the query tiles
    Mass += (head * tiles + held) * tiles
    for tile in range(tiles):
        k = _rows(K, k_blocks, (head.to(tl.int32) * total + tile) * 64, 64, D)
        p = tl.exp2(tl.dot(q, tl.trans(k)) * SCALE - lse[:, None])
        by_probe = tl.sum(tl.where(tl.arange(0, 64)[None, :] < on_grid - tile * 64, p, 0.0), 1)
        tl.store(Mass + tile, tl.sum(tl.reshape(by_probe, [GAP, PROBES]), 1), held < tiles)


@triton.jit(do_not_specialize=["on_grid", "queries"])
def backward_queries(
    Q: tl.tensor, DOut: tl.tensor, K: tl.tensor, k_blocks: tl.tensor_descriptor, V: tl.tensor,
    v_blocks: tl.tensor_descriptor, DQ: tl.tensor, Walks: tl.tensor, Lse: tl.tensor, Delta: tl.tensor, Order: tl.tensor,
    on_grid: int, queries: int, D: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A program holds a query tile, and walks the key tiles that it has kept."""
    SCALE: tl.constexpr = 1.4426950408889634 * D**-0.5
    slots = _held_slots()
    q = tl.load(Q + slots[:, None] * D + tl.arange(0, D)[None, :])
    dout = tl.load(DOut + slots[:, None] * D + tl.arange(0, D)[None, :])
    lse, delta = tl.load(Lse + slots), tl.load(Delta + slots)
    if k_blocks is not None:  # Hopper: leaves shared memory for two programs of three stages
        q, dout = in_registers(q), in_registers(dout)
    dq = tl.zeros([64, D], tl.float32)
    Walk = _walk(Walks)
    pair = tl.load(Walk + 1)
    for i in range(tl.load(Walk) * (64 // STEP)):
        first, log_weight = _step(pair, i, STEP)
        k, v = _rows(K, k_blocks, first, STEP, D), _rows(V, v_blocks, first, STEP, D)
        pair = tl.load(Walk + 1 + (i + 1) // (64 // STEP))  # a step early, to hide its latency
        s = tl.dot(q, tl.trans(k))
        dp = tl.dot(dout, tl.trans(v))
        p = tl.exp2(tl.minimum(s * SCALE - (lse - log_weight)[:, None], log_weight + 1))
        dq = tl.dot((p * (dp - delta[:, None])).to(k.dtype), k, dq)
    _scatter(DQ, dq * D**-0.5, _held_tokens(Order, on_grid), queries, D)


@triton.jit(do_not_specialize=["on_grid", "keys"])
def backward_keys(
    K: tl.tensor, k_strides: tl.tuple, V: tl.tensor, v_strides: tl.tuple, Q: tl.tensor, q_blocks: tl.tensor_descriptor,
    DOut: tl.tensor, dout_blocks: tl.tensor_descriptor, DK: tl.tensor, DV: tl.tensor, Walks: tl.tensor, Lse: tl.tensor,
    Delta: tl.tensor, Order: tl.tensor, on_grid: int, keys: int, D: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A program holds a key tile, and walks the query tiles that have kept it. If none has, it writes zeros."""
    SCALE: tl.constexpr = 1.4426950408889634 * D**-0.5
    tokens = _held_tokens(Order, on_grid)
    k, v = _gather(K, k_strides, tokens, keys, D), _gather(V, v_strides, tokens, keys, D)
    dk = tl.zeros([64, D], tl.float32)
    dv = tl.zeros([64, D], tl.float32)
    Walk = _walk(Walks)
    for i in range(tl.load(Walk) * (64 // STEP)):
        first, log_weight = _step(tl.load(Walk + 1 + i // (64 // STEP)), i, STEP)
        q, dout = _rows(Q, q_blocks, first, STEP, D), _rows(DOut, dout_blocks, first, STEP, D)
        lse = tl.load(Lse + first + tl.arange(0, STEP))
        delta = tl.load(Delta + first + tl.arange(0, STEP))
        s = tl.dot(k, tl.trans(q))
        dp = tl.dot(v, tl.trans(dout))
        p = tl.exp2(s * SCALE - (lse - log_weight)[None, :])
        dv = tl.dot(p.to(dout.dtype), dout, dv)
        dk = tl.dot((p * (dp - delta[None, :])).to(q.dtype), q, dk)
    _scatter(DK, dk * D**-0.5, tokens, keys, D)
    _scatter(DV, dv, tokens, keys, D)
