"""Activation checkpointing that keeps chosen results.

A block wraps its costly steps in `once(name, fn, *inputs)`. A step that its policy names runs a single time:
its result, and whatever it saved for its backward other than its inputs, stay in memory. Everything else is
recomputed from the block's input.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

from reeltune.common.memory import offload

Result = TypeVar("Result")


class CheckpointPolicy(NamedTuple):
    """How one block treats its activations in one pass."""

    names: frozenset[str] | None
    """The steps that run only once. None keeps everything: the block is not checkpointed."""
    offloaded: bool = False
    """Its input and the kept results wait on the host."""
    chunks: int = 1
    """The feed-forward layers take the tokens in this many parts."""


@dataclass(frozen=True)
class ActivationSizes:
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


def checkpointed(fn: Callable[..., Result], keep: CheckpointPolicy, *args: Any) -> Result:
    """Run `fn(once, *args)`, recomputing in the backward pass all but the steps that `keep` names.

    `fn` is a block: its results take the place of its first arguments in the next one.
    """
    if keep.names is None or not torch.is_grad_enabled():
        return fn(SelectiveCheckpoint(frozenset(), keep.chunks, []), *args)
    results: list[Any] = []
    outputs = _checkpoint(
        lambda *args: fn(SelectiveCheckpoint(keep.names or frozenset(), keep.chunks, results), *args), *args
    )
    made = tree_leaves(outputs)
    idle: list[Tensor] = []
    if keep.offloaded:
        needed = {x.untyped_storage().data_ptr() for x in made}
        idle = [x for x in (*args[: len(made)], *tree_leaves(results)) if x.untyped_storage().data_ptr() not in needed]
    offload.activation_offloader(made[0].device).passed(made, idle)
    return outputs


class SelectiveCheckpoint:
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
