"""The quality benchmark's own checks pass true clips, and fail each kind of fault."""

from dataclasses import replace

import pytest
import torch

from benchmarks import quality_causal
from reeltune.common import rng
from toy import clips

PROMPTS = clips.prompts(4)


def scenes(frames, seed=0, prompts=PROMPTS):
    return clips.stage(prompts, frames, clips.SIZE, rng.generator(seed))


def along(steps):
    """Clips whose shape moves right by each of `steps` in turn."""
    x = 11 + torch.tensor([0, *steps]).cumsum(0)
    return clips.render(replace(scenes(1), centre=torch.stack([x, torch.full_like(x, 30)], 1).expand(4, -1, -1)))


def test_true_clips_are_continuous_through_their_bounces():
    assert quality_causal.continuous(clips.render(scenes(69))) == (1, 1, 1)


@pytest.mark.parametrize(
    ("steps", "found"),
    [
        ([1.0] * 20 + [5.0] + [1.0] * 11, (0, 0, 0.5)),
        ([1.0] * 20 + [1.5] * 12, (1, 0, 0.5)),
        ([0.0] * 32, (1, 0, 0)),
    ],
    ids=["jump", "faster", "still"],
)
def test_a_fault_at_one_boundary_fails_the_clip(steps, found):
    assert quality_causal.continuous(along(steps)) == found


def test_a_late_change_of_colour_or_shape_is_seen():
    later = [PROMPTS[0], replace(PROMPTS[1], colour="red"), replace(PROMPTS[2], shape="circle"), PROMPTS[3]]
    videos = torch.cat([clips.render(scenes(56)), clips.render(scenes(10, prompts=later))], 1)
    assert quality_causal.keeps(PROMPTS, videos).tolist() == [True, False, False, True]
