"""A cheap encoder that counts its calls, and writers of clips that do not go through the product."""

import json
import zlib
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch
import torch.nn.functional as F

from reeltune.common import data
from reeltune.common.distributed.world import World
from reeltune.common.models.spec import Spec

CPU = torch.device("cpu")


class Encoder:
    """Latents are block means of the pixels, so a test can tell from them which frames went in."""

    text_identity, video_identity = "text", "video"

    def __init__(self, required=(), optional=(), **spec):
        self.required_media, self.optional_media = required, optional
        defaults = {"needs_image": False, "fps": 16, "height": 32, "width": 32, "frames": 9}
        self.spec = Spec(
            **defaults | spec, family="wan", folder=Path(), hub_id=None, config={}, transformers={}, identity="",
            latent_channels=3, spatial_scale=8, size_multiple=16, temporal_scale=4, shift=1.0, sample_steps=2,
            guidance=1.0, defaults={},
        )  # fmt: skip
        self.captions, self.clips, self.loads, self.loaded = [], [], [], 0

    @contextmanager
    def _holding(self, name, encode):
        self.loads.append(name)
        self.loaded += 1
        try:
            yield encode
        finally:
            self.loaded -= 1

    def text(self, device):
        def encode(captions):
            self.captions += captions
            return [{"text": embed(caption)} for caption in captions]

        return self._holding("text", encode)

    def video(self, device):
        return self._holding("video", self.encode)

    def encode(self, media):
        self.clips.append(media)
        names = {"video": "latents"}
        return {names.get(name, name): pool(pixels) for name, pixels in media.items() if name != "frames"}

    def normalise(self, latents):
        return (latents - 1) / 2


def embed(caption):
    return torch.tensor([[zlib.crc32(word.encode()) % 997 + 1.0] * 2 for word in [*caption.split(), "</s>"]])


def pool(pixels):
    return F.avg_pool2d(torch.as_tensor(pixels)[::4].permute(3, 0, 1, 2).float(), 8)


def prepare(tmp_path, source, encoder=None, world=None, prompts_only_ok=False, columns=(), dataset=None, **flags):
    sources = tuple(map(str, source if isinstance(source, list) else [source]))
    cfg = data.DataConfig(data=sources, **{"cache": tmp_path / "cache", "output": tmp_path / "run"} | flags)
    encoder, world = encoder or Encoder(), world or World.single(CPU)
    return data.prepare(cfg, encoder, world, prompts_only_ok=prompts_only_ok, columns=columns, dataset=dataset)


def report(tmp_path):
    """The report's entries by file name."""
    entries = json.loads((tmp_path / "run/data_report.json").read_text())["files"]
    return {Path(entry["file"]).name: entry for entry in entries}


def grey(first, frames=9, height=32, width=32, step=2):
    """Flat frames whose level counts up, which names each frame."""
    levels = (first + step * np.arange(frames)).astype(np.uint8)
    return np.broadcast_to(levels[:, None, None, None], (frames, height, width, 3))


def write(path, frames, fps=16, codec="libx264rgb", pix_fmt="rgb24", times=None, options=None, setup=None):
    """Lossless unless told otherwise. `frames` are RGB arrays or VideoFrames; `times` are in milliseconds."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    frames = [av.VideoFrame.from_ndarray(f.copy(), format="rgb24") if isinstance(f, np.ndarray) else f for f in frames]
    with av.open(str(path), "w") as container:
        options = {"crf": "0", "preset": "ultrafast"} if options is None else options
        stream = container.add_stream(codec, rate=fps, options=options)
        stream.width, stream.height, stream.pix_fmt = frames[0].width, frames[0].height, pix_fmt
        stream.codec_context.thread_count = 1
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if setup:
            setup(stream)
        for number, frame in enumerate(frames):
            frame.pts, frame.time_base = (times[number], Fraction(1, 1000)) if times else (number, 1 / Fraction(fps))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def clip(folder, name, caption, first=0, **shape):
    path = write(folder / name, grey(first, **shape))
    if caption is not None:
        path.with_suffix(".txt").write_text(caption, encoding="utf-8")
    return path
