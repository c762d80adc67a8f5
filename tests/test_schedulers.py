import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from hypothesis import given
from hypothesis import strategies as st

from reeltune.common import schedulers

EVEN = (torch.arange(4000) + 0.5) / 4000
shifts = st.sampled_from([1.0, 3.0, 5.0, 12.0]) | st.floats(0.2, 20)


@pytest.mark.parametrize("density", ["uniform", "logit-normal"])
@given(amount=shifts, span=st.sampled_from([(0.0, 1.0), (0.0, 0.875), (0.875, 1.0), (0.9, 1.0)]))
def test_draws_are_the_shifted_density_cut_to_the_range(density, amount, span):
    dense = (torch.arange(100_000, dtype=torch.float64) + 0.5) / 100_000
    u = dense if density == "uniform" else torch.distributions.Normal(0, 1).icdf(dense).sigmoid()
    shifted = amount * u / (1 + (amount - 1) * u)
    inside = shifted[(shifted >= span[0]) & (shifted < span[1])]

    sigma = schedulers.draw_sigma(torch.cat([EVEN, torch.tensor([0.0, 1.0])]), density, amount, *span)
    assert sigma.dtype == torch.float32
    assert ((sigma >= span[0]) & (sigma < span[1])).all()
    if len(inside) > 250:
        assert sigma[:-2].mean().item() == pytest.approx(inside.mean().item(), abs=1e-3)


@given(seed=st.integers(0, 100), per_frame=st.booleans())
def test_the_true_velocity_leads_back_to_the_clip(seed, per_frame):
    generator = torch.Generator().manual_seed(seed)
    clean, noise = torch.randn(2, 2, 4, 3, 2, 2, generator=generator)
    sigma = torch.rand((2, 3) if per_frame else (2,), generator=generator)
    noisy = schedulers.add_noise(clean, noise, sigma)
    level = sigma[1, 2] if per_frame else sigma[1]
    torch.testing.assert_close(noisy[1, :, 2], (1 - level) * clean[1, :, 2] + level * noise[1, :, 2])
    torch.testing.assert_close(schedulers.predict_clean(noisy, noise - clean, sigma), clean)


@given(steps=st.integers(1, 6), amount=shifts)
def test_the_euler_loop_equals_diffusers_scheduler(steps, amount):
    def velocity(latents, sigma):
        return (latents * (1 + sigma)).sin()

    noise, solver = torch.linspace(-2, 2, 5), FlowMatchEulerDiscreteScheduler(shift=amount)
    solver.set_timesteps(sigmas=[1 - step / steps for step in range(steps)])
    sigmas = [schedulers.shift(1 - step / steps, amount) for step in range(steps + 1)]
    found, expected = schedulers.euler_loop(velocity, noise, sigmas), schedulers.solver_loop(velocity, noise, solver)
    torch.testing.assert_close(found, expected)
