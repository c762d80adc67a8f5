"""Sampling a Wan model with its pipeline's own solver and classifier-free guidance."""

from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from reeltune.common.memory import devices
from reeltune.common.models.guidance import guided
from reeltune.common.models.spec import Tensors
from reeltune.common.models.wan.spec import WanSpec
from reeltune.common.models.wan.vae import Vae
from reeltune.common.weights import hub


class Sampler:
    def __init__(self, spec: WanSpec, dit: nn.Module, low_noise_dit: nn.Module | None = None) -> None:
        """With two experts, `dit` is the high-noise one."""
        assert (low_noise_dit is None) == (spec.boundary is None), "a sampler needs all of the model's experts"
        self.spec, self.dit, self.low_noise_dit = spec, dit, low_noise_dit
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
        """Latents [batch, *latent_shape]. `negative` replaces the text in `conditioning` for the unguided pass."""
        conditioning = {name: value.to(self.device) for name, value in conditioning.items()}
        latents = torch.randn(len(conditioning["text"]), *latent_shape[-4:], generator=generator).to(self.device)
        solver = self._solver(steps or self.spec.sample_steps, latent_shape)
        for timestep in solver.timesteps:
            sigma = torch.full((len(latents),), timestep.item() / 1000, device=self.device)
            dit, scale = self._serving(timestep.item())
            velocity = guided(dit, conditioning, negative, scale if guidance is None else guidance)(latents, sigma)
            latents = solver.step(velocity, timestep, latents).prev_sample
        if "first_frame" in conditioning:
            latents[:, :, :1] = conditioning["first_frame"]
        return latents

    def decode(self, latents: Tensor) -> Tensor:
        """One clip's latents as uint8 [frames, height, width, 3]. The VAE is loaded for the call, then freed."""
        vae = Vae(self.spec, self.device)
        with devices.freeing(vae.model):
            return vae.decode(latents.reshape(latents.shape[-4:]))

    def _serving(self, timestep: float) -> tuple[nn.Module, float]:
        """The transformer for this timestep, and its usual guidance scale."""
        if self.low_noise_dit is not None and self.spec.component_at(timestep / 1000) == "transformer_2":
            return self.low_noise_dit, self.spec.low_noise_guidance
        return self.dit, self.spec.guidance

    def _solver(self, steps: int, latent_shape: tuple[int, ...]) -> Any:
        config = hub.read_json(self.spec.folder / "scheduler" / "scheduler_config.json")
        shift = self.spec.shift_at(*(size * self.spec.spatial_scale for size in latent_shape[-2:]))
        config["flow_shift" if "flow_shift" in config else "shift"] = shift
        solver = getattr(diffusers, config["_class_name"]).from_config(config)
        solver.set_timesteps(steps)
        solver.set_begin_index(0)
        return solver
