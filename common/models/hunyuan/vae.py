"""HunyuanVideo's VAE between uint8 frames and scaled latents."""

import torch
from diffusers import AutoencoderKLHunyuanVideo
from torch import Tensor

from reeltune.common.models import sources
from reeltune.common.models.spec import Spec


class Vae:
    """It works on blended tiles of 17 frames by 256 pixels, so its memory does not grow with the clip."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        self.device, self.dtype = device, encoder_dtype(device)
        self.model = sources.load_whole(AutoencoderKLHunyuanVideo, spec, "vae", self.dtype).to(device)
        self.model.enable_tiling()
        self.scale = scaling_factor(spec)

    @torch.no_grad()
    def encode(self, frames: Tensor) -> Tensor:
        """uint8 [frames, height, width, 3] to fp32 [channels, frames, height, width]."""
        pixels = frames.to(self.device, non_blocking=True).permute(3, 0, 1, 2).contiguous().float().div_(127.5).sub_(1)
        return self.model.encode(pixels[None].to(self.dtype)).latent_dist.mode()[0].float() * self.scale

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """The reverse of `encode`, with the result on the CPU."""
        pixels = self.model.decode((latents / self.scale)[None].to(self.device, self.dtype)).sample[0].float()
        return pixels.clamp_(-1, 1).add_(1).mul_(127.5).round_().byte().permute(1, 2, 3, 0).contiguous().cpu()


def scaling_factor(spec: Spec) -> float:
    return sources.read_json(spec.folder / "vae" / "config.json")["scaling_factor"]


def encoder_dtype(device: torch.device) -> torch.dtype:
    """On a GPU, the VAE and both text encoders run in fp16, as they do when people sample."""
    return torch.float16 if device.type == "cuda" else torch.float32
