"""Another diffusers video model: a LoRA for LTX-Video, through a family that is defined in this file.

accelerate launch recipes/examples/ltx_video.py --model Lightricks/LTX-Video --data clips/ --output runs/ltx
python recipes/generate.py --run runs/ltx --prompt "..."
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import LTXVideoTransformer3DModel
from diffusers.pipelines.ltx.pipeline_ltx import calculate_shift
from torch import Tensor, nn

from reeltune.common import data, schedulers
from reeltune.common.flags import Range
from reeltune.common.models.diffusers_family import DiffusersFamily, ModelInfo
from reeltune.common.models.spec import Spec, Tensors
from reeltune.common.run import Loss, Run, TrainConfig, launch


class LTXVideo(DiffusersFamily):
    """What is particular to LTX-Video. Each method does what diffusers' `LTXPipeline` does."""

    transformer_class = LTXVideoTransformer3DModel
    blocks = ("transformer_blocks",)

    def describe(self, config: Mapping[str, Any], vae: Any) -> ModelInfo:
        return ModelInfo(
            latent_channels=vae.config.latent_channels,
            spatial_scale=vae.spatial_compression_ratio,
            temporal_scale=vae.temporal_compression_ratio,
            size_multiple=vae.spatial_compression_ratio,  # a token is one latent: the patch size is 1
            fps=25,
            height=512,
            width=704,
            frames=161,
            sample_steps=50,
            guidance=3.0,
        )

    def velocity(
        self, transformer: Callable[..., Any], spec: Spec, latents: Tensor, sigma: Tensor, conditioning: Tensors
    ) -> Tensor:
        frames, height, width = latents.shape[2:]
        tokens = transformer(
            hidden_states=latents.flatten(2).transpose(1, 2),
            encoder_hidden_states=conditioning["prompt_embeds"],
            encoder_attention_mask=conditioning["prompt_mask"],
            timestep=1000 * sigma,
            num_frames=frames,
            height=height,
            width=width,
            rope_interpolation_scale=(spec.temporal_scale / spec.fps, spec.spatial_scale, spec.spatial_scale),
        ).sample
        return tokens.transpose(1, 2).reshape(latents.shape)

    def encode_text(self, components: Mapping[str, Any], captions: list[str], device: torch.device) -> list[Tensors]:
        tokenizer, t5 = components["tokenizer"], components["text_encoder"]
        tokens = tokenizer(captions, padding="max_length", max_length=128, truncation=True, return_tensors="pt")
        hidden = t5(tokens.input_ids.to(device)).last_hidden_state  # T5 sees the padding; only the transformer masks it
        masks = tokens.attention_mask.bool()
        return [{"prompt_embeds": states, "prompt_mask": mask} for states, mask in zip(hidden, masks, strict=True)]

    def encode_video(self, vae: Any, pixels: Tensor) -> Tensor:
        mean, std = vae.latents_mean.view(-1, 1, 1, 1), vae.latents_std.view(-1, 1, 1, 1)
        return (vae.encode(pixels).latent_dist.mode() - mean) * vae.config.scaling_factor / std

    def decode_video(self, vae: Any, latents: Tensor) -> Tensor:
        mean, std = vae.latents_mean.view(-1, 1, 1, 1), vae.latents_std.view(-1, 1, 1, 1)
        timestep = latents.new_zeros(len(latents)) if vae.config.timestep_conditioning else None
        return vae.decode(latents * std / vae.config.scaling_factor + mean, timestep).sample

    def set_timesteps(self, scheduler: Any, steps: int, latent_shape: Sequence[int]) -> None:
        config, tokens = scheduler.config, int(np.prod(latent_shape[1:]))
        mu = calculate_shift(
            tokens, config.base_image_seq_len, config.max_image_seq_len, config.base_shift, config.max_shift
        )
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=mu)


@dataclass(frozen=True)
class Config(TrainConfig):
    """Fine-tune LTX-Video on captioned clips."""

    shift: Annotated[float, Range(above=0)] = 3.0
    """Above 1, training favours noisier inputs."""


def flow_loss(dit: nn.Module, batch: data.Batch, sigma: Tensor) -> Loss:
    """Regress the velocity along the line from a clip (sigma 0) to noise (sigma 1)."""
    noise = batch.normal("noise")
    velocity = dit(schedulers.add_noise(batch.latents, noise, sigma), sigma, batch.conditioning)
    return Loss(F.mse_loss(velocity, noise - batch.latents), batch.names, sigma)


def main(cfg: Config) -> None:
    family = LTXVideo()
    spec = family.read_spec(cfg.model, cfg.base_model)
    cfg = cfg.for_model(spec)
    model = family.build(spec, cfg)

    with Run(cfg, spec, recipe="ltx_video") as run:
        clips = data.prepare(cfg, family.Encoder(spec), run.world)
        run.verify(clips, model)
        role = run.train(
            "transformer",
            model,
            optimizer=lambda named: torch.optim.AdamW(
                named.values(), cfg.lr, cfg.betas, cfg.eps, cfg.weight_decay, fused=True
            ),
        )
        sampler = family.Sampler(spec, role.model)

        def draw_sigma(batch: data.Batch) -> Tensor:
            return schedulers.draw_sigma(batch.uniform("sigma"), "logit-normal", cfg.shift)

        for step in run.steps(clips):
            if step > 0:
                losses = (flow_loss(role.model, batch, draw_sigma(batch)) for batch in clips.at(step))
                run.log(step, role.update(step, losses))
            if run.due(step, cfg.eval_every):
                with role.evaluating():
                    losses = (flow_loss(role.model, batch, sigma) for batch, sigma in clips.at_fixed_noise())
                    run.log(step, {clips.eval_name: run.mean(losses)})
            if run.due(step, cfg.sample_every):
                with role.evaluating():
                    run.sample(step, sampler, clips.prompts)
            if run.due(step, cfg.save_every):
                run.save(step)


if __name__ == "__main__":
    launch(main, Config)
