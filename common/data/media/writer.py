"""Writing frames to an mp4 file, at once or as they are generated."""

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from queue import SimpleQueue
from threading import Semaphore
from typing import Any

import av
import numpy as np
import torch
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from torch import Tensor

from reeltune.common.data.media import audio, containers
from reeltune.common.data.media.frames import SCALING
from reeltune.common.errors import UserError
from reeltune.common.models.sound import VideoWithSound

MAX_SIDE = 16384  # x264's limit


def check_video_size(height: int, width: int) -> None:
    """Refuse a size that `write_video` cannot write. Call it before sampling."""
    if max(height, width) > MAX_SIDE:
        raise UserError(
            f"A video {height} high and {width} wide cannot be saved: H.264 takes at most {MAX_SIDE} pixels a side. "
            "Use a smaller height or width."
        )


def write_video(path: Path, frames: Any, fps: float, quick: bool = False) -> None:
    """Write an H.264 file that browsers play.

    `frames` is uint8 [frames, height, width, 3], a tensor or an array; or an iterator of such chunks, which are
    encoded as they come; or a `VideoWithSound`. `quick` searches less and works on several frames at once, to keep up
    with a GPU.
    """
    frames, sound, rate = frames if isinstance(frames, VideoWithSound) else (frames, None, 0)
    chunks = frames if isinstance(frames, Iterator) else [frames]
    pixels = (picture for chunk in chunks for picture in np.asarray(chunk.cpu() if hasattr(chunk, "cpu") else chunk))
    first = next(pixels)
    check_video_size(*first.shape[:2])
    with containers.create_mp4(Path(path)) as container:
        options = {"crf": "16", "preset": "veryfast" if quick else "medium"}
        options["x264-params"] = "mbtree=0"  # with it, equal frames now and then give different files
        stream = container.add_stream("libx264", rate=Fraction(fps).limit_denominator(1001), options=options)
        if quick:
            stream.thread_type = "FRAME"
        stream.height, stream.width = first.shape[:2]
        stream.pix_fmt = "yuv444p" if stream.height % 2 or stream.width % 2 else "yuv420p"
        context = stream.codec_context
        context.colorspace = context.color_primaries = context.color_trc = 1  # BT.709
        context.color_range = ColorRange.MPEG
        if sound is not None:
            audio.write(container, sound.cpu().numpy(), rate)
        scaler = VideoReformatter()
        for picture in itertools.chain([first], pixels):
            frame = scaler.reformat(
                av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24"),
                format=stream.pix_fmt,
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                interpolation=SCALING,
                threads=1,
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_stream(path: Path, chunks: Iterable[Tensor], fps: float) -> None:
    """Write uint8 [frames, height, width, 3] chunks as they come. A thread encodes them, so the GPU never waits."""
    waiting: SimpleQueue[tuple[Tensor, torch.cuda.Event | None] | Exception | None] = SimpleQueue()
    free_slots = Semaphore(2)

    def arrivals() -> Iterator[Tensor]:
        while (item := waiting.get()) is not None:
            free_slots.release()
            if isinstance(item, Exception):
                raise item
            if item[1] is not None:
                item[1].synchronize()
            yield item[0]

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write_video, path, arrivals(), fps, quick=True)
        try:
            writer.add_done_callback(lambda _: free_slots.release())
            for chunk in chunks:
                free_slots.acquire()
                if writer.done():
                    break
                on_host = chunk.to("cpu", non_blocking=True)
                waiting.put((on_host, torch.cuda.current_stream().record_event() if chunk.is_cuda else None))
        except Exception as error:
            waiting.put(error)  # the path stays as it was, whereas Ctrl-C keeps the frames so far
            raise
        finally:
            waiting.put(None)
        writer.result()
