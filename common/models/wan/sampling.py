"""Wan's sampler: the pipeline's own solver (UniPC) with classifier-free guidance, over one transformer or two."""

from typing import Any

from torch import Tensor, nn

from reeltune.common import schedulers
from reeltune.common.models.pipeline import BaseSampler, guided_velocity
from reeltune.common.models.spec import Tensors
from reeltune.common.models.wan.encoder import Vae
from reeltune.common.models.wan.spec import EXPERTS, WanSpec
from reeltune.common.weights import hub


class Sampler(BaseSampler):
    """Samples as diffusers' Wan pipelines do. With two experts, `dit` is the high-noise one."""

    spec: WanSpec

    def __init__(self, spec: WanSpec, dit: nn.Module, low_noise_dit: nn.Module | None = None) -> None:
        assert (low_noise_dit is None) == (spec.boundary is None), "a sampler needs all of the model's experts"
        super().__init__(spec, dit, Vae)
        self.low_noise_dit = low_noise_dit

    def denoise(
        self, noise: Tensor, conditioning: Tensors, negative: Tensors, steps: int, guidance: float | None
    ) -> Tensor:
        """Run the solver. Each expert has its own default guidance scale."""

        def velocity(latents: Tensor, sigma: float) -> Tensor:
            dit, scale = self.dit, self.spec.guidance
            if self.low_noise_dit is not None and self.spec.component_at(sigma) == EXPERTS["low"].component:
                dit, scale = self.low_noise_dit, self.spec.low_noise_guidance
            return guided_velocity(dit, conditioning, negative, scale if guidance is None else guidance)(latents, sigma)

        latents = schedulers.solver_loop(velocity, noise, make_solver(self.spec, steps, noise.shape))
        if "first_frame" in conditioning:
            latents[:, :, :1] = conditioning["first_frame"]
        return latents


def make_solver(spec: WanSpec, steps: int, latent_shape: tuple[int, ...]) -> Any:
    """A new diffusers scheduler with its timesteps set, at the shift for this resolution."""
    height, width = (size * spec.spatial_scale for size in latent_shape[-2:])
    solver = hub.load_scheduler(spec, shift=spec.shift_at(height, width))
    solver.set_timesteps(steps)
    solver.set_begin_index(0)
    return solver
