"""Turn Wan into a streaming generator of long, multi-shot video, as a LoRA or with --full.

    accelerate launch recipes/causal_forcing.py --output runs/teacher    # the bundled toy; runs on a CPU
    accelerate launch recipes/causal_forcing.py --stage consistency --init runs/teacher --output runs/few-step
    accelerate launch recipes/causal_forcing.py --stage dmd --init runs/few-step --output runs/student
    python recipes/generate.py --run runs/student --prompt "..." --then "..." --frames 961

The teacher stage is LongLive 2.0's: each block of frames learns to be denoised from the blocks before it. The others
are Causal Forcing's: `ode` or `consistency` cuts that teacher down to a few steps, and `dmd` then trains the student
on its own rollouts, by distribution matching against a bidirectional Wan.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar, Literal

import torch
from torch import Tensor

from reeltune.common import console, distill, rng, schedulers
from reeltune.common.causal import forcing, start, trajectories
from reeltune.common.causal.batches import MultiShotBatch, MultiShotClips
from reeltune.common.causal.cache import Window
from reeltune.common.causal.forcing import Network
from reeltune.common.causal.preparation import prepare_multishot
from reeltune.common.causal.recycling import Inputs, Recycler, RecyclingConfig
from reeltune.common.causal.rollout import frames_cached, self_rollout
from reeltune.common.causal.sampler import Sampler, Streaming
from reeltune.common.causal.shots import ShotConfig, video_frames
from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.models.wan.vae_stream import halo
from reeltune.common.run import Loss, Run, TrainConfig, launch
from reeltune.common.run.finished import read_run

GUIDANCE = {"ode": 6.0, "consistency": 3.0, "dmd": 4.0}
SCORED_LEVELS = 0.02, 0.98


@dataclass(frozen=True)
class Config(TrainConfig, ShotConfig, RecyclingConfig):
    """Train one stage of a causal Wan. docs/causal.md has the whole course."""

    stage: Literal["teacher", "ode", "consistency", "dmd"] = "teacher"
    """What to train: the many-step causal teacher, a few-step start from it (ode or consistency), or the student."""
    init: Path | None = None
    """The run to start from, or a LongLive or Causal Forcing model.pt. A run also lends its data, sizes and blocks."""
    forcing: Literal["teacher", "diffusion"] = "teacher"
    """In the teacher stage: whether a block sees the earlier ones clean, or each at its own noise level."""
    shift: float | None = None
    """Above 1, training and sampling favour noisier inputs. Default: the model's sampling shift."""
    timesteps: tuple[float, ...] | None = None
    """The student's steps, from 1000 down, used as they stand. Default: 1000 750 500 250 after --shift."""
    guidance: float | None = None
    """The teacher's guidance scale; 1 is none. Default: 6 for ode, 3 for consistency, 4 for dmd, else the model's."""
    solver_steps: int = 48
    """The teacher's steps: for a block of a sample video, and from noise to clip in the ode and consistency stages."""
    ode_clips: int = 2048
    """The ode stage solves this many trajectories, keeps them in the run folder, and then goes through them again."""
    generator_every: int = 5
    """In the dmd stage the student updates once in this many steps; the critic on every step."""
    critic_lr: float | None = None
    """The critic's learning rate. Default: --lr."""
    critic: str | None = None
    """The bidirectional model that the critic starts from. Default: the one that the teacher stage started from."""
    teacher: str | None = None
    """The bidirectional model that the dmd stage matches, such as Wan 2.1 14B. Default: --critic."""
    window: int | None = None
    """Latent frames that a block of a rollout sees, itself and the sinks included. Default: a training clip's."""
    sink: int | None = None
    """Of those, the stream's first frames, which stay for good. Default: one block."""
    shot_sink: bool = False
    """Keep the first frames of the newest shot too."""
    sample_latents: bool = False
    """Save samples as latents, not as videos."""

    fixed: ClassVar = (
        *TrainConfig.fixed,
        *("stage", "init", "block_frames", "independent_first_frame", "start_image", "timesteps"),
    )

    @property
    def scale(self) -> float:
        """Of the guidance under which a student's teacher runs."""
        return self.guidance or GUIDANCE[self.stage]

    def check_stage(self) -> None:
        self.check_recycling()
        if self.stage != "teacher" and (self.error_recycling or self.forcing != "teacher"):
            raise UserError(f"--error-recycling and --forcing are for --stage teacher. Leave them out of {self.stage}.")
        least = {"shift": 1e-3, "guidance": 1, "solver_steps": 2, "ode_clips": 1, "generator_every": 1}
        for name, bound in (least | {"critic_lr": 1e-30}).items():
            if (value := getattr(self, name)) is not None and not bound <= value < math.inf:
                raise UserError(f"--{name.replace('_', '-')} is {value}; it must be {bound:g} or more.")
        if self.stage != "dmd" and self.teacher:
            console.warn(f"--teacher acts only in --stage dmd, not in {self.stage}. A causal teacher comes by --init.")
        if self.stage == "dmd" and 0 < self.steps < self.generator_every:
            console.warn(f"The student's first update is at step {self.generator_every}, after --steps {self.steps}.")


class Teacher:
    """Flow matching for each block at its own noise level, given the blocks before it."""

    build = staticmethod(start.alone)

    def __init__(
        self, cfg: Config, how: Streaming, run: Run, reels: MultiShotClips, *models: wan.WanTransformer
    ) -> None:
        self.cfg, self.how, self.reels, self.recycler = cfg, how, reels, None
        self.student = run.train("transformer", models[0])
        if cfg.error_recycling:
            self.recycler = Recycler(cfg, run.world, cfg.blocks, reels.shape, models[0].compute_dtype)
            run.keep("errors", self.recycler)

    def velocity(self, batch: MultiShotBatch, sigma: Tensor, inputs: Inputs) -> Tensor:
        noisy = schedulers.add_noise(inputs.latents, inputs.noise, batch.script.per_frame(sigma))
        if self.cfg.forcing == "diffusion":
            return forcing.diffusion_forced(self.student.model, noisy, sigma, batch.script)
        return forcing.teacher_forced(self.student.model, noisy, sigma, batch.script, inputs.context)

    def loss(self, step: int, batch: MultiShotBatch) -> Loss:
        levels, noise = batch.per_block("sigma"), batch.normal("noise")
        sigma = schedulers.shift(levels, self.how.shift).to(noise.device, non_blocking=True)
        inputs = Inputs(batch.latents, noise, context=batch.latents)
        if self.recycler:
            inputs = self.recycler.spoil(step, batch, levels, noise)
        velocity, per_frame = self.velocity(batch, sigma, inputs), batch.script.per_frame(sigma)
        if self.recycler and not self.reels.probing:
            self.recycler.collect(step, batch, levels, per_frame, inputs, velocity)
        target = inputs.noise - batch.latents  # from the noise as it was used, to the clip as it really is
        weight = schedulers.bell_weight(per_frame, self.how.shift)[:, None, :, None, None]
        return Loss(batch.mean(weight * (velocity - target).square()), batch.names, sigma)

    def fixed_loss(self, batch: MultiShotBatch, sigma: Tensor) -> Loss:
        """For evaluation: at a given level, with no weights and no errors."""
        noise = batch.normal("noise")
        velocity = self.velocity(batch, sigma, Inputs(batch.latents, noise, context=batch.latents))
        return Loss(batch.mean((velocity - (noise - batch.latents)).square()), batch.names, sigma)

    def step(self, step: int) -> dict[str, float]:
        return self.student.update(step, (self.loss(step, batch) for batch in self.reels.at(step)))


def predict(student: Network, batch: MultiShotBatch, noisy: Tensor, sigma: Tensor) -> Tensor:
    """Each block's clean latents, from its noisy ones and the real clip before it."""
    velocity = forcing.teacher_forced(student, noisy, sigma, batch.script, batch.latents)
    return schedulers.predict_clean(noisy, velocity, sigma)


def guided(teacher: Network, batch: MultiShotBatch, negative: Tensor, scale: float) -> distill.Velocity:
    """The causal teacher's velocity for each block, given the real clip before it."""
    return forcing.guided(partial(forcing.teacher_forced, teacher, clean=batch.latents), batch.script, negative, scale)


class Ode:
    """From any of its levels on a path of the teacher, the student jumps to where that path ends."""

    build = staticmethod(start.with_frozen_start)

    def __init__(
        self, cfg: Config, how: Streaming, run: Run, reels: MultiShotClips, *models: wan.WanTransformer
    ) -> None:
        self.cfg, self.how, self.reels = cfg, how, reels
        self.student = run.train("student", models[0])
        self.teacher = partial(run.frozen("teacher", models[1]), adapters=("start",))
        self.paths = trajectories.kept_in(run.folder, cfg, how, reels, run.world, models[0].compute_dtype, self.solve)

    def solve(self, batch: MultiShotBatch, noise: Tensor) -> Tensor:
        teacher = guided(self.teacher, batch, self.reels.negative, self.cfg.scale)
        return trajectories.solve(teacher, noise, self.how.sigmas, self.how.shift, self.cfg.solver_steps)

    def loss(self, batch: MultiShotBatch, states: Tensor) -> Loss:
        """`states` [batch, levels + 1, ...] runs from the noise to the path's end."""
        index = (batch.uniform("state") * len(self.how.sigmas)).long()
        noisy, sigma = states[torch.arange(len(index)), index], states.new_tensor(self.how.sigmas)[index]
        gap = predict(self.student.model, batch, noisy, sigma) - states[:, -1]
        return Loss(batch.mean(gap.square()), batch.names, sigma)

    def step(self, step: int) -> dict[str, float]:
        return self.student.update(step, (self.loss(batch, states) for batch, states in self.paths.at(step)))


class Consistency:
    """The student predicts the clip that its moving average predicts one step of the teacher later."""

    build = staticmethod(start.with_frozen_start)

    def __init__(
        self, cfg: Config, how: Streaming, run: Run, reels: MultiShotClips, *models: wan.WanTransformer
    ) -> None:
        self.cfg, self.how, self.reels = cfg, how, reels
        self.student = run.train("student", models[0])
        self.teacher = partial(run.frozen("teacher", models[1]), adapters=("start",))

    def pair(self, batch: MultiShotBatch) -> tuple[MultiShotBatch, Tensor, Tensor, Tensor]:
        """The arguments of `loss`."""
        steps = self.cfg.solver_steps
        index = (batch.uniform("sigma") * (steps - 1)).floor()
        sigma, lower = (schedulers.shift(1 - (index + ahead) / steps, self.how.shift) for ahead in (0, 1))
        noisy = schedulers.add_noise(batch.latents, batch.normal("noise"), sigma)
        velocity = guided(self.teacher, batch, self.reels.negative, self.cfg.scale)(noisy, sigma)
        stepped = schedulers.predict_clean(noisy, velocity, sigma - lower)  # Euler's step, down to `lower`
        return batch, noisy, sigma, predict(self.student.model, batch, stepped, lower)

    def loss(self, batch: MultiShotBatch, noisy: Tensor, sigma: Tensor, target: Tensor) -> Loss:
        gap = predict(self.student.model, batch, noisy, sigma) - target
        return Loss(batch.mean(gap.square()), batch.names, sigma)

    def step(self, step: int) -> dict[str, float]:
        with self.student.evaluating():  # swaps the moving average in, once for all micro-batches
            pairs = [self.pair(batch) for batch in self.reels.at(step)]
        return self.student.update(step, (self.loss(*pair) for pair in pairs))


class Dmd:
    """Distribution matching, as in dmd_distill.py, on clips that the student rolls out from its own cache."""

    build = staticmethod(start.with_scorers)

    def __init__(
        self, cfg: Config, how: Streaming, run: Run, reels: MultiShotClips, *models: wan.WanTransformer
    ) -> None:
        self.cfg, self.how, self.reels = cfg, how, reels
        self.student = run.train("student", models[0], adapter="default")
        self.critic = run.train("critic", models[1], adapter="critic", lr=cfg.critic_lr, ema_decay=0, export=False)
        self.fake = partial(forcing.bidirectional, partial(self.critic.model, adapters=("critic",)))
        self.real = partial(forcing.bidirectional, partial(run.frozen("teacher", models[2]), adapters=()))

    def scored(self, step: int, batch: MultiShotBatch, role: str) -> tuple[Tensor, Tensor, Tensor]:
        """A rollout's predicted frames, and the noise and level at which they are scored. All ranks stop alike."""
        steps = 1 + int(torch.randint(len(self.how.sigmas), (), generator=rng.generator(self.cfg.seed, step, role)))
        noises = [batch.normal(f"{role} input {index}") for index in range(steps)]
        sample = self_rollout(self.student.model, batch.script, self.how.window, self.how.sigmas[:steps], noises)
        sigma = schedulers.shift(batch.uniform(f"{role} sigma"), self.how.shift).clamp(*SCORED_LEVELS)
        return sample[:, :, batch.script.given :], batch.normal(f"{role} noise")[:, :, batch.script.given :], sigma

    def generator_loss(self, step: int, batch: MultiShotBatch) -> Loss:
        sample, noise, sigma = self.scored(step, batch, "generator")
        teacher = forcing.guided(self.real, batch.script, self.reels.negative, self.cfg.scale)
        critic = partial(self.fake, script=batch.script)
        return Loss(distill.generator_loss(sample, noise, sigma, teacher, critic), batch.names, sigma)

    def critic_loss(self, step: int, batch: MultiShotBatch) -> Loss:
        with torch.no_grad():
            sample, noise, sigma = self.scored(step, batch, "critic")
        critic = partial(self.fake, script=batch.script)
        return Loss(distill.critic_loss(sample, noise, sigma, critic), batch.names, sigma)

    def step(self, step: int) -> dict[str, float]:
        logged: dict[str, float] = {}
        if step % self.cfg.generator_every == 0:
            stats = self.student.update(step, (self.generator_loss(step, batch) for batch in self.reels.at(step)))
            logged |= {f"generator_{name}": value for name, value in stats.items()}
        stats = self.critic.update(step, (self.critic_loss(step, batch) for batch in self.reels.at(step)))
        return logged | stats | {"critic_loss": stats["loss"]}


Stage = Teacher | Ode | Consistency | Dmd
STAGES: dict[str, type[Stage]] = {"teacher": Teacher, "ode": Ode, "consistency": Consistency, "dmd": Dmd}


def resolve_config(cfg: Config) -> tuple[Config, wan.WanSpec, Streaming]:
    """The flags completed from --init and the model, and how the result will be sampled. Mistakes end here."""
    if cfg.init and cfg.init.expanduser().is_file():
        cfg = start.from_file(cfg)
    elif cfg.init:
        earlier = read_run(cfg.init, "--init")
        cfg = start.from_run(cfg, earlier.settings, earlier.weights)
        if cfg.stage != "teacher" and "block_frames" not in earlier.settings:
            console.warn(f"--init {cfg.init} is not causal, as --stage {cfg.stage} expects. Run --stage teacher first.")
    elif cfg.stage != "teacher":
        console.warn(f"--stage {cfg.stage} has no --init, so --model itself must be causal already.")
    spec = wan.read_spec(cfg.model, cfg.base_model)
    start.check_model(spec)
    if cfg.frames is None and "frames" not in spec.defaults and cfg.block_frames > 0:
        sizes = cfg.blocks.covering(spec.frames + 1, spec)  # the model's usual length, cut to whole blocks
        cfg = replace(cfg, frames=video_frames(sum(sizes[:-1] or sizes), spec))
    cfg = cfg.for_model(spec, f"causal_{cfg.stage}")
    if cfg.stage == "consistency" and not cfg.ema_decay and "ema_decay" not in cfg.given:
        cfg = replace(cfg, ema_decay=0.99)
    cfg.check_stage()

    shift = cfg.shift or spec.shift_at(*cfg.clip_size(spec)[1:])
    usual = 1000, *(1000 * schedulers.shift(n / 4, shift) for n in (3, 2, 1))
    sigmas = distill.check_timesteps(cfg.timesteps or usual)
    seen = sum(cfg.sizes(spec)) if cfg.window is None else cfg.window
    window = Window.checked(seen, cfg.sink, cfg.shot_sink, cfg.block_frames)
    how = Streaming(cfg.blocks, window, shift, cfg.scene_cut_prefix, cfg.start_image)
    if cfg.stage == "teacher":
        return cfg, spec, replace(how, steps=cfg.solver_steps, guidance=cfg.guidance)
    return cfg, spec, replace(how, sigmas=sigmas)


def main(cfg: Config) -> None:
    cfg, spec, how = resolve_config(cfg)
    rolls_out = cfg.stage == "dmd"
    models = STAGES[cfg.stage].build(cfg, spec)  # checks the flags against the architecture; loads no weights

    with Run(cfg, spec, recipe="causal_forcing", inputs=start.identities(models, cfg.init_lora)) as run:
        reels = prepare_multishot(
            cfg,
            wan.Encoder(spec),
            run.world,
            halo=halo(spec),
            prompts_only=rolls_out and not cfg.start_image,
            trains=cfg.steps > 0,
            window=how.window.frames,
            teacher_forced=cfg.forcing == "teacher" and not rolls_out,
        )
        stage = STAGES[cfg.stage](cfg, how, run, reels, *models)
        sample = partial(run.sample, sampler=Sampler(spec, stage.student.model, how), latents=cfg.sample_latents)
        run.metadata = how.metadata()
        cached = frames_cached(reels.sizes, how.window) if rolls_out else 0, how.frames_cached(spec)

        # From the newest checkpoint; step 0 only evaluates the starting point.
        for step in run.steps(reels, rehearse=(cfg.generator_every if rolls_out else 1,), cached_frames=cached):
            if step > 0:
                run.log(step, stage.step(step))
            if isinstance(stage, Teacher) and run.due(step, cfg.eval_every):
                with stage.student.evaluating():
                    losses = (stage.fixed_loss(batch, sigma) for batch, sigma in reels.at_fixed_noise())
                    run.log(step, {reels.eval_name: run.mean(losses)})
            if run.due(step, cfg.sample_every):
                with stage.student.evaluating():
                    sample(step, prompts=reels.prompts, measure=distill.motion)
                if cfg.ema_decay and step > cfg.ema_start:
                    sample(step, prompts=reels.prompts, measure=distill.motion, suffix="-live")
            if run.due(step, cfg.save_every):
                run.save(step)


if __name__ == "__main__":
    launch(main, Config)
