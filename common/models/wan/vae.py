"""Wan's VAE between uint8 frames and normalised latents. It runs in fp32."""

from functools import cache
from typing import Any, Literal

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from reeltune.common import console
from reeltune.common.models import encoding
from reeltune.common.models.spec import Spec
from reeltune.common.weights import hub


class Vae:
    def __init__(self, spec: Spec, device: torch.device) -> None:
        self.model = hub.load_whole(AutoencoderKLWan, spec, "vae", torch.float32).to(device)
        self.device = device
        self.mean, self.std = (values.to(device) for values in statistics(spec))

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """[3, frames, height, width] in [-1, 1], on the device, to normalised latents."""
        return (self._fitting("encode", pixels).latent_dist.mode()[0] - self.mean) / self.std

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Normalised [channels, frames, height, width] to uint8 [frames, height, width, 3] on the CPU."""
        decoded = self._fitting("decode", latents.to(self.device) * self.std + self.mean)
        return encoding.to_frames(decoded.sample[0])

    def _fitting(self, task: Literal["encode", "decode"], clip: Tensor) -> Any:
        """The VAE's memory grows with the picture's area, not the clip's length. Tiles bound it."""
        code = getattr(self.model, task)
        try:
            return code(clip[None])
        except torch.OutOfMemoryError:
            if self.model.use_tiling:
                raise
        _warn_of_tiles(task)
        self.model.enable_tiling()
        return code(clip[None])


@cache  # each sample loads the VAE anew
def _warn_of_tiles(task: str) -> None:
    console.warn(f"The VAE has too little memory to {task} whole frames. It uses blended tiles, which differ slightly.")


def statistics(spec: Spec) -> tuple[Tensor, Tensor]:
    """Each latent channel's mean and deviation, [channels, 1, 1, 1]."""
    config = hub.read_json(spec.folder / "vae" / "config.json")
    return torch.tensor(config["latents_mean"]).view(-1, 1, 1, 1), torch.tensor(config["latents_std"]).view(-1, 1, 1, 1)
