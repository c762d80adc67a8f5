"""Rolling KV caches with attention sinks (Yang et al., "LongLive").

`CacheIndex` decides which frames stay and which are evicted. Two stores follow it: `KVCache` never overwrites a tensor,
so training can attend to earlier states again, and `StaticKVCache` works in place, so sampling can use CUDA graphs.
Under sequence parallelism each rank caches its own heads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from reeltune.common.attention.block_causal import History, rotate
from reeltune.common.errors import UserError

RopeShift = Callable[[int], Tensor]
"""Gives the RoPE table that moves keys forward in time by a number of latent frames."""


@dataclass(frozen=True)
class Window:
    """The sliding attention window of a block, in latent frames."""

    frames: int
    """The total: the sink frames, the most recent frames and the block itself."""
    sink: int = 0
    """The attention sink: this many of the stream's first frames are never evicted."""
    shot_sink: bool = False
    """Also keep up to `sink` frames of the current shot's first block, until the next scene cut."""
    fixed_sink: bool = False
    """The sinks keep their positions in time, as in LongLive, so their distance grows with the stream."""
    shot_gap: int = 0
    """With a fixed sink: the positions in time that are skipped at each cut."""
    recache: bool = False
    """At a cut, the window's keys and values are computed again under the new prompt."""

    @classmethod
    def checked(cls, frames: int, sink: int | None, shot_sink: bool, block: int) -> "Window":
        """Build a window from the flags. The sink defaults to one block, if a block of recent frames still fits."""
        if sink is None:
            sink = block if shot_sink or frames >= 3 * block else 0
        if sink < 0 or (shot_sink and not sink):
            raise UserError(f"--sink is {sink}; it must be 0 or more, and with --shot-sink 1 or more.")
        shot_frames = min(sink, block) if shot_sink else 0
        recent_frames = 1 if sink else 0
        smallest = sink + shot_frames + recent_frames + block
        if frames < smallest:
            raise UserError(
                f"--window is {frames} latent frames, and counts the block of {block}, the sinks and recent frames. "
                f"Raise it to {smallest} or more{', or lower --sink' if sink else ''}."
            )
        return cls(frames, sink, shot_sink)


@dataclass(frozen=True)
class CacheIndex:
    """Which frames a cache holds, and the eviction rule. A frame's time is its position in the whole stream."""

    window: Window
    now: int = 0
    """The time of the next block's first frame."""
    times: tuple[int, ...] = ()
    """The times of the cached frames, oldest first."""
    shot_sink: range = range(0)
    """The times of the current shot's sink frames."""

    def advance(self, size: int, next_size: int, after_cut: bool = False) -> "CacheIndex":
        """Add a block of `size` frames, and evict the oldest frames outside the sinks until `next_size` more fit."""
        window, block = self.window, range(self.now, self.now + size)
        shot_sink = block[: window.sink] if after_cut and window.shot_sink else self.shot_sink

        def priority(time: int) -> tuple[bool, int]:
            return time < window.sink or time in shot_sink, time

        kept = sorted([*self.times, *block], key=priority, reverse=True)[: window.frames - next_size]
        return CacheIndex(window, block.stop, tuple(sorted(kept)), shot_sink)

    @property
    def shifts(self) -> list[int]:
        """How far each cached frame moves forward in time, so that the next block sees no gaps.

        RoPE depends only on differences of position. So the recent frames keep their keys, and only the sink frames
        are moved up to them. That equals numbering all frames from the window's start.
        """
        if self.window.fixed_sink:
            return [0] * len(self.times)
        return [position - time for position, time in enumerate(self.times, self.now - len(self.times))]


class _Frame(NamedTuple):
    """One frame's keys and values, each [layers, batch, tokens, heads, head size]."""

    keys: Tensor
    values: Tensor


class KVCache:
    """The cache for training. It never overwrites a tensor, so a `snapshot` stays valid for the backward pass."""

    def __init__(self, index: CacheIndex) -> None:
        self.index = index
        self._written: dict[int, _Frame] = {}
        """By time, with the keys as the model wrote them. A shift starts from these, so rounding does not add up."""
        self._visible: tuple[_Frame, ...] = ()
        """The same frames with their keys shifted, as the next block sees them."""
        self._block: dict[int, tuple[Tensor, Tensor]] = {}
        """By layer, the keys and values of the latest forward pass."""

    def update(self, layer: int, k: Tensor, v: Tensor, tokens_per_frame: int) -> tuple[Tensor, Tensor]:
        """Take the current block's keys and values for one layer. Returns the cached ones followed by those."""
        self._block[layer] = k.unflatten(1, (-1, tokens_per_frame)), v.unflatten(1, (-1, tokens_per_frame))
        return self._concatenated(layer, [k], [v])

    def commit(self, index: CacheIndex, rope_shift: RopeShift) -> None:
        """Add the block of the latest forward pass, and keep the frames that `index` lists."""
        frames = dict(self._written)
        for offset, time in enumerate(range(self.index.now, index.now)):
            keys = torch.stack([k[:, offset] for k, _ in self._block.values()])
            values = torch.stack([v[:, offset] for _, v in self._block.values()])
            frames[time] = _Frame(keys, values)
        self.index, self._block = index, {}
        self._written = {time: frames[time] for time in index.times}
        self._visible = tuple(
            _Frame(rotate(frame.keys, rope_shift(shift)), frame.values) if shift else frame
            for frame, shift in zip(self._written.values(), index.shifts, strict=True)
        )

    def snapshot(self) -> "KVCache":
        """A copy that later commits leave unchanged. It shares the tensors."""
        copy = KVCache(self.index)
        copy._written, copy._visible = self._written, self._visible
        return copy

    def history(self, layer: int) -> History | None:
        """A function that gives one layer's cached keys and values, or None if the cache is empty."""
        return (lambda: self._concatenated(layer)) if self._visible else None

    def tensors(self) -> list[Tensor]:
        """Every tensor of the cached frames."""
        return [tensor for frame in (*self._written.values(), *self._visible) for tensor in frame]

    def _concatenated(self, layer: int, k: Sequence[Tensor] = (), v: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
        keys = torch.cat([*(frame.keys[layer] for frame in self._visible), *k], 1)
        values = torch.cat([*(frame.values[layer] for frame in self._visible), *v], 1)
        return keys, values


class StaticKVCache:
    """The cache for sampling: one buffer with a slot for each frame, overwritten in place and never reallocated."""

    def __init__(self, index: CacheIndex, layers: int, total_frames: int) -> None:
        """`total_frames` is the length of the stream, which may need fewer slots than the window has."""
        self.index = index
        self._layers, self._capacity = layers, min(index.window.frames, total_frames)
        self._buffer = torch.empty(0)
        """[2, layers, batch, tokens, heads, head size]: keys, then values. The first pass shows this rank's shape."""
        self._slots: tuple[Tensor, ...] = ()
        """A view of the buffer for each frame."""
        self._unshifted_keys: dict[int, Tensor] = {}
        """By time, the shifted frames' keys as the model wrote them, so that rounding does not add up."""

    def update(self, layer: int, k: Tensor, v: Tensor, tokens_per_frame: int) -> tuple[Tensor, Tensor]:
        """Write the current block's keys and values behind the cached ones. Returns views of both together."""
        if not self._slots:
            self._buffer = k.new_zeros(2, self._layers, len(k), self._capacity * tokens_per_frame, *k.shape[2:])
            self._slots = self._buffer.split(tokens_per_frame, 3)
        start = len(self.index.times) * tokens_per_frame
        keys, values = self._buffer[:, layer, :, : start + k.shape[1]]
        keys[:, start:], values[:, start:] = k, v
        return keys, values

    def commit(self, index: CacheIndex, rope_shift: RopeShift) -> None:
        """Add the block of the latest forward pass, and move the frames that `index` lists to the first slots."""
        in_slots = [*self.index.times, *range(self.index.now, index.now)]
        self._unshifted_keys = {time: keys for time, keys in self._unshifted_keys.items() if time in index.times}
        for slot, (time, shift) in enumerate(zip(index.times, index.shifts, strict=True)):
            if (source := in_slots.index(time)) != slot:
                self._slots[slot].copy_(self._slots[source])
            if shift:
                keys = self._slots[slot][0]
                if time not in self._unshifted_keys:
                    self._unshifted_keys[time] = keys.clone()
                keys.copy_(rotate(self._unshifted_keys[time], rope_shift(shift)))
        self.index = index

    def tensors(self) -> list[Tensor]:
        """Every tensor that the cache holds."""
        return [self._buffer, *self._unshifted_keys.values()]


def nbytes(caches: Sequence[KVCache | StaticKVCache]) -> int:
    """The memory that these caches hold together. A tensor that snapshots share counts once."""
    return sum({id(tensor): tensor.nbytes for cache in caches for tensor in cache.tensors()}.values())
