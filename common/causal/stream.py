"""Streaming generation: sampling a causal model block by block, for any length, and writing frames as they come."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Protocol

import torch
from torch import Tensor

from reeltune.common import console, rng, schedulers
from reeltune.common.causal.conditioning import BlockConditioning
from reeltune.common.causal.config import Origin, StreamingConfig
from reeltune.common.causal.kv_cache import CacheIndex, StaticKVCache, Window
from reeltune.common.causal.multishot import MultiShotPrompt
from reeltune.common.causal.rollout import Rollout
from reeltune.common.causal.shots import SCENE_CUT_PREFIX, Blocks, allocate_blocks, video_frames
from reeltune.common.data import Prompt
from reeltune.common.data.config import check_size
from reeltune.common.data.media.probe import probe_path
from reeltune.common.data.media.writer import write_stream
from reeltune.common.distill import check_timesteps
from reeltune.common.errors import UserError
from reeltune.common.flags import Range, check_ranges, flag
from reeltune.common.memory import devices
from reeltune.common.memory.preflight import has_bf16
from reeltune.common.models import inference, pipeline, wan
from reeltune.common.models.spec import Tensors
from reeltune.common.models.wan.encoder import Vae
from reeltune.common.models.wan.sampling import make_solver
from reeltune.common.models.wan.vae_stream import StreamDecoder

VideoSize = tuple[int, int, int]
"""Frames, height and width, in pixels."""


class CausalSampler:
    """Samples a causal Wan block by block on a static KV cache, so memory does not grow with the video's length."""

    def __init__(
        self, spec: wan.WanSpec, dit: wan.WanTransformer, streaming: StreamingConfig, graphs: bool = False
    ) -> None:
        """`graphs` runs the passes as CUDA graphs, for a model that lies whole on one GPU."""
        self.spec = spec.with_shift(streaming.shift)
        self.dit, self.streaming, self.graphs = dit, streaming, graphs
        self.device = devices.in_use()

    def __call__(
        self,
        conditioning: BlockConditioning,
        negative: Tensors,
        latent_shape: tuple[int, ...],
        generator: torch.Generator,
        steps: int | None = None,
    ) -> Tensor:
        """The whole clip's latents [batch, channels, frames, height, width]."""
        blocks = []
        with console.progress("sampling", len(conditioning.sizes), "block") as advance:
            for block in self.blocks(conditioning, negative, latent_shape, generator, steps):
                blocks.append(block)
                advance()
                pipeline.step_done()
        return torch.cat(blocks, 2)

    @torch.no_grad()
    def blocks(
        self,
        conditioning: BlockConditioning,
        negative: Tensors,
        latent_shape: tuple[int, ...],
        generator: torch.Generator,
        steps: int | None = None,
    ) -> Iterator[Tensor]:
        """Yield each block's latents as soon as it is denoised."""
        streaming, scale = self.streaming, self.streaming.guidance_scale(self.spec)
        conditioning = conditioning.to(self.device)
        rollouts = [self._rollout(conditioning)]
        if scale > 1:
            rollouts.append(self._rollout(conditioning.with_prompt(negative["text"])))
        velocity = schedulers.classifier_free_guidance(rollouts[0].velocity, rollouts[-1].velocity, scale)
        for size in conditioning.sizes:
            shape = len(conditioning.text), latent_shape[-4], size, *latent_shape[-2:]
            noises = _noises(shape, generator, self.device)
            if streaming.sigmas:
                latents = rollouts[0].denoise(streaming.schedule, noises)[-1].clean
            else:
                solver = make_solver(self.spec, steps or streaming.steps or self.spec.sample_steps, shape)
                latents = rollouts[0].apply_first_frame(schedulers.solver_loop(velocity, next(noises), solver))
            yield latents
            for rollout in rollouts:
                rollout.commit(latents, streaming.noisy_cache)

    def frames(self, blocks: Iterable[Tensor]) -> Iterator[Tensor]:
        """Decode each block to uint8 [batch, frames, height, width, 3], on the device. In bf16 if it has that."""
        vae, dtype = Vae(self.spec, self.device), torch.bfloat16 if has_bf16(self.device) else torch.float32
        with devices.freeing(vae.model):
            yield from map(StreamDecoder(vae, dtype), blocks)

    def decode(self, latents: Tensor) -> Tensor:
        """Decode one clip's latents to uint8 [frames, height, width, 3], on the host."""
        pipeline.check_finite(latents)
        blocks = latents.reshape(1, *latents.shape[-4:]).split(self.streaming.blocks.frames, 2)
        return torch.cat([frames[0].cpu() for frames in self.frames(blocks)])

    def _rollout(self, conditioning: BlockConditioning) -> Rollout:
        cache = StaticKVCache(CacheIndex(self.streaming.window), self.dit.config.num_layers, sum(conditioning.sizes))
        return Rollout(self.dit, conditioning, cache, self.graphs)


def _noises(shape: tuple[int, ...], generator: torch.Generator, device: torch.device) -> Iterator[Tensor]:
    """Endless noise from a host generator. Pinned memory lets it reach a GPU without a sync."""
    while True:
        yield torch.randn(shape, generator=generator, pin_memory=device.type == "cuda").to(device, non_blocking=True)


def check_memory(dit: wan.WanTransformer, streaming: StreamingConfig, size: VideoSize, device: torch.device) -> int:
    """The bytes that the KV caches and the VAE decoder take for a video of this size. Refuses what cannot fit."""
    spec, window, caches = dit.spec, streaming.window, streaming.cache_count(dit.spec)
    total = sum(streaming.blocks.covering(size[0], spec))
    shifted = window.sink * (1 + window.shot_sink) if total > window.frames else 0  # a second copy of their keys
    shifted *= not window.fixed_sink
    advice = "Lower --window, --height or --width"
    advice += ", or pass --guidance 1, which needs one cache instead of two." if caches > 1 else "."
    cached_frames = caches * (min(window.frames, total) + shifted / 2)
    return inference.stream_bytes(dit, spec.latent_shape(1, *size[1:]), cached_frames, device, advice)


def load_sampler(
    dit: wan.WanTransformer, streaming: StreamingConfig, size: VideoSize, device: torch.device
) -> CausalSampler:
    """Load the weights, leaving memory for the stream. If they all stay on the GPU, the passes use CUDA graphs."""
    channels, _, height, width = dit.spec.latent_shape(1, *size[1:])
    passes = 3, channels, streaming.blocks.frames, height, width  # one eager pass, and two graphs' private memory
    if streaming.window.recache:  # its pass takes up to a whole window at once
        passes = 1, channels, 2 * streaming.blocks.frames + streaming.window.frames, height, width
    resident = inference.load([dit], passes, device, check_memory(dit, streaming, size, device))
    return CausalSampler(dit.spec, dit, streaming, graphs=resident and device.type == "cuda")


def _checked(blocks: Iterable[Tensor], count: int) -> Iterator[Tensor]:
    """Refuse a stream that is not finite. A check waits for the GPU, and NaN spreads through the cache to the end."""
    for number, block in enumerate(blocks):
        if number in (0, count - 1):
            pipeline.check_finite(block)
        yield block


def write_video(path: Path, prompt: Prompt[BlockConditioning], frames: int, seed: int, sampler: CausalSampler) -> None:
    """Sample a video of `frames` frames, and write each block to `path` as soon as it is decoded."""
    block_frames, window = sampler.streaming.blocks.frames, sampler.streaming.window
    console.say(
        f"Streaming {frames} frames in blocks of {block_frames} latent frames, with a window of "
        f"{window.frames} and a sink of {window.sink}{' for each shot too' if window.shot_sink else ''}."
    )
    blocks = sampler.blocks(prompt.conditioning, prompt.negative, prompt.latent_shape, rng.generator(seed, "sample", 0))

    remaining = frames

    def chunks() -> Iterator[Tensor]:
        nonlocal remaining
        with console.progress("streaming", frames, "frame") as advance:
            for batch in sampler.frames(_checked(blocks, len(prompt.conditioning.sizes))):
                chunk = batch[0, :remaining]
                yield chunk
                remaining -= len(chunk)
                advance(len(chunk))

    try:
        write_stream(path, chunks(), sampler.spec.fps)
    except KeyboardInterrupt:  # Ctrl-C, SIGTERM or a hang-up
        if remaining < frames:
            console.say(f"{path} has the frames so far: about {frames - remaining} of {frames}.")
        raise


@dataclass(frozen=True, kw_only=True)
class StreamFlags:
    """The flags of generate.py for causal models and for other trainers' students."""

    origin: Origin | None = None
    """The project that released these weights. They are then sampled as its own pipeline does."""
    then: tuple[str, ...] = ()
    """For a causal model: the prompts of the shots after the first."""
    shot_blocks: Annotated[tuple[int, ...], Range(at_least=1)] = ()
    """How many blocks each shot lasts. Default: even shares of --frames."""
    window: int | None = None
    """Latent frames that a block attends to, itself and the sinks included. Default: the run's."""
    sink: int | None = None
    """The attention sink: how many of the stream's first latent frames stay in the window. Default: the run's."""
    shot_sink: bool | None = None
    """Keep the first frames of the current shot too: True or False. Default: the run's."""
    block_frames: Annotated[int | None, Range(at_least=1)] = None
    """Stream causal weights from another trainer, in blocks of this many latent frames."""
    timesteps: tuple[float, ...] = ()
    """Sample as a few-step student, unguided, at these steps from 1000 down. Default: the run's or --origin's."""
    first_timesteps: tuple[float, ...] = ()
    """For a causal student: the steps of the first block, if they differ."""


@dataclass(frozen=True, match_args=False)  # makes the members read-only, as in a frozen config
class _GenerateFlags(Protocol):
    """The part of generate.py's config that a stream reads: `StreamFlags`, and flags that all models share."""

    origin: Origin | None
    then: tuple[str, ...]
    shot_blocks: tuple[int, ...]
    window: int | None
    sink: int | None
    shot_sink: bool | None
    block_frames: int | None
    timesteps: tuple[float, ...]
    first_timesteps: tuple[float, ...]
    prompt: str
    image: Path | None
    frames: int | None
    height: int | None
    width: int | None
    steps: int | None
    guidance: float | None
    sparsity: float | None
    control_video: Path | None
    reference_image: Path | None


_UPSTREAM_DEFAULTS = StreamingConfig(Blocks(3), Window(21), 5.0, SCENE_CUT_PREFIX)
"""For causal weights that come with --block-frames alone."""


def resolve_config(cfg: _GenerateFlags, metadata: Mapping[str, Any]) -> StreamingConfig | None:
    """The streaming config from generate.py's flags and the weights' metadata, or None if the model is not causal.

    `metadata` has been through `origins.complete`.
    """
    check_ranges(cfg)
    streaming = StreamingConfig.from_metadata(metadata)
    if streaming and cfg.block_frames is not None:
        raise UserError("These weights, or --origin, say how they are streamed. Leave out --block-frames.")
    if cfg.block_frames is not None:
        streaming = replace(_UPSTREAM_DEFAULTS, blocks=Blocks(cfg.block_frames), start_image=cfg.image is not None)
    if streaming is None:
        applied = ("timesteps", "origin") if cfg.origin == "fastwan" else ("timesteps",)
        used = [f.name for f in fields(StreamFlags) if getattr(cfg, f.name) != f.default and f.name not in applied]
        if used:
            raise UserError(
                f"{flag(used[0])} is for causal models. Pass a --run of causal_forcing.py, or for "
                "another trainer's causal weights, --origin or --block-frames."
            )
        return None

    if cfg.timesteps:
        streaming = replace(streaming, sigmas=check_timesteps(cfg.timesteps))
    if cfg.first_timesteps:
        if not streaming.sigmas:
            raise UserError("--first-timesteps is for a few-step student. Give --timesteps too.")
        streaming = replace(streaming, first_sigmas=check_timesteps(cfg.first_timesteps, "--first-timesteps"))
    if streaming.sigmas and (cfg.steps is not None or cfg.guidance is not None):
        raise UserError(
            f"This student always takes {len(streaming.sigmas)} steps, unguided. Leave out --steps and --guidance."
        )
    if streaming.start_image and cfg.image is None:
        raise UserError("This model was trained with a start image. Give --image.")
    if not streaming.start_image and cfg.image is not None:
        raise UserError("This model was trained without a start image. Leave out --image, or train with --start-image.")
    if cfg.control_video or cfg.reference_image or cfg.sparsity is not None:
        raise UserError("A causal model takes no --control-video, --reference-image or --sparsity. Leave them out.")
    window = Window.checked(
        streaming.window.frames if cfg.window is None else cfg.window,
        streaming.window.sink if cfg.sink is None else cfg.sink,
        streaming.window.shot_sink if cfg.shot_sink is None else cfg.shot_sink,
        streaming.blocks.frames,
    )
    window = replace(streaming.window, frames=window.frames, sink=window.sink, shot_sink=window.shot_sink)
    guidance = streaming.guidance if cfg.guidance is None else cfg.guidance
    return replace(streaming, window=window, steps=cfg.steps or streaming.steps, guidance=guidance)


def prompt_from_flags(
    cfg: _GenerateFlags, spec: wan.WanSpec, streaming: StreamingConfig, frames_given: bool
) -> MultiShotPrompt:
    """The multi-shot prompt that generate.py's flags ask for. Without --frames, --shot-blocks sets the length."""
    shots = tuple(" ".join(shot.split()) for shot in (cfg.prompt, *cfg.then))
    height = spec.height if cfg.height is None else cfg.height
    width = spec.width if cfg.width is None else cfg.width
    check_size(spec, 1, height, width)
    if cfg.shot_blocks and len(cfg.shot_blocks) != len(shots):
        raise UserError(f"--shot-blocks needs one number for each of the {len(shots)} shots.")

    frames, blocks = spec.frames if cfg.frames is None else cfg.frames, streaming.blocks
    if cfg.shot_blocks and not frames_given:
        whole_blocks = sum(cfg.shot_blocks) - blocks.lone_first
        frames = video_frames(blocks.lone_first + whole_blocks * blocks.frames, spec)
    if frames < 1:
        raise UserError(f"--frames is {frames}; it must be 1 or more.")
    durations = cfg.shot_blocks or (None,) * len(shots)
    blocks_per_shot = allocate_blocks(durations, len(blocks.covering(frames, spec)))
    if 0 in blocks_per_shot:
        raise UserError(f"{frames} frames end before shot {blocks_per_shot.index(0) + 1} begins. Raise --frames.")
    image = None if cfg.image is None else probe_path(cfg.image, spec.fps)
    return MultiShotPrompt(shots, durations, (frames, height, width), image)
