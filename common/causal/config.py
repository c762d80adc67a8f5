"""How a causal model is rolled out: the training flags that say so, and the record that its exports keep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from reeltune.common import schedulers
from reeltune.common.causal.kv_cache import Window
from reeltune.common.causal.rollout import Schedule, StudentSolver
from reeltune.common.causal.shots import Blocks, ShotConfig
from reeltune.common.distill import check_timesteps
from reeltune.common.errors import UserError
from reeltune.common.flags import Range
from reeltune.common.models import wan

Origin = Literal[
    "self-forcing",
    "causal-forcing",
    "causal-forcing-framewise",
    "causal-forcing-2step",
    "causal-forcing-1step",
    "longlive-1",
    "longlive-2",
    "fastwan",
]
"""The projects whose released checkpoints `origins` describes."""


@dataclass(frozen=True)
class StreamingConfig:
    """How a causal model was trained, and so how it must be sampled. Its exports store this as metadata."""

    blocks: Blocks
    window: Window
    shift: float
    scene_cut_prefix: str
    start_image: bool = False
    sigmas: tuple[float, ...] = ()
    """A few-step student's noise levels. Without them, the model's solver runs."""
    steps: int | None = None
    """Solver steps for each block. Default: the model's."""
    guidance: float | None = None
    """The guidance scale with the solver. Default: the model's."""
    first_sigmas: tuple[float, ...] = ()
    solver: StudentSolver = "renoise"
    noisy_cache: bool = False

    @property
    def schedule(self) -> Schedule:
        """A few-step student's passes."""
        return Schedule(self.sigmas, self.first_sigmas, self.solver, self.noisy_cache)

    @property
    def levels(self) -> tuple[float, ...]:
        """Every noise level at which a student is called, from the highest down."""
        return tuple(sorted({*self.sigmas, *self.first_sigmas}, reverse=True))

    def as_teacher(self, steps: int, guidance: float | None) -> "StreamingConfig":
        """The same blocks and window for a model that is sampled by its solver, with guidance."""
        return replace(self, sigmas=(), first_sigmas=(), noisy_cache=False, steps=steps, guidance=guidance)

    def guidance_scale(self, spec: wan.WanSpec) -> float:
        """The scale of classifier-free guidance, where 1 is none. A few-step student is never guided."""
        if self.sigmas:
            return 1.0
        return spec.guidance if self.guidance is None else self.guidance

    def cache_count(self, spec: wan.WanSpec) -> int:
        """The number of KV caches: guidance needs a second one, under the negative prompt."""
        return 2 if self.guidance_scale(spec) > 1 else 1

    def frames_cached(self, spec: wan.WanSpec) -> int:
        """The most frames whose keys and values a sample holds. The sinks have a second copy of their keys."""
        return self.cache_count(spec) * (self.window.frames + self.window.sink)

    def metadata(self) -> dict[str, Any]:
        """The metadata for an export. Its keys are a file format, so they do not follow the fields' names."""
        window = self.window
        stored = {
            "blocks": {"frames": self.blocks.frames, "lone_first": self.blocks.lone_first},
            "window": {"frames": window.frames, "sink": window.sink, "shot_sink": window.shot_sink},
            "shift": self.shift,
            "scene_cut_prefix": self.scene_cut_prefix,
            "start_image": self.start_image,
            "sigmas": self.sigmas,
            "steps": self.steps,
            "guidance": self.guidance,
        }
        optional = {
            "fixed_sink": window.fixed_sink,
            "shot_gap": window.shot_gap,
            "recache": window.recache,
            "first_sigmas": self.first_sigmas,
            "unipc": self.solver == "unipc",
            "noisy_cache": self.noisy_cache,
        }
        return {"causal": stored | {key: value for key, value in optional.items() if value}}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> "StreamingConfig | None":
        """The config that an export stores, or None if its weights are not marked as causal."""
        if not (stored := metadata.get("causal")):
            return None
        blocks, window = stored["blocks"], stored["window"]
        return cls(
            blocks=Blocks(blocks["frames"], blocks["lone_first"]),
            window=Window(
                window["frames"],
                window["sink"],
                window["shot_sink"],
                fixed_sink=stored.get("fixed_sink", False),
                shot_gap=stored.get("shot_gap", 0),
                recache=stored.get("recache", False),
            ),
            shift=stored["shift"],
            scene_cut_prefix=stored["scene_cut_prefix"],
            start_image=stored["start_image"],
            sigmas=tuple(stored["sigmas"]),
            steps=stored["steps"],
            guidance=stored["guidance"],
            first_sigmas=tuple(stored.get("first_sigmas", ())),
            solver="unipc" if stored.get("unipc") else "renoise",
            noisy_cache=stored.get("noisy_cache", False),
        )


@dataclass(frozen=True)
class RolloutConfig(ShotConfig):
    """The flags that say how the model of a causal run goes from block to block."""

    origin: Origin | None = None
    """The project that released the checkpoint in --init or --model. It sets the flags below, and the blocks."""
    shift: Annotated[float | None, Range(at_least=1e-3)] = None
    """Above 1, training and sampling favour noisier inputs. Default: the model's sampling shift."""
    timesteps: tuple[float, ...] | None = None
    """The student's steps, from 1000 down. --shift does not apply to them. Default: 1000 750 500 250, shifted."""
    first_timesteps: tuple[float, ...] | None = None
    """The student's steps for a stream's first block. Default: --timesteps."""
    noisy_cache: bool = False
    """Cache the keys and values of the student's last step, which saves the pass on the clean block."""
    student_solver: StudentSolver = "renoise"
    """Between the student's steps: add fresh noise to its prediction, or take a step of UniPC."""
    window: int | None = None
    """Latent frames that a block sees, itself and the sinks included. Default: a training clip's."""
    sink: int | None = None
    """The attention sink: how many of the stream's first latent frames stay in the window. Default: one block."""
    shot_sink: bool = False
    """Keep the first frames of the current shot too."""
    fixed_sink: bool = False
    """The sinks keep their positions in time. Default: they move up to the recent frames."""
    shot_gap: Annotated[int, Range(at_least=0)] = 0
    """With --fixed-sink: positions in time that are skipped at each cut."""
    recache: bool = False
    """At a change of prompt, compute the window's keys and values again under the new one."""
    full_context: bool = False
    """In teacher forcing, a block sees all earlier ones: --window applies to rollouts only."""

    def forced_window(self, streaming: StreamingConfig, sizes: Sequence[int]) -> Window | None:
        """The window of teacher-forced passes on blocks of these sizes, or None if they see the whole clip."""
        return None if self.full_context or streaming.window.frames >= sum(sizes) else streaming.window

    def streaming(self, spec: wan.WanSpec) -> StreamingConfig:
        """How a few-step student with these flags is rolled out."""
        if self.shot_gap and (self.recache or not self.fixed_sink):
            raise UserError("--shot-gap needs --fixed-sink, and does not go with --recache.")
        if self.noisy_cache and (self.recache or self.student_solver != "renoise"):
            raise UserError("--noisy-cache goes with neither --recache nor --student-solver unipc. Leave one out.")
        shift = self.shift or spec.shift_at(*self.clip_size(spec)[1:])
        default_timesteps = 1000, *(1000 * schedulers.shift(sigma, shift) for sigma in (0.75, 0.5, 0.25))
        frames = sum(self.sizes(spec)) if self.window is None else self.window
        window = Window.checked(frames, self.sink, self.shot_sink, self.block_frames)
        return StreamingConfig(
            self.blocks,
            replace(window, fixed_sink=self.fixed_sink, shot_gap=self.shot_gap, recache=self.recache),
            shift,
            self.scene_cut_prefix,
            self.start_image,
            sigmas=check_timesteps(self.timesteps or default_timesteps),
            first_sigmas=check_timesteps(self.first_timesteps, "--first-timesteps") if self.first_timesteps else (),
            solver=self.student_solver,
            noisy_cache=self.noisy_cache,
        )


def flags_of(streaming: StreamingConfig) -> dict[str, Any]:
    """The flags with which `RolloutConfig.streaming` gives this student's config."""
    window = streaming.window
    return {
        "block_frames": streaming.blocks.frames,
        "scene_cut_prefix": streaming.scene_cut_prefix,
        "shift": streaming.shift,
        "timesteps": tuple(1000 * sigma for sigma in streaming.sigmas),
        "first_timesteps": tuple(1000 * sigma for sigma in streaming.first_sigmas) or None,
        "noisy_cache": streaming.noisy_cache,
        "student_solver": streaming.solver,
        "window": window.frames,
        "sink": window.sink,
        "shot_sink": window.shot_sink,
        "fixed_sink": window.fixed_sink,
        "shot_gap": window.shot_gap,
        "recache": window.recache,
    }
