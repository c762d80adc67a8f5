"""Block-sparse attention: each tile of queries attends to the real tokens of the key tiles chosen for it.

q, k, v and the result are [batch, tokens, heads, d] in raster order. `chosen` is [batch, heads, tiles, kept]:
for each query tile, distinct key tiles in any order.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.kernels import block_sparse_triton as kernels
from reeltune.kernels import launch
from reeltune.kernels.block_sparse_tiles import SLOTS, Tiles, by_tile, strided

HEAD_SIZES = (32, 64, 128)


@dataclass(frozen=True)
class Tuning:
    step: int
    """Rows that the inner loop loads at a time."""
    stages: int
    """Triton's `num_stages`: the depth of the software pipeline."""
    tma: bool = False
    """Whether whole tiles are loaded by Hopper's Tensor Memory Accelerator."""

    def options(self) -> dict[str, int]:
        return {"STEP": self.step, "num_stages": self.stages, "num_warps": 4}


HOPPER = {
    "forward": Tuning(64, 3, tma=True),
    "backward_queries": Tuning(64, 3, tma=True),
    "backward_keys": Tuning(64, 2, tma=True),
}
"""Settings for Hopper: each has the deepest pipeline with which two programs fit on a multiprocessor."""
OTHERS = {"forward": Tuning(64, 3), "backward_queries": Tuning(32, 3), "backward_keys": Tuning(32, 3)}
"""Settings for other GPUs, within the 99 KiB of shared memory that sm_86 and sm_89 give a program."""


def supports(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether `attention` and the kernels in `block_sparse_tiles` can run. If not, their references serve."""
    on_gpu = launch.HAS_TRITON and device.type == "cuda"
    return on_gpu and dtype in (torch.bfloat16, torch.float16) and head_size in HEAD_SIZES


def attention(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, tiles: Tiles) -> Tensor:
    return _Attention.apply(q, k, v, chosen, tiles)


def attention_reference(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, tiles: Tiles) -> Tensor:
    """Gather each query tile's keys, and attend densely to them."""
    batch, _, heads, d = q.shape
    q, k, v = (x.transpose(1, 2).index_select(2, tiles.tokens.flatten()).view(-1, SLOTS, d) for x in (q, k, v))
    first = torch.arange(batch * heads, device=q.device).view(batch, heads, 1, 1) * len(tiles)
    k, v = (x.index_select(0, (first + chosen).flatten()).view(len(q), 1, -1, d) for x in (k, v))
    real = torch.arange(SLOTS, device=q.device) < tiles.sizes[chosen.long()][..., None]
    out = F.scaled_dot_product_attention(q[:, None], k, v, real.view(len(q), 1, 1, -1))
    return out.reshape(batch, heads, -1, d).transpose(1, 2).index_select(1, tiles.slot_of)


class _Attention(torch.autograd.Function):
    """Autograd for the kernels. Tile-ordered copies and index lists are cheap, so the backward pass remakes them."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, chosen: Tensor, tiles: Tiles) -> Tensor:
        batch, _, heads, d = q.shape
        out = q.new_empty(q.shape)
        lse = q.new_empty(batch, heads, len(tiles) * SLOTS, dtype=torch.float32)
        tuning = _tunings(q.device)["forward"]
        kernels.forward[len(tiles), heads, batch](
            *strided(q), *_walked(by_tile(k, tiles), by_tile(v, tiles), tuning), *strided(out), lse,
            *_walks(_paired(chosen), tiles), D=d, **tuning.options(),
        )  # fmt: skip
        ctx.tiles = tiles
        ctx.save_for_backward(q, k, v, out, lse, chosen.short() if len(tiles) < 2**15 else chosen)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        q, k, v, out, lse, chosen = ctx.saved_tensors
        tiles, paired, out = ctx.tiles, _paired(chosen), out.contiguous()
        batch, _, heads, d = q.shape
        k, v = by_tile(k, tiles), by_tile(v, tiles)
        tiled_q, tiled_dout, delta = torch.empty_like(k), torch.empty_like(k), torch.empty_like(lse)
        dq, dk, dv = (q.new_empty(q.shape) for _ in range(3))

        tuning = _tunings(q.device)["backward_queries"]
        kernels.backward_queries[len(tiles), heads, batch](
            *strided(q), *strided(dout), *_walked(k, v, tuning), out, *strided(dq), lse, tiled_q, tiled_dout, delta,
            *_walks(paired, tiles), D=d, **tuning.options(),
        )  # fmt: skip
        tuning = _tunings(q.device)["backward_keys"]
        kernels.backward_keys[len(tiles), heads, batch](
            k, v, *_walked(tiled_q, tiled_dout, tuning), lse, delta, dk, *strided(dv),
            *_walks(paired.mT, tiles), D=d, **tuning.options(),
        )  # fmt: skip
        return dq, dk, dv, None, None


def _tunings(device: torch.device) -> dict[str, Tuning]:
    return HOPPER if launch.nvidia_capability(device)[0] == 9 else OTHERS


def _paired(chosen: Tensor) -> Tensor:
    """The block mask [batch, heads, query tiles, key tiles], 1 where chosen."""
    paired = chosen.new_zeros(*chosen.shape[:3], chosen.shape[2], dtype=torch.int8)
    return paired.scatter_(3, chosen.long(), 1)


def _walks(paired: Tensor, tiles: Tiles) -> tuple[Tensor, Tensor, Tensor, int]:
    """The last four arguments of each kernel, for programs that hold the rows of `paired` and walk its columns."""
    batch, heads = paired.shape[:2]
    width = 2 + len(tiles.pieces) + 4
    walks = paired.new_empty(batch, heads, len(tiles), width, dtype=torch.int32)
    kernels.list_pieces[len(tiles), heads, batch](
        paired, *paired.stride()[2:], tiles.pieces, tiles.whole, len(tiles.pieces), walks, width, BLOCK=256, num_warps=1
    )
    return tiles.tokens, tiles.sizes, walks, width


def _walked(a: Tensor, b: Tensor, tuning: Tuning) -> tuple[Any, ...]:
    """Two tensors in tile order, then their TMA descriptors."""
    from triton.tools.tensor_descriptor import TensorDescriptor  # not at the top: Triton may be absent

    block = [tuning.step, a.shape[-1]]
    return a, b, *(TensorDescriptor.from_tensor(x.flatten(0, 2), block) if tuning.tma else None for x in (a, b))
