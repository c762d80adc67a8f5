"""Distribution matching where the answer is known."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reeltune.common import distill, schedulers
from tests.oracles import error


def gaussian(mean, spread):
    """The exact velocity, E[noise - clean | noisy], of normally distributed data."""

    def velocity(noisy, sigma):
        sigma = sigma.view(-1, 1, 1, 1, 1)
        variance = ((1 - sigma) * spread) ** 2 + sigma**2
        return (sigma - (1 - sigma) * spread**2) / variance * (noisy - (1 - sigma) * mean) - mean

    return velocity


@pytest.mark.parametrize("off", [0.5, pytest.param(1.5, marks=pytest.mark.exhaustive)])
def test_a_student_that_starts_half_off_finds_a_gaussian_teacher(off):
    torch.manual_seed(0)
    truth, shape = torch.tensor([2.0, 0.8]), (64, 1, 1, 4, 4)
    student, critic = (off * truth).requires_grad_(), truth.clone().requires_grad_()  # the critic starts as the teacher
    student_optimizer, critic_optimizer = torch.optim.Adam([student], 0.02), torch.optim.Adam([critic], 0.03)

    def draw():
        sigma = schedulers.draw_sigma(torch.rand(shape[0]), "uniform", 1.0).clamp(0.02, 0.98)
        return student[0] + student[1] * torch.randn(shape), torch.randn(shape), sigma

    for step in range(1, 1001):
        if step % 5 == 0:
            student_optimizer.zero_grad()
            distill.generator_loss(*draw(), gaussian(*truth), gaussian(*critic)).backward()
            student_optimizer.step()
        critic_optimizer.zero_grad()
        with torch.no_grad():
            drawn = draw()
        distill.critic_loss(*drawn, gaussian(*critic)).backward()
        critic_optimizer.step()
    torch.testing.assert_close(student.detach(), truth, rtol=0.05, atol=0)


@given(seed=st.integers(0, 1000), batch=st.integers(1, 3))
def test_the_gradient_is_the_score_difference_normalised_by_sample(seed, batch):
    generator = torch.Generator().manual_seed(seed)
    sample, noise, real, fake = torch.randn(4, batch, 2, 3, 2, 2, generator=generator, dtype=torch.float64)
    sigma = 0.02 + 0.96 * torch.rand(batch, generator=generator, dtype=torch.float64)
    distill.generator_loss(sample.requires_grad_(), noise, sigma, lambda *_: real, lambda *_: fake).backward()
    for i, level in enumerate(sigma):
        noisy = (1 - level) * sample[i] + level * noise[i]
        expected = level * (real[i] - fake[i]) / (sample[i] - (noisy - level * real[i])).abs().mean()
        assert error(sample.grad[i] * sample.numel(), expected) < 1e-10


def test_a_failing_teacher_is_not_hidden():
    sample = torch.ones(1, 1, 1, 2, 2)
    assert not distill.generator_loss(sample, sample, torch.ones(1), lambda x, _: x / 0, lambda x, _: x).isfinite()


def test_guidance_follows_diffusers_convention():
    def network(noisy, sigma, conditioning):
        return conditioning["text"].mean()

    wanted, negative = {"text": torch.full((2, 3, 4), 3.0)}, {"text": torch.ones(1, 2, 4)}
    assert distill.guided(network, wanted, negative, 4.5)(None, None) == 1 + 4.5 * (3 - 1)
    assert distill.guided(network, wanted, negative, 1)(None, None) == 3


def test_the_negative_prompt_replaces_only_its_own_tensors():
    calls = []
    conditioning = {"embeds": torch.ones(2, 3), "mask": torch.ones(2, 3), "image": torch.ones(2, 1)}
    negative = {"embeds": torch.zeros(1, 5), "mask": torch.zeros(1, 5)}
    distill.guided(lambda *args: calls.append(args[2]) or torch.ones(()), conditioning, negative, 2)(None, None)
    expected = {"embeds": torch.zeros(2, 5), "mask": torch.zeros(2, 5), "image": torch.ones(2, 1)}
    torch.testing.assert_close(calls, [conditioning, expected])


def test_only_the_last_of_the_few_steps_takes_gradient():
    weight = torch.tensor(2.0, requires_grad=True)
    result = distill.few_steps(
        lambda noisy, _: weight * noisy, [1.0, 0.5], lambda index: torch.tensor([1.0, 10.0][index])
    )
    result.backward()
    assert (result, weight.grad) == (2 * (0.5 * 2 + 0.5 * 10), 6)


def test_motion_does_not_wrap_around():
    frames = torch.tensor([200, 190, 220], dtype=torch.uint8).view(3, 1, 1, 1).expand(3, 2, 2, 3)
    assert distill.motion(frames) == {"motion": 20}
    assert distill.motion(frames[:1]) == {"motion": 0}
