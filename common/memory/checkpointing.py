"""Selective activation checkpointing (SAC), and the choice of each block's policy within a memory budget.

A fused block wraps its costly ops in `sac(name, fn, *inputs)`. An op that the block's policy saves runs only once: its
result stays in memory, with whatever it saved for its backward pass other than its inputs. The rest of the block is
recomputed from the block's input. A stock block has no named ops, and is recomputed whole.

PyTorch's own SAC chooses among aten ops, whereas ours are autograd functions over Triton kernels.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from reeltune.common.memory import offload

Result = TypeVar("Result")

MemoryMode = Literal["keep", "recompute", "offload", "stream", "lean"]
"""How far a run may go to save memory: the values of --memory-plan. docs/memory.md describes each."""

_LEAN_CHUNKS = 8


class CheckpointPolicy(NamedTuple):
    """What one block does with its activations in one forward and backward pass."""

    saved: frozenset[str] | None
    """The ops whose results are saved instead of recomputed. None saves everything: there is no checkpoint."""
    offloaded: bool = False
    """Whether the block's input and the saved results wait in host memory for the backward pass."""
    chunks: int = 1
    """The feed-forward layers process the tokens in this many chunks."""
    keep_input: bool = False
    """Whether the input stays on the device even so, because code outside the block may still read it."""


@dataclass(frozen=True)
class ActivationSizes:
    """The activation memory of one block, in values per token."""

    width: int
    """The hidden size, which is the size of the block's input."""
    required: Mapping[str, int]
    """Ops that are always saved. The block's last op belongs here, since its result is the next block's input."""
    optional: Mapping[str, int]
    """Ops that are saved while memory lasts, those that spare the most time per byte first."""
    whole: int
    """All that the block saves when nothing is recomputed."""
    scratch: int
    """The gradients that are alive during the block's backward pass, on top of `whole`."""
    feed_forward: int
    """The part of `whole` and `scratch` that chunking divides. 0 if the block cannot run in chunks."""

    def saved(self, policy: CheckpointPolicy) -> int:
        """What the block holds between its forward and backward pass, on the device or the host."""
        sizes = {**self.required, **self.optional}
        return self.whole if policy.saved is None else sum(sizes[name] for name in policy.saved)

    def offloaded(self, policy: CheckpointPolicy) -> int:
        """The part of that which is on the host: each op's result, but not what else the op saved."""
        return self.width * len(policy.saved or ()) if policy.offloaded else 0

    def working(self, policy: CheckpointPolicy) -> int:
        """The peak of the block's own backward pass."""
        return self.whole + self.scratch - self.feed_forward + self.feed_forward // policy.chunks


def estimate_sizes(block: nn.Module) -> ActivationSizes:
    """A generous estimate for a stock block, from the shapes of its linear layers.

    Each layer is taken to save its input, and to feed unfused ops (norms, activations, attention) that save its
    output twice.
    """
    layers = [layer for name, layer in block.named_modules() if isinstance(layer, nn.Linear) and "lora_" not in name]
    if not layers:
        raise ValueError(f"{type(block).__name__} has no linear layer to estimate from. Override `activation_sizes`.")
    [(width, _)] = Counter(layer.in_features for layer in layers).most_common(1)
    return ActivationSizes(
        width=width,
        required={"output": width},
        optional={},
        whole=sum(layer.in_features + 2 * layer.out_features for layer in layers),
        scratch=4 * width + max(layer.out_features for layer in layers),
        feed_forward=0,
    )


def choose_policies(
    blocks: Sequence[ActivationSizes], token_bytes: int, budget: int | None, mode: MemoryMode = "keep"
) -> list[CheckpointPolicy]:
    """A policy for each block that saves as much as fits in `budget` bytes. None is an unlimited budget.

    `token_bytes` is the size of one value for every token of the batch. Attention is saved in every mode but `lean`.
    """
    if budget is None:
        return [CheckpointPolicy(None)] * len(blocks)
    policies = [CheckpointPolicy(frozenset(block.required)) for block in blocks]
    room = budget // token_bytes - peak(blocks, policies).device
    if room >= 0:
        return _spend(blocks, room)
    if mode == "lean":
        policies = [
            CheckpointPolicy(
                frozenset(block.required) - {"attention"}, chunks=_LEAN_CHUNKS if block.feed_forward else 1
            )
            for block in blocks
        ]
        room = budget // token_bytes - peak(blocks, policies).device
    if mode in ("offload", "stream", "lean"):
        for index, block in enumerate(blocks[:-2]):  # the backward pass needs the last two at once
            if room < 0:
                policies[index] = policies[index]._replace(offloaded=True)
                room += block.offloaded(policies[index])
    return policies


class Peak(NamedTuple):
    """The most activation memory that a forward and backward pass takes, in values per token."""

    device: int
    host: int


def peak(blocks: Sequence[ActivationSizes], policies: Sequence[CheckpointPolicy]) -> Peak:
    """The peak of a pass through `blocks`: all that they save, and the backward pass of the largest."""
    pairs = list(zip(blocks, policies, strict=True))
    saved = sum(block.saved(policy) for block, policy in pairs)
    offloaded = sum(block.offloaded(policy) for block, policy in pairs)
    working = max(block.working(policy) for block, policy in pairs)
    return Peak(saved - offloaded + working, offloaded)


def describe(policies: Sequence[CheckpointPolicy]) -> str:
    """The blocks' policies in words, for the printed memory plan."""
    recomputed = [policy.saved for policy in policies if policy.saved is not None]
    parts = []
    if whole := len(policies) - len(recomputed):
        parts.append(f"{whole} blocks recompute nothing")
    if recomputed:
        ops = ", ".join(sorted(frozenset().union(*recomputed)))
        parts.append(f"{len(recomputed)} blocks recompute, and keep at most {ops}")
    if offloaded := sum(policy.offloaded for policy in policies):
        parts.append(f"{offloaded} offload what they keep")
    if any(policy.chunks > 1 for policy in policies):
        parts.append(f"feed-forward layers run in {_LEAN_CHUNKS} chunks")
    return "; ".join(parts) or "no backward pass"


def _spend(blocks: Sequence[ActivationSizes], room: int) -> list[CheckpointPolicy]:
    """Spend `room` on every block's best optional op, then on its second best and so on, then on whole blocks."""
    saved = [set(block.required) for block in blocks]
    optional = [list(block.optional.items()) for block in blocks]
    for priority in range(max(map(len, optional))):
        for ops, names in zip(optional, saved, strict=True):
            if priority < len(ops):
                name, size = ops[priority]
                if size <= room:
                    names.add(name)
                    room -= size
    policies = []
    for block, names in zip(blocks, saved, strict=True):
        policy = CheckpointPolicy(frozenset(names))
        remainder = block.whole - block.saved(policy)
        if remainder <= room:
            policy = CheckpointPolicy(None)
            room -= remainder
        policies.append(policy)
    return policies


def checkpointed(fn: Callable[..., Result], policy: CheckpointPolicy, *args: Any) -> Result:
    """Run a fused block's body, `fn(sac, *args)`. The backward pass recomputes all but the ops that `policy` saves.

    Its first arguments, one for each result, are the hidden states that it replaces: offloading takes them off the
    device. For a block of any other form, use `checkpoint_block`.
    """
    saved = policy.saved
    if saved is None or not torch.is_grad_enabled():
        return fn(SelectiveCheckpoint(frozenset(), policy.chunks, []), *args)
    results: list[Any] = []
    outputs = _checkpoint(lambda *args: fn(SelectiveCheckpoint(saved, policy.chunks, results), *args), *args)
    idle: list[Tensor] = []
    if policy.offloaded:
        inputs = () if policy.keep_input else args[: len(offload.tensors_in(outputs))]
        idle = offload.tensors_in([inputs, results])
    _offload_until_backward(idle, outputs)
    return outputs


def checkpoint_block(forward: Callable[..., Result], policy: CheckpointPolicy, /, *args: Any, **kwargs: Any) -> Result:
    """Run a stock block's `forward(*args, **kwargs)`, recomputing it in the backward pass if `policy` says so.

    The first tensor argument is taken for the hidden states. A private copy of it is offloaded, so all the tensors
    that the caller holds stay valid.
    """
    if policy.saved is None or not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    values, count, names = [*args, *kwargs.values()], len(args), list(kwargs)
    idle = []
    if policy.offloaded:
        first = next(index for index, value in enumerate(values) if isinstance(value, Tensor))
        values[first] = values[first].clone()
        idle.append(values[first])

    def run(*values: Any) -> Result:
        return forward(*values[:count], **dict(zip(names, values[count:], strict=True)))

    outputs = checkpoint(run, *values, use_reentrant=False)  # this restores the generator, for a block with dropout
    _offload_until_backward(idle, outputs)
    return outputs


def _offload_until_backward(tensors: list[Tensor], outputs: Any) -> None:
    """Hand a block's idle tensors to the activation offloader, except those that share memory with its outputs."""
    outputs = offload.tensors_in(outputs)
    if tensors:
        needed = {x.untyped_storage().data_ptr() for x in outputs}
        tensors = [x for x in tensors if x.untyped_storage().data_ptr() not in needed]
    offload.activation_offloader(outputs[0].device).after_block(outputs, tensors)


class SelectiveCheckpoint:
    """The `sac` of one pass through a block. The first pass fills `results`; the recomputation reads them in order."""

    def __init__(self, names: frozenset[str], chunks: int, results: list[Any]) -> None:
        self.names, self.chunks, self.results, self.position = names, chunks, results, 0

    def __call__(self, name: str, fn: Callable[..., Result], *inputs: Tensor) -> Result:
        """The op `fn(*inputs)`. It is not run again in the backward pass if the policy saves `name`."""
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
        """Apply a token-wise `fn` to one chunk of tokens at a time, in the forward and the backward pass."""
        chunks = zip(*(x.chunk(self.chunks, 1) for x in inputs), strict=True)
        return torch.cat([_checkpoint(fn, *chunk) for chunk in chunks], 1)


def _checkpoint(fn: Callable[..., Result], *args: Any) -> Result:
    return checkpoint(fn, *args, use_reentrant=False, preserve_rng_state=False)


class _RecomputedInputs:
    """Saved-tensor hooks that keep what an op saves, except views of its inputs, which the checkpoint recomputes."""

    def __init__(self, inputs: tuple[Tensor, ...]) -> None:
        self.saver = _SaveInCheckpoint.apply(torch.empty(0, requires_grad=True), *inputs)
        self.origins = {x.untyped_storage().data_ptr(): (i, x.storage_offset()) for i, x in enumerate(inputs)}
        self.recomputed: tuple[Tensor, ...] | None = None

    def pack(self, x: Tensor) -> Tensor | tuple[Any, ...]:
        if origin := self.origins.get(x.untyped_storage().data_ptr()):
            index, offset = origin
            return index, x.shape, x.stride(), x.storage_offset() - offset
        # ZeRO-3 swaps a parameter's data, so hold the parameter itself. Holding a result would make a reference cycle.
        return x if x.grad_fn is None else x.detach()

    def unpack(self, packed: Tensor | tuple[Any, ...]) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        if self.recomputed is None:
            self.recomputed = self.saver.grad_fn.saved_tensors
        index, shape, stride, offset = packed
        source = self.recomputed[index]
        return source.as_strided(shape, stride, int(source.storage_offset()) + offset)


class _SaveInCheckpoint(torch.autograd.Function):
    """Saves tensors through the enclosing checkpoint's hooks. Nothing uses its result, so it has no backward."""

    @staticmethod
    def forward(ctx: Any, marker: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty(0)
