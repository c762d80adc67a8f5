"""Fine-tune Wan 2.2's high-noise and low-noise experts (text- or image-to-video, or Fun-Control).

    accelerate launch recipes/wan22_moe_low_high_noise.py    # the bundled toy as both experts; runs on a CPU
    accelerate launch recipes/wan22_moe_low_high_noise.py --model Wan-AI/Wan2.2-T2V-A14B-Diffusers --data clips/
    accelerate launch recipes/wan22_moe_low_high_noise.py --model Wan2.2-Fun-A14B-Control/ --data clips.csv \
        --experts low --sparsity 0.9

Each expert learns only the noise levels that it serves when sampling, with its own adapter and optimizer.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reeltune.common import console, data, schedulers
from reeltune.common.attention import sparse
from reeltune.common.errors import UserError
from reeltune.common.flags import Range
from reeltune.common.models import wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.run import FineTuneConfig, Loss, Run, launch


@dataclass(frozen=True)
class Config(FineTuneConfig, sparse.SparseConfig):
    """Fine-tune one or both experts of a Wan 2.2 A14B model on captioned clips."""

    experts: Literal["both", "high", "low"] = "both"
    """Which experts train. Samples always use both."""
    switch_every: Annotated[int, Range(at_least=1)] = 10
    """Steps that one expert trains before switching to the other. --steps counts both experts' steps."""
    timestep_sampling: schedulers.Density = "uniform"
    """How noise levels are drawn, before the shift."""
    shift: Annotated[float | None, Range(above=0)] = None
    """Above 1, training favours noisier inputs. Default: the model's sampling shift."""
    start_image: bool = False
    """Train Fun-Control with each clip's first frame given, as well as its control video."""
    last_frame: bool = False
    """Give an image-to-video model each clip's last frame as well as its first."""

    fixed: ClassVar = (*FineTuneConfig.fixed, "experts", "sparsity", "sparse_neighbours")


def draw_sigma(cfg: Config, spec: wan.WanSpec, expert: wan.Expert, uniform: Tensor) -> Tensor:
    """Noise levels on the expert's side of the boundary, which applies after the shift."""
    shift = spec.training_shift(cfg.shift, cfg.clip_size(spec))
    return schedulers.draw_sigma(uniform, cfg.timestep_sampling, shift, *spec.noise_range(expert.component))


def flow_loss(dit: nn.Module, batch: data.Batch, sigma: Tensor) -> Loss:
    """Regress the velocity along the line from a clip (sigma 0) to noise (sigma 1)."""
    noise = batch.normal("noise")
    velocity = dit(schedulers.add_noise(batch.latents, noise, sigma), sigma, batch.conditioning)
    error = F.mse_loss(velocity, noise - batch.latents, reduction="none")
    if batch.loss_mask is not None:
        error = error * batch.loss_mask
    return Loss(error.mean(), batch.names, sigma)


def preservation_loss(dit: nn.Module, batch: data.Batch, sigma: Tensor, weight: float) -> Loss:
    """On the same noisy clip, hold the prediction for the class word to that of the model without its LoRA."""
    noisy = schedulers.add_noise(batch.latents, batch.normal("noise"), sigma)
    with torch.no_grad():
        base = dit(noisy, sigma, batch.class_conditioning, adapters=())
    return Loss(weight * F.mse_loss(dit(noisy, sigma, batch.class_conditioning), base), batch.names, sigma)


def build(cfg: Config, spec: wan.WanSpec, expert: wan.Expert, trains: bool) -> wan.WanTransformer:
    """An expert without its weights. One that only helps to make samples is left as the base model has it."""
    if not trains:
        model = wan.build(spec, ModelConfig(full=True, attention=cfg.attention), expert.component).requires_grad_(False)
        model.sparsity = cfg.sparsity if model.gated else None
        return model
    start = expert.own_lora(cfg.init_lora) if cfg.init_lora else None
    if cfg.init_lora and not start and cfg.experts == "both":
        raise UserError(
            f"--init-lora {cfg.init_lora} has no {expert.name}/ folder, and one file fits only one expert. "
            "Pass a folder with high_noise/ and low_noise/, or train one expert with --experts."
        )
    return wan.build(spec, replace(cfg, init_lora=start or cfg.init_lora), expert.component)


def main(cfg: Config) -> None:
    spec = wan.read_spec(cfg.model, cfg.base_model, cfg.start_image, files=cfg, last_image=cfg.last_frame)
    spec = wan.with_experts(spec)
    cfg = cfg.for_model(spec, "wan22_moe_low_high_noise")
    trained = [expert for key, expert in wan.EXPERTS.items() if cfg.experts in (key, "both")]
    shift = spec.training_shift(cfg.shift, cfg.clip_size(spec))
    if len(trained) == 2 and cfg.steps <= cfg.switch_every:
        console.warn(f"The low-noise expert first trains at step {cfg.switch_every + 1}, after --steps {cfg.steps}.")
    needed = list(wan.EXPERTS.values()) if cfg.sample_every else trained
    models = {expert: build(cfg, spec, expert, expert in trained) for expert in needed}

    def optimizer(named: dict[str, Tensor]) -> torch.optim.Optimizer:
        """AdamW, or what --optimizer names. Any other torch optimizer can take its place."""
        settings = {"lr": cfg.lr, "betas": cfg.betas, "eps": cfg.eps, "weight_decay": cfg.weight_decay}
        return cfg.optimizer_class(named.values(), **settings)

    with Run(cfg, spec, recipe="wan22_moe_low_high_noise") as run:
        same = ", and both start from the model's one transformer" if len(set(spec.transformers.values())) == 1 else ""
        console.say(f"The experts meet at sigma {spec.boundary}{same}. Noise levels are shifted by {shift:g}.")
        clips = data.prepare(cfg, wan.Encoder(spec), run.world)
        run.verify(clips, *(models[expert] for expert in trained))
        swap = len(needed) == 2  # if the GPU is too small for both, the idle one is offloaded
        roles = {e: run.train(e.name, models[e], optimizer=optimizer, takes_turns=swap) for e in trained}
        dits = [roles[e].model if e in roles else run.frozen(e.name, models[e], takes_turns=swap) for e in needed]

        def step_losses(step: int, expert: wan.Expert) -> Iterator[Loss]:
            for batch in clips.at(step):
                sigma = draw_sigma(cfg, spec, expert, batch.uniform("sigma"))
                yield flow_loss(roles[expert].model, batch, sigma)
                if cfg.preserve:  # a term with its own backward pass, so it takes no more memory
                    yield preservation_loss(roles[expert].model, batch, sigma, cfg.preserve)

        # Discarded steps probe memory first. Then the loop goes on from the newest checkpoint; step 0 only evaluates.
        for step in run.steps(clips, probe_steps=(1, cfg.switch_every + 1)[: len(trained)]):
            for role in roles.values():
                role.model.sparsity = cfg.sparsity_at(step)
            run.metadata = cfg.sparse_metadata(step)
            if step > 0:
                expert = trained[(step - 1) // cfg.switch_every % len(trained)]
                stats = roles[expert].update(step, step_losses(step, expert), terms=2 if cfg.preserve else 1)
                run.log(step, stats | {f"{expert.name}_loss": stats["loss"]})
            if run.due(step, cfg.eval_every):
                for expert, role in roles.items():
                    low, high = spec.noise_range(expert.component)
                    fixed = clips.at_fixed_noise([low + (high - low) * share for share in (0.25, 0.75)])
                    with role.evaluating():
                        losses = (flow_loss(role.model, batch, sigma) for batch, sigma in fixed)
                        run.log(step, {f"{expert.name}_{clips.eval_name}": run.mean(losses)})
            if run.due(step, cfg.sample_every):
                with ExitStack() as stack:
                    for role in roles.values():
                        stack.enter_context(role.evaluating())
                    run.sample(step, wan.Sampler(spec, *dits), clips.prompts)
            if run.due(step, cfg.save_every):
                run.save(step)


if __name__ == "__main__":
    launch(main, Config)
