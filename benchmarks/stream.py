"""How fast a four-step 1.3B student streams: denoising, the cache's pass, the whole Wan VAE and writing the mp4.

    python -m benchmarks.stream

The weights are random, at full size. The clock starts once the window is full. The exit status is 1 if the target is
missed.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro
from torch import Tensor

from benchmarks import full_size
from reeltune.common import card, rng, schedulers
from reeltune.common.causal.cache import Window
from reeltune.common.causal.sampler import Sampler, Streaming, write_stream
from reeltune.common.data.script import Script
from reeltune.common.data.shots import Blocks
from reeltune.common.models import wan

TARGET = 21.0
"""Frames a second, with the default settings."""
BLOCK, SHIFT = 3, 5.0


@dataclass(frozen=True)
class Config:
    seconds: float = 30.0
    """Of timed video."""
    height: int = 480
    width: int = 832
    window: int = 12
    sink: int = 3


def build(cfg: Config, folder: Path) -> Sampler:
    device = torch.device("cuda")
    spec = wan.read_spec(str(full_size.write_configs("wan-1.3b", folder)))
    torch.manual_seed(0)
    with device:
        full_size.wan_vae("wan-1.3b").save_pretrained(folder / "vae")
    model = wan.WanTransformer.skeleton(spec)
    weights = full_size.random_weights(model, device)
    model.files, model.compute_dtype = lambda: weights, torch.bfloat16
    sigmas = tuple(schedulers.shift(n / 4, SHIFT) for n in (4, 3, 2, 1))
    how = Streaming(Blocks(BLOCK), Window.checked(cfg.window, cfg.sink, False, BLOCK), SHIFT, "", sigmas=sigmas)
    return Sampler(spec, model.load_weights(device), how, graphs=True)


def measure(cfg: Config, sampler: Sampler, output: Path) -> float:
    spec, filling = sampler.spec, cfg.window // BLOCK + 1
    timed = -int(-cfg.seconds * spec.fps // (BLOCK * spec.temporal_scale))
    text = torch.randn(1, 1, 60, spec.config["text_dim"], generator=rng.generator("text")).bfloat16()
    script = Script((BLOCK,) * (filling + timed), text, (0,) * (filling + timed))
    blocks = sampler.blocks(script, {}, spec.latent_shape(1, cfg.height, cfg.width), rng.generator("noise"))
    start, frames, held = 0.0, 0, []

    def chunks() -> Iterator[Tensor]:
        nonlocal start, frames
        for number, chunk in enumerate(sampler.frames(blocks), 1):
            frames += chunk.shape[1] * (number > filling)
            held.append(torch.cuda.memory_allocated() / card.GIB)
            yield chunk[0]
            if number == filling:
                torch.cuda.synchronize()
                start = time.perf_counter()

    write_stream(output, chunks(), spec.fps)
    rate = frames / (time.perf_counter() - start)
    print(
        f"{rate:.1f} frames/s over {frames} frames; {held[filling]:.2f} GiB held at their start and {held[-1]:.2f} at "
        f"their end, {torch.cuda.max_memory_reserved() / card.GIB:.1f} GiB reserved at most",
        flush=True,
    )
    return rate


def main(cfg: Config) -> bool:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    card.avoid_fragmentation()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {cfg}")
    with tempfile.TemporaryDirectory() as folder:
        rate = measure(cfg, build(cfg, Path(folder)), Path(folder) / "stream.mp4")
    if cfg != Config():
        return True
    print(f"Target, {TARGET:g} frames/s: {'met' if rate >= TARGET else 'MISSED'}")
    return rate >= TARGET


if __name__ == "__main__":
    sys.exit(not main(tyro.cli(Config)))
