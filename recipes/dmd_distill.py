"""Distil Wan into a few-step student by distribution matching (DMD2), as a LoRA or with --full.

    accelerate launch recipes/dmd_distill.py    # the bundled toy, from prompts alone; runs on a CPU
    accelerate launch recipes/dmd_distill.py --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --data clips/
    accelerate launch recipes/dmd_distill.py --model ... --data prompts.txt --style-lora runs/my-style

The critic learns to denoise the student's samples. Every few steps, the student moves its samples the way that the
teacher's denoising differs from the critic's. With LoRA all three are one frozen model under different adapters.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from reeltune import ASSETS
from reeltune.common import console, data, distill, rng, schedulers
from reeltune.common.attention import sparse
from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.models.wan import dmd_models
from reeltune.common.run import Loss, Role, Run, TrainConfig, launch


@dataclass(frozen=True)
class Config(TrainConfig, sparse.SparseConfig):
    """Distil a Wan model into a few-step student, from clips or from prompts alone."""

    timesteps: tuple[float, ...] = (1000, 757, 522)
    """The student's steps, from 1000 down. They are used as they stand: no shift applies to them."""
    shift: float = 8.0
    """Above 1, teacher and critic compare samples at higher noise levels."""
    sigma_clamp: tuple[float, float] = (0.02, 0.98)
    """The lowest and highest noise level at which they compare, after the shift."""
    guidance: float = 4.5
    """The teacher's guidance scale, as in diffusers: 1 is none. FastVideo's number is 1 less."""
    generator_every: int = 5
    """The student updates once in this many steps; the critic on every step."""
    critic_lr: float | None = None
    """The critic's learning rate. Default: --lr, which is the student's."""
    teacher: str | None = None
    """Another Wan model, of the same VAE and task, as the teacher. Default: --model."""
    critic: str | None = None
    """Likewise, the model that the critic starts from."""
    style_lora: Path | None = None
    """A LoRA file or run to add to the teacher. Unless --teacher is given, the exported student includes it."""
    export_every: int = 0
    """Steps between copies of the student alone in exports/, which are never rotated away; 0 makes none."""

    fixed: ClassVar = (*TrainConfig.fixed, "timesteps", "sparsity")


class Network:
    """Student, critic or teacher, loaded. With Wan 2.2's two experts, the noise level picks the transformer."""

    def __init__(
        self, run: Run, name: str, part: dmd_models.Part, *, trains: bool, dense: bool, **training: Any
    ) -> None:
        self.spec = part.spec
        self.roles: dict[str, Role] = {}
        self.calls: dict[str, Callable[..., Tensor]] = {}
        turns = len(part.models) > 1  # if the card is too small for both, the idle expert waits on the host
        labels = {expert.component: f"{name}_{expert.name}" if turns else name for expert in wan.EXPERTS.values()}
        for component, model in part.models.items():
            if trains:
                role = run.train(labels[component], model, adapter=part.adapters[-1], takes_turns=turns, **training)
                self.roles[component], dit = role, role.model
            else:
                dit = run.frozen(labels[component], model, takes_turns=turns)
            attention = model.dense(run.world.device) if dense else None  # None follows the model's sparsity
            self.calls[component] = partial(dit, adapters=part.adapters, attention=attention)

    def at(self, level: float) -> Callable[..., Tensor]:
        return self.calls[self.spec.component_at(level)]

    def role_at(self, level: float) -> Role:
        return self.roles[self.spec.component_at(level)]


@dataclass(frozen=True)
class Branch:
    """The choices that decide which networks run. All ranks and micro-batches of an update share them."""

    sigmas: tuple[float, ...]
    """The student's levels, up to the one at which it makes the sample."""
    score: float
    """A level of teacher and critic. It picks their experts."""
    span: tuple[float, float]
    """The levels that those experts serve."""


@dataclass(frozen=True)
class Distillation:
    """The method. `step` is one training step; the two losses are in common/distill.py."""

    cfg: Config
    clips: data.Clips
    student: Network
    critic: Network
    teacher: Network

    def branch(self, step: int, role: str) -> Branch:
        """Any of the student's steps is as likely to be trained; an expert, as its share of the shifted levels."""
        cfg = self.cfg
        for_student, for_scores = torch.rand(2, generator=rng.generator(cfg.seed, step, role))
        count = 1 + int(for_student * len(cfg.timesteps))
        level = schedulers.draw_sigma(for_scores, "uniform", cfg.shift).item()
        edges = sorted({0.0, 1.0, self.teacher.spec.boundary or 1.0, self.critic.spec.boundary or 1.0})
        span = next((low, high) for low, high in pairwise(edges) if level < high)
        least, most = cfg.sigma_clamp
        return Branch(tuple(t / 1000 for t in cfg.timesteps[:count]), min(max(level, least), most), span)

    def sample(self, batch: data.Batch, branch: Branch, role: str) -> Tensor:
        """One student step: on a noised clip, or without clips on its own earlier steps (backward simulation)."""
        denoise, level = distill.denoiser(self.student.at, batch.conditioning), branch.sigmas[-1]
        if self.clips.has_video:
            return denoise(torch.lerp(batch.latents, batch.normal(f"{role} input"), level), level)
        return distill.few_steps(denoise, branch.sigmas, lambda index: batch.normal(f"{role} input {index}"))

    def score_sigma(self, batch: data.Batch, branch: Branch, role: str) -> Tensor:
        """Each sample's level for teacher and critic, within what their experts serve: shifted, then clamped."""
        sigma = schedulers.draw_sigma(batch.uniform(f"{role} sigma"), "uniform", self.cfg.shift, *branch.span)
        return sigma.clamp(*self.cfg.sigma_clamp)

    def generator_loss(self, batch: data.Batch, branch: Branch, sigma: Tensor | None = None) -> Loss:
        sigma = self.score_sigma(batch, branch, "generator") if sigma is None else sigma
        sample = self.sample(batch, branch, "generator")
        teacher = distill.guided(
            self.teacher.at(branch.score), batch.conditioning, self.clips.negative, self.cfg.guidance
        )
        critic = partial(self.critic.at(branch.score), conditioning=batch.conditioning)
        loss = distill.generator_loss(sample, batch.normal("generator noise"), sigma, teacher, critic)
        return Loss(loss, batch.names, sigma)

    def critic_loss(self, batch: data.Batch, branch: Branch) -> Loss:
        sigma = self.score_sigma(batch, branch, "critic")
        with torch.no_grad():
            sample = self.sample(batch, branch, "critic")
        critic = partial(self.critic.at(branch.score), conditioning=batch.conditioning)
        return Loss(distill.critic_loss(sample, batch.normal("critic noise"), sigma, critic), batch.names, sigma)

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
        stats = self.critic.role_at(branch.score).update(step, losses)
        roles = (*self.student.roles.values(), *self.critic.roles.values())
        logged |= stats | {"critic_loss": stats["loss"]}
        return logged | {f"{role.name}_updates": role.updates for role in roles}

    def steps_of_every_role(self) -> list[int]:
        """The first steps that, between them, update each expert of the student and of the critic."""
        first: dict[Role, int] = {}
        for step in range(self.cfg.generator_every, 100 * self.cfg.generator_every, self.cfg.generator_every):
            first.setdefault(self.student.role_at(self.branch(step, "generator").sigmas[-1]), step)
            first.setdefault(self.critic.role_at(self.branch(step, "critic").score), step)
        return sorted(set(first.values()))

    def fixed_loss(self, batch: data.Batch, sigma: Tensor) -> Loss:
        """The generator loss of the student's last step, with teacher and critic at a given level."""
        branch = Branch(tuple(t / 1000 for t in self.cfg.timesteps), sigma[0].item(), (0.0, 1.0))
        return self.generator_loss(batch, branch, sigma)


def check(cfg: Config, spec: wan.WanSpec) -> None:
    levels, (least, most) = distill.check_timesteps(cfg.timesteps), cfg.sigma_clamp
    if len({spec.component_at(level) for level in levels}) < len(spec.transformers):
        raise UserError(f"--timesteps leaves the low-noise expert out. Add one below {1000 * (spec.boundary or 1):g}.")
    if not 0 < least < most <= 1:
        raise UserError("--sigma-clamp takes a lowest and a highest level between 0 and 1, such as 0.02 0.98.")
    critic_lr = cfg.lr if cfg.critic_lr is None else cfg.critic_lr
    positive = {"--shift": cfg.shift, "--generator-every": cfg.generator_every, "--critic-lr": critic_lr}
    for flag, value in positive.items():
        if not 0 < value < float("inf"):
            raise UserError(f"{flag} is {value}; it must be above 0.")
    if not 1 <= cfg.guidance < float("inf"):
        raise UserError(f"--guidance is {cfg.guidance}; it must be 1 (no guidance) or more.")
    if 0 < cfg.steps < cfg.generator_every:
        console.warn(f"The student's first update is at step {cfg.generator_every}, after --steps {cfg.steps}.")


def main(cfg: Config) -> None:
    spec = wan.read_spec(cfg.model, cfg.base_model)
    cfg = replace(cfg, data=cfg.data or (str(ASSETS / "demo-prompts.txt"),)).for_model(spec, "dmd_distill")
    check(cfg, spec)
    parts = dmd_models.build(cfg, spec, teacher=cfg.teacher, critic=cfg.critic, style=cfg.style_lora)

    with Run(cfg, spec, recipe="dmd_distill", inputs=dmd_models.identities(*parts[1:], cfg.style_lora)) as run:
        clips = data.prepare(cfg, wan.Encoder(spec), run.world, prompts_only_ok=True)
        student = Network(run, "student", parts[0], trains=True, dense=False)
        critic = Network(run, "critic", parts[1], trains=True, dense=True, lr=cfg.critic_lr, ema_decay=0, export=False)
        teacher = Network(run, "teacher", parts[2], trains=False, dense=True)
        dmd = Distillation(cfg, clips, student, critic, teacher)
        decoder = wan.Sampler(spec, *(role.model for role in student.roles.values()))
        sampler = distill.FewStepSampler(student.at, cfg.timesteps, decoder)

        # From the newest checkpoint; step 0 only evaluates the starting point.
        for step in run.steps(clips, rehearse=dmd.steps_of_every_role()):
            for role in student.roles.values():
                role.model.sparsity = cfg.sparsity_at(step)
            run.metadata = {"timesteps": list(cfg.timesteps), **sparse.metadata(cfg.sparsity_at(step))}
            if step > 0:
                run.log(step, dmd.step(step))
            if run.due(step, cfg.eval_every):
                with torch.no_grad():  # the live student: it is the one that the critic has learnt
                    losses = (dmd.fixed_loss(batch, sigma) for batch, sigma in clips.at_fixed_noise())
                    run.log(step, {clips.eval_name: run.mean(losses)})
            if run.due(step, cfg.sample_every):
                with ExitStack() as stack:
                    for role in student.roles.values():
                        stack.enter_context(role.evaluating())
                    run.sample(step, sampler, clips.prompts, distill.motion)
            if run.due(step, cfg.export_every):
                run.export(step)
            if run.due(step, cfg.save_every):
                run.save(step)


if __name__ == "__main__":
    launch(main, Config)
