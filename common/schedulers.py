"""Flow matching (Esser et al., "Scaling Rectified Flow Transformers for High-Resolution Image Synthesis"): noise
levels, the three denoising loops, and classifier-free guidance.

The noise level sigma runs from 0, a clean clip, to 1, pure noise. It is always fp32 and already shifted. A diffusers
timestep is 1000 * sigma.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

Density = Literal["uniform", "logit-normal"]
Level = TypeVar("Level", float, Tensor)

Velocity = Callable[[Tensor, Tensor], Tensor]
"""A model with its conditioning bound: (noisy latents, sigma [batch]) to the velocity."""
Predictor = Callable[[Tensor, float], Tensor]
"""What a denoising loop calls at each step: (noisy latents, one sigma for the whole batch) to a prediction."""


def shift(u: Level, amount: float) -> Level:
    """The timestep shift: move noise levels toward 1 when `amount` is above 1. `1 / amount` undoes it."""
    return amount * u / (1 + (amount - 1) * u)


def draw_sigma(uniform: Tensor, density: Density, amount: float, low: float = 0.0, high: float = 1.0) -> Tensor:
    """Turn uniform draws into shifted noise levels in [low, high), keeping the density's shape on that range."""
    ends = shift(torch.tensor([low, high], dtype=torch.float64), 1 / amount).clamp(0, 1)
    if density == "logit-normal":
        ends = torch.special.ndtr(ends.logit())
    start, stop = ends.tolist()
    u = start + (stop - start) * uniform.double()
    if density == "logit-normal":
        u = torch.special.ndtri(u).sigmoid()
    below_high = torch.nextafter(torch.tensor(high), torch.tensor(0.0)).item()
    return shift(u, amount).float().clamp(low, below_high)


def bell_weight(sigma: Tensor, amount: float) -> Tensor:
    """A loss weight that peaks at sigma 1/2, is 0 at both ends, and averages 1 over uniform, shifted draws."""

    def bell(sigma: Tensor) -> Tensor:
        return torch.exp(-2 * (sigma - 0.5) ** 2) - math.exp(-0.5)

    return bell(sigma) / bell(shift(torch.arange(1, 1001) / 1000, amount)).mean().item()


def add_noise(clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
    """The noisy latents at `sigma`, on the straight line from `clean` to `noise`."""
    return torch.lerp(clean, noise, _per_frame(sigma))


def predict_clean(noisy: Tensor, velocity: Tensor, sigma: Tensor) -> Tensor:
    """The clean latents (x0) that a predicted velocity implies."""
    return noisy - _per_frame(sigma) * velocity


def batch_sigma(latents: Tensor, sigma: float) -> Tensor:
    """One noise level as the [batch] tensor that a model takes."""
    return latents.new_full((len(latents),), sigma)


def solver_loop(velocity: Predictor, latents: Tensor, solver: Any, steps: int | None = None) -> Tensor:
    """Denoise with a diffusers scheduler, such as UniPC, whose timesteps are set. `steps` stops it early."""
    for timestep in solver.timesteps[:steps]:
        latents = solver.step(velocity(latents, timestep.item() / 1000), timestep, latents).prev_sample
    return latents


def unipc(sigmas: Sequence[float]) -> Any:
    """diffusers' UniPC solver (Zhao et al.), set to step through these noise levels and then to 0."""
    from diffusers import UniPCMultistepScheduler

    solver: Any = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    solver.set_timesteps(sigmas=np.array(sigmas))
    solver.set_begin_index(0)
    return solver


def euler_loop(velocity: Predictor, latents: Tensor, sigmas: Iterable[float]) -> Tensor:
    """Denoise with Euler steps. `latents` are at the first of `sigmas`, and the result is at the last."""
    for sigma, next_sigma in pairwise(sigmas):
        latents = latents + (next_sigma - sigma) * velocity(latents, sigma)
    return latents


def few_step_loop(denoise: Predictor, sigmas: Sequence[float], noises: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """A distilled student's loop: predict the clean latents, then add fresh noise up to the next of `sigmas`.

    It takes one of `noises` for each step. Returns the last step's input and its prediction. Only that step has
    gradients.
    """
    noise = iter(noises)
    noisy = next(noise)
    with torch.no_grad():
        for sigma, next_sigma in pairwise(sigmas):
            noisy = torch.lerp(denoise(noisy, sigma), next(noise), next_sigma)
    return noisy, denoise(noisy, sigmas[-1])


def classifier_free_guidance(
    conditional: Callable[..., Tensor], unconditional: Callable[..., Tensor], scale: float
) -> Callable[..., Tensor]:
    """Combine two predictors that take the same arguments (Ho and Salimans, "Classifier-Free Diffusion Guidance").

    As in diffusers, a scale of 1 or less is no guidance, and `unconditional` is then never called.
    """

    def predict(*arguments: object) -> Tensor:
        prediction = conditional(*arguments)
        return prediction if scale <= 1 else torch.lerp(unconditional(*arguments), prediction, scale)

    return predict


def guided(
    network: Callable[..., Tensor], conditioning: Mapping[str, Tensor], negative: Mapping[str, Tensor], scale: float
) -> Velocity:
    """A model of (latents, sigma, conditioning) under classifier-free guidance.

    In the unconditional pass, the tensors of `negative`, a batch of one, replace those of the same names in
    `conditioning`. The others, such as a start image, stay.
    """
    unconditional = dict(conditioning)
    for name in conditioning.keys() & negative.keys():
        value = negative[name].to(conditioning[name].device)
        unconditional[name] = value.expand(len(conditioning[name]), *value.shape[1:])
    return classifier_free_guidance(
        lambda latents, sigma: network(latents, sigma, conditioning),
        lambda latents, sigma: network(latents, sigma, unconditional),
        scale,
    )


def _per_frame(sigma: Tensor) -> Tensor:
    """[batch] or [batch, frames], shaped to broadcast over [batch, channels, frames, height, width]."""
    return sigma.reshape(len(sigma), 1, -1, 1, 1)
