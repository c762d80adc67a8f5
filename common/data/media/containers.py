"""Opening media containers with PyAV: the stream that a player would pick, and its packets on one timeline."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av

from reeltune.common import files
from reeltune.common.data.media import pictures
from reeltune.common.data.rows import MAX_PIXELS, Media, Unusable

# Playlist formats (HLS, DASH, concat) open whatever they name, so only self-contained ones are allowed.
_VIDEO_FORMATS = "mov,matroska,avi,mpeg,mpegts,asf,flv,ogg,mxf"
_AUDIO_FORMATS = f"{_VIDEO_FORMATS},wav,w64,flac,mp3,aac,aiff,caf"
_OPTIONS = {"protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own leave out WebM's alpha
_JUMP = 10  # seconds: in a broadcast format, a longer gap is a new clock and not a pause
# How a file begins, in the formats of which FFmpeg may read only the first when several are joined byte by byte.
_HEADERS = {
    "flv": rb"FLV\x01.\0\0\0\x09",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "mxf": rb"\x06\x0e\x2b\x34\x02\x05\x01\x01\x0d\x01\x02\x01\x01\x02",
    "mov": rb"\0\0\0.ftyp",
}
_TRAILER = 2**25  # bytes after the last frame, such as sound and an index, in which a second file is looked for


@contextmanager
def open_video(media: Media) -> Iterator[tuple[Any, Any]]:
    """The container and its main video stream: the default one, or else the largest.

    A track of one frame is a thumbnail, although a muxer flags it as the default if it comes first.
    """
    with _open(media, _VIDEO_FORMATS, "a video or picture") as container:
        streams = [stream for stream in video_streams(container) if stream.codec_context is not None]
        if not streams:
            raise Unusable("it has no video stream that can be decoded", "Convert it to H.264 in an mp4 file.")
        stream = max(streams, key=lambda s: (s.frames != 1, _is_default(s), s.width * s.height))
        pictures.check_frame(stream.width, stream.height)
        yield container, stream


@contextmanager
def open_audio(media: Media) -> Iterator[tuple[Any, Any]]:
    """The container and its main audio stream: the default one, or else the first, or None."""
    with _open(media, _AUDIO_FORMATS, "a sound file") as container:
        streams = [stream for stream in container.streams.audio if stream.codec_context is not None]
        yield container, max(streams, key=_is_default, default=None)


@contextmanager
def create_mp4(path: Path) -> Iterator[Any]:
    """A container to write to. The file appears only when it is whole, and browsers can play it as it loads."""
    # Without `file:`, FFmpeg would take a folder such as `exp:1` for a protocol.
    with (
        files.atomic(path) as draft,
        av.open(f"file:{draft}", "w", format="mp4", options={"movflags": "faststart"}) as container,
    ):
        yield container


@contextmanager
def _open(media: Media, formats: str, kind: str) -> Iterator[Any]:
    """A container in one of `formats`. FFmpeg's errors, also those of reading it, become `Unusable`."""
    options = _OPTIONS | {"format_whitelist": formats}
    try:
        with (
            media.open() as file,
            av.open(_UnnamedFile(file), "r", options=options, metadata_errors="ignore") as container,
        ):
            yield container
    except av.FFmpegError as error:
        raise Unusable(f"it is damaged, or not {kind} ({error.strerror})", "Copy or export it again.") from None


def _is_default(stream: Any) -> bool:
    return bool(stream.disposition & av.stream.Disposition.default)


def video_streams(container: Any) -> list[Any]:
    """The video streams, without cover art."""
    return [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]


def open_decoder(stream: Any) -> Any:
    """The codec context that decodes a stream's packets."""
    decoder = stream.codec_context
    if decoder.name in _ALPHA_DECODERS and any(
        k.lower() == "alpha_mode" and v == "1" for k, v in stream.metadata.items()
    ):
        own, decoder = decoder, av.CodecContext.create(_ALPHA_DECODERS[decoder.name], "r")
        for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
            setattr(decoder, tag, getattr(own, tag))
    # The container's options do not reach its decoders, and a stream may change its size on the way.
    decoder.options = {"max_pixels": str(MAX_PIXELS)}
    return decoder


def is_broadcast(container: Any) -> bool:
    """Whether it is MPEG-TS or the like, whose clock may jump and which can be read from any byte."""
    return bool(container.format.flags & av.format.Flags.ts_discont.value)


def has_second_file(media: Media, container: Any, position: int) -> bool:
    """Whether another file of the container's format begins after `position`, that of its last frame."""
    if not (header := _HEADERS.get(container.format.name.partition(",")[0])):
        return False
    with media.open() as file:
        file.seek(position)
        return re.search(header, file.read(_TRAILER), re.DOTALL) is not None


def packets(container: Any, stream: Any, offset: int = 0) -> Iterator[tuple[Any, int]]:
    """Each packet, and the offset that was added to its timestamps so that they go on where they would restart."""
    if container.format.name == "avi":  # it only numbers its packets
        yield from ((packet, 0) for packet in container.demux(stream))
        return
    jump = _JUMP / stream.time_base if is_broadcast(container) else float("inf")
    usual = round(1 / (stream.guessed_rate or 25) / stream.time_base)
    latest, length = None, 0
    for packet in container.demux(stream):
        if packet.pts is not None and not packet.is_discard:
            ahead = 0 if latest is None else packet.pts + offset - latest
            if abs(ahead) > jump or (packet.is_keyframe and ahead < 0):  # a keyframe is shown after all before it
                offset += length - ahead
            if latest is None or packet.pts + offset > latest:
                latest, length = packet.pts + offset, packet.duration or usual
        if offset:
            packet.pts, packet.dts = (None if time is None else time + offset for time in (packet.pts, packet.dts))
        yield packet, offset


class _UnnamedFile:
    """Hides a file's name, so that FFmpeg goes by its content."""

    def __init__(self, file: Any) -> None:
        self.read, self.tell, self._seek = file.read, file.tell, file.seek

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return int(self._seek(offset, whence))
        except (OSError, ValueError, OverflowError):  # a damaged file can point anywhere
            return -1
