"""Fine-tune HunyuanVideo, as a LoRA or with --full.

accelerate launch recipes/hunyuan_lora.py    # the bundled toy and its demo clips; runs on a CPU
accelerate launch recipes/hunyuan_lora.py --model hunyuanvideo-community/HunyuanVideo --data clips/
"""

from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reeltune.common import data, schedulers
from reeltune.common.flags import Range
from reeltune.common.models import hunyuan
from reeltune.common.run import Loss, Run, TrainConfig, launch


@dataclass(frozen=True)
class Config(TrainConfig):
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
    return Loss(F.mse_loss(velocity, noise - batch.latents), batch.names, sigma)


def main(cfg: Config) -> None:
    spec = hunyuan.read_spec(cfg.model, cfg.base_model)
    cfg = cfg.for_model(spec)
    shift, guidance = spec.shift if cfg.shift is None else cfg.shift, cfg.train_guidance
    model = hunyuan.build(spec, cfg)  # checks the flags against the architecture; loads no weights

    def adamw(named: dict[str, Tensor]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(named.values(), cfg.lr, cfg.betas, cfg.eps, cfg.weight_decay, fused=True)

    with Run(cfg, spec, recipe="hunyuan_lora") as run:
        clips = data.prepare(cfg, hunyuan.Encoder(spec), run.world)
        role = run.train("transformer", model, optimizer=adamw)
        sampler = hunyuan.Sampler(spec, role.model)

        def draw_sigma(batch: data.Batch) -> Tensor:
            return schedulers.draw_sigma(batch.uniform("sigma"), cfg.timestep_sampling, shift)

        # A discarded step probes memory first. Then the loop goes on from the newest checkpoint; step 0 only evaluates.
        for step in run.steps(clips):
            if step > 0:
                losses = (flow_loss(role.model, batch, draw_sigma(batch), guidance) for batch in clips.at(step))
                run.log(step, role.update(step, losses))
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
