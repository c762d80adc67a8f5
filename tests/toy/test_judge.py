from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from reeltune.common import rng
from toy import clips
from toy.judge import judge

PROMPTS = clips.prompts(64, clips.SHAPES)
FEW = PROMPTS[::5]


def clip(prompt, frames=33, size=64, seed=0):
    return clips.render(clips.stage([prompt], frames, size, rng.generator(seed, prompt.caption)))[0]


def blurred(video, width):
    planes = video.permute(0, 3, 1, 2).float()
    planes = F.avg_pool2d(planes, width, 1, width // 2, count_include_pad=False)
    return planes.permute(0, 2, 3, 1).round().byte()


def test_the_prompts_are_every_combination_once():
    assert len(set(PROMPTS)) == len(clips.COLOURS) * len(clips.SHAPES) * len(clips.DIRECTIONS)
    assert all(prompt.shape != clips.CONCEPT for prompt in clips.prompts(100))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sampled_from(PROMPTS), st.sampled_from([(9, 64), (33, 64), (49, 128)]), st.integers(0, 10**6))
def test_a_true_clip_is_measured_as_it_was_staged(prompt, extent, seed):
    scene = clips.stage([prompt], *extent, rng.generator(seed))
    verdict = judge(clips.render(scene)[0])
    assert [other for other in PROMPTS if verdict.follows(other)] == [prompt]
    assert verdict.start == pytest.approx(scene.centre[0, 0].tolist(), abs=0.2)
    assert verdict.speed == pytest.approx((scene.centre[0, 1] - scene.centre[0, 0]).norm().item(), abs=0.15)
    assert verdict.sharpness == pytest.approx(1, abs=0.12)


def test_shapes_bounce_and_never_leave_the_frame():
    scenes = clips.stage(PROMPTS, 129, 64, rng.generator(0))
    steps = scenes.centre.diff(dim=1).sum(2)
    assert (steps.amax(1) > 0).all() and (steps.amin(1) < 0).all()
    assert scenes.centre.min() >= clips.MARGIN and scenes.centre.max() <= 64 - clips.MARGIN


@pytest.mark.parametrize("prompt", clips.prompts(4, clips.SHAPES, still=True), ids=lambda prompt: prompt.caption)
def test_a_still_has_no_direction(prompt):
    verdict = judge(clip(prompt, frames=1))
    assert verdict.follows(prompt) and not verdict.follows(replace(prompt, direction="left"))


def test_faint_noise_is_forgiven():
    for prompt in FEW:
        video = clip(prompt)
        noisy = video + 4 * torch.randn(video.shape, generator=rng.generator(0))
        assert judge(noisy.clamp(0, 255).byte()).follows(prompt)


def _half_another(video, prompt, **change):
    return torch.cat([video[:17], clip(replace(prompt, **change))[17:]])


SPOILERS = {
    "frozen": lambda video, _: video[:1].expand_as(video),
    "frozen after the opening": lambda video, _: video[torch.arange(33).clamp(max=6)],
    "blurred": lambda video, _: blurred(video, 5),
    "very blurred": lambda video, _: blurred(video, 11),
    "noise": lambda video, _: torch.randint(256, video.shape, generator=rng.generator(0), dtype=torch.uint8),
    "empty": lambda video, _: torch.tensor(clips.BACKGROUND, dtype=torch.uint8).expand_as(video),
    "black": lambda video, _: torch.zeros_like(video),
    "dim": lambda video, _: torch.lerp(video.float(), torch.tensor(clips.BACKGROUND).float(), 0.5).byte(),
    "grey": lambda video, _: video.amax(-1, keepdim=True).expand_as(video),
    "shuffled": lambda video, _: video[torch.cat([torch.arange(5), 5 + torch.arange(28) * 11 % 28])],
    "two shapes": lambda video, _: torch.maximum(video, video.roll((32, 32), (1, 2))),
    "changes colour": lambda v, p: _half_another(v, p, colour="blue" if p.colour == "red" else "red"),
    "changes shape": lambda v, p: _half_another(v, p, shape="square" if p.shape == "circle" else "circle"),
}


@pytest.mark.parametrize("name", SPOILERS)
def test_a_spoiled_clip_follows_no_prompt(name):
    for prompt in FEW:
        verdict = judge(SPOILERS[name](clip(prompt), prompt))
        assert not any(verdict.follows(other) for other in PROMPTS), verdict


def test_sharpness_falls_with_blur():
    video = clip(PROMPTS[0])
    scores = [judge(blurred(video, width)).sharpness for width in (1, 3, 5, 9)]
    assert scores == sorted(scores, reverse=True) and scores[1] < 0.7
