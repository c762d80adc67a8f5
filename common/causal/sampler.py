"""Sampling a causal model, for as long as its script lasts."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from reeltune.common.causal.cache import Window
from reeltune.common.causal.conditioning import BlockConditioning
from reeltune.common.causal.shots import Blocks
from reeltune.common.causal.static_cache import StaticRollout
from reeltune.common.memory import devices
from reeltune.common.models import wan
from reeltune.common.models.guidance import steered
from reeltune.common.models.spec import Tensors
from reeltune.common.models.wan.vae import Vae
from reeltune.common.models.wan.vae_stream import StreamDecoder


@dataclass(frozen=True)
class Streaming:
    """How a causal model was trained, and so how it is sampled. Its exports carry this."""

    blocks: Blocks
    window: Window
    shift: float
    scene_cut_prefix: str
    start_image: bool = False
    sigmas: tuple[float, ...] = ()
    """A few-step student's noise levels. Without them, the model's solver runs."""
    steps: int | None = None
    guidance: float | None = None

    def scale(self, spec: wan.WanSpec) -> float:
        """Of guidance, where 1 is none."""
        return 1.0 if self.sigmas else spec.guidance if self.guidance is None else self.guidance

    def frames_cached(self, spec: wan.WanSpec) -> int:
        """At most how many frames' keys and values a sample holds. Moved sinks have a second copy of their keys."""
        return (self.window.frames + self.window.sink) * (2 if self.scale(spec) > 1 else 1)

    def metadata(self) -> dict[str, Any]:
        return {"causal": asdict(self)}

    @classmethod
    def read(cls, metadata: Mapping[str, Any]) -> "Streaming | None":
        if not (stored := metadata.get("causal")):
            return None
        parts = {"blocks": Blocks(**stored["blocks"]), "window": Window(**stored["window"])}
        return cls(**stored | parts | {"sigmas": tuple(stored["sigmas"])})


class Sampler(wan.Sampler):
    def __init__(self, spec: wan.WanSpec, dit: Any, streaming: Streaming, graphs: bool = False) -> None:
        """`graphs` replays the passes as CUDA graphs, for a model that lies whole on one GPU."""
        super().__init__(replace(spec, shift=streaming.shift, large_shift=streaming.shift), dit)
        self.streaming, self.graphs = streaming, graphs

    def __call__(  # type: ignore[override]
        self,
        conditioning: BlockConditioning,
        negative: Tensors,
        latent_shape: tuple[int, ...],
        generator: torch.Generator,
        steps: int | None = None,
    ) -> Tensor:
        return torch.cat(list(self.blocks(conditioning, negative, latent_shape, generator, steps)), 2)

    @torch.no_grad()
    def blocks(
        self,
        script: BlockConditioning,
        negative: Tensors,
        latent_shape: tuple[int, ...],
        generator: torch.Generator,
        steps: int | None = None,
    ) -> Iterator[Tensor]:
        """Each block's latents as it is finished. Guidance keeps a second cache, under the negative prompt."""
        how, device = self.streaming, self.device
        guidance = how.scale(self.spec)
        script = script.to(device)
        scripts = [script, script.saying(negative["text"])] if guidance > 1 else [script]
        rollouts = [StaticRollout(self.dit, script, how.window, self.graphs) for script in scripts]
        velocity = steered(rollouts[0].velocity, rollouts[-1].velocity, guidance)
        for size in script.sizes:
            shape = len(script.text), latent_shape[-4], size, *latent_shape[-2:]
            noises = _noises(shape, generator, device)
            if how.sigmas:
                _, latents = rollouts[0].few_steps(how.sigmas, noises)
            else:
                latents, solver = next(noises), self._solver(steps or how.steps or self.spec.sample_steps, shape)
                for timestep in solver.timesteps:
                    latents = solver.step(velocity(latents, timestep.item() / 1000), timestep, latents).prev_sample
                latents = rollouts[0].impose(latents)
            yield latents
            for rollout in rollouts:
                rollout.commit(latents)

    def frames(self, blocks: Iterable[Tensor]) -> Iterator[Tensor]:
        """uint8 [batch, frames, height, width, 3] on the device for each block. A GPU decodes in bf16."""
        vae = Vae(self.spec, self.device)
        with devices.freeing(vae.model):
            yield from map(StreamDecoder(vae, torch.bfloat16 if vae.device.type == "cuda" else torch.float32), blocks)

    def decode(self, latents: Tensor) -> Tensor:
        blocks = latents.reshape(1, *latents.shape[-4:]).split(self.streaming.blocks.frames, 2)
        return torch.cat([frames[0].cpu() for frames in self.frames(blocks)])


def _noises(shape: tuple[int, ...], generator: torch.Generator, device: torch.device) -> Iterator[Tensor]:
    while True:
        yield torch.randn(shape, generator=generator, pin_memory=device.type == "cuda").to(device, non_blocking=True)
