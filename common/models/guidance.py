"""Classifier-free guidance (Ho and Salimans, "Classifier-Free Diffusion Guidance")."""

from collections.abc import Callable

import torch
from torch import Tensor

from reeltune.common.models.spec import Tensors

Velocity = Callable[[Tensor, Tensor], Tensor]
"""A network with its prompt bound: noisy latents and their sigma [batch] to a velocity."""


def steered(wanted: Callable[..., Tensor], unwanted: Callable[..., Tensor], scale: float) -> Callable[..., Tensor]:
    """From one prediction away from another. As in diffusers, a scale of 1 or less is no guidance."""

    def velocity(*arguments: object) -> Tensor:
        toward = wanted(*arguments)
        return toward if scale <= 1 else torch.lerp(unwanted(*arguments), toward, scale)

    return velocity


def guided(network: Callable[..., Tensor], conditioning: Tensors, negative: Tensors, scale: float) -> Velocity:
    """`negative` has one prompt's `text`; any images stay."""
    text = conditioning["text"]
    unwanted = conditioning | {"text": negative["text"].to(text.device).expand(len(text), -1, -1)}
    return steered(lambda *at: network(*at, conditioning), lambda *at: network(*at, unwanted), scale)
