"""Quality checks of footage: black frames, black bars and cuts. All take uint8 RGB of any size; small is enough."""

import functools
import itertools

import numpy as np

BLACK = 24
"""The brightest level, of 255, that counts as black. Compression and film grain lift black a little."""

_DEEP_BLACK = 5  # a dark scene is itself below BLACK in places, but its bars are darker still
_MIN_CUT_CHANGE = 8  # the mean change between two frames, of 255, below which there is no cut
_GRID = 32  # cuts are sought on about this many points a side
_MAX_MOTION = 2  # points that something may move between two frames without counting as a change


def is_black(frame: np.ndarray) -> bool:
    """Whether a frame [height, width, 3] is black, but for a thousandth of it."""
    return bool(_lit(frame).mean() <= 0.001)


def _lit(pixels: np.ndarray, black: int = BLACK) -> np.ndarray:
    above = pixels > black
    return above[..., 0] | above[..., 1] | above[..., 2]  # many times faster than a reduction over three values


def find_bars(frames: np.ndarray) -> tuple[int, int, int, int]:
    """The black bars of frames [frames, height, width, 3], in pixels: top, bottom, left, right.

    A bar is black in every frame, has a like one opposite, and ends in a straight edge. The last two tell it from a
    night sky, or from an object on a black ground.
    """
    brightest = frames.max(0)
    usual, dark = _lit(brightest), _lit(brightest, _DEEP_BLACK)
    rows, columns = (
        found if any(found := _bar_pair(usual.mean(axis))) else _bar_pair(dark.mean(axis)) for axis in (1, 0)
    )
    return *rows, *columns


def _bar_pair(lit: np.ndarray) -> tuple[int, int]:
    """The bars at both ends, from the share of each line that is ever lit."""
    lines = np.flatnonzero(lit > 0.02)
    if not len(lines):
        return 0, 0
    before, after = int(lines[0]), len(lit) - 1 - int(lines[-1])
    alike = abs(before - after) <= 1 + 0.03 * len(lit) and min(before, after) > 0
    picture = lit[before : len(lit) - after]
    margin = 2 + len(lit) // 100  # scaling blurs the edge
    straight = max(picture[:margin].max(), picture[-margin:].max()) > 0.5 * picture.max() and picture.max() > 0.4
    return (before, after) if alike and straight else (0, 0)


def find_cuts(frames: np.ndarray) -> list[int]:
    """The frames of [frames, height, width, 3] that follow a hard cut: a change far above those around it."""
    step_y, step_x = (max(1, side // _GRID) for side in frames.shape[1:3])
    small = frames[:, ::step_y, ::step_x].astype(np.int16)
    before = np.pad(small[:-1], ((0, 0), (_MAX_MOTION, _MAX_MOTION), (_MAX_MOTION, _MAX_MOTION), (0, 0)), "edge")
    height, width = small.shape[1:3]
    shifts = itertools.product(range(2 * _MAX_MOTION + 1), repeat=2)
    distances = (np.abs(small[1:] - before[:, y : y + height, x : x + width]).sum(-1) for y, x in shifts)
    changes = functools.reduce(np.minimum, distances).mean((1, 2)) / 3
    found = []
    for n, change in enumerate(changes):
        around = np.delete(changes[max(0, n - 3) : n + 4], min(n, 3))
        if change > _MIN_CUT_CHANGE and len(around) and change > 2.5 * around.max():
            found.append(n + 1)
    return found
