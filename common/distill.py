"""Distribution matching distillation (DMD) for flow models: its two losses, and the few-step sampler that it trains.

Yin et al., "One-step Diffusion with Distribution Matching Distillation" and "Improved Distribution Matching
Distillation for Fast Image Synthesis". The teacher denoises toward the data, and the critic toward the student's
samples. Their difference is the gradient of the reverse KL divergence between the two, which the student descends.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.common import console, schedulers
from reeltune.common.errors import UserError
from reeltune.common.schedulers import Predictor, Velocity, guided

__all__ = [
    "FewStepSampler",
    "Velocity",
    "check_timesteps",
    "critic_loss",
    "denoiser",
    "few_steps",
    "generator_loss",
    "guided",
    "motion",
]


def generator_loss(sample: Tensor, noise: Tensor, sigma: Tensor, teacher: Velocity, critic: Velocity) -> Tensor:
    """The student's DMD loss, whose gradient in `sample` is the normalised difference of the two scores.

    Only the gradient matters: the value is no measure of quality.
    """
    with torch.no_grad():
        noisy = schedulers.add_noise(sample, noise, sigma)
        real = schedulers.predict_clean(noisy, teacher(noisy, sigma), sigma)
        fake = schedulers.predict_clean(noisy, critic(noisy, sigma), sigma)
        # A floor, not nan_to_num: a result that is not finite must reach the update, which skips and reports it.
        scale = (sample - real).abs().mean((1, 2, 3, 4), keepdim=True).clamp_min(1e-6)
        target = sample - (fake - real) / scale
    return F.mse_loss(sample, target) / 2


def critic_loss(sample: Tensor, noise: Tensor, sigma: Tensor, critic: Velocity) -> Tensor:
    """The critic's loss: plain flow matching, with the student's samples as the data."""
    return F.mse_loss(critic(schedulers.add_noise(sample, noise, sigma), sigma), noise - sample)


def check_timesteps(timesteps: Sequence[float], flag: str = "--timesteps") -> tuple[float, ...]:
    """Check a student's timesteps, and return them as sigmas. Wan's own solver starts between 999 and 1000."""
    if not (timesteps and 999 <= timesteps[0] <= 1000 and all(high > low > 0 for high, low in pairwise(timesteps))):
        raise UserError(f"{flag} must start at 1000 and fall, staying above 0, such as 1000 757 522.")
    return tuple(timestep / 1000 for timestep in timesteps)


def denoiser(network_at: Callable[[float], Callable[..., Tensor]], conditioning: dict[str, Tensor]) -> Predictor:
    """The student as a function from (noisy latents, sigma) to the clean latents that it predicts.

    `network_at` returns the model for a sigma, which matters when there are two experts.
    """

    def denoise(noisy: Tensor, level: float) -> Tensor:
        sigma = schedulers.batch_sigma(noisy, level)
        return schedulers.predict_clean(noisy, network_at(level)(noisy, sigma, conditioning), sigma)

    return denoise


def few_steps(denoise: Predictor, sigmas: Sequence[float], noise: Callable[[int], Tensor]) -> Tensor:
    """The student's sample, with `noise(i)` as the noise of step i. Only the last step has gradients."""
    _, clean = schedulers.few_step_loop(denoise, sigmas, map(noise, count()))
    return clean


class _Decoder(Protocol):
    """What `FewStepSampler` borrows from a family's sampler."""

    @property
    def device(self) -> torch.device: ...

    def decode(self, latents: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class FewStepSampler:
    """The sampler of a distilled student: the loop that it was trained in, with fresh noise at every step."""

    network_at: Callable[[float], Callable[..., Tensor]]
    """Returns the model for a sigma."""
    timesteps: Sequence[float]
    family: _Decoder
    """The model family's ordinary sampler, for its device and its VAE."""

    @property
    def device(self) -> torch.device:
        """Where sampling runs."""
        return self.family.device

    @torch.no_grad()
    def __call__(
        self,
        conditioning: dict[str, Tensor],
        negative: dict[str, Tensor],
        latent_shape: tuple[int, ...],
        generator: torch.Generator,
        steps: int | None = None,
        guidance: float | None = None,
    ) -> Tensor:
        """Sample latents. `negative`, `steps` and `guidance` are ignored, since distillation fixed them."""
        device = self.device
        conditioning = {name: value.to(device) for name, value in conditioning.items()}
        shape = len(next(iter(conditioning.values()))), *latent_shape[-4:]
        sigmas = [timestep / 1000 for timestep in self.timesteps]
        denoise = denoiser(self.network_at, conditioning)
        with console.progress("sampling", len(sigmas)) as advance:

            def step(noisy: Tensor, level: float) -> Tensor:
                clean = denoise(noisy, level)
                advance()
                return clean

            latents = few_steps(step, sigmas, lambda _: torch.randn(shape, generator=generator).to(device))
        if "first_frame" in conditioning:
            latents[:, :, :1] = conditioning["first_frame"]
        return latents

    def decode(self, latents: Tensor) -> Tensor:
        """Decode one clip's latents to uint8 [frames, height, width, 3]."""
        return self.family.decode(latents)

    def preview(self, latents: Tensor) -> Tensor:
        """`decode` in bf16, for the samples of a run that trains in it."""
        return getattr(self.family, "preview", self.family.decode)(latents)


def motion(frames: Tensor) -> dict[str, float]:
    """A motion metric: the mean change of a pixel between uint8 frames, in grey levels. DMD tends to lower it."""
    if len(frames) < 2:
        return {"motion": 0.0}
    return {"motion": frames.short().diff(dim=0).abs_().float().mean().item()}
