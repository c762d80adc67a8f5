"""Teacher-forcing attention, forward and backward: ours against FlexAttention, which the other trainers use.

Both get a whole clean and a whole noisy copy, each in its own order, and their results are compared. FlexAttention's
tensors are padded to its tile size for free. benchmarks/attention.py runs this.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from reeltune.common import attention
from reeltune.common.causal.attention import Run, block_causal

TARGET = 1.35
Attend = Callable[..., Tensor]


def contenders(
    inputs: Tensor, blocks: int
) -> tuple[dict[str, tuple[Attend, list[Tensor], Tensor]], Callable[[Tensor], Tensor]]:
    """Each one's function, q, k and v, and output gradient; and what turns a tensor of theirs into our order.

    `inputs` is [4, 1, tokens, heads, head size], where a noisy block comes before its clean copy.
    """
    tokens, device = inputs.shape[2], inputs.device
    half, size = tokens // 2, tokens // 2 // blocks
    order = torch.arange(tokens, device=device).view(blocks, 2, size).transpose(0, 1).flip(0).flatten()
    padded = 128 * math.ceil(tokens / 128)

    place = torch.arange(padded, device=device, dtype=torch.int32)
    real = place < tokens  # a token of padding sees only itself
    clean_end = torch.where(real, place % half // size * size, 0)
    own_start = torch.where(real, place // size * size, place)
    own_end = own_start + torch.where(real, size, 1)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key < clean_end[query]) | ((key >= own_start[query]) & (key < own_end[query]))

    mask = torch.compile(create_block_mask)(sees, None, None, padded, padded, device=device)
    *qkv, dout = inputs
    *flex_qkv, flex_dout = F.pad(inputs[:, :, order], (0, 0, 0, 0, 0, padded - tokens)).transpose(2, 3)
    dense = attention.choose("auto", inputs.shape[-1], inputs.dtype, device)
    runs = [Run(size, shared=False), Run(size, shared=True)] * blocks
    return {
        "ours": (partial(block_causal, runs=runs, dense=dense), qkv, dout),
        "flex": (partial(torch.compile(flex_attention, dynamic=False), block_mask=mask), flex_qkv, flex_dout),
    }, lambda x: x.transpose(1, 2)[:, order.argsort()]
