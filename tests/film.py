"""Small films whose every frame says which shot it is from."""

import av
import numpy as np
from PIL import Image

FPS, HEIGHT, WIDTH, RATE = 12, 72, 128, 44_100
COLOURS = [(200, 60, 60), (60, 200, 60), (60, 60, 200), (200, 200, 60), (60, 200, 200), (200, 60, 200)]


def shot(index, count, height=HEIGHT, width=WIDTH):
    """A slow pan over blotches of the shot's own colour, centred between bars."""
    blotches = np.random.default_rng(index).integers(130, 256, (6, 24), np.uint8)
    ground = np.asarray(Image.fromarray(blotches).resize((width + count, height), Image.Resampling.BILINEAR)) / 255
    frames = np.zeros((count, HEIGHT, WIDTH, 3), np.uint8)
    top, left = (HEIGHT - height) // 2, (WIDTH - width) // 2
    for time in range(count):
        frames[time, top : top + height, left : left + width] = ground[:, time : time + width, None] * COLOURS[index]
    return frames


def write(path, frames, click_at=None, pix_fmt="yuv420p"):
    path.parent.mkdir(exist_ok=True)
    with av.open(path, "w") as file:
        stream = file.add_stream(
            "libx264", rate=FPS, width=WIDTH, height=HEIGHT, pix_fmt=pix_fmt, options={"crf": "14"}
        )
        if click_at is not None:
            track, sound = (
                file.add_stream("aac", rate=RATE, layout="mono"),
                np.zeros((1, len(frames) * RATE // FPS), "f"),
            )
            sound[0, round(click_at * RATE) :][:200] = 0.9 * np.sin(np.arange(200) / 4)
            frame = av.AudioFrame.from_ndarray(sound, format="fltp", layout="mono")
            frame.rate, frame.pts = RATE, 0
            file.mux([*track.encode(frame), *track.encode()])
        for pixels in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        file.mux(stream.encode())
    return path
