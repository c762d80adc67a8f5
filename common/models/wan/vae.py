"""Wan's VAE between uint8 frames and normalised latents. It runs in fp32."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from reeltune.common import console
from reeltune.common.models import sources
from reeltune.common.models.spec import Spec


class Vae:
    def __init__(self, spec: Spec, device: torch.device) -> None:
        self.model = sources.load_whole(AutoencoderKLWan, spec, "vae", torch.float32).to(device)
        self.device = device
        self.mean, self.std = (values.to(device) for values in statistics(spec))

    def pixels(self, frames: Tensor) -> Tensor:
        """uint8 [frames, height, width, 3] as [3, frames, height, width] in [-1, 1]."""
        return frames.to(self.device, non_blocking=True).permute(3, 0, 1, 2).contiguous().float().div_(127.5).sub_(1)

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        return (self._fitting(self.model.encode, pixels).latent_dist.mode()[0] - self.mean) / self.std

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Normalised [channels, frames, height, width] to uint8 [frames, height, width, 3] on the CPU."""
        pixels = self._fitting(self.model.decode, latents.to(self.device) * self.std + self.mean).sample[0]
        return pixels.add_(1).mul_(127.5).round_().byte().permute(1, 2, 3, 0).contiguous().cpu()

    def _fitting(self, code: Callable[[Tensor], Any], clip: Tensor) -> Any:
        """The VAE's memory grows with the picture's area, not the clip's length. Tiles bound it."""
        try:
            return code(clip[None])
        except torch.OutOfMemoryError:
            if self.model.use_tiling:
                raise
        console.warn("The VAE does not fit in memory, so it works on blended tiles, which differ slightly.")
        self.model.enable_tiling()
        return code(clip[None])


def statistics(spec: Spec) -> tuple[Tensor, Tensor]:
    """Each latent channel's mean and deviation, [channels, 1, 1, 1]."""
    config = sources.read_json(spec.folder / "vae" / "config.json")
    return torch.tensor(config["latents_mean"]).view(-1, 1, 1, 1), torch.tensor(config["latents_std"]).view(-1, 1, 1, 1)
