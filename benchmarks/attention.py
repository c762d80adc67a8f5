"""Time block-sparse attention, forward and backward, against fastvideo-kernel's Triton kernel and dense attention.

    pip install --no-deps fastvideo-kernel==0.3.5
    python -m benchmarks.attention

Both kernels get the same q, k, v and the same random choice of tiles, and their results are compared. Ours starts
and ends in raster order; FastVideo's is handed its tiled layout for free. Teacher-forcing attention is timed
likewise, against FlexAttention.
"""

import json
import math
import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import torch
import tyro
from torch import Tensor

from benchmarks import causal_attention
from reeltune.common import attention
from reeltune.common.attention.sparse import Sparse
from reeltune.kernels import block_sparse
from reeltune.kernels.block_sparse_tiles import SLOTS, Tiles, cut

Work = Callable[[], list[Tensor]]
SPARSE_TARGET = 1.3


@dataclass(frozen=True)
class Config:
    grid: tuple[int, int, int] = (21, 30, 52)
    """Tokens along time, height and width. The default is 81 frames at 480x832."""
    heads: int = 12
    head_size: int = 128
    sparsities: tuple[float, ...] = (0.8, 0.9)
    rounds: int = 7
    """The contenders take turns, three calls a round; the median round is reported."""
    fastvideo: bool = True
    blocks: int = 7
    """Time teacher forcing too, on two copies of the grid in this many blocks; 0 leaves it out."""
    flex_mode: str = "default"
    """torch.compile's mode for FlexAttention. max-autotune-no-cudagraphs tries every tile shape first."""


def both_directions(fn: Callable[..., Tensor], inputs: Sequence[Tensor], dout: Tensor) -> list[Tensor]:
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = fn(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, dout)]


def milliseconds(work: Work, calls: int = 3) -> float:
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()  # keeps the GPU busy while the first timed call is queued
    start.record()
    for _ in range(calls):
        work()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / calls


def fastvideo_entries(peer: ModuleType, inputs: list[Tensor], chosen: Tensor, tiles: Tiles) -> dict[str, Work]:
    """Its usual entry takes a map of tile pairs; the other takes ready-made lists."""
    real = (torch.arange(SLOTS, device=chosen.device) < tiles.sizes[:, None]).view(-1, 1)
    *qkv, dout = ((x.transpose(1, 2)[:, :, tiles.tokens.flatten()] * real).contiguous() for x in inputs)
    paired = chosen.new_zeros(*chosen.shape[:3], len(tiles), dtype=torch.bool).scatter_(3, chosen, True)
    lists = chosen.sort().values.int()
    counts = torch.full_like(lists[..., 0], lists.shape[-1]).contiguous()
    entries = {
        "fastvideo": lambda *qkv: peer.block_sparse_attn(*qkv, paired, tiles.sizes)[0],
        "fastvideo_from_lists": lambda *qkv: peer.block_sparse_attn_from_indices(*qkv, lists, counts, tiles.sizes)[0],
    }
    return {name: partial(both_directions, entry, qkv, dout) for name, entry in entries.items()}


def measure(cfg: Config, sparsity: float, peer: ModuleType | None) -> dict[str, float]:
    device, dtype = torch.device("cuda"), torch.bfloat16
    torch.manual_seed(0)
    tiles, operator = cut(cfg.grid, device), Sparse(sparsity)
    *qkv, gate, dout = torch.randn(5, 1, math.prod(cfg.grid), cfg.heads, cfg.head_size, device=device, dtype=dtype)
    chosen = torch.rand(1, cfg.heads, len(tiles), len(tiles), device=device).topk(operator.kept(len(tiles))).indices
    contenders: dict[str, Work] = {
        "ours": partial(both_directions, partial(block_sparse.attention, chosen=chosen, tiles=tiles), qkv, dout),
        **(fastvideo_entries(peer, [*qkv, dout], chosen, tiles) if peer else {}),
        "whole_operator": partial(both_directions, partial(operator, grid=cfg.grid), [*qkv, gate], dout),
        "dense": partial(both_directions, attention.choose("auto", cfg.head_size, dtype, device), qkv, dout),
    }
    for name in [name for name in contenders if name.startswith("fastvideo")]:
        for ours, tiled in zip(contenders["ours"](), contenders[name](), strict=True):
            theirs = tiled[:, :, tiles.slot_of].transpose(1, 2).float()
            if not (difference := float((ours - theirs).norm() / theirs.norm())) < 0.02:
                raise SystemExit(
                    f"Our result differs from {name}'s by {difference:.3g}, so their times do not compare."
                )
    rounds = [{name: milliseconds(work) for name, work in contenders.items()} for _ in range(cfg.rounds)]
    times = {name: statistics.median(times[name] for times in rounds) for name in contenders}
    speedups = {f"speedup_over_{n}": t / times["ours"] for n, t in times.items() if n.startswith("fastvideo")}
    measured = {"sparsity": sparsity, **{f"{name}_ms": time for name, time in times.items()}, **speedups}
    return measured | ({"target": SPARSE_TARGET} if speedups else {})


def teacher_forcing(cfg: Config) -> dict[str, float]:
    torch.manual_seed(0)
    shape = 4, 1, 2 * math.prod(cfg.grid), cfg.heads, cfg.head_size
    inputs = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    entries, as_ours = causal_attention.contenders(inputs, cfg.blocks, cfg.flex_mode)
    contenders = {name: partial(both_directions, *entry) for name, entry in entries.items()}
    pairs = zip(contenders["ours"](), map(as_ours, contenders["flex"]()), strict=True)
    difference = float(torch.stack([(a.float() - b).norm() / b.float().norm() for a, b in pairs]).max())
    if not difference < 0.02:
        raise SystemExit(f"Our result differs from FlexAttention's by {difference:.3g}, so the times do not compare.")
    rounds = [{name: milliseconds(work) for name, work in contenders.items()} for _ in range(cfg.rounds)]
    times = {name: statistics.median(times[name] for times in rounds) for name in contenders}
    return {
        "teacher_forcing_blocks": cfg.blocks,
        "difference": difference,
        **{f"{name}_ms": time for name, time in times.items()},
        "speedup_over_flex": times["flex"] / times["ours"],
        "target": causal_attention.TARGET,
    }


def main(cfg: Config) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    peer = None
    if cfg.fastvideo:
        os.environ["FASTVIDEO_VSA_TRITON"] = "1"
        try:
            import fastvideo_kernel
        except ImportError as error:
            raise SystemExit(f"{error}. Install fastvideo-kernel, or pass --no-fastvideo.") from None
        peer = fastvideo_kernel
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {cfg}")
    jobs = [partial(measure, cfg, sparsity, peer) for sparsity in cfg.sparsities]
    missed = 0
    for job in [*jobs, *([partial(teacher_forcing, cfg)] if cfg.blocks else [])]:
        figures = job()
        print(json.dumps({name: round(value, 3) for name, value in figures.items()}), flush=True)
        missed += any(value < figures["target"] for name, value in figures.items() if name.startswith("speedup"))
    if missed:
        raise SystemExit(f"Targets missed: {missed}.")


if __name__ == "__main__":
    main(tyro.cli(Config))
