"""Fine-tune Wan 2.2's high-noise and low-noise experts (text- or image-to-video, or Fun-Control).

    accelerate launch recipes/wan22_moe_low_high_noise.py    # the bundled toy as both experts; runs on a CPU
    accelerate launch recipes/wan22_moe_low_high_noise.py --model Wan-AI/Wan2.2-T2V-A14B-Diffusers --data clips/
    accelerate launch recipes/wan22_moe_low_high_noise.py --model Wan2.2-Fun-A14B-Control/ --data clips.csv \
        --experts low --sparsity 0.9

Each expert learns only the noise levels that it serves when sampling, with its own adapter and optimizer.
"""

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
from reeltune.common.run import Loss, Run, TrainConfig, launch


@dataclass(frozen=True)
class Config(TrainConfig, sparse.SparseConfig):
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

    fixed: ClassVar = (*TrainConfig.fixed, "experts", "sparsity")


def draw_sigma(cfg: Config, spec: wan.WanSpec, expert: wan.Expert, uniform: Tensor) -> Tensor:
    """Noise levels on the expert's side of the boundary, which applies after the shift."""
    shift = spec.training_shift(cfg.shift, cfg.clip_size(spec))
    return schedulers.draw_sigma(uniform, cfg.timestep_sampling, shift, *spec.noise_range(expert.component))


def flow_loss(dit: nn.Module, batch: data.Batch, sigma: Tensor) -> Loss:
    """Regress the velocity along the line from a clip (sigma 0) to noise (sigma 1)."""
    noise = batch.normal("noise")
    velocity = dit(schedulers.add_noise(batch.latents, noise, sigma), sigma, batch.conditioning)
    return Loss(F.mse_loss(velocity, noise - batch.latents), batch.names, sigma)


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
    spec = wan.with_experts(wan.read_spec(cfg.model, cfg.base_model, cfg.start_image))
    cfg = cfg.for_model(spec, "wan22_moe_low_high_noise")
    trained = [expert for key, expert in wan.EXPERTS.items() if cfg.experts in (key, "both")]
    shift = spec.training_shift(cfg.shift, cfg.clip_size(spec))
    if len(trained) == 2 and cfg.steps <= cfg.switch_every:
        console.warn(f"The low-noise expert first trains at step {cfg.switch_every + 1}, after --steps {cfg.steps}.")
    needed = list(wan.EXPERTS.values()) if cfg.sample_every else trained
    models = {expert: build(cfg, spec, expert, expert in trained) for expert in needed}

    def adamw(named: dict[str, Tensor]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(named.values(), cfg.lr, cfg.betas, cfg.eps, cfg.weight_decay, fused=True)

    with Run(cfg, spec, recipe="wan22_moe_low_high_noise") as run:
        same = ", and both start from the model's one transformer" if len(set(spec.transformers.values())) == 1 else ""
        console.say(f"The experts meet at sigma {spec.boundary}{same}. Noise levels are shifted by {shift:g}.")
        clips = data.prepare(cfg, wan.Encoder(spec), run.world)
        swap = len(needed) == 2  # if the GPU is too small for both, the idle one is offloaded
        roles = {e: run.train(e.name, models[e], optimizer=adamw, takes_turns=swap) for e in trained}
        dits = [roles[e].model if e in roles else run.frozen(e.name, models[e], takes_turns=swap) for e in needed]

        # Discarded steps probe memory first. Then the loop goes on from the newest checkpoint; step 0 only evaluates.
        for step in run.steps(clips, probe_steps=(1, cfg.switch_every + 1)[: len(trained)]):
            for role in roles.values():
                role.model.sparsity = cfg.sparsity_at(step)
            run.metadata = sparse.metadata(cfg.sparsity_at(step))
            if step > 0:
                expert = trained[(step - 1) // cfg.switch_every % len(trained)]
                losses = (
                    flow_loss(roles[expert].model, batch, draw_sigma(cfg, spec, expert, batch.uniform("sigma")))
                    for batch in clips.at(step)
                )
                stats = roles[expert].update(step, losses)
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
