"""Fine-tune Wan 2.1 (text- or image-to-video) or Wan 2.2 TI2V-5B, as a LoRA or with --full.

accelerate launch recipes/wan_lora.py    # the bundled toy and its demo clips; runs on a CPU
accelerate launch recipes/wan_lora.py --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --data clips/
"""

from collections.abc import Iterator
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
from reeltune.common.run import FineTuneConfig, Loss, Run, launch


@dataclass(frozen=True)
class Config(FineTuneConfig, sparse.SparseConfig):
    """Fine-tune a Wan model on captioned clips."""

    timestep_sampling: schedulers.Density = "uniform"
    """How noise levels are drawn, before the shift."""
    shift: Annotated[float | None, Range(above=0)] = None
    """Above 1, training favours noisier inputs. Default: the model's sampling shift."""
    start_image: bool = False
    """Train TI2V-5B, which does both tasks, as image-to-video: each clip's first frame is given."""
    last_frame: bool = False
    """Give an image-to-video model each clip's last frame as well as its first."""
    imitate_steps: Annotated[int, Range(at_least=0)] = 0
    """With --sparsity: for this many steps the LoRA learns to match the dense model, and only then your clips."""

    fixed: ClassVar = (*FineTuneConfig.fixed, "sparsity", "sparse_neighbours")


def flow_loss(dit: nn.Module, batch: data.Batch, sigma: Tensor) -> Loss:
    """Regress the velocity along the line from a clip (sigma 0) to noise (sigma 1)."""
    noise = batch.normal("noise")
    velocity = dit(schedulers.add_noise(batch.latents, noise, sigma), sigma, batch.conditioning)
    error = F.mse_loss(velocity, noise - batch.latents, reduction="none")
    if batch.loss_mask is not None:
        error = error * batch.loss_mask
    given = int("first_frame" in batch.conditioning)  # a given first frame is not predicted
    return Loss(error[:, :, given:].mean(), batch.names, sigma)


def preservation_loss(dit: nn.Module, batch: data.Batch, sigma: Tensor, weight: float) -> Loss:
    """On the same noisy clip, hold the prediction for the class word to that of the model without its LoRA."""
    noisy = schedulers.add_noise(batch.latents, batch.normal("noise"), sigma)
    with torch.no_grad():
        base = dit(noisy, sigma, batch.class_conditioning, adapters=())
    return Loss(weight * F.mse_loss(dit(noisy, sigma, batch.class_conditioning), base), batch.names, sigma)


def imitation_loss(dit: wan.WanTransformer, batch: data.Batch, sigma: Tensor) -> Loss:
    """Regress the velocity of the dense model, which is the same one without its LoRA (as in SpargeAttention2)."""
    inputs = schedulers.add_noise(batch.latents, batch.normal("noise"), sigma), sigma, batch.conditioning
    with torch.no_grad():
        dense = dit(*inputs, adapters=(), attention=dit.dense(sigma.device))
    given = int("first_frame" in batch.conditioning)
    return Loss(F.mse_loss(dit(*inputs)[:, :, given:], dense[:, :, given:]), batch.names, sigma)


def main(cfg: Config) -> None:
    spec = wan.read_spec(cfg.model, cfg.base_model, cfg.start_image, files=cfg, last_image=cfg.last_frame)
    if len(spec.transformers) > 1:
        raise UserError(f"--model {cfg.model} has two experts. Train it with recipes/wan22_moe_low_high_noise.py.")
    cfg = cfg.for_model(spec)
    if cfg.imitate_steps and (cfg.sparsity is None or cfg.full):
        raise UserError("--imitate-steps is for a sparse LoRA. Add --sparsity, and leave out --full.")
    shift = spec.training_shift(cfg.shift, cfg.clip_size(spec))
    model = wan.build(spec, cfg)  # checks the flags against the architecture; loads no weights

    def optimizer(named: dict[str, Tensor]) -> torch.optim.Optimizer:
        """AdamW, or what --optimizer names. Any other torch optimizer can take its place."""
        settings = {"lr": cfg.lr, "betas": cfg.betas, "eps": cfg.eps, "weight_decay": cfg.weight_decay}
        return cfg.optimizer_class(named.values(), **settings)

    with Run(cfg, spec, recipe="wan_lora") as run:
        clips = data.prepare(cfg, wan.Encoder(spec), run.world)
        run.verify(clips, model)
        role = run.train("transformer", model, optimizer=optimizer)
        sampler = wan.Sampler(spec, role.model)

        def step_losses(step: int) -> Iterator[Loss]:
            loss = imitation_loss if step <= cfg.imitate_steps else flow_loss
            for batch in clips.at(step):
                sigma = schedulers.draw_sigma(batch.uniform("sigma"), cfg.timestep_sampling, shift)
                yield loss(role.model, batch, sigma)
                if cfg.preserve:  # a term with its own backward pass, so it takes no more memory
                    yield preservation_loss(role.model, batch, sigma, cfg.preserve)

        # A discarded step probes memory first. Then the loop goes on from the newest checkpoint; step 0 only evaluates.
        for step in run.steps(clips):
            role.model.sparsity = cfg.sparsity_at(step)
            run.metadata = cfg.sparse_metadata(step)
            if step > 0:
                run.log(step, role.update(step, step_losses(step), terms=2 if cfg.preserve else 1))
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
