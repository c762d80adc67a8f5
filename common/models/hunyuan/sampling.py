"""Sampling HunyuanVideo as its pipeline does: Euler steps, with the guidance scale as an input of the model."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from reeltune.common import schedulers
from reeltune.common.memory import devices
from reeltune.common.models.hunyuan.vae import Vae
from reeltune.common.models.spec import Spec, Tensors


class Sampler:
    def __init__(self, spec: Spec, dit: nn.Module) -> None:
        self.spec, self.dit = spec, dit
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
        """Latents [batch, *latent_shape]. Only a model without embedded guidance uses `negative`."""
        steps = steps or self.spec.sample_steps
        guidance = self.spec.guidance if guidance is None else guidance
        batch = len(conditioning["text"])
        conditioning = self._placed(conditioning | {"guidance": torch.tensor([float(guidance)])}, batch)
        two_passes = guidance > 1 and not self.spec.config["guidance_embeds"]
        latents = torch.randn(batch, *latent_shape[-4:], generator=generator).to(self.device)
        for level, lower in pairwise(schedulers.shift(1 - i / steps, self.spec.shift) for i in range(steps + 1)):
            sigma = torch.full((batch,), level, device=self.device)
            velocity = self.dit(latents, sigma, conditioning)
            if two_passes:
                velocity = torch.lerp(self.dit(latents, sigma, self._placed(negative, batch)), velocity, guidance)
            latents = latents + (lower - level) * velocity
        return latents

    def decode(self, latents: Tensor) -> Tensor:
        """One clip's latents as uint8 [frames, height, width, 3]. The VAE is loaded for the call, then freed."""
        vae = Vae(self.spec, self.device)
        with devices.freeing(vae.model):
            return vae.decode(latents.reshape(latents.shape[-4:]))

    def _placed(self, conditioning: Tensors, batch: int) -> Tensors:
        return {
            name: (value if name == "text_lengths" else value.to(self.device)).expand(batch, *value.shape[1:])
            for name, value in conditioning.items()
        }
