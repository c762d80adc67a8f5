"""Which activations each block keeps, recomputes or offloads, within a budget.

Attention is kept on all but the last rung, so it runs once, whatever its kernel.
"""

from collections.abc import Sequence
from typing import Literal

import torch

from reeltune.common.memory import devices
from reeltune.common.memory.checkpointing import ActivationSizes, CheckpointPolicy

MemoryMode = Literal["keep", "recompute", "offload", "stream", "lean"]
"""How far a run may go to save memory; docs/memory.md describes each."""

_CHUNKS = 8


def plan(
    blocks: Sequence[ActivationSizes], token_bytes: int, budget: int | None, rung: MemoryMode = "keep"
) -> list[CheckpointPolicy]:
    """Keep as much as fits in `budget` bytes, where one activation for every token takes `token_bytes`."""
    if budget is None:
        return [CheckpointPolicy(None)] * len(blocks)
    keeps = [CheckpointPolicy(frozenset(block.required)) for block in blocks]
    room = budget // token_bytes - held(blocks, keeps)[0]
    if room >= 0:
        return _fill(blocks, room)
    if rung == "lean":
        keeps = [CheckpointPolicy(frozenset(block.required) - {"attention"}, chunks=_CHUNKS) for block in blocks]
        room = budget // token_bytes - held(blocks, keeps)[0]
    if rung in ("offload", "stream", "lean"):
        for index, block in enumerate(blocks[:-2]):  # the last two would be called back at once
            if room < 0:
                keeps[index] = keeps[index]._replace(offloaded=True)
                room += _offloaded(block, keeps[index])
    return keeps


def held(blocks: Sequence[ActivationSizes], keeps: Sequence[CheckpointPolicy]) -> tuple[int, int]:
    """The peak of a forward and backward pass, on the device and on the host, in activations per token."""
    pairs = list(zip(blocks, keeps, strict=True))
    working = max(b.whole + b.scratch - b.feed_forward + b.feed_forward // keep.chunks for b, keep in pairs)
    away = sum(_offloaded(block, keep) for block, keep in pairs)
    return working + sum(_kept(block, keep.names) for block, keep in pairs) - away, away


def describe(keeps: Sequence[CheckpointPolicy]) -> str:
    whole, away = sum(keep.names is None for keep in keeps), sum(keep.offloaded for keep in keeps)
    recomputed = [keep for keep in keeps if keep.names is not None]
    steps = sorted({name for keep in recomputed for name in keep.names or ()})
    parts = [f"{whole} blocks recompute nothing"] if whole else []
    parts += [f"{len(recomputed)} blocks recompute, and keep at most {', '.join(steps)}"] if recomputed else []
    parts += [f"{away} offload what they keep"] if away else []
    parts += [f"feed-forward layers run in {_CHUNKS} chunks"] if any(keep.chunks > 1 for keep in keeps) else []
    return "; ".join(parts) or "no backward pass"


def available(device: torch.device, limit_gib: float | None, coming: int) -> int:
    """The bytes on a GPU that are left for activations, once `coming` more than now are allocated."""
    limit = devices.limit(device)
    usable = devices.USABLE * min(limit, limit_gib * devices.GIB if limit_gib else limit)
    return max(0, int(usable) - torch.cuda.memory_allocated(device) - coming)


def _fill(blocks: Sequence[ActivationSizes], room: int) -> list[CheckpointPolicy]:
    """Spend `room` on optional steps, the most worthwhile of every block first, and then on whole blocks."""
    kept = [set(block.required) for block in blocks]
    for turn in range(max(len(block.optional) for block in blocks)):
        for block, names in zip(blocks, kept, strict=True):
            for name, size in list(block.optional.items())[turn : turn + 1]:
                if size <= room:
                    names.add(name)
                    room -= size
    keeps = []
    for block, names in zip(blocks, kept, strict=True):
        rest = block.whole - _kept(block, frozenset(names))
        keeps.append(CheckpointPolicy(None if rest <= room else frozenset(names)))
        room -= rest if rest <= room else 0
    return keeps


def _kept(block: ActivationSizes, names: frozenset[str] | None) -> int:
    sizes = {**block.required, **block.optional}
    return block.whole if names is None else sum(sizes[name] for name in names)


def _offloaded(block: ActivationSizes, keep: CheckpointPolicy) -> int:
    """Only a step's result travels, not what else it saved."""
    return block.width * len(keep.names or ()) if keep.offloaded else 0
