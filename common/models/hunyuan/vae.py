"""HunyuanVideo's VAE between uint8 frames and scaled latents."""

import torch
from diffusers import AutoencoderKLHunyuanVideo
from torch import Tensor

from reeltune.common.models import encoding
from reeltune.common.models.spec import Spec
from reeltune.common.weights import hub


class Vae:
    """It works on blended tiles of 17 frames by 256 pixels, so its memory does not grow with the clip."""

    def __init__(self, spec: Spec, device: torch.device) -> None:
        self.device, self.dtype = device, encoder_dtype(device)
        self.model = hub.load_whole(AutoencoderKLHunyuanVideo, spec, "vae", self.dtype).to(device)
        self.model.enable_tiling()
        self.scale = scaling_factor(spec)

    @torch.no_grad()
    def encode(self, frames: Tensor) -> Tensor:
        """uint8 [frames, height, width, 3] to fp32 [channels, frames, height, width]."""
        pixels = encoding.to_pixels(frames, self.device)[None].to(self.dtype)
        return self.model.encode(pixels).latent_dist.mode()[0].float() * self.scale

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """The reverse of `encode`, with the result on the CPU."""
        return encoding.to_frames(self.model.decode((latents / self.scale)[None].to(self.device, self.dtype)).sample[0])


def scaling_factor(spec: Spec) -> float:
    return hub.read_json(spec.folder / "vae" / "config.json")["scaling_factor"]


def encoder_dtype(device: torch.device) -> torch.dtype:
    """On a GPU, the VAE and both text encoders run in fp16, as they do when people sample."""
    return torch.float16 if device.type == "cuda" else torch.float32
