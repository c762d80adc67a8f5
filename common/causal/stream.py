"""Streaming one video of any length from a causal model to a file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from reeltune.common import console, rng
from reeltune.common.causal import multishot_prompts
from reeltune.common.causal.cache import Window
from reeltune.common.causal.sampler import Sampler, Streaming
from reeltune.common.causal.shots import SCENE_CUT_PREFIX, Blocks, share_out
from reeltune.common.data.config import check_size
from reeltune.common.data.media.writer import write_stream
from reeltune.common.distill import check_timesteps
from reeltune.common.errors import UserError
from reeltune.common.memory import devices
from reeltune.common.memory.devices import GIB
from reeltune.common.models import inference, wan

_FOREIGN = Streaming(Blocks(3), Window(21), 5.0, SCENE_CUT_PREFIX)
"""How Causal Forcing and LongLive sample, for weights that do not say."""


@dataclass(frozen=True, kw_only=True)
class StreamConfig:
    then: tuple[str, ...] = ()
    """For a causal model: the prompts of the shots after the first."""
    shot_blocks: tuple[int, ...] = ()
    """How many blocks each shot lasts. Default: even shares of --frames."""
    window: int | None = None
    """Latent frames that a block sees, itself and the sinks included. Default: the run's."""
    sink: int | None = None
    """Of those, the stream's first frames, which stay for good. Default: the run's."""
    shot_sink: bool | None = None
    """Keep the first frames of the newest shot too: True or False. Default: the run's."""
    block_frames: int | None = None
    """Stream causal weights from another trainer, in blocks of this many latent frames."""
    timesteps: tuple[float, ...] = ()
    """With --block-frames: that student's steps, from 1000 down, such as 1000 937.5 833.3 625."""


def resolve_config(cfg: Any, metadata: Mapping[str, Any]) -> Streaming | None:
    """How to stream, from generate.py's flags and what the weights say of themselves. None if they are not causal."""
    how = Streaming.read(metadata)
    if how and (cfg.block_frames is not None or cfg.timesteps):
        raise UserError("These weights say how they are streamed. Leave out --block-frames and --timesteps.")
    if cfg.block_frames is not None:
        if cfg.block_frames < 1:
            raise UserError(f"--block-frames is {cfg.block_frames}; it must be 1 or more.")
        sigmas = check_timesteps(cfg.timesteps) if cfg.timesteps else ()
        how = replace(_FOREIGN, blocks=Blocks(cfg.block_frames), sigmas=sigmas, start_image=cfg.image is not None)
    if how is None:
        if used := [name for name, idle in vars(StreamConfig()).items() if getattr(cfg, name) != idle]:
            raise UserError(
                f"--{used[0].replace('_', '-')} is for causal models. Pass a --run of causal_forcing.py, or for "
                "another trainer's causal weights, --block-frames."
            )
        return None

    if how.sigmas and (cfg.steps is not None or cfg.guidance is not None):
        raise UserError(
            f"This student always takes {len(how.sigmas)} steps, unguided. Leave out --steps and --guidance."
        )
    if how.start_image != (cfg.image is not None):
        fix = "Give --image." if how.start_image else "Leave out --image, or train with --start-image."
        raise UserError(f"This model was trained {'with' if how.start_image else 'without'} a start image. {fix}")
    if cfg.control_video or cfg.reference_image or cfg.sparsity is not None:
        raise UserError("A causal model takes no --control-video, --reference-image or --sparsity. Leave them out.")
    flags = {"frames": cfg.window, "sink": cfg.sink, "shot_sink": cfg.shot_sink}
    window = vars(how.window) | {name: value for name, value in flags.items() if value is not None}
    return replace(
        how,
        window=Window.checked(**window, block=how.blocks.frames),
        steps=cfg.steps or how.steps,
        guidance=how.guidance if cfg.guidance is None else cfg.guidance,
    )


def tell(cfg: Any, spec: wan.WanSpec, how: Streaming, frames_given: bool) -> multishot_prompts.MultiShotPrompt:
    """The story that the flags ask for. Without --frames, --shot-blocks sets the length."""
    shots = tuple(" ".join(shot.split()) for shot in (cfg.prompt, *cfg.then))
    height, width = spec.height if cfg.height is None else cfg.height, spec.width if cfg.width is None else cfg.width
    check_size(spec, 1, height, width)
    if cfg.shot_blocks and (len(cfg.shot_blocks) != len(shots) or min(cfg.shot_blocks) < 1):
        raise UserError(f"--shot-blocks needs a number of 1 or more for each of the {len(shots)} shots.")
    frames = spec.frames if cfg.frames is None else cfg.frames
    if cfg.shot_blocks and not frames_given:
        lone = how.blocks.lone_first
        frames = spec.temporal_scale * (lone + (sum(cfg.shot_blocks) - lone) * how.blocks.frames - 1) + 1
    if frames < 1:
        raise UserError(f"--frames is {frames}; it must be 1 or more.")
    wishes = cfg.shot_blocks or (None,) * len(shots)
    if not all(counts := share_out(wishes, len(how.blocks.covering(frames, spec)))):
        raise UserError(f"{frames} frames end before shot {counts.index(0) + 1} begins. Raise --frames.")
    image = None if cfg.image is None else multishot_prompts.look_at(cfg.image, spec.fps)
    return multishot_prompts.MultiShotPrompt(shots, wishes, (frames, height, width), image)


def check_room(dit: wan.WanTransformer, how: Streaming, size: tuple[int, int, int], device: torch.device) -> int:
    """The bytes that the caches and the decoder take for a video of this size, if the device has them."""
    spec, window = dit.spec, how.window
    pixels, written = size[1] * size[2], sum(how.blocks.covering(size[0], spec))
    keys = dit.estimate_memory(spec.latent_shape(1, *size[1:])).cache_bytes // 2  # one frame's, without its values
    moved = (written > window.frames) * window.sink * (1 + window.shot_sink)
    caches = 2 if how.scale(spec) > 1 else 1
    needed = caches * keys * (2 * min(window.frames, written) + moved) + spec.stream_decoder_bytes * pixels
    if device.type == "cuda" and needed > devices.limit(device):
        raise UserError(
            f"A window of {window.frames} latent frames and the decoder take {needed / GIB:.1f} GiB, and the GPU "
            f"has {devices.limit(device) / GIB:.1f}. Lower --window, --height or --width"
            f"{', or pass --guidance 1, which needs one cache instead of two' if caches > 1 else ''}."
        )
    return needed


def load(dit: wan.WanTransformer, how: Streaming, size: tuple[int, int, int], device: torch.device) -> Sampler:
    """Load the weights beside room for the stream. If they all fit, the passes are replayed as CUDA graphs."""
    channels, _, height, width = dit.spec.latent_shape(1, *size[1:])
    passes = 3, channels, how.blocks.frames, height, width  # each of two graphs keeps a pass's memory to itself
    whole = inference.load([dit], passes, device, check_room(dit, how, size, device))
    return Sampler(dit.spec, dit, how, graphs=whole and device.type == "cuda")


def write(path: Path, prompt: Any, frames: int, seed: int, sampler: Sampler) -> None:
    """Write each block's frames as it is finished, up to `frames`. `prompt` is from `stories.encode_story`."""
    spec, how = sampler.spec, sampler.streaming
    console.say(
        f"Streaming {frames} frames in blocks of {how.blocks.frames} latent frames, with a window of "
        f"{how.window.frames} and a sink of {how.window.sink}{' for each shot too' if how.window.shot_sink else ''}."
    )
    blocks = sampler.blocks(prompt.conditioning, prompt.negative, prompt.latent_shape, rng.generator(seed, "sample", 0))

    def chunks() -> Iterator[Tensor]:
        left = frames
        with tqdm(total=frames, unit="frame", disable=None) as bar:
            for chunk in sampler.frames(blocks):
                yield (wanted := chunk[0, :left])
                left -= len(wanted)
                bar.update(len(wanted))

    write_stream(path, chunks(), spec.fps)
