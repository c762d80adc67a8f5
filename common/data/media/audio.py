"""Sound in and out with PyAV: probing a clip's track or a sidecar, reading a window of it, and writing it to an mp4.

Samples are placed by their timestamps, on the same clock as the frames. So a track that starts late, has gaps or is
cut by an edit list stays in sync.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import av
import numpy as np

from reeltune.common.data.media import containers, pictures
from reeltune.common.data.rows import AUDIO, Media, MediaInfo

_SILENCE = 1e-3  # a track whose peak is below this, -60 dB, is silent
_JITTER = 0.01  # seconds: containers round timestamps, so a frame this far off still follows the one before
_LEAD_IN = 0.5  # seconds decoded around a window, for the decoder and the resampler to settle
_SHORTFALL = 0.25  # seconds by which a track may be shorter than its clip without a note in the report


class AudioInfo(NamedTuple):
    """A track's timing, measured from its packets."""

    origin: float = 0.0
    """The first sample's timestamp."""
    seconds: float = 0.0
    problem: str = ""
    """Why there is no sound to train on, if there is none."""
    stamp: str = ""
    """The file's `hashing.stamp` when it was measured."""


class Track(NamedTuple):
    """How to read a clip's sound."""

    origin: float
    """The timestamp in the track that goes with the clip's first frame."""
    rate: int
    """The model's samples a second."""
    stamp: str = ""


def probe(media: Media) -> AudioInfo:
    """Measure the sound of a clip or a sidecar."""
    if pictures.is_picture(media):
        return AudioInfo(problem="it is a picture")
    with containers.open_audio(media) as (container, stream):
        if stream is None:
            return AudioInfo(problem="it has no audio track")
        frames = (frame for frame in container.decode(stream) if frame.time is not None)
        origin = None
        while chunk := list(itertools.islice(frames, 64)):
            origin = chunk[0].time if origin is None else origin
            if any(np.abs(part).max() > _SILENCE for _, part in _convert(chunk, chunk[0].rate)):
                break
        else:
            return AudioInfo(problem="its audio track is silent")
    with containers.open_audio(media) as (container, stream):
        end = -np.inf
        for packet in container.demux(stream):
            if packet.pts is not None:
                if (time := float(packet.pts * stream.time_base)) < end - 1:
                    return AudioInfo(problem="the timestamps of its sound restart")
                end = time + float((packet.duration or 0) * stream.time_base)
    return AudioInfo(origin, end - origin)


def for_clip(media: Mapping[str, MediaInfo], frames: int, rate: int) -> tuple[dict[str, MediaInfo], list[str]]:
    """The sound that goes with windows of `frames` frames, as zero or one media column, and the report's notes."""
    clip, file = media["video"], media[AUDIO]
    embedded = file.digest == clip.digest
    if frames == 1:
        return {}, ["no audio loss: it is a still"]
    if file.info.problem:
        return {}, [f"no audio loss: {file.info.problem if embedded else 'its audio file has no usable sound'}"]
    origin = clip.info.origin if embedded else file.info.origin  # a sidecar starts with the first frame
    overlap = min(origin + clip.info.seconds, file.info.origin + file.info.seconds) - max(origin, file.info.origin)
    if overlap <= 0:
        return {}, ["no audio loss: its sound lies outside its frames"]
    short = overlap < clip.info.seconds - _SHORTFALL
    notes = [f"its sound covers {overlap:.1f} of its {clip.info.seconds:.1f} s; the rest is silence"] if short else []
    return {AUDIO: file._replace(info=Track(origin, rate, file.info.stamp))}, notes


def read(media: Media, track: Track, start: float, seconds: float) -> np.ndarray:
    """fp32 stereo [2, samples]: what is heard from `start` seconds after the first frame. Gaps are silent."""
    begin = track.origin + start
    waveform = np.zeros((2, round(seconds * track.rate)), np.float32)
    frames = _frames_between(media, begin - _LEAD_IN, begin + seconds + _LEAD_IN, seek=start > 2 * _LEAD_IN)
    for time, part in _convert(frames, track.rate):
        at = round((time - begin) * track.rate)
        first, stop = max(at, 0), min(at + part.shape[1], waveform.shape[1])
        if first < stop:
            waveform[:, first:stop] = part[:, first - at : stop - at]
    return np.clip(waveform, -1, 1)  # a surround track's channels add up


def write(container: Any, waveform: np.ndarray, rate: int) -> None:
    """Add fp32 [channels, samples] to an mp4 file as AAC. Its video stream must be set up by now."""
    layout = "mono" if len(waveform) == 1 else "stereo"
    stream = container.add_stream("aac", rate=rate, layout=layout)
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(waveform, np.float32), format="fltp", layout=layout)
    frame.rate, frame.pts = rate, 0
    container.mux([*stream.encode(frame), *stream.encode()])


def _frames_between(media: Media, begin: float, end: float, seek: bool) -> Iterator[av.AudioFrame]:
    """The decoded frames that overlap these timestamps."""
    with containers.open_audio(media) as (container, stream):
        if seek:
            container.seek(int(begin / stream.time_base), stream=stream)
        frames = (frame for frame in container.decode(stream) if frame.time is not None)
        first = next(frames, None)
        if first is not None and not (seek and first.time > begin + _LEAD_IN / 2):
            for frame in itertools.takewhile(lambda frame: frame.time < end, itertools.chain([first], frames)):
                if frame.time + frame.samples / frame.rate > begin:
                    yield frame
            return
    if seek:  # some containers seek only roughly
        yield from _frames_between(media, begin, end, seek=False)


def _convert(frames: Iterable[av.AudioFrame], rate: int) -> Iterator[tuple[float, np.ndarray]]:
    """Runs of fp32 mono or stereo [channels, samples] at `rate`, each with its timestamp."""
    for run in _runs(frames):
        # Mono stays mono, to be copied to both sides. FFmpeg would lower it by 3 dB.
        resampler = av.AudioResampler("fltp", "mono" if run[0].layout.nb_channels == 1 else "stereo", rate)
        time = run[0].time
        if parts := [part.to_ndarray() for frame in (*run, None) for part in resampler.resample(frame)]:
            yield time, np.concatenate(parts, 1)


def _runs(frames: Iterable[Any]) -> Iterator[list[Any]]:
    """Split frames where their timestamps jump or their format changes."""
    run: list[Any] = []
    kind, expected = None, 0.0
    for frame in frames:
        own_kind = frame.format.name, frame.layout.name, frame.rate
        if run and (own_kind != kind or abs(frame.time - expected) > _JITTER):
            yield run
            run = []
        kind, expected = own_kind, (expected if run else frame.time) + frame.samples / frame.rate
        run.append(frame)
    if run:
        yield run
