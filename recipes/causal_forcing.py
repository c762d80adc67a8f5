"""Turn Wan into a streaming generator of long, multi-shot video, as a LoRA or with --full.

    accelerate launch recipes/causal_forcing.py --output runs/teacher    # the bundled toy; runs on a CPU
    accelerate launch recipes/causal_forcing.py --stage consistency --init runs/teacher --output runs/few-step
    accelerate launch recipes/causal_forcing.py --stage dmd --init runs/few-step --output runs/student
    python recipes/generate.py --run runs/student --prompt "..." --then "..." --frames 961

The teacher stage is LongLive 2.0's teacher forcing: each block of frames learns to be denoised given the blocks before
it. The others are Causal Forcing's: `ode` or `consistency` distils that teacher into a few-step student, and `dmd` then
trains the student on its own rollouts (Self Forcing), by distribution matching against a bidirectional Wan.
`long` goes on from there with LongLive's streaming long tuning.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
from torch import Tensor

from reeltune.common import console, distill, rng, schedulers
from reeltune.common.causal import forcing, long, origins, rollout, stages, trajectories
from reeltune.common.causal.batches import MultiShotBatch, MultiShotClips, prepare_multishot
from reeltune.common.causal.config import RolloutConfig, StreamingConfig
from reeltune.common.causal.recycling import ErrorBuffer, Inputs, RecyclingConfig
from reeltune.common.causal.shots import video_frames
from reeltune.common.causal.stream import CausalSampler
from reeltune.common.errors import UserError
from reeltune.common.flags import Range
from reeltune.common.models import wan
from reeltune.common.models.wan.dmd_models import DMDConfig
from reeltune.common.models.wan.vae_stream import encoder_halo
from reeltune.common.run import Loss, Run, TrainConfig, launch
from reeltune.common.run.finished import read_run

DEFAULT_GUIDANCE = {"ode": 6.0, "consistency": 3.0, "dmd": 4.0, "long": 4.0}
SIGMA_CLAMP = 0.02, 0.98
"""The lowest and highest noise level at which DMD's teacher and critic score a sample."""


@dataclass(frozen=True)
class Config(TrainConfig, RolloutConfig, RecyclingConfig, DMDConfig):
    """Train one stage of a causal Wan. docs/causal.md explains the stages."""

    stage: Literal["teacher", "ode", "consistency", "dmd", "long"] = "teacher"
    """The many-step causal teacher, a few-step start from it (ode, consistency), or the student (dmd, then long)."""
    init: Path | None = None
    """The run to start from, which also gives its data, sizes and blocks; or with --origin, a released model.pt."""
    forcing: Literal["teacher", "diffusion"] = "teacher"
    """In the teacher stage: whether a block sees the earlier ones clean, or each at its own noise level."""
    guidance: Annotated[float | None, Range(at_least=1)] = None
    """The teacher's guidance scale; 1 is none. Default: 6 for ode, 3 for consistency, 4 for dmd, else the model's."""
    solver_steps: Annotated[int, Range(at_least=2)] = 48
    """The teacher's steps: for a block of a sample video, and from noise to clip in the ode and consistency stages."""
    ode_clips: Annotated[int, Range(at_least=1)] = 2048
    """The ode stage solves this many trajectories, keeps them in the run folder, and then goes through them again."""
    stream_frames: Annotated[int, Range(at_least=1)] = 957
    """In the long stage: the least length of a stream, in video frames."""
    switch_share: Annotated[float, Range(at_least=0, at_most=1)] = 1.0
    """In the long stage: the share of streams that change their prompt once."""
    sample_latents: bool = False
    """Save samples as latents, not as videos."""

    fixed: ClassVar = (
        *TrainConfig.fixed,
        *("stage", "block_frames", "independent_first_frame", "start_image"),
        *("timesteps", "first_timesteps", "noisy_cache", "student_solver"),
    )

    @property
    def teacher_guidance(self) -> float:
        """The guidance scale of the teacher that a student learns from."""
        return self.guidance or DEFAULT_GUIDANCE[self.stage]


def adamw(cfg: Config, lr: float, named: dict[str, Tensor]) -> torch.optim.Optimizer:
    """The optimizer of every model that trains."""
    return torch.optim.AdamW(named.values(), lr, cfg.betas, cfg.eps, cfg.weight_decay, fused=True)


class Teacher:
    """Flow matching for each block at its own noise level, given the blocks before it."""

    build = staticmethod(stages.build_student)

    def __init__(
        self, cfg: Config, streaming: StreamingConfig, run: Run, clips: MultiShotClips, *models: wan.WanTransformer
    ) -> None:
        self.cfg, self.streaming, self.clips = cfg, streaming, clips
        self.student = run.train("transformer", models[0], optimizer=partial(adamw, cfg, cfg.lr))
        self.errors = None
        if cfg.error_recycling:
            self.errors = ErrorBuffer(cfg, run.world, cfg.blocks, clips.shape, models[0].compute_dtype)
            run.keep("errors", self.errors)

    def velocity(self, batch: MultiShotBatch, sigma: Tensor, inputs: Inputs) -> Tensor:
        conditioning = batch.block_conditioning
        noisy = schedulers.add_noise(inputs.latents, inputs.noise, conditioning.per_frame(sigma))
        window = self.cfg.forced_window(self.streaming, self.clips.sizes)
        if self.cfg.forcing == "diffusion":
            return forcing.diffusion_forced(self.student.model, noisy, sigma, conditioning, window)
        return forcing.teacher_forced(self.student.model, noisy, sigma, conditioning, inputs.context, window)

    def loss(self, step: int, batch: MultiShotBatch) -> Loss:
        levels, noise = batch.per_block("sigma"), batch.normal("noise")
        sigma = schedulers.shift(levels, self.streaming.shift).to(noise.device, non_blocking=True)
        frame_sigma = batch.block_conditioning.per_frame(sigma)
        inputs = Inputs(batch.latents, noise, context=batch.latents)
        if self.errors:
            inputs = self.errors.inject(step, batch, levels, noise)
        velocity = self.velocity(batch, sigma, inputs)
        if self.errors and not self.clips.probing:  # the memory probe's steps are discarded
            self.errors.collect(step, batch, levels, frame_sigma, inputs, velocity)
        target = inputs.noise - batch.latents  # the noise with any injected errors, but the true clip
        weight = schedulers.bell_weight(frame_sigma, self.streaming.shift)[:, None, :, None, None]
        return Loss(batch.mean(weight * (velocity - target).square()), batch.names, sigma)

    def eval_loss(self, batch: MultiShotBatch, sigma: Tensor) -> Loss:
        """The loss at a given noise level, unweighted and with no injected errors."""
        noise = batch.normal("noise")
        velocity = self.velocity(batch, sigma, Inputs(batch.latents, noise, context=batch.latents))
        return Loss(batch.mean((velocity - (noise - batch.latents)).square()), batch.names, sigma)

    def step(self, step: int) -> dict[str, float]:
        return self.student.update(step, (self.loss(step, batch) for batch in self.clips.at(step)))


class FewStepStart:
    """What the ode and consistency stages share: a student and its causal teacher, teacher-forced on the real clip."""

    build = staticmethod(stages.build_student_and_teacher)

    def __init__(
        self, cfg: Config, streaming: StreamingConfig, run: Run, clips: MultiShotClips, *models: wan.WanTransformer
    ) -> None:
        student, teacher = models
        self.cfg, self.streaming, self.clips = cfg, streaming, clips
        self.window = cfg.forced_window(streaming, clips.sizes)
        self.student = run.train("student", student, optimizer=partial(adamw, cfg, cfg.lr))
        self.teacher = partial(run.frozen("teacher", teacher), adapters=("start",))

    def predict_clean(self, batch: MultiShotBatch, noisy: Tensor, sigma: Tensor) -> Tensor:
        """The student's prediction of each clean block. For a noisy cache, its context is noised to its last step."""
        conditioning, context, level = batch.block_conditioning, batch.latents, None
        if self.streaming.noisy_cache:
            last = [self.streaming.schedule.of(block)[-1] for block in range(len(conditioning.sizes))]
            level = context.new_tensor(last).expand(len(context), -1)
            context = schedulers.add_noise(context, batch.normal("context"), conditioning.per_frame(level))
        velocity = forcing.teacher_forced(self.student.model, noisy, sigma, conditioning, context, self.window, level)
        return schedulers.predict_clean(noisy, velocity, sigma)

    def guided_teacher(self, batch: MultiShotBatch) -> schedulers.Velocity:
        """The teacher's velocity with classifier-free guidance."""
        velocity = partial(forcing.teacher_forced, self.teacher, clean=batch.latents, window=self.window)
        return forcing.guided(velocity, batch.block_conditioning, self.clips.negative, self.cfg.teacher_guidance)


class Ode(FewStepStart):
    """ODE initialisation: from a state on one of the teacher's trajectories, the student predicts where it ends."""

    def __init__(
        self, cfg: Config, streaming: StreamingConfig, run: Run, clips: MultiShotClips, *models: wan.WanTransformer
    ) -> None:
        super().__init__(cfg, streaming, run, clips, *models)
        dtype = models[0].compute_dtype
        self.cache = trajectories.open_cache(
            run.folder, cfg, streaming, clips, run.world, dtype, self.solve, self.window
        )

    def solve(self, batch: MultiShotBatch, noise: Tensor) -> Tensor:
        levels, shift = self.streaming.levels, self.streaming.shift
        return trajectories.solve(self.guided_teacher(batch), noise, levels, shift, self.cfg.solver_steps)

    def loss(self, batch: MultiShotBatch, states: Tensor) -> Loss:
        """`states` [batch, steps + 1, ...] has the trajectory at each of the student's steps, and then its end."""
        index = (batch.uniform("state") * len(self.streaming.levels)).long()
        noisy, sigma = states[torch.arange(len(index)), index], states.new_tensor(self.streaming.levels)[index]
        error = self.predict_clean(batch, noisy, sigma) - states[:, -1]
        return Loss(batch.mean(error.square()), batch.names, sigma)

    def step(self, step: int) -> dict[str, float]:
        return self.student.update(step, (self.loss(batch, states) for batch, states in self.cache.at(step)))


class Consistency(FewStepStart):
    """Consistency distillation: the student matches its EMA's prediction from one teacher step further on."""

    def input_and_target(self, batch: MultiShotBatch) -> tuple[Tensor, Tensor, Tensor]:
        """A noised clip, its noise level, and the clean clip that the student should predict from it."""
        steps = self.cfg.solver_steps
        index = (batch.uniform("sigma") * (steps - 1)).floor()
        sigma = schedulers.shift(1 - index / steps, self.streaming.shift)
        next_sigma = schedulers.shift(1 - (index + 1) / steps, self.streaming.shift)
        noisy = schedulers.add_noise(batch.latents, batch.normal("noise"), sigma)
        velocity = self.guided_teacher(batch)(noisy, sigma)
        stepped = schedulers.predict_clean(noisy, velocity, sigma - next_sigma)  # one Euler step, to `next_sigma`
        return noisy, sigma, self.predict_clean(batch, stepped, next_sigma)

    def loss(self, batch: MultiShotBatch, noisy: Tensor, sigma: Tensor, target: Tensor) -> Loss:
        error = self.predict_clean(batch, noisy, sigma) - target
        return Loss(batch.mean(error.square()), batch.names, sigma)

    def step(self, step: int) -> dict[str, float]:
        with self.student.evaluating():  # swaps the EMA weights in, once for all micro-batches
            examples = [(batch, *self.input_and_target(batch)) for batch in self.clips.at(step)]
        return self.student.update(step, (self.loss(*example) for example in examples))


class Dmd:
    """Self Forcing: distribution matching, as in dmd_distill.py, on clips that the student rolls out by itself."""

    build = staticmethod(stages.build_dmd_models)

    def __init__(
        self, cfg: Config, streaming: StreamingConfig, run: Run, clips: MultiShotClips, *models: wan.WanTransformer
    ) -> None:
        student, critic, teacher = models
        self.cfg, self.streaming, self.clips = cfg, streaming, clips
        self.student = run.train("student", student, adapter="default", optimizer=partial(adamw, cfg, cfg.lr))
        optimizer = partial(adamw, cfg, cfg.critic_lr or cfg.lr)
        self.critic = run.train("critic", critic, adapter="critic", optimizer=optimizer, ema_decay=0, export=False)
        self.fake_score = partial(forcing.bidirectional, partial(self.critic.model, adapters=("critic",)))
        self.real_score = partial(forcing.bidirectional, partial(run.frozen("teacher", teacher), adapters=()))

    def batches(self, step: int) -> Iterator[MultiShotBatch]:
        return self.clips.at(step)

    def roll_out(self, batch: Any, role: str, noises: list[Tensor], exits: tuple[int, int]) -> Tensor:
        window, schedule = self.streaming.window, self.streaming.schedule
        return rollout.generate(self.student.model, batch.block_conditioning, window, schedule, noises, exits).sample

    def sample(self, step: int, batch: MultiShotBatch, role: str) -> tuple[Tensor, Tensor, Tensor]:
        """A rollout's generated frames, and the noise and the noise level with which they are scored."""
        streaming = self.streaming
        generator = rng.generator(self.cfg.seed, step, role)  # all ranks exit at the same denoising steps
        first = later = 1 + int(torch.randint(len(streaming.sigmas), (), generator=generator))
        if streaming.first_sigmas:
            first = 1 + int(torch.randint(len(streaming.first_sigmas), (), generator=generator))
        steps = len(streaming.levels) if streaming.noisy_cache else max(first, later)
        noises = [batch.normal(f"{role} input {index}") for index in range(steps)]
        clip = self.roll_out(batch, role, noises, (first, later))
        sigma = schedulers.shift(batch.uniform(f"{role} sigma"), streaming.shift).clamp(*SIGMA_CLAMP)
        given = batch.block_conditioning.given_frames
        return clip[:, :, given:], batch.normal(f"{role} noise")[:, :, given:], sigma

    def generator_loss(self, step: int, batch: MultiShotBatch) -> Loss:
        sample, noise, sigma = self.sample(step, batch, "generator")
        conditioning = batch.block_conditioning
        teacher = forcing.guided(self.real_score, conditioning, self.clips.negative, self.cfg.teacher_guidance)
        critic = partial(self.fake_score, conditioning=conditioning)
        return Loss(distill.generator_loss(sample, noise, sigma, teacher, critic), batch.names, sigma)

    def critic_loss(self, step: int, batch: MultiShotBatch) -> Loss:
        with torch.no_grad():
            sample, noise, sigma = self.sample(step, batch, "critic")
        critic = partial(self.fake_score, conditioning=batch.block_conditioning)
        return Loss(distill.critic_loss(sample, noise, sigma, critic), batch.names, sigma)

    def step(self, step: int) -> dict[str, float]:
        logged: dict[str, float] = {}
        if step % self.cfg.generator_every == 0:
            stats = self.student.update(step, (self.generator_loss(step, batch) for batch in self.batches(step)))
            logged |= {f"generator_{name}": value for name, value in stats.items()}
        stats = self.critic.update(step, (self.critic_loss(step, batch) for batch in self.batches(step)))
        return logged | stats | {"critic_loss": stats["loss"]}


class Long(Dmd):
    """Streaming long tuning: distribution matching on the latest clip of streams that go on from step to step."""

    def __init__(
        self, cfg: Config, streaming: StreamingConfig, run: Run, clips: MultiShotClips, *models: wan.WanTransformer
    ) -> None:
        super().__init__(cfg, streaming, run, clips, *models)
        spec, chunks = models[0].spec, stream_chunks(cfg, models[0].spec)
        self.streams = long.Streams(streaming, clips, spec, run.world.device, chunks, cfg.switch_share, cfg.seed)
        run.keep("streams", self.streams)

    def batches(self, step: int) -> Iterator[MultiShotBatch]:
        return self.streams.at(step)

    def roll_out(self, batch: long.StreamBatch, role: str, noises: list[Tensor], exits: tuple[int, int]) -> Tensor:
        window, schedule, model = self.streaming.window, self.streaming.schedule, self.student.model
        new = rollout.generate(model, batch.rollout_conditioning, window, schedule, noises, exits, batch.past)
        if role == "critic":  # the streams go on from the step's last rollout
            self.streams.extend(batch, new)
        return torch.cat([batch.overlap, new.sample], 2)

    def step(self, step: int) -> dict[str, float]:
        return super().step(step) | self.streams.end_step()


Stage = Teacher | Ode | Consistency | Dmd
STAGES: dict[str, type[Stage]] = {"teacher": Teacher, "ode": Ode, "consistency": Consistency, "dmd": Dmd, "long": Long}


def stream_chunks(cfg: Config, spec: wan.WanSpec) -> int:
    """The steps for which a stream of the long stage lasts."""
    return long.count_chunks(cfg.sizes(spec), len(cfg.blocks.covering(cfg.stream_frames, spec)), cfg.generator_every)


def resolve_config(cfg: Config) -> tuple[Config, wan.WanSpec]:
    """Fill in the unset flags from --origin, from --init and from the model, and check them."""
    cfg, earlier, own_model = stages.with_origin(stages.with_saved_context(cfg)), None, cfg.model is not None
    if cfg.init and cfg.init.expanduser().is_file():
        cfg = stages.init_from_file(cfg)
    elif cfg.init:
        earlier = read_run(cfg.init, "--init")
        cfg = stages.init_from_run(cfg, earlier.settings, earlier.weights)
        if cfg.stage != "teacher" and "block_frames" not in earlier.settings:
            console.warn(f"--init {cfg.init} is not causal, as --stage {cfg.stage} expects. Run --stage teacher first.")
    elif cfg.stage != "teacher" and not cfg.origin:
        console.warn(f"--stage {cfg.stage} has no --init, so --model itself must be causal already.")
    cfg = stages.with_bidirectional_critic(cfg)

    spec = origins.with_weights(wan.read_spec(cfg.model, cfg.base_model, files=cfg), cfg.origin)
    stages.check_model(spec)
    if earlier:
        earlier.check_model(spec, chosen=own_model)
    if cfg.frames is None and "frames" not in spec.defaults and cfg.block_frames > 0:
        sizes = cfg.blocks.covering(spec.frames + 1, spec)  # the model's usual length, cut to whole blocks
        cfg = replace(cfg, frames=video_frames(sum(sizes[:-1] or sizes), spec))
    cfg = cfg.for_model(spec, "causal_dmd" if cfg.stage == "long" else f"causal_{cfg.stage}")
    if cfg.stage == "consistency" and not cfg.ema_decay and "ema_decay" not in cfg.given:
        cfg = replace(cfg, ema_decay=0.99)

    if cfg.stage != "teacher" and (cfg.error_recycling or cfg.forcing != "teacher"):
        raise UserError(f"--error-recycling and --forcing are for --stage teacher. Leave them out of {cfg.stage}.")
    if cfg.stage == "long":
        stream_chunks(cfg, spec)  # refuses streams that are too short
    if cfg.stage in ("dmd", "long"):
        stages.check_critic(cfg)
        cfg.warn_if_student_never_updates(cfg.steps)
    elif cfg.teacher:
        console.warn(
            f"--teacher acts only in --stage dmd and long, not in {cfg.stage}. A causal teacher comes by --init."
        )
    return cfg, spec


def streaming_config(cfg: Config, spec: wan.WanSpec) -> StreamingConfig:
    """How this stage's model is rolled out and sampled. Its exports record this for generate.py."""
    streaming = cfg.streaming(spec)
    return streaming.as_teacher(cfg.solver_steps, cfg.guidance) if cfg.stage == "teacher" else streaming


def main(cfg: Config) -> None:
    cfg, spec = resolve_config(cfg)
    streaming = streaming_config(cfg, spec)
    is_dmd = cfg.stage in ("dmd", "long")
    models = STAGES[cfg.stage].build(cfg, spec)  # checks the flags against the architecture; loads no weights

    with Run(cfg, spec, recipe="causal_forcing", inputs=stages.identities(models, cfg.init_lora)) as run:
        clips = prepare_multishot(
            cfg,
            wan.Encoder(spec),
            run.world,
            halo=encoder_halo(spec),
            prompts_only=is_dmd and not cfg.start_image,
            trains=cfg.steps > 0,
            window=streaming.window.frames,
            teacher_forced=cfg.forcing == "teacher" and not is_dmd,
            cuts_anywhere=cfg.stage == "long",
        )
        run.verify(clips, models[0])
        if cfg.full_context and not is_dmd and streaming.window.frames < sum(clips.sizes):
            console.say("Training ignores --window, since this run has --full-context. --no-full-context applies it.")
        stage = STAGES[cfg.stage](cfg, streaming, run, clips, *models)
        sampler = CausalSampler(spec, stage.student.model, streaming)
        run.metadata = streaming.metadata()
        # For the memory plan: the KV caches of a training step and of a sample, and a step that updates every model.
        in_step = rollout.frames_cached(clips.sizes, streaming.window) if is_dmd else 0
        probe_steps = [cfg.generator_every if is_dmd else 1]
        if isinstance(stage, Long):  # a later chunk holds more than the first
            in_step, probe_steps = stage.streams.frames_cached(), [*probe_steps, 2 * cfg.generator_every]
        cached_frames = in_step, streaming.frames_cached(spec)

        # A discarded step probes memory first. Then the loop goes on from the newest checkpoint; step 0 only evaluates.
        for step in run.steps(clips, probe_steps=probe_steps, cached_frames=cached_frames):
            if step > 0:
                run.log(step, stage.step(step))
            if isinstance(stage, Teacher) and run.due(step, cfg.eval_every):
                with stage.student.evaluating():
                    losses = (stage.eval_loss(batch, sigma) for batch, sigma in clips.at_fixed_noise())
                    run.log(step, {clips.eval_name: run.mean(losses)})
            if run.due(step, cfg.sample_every):
                with stage.student.evaluating():
                    run.sample(step, sampler, clips.prompts, distill.motion, latents=cfg.sample_latents)
                if cfg.ema_decay and step > cfg.ema_start:  # also from the live weights, which now differ
                    run.sample(step, sampler, clips.prompts, distill.motion, latents=cfg.sample_latents, suffix="-live")
            if run.due(step, cfg.save_every):
                run.save(step)


if __name__ == "__main__":
    launch(main, Config)
