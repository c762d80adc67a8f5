"""Writing stretches of a film as mp4 files: cropped, upright, at the film's own size and timing, with their sound."""

import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from reeltune.common.data.media import audio, containers, frames, video
from reeltune.common.data.rows import Media
from reeltune.tools.footage import tone_mapping
from reeltune.tools.footage.shots import Stretch

_SOUND_RATE = 48_000
# Encoding is most of the work. This takes half of the superfast preset's time, for larger files of the same quality.
_X264 = {"crf": "17", "preset": "ultrafast", "x264-params": "cabac=1:deblock=0,0"}
_TICK = Fraction(1, 90_000)
_TO_YUV: dict[str, Any] = {"format": "yuv420p", "dst_color_range": ColorRange.MPEG, "interpolation": frames.SCALING}
_BT709, _BT601 = 1, 6  # colour matrices, as ITU-T H.273 numbers them


class Cutter:
    """Cuts clips from one film, in order. It decodes on from one clip to the next, which is faster than seeking."""

    def __init__(self, media: Media, info: video.VideoInfo) -> None:
        self._media, self._info, self._scaler = media, info, VideoReformatter()
        self.sound_problem = audio.probe(media).problem
        """Why its clips have no sound, if they have none."""
        self._frames: Iterator[video.Frame] = iter(())
        self._next: video.Frame | None = None

    def write(self, path: Path, stretch: Stretch) -> None:
        """Write one clip. The file appears only when it is whole."""
        pictures = ((frame.time, self._cropped(frame, stretch.crop)) for frame in self._between(stretch))
        first = next(pictures)
        rate = Fraction(self._info.stored_frames / self._info.seconds).limit_denominator(1001)
        with containers.create_mp4(path) as container:
            stream = container.add_stream("libx264", rate=rate, options=dict(_X264))
            (stream.height, stream.width), stream.pix_fmt, stream.thread_type = stretch.crop[2:], "yuv420p", "FRAME"
            context: Any = stream.codec_context
            context.time_base, context.colorspace, context.color_range = _TICK, first[1].colorspace, ColorRange.MPEG
            context.color_primaries = context.color_trc = _BT709
            if not self.sound_problem:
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
        earliest = stretch.start
        while self._next and self._next.time < stretch.end:
            if self._next.time >= earliest:
                yield self._next
                earliest = self._next.time + 2 * _TICK  # some recorders give two frames one time, which mp4 refuses
            self._next = next(self._frames, None)

    def _cropped(self, frame: video.Frame, crop: tuple[int, int, int, int]) -> av.VideoFrame:
        """A frame upright, in 8-bit 4:2:0. Only rare kinds take the data loader's way through RGB, which is slow."""
        top, left, height, width = crop
        source = frame.decoded
        if source.interlaced_frame or source.format.is_rgb or source.format.has_palette or frames.has_alpha(source):
            rgb = frame.rgb(*frame.displayed, self._scaler)[top : top + height, left : left + width]
            picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), format="rgb24")
            return picture.reformat(dst_colorspace=Colorspace.ITU709, **_TO_YUV)
        transpose, mirror, flip = frames.orientation(source)
        if frames.is_wide_gamut(source.color_primaries, source.color_trc):
            source = tone_mapping.to_sdr(source, self._scaler).reformat(dst_colorspace=Colorspace.ITU709, **_TO_YUV)
        picture = av.VideoFrame(width, height, "yuv420p")
        picture.colorspace = source.colorspace
        if source.colorspace in frames.UNTAGGED:  # players go by the size, which the crop changes
            picture.colorspace = _BT709 if frames.is_high_definition(source) else _BT601
        tall, wide = frame.displayed[:: -1 if transpose else 1]
        is_plain = (source.format.name, source.height, source.width) == ("yuv420p", tall, wide)
        if not is_plain or source.color_range == ColorRange.JPEG:
            source = self._scaler.reformat(source, wide, tall, **_TO_YUV)
        for old, new, scale in zip(source.planes, picture.planes, (1, 2, 2), strict=True):
            upright = (_values(old).T if transpose else _values(old))[:: -1 if flip else 1, :: -1 if mirror else 1]
            _values(new)[:] = upright[top // scale :, left // scale :][: new.height, : new.width]
        return picture


def _values(plane: Any) -> np.ndarray:
    return np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)[: plane.height, : plane.width]
