"""Fine-tune Wan 2.1 (text- or image-to-video) or Wan 2.2 TI2V-5B, as a LoRA or with --full.

accelerate launch recipes/wan_lora.py    # the bundled toy and its demo clips; runs on a CPU
accelerate launch recipes/wan_lora.py --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --data clips/
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reeltune.common import data, schedulers
from reeltune.common.attention import sparse
from reeltune.common.errors import UserError
from reeltune.common.flags import Range
from reeltune.common.models import wan
from reeltune.common.run import Loss, Run, TrainConfig, launch


@dataclass(frozen=True)
class Config(TrainConfig, sparse.SparseConfig):
    """Fine-tune a Wan model on captioned clips."""

    timestep_sampling: schedulers.Density = "uniform"
    """How noise levels are drawn, before the shift."""
    shift: Annotated[float | None, Range(above=0)] = None
    """Above 1, training favours noisier inputs. Default: the model's sampling shift."""
    start_image: bool = False
    """Train TI2V-5B, which does both tasks, as image-to-video: each clip's first frame is given."""

    fixed: ClassVar = (*TrainConfig.fixed, "sparsity")


def flow_loss(dit: nn.Module, batch: data.Batch, sigma: Tensor) -> Loss:
    """Regress the velocity along the line from a clip (sigma 0) to noise (sigma 1)."""
    noise = batch.normal("noise")
    velocity = dit(schedulers.add_noise(batch.latents, noise, sigma), sigma, batch.conditioning)
    given = int("first_frame" in batch.conditioning)  # a given first frame is not predicted
    return Loss(F.mse_loss(velocity[:, :, given:], (noise - batch.latents)[:, :, given:]), batch.names, sigma)


def main(cfg: Config) -> None:
    spec = wan.read_spec(cfg.model, cfg.base_model, cfg.start_image)
    if len(spec.transformers) > 1:
        raise UserError(f"--model {cfg.model} has two experts. Train it with recipes/wan22_moe_low_high_noise.py.")
    cfg = cfg.for_model(spec)
    shift = spec.training_shift(cfg.shift, cfg.clip_size(spec))
    model = wan.build(spec, cfg)  # checks the flags against the architecture; loads no weights

    def adamw(named: dict[str, Tensor]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(named.values(), cfg.lr, cfg.betas, cfg.eps, cfg.weight_decay, fused=True)

    with Run(cfg, spec, recipe="wan_lora") as run:
        clips = data.prepare(cfg, wan.Encoder(spec), run.world)
        role = run.train("transformer", model, optimizer=adamw)
        sampler = wan.Sampler(spec, role.model)

        def draw_sigma(batch: data.Batch) -> Tensor:
            return schedulers.draw_sigma(batch.uniform("sigma"), cfg.timestep_sampling, shift)

        # A discarded step probes memory first. Then the loop goes on from the newest checkpoint; step 0 only evaluates.
        for step in run.steps(clips):
            role.model.sparsity = cfg.sparsity_at(step)
            run.metadata = sparse.metadata(role.model.sparsity)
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
