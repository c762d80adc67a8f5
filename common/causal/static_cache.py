"""A rollout in fixed memory, for sampling: its cache is overwritten in place, and its pass can be a CUDA graph.

Once the window is full, every pass has the same shapes. A pass of the 1.3B is a thousand kernels in 55 ms, and a slow
host takes longer than that to queue them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reeltune.common import console
from reeltune.common.attention import Attention, Dense, Grid
from reeltune.common.causal.cache import Window, rotated
from reeltune.common.causal.conditioning import BlockConditioning
from reeltune.common.causal.rollout import Rollout
from reeltune.common.models.wan.layout import AttentionLayout


class StaticRollout(Rollout):
    """Gives a `Rollout`'s results, but leaves no `cache` behind to train on."""

    def __init__(self, dit: Any, script: BlockConditioning, window: Window, graphs: bool = False) -> None:
        """With `graphs`, the model's weights must stay where they are, on one GPU."""
        super().__init__(dit, script, window)
        self._window, self._graphs = window, graphs
        self._slots = _Slots(dit.config.num_layers, min(window.frames, sum(script.sizes)))
        self._held: list[int] = []
        """When the frame in each slot was written."""
        self._pinned = range(0)
        self._first_keys: dict[int, Tensor] = {}
        """Of the frames that have been moved in time, which would otherwise be rounded again at each move."""
        self._recordings: dict[int, _Recording] = {}

    @torch.no_grad()
    def velocity(self, noisy: Tensor, sigma: float) -> Tensor:
        script, size = self.script, noisy.shape[2]
        given = script.given if self.block == 0 else 0
        levels = noisy.new_full((len(noisy), size if given else 1), sigma)
        levels[:, :given] = 0
        _, tall, wide = self.dit.config.patch_size
        grid = size, noisy.shape[3] // tall, noisy.shape[4] // wide
        rope = self.dit.angles(grid, noisy.device, tuple(range(self.time, self.time + size)))
        inputs = self.impose(noisy), levels, script.text[:, script.prompts[self.block], None], rope
        forward = partial(_forward, self.dit, self._slots, len(self._held))
        if not (self._graphs and self.block and len(self._held) + size == self._window.frames):
            return forward(*inputs)
        if size not in self._recordings:
            self._recordings[size] = _Recording(forward, inputs)
        return self._recordings[size](*inputs)

    def commit(self, clean: Tensor) -> None:
        sizes = self.script.sizes
        block = range(self.time, self.time + sizes[self.block])
        if self.block + 1 < len(sizes):
            self.velocity(clean, 0.0)
            self._pinned = self._window.pins(block) if self.block in self.script.cuts else self._pinned
            self._keep(self._window.kept([*self._held, *block], self._pinned, sizes[self.block + 1]), block)
        self.block, self.time = self.block + 1, block.stop

    def _keep(self, kept: list[int], block: range) -> None:
        """Close the gaps between these frames, in the slots and in time."""
        frames, written = self._slots.frames, [*self._held, *block]
        self._first_keys = {time: keys for time, keys in self._first_keys.items() if time in kept}
        for slot, time in enumerate(kept):
            if (source := written.index(time)) != slot:
                frames[slot].copy_(frames[source])
            if step := block.stop - len(kept) + slot - time:
                keys = frames[slot][0]
                if time not in self._first_keys:
                    self._first_keys[time] = keys.clone()
                keys.copy_(rotated(self._first_keys[time], self.dit.angles((1, 1, 1), keys.device, (step,))[0]))
        self._held = kept


class _Slots:
    """Room for a window's keys and values. The first pass shows their shape, since a rank has only its own heads."""

    def __init__(self, layers: int, count: int) -> None:
        self._layers, self._count = layers, count
        self._all = torch.empty(0)
        self.frames: tuple[Tensor, ...] = ()
        """Each is [2, layers, batch, tokens, heads, head size]."""

    def write(self, layer: int, slot: int, k: Tensor, v: Tensor, per_frame: int) -> tuple[Tensor, Tensor]:
        """Put a block in the slots from `slot` on. Returns the layer's keys and values up to the block's end."""
        if not self.frames:
            self._all = k.new_zeros(2, self._layers, len(k), self._count * per_frame, *k.shape[2:])
            self.frames = self._all.split(per_frame, 3)
        start = slot * per_frame
        keys, values = self._all[:, layer, :, : start + k.shape[1]]
        keys[:, start:], values[:, start:] = k, v
        return keys, values


class _InSlots(AttentionLayout):
    def __init__(self, slots: _Slots, held: int, size: int, rope: Tensor) -> None:
        super().__init__(range(size), [0] * size)
        self._slots, self._held, self._rope = slots, held, rope

    def rope(self, table: Callable[[tuple[int, ...]], Tensor]) -> Tensor:
        return self._rope

    def layer(self, index: int, dense: Dense) -> Attention:
        def attend(q: Tensor, k: Tensor, v: Tensor, *, grid: Grid) -> Tensor:
            return dense(q, *self._slots.write(index, self._held, k, v, grid[1] * grid[2]))

        return attend


def _forward(dit: Any, slots: _Slots, held: int, latents: Tensor, sigma: Tensor, text: Tensor, rope: Tensor) -> Tensor:
    return dit(latents, sigma, {"text": text}, attention=_InSlots(slots, held, latents.shape[2], rope))


class _Recording:
    """A function of tensors, replayed on copies of them that never move."""

    def __init__(self, function: Callable[..., Tensor], examples: tuple[Tensor, ...]) -> None:
        self._inputs = [example.clone() for example in examples]
        self._function = partial(function, *self._inputs)
        self._graph: torch.cuda.CUDAGraph | None = None
        if not examples[0].is_cuda:
            return
        self._function()  # compiles kernels and picks cuDNN's plans, which a graph cannot
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            # A failed capture leaves its own stream current. And the video's writer waits on events in the meantime.
            with torch.cuda.stream(stream), torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._result = self._function()
            self._graph = graph
        except RuntimeError as error:
            console.warn(f"The pass cannot be recorded as a CUDA graph, so it is queued kernel by kernel: {error}")

    def __call__(self, *inputs: Tensor) -> Tensor:
        for fixed, value in zip(self._inputs, inputs, strict=True):
            fixed.copy_(value)
        if self._graph is None:
            return self._function()
        self._graph.replay()
        return self._result.clone()
