"""Probing and decoding clips. A clip is resampled by taking the frame on screen at each instant."""

import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from reeltune.common.data.media import containers, frames, hashing, pictures
from reeltune.common.data.rows import Media, Unusable, is_folder

MAX_ASPECT = 32
MAX_SECONDS = 100 * 3600

_SEEK_POINT_EVERY = 10  # seconds
_HDR = "HDR, tone-mapped to SDR"
_SHAPE_CHANGES = "its frames change shape on the way; each is cropped to fit"


class VideoInfo(NamedTuple):
    """A clip's size and timing, measured from its frames and packets, since headers are often wrong."""

    height: int
    width: int
    """As displayed: after rotation and pixel aspect."""
    stored_frames: int
    seconds: float
    origin: float = 0.0
    """The first frame's timestamp."""
    last: float = 0.0
    """When the last frame appears, from the first."""
    remarks: str = ""
    """What the report says about how it is decoded."""
    revision: int = 0
    """1 for the kinds of file that a release decoded wrongly. It is part of the cache key, so they are encoded anew."""
    delay: float = 0.0
    """How long the decoder holds a frame back to reorder it, in AVI, which stores only the times of decoding."""
    seek_points: Sequence[Sequence[Any]] | None = None
    """Where timestamps restart, and so cannot be sought: the time, byte position and timestamp offset of keyframes."""
    stamp: str = ""
    """The file's `hashing.stamp` when it was measured."""

    @property
    def tolerance(self) -> float:
        """The tolerance of timestamps, in seconds: containers round them, so a frame this late still counts."""
        return min(0.011, 0.3 * self.seconds / self.stored_frames)

    def frames_at(self, fps: float) -> int:
        """Its length in frames when resampled to `fps`."""
        return 1 if self.stored_frames == 1 else max(1, math.ceil((self.seconds - self.tolerance) * fps))

    def changes(self, height: int, width: int, fps: float, hint: str = "") -> list[str]:
        """The report's notes on what decoding at this size and rate changes. `hint` follows a heavy crop."""
        notes = [self.remarks] if self.remarks else []
        if (self.height, self.width) != (height, width):
            scale = max(height / self.height, width / self.width)
            lost = 1 - height * width / (self.height * self.width * scale**2)
            verb = "enlarged" if scale > 1 else "scaled" if scale < 1 else "cut"
            crop = f", cropping {lost:.0%}{hint if lost > 0.1 else ''}" if lost >= 0.005 else ""
            notes.append(f"{verb} from {self.height}x{self.width} to {height}x{width}{crop}")
        if 1 < self.stored_frames != self.frames_at(fps):
            notes.append(f"resampled from {self.stored_frames / self.seconds:.4g} to {fps} fps, at the same speed")
        return notes


class Frame(NamedTuple):
    """A decoded frame, and when and at what size a player shows it."""

    time: float
    """Seconds from the first frame."""
    decoded: av.VideoFrame
    displayed: tuple[int, int]

    def rgb(self, height: int, width: int, scaler: VideoReformatter, background: int = 255) -> np.ndarray:
        """uint8 [height, width, 3], scaled to cover and centre-cropped. Use one `scaler` for all frames of a clip."""
        return frames.to_rgb(self.decoded, self.displayed, height, width, scaler, background)


def probe(media: Media, fps: float) -> VideoInfo:
    """Measure a video or a picture. `fps` is the rate of a folder of frames, which has none of its own."""
    stamp = hashing.stamp(media)
    info = _probe_pictures(media, fps) if pictures.is_picture(media) else _probe_video(media)
    if max(info.height, info.width) > MAX_ASPECT * min(info.height, info.width):
        raise Unusable(f"at {info.width}x{info.height}, one side is over {MAX_ASPECT} times the other", "Crop it.")
    if info.seconds > MAX_SECONDS:
        raise Unusable(f"its timestamps span more than {MAX_SECONDS // 3600} hours", "Cut it, or export it again.")
    return info._replace(stamp=stamp)


def _probe_pictures(media: Media, fps: float) -> VideoInfo:
    info, hdr, reshaped, revised = None, False, False, False
    for count, (start, end, picture) in enumerate(pictures.timed_frames(media, fps, min_size=(64, 64)), 1):
        reshaped |= info is not None and _is_other_shape(picture.displayed, (info.height, info.width))
        hdr |= picture.wide_gamut is not None and picture.wide_gamut[1] in frames.HDR
        revised |= reshaped or picture.rescaled or picture.wide_gamut is not None
        info = VideoInfo(*picture.displayed, count, end, last=start, revision=int(revised))
    if info is None:
        raise Unusable("it is a folder without pictures", "Name a video, or a folder of its frames.")
    return info._replace(remarks="; ".join([_HDR] * hdr + [_SHAPE_CHANGES] * reshaped))


def _probe_video(media: Media) -> VideoInfo:
    with containers.open_video(media) as (container, stream):
        decoder, tick, is_avi = containers.open_decoder(stream), float(stream.time_base), container.format.name == "avi"
        display_size = _DisplaySize(stream, decoder)
        frame: Any = None
        displayed, keyframe, remarks = (0, 0), None, []
        count, corrupt, first, last, length, restarted = 0, 0, math.inf, -math.inf, 0, False
        keyframes: list[tuple[int, int, int]] = []
        position = None  # of the last frame, in bytes
        try:
            for packet, offset in containers.packets(container, stream):
                time = packet.dts if packet.pts is None or is_avi else packet.pts
                if frame is None and (decoded := decoder.decode(packet)):
                    frame, displayed = decoded[0], display_size.of(decoded[0])
                elif count and packet.is_keyframe:
                    keyframe = packet
                corrupt += packet.is_corrupt
                if packet.size and not packet.is_discard and not packet.is_corrupt:
                    count, corrupt = count + corrupt + 1, 0  # MPEG-TS marks the last packet of a joined part corrupt
                    restarted |= offset != 0
                    if time is not None:
                        first = min(first, time)
                        if time > last:
                            last, length, position = time, packet.duration or 0, packet.pos
                        due = not keyframes or (time - keyframes[-1][0]) * tick >= _SEEK_POINT_EVERY
                        if due and packet.is_keyframe and packet.pos is not None:
                            keyframes.append((time, packet.pos, offset))
        except av.FFmpegError:
            if frame is None:
                raise
            remarks.append("damaged part of the way through; the part before is used")
        if frame is None or not count or first > last:
            raise Unusable("it has no frame that can be decoded", "Copy or export it again.")
        frames.check_matrix(frame)
        if position and containers.has_second_file(media, container, position):
            if "mp4" not in container.format.name:  # in mp4 it may be a phone's depth track
                raise Unusable("it is several files joined byte by byte", "Use the parts, or join them in an editor.")
            remarks.append("a second mp4 file follows the first; only the first is used")
        origin = first if frame.pts is None or is_avi else frame.pts
        duration = length or (last - first) / max(count - 1, 1)
        delay = (frame.dts - first) * tick if is_avi and frame.dts is not None else 0.0
        dropped_frames = is_avi and last - first >= count * duration > 0
        streams, alpha = containers.video_streams(container), frames.has_alpha(frame)
        reshaped = keyframe is not None and _is_other_shape(display_size.of_keyframe(keyframe) or displayed, displayed)
        found = {
            _HDR: frame.color_trc in frames.HDR,
            "interlaced; one field of each frame is used": frame.interlaced_frame,
            "it has an alpha channel; what is transparent becomes white": alpha,
            f"of its {len(streams)} video tracks, number {streams.index(stream) + 1} is used": len(streams) > 1,
            "its timestamps restart or jump; the parts are joined end to end": restarted,
            _SHAPE_CHANGES: reshaped,
        }
        remarks += [remark for remark, applies in found.items() if applies]
        revised = any((delay, dropped_frames, alpha, restarted, reshaped, stream is not streams[0]))
        points = [((time - origin) * tick, *place) for time, *place in keyframes[1:]]
        seek_points = None if not restarted else points if containers.is_broadcast(container) else []
        shown = (last - origin) * tick
        info = VideoInfo(*displayed, count, shown + duration * tick, origin * tick, shown, "; ".join(remarks))
        return info._replace(revision=int(revised), delay=delay, seek_points=seek_points)


class _DisplaySize:
    """The displayed size of a stream's frames. The container's pixel aspect holds until the codec names another."""

    def __init__(self, stream: Any, decoder: Any) -> None:
        self._decoder, self._first = decoder, stream.codec_context.sample_aspect_ratio or 1
        self._aspect = stream.sample_aspect_ratio or self._first

    def of(self, frame: av.VideoFrame) -> tuple[int, int]:
        """The height and width of the frame that was decoded last."""
        own = self._decoder.sample_aspect_ratio or 1
        height, width = frame.height, max(1, round(frame.width * (self._aspect if own == self._first else own)))
        return (width, height) if frames.orientation(frame)[0] else (height, width)

    def of_keyframe(self, packet: Any) -> tuple[int, int] | None:
        """The same for a keyframe from anywhere in the stream, if it decodes by itself."""
        with suppress(av.FFmpegError):
            self._decoder.flush_buffers()
            for frame in [*self._decoder.decode(packet), *self._decoder.decode(None)]:
                return self.of(frame)
        return None


def _is_other_shape(one: tuple[int, int], other: tuple[int, int]) -> bool:
    return abs(math.log(one[0] * other[1] / (one[1] * other[0]))) > 0.01


def timed_frames(media: Media, info: VideoInfo, start: float = 0.0) -> Generator[Frame]:
    """Every frame in the order shown, from one that is on screen at or before `start` seconds."""
    if pictures.is_picture(media):
        for time, end, picture in pictures.timed_frames(media, info.stored_frames / info.seconds):
            if end > start:
                yield Frame(time, picture.to_frame(), picture.displayed)
        return
    for back in (0.0, 2.0, 15.0):  # some containers seek only roughly
        if start > back:
            with closing(_decode(media, info, start - back)) as decoded:
                if (first := next(decoded, None)) and first.time <= start + info.tolerance:
                    yield from itertools.chain([first], decoded)
                    return
    yield from _decode(media, info, 0.0)


def _decode(media: Media, info: VideoInfo, seek: float) -> Generator[Frame]:
    """Decode from about `seek` seconds on. Yields nothing if the first frame after a seek has no time."""
    with containers.open_video(media) as (container, stream):
        decoder, is_avi = containers.open_decoder(stream), container.format.name == "avi"
        decoder.thread_count, decoder.thread_type = 2, "AUTO"
        display_size, offset = _DisplaySize(stream, decoder), 0
        if info.seek_points is None:
            if seek:
                container.seek(int((info.origin + seek) / stream.time_base), stream=stream)
        elif before := [point for point in info.seek_points if point[0] <= seek]:
            _, position, offset = before[-1]
            container.seek(position, unsupported_byte_offset=True)
        following = None if seek else 0.0
        for packet, _ in containers.packets(container, stream, offset):
            for frame in decoder.decode(packet):
                # In AVI a frame is shown when it leaves the decoder: its dts is that of the packet that pushed it out.
                ticks = frame.dts if is_avi else frame.pts
                time = following if ticks is None else float(ticks * stream.time_base) - info.origin - info.delay
                if time is None:
                    return
                following = time + info.seconds / info.stored_frames
                yield Frame(time, frame, display_size.of(frame))


def read(
    media: Media, info: VideoInfo, size: tuple[int, int, int], fps: float, start: float = 0, background: int = 255
) -> np.ndarray:
    """uint8 [frames, height, width, 3]: what is on screen at (start + k) / fps, scaled to cover and centre-cropped.

    `background` is the grey level behind what is transparent.
    """
    count, height, width = size
    clip = np.empty((count, height, width, 3), np.uint8)
    instants = [(start + k) / fps + info.tolerance for k in range(count)]
    shown: Iterator[Frame | pictures.Picture]
    if is_folder(media):
        numbers = [int(instant * info.stored_frames / info.seconds) for instant in instants]
        shown = pictures.folder_frames(media, info.stamp, numbers, (height, width))
    elif pictures.is_picture(media):
        shown = pictures.animation_frames(media, info.stamp, instants, (height, width))
    else:
        shown = _resample(timed_frames(media, info, start / fps), instants, info)
    scaler, previous = VideoReformatter(), None
    for k, frame in enumerate[Frame | pictures.Picture](shown):
        if frame is previous:
            clip[k] = clip[k - 1]
        elif isinstance(frame, pictures.Picture):
            clip[k] = frames.to_rgb(frame.to_frame(background), frame.displayed, height, width, scaler)
        elif frame.decoded.is_corrupt:  # the decoder has painted over what it could not read
            raise Unusable(f"it is damaged at {(start + k) / fps:.1f} s", "Copy or export it again.")
        else:
            clip[k] = frame.rgb(height, width, scaler, background)
        previous = frame
    return clip


def _resample(timed: Generator[Frame], instants: list[float], info: VideoInfo) -> Iterator[Frame]:
    """The frame that is on screen at each of the instants."""
    done, held = 0, None
    with closing(timed):
        for frame in timed:
            while held is not None and instants[done] < frame.time:
                yield held
                done += 1
                if done == len(instants):
                    return
            held = frame
            if held.time >= info.last - info.tolerance:
                break
    since = held.time if held else 0.0
    if held is None or since < min(info.last, instants[-1]) - 2.5 * info.seconds / info.stored_frames:
        raise Unusable(f"it cannot be decoded beyond {since:.1f} s", "Copy or export it again.")
    yield from [held] * (len(instants) - done)
