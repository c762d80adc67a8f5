"""Teacher-forcing attention, forward and backward: ours against FlexAttention, which the other trainers use.

Both get a whole clean and a whole noisy copy, each in its own order, and their results are compared. FlexAttention's
tensors are padded to its tile size for free. benchmarks/attention.py runs this.

Two more rows do other work. `as_trained` leaves out the last clean block, which nothing reads, as the recipe does.
`dense` is one unmasked call on as many pairs of tokens, and so the least that any split into dense calls can take.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from reeltune.common import attention
from reeltune.common.attention.block_causal import Segment, block_causal

TARGET = 1.35
TILE = 128
Attend = Callable[..., Tensor]


def block_mask(sees: Attend, place: Tensor) -> BlockMask:
    """What `create_block_mask` gives, a row of tiles at a time: it takes tens of GiB here, or a long compilation."""
    strips = (sees(None, None, rows[:, None], place) for rows in place.split(TILE))
    pairs = torch.stack([strip.view(TILE, -1, TILE).sum((0, 2)) for strip in strips])[None, None]

    def listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
        return tiles.sum(-1).int(), tiles.int().argsort(dim=-1, descending=True, stable=True).int()

    full = pairs == TILE * TILE
    return BlockMask.from_kv_blocks(*listed((pairs > 0) & ~full), *listed(full), TILE, sees)


def contenders(
    inputs: Tensor, blocks: int, mode: str
) -> tuple[dict[str, tuple[Attend, list[Tensor], Tensor]], Callable[[Tensor], Tensor]]:
    """Each one's function, q, k and v, and output gradient; and what turns a tensor of theirs into our order.

    `inputs` is [4, 1, tokens, heads, head size], where a noisy block comes before its clean copy. `mode` is
    torch.compile's.
    """
    tokens, device = inputs.shape[2], inputs.device
    half, size = tokens // 2, tokens // 2 // blocks
    order = torch.arange(tokens, device=device).view(blocks, 2, size).transpose(0, 1).flip(0).flatten()
    padded = TILE * math.ceil(tokens / TILE)

    place = torch.arange(padded, device=device, dtype=torch.int32)
    real = place < tokens  # a token of padding sees only itself
    clean_end = torch.where(real, place % half // size * size, 0)
    own_start = torch.where(real, place // size * size, place)
    own_end = own_start + torch.where(real, size, 1)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key < clean_end[query]) | ((key >= own_start[query]) & (key < own_end[query]))

    flex = partial(torch.compile(flex_attention, dynamic=False, mode=mode), block_mask=block_mask(sees, place))
    *qkv, dout = inputs
    *flex_qkv, flex_dout = F.pad(inputs[:, :, order], (0, 0, 0, 0, 0, padded - tokens)).transpose(2, 3)
    dense = attention.choose("auto", inputs.shape[-1], inputs.dtype, device)
    segments = [Segment(size, shared=False), Segment(size, shared=True)] * blocks
    *trained_qkv, trained_dout = inputs[:, :, :-size]
    *dense_qkv, dense_dout = inputs[:, :, : round(size * math.sqrt(blocks * (blocks + 1)))]
    return {
        "ours": (partial(block_causal, segments=segments, dense=dense), qkv, dout),
        "as_trained": (partial(block_causal, segments=segments[:-1], dense=dense), trained_qkv, trained_dout),
        "dense": (dense, dense_qkv, dense_dout),
        "flex": (flex, flex_qkv, flex_dout),
    }, lambda x: x.transpose(1, 2)[:, order.argsort()]
