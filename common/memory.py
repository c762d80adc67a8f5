"""Activation checkpointing that keeps chosen results, and the plan that says which ones fit.

A block wraps its costly steps in `once(name, fn, *inputs)`. A step whose name the plan keeps runs a single time:
its result, and whatever it saved for its backward other than its inputs, stay in memory. Everything else is
recomputed from the block's input. Attention is kept on all but the last rung, so it runs once, whatever its kernel.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

from reeltune.common import card, offload

Result = TypeVar("Result")

Rung = Literal["keep", "recompute", "offload", "stream", "lean"]
"""How far a run may go to save memory; docs/memory.md describes each."""

_CHUNKS = 8


class Keep(NamedTuple):
    """How one block treats its activations in one pass."""

    names: frozenset[str] | None
    """The steps that run only once. None keeps everything: the block is not checkpointed."""
    offloaded: bool = False
    """Its input and the kept results wait on the host."""
    chunks: int = 1
    """The feed-forward layers take the tokens in this many parts."""


@dataclass(frozen=True)
class Footprint:
    """What one block holds for its backward pass, in activations per token."""

    width: int
    required: Mapping[str, int]
    """Steps that are always kept. The block's last step belongs here: its result is the next block's input."""
    optional: Mapping[str, int]
    """Steps that are kept while memory lasts, the most worthwhile first."""
    whole: int
    """With nothing recomputed."""
    scratch: int
    """Gradients in flight during the backward pass, on top of `whole`."""
    feed_forward: int
    """The part of `whole` and `scratch` that chunks divide."""


def plan(blocks: Sequence[Footprint], token_bytes: int, budget: int | None, rung: Rung = "keep") -> list[Keep]:
    """Keep as much as fits in `budget` bytes, where one activation for every token takes `token_bytes`."""
    if budget is None:
        return [Keep(None)] * len(blocks)
    keeps = [Keep(frozenset(block.required)) for block in blocks]
    room = budget // token_bytes - held(blocks, keeps)[0]
    if room >= 0:
        return _fill(blocks, room)
    if rung == "lean":
        keeps = [Keep(frozenset(block.required) - {"attention"}, chunks=_CHUNKS) for block in blocks]
        room = budget // token_bytes - held(blocks, keeps)[0]
    if rung in ("offload", "stream", "lean"):
        for index, block in enumerate(blocks[:-2]):  # the last two would be called back at once
            if room < 0:
                keeps[index] = keeps[index]._replace(offloaded=True)
                room += _offloaded(block, keeps[index])
    return keeps


def held(blocks: Sequence[Footprint], keeps: Sequence[Keep]) -> tuple[int, int]:
    """The peak of a forward and backward pass, on the device and on the host, in activations per token."""
    pairs = list(zip(blocks, keeps, strict=True))
    working = max(b.whole + b.scratch - b.feed_forward + b.feed_forward // keep.chunks for b, keep in pairs)
    away = sum(_offloaded(block, keep) for block, keep in pairs)
    return working + sum(_kept(block, keep.names) for block, keep in pairs) - away, away


def describe(keeps: Sequence[Keep]) -> str:
    whole, away = sum(keep.names is None for keep in keeps), sum(keep.offloaded for keep in keeps)
    recomputed = [keep for keep in keeps if keep.names is not None]
    steps = sorted({name for keep in recomputed for name in keep.names or ()})
    parts = [f"{whole} blocks recompute nothing"] if whole else []
    parts += [f"{len(recomputed)} blocks recompute, and keep at most {', '.join(steps)}"] if recomputed else []
    parts += [f"{away} offload what they keep"] if away else []
    parts += [f"feed-forward layers run in {_CHUNKS} chunks"] if any(keep.chunks > 1 for keep in keeps) else []
    return "; ".join(parts) or "no backward pass"


def activation_budget(device: torch.device, limit_gib: float | None, coming: int) -> int:
    """The bytes on a GPU that are left for activations, once `coming` more than now are allocated."""
    available = card.limit(device)
    usable = card.USABLE * min(available, limit_gib * card.GIB if limit_gib else available)
    return max(0, int(usable) - torch.cuda.memory_allocated(device) - coming)


def checkpointed(fn: Callable[..., Result], keep: Keep, *args: Any) -> Result:
    """Run `fn(once, *args)`, recomputing in the backward pass all but the steps that `keep` names.

    `fn` is a block: its results take the place of its first arguments in the next one.
    """
    if keep.names is None or not torch.is_grad_enabled():
        return fn(Once(frozenset(), keep.chunks, []), *args)
    results: list[Any] = []
    outputs = _checkpoint(lambda *args: fn(Once(keep.names or frozenset(), keep.chunks, results), *args), *args)
    made = tree_leaves(outputs)
    idle: list[Tensor] = []
    if keep.offloaded:
        needed = {x.untyped_storage().data_ptr() for x in made}
        idle = [x for x in (*args[: len(made)], *tree_leaves(results)) if x.untyped_storage().data_ptr() not in needed]
    offload.trail(made[0].device).passed(made, idle)
    return outputs


class Once:
    """One pass through a block. The first fills `results`; the recomputation reads them back in the same order."""

    def __init__(self, names: frozenset[str], chunks: int, results: list[Any]) -> None:
        self.names, self.chunks, self.results, self.position = names, chunks, results, 0

    def __call__(self, name: str, fn: Callable[..., Result], *inputs: Tensor) -> Result:
        if name not in self.names:
            return fn(*inputs)
        recomputed = _RecomputedInputs(inputs)  # on both passes: checkpointing matches saved tensors by order
        self.position += 1
        if self.position <= len(self.results):
            return self.results[self.position - 1]
        with torch.autograd.graph.saved_tensors_hooks(recomputed.pack, recomputed.unpack):
            result = fn(*inputs)
        self.results.append(tree_map(lambda x: x.detach().requires_grad_(x.requires_grad), result))
        return result

    def in_chunks(self, fn: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Apply `fn`, which treats each token alone, to a few tokens at a time, forward and backward."""
        chunks = zip(*(x.chunk(self.chunks, 1) for x in inputs), strict=True)
        return torch.cat([_checkpoint(fn, *chunk) for chunk in chunks], 1)


def _checkpoint(fn: Callable[..., Result], *args: Any) -> Result:
    return checkpoint(fn, *args, use_reentrant=False, preserve_rng_state=False)


def _fill(blocks: Sequence[Footprint], room: int) -> list[Keep]:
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
        keeps.append(Keep(None if rest <= room else frozenset(names)))
        room -= rest if rest <= room else 0
    return keeps


def _kept(block: Footprint, names: frozenset[str] | None) -> int:
    sizes = {**block.required, **block.optional}
    return block.whole if names is None else sum(sizes[name] for name in names)


def _offloaded(block: Footprint, keep: Keep) -> int:
    """Only a step's result travels, not what else it saved."""
    return block.width * len(keep.names or ()) if keep.offloaded else 0


class _RecomputedInputs:
    """Saved-tensor hooks that keep what a step saves, except views of its inputs, which checkpointing rebuilds."""

    def __init__(self, inputs: tuple[Tensor, ...]) -> None:
        self.saver = _Save.apply(torch.empty(0, requires_grad=True), *inputs)
        self.origins = {x.untyped_storage().data_ptr(): (i, x.storage_offset()) for i, x in enumerate(inputs)}
        self.rebuilt: tuple[Tensor, ...] | None = None

    def pack(self, x: Tensor) -> Tensor | tuple[Any, ...]:
        if origin := self.origins.get(x.untyped_storage().data_ptr()):
            index, offset = origin
            return index, x.shape, x.stride(), x.storage_offset() - offset
        # ZeRO-3 swaps a parameter's data, so hold the object itself. Holding a result would tie it to its own graph.
        return x if x.grad_fn is None else x.detach()

    def unpack(self, packed: Tensor | tuple[Any, ...]) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        if self.rebuilt is None:
            self.rebuilt = self.saver.grad_fn.saved_tensors
        index, shape, stride, offset = packed
        return self.rebuilt[index].as_strided(shape, stride, int(self.rebuilt[index].storage_offset()) + offset)


class _Save(torch.autograd.Function):
    """Hands tensors to the enclosing checkpoint. Nothing depends on the result, so it has no backward."""

    @staticmethod
    def forward(ctx: Any, marker: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty(0)
