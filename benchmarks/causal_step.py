"""One step of the causal teacher stage (teacher-forced forward, backward, clipping, AdamW), on random weights.

python -m benchmarks.causal_step --model wan-5b
"""

import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import tyro

from benchmarks import full_size, lora_step, timing
from reeltune.common.causal import forcing
from reeltune.common.causal.conditioning import BlockConditioning
from reeltune.common.causal.shots import Blocks
from reeltune.common.memory import devices
from reeltune.common.models import lora, wan
from reeltune.common.models.config import ModelConfig

CLIPS = {"wan-1.3b": ((81, 480, 832), 3), "wan-5b": ((125, 704, 1280), 8)}
"""Frames, height and width, and the latent frames of a block."""


@dataclass(frozen=True)
class Config:
    model: Literal["wan-1.3b", "wan-5b"] = "wan-1.3b"
    full: bool = False
    """Train all weights, not a LoRA of rank 32."""
    memory_gb: float = 75.0
    repeats: int = 3
    profile: bool = False
    """List the kernels in one step."""


def build(cfg: Config) -> timing.Step:
    """Each block has a prompt of its own."""
    device, (size, block) = torch.device("cuda"), CLIPS[cfg.model]
    with tempfile.TemporaryDirectory() as folder:
        spec = wan.read_spec(str(full_size.write_configs(cfg.model, Path(folder))))
    sizes, shape = Blocks(block).covering(size[0], spec), spec.latent_shape(*size)
    model = lora.make_trainable(full_size.meta_model(wan.WanTransformer, spec, device), ModelConfig(full=cfg.full))
    full_size.load(model, (shape[0], 2 * shape[1] - block, *shape[2:]), device, cfg.memory_gb)
    text = torch.randn(1, len(sizes), 60, spec.config["text_dim"], device=device).bfloat16()
    conditioning = BlockConditioning(sizes, text, tuple(range(len(sizes))))
    clean = torch.randn(1, *shape, device=device)
    return lora_step.training_step(
        model, partial(forcing.teacher_forced, model, conditioning=conditioning, clean=clean), shape, device
    )


def main(cfg: Config) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA GPU.")
    devices.avoid_fragmentation()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {cfg}, clip and block {CLIPS[cfg.model]}")
    timing.report(cfg.model, timing.measure(partial(build, cfg), cfg.repeats, cfg.profile), None)


if __name__ == "__main__":
    main(tyro.cli(Config))
