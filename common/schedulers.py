"""Flow matching (Esser et al., "Scaling Rectified Flow Transformers for High-Resolution Image Synthesis").

Sigma runs from 0, a clean clip, to 1, pure noise. It is always fp32, always already shifted, and computed
directly: nothing looks it up in a table.
"""

import math
from typing import Literal, TypeVar

import torch
from torch import Tensor

Density = Literal["uniform", "logit-normal"]
Level = TypeVar("Level", float, Tensor)


def shift(u: Level, amount: float) -> Level:
    """Move noise levels toward 1 when `amount` is above 1. `1 / amount` undoes it."""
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
    """The point at `sigma` on the line from `clean` to `noise`."""
    return torch.lerp(clean, noise, _per_frame(sigma))


def predict_clean(noisy: Tensor, velocity: Tensor, sigma: Tensor) -> Tensor:
    """Follow `velocity` from `noisy` back to sigma 0."""
    return noisy - _per_frame(sigma) * velocity


def _per_frame(sigma: Tensor) -> Tensor:
    """[batch] or [batch, frames], shaped to broadcast over [batch, channels, frames, height, width]."""
    return sigma.reshape(len(sigma), 1, -1, 1, 1)
