"""Base classes for the parts of a pipeline around the transformer: the VAE wrapper and the sampler."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reeltune.common import schedulers
from reeltune.common.errors import UserError
from reeltune.common.memory import devices
from reeltune.common.models.spec import Spec, Tensors
from reeltune.common.weights import hub


class BaseVae:
    """A diffusers VAE, as a codec between uint8 frames and normalised latents. Making one loads its weights.

    A family implements `encode_pixels` and `decode_latents`, which work on a batch.
    """

    def __init__(self, model_class: Any, spec: Spec, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.device, self.dtype = device, dtype
        self.model = hub.load_component(model_class, spec, "vae", dtype).to(device)

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        """Encode [batch, 3, frames, height, width] in [-1, 1] to normalised latents."""
        raise NotImplementedError

    def decode_latents(self, latents: Tensor) -> Tensor:
        """Decode normalised fp32 latents to [batch, 3, frames, height, width] in [-1, 1]."""
        raise NotImplementedError

    @torch.no_grad()
    def encode(self, frames: Tensor, pad_to: int = 0) -> Tensor:
        """Encode uint8 [frames, height, width, 3] to fp32 [channels, frames, height, width], on the device.

        Mid-grey frames are appended until there are `pad_to`.
        """
        pixels = to_pixels(frames, self.device)
        if pad_to > len(frames):
            pixels = torch.nn.functional.pad(pixels, (0, 0, 0, 0, 0, pad_to - len(frames)))
        return self.encode_pixels(pixels[None].to(self.dtype))[0].float()

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Decode one clip's latents to uint8 [frames, height, width, 3], on the CPU."""
        return to_frames(self.decode_latents(latents.reshape(1, *latents.shape[-4:]).to(self.device))[0])


class BaseSampler:
    """What samplers share: the starting noise, the defaults, and decoding. A family implements `denoise`."""

    def __init__(self, spec: Spec, dit: Callable[..., Tensor], vae: Callable[[Any, torch.device], BaseVae]) -> None:
        self.spec, self.dit, self._load_vae = spec, dit, vae
        self.device = devices.in_use()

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
        """Sample latents [batch, *latent_shape]. `negative` replaces the caption in guidance's unconditional pass."""
        conditioning = {  # reading the lengths from a GPU would stall every step
            name: value.cpu() if name == "text_lengths" else value.to(self.device)
            for name, value in conditioning.items()
        }
        batch = len(next(iter(conditioning.values())))
        noise = torch.randn(batch, *latent_shape[-4:], generator=generator).to(self.device)
        return self.denoise(noise, conditioning, negative, steps or self.spec.sample_steps, guidance)

    def denoise(
        self, noise: Tensor, conditioning: Tensors, negative: Tensors, steps: int, guidance: float | None
    ) -> Tensor:
        """Run the denoising loop. `guidance` is None for the model's own scale."""
        raise NotImplementedError

    def decode(self, latents: Tensor) -> Tensor:
        """Decode one clip's latents to uint8 [frames, height, width, 3]. The VAE is loaded for the call, then freed."""
        vae = self._load_vae(self.spec, self.device)
        with devices.freeing(vae.model):
            return vae.decode(latents)


def guided_velocity(
    dit: Callable[..., Tensor], conditioning: Tensors, negative: Tensors, scale: float
) -> schedulers.Predictor:
    """A transformer under classifier-free guidance, in the form that the denoising loops call."""
    velocity = schedulers.guided(dit, conditioning, negative, scale)
    return lambda latents, sigma: velocity(latents, schedulers.batch_sigma(latents, sigma))


def to_pixels(frames: Tensor, device: torch.device) -> Tensor:
    """Convert uint8 [frames, height, width, 3] to fp32 [3, frames, height, width] in [-1, 1]."""
    return frames.to(device, non_blocking=True).permute(3, 0, 1, 2).contiguous().float().div_(127.5).sub_(1)


def to_frames(pixels: Tensor) -> Tensor:
    """The inverse of `to_pixels`, with the result on the CPU. It may overwrite `pixels`."""
    return pixels.float().clamp_(-1, 1).add_(1).mul_(127.5).round_().byte().permute(1, 2, 3, 0).contiguous().cpu()


def check_embeddings(table: Tensor, folder: Path) -> None:
    """Refuse a text encoder whose embedding table is all zeros, which would encode every caption alike."""
    if not table.any():
        raise UserError(f"The embedding table in {folder} is all zeros. Download it again.")
