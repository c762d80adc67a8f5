"""Writing stretches of a film as mp4 files: cropped, upright, at the film's own size and timing, with their sound."""

import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from reeltune.common import files
from reeltune.common.data.media import audio, frames, video
from reeltune.common.data.rows import Media
from reeltune.tools.footage.shots import Stretch

_SOUND_RATE = 48_000
_TICK = Fraction(1, 90_000)
_BT709, _BT601, _UNTAGGED = 1, 6, (2, 3)  # colour matrices, as ITU-T H.273 numbers them


class Cutter:
    """Cuts clips from one film, in order. It decodes on from one clip to the next, which is faster than seeking."""

    def __init__(self, media: Media, info: video.VideoInfo) -> None:
        self._media, self._info, self._scaler = media, info, VideoReformatter()
        self._has_sound = not audio.probe(media).problem
        self._frames: Iterator[video.Frame] = iter(())
        self._next: video.Frame | None = None

    def write(self, path: Path, stretch: Stretch) -> None:
        """Write one clip. The file appears only when it is whole."""
        pictures = ((frame.time, self._cropped(frame, stretch.crop)) for frame in self._between(stretch))
        first = next(pictures)
        rate = Fraction(self._info.stored_frames / self._info.seconds).limit_denominator(1001)
        with (
            files.atomic(path) as draft,
            av.open(f"file:{draft}", "w", format="mp4", options={"movflags": "faststart"}) as container,
        ):
            stream = container.add_stream("libx264", rate=rate, options={"crf": "17", "preset": "superfast"})
            (stream.height, stream.width), stream.pix_fmt, stream.thread_type = stretch.crop[2:], "yuv420p", "FRAME"
            context: Any = stream.codec_context
            context.time_base, context.colorspace, context.color_range = _TICK, first[1].colorspace, ColorRange.MPEG
            context.color_primaries = context.color_trc = _BT709
            if self._has_sound:
                track = audio.Track(self._info.origin, _SOUND_RATE)
                sound = audio.read(self._media, track, stretch.start, stretch.end - stretch.start)
                audio.write(container, sound, _SOUND_RATE)
            for time, picture in itertools.chain([first], pictures):
                picture.pts, picture.time_base = round((time - stretch.start) / _TICK), _TICK
                container.mux(stream.encode(picture))
            container.mux(stream.encode())

    def _between(self, stretch: Stretch) -> Iterator[video.Frame]:
        if self._next is None or not 0 <= stretch.start - self._next.time < 20:
            self._frames = video.timed_frames(self._media, self._info, stretch.start)
            self._next = next(self._frames, None)
        while self._next and self._next.time < stretch.end:
            if self._next.time >= stretch.start:
                yield self._next
            self._next = next(self._frames, None)

    def _cropped(self, frame: video.Frame, crop: tuple[int, int, int, int]) -> av.VideoFrame:
        """A frame in 8-bit 4:2:0. One that is stored as it is shown keeps its values; others go through RGB."""
        top, left, height, width = crop
        source = frame.decoded
        if not _is_plain(frame):
            rgb = frame.rgb(*frame.displayed, self._scaler)[top : top + height, left : left + width]
            picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), format="rgb24")
            return picture.reformat(format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG)
        picture = av.VideoFrame(width, height, "yuv420p")
        for old, new, scale in zip(source.planes, picture.planes, (1, 2, 2), strict=True):
            y, x = top // scale, left // scale
            _rows(new)[:, : new.width] = _rows(old)[y : y + new.height, x : x + new.width]
        picture.colorspace = source.colorspace
        if source.colorspace in _UNTAGGED:  # players go by the size, which the crop changes
            picture.colorspace = _BT709 if max(frame.displayed) >= 1280 or min(frame.displayed) > 576 else _BT601
        return picture


def _is_plain(frame: video.Frame) -> bool:
    source = frame.decoded
    return (
        (source.format.name, source.height, source.width) == ("yuv420p", *frame.displayed)
        and source.color_range != ColorRange.JPEG
        and not (source.interlaced_frame or any(frames.orientation(source)))
        and not frames.is_wide_gamut(source.color_primaries, source.color_trc)
    )


def _rows(plane: Any) -> np.ndarray:
    return np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)[: plane.height]
