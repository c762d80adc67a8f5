"""CUDA graphs, for batches so small that the host cannot launch kernels as fast as the GPU runs them.

`GraphedFunction` captures one function without gradients. `CudaGraphs` captures a model's blocks, forward and backward,
for any number of input shapes in any order, which `torch.cuda.make_graphed_callables` cannot do.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from reeltune.common import console
from reeltune.common.memory.hooks import HookFinder

RunBlocks = Callable[..., tuple[Tensor, ...]]
"""Runs all blocks, and returns hidden states of its first argument's shape.

Every tensor that differs between passes must be an argument, and it must never synchronise with the GPU.
"""

MAX_WORK = 10**12
"""Tokens times one block's weights, above which an H100 is slower than its host: 21,000 tokens of Wan 1.3B."""
MAX_RECOMPUTING_WORK = MAX_WORK // 4
"""The same for a graph that has to recompute activations, which adds up to a third to its work."""
MAX_GRAPHS = 32


def capture(work: Callable[[], None], pool: Any = None, stream: torch.cuda.Stream | None = None) -> Callable[[], None]:
    """Capture the kernels of `work`, which must have been warmed up. Returns the function that launches them again."""
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.stream(torch.cuda.current_stream()),  # a failed capture would leave its own stream current
        torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),  # other threads may use the GPU
    ):
        work()
    return graph.replay


class GraphedFunction:
    """A function of tensors, without gradients, as a CUDA graph over static copies of them. A CPU just calls it."""

    def __init__(self, function: Callable[..., Tensor], examples: Sequence[Tensor]) -> None:
        self._inputs = [example.clone() for example in examples]
        self._function = partial(function, *self._inputs)
        self._launch: Callable[[], None] | None = None
        if examples[0].is_cuda:
            self._function()  # the warm-up compiles kernels and picks cuDNN's plans, which a capture cannot
            try:
                self._launch = capture(self._compute_output)
            except RuntimeError as error:
                console.warn(f"The pass cannot be captured as a CUDA graph, so it runs kernel by kernel: {error}")

    def __call__(self, *inputs: Tensor) -> Tensor:
        for static, value in zip(self._inputs, inputs, strict=True):
            static.copy_(value)
        if self._launch is None:
            return self._function()
        self._launch()
        return self._output.clone()

    def _compute_output(self) -> None:
        self._output = self._function()


class GraphPool:
    """A memory pool that several graphs share. It holds the activations of whichever ran last."""

    def __init__(self) -> None:
        self.owner: object = None
        """The forward pass whose activations are still in the pool."""
        self._handle, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def warm_up(self, work: Callable[[], None]) -> None:
        """Run `work` on the capturing stream, to do what a capture cannot: compile, plan and allocate workspaces."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # one stream cannot use the memory that another has cached
        with torch.cuda.stream(self._stream):
            work()
        torch.cuda.synchronize()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return capture(work, self._handle, self._stream)


class GraphMemory:
    """The device memory that the graphs of a run's models share. They never free it, so eager passes do without it."""

    def __init__(self, allowance: int) -> None:
        self.allowance, self.held = allowance, 0
        self.pool = cache(lambda grad_mode: GraphPool())
        """By grad mode: passes without gradients may come between another's forward and backward."""

    def pass_budget(self, gradients: int) -> int:
        """The bytes of activations for one graph. There is room beside it for a warm-up, and for static tensors."""
        return max(0, int((self.allowance - 3 * gradients) / 2.25))

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Add to `held` what the `with` block leaves reserved."""
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        yield
        torch.cuda.empty_cache()
        self.held += max(0, torch.cuda.memory_reserved() - before)


class CudaGraphs:
    """The graphs of one model's blocks, whose weights must stay where they are and change only in place.

    A pass of up to `max_tokens` runs eagerly the first time, and is captured the second, with `pass_budget` bytes of
    activations. The graphs share their pools, so many buckets take little more than the largest.
    """

    def __init__(self, blocks: Sequence[nn.Module], max_tokens: int, memory: GraphMemory, pass_budget: int) -> None:
        self.blocks, self.max_tokens = nn.ModuleList(blocks), max_tokens
        self.memory, self.pass_budget = memory, pass_budget
        self.graphs: dict[Hashable, _CapturedPass] = {}
        self.capturing = False
        self._hooks = HookFinder(self.blocks.named_children())
        self._ran_eagerly: set[Hashable] = set()
        self._gradients: dict[tuple[int, ...], Tensor] = {}

    @cached_property
    def weights(self) -> dict[str, nn.Parameter]:
        return dict(self.blocks.named_parameters())

    def takes(self, hidden: Tensor) -> bool:
        """Whether a pass over these hidden states may be captured. A graph would skip the hooks on its blocks."""
        return hidden.shape[:2].numel() <= self.max_tokens and not self._hooks.any_hook()

    def activation_budget(self, budget: int) -> int:
        """The part of the model's `budget` for the pass that is running."""
        return self.pass_budget if self.capturing else max(0, budget - self.memory.held)

    def __call__(self, run: RunBlocks, key: Hashable, *inputs: Tensor | None, outputs: int = 1) -> tuple[Tensor, ...]:
        """`run(*inputs)`, the first input being [batch, tokens, width]. `key` stands for all else that it reads."""
        assert inputs[0] is not None
        if not self.takes(inputs[0]):
            return run(*inputs)
        layouts = tuple(x if x is None else (x.shape, x.dtype, x.requires_grad) for x in inputs)
        trained = tuple(weight.requires_grad for weight in self.weights.values())
        key = key, layouts, trained, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        if key not in self.graphs:
            full = len(self.graphs) >= MAX_GRAPHS or self.memory.held + self.pass_budget > self.memory.allowance
            if key not in self._ran_eagerly or full:
                self._ran_eagerly.add(key)
                return run(*inputs)
            if not self.memory.held:
                console.say(
                    f"Batches of up to {self.max_tokens:,} tokens run as CUDA graphs; --memory-plan keep stops that."
                )
            with self.memory.measuring():
                self.graphs[key] = _CapturedPass(self, self.memory.pool(torch.is_grad_enabled()), run, inputs, outputs)
        graph = self.graphs[key]
        return _LaunchGraphs.apply(graph, *(x for x in inputs if x is not None), *graph.weights)

    def gradient_buffer(self, weights: Sequence[Tensor]) -> Tensor:
        """A flat buffer for these weights' gradients, shared by all graphs that train the same weights."""
        key = tuple(map(id, weights))
        if key not in self._gradients:
            self._gradients[key] = weights[0].new_empty(sum(weight.numel() for weight in weights))
        return self._gradients[key]


def max_tokens(block_weights: int, least: int, whole: int, budget: int) -> int:
    """The largest batch for which a graph pays, and whose activations fit in `budget` bytes.

    One token's activations take `least` bytes with all recomputation, and `whole` bytes with none.
    """
    saving = min(MAX_WORK // block_weights, budget // whole)
    return max(saving, min(MAX_RECOMPUTING_WORK // block_weights, budget // least))


class _CapturedPass(nn.Module):
    """The forward graph and the backward graph of one kind of pass, with their static inputs and outputs."""

    def __init__(
        self, model: CudaGraphs, pool: GraphPool, run: RunBlocks, inputs: Sequence[Tensor | None], outputs: int
    ) -> None:
        super().__init__()
        self.model, self.blocks, self.pool, self.run = model, model.blocks, pool, run
        self.arguments = [x if x is None else x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
        self.inputs = [x for x in self.arguments if x is not None]
        self.outputs = [torch.empty_like(self.inputs[0]) for _ in range(outputs)]
        self.d_outputs = [torch.zeros_like(output) for output in self.outputs]
        # Autograd ties a weight to the stream of any graph that is still alive, so aliases stand in during capture.
        trained = {name: w for name, w in model.weights.items() if w.requires_grad and torch.is_grad_enabled()}
        self.aliases = {f"blocks.{name}": weight.detach().requires_grad_() for name, weight in trained.items()}
        self.leaves = [x for x in (*self.inputs, *self.aliases.values()) if x.requires_grad]
        self.pending: list[tuple[Tensor, Tensor]] = []
        """The results that await their backward pass, each with its static gradient."""

        pool.owner = None
        pool.warm_up(self._find_used_leaves)
        used = set(map(id, self.leaves))
        aliased = zip(trained.values(), self.aliases.values(), strict=True)
        self.weights = [weight for weight, alias in aliased if id(alias) in used]
        self.d_inputs = [torch.empty_like(x) if id(x) in used else None for x in self.inputs]
        self.d_weights = model.gradient_buffer(self.weights) if self.weights else self.inputs[0].new_empty(0)
        self.launch_forward = pool.capture(self._forward)
        self.launch_backward = pool.capture(self._backward) if self.leaves else lambda: None

    def forward(self) -> tuple[Tensor, ...]:
        self.model.capturing = True
        try:
            return self.run(*self.arguments)
        finally:
            self.model.capturing = False

    def launch(self, inputs: Sequence[Tensor], owner: object) -> None:
        """Run the forward graph on these inputs, and mark the pool's activations as `owner`'s."""
        for static, x in zip(self.inputs, inputs, strict=True):
            static.detach().copy_(x)
        self.launch_forward()
        self.pool.owner = owner

    def by_weight(self, flat: Tensor) -> list[Tensor]:
        """Views of a flat gradient in the weights' shapes. A Python loop over them would cost a small step's gain."""
        return torch._utils._unflatten_dense_tensors(flat, self.weights) if self.weights else []

    def _find_used_leaves(self) -> None:
        """Run a whole pass, and drop the inputs and weights that get no gradient, such as an idle adapter's."""
        self._forward()
        grads = self._gradients() if self.pending else [None] * len(self.leaves)
        self.leaves = [leaf for leaf, grad in zip(self.leaves, grads, strict=True) if grad is not None]

    def _forward(self) -> None:
        results = torch.func.functional_call(self, self.aliases, tie_weights=False)
        for output, result in zip(self.outputs, results, strict=True):
            output.copy_(result.detach())
        self.pending = [pair for pair in zip(results, self.d_outputs, strict=True) if pair[0].requires_grad]

    def _gradients(self) -> Sequence[Tensor]:
        results, d_outputs = zip(*self.pending, strict=True)
        self.pending = []
        return torch.autograd.grad(results, self.leaves, d_outputs, allow_unused=True)

    def _backward(self) -> None:
        buffers = [*(x for x in self.d_inputs if x is not None), *self.by_weight(self.d_weights)]
        grads, input_count = list(self._gradients()), len(buffers) - len(self.weights)
        for part in (slice(input_count), slice(input_count, None)):  # one dtype to a call keeps it to a few kernels
            if buffers[part]:
                torch._foreach_copy_(buffers[part], grads[part])


class _LaunchGraphs(torch.autograd.Function):
    """A captured pass as one node of autograd's graph. It takes the pass's inputs, then its trained weights."""

    @staticmethod
    def forward(ctx: Any, graph: _CapturedPass, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = tensors[: len(graph.inputs)]
        ctx.graph, ctx.identity = graph, object()
        ctx.save_for_backward(*inputs)
        graph.launch(inputs, ctx.identity)
        return tuple(output.clone() for output in graph.outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        graph = ctx.graph
        if graph.pool.owner is not ctx.identity:  # another pass has overwritten the activations
            graph.launch(ctx.saved_tensors, None)
        for static, d_output in zip(graph.d_outputs, d_outputs, strict=True):
            static.copy_(d_output)
        graph.launch_backward()
        graph.pool.owner = None
        d_inputs = (x if x is None else x.clone() for x in graph.d_inputs)
        return None, *d_inputs, *graph.by_weight(graph.d_weights.clone())
