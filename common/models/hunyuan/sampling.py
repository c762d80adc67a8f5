"""HunyuanVideo's sampler: Euler steps, with the guidance scale as an input of the model (embedded guidance)."""

from torch import Tensor, nn

from reeltune.common import schedulers
from reeltune.common.models.hunyuan.encoder import Vae
from reeltune.common.models.pipeline import BaseSampler, guided_velocity
from reeltune.common.models.spec import Spec, Tensors


class Sampler(BaseSampler):
    """Samples as diffusers' HunyuanVideo pipeline does."""

    def __init__(self, spec: Spec, dit: nn.Module) -> None:
        super().__init__(spec, dit, Vae)

    def denoise(
        self, noise: Tensor, conditioning: Tensors, negative: Tensors, steps: int, guidance: float | None
    ) -> Tensor:
        """Run the Euler steps. Only a model without embedded guidance makes a second pass, with `negative`."""
        guidance = self.spec.guidance if guidance is None else guidance
        conditioning = conditioning | {"guidance": noise.new_full((len(noise),), guidance)}
        scale = 1.0 if self.spec.config["guidance_embeds"] else guidance
        sigmas = [schedulers.shift(1 - step / steps, self.spec.shift) for step in range(steps + 1)]
        return schedulers.euler_loop(guided_velocity(self.dit, conditioning, negative, scale), noise, sigmas)
