"""Classifier-free guidance (Ho and Salimans, "Classifier-Free Diffusion Guidance")."""

from collections.abc import Callable

import torch
from torch import Tensor

from reeltune.common.models.spec import Tensors

Velocity = Callable[[Tensor, Tensor], Tensor]
"""A network with its prompt bound: noisy latents and their sigma [batch] to a velocity."""


def guided(network: Callable[..., Tensor], conditioning: Tensors, negative: Tensors, scale: float) -> Velocity:
    """As in diffusers, a scale of 1 or less is no guidance. `negative` has one prompt's `text`; any images stay."""
    text = conditioning["text"]
    unwanted = conditioning | {"text": negative["text"].to(text.device).expand(len(text), -1, -1)}

    def velocity(noisy: Tensor, sigma: Tensor) -> Tensor:
        wanted = network(noisy, sigma, conditioning)
        return wanted if scale <= 1 else torch.lerp(network(noisy, sigma, unwanted), wanted, scale)

    return velocity
