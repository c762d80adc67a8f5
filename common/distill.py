"""Distribution matching for flow models (Yin et al., "One-step Diffusion with Distribution Matching Distillation"
and "Improved Distribution Matching Distillation for Fast Image Synthesis"), and the sampler that it trains.

The teacher denoises toward the data and the critic toward the student's samples. Their difference is the gradient of
the reverse KL divergence between the two, which the student descends.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.common import schedulers
from reeltune.common.errors import UserError
from reeltune.common.models.guidance import Velocity, guided
from reeltune.common.models.spec import Tensors

__all__ = ["FewStepSampler", "Velocity", "critic_loss", "denoiser", "few_steps", "generator_loss", "guided", "motion"]

Denoise = Callable[[Tensor, float], Tensor]
"""A student with its prompt bound: noisy latents at one of its noise levels to a clean clip."""


def generator_loss(sample: Tensor, noise: Tensor, sigma: Tensor, teacher: Velocity, critic: Velocity) -> Tensor:
    """Its gradient in `sample` is the normalised difference of the two scores. Its value is no measure of quality."""
    with torch.no_grad():
        noisy = schedulers.add_noise(sample, noise, sigma)
        real = schedulers.predict_clean(noisy, teacher(noisy, sigma), sigma)
        fake = schedulers.predict_clean(noisy, critic(noisy, sigma), sigma)
        # The floor, and no nan_to_num: a result that is not finite must reach the update, which skips and reports it.
        scale = (sample - real).abs().mean((1, 2, 3, 4), keepdim=True).clamp_min(1e-6)
        target = sample - (fake - real) / scale
    return F.mse_loss(sample, target) / 2


def critic_loss(sample: Tensor, noise: Tensor, sigma: Tensor, critic: Velocity) -> Tensor:
    """Plain flow matching, with the student's samples as the data."""
    return F.mse_loss(critic(schedulers.add_noise(sample, noise, sigma), sigma), noise - sample)


def check_timesteps(timesteps: Sequence[float]) -> tuple[float, ...]:
    """A student's timesteps as noise levels."""
    if not timesteps or timesteps[0] != 1000 or not all(high > low > 0 for high, low in pairwise(timesteps)):
        raise UserError("--timesteps must start at 1000 and fall, staying above 0, such as 1000 757 522.")
    return tuple(timestep / 1000 for timestep in timesteps)


def denoiser(network_at: Callable[[float], Callable[..., Tensor]], conditioning: Tensors) -> Denoise:
    """`network_at` gives the student that serves a noise level: with two experts, one or the other."""

    def denoise(noisy: Tensor, level: float) -> Tensor:
        sigma = noisy.new_full((len(noisy),), level)
        return schedulers.predict_clean(noisy, network_at(level)(noisy, sigma, conditioning), sigma)

    return denoise


def few_steps(denoise: Denoise, sigmas: Sequence[float], noise: Callable[[int], Tensor]) -> Tensor:
    """From pure noise, predict the clip and noise it afresh to each next level. Only the last step takes gradient."""
    noisy = noise(0)
    with torch.no_grad():
        for index in range(1, len(sigmas)):
            noisy = torch.lerp(denoise(noisy, sigmas[index - 1]), noise(index), sigmas[index])
    return denoise(noisy, sigmas[-1])


@dataclass(frozen=True)
class FewStepSampler:
    """Samples a student as it was trained. A solver over the same timesteps would be another sampler."""

    network_at: Callable[[float], Callable[..., Tensor]]
    timesteps: Sequence[float]
    family: Any
    """The family's ordinary sampler, for its device and its decoder."""

    @torch.no_grad()
    def __call__(
        self,
        conditioning: Tensors,
        negative: Tensors,
        latent_shape: tuple[int, ...],
        generator: torch.Generator,
        steps: int | None = None,
        guidance: float | None = None,
    ) -> Tensor:
        """`negative`, `steps` and `guidance` have no say: the student's training fixed them."""
        device, shape = self.family.device, (len(conditioning["text"]), *latent_shape[-4:])
        conditioning = {name: value.to(device) for name, value in conditioning.items()}
        sigmas = [timestep / 1000 for timestep in self.timesteps]
        denoise = denoiser(self.network_at, conditioning)
        latents = few_steps(denoise, sigmas, lambda _: torch.randn(shape, generator=generator).to(device))
        if "first_frame" in conditioning:
            latents[:, :, :1] = conditioning["first_frame"]
        return latents

    def decode(self, latents: Tensor) -> Tensor:
        return self.family.decode(latents)


def motion(frames: Tensor) -> dict[str, float]:
    """The mean change of a pixel from one uint8 frame to the next, in grey levels. Distillation tends to lower it."""
    return {"motion": frames.short().diff(dim=0).abs_().float().mean().item() if len(frames) > 1 else 0.0}
