"""A LoRA for Wan with a projection head on hidden features, both trained with Muon.

accelerate launch recipes/examples/feature_head.py    # the bundled toy and its demo clips; runs on a CPU
accelerate launch recipes/examples/feature_head.py --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --data clips/ --block 8

The head aligns one block's features of the noisy clip with a representation of the clean clip, as in REPA (Yu et al.,
"Representation Alignment for Generation"). To stay short, the target here is the clean latents, where REPA has a
pretrained encoder's features. The head is exported to extras/head.safetensors; sampling does not need it.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reeltune.common import data, schedulers
from reeltune.common.flags import Range
from reeltune.common.models import wan
from reeltune.common.run import Loss, Run, TrainConfig, launch


@dataclass(frozen=True)
class Config(TrainConfig):
    """Fine-tune a Wan model with an alignment loss on hidden features."""

    block: Annotated[int, Range(at_least=0)] = 0
    """The block whose output the head reads, counted from 0."""
    alignment_weight: Annotated[float, Range(at_least=0)] = 0.5
    """The weight of the alignment loss beside the flow-matching loss."""
    optimizer: Literal["muon", "adamw"] = "muon"
    """Muon needs whole matrices, so with FSDP2, DeepSpeed or --full use adamw."""

    fixed: ClassVar = (*TrainConfig.fixed, "block")


def losses(cfg: Config, dit: nn.Module, head: nn.Module, batch: data.Batch, sigma: Tensor) -> tuple[Tensor, Tensor]:
    """The flow-matching loss, and the cosine distance between each token's projected features and its target."""
    noise = batch.normal("noise")
    noisy = schedulers.add_noise(batch.latents, noise, sigma)
    velocity, (features,) = dit(noisy, sigma, batch.conditioning, features=(cfg.block,))
    target = F.avg_pool3d(batch.latents, (1, 2, 2)).flatten(2).transpose(1, 2)  # a token is 2 x 2 latents
    alignment = 1 - F.cosine_similarity(head(features), target, dim=-1).mean()
    return F.mse_loss(velocity, noise - batch.latents), alignment


def main(cfg: Config) -> None:
    spec = wan.read_spec(cfg.model, cfg.base_model, files=cfg)
    cfg = cfg.for_model(spec)
    shift = spec.training_shift(None, cfg.clip_size(spec))
    model = wan.build(spec, cfg)
    model.check_features((cfg.block,))

    def optimizer(named: dict[str, Tensor]) -> torch.optim.Optimizer:
        if cfg.optimizer == "adamw":
            return torch.optim.AdamW(named.values(), cfg.lr, cfg.betas, cfg.eps, cfg.weight_decay, fused=True)
        return torch.optim.Muon(named.values(), cfg.lr, cfg.weight_decay, adjust_lr_fn="match_rms_adamw")

    with Run(cfg, spec, recipe="feature_head") as run:
        clips = data.prepare(cfg, wan.Encoder(spec), run.world)
        run.verify(clips, model)
        role = run.train("transformer", model, optimizer=optimizer)
        projection = nn.Linear(model.hidden_size, spec.latent_channels, bias=False)  # Muon takes only matrices
        head = run.train("head", projection, optimizer=optimizer)
        sampler = wan.Sampler(spec, role.model)

        def training_loss(batch: data.Batch) -> Loss:
            sigma = schedulers.draw_sigma(batch.uniform("sigma"), "uniform", shift)
            flow, alignment = losses(cfg, role.model, head.model, batch, sigma)
            return Loss(flow + cfg.alignment_weight * alignment, batch.names, sigma)

        for step in run.steps(clips):
            if step > 0:
                run.log(step, role.update(step, map(training_loss, clips.at(step)), also=[head]))
            if run.due(step, cfg.eval_every):
                with role.evaluating(), head.evaluating():
                    pairs = [losses(cfg, role.model, head.model, *inputs) for inputs in clips.at_fixed_noise()]
                flow, alignment = (run.mean(map(Loss, values)) for values in zip(*pairs, strict=True))
                run.log(step, {clips.eval_name: flow, "alignment_loss": alignment})
            if run.due(step, cfg.sample_every):
                with role.evaluating():
                    run.sample(step, sampler, clips.prompts)
            if run.due(step, cfg.save_every):
                run.save(step)


if __name__ == "__main__":
    launch(main, Config)
