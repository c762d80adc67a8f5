"""Fine-tune HunyuanVideo, as a LoRA or with --full.

accelerate launch recipes/hunyuan_lora.py    # the bundled toy and its demo clips; runs on a CPU
accelerate launch recipes/hunyuan_lora.py --model hunyuanvideo-community/HunyuanVideo --data clips/
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reeltune.common import data, schedulers
from reeltune.common.flags import Range
from reeltune.common.models import hunyuan
from reeltune.common.run import FineTuneConfig, Loss, Run, launch


@dataclass(frozen=True)
class Config(FineTuneConfig):
    """Fine-tune HunyuanVideo on captioned clips."""

    timestep_sampling: schedulers.Density = "uniform"
    """How noise levels are drawn, before the shift."""
    shift: Annotated[float | None, Range(above=0)] = None
    """Above 1, training favours noisier inputs. Default: the model's sampling shift."""
    train_guidance: Annotated[float, Range(at_least=0)] = 1.0
    """The embedded guidance scale in training. Real clips are unguided, which is 1."""


def flow_loss(dit: nn.Module, batch: data.Batch, sigma: Tensor, guidance: float) -> Loss:
    """Regress the velocity along the line from a clip (sigma 0) to noise (sigma 1)."""
    noise = batch.normal("noise")
    conditioning = batch.conditioning | {"guidance": torch.full_like(sigma, guidance)}
    velocity = dit(schedulers.add_noise(batch.latents, noise, sigma), sigma, conditioning)
    error = F.mse_loss(velocity, noise - batch.latents, reduction="none")
    if batch.loss_mask is not None:
        error = error * batch.loss_mask
    return Loss(error.mean(), batch.names, sigma)


def preservation_loss(dit: nn.Module, batch: data.Batch, sigma: Tensor, guidance: float, weight: float) -> Loss:
    """On the same noisy clip, hold the prediction for the class word to that of the model without its LoRA."""
    noisy = schedulers.add_noise(batch.latents, batch.normal("noise"), sigma)
    conditioning = (batch.class_conditioning or {}) | {"guidance": torch.full_like(sigma, guidance)}
    with torch.no_grad():
        base = dit(noisy, sigma, conditioning, adapters=())
    return Loss(weight * F.mse_loss(dit(noisy, sigma, conditioning), base), batch.names, sigma)


def main(cfg: Config) -> None:
    spec = hunyuan.read_spec(cfg.model, cfg.base_model, files=cfg)
    cfg = cfg.for_model(spec)
    shift, guidance = spec.shift if cfg.shift is None else cfg.shift, cfg.train_guidance
    model = hunyuan.build(spec, cfg)  # checks the flags against the architecture; loads no weights

    def optimizer(named: dict[str, Tensor]) -> torch.optim.Optimizer:
        """AdamW, or what --optimizer names. Any other torch optimizer can take its place."""
        settings = {"lr": cfg.lr, "betas": cfg.betas, "eps": cfg.eps, "weight_decay": cfg.weight_decay}
        return cfg.optimizer_class(named.values(), **settings)

    with Run(cfg, spec, recipe="hunyuan_lora") as run:
        clips = data.prepare(cfg, hunyuan.Encoder(spec), run.world)
        run.verify(clips, model)
        role = run.train("transformer", model, optimizer=optimizer)
        sampler = hunyuan.Sampler(spec, role.model)

        def step_losses(step: int) -> Iterator[Loss]:
            for batch in clips.at(step):
                sigma = schedulers.draw_sigma(batch.uniform("sigma"), cfg.timestep_sampling, shift)
                yield flow_loss(role.model, batch, sigma, guidance)
                if cfg.preserve:  # a term with its own backward pass, so it takes no more memory
                    yield preservation_loss(role.model, batch, sigma, guidance, cfg.preserve)

        # A discarded step probes memory first. Then the loop goes on from the newest checkpoint; step 0 only evaluates.
        for step in run.steps(clips):
            if step > 0:
                run.log(step, role.update(step, step_losses(step), terms=2 if cfg.preserve else 1))
            if run.due(step, cfg.eval_every):
                with role.evaluating():
                    losses = (flow_loss(role.model, batch, sigma, guidance) for batch, sigma in clips.at_fixed_noise())
                    run.log(step, {clips.eval_name: run.mean(losses)})
            if run.due(step, cfg.sample_every):
                with role.evaluating():
                    run.sample(step, sampler, clips.prompts)
            if run.due(step, cfg.save_every):
                run.save(step)


if __name__ == "__main__":
    launch(main, Config)
