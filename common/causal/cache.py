"""The keys and values of the frames that a stream remembers (Yang et al., "LongLive").

A cache never changes: a forward pass only reads it, and `extended` makes the next one. So a recomputed backward pass
sees what its forward pass saw. Under sequence parallelism each rank holds its own heads.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from reeltune.common.attention.block_causal import History
from reeltune.common.errors import UserError


@dataclass(frozen=True)
class Window:
    """What a block sees, in latent frames."""

    frames: int
    """In all: the sinks, the latest frames and the block itself."""
    sink: int = 0
    """The stream's first frames stay for good."""
    shot_sink: bool = False
    """So do as many of the newest shot's first block, until the next cut."""

    @classmethod
    def checked(cls, frames: int, sink: int | None, shot_sink: bool, block: int) -> "Window":
        """From the flags. The sink is one block by default, if a block of the latest frames still fits."""
        if sink is None:
            sink = block if shot_sink or frames >= 3 * block else 0
        if sink < 0 or (shot_sink and not sink):
            raise UserError(f"--sink is {sink}; it must be 0 or more, and with --shot-sink 1 or more.")
        if frames < (least := sink + min(sink, block) * shot_sink + block + (sink > 0)):
            raise UserError(
                f"--window is {frames} latent frames, and counts the block of {block}, the sinks and recent frames. "
                f"Raise it to {least} or more{', or lower --sink' if sink else ''}."
            )
        return cls(frames, sink, shot_sink)

    def pins(self, block: range) -> range:
        """Which frames of a shot's first block stay until the next cut."""
        return block[: self.sink * self.shot_sink]

    def kept(self, times: Iterable[int], pinned: range, coming: int) -> list[int]:
        """Which of these frames a block of `coming` frames sees, in order: the sinks, then the latest that fit."""
        ranked = sorted(times, key=lambda time: (time >= self.sink and time not in pinned, -time))
        return sorted(ranked[: self.frames - coming])


class Frame(NamedTuple):
    time: int
    keys: Tensor
    """[layers, batch, tokens, heads, head size], rotated for `time`."""
    values: Tensor


@dataclass(frozen=True)
class Cache:
    window: Window
    frames: tuple[Frame, ...] = ()
    """As they were written."""
    seen: tuple[Frame, ...] = ()
    """The same frames as the next block sees them: with no gaps in time, between them or before it."""
    pinned: range = range(0)

    def extended(self, block: Sequence[Frame], cut: bool, coming: int, turn: Callable[[int], Tensor]) -> "Cache":
        """Add a block, and leave room for one of `coming` frames. `turn` gives RoPE's table for a step in time.

        Positions count from the window's start. RoPE sees only their differences, so the latest frames keep the keys
        that they have, and only the sinks are moved up to them, each time from their first keys.
        """
        window, now = self.window, block[-1].time + 1
        pinned = window.pins(range(block[0].time, now)) if cut else self.pinned
        by_time = {frame.time: frame for frame in (*self.frames, *block)}
        frames = [by_time[time] for time in window.kept(by_time, pinned, coming)]
        seen = [
            frame if time == frame.time else Frame(time, rotated(frame.keys, turn(time - frame.time)), frame.values)
            for time, frame in enumerate(frames, now - len(frames))
        ]
        return Cache(window, tuple(frames), tuple(seen), pinned)

    def before(self, layer: int, k: Sequence[Tensor] = (), v: Sequence[Tensor] = ()) -> tuple[Tensor, Tensor]:
        """One layer's keys and values, followed by `k` and `v`."""
        return (
            torch.cat([*(frame.keys[layer] for frame in self.seen), *k], 1),
            torch.cat([*(frame.values[layer] for frame in self.seen), *v], 1),
        )

    def history(self, layer: int) -> History | None:
        return (lambda: self.before(layer)) if self.seen else None


def nbytes(caches: Sequence[Cache]) -> int:
    """The memory that these caches hold together."""
    frames = [frame for cache in caches for frame in (*cache.frames, *cache.seen)]
    return sum({id(x): x.nbytes for frame in frames for x in (frame.keys, frame.values)}.values())


def rotated(keys: Tensor, turn: Tensor) -> Tensor:
    """Keys moved in time by the step whose RoPE table is `turn`."""
    pairs, turn = (x.to(torch.promote_types(keys.dtype, turn.dtype)).unflatten(-1, (-1, 2)) for x in (keys, turn))
    return torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turn)).flatten(-2).to(keys.dtype)
