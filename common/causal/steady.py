"""A stream's forward pass as a CUDA graph.

Once the window is full, every pass has the same shapes. A pass of the 1.3B is a thousand kernels in 55 ms, and a slow
host takes longer than that to queue them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reeltune.common import console
from reeltune.common.attention import Attention, Dense, Grid
from reeltune.common.causal.cache import Cache
from reeltune.common.models.wan.arrangement import Arrangement


class Steady(Arrangement):
    """A pass that reads and writes fixed tensors. The model's weights must stay where they are, on one device."""

    def __init__(self, dit: Any, latents: Tensor, text: Tensor, cache: Cache) -> None:
        """The arguments are examples of their shapes. `text` is one prompt's."""
        size, (layers, batch, self._tokens, *rest) = latents.shape[2], cache.seen[0].keys.shape
        super().__init__(range(size), [0] * size)
        _, tall, wide = dit.config.patch_size
        self._dit, self._grid = dit, (size, latents.shape[3] // tall, latents.shape[4] // wide)
        self._latents, self._sigma, self._text = latents.clone(), latents.new_zeros(len(latents)), text[:, None].clone()
        self._rope = dit.angles(self._grid, latents.device).clone()
        self._old = len(cache.seen) * self._tokens
        self._keys, self._values = cache.seen[0].keys.new_zeros(
            2, layers, batch, self._old + size * self._tokens, *rest
        )
        self._cache: Cache | None = None
        self._pass = _recorded(self._forward) if latents.is_cuda else self._forward

    def __call__(self, latents: Tensor, sigma: float, text: Tensor, cache: Cache, time: int) -> Tensor:
        """The velocity of the block that begins at `time`."""
        if cache is not self._cache:
            self._cache = cache
            self._text.copy_(text[:, None])
            self._rope.copy_(self._dit.angles(self._grid, latents.device, tuple(range(time, time + self._grid[0]))))
            for start, frame in zip(range(0, self._old, self._tokens), cache.seen, strict=True):
                self._keys[:, :, start : start + self._tokens] = frame.keys
                self._values[:, :, start : start + self._tokens] = frame.values
        self._latents.copy_(latents)
        self._sigma.fill_(sigma)
        return self._pass().clone()

    @property
    def written(self) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values of the last pass, until the next."""
        return list(zip(self._keys[:, :, self._old :], self._values[:, :, self._old :], strict=True))

    def rope(self, table: Callable[[tuple[int, ...]], Tensor]) -> Tensor:
        return self._rope

    def layer(self, index: int, dense: Dense) -> Attention:
        def attend(q: Tensor, k: Tensor, v: Tensor, *, grid: Grid) -> Tensor:
            keys, values = self._keys[index], self._values[index]
            keys[:, self._old :], values[:, self._old :] = k, v
            return dense(q, keys, values)

        return attend

    def _forward(self) -> Tensor:
        return self._dit(self._latents, self._sigma, {"text": self._text}, attention=self)


def _recorded(work: Callable[[], Tensor]) -> Callable[[], Tensor]:
    work()  # compiles kernels and picks cuDNN's plans, which a graph cannot
    graph = torch.cuda.CUDAGraph()
    try:
        # A failed capture leaves its own stream current. And the video's writer waits on events in the meantime.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            result = work()
    except RuntimeError as error:
        console.warn(f"The pass cannot be recorded as a CUDA graph, so it is queued kernel by kernel: {error}")
        return work

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
