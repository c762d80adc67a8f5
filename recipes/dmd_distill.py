"""Distil Wan into a few-step student by distribution matching (DMD2), as a LoRA or with --full.

    accelerate launch recipes/dmd_distill.py    # the bundled toy, from prompts alone; runs on a CPU
    accelerate launch recipes/dmd_distill.py --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --data clips/
    accelerate launch recipes/dmd_distill.py --model ... --data prompts.txt --style-lora runs/my-style

The critic (the fake score) learns to denoise the student's samples. Every few steps, the student (the generator) moves
its samples along the difference between the teacher's denoising (the real score) and the critic's. With LoRA all three
are one frozen model under different adapters.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor

from reeltune import ASSETS
from reeltune.common import data, distill, rng, schedulers
from reeltune.common.attention import sparse
from reeltune.common.errors import UserError
from reeltune.common.flags import Range
from reeltune.common.models import wan
from reeltune.common.models.wan import dmd_models
from reeltune.common.run import Loss, Role, Run, TrainConfig, launch


@dataclass(frozen=True)
class Config(TrainConfig, sparse.SparseConfig, dmd_models.DMDConfig):
    """Distil a Wan model into a few-step student, from clips or from prompts alone."""

    timesteps: tuple[float, ...] = (1000, 757, 522)
    """The student's steps, from 1000 down. --shift does not apply to them."""
    shift: Annotated[float, Range(above=0)] = 8.0
    """Above 1, teacher and critic score samples at higher noise levels."""
    sigma_clamp: tuple[float, float] = (0.02, 0.98)
    """The lowest and highest noise level at which they score, after the shift."""
    guidance: Annotated[float, Range(at_least=1)] = 4.5
    """The teacher's guidance scale, as in diffusers: 1 is none. FastVideo's number is 1 less."""
    style_lora: Path | None = None
    """A LoRA file or run to add to the teacher. Unless --teacher is given, the exported student includes it."""

    fixed: ClassVar = (*TrainConfig.fixed, "timesteps", "sparsity", "sparse_neighbours")


def adamw(cfg: Config, lr: float, named: dict[str, Tensor]) -> torch.optim.Optimizer:
    """The optimizer of the student and of the critic."""
    return torch.optim.AdamW(named.values(), lr, cfg.betas, cfg.eps, cfg.weight_decay, fused=True)


class Network:
    """The loaded student, critic or teacher. With Wan 2.2's two experts, the noise level picks the transformer."""

    def __init__(self, run: Run, name: str, model: dmd_models.DMDModel, *, dense: bool, **training: Any) -> None:
        """`training` is passed to `run.train`; without it the model is frozen. `dense` overrides --sparsity."""
        self.spec = model.spec
        self.roles: dict[str, Role] = {}
        self.forwards: dict[str, Callable[..., Tensor]] = {}
        experts = len(model.transformers) > 1  # if both do not fit on the GPU, the idle one waits in host memory
        labels = {expert.component: f"{name}_{expert.name}" if experts else name for expert in wan.EXPERTS.values()}
        for component, transformer in model.transformers.items():
            label = labels[component]
            if training:
                role = run.train(label, transformer, adapter=model.adapters[-1], takes_turns=experts, **training)
                self.roles[component], dit = role, role.model
            else:
                dit = run.frozen(label, transformer, takes_turns=experts)
            attention = transformer.dense(run.world.device) if dense else None
            self.forwards[component] = partial(dit, adapters=model.adapters, attention=attention)

    def at(self, sigma: float) -> Callable[..., Tensor]:
        """The forward pass of the expert that serves this noise level."""
        return self.forwards[self.spec.component_at(sigma)]

    def role_at(self, sigma: float) -> Role:
        """The trained role of that expert."""
        return self.roles[self.spec.component_at(sigma)]


@dataclass(frozen=True)
class Branch:
    """The random choices that decide which networks run. All ranks and micro-batches of an update share them."""

    sigmas: tuple[float, ...]
    """The student's noise levels, up to the step at which it exits with the sample."""
    score_sigma: float
    """A noise level that picks the teacher's and the critic's experts."""
    score_range: tuple[float, float]
    """The noise levels that those experts serve."""


@dataclass(frozen=True)
class Distillation:
    """The DMD2 method. `step` is one training step; the two losses' formulas are in common/distill.py."""

    cfg: Config
    clips: data.Clips
    student: Network
    critic: Network
    teacher: Network

    def branch(self, step: int, role: str) -> Branch:
        """Draw the student's exit step uniformly, and the scoring experts by their share of the shifted levels."""
        cfg = self.cfg
        exit_draw, score_draw = torch.rand(2, generator=rng.generator(cfg.seed, step, role))
        steps = 1 + int(exit_draw * len(cfg.timesteps))
        sigma = schedulers.draw_sigma(score_draw, "uniform", cfg.shift).item()
        edges = sorted({0.0, 1.0, self.teacher.spec.boundary or 1.0, self.critic.spec.boundary or 1.0})
        score_range = next((low, high) for low, high in pairwise(edges) if sigma < high)
        lowest, highest = cfg.sigma_clamp
        return Branch(tuple(t / 1000 for t in cfg.timesteps[:steps]), min(max(sigma, lowest), highest), score_range)

    def sample(self, batch: data.Batch, branch: Branch, role: str) -> Tensor:
        """One student step: on a noised clip, or without clips on its own earlier steps (backward simulation)."""
        denoise, sigma = distill.denoiser(self.student.at, batch.conditioning), branch.sigmas[-1]
        if self.clips.has_video:
            return denoise(torch.lerp(batch.latents, batch.normal(f"{role} input"), sigma), sigma)
        return distill.few_steps(denoise, branch.sigmas, lambda index: batch.normal(f"{role} input {index}"))

    def draw_sigma(self, batch: data.Batch, branch: Branch, role: str) -> Tensor:
        """Each sample's noise level for teacher and critic, within their experts' range: shifted, then clamped."""
        sigma = schedulers.draw_sigma(batch.uniform(f"{role} sigma"), "uniform", self.cfg.shift, *branch.score_range)
        return sigma.clamp(*self.cfg.sigma_clamp)

    def generator_loss(self, batch: data.Batch, branch: Branch, sigma: Tensor | None = None) -> Loss:
        sigma = self.draw_sigma(batch, branch, "generator") if sigma is None else sigma
        sample = self.sample(batch, branch, "generator")
        real_score, fake_score = self.teacher.at(branch.score_sigma), self.critic.at(branch.score_sigma)
        teacher = schedulers.guided(real_score, batch.conditioning, self.clips.negative, self.cfg.guidance)
        critic = partial(fake_score, conditioning=batch.conditioning)
        loss = distill.generator_loss(sample, batch.normal("generator noise"), sigma, teacher, critic)
        return Loss(loss, batch.names, sigma)

    def critic_loss(self, batch: data.Batch, branch: Branch) -> Loss:
        sigma = self.draw_sigma(batch, branch, "critic")
        with torch.no_grad():
            sample = self.sample(batch, branch, "critic")
        critic = partial(self.critic.at(branch.score_sigma), conditioning=batch.conditioning)
        return Loss(distill.critic_loss(sample, batch.normal("critic noise"), sigma, critic), batch.names, sigma)

    def eval_loss(self, batch: data.Batch, sigma: Tensor) -> Loss:
        """The generator loss of the student's last step, with teacher and critic at a given noise level."""
        branch = Branch(tuple(t / 1000 for t in self.cfg.timesteps), sigma[0].item(), (0.0, 1.0))
        return self.generator_loss(batch, branch, sigma)

    def step(self, step: int) -> dict[str, float]:
        """The student's update if it is due, then the critic's, on the same micro-batches."""
        logged: dict[str, float] = {}
        if step % self.cfg.generator_every == 0:
            branch = self.branch(step, "generator")
            losses = (self.generator_loss(batch, branch) for batch in self.clips.at(step))
            stats = self.student.role_at(branch.sigmas[-1]).update(step, losses)
            logged |= {f"generator_{name}": value for name, value in stats.items()}
        branch = self.branch(step, "critic")
        losses = (self.critic_loss(batch, branch) for batch in self.clips.at(step))
        stats = self.critic.role_at(branch.score_sigma).update(step, losses)
        roles = (*self.student.roles.values(), *self.critic.roles.values())
        logged |= stats | {"critic_loss": stats["loss"]}
        return logged | {f"{role.name}_updates": role.updates for role in roles}

    def probe_steps(self) -> list[int]:
        """For the memory probe: the first steps that, between them, update every expert of student and critic."""
        first: dict[Role, int] = {}
        for step in range(self.cfg.generator_every, 100 * self.cfg.generator_every, self.cfg.generator_every):
            first.setdefault(self.student.role_at(self.branch(step, "generator").sigmas[-1]), step)
            first.setdefault(self.critic.role_at(self.branch(step, "critic").score_sigma), step)
        return sorted(set(first.values()))


def check(cfg: Config, spec: wan.WanSpec) -> None:
    """Refuse the mistakes in the flags that a `Range` cannot express."""
    sigmas = distill.check_timesteps(cfg.timesteps)
    if len({spec.component_at(sigma) for sigma in sigmas}) < len(spec.transformers):
        raise UserError(f"--timesteps leaves the low-noise expert out. Add one below {1000 * (spec.boundary or 1):g}.")
    if not 0 < cfg.sigma_clamp[0] < cfg.sigma_clamp[1] <= 1:
        raise UserError("--sigma-clamp takes a lowest and a highest level between 0 and 1, such as 0.02 0.98.")
    cfg.warn_if_student_never_updates(cfg.steps)


def main(cfg: Config) -> None:
    spec = wan.read_spec(cfg.model, cfg.base_model, files=cfg)
    cfg = replace(cfg, data=cfg.data or (str(ASSETS / "demo-prompts.txt"),)).for_model(spec, "dmd_distill")
    check(cfg, spec)
    models = dmd_models.build(cfg, spec, teacher=cfg.teacher, critic=cfg.critic, style=cfg.style_lora)
    inputs = dmd_models.identities(models.critic, models.teacher, cfg.style_lora)

    with Run(cfg, spec, recipe="dmd_distill", inputs=inputs) as run:
        clips = data.prepare(cfg, wan.Encoder(spec), run.world, prompts_only_ok=True)
        run.verify(clips, *models.student.transformers.values())
        student = Network(run, "student", models.student, dense=False, optimizer=partial(adamw, cfg, cfg.lr))
        optimizer = partial(adamw, cfg, cfg.critic_lr or cfg.lr)
        critic = Network(run, "critic", models.critic, dense=True, optimizer=optimizer, ema_decay=0, export=False)
        teacher = Network(run, "teacher", models.teacher, dense=True)
        dmd = Distillation(cfg, clips, student, critic, teacher)
        decoder = wan.Sampler(spec, *(role.model for role in student.roles.values()))
        sampler = distill.FewStepSampler(student.at, cfg.timesteps, decoder)

        # Discarded steps probe memory first. Then the loop goes on from the newest checkpoint; step 0 only evaluates.
        for step in run.steps(clips, probe_steps=dmd.probe_steps()):
            for role in student.roles.values():
                role.model.sparsity = cfg.sparsity_at(step)
            run.metadata = {"timesteps": list(cfg.timesteps), **cfg.sparse_metadata(step)}
            if step > 0:
                run.log(step, dmd.step(step))
            if run.due(step, cfg.eval_every):
                with torch.no_grad():  # with the live weights, not the EMA: the critic has learnt their samples
                    losses = (dmd.eval_loss(batch, sigma) for batch, sigma in clips.at_fixed_noise())
                    run.log(step, {clips.eval_name: run.mean(losses)})
            if run.due(step, cfg.sample_every):
                with ExitStack() as stack:
                    for role in student.roles.values():
                        stack.enter_context(role.evaluating())
                    run.sample(step, sampler, clips.prompts, distill.motion)
            if run.due(step, cfg.save_every):
                run.save(step)


if __name__ == "__main__":
    launch(main, Config)
