"""Activation checkpointing that keeps chosen results, and the plan that says which ones fit.

A block wraps its costly steps in `once(name, fn, *inputs)`. A step whose name the plan keeps runs a single time:
its result, and whatever it saved for its backward other than its inputs, stay in memory. Everything else is
recomputed from the block's input. Attention is always kept, so it never runs twice, whatever its kernel.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

GIB = 2**30
_USABLE = 0.92  # of a memory limit; the rest is for the allocator's slack, batches and libraries' workspaces
Result = TypeVar("Result")

Keep = frozenset[str] | None
"""The names that a block keeps. None keeps everything: the block is not checkpointed."""


class Once(Protocol):
    def __call__(self, name: str, fn: Callable[..., Result], *inputs: Tensor) -> Result: ...


@dataclass(frozen=True)
class Footprint:
    """What one block holds for its backward pass, in activations per token."""

    required: Mapping[str, int]
    """Steps that are always kept. The block's last step belongs here: its result is the next block's input."""
    optional: Mapping[str, int]
    """Steps that are kept while memory lasts, the most worthwhile first."""
    whole: int
    """With nothing recomputed."""
    scratch: int
    """Gradients in flight during the backward pass, on top of `whole`."""


def plan(blocks: list[Footprint], token_bytes: int, budget: int | None) -> list[Keep]:
    """Keep as much as fits in `budget` bytes, where one activation for every token takes `token_bytes`."""
    if budget is None:
        return [None] * len(blocks)
    room = budget // token_bytes - max(block.whole + block.scratch for block in blocks)
    room -= sum(sum(block.required.values()) for block in blocks)
    kept = [set(block.required) for block in blocks]
    for turn in range(max(len(block.optional) for block in blocks)):
        for block, names in zip(blocks, kept, strict=True):
            for name, size in list(block.optional.items())[turn : turn + 1]:
                if size <= room:
                    names.add(name)
                    room -= size
    keeps: list[Keep] = []
    for block, names in zip(blocks, kept, strict=True):
        sizes = {**block.required, **block.optional}
        rest = block.whole - sum(sizes[name] for name in names)
        keeps.append(None if rest <= room else frozenset(names))
        room -= rest if rest <= room else 0
    return keeps


def checkpointed(fn: Callable[..., Result], keep: Keep, *args: Any) -> Result:
    """Run `fn(once, *args)`, recomputing in the backward pass all but the steps named in `keep`."""
    if keep is None or not torch.is_grad_enabled():
        return fn(_just_run, *args)
    results: list[Any] = []
    return checkpoint(
        lambda *args: fn(_Pass(keep, results), *args), *args, use_reentrant=False, preserve_rng_state=False
    )


def activation_budget(device: torch.device, limit_gib: float | None, coming: int) -> int:
    """The bytes on a GPU that are left for activations, once `coming` more than now are allocated."""
    available = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    usable = _USABLE * min(available, limit_gib * GIB if limit_gib else available)
    return max(0, int(usable) - torch.cuda.memory_allocated(device) - coming)


def avoid_fragmentation() -> None:
    """Let CUDA's allocator grow its segments, so that clips of changing size strand no memory. Call it first."""
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


@contextmanager
def freeing(model: nn.Module) -> Iterator[None]:
    """Give a model's memory back at the end of the block, whoever still refers to it."""
    try:
        yield
    finally:
        model.to_empty(device="meta")
        torch.cuda.empty_cache()


def _just_run(name: str, fn: Callable[..., Result], *inputs: Tensor) -> Result:
    return fn(*inputs)


class _Pass:
    """One pass through a block. The first fills `results`; the recomputation reads them back in the same order."""

    def __init__(self, keep: frozenset[str], results: list[Any]) -> None:
        self.keep, self.results, self.position = keep, results, 0

    def __call__(self, name: str, fn: Callable[..., Result], *inputs: Tensor) -> Result:
        if name not in self.keep:
            return fn(*inputs)
        recomputed = _RecomputedInputs(inputs)  # on both passes: checkpointing matches saved tensors by order
        self.position += 1
        if self.position <= len(self.results):
            return self.results[self.position - 1]
        with torch.autograd.graph.saved_tensors_hooks(recomputed.pack, recomputed.unpack):
            result = fn(*inputs)
        self.results.append(tree_map(lambda x: x.detach().requires_grad_(x.requires_grad), result))
        return result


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
