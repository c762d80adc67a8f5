"""How fast a 1.3B student streams: denoising, the cache's pass, the whole Wan VAE and writing the mp4.

    python -m benchmarks.stream               # four steps and a pass for the cache
    python -m benchmarks.stream --two-pass    # two steps, of which the last fills the cache

It loads and writes as generate.py does, with random weights at full size and a random prompt. The clock starts once the
window is full, and stops when the file is closed. The exit status is 1 if the target is missed.
"""

import math
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal
from unittest import mock

import torch
import tyro
from torch import Tensor

from benchmarks import full_size
from reeltune.common import rng, schedulers
from reeltune.common.causal import stream
from reeltune.common.causal.conditioning import BlockConditioning
from reeltune.common.causal.kv_cache import Window
from reeltune.common.causal.shots import Blocks, video_frames
from reeltune.common.causal.stream import CausalSampler, StreamingConfig
from reeltune.common.data import Prompt
from reeltune.common.memory import devices
from reeltune.common.models import lora, wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.quant import Precision

TARGET, TWO_PASS_TARGET = 21.0, 42.0
"""The targets in frames a second, with the other settings at their defaults."""
BLOCK, SHIFT = 3, 5.0


@dataclass(frozen=True)
class Config:
    seconds: float = 30.0
    """The length of the video that is timed."""
    height: int = 480
    width: int = 832
    window: int = 12
    sink: int = 3
    model: Literal["wan-1.3b", "wan-5b", "wan-14b"] = "wan-1.3b"
    rank: int = 0
    """The rank of a LoRA; 0 is a student whose own weights were trained."""
    base_precision: Precision = "bf16"
    memory_gb: float | None = None
    two_pass: bool = False
    """After the first block, two steps with a noisy cache."""


def build(cfg: Config, folder: Path, device: torch.device) -> CausalSampler:
    spec = wan.read_spec(str(full_size.write_configs(cfg.model, folder)))
    torch.manual_seed(0)
    with device:
        full_size.wan_vae(cfg.model).save_pretrained(folder / "vae")
    model = full_size.meta_model(wan.WanTransformer, spec, device)
    if cfg.rank:
        lora.make_trainable(model, ModelConfig(rank=cfg.rank)).requires_grad_(False)
    model.configure(device, torch.bfloat16, base_precision=cfg.base_precision)
    sigmas = tuple(schedulers.shift(n / 4, SHIFT) for n in (4, 3, 2, 1))
    window = Window.checked(cfg.window, cfg.sink, False, BLOCK)
    streaming = StreamingConfig(Blocks(BLOCK), window, SHIFT, "", sigmas=sigmas)
    if cfg.two_pass:
        streaming = replace(streaming, first_sigmas=sigmas, sigmas=(sigmas[0], sigmas[-1]), noisy_cache=True)
    frames = video_frames(BLOCK * sum(lengths(cfg, spec)), spec)
    return stream.load_sampler(model, streaming, (frames, cfg.height, cfg.width), device)


def lengths(cfg: Config, spec: wan.WanSpec) -> tuple[int, int]:
    """How many blocks fill the window, and how many are timed."""
    return cfg.window // BLOCK + 1, math.ceil(cfg.seconds * spec.fps / (BLOCK * spec.temporal_scale))


def measure(cfg: Config, sampler: CausalSampler, output: Path) -> float:
    spec, (filling, timed) = sampler.spec, lengths(cfg, sampler.spec)
    text = torch.randn(1, 1, 60, spec.config["text_dim"], generator=rng.generator("text")).bfloat16()
    conditioning = BlockConditioning((BLOCK,) * (filling + timed), text, (0,) * (filling + timed))
    prompt = Prompt("", conditioning, {}, spec.latent_shape(1, cfg.height, cfg.width), None)
    start, frames, held, decode = 0.0, 0, [], sampler.frames

    def clocked(blocks: Iterable[Tensor]) -> Iterator[Tensor]:
        nonlocal start, frames
        for number, chunk in enumerate(decode(blocks), 1):
            frames += chunk.shape[1] * (number > filling)
            held.append(torch.cuda.memory_allocated() / devices.GIB)
            yield chunk
            if number == filling:
                torch.cuda.synchronize()
                start = time.perf_counter()

    with mock.patch.object(sampler, "frames", clocked):
        stream.write_video(output, prompt, video_frames(sum(conditioning.sizes), spec), 0, sampler)
    rate = frames / (time.perf_counter() - start)
    print(
        f"{rate:.1f} frames/s over {frames} frames; {held[filling]:.2f} GiB held at their start and {held[-1]:.2f} at "
        f"their end, {torch.cuda.max_memory_reserved() / devices.GIB:.1f} GiB reserved at most",
        flush=True,
    )
    return rate


def main(cfg: Config) -> bool:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    devices.avoid_fragmentation()
    device = torch.device("cuda")
    devices.cap(device, cfg.memory_gb)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {cfg}")
    with tempfile.TemporaryDirectory() as folder:
        rate = measure(cfg, build(cfg, Path(folder), device), Path(folder) / "stream.mp4")
    if cfg != Config(two_pass=cfg.two_pass):
        return True
    target = TWO_PASS_TARGET if cfg.two_pass else TARGET
    print(f"Target, {target:g} frames/s: {'met' if rate >= target else 'MISSED'}")
    return rate >= target


if __name__ == "__main__":
    sys.exit(not main(tyro.cli(Config)))
