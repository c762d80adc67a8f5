"""Finding the usable stretches of a film, from thumbnails of its frames. Only a few seconds are held at a time."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from reeltune.common.data.media import quality, video
from reeltune.common.data.rows import Media

_THUMBNAIL = 320  # pixels on the longer side
_WARM_UP = 1.0  # seconds that the cut detector sees before the place where a film is resumed
_FROZEN_SECONDS = 2.0
_FADE_STEP = 0.25  # seconds over which a fade must change the brightness


class Thumbnail(NamedTuple):
    """A small copy of a frame."""

    time: float
    pixels: np.ndarray
    displayed: tuple[int, int]
    """The frame's own height and width."""
    damaged: bool
    """Whether the decoder painted over an error, here or since the last keyframe."""


class Piece(NamedTuple):
    """Consecutive frames with no cut among them."""

    frames: list[Thumbnail]
    end: float


@dataclass(frozen=True)
class Stretch:
    """Part of a film, to keep as a clip or to drop."""

    start: float
    end: float
    dropped: str = ""
    """Why it is dropped, if it is."""
    crop: tuple[int, int, int, int] = (0, 0, 0, 0)
    """The top, left, height and width of the picture within its bars."""
    fingerprint: bytes = b""
    """Four of its frames at 16x16 in grey, by which `Duplicates` knows it."""


def pieces(media: Media, info: video.VideoInfo, start: float, seconds: float) -> Iterator[Piece]:
    """Split a film from `start` on: at cuts, where it turns black, damaged or to another size, and every `seconds`.

    The rest of a long shot stays with its last piece, so that splitting makes none shorter than `seconds`.
    """
    held: list[Thumbnail] = []
    previous = None
    for frame, is_cut in _with_cuts(_thumbnails(media, info, max(0.0, start - _WARM_UP))):
        if frame.time < start - 1e-6:  # the first frame's time can round to just below 0
            continue
        kind = quality.is_black(frame.pixels), frame.displayed, frame.damaged
        if held and (is_cut or kind != previous):
            yield Piece(held, frame.time)
            held = []
        elif held and frame.time - held[0].time >= 2 * seconds:
            count = sum(earlier.time - held[0].time < seconds - 1e-3 for earlier in held)
            yield Piece(held[:count], [*held, frame][count].time)
            held = held[count:]
        held.append(frame)
        previous = kind
    if held:
        yield Piece(held, min(info.seconds, held[-1].time + info.seconds - info.last))


def _thumbnails(media: Media, info: video.VideoInfo, start: float) -> Iterator[Thumbnail]:
    scale, scaler = min(1, _THUMBNAIL / max(info.height, info.width)), VideoReformatter()
    size = max(1, round(info.height * scale)), max(1, round(info.width * scale))
    damaged, latest = False, -1.0
    for frame in video.timed_frames(media, info, start):
        damaged = frame.decoded.is_corrupt or (damaged and not frame.decoded.key_frame)
        if frame.time > latest:
            latest = frame.time
            yield Thumbnail(frame.time, frame.rgb(*size, scaler).copy(), frame.displayed, damaged)


def _with_cuts(frames: Iterator[Thumbnail]) -> Iterator[tuple[Thumbnail, bool]]:
    """Each frame, and whether PySceneDetect finds a cut just before it."""
    from scenedetect import AdaptiveDetector, ContentDetector, FrameTimecode

    # One looks for a change well above those around it; its default floor, 15, misses cuts within wide bars. The other
    # takes any large change, as in a montage whose cuts come every few frames.
    relative, absolute = AdaptiveDetector(min_scene_len=0, min_content_val=10), ContentDetector(30, min_scene_len=0)
    cuts: set[int] = set()
    waiting: deque[tuple[int, Thumbnail]] = deque()
    lag, numbers = relative.event_buffer_length, itertools.count()

    def show(frame: Thumbnail) -> int:
        time, bgr = FrameTimecode(next(numbers), 25.0), np.ascontiguousarray(frame.pixels[::2, ::2, ::-1])
        cuts.update(cut.frame_num for detector in (relative, absolute) for cut in detector.process_frame(time, bgr))
        return int(time.frame_num)

    def judged() -> tuple[Thumbnail, bool]:
        number, frame = waiting.popleft()
        is_cut = number in cuts
        cuts.discard(number)
        return frame, is_cut

    for frame in frames:
        for _ in range(0 if waiting else lag + 1):  # the first and last frames need neighbours: repeat them
            show(frame)
        waiting.append((show(frame), frame))
        if len(waiting) > lag:
            yield judged()
    for _ in range(lag if waiting else 0):
        show(waiting[-1][1])
    while waiting:
        yield judged()


def stretches(piece: Piece, min_seconds: float) -> list[Stretch]:
    """Divide a piece into what is kept, and what is dropped as damaged, black, frozen, a fade or too short."""
    times = [frame.time for frame in piece.frames] + [piece.end]
    if piece.frames[0].damaged or quality.is_black(piece.frames[0].pixels):
        return [Stretch(times[0], piece.end, "damaged" if piece.frames[0].damaged else "black")]
    pixels = np.stack([frame.pixels for frame in piece.frames])
    reasons = np.full(len(pixels), "", object)
    for first, stop in _frozen(pixels, times):
        reasons[first:stop] = "frozen"
    levels = pixels[:, ::4, ::4].mean((1, 2, 3))
    step = max(1, round(_FADE_STEP * len(pixels) / max(piece.end - times[0], 1e-3)))
    reasons[: _fade_in(levels, step)] = reasons[len(pixels) - _fade_in(levels[::-1], step) :] = "a fade"

    found, first = [], 0
    for reason, run in itertools.groupby(reasons):
        stop = first + len(list(run))
        start, end = times[first], times[stop]
        if reason or end - start < min_seconds - 1e-3:
            found.append(Stretch(start, end, reason or "too short"))
        else:
            crop, inside = _within_bars(pixels[first:stop], piece.frames[0].displayed)
            found.append(Stretch(start, end, crop=crop, fingerprint=_fingerprint(inside)))
        first = stop
    return found


def _frozen(pixels: np.ndarray, times: list[float]) -> Iterator[tuple[int, int]]:
    """The ranges of frames in which nothing changes but compression noise, for long or throughout."""
    green, first = pixels[..., 1].astype(np.int16), 0
    for index in range(1, len(green) + 1):
        if index == len(green) or (np.abs(green[index] - green[first]) > 12).mean() > 0.0005:
            if times[index] - times[first] >= _FROZEN_SECONDS or (index - first == len(green) > 12):
                yield first, index
            first = index


def _fade_in(levels: np.ndarray, step: int) -> int:
    """How many frames at the start brighten steadily, from under 60% of the level that they reach."""
    count = 0
    while count < len(levels) - 1 and levels[count] < 0.97 * levels[count + 1 : count + 1 + step].max():
        count += 1
    return count if levels[0] < 0.6 * levels[count] else 0


def _within_bars(pixels: np.ndarray, displayed: tuple[int, int]) -> tuple[tuple[int, int, int, int], np.ndarray]:
    """The crop that removes the bars, in the film's pixels and with even sides, and the thumbnails cropped alike."""
    _, height, width, _ = pixels.shape
    bars = quality.find_bars(pixels[:: -(-len(pixels) // 16)])
    top, bottom, left, right = (bar + (bar > 0) for bar in bars)  # the line at a bar's edge is partly bar

    def scaled(before: int, after: int, small: int, full: int) -> tuple[int, int]:
        first = -(-before * full // (2 * small)) * 2
        return first, ((small - after) * full // small - first) // 2 * 2

    (y, tall), (x, wide) = scaled(top, bottom, height, displayed[0]), scaled(left, right, width, displayed[1])
    return (y, x, tall, wide), pixels[:, top : height - bottom, left : width - right]


def _fingerprint(pixels: np.ndarray) -> bytes:
    chosen = pixels[np.linspace(0, len(pixels) - 1, 4).round().astype(int)]
    small = (Image.fromarray(frame).convert("L").resize((16, 16), Image.Resampling.BOX) for frame in chosen)
    return b"".join(frame.tobytes() for frame in small)


class Duplicates:
    """Knows a clip again after re-encoding, scaling or added bars. It holds 1 KB for each clip."""

    def __init__(self, known: Iterable[tuple[str, bytes]] = ()) -> None:
        self._names: list[str] = []
        self._fingerprints = bytearray()
        for name, fingerprint in known:
            self.add(name, fingerprint)

    def add(self, name: str, fingerprint: bytes) -> None:
        """Remember a kept clip."""
        self._names.append(name)
        self._fingerprints += fingerprint

    def find(self, fingerprint: bytes) -> str | None:
        """The clip that looks the same and moves the same. Two takes from a fixed camera only look the same."""
        own = np.frombuffer(fingerprint, np.uint8).reshape(4, -1).astype(np.float32)
        known = np.frombuffer(bytes(self._fingerprints), np.uint8).reshape(-1, *own.shape)
        for index in np.flatnonzero(np.abs(known[:, 1] - own[1]).mean(1) < 8):
            a, b = own - own.mean(0), known[index] - known[index].mean(0)
            if (a * b).sum() > 0.8 * np.linalg.norm(a) * np.linalg.norm(b):
                return self._names[index]
        return None
