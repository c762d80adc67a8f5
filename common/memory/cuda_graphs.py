"""A model's blocks as CUDA graphs, for batches so small that the host cannot launch kernels as fast as they run.

A pass of a given kind runs plainly the first time, is recorded the second, and is replayed from then on. Recordings
share their working memory, so many buckets take little more than the largest.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

Blocks = Callable[..., Tensor]
"""Runs all blocks. It takes every tensor that differs between passes as an argument, and never waits for the GPU."""

MOST_WORK = 10**12
"""Tokens times one block's weights, above which an H100 is slower than its host: 21,000 tokens of Wan 1.3B."""
MOST_RECORDINGS = 32


class Pool:
    """The working memory of several recordings. It holds the activations of whichever ran last."""

    def __init__(self) -> None:
        self.holder: object = None
        """The forward pass whose activations are still there."""
        self._handle, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def rehearse(self, work: Callable[[], None]) -> None:
        """Do, on the stream that records, all that a recording cannot: compiling, planning and making workspaces."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # one stream cannot use the memory that another has cached
        with torch.cuda.stream(self._stream):
            work()
        torch.cuda.synchronize()

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._handle, self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay


class CudaGraphs:
    """The recordings of one model, whose weights must stay where they are and change only in place."""

    def __init__(self, units: Sequence[nn.Module], most_tokens: int) -> None:
        self.units, self.most_tokens = nn.ModuleList(units), most_tokens
        self.recordings: dict[Hashable, _Recording] = {}
        self._seen: set[Hashable] = set()
        self._pools = {True: Pool(), False: Pool()}  # passes without gradients may come between forward and backward
        self._gradients: dict[tuple[int, ...], Tensor] = {}

    @cached_property
    def weights(self) -> dict[str, nn.Parameter]:
        return dict(self.units.named_parameters())

    def __call__(self, blocks: Blocks, kind: Hashable, *inputs: Tensor | None) -> Tensor:
        """`blocks(*inputs)`, the first being [batch, tokens, width]. `kind` stands for all else that it depends on."""
        assert inputs[0] is not None
        hooked = any(unit._forward_pre_hooks or unit._forward_hooks for unit in self.units)  # a replay would skip them
        if hooked or inputs[0].shape[:2].numel() > self.most_tokens:
            return blocks(*inputs)
        layouts = tuple(x if x is None else (x.shape, x.dtype, x.requires_grad) for x in inputs)
        trained = tuple(weight.requires_grad for weight in self.weights.values())
        key = kind, layouts, trained, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        if key not in self.recordings:
            if key not in self._seen or len(self.recordings) >= MOST_RECORDINGS:
                self._seen.add(key)
                return blocks(*inputs)
            self.recordings[key] = _Recording(self, self._pools[torch.is_grad_enabled()], blocks, inputs)
        recording = self.recordings[key]
        return _Replay.apply(recording, *(x for x in inputs if x is not None), *recording.weights)

    def gradient_buffer(self, weights: Sequence[Tensor]) -> Tensor:
        """Flat, and shared by the recordings that train the same weights."""
        if (key := tuple(map(id, weights))) not in self._gradients:
            self._gradients[key] = weights[0].new_empty(sum(weight.numel() for weight in weights))
        return self._gradients[key]


def worthwhile(tokens: int, block_weights: int, activations: int, gradients: int, budget: int) -> bool:
    """Whether to record batches up to this size. The last three are in bytes, and nothing is recomputed.

    Recordings keep their memory, so there must be room for a plain pass beside them.
    """
    return tokens * block_weights <= MOST_WORK and 2.25 * activations + 3 * gradients <= budget


class _Recording(nn.Module):
    """One kind of pass, forward and backward, from and to tensors that stay in place."""

    def __init__(self, owner: CudaGraphs, pool: Pool, blocks: Blocks, inputs: Sequence[Tensor | None]) -> None:
        super().__init__()
        self.units, self.pool, self.blocks = owner.units, pool, blocks
        self.arguments = [x if x is None else x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
        self.inputs = [x for x in self.arguments if x is not None]
        self.output, self.d_output = torch.empty_like(self.inputs[0]), torch.zeros_like(self.inputs[0])
        # Autograd ties a weight to the stream of any graph that is still alive, so aliases stand in while recording.
        trained = {name: w for name, w in owner.weights.items() if w.requires_grad and torch.is_grad_enabled()}
        self.aliases = {f"units.{name}": weight.detach().requires_grad_() for name, weight in trained.items()}
        self.leaves = [x for x in (*self.inputs, *self.aliases.values()) if x.requires_grad]
        self.result: Tensor | None = None
        reached: list[Tensor] = []

        def whole_pass() -> None:
            self._forward()
            if self.result is not None:
                reached.extend(x for x, grad in zip(self.leaves, self._gradients(), strict=True) if grad is not None)

        pool.holder = None
        pool.rehearse(whole_pass)
        self.leaves, ids = reached, set(map(id, reached))
        self.weights = [w for w, alias in zip(trained.values(), self.aliases.values(), strict=True) if id(alias) in ids]
        self.d_inputs = [torch.empty_like(x) if id(x) in ids else None for x in self.inputs]
        self.d_weights = owner.gradient_buffer(self.weights) if self.weights else self.output.new_empty(0)
        self.replay_forward = pool.record(self._forward)
        self.replay_backward = pool.record(self._backward) if reached else lambda: None

    def forward(self) -> Tensor:
        return self.blocks(*self.arguments)

    def run(self, inputs: Sequence[Tensor], holder: object) -> None:
        for place, x in zip(self.inputs, inputs, strict=True):
            place.detach().copy_(x)
        self.replay_forward()
        self.pool.holder = holder

    def by_weight(self, flat: Tensor) -> list[Tensor]:
        return torch._utils._unflatten_dense_tensors(flat, self.weights) if self.weights else []

    def _forward(self) -> None:
        result = torch.func.functional_call(self, self.aliases, tie_weights=False)
        self.output.copy_(result.detach())
        self.result = result if result.requires_grad else None

    def _gradients(self) -> Sequence[Tensor]:
        result, self.result = self.result, None
        assert result is not None
        return torch.autograd.grad(result, self.leaves, self.d_output, allow_unused=True)

    def _backward(self) -> None:
        places = [*(x for x in self.d_inputs if x is not None), *self.by_weight(self.d_weights)]
        grads, count = list(self._gradients()), len(places) - len(self.weights)
        for part in (slice(count), slice(count, None)):  # one dtype to a call keeps it to a few kernels
            if places[part]:
                torch._foreach_copy_(places[part], grads[part])


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: _Recording, *tensors: Tensor) -> Tensor:
        inputs = tensors[: len(recording.inputs)]
        ctx.recording, ctx.ticket = recording, object()
        ctx.save_for_backward(*inputs)
        recording.run(inputs, ctx.ticket)
        return recording.output.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        recording = ctx.recording
        if recording.pool.holder is not ctx.ticket:  # another pass has used the memory since
            recording.run(ctx.saved_tensors, None)
        recording.d_output.copy_(d_output)
        recording.replay_backward()
        recording.pool.holder = None
        d_inputs = (x if x is None else x.clone() for x in recording.d_inputs)
        return None, *d_inputs, *recording.by_weight(recording.d_weights.clone())
