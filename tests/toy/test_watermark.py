"""The measure of the masked-loss quality row tells a watermark from a shape that passes through its corner."""

import torch

from benchmarks.quality_controls import WATERMARK, WATERMARK_COLOUR, has_watermark
from reeltune.common import rng
from toy import clips


def test_only_clips_with_the_watermark_are_said_to_have_it():
    prompts = clips.prompts(96, clips.SHAPES)
    videos = clips.render(clips.stage(prompts, clips.FRAMES, clips.SIZE, rng.generator("watermark")))
    assert not any(map(has_watermark, videos))
    videos[:, :, WATERMARK, WATERMARK] = torch.tensor(WATERMARK_COLOUR, dtype=torch.uint8)
    assert all(map(has_watermark, videos))
