"""Probing and decoding clips with PyAV. A clip is resampled by taking the frame on screen at each instant."""

import itertools
import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from reeltune.common.data.media import frames, pictures
from reeltune.common.data.rows import MAX_PIXELS, Media, Unusable

MAX_ASPECT = 32
MAX_SECONDS = 100 * 3600

# Playlist formats (HLS, DASH, concat) open whatever they name, so only self-contained ones are allowed.
_FORMATS = "mov,matroska,avi,mpeg,mpegts,asf,flv,ogg,mxf"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}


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


@contextmanager
def _open(media: Media) -> Iterator[tuple[Any, Any]]:
    try:
        with (
            media.open() as file,
            av.open(_Nameless(file), "r", options=_OPTIONS, metadata_errors="ignore") as container,
        ):
            streams = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
            if not streams or streams[0].codec_context is None:
                raise Unusable("it has no video stream that can be decoded", "Convert it to H.264 in an mp4 file.")
            pictures.check_frame(streams[0].codec_context.width, streams[0].codec_context.height)
            # The container's options do not reach its decoders, and a stream may change its size on the way.
            streams[0].codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            yield container, streams[0]
    except av.FFmpegError as error:
        reason = f"it is damaged, or not a video or picture ({error.strerror})"
        raise Unusable(reason, "Copy or export it again.") from None


class _Nameless:
    """Hides a file's name, so that FFmpeg goes by its content."""

    def __init__(self, file: Any) -> None:
        self.read, self.tell, self._seek = file.read, file.tell, file.seek

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return int(self._seek(offset, whence))
        except (OSError, ValueError, OverflowError):  # a damaged file can point anywhere
            return -1


def probe(media: Media, fps: float) -> VideoInfo:
    """Measure a video or a picture. `fps` is the rate of a folder of frames, which has none of its own."""
    info = _probe_pictures(media, fps) if pictures.is_picture(media) else _probe_video(media)
    if max(info.height, info.width) > MAX_ASPECT * min(info.height, info.width):
        raise Unusable(f"at {info.width}x{info.height}, one side is over {MAX_ASPECT} times the other", "Crop it.")
    if info.seconds > MAX_SECONDS:
        raise Unusable(f"its timestamps span more than {MAX_SECONDS // 3600} hours", "Cut it, or export it again.")
    return info


def _probe_pictures(media: Media, fps: float) -> VideoInfo:
    info = None
    for count, (start, end, image) in enumerate(pictures.timed_frames(media, fps), 1):
        info = VideoInfo(image.height, image.width, count, end, last=start)
    if info is None:
        raise Unusable("it is a folder without pictures", "Name a video, or a folder of its frames.")
    return info


def _probe_video(media: Media) -> VideoInfo:
    with _open(media) as (container, stream):
        frame, count, first, last, length, remarks = None, 0, math.inf, -math.inf, 0, []
        try:
            for packet in container.demux(stream):
                if frame is None:
                    frame = next(iter(packet.decode()), None)
                time = packet.dts if packet.pts is None or container.format.name == "avi" else packet.pts
                if packet.size and not packet.is_discard and not packet.is_corrupt:
                    count += 1
                    if time is not None:
                        first = min(first, time)
                        if time > last:
                            last, length = time, packet.duration or 0
        except av.FFmpegError:
            if frame is None:
                raise
            remarks.append("damaged part of the way through; the part before is used")
        if frame is None or not count or first > last:
            raise Unusable("it has no frame that can be decoded", "Copy or export it again.")
        frames.check_matrix(frame)
        tick = float(stream.time_base)
        origin = first if frame.pts is None or container.format.name == "avi" else frame.pts
        duration = length or (last - first) / max(count - 1, 1)
        aspect = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1
        height, width = frame.height, max(1, round(frame.width * aspect))
        if frames.orientation(frame)[0]:
            height, width = width, height
        if frame.color_trc in frames.HDR:
            remarks.append("HDR, tone-mapped to SDR")
        if frame.interlaced_frame:
            remarks.append("interlaced; one field of each frame is used")
        shown = (last - origin) * tick
        return VideoInfo(height, width, count, shown + duration * tick, origin * tick, shown, "; ".join(remarks))


def _timed_frames(media: Media, info: VideoInfo, start: float) -> Generator[tuple[float, Any]]:
    """Decoded frames with their times, from one that is shown at or before `start`."""
    for back in (0.0, 15.0, math.inf):  # some containers seek only roughly
        with _open(media) as (container, stream):
            stream.codec_context.thread_count = 2
            stream.thread_type = "AUTO"
            if seek := start > back:
                container.seek(int((info.origin + start - back) / stream.time_base), stream=stream)
            packets = container.demux(stream)
            time, following = None, 0.0
            if counted := container.format.name == "avi":  # it stores no presentation times: count from the keyframe
                key = list(itertools.islice(packets, 1))
                packets = itertools.chain(key, packets)
                following = float((key[0].dts or 0) * stream.time_base) - info.origin if seek and key else 0.0
            for frame in (frame for packet in packets for frame in packet.decode()):
                now = following if counted or frame.time is None else frame.time - info.origin
                if seek and time is None and (now > start + info.tolerance or (frame.time is None and not counted)):
                    break
                time, following = now, now + info.seconds / info.stored_frames
                yield time, frame
            if time is not None or not seek:
                return


def read(media: Media, info: VideoInfo, size: tuple[int, int, int], fps: float, start: int = 0) -> np.ndarray:
    """uint8 [frames, height, width, 3]: what is on screen at (start + k) / fps, scaled to cover and centre-cropped."""
    count, height, width = size
    clip = np.empty((count, height, width, 3), np.uint8)
    timed: Generator[tuple[float, Any]]
    if pictures.is_picture(media):
        timed = ((time, image) for time, _, image in pictures.timed_frames(media, fps))
    else:
        timed = _timed_frames(media, info, start / fps)
    scaler, previous = VideoReformatter(), None
    with closing(timed):
        for k, frame in enumerate(_resample(timed, [(start + k) / fps + info.tolerance for k in range(count)], info)):
            if frame is previous:
                clip[k] = clip[k - 1]
            else:
                decoded = (
                    frame if isinstance(frame, av.VideoFrame) else av.VideoFrame.from_ndarray(pictures.to_rgb(frame))
                )
                clip[k] = frames.to_rgb(decoded, (info.height, info.width), height, width, scaler)
            previous = frame
            if getattr(frame, "is_corrupt", False):  # the decoder has painted over what it could not read
                raise Unusable(f"it is damaged at {(start + k) / fps:.1f} s", "Copy or export it again.")
    return clip


def _resample(timed: Iterable[tuple[float, Any]], instants: list[float], info: VideoInfo) -> Iterator[Any]:
    """The frame that is on screen at each of the instants."""
    done, held, since = 0, None, 0.0
    for time, frame in timed:
        while held is not None and instants[done] < time:
            yield held
            done += 1
            if done == len(instants):
                return
        held, since = frame, time
        if since >= info.last - info.tolerance:
            break
    if held is None or since < min(info.last, instants[-1]) - 2.5 * info.seconds / info.stored_frames:
        raise Unusable(f"it cannot be decoded beyond {since:.1f} s", "Copy or export it again.")
    yield from [held] * (len(instants) - done)
